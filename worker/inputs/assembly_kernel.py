"""The compiled loop of row assembly: it buffers samples, advances the watermark and closes rows.

Timestamps and durations are in microseconds. The field order of each record type is part of the stored format.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from detectors.jit.decorators import allocating_inline_kernel, inline_kernel, kernel
from worker.readings import HOUR, MINUTE, Float64Array, TimestampArray

MAX_PENDING_SAMPLES = 8192  # keeps the state within one Kafka message
_UNSET_TIME = -(2**61)
_MAX_TIME = 2**61

type StructuredArray = NDArray[Any]
# step (1 in scan mode), max_scan_duration (0 unless in scan mode), lateness, max_hold_duration, max_filled_gap.
# It is a plain tuple because Numba dispatches a named tuple more slowly.
type AssemblyDurations = tuple[int, int, int, int, int]
type RowBuffer = tuple[list[int], list[float]]  # the rows' timestamps, and their values in row-major order

PROGRESS_DTYPE = np.dtype(
    [
        ("watermark", "i8"),  # the latest confirmed event time
        ("first_watermark", "i8"),
        ("last_closed_time", "i8"),  # the timestamp of the latest closed row
        ("out_of_order_time", "i8"),  # the timestamp of the row that collects late and far-future samples
        ("late_count", "i8"),  # consecutive late samples
        ("duplicate_count", "i8"),  # consecutive samples that repeat their tag's last time and value
        ("seen_tag_count", "i8"),  # tags that have sent at least one sample
        ("pending_start", "i8"),  # pending[pending_start:pending_end] are the pending samples, ordered by row
        ("pending_end", "i8"),
    ]
)
TAG_STATE_DTYPE = np.dtype(
    [
        ("held_value", "f8"),
        ("held_time", "i8"),
        ("refresh_time", "i8"),  # when the held value was last known to be current
        ("last_value", "f8"),  # of the last sample to arrive
        ("last_time", "i8"),
        ("jump_time", "i8"),  # the time of the tag's first sample since the watermark reached `jump_watermark`
        ("jump_watermark", "i8"),
        ("scan_start", "i8"),  # the start of the last scan that contained the tag
        ("out_of_order_value", "f8"),  # the tag's value in the out-of-order row; infinite if it has none
    ]
)
SAMPLE_DTYPE = np.dtype([("time", "i8"), ("value", "f8"), ("column", "i2"), ("is_emitted", "?")])
INITIAL_PROGRESS = np.array((*[_UNSET_TIME] * 4, 0, 0, 0, 0, 0), PROGRESS_DTYPE).tobytes()
INITIAL_TAG_STATE = np.array(
    (np.nan, _UNSET_TIME, _UNSET_TIME, np.nan, *[_UNSET_TIME] * 4, np.inf), TAG_STATE_DTYPE
).tobytes()


@kernel
def process_samples(
    progress_array: StructuredArray,
    tags: StructuredArray,
    pending: StructuredArray,
    times: TimestampArray,
    columns: NDArray[np.int32],
    values: Float64Array,
    durations: AssemblyDurations,
    should_flush: bool,
) -> tuple[TimestampArray, Float64Array, int, int]:
    """Apply the samples to `progress_array`, `tags` and `pending` in place.

    `pending` needs `len(times)` free records at its end. Returns the timestamps and the row-major values of the
    emitted rows, and the start and end of the part of `pending` that is still in use.
    """
    step, max_scan_duration, lateness, _, _ = durations
    progress = progress_array[0]
    rows = ([0][:0], [0.0][:0])  # empty lists whose element types Numba can infer
    for index in range(len(times)):
        time = times[index]
        column = columns[index]
        value = values[index]
        tag = tags[column]
        row_time = _round_up_to_step(time, step)
        previous_time = tag.last_time
        if time == previous_time and (value == tag.last_value or (np.isnan(value) and np.isnan(tag.last_value))):
            # Key frames repeat an unchanged value with its original timestamp.
            tag.refresh_time = max(tag.refresh_time, progress.watermark)
            progress.duplicate_count += 1
            # Duplicates neither advance the watermark nor let the asset become idle, so flush here.
            if progress.duplicate_count == 3 * progress.seen_tag_count:
                _flush_pending(progress, tags, pending, durations, rows)
            continue
        tag.last_value = value
        tag.last_time = time
        progress.duplicate_count = 0
        progress.seen_tag_count += previous_time == _UNSET_TIME
        is_late = time < progress.watermark - lateness or row_time <= progress.last_closed_time
        progress.late_count = progress.late_count + 1 if is_late else 0
        if progress.late_count > 10 * progress.seen_tag_count:  # all tags are late, so the watermark is wrong
            _close_rows(progress, tags, pending, _MAX_TIME, durations, rows)
            progress.watermark = _UNSET_TIME
            progress.first_watermark = _UNSET_TIME
            progress.last_closed_time = _UNSET_TIME
            progress.late_count = 0
        if row_time <= progress.last_closed_time:
            if time >= tag.held_time:
                tag.held_value = value
                tag.held_time = time
                tag.refresh_time = max(time, progress.watermark)
            _add_out_of_order_value(progress, tags, row_time, column, value, rows)
            continue
        is_tag_in_row = _round_up_to_step(previous_time, step) == row_time
        _insert_pending_sample(progress, pending, time, column, value, step, is_tag_in_row)
        if _confirm_watermark(progress, tags, column, previous_time):
            progress.watermark = previous_time
            if progress.first_watermark == _UNSET_TIME:
                progress.first_watermark = previous_time
            tag.jump_time = time
            tag.jump_watermark = previous_time
            while pending[progress.pending_end - 1].time > time + step + lateness + HOUR:
                _evict_newest_sample(progress, tags, pending, step, rows)
            _close_rows(progress, tags, pending, progress.watermark - lateness - max_scan_duration, durations, rows)
        if progress.pending_end - progress.pending_start > MAX_PENDING_SAMPLES:
            # Shrink the buffer at the end that is further from the watermark.
            oldest_time = _round_up_to_step(pending[progress.pending_start].time, step)
            newest_time = pending[progress.pending_end - 1].time
            max_lead = max(progress.watermark - oldest_time, lateness) + 2 * step + HOUR
            if progress.watermark > _UNSET_TIME and newest_time - progress.watermark > max_lead:
                _evict_newest_sample(progress, tags, pending, step, rows)
            else:
                _close_rows(progress, tags, pending, oldest_time, durations, rows)
    if should_flush:
        _flush_pending(progress, tags, pending, durations, rows)
    pending_start = progress.pending_start
    pending_end = progress.pending_end
    progress.pending_start = 0
    progress.pending_end = pending_end - pending_start
    return np.array(rows[0]), np.array(rows[1]), pending_start, pending_end


@inline_kernel
def _round_up_to_step(time: int, step: int) -> int:
    return -(-time // step) * step if step > 1 else time


@inline_kernel
def _insert_pending_sample(
    progress: Any, pending: StructuredArray, time: int, column: int, value: float, step: int, is_tag_in_row: bool
) -> None:
    """Insert a sample in row order. If its tag already has a sample in that row, keep only the newer of the two."""
    row_time = _round_up_to_step(time, step)
    insert_index = progress.pending_end
    while insert_index > progress.pending_start and pending[insert_index - 1].time > row_time:
        insert_index -= 1
    existing_index = insert_index - 1
    while (
        is_tag_in_row
        and existing_index >= progress.pending_start
        and pending[existing_index].time > row_time - step
        and pending[existing_index].column != column
    ):
        existing_index -= 1
    if is_tag_in_row and existing_index >= progress.pending_start and pending[existing_index].time > row_time - step:
        if pending[existing_index].time > time:
            return
        insert_index = existing_index
    else:
        for index in range(progress.pending_end, insert_index, -1):
            pending[index] = pending[index - 1]
        progress.pending_end += 1
    sample = pending[insert_index]
    sample.time = time
    sample.column = column
    sample.value = value
    sample.is_emitted = False


@inline_kernel
def _confirm_watermark(progress: Any, tags: StructuredArray, column: int, previous_time: int) -> bool:
    """Return whether the watermark may advance to `previous_time`, the time of this tag's second-to-last sample.

    It may if most active tags have reached that time. Otherwise the tag must have kept advancing, with the watermark
    unchanged, for as long as its initial jump. That requirement is capped at a minute if another tag has reached
    `previous_time`, and at an hour if none has. Updates the tag's `jump_time` and `jump_watermark`.
    """
    tag = tags[column]
    is_not_advancing = previous_time <= progress.watermark or tag.last_time <= previous_time
    if is_not_advancing or tag.jump_watermark != progress.watermark:
        tag.jump_time = tag.last_time
        tag.jump_watermark = progress.watermark
    if is_not_advancing:
        return False
    active_count = 0
    confirming_count = 0
    for other_tag in tags:
        active_count += other_tag.last_time > max(_UNSET_TIME, progress.watermark - HOUR)
        confirming_count += other_tag.last_time >= previous_time
    required_duration = min(tag.jump_time - progress.watermark, MINUTE if confirming_count > 1 else HOUR)
    return bool(2 * confirming_count > active_count or tag.last_time - tag.jump_time >= required_duration)


@inline_kernel
def _find_scan_end(progress: Any, tags: StructuredArray, pending: StructuredArray, max_scan_duration: int) -> int:
    """Return the time of the oldest scan's last sample, which precedes the widest gap before any tag repeats."""
    scan_start = pending[progress.pending_start].time
    scan_limit = scan_start + max_scan_duration
    scan_end = scan_start
    previous_time = scan_start
    max_gap = 0
    for index in range(progress.pending_start, progress.pending_end + 1):
        time = min(pending[index].time, scan_limit) if index < progress.pending_end else scan_limit
        if time - previous_time >= max_gap:
            scan_end = previous_time
            max_gap = time - previous_time
        if time == scan_limit or tags[pending[index].column].scan_start == scan_start:
            break
        tags[pending[index].column].scan_start = scan_start
        previous_time = time
    return int(scan_end)


@kernel
def _close_rows(
    progress: Any,
    tags: StructuredArray,
    pending: StructuredArray,
    max_start_time: int,
    durations: AssemblyDurations,
    rows: RowBuffer,
) -> None:
    """Close the rows that start at or before `max_start_time`, and emit those that no flush has emitted."""
    step, max_scan_duration, _, max_hold_duration, max_filled_gap = durations
    _emit_out_of_order_row(progress, tags, rows)
    while progress.pending_start < progress.pending_end:
        start_index = progress.pending_start
        row_time = _round_up_to_step(pending[start_index].time, step)
        if row_time > max_start_time:
            break
        if max_scan_duration:
            row_time = _find_scan_end(progress, tags, pending, max_scan_duration)
        end_index = start_index
        new_sample_count = 0
        while end_index < progress.pending_end and pending[end_index].time <= row_time:
            new_sample_count += not pending[end_index].is_emitted
            end_index += 1
        if new_sample_count == end_index - start_index and row_time - progress.last_closed_time <= max_filled_gap:
            for filled_time in range(_round_up_to_step(progress.last_closed_time + 1, step), row_time, step):
                _emit_held_row(tags, filled_time, max_hold_duration, rows)
        for index in range(start_index, end_index):
            sample = pending[index]
            tag = tags[sample.column]
            if not sample.time < tag.held_time <= row_time:
                tag.held_value = sample.value
                tag.held_time = sample.time
                # A value that last changed long ago is still current when it is first received.
                tag.refresh_time = max(sample.time, progress.first_watermark)
            sample.is_emitted = True
        if new_sample_count:
            max_age = max(max_hold_duration, step - 1, row_time - pending[start_index].time)
            _emit_held_row(tags, row_time, max_age, rows)
        progress.pending_start = end_index
        progress.last_closed_time = row_time


@kernel
def _flush_pending(
    progress: Any, tags: StructuredArray, pending: StructuredArray, durations: AssemblyDurations, rows: RowBuffer
) -> None:
    """Emit every pending row, and leave it open."""
    _emit_out_of_order_row(progress, tags, rows)
    pending_start = progress.pending_start
    last_closed_time = progress.last_closed_time
    _close_rows(progress, tags.copy(), pending, _MAX_TIME, durations, rows)
    progress.pending_start = pending_start
    progress.last_closed_time = last_closed_time


@allocating_inline_kernel
def _emit_held_row(tags: StructuredArray, row_time: int, max_age: int, rows: RowBuffer) -> None:
    """Emit each tag's held value, or NaN if it was last refreshed more than `max_age` before `row_time`."""
    rows[0].append(row_time)
    for tag in tags:
        rows[1].append(tag.held_value if tag.held_time <= row_time <= tag.refresh_time + max_age else np.nan)


@allocating_inline_kernel
def _evict_newest_sample(
    progress: Any, tags: StructuredArray, pending: StructuredArray, step: int, rows: RowBuffer
) -> None:
    """Move the last pending sample to the out-of-order row, unless a flush has emitted it."""
    progress.pending_end -= 1
    sample = pending[progress.pending_end]
    if not sample.is_emitted:
        row_time = _round_up_to_step(sample.time, step)
        _add_out_of_order_value(progress, tags, row_time, np.int32(sample.column), sample.value, rows)


@allocating_inline_kernel
def _add_out_of_order_value(
    progress: Any, tags: StructuredArray, row_time: int, column: Any, value: float, rows: RowBuffer
) -> None:
    if row_time != progress.out_of_order_time:
        _emit_out_of_order_row(progress, tags, rows)
    progress.out_of_order_time = row_time
    tags[column].out_of_order_value = value


@allocating_inline_kernel
def _emit_out_of_order_row(progress: Any, tags: StructuredArray, rows: RowBuffer) -> None:
    if progress.out_of_order_time > _UNSET_TIME:
        rows[0].append(progress.out_of_order_time)
        for tag in tags:
            rows[1].append(np.nan if tag.out_of_order_value == np.inf else tag.out_of_order_value)
            tag.out_of_order_value = np.inf
        progress.out_of_order_time = _UNSET_TIME
