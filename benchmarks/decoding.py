"""CPU time to decode each message layout, relative to the native layout, and to assemble its samples into rows."""

import gc
import time
from dataclasses import dataclass, field
from statistics import median

from confluent_kafka import Consumer, Message, Producer, TopicPartition

from tests.support.layouts import LAYOUTS, PLAIN_LAYOUTS, build_messages, create_decoder
from worker.inputs.assembly import assemble_rows
from worker.inputs.config import AssemblyConfig
from worker.inputs.decoding.decoder import MessageDecoder
from worker.monitoring.backtesting.simulation import SENSORS, simulate_pump
from worker.readings import Readings, Samples

BATCH_READING_COUNT = 2000  # each reading has 8 sensors
ROUND_COUNT = 60
ASSEMBLY_CONFIG = AssemblyConfig()


@dataclass
class DecodingCase:
    """One batch of messages, and the CPU seconds measured in each round."""

    decoder: MessageDecoder
    messages: list[Message]
    decoding_seconds: list[float] = field(default_factory=list)
    assembly_seconds: list[float] = field(default_factory=list)


def create_case(layout: str, asset_count: int = 10, has_unique_tags: bool = False) -> DecodingCase:
    fleet = []
    for index in range(asset_count):
        pump = simulate_pump(f"line.pump-{index}", BATCH_READING_COUNT // asset_count, index, sample_interval=100_000)
        sensors = tuple(f"{sensor}{index}" for sensor in SENSORS) if has_unique_tags else pump.sensors
        fleet.append(Readings(pump.asset, sensors, pump.times, pump.values))
    encode, source = LAYOUTS[layout]
    return DecodingCase(create_decoder(source), build_messages(encode, *fleet))


def measure_batch(case: DecodingCase, messages: list[Message]) -> None:
    start_time = time.thread_time()
    decoded = case.decoder.decode_messages("sensors", messages)
    case.decoding_seconds.append(time.thread_time() - start_time)
    blocks = decoded.keyed + decoded.unkeyed
    start_time = time.thread_time()
    if [assemble_rows(None, block, ASSEMBLY_CONFIG) for block in blocks if isinstance(block, Samples)]:
        case.assembly_seconds.append(time.thread_time() - start_time)
    assert sum(block.values.size for block in blocks) == BATCH_READING_COUNT * len(SENSORS)


def measure_cases(cases: list[DecodingCase]) -> None:
    """Measure messages fetched from librdkafka's mock broker, because their memory layout affects the time."""
    producer = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    for index, case in enumerate(cases):
        for message in case.messages:
            producer.produce(str(index), message.value(), message.key(), partition=0)
        producer.flush()
    [broker] = producer.list_topics().brokers.values()
    consumer = Consumer({"bootstrap.servers": f"{broker.host}:{broker.port}", "group.id": "-", "fetch.wait.max.ms": 10})
    gc.freeze()  # as in the worker
    for _ in range(ROUND_COUNT):  # interleaved, so that background load affects all cases equally
        for index, case in enumerate(cases):
            consumer.assign([TopicPartition(str(index), 0, 0)])
            measure_batch(case, consumer.consume(len(case.messages), 30))
    consumer.close()


def format_microseconds_per_reading(batch_seconds: list[float]) -> str:
    return f"{median(batch_seconds) * 1e6 / BATCH_READING_COUNT:.2f}" if batch_seconds else "none"


def main() -> None:
    cases = {layout: create_case(layout) for layout in (*PLAIN_LAYOUTS, "connect native", "connect flat")}
    cases["native, each asset with its own tags"] = create_case("native", has_unique_tags=True)
    cases["native, 1,000 assets"] = create_case("native", asset_count=1000)
    measure_cases(list(cases.values()))

    print("| Layout | Bytes a reading | Decoding, CPU µs a reading | Times native's | Assembly, CPU µs a reading |")
    print("|---|---|---|---|---|")
    for name, case in cases.items():
        bytes_per_reading = sum(len(message.value()) for message in case.messages) / BATCH_READING_COUNT
        ratio_to_native = median(case.decoding_seconds) / median(cases["native"].decoding_seconds)
        decoding_time = format_microseconds_per_reading(case.decoding_seconds)
        assembly_time = format_microseconds_per_reading(case.assembly_seconds)
        print(f"| {name} | {bytes_per_reading:.0f} | {decoding_time} | {ratio_to_native:.2f} | {assembly_time} |")


if __name__ == "__main__":
    main()
