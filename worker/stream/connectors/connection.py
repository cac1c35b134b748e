"""What a connector needs from a protocol."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from confluent_kafka import Message

type TailReader = Callable[[int], Sequence[Message]]  # Returns at most that many of the last messages written.


class ConnectionFailedError(Exception):
    """The broker or server is unreachable, has refused the client, or has gone. The message names the cause."""


class PlantMessage(NamedTuple):
    key: bytes | None
    value: bytes
    headers: list[tuple[str, str | bytes | None]] | None = None


class Connection(Protocol):
    """One session. Its constructor and its methods raise ConnectionFailedError, after which it must be closed."""

    @property
    def gap_warning(self) -> str:
        """Why values from before this session may be missing, or an empty string."""

    @property
    def problems(self) -> Sequence[str]:
        """The parts of the source that this session cannot read."""

    def receive_messages(self, timeout_seconds: float) -> list[PlantMessage]:
        """Return the next messages, or an empty list after about `timeout_seconds`."""

    def acknowledge_messages(self) -> None:
        """Confirm that Kafka has all the messages returned so far."""

    def close(self) -> None: ...
