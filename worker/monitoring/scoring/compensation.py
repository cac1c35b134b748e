"""The detector's feedback loop: a second search, with lasting offsets subtracted and erratic sensors left out."""

import numpy as np

from detectors.jit.records import build_table
from worker.monitoring.scoring.batch import AssetBatch
from worker.monitoring.scoring.batch_search import BatchSearch
from worker.monitoring.scoring.detector import detect_spans
from worker.monitoring.scoring.detector_arrays import Detections, DetectorInput, create_detections
from worker.monitoring.scoring.state_tables import StateTables
from worker.readings import Float64Array

# A change of a compensation invalidates the rest of a chunk, so chunks are short after one, and then double.
MIN_CHUNK_ROW_COUNT = 64


def detect_with_compensation(
    batch: AssetBatch, search: BatchSearch, states: StateTables, values: Float64Array, readings: DetectorInput
) -> Detections:
    """Run the detector over all of `readings`, whose model inputs are `values` (n, m + c). Updates `states`."""
    parameters = build_table([packed.detector for packed in batch.packed_models])
    detections = create_detections(*readings.points.shape)
    compensations = states.test_states["compensation"]
    excluded_mask = states.test_states["is_excluded"]
    tested_columns = slice(compensations.shape[1])
    compensated_features = readings.features.copy()
    readings = readings._replace(compensated_features=compensated_features)
    starts = batch.row_offsets[:-1].copy()
    ends = batch.row_offsets[1:]
    processed_counts = np.zeros_like(starts)
    while (is_unfinished := starts < ends).any():
        assets = np.flatnonzero(is_unfinished & (compensations.any(1) | excluded_mask.any(1)))
        chunk_ends = ends.copy()
        rows = assets
        if len(assets):
            max_row_counts = np.maximum(2 * processed_counts[assets], MIN_CHUNK_ROW_COUNT)
            row_counts = np.minimum(ends[assets] - starts[assets], max_row_counts)
            chunk_ends[assets] = starts[assets] + row_counts
            row_offsets = np.append(0, row_counts.cumsum())
            rows = np.arange(row_offsets[-1]) + (starts[assets] - row_offsets[:-1]).repeat(row_counts)
            compensated_values = values[rows]
            compensated_values[:, tested_columns] -= compensations[assets].repeat(row_counts, 0)
            omitted_mask = readings.missing_mask[rows]
            omitted_mask[:, tested_columns] |= excluded_mask[assets].repeat(row_counts, 0)
            _, compensated_features[rows] = search.search_rows(
                assets, row_offsets, compensated_values, omitted_mask, readings.outcomes[rows]
            )
        processed_counts = detect_spans(
            parameters,
            states.alarm_state,
            states.test_states,
            states.window_state,
            readings,
            detections,
            starts,
            chunk_ends,
        )
        starts += processed_counts
        compensated_features[rows] = readings.features[rows]
    return detections
