"""The training report that is stored with a model."""

import msgspec

type InclusiveRange = tuple[int, int]  # the first and last timestamps: the stored form of a TimeRange


class SensorSensitivity(msgspec.Struct, frozen=True):
    """The smallest faults of one sensor that the model detects at a budget of 1, in the sensor's units.

    Attributes:
        step: The size of a sudden, lasting offset that raises a process episode.
        ramp: The size that a slow ramp has when it is reported, or None if the sensor raises no drift.
        is_useful: False if `step` exceeds the sensor's whole range in the history.
    """

    name: str = msgspec.field(name="name")
    step: float = msgspec.field(name="step")
    ramp: float | None = msgspec.field(name="ramp")
    is_useful: bool = msgspec.field(name="useful")


class TrainingReport(msgspec.Struct, frozen=True, omit_defaults=True):
    """What training used, excluded and inferred.

    Attributes:
        row_count: Rows in the history.
        usable_row_count: Rows that are in order, outside the excluded ranges, and taken with the asset on.
        trained_row_count: Usable rows that remain after subsampling and fault removal.
        excluded_sensors: The reason for excluding each sensor, by name.
        faults: Segments that were removed as likely faults.
        rare_modes: Outlying segments that were kept as operating modes.
        is_budget_supported: Whether the history is long enough to confirm the false alarm budget.
        lines: The report as plain text.
    """

    row_count: int = msgspec.field(name="rows")
    usable_row_count: int = msgspec.field(name="usable")
    trained_row_count: int = msgspec.field(name="learnt")
    excluded_sensors: dict[str, str] = msgspec.field(name="left_out")
    constant_sensors: tuple[str, ...] = msgspec.field(name="constant")
    trending_sensors: tuple[str, ...] = msgspec.field(name="wandering")
    faults: tuple[InclusiveRange, ...] = msgspec.field(name="faults")
    rare_modes: tuple[InclusiveRange, ...] = msgspec.field(name="rare_modes")
    is_budget_supported: bool = msgspec.field(name="supported")
    lines: tuple[str, ...] = msgspec.field(name="lines")
    sensitivities: tuple[SensorSensitivity, ...] = msgspec.field(default=(), name="sensitivities")  # since format 2
