"""The `training` and `alerting` sections of the settings."""

import dataclasses
import math
import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from worker.config_section import config_section
from worker.readings import Direction, Role

OFF_CONDITION_PATTERN = re.compile(
    r"\s*(?P<sensor>\S.*?)\s*(?P<operator><=|>=|==|<|>|=)\s*(?P<bound>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
)
YEAR_SECONDS = 366 * 86_400
MIN_REFERENCE_ROWS_PER_NEIGHBOUR = 4


class OffRange(NamedTuple):
    """The asset is off while `low <= value <= high` for the value of `sensor`."""

    sensor: str
    low: float
    high: float


@config_section
class SensorConfig:
    """What is known about one sensor. The tag table has a column for each setting."""

    name: str
    """The sensor, in any letter case."""
    role: Role | None = None
    """Replaces the inferred role. Unlike those in `training.context`, a `context` sensor is still scored."""
    direction: Direction = "both"
    """The harmful direction: `high` or `low` ignores deviations in the other one."""
    min_deviation: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """The least deviation from the expected value that matters, in the sensor's units."""
    process_low: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """The lower process limit. A falling drift gives the time until it is reached."""
    process_high: Annotated[float, Field(allow_inf_nan=False)] | None = None
    """The upper process limit. A rising drift gives the time until it is reached."""

    @model_validator(mode="after")
    def _validate_process_limits(self) -> Self:
        if self.process_low is not None and self.process_high is not None and self.process_low >= self.process_high:
            raise ValueError(
                f"process_low must be less than process_high, got {self.process_low:g} and {self.process_high:g}"
            )
        return self


@config_section
class TrainingConfig:
    """How models are trained. Each model keeps the settings that it was trained with."""

    # Model files store these field names as keys.
    method: Literal["default", "paper"] = "default"
    """`paper` alarms on IncDGOF alone, over plain z-scores."""
    budget: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    """False alarms allowed per asset per month."""
    k: Annotated[int, Field(ge=2, le=100)] = 20
    """The number of neighbours that a reading is compared with."""
    reference_rows: Annotated[int, Field(ge=64, le=100_000)] = 4096
    """The maximum number of healthy rows that a model keeps."""
    off: str = ""
    """The condition under which the asset is off, and so neither trained on nor scored, such as `speed < 5`."""
    grace: Annotated[float, Field(ge=0, le=YEAR_SECONDS)] = 0.0
    """Seconds after the asset turns on during which it is neither trained on nor scored."""
    context: tuple[str, ...] = ()
    """Sensors such as ambient temperature or load, which set the expected values of the others and never alarm."""
    infer_off: bool = True
    """Without an `off` condition, infer when the asset is off. If false, every stop is scored."""
    sensors: tuple[SensorConfig, ...] = ()
    """Roles and rules for single sensors."""

    @field_validator("off")
    @classmethod
    def _validate_off_condition(cls, condition: str) -> str:
        if condition and not OFF_CONDITION_PATTERN.fullmatch(condition):
            raise ValueError(
                "the off condition must be a sensor, one of < <= = >= >, and a number, such as 'speed < 5', "
                f"got {condition!r}"
            )
        return condition

    @model_validator(mode="after")
    def _validate_reference_rows(self) -> Self:
        min_row_count = MIN_REFERENCE_ROWS_PER_NEIGHBOUR * self.k
        if self.reference_rows < min_row_count:
            raise ValueError(
                f"reference_rows must be at least {min_row_count} when k is {self.k}, got {self.reference_rows}"
            )
        return self

    def get_sensor_config(self, name: str) -> SensorConfig:
        """Return the last entry of `sensors` for `name`, spelt as `name` is, or else the defaults."""
        matches = (sensor for sensor in reversed(self.sensors) if sensor.name.casefold() == name.casefold())
        return dataclasses.replace(next(matches, SensorConfig(name=name)), name=name)

    @property
    def off_range(self) -> OffRange | None:
        """The `off` condition as a closed interval, or None if it is not set."""
        if not (match := OFF_CONDITION_PATTERN.fullmatch(self.off)):
            return None
        operator = match["operator"]
        bound = float(match["bound"])
        if "=" not in operator:
            bound = math.nextafter(bound, -math.inf if operator == "<" else math.inf)
        return OffRange(
            sensor=match["sensor"],
            low=-math.inf if "<" in operator else bound,
            high=math.inf if ">" in operator else bound,
        )


@config_section
class AlertingConfig:
    """Which alerts are sent."""

    every_reading: bool = False
    """Also send an explained alert for every anomalous reading."""
    silence: Annotated[float, Field(gt=0, le=YEAR_SECONDS)] | None = None
    """Seconds without a reading that raise `silence`. By default ten sample intervals, and at least a minute."""
