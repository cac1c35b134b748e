"""The records that monitoring produces and consumes: scores, alerts and operator commands.

The field names of `Alert`, `SensorContribution` and `Command` are the published JSON keys (docs/schemas).
"""

from datetime import datetime
from typing import Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from worker.readings import BoolArray, Float64Array, Readings

# Plain assignments, not `type` statements: msgspec and typing.get_args must see the Literal itself.
Tier = Literal["weak", "ordinary", "strong"]
AlertKind = Literal["process", "drift", "sensor", "silence", "audit", "input"]
Label = Literal["fault", "normal"]
MuteReason = Literal["shelved", "shadow"]
Suspension = Literal["maintenance", "learning", "retired"]
Action = Literal[
    "acknowledged",
    "labelled",
    "shelved",
    "unshelved",
    "budgeted",
    "maintenance",
    "relearning",
    "shadowed",
    "retired",
    "resumed",
    "accepted",
]
NOTIFYING_EVENTS = ("raised", "escalated", "updated")  # the events that describe an open episode

# `Scores` and stored readings hold indices into these two tuples, so they are append-only.
TIERS: tuple[Tier | None, ...] = (None, "weak", "ordinary", "strong")
OUTCOMES = (
    "normal",
    "anomalous",
    # The remaining outcomes are the reasons for the status `unscored`.
    "no model",
    "too few values",
    "late",
    "repeated",
    "ahead of time",
    "off",
    "starting up",
    "maintenance",
    "learning",
    "retired",
)
NORMAL = OUTCOMES.index("normal")
ANOMALOUS = OUTCOMES.index("anomalous")

# The published `status` and `reason` of each outcome code.
OUTCOME_STATUSES = tuple(name if code <= ANOMALOUS else "unscored" for code, name in enumerate(OUTCOMES))
OUTCOME_REASONS = tuple(None if code <= ANOMALOUS else name for code, name in enumerate(OUTCOMES))


class Scores(msgspec.Struct, frozen=True, eq=False):
    """The scoring results of `readings`, as arrays of shape (rows,). Unscored rows have NaN scores."""

    readings: Readings
    model: int | None  # the model's version
    sensors: tuple[str, ...]  # the model's sensors
    outcome: NDArray[np.uint8]  # index into OUTCOMES
    score: Float64Array
    incdgof: Float64Array
    tier: NDArray[np.uint8]  # index into TIERS
    alarm: BoolArray  # a process episode is open
    top_sensor: NDArray[np.int32]  # index into `sensors`, -1 if unscored
    missing: BoolArray | None  # (rows, sensors): the values that were imputed, or None if none was
    extrapolated: BoolArray | None = None  # declared context is outside its trained range; None if it never is


class Estimate(msgspec.Struct, frozen=True):
    """A point estimate and an interval around it. A null bound is unbounded."""

    value: float
    low: float | None
    high: float | None


class SensorContribution(msgspec.Struct, frozen=True, omit_defaults=True):
    """One sensor's contribution to an alert. Optional fields are set in a `drift` alert or an audit finding."""

    name: str
    value: float | None
    expected: float | None
    share: float
    factor: float
    tier: Tier | None
    offset: float | None = None  # from the expected value, in the sensor's units
    rate: Estimate | None = None  # of the offset, in the sensor's units a day
    limit: float | None = None  # the process limit that the sensor is moving towards
    days_to_limit: Estimate | None = None
    # In an audit finding: the sensor's first, last and worst outlying rows, and the number of its outlying rows.
    started: datetime | None = None
    ended: datetime | None = None
    peak: datetime | None = None
    row_count: int | None = msgspec.field(default=None, name="rows")


class EpisodeSnapshot(msgspec.Struct, frozen=True):
    """An episode at one reading."""

    time: datetime
    score: float
    summary: str
    sensors: tuple[SensorContribution, ...]


class SensorInvolvement(msgspec.Struct, frozen=True):
    """When a sensor was blamed in an episode, and its contribution at its own peak."""

    first: datetime
    last: datetime
    peak: datetime
    sensor: SensorContribution


class DeviationPattern(msgspec.Struct, frozen=True):
    """An episode's mean deviations as unit vectors, by casefolded sensor name. Only one fleet's are comparable."""

    fleet: str  # a hash of the names of the asset's sensors
    phases: tuple[dict[str, tuple[float, ...]], ...]  # the whole episode, then its latest part


class EpisodeHistory(msgspec.Struct, frozen=True):
    """The course of a `process` or `drift` episode up to an alert. `involved` is in order of first blame."""

    onset: EpisodeSnapshot
    peak: EpisodeSnapshot
    present: EpisodeSnapshot
    involved: tuple[SensorInvolvement, ...]
    pattern: DeviationPattern | None = None


class SimilarEpisode(msgspec.Struct, frozen=True):
    """A labelled episode whose pattern of deviations resembles that of an alert."""

    id: str
    asset: str
    started: datetime
    label: Label
    note: str
    by: str
    similarity: float  # from 0 to 1


class Alert(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A change in an episode, an anomalous reading, or an operator's action."""

    id: str
    event: Literal["raised", "escalated", "updated", "cleared", "reading"] | Action
    kind: AlertKind
    asset: str
    started: datetime
    time: datetime
    score: float | None
    incdgof: float | None
    tier: Tier | None
    model: int | None
    summary: str
    sensors: tuple[SensorContribution, ...]
    assets: tuple[str, ...] = ()
    history: EpisodeHistory | None = None
    similar: tuple[SimilarEpisode, ...] = ()  # the most similar first
    continued_by: str | None = None  # on `cleared`: the id of the episode that now tracks the same deviation
    notice: bool = False  # it reports a past event, so no `cleared` alert follows
    muted: MuteReason | None = None
    by: str | None = None
    label: Label | None = None
    until: datetime | None = None
    command: Command | None = None  # set if the alert reports an operator's action


class Command(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An operator's action on an episode, or on the assets that match a pattern."""

    id: str
    action: Action
    asset: str
    by: str
    time: datetime
    episode: Alert | None = None
    sensor: str | None = None
    label: Label | None = None
    budget: float | None = None
    since: datetime | None = None
    until: datetime | None = None
    # The override that `resumed` ends. None ends maintenance and retirement.
    ends: Literal["shadowed", "relearning"] | None = None
    note: str = ""


class ScoringOverrides(msgspec.Struct, frozen=True, omit_defaults=True):
    """The effect of operator commands on one asset's scoring. It is stored in the asset's state."""

    budget: float | None = msgspec.field(default=None, name="budget")  # false alarms a month; None uses the model's
    suspended: Suspension | None = msgspec.field(default=None, name="suspended")
    ignored_sensors: tuple[str, ...] = msgspec.field(default=(), name="ignored")  # sensors that are being relearnt
    # The `accepted` commands, as (command id, sensor). Each applies once, to the drift that is open when it arrives.
    accepted_drifts: tuple[tuple[str, str | None], ...] = msgspec.field(default=(), name="accepted")
