"""Black-box fixtures: `plantwatch` processes on a real Kafka cluster, observed through topics and HTTP."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from prometheus_client.parser import text_string_to_metric_families

from deploy.services import find_free_port
from tests.support.requirements import require_service
from worker.readings import to_datetime

PLANTWATCH_COMMAND = (sys.executable, "-c", "from worker.cli.main import main; main()")
TIMEOUT_SECONDS = 120  # only a failing test reaches it
MESSAGES_PER_FLUSH = 50_000  # below the producer's queue limit


def wait_until(condition, description="the condition", timeout_seconds=TIMEOUT_SECONDS):
    """Poll `condition` and return its first truthy result. Fails the test after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s waiting for {description}"
        time.sleep(0.1)
    return result


def encode_native_messages(readings):
    """Return one (key, value) pair per row of `readings`, in the native JSON format."""
    messages = []
    for timestamp, row in zip(readings.times.tolist(), readings.values.tolist(), strict=True):
        document = {
            "asset": readings.asset,
            "time": to_datetime(timestamp).isoformat(),
            "values": dict(zip(readings.sensors, row, strict=True)),
        }
        messages.append((readings.asset, json.dumps(document)))
    return messages


class CommittedReader:
    """A read_committed consumer of every partition of a topic, which need not exist yet."""

    def __init__(self, brokers, topic):
        self.topic = topic
        self.partitions = set()
        self.messages = []
        self.eof_offsets = {}
        self.consumer = Consumer(
            {
                "bootstrap.servers": brokers,
                "group.id": "reader",
                "isolation.level": "read_committed",
                "auto.offset.reset": "earliest",
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "fetch.wait.max.ms": 100,
                "fetch.queue.backoff.ms": 10,
                "log_level": 0,
            }
        )

    def read_new(self):
        """Yield the messages committed since the previous call, up to the current end offsets."""
        partitions = set(self.consumer.list_topics(self.topic, TIMEOUT_SECONDS).topics[self.topic].partitions)
        self.consumer.incremental_assign(
            [TopicPartition(self.topic, partition, OFFSET_BEGINNING) for partition in partitions - self.partitions]
        )
        self.partitions |= partitions
        end_offsets = {partition: self._get_end_offset(partition) for partition in self.partitions}
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while any(self.eof_offsets.get(partition, 0) < offset for partition, offset in end_offsets.items()):
            assert time.monotonic() < deadline, f"timed out reading {self.topic} up to offsets {end_offsets}"
            for message in self.consumer.consume(10_000, 0.05):
                if not message.error():
                    deadline = time.monotonic() + TIMEOUT_SECONDS
                    yield message
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    self.eof_offsets[message.partition()] = message.offset()

    def read_all(self):
        """Return every message committed so far."""
        self.messages += self.read_new()
        return self.messages

    def close(self):
        self.consumer.close()

    def _get_end_offset(self, partition):
        def query_watermarks():
            try:
                return self.consumer.get_watermark_offsets(TopicPartition(self.topic, partition), 5)
            except KafkaException:  # a new or restarted partition briefly has no leader
                return None

        return wait_until(query_watermarks, f"a leader for {self.topic}")[1]


class WorkerProcess:
    """One `plantwatch run` process, with its own HTTP port and log file."""

    def __init__(self, command, environment, directory):
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._log_path = directory / f"worker-{port}.log"
        environment = environment | {"PLANTWATCH_WEB__PORT": str(port), "PYTHONFAULTHANDLER": "1"}
        with self._log_path.open("wb") as log_file:
            self.process = subprocess.Popen(
                command, env=environment, cwd=directory, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file
            )

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def is_alive(self):
        return self.process.poll() is None

    @property
    def has_started(self):
        return '"started"' in self.log

    def get(self, path):
        """Send an HTTP GET and return (status, body). The status is 0 if the connection fails."""
        try:
            with urllib.request.urlopen(self.url + path, timeout=10) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
        except OSError:
            return 0, ""

    def get_metric_samples(self):
        families = text_string_to_metric_families(self.get("/metrics")[1])
        return [sample for family in families for sample in family.samples]

    def get_metric(self, name, **labels):
        """Return the sum of the samples that have this `name` and all of `labels`."""
        return sum(
            sample.value
            for sample in self.get_metric_samples()
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def wait_until(self, condition, description="the condition"):
        """Like the module's `wait_until`, but fails immediately if the worker exits."""

        def check_condition():
            assert self.is_alive, f"the worker exited with code {self.process.returncode}"
            return condition()

        return wait_until(check_condition, description)

    def wait_until_ready(self):
        """Wait for `/readyz` to return 200, and return this worker."""
        self.wait_until(lambda: self.get("/readyz")[0] == 200, "the worker to be ready")
        return self

    def get_process_tree(self):
        """Return the worker's process and its children; empty if it has exited."""
        with suppress(psutil.NoSuchProcess):
            if self.is_alive:
                parent = psutil.Process(self.process.pid)
                return [parent, *parent.children()]
        return []

    def send_signal(self, signal_number):
        """Signal the worker and its children."""
        for process in self.get_process_tree():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)

    def stop(self, stop_signal=signal.SIGTERM):
        """Send `stop_signal` and return the exit code."""
        self.send_signal(stop_signal)
        return self.process.wait(TIMEOUT_SECONDS)


class Deployment:
    """A uniquely named deployment, so that tests can share a cluster. Its input topic is `sensor_topic`.

    `settings` maps setting names to values, with a dict for a section. `run_command` and `start_worker` take
    overrides as keyword arguments. A `suffix` is a topic name without the deployment's prefix, such as "alerts".
    """

    def __init__(self, brokers, directory, db=None):
        self.brokers = brokers
        self.directory = Path(directory)
        self.name = f"test-{uuid.uuid4().hex[:10]}"
        self.sensor_topic = self.get_topic_name("sensors")
        self.settings = {
            "name": self.name,
            "brokers": brokers,
            "db": db or f"sqlite:///{self.directory / self.name}.db",
            "topics": {"partitions": 4},
            "inputs": {"sources": [{"topic": self.sensor_topic}]},
        }
        client_config = {"bootstrap.servers": brokers, "log_level": 0, "reconnect.backoff.max.ms": 500}
        self.admin = AdminClient(client_config)
        self._offset_consumer = Consumer(
            client_config | {"group.id": f"{self.name}.scorer", "isolation.level": "read_uncommitted"}
        )
        self.workers = []
        self._readers = {}

    def get_topic_name(self, suffix):
        return f"{self.name}.{suffix}"

    def create_topic(self, suffix="sensors", partitions=4, **config):
        topic = self.get_topic_name(suffix)
        replica_count = self.brokers.count(",") + 1
        self.admin.create_topics([NewTopic(topic, partitions, replica_count, config=config)])[topic].result()

        def has_leaders():  # The controller responds before the brokers know the topic.
            metadata = self.fetch_topics().get(topic)
            return metadata and all(partition.leader >= 0 for partition in metadata.partitions.values())

        wait_until(has_leaders, f"the leaders of {topic}")

    def fetch_topics(self):
        """Return the metadata of every topic of the cluster, by name."""

        def query_topics():
            with suppress(KafkaException):  # the broker may have been killed
                return self.admin.list_topics(timeout=5).topics

        return wait_until(query_topics, "the cluster's metadata")

    def delete_group(self, suffix):
        """Delete a consumer group and its offsets, once the sessions of its members have timed out."""
        group = self.get_topic_name(suffix)
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            admin = AdminClient({"bootstrap.servers": self.brokers, "log_level": 0})  # It caches the coordinator.
            exception = admin.delete_consumer_groups([group])[group].exception()
            # A group is also not found after an attempt whose reply was lost.
            if not exception or exception.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND:
                return
            assert time.monotonic() < deadline, f"cannot delete {group}: {exception}"
            time.sleep(0.3)

    def produce(self, messages, suffix="sensors"):
        """Publish (key, value) pairs and wait for their delivery."""
        producer = Producer(
            {
                "bootstrap.servers": self.brokers,
                "enable.idempotence": True,
                "partitioner": "murmur2_random",
                "message.max.bytes": 20_000_000,
                "linger.ms": 20,
                "log_level": 0,
            }
        )
        topic = self.get_topic_name(suffix)
        delivery_errors = []
        for count, (key, value) in enumerate(messages, 1):
            producer.produce(topic, value, key, on_delivery=lambda error, _: error and delivery_errors.append(error))
            if count % MESSAGES_PER_FLUSH == 0:
                producer.flush()
        producer.flush()
        assert not delivery_errors

    def read_messages(self, suffix):
        """Return every message committed to the topic so far."""
        if suffix not in self._readers:
            self._readers[suffix] = CommittedReader(self.brokers, self.get_topic_name(suffix))
        return self._readers[suffix].read_all()

    def read_json(self, suffix):
        """Return the decoded value of every message committed to the topic so far."""
        return [json.loads(message.value()) for message in self.read_messages(suffix)]

    def count_committed_inputs(self):
        """Return the sum of the scorer group's committed offsets on the input topics."""
        topics = [source["topic"] for source in self.settings["inputs"]["sources"]]
        consumer = self._offset_consumer

        def query_offsets():
            with suppress(KafkaException):  # the broker may be starting
                topic_partitions = [
                    TopicPartition(topic, partition)
                    for topic in topics
                    for partition in consumer.list_topics(topic, 5).topics[topic].partitions
                ]
                return topic_partitions and consumer.committed(topic_partitions, 5)

        return sum(max(0, committed.offset) for committed in wait_until(query_offsets, "the group's offsets"))

    def build_environment(self, **settings):
        """Return environment variables for `self.settings` and these overrides. None leaves a setting unset."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PLANTWATCH_")}
        inherited.pop("PYTHONDONTWRITEBYTECODE", None)  # Each process would compile the source again.
        return inherited | {
            f"PLANTWATCH_{name.upper()}": json.dumps(value) if isinstance(value, dict) else str(value)
            for name, value in (self.settings | settings).items()
            if value is not None
        }

    def run_command(self, *arguments, program=PLANTWATCH_COMMAND, **settings):
        """Run a `plantwatch` command to completion and return its CompletedProcess."""
        return subprocess.run(
            [*program, *map(str, arguments)],
            env=self.build_environment(**settings),
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )

    def start_command(self, *arguments):
        """Start a `plantwatch` command in the background and return its Popen."""
        return subprocess.Popen([*PLANTWATCH_COMMAND, *arguments], env=self.build_environment(), cwd=self.directory)

    def start_worker(self, *arguments, program=PLANTWATCH_COMMAND, **settings):
        """Start `plantwatch run` and return its WorkerProcess."""
        worker = WorkerProcess([*program, "run", *arguments], self.build_environment(**settings), self.directory)
        self.workers.append(worker)
        return worker

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.stop(signal.SIGKILL)
            if "PYTEST_CURRENT_TEST" in os.environ:  # pytest shows the output if the test failed
                print(f"--- {worker.url}\n{worker.log[-4000:]}")
        for reader in (self._offset_consumer, *self._readers.values()):
            reader.close()
        if topics := [name for name in self.admin.list_topics(timeout=30).topics if name.startswith(f"{self.name}.")]:
            for deletion in self.admin.delete_topics(topics).values():
                deletion.exception()


@pytest.fixture(scope="session")
def brokers():
    """The address of the Kafka server that deploy/with-services started."""
    require_service(os.environ.get("PLANTWATCH_BROKERS"), "real Kafka: run the tests through deploy/with-services")
    return os.environ["PLANTWATCH_BROKERS"]


@pytest.fixture
def deployment(brokers, tmp_path):
    """A new deployment on SQLite."""
    with Deployment(brokers, tmp_path) as new_deployment:
        yield new_deployment
