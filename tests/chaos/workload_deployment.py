"""A deployment that processes one workload, and whose outputs are collected once it has drained."""

import time
from functools import cached_property

import sqlalchemy as sql
from confluent_kafka import Producer

from tests.chaos.output_comparison import collect_outputs
from tests.chaos.workload import train_pump_model
from tests.support.deployment import TIMEOUT_SECONDS, Deployment
from worker.store import database, models, recording, tables
from worker.store.audit_status import NEEDS_STATUS

# Shorter than the defaults, so that a pause that exceeds them is short too.
SESSION_TIMEOUT_SECONDS = 4
TRANSACTION_TIMEOUT_SECONDS = 6


class WorkloadDeployment(Deployment):
    def __init__(self, brokers, directory, db, workload, partition_count=4, saves_models=True):
        super().__init__(brokers, directory, db)
        self.workload = workload
        self.partition_count = partition_count
        self.unsent_bursts = workload.generate_bursts()
        self.sent_count = 0
        self.message_count = workload.reading_count + workload.malformed_count
        self.settings |= {
            "topics": {"partitions": partition_count},
            "kafka": {
                "session.timeout.ms": 1000 * SESSION_TIMEOUT_SECONDS,
                "transaction.timeout.ms": 1000 * TRANSACTION_TIMEOUT_SECONDS,
            },
            "storage": {"audit_idle": 86_400},  # only event time closes a window
        }
        suffixes = ["sensors", *(f"sensors-{number}" for number in range(2, workload.topic_count + 1))]
        for suffix in suffixes:
            self.create_topic(suffix, partition_count, **{"max.message.bytes": 5_000_000})
        self.sensor_topics = list(map(self.get_topic_name, suffixes))
        self.settings["inputs"] = {"sources": [{"topic": topic} for topic in self.sensor_topics]}
        for asset in workload.asset_names[1:] if saves_models else ():
            models.save_model(self.engine, asset, train_pump_model())
        self.producer = Producer(
            {
                "bootstrap.servers": brokers,
                "enable.idempotence": True,
                "partitioner": "murmur2_random",
                "compression.type": "lz4",
                "log_level": 0,
                # An unlimited queue and delivery timeout carry the messages through a broker outage.
                "queue.buffering.max.messages": 0,
                "message.timeout.ms": 0,
                "reconnect.backoff.max.ms": 500,
            }
        )

    @cached_property
    def engine(self):
        return database.connect(self.settings["db"])

    def publish_workload(self, fraction=1.0):
        """Publish messages until `fraction` of the workload has been sent."""
        while self.sent_count < min(round(fraction * self.message_count), self.message_count):
            topic_index, key, values = next(self.unsent_bursts)
            for value in values:
                self.producer.produce(self.sensor_topics[topic_index], value, key)
            self.sent_count += len(values)
            self.producer.poll(0)

    def has_scored(self, fraction=1.0):
        """Whether the scorers have committed `fraction` of the workload."""
        return self.count_committed_inputs() >= round(fraction * self.message_count)

    def wait_until_drained(self, on_poll=lambda: None):
        """Publish the remaining messages. Return True once all work is done, or False if progress stalls."""
        self.publish_workload()
        self.engine.dispose()  # pooled connections may predate an outage
        previous_backlog = None
        last_progress_at = time.monotonic()
        while any(backlog := self._measure_backlog()) and time.monotonic() - last_progress_at < TIMEOUT_SECONDS:
            if backlog != previous_backlog:
                previous_backlog = backlog
                last_progress_at = time.monotonic()
            on_poll()
            logs = [worker.log for worker in self.workers if worker.is_alive]
            assert logs, "every worker has exited"
            assert not [line for log in logs for line in log.splitlines() if '"level": "error"' in line]
            time.sleep(0.5)
        return not any(backlog)

    def drain_and_collect(self, on_poll=lambda: None):
        """Drain and stop the workers, and return their outputs. After a stall, the comparison shows what is missing."""
        self.wait_until_drained(on_poll)
        for worker in self.workers:
            worker.stop()
        return collect_outputs(self, self.engine, self.workload.asset_names)

    def _measure_backlog(self):
        """Return the amount of pending work at each stage, in pipeline order."""
        if unscored_count := self.message_count - self.count_committed_inputs():
            return (unscored_count,)
        windows = tables.windows.c
        episodes = tables.episodes.c
        select_count = sql.select(sql.func.count())
        end_time = self.workload.closed_time
        with self.engine.connect() as connection:
            recorded_count = connection.scalar(sql.select(sql.func.sum(windows.readings))) or 0
            unaudited_window_count = connection.scalar(select_count.where(windows.due, windows.started < end_time))
            is_unpublished = tables.outbox.c.episode.not_in(sql.select(episodes.id))
            unpublished_alert_count = connection.scalar(select_count.where(is_unpublished))
            recorder_offsets = recording.load_offsets(self.engine, f"{self.name}.recorder")
            unaudited_episode_count = connection.scalar(select_count.select_from(tables.episodes).where(NEEDS_STATUS))
        alerts_offset = recorder_offsets.get((self.get_topic_name("alerts"), 0), 0)
        unrecorded_alert_count = sum(message.offset() >= alerts_offset for message in self.read_messages("alerts"))
        return (
            max(0, self.workload.reading_count - recorded_count),
            unaudited_window_count,
            unpublished_alert_count,
            unrecorded_alert_count,
            unaudited_episode_count,
        )

    def __exit__(self, *exception_info):
        self.producer.purge()
        if "engine" in vars(self):
            self.engine.dispose()
        super().__exit__(*exception_info)


def run_baseline(deployment):
    """Return the outputs of one worker without failures. Their counts are checked: two runs could be equally wrong."""
    deployment.start_worker()
    outputs = deployment.drain_and_collect()
    counts = {kind: len(hashes) for kind, hashes in outputs.deterministic.items()}
    assert counts["scores"] == counts["stored readings"] == deployment.workload.reading_count, counts
    assert counts["dead letters"] == deployment.workload.malformed_count, counts
    assert all(counts.values()), counts
    return outputs
