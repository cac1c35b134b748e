"""The same readings give the same scores in every input layout."""

import numpy as np
import pytest
from msgspec.structs import replace

from tests.support.layouts import LAYOUTS, PLAIN_LAYOUTS, build_message, build_messages, decode_and_assemble
from worker.inputs.config import InputConfig, SourceConfig
from worker.inputs.files.options import FileOptions
from worker.inputs.files.reader import read_export
from worker.monitoring.backtesting.simulation import START, inject_fault, simulate_pump
from worker.monitoring.config import AlertingConfig, TrainingConfig
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import run_step
from worker.monitoring.training.trainer import train_model
from worker.readings import SECOND
from worker.store import database, models


def compute_scores(model, readings):
    return run_step(model, AssetState(readings.asset), readings, AlertingConfig()).scores.score


def omit_unchanged_values(encode):
    """Return an encoder that reports by exception: it passes only changed values to `encode`."""
    last_values = {}

    def encode_changes(asset, timestamp, values):
        changed_values = {tag: value for tag, value in values.items() if last_values.get(tag) != value}
        last_values.update(values)
        return encode(asset, timestamp, changed_values)

    return encode_changes


@pytest.mark.parametrize("file_name", ["skab-valve1-0.csv", "made-pi.csv"])
def test_export_scores_equally_in_every_layout_with_report_by_exception(shared_directory, file_name):
    path = shared_directory / "data/wild" / file_name
    [readings] = read_export(path, FileOptions(), "line.unit", InputConfig()).read_all()
    model = train_model(readings.select_rows(slice(400)), TrainingConfig(reference_rows=128))
    expected_scores = compute_scores(model, readings)
    for encode, source in PLAIN_LAYOUTS.values():
        if source.resolve_mapping().assemble:
            encode = omit_unchanged_values(encode)
        rows, rejected = decode_and_assemble(build_messages(encode, readings), source)
        assert not rejected
        np.testing.assert_array_equal(compute_scores(model, rows["line.unit"]), expected_scores)


def test_long_file_and_equivalent_messages_give_the_same_rows(shared_directory):
    path = shared_directory / "data/wild/ufl-long.dat"
    lines = [line.split(",") for line in path.read_text().split()]
    messages = [build_message({"time": timestamp, "value": value}, tag) for tag, timestamp, value in lines]
    rows, _ = decode_and_assemble(messages, SourceConfig(layout="tag"))
    fleet = read_export(path, FileOptions(split_tags=":"), None, InputConfig()).read_all()
    assert {readings.asset for readings in fleet} == rows.keys()
    for readings in fleet:
        np.testing.assert_array_equal(rows[readings.asset].times, readings.times)
        np.testing.assert_array_equal(rows[readings.asset].select_columns(readings.sensors), readings.values)


def test_worker_scores_every_layout_equally_across_restart(deployment):
    model = train_model(simulate_pump("pump", 3000), TrainingConfig(reference_rows=256))
    readings = inject_fault(simulate_pump("pump", 200, 1, START + 3000 * SECOND), "flow", 90, 120, -20)
    layouts = [*PLAIN_LAYOUTS.values(), LAYOUTS["connect flat"]]
    engine = database.connect(deployment.settings["db"])
    sources = []
    for index, (_, source) in enumerate(layouts):
        models.save_model(engine, f"line.{index}", model)
        deployment.create_topic(f"in{index}.a", partitions=2)
        topic_pattern = "^" + deployment.get_topic_name(f"in{index}")
        sources.append({"topic": topic_pattern, "layout": source.layout, "envelope": source.envelope})
    engine.dispose()

    # The first worker stops while the last rows are still pending in assembly.
    for row_slice, scored_row_count in ((slice(100), 90), (slice(100, 200), 200)):
        for index, (encode, _) in enumerate(layouts):
            messages = build_messages(encode, replace(readings, asset=f"line.{index}").select_rows(row_slice))
            deployment.produce([(message.key(), message.value()) for message in messages], f"in{index}.a")
        worker = deployment.start_worker("--agents", "scorer", inputs={"sources": sources})
        score_count = scored_row_count * len(layouts)
        worker.wait_until(lambda min_count=score_count: len(deployment.read_messages("scores")) >= min_count)
        worker.stop()

    scores = deployment.read_json("scores")
    expected_scores = compute_scores(model, readings).tolist()
    for index in range(len(layouts)):
        assert [score["score"] for score in scores if score["asset"] == f"line.{index}"] == expected_scores, index
    assert not deployment.read_messages("dead-letters")
