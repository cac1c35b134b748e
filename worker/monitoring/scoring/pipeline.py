"""Scoring of many assets' readings. Kernels process every row, and Python only the assets that have an event."""

from worker.monitoring.messages import Alert, Scores
from worker.monitoring.score_batches import ScoreBatch
from worker.monitoring.scoring.alert_builder import ScoredRows, build_alerts
from worker.monitoring.scoring.batch import AssetBatch
from worker.monitoring.scoring.batch_search import BatchSearch
from worker.monitoring.scoring.compensation import detect_with_compensation
from worker.monitoring.scoring.detector_arrays import DetectorInput
from worker.monitoring.scoring.preparation import prepare_readings
from worker.monitoring.scoring.refinement import refine_search
from worker.monitoring.scoring.state import STATE_FORMAT, AssetState
from worker.monitoring.scoring.state_tables import StateTables, deserialize_states, serialize_states
from worker.monitoring.scoring.watermark import UNSET_TIME
from worker.readings import BoolArray, Readings, find_blocks


def score_batch(batch: AssetBatch, every_reading: bool) -> tuple[list[AssetState], ScoreBatch, dict[int, list[Alert]]]:
    """Return the assets' next states, their scores, and the alerts by asset index. Assets are independent.

    With `every_reading`, each anomalous reading has an alert.
    """
    # 1. Run the kernels.
    tables = deserialize_states(batch.states, batch.packed_models[0].widths)
    prepared = prepare_readings(batch, tables)
    batch_search = BatchSearch(batch)
    search = batch_search.search_batch(prepared.values, prepared.missing_mask, prepared.outcomes)
    refine_search(batch_search, search, prepared.outcomes)
    detector_input = DetectorInput(
        times=batch.times,
        points=search.points,
        features=search.features,
        compensated_features=search.features,
        missing_mask=search.missing_mask,
        continuity=prepared.continuity,
        outcomes=prepared.outcomes,
        inhibited_mask=prepared.inhibited_mask,
    )
    detections = detect_with_compensation(batch, batch_search, tables, search.values, detector_input)

    # 2. Update the episodes.
    event_mask = prepared.event_mask | (detections.transitions > 0) | detections.alarm_mask
    if every_reading:
        event_mask |= detections.tiers > 0
    scored_rows = ScoredRows(prepared, search, detections)
    states = list(batch.states)
    alerts_by_asset = {}
    for asset in _list_eventful_assets(batch, event_mask):
        states[asset], alerts = build_alerts(
            batch.models[asset],
            states[asset],
            batch.readings[asset],
            batch.columns[asset].unknown_columns,
            scored_rows.select_rows(batch.get_rows(asset)),
            every_reading,
        )
        if alerts:
            alerts_by_asset[asset] = alerts

    model = batch.models[0]
    scores = Scores(
        readings=Readings(batch.readings[0].asset, batch.readings[0].sensors, batch.times, batch.values),
        model=model.version,
        sensors=model.sensors,
        outcome=prepared.outcomes,
        score=detections.scores,
        incdgof=search.incdgof,
        tier=detections.tiers,
        alarm=detections.alarm_mask,
        top_sensor=detections.top_sensors,
        missing=prepared.missing_mask if prepared.missing_mask.any() else None,
        extrapolated=search.extrapolated_mask if search.extrapolated_mask.any() else None,
    )
    versions = [state.model_version for state in states]
    model_sensors = [state.sensors for state in states]
    all_scores = ScoreBatch(batch.readings, versions, model_sensors, batch.row_offsets, scores)
    return _build_next_states(states, tables), all_scores, alerts_by_asset


def _list_eventful_assets(batch: AssetBatch, event_mask: BoolArray) -> set[int]:
    """Return the assets that have a row under `event_mask`, or whose episodes any reading may change."""
    assets = find_blocks(batch.row_offsets, event_mask)
    for asset, (state, columns) in enumerate(zip(batch.states, batch.columns, strict=True)):
        if columns.unknown_columns or state.pattern_sums or (state.open_episodes and state.is_silent):
            assets.add(asset)
    return assets


def _build_next_states(states: list[AssetState], tables: StateTables) -> list[AssetState]:
    watermarks = tables.watermark_state["watermark"].ravel().tolist()
    return [
        AssetState(
            state.asset,
            STATE_FORMAT,
            state.model_version,
            state.sensors,
            state.overrides,
            None if watermark == UNSET_TIME else watermark,
            state.open_episodes,
            state.unknown_sensors,
            state.pattern_sums,
            *kernel_state,
        )
        for state, watermark, *kernel_state in zip(states, watermarks, *serialize_states(tables), strict=True)
    ]
