"""The keys and values of the state topic. Each field's `name` is its stored key, and must not change."""

from typing import NamedTuple

import msgspec
from msgspec import field

from worker.errors import FatalError
from worker.inputs.assembly import AssemblyState
from worker.monitoring.messages import Alert
from worker.monitoring.scoring.reordering import ReorderState
from worker.monitoring.scoring.state import AssetState

STATE_RECORD_FORMAT = 1
LOG_SEPARATOR = "#"  # Before a log record's sequence number, where other keys have `/`.
LEDGER_NAME = ""  # Stands in a ledger's key where a checkpoint's key has the asset.

type OutboxCursor = tuple[int, str]  # The row id and episode id of the last outbox row that was published.


class AssetCheckpoint(msgspec.Struct):
    """One asset's state, stored under the key `topic/partition/asset`."""

    state: AssetState = field(name="state")
    assembly: AssemblyState | None = field(default=None, name="assembly")
    # The id of the one alert that covers this asset and the others that fell silent with it.
    group_silence_id: str | None = field(default=None, name="silent_with")
    # How many suspensions have ended. A silence after each one gets its own episode id.
    resume_count: int = field(default=0, name="resumes")
    reorder: ReorderState = field(default=ReorderState(), name="reorder")
    input_sensors: tuple[str, ...] = field(default=(), name="columns")  # Of the rows that were logged last.
    log_sequence: int = field(default=0, name="log")  # Of the first log record that this checkpoint does not include.
    source: str | None = field(default=None, name="source")  # If it is repartitioned: see `repartition.SOURCE_HEADER`.


class InputBuffers(NamedTuple):
    """The fields of AssetCheckpoint that precede the step."""

    input_sensors: tuple[str, ...]
    reorder: ReorderState
    assembly: AssemblyState | None


class LogEntry(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Rows that the step processed. A list of entries is stored under the key `topic/partition#sequence`."""

    asset: str
    times: bytes  # int64
    values: bytes  # float64, row-major
    buffers: InputBuffers | None = None  # After the rows. None if they arrived in order, with the same sensors.


class InputPosition(msgspec.Struct, frozen=True, array_like=True):
    """The last message that was processed. Its Kafka timestamp tells it from one in a topic that was recreated."""

    offset: int
    timestamp: int


class PartitionLedger(msgspec.Struct):
    """A partition's state that belongs to no single asset, stored under the key `topic/partition/`."""

    next_command_offset: int = field(default=0, name="commands")  # Of the next command that the leader publishes.
    outbox_cursor: OutboxCursor = field(default=(0, ""), name="outbox")
    open_alerts: list[Alert] = field(default_factory=list, name="open")
    last_message: InputPosition | None = field(default=None, name="position")  # Kafka expires a group's offsets.
    # The open outages that were relayed from the outbox, without their members. A new database would not clear them.
    relayed_outages: list[Alert] = field(default_factory=list, name="outages")


class StateKey(NamedTuple):
    """A parsed key: the input topic and partition, and an asset's name or LEDGER_NAME, or a sequence number."""

    topic: str
    partition_number: int
    name: str
    log_sequence: int | None = None


def format_state_key(topic: str, partition_number: int, name: str) -> str:
    return f"{topic}/{partition_number}/{name}"


def format_log_key(topic: str, partition_number: int, sequence: int) -> str:
    return f"{topic}/{partition_number}{LOG_SEPARATOR}{sequence}"


def parse_state_key(key: bytes) -> StateKey | None:
    """Return None if `key` is not a state key. An asset's name may contain `/`; a topic's cannot."""
    topic, _, remainder = key.decode(errors="replace").partition("/")
    number, _, name = remainder.partition("/")
    number, separator, sequence = number.partition(LOG_SEPARATOR)
    if not number.isdecimal() or (separator and not sequence.isdecimal()):
        return None
    return StateKey(topic, int(number), name, int(sequence) if separator else None)


def encode_state_record(record: AssetCheckpoint | PartitionLedger | list[LogEntry]) -> bytes:
    return msgspec.msgpack.encode((STATE_RECORD_FORMAT, record))


def decode_state_record[Record](value: bytes, record_type: type[Record], topic: str) -> Record:
    """Raises FatalError, which names `topic`, if `value` is malformed or has a newer format."""
    try:
        version, content = msgspec.msgpack.decode(value, type=tuple[int, msgspec.Raw])
        if version > STATE_RECORD_FORMAT:
            raise FatalError(
                f"topic {topic} holds state of format {version}, from a newer plantwatch: upgrade this worker"
            )
        return msgspec.msgpack.decode(content, type=record_type)
    except msgspec.DecodeError as error:
        raise FatalError(f"topic {topic} holds a record that is not plantwatch's state: {error}") from None
