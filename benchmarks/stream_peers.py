"""The scorer's job on other stacks: python -m benchmarks.stream_peers PEER BROKERS NAME HISTORY.npy [OPTIONS]

Each peer consumes `NAME.sensors` in the group `NAME.scorer`, and produces a score for each reading to `NAME.scores`.
None keeps state, opens episodes or explains a score.

The Faust and Quix Streams peers run on Python 3.14 without plantwatch, so each peer imports what only it needs.
"""

import argparse
import copy
import gc
import tempfile
import time
from collections import defaultdict, deque
from datetime import UTC, datetime
from functools import cache
from itertools import chain, repeat

import msgspec
import numpy as np
import sklearn
from confluent_kafka import Consumer, Message, Producer
from msgspec.structs import astuple
from sklearn.neighbors import LocalOutlierFactor

SENSORS = ("speed", "flow", "pressure", "current", "vibration", "bearing_temp", "motor_temp", "suction")
NEIGHBOUR_COUNT = 20
REFERENCE_ROW_COUNT = 4096
LOF_THRESHOLD = 2
SEARCH_SETTINGS = (("brute", 30), ("ball_tree", 30), *(("kd_tree", leaf_size) for leaf_size in (20, 40, 80, 160)))
MAX_TRANSACTION_MESSAGE_COUNT = 100_000
FETCH_MESSAGE_COUNT = 1000  # few enough to stay in the CPU cache

SensorValues = msgspec.defstruct("SensorValues", [(name, float) for name in SENSORS], gc=False)


class PeerReading(msgspec.Struct, gc=False):
    asset: str
    time: str
    values: SensorValues


class PeerScore(msgspec.Struct, gc=False):
    asset: str
    time: str
    status: str
    score: float
    values: SensorValues


class TagSample(msgspec.Struct, gc=False):
    tag: str  # asset.sensor
    timestamp_ms: int
    value: float


decode_reading = msgspec.json.Decoder(PeerReading).decode
decode_sample = msgspec.json.Decoder(TagSample).decode
encode_score = msgspec.json.Encoder().encode


class TagAssembler:
    """Joins the samples of one asset and timestamp into a reading, in memory."""

    def __init__(self):
        self._partial_rows = defaultdict(dict)

    def add_message(self, message):
        """Return the reading that `message` completes, or None."""
        sample = decode_sample(message)
        asset, _, sensor = sample.tag.rpartition(".")
        row = self._partial_rows[asset, sample.timestamp_ms]
        row[sensor] = sample.value
        if len(row) < len(SENSORS):
            return None
        del self._partial_rows[asset, sample.timestamp_ms]
        iso_time = datetime.fromtimestamp(sample.timestamp_ms / 1000, UTC).isoformat()
        return PeerReading(asset, iso_time, SensorValues(**row))


def create_decoder(layout):
    """Return a function from a message's value to a reading, or to None if the reading is still incomplete."""
    return TagAssembler().add_message if layout == "tag" else decode_reading


class LofScorer:
    """One LOF per model key, with the search settings that are fastest for calls of `rows_per_call` rows."""

    def __init__(self, history, rows_per_call):
        sklearn.set_config(assume_finite=True, skip_parameter_validation=True)
        self.mean = history.mean(0)
        self.std = history.std(0)
        scaled_history = np.random.default_rng(0).permutation((history - self.mean) / self.std)
        reference = scaled_history[:REFERENCE_ROW_COUNT]
        trial_rows = scaled_history[-rows_per_call:]

        def fit_lof(algorithm, leaf_size):
            lof = LocalOutlierFactor(NEIGHBOUR_COUNT, novelty=True, algorithm=algorithm, leaf_size=leaf_size)
            return lof.fit(reference)

        def measure_seconds(settings):
            lof = fit_lof(*settings)
            started_at = time.process_time()
            for _ in range(max(3, 100 // rows_per_call)):
                lof.score_samples(trial_rows)
            return time.process_time() - started_at

        fastest_lof = fit_lof(*min(SEARCH_SETTINGS, key=measure_seconds))
        self.get_lof = cache(lambda model_key: copy.deepcopy(fastest_lof))

    def score_readings(self, model_key, readings):
        """Return the encoded score of each reading."""
        values = np.fromiter(chain.from_iterable([astuple(reading.values) for reading in readings]), float)
        factors = -self.get_lof(model_key).score_samples((values.reshape(len(readings), -1) - self.mean) / self.std)
        statuses = ["anomalous" if is_outlier else "normal" for is_outlier in (factors > LOF_THRESHOLD).tolist()]
        return [
            encode_score(PeerScore(reading.asset, reading.time, status, factor, reading.values))
            for reading, status, factor in zip(readings, statuses, factors.tolist(), strict=True)
        ]

    def score_reading(self, reading):
        return self.score_readings(None, [reading])[0]


def run_transactional_loop(options, process_batch):
    """Commit each batch's outputs and offsets in one transaction.

    `process_batch` takes an iterable of message lists, and returns an iterable of (keys, values).
    """
    from worker.stream.runtime import tune_interpreter

    consumer = Consumer(
        {
            "bootstrap.servers": options.brokers,
            "group.id": f"{options.name}.scorer",
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
            "fetch.queue.backoff.ms": 10,
        }
    )
    producer = Producer(
        {
            "bootstrap.servers": options.brokers,
            "transactional.id": options.name,
            "compression.type": "lz4",
            "linger.ms": 100,
            "retry.backoff.ms": 10,
            "queue.buffering.max.messages": 0,
        }
    )
    producer.init_transactions()
    consumer.subscribe([f"{options.name}.sensors"])
    scores_topic = f"{options.name}.scores"

    def fetch_chunks(first_chunk):
        yield first_chunk
        deadline = time.monotonic() + options.linger
        for _ in range(MAX_TRANSACTION_MESSAGE_COUNT // FETCH_MESSAGE_COUNT):
            chunk = consumer.consume(FETCH_MESSAGE_COUNT, max(0, deadline - time.monotonic()))
            yield chunk
            if len(chunk) < FETCH_MESSAGE_COUNT:
                break

    tune_interpreter()
    gc.disable()
    while True:
        if first_chunk := consumer.consume(1, 0.5):
            producer.begin_transaction()
            for keys, values in process_batch(fetch_chunks(first_chunk)):
                deque(map(producer.produce, repeat(scores_topic), values, keys), maxlen=0)
            offsets = consumer.position(consumer.assignment())
            producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata())
            producer.commit_transaction()


def run_per_asset_loop(options):
    scorer = LofScorer(np.load(options.history), options.rows_per_call)
    decode = create_decoder(options.layout)

    def score_batch(chunks):
        readings_by_asset = defaultdict(list)
        for message in chain.from_iterable(chunks):
            if reading := decode(message.value()):
                readings_by_asset[reading.asset].append(reading)
        for asset, readings in readings_by_asset.items():
            yield repeat(asset), scorer.score_readings(asset, readings)

    run_transactional_loop(options, score_batch)


def run_shared_model_loop(options):
    scorer = LofScorer(np.load(options.history), options.rows_per_call)
    decode = create_decoder(options.layout)

    def score_batch(chunks):
        if readings := list(filter(None, map(decode, map(Message.value, chain.from_iterable(chunks))))):
            yield [reading.asset for reading in readings], scorer.score_readings(None, readings)

    run_transactional_loop(options, score_batch)


def run_relay(options):
    """The lower bound: the cost of the Kafka client, without decoding, scoring or encoding."""

    def copy_batch(chunks):
        return ((map(Message.key, chunk), map(Message.value, chunk)) for chunk in chunks)

    run_transactional_loop(options, copy_batch)


def run_faust_agent(options):
    import faust

    scorer = LofScorer(np.load(options.history), rows_per_call=1)
    app = faust.App(
        f"{options.name}.scorer",
        broker=f"kafka://{options.brokers}",
        datadir=tempfile.mkdtemp(dir="."),
        key_serializer="raw",
        value_serializer="raw",
        web_enabled=False,
        topic_disable_leader=True,
        broker_commit_interval=options.linger,
        producer_linger=0.02,
    )
    scores_topic = app.topic(f"{options.name}.scores")

    @app.agent(app.topic(f"{options.name}.sensors"))
    async def score_stream(stream):
        async for key, message in stream.items():
            await scores_topic.send(key=key, value=scorer.score_reading(decode_reading(message)))

    app.finalize()
    faust.Worker(app, quiet=True, loglevel="WARNING").execute_from_commandline()


def run_quix_application(options):
    from quixstreams import Application

    scorer = LofScorer(np.load(options.history), rows_per_call=1)
    app = Application(
        options.brokers,
        consumer_group=f"{options.name}.scorer",
        auto_offset_reset="earliest",
        processing_guarantee="exactly-once",
        commit_interval=options.linger,
        consumer_poll_timeout=options.linger,
        loglevel="WARNING",
    )
    messages = app.dataframe(app.topic(f"{options.name}.sensors", value_deserializer="bytes"))
    scores = messages.apply(create_decoder(options.layout)).filter(bool).apply(scorer.score_reading)
    scores.to_topic(app.topic(f"{options.name}.scores", value_serializer="bytes"))
    app.run()


PEERS = {
    "per-asset": run_per_asset_loop,
    "shared": run_shared_model_loop,
    "faust": run_faust_agent,
    "quix": run_quix_application,
    "relay": run_relay,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    for name in ("brokers", "name", "history"):
        parser.add_argument(name)
    parser.add_argument("--layout", choices=("native", "tag"), default="native")
    parser.add_argument("--linger", type=float, default=0.5, help="maximum seconds that a batch collects messages")
    parser.add_argument("--rows-per-call", type=int, default=10_000, help="the LOF's search is tuned for this size")
    options, _ = parser.parse_known_args()  # Deployment.start_worker appends `run`
    PEERS[options.peer](options)


if __name__ == "__main__":
    main()
