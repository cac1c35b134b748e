"""The parameters that convert features to a raw score, and the layout of the arrays that they apply to."""

from typing import NamedTuple

import numpy as np

from worker.monitoring.model.validation import validate_array
from worker.readings import Float64Array

# The raw score is the greater of the weighted `max_z_score` and the weighted sum of the other components.
# Model files store the weights in this order.
COMPONENTS = (
    "innovation_norm",
    "neighbour_distance",
    "bounded_incdgof",
    "mean_residual_norm",
    "max_mean_z_score",
    "incdgof",
    "max_z_score",
)
(
    INNOVATION_NORM,
    NEIGHBOUR_DISTANCE,
    BOUNDED_INCDGOF,
    MEAN_RESIDUAL_NORM,
    MAX_MEAN_Z_SCORE,
    RAW_INCDGOF,
    MAX_Z_SCORE,
) = range(len(COMPONENTS))
AVERAGED_COMPONENT_COUNT = 3  # the leading components, which are averaged over the window

# The residual variants: the residual itself, its moving average, and its AR(1) prediction error.
RESIDUAL_VARIANT_COUNT = 3
CURRENT, MOVING_AVERAGE, INNOVATION = range(RESIDUAL_VARIANT_COUNT)


class ScoreParameters(NamedTuple):
    """Statistics of healthy residuals, and the weight of each score component."""

    precision: Float64Array  # (RESIDUAL_VARIANT_COUNT, m, m): the inverse covariance of each residual variant
    autocorrelation: Float64Array  # (m,): of residuals, at lag 1
    residual_std: Float64Array  # (m,)
    component_medians: Float64Array  # (AVERAGED_COMPONENT_COUNT,): an empty window is assumed to hold these
    weights: Float64Array  # (len(COMPONENTS),)

    def validate(self, monitored_count: int) -> None:
        """Raise ValueError unless every field is a finite float64 array of its documented shape."""
        expected_shapes = {
            "precision": (RESIDUAL_VARIANT_COUNT, monitored_count, monitored_count),
            "autocorrelation": (monitored_count,),
            "residual_std": (monitored_count,),
            "component_medians": (AVERAGED_COMPONENT_COUNT,),
            "weights": (len(COMPONENTS),),
        }
        for name, array in self._asdict().items():
            validate_array(f"score_parameters.{name}", array, expected_shapes[name], require_finite=True)

    def estimate_detectable_offsets(self, margin: float) -> Float64Array:
        """Return the lasting residual (m,) in one sensor that adds `margin` to the median raw score.

        The score is taken to be linear in the residual, once that stands out from the other sensors' noise.
        """
        z_score_slopes = np.sqrt(np.einsum("vss->vs", self.precision))
        mean_weight = self.weights[MAX_MEAN_Z_SCORE] + self.weights[MEAN_RESIDUAL_NORM]
        innovation_weights = self.weights[INNOVATION_NORM] * np.abs(1 - self.autocorrelation) / 2
        slopes = mean_weight * z_score_slopes[MOVING_AVERAGE] + innovation_weights * z_score_slopes[INNOVATION]
        masking_z_score = 1 + len(slopes) ** 0.5 / 2
        return np.asarray(margin / np.maximum(slopes, 1e-12) + masking_z_score / z_score_slopes[MOVING_AVERAGE])
