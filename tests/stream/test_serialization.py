import json
from itertools import compress
from operator import attrgetter
from unittest.mock import patch

import jsonschema
import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.docs.reference import DOCS
from worker.monitoring.messages import OUTCOMES, Scores
from worker.monitoring.score_batches import ScoreBatch
from worker.readings import SECOND, Readings, to_datetime, to_timestamp
from worker.store import blocks
from worker.stream import json_templates, serialization
from worker.stream.record_messages import decode_record_message, encode_record_messages
from worker.stream.serialization import NativeReading, Score, encode_readings, encode_scores

SCORE_SCHEMA = jsonschema.Draft202012Validator(json.loads((DOCS / "schemas/score.json").read_text()))
SENSOR_NAMES = st.text(max_size=4) | st.text('\0,"[]}\\é', max_size=70)
NUMBERS = st.floats(allow_infinity=False)


@st.composite
def generate_scores(draw, sensors=None):
    sensors = sensors or tuple(draw(st.lists(SENSOR_NAMES, min_size=1, max_size=4, unique_by=str.casefold)))
    row_count = draw(st.integers(1, 6))
    times = draw(arrays(np.int64, row_count, elements=st.integers(-2_208_988_800 * SECOND, 2 * 10**17)))
    values = draw(arrays(np.float64, (row_count, len(sensors)), elements=NUMBERS))
    outcome = draw(arrays(np.uint8, row_count, elements=st.integers(0, len(OUTCOMES) - 1)))
    score, incdgof = draw(arrays(np.float64, (2, row_count), elements=NUMBERS))
    tier = draw(arrays(np.uint8, row_count, elements=st.integers(0, 3)))
    missing = draw(st.none() | arrays(np.bool_, values.shape))
    readings = Readings(draw(st.text(min_size=1)), sensors, times, values)
    extrapolated = draw(st.none() | arrays(np.bool_, row_count))
    top_sensor = np.minimum(tier.astype(np.int32), len(sensors) - 1)
    return Scores(readings, 3, sensors, outcome, score, incdgof, tier, tier > 0, top_sensor, missing, extrapolated)


def get_present_values(sensors, row):
    return {sensor: value for sensor, value in zip(sensors, row, strict=True) if not np.isnan(value)}


@given(generate_scores())
def test_score_message_matches_the_schema_and_holds_exact_values(scores):
    readings = scores.readings
    for row, message in zip(range(len(readings)), encode_scores(ScoreBatch.from_scores(scores)), strict=True):
        SCORE_SCHEMA.validate(json.loads(message))
        actual = msgspec.json.decode(message, type=Score)
        assert (actual.asset, to_timestamp(actual.time), actual.model) == (readings.asset, readings.times[row], 3)
        assert actual.values == get_present_values(scores.sensors, readings.values[row])
        assert (actual.reason or actual.status) == OUTCOMES[scores.outcome[row]]
        expected_missing = [] if scores.missing is None else list(compress(scores.sensors, scores.missing[row]))
        assert (actual.missing or []) == expected_missing
        assert actual.outside_trained_range == (scores.extrapolated is not None and scores.extrapolated[row])
        np.testing.assert_array_equal(
            np.array([actual.score, actual.incdgof], float), [scores.score[row], scores.incdgof[row]]
        )


@given(generate_scores())
def test_score_messages_do_not_depend_on_the_chunk_size(scores):
    expected = list(encode_scores(ScoreBatch.from_scores(scores)))
    with patch.object(json_templates, "CHUNK_CELL_COUNT", 7):
        assert list(encode_scores(ScoreBatch.from_scores(scores))) == expected


def concatenate_scores(parts):
    def concatenate_column(name):
        return np.concatenate([attrgetter(name)(part) for part in parts])

    readings = Readings("", parts[0].sensors, *map(concatenate_column, ("readings.times", "readings.values")))
    rows = Scores(readings, 0, (), *map(concatenate_column, Scores.__struct_fields__[3:]))
    row_offsets = np.cumsum([0, *(len(part.outcome) for part in parts)])
    names = ("readings", "model", "sensors")
    return ScoreBatch(*([getattr(part, name) for part in parts] for name in names), row_offsets, rows)


@given(st.lists(generate_scores(("flow", "level")) | generate_scores(("heat", "flow")), min_size=1, max_size=6))
def test_batching_preserves_messages_and_record_chunks(parts):
    parts = [
        msgspec.structs.replace(
            part,
            model=index % 2 + 1,
            missing=np.isnan(part.readings.values) if part.missing is None else part.missing,
            extrapolated=part.alarm,
        )
        for index, part in enumerate(parts)
    ]
    with patch.object(blocks, "TARGET_CHUNK_BYTES", 100):
        for encode in (encode_scores, blocks.encode_chunks):
            expected = [message for part in parts for message in encode(ScoreBatch.from_scores(part))]
            actual = encode(concatenate_scores(parts))
            assert list(map(msgspec.msgpack.encode, actual)) == list(map(msgspec.msgpack.encode, expected))


@given(generate_scores())
def test_reading_message_holds_exact_values_and_omits_missing_ones(scores):
    readings = scores.readings
    assert [msgspec.json.decode(message, type=NativeReading) for message in encode_readings(readings)] == [
        NativeReading(readings.asset, to_datetime(timestamp), get_present_values(readings.sensors, row))
        for timestamp, row in zip(readings.times, readings.values, strict=True)
    ]


@pytest.mark.parametrize(("row_count", "sensor_count"), [(0, 3), (3, 0), (70_000, 1), (2, 2000)])
def test_encode_readings_yields_one_message_per_row_for_any_shape(row_count, sensor_count):
    sensors = tuple(f"{number:0250}" for number in range(sensor_count))
    value = -np.pi * 1e-300
    readings = Readings("a", sensors, np.arange(row_count), np.full((row_count, sensor_count), value))
    messages = list(map(json.loads, encode_readings(readings)))
    assert [message["values"] for message in messages] == [dict.fromkeys(sensors, value)] * row_count
    assert len({message["time"] for message in messages}) == row_count


@given(generate_scores())
def test_record_chunks_round_trip_from_scorer_to_recorder(scores):
    with patch.object(blocks, "TARGET_CHUNK_BYTES", 100):
        chunks = blocks.encode_chunks(ScoreBatch.from_scores(scores))
    with patch.object(serialization, "MAX_PART_BYTES", 400):
        values = [value for _, value in encode_record_messages(chunks)]
    [(chunk, records)] = blocks.join_chunks(chunk for value in values for chunk in decode_record_message(value))
    assert (chunk.asset, chunk.model, chunk.sensors) == (scores.readings.asset, 3, scores.sensors)
    np.testing.assert_array_equal(records["time"], scores.readings.times)
    np.testing.assert_array_equal(records["values"], scores.readings.values)
    for column in ("outcome", "score", "incdgof", "tier"):
        np.testing.assert_array_equal(records[column], getattr(scores, column))
