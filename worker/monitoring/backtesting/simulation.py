"""A simulated pump with correlated sensors and two operating modes, for the demo, tests and benchmarks."""

from typing import Literal, NamedTuple

import numpy as np

from worker.readings import SECOND, Readings

SENSORS = ("speed", "flow", "pressure", "current", "vibration", "bearing_temp", "motor_temp", "suction")
NOISE_STD = np.array([3.0, 0.25, 0.03, 0.06, 0.04, 0.2, 0.3, 0.015])
START = 1_767_225_600 * SECOND  # 2026-01-01
MODE_ROW_COUNT = 500
FAULT_ROW_COUNT = 400
HISTORY_ROW_COUNT = 20_000


class FaultScenario(NamedTuple):
    asset: str
    sensor: str
    description: str
    start_fraction: float  # of the run's length
    profile: Literal["step", "ramp", "stuck"]
    size: float = 0.0  # in standard deviations of the sensor's noise


class SimulatedFault(NamedTuple):
    """A fault from the timestamp `start` up to, but excluding, `end`."""

    asset: str
    sensor: str
    description: str
    start: int
    end: int


FAULT_SCENARIOS = (
    FaultScenario(
        "pump-1", "flow", "a valve throttles the flow, which stays within its usual range", 0.03, "step", -14
    ),
    FaultScenario("pump-2", "bearing_temp", "a bearing runs slowly hotter", 0.22, "ramp", 30),
    FaultScenario("pump-3", "pressure", "the pressure gauge sticks", 0.45, "stuck"),
    FaultScenario("pump-1", "vibration", "the impeller is thrown out of balance", 0.7, "step", 60),
)


def simulate_pump(
    asset: str, row_count: int, seed: int = 0, start: int = START, sample_interval: int = SECOND
) -> Readings:
    """Return healthy readings. The load is a function of the timestamp, so consecutive runs join continuously."""
    times = start + sample_interval * np.arange(row_count)
    ticks = times // sample_interval
    load = np.where(ticks // MODE_ROW_COUNT % 2, 1.0, 0.7) + 0.03 * np.sin(ticks / 23) + 0.02 * np.sin(ticks / 7.3)
    signal = np.column_stack(
        [
            1480 * load,
            32 * load,
            5.2 * load**2,
            2 + 11 * load**3,
            0.8 + 1.4 * load,
            38 + 17 * load,
            45 + 26 * load**2,
            1.6 - 0.5 * load**2,
        ]
    )
    noise = np.random.default_rng(seed).normal(size=signal.shape) * NOISE_STD
    return Readings(asset, SENSORS, times, (signal + noise).round(3))


def inject_fault(
    readings: Readings, sensor: str, start_row: int, end_row: int, size: float, ramp: bool = False
) -> Readings:
    """Return a copy with `sensor` offset by `size` noise standard deviations in rows `start_row:end_row`.

    With `ramp`, the offset grows linearly from 0.
    """
    values = readings.values.copy()
    column = readings.sensors.index(sensor)
    profile = np.linspace(0, 1, end_row - start_row) if ramp else 1
    values[start_row:end_row, column] += size * NOISE_STD[column] * profile
    return Readings(readings.asset, readings.sensors, readings.times, values.round(3))


def simulate_plant(row_count: int, end: int) -> tuple[list[Readings], list[Readings], list[SimulatedFault]]:
    """Return three pumps' healthy histories, their runs of `row_count` readings up to `end`, and the runs' faults."""
    start = (end // SECOND - row_count) * SECOND
    history_start = start - HISTORY_ROW_COUNT * SECOND
    assets = sorted({scenario.asset for scenario in FAULT_SCENARIOS})
    histories = [simulate_pump(asset, HISTORY_ROW_COUNT, seed, history_start) for seed, asset in enumerate(assets)]
    runs = {asset: simulate_pump(asset, row_count, seed, start) for seed, asset in enumerate(assets, len(assets))}
    faults = []
    for asset, sensor, description, start_fraction, profile, size in FAULT_SCENARIOS:
        start_row = int(start_fraction * row_count)
        end_row = start_row + FAULT_ROW_COUNT
        if profile == "stuck":
            column = SENSORS.index(sensor)
            runs[asset].values[start_row:end_row, column] = runs[asset].values[start_row, column]
        else:
            runs[asset] = inject_fault(runs[asset], sensor, start_row, end_row, size, ramp=profile == "ramp")
        faults.append(SimulatedFault(asset, sensor, description, start + start_row * SECOND, start + end_row * SECOND))
    return histories, list(runs.values()), faults
