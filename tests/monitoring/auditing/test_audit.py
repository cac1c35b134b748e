import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.support.healthy_plants import GENERATORS, generate_ar1_noise, make_readings
from worker.monitoring.auditing.audit import audit_window
from worker.monitoring.auditing.records import WindowContext
from worker.monitoring.backtesting.simulation import SENSORS, START, inject_fault, simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.training.trainer import train_model
from worker.readings import SECOND, TimeRange, to_timestamp

FLOW_COLUMN = SENSORS.index("flow")


def get_row_spans(result):
    return [((finding.started - START) // SECOND, (finding.ended - START) // SECOND) for finding in result.findings]


@pytest.fixture(scope="module")
def model():
    return train_model(simulate_pump("a", 6000), TrainingConfig())


@pytest.fixture(params=["with a model", "without a model"])
def optional_model(request, model):
    return model if request.param == "with a model" else None


def test_at_least_99_percent_of_800_healthy_windows_have_no_finding():
    rng = np.random.default_rng(0)
    results = []
    for generate_values in GENERATORS.values():
        model = train_model(make_readings(generate_values(rng, 3000)), TrainingConfig())
        results += [audit_window(make_readings(generate_values(rng, 1500)), model) for _ in range(100)]
    assert all(result.audited_count == 1500 for result in results)
    assert sum(bool(result.findings) for result in results) <= 8


def test_healthy_windows_have_no_finding_without_a_model():
    rng = np.random.default_rng(0)
    windows = [make_readings(generate_values(rng, 2000)) for generate_values in GENERATORS.values() for _ in range(12)]
    assert sum(bool(audit_window(window, None).findings) for window in windows) <= 1


def test_fault_is_one_finding_with_its_sensor_and_expected_value(optional_model):
    healthy = simulate_pump("a", 3600, 1)
    result = audit_window(inject_fault(healthy, "flow", 1700, 1760, -15), optional_model)
    [finding] = result.findings
    [contribution] = finding.sensors
    assert get_row_spans(result) == [(1700, 1759)]
    assert contribution.name == "flow"
    assert contribution.expected == pytest.approx(healthy.values[(finding.peak - START) // SECOND, FLOW_COLUMN], abs=1)


def test_two_faulty_sensors_get_separate_tiers(optional_model):
    window = inject_fault(inject_fault(simulate_pump("a", 3600, 1), "vibration", 700, 703, 80), "suction", 700, 703, 12)
    [finding] = audit_window(window, optional_model).findings
    assert [(contribution.name, contribution.tier) for contribution in finding.sensors] == [
        ("vibration", "strong"),
        ("suction", "weak"),
    ]


def test_nearby_spikes_are_separate_findings_with_tiers_by_size(optional_model):
    window = simulate_pump("a", 3600, 1)
    for row, size in ((700, 11), (705, 21), (709, 1e12)):
        window = inject_fault(window, "vibration", row, row + 1, size)
    assert [finding.tier for finding in audit_window(window, optional_model).findings] == ["weak", "ordinary", "strong"]


@pytest.mark.parametrize("rows", [np.arange(400, 430), np.arange(30) * 33], ids=["together", "scattered"])
@pytest.mark.parametrize("sensor_count", [8, 400])
def test_tight_cluster_of_30_outliers_is_found(sensor_count, rows):
    values = np.random.default_rng(0).normal(size=(1000, sensor_count))
    values[rows] = 4 + 0.05 * values[rows]
    flagged_rows = [
        row
        for first, last in get_row_spans(audit_window(make_readings(values), None))
        for row in range(first, last + 1)
    ]
    assert flagged_rows == list(rows)


@pytest.mark.parametrize("size", [4, -15, 1000])
def test_fault_over_the_whole_window_is_one_finding_and_drift(model, size):
    result = audit_window(inject_fault(simulate_pump("a", 3600, 1), "bearing_temp", 0, 3600, size), model)
    [finding] = result.findings
    assert finding.row_count > 3500
    assert finding.sensors[0].name == "bearing_temp"
    assert result.drift == pytest.approx(dict.fromkeys(SENSORS, 0) | {"bearing_temp": size}, rel=0.2, abs=0.5)


def test_shift_below_the_limit_is_recorded_only_as_drift(model):
    result = audit_window(inject_fault(simulate_pump("a", 3600, 1), "suction", 0, 3600, 1.5), model)
    assert not result.findings
    assert result.drift["suction"] == pytest.approx(1.5, abs=0.3)


def test_findings_do_not_depend_on_row_order(optional_model):
    window = inject_fault(simulate_pump("a", 2000, 1), "flow", 700, 720, 20)
    shuffled = window.select_rows(np.random.default_rng(0).permutation(2000))
    assert audit_window(shuffled, optional_model).findings == audit_window(window, optional_model).findings != ()


def test_missing_values_neither_cause_nor_hide_a_finding(optional_model):
    window = inject_fault(simulate_pump("a", 3600, 1), "vibration", 700, 720, 20)
    window.values[np.random.default_rng(0).random(window.values.shape) < 0.02] = np.nan
    window.values[400:1100, FLOW_COLUMN] = np.nan
    window.values[2000:2010, 1:] = np.nan
    result = audit_window(window, optional_model)
    assert (get_row_spans(result), result.audited_count) == ([(700, 719)], 3590)


def test_minimum_row_count_applies_only_without_a_model(model):
    window = inject_fault(simulate_pump("a", 20), "flow", 0, 1, 30)
    assert audit_window(window, None).audited_count == 0
    assert get_row_spans(audit_window(window.select_rows(slice(1)), model)) == [(0, 0)]


def test_spike_seen_in_training_is_suppressed_unless_far_larger():
    def generate_spikes(row_count, seed, size):
        values = np.random.default_rng(seed).normal(size=(row_count, 5))
        values[150::600, 0] += size
        return make_readings(values)

    model = train_model(
        generate_spikes(4000, 0, 100),
        TrainingConfig(),
        normal_ranges=[TimeRange.from_inclusive(START, START + 4000 * SECOND)],
    )
    assert not audit_window(generate_spikes(1000, 1, 60), model).findings
    assert get_row_spans(audit_window(generate_spikes(1000, 1, 400), model)) == [(150, 150), (750, 750)]


def test_coarser_rounding_than_in_training_gives_no_finding():
    def generate_correlated_values(seed):
        rng = np.random.default_rng(seed)
        return rng.normal(size=(2000, 1)) * [1, 1, 0.004] + rng.normal(size=(2000, 3)) * [0.1, 0.1, 1e-5] + 3

    model = train_model(make_readings(generate_correlated_values(0)), TrainingConfig())
    assert not audit_window(make_readings(generate_correlated_values(1)), model).findings
    assert not audit_window(make_readings(generate_correlated_values(1).round(2)), model).findings


def test_findings_do_not_depend_on_earlier_audits(model):
    window = inject_fault(simulate_pump("a", 1000, 1), "suction", 300, 320, 12)
    expected = audit_window(window, model).findings
    audit_window(make_readings(window.values.round(1), SENSORS), model)
    assert audit_window(window, model).findings == expected != ()


def test_context_sensor_explains_others_and_is_never_a_contributor():
    def generate_weather(seed, ambient):
        rng = np.random.default_rng(seed)
        air = ambient + 5 * np.sin(np.arange(3000) / 40)
        return make_readings(
            np.c_[air[:, None] * [1, 0.5, 0] + rng.normal(0, 0.1, (3000, 3)), air], ("a", "b", "c", "air")
        )

    model = train_model(generate_weather(0, 10), TrainingConfig(context=("air",)))
    summer = generate_weather(1, 25)
    summer.values[500:520, 1] += 3
    [finding] = audit_window(summer, model).findings
    assert [contribution.name for contribution in finding.sensors] == ["b"]
    assert finding.sensors[0].value - finding.sensors[0].expected == pytest.approx(3, abs=0.5)


def test_fuzzy_c_means_keeps_two_modes_of_400_sensors_apart():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(1000, 400)) + np.repeat([10, 13], 500)[:, None]
    result = audit_window(make_readings(values), None)
    assert (result.cluster_count, result.findings) == (2, ())


def test_finding_names_each_sensor_with_its_own_rows(optional_model):
    window = inject_fault(simulate_pump("a", 3600, 1), "flow", 700, 720, -15)
    window = inject_fault(window, "bearing_temp", 724, 734, 40)
    [finding] = audit_window(window, optional_model).findings
    rows_by_sensor = {
        sensor.name: (
            *((to_timestamp(time) - START) // SECOND for time in (sensor.started, sensor.ended)),
            sensor.row_count,
        )
        for sensor in finding.sensors
    }
    assert rows_by_sensor == {"bearing_temp": (724, 733, 10), "flow": (700, 719, 20)}
    assert all(name in finding.summary for name in rows_by_sensor)
    assert sum(sensor.share for sensor in finding.sensors) == pytest.approx(1, abs=1e-3)


def test_run_is_found_in_heavy_tailed_noise():
    rng = np.random.default_rng(0)
    model = train_model(make_readings(rng.standard_t(3, (3000, 6))), TrainingConfig())
    values = rng.standard_t(3, (3600, 6))
    values[800:832, 2] += 12
    [finding] = audit_window(make_readings(values), model).findings
    assert (finding.sensors[0].name, finding.row_count) == ("s2", pytest.approx(32, abs=2))


def test_recurring_spikes_do_not_raise_their_own_limit(optional_model):
    window = simulate_pump("a", 3600, 1)
    for row in range(50, 3600, 120):
        window = inject_fault(window, "vibration", row, row + 1, 20)
    assert len(audit_window(window, optional_model).findings) == 30


def generate_offset_window(seed):
    return inject_fault(simulate_pump("a", 3600, seed), "bearing_temp", 0, 3600, 20)


@pytest.fixture(params=["preceding window", "open drift"])
def offset_context(request):
    window = generate_offset_window(2)
    if request.param == "preceding window":
        return WindowContext([window])
    offsets = (window.values - simulate_pump("a", 3600, 2).values).mean(axis=0)
    return WindowContext(drift_offsets={"bearing_temp": offsets[SENSORS.index("bearing_temp")]})


def test_known_offset_is_recorded_as_drift_and_is_no_finding(model, offset_context):
    result = audit_window(generate_offset_window(1), model, lambda _: offset_context)
    assert result.findings == ()
    assert result.drift["bearing_temp"] == pytest.approx(20, rel=0.2)


@pytest.mark.parametrize("sensor", ["flow", "bearing_temp"])
def test_new_fault_is_found_beside_a_known_offset(model, offset_context, sensor):
    window = inject_fault(generate_offset_window(1), sensor, 800, 840, 15)
    result = audit_window(window, model, lambda _: offset_context)
    assert get_row_spans(result) == [(800, 839)]
    assert result.findings[0].sensors[0].name == sensor


def test_brief_fault_is_found_each_time_that_it_recurs(model):
    windows = [inject_fault(simulate_pump("a", 3600, seed), "flow", 800, 920, -15) for seed in range(1, 5)]
    assert get_row_spans(audit_window(windows[0], model, lambda _: WindowContext(windows[1:]))) == [(800, 919)]


def test_expected_value_stays_within_the_healthy_range():
    def generate_levels(seed):
        rng = np.random.default_rng(seed)
        return rng.uniform(1, 5, (3000, 1)) + rng.normal(0, 0.02, (3000, 5))

    history = generate_levels(0)
    values = generate_levels(1)
    values[500:520, 1:] += 25
    [finding] = audit_window(make_readings(values), train_model(make_readings(history), TrainingConfig())).findings
    assert all(0.9 < sensor.expected < 5.1 for sensor in finding.sensors)


def generate_turbine(seed, heading):
    """Return a wind direction, a counter, and four measurements. The machine is off for 100 rows in each 500."""
    rng = np.random.default_rng(seed)
    is_running = np.arange(3000) % 500 < 400
    load = is_running * (1 + 0.1 * generate_ar1_noise(rng, 3000, 1, 0.9)[:, 0])
    direction = (heading + 8 * generate_ar1_noise(rng, 3000, 1, 0.9)[:, 0]) % 360
    noise = is_running[:, None] * rng.normal(0, 0.01, (3000, 4))
    values = np.c_[
        direction,
        np.cumsum(load + noise[:, 0]),
        50 * (load + noise[:, 1]),
        9 * (load + noise[:, 2]),
        1500 * (load + noise[:, 3]),
    ]
    air = 20 + generate_ar1_noise(rng, 3000, 1, 0.5)
    return make_readings(np.c_[values, air], ("direction", "energy", "power", "current", "speed", "air"))


@pytest.mark.parametrize("has_model", [True, False])
@pytest.mark.parametrize("heading", [0, 180])
def test_angles_counters_and_off_periods_follow_the_profile(heading, has_model):
    model = train_model(generate_turbine(0, heading), TrainingConfig()) if has_model else None
    window = generate_turbine(1, heading)
    window.values[700:720, 0] = (window.values[700:720, 0] - 110) % 360
    result = audit_window(window, model)
    [sensor] = result.findings[0].sensors
    assert get_row_spans(result) == [(700, 719)]
    assert result.off_count >= 600
    assert (sensor.name, sensor.value) == ("direction", pytest.approx((heading - 110) % 360, abs=30))
    assert 0 <= sensor.expected < 360


EDGE_CASE_VALUES = st.sampled_from([0.0, 1.0, np.nan, np.inf, 1e100, -1e300, 1e-300]) | st.floats(-10, 10)


@given(arrays(float, st.tuples(st.integers(0, 80), st.just(8)), elements=EDGE_CASE_VALUES), st.booleans())
@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # an earlier test's garbage raises that
def test_arbitrary_values_give_finite_results(model, values, omit_model):
    result = audit_window(make_readings(values, SENSORS), None if omit_model else model)
    numbers = [
        number
        for finding in result.findings
        for contribution in finding.sensors
        for number in (contribution.expected, contribution.share)
    ]
    assert np.isfinite([result.threshold, *result.drift.values(), *numbers]).all()
    assert result.audited_count <= result.row_count == len(values)
