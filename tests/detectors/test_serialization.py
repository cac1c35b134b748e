"""Compatibility with saved files. Each formats/<version> directory was written by a release: never regenerate it."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

from detectors import FOLOF, IncDGOF
from detectors.incdgof.reference import get_stored_arrays, restore_reference

FORMAT_DIRECTORY = Path(__file__).parent / "formats" / "1"


def read_arrays(path):
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


@pytest.fixture(params=[FOLOF, IncDGOF])
def detector_class(request):
    return request.param


@pytest.fixture
def released_path(detector_class):
    return FORMAT_DIRECTORY / f"{detector_class.__name__}.npz"


def test_released_file_has_no_default_parameter(detector_class, released_path):
    parameters = json.loads(str(read_arrays(released_path)["header"]))["params"]
    defaults = detector_class().get_params()
    assert [name for name, value in parameters.items() if value == defaults[name]] == []


def test_released_file_gives_released_scores(detector_class, released_path):
    expected = read_arrays(FORMAT_DIRECTORY / "scores.npz")
    scores = detector_class.load(released_path).decision_function(expected["records"])
    np.testing.assert_allclose(scores, expected[detector_class.__name__], rtol=1e-9)


def test_released_file_round_trips(detector_class, released_path, tmp_path):
    detector_class.load(released_path).save(tmp_path / "saved.npz")
    # `load` rebuilds the screening arrays from the points, so their content is not part of the format.
    ignored = dict.fromkeys(("reference_.screen", "reference_.boxes"))
    np.testing.assert_equal(read_arrays(tmp_path / "saved.npz") | ignored, read_arrays(released_path) | ignored)


def test_new_fit_is_saved_with_released_keys(detector_class, released_path, tmp_path):
    detector = clone(detector_class.load(released_path)).fit(np.random.default_rng(0).normal(size=(60, 9)))
    detector.save(tmp_path / "saved.npz")
    assert read_arrays(tmp_path / "saved.npz").keys() == read_arrays(released_path).keys() - {"feature_names_in_"}


def test_released_reference_arrays_round_trip():
    """The worker's model files contain these arrays."""
    expected = read_arrays(FORMAT_DIRECTORY / "reference.npz")
    np.testing.assert_equal(get_stored_arrays(restore_reference(expected)), expected)
