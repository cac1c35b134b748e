"""The stored form of a model: JSON metadata and raw arrays, without pickle."""

import dataclasses
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from detectors.incdgof.reference import Reference, get_stored_arrays, restore_reference
from worker.errors import InvalidInputError
from worker.monitoring.config import TrainingConfig
from worker.monitoring.model import Model
from worker.monitoring.model.peak_distribution import PeakDistribution
from worker.monitoring.model.profile import AssetProfile, create_neutral_profile
from worker.monitoring.model.projection import Projection
from worker.monitoring.model.report import TrainingReport
from worker.monitoring.model.score_parameters import ScoreParameters
from worker.monitoring.model.sensor_statistics import SensorStatistics
from worker.monitoring.model.sensor_thresholds import SensorThresholds

type ArrayLayout = dict[str, tuple[str, tuple[int, ...]]]
type ArraysByKey = Mapping[str, NDArray[Any]]

MODEL_FORMAT = 2
ALIGNMENT_BYTES = 8

HEALTHY_VALUES_KEY = "healthy"
REFERENCE_KEY_PREFIX = "reference."
# The stored key of each field of the parameter records.
SENSOR_STATISTICS_KEYS = frozendict(
    lower_limit="habits.least",
    upper_limit="habits.most",
    observed_min="habits.low",
    observed_max="habits.high",
    max_boundary_run="habits.rests",
    max_constant_run="habits.repeats",
    max_missing_run="habits.dropouts",
    typical_difference="habits.jitter",
    resolution="habits.grain",
)
PROJECTION_KEYS = frozendict(
    centre="view.centre",
    scale="view.scale",
    context_coefficients="view.slopes",
    context_bounds="view.span",
    whitening="view.whiten",
    inverse_whitening="view.unwhiten",
    precision="view.precision",
    neighbour_weight="view.anchoring",
)
SCORE_PARAMETERS_KEYS = frozendict(
    precision="gauge.precision",
    autocorrelation="gauge.carry",
    residual_std="gauge.spread",
    component_medians="gauge.usual",
    weights="gauge.weights",
)
SENSOR_THRESHOLDS_KEYS = frozendict(  # since format 2
    peaks="thresholds.peaks",
    margins="thresholds.margins",
    responses="thresholds.responses",
    drift_limits="thresholds.drift_limits",
    trend_noise="thresholds.trend_noise",
)


class ModelMetadata(msgspec.Struct):
    """The JSON part of a stored model. `array_layout` gives each array's dtype and shape, by stored key."""

    format: int = msgspec.field(name="format")
    sensors: tuple[str, ...] = msgspec.field(name="sensors")
    context_sensors: tuple[str, ...] = msgspec.field(name="context")
    off_sensor: str | None = msgspec.field(name="switch")
    first_time: int = msgspec.field(name="start")
    last_time: int = msgspec.field(name="end")
    sample_interval: int = msgspec.field(name="step")
    training_config: TrainingConfig = msgspec.field(name="training")
    report: TrainingReport = msgspec.field(name="report")
    peak_distribution: PeakDistribution = msgspec.field(name="tail")
    dense_region_distance: float = msgspec.field(name="crowding")
    array_layout: ArrayLayout = msgspec.field(name="layout")
    profile: AssetProfile | None = msgspec.field(default=None, name="profile")  # since format 2


_MODEL_FIELD_NAMES = tuple(name for name in ModelMetadata.__struct_fields__ if name not in ("format", "array_layout"))


def serialize_model(model: Model) -> tuple[dict[str, Any], bytes]:
    """Return the JSON-compatible metadata, and the arrays in key order, each padded to ALIGNMENT_BYTES."""
    arrays: dict[str, NDArray[Any]] = {HEALTHY_VALUES_KEY: model.healthy_values}
    arrays |= {REFERENCE_KEY_PREFIX + key: array for key, array in get_stored_arrays(model.reference).items()}
    for record, keys in (
        (model.sensor_statistics, SENSOR_STATISTICS_KEYS),
        (model.projection, PROJECTION_KEYS),
        (model.score_parameters, SCORE_PARAMETERS_KEYS),
        (model.sensor_thresholds, SENSOR_THRESHOLDS_KEYS),
    ):
        arrays |= {keys[name]: np.asarray(array) for name, array in record._asdict().items()}
    metadata = ModelMetadata(
        format=MODEL_FORMAT,
        array_layout={key: (array.dtype.str, array.shape) for key, array in arrays.items()},
        **{name: getattr(model, name) for name in _MODEL_FIELD_NAMES},
    )
    return msgspec.json.decode(msgspec.json.encode(metadata)), _pack_arrays(arrays)


def split_reference(metadata: dict[str, Any], content: bytes) -> tuple[bytes, bytes]:
    """Split the output of `serialize_model` into the model's own arrays and those of its reference."""
    own_arrays, reference_arrays = _partition_keys(_unpack_arrays(metadata["layout"], content))
    return _pack_arrays(own_arrays), _pack_arrays(reference_arrays)


def deserialize_reference(metadata: dict[str, Any], reference_content: bytes) -> Reference:
    """Restore the reference from `split_reference`. Raises ValueError or KeyError if it is corrupt."""
    _, layout = _partition_keys(metadata["layout"])
    return _restore_reference(_unpack_arrays(layout, reference_content))


def validate_format(metadata: dict[str, Any], version: int) -> None:
    """Raise InvalidInputError if the model has a newer format."""
    if isinstance(stored_format := metadata.get("format"), int) and stored_format > MODEL_FORMAT:
        raise InvalidInputError(
            f"model {version} has format {stored_format}, from a newer plantwatch: upgrade this one"
        )


def deserialize_model(
    metadata: dict[str, Any], content: bytes, version: int = 0, trained_at: int = 0, reference: Reference | None = None
) -> Model:
    """Restore the output of `serialize_model` without refitting. With `reference`, `content` is the model's own arrays.

    Raises InvalidInputError if the model is corrupt or has a newer format.
    """
    validate_format(metadata, version)
    try:
        decoded = msgspec.convert(metadata, ModelMetadata)
        # msgspec bypasses the constructor, which is what validates a settings section.
        decoded.training_config = dataclasses.replace(decoded.training_config)
        decoded.sensors = _intern_sensors(decoded.sensors)
        decoded.profile = decoded.profile or create_neutral_profile(len(decoded.sensors))
        own_layout, _ = _partition_keys(decoded.array_layout)
        arrays = _unpack_arrays(own_layout if reference else decoded.array_layout, content)
        sensor_thresholds = SensorThresholds.create_empty()
        if decoded.format > 1:
            sensor_thresholds = SensorThresholds(**_copy_fields(arrays, SENSOR_THRESHOLDS_KEYS))
        model = Model(
            **{name: getattr(decoded, name) for name in _MODEL_FIELD_NAMES},
            healthy_values=arrays[HEALTHY_VALUES_KEY].copy(),
            sensor_statistics=SensorStatistics(**_copy_fields(arrays, SENSOR_STATISTICS_KEYS)),
            projection=Projection(**_copy_fields(arrays, PROJECTION_KEYS)),
            score_parameters=ScoreParameters(**_copy_fields(arrays, SCORE_PARAMETERS_KEYS)),
            sensor_thresholds=sensor_thresholds,
            reference=reference or _restore_reference(arrays),
            version=version,
            trained_at=trained_at,
        )
        model.validate()
    except (ValueError, TypeError, KeyError, ArithmeticError, IndexError, msgspec.ValidationError) as error:
        single_line_cause = " ".join(str(error).split())
        raise InvalidInputError(f"model {version} is corrupt: {single_line_cause}") from None
    return model


@lru_cache(256)
def _intern_sensors(sensors: tuple[str, ...]) -> tuple[str, ...]:
    """A fleet's models share one tuple, which the scorer then compares by identity."""
    return sensors


def _get_padding_size(array: NDArray[Any]) -> int:
    return -array.nbytes % ALIGNMENT_BYTES


def _partition_keys[T](values: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """Return the entries that are the model's own, and those of its reference."""
    reference_values = {key: value for key, value in values.items() if key.startswith(REFERENCE_KEY_PREFIX)}
    return {key: value for key, value in values.items() if key not in reference_values}, reference_values


def _restore_reference(arrays: ArraysByKey) -> Reference:
    _, reference_arrays = _partition_keys(arrays)
    return restore_reference(
        {key.removeprefix(REFERENCE_KEY_PREFIX): array.copy() for key, array in reference_arrays.items()}
    )


def _pack_arrays(arrays: ArraysByKey) -> bytes:
    return b"".join(arrays[key].tobytes() + bytes(_get_padding_size(arrays[key])) for key in sorted(arrays))


def _unpack_arrays(layout: ArrayLayout, content: bytes) -> ArraysByKey:
    """Return read-only views of `content`."""
    arrays = {}
    offset = 0
    for key, (dtype, shape) in sorted(layout.items()):
        arrays[key] = np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[key].nbytes + _get_padding_size(arrays[key])
    if offset != len(content):
        raise ValueError(f"the array layout requires {offset} bytes, got {len(content)}")
    return arrays


def _copy_fields(arrays: ArraysByKey, keys: Mapping[str, str]) -> ArraysByKey:
    """Return writable copies by field name: a read-only array would make Numba compile each kernel again."""
    return {name: arrays[key].copy() for name, key in keys.items()}
