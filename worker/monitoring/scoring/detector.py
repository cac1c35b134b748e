"""The sequential kernel: from each reading's features to its score and the transitions of the asset's episodes."""

import numpy as np
from numpy.typing import NDArray

from detectors.arrays import Int64Array
from detectors.jit.decorators import inline_kernel, kernel
from detectors.jit.records import RecordTable, build_table, get_record, pack_record
from worker.monitoring.messages import ANOMALOUS, OUTCOMES
from worker.monitoring.model.score_parameters import (
    CURRENT,
)
from worker.monitoring.scoring.alarm import (
    CLEARED,
    DRIFT_REVIEW,
    MIN_OFF_DELAY,
    OFF_DELAY_GROWTH,
    RAISED,
    REVIEW,
    inline_get_tier_index,
    record_anomalous_reading,
    record_normal_reading,
    record_off_reading,
)
from worker.monitoring.scoring.baseline import update_baseline
from worker.monitoring.scoring.detector_arrays import GROWTH, Detections, DetectorInput, create_detections
from worker.monitoring.scoring.detector_parameters import DEADBAND, DetectorParameters, Workspace, create_workspace
from worker.monitoring.scoring.drift import update_compensations, update_drift
from worker.monitoring.scoring.envelopes import learn_reported_peaks, update_envelopes
from worker.monitoring.scoring.features import GAIN_COLUMN
from worker.monitoring.scoring.joint_score import discard_stale_rows
from worker.monitoring.scoring.reading_score import find_most_deviating_sensor, grade_score, score_reading
from worker.monitoring.scoring.settling import (
    REFINING,
    SETTLED,
    UNSETTLED,
    record_deviating_reading,
    record_stopped_reading,
    restart_deviation,
)
from worker.monitoring.scoring.watermark import GAP_INTERVAL_COUNT, RESET, SAME_INTERVAL
from worker.readings import Float64Array

OFF = OUTCOMES.index("off")
MAX_BURSTINESS = 4.0
# In settling times.
MAX_OFF_DELAY = 0.25
MAX_DEVIATION_GAP = 1.0  # episodes that follow each other more closely count as one deviation


def run_detector(
    parameters: DetectorParameters,
    alarm_state: NDArray[np.void],
    sensor_states: NDArray[np.void],
    window: Float64Array,
    readings: DetectorInput,
) -> tuple[Detections, int]:
    """Run `detect_spans` on all `readings` of one asset. Returns the detections and the number of processed rows."""
    detections = create_detections(len(readings.times), len(parameters.joint.autocorrelation))
    table = build_table([pack_record(parameters)])
    span = (np.array([0]), np.array([len(readings.times)]))
    [row_count] = detect_spans(table, alarm_state[None], sensor_states[None], window[None], readings, detections, *span)
    return detections, int(row_count)


@kernel
def detect_spans(
    parameter_table: RecordTable[DetectorParameters],
    alarm_states: NDArray[np.void],
    sensor_states: NDArray[np.void],
    windows: Float64Array,
    readings: DetectorInput,
    detections: Detections,
    starts: Int64Array,
    ends: Int64Array,
) -> Int64Array:
    """Advance each asset's entry of the states in place over the rows from its entry of `starts` to that of `ends`.

    If `sensor_states` has no columns, only the joint score applies. An asset stops after a reading that changes a
    compensation. Returns the number of rows that each asset has processed.
    """
    workspace = create_workspace(detections.baselines.shape[1])
    row_counts = np.empty_like(starts)
    for asset, start in enumerate(starts):
        parameters = get_record(parameter_table, asset)
        state = alarm_states[asset, 0]
        end = _detect_rows(
            parameters, state, sensor_states[asset], windows[asset], readings, detections, workspace, start, ends[asset]
        )
        row_counts[asset] = end - start
    return row_counts


@inline_kernel
def _detect_rows(
    parameters: DetectorParameters,
    state: np.void,
    sensor_states: NDArray[np.void],
    window: Float64Array,
    readings: DetectorInput,
    detections: Detections,
    workspace: Workspace,
    start_row: int,
    end_row: int,
) -> int:
    """Fill `detections`, and return the next row. This function does not allocate, so its row views cost nothing."""
    time_scales = parameters.time_scales
    deadband = 1 - DEADBAND * (1 - parameters.median_score)
    is_adaptive = len(sensor_states) > 0
    # Where the history's peaks stand far above its median, upsets come in bursts, so an episode stays open for longer.
    burstiness = min(max(0.5 / parameters.median_score - 2, 1.0), MAX_BURSTINESS) if is_adaptive else 1.0
    max_off_delay = max(MAX_OFF_DELAY * time_scales.settling, MIN_OFF_DELAY)
    off_delay_bounds = (
        min(MIN_OFF_DELAY * burstiness, max_off_delay),
        max(max_off_delay, OFF_DELAY_GROWTH * MIN_OFF_DELAY),
    )
    deviations = workspace.vectors[3]
    for row in range(start_row, end_row):
        is_off = readings.outcomes[row] == OFF
        is_scored = not np.isnan(readings.features[row, GAIN_COLUMN])
        if readings.continuity[row] == RESET:
            _restart_filters(state, sensor_states)
        discard_stale_rows(window, readings.continuity[row])
        detections.alarm_mask[row] = state["tier"] > 0
        if not (is_scored or is_off):
            continue
        elapsed = (readings.times[row] - state["last_time"]) / time_scales.sample_interval
        if elapsed > GAP_INTERVAL_COUNT and state["last_time"]:  # also after a run of unscored readings
            _restart_filters(state, sensor_states)
        elapsed = elapsed if 0 < elapsed <= GAP_INTERVAL_COUNT else 1.0
        state["last_time"] = readings.times[row]
        state["scored_duration"] += elapsed

        # 1. Score the reading.
        score = 0.0
        is_present = is_confirmed = is_duplicate = is_sudden = False
        if is_scored:
            is_present, is_confirmed, is_duplicate = score_reading(
                parameters, state, sensor_states, window, readings, row, elapsed, detections, workspace
            )
            is_sudden = detections.scores[row] > 1
            if is_present and state["growth_score"] > 1 and not is_sudden:
                detections.scores[row] = state["growth_score"]
                detections.top_sensors[row] = state["growth_sensor"]
                detections.tests[row] = GROWTH
            score = detections.scores[row]
        top_sensor = detections.top_sensors[row]

        # 2. Advance the alarm.
        if is_off:
            transition = record_off_reading(state)
        elif score > 1:
            readings.outcomes[row] = ANOMALOUS
            is_inhibited = readings.inhibited_mask[row]
            transition = record_anomalous_reading(
                state, readings.times[row], elapsed, score, is_confirmed, is_inhibited
            )
        else:
            transition = record_normal_reading(state, elapsed, score < deadband, off_delay_bounds)
        if transition & CLEARED and is_adaptive:
            _end_episode(state, sensor_states)
        elif state["tier"] and is_scored:
            transition |= _mark_triggered(sensor_states, score, top_sensor, detections.value_scores[row], elapsed)
        detections.transitions[row] = transition
        detections.tiers[row] = inline_get_tier_index(score)
        detections.alarm_mask[row] = state["tier"] > 0
        detections.start_times[row] = state["start_time"]
        if not is_adaptive:
            continue
        if is_scored and score <= 1 and parameters.joint_threshold < np.inf:  # calibration needs no top sensor
            detections.top_sensors[row] = find_most_deviating_sensor(
                parameters, sensor_states, readings, row, detections, workspace
            )
        if is_scored:
            detections.scores[row] = grade_score(
                parameters,
                state,
                sensor_states,
                score,
                readings.features[row],
                detections.components[row],
                SAME_INTERVAL if is_duplicate else readings.continuity[row],
            )

        # 3. The baseline follows readings without an alarm. In alarm, the deviation is measured until it settles.
        for sensor in range(len(sensor_states) if is_scored else 0):
            deviations[sensor] += detections.residuals[row, CURRENT, sensor]
            deviations[sensor] *= parameters.scale[sensor]
        if transition & RAISED and state["idle_duration"] > MAX_DEVIATION_GAP * time_scales.settling:
            restart_deviation(state, sensor_states)
        settling = UNSETTLED
        has_new_baseline = False
        if state["tier"] and (is_sudden or state["growth_score"] <= 1 or state["refinement_count"]):
            state["idle_duration"] = 0.0
            state["deviating_sensor"] = top_sensor if is_sudden else state["deviating_sensor"]
            if is_off:
                settling = record_stopped_reading(parameters, state, sensor_states, elapsed, workspace)
            else:
                weight = elapsed * (is_present if state["refinement_count"] else score >= deadband)
                settling = record_deviating_reading(
                    parameters, state, sensor_states, deviations, weight, elapsed, workspace
                )
        elif is_scored and not (is_sudden or is_duplicate):
            state["idle_duration"] += elapsed
            update_envelopes(parameters, state, sensor_states, elapsed)
            has_new_baseline = update_baseline(parameters, state, sensor_states, deviations, is_present, elapsed)
        if settling != UNSETTLED:
            discard_stale_rows(window, RESET)
        if settling == REFINING:
            return row + 1

        # 4. Update the drift.
        if settling == SETTLED or has_new_baseline:
            if update_drift(
                parameters, state, sensor_states, settling == SETTLED, detections.drift_summaries[row], workspace
            ):
                detections.transitions[row] |= DRIFT_REVIEW
            if update_compensations(parameters, state, sensor_states, workspace) or settling == SETTLED:
                return row + 1
    return end_row


@inline_kernel
def _restart_filters(state: np.void, sensor_states: NDArray[np.void]) -> None:
    """After a gap or a stop. An open episode keeps its means, which would otherwise take too long to alarm again."""
    for sensor_state in sensor_states:
        sensor_state["value_count"] = 0
        if not state["tier"]:
            sensor_state["means"][:] = 0.0


@inline_kernel
def _mark_triggered(
    sensor_states: NDArray[np.void], score: float, top_sensor: int, value_scores: Float64Array, elapsed: float
) -> int:
    """Age the sensors that have been anomalous in the open episode. Returns REVIEW if this reading adds one."""
    transition = 0
    for sensor, sensor_state in enumerate(sensor_states):
        if sensor_state["trigger_age"] or value_scores[sensor] > 1 or (score > 1 and sensor == top_sensor):
            transition |= 0 if sensor_state["trigger_age"] else REVIEW
            sensor_state["trigger_age"] += elapsed
    return transition


@inline_kernel
def _end_episode(state: np.void, sensor_states: NDArray[np.void]) -> None:
    learn_reported_peaks(state, sensor_states)
    for sensor_state in sensor_states:
        sensor_state["trigger_age"] = sensor_state["jump_size"] = 0.0
