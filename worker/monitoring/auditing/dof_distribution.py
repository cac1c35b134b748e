"""Extrapolation of the upper tail of healthy rows' DOF beyond the observed rows.

A quantile is given by its return period: the value is exceeded by one row in `return_period`.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from worker.readings import Float64Array

INITIAL_RETURN_PERIOD = 5
FITTED_RETURN_PERIODS = (20, 100, 500)  # the empirical quantiles that the tail is fitted through
MIN_EXCEEDANCE_COUNT = 5  # rows above a quantile for it to be used
TAIL_INFLATION = 1.4  # a tail that is heavier than Gaussian usually gets heavier still
EXPONENT_MARGIN = 1.5  # in standard errors of the exponent


class DofDistribution(NamedTuple):
    """A chi-squared distribution, as Gaussian noise gives, raised to `exponent` to model a heavier tail.

    A power law alone would soon accept any fault, so sqrt(DOF) is also bounded by an exponential tail of scale `slope`.
    """

    sensor_count: int
    median: float
    exponent: float
    slope: float

    def compute_quantile(self, return_period: float) -> float:
        """Return the DOF that one in `return_period` healthy rows exceeds."""
        chi_squared = compute_chi_squared_quantile(self.sensor_count, return_period)
        log_ratio = self.exponent * math.log(chi_squared / compute_chi_squared_quantile(self.sensor_count, 2))
        max_log_ratio = 2 * math.log1p(self.slope * math.log(return_period / 2) / math.sqrt(self.median))
        return self.median * math.exp(min(log_ratio, max_log_ratio))

    def limit_tail(self, max_deviation: float, return_period: float) -> DofDistribution:
        """Cap the quantile at that of Gaussian noise plus one sensor off by `max_deviation` standard deviations."""
        quantile = compute_chi_squared_quantile(self.sensor_count, return_period)
        median = compute_chi_squared_quantile(self.sensor_count, 2)
        max_exponent = math.log((quantile + max_deviation**2) / median, quantile / median)
        return self._replace(exponent=min(self.exponent, max_exponent))


def compute_chi_squared_quantile(degrees_of_freedom: int, return_period: float) -> float:
    """Return the value exceeded with probability 1 / `return_period`, by the Wilson-Hilferty approximation."""
    variance = 2 / (9 * degrees_of_freedom)
    return degrees_of_freedom * (1 - variance - NormalDist().inv_cdf(1 / return_period) * math.sqrt(variance)) ** 3


def fit_dof_distribution(dof: Float64Array, sensor_count: int, min_median: float) -> DofDistribution:
    """Fit the distribution to `dof` (rows,).

    Outliers must not set the tail, so each quantile is taken from the rows that the previous fit finds plausible.
    """
    row_count = len(dof)
    sorted_dof = np.sort(dof)
    gaussian = DofDistribution(sensor_count, max(float(sorted_dof[row_count // 2]), min_median), 1.0, math.inf)
    inliers = sorted_dof[sorted_dof <= gaussian.compute_quantile(row_count)]
    gaussian = gaussian._replace(median=max(float(inliers[len(inliers) // 2]), min_median))
    distribution = _fit_through_quantile(inliers, INITIAL_RETURN_PERIOD, gaussian)
    fits = []
    for return_period in FITTED_RETURN_PERIODS:
        if return_period * MIN_EXCEEDANCE_COUNT <= row_count:
            inliers = sorted_dof[sorted_dof <= distribution.compute_quantile(10 * row_count)]
            fits.append(_fit_through_quantile(inliers, return_period, gaussian))
            distribution = distribution._replace(
                exponent=max(fit.exponent for fit in fits), slope=max(fit.slope for fit in fits)
            )
    return distribution._replace(exponent=distribution.exponent + EXPONENT_MARGIN / math.sqrt(row_count))


def _fit_through_quantile(sorted_dof: Float64Array, return_period: int, gaussian: DofDistribution) -> DofDistribution:
    """Return the distribution implied by the median and the empirical quantile at `return_period`."""
    expected = gaussian.compute_quantile(return_period)
    observed = max(sorted_dof[int(len(sorted_dof) * (1 - 1 / return_period))], expected)
    exponent = 1 + TAIL_INFLATION * math.log(observed / expected) / math.log(expected / gaussian.median)
    slope = TAIL_INFLATION * (math.sqrt(observed) - math.sqrt(gaussian.median)) / math.log(return_period / 2)
    return gaussian._replace(exponent=exponent, slope=slope)
