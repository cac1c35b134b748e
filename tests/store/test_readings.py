import numpy as np
from msgspec.structs import replace

from tests.support.records import make_alert, make_command, make_scores, select_rows, write_records
from worker.monitoring.backtesting.simulation import START, simulate_pump
from worker.monitoring.overrides import build_action_alert
from worker.readings import HOUR, SECOND, Readings, TimeRange, to_datetime
from worker.store import assets, tables
from worker.store.database import connect
from worker.store.readings import delete_expired_readings, iterate_readings, load_readings, sample_readings


def test_load_readings_returns_exact_values_in_time_order(engine):
    readings = simulate_pump("pump", 8000)
    readings.values[5, 2] = np.nan
    for rows in np.array_split(np.random.default_rng(0).permutation(8000), 5):
        write_records(engine, [make_scores(readings.select_rows(rows))])
    stored = load_readings(engine, "pump", TimeRange(readings.times[3], readings.times[7501]))
    np.testing.assert_array_equal(stored.readings.values, readings.values[3:7501])
    np.testing.assert_array_equal(stored.readings.times, readings.times[3:7501])
    np.testing.assert_array_equal(stored.results["score"], make_scores(readings).score[3:7501])
    assert [window.readings for window in select_rows(engine, tables.windows)] == [3600, 3600, 800]


def test_load_readings_merges_blocks_with_different_sensors(engine):
    first = Readings("pump", ("a", "b"), np.array([START]), np.array([[1.0, 2.0]]))
    second = Readings("pump", ("c", "a"), np.array([START + 1]), np.array([[3.0, 4.0]]))
    write_records(engine, [make_scores(first), make_scores(second)])
    values = load_readings(engine, "pump").readings.select_columns(("a", "b", "c"))
    np.testing.assert_array_equal(values, [[1, 2, np.nan], [4, np.nan, 3]])


def test_load_readings_of_unknown_asset_is_empty(engine):
    assert len(load_readings(engine, "unknown").readings) == 0


def test_iterate_readings_yields_each_reading_of_the_range_once(engine, monkeypatch):
    monkeypatch.setattr("worker.store.readings.CHUNK_READING_COUNT", 3000)
    readings = simulate_pump("pump", 8000)
    write_records(engine, [make_scores(readings)])
    chunks = list(iterate_readings(engine, "pump", TimeRange(readings.times[3], readings.times[7501])))
    assert [len(chunk) for chunk in chunks] == [3597, 3600, 301]
    np.testing.assert_array_equal(np.concatenate([chunk.times for chunk in chunks]), readings.times[3:7501])


def test_readings_expire_by_arrival_time_unless_labelled(engine):
    readings = simulate_pump("pump", 3 * 3600)
    raised = make_alert(started=START + HOUR + SECOND)
    cleared = replace(raised, event="cleared", time=to_datetime(START + HOUR + 9 * SECOND))
    label = build_action_alert(make_command("labelled", episode=raised, label="fault"))
    expired_scores = [make_scores(readings.select_rows(slice(3600, None))), make_scores(simulate_pump("typo", 1))]
    write_records(engine, expired_scores, [raised, cleared], now=100)
    write_records(engine, [make_scores(readings.select_rows(slice(3600)))], [label], now=300)
    assert delete_expired_readings(engine, 200) == 2
    np.testing.assert_array_equal(load_readings(engine, "pump").readings.times, readings.times[:7200])
    assert assets.list_assets(engine) == ["pump"]
    assert len(select_rows(engine, tables.episodes)) == 1


def test_sample_readings_covers_the_whole_history_and_required_ranges(sqlite_url):
    engine = connect(sqlite_url)
    write_records(engine, [make_scores(simulate_pump("pump", 240 * 60, sample_interval=60 * SECOND))])
    required_time = START + 100 * HOUR
    required_range = TimeRange.from_inclusive(required_time, required_time)
    times = sample_readings(engine, "pump", TimeRange(), 1440, [required_range]).readings.times
    assert 1200 < len(times) < 1700
    assert required_time in times
    assert len(set((times - START) // (48 * HOUR))) == 5
    assert len(set(times // HOUR % 24)) > 12
