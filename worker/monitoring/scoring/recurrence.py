"""Suppression of the reports of a sensor fault that keeps recurring, so that it stays within the alarm budget.

A fault of a kind that was already reported for the sensor is reported again only after a quiet period, or when it
has lasted several times longer than any earlier occurrence. Its values are left out of the score either way.
"""

import numpy as np

from detectors.jit.decorators import inline_kernel

DURATION_FACTOR = 3

# The field order is stored; the names are not. All zeros is the initial state.
RECURRENCE_STATE_DTYPE = np.dtype(
    [
        ("stuck_value", "f8"),  # of the last stuck fault
        ("start_time", "i8"),  # when the present or last fault became reportable
        ("end_time", "i8"),  # when the last fault cleared
        ("max_duration", "i8"),
        ("cleared_faults", "u1"),  # a bit for each fault code that has cleared since the last quiet period
        ("is_suppressed", "?"),  # the present fault has not been reported
    ]
)


@inline_kernel
def start_fault(state: np.void, fault: int, time: int, quiet_period: float) -> bool:
    """Record that `fault` has become reportable at `time`, and return whether to report it now."""
    if time - state["end_time"] > quiet_period:
        state["cleared_faults"] = 0
        state["max_duration"] = 0
    state["start_time"] = time
    state["is_suppressed"] = has_cleared(state, fault)
    return not state["is_suppressed"]


@inline_kernel
def continue_fault(state: np.void, time: int) -> bool:
    """Return whether a suppressed fault that persists at `time` must be reported now."""
    if state["is_suppressed"] and time - state["start_time"] > DURATION_FACTOR * state["max_duration"]:
        state["is_suppressed"] = False
        return True
    return False


@inline_kernel
def end_fault(state: np.void, fault: int, time: int) -> None:
    """Record that `fault` has cleared at `time`."""
    state["end_time"] = time
    state["max_duration"] = max(state["max_duration"], time - state["start_time"])
    state["cleared_faults"] |= 1 << fault
    state["is_suppressed"] = False


@inline_kernel
def has_cleared(state: np.void, fault: int) -> bool:
    """Return whether a fault with the code `fault` has cleared since the last quiet period."""
    return bool(state["cleared_faults"] & (1 << fault))
