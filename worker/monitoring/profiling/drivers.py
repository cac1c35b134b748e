"""Selection of the sensors that others follow, and regression of the others on them."""

import numpy as np

from worker.monitoring.model.profile import Driver, SensorProfile
from worker.monitoring.profiling.scaling import RIDGE, compute_covariance
from worker.readings import Float64Array

MAX_DRIVER_COUNT = 16
MAX_ROW_COUNT = 8192
MIN_ROW_COUNT = 200
RANGE_QUANTILE = 0.002  # the reference is sparse beyond this
MIN_EXPLAINED_VARIANCE = 0.75  # by the other sensors, so that a move of the driver alone breaks a relation
MIN_FOLLOWER_CORRELATION = 0.4
MIN_FOLLOWER_COUNT = 2  # one suffices for a set point or a context sensor
MAX_DISTINCT_CORRELATION = 0.995  # a sensor that is more alike measures the same quantity
MIN_CURVATURE_GAIN = 0.2  # the fraction of the linear fit's residual variance that a quadratic term must explain
# A tight relation leaves only noise, so a slight curvature is reliable, and it matters to the extrapolation.
MAX_TIGHT_VARIANCE = 0.05
MIN_TIGHT_CURVATURE_GAIN = 0.02
MAX_SET_POINT_EXCESS = 1e3
MAX_SET_POINT_LEVEL_COUNT = 16
STORED_DECIMALS = 6


def fit_drivers(scaled: Float64Array, scale: Float64Array, sensors: tuple[SensorProfile, ...]) -> tuple[Driver, ...]:
    """Return the drivers among the standardized values `scaled` (n, m), whose sensors have the units `scale` (m,)."""
    if len(scaled) < MIN_ROW_COUNT:
        return ()
    scaled = scaled[:: len(scaled) // MAX_ROW_COUNT + 1]
    monitored_count = scaled.shape[1]
    sensors = sensors[:monitored_count]
    covariance = compute_covariance(scaled)
    std = np.sqrt(np.maximum(covariance.diagonal(), 0)) + 1e-9
    correlations = covariance / np.outer(std, std)
    explained_variances = 1 - 1 / np.linalg.inv(correlations + RIDGE * np.eye(monitored_count)).diagonal()
    is_follower = (np.abs(correlations) >= MIN_FOLLOWER_CORRELATION) & ~np.eye(monitored_count, dtype=np.bool_)
    is_follower &= [sensor.role not in ("duplicate", "switch") for sensor in sensors]
    follower_counts = is_follower.sum(1)
    is_exogenous = np.array([not sensor.can_drift for sensor in sensors])
    is_measurement = np.array([sensor.role == "measurement" for sensor in sensors])
    is_candidate = np.where(
        is_exogenous,
        follower_counts >= 1,
        is_measurement & (follower_counts >= MIN_FOLLOWER_COUNT) & (explained_variances >= MIN_EXPLAINED_VARIANCE),
    )

    names = [sensor.name for sensor in sensors]
    drivers = [
        _build_constant_driver(scaled, scale, column, names.index(sensor.controls))
        for column, sensor in enumerate(sensors)
        if sensor.controls in names
    ]
    # Each driver is the candidate that is least like those before it, so that every group of sensors has one.
    similarity = np.where(is_exogenous, -1.0, -1e-3 * (correlations**2).mean(1))
    while is_candidate.any() and len(drivers) < MAX_DRIVER_COUNT:
        column = int(np.where(is_candidate, similarity, np.inf).argmin())
        drivers.append(_fit_driver(scaled, column, is_set_point=sensors[column].role == "set point"))
        similarity = np.where(is_exogenous, similarity, np.maximum(similarity, np.abs(correlations[column])))
        is_candidate &= similarity < MAX_DISTINCT_CORRELATION
        is_candidate[column] = False
    return tuple(drivers)


def _fit_driver(scaled: Float64Array, column: int, is_set_point: bool) -> Driver:
    driver = scaled[:, column]
    levels = np.unique(driver)
    regressors = np.column_stack([np.ones(len(driver)), driver, driver**2])
    gram = regressors.T @ regressors / len(driver)
    moments = regressors.T @ scaled / len(driver)
    mean_squares = np.einsum("ij,ij->j", scaled, scaled) / len(driver)
    linear = np.linalg.lstsq(gram[:2, :2], moments[:2])[0]
    quadratic = np.linalg.lstsq(gram, moments, rcond=1e-9)[0]
    linear_variances = mean_squares - (linear * moments[:2]).sum(0)
    min_gains = np.where(linear_variances < MAX_TIGHT_VARIANCE, MIN_TIGHT_CURVATURE_GAIN, MIN_CURVATURE_GAIN)
    is_curved = mean_squares - (quadratic * moments).sum(0) < (1 - min_gains) * linear_variances - 1e-9
    low, high = np.quantile(driver, [0, 1] if is_set_point else [RANGE_QUANTILE, 1 - RANGE_QUANTILE]).tolist()
    has_levels = is_set_point and len(levels) <= MAX_SET_POINT_LEVEL_COUNT
    return Driver(
        column=column,
        ranges=tuple((level, level) for level in levels.tolist()) if has_levels else ((low, high),),
        max_excess=MAX_SET_POINT_EXCESS if is_set_point else high - low,
        slopes=tuple(np.where(is_curved, quadratic[1], linear[1]).round(STORED_DECIMALS).tolist()),
        curvatures=tuple(np.where(is_curved, quadratic[2], 0).round(STORED_DECIMALS).tolist()),
    )


def _build_constant_driver(scaled: Float64Array, scale: Float64Array, column: int, controlled_column: int) -> Driver:
    """Return the driver of a set point that never moved: only the sensor that it controls is known to follow it."""
    slopes = np.zeros(scaled.shape[1])
    slopes[column] = 1
    slopes[controlled_column] = scale[column] / scale[controlled_column]
    level = float(np.median(scaled[:, column]))
    return Driver(column, ((level, level),), MAX_SET_POINT_EXCESS, tuple(slopes.tolist()), (0.0,) * len(slopes))
