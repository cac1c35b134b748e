"""The parts of a model that describe the rows which training finally kept."""

import numpy as np
from msgspec.structs import replace

from worker.monitoring.model.profile import AssetProfile
from worker.monitoring.model.sensor_statistics import SensorStatistics
from worker.monitoring.profiling.drivers import fit_drivers
from worker.monitoring.profiling.modes import assign_modes
from worker.monitoring.profiling.sensors import fit_sensor_statistics
from worker.monitoring.training.history import TrainingHistory
from worker.monitoring.training.scaled_history import ScaledHistory


def fit_profile(history: TrainingHistory, scaled_history: ScaledHistory) -> AssetProfile:
    """Return the profile to store with the model of `history`: with its drivers and its modes."""
    if scaled_history.config.method == "paper":
        return history.profile
    scaled = scaled_history.values
    mode_fractions = np.bincount(assign_modes(scaled - scaled.mean(0))) / len(scaled)
    mode_fractions = np.sort(mode_fractions[mode_fractions > 0])[::-1]
    return replace(
        history.profile,
        drivers=fit_drivers(scaled, scaled_history.projection.scale, history.profile.sensors),
        mode_fractions=tuple(mode_fractions.tolist()) if len(mode_fractions) > 1 else (),
    )


def fit_history_statistics(history: TrainingHistory) -> SensorStatistics:
    """Return the statistics against which sensor faults are detected."""
    return fit_sensor_statistics(history.values, history.limits, history.monitored_count)
