"""What a model can see: the smallest step and ramp that it detects in each sensor."""

import dataclasses

import numpy as np
from msgspec.structs import replace

from worker.formatting import format_list, format_number
from worker.monitoring.model import Model
from worker.monitoring.model.report import SensorSensitivity
from worker.monitoring.model.score_parameters import CURRENT
from worker.monitoring.model.sensor_thresholds import NOISE, RANGE, STEP, UPPER
from worker.monitoring.scoring.attribution import estimate_offset
from worker.monitoring.training.responses import probe_offsets
from worker.monitoring.training.scaled_history import ScaledHistory, SearchSpace

PROBE_ITERATION_COUNT = 2
MAX_PROBED_SENSORS = 200  # with more, the neighbours absorb little, and each probe is slow
MAX_PROBE_CORRECTION = 2.5  # of the size, in one iteration
RELIABILITY_FACTOR = 1.25  # a fault exactly at a threshold is detected only half of the time
MAX_LISTED_SENSORS = 60


def add_sensitivities(model: Model, scaled_history: ScaledHistory) -> Model:
    """Return `model` with the sensitivities in its report. It must have sensor thresholds."""
    monitored_count = model.monitored_count
    scale = model.projection.scale[:monitored_count]
    thresholds = model.sensor_thresholds
    residuals = model.detectable_offsets
    residual_stds = scale / np.sqrt(model.score_parameters.precision[CURRENT].diagonal())
    estimates = np.array(list(map(estimate_offset, residuals, thresholds.responses, residual_stds, strict=True)))
    offsets = estimates
    search_space = SearchSpace(model.projection, model.reference)
    for _ in range(PROBE_ITERATION_COUNT if monitored_count <= MAX_PROBED_SENSORS else 0):
        measured = probe_offsets(search_space, scaled_history, model.score_parameters, offsets / scale) * scale
        # The residual grows faster than the offset, so a proportional correction would overshoot.
        offsets = offsets * np.minimum(np.sqrt(residuals / np.maximum(measured, 1e-9 * scale)), MAX_PROBE_CORRECTION)

    limits = thresholds.peaks + thresholds.margins
    # The step test measures the gap between the noise before and after.
    value_steps = np.minimum(limits[:, RANGE].max(1), limits[:, STEP].max(1) + thresholds.peaks[:, NOISE, UPPER])
    steps = RELIABILITY_FACTOR * np.minimum(offsets, value_steps)
    ramps = RELIABILITY_FACTOR * thresholds.drift_limits * np.maximum(offsets / estimates, 1)
    spans = (model.sensor_statistics.observed_max - model.sensor_statistics.observed_min)[:monitored_count]
    sensitivities = tuple(
        SensorSensitivity(name, step, ramp if np.isfinite(ramp) else None, is_useful=not 0 < span < step)
        for name, step, ramp, span in zip(model.sensors, steps.tolist(), ramps.tolist(), spans.tolist(), strict=False)
    )
    lines = (*model.report.lines, *_describe_sensitivities(sensitivities))
    return dataclasses.replace(model, report=replace(model.report, lines=lines, sensitivities=sensitivities))


def _describe_sensitivities(sensitivities: tuple[SensorSensitivity, ...]) -> list[str]:
    entries = [
        f"{sensor.name} {format_number(sensor.step, 2)} ({format_number(sensor.ramp, 2) if sensor.ramp else 'never'})"
        for sensor in sensitivities
    ]
    lines = [
        "The smallest step that is caught (and the size at which a slow ramp is reported): "
        f"{format_list(entries, MAX_LISTED_SENSORS)}."
    ]
    if names := [sensor.name for sensor in sensitivities if not sensor.is_useful]:
        lines.append(
            "No better than fixed limits, since the step must exceed the whole range of the history: "
            f"{format_list(names)}. A longer or cleaner history, or a sensor that predicts them, would help."
        )
    return lines
