"""The state of an asset between events, and the result of a step."""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from worker.errors import FatalError
from worker.monitoring.messages import Alert, EpisodeHistory, Scores, ScoringOverrides

STATE_FORMAT = 2


class OpenEpisode(msgspec.Struct, frozen=True):
    """An episode that has not cleared.

    Attributes:
        alert: Its latest alert, without the history.
        sensors: For a sensor fault, the sensors that keep it open.
        history: For `process` and `drift`, its course up to the latest review.
        reported_sensors: The sensors that its alerts have blamed.
        leading_sensors: The sensors that its alerts have named first.
        update_count: The number of `updated` alerts.
    """

    alert: Alert = msgspec.field(name="alert")
    cause: str = msgspec.field(default="", name="cause")
    sensors: tuple[str, ...] = msgspec.field(default=(), name="sensors")
    history: EpisodeHistory | None = msgspec.field(default=None, name="history")
    reported_sensors: tuple[str, ...] = msgspec.field(default=(), name="reported")
    leading_sensors: tuple[str, ...] = msgspec.field(default=(), name="leading")
    update_count: int = msgspec.field(default=0, name="updates")


class AssetState(msgspec.Struct, frozen=True, gc=False):
    """The scoring state of one asset. Raises FatalError if `format` is newer than STATE_FORMAT.

    Kernel state is held as bytes, which are immutable and fast to encode. Empty bytes mean the initial state.

    Attributes:
        sensors: The model's sensors, which index the kernel state of each sensor.
        watermark: The timestamp of the latest accepted reading.
        unknown_sensors: Tags that were already reported as unknown to the model.
    """

    asset: str = msgspec.field(name="asset")
    format: int = msgspec.field(default=STATE_FORMAT, name="format")
    model_version: int | None = msgspec.field(default=None, name="model")
    sensors: tuple[str, ...] = msgspec.field(default=(), name="sensors")
    overrides: ScoringOverrides = msgspec.field(default=ScoringOverrides(), name="orders")
    watermark: int | None = msgspec.field(default=None, name="latest")
    open_episodes: tuple[OpenEpisode, ...] = msgspec.field(default=(), name="open")
    unknown_sensors: tuple[str, ...] = msgspec.field(default=(), name="unknown")
    pattern_sums: bytes = msgspec.field(default=b"", name="pattern")
    # The fields of StateTables.
    watermark_state: bytes = msgspec.field(default=b"", name="clock")
    off_state: bytes = msgspec.field(default=b"", name="off")
    conversion_states: bytes = msgspec.field(default=b"", name="conversions")
    recurrence_states: bytes = msgspec.field(default=b"", name="recurrences")
    sensor_states: bytes = msgspec.field(default=b"", name="instruments")
    window_state: bytes = msgspec.field(default=b"", name="window")
    alarm_state: bytes = msgspec.field(default=b"", name="alarm")
    test_states: bytes = msgspec.field(default=b"", name="tests")

    def __post_init__(self) -> None:
        if self.format > STATE_FORMAT:
            raise FatalError(
                f"the state of {self.asset} has format {self.format}, from a newer plantwatch: upgrade this one"
            )

    @property
    def is_silent(self) -> bool:
        return any(episode.alert.kind == "silence" for episode in self.open_episodes)


class StepResult(NamedTuple):
    state: AssetState
    scores: Scores | None  # None unless the event is readings
    alerts: list[Alert]


def deserialize_array(serialized: bytes, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Return a writable one-dimensional copy of `serialized`."""
    return np.frombuffer(bytearray(serialized), dtype)
