"""The kernel state of the detector: one record for the asset, and one for each monitored sensor."""

import numpy as np
from numpy.typing import NDArray

from worker.monitoring.model.sensor_thresholds import TEST_COUNT

RECENT_VALUE_COUNT = 12
RECENT_CHANGE_COUNT = 9
RECENT_DEVIATION_COUNT = 8

# In both record types the field order is stored, and the names are not. Durations are in sample intervals, offsets are
# in sensor units, and the initial state is all zeros.
ALARM_STATE_DTYPE = np.dtype(
    [
        # alarm.py
        ("start_time", "i8"),
        ("anomalous_run", "i1"),
        ("has_settled", "?"),
        ("tier", "i1"),  # 0 if no episode is open
        ("has_immediate_score", "?"),
        ("recurrence_count", "i4"),
        ("clear_duration", "f8"),  # of the run of readings below the deadband
        ("recurrence_window", "f8"),  # the time left in which a new episode is a recurrence
        ("age", "f8"),
        ("peak_score", "f8"),
        ("next_review_age", "f8"),
        # detector.py
        ("last_time", "i8"),
        ("scored_duration", "f8"),
        ("excess_gain", "f8"),  # a moving average of the features' gain, less 1
        ("mean_log_distance", "f8"),  # of dist_k relative to its median, without any compensation
        ("mean_log_activity", "f8"),
        ("idle_duration", "f8"),  # since the last reading in alarm
        ("deviating_sensor", "i8"),  # the top sensor of the last anomalous reading in alarm
        # baseline.py
        ("block_duration", "f8"),
        ("distance_advantage", "f8"),  # a moving average of dist_k with the compensation less dist_k without it
        ("absence_duration", "f8"),
        # settling.py
        ("deviation_duration", "f8"),
        ("refinement_count", "i8"),
        ("period_start", "f8"),
        ("period_weight", "f8"),
        ("steady_count", "i4"),
        ("has_undone_compensation", "?"),
        # envelopes.py
        ("learning_duration", "f8"),
        ("joint_excess", "f8"),
        ("joint_peak", "f8"),
        # drift.py
        ("drift_score", "f8"),
        ("growth_score", "f8"),
        ("growth_sensor", "i8"),
        ("drift_review_duration", "f8"),
    ],
    align=True,
)
SENSOR_TEST_STATE_DTYPE = np.dtype(
    [
        # sensor_tests.py
        ("recent_values", "f8", (RECENT_VALUE_COUNT,)),  # newest first
        ("unexplained_changes", "f4", (RECENT_CHANGE_COUNT,)),  # between those, standardized and conditional
        ("recent_deviations", "f4", (RECENT_DEVIATION_COUNT,)),  # the standardized input of the shift test
        ("value_count", "i4"),
        ("missing_run", "i2"),
        ("is_varying", "?"),  # in the last period, more than a steady offset would
        ("is_excluded", "?"),  # from the search and the joint score, until it is no longer unstable
        ("value_mean", "f8"),  # a slow average outside alarms, relative to the model's centre
        ("anchor", "f8"),  # the value before a jump that raised an alarm
        ("jump_size", "f8"),  # 0 if there is no such jump
        ("jump_score", "f4"),
        ("trigger_age", "f4"),  # since the sensor was first anomalous in the open episode; 0 if it was not
        ("means", "f8", (2,)),  # MEDIUM_MEAN and LONG_MEAN
        # envelopes.py: in margins above the trained peak
        ("excess", "f4", (TEST_COUNT, 2)),
        ("held_peaks", "f4", (TEST_COUNT, 2)),
        ("peaks", "f4", (TEST_COUNT, 2)),
        # baseline.py
        ("baseline", "f8"),
        ("compensation", "f8"),
        ("lagged_offset", "f8"),  # a moving average of their sum
        ("block_sum", "f8"),
        # settling.py
        ("period_sum", "f8"),
        ("period_square_sum", "f8"),
        ("previous_period_offset", "f8"),
        ("compensation_step", "f8"),  # the latest change while the deviation was settling
        # drift.py
        ("accepted_offset", "f8"),
        ("record_time", "f4"),  # of the offset's last rise, on the clock of `scored_duration`
        ("growth_end_time", "f4"),
        ("record_offset", "f4"),  # the magnitude of the offset at its last rise
        ("rise_count", "i4"),
        ("drift_limit", "f4"),  # 0 unless the sensor is drifting
        ("unstable_duration", "f4"),  # the time left in drift after the sensor last exceeded a trained threshold
    ],
    align=True,
)

_OPEN_ALARM_FIELDS = ["start_time", "anomalous_run", "tier", "has_immediate_score"]
_FORMAT_1_ALARM_DTYPE = np.dtype(
    {
        "names": _OPEN_ALARM_FIELDS,
        "formats": ["i8", "i1", "i1", "?"],
        "offsets": [0, 8, 10, 11],
        "itemsize": 16,
    }
)


def deserialize_alarm_state(serialized: bytes) -> NDArray[np.void]:
    """Return a writable record array (1,) from this format, from format 1, or from empty bytes."""
    if len(serialized) == ALARM_STATE_DTYPE.itemsize:
        return np.frombuffer(bytearray(serialized), ALARM_STATE_DTYPE)
    state = np.zeros(1, ALARM_STATE_DTYPE)
    if serialized:
        state[_OPEN_ALARM_FIELDS] = np.frombuffer(serialized, _FORMAT_1_ALARM_DTYPE)
    return state


def retain_open_alarm(serialized: bytes) -> bytes:
    """Return the serialized alarm state with only the open episode kept, for a model with other sensors."""
    state = np.zeros(1, ALARM_STATE_DTYPE)
    fields = [*_OPEN_ALARM_FIELDS, "age", "peak_score"]
    state[fields] = deserialize_alarm_state(serialized)[fields]
    return state.tobytes()


def retain_accepted_offsets(serialized: bytes) -> bytes:
    """Return the serialized test states with only the baseline kept, and only if a person has accepted an offset."""
    previous_states = np.frombuffer(serialized, SENSOR_TEST_STATE_DTYPE)
    if not previous_states["accepted_offset"].any():
        return b""
    states = np.zeros(len(previous_states), SENSOR_TEST_STATE_DTYPE)
    fields = ["baseline", "compensation", "lagged_offset", "accepted_offset", "excess"]
    states[fields] = previous_states[fields]
    return states.tobytes()


def deserialize_test_states(serialized: bytes, sensor_count: int) -> NDArray[np.void]:
    """Return a writable record array (sensor_count,). It is the initial state if `serialized` has another size."""
    size = sensor_count * SENSOR_TEST_STATE_DTYPE.itemsize
    return np.frombuffer(bytearray(serialized if len(serialized) == size else size), SENSOR_TEST_STATE_DTYPE)
