import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detectors import IncDGOF
from tests.support.synthetic_asset import (
    build_readings,
    generate_ar1_noise,
    generate_noise,
    get_raised_alerts,
    get_top_sensors,
    run_scoring,
    train_on_values,
)
from worker.errors import InvalidInputError
from worker.monitoring.backtesting.simulation import START, inject_fault, simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.model.serialization import deserialize_model, serialize_model
from worker.monitoring.training.trainer import adapt_model, train_model
from worker.readings import SECOND, Readings, TimeRange

CONFIG = TrainingConfig()


def generate_step_fault(row_count, sensor, bias):
    """Return noise with `bias` added to one sensor in the second half."""
    values = generate_noise(row_count, seed=7)
    values[row_count // 2 :, sensor] += bias
    return values


def test_paper_method_scores_incdgof_of_z_scores():
    history = generate_noise(500, seed=0) * np.arange(1, 7)
    values = generate_step_fault(100, 0, 5)
    scores = run_scoring(train_on_values(history, method="paper"), values).scores
    np.testing.assert_allclose(scores.incdgof, IncDGOF(k=20).fit(history).decision_function(values), rtol=1e-6)
    np.testing.assert_allclose(scores.score / scores.incdgof, scores.score[0] / scores.incdgof[0])


@pytest.mark.parametrize(("bias", "length"), [(8, 60), (1e4, 60), (30, 1)])
def test_faults_in_history_are_removed_and_remain_detectable(bias, length):
    history = generate_noise(5000, seed=0)
    for start_row, sensor in ((500, 1), (2100, 1), (3900, 4)):
        history[start_row : start_row + length, sensor] += bias
    model = train_on_values(history)
    assert len(model.report.faults) == 3
    assert get_top_sensors(run_scoring(model, generate_step_fault(100, 1, 5))) == ["s01"]


def test_error_code_in_history_is_excluded_and_raises_sensor_episode():
    history = generate_noise(5000, seed=0)
    history[::97, 0] = -9999
    values = generate_step_fault(100, 0, 4)
    values[10, 0] = -9999
    result = run_scoring(train_on_values(history), values)
    assert get_top_sensors(result, "sensor") == get_top_sensors(result) == ["s00"]
    assert not result.scores.alarm[:50].any()


def test_report_warns_when_history_ends_in_fault():
    history = generate_noise(2000, seed=0)
    history[-50:, 2] += 20
    assert any("expect an alarm at once" in line for line in train_on_values(history).report.lines)


def test_excluded_range_is_not_trained_on():
    history = generate_noise(2000, seed=0)
    history[1000:1600, 2] += 8
    values = generate_step_fault(100, 2, 8)
    excluded_ranges = [TimeRange(START + 1000 * SECOND, START + 1600 * SECOND)]
    model = train_model(build_readings(history, START), CONFIG, excluded_ranges)
    assert not get_raised_alerts(run_scoring(train_on_values(history), values))
    assert get_top_sensors(run_scoring(model, values)) == ["s02"]
    assert model.report.usable_row_count == 1400


def test_short_normal_range_is_trained_as_mode():
    history = generate_noise(5000, seed=0)
    history[1000:1200, 2] += 12
    values = generate_step_fault(400, 2, 12)
    normal_ranges = [TimeRange(START + 1000 * SECOND, START + 1200 * SECOND)]
    model = train_model(build_readings(history, START), CONFIG, normal_ranges=normal_ranges)
    assert get_raised_alerts(run_scoring(train_on_values(history), values))
    assert not get_raised_alerts(run_scoring(model, values))


def test_rare_switch_state_is_trained_as_mode():
    def generate_standby_pump(row_count, running_blocks, seed):
        is_running = np.isin(np.arange(row_count) // 50, running_blocks)
        flow = is_running * (40 + generate_noise(row_count, 1, seed + 50)[:, 0])
        return np.c_[generate_noise(row_count, 4, seed), is_running, flow]

    model = train_on_values(generate_standby_pump(5000, [20, 70], 0))
    assert not model.report.faults
    assert not get_raised_alerts(run_scoring(model, generate_standby_pump(500, [5], 1)))


@pytest.mark.parametrize("seed", range(3))
def test_extreme_load_is_not_removed_as_fault(seed):
    load = 1 + 0.1 * generate_ar1_noise(5000, 50, seed)
    assert not train_on_values(load ** [1, 2, 3, 1, 2] + 0.01 * generate_noise(5000, 5, 50)).report.faults


def test_rare_mode_of_previous_model_is_retained():
    old_history = generate_noise(4000, seed=0)
    old_history[1000:1400, :2] += 12
    recent_readings = build_readings(generate_noise(4000, seed=2))
    rare_mode_values = generate_noise(300) + np.array([12, 12, 0, 0, 0, 0])
    model = train_model(recent_readings, CONFIG, previous_model=train_on_values(old_history))
    assert get_raised_alerts(run_scoring(train_model(recent_readings, CONFIG), rare_mode_values))
    assert not get_raised_alerts(run_scoring(model, rare_mode_values))
    assert get_top_sensors(run_scoring(model, generate_step_fault(100, 3, 5))) == ["s03"]


def test_adapt_model_shares_reference_and_refits_scaling():
    def rescale_readings(readings):
        return Readings("big", readings.sensors, readings.times, 1.7 * readings.values + 3)

    shared_model = train_model(simulate_pump("small", 4000), CONFIG)
    model = adapt_model(shared_model, rescale_readings(simulate_pump("big", 2000, 1)))
    readings = rescale_readings(inject_fault(simulate_pump("big", 2000, 2), "pressure", 1500, 1600, 6))
    assert model.reference is shared_model.reference
    assert get_top_sensors(run_scoring(model, readings)) == ["pressure"]
    with pytest.raises(InvalidInputError, match="cannot share the model"):
        adapt_model(shared_model, build_readings(generate_noise(100)))


def test_trending_sensor_has_bounded_tolerance():
    history = generate_noise(600, seed=0)
    history[:, 0] = np.linspace(0, 1, 600) + 0.01 * history[:, 0]
    values = generate_noise(3000)
    values[:, 0] = 1 + np.arange(3000) / 100 + 0.01 * values[:, 0]
    model = train_on_values(history)
    alarm_mask = run_scoring(model, values).scores.alarm
    assert model.report.trending_sensors == ("s00",)
    assert not alarm_mask[:100].any()
    assert alarm_mask[-1000:].all()


def test_missing_values_in_history_preserve_correlations():
    history = simulate_pump("a", 4000)
    history.values[np.random.default_rng(0).random(history.values.shape) < 0.1] = np.nan
    readings = inject_fault(simulate_pump("a", 2000, 1), "flow", 1700, 1800, 5)
    assert get_top_sensors(run_scoring(train_model(history, CONFIG), readings)) == ["flow"]


def test_report_lists_excluded_sensors_and_budget_support():
    history = np.c_[generate_noise(1000, 3), np.full(1000, np.nan), np.ones(1000)]
    text = " ".join(train_on_values(history).report.lines)
    assert "Left out s03" in text
    assert "will alarm: s04" in text
    assert "cannot confirm" in text
    assert "The history supports" in " ".join(train_on_values(history, interval_seconds=3600).report.lines)


def test_row_order_does_not_affect_model():
    history = build_readings(generate_noise(500), START)
    shuffled = history.select_rows(np.random.default_rng(0).permutation(500))
    assert serialize_model(train_model(shuffled, CONFIG)) == serialize_model(train_model(history, CONFIG))


COLUMN_TRANSFORMS = st.sampled_from(
    [
        lambda column: column,
        lambda column: column * 1e90,
        lambda column: column * 1e-200,
        lambda column: 1e15 + column,
        lambda column: 0 * column,
        lambda column: np.nan * column,
        lambda column: 1.0 * (column > 1),
        lambda column: column.cumsum(),
        lambda column: np.where(column > 0.3, np.nan, column),
        lambda column: np.where(column > 2, np.inf, column),
        lambda column: np.where(column > 2, 1e300, column),
    ]
)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # an earlier test's garbage raises that
@given(
    st.lists(st.tuples(COLUMN_TRANSFORMS, COLUMN_TRANSFORMS), min_size=1, max_size=4),
    st.integers(20, 200),
    st.booleans(),
)
def test_any_history_is_rejected_or_gives_finite_scores_and_summaries(transform_pairs, row_count, has_context):
    history, values = (
        np.column_stack([transform(generate_noise(row_count, 1, seed)) for seed, transform in enumerate(transforms)])
        for transforms in zip(*transform_pairs, strict=True)
    )
    try:
        model = train_on_values(history, context=("s00",) if has_context else ())
    except InvalidInputError:
        return
    result = run_scoring(deserialize_model(*serialize_model(model)), np.r_[history, values], every_reading=True)
    assert (np.isfinite(result.scores.score) == (result.scores.outcome < 2)).all()
    assert not any("nan" in alert.summary for alert in result.alerts)
