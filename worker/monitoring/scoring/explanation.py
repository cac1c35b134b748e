"""The explanation of an anomalous reading: which sensors are why, and what each was expected to read."""

import math
from typing import NamedTuple

import numpy as np

from worker.monitoring.messages import TIERS, SensorContribution
from worker.monitoring.model import Model
from worker.monitoring.model.score_parameters import CURRENT, INNOVATION, MOVING_AVERAGE, RESIDUAL_VARIANT_COUNT
from worker.monitoring.model.sensor_thresholds import JUMP, NOISE
from worker.monitoring.scoring.alarm import get_tier_index
from worker.monitoring.scoring.detector_arrays import GROWTH, Detections
from worker.monitoring.scoring.expected_values import compute_residuals, reconstruct_values
from worker.monitoring.scoring.ranking import (
    MAX_CONTRIBUTORS,
    MIN_CONTRIBUTOR_Z_SCORE,
    compute_conditional_residuals,
    rank_sensors,
)
from worker.monitoring.scoring.search import SearchResult
from worker.readings import Float64Array, IndexArray

MIN_SHARE = 1e-4
NOISE_LIMIT_Z_SCORE = 5.0  # a residual below this cannot have alarmed by itself
MAX_SUMMARY_CLAUSES = 2


class Explanation(NamedTuple):
    """The contributions, with the main one first, and a clause that describes each."""

    contributions: tuple[SensorContribution, ...]
    clauses: tuple[str, ...]

    @property
    def summary(self) -> str:
        omitted_count = len(self.clauses) - MAX_SUMMARY_CLAUSES
        omitted_clauses = [f"and {omitted_count} more"] if omitted_count > 0 else []
        return "; ".join([*self.clauses[:MAX_SUMMARY_CLAUSES], *omitted_clauses])

    def move_first(self, name: str) -> Explanation:
        """Return the explanation with the sensor `name` first."""
        pairs = sorted(zip(self.contributions, self.clauses, strict=True), key=lambda pair: pair[0].name != name)
        return Explanation(tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs))


def wrap_angle(model: Model, sensor: int, value: float) -> float:
    """Return the model input `value` as its sensor reports it, which differs only for an unwrapped angle."""
    circle = model.profile.sensors[sensor].circle
    # Rounding removes the error of adding a turn and subtracting it again.
    return round(circle.wrap(float(value)), 9) if circle else float(value)


def explain_anomalies(
    model: Model, values: Float64Array, search: SearchResult, detections: Detections, rows: IndexArray
) -> list[Explanation]:
    """Explain the given `rows` of `values` (n, m + c). The detector's top sensor is the main contributor."""
    monitored_count = model.monitored_count
    precision = model.score_parameters.precision
    scale = model.projection.scale[:monitored_count]
    indices = np.arange(len(rows))
    values = values[rows]
    missing_mask = search.missing_mask[rows]
    tests = detections.tests[rows]
    top_sensors = detections.top_sensors[rows].astype(np.intp)
    value_scores = detections.value_scores[rows]
    gains = detections.gains[rows, None]
    # A growing drift is a deviation from the model, and every other anomaly one from the baseline.
    is_growth = (tests == GROWTH)[:, None]
    residuals = np.where(is_growth[:, None], search.features[rows, None, :monitored_count], detections.residuals[rows])
    baselines = detections.baselines[rows] * ~is_growth / gains
    compensations = np.zeros(values.shape)
    compensations[:, :monitored_count] = detections.compensations[rows] * ~is_growth
    # The discounted deviations are expected too. An impossible value has none, and must not make its row NaN.
    compensations += np.subtract(values, search.values[rows], out=np.zeros(values.shape), where=~missing_mask)
    compensated_values = values - compensations

    # Each row uses the residual variant in which the top sensor has the greatest z-score.
    min_sizes = model.detectable_offsets / scale
    rankings = [
        rank_sensors(precision[variant], residuals[:, variant], missing_mask, top_sensors, min_sizes)
        for variant in range(RESIDUAL_VARIANT_COUNT)
    ]
    variants = np.argmax([ranking.z_scores[:, 0] for ranking in rankings], axis=0)
    ranked_sensors, ranked_shares, _, ranked_sizes = (
        np.array(field)[variants, indices] for field in zip(*rankings, strict=True)
    )
    ranked_shares[:, 0] = np.maximum(ranked_shares[:, 0], MIN_SHARE)
    is_ranked = ranked_shares > 0
    shares = np.zeros(value_scores.shape)
    sizes = np.zeros(value_scores.shape)
    positions = (np.nonzero(is_ranked)[0], ranked_sensors[is_ranked])
    shares[positions] = ranked_shares[is_ranked]
    sizes[positions] = np.abs(ranked_sizes[is_ranked])

    # A gross fault selects neighbours that fit the other sensors badly, so each is confirmed by another search.
    suspect_mask = np.zeros_like(missing_mask)
    suspect_mask[indices, top_sensors] = True
    noise_limits = NOISE_LIMIT_Z_SCORE / np.sqrt(np.einsum("vss->vs", precision))[variants]
    factors = np.zeros(sizes.shape)
    pending = indices[~is_growth[:, 0] & (is_ranked.sum(1) > 1)]
    while len(pending):
        omitted_mask = missing_mask[pending] | suspect_mask[pending]
        remaining_residuals = (
            compute_residuals(model, compensated_values[pending], omitted_mask) - baselines[pending] / scale
        )
        offsets = np.abs(compute_conditional_residuals(remaining_residuals, precision[CURRENT])) * gains[pending]
        z_scores = (
            offsets * np.sqrt(precision[CURRENT].diagonal()) * (sizes[pending] > 0) * ~omitted_mask[:, :monitored_count]
        )
        is_confirmed = z_scores.max(1) >= MIN_CONTRIBUTOR_Z_SCORE
        sensors = z_scores.argmax(1)[is_confirmed]
        pending = pending[is_confirmed]
        confirmed_sizes = np.minimum(sizes[pending, sensors], offsets[is_confirmed, sensors])
        factors[pending, sensors] = confirmed_sizes / np.maximum(min_sizes[sensors], noise_limits[pending, sensors])
        suspect_mask[pending, sensors] = True
    factors = np.maximum(factors, value_scores * (value_scores > 1))
    suspect_mask[:, :monitored_count] |= factors > 0
    expected_values = reconstruct_values(model, compensated_values, missing_mask, suspect_mask) + compensations
    expected_values[:, :monitored_count] += compute_conditional_residuals(baselines / scale, precision[CURRENT]) * scale
    jump_indices = indices[tests == JUMP]
    jump_positions = (jump_indices, top_sensors[jump_indices])
    expected_values[jump_positions] = values[jump_positions] - detections.jump_sizes[rows[jump_indices]]

    deviations = np.abs(values - expected_values)[:, :monitored_count] / scale * gains
    deviating_mask = deviations > 2 / np.sqrt(precision[CURRENT].diagonal())
    mean_deviations = (
        compute_conditional_residuals(residuals[:, MOVING_AVERAGE], precision[MOVING_AVERAGE]) * scale / gains
    )

    explanations = []
    for index, top_sensor in enumerate(top_sensors.tolist()):
        score = float(detections.scores[rows[index]])
        other_sensors = [sensor for sensor in np.flatnonzero(factors[index]).tolist() if sensor != top_sensor]
        other_sensors.sort(key=lambda sensor: -shares[index, sensor])
        contributions = []
        for sensor in [top_sensor, *other_sensors][:MAX_CONTRIBUTORS]:
            share_ratio = min(float(shares[index, sensor] / shares[index, top_sensor]), 1.0)
            max_factor = max(score * share_ratio**0.5, score**0.5)  # so that it stays below the main contributor's
            factor = score if sensor == top_sensor else min(float(factors[index, sensor]), max_factor)
            contributions.append(
                SensorContribution(
                    name=model.sensors[sensor],
                    value=wrap_angle(model, sensor, values[index, sensor]),
                    expected=round_to_scale(wrap_angle(model, sensor, expected_values[index, sensor]), scale[sensor]),
                    share=round(max(float(shares[index, sensor]), MIN_SHARE), 4),
                    factor=factor,
                    tier=TIERS[max(get_tier_index(factor), 1)],
                )
            )
        clauses = [describe_contribution(contribution) for contribution in contributions]
        if tests[index] == NOISE or not deviating_mask[index, top_sensor]:
            is_erratic = tests[index] == NOISE or variants[index] == INNOVATION
            clauses[0] = _describe_recent_deviation(contributions[0], is_erratic, mean_deviations[index, top_sensor])
        explanations.append(Explanation(tuple(contributions), tuple(clauses)))
    return explanations


def round_to_scale(value: float, scale: float) -> float:
    """Round `value` to the fifth significant digit of `scale`. The result is never negative zero."""
    return round(float(value), 4 - math.floor(math.log10(scale))) + 0.0


def describe_contribution(contribution: SensorContribution) -> str:
    """Format the value and the expected value with the fewest significant digits that distinguish them."""
    for digit_count in range(3, 13):
        value = float(f"{contribution.value:.{digit_count}g}")
        expected = float(f"{contribution.expected:.{digit_count}g}")
        if abs(value - expected) >= 2.5 * 10 ** (1 - digit_count) * min(abs(value), abs(expected)):
            break
    return f"{contribution.name} is {value:.12g}, expected {expected:.12g}"


def _describe_recent_deviation(contribution: SensorContribution, is_erratic: bool, mean_deviation: float) -> str:
    if is_erratic:
        behaviour = "is erratic"
    else:
        behaviour = f"has recently averaged {abs(mean_deviation):.2g} too {'high' if mean_deviation > 0 else 'low'}"
    return f"{contribution.name} {behaviour}, and is now {contribution.value:.6g}"
