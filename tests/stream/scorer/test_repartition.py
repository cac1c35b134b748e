import msgspec
import numpy as np
from confluent_kafka import Message

from worker.readings import Readings, Samples
from worker.stream.scorer.repartition import decode_messages, encode_block, merge_partitions

MAX_MESSAGE_BYTES = 1_000_000


def decode_values(values):
    return decode_messages("by-asset", [Message(value=value) for value in values])


def make_samples(sensor, *times):
    return Samples("a", (sensor,), np.array(times), np.zeros(len(times), np.int32), np.array(times, float))


def test_message_keeps_the_stored_field_order():
    [message] = encode_block(make_samples("x", 7))
    expected = [1, "a", ["x"], np.int64(7).tobytes(), np.float64(7).tobytes(), np.int32(0).tobytes()]
    assert msgspec.msgpack.decode(message) == expected


def test_large_block_round_trips_in_messages_within_the_size_limit():
    block = Readings("a", tuple(map(str, range(50))), np.arange(10_000), np.random.default_rng(0).random((10_000, 50)))
    messages = list(encode_block(block))
    assert max(map(len, messages)) < MAX_MESSAGE_BYTES
    decoded = decode_values([*messages, b"invalid"])
    np.testing.assert_array_equal(np.concatenate([chunk.values for chunk in decoded.keyed]), block.values)
    assert [index for index, _ in decoded.rejected] == [len(messages)]


def test_merge_partitions_sorts_samples_of_several_partitions_by_time():
    [merged] = merge_partitions([[make_samples("x", 1, 4)], [make_samples("y", 2, 3)]])
    assert [merged.sensors[column] for column in merged.columns] == ["x", "y", "y", "x"]
    assert merged.times.tolist() == merged.values.tolist() == [1, 2, 3, 4]


def test_merge_partitions_keeps_the_order_of_a_single_partition():
    [block] = merge_partitions([[make_samples("x", 4, 1)], []])
    assert block.times.tolist() == [4, 1]


def test_many_distinct_sensor_names_stay_within_size_and_memory_limits():
    sensors = tuple(f"{number:0250}" for number in range(5000))
    indices = np.arange(5000)
    messages = list(encode_block(Samples("a", sensors, indices, indices.astype(np.int32), indices * 1.0)))
    assert max(map(len, messages)) < MAX_MESSAGE_BYTES
    blocks = decode_values(messages).keyed
    assert tuple(block.sensors[column] for block in blocks for column in block.columns) == sensors
    rows = [Readings("a", (sensor,), indices[:1], np.ones((1, 1))) for sensor in sensors]
    assert sum(block.values.size for block in merge_partitions([rows[::2], rows[1::2]])) == 5000
