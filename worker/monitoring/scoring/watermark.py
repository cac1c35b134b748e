"""Event-time tracking of an asset: ordering, gaps, wrong clocks and changes of sample rate.

Readings that fall into an earlier gap have one of two causes. A backfill starts where the gap starts, and is late. A
clock that jumped ahead returns to where it would have been, which is later by the time since the jump. Only the second
rolls the watermark back.
"""

import numpy as np
from numpy.typing import NDArray

from detectors.arrays import Int64Array, UInt8Array
from detectors.jit.decorators import inline_kernel, kernel
from worker.monitoring.messages import NORMAL, OUTCOMES
from worker.readings import DAY, MIN_TIMESTAMP, MINUTE, TimestampArray

LATE = OUTCOMES.index("late")
REPEATED = OUTCOMES.index("repeated")
AHEAD_OF_TIME = OUTCOMES.index("ahead of time")
OFF = OUTCOMES.index("off")

UNSET_TIME = MIN_TIMESTAMP
GAP_INTERVAL_COUNT = 10  # a pause of more sample intervals than this is a gap, which resets the filters
MAX_UNCONFIRMED_JUMP = 7 * DAY  # a longer forward jump is accepted only when the next reading confirms it
MIN_CLOCK_OFFSET = MINUTE  # a shorter gap is taken for a wrong clock only if a single reading follows it
MAX_CLOCK_RESET_PAUSE = 10 * MINUTE  # a sender may pause for this long while its clock is corrected
ROLLBACK_READING_COUNT = 10  # consecutive readings that confirm a return after such a pause
BACKFILL_READING_COUNT = 3  # late readings from the start of a gap that prove it to be an outage
RATE_MISMATCH_RATIO = 4  # an interval that differs from the trained one by this factor is a mismatch
RATE_CHANGE_READING_COUNT = 20  # consecutive readings that start or end a rate mismatch

# Continuity codes: how a reading follows the previous one.
RESET = 0  # after a gap, or as the first reading
CONSECUTIVE = 1  # about one sample interval later
SKIPPED_INTERVALS = 2  # a few sample intervals later
SAME_INTERVAL = 3  # within the same sample interval, because the rate is higher than in training

# The field order is stored; the names are not.
WATERMARK_STATE_DTYPE = np.dtype(
    [
        ("watermark", "i8"),
        ("previous_watermark", "i8"),  # to recognise a repeated reading
        ("unconfirmed_time", "i8"),  # the last reading's time, if it awaits confirmation
        ("jump_start", "i8"),  # the longest recent gap before the last one
        ("jump_end", "i8"),
        ("gap_start", "i8"),  # the last gap; the first reading ends one that starts at UNSET_TIME
        ("gap_end", "i8"),
        ("gap_votes", "i8"),  # written only by format 1
        ("filter_time", "i8"),  # when the filters last advanced
        ("grace_end", "i8"),  # written only by format 1, as is `is_off`
        ("last_interval", "i8"),
        ("rate_change_count", "i4"),  # consecutive readings whose interval contradicts `has_rate_mismatch`
        ("has_rate_mismatch", "?"),
        ("is_off", "?"),
        ("is_filter_current", "?"),  # the filters hold the immediately preceding readings
        # Format 1 ends here, after padding.
        ("late_time", "i8"),  # the last late reading. Late readings that are close in time form a run.
        ("run_start", "i8"),
        ("run_watermark", "i8"),  # the watermark at the start of the run
        ("verified_time", "i8"),  # a gap that ends by this time is an outage, not a wrong clock
        ("abandoned_watermark", "i8"),  # before the last rollback
        ("rollback_time", "i8"),  # after it
        ("run_length", "i4"),
        ("ascending_count", "i4"),  # the run's last readings that ascend with no accepted reading between them
        ("is_stalled", "?"),  # no reading has been accepted for the silence timeout
    ],
    align=True,
)
_INITIALLY_UNSET_FIELDS = (
    "watermark",
    "previous_watermark",
    "unconfirmed_time",
    "jump_start",
    "jump_end",
    "filter_time",
    "grace_end",
    "late_time",
    "verified_time",
    "abandoned_watermark",
)


def create_watermark_state() -> NDArray[np.void]:
    """Return the initial state, shape (1,)."""
    state = np.zeros(1, WATERMARK_STATE_DTYPE)
    for field_name in _INITIALLY_UNSET_FIELDS:
        state[field_name] = UNSET_TIME
    return state


_INITIAL_STATE = create_watermark_state().tobytes()


def deserialize_watermark_state(serialized: bytes) -> NDArray[np.void]:
    """Return a writable state, shape (1,). The fields that `serialized` lacks have their initial values."""
    return np.frombuffer(bytearray(serialized + _INITIAL_STATE[len(serialized) :]), WATERMARK_STATE_DTYPE)


@kernel
def classify_timestamps(
    watermark_state: NDArray[np.void], sample_interval: int, times: TimestampArray
) -> tuple[UInt8Array, UInt8Array, Int64Array, int]:
    """Advance `watermark_state` (1,) in place over `times` (n,).

    Returns:
        outcomes (n,): NORMAL for a reading that is to be scored, otherwise the reason why it is not.
        continuity (n,): Each reading's continuity code.
        rate_changes (n,): The reading's interval where a rate mismatch starts or ends, or its negative interval
            where a clock that ran ahead has returned. Otherwise 0.
        rate_change_count: The number of nonzero `rate_changes`.
    """
    state = watermark_state[0]
    row_count = len(times)
    outcomes = np.empty(row_count, np.uint8)
    continuity = np.empty(row_count, np.uint8)
    rate_changes = np.empty(row_count, np.int64)
    rate_change_count = 0
    for row in range(row_count):
        time = times[row]
        previous_time = state["watermark"]
        is_after_single_reading = state["gap_end"] == previous_time
        outcomes[row] = _advance_watermark(state, time, sample_interval)
        continuity[row] = CONSECUTIVE
        rate_changes[row] = 0
        if outcomes[row] != NORMAL:
            continue
        interval = time - previous_time
        if not 0 < interval <= GAP_INTERVAL_COUNT * max(sample_interval, state["last_interval"]):
            state["is_filter_current"] = False
        if interval <= -MIN_CLOCK_OFFSET and not is_after_single_reading:
            rate_changes[row] = interval
            rate_change_count += 1
        if previous_time != UNSET_TIME and interval > 0:
            state["last_interval"] = interval
            if _update_rate_mismatch(state, interval, sample_interval):
                rate_changes[row] = interval
                rate_change_count += 1
        is_rate_suspect = state["has_rate_mismatch"] or state["rate_change_count"] >= 3
        if not state["is_filter_current"]:
            continuity[row] = RESET
            state["filter_time"] = time
            state["is_filter_current"] = True
        elif is_rate_suspect and time - state["filter_time"] < sample_interval:
            continuity[row] = SAME_INTERVAL
        else:
            continuity[row] = CONSECUTIVE if 2 * interval <= 3 * sample_interval else SKIPPED_INTERVALS
            state["filter_time"] = time
    return outcomes, continuity, rate_changes, rate_change_count


@inline_kernel
def _advance_watermark(state: np.void, time: int, sample_interval: int) -> int:
    """Move the watermark to `time` and return NORMAL, or return the outcome that rejects the reading."""
    watermark = state["watermark"]
    max_jump = max(MAX_UNCONFIRMED_JUMP, 100 * sample_interval)
    if time == watermark or time == state["previous_watermark"]:
        return REPEATED
    if time < watermark:
        _extend_late_run(state, time, sample_interval)
        if not _roll_back(state, time, sample_interval):
            return LATE
        watermark = UNSET_TIME
    elif watermark != UNSET_TIME and time - watermark > max_jump:
        if not 0 < time - state["unconfirmed_time"] <= max_jump:
            state["unconfirmed_time"] = time
            return AHEAD_OF_TIME
        _record_gap(state, state["unconfirmed_time"], sample_interval)
    elif time - watermark > GAP_INTERVAL_COUNT * sample_interval:
        _record_gap(state, time, sample_interval)
    state["previous_watermark"] = watermark
    state["watermark"] = time
    state["unconfirmed_time"] = UNSET_TIME
    state["ascending_count"] = 0
    state["is_stalled"] = False
    return NORMAL


@inline_kernel
def _record_gap(state: np.void, gap_end: int, sample_interval: int) -> None:
    """Record the gap from the watermark to `gap_end`."""
    # If the abandoned readings continue where they stopped, the ones that displaced them were a backfill.
    displaced_duration = state["watermark"] - state["rollback_time"]
    if 0 < gap_end - state["abandoned_watermark"] <= max(3 * sample_interval, min(displaced_duration, MINUTE)) // 2:
        state["verified_time"] = gap_end
    retained_length = 0 if state["jump_start"] == UNSET_TIME else state["jump_end"] - state["jump_start"]
    has_expired = state["watermark"] - state["jump_end"] > retained_length
    if has_expired or state["gap_end"] - state["gap_start"] > retained_length:
        state["jump_start"] = state["gap_start"]
        state["jump_end"] = state["gap_end"]
    state["gap_start"] = state["watermark"]
    state["gap_end"] = gap_end


@inline_kernel
def _extend_late_run(state: np.void, time: int, sample_interval: int) -> None:
    if abs(time - state["late_time"]) > GAP_INTERVAL_COUNT * sample_interval:
        state["run_start"] = time
        state["run_watermark"] = state["watermark"]
        state["run_length"] = 0
        state["ascending_count"] = 0
    state["run_length"] = min(state["run_length"] + 1, BACKFILL_READING_COUNT)
    is_ascending = time > state["late_time"]
    state["ascending_count"] = min(state["ascending_count"] + 1, ROLLBACK_READING_COUNT) if is_ascending else 0
    state["late_time"] = time


@inline_kernel
def _roll_back(state: np.void, time: int, sample_interval: int) -> bool:
    """If the late reading at `time` shows a recorded gap to be a clock's jump, forget that gap and return True."""
    if state["watermark"] - time <= GAP_INTERVAL_COUNT * sample_interval:
        return False
    if _is_clock_return(state, state["gap_start"], state["gap_end"], time, sample_interval):
        state["gap_start"] = state["jump_start"]
        state["gap_end"] = state["jump_end"]
    elif _is_clock_return(state, state["jump_start"], state["jump_end"], time, sample_interval):
        state["gap_start"] = state["gap_end"] = UNSET_TIME
    else:
        return False
    state["jump_start"] = state["jump_end"] = UNSET_TIME
    state["abandoned_watermark"] = state["watermark"]
    state["rollback_time"] = time
    state["verified_time"] = min(state["verified_time"], time)
    state["late_time"] = UNSET_TIME
    return True


@inline_kernel
def _is_clock_return(state: np.void, gap_start: int, gap_end: int, time: int, sample_interval: int) -> bool:
    """Return whether the late run that reaches `time` continues the readings before the gap. May verify the gap."""
    is_in_gap = gap_start < time < gap_end
    if state["is_stalled"] and is_in_gap and state["ascending_count"] >= BACKFILL_READING_COUNT:
        return True  # Whatever these readings are, there are no others.
    if gap_end <= state["verified_time"]:
        return False
    duration = state["run_watermark"] - gap_end  # for which the clock would have been ahead
    is_first_of_run = state["run_length"] == 1
    is_confirmed = state["ascending_count"] >= ROLLBACK_READING_COUNT
    if duration == 0 and is_first_of_run and gap_start == UNSET_TIME:
        return True
    if gap_start == UNSET_TIME:
        return bool(is_in_gap and is_confirmed and time - state["run_start"] >= duration)
    if duration and gap_end - gap_start < MIN_CLOCK_OFFSET:
        return False
    tolerance = 3 * sample_interval // 2
    pause = state["run_start"] - (gap_start + duration + 2 * sample_interval)
    if not is_in_gap:  # The clock was ahead for longer than its offset. So might a duplicate look, hence no pause.
        return bool(is_first_of_run and abs(pause) <= tolerance)
    if pause < -tolerance:
        if state["run_length"] >= BACKFILL_READING_COUNT:
            state["verified_time"] = gap_end
        return False
    if pause <= GAP_INTERVAL_COUNT * sample_interval:
        return bool(is_first_of_run)
    return bool(is_confirmed and pause <= MAX_CLOCK_RESET_PAUSE)


@inline_kernel
def _update_rate_mismatch(state: np.void, interval: int, sample_interval: int) -> bool:
    """Count `interval` towards a change of `has_rate_mismatch`, and return whether that field changed."""
    is_mismatch = interval * RATE_MISMATCH_RATIO <= sample_interval or interval >= sample_interval * RATE_MISMATCH_RATIO
    state["rate_change_count"] = state["rate_change_count"] + 1 if is_mismatch != state["has_rate_mismatch"] else 0
    if state["rate_change_count"] < RATE_CHANGE_READING_COUNT:
        return False
    state["has_rate_mismatch"] = is_mismatch
    state["rate_change_count"] = 0
    return True
