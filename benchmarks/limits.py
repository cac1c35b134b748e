"""Send a worker input at and past each stated limit: deploy/with-services python -m benchmarks.limits [CASE...]

A case fails unless every message is processed and a trained asset is scored afterwards, within the caps.
"""

import json
import sys
import time

import psutil

from benchmarks.deployments import create_deployment
from benchmarks.processes import get_cpu_seconds
from tests.support.deployment import Deployment, encode_native_messages
from tests.support.scorer_harness import TRAINING_END, train_pump_model
from worker.inputs.config import LimitsConfig
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.store import database, models

MAX_RESIDENT_BYTES = 2 << 30
MAX_CPU_SECONDS = 60
LIMITS = LimitsConfig()
START_SECONDS = 1_800_000_000


def encode_row(asset, index, values, **fields):
    return asset, json.dumps({"asset": asset, "time": START_SECONDS + index, "values": values, **fields})


def encode_sample(asset, index, tag):
    return asset, json.dumps({"asset": asset, "time": START_SECONDS + index / 1000, "tag": tag, "value": index})


def generate_large_messages(excess_bytes):
    """Each is a list of 14,000 rows, padded to the limit."""
    for number in range(40):
        rows = [encode_row("large", 14_000 * number + index, {"a": index})[1] for index in range(14_000)]
        yield "large", f"[{','.join(rows)}]".ljust(LIMITS.message_bytes + excess_bytes)


def generate_nested_messages(depth, message_count):
    nested = "[" * (depth - 1) + "]" * (depth - 1)
    for index in range(message_count):
        key, value = encode_row("nested", index, {"a": 1}, extra=None)
        yield key, value.replace("null", nested)


def generate_wide_rows(sensor_count):
    values = {f"sensor-{number}": number for number in range(sensor_count)}
    return (encode_row("wide", index, values) for index in range(2000))


# The layout, the messages, and how many of them must be dead letters.
CASES = {
    "40 messages of 1 MB": ("native", generate_large_messages(0), 0),
    "40 messages a byte larger": ("native", generate_large_messages(1), 40),
    "10,000 messages nested 64 deep": ("native", generate_nested_messages(LIMITS.nesting, 10_000), 0),
    "10,000 messages nested 65 deep": ("native", generate_nested_messages(LIMITS.nesting + 1, 10_000), 10_000),
    "40 messages nested 490,000 deep": ("native", generate_nested_messages(490_000, 40), 40),
    "100,000 asset names": (
        "native",
        (encode_row(f"flood-{index}", 0, {"a": 1}) for index in range(100_000)),
        100_000 - LIMITS.assets,
    ),
    "2,000 rows of 1,000 sensors": ("native", generate_wide_rows(LIMITS.sensors), 0),
    "2,000 rows of 1,001 sensors": ("native", generate_wide_rows(LIMITS.sensors + 1), 2000),
    "20,000 rows, each with a new sensor": (
        "native",
        (encode_row("chatty", index, {f"sensor-{index}": 1}) for index in range(20_000)),
        0,
    ),
    "100,000 tags of one asset": ("tag", (encode_sample("chatty", index, f"t{index}") for index in range(100_000)), 0),
    "100,000 samples within the lateness": (
        "tag",
        (encode_sample("fast", index / 100, f"t{index % 10}") for index in range(100_000)),
        0,
    ),
    "10,000 names of 201 bytes": (
        "native",
        (encode_row(f"{index:0201}", 0, {"a": 1}) for index in range(10_000)),
        10_000,
    ),
}


def run_case(deployment, layout, messages, expected_dead_letter_count):
    """Return the worker's CPU seconds after its start, and its peak resident bytes."""
    deployment.settings["inputs"]["sources"][0]["layout"] = layout
    deployment.create_topic(**{"max.message.bytes": 2 * LIMITS.message_bytes})
    engine = database.connect(deployment.settings["db"])
    models.save_model(engine, "pump", train_pump_model())
    engine.dispose()
    worker = deployment.start_worker("--agents", "scorer,recorder").wait_until_ready()
    process = psutil.Process(worker.process.pid)
    start_cpu_seconds = get_cpu_seconds(worker)
    peak_bytes = 0

    def wait_within_caps(condition):
        nonlocal peak_bytes
        while not condition():
            assert worker.is_alive, worker.log[-2000:]
            peak_bytes = max(peak_bytes, process.memory_info().rss)
            assert peak_bytes < MAX_RESIDENT_BYTES, f"the worker takes {peak_bytes:,} bytes"
            assert get_cpu_seconds(worker) - start_cpu_seconds < MAX_CPU_SECONDS, "the worker has not finished"
            time.sleep(0.1)

    messages = list(messages)
    deployment.produce(messages)
    wait_within_caps(lambda: deployment.count_committed_inputs() == len(messages))
    assert len(deployment.read_messages("dead-letters")) == expected_dead_letter_count
    readings = simulate_pump("pump", 30, start=TRAINING_END)
    if layout == "native":
        deployment.produce(encode_native_messages(readings))
    else:
        deployment.produce(
            ("pump", json.dumps({"asset": "pump", "time": timestamp / 1e6, "tag": tag, "value": value}))
            for timestamp, row in zip(readings.times.tolist(), readings.values.tolist(), strict=True)
            for tag, value in zip(readings.sensors, row, strict=True)
        )
    wait_within_caps(lambda: worker.get_metric("plantwatch_readings_total", status="normal"))
    wait_within_caps(
        lambda: (
            worker.get_metric("plantwatch_recorded_readings_total") == worker.get_metric("plantwatch_readings_total")
        )
    )
    return get_cpu_seconds(worker) - start_cpu_seconds, peak_bytes


def main():
    print("| Input | Dead letters | CPU seconds | Peak resident MB |\n|---|--:|--:|--:|")
    for name, (layout, messages, dead_letter_count) in CASES.items():
        if any(text in name for text in sys.argv[1:] or [""]):
            with create_deployment(Deployment) as deployment:
                cpu_seconds, peak_bytes = run_case(deployment, layout, messages, dead_letter_count)
            print(f"| {name} | {dead_letter_count:,} | {cpu_seconds:.1f} | {peak_bytes / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
