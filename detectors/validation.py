"""Validation of the tables that estimators receive. Error messages contain the phrases that scikit-learn checks."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detectors.arrays import Float64Array

MAX_MAGNITUDE = 1e150  # squares of larger values overflow


class NonNumericError(ValueError, TypeError):
    """X is not a dense table of real numbers."""


def get_column_names(X: ArrayLike) -> list[str]:
    """Return the column names of a data frame if they are all strings, otherwise an empty list."""
    names = list(getattr(X, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else []


def validate_points(X: ArrayLike) -> Float64Array:
    """Convert X to a C-contiguous float64 array (n, d).

    Raises ValueError for another shape, a non-numeric column, or a value that is missing or exceeds MAX_MAGNITUDE.
    """
    try:
        points = _convert_to_float64(X)
    except (TypeError, ValueError, OverflowError) as error:
        names = [name for name in get_column_names(X) if not _is_convertible(X[name])]  # type: ignore
        reason = f"columns {names} are not numeric" if names else error
        raise NonNumericError(f"X must be a dense table of real numbers: {reason}") from error
    if points.ndim != 2:
        raise ValueError(
            f"X must have shape (rows, features), got {points.shape}. Reshape your data: one record is [record]"
        )
    if len(points) == 1 and np.vdot(points, points) <= MAX_MAGNITUDE**2:  # a fast path for single records
        return points
    if not -MAX_MAGNITUDE <= points.min(initial=0) <= points.max(initial=0) <= MAX_MAGNITUDE:
        row, column = np.argwhere(~(np.abs(points) <= MAX_MAGNITUDE))[0].tolist()
        name = (get_column_names(X) or range(points.shape[1]))[column]
        raise ValueError(
            f"X must be finite (no NaN or missing value) and at most {MAX_MAGNITUDE} in magnitude, "
            f"got {points[row, column]} in row {row}, column {name!r}"
        )
    return points


def _convert_to_float64(X: Any) -> Float64Array:
    """Missing values become NaN. Raises TypeError for timestamps and durations, which NumPy would cast to numbers."""
    if hasattr(X, "nnz"):
        raise TypeError("sparse input is not supported")
    if hasattr(X, "collect_schema") and any(dtype.is_temporal() for dtype in X.collect_schema().dtypes()):
        raise TypeError("got a temporal Polars column")
    values = np.asarray(np.where(X.mask, np.nan, X.data) if isinstance(X, np.ma.MaskedArray) else X)
    if values.dtype.kind == "c":
        raise TypeError(f"Complex data not supported, got dtype {values.dtype}")
    if values.dtype.kind in "mM":
        raise TypeError(f"got dtype {values.dtype}")
    return np.asarray(_replace_missing_objects(values) if values.dtype.hasobject else values, np.float64, order="C")


def _replace_missing_objects(values: NDArray[Any]) -> NDArray[Any]:
    """Return `values` with NaN for each `pandas.NA`. It is matched by type name, because pandas is optional."""
    type_names = {value_type.__name__ for value_type in set(map(type, values.flat))}
    if temporal_names := type_names & {"datetime64", "timedelta64"}:
        raise TypeError(f"got values of type {min(temporal_names)}")
    if "NAType" not in type_names:
        return values
    return np.where(np.vectorize(lambda value: type(value).__name__ == "NAType")(values), np.nan, values)


def _is_convertible(column: Any) -> bool:
    try:
        _convert_to_float64(column)
    except TypeError, ValueError, OverflowError:
        return False
    return True
