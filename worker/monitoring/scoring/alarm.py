"""The alarm state machine that turns scores into process episodes: on-delay, deadband, off-delay and escalation."""

import numpy as np

from detectors.jit.decorators import inline_kernel
from detectors.tiers import compute_tier_bounds
from worker.readings import Float64Array

ON_DELAY = 3  # consecutive anomalous readings that raise an episode
IMMEDIATE_SCORE = 2.0  # a score that raises an episode without the on-delay
# Durations are in sample intervals.
MIN_OFF_DELAY = 10.0  # below the deadband before an episode clears
OFF_DELAY_GROWTH = 3.0  # at each recurrence, so that an intermittent fault is one episode
RECURRENCE_WINDOW_FACTOR = 9.0  # an episode that is raised within this many off-delays of the last is a recurrence
MAX_STOP_TRANSIENT = 12.0  # an episode that is no older than this when the asset stops was raised by the stop itself
MIN_REVIEW_INTERVAL = 8.0
MAX_REVIEW_INTERVAL = 256.0
MAX_TIER_SCORE = 10.0  # tiers divide the scores from 1 to this, on a logarithmic scale
MIN_ORDINARY_SCORE, MIN_STRONG_SCORE = map(float, compute_tier_bounds(1, MAX_TIER_SCORE, log=True))

# Transition flags. REVIEW marks a reading of an open episode that must be explained, in case it warrants `updated`.
RAISED, ESCALATED, REVIEW, CLEARED, SETTLED, DRIFT_REVIEW = (1 << bit for bit in range(6))
EXPLAINED_TRANSITIONS = RAISED | ESCALATED | REVIEW


def get_tier_index(score: float) -> int:
    """Return the index in TIERS of `score`: 0 for NaN or a score of at most 1."""
    return 1 + (score >= MIN_ORDINARY_SCORE) + (score >= MIN_STRONG_SCORE) if score > 1 else 0


inline_get_tier_index = inline_kernel(get_tier_index)


@inline_kernel
def record_anomalous_reading(
    state: np.void, time: int, elapsed: float, score: float, is_confirmed: bool, is_inhibited: bool
) -> int:
    """Advance the ALARM_STATE_DTYPE record over a `score` above 1, and return the transition flags.

    A reading that `is_confirmed` needs no on-delay. One that `is_inhibited` cannot raise or escalate.
    """
    if not state["anomalous_run"] and not state["tier"]:
        state["start_time"] = time
        state["has_immediate_score"] = False
    state["anomalous_run"] = min(state["anomalous_run"] + 1, ON_DELAY)
    state["clear_duration"] = 0.0
    state["has_settled"] = False
    state["has_immediate_score"] |= score >= IMMEDIATE_SCORE
    state["age"] += elapsed
    is_triggered = state["tier"] > 0 or state["anomalous_run"] == ON_DELAY or score >= IMMEDIATE_SCORE or is_confirmed
    if is_inhibited or not is_triggered:
        return 0
    tier = inline_get_tier_index(score)
    if not state["tier"]:
        transition = RAISED
        state["recurrence_count"] = state["recurrence_count"] + 1 if state["recurrence_window"] > 0 else 0
        state["age"] = state["peak_score"] = 0.0
    elif tier > state["tier"]:
        transition = ESCALATED
    elif score > state["peak_score"] or state["age"] >= state["next_review_age"]:
        transition = REVIEW
    else:
        return 0
    state["tier"] = max(tier, state["tier"])
    state["peak_score"] = max(score, state["peak_score"])
    state["next_review_age"] = state["age"] + min(max(state["age"] / 8, MIN_REVIEW_INTERVAL), MAX_REVIEW_INTERVAL)
    return transition


@inline_kernel
def record_normal_reading(
    state: np.void, elapsed: float, is_below_deadband: bool, off_delay_bounds: tuple[float, float]
) -> int:
    """Advance the ALARM_STATE_DTYPE record over a score of at most 1, and return the transition flags."""
    state["anomalous_run"] = 0
    state["age"] += elapsed
    if not state["tier"]:
        state["recurrence_window"] = max(state["recurrence_window"] - elapsed, 0.0)
        return 0
    # An episode that has reached IMMEDIATE_SCORE does not oscillate about the threshold, so it has no deadband.
    is_clear = is_below_deadband or state["has_immediate_score"]
    state["clear_duration"] = state["clear_duration"] + min(elapsed, 1.0) if is_clear else 0.0
    off_delay = min(off_delay_bounds[0] * OFF_DELAY_GROWTH ** min(state["recurrence_count"], 20), off_delay_bounds[1])
    if state["clear_duration"] < off_delay and not state["has_settled"]:
        return 0
    if state["refinement_count"]:  # the scores have fallen because the deviation is being compensated
        return 0
    transition = CLEARED | SETTLED if state["has_settled"] else CLEARED
    state["recurrence_window"] = 0.0 if state["has_settled"] else RECURRENCE_WINDOW_FACTOR * off_delay
    state["tier"] = 0
    state["has_settled"] = False
    return transition


@inline_kernel
def record_off_reading(state: np.void) -> int:
    """Advance the ALARM_STATE_DTYPE record over a reading with the asset off, and return the transition flags."""
    state["anomalous_run"] = 0
    if state["tier"] and (state["age"] <= MAX_STOP_TRANSIENT or state["has_settled"]):
        transition = CLEARED | SETTLED if state["has_settled"] else CLEARED
        state["tier"] = 0
        state["has_settled"] = False
        return transition
    # A fault such as a hot bearing takes time to reappear after a restart.
    state["clear_duration"] = -RECURRENCE_WINDOW_FACTOR * MIN_OFF_DELAY / 3
    return 0


def compute_trigger_scores(raw_scores: Float64Array) -> Float64Array:
    """Return, for each of `raw_scores` (n,), the threshold below which that reading would raise an episode."""
    sustained_scores = raw_scores.copy()
    for lag in range(1, ON_DELAY):
        np.minimum(sustained_scores[lag:], raw_scores[:-lag], out=sustained_scores[lag:])
    return np.maximum(sustained_scores, raw_scores / IMMEDIATE_SCORE)
