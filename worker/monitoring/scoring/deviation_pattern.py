"""The pattern of a process or drift episode: how far, and which way, each sensor deviates on average.

A deviation is measured twice, in standard deviations: from the sensor's healthy mean, and from its conditional mean
given the other sensors. `sums` (4, m) accumulate the magnitude and the signed value of each. They are integers, so
they do not depend on how readings are batched.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from worker.monitoring.messages import DeviationPattern
from worker.monitoring.model import Model
from worker.readings import BoolArray, Float64Array, IndexArray

type PatternSums = NDArray[np.int64]

FEATURE_WEIGHTS = np.array([[0.4], [0.4], [1.0], [1.0]])  # a load moves values, but hardly their residuals
DEAD_ZONE = 2.0  # standard deviations that count as noise
FIXED_POINT_SCALE = 1024
CONTRAST_EXPONENT = 1.5  # above 1, the leading sensors outweigh the many that a large upset drags along
LATEST_PART_DECAY = 0.6  # at each review, which comes after an eighth of the episode's age
MAX_PATTERN_SENSORS = 32
CHUNK_ROW_COUNT = 4096


class PatternAccumulator:
    """Sums the deviations of a process episode's scored readings over one batch, in row order."""

    def __init__(self, model: Model, serialized_sums: bytes, points: Float64Array, row_mask: BoolArray) -> None:
        """`points` (n, m) are the batch's projected readings, of which those under `row_mask` (n,) count."""
        self._model = model
        self._points = points
        self._pending_rows: IndexArray = np.flatnonzero(row_mask)
        # Of the whole episode, and of its latest part: a fault often settles far from how it began.
        self._sums = np.zeros((2, len(FEATURE_WEIGHTS), model.monitored_count), np.int64)
        if len(serialized_sums) == self._sums.nbytes:
            self._sums += np.frombuffer(serialized_sums, np.int64).reshape(self._sums.shape)

    def compute_pattern(self, row: int, starts_episode: bool) -> DeviationPattern | None:
        """Return the pattern up to and including `row`. Pass each reviewed row once, in ascending order."""
        if starts_episode:
            self._pending_rows = self._pending_rows[self._pending_rows >= row]
            self._sums[:] = 0
        self._add_rows_before(row + 1)
        pattern = _build_pattern(self._model, self._sums)
        self._sums[1] = self._sums[1] * LATEST_PART_DECAY
        return pattern

    def serialize_sums(self) -> bytes:
        """Return the sums at the end of the batch."""
        self._add_rows_before(len(self._points))
        return self._sums.tobytes()

    def _add_rows_before(self, end_row: int) -> None:
        rows, self._pending_rows = np.split(self._pending_rows, [np.searchsorted(self._pending_rows, end_row)])
        for start in range(0, len(rows), CHUNK_ROW_COUNT):
            self._sums += _sum_deviations(self._model, self._points[rows[start : start + CHUNK_ROW_COUNT]])


def compute_offset_pattern(model: Model, offsets: dict[str, float]) -> DeviationPattern | None:
    """Return the pattern of constant `offsets`, in sensor units."""
    monitored_count = model.monitored_count
    scaled = [offsets.get(name, 0.0) for name in model.sensors[:monitored_count]] / model.projection.scale[
        :monitored_count
    ]
    return _build_pattern(model, _sum_deviations(model, scaled[None] @ model.projection.whitening)[None])


def _sum_deviations(model: Model, points: Float64Array) -> PatternSums:
    projection = model.projection
    # einsum, because the rounding of BLAS depends on the number of rows.
    z_scores = np.einsum("ij,jk->ik", points, projection.inverse_whitening)
    residuals = np.einsum("ij,kj->ik", points, projection.whitening) / np.sqrt(projection.precision.diagonal())
    sums = []
    for deviations in (z_scores, residuals):
        magnitudes = (FIXED_POINT_SCALE * np.log1p(np.maximum(np.abs(deviations) - DEAD_ZONE, 0))).astype(np.int64)
        sums += [magnitudes.sum(axis=0), np.where(deviations > 0, magnitudes, -magnitudes).sum(axis=0)]
    return np.array(sums)


def _build_pattern(model: Model, phase_sums: PatternSums) -> DeviationPattern | None:
    """Return the pattern of `phase_sums` (phases, 4, m), or None if no sensor deviates."""
    phases = tuple(_build_unit_vector(model, sums) for sums in phase_sums if sums.any())
    sensor_names = "\0".join(sorted(model.known_names)).encode(errors="replace")
    return DeviationPattern(hashlib.blake2b(sensor_names, digest_size=8).hexdigest(), phases) if phases else None


def _build_unit_vector(model: Model, sums: PatternSums) -> dict[str, tuple[float, ...]]:
    features = np.sign(sums) * (FEATURE_WEIGHTS * np.abs(sums)) ** CONTRAST_EXPONENT
    squared_norms = np.square(features).sum(axis=0)
    sensors = np.argsort(-squared_norms, kind="stable")[:MAX_PATTERN_SENSORS]
    unit_features = (features / np.sqrt(squared_norms[sensors].sum())).round(3) + 0.0
    return {
        model.sensors[sensor].casefold(): tuple(unit_features[:, sensor].tolist())
        for sensor in sensors.tolist()
        if unit_features[:, sensor].any()
    }
