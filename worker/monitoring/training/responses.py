"""How much of an offset in one sensor shows in its conditional residual. The neighbours absorb the rest."""

import numpy as np

from detectors.incdgof.reference import Measures
from detectors.neighbours.search import find_nearest
from worker.monitoring.model.score_parameters import CURRENT, ScoreParameters
from worker.monitoring.training.bulk_search import compute_features_in_bulk
from worker.monitoring.training.scaled_history import ScaledHistory, SearchSpace
from worker.readings import Float64Array

PROBE_COUNT = 512  # searches for one set of offsets, shared among the sensors
PROBE_SIZE = 4.0  # in standard deviations of the conditional residual
MIN_RESPONSE = 0.25  # a lower one would amplify the noise in an estimated offset


def measure_responses(
    search_space: SearchSpace, scaled_history: ScaledHistory, parameters: ScoreParameters
) -> Float64Array:
    """Return the response (m,) of each sensor to a small offset, from MIN_RESPONSE to 1."""
    offsets = PROBE_SIZE / np.sqrt(parameters.precision[CURRENT].diagonal())
    return np.asarray(
        np.clip(probe_offsets(search_space, scaled_history, parameters, offsets) / offsets, MIN_RESPONSE, 1.0)
    )


def probe_offsets(
    search_space: SearchSpace, scaled_history: ScaledHistory, parameters: ScoreParameters, offsets: Float64Array
) -> Float64Array:
    """Return each sensor's mean conditional residual (m,) when healthy rows get its standardized offset, both ways."""
    projection, reference = search_space
    row_count, monitored_count = scaled_history.values.shape
    precision = parameters.precision[CURRENT]
    probe_rows = np.linspace(0, row_count - 1, max(PROBE_COUNT // (2 * monitored_count), 1), dtype=int)
    shifts = np.multiply.outer([1.0, -1.0], offsets[:, None] * projection.whitening)
    points = (shifts[:, :, None] + scaled_history.values[probe_rows] @ projection.whitening).reshape(
        -1, monitored_count
    )
    # A residual without gain needs only the neighbours, which take half as long as all the measures.
    _, neighbours = find_nearest(reference.tree, points, reference.k)
    unused = np.ones(len(points))
    measures = Measures(unused, unused, unused, neighbours)
    features = compute_features_in_bulk(projection, reference, points, measures, 0.0)
    raised, lowered = features[:, :monitored_count].reshape(2, monitored_count, -1, monitored_count).mean(2)
    return np.asarray(np.einsum("ij,ij->i", raised - lowered, precision) / precision.diagonal() / 2)
