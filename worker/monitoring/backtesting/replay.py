"""Replay of past readings through the worker's scoring step."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import msgspec
import numpy as np

from worker.monitoring.backtesting.scheduled_retraining import ScheduledRetraining
from worker.monitoring.backtesting.trace import ReplayBatch
from worker.monitoring.config import AlertingConfig
from worker.monitoring.messages import Alert, Scores, ScoringOverrides
from worker.monitoring.model import Model
from worker.monitoring.scoring.state import AssetState, StepResult
from worker.monitoring.scoring.step import CloseEvent, IdleEvent, get_silence_timeout, run_step
from worker.readings import Readings

BATCH_ROW_COUNT = 16_384
_RESULT_FIELDS = ("outcome", "score", "incdgof", "tier", "alarm", "top_sensor")  # the per-row arrays of Scores


def replay_readings(
    model: Model | None,
    asset: str,
    chunks: Iterable[Readings],
    alerting: AlertingConfig,
    *,
    budget: float | None = None,
    retraining: ScheduledRetraining | None = None,
    end_time: int | None = None,
) -> Iterator[ReplayBatch]:
    """Score `chunks`, which are in time order. A gap raises `silence`, as it would have in a live worker.

    `budget` overrides the model's. `retraining` replaces the model on its schedule. The last batch has no scores.
    It has a `silence` alert if the readings stop long before `end_time`.
    """
    state = AssetState(asset, overrides=ScoringOverrides(budget=budget))
    for batch in _split_into_batches(retraining.split_chunks(chunks) if retraining else chunks):
        if retraining:
            model = retraining.retrain_if_due(int(batch.times[0]))
        state, segment_scores, alerts = _score_batch(model, state, batch, alerting)
        if retraining:
            retraining.record_results(segment_scores, alerts)
        columns = {name: np.concatenate([getattr(part, name) for part in segment_scores]) for name in _RESULT_FIELDS}
        yield ReplayBatch(msgspec.structs.replace(segment_scores[0], readings=batch, missing=None, **columns), alerts)
    if state.watermark is not None:
        idle_event = IdleEvent(0 if end_time is None else end_time - state.watermark)
        idle_alerts = run_step(model, state, idle_event, alerting).alerts
        yield ReplayBatch(None, idle_alerts, run_step(model, state, CloseEvent(""), alerting).alerts)


def _split_into_batches(chunks: Iterable[Readings]) -> Iterator[Readings]:
    for chunk in chunks:
        for offset in range(0, len(chunk), BATCH_ROW_COUNT):
            yield chunk.select_rows(slice(offset, offset + BATCH_ROW_COUNT))


def _score_batch(
    model: Model | None, state: AssetState, batch: Readings, alerting: AlertingConfig
) -> tuple[AssetState, Sequence[Scores], list[Alert]]:
    """Return the next state, the scores of each segment between gaps, and the alerts."""
    silence_timeout = get_silence_timeout(model, alerting) if model else np.inf
    segment_scores = []
    batch_alerts = []
    rows_after_gaps = np.flatnonzero(np.diff(batch.times) > silence_timeout) + 1
    for start_row, end_row in pairwise([0, *rows_after_gaps, len(batch)]):
        segment = batch.select_rows(slice(start_row, end_row))
        state, scores, alerts = _score_segment(model, state, segment, alerting, silence_timeout)
        assert scores
        segment_scores.append(scores)
        batch_alerts += alerts
    return state, segment_scores, batch_alerts


def _score_segment(
    model: Model | None, state: AssetState, segment: Readings, alerting: AlertingConfig, silence_timeout: float
) -> StepResult:
    """Score `segment`, which has no gap, after an idle event if a gap precedes it."""
    if state.watermark is not None and (gap := int(segment.times[0]) - state.watermark) > silence_timeout:
        idle_result = run_step(model, state, IdleEvent(gap), alerting)
        result = run_step(model, idle_result.state, segment, alerting)
        if result.state.watermark != state.watermark:  # otherwise the gap was a wrong timestamp
            return result._replace(alerts=idle_result.alerts + result.alerts)
    return run_step(model, state, segment, alerting)
