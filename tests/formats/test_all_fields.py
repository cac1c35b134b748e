"""Every value stored in format 1 reaches the right attribute, and is encoded again under the same key.

A round trip detects a renamed key. Comparing attributes with known values detects two keys that were swapped.
"""

import base64
import json
import math
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.records import select_rows
from worker.inputs.assembly import assemble_rows
from worker.inputs.config import AssemblyConfig
from worker.monitoring.backtesting.simulation import START
from worker.monitoring.config import AlertingConfig, TrainingConfig
from worker.monitoring.messages import OUTCOMES, TIERS, Alert, Command, Scores, ScoringOverrides, SensorContribution
from worker.monitoring.model.gate_result import GateResult
from worker.monitoring.overrides import AssetOverrides
from worker.monitoring.score_batches import ScoreBatch
from worker.monitoring.scoring.step import run_step
from worker.monitoring.scoring.watermark import deserialize_watermark_state
from worker.readings import HOUR, SECOND, Readings, Samples, TimeRange, to_datetime
from worker.services.model_files import read_model_file, write_model_file
from worker.services.retraining_digest import compute_input_digest
from worker.settings import load_settings
from worker.store import actions, blocks, episodes, models, outbox, recording, tables
from worker.store.config import RetrainingConfig
from worker.store.readings import load_readings
from worker.stream.forwarder.notifications import Notification
from worker.stream.record_messages import decode_record_message
from worker.stream.scorer import repartition
from worker.stream.state_records import AssetCheckpoint, PartitionLedger, decode_state_record, encode_state_record


def get_datetime(seconds_after_start):
    return to_datetime(START + seconds_after_start * SECOND)


RAISED_ALERT = Alert(
    id="episode-1",
    event="raised",
    kind="process",
    asset="pump",
    started=get_datetime(1),
    time=get_datetime(2),
    score=3.25,
    incdgof=41.5,
    tier="ordinary",
    model=2,
    summary="flow is low",
    sensors=(SensorContribution(name="flow", value=24.5, expected=31.75, share=0.875, factor=5.5, tier="strong"),),
)
FULL_COMMAND = Command(
    id="command-1",
    action="labelled",
    asset="pump",
    by="operator",
    time=get_datetime(3),
    episode=RAISED_ALERT,
    sensor="flow",
    label="fault",
    budget=2.5,
    since=get_datetime(4),
    until=get_datetime(5),
    ends="relearning",
    note="valve replaced",
)
FULL_ALERT = replace(
    RAISED_ALERT,
    event="escalated",
    assets=("pump", "fan"),
    notice=True,
    muted="shadow",
    by="engineer",
    label="normal",
    until=get_datetime(6),
    command=FULL_COMMAND,
)
READINGS = Readings("pump", ("a", "b"), np.array([START, START + SECOND]), np.array([[1.5, 2.5], [3.5, 4.5]]))
SAMPLES = Samples("pump", ("a", "b"), READINGS.times, np.array([1, 0], np.int32), np.array([5.5, 6.5]))
SCORES = Scores(
    readings=READINGS,
    model=2,
    sensors=("a", "b"),
    outcome=np.array([OUTCOMES.index("anomalous"), OUTCOMES.index("late")], np.uint8),
    score=np.array([1.25, 2.25]),
    incdgof=np.array([7.5, 8.5]),
    tier=np.array([TIERS.index("ordinary"), TIERS.index("strong")], np.uint8),
    alarm=np.ones(2, bool),
    top_sensor=np.ones(2, np.int32),
    missing=np.array([[False, True], [True, False]]),
)
MODEL_ARRAY_ATTRIBUTES = {
    "healthy": "healthy_values",
    "habits.least": "sensor_statistics.lower_limit",
    "habits.most": "sensor_statistics.upper_limit",
    "habits.low": "sensor_statistics.observed_min",
    "habits.high": "sensor_statistics.observed_max",
    "habits.rests": "sensor_statistics.max_boundary_run",
    "habits.repeats": "sensor_statistics.max_constant_run",
    "habits.dropouts": "sensor_statistics.max_missing_run",
    "habits.jitter": "sensor_statistics.typical_difference",
    "habits.grain": "sensor_statistics.resolution",
    "view.centre": "projection.centre",
    "view.scale": "projection.scale",
    "view.slopes": "projection.context_coefficients",
    "view.span": "projection.context_bounds",
    "view.whiten": "projection.whitening",
    "view.unwhiten": "projection.inverse_whitening",
    "view.precision": "projection.precision",
    "view.anchoring": "projection.neighbour_weight",
    "gauge.precision": "score_parameters.precision",
    "gauge.carry": "score_parameters.autocorrelation",
    "gauge.spread": "score_parameters.residual_std",
    "gauge.usual": "score_parameters.component_medians",
    "gauge.weights": "score_parameters.weights",
}


@pytest.fixture
def source_directory():
    return Path(__file__).with_name("1") / "all_fields"


@pytest.fixture
def read_stored(stored_directory):
    """A function that returns the bytes of a stored file."""
    return lambda name: (stored_directory / name).read_bytes()


@pytest.fixture
def checkpoint(read_stored):
    return decode_state_record(read_stored("asset.msgpack"), AssetCheckpoint, "state")


@pytest.fixture
def model(stored_directory):
    asset, model = read_model_file(stored_directory / "model.json")
    assert asset == "pump"
    return model


@pytest.fixture
def continuation(read_stored):
    """The input that followed the checkpoint, and the output of the release that stored it."""
    return json.loads(read_stored("next.json"))


def select_stored_keys(document, stored):
    """Return `document` without the keys that `stored` lacks at any depth, which later formats added."""
    if isinstance(stored, dict):
        return {key: select_stored_keys(document[key], value) for key, value in stored.items()}
    if isinstance(stored, list):
        return [select_stored_keys(item, value) for item, value in zip(document, stored, strict=True)]
    return document


def assert_attributes(record, expected_values):
    """Assert that each dotted attribute path of `record` has its expected value."""
    assert {path: attrgetter(path)(record) for path in expected_values} == expected_values


@pytest.mark.parametrize(
    ("name", "record_type"), [("asset.msgpack", AssetCheckpoint), ("ledger.msgpack", PartitionLedger)]
)
def test_state_record_round_trips(read_stored, name, record_type):
    encoded = encode_state_record(decode_state_record(read_stored(name), record_type, "state"))
    stored = msgspec.msgpack.decode(read_stored(name))
    assert select_stored_keys(msgspec.msgpack.decode(encoded), stored) == stored


@pytest.mark.parametrize(("name", "record_type"), [("notification.json", Notification), ("command.json", Command)])
def test_json_record_round_trips(read_stored, name, record_type):
    encoded = msgspec.json.encode(msgspec.json.decode(read_stored(name), type=record_type))
    assert json.loads(encoded) == json.loads(read_stored(name))


def test_model_file_round_trips(read_stored, model, tmp_path):
    write_model_file(tmp_path / "exported.json", "pump", model)
    exported = json.loads((tmp_path / "exported.json").read_bytes())
    stored = json.loads(read_stored("model.json"))
    del stored["checksum"], stored["meta"]["format"]  # an export has the current format
    assert select_stored_keys(exported, stored) == stored


def test_checkpoint_attributes_have_the_stored_values(read_stored, checkpoint):
    _, document = msgspec.msgpack.decode(read_stored("asset.msgpack"))
    assert_attributes(
        checkpoint,
        {
            "group_silence_id": "silence-1",
            "resume_count": 6,
            "state.asset": "pump",
            "state.model_version": 2,
            "state.sensors": tuple(document["state"]["sensors"]),
            "state.overrides": ScoringOverrides(budget=3.5, suspended="maintenance", ignored_sensors=("vibration",)),
            "state.watermark": START + 299 * SECOND,
            "state.unknown_sensors": ("extra",),
            "state.watermark_state": document["state"]["clock"],
            "state.sensor_states": document["state"]["instruments"],
            "state.window_state": document["state"]["window"],
            "state.alarm_state": document["state"]["alarm"],
            "assembly.asset": "pump",
            "assembly.sensors": ("a", "b"),
            "assembly.progress": document["assembly"]["marks"],
            "assembly.tag_states": document["assembly"]["tags"],
            "assembly.pending_samples": document["assembly"]["waiting"],
            "assembly.rejected_sample_count": 2,
        },
    )
    assert [(episode.alert.kind, episode.cause, episode.sensors) for episode in checkpoint.state.open_episodes] == [
        ("sensor", "stuck", ("pressure",)),
        ("process", "", ()),
    ]


def test_scoring_resumes_from_checkpoint_and_clears_episodes_under_their_ids(checkpoint, model, continuation):
    state = replace(checkpoint.state, overrides=ScoringOverrides(budget=3.5))
    times = np.array(continuation["times"])
    readings = Readings("pump", tuple(continuation["sensors"]), times, np.array(continuation["values"]))
    state, scores, alerts = run_step(model, state, readings, AlertingConfig())
    np.testing.assert_allclose(scores.score, np.array(continuation["scores"], float), rtol=1e-6)
    assert scores.outcome.tolist() == continuation["outcomes"]
    assert [[alert.id, alert.event, alert.kind] for alert in alerts if alert.event != "updated"] == continuation[
        "alerts"
    ]
    # These bytes are NumPy records, whose field order is part of the format.
    watermark_fields = ["watermark", "previous_watermark", "filter_time", "last_interval", "is_filter_current"]
    actual, expected = (
        deserialize_watermark_state(serialized)[watermark_fields].item()
        for serialized in (state.watermark_state, bytes.fromhex(continuation["clock"]))
    )
    assert actual == expected
    assert state.sensor_states.hex() == continuation["instruments"]


def test_assembly_resumes_from_checkpoint(checkpoint, continuation):
    times = START + SECOND * np.array([12, 13, 13, 16, 16, 20, 20, 24, 24])
    columns = np.array([1, 0, 1, 0, 1, 0, 1, 0, 1], np.int32)
    samples = Samples("pump", ("a", "b", "c"), times, columns, np.arange(9) + 20.5)
    assembly, rows = assemble_rows(checkpoint.assembly, samples, AssemblyConfig(), max_sensor_count=2)
    assert rows.times.tolist() == continuation["assembled_times"]
    assert rows.values.tolist() == continuation["assembled_values"]
    assert json.loads(msgspec.json.encode(assembly)) == continuation["assembly"]


def test_ledger_attributes_have_the_stored_values(read_stored):
    ledger = decode_state_record(read_stored("ledger.msgpack"), PartitionLedger, "state")
    assert ledger == PartitionLedger(next_command_offset=4, outbox_cursor=(5, "episode-2"), open_alerts=[FULL_ALERT])


def test_notification_attributes_have_the_stored_values(read_stored):
    assert msgspec.json.decode(read_stored("notification.json"), type=Notification) == Notification(
        alert=FULL_ALERT, partition=3, published_at=get_datetime(7), last_notified=RAISED_ALERT, is_delivered=True
    )


@pytest.mark.parametrize(
    ("name", "block"), [("routed_readings.msgpack", READINGS), ("routed_samples.msgpack", SAMPLES)]
)
def test_repartition_message_decodes_and_encodes(read_stored, name, block):
    decoded = repartition.decode_messages("by-asset", [SimpleNamespace(value=lambda: read_stored(name))])
    [decoded_block] = decoded.keyed
    np.testing.assert_equal(msgspec.structs.asdict(decoded_block), msgspec.structs.asdict(block))
    assert list(repartition.encode_block(block)) == [read_stored(name)]


def test_record_chunk_decodes_to_current_records(read_stored):
    [chunk] = decode_record_message(read_stored("chunk.msgpack"))
    assert_attributes(chunk, {"format": 1, "asset": "pump", "model": 2, "sensors": ("a", "b")})
    [(_, records)] = blocks.join_chunks([chunk])
    [(_, expected)] = blocks.join_chunks(
        blocks.encode_chunks(ScoreBatch.from_scores(msgspec.structs.replace(SCORES, alarm=np.zeros_like(SCORES.alarm))))
    )
    assert records.tobytes() == expected.tobytes()


def test_model_attributes_have_the_stored_values(read_stored, model):
    metadata = json.loads(read_stored("model.json"))["meta"]
    training_config = TrainingConfig(
        method="paper", budget=2.5, k=8, reference_rows=64, off="speed < 5", grace=3.0, context=("suction",)
    )
    assert_attributes(
        model,
        {
            "version": 2,
            "sensors": tuple(metadata["sensors"]),
            "context_sensors": ("suction",),
            "off_sensor": "speed",
            "first_time": START - 3000 * SECOND,
            "last_time": START - SECOND,
            "sample_interval": SECOND,
            "training_config": training_config,
            "off_parameters.grace_period": 3 * SECOND,
            "off_parameters.off_low": -math.inf,
            "off_parameters.off_high": math.nextafter(5, 0),
            "dense_region_distance": metadata["crowding"],
            "peak_distribution.peaks": tuple(metadata["tail"]["peaks"]),
            "peak_distribution.scale": metadata["tail"]["slope"],
            "peak_distribution.months": metadata["tail"]["months"],
            "peak_distribution.median": metadata["tail"]["usual"],
            "peak_distribution.min_threshold": metadata["tail"]["least"],
            "report.row_count": 3001,
            "report.usable_row_count": 2967,
            "report.trained_row_count": 2966,
            "report.excluded_sensors": {"spare": "it is empty"},
            "report.constant_sensors": ("current",),
            "report.trending_sensors": ("motor_temp",),
            "report.faults": ((START - 90, START - 80),),
            "report.rare_modes": ((START - 70, START - 60),),
            "report.is_budget_supported": True,
            "report.lines": tuple(metadata["report"]["lines"]),
        },
    )


def test_model_arrays_have_the_stored_values(read_stored, model):
    document = json.loads(read_stored("model.json"))
    content = base64.b64decode(document["arrays"])
    offset = 0
    for key, (dtype, shape) in sorted(document["meta"]["layout"].items()):
        array = np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape)
        offset += math.ceil(array.nbytes / 8) * 8
        if not key.startswith("reference."):  # the detector's own arrays, covered by the round trip
            np.testing.assert_array_equal(attrgetter(MODEL_ARRAY_ATTRIBUTES[key])(model), array, err_msg=key)


def test_model_entry_has_the_stored_values(stored_engine):
    [entry] = models.list_models(stored_engine, "pump", status="in use")
    model = models.load_model_in_use(stored_engine, "pump")
    assert entry == models.ModelEntry(
        asset="pump",
        version=2,
        status="in use",
        origin="retrain",
        fleet="pump*",
        trained_at=get_datetime(9),
        trained_by="trainer",
        promoted_at=get_datetime(10),
        promoted_by="promoter",
        approved_by="approver",
        replaced_version=1,
        started=get_datetime(-3000),
        ended=get_datetime(-1),
        threshold=pytest.approx(model.threshold),
        sensors=model.sensors,
        gates=(GateResult(name="false alarms", passed=True, detail="0 episodes"),),
        anchor_version=1,
        input_digest="abc123",
        latest_reading_at=get_datetime(8),
    )
    assert_attributes(model, {"version": 2, "trained_at": START + 9 * SECOND, "approved_at": START + 9 * SECOND})


def test_episode_record_has_the_stored_values(stored_engine):
    assert episodes.list_episodes(stored_engine, "*", only_open=False, limit=5) == [
        episodes.EpisodeRecord(
            id="episode-1",
            asset="pump",
            kind="process",
            started=get_datetime(1),
            ended=get_datetime(40),
            tier="ordinary",
            score=3.25,
            incdgof=41.5,
            model=2,
            summary="flow is low",
            ending="back to normal",
            top_sensor="flow",
            sensors=RAISED_ALERT.sensors,
            assets=("pump", "fan"),
            muted="shadow",
            acknowledged_by="operator",
            acknowledged_at=get_datetime(27),
            label="fault",
            labelled_by="operator",
            labelled_at=get_datetime(3),
            audit="confirmed",
            peak_score=3.25,
            peak_sensor="flow",
            present_score=3.25,
            present_sensor="flow",
        )
    ]
    [row] = select_rows(stored_engine, tables.episode_sensors)
    assert (row.episode, row.sensor, row.value, row.expected, row.factor) == ("episode-1", "flow", 24.5, 31.75, 5.5)


def test_stored_commands_round_trip(stored_engine):
    documents = [row.command for row in select_rows(stored_engine, tables.actions)]
    commands = msgspec.convert(documents, list[Command])
    assert commands[0] == FULL_COMMAND
    assert json.loads(msgspec.json.encode(commands)) == documents


def test_stored_commands_restore_every_override(stored_engine):
    registry = actions.load_overrides(stored_engine)
    relearning_command = Command(
        id="command-5",
        action="relearning",
        asset="pump",
        by="operator",
        time=get_datetime(25),
        sensor="flow",
        since=get_datetime(4),
        note="valve replaced",
    )
    assert registry.get_asset_overrides("pump") == AssetOverrides(
        suspended="retired",
        shadow=True,
        budget=2.5,
        shelves={"pressure": START + HOUR},
        relearning={"flow": relearning_command},
    )
    # `fan*` was put in shadow mode, and then `fan-1` was taken out of it.
    assert [registry.get_asset_overrides(asset).shadow for asset in ("fan-1", "fan-2")] == [False, True]


def test_block_has_the_stored_values(stored_engine):
    stored = load_readings(stored_engine, "pump")
    np.testing.assert_equal(msgspec.structs.asdict(stored.readings), msgspec.structs.asdict(READINGS))
    np.testing.assert_array_equal(stored.excluded_mask, SCORES.missing)
    for name in ("score", "incdgof", "model", "outcome", "tier"):
        np.testing.assert_array_equal(stored.results[name], getattr(SCORES, name), err_msg=name)


def test_outbox_and_offsets_have_the_stored_values(stored_engine):
    assert outbox.list_alerts_after(stored_engine, 0) == [(1, FULL_ALERT)]
    assert recording.load_offsets(stored_engine, "recorder") == {("alerts", 1): 17}


def test_retraining_digest_of_default_inputs_is_unchanged():
    digest = compute_input_digest(None, [], [], AssetOverrides(), load_settings().retraining, {})
    assert digest == "4ce022d3d6fbbef52b9bdf6b315cc9445d0ce71f3aaa261013ee424087429b4f"


def test_retraining_digest_of_all_inputs_is_unchanged(read_stored):
    command = msgspec.json.decode(read_stored("command.json"), type=Command)
    digest = compute_input_digest(
        anchor_version=1,
        fault_ranges=[TimeRange(10, 15)],
        normal_ranges=[TimeRange.from_inclusive(20, 30)],
        overrides=AssetOverrides(budget=2.5, relearning={None: command, "flow": command}),
        config=RetrainingConfig(days=7, max_drift=0.5),
        limits={"flow": (0.0, math.inf)},
    )
    assert digest == "35adb3fffcaf6de6987eedf91120b1813c842caa17095216236378222700ae0a"
