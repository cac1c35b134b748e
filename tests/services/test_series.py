import numpy as np
import pytest

from tests.support.console import LIVE_START, record_asset
from tests.support.records import make_scores, write_records
from worker.monitoring.backtesting.simulation import START, simulate_pump
from worker.monitoring.config import AlertingConfig, TrainingConfig
from worker.monitoring.training.trainer import train_model
from worker.readings import HOUR, SECOND, Readings, to_datetime
from worker.services.errors import NotFoundError
from worker.services.fleet import get_asset_status
from worker.services.series import SeriesQuery, UnscoredPeriod, load_series
from worker.store import models


def get_series(engine, **query):
    return load_series(engine, get_asset_status(engine, AlertingConfig(), START, "pump"), SeriesQuery(**query), START)


@pytest.mark.parametrize("start", [START + 1000 * SECOND, START - 700 * HOUR])
def test_series_keeps_single_extremes_across_chunks(engine, monkeypatch, start):
    monkeypatch.setattr("worker.store.readings.CHUNK_READING_COUNT", 1000)
    readings = simulate_pump("pump", 10_800)
    readings.values[5000, 0] = 1e6
    readings.values[[2001, 9001], 1] = -1e6, 1e6
    write_records(engine, [make_scores(readings)])
    series = get_series(engine, start=to_datetime(start), sensors=readings.sensors[1:2], bucket_count=50)
    [sensor] = series.sensors
    assert series.reading_count == np.sum(readings.times >= start)
    assert max(len(series.score.times), len(sensor.times)) <= 102
    assert series.score.times[series.score.values.index(500)] == to_datetime(readings.times[5000])
    assert [sensor.times[sensor.values.index(value)] for value in (-1e6, 1e6)] == [
        to_datetime(time) for time in readings.times[[2001, 9001]]
    ]


def test_short_range_is_returned_whole_with_its_stops(engine):
    outcomes = ["normal"] * 10 + ["off"] * 20 + ["normal"] * 10 + ["late"] + ["off"] * 9
    readings = simulate_pump("pump", len(outcomes))
    write_records(engine, [make_scores(readings, outcomes)])
    series = get_series(engine, sensors=("flow",))
    times = list(map(to_datetime, readings.times))
    assert series.sensors[0].values == readings.select_columns(("flow",))[:, 0].tolist()
    assert series.unscored == [UnscoredPeriod(times[10], times[29], "off"), UnscoredPeriod(times[41], times[49], "off")]
    assert [score is None for score in series.score.values] == [outcome != "normal" for outcome in outcomes]
    with pytest.raises(NotFoundError, match="no sensor 'flwo'"):
        get_series(engine, sensors=("flwo",))


def test_counter_is_charted_as_its_rate_although_the_rows_are_downsampled(local_worker):
    readings = local_worker.generate_readings(6000)
    flow = readings.select_columns(("flow",))
    values = np.hstack([readings.values, np.cumsum(flow, axis=0)])
    readings = Readings("pump", (*readings.sensors, "total"), readings.times, values)
    model = train_model(readings.select_rows(slice(3000)), TrainingConfig(reference_rows=256))
    models.save_model(local_worker.engine, "pump", model)
    write_records(local_worker.engine, [make_scores(readings.select_rows(slice(3000, None)), model=1)])
    [total] = get_series(local_worker.engine, sensors=("total",), bucket_count=20).sensors
    assert total.conversion == "rate an hour"
    assert max(total.values[1:]) == pytest.approx(3600 * flow[3001:].max(), rel=1e-3)
    assert total.expected[1:] == pytest.approx(total.values[1:], rel=0.2)


def test_band_holds_healthy_readings_and_the_map_shows_only_the_faulty_sensor(local_worker):
    record_asset(local_worker.engine, "pump", -200)
    series = get_series(local_worker.engine, start=to_datetime(LIVE_START), sensors=("flow",))
    [flow] = series.sensors
    is_in_band = np.abs(np.subtract(flow.values, flow.expected)) <= flow.band
    assert is_in_band[:480].mean() > 0.95
    assert np.mean(np.abs(np.subtract(flow.values, flow.expected))[:480] / flow.band[:480]) > 0.1
    assert not is_in_band[480:].any()
    assert {name for name, row in series.deviations.items() if np.nanmax(np.abs(np.array(row, float))) > 10} == {"flow"}
    assert max(series.deviations["flow"][-30:]) < -10 < min(series.deviations["flow"][:120])
