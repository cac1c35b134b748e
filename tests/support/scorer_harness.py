"""Runs a worker's two scorers on FakeKafka and SQLite, with no thread scheduling and no sleeping."""

import json
from functools import cache

import msgspec

from tests.support.deployment import encode_native_messages
from tests.support.fake_kafka import (
    FakeClock,
    FakeConsumer,
    FakeKafka,
    FakeProducer,
    FakeTopicReader,
    make_completed_future,
)
from worker.monitoring.backtesting.simulation import START, simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.training.trainer import train_model
from worker.readings import SECOND
from worker.settings import Settings
from worker.store import models
from worker.stream.commands import CommandLog
from worker.stream.kafka.consumer import GroupConsumer
from worker.stream.leader.stale_state import find_stale_records
from worker.stream.scorer.connections import ScorerConnections
from worker.stream.scorer.partition_state import PartitionState
from worker.stream.scorer.resources import ScorerResources
from worker.stream.scorer.restore import load_state_records
from worker.stream.scorer.roles import build_scorer_roles
from worker.stream.scorer.scorer import Scorer

TRAINING_ROW_COUNT = 6000
TRAINING_END = START + TRAINING_ROW_COUNT * SECOND


@cache
def train_pump_model():
    return train_model(simulate_pump("pump", TRAINING_ROW_COUNT), TrainingConfig(reference_rows=512))


class ScorerHarness:
    """`scorers` and `connections` are keyed by role name. `settings` are keyword arguments of Settings."""

    def __init__(self, engine, partition_count=1, **settings):
        self.engine = engine
        self.settings = Settings(**settings)
        self.clock = FakeClock()
        self.kafka = FakeKafka(self.clock)
        self.kafka.partition_counts["sensors"] = partition_count
        self.restart_worker()

    def restart_worker(self):
        """Discard everything in memory, as a crash does."""
        roles = build_scorer_roles(self.settings)
        self.resources = ScorerResources(self.engine, self.settings.inputs.limits.assets, [role.name for role in roles])
        self.resources.poller.wait_for_refresh = self.resources.poller.poll_once
        self.connections = {role.name: self._open_connections(role) for role in roles}
        self.scorers = {
            role.name: Scorer(self.settings, role, self.connections[role.name], self.resources, self.clock)
            for role in roles
        }

    def save_models(self, *assets):
        for asset in assets:
            models.save_model(self.engine, asset, train_pump_model())

    def publish_readings(self, readings, partition=0, is_keyed=True):
        for key, value in encode_native_messages(readings):
            self.kafka.append_message("sensors", key if is_keyed else None, value, partition)

    def send_command(self, command):
        self.kafka.append_message(self.settings.get_topic_name("commands"), command.asset, msgspec.json.encode(command))

    def run_cycle(self, role_name="scorer"):
        """Poll, process and commit once."""
        scorer = self.scorers[role_name]
        if (batch := scorer.poll()) is not None:
            scorer.commit(scorer.process(batch))

    def run_for(self, seconds):
        """Advance the clock by one second at a time, and run the poller and a cycle of each scorer after each."""
        for _ in range(seconds):
            self.clock.advance(1)
            self.resources.poller.poll_once()
            for role_name in self.scorers:
                self.run_cycle(role_name)

    def run_until_caught_up(self):
        """Run cycles without advancing the clock. Ten are enough for a restore and 8,000 messages."""
        for _ in range(10):
            self.resources.poller.poll_once()
            for role_name in self.scorers:
                self.run_cycle(role_name)

    def read_json(self, topic_key):
        messages = self.kafka.read_messages(self.settings.get_topic_name(topic_key))
        return [json.loads(message.value()) for message in messages]

    def _open_connections(self, role):
        kafka = self.kafka
        state_topic = self.settings.get_topic_name("state")

        def start_restore(partitions):
            states = [
                PartitionState(
                    partition,
                    state_partition=0,
                    topic_partition_count=kafka.partition_counts[partition.topic],
                    start_offset=kafka.committed_offsets.get((role.name, *partition.key), 0),
                )
                for partition in partitions
            ]
            load_state_records(states, kafka.read_messages(state_topic), state_topic)
            return make_completed_future(states)

        def start_stale_scan():
            return make_completed_future(find_stale_records(self.settings, kafka.read_messages(state_topic), 1))

        return ScorerConnections(
            consumer=GroupConsumer(FakeConsumer(kafka, role.name), role.topics, kafka.get_end_offsets, self.clock),
            producer=FakeProducer(kafka),
            open_producer=lambda: FakeProducer(kafka),
            command_log=CommandLog(FakeTopicReader(kafka, self.settings.get_topic_name("commands"))),
            start_restore=start_restore,
            start_stale_scan=start_stale_scan,
        )
