"""The inferred and declared properties of an asset and its sensors. They are stored with the model as JSON."""

import math
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from worker.readings import BoolArray, Direction, Float64Array, IndexArray, Role


class Circle(msgspec.Struct, frozen=True):
    """The values of an angle, from `start` to `start + period`, which are unwrapped to within half a turn of `centre`.

    If `leader` names an earlier angle that turns with this one, `centre` is relative to the unwrapped leader.
    """

    start: float
    period: float
    centre: float
    leader: str | None = None

    def wrap(self, value: float) -> float:
        """Return the raw angle of an unwrapped `value`."""
        if self.start - self.period <= value <= self.start + 2 * self.period:
            return self.start + (value - self.start) % self.period
        return value - math.copysign(self.period, value - self.start)  # it was outside the circle


class SensorProfile(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One sensor's role and rules. Values are in the sensor's units, which for a counter are units an hour.

    Attributes:
        controls: For a set point that never moved, the sensor that stayed at its value.
        is_held: The sensor is logged only on change, so its last value fills the missing ones.
        raw_low: The least possible raw value of a counter or an angle, checked before the conversion.
        raw_high: The greatest one.
        rest_limit: The greatest magnitude at which the sensor is at rest, if the off state is defined by it.
        running_low: The sensor's low level in the history, if that is well above zero.
        harmful_direction: The sign of the deviations that are scored.
        min_deviation: A smaller deviation from the expected value is not scored.
        process_low: The process limit that a falling drift is extrapolated to.
        process_high: The process limit that a rising drift is extrapolated to.
    """

    name: str = ""  # empty in a neutral profile
    role: Role = "measurement"
    duplicate_of: str | None = None
    controls: str | None = None
    circle: Circle | None = None
    is_held: bool = False
    raw_low: float | None = None
    raw_high: float | None = None
    rest_limit: float | None = None
    running_low: float | None = None
    harmful_direction: Direction = "both"
    min_deviation: float = 0.0
    process_low: float | None = None
    process_high: float | None = None

    @property
    def can_drift(self) -> bool:
        """Whether a lasting offset is a finding. Weather, load and operators move the other roles."""
        return self.role not in ("context", "set point")

    @property
    def is_converted(self) -> bool:
        """Whether the model's input differs from the raw value."""
        return self.role == "counter" or self.circle is not None or self.is_held


class Driver(msgspec.Struct, frozen=True):
    """A sensor that others follow, so that the relation can be extrapolated. All values are standardized.

    With the driver at x, monitored sensor j is expected to move by `slopes[j] * x + curvatures[j] * x**2`.
    """

    column: int
    ranges: tuple[tuple[float, float], ...]  # the trained range, or each trained level of a set point
    max_excess: float  # the greatest distance beyond the trained range that is discounted
    slopes: tuple[float, ...]
    curvatures: tuple[float, ...]


class ConversionTable(NamedTuple):
    """The conversions of the d converted sensors, in a form that kernels accept. Every field has shape (d,)."""

    columns: IndexArray
    is_counter: BoolArray
    is_held: BoolArray
    raw_low: Float64Array
    raw_high: Float64Array
    circle_start: Float64Array  # NaN unless the sensor is an angle, as are the next two
    circle_period: Float64Array
    circle_centre: Float64Array
    leader_indices: IndexArray  # into this table; -1 if there is no leader


class DriverTable(NamedTuple):
    """The d drivers, in a form that kernels accept."""

    columns: IndexArray  # (d,)
    lows: Float64Array  # (d, ranges): a driver with fewer ranges repeats them
    highs: Float64Array
    max_excess: Float64Array  # (d,)
    slopes: Float64Array  # (d, m)
    curvatures: Float64Array  # (d, m)


class AssetProfile(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, dict=True):
    """The profile of an asset. Durations are in microseconds.

    Attributes:
        sensors: In the order of the model's sensors.
        stopping_duration: How long the last sensors may take to come to rest after most have.
        startup_duration: How long the asset takes to settle after an inferred off period.
        mode_fractions: The fraction of the history in each operating mode, if there are several.
    """

    sensors: tuple[SensorProfile, ...]
    stopping_duration: int = 0
    startup_duration: int = 0
    drivers: tuple[Driver, ...] = ()
    mode_fractions: tuple[float, ...] = ()

    @cached_property
    def conversions(self) -> ConversionTable | None:
        """None if no sensor is converted."""
        sensors = [sensor for sensor in self.sensors if sensor.is_converted]
        if not sensors:
            return None
        indices_by_name: dict[str | None, int] = {sensor.name: index for index, sensor in enumerate(sensors)}
        circles = [sensor.circle or Circle(math.nan, math.nan, math.nan) for sensor in sensors]
        return ConversionTable(
            columns=np.flatnonzero([sensor.is_converted for sensor in self.sensors]),
            is_counter=np.array([sensor.role == "counter" for sensor in sensors]),
            is_held=np.array([sensor.is_held for sensor in sensors]),
            raw_low=np.array([sensor.raw_low for sensor in sensors], float),
            raw_high=np.array([sensor.raw_high for sensor in sensors], float),
            circle_start=np.array([circle.start for circle in circles], float),
            circle_period=np.array([circle.period for circle in circles], float),
            circle_centre=np.array([circle.centre for circle in circles], float),
            leader_indices=np.array([indices_by_name.get(circle.leader, -1) for circle in circles], np.intp),
        )

    @cached_property
    def rest_limits(self) -> Float64Array | None:
        """Each sensor's `rest_limit` or NaN, shape (m + c,). None if the history had no off state."""
        return _to_optional_array([sensor.rest_limit for sensor in self.sensors])

    @cached_property
    def running_lows(self) -> Float64Array | None:
        """Each sensor's `running_low` or NaN, shape (m + c,). None if no sensor has one."""
        return _to_optional_array([sensor.running_low for sensor in self.sensors])

    @cached_property
    def driver_table(self) -> DriverTable | None:
        """None if there is no driver."""
        if not self.drivers:
            return None
        range_count = max(len(driver.ranges) for driver in self.drivers)
        ranges = np.array([np.resize(driver.ranges, (range_count, 2)) for driver in self.drivers], float)
        return DriverTable(
            columns=np.array([driver.column for driver in self.drivers], np.intp),
            lows=ranges[:, :, 0].copy(),
            highs=ranges[:, :, 1].copy(),
            max_excess=np.array([driver.max_excess for driver in self.drivers], float),
            slopes=np.array([driver.slopes for driver in self.drivers], float),
            curvatures=np.array([driver.curvatures for driver in self.drivers], float),
        )

    @cached_property
    def harmless_bounds(self) -> Float64Array | None:
        """The least and the greatest harmless deviation of each sensor, shape (2, m + c). None without any rule."""
        lows = [-math.inf if sensor.harmful_direction == "high" else -sensor.min_deviation for sensor in self.sensors]
        highs = [math.inf if sensor.harmful_direction == "low" else sensor.min_deviation for sensor in self.sensors]
        return np.array([lows, highs], float) if any(lows) or any(highs) else None

    def validate(self, sensor_count: int) -> None:
        """Raise ValueError unless the profile describes `sensor_count` sensors, and each driver is among them."""
        if len(self.sensors) != sensor_count:
            raise ValueError(f"profile.sensors must have length {sensor_count}, got {len(self.sensors)}")
        for driver in self.drivers:
            if not 0 <= driver.column < len(driver.slopes) == len(driver.curvatures) <= sensor_count:
                raise ValueError(f"the driver in column {driver.column} must fit {sensor_count} sensors")


def create_neutral_profile(sensor_count: int) -> AssetProfile:
    """Return the profile under which every sensor is a plain measurement."""
    return AssetProfile(sensors=(SensorProfile(),) * sensor_count)


def _to_optional_array(values: list[float | None]) -> Float64Array | None:
    return None if all(value is None for value in values) else np.array(values, float)
