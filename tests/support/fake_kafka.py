"""In-memory stand-ins for the confluent-kafka clients, with transactions and a manual clock."""

from collections import defaultdict
from concurrent.futures import Future

from confluent_kafka import TIMESTAMP_CREATE_TIME, Message, TopicPartition


class FakeClock:
    """A monotonic clock that moves only when `advance` is called."""

    def __init__(self):
        self.seconds = 1000.0

    def __call__(self):
        return self.seconds

    def advance(self, seconds):
        self.seconds += seconds


class FakeKafka:
    """Committed messages and group offsets. A topic has one partition unless `partition_counts` says otherwise."""

    def __init__(self, clock):
        self.clock = clock
        self.partition_counts = defaultdict(lambda: 1)
        self.logs = defaultdict(list)  # by (topic, partition)
        self.committed_offsets = {}  # by (group, topic, partition)

    def append_message(self, topic, key, value, partition=0, headers=None):
        log = self.logs[topic, partition]
        log.append(
            Message(
                topic=topic,
                partition=partition,
                offset=len(log),
                key=key.encode() if isinstance(key, str) else key,
                value=value.encode() if isinstance(value, str) else value,
                headers=headers and list(headers.items()),
                timestamp=(TIMESTAMP_CREATE_TIME, int(self.clock() * 1000)),
            )
        )

    def list_partitions(self, topic):
        return [(topic, number) for number in range(self.partition_counts[topic])]

    def read_messages(self, topic):
        return [message for key in self.list_partitions(topic) for message in self.logs[key]]

    def get_end_offsets(self, keys):
        return {key: len(self.logs[key]) for key in keys}


class FakeConsumer:
    """The only member of `group`. Its first `consume` assigns it every partition of its topics."""

    def __init__(self, kafka, group):
        self.kafka = kafka
        self.group = group
        self.positions = {}
        self.paused_keys = set()
        self.pending_callbacks = []
        self.pending_errors = []

    def subscribe(self, topics, on_assign, on_revoke, on_lost):
        self.on_assign = on_assign
        self.on_revoke = on_revoke
        for topic in topics:
            self.schedule_assign(self.kafka.list_partitions(topic))

    def schedule_assign(self, keys):
        self.pending_callbacks.append((self.on_assign, keys))

    def schedule_revoke(self, keys):
        self.pending_callbacks.append((self.on_revoke, keys))

    def consume(self, max_count, timeout_seconds):
        while self.pending_callbacks:
            callback, keys = self.pending_callbacks.pop(0)
            for key in keys:
                self.positions.pop(key, None)
            callback(self, [TopicPartition(*key) for key in keys])
        if self.pending_errors:
            return [Message(error=self.pending_errors.pop(0))]
        messages = []
        for key, position in self.positions.items():
            if key not in self.paused_keys:
                new_messages = self.kafka.logs[key][position : position + max_count - len(messages)]
                self.positions[key] += len(new_messages)
                messages += new_messages
        return messages

    def incremental_assign(self, partitions):
        for partition in partitions:
            self.seek(partition)

    def seek(self, partition):
        self.positions[_get_key(partition)] = partition.offset

    def pause(self, partitions):
        self.paused_keys.update(map(_get_key, partitions))

    def resume(self, partitions):
        self.paused_keys.difference_update(map(_get_key, partitions))

    def position(self, partitions):
        return [TopicPartition(*key, self.positions[key]) for key in map(_get_key, partitions)]

    def get_watermark_offsets(self, partition, cached):
        return 0, len(self.kafka.logs[_get_key(partition)])

    def consumer_group_metadata(self):
        return self.group

    def close(self):
        self.positions.clear()


class FakeProducer:
    """A transactional producer. While `offsets_error` or `commit_error` is set, that step raises it."""

    def __init__(self, kafka):
        self.kafka = kafka
        self.offsets_error = None
        self.commit_error = None
        self.commit_count = 0

    def begin_transaction(self):
        self.pending_messages = []
        self.pending_offsets = {}

    def produce(self, topic, value, key, partition=0, headers=None):
        self.pending_messages.append((topic, key, value, partition, headers))

    def send_offsets_to_transaction(self, offsets, group, timeout_seconds):
        if self.offsets_error:
            raise self.offsets_error
        self.pending_offsets |= {(group, *_get_key(partition)): partition.offset for partition in offsets}

    def commit_transaction(self, timeout_seconds):
        if self.commit_error:
            raise self.commit_error
        for message in self.pending_messages:
            self.kafka.append_message(*message)
        self.kafka.committed_offsets |= self.pending_offsets
        self.commit_count += 1

    def poll(self, timeout_seconds):
        return 0


class FakeTopicReader:
    """A TopicReader of a topic with one partition."""

    def __init__(self, kafka, topic):
        self.log = kafka.logs[topic, 0]
        self.position = 0

    def read_available(self):
        messages = self.log[self.position :]
        self.position = len(self.log)
        return messages

    def close(self):
        pass


def make_completed_future(result):
    future = Future()
    future.set_result(result)
    return future


def _get_key(partition):
    return partition.topic, partition.partition
