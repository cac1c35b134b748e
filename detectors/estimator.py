"""The abstract estimator, which implements the scikit-learn and PyOD conventions."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

# scikit-learn is optional. Only it calls `__sklearn_tags__`, the one user of these names.
lazy from sklearn.utils import Tags, TargetTags

from detectors.arrays import Float64Array, Int64Array
from detectors.serialization import (
    FORMAT_VERSION,
    RecordLayout,
    flatten_attributes,
    parse_archive,
    unflatten_attributes,
    write_archive,
)
from detectors.validation import get_column_names, validate_points


class NotFittedError(ValueError, AttributeError):
    """The detector was used before `fit`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return NotFittedError, self.args  # pickle cannot import the subclass below


def _get_not_fitted_class() -> type[NotFittedError]:
    """If the program has imported scikit-learn, return a subclass that its NotFittedError also catches."""
    if sklearn_exceptions := sys.modules.get("sklearn.exceptions"):
        return type("NotFittedError", (NotFittedError, sklearn_exceptions.NotFittedError), {})
    return NotFittedError


class Detector(ABC):
    """An outlier detector. Higher scores are more anomalous, and `predict` returns 1 for an outlier, as in PyOD.

    A subclass stores each constructor argument in an attribute of the same name. Its fitted attributes end in an
    underscore, and are numbers, arrays, or NamedTuples of those that are listed in `RECORD_LAYOUTS`.
    """

    RECORD_LAYOUTS: ClassVar[Mapping[str, RecordLayout]] = frozendict()  # by attribute name

    contamination: float
    decision_scores_: Float64Array
    threshold_: float
    labels_: Int64Array
    n_features_in_: int
    feature_names_in_: NDArray[np.object_]

    @abstractmethod
    def _fit_points(self, points: Float64Array) -> Float64Array:
        """Fit the validated `points` (n, d) and return their scores (n,)."""

    @abstractmethod
    def _score_points(self, points: Float64Array) -> Float64Array:
        """Return the scores (n,) of validated new `points` (n, d)."""

    def _finish_loading(self) -> None:  # noqa: B027 (overriding is optional)
        """Validate the attributes that `load` has set, and rebuild derived state."""

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Fit the rows of X (n, d), replacing any previous fit. `y` is ignored."""
        if not isinstance(self.contamination, Real) or not 0 < self.contamination <= 0.5:
            raise ValueError(f"contamination must be in (0, 0.5], got {self.contamination!r}")
        points = validate_points(X)
        if not points.size:
            unit = "feature(s)" if len(points) else "sample(s)"
            raise ValueError(
                f"X must not be empty: got 0 {unit} (shape={points.shape}) while a minimum of 1 is required."
            )
        for name in self._get_fitted_attributes():
            delattr(self, name)
        self.n_features_in_ = points.shape[1]
        if column_names := get_column_names(X):
            self.feature_names_in_ = np.array(column_names, dtype=object)
        scores = self._fit_points(points)
        self.threshold_ = float(np.quantile(scores, 1 - self.contamination))
        self.labels_ = (scores > self.threshold_).astype(np.int64)
        self.decision_scores_ = scores
        return self

    def decision_function(self, X: ArrayLike) -> Float64Array:
        """Score each row of X (n, d) independently of the others. The detector is not modified."""
        return self._score_points(self._validate_records(X))

    def predict(self, X: ArrayLike) -> Int64Array:
        """Return 1 for each row of X that scores above `threshold_`, otherwise 0."""
        return (self.decision_function(X) > self.threshold_).astype(np.int64)

    def fit_predict(self, X: ArrayLike, y: object = None) -> Int64Array:
        """Fit X and return `labels_`."""
        return self.fit(X).labels_

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Self:
        if unknown_names := params.keys() - self.get_params().keys():
            raise ValueError(f"{type(self).__name__} has no parameter {', '.join(sorted(unknown_names))}")
        vars(self).update(params)
        return self

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted detector to `path` as a NumPy archive without pickled objects."""
        self._check_is_fitted()
        entries = flatten_attributes(self._get_fitted_attributes(), self.RECORD_LAYOUTS)
        write_archive(path, type(self).__name__, self.get_params(), entries)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read a file written by `save`, without refitting or executing any of its content.

        Raises ValueError if the file is corrupt or holds another class of detector.
        """
        content = Path(path).read_bytes()
        try:
            parameters, entries = parse_archive(content, cls.__name__)
            detector = cls(**parameters)
            for name, value in unflatten_attributes(entries, cls.RECORD_LAYOUTS).items():
                setattr(detector, name, value)
            detector._finish_loading()
            detector.predict(np.zeros((1, detector.n_features_in_)))  # fails now if an attribute is missing
        except Exception as error:  # zipfile and NumPy raise many exception types for a corrupt file
            raise ValueError(f"{path} is not a saved {cls.__name__} of format {FORMAT_VERSION}: {error}") from error
        return detector

    def _get_fitted_attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name.endswith("_")}

    def _check_is_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise _get_not_fitted_class()(f"this {type(self).__name__} is not fitted yet: call fit first")

    def _validate_records(self, X: ArrayLike) -> Float64Array:
        """Convert X with `validate_points`, and check that its columns are those passed to `fit`."""
        self._check_is_fitted()
        names = get_column_names(X)
        if names and names != (fitted_names := list(getattr(self, "feature_names_in_", names))):
            raise ValueError(f"X has the columns {names}, but {type(self).__name__} was fitted on {fitted_names}")
        points = validate_points(X)
        if points.shape[1] != self.n_features_in_:
            raise ValueError(
                f"X has {points.shape[1]} features, "
                f"but {type(self).__name__} is expecting {self.n_features_in_} features as input"
            )
        return points

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.get_params().items())
        return f"{type(self).__name__}({arguments})"

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "decision_scores_")

    def __sklearn_tags__(self) -> Any:
        return Tags(estimator_type=None, target_tags=TargetTags(required=False))
