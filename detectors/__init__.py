"""Outlier detectors that take and return NumPy arrays."""

from detectors.folof.estimator import FOLOF
from detectors.incdgof.estimator import IncDGOF

__all__ = ["FOLOF", "IncDGOF"]
