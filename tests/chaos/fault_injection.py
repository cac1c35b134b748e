"""Runs the worker with a failure injected at a specific point, which a random fault would rarely hit."""

import itertools
import json
import os
import signal
import sys
import threading
from pathlib import Path

import confluent_kafka
from sqlalchemy import Engine, event

# These must load after the Kafka classes are replaced, because they import those classes by name.
lazy from worker.cli.main import main
lazy from worker.store import recording
lazy from worker.stream.scorer import connections, processor

INJECTION_LOG_PREFIX = "fault injected"


def build_faulty_command(injection_point=None, action="kill", use_transactions=True):
    """Return a replacement for PLANTWATCH_COMMAND that fails the first time it reaches `injection_point`.

    The scorer's points are "scored", "outputs sent", "offsets sent", "committed", and "restore" (of its second
    assignment). The recorder's are "recording" and "recorded", and the auditor's is "auditing".
    `action` is "kill", "pause", "raise" or "hang". The worker logs INJECTION_LOG_PREFIX before it.
    """
    config = json.dumps([injection_point, action, use_transactions])
    return "env", f"FAULT_INJECTION={config}", sys.executable, str(Path(__file__).resolve())


class FaultInjector:
    def __init__(self, injection_point, action):
        self._injection_point = injection_point
        self._action = action
        # The auditor's child process inherits the variable, so it signals the worker too.
        self._worker_pid = int(os.environ.setdefault("FAULT_INJECTION_WORKER_PID", str(os.getpid())))

    def reach_point(self, point):
        if point != self._injection_point:
            return
        self._injection_point = None
        print(f"{INJECTION_LOG_PREFIX}: {point}", file=sys.stderr, flush=True)
        if self._action == "raise":
            raise RuntimeError("injected agent failure")
        if self._action == "hang":
            threading.Event().wait()
        signal_number = signal.SIGKILL if self._action == "kill" else signal.SIGSTOP
        if self._worker_pid != os.getpid():
            os.kill(self._worker_pid, signal_number)
        signal.raise_signal(signal_number)  # targets this thread, which would otherwise keep running briefly

    def wrap_function(self, owner, name, point, min_call_count=1):
        """Reach `point` whenever `owner.name` returns, from its `min_call_count`th call onwards."""
        function = getattr(owner, name)
        call_counter = itertools.count(1)

        def wrapper(*arguments, **keywords):
            result = function(*arguments, **keywords)
            if next(call_counter) >= min_call_count:
                self.reach_point(point)
            return result

        setattr(owner, name, wrapper)


def patch_kafka_clients(injector, use_transactions):
    """Add the transaction's injection points. Without transactions, delivery is at-least-once."""

    class InstrumentedConsumer(confluent_kafka.Consumer):
        def consumer_group_metadata(self):
            return super().consumer_group_metadata() if use_transactions else self

    class InstrumentedProducer(confluent_kafka.Producer):
        has_scores = False  # in the current transaction

        def __init__(self, properties):
            super().__init__(
                {name: value for name, value in properties.items() if use_transactions or "transaction" not in name}
            )

        def init_transactions(self, *timeout):
            if use_transactions:
                super().init_transactions(*timeout)

        def begin_transaction(self):
            self.has_scores = False
            if use_transactions:
                super().begin_transaction()

        def produce(self, topic, *arguments, **keywords):
            self.has_scores |= topic.endswith(".scores")
            # The state holds the offset, so without transactions it stands for a write that the kill prevented.
            if use_transactions or not topic.endswith(".state"):
                super().produce(topic, *arguments, **keywords)

        def send_offsets_to_transaction(self, offsets, group_metadata, *timeout):
            self.flush(10)
            self._reach_point("outputs sent")
            if use_transactions:
                super().send_offsets_to_transaction(offsets, group_metadata, *timeout)
            else:
                consumer = group_metadata  # see InstrumentedConsumer
                consumer.commit(offsets=offsets, asynchronous=False)
            self._reach_point("offsets sent")

        def commit_transaction(self, *timeout):
            if use_transactions:
                super().commit_transaction(*timeout)
            self._reach_point("committed")

        def _reach_point(self, point):
            if self.has_scores:
                injector.reach_point(point)

    confluent_kafka.Consumer = InstrumentedConsumer
    confluent_kafka.Producer = InstrumentedProducer


def install_fault(injection_point, action, use_transactions):
    injector = FaultInjector(injection_point, action)
    patch_kafka_clients(injector, use_transactions)

    @event.listens_for(Engine, "after_cursor_execute")
    def on_statement(connection, cursor, statement, *_):
        if statement.startswith("INSERT INTO blocks"):
            injector.reach_point("recording")
        elif statement.startswith("INSERT INTO audits"):
            injector.reach_point("auditing")

    # The state in memory is then ahead of Kafka's.
    injector.wrap_function(processor.BatchProcessor, "_log_rows", "scored", min_call_count=3)
    injector.wrap_function(recording, "write_batch", "recorded")
    # Each of the two scorer roles restores once at startup.
    injector.wrap_function(connections, "restore_partition_states", "restore", min_call_count=3)


if __name__ in ("__main__", "__mp_main__"):  # the second is the auditor's child process
    install_fault(*json.loads(os.environ["FAULT_INJECTION"]))
if __name__ == "__main__":
    main()
