"""The curves that healthy sensors follow as the load varies. A covariance is linear, so it departs from them.

Points are scaled rows (rows, sensors). A point's load is its coordinate on an axis.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from detectors.folof.covariances import ClusterCovariances
from worker.readings import BoolArray, Float64Array

POLYNOMIAL_DEGREES = (2, 3)  # a pump's power is cubic in its speed, but a quadratic extrapolates more safely
# Times the distance from the load's 90th percentile to its 99th. For a Gaussian load it reaches 5.5 deviations.
LOAD_EXTRAPOLATION_FACTOR = 3.0
RANGE_EXTRAPOLATION_FACTOR = 1.25  # times a load sensor's range, which a short history of a slow load understates
CURVE_TOLERANCE = 0.5  # of the curve's distance from the line
MAX_UNEXPLAINED_FRACTION = 0.35  # of a point's DOF
NOISE_DOF = 2.0
MAX_LOAD_SENSOR_COUNT = 5
MIN_LOAD_CORRELATION = 0.9  # of a load sensor with at least one other sensor


class LoadCurve(NamedTuple):
    axis: Float64Array  # (sensors,)
    bounds: Float64Array  # (4,): the lowest plausible load, the 10th and 90th percentiles, the highest plausible
    observed_range: Float64Array  # (2,): the 1st and 99th percentiles
    line_coefficients: Float64Array  # (2, sensors): each sensor as a linear function of the load
    curve_coefficients: Float64Array  # (degree + 1, sensors): each sensor as a polynomial of the load

    def is_in_observed_range(self, points: Float64Array) -> BoolArray:
        loads = points @ self.axis
        return np.asarray((loads >= self.observed_range[0]) & (loads <= self.observed_range[1]))

    def match_points(self, points: Float64Array, covariances: ClusterCovariances, noise_radius: float) -> BoolArray:
        """Return whether each point has an extreme but plausible load, and is on the curve within `noise_radius`."""
        loads = points @ self.axis
        extreme_rows = np.flatnonzero(np.searchsorted(self.bounds, loads) % 2)
        curve = np.asarray(polynomial.polyval(loads[extreme_rows], self.curve_coefficients), float).T
        line = np.asarray(polynomial.polyval(loads[extreme_rows], self.line_coefficients), float).T
        # The curve must also explain most of the point's distance from the clusters, or it would hide a faulty sensor.
        dof, _ = covariances.compute_dof(points[extreme_rows])
        max_errors = np.sqrt(covariances.mean_squared_distances.mean() * (NOISE_DOF + MAX_UNEXPLAINED_FRACTION * dof))
        _, clusters = covariances.compute_dof(curve)
        is_matched = np.zeros(len(points), np.bool_)
        for cluster in np.unique(clusters):
            in_cluster = clusters == cluster
            rows = extreme_rows[in_cluster]
            whitening = covariances.whitening_matrices[cluster].T
            errors = np.linalg.norm((points[rows] - curve[in_cluster]) @ whitening, axis=1)
            nonlinearity = np.linalg.norm((line - curve)[in_cluster] @ whitening, axis=1)
            is_matched[rows] = errors < np.minimum(
                noise_radius + CURVE_TOLERANCE * nonlinearity, max_errors[in_cluster]
            )
        return is_matched


def fit_load_curves(healthy_points: Float64Array) -> list[LoadCurve]:
    """Return the cubic along the first principal axis, then curves along each sensor that may measure the load.

    The principal axis mixes the load's powers, so only a sensor that is proportional to the load extrapolates far.
    """
    offsets = healthy_points - healthy_points.mean(axis=0)
    scatter = offsets.T @ offsets
    curves = [_fit_curve(healthy_points, np.linalg.eigh(scatter)[1][:, -1], max(POLYNOMIAL_DEGREES), 0)]
    norms = np.sqrt(scatter.diagonal()) + 1e-9
    identity = np.eye(len(scatter))
    correlations = (np.abs(scatter) / np.outer(norms, norms) * (1 - identity)).max(axis=0)
    for sensor in np.argsort(-correlations, kind="stable")[:MAX_LOAD_SENSOR_COUNT]:
        if correlations[sensor] >= MIN_LOAD_CORRELATION:
            curves += [
                _fit_curve(healthy_points, identity[sensor], degree, RANGE_EXTRAPOLATION_FACTOR)
                for degree in POLYNOMIAL_DEGREES
            ]
    return curves


def _fit_curve(points: Float64Array, axis: Float64Array, degree: int, min_range_factor: float) -> LoadCurve:
    loads = points @ axis
    p1, p10, p90, p99 = np.quantile(loads, [0.01, 0.1, 0.9, 0.99])
    min_margin = min_range_factor * (p99 - p1)
    min_load = p1 - max(LOAD_EXTRAPOLATION_FACTOR * (p10 - p1), min_margin)
    max_load = p99 + max(LOAD_EXTRAPOLATION_FACTOR * (p99 - p90), min_margin)
    powers = polynomial.polyvander(loads, degree)
    return LoadCurve(
        axis=axis,
        bounds=np.array([min_load, p10, p90, max_load]),
        observed_range=np.array([p1, p99]),
        line_coefficients=np.asarray(np.linalg.lstsq(powers[:, :2], points)[0], float),
        curve_coefficients=np.asarray(np.linalg.lstsq(powers, points)[0], float),
    )
