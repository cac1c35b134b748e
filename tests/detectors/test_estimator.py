"""The contract that all detectors satisfy."""

import pickle
from datetime import UTC, date, datetime, time, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from detectors import FOLOF, IncDGOF
from detectors.estimator import NotFittedError

COLUMN_NAMES = ["flow", "current", "speed"]
ROWS = np.random.default_rng(0).normal(size=(300, 3))
RECORDS = np.random.default_rng(1).normal(size=(40, 3)) * 1.5
FRAME = pd.DataFrame(ROWS, columns=COLUMN_NAMES)


@pytest.fixture(params=[IncDGOF, FOLOF, FOLOF.paper], ids=["IncDGOF", "FOLOF", "paper"])
def detector(request):
    return request.param()


@pytest.fixture
def fitted_detector(detector):
    return detector.fit(FRAME)


def test_extreme_outlier_is_predicted_and_scores_above_95th_percentile(fitted_detector):
    assert fitted_detector.predict([[9, -9, 9]]) == [1]
    assert fitted_detector.decision_function([[9, -9, 9]]) > np.quantile(fitted_detector.decision_scores_, 0.95)


def test_contamination_sets_labelled_fraction(detector):
    labels = detector.set_params(contamination=0.05).fit_predict(ROWS)
    assert labels.sum() == 15
    np.testing.assert_array_equal(labels, detector.decision_scores_ > detector.threshold_)


def test_predict_does_not_mutate_detector(fitted_detector):
    snapshot = pickle.dumps(fitted_detector)
    fitted_detector.predict(RECORDS)
    assert pickle.dumps(fitted_detector) == snapshot


def test_records_are_scored_independently(fitted_detector):
    expected = [fitted_detector.decision_function([record])[0] for record in RECORDS]
    np.testing.assert_allclose(fitted_detector.decision_function(RECORDS), expected, rtol=1e-9)


def test_empty_input_gives_empty_scores(fitted_detector):
    assert fitted_detector.decision_function(ROWS[:0]).shape == (0,)


def test_fit_does_not_mutate_or_retain_input(detector):
    rows = ROWS.copy()
    scores = detector.fit(rows).decision_function(RECORDS)
    np.testing.assert_array_equal(rows, ROWS)
    rows[:] = 0
    np.testing.assert_array_equal(detector.decision_function(RECORDS), scores)


def test_refit_discards_previous_fit(fitted_detector):
    expected = clone(fitted_detector).fit(ROWS[:200, :2])
    np.testing.assert_equal(vars(fitted_detector.fit(ROWS[:200, :2])), vars(expected))


def test_scores_are_invariant_to_column_units(fitted_detector):
    converted = clone(fitted_detector).fit(ROWS * [1e-6, 1, 1e6] + [0, 273.15, 0])
    np.testing.assert_allclose(converted.decision_scores_, fitted_detector.decision_scores_, rtol=1e-4)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        np.float32,
        np.int16,
        lambda rows: np.broadcast_to(rows, rows.shape),  # read-only
        lambda rows: pd.DataFrame(rows, columns=COLUMN_NAMES).convert_dtypes(),
        lambda rows: pl.DataFrame(rows, COLUMN_NAMES),
    ],
)
def test_scores_are_identical_for_any_container_type(detector, convert):
    rows = np.round(ROWS * 1000)
    records = np.round(RECORDS * 1000)
    expected = clone(detector).fit(rows).decision_function(records)
    np.testing.assert_array_equal(detector.fit(convert(rows)).decision_function(convert(records)), expected)


def test_duplicate_rows_and_constant_or_duplicate_columns_give_finite_scores(detector):
    rounded_rows = np.round(ROWS)
    rows = np.column_stack([rounded_rows, rounded_rows[:, 0], np.full(len(ROWS), 0.1)])
    assert np.isfinite(detector.fit(rows).decision_scores_).all()
    assert np.isfinite(detector.decision_function(rows + 1)).all()


@pytest.mark.parametrize("detector_class", [IncDGOF, FOLOF])
@pytest.mark.parametrize(
    ("constant", "changed"), [(0, 1), (0.02, 0.2), (0, 1e-9), (1, 0), (1e6, 1e6 + 100), (-3e-9, 0), (0, 1e150)]
)
def test_change_in_constant_column_is_outlier(detector_class, constant, changed):
    detector = detector_class(contamination=0.01).fit(np.c_[ROWS, np.full(len(ROWS), constant)])
    assert detector.predict(np.c_[RECORDS, np.full(len(RECORDS), changed)]).all()


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")  # an earlier test's garbage raises that
@pytest.mark.parametrize("value", [5e-324, 1e-300])
def test_column_with_underflowing_variance_gives_finite_scores(detector, value):
    rows = np.c_[ROWS, value * (np.arange(len(ROWS)) == 7)]
    assert np.isfinite(detector.fit(rows).decision_scores_).all()


def test_rounding_in_constant_column_does_not_change_scores(detector):
    rows = np.c_[ROWS, np.resize([0.3, 0.1 + 0.2], len(ROWS))]
    expected = clone(detector).fit(np.c_[ROWS, np.full(len(ROWS), 0.3)]).predict(np.c_[RECORDS, np.full(40, 0.3)])
    np.testing.assert_array_equal(detector.fit(rows).predict(np.c_[RECORDS, np.full(40, 0.1 + 0.2)]), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_detector_passes_scikit_learn_checks(detector):
    check_estimator(detector, on_skip=None)


def test_not_fitted_error_can_be_pickled(detector):
    with pytest.raises(NotFittedError) as raised:
        detector.predict(RECORDS)
    assert pickle.loads(pickle.dumps(raised.value)).args == raised.value.args


def test_clone_copies_parameters_but_is_unfitted(fitted_detector):
    cloned_detector = clone(fitted_detector.set_params(k=7))
    assert cloned_detector.get_params() == fitted_detector.get_params()
    with pytest.raises(NotFittedError, match="call fit first"):
        cloned_detector.predict(RECORDS)


def test_detector_works_in_pipeline_with_grid_search(detector):
    rows = np.vstack([ROWS, RECORDS[:6] + 9])
    labels = np.arange(306) >= 300
    pipeline = make_pipeline(StandardScaler(), detector)
    parameter_grid = {f"{type(detector).__name__.lower()}__k": [10, 15]}
    split = [(np.arange(200), np.arange(200, 306))]
    search = GridSearchCV(pipeline, parameter_grid, scoring="recall", cv=split, error_score="raise").fit(rows, labels)
    assert search.best_score_ == 1


@pytest.mark.parametrize("parameters", [{"k": 0}, {"k": 1.5}, {"contamination": 0.9}, {"contamination": "auto"}])
def test_fit_error_names_invalid_parameter(detector, parameters):
    with pytest.raises(ValueError, match=f"^{next(iter(parameters))} must be"):
        detector.set_params(**parameters).fit(ROWS)


def test_set_params_error_names_unknown_parameter(detector):
    with pytest.raises(ValueError, match="has no parameter n_neighbors"):
        detector.set_params(n_neighbors=3)


def test_predict_rejects_reordered_columns(fitted_detector):
    assert list(fitted_detector.feature_names_in_) == COLUMN_NAMES
    with pytest.raises(ValueError, match=r"has the columns \['speed', 'current', 'flow'\]"):
        fitted_detector.predict(FRAME[COLUMN_NAMES[::-1]])


def test_predict_rejects_wrong_column_count(fitted_detector):
    with pytest.raises(ValueError, match=r"has 2 features, but .* is expecting 3"):
        fitted_detector.predict(ROWS[:, :2])


@pytest.mark.parametrize("method", ["fit", "predict"])
@pytest.mark.parametrize(
    ("table", "message"),
    [
        *(
            (FRAME.assign(current=np.where(FRAME.index == 7, value, 1)), "in row 7, column 'current'")
            for value in (np.nan, -np.inf, 1e200)
        ),
        (np.ma.masked_equal(ROWS, ROWS[4, 2]), "nan in row 4, column 2"),
        (FRAME.assign(speed="fast"), r"columns \['speed'\]"),
        (FRAME.assign(flow=pd.Timestamp("2026-01-01")), r"columns \['flow'\]"),
        (FRAME.convert_dtypes().mask(ROWS[7, 1] == FRAME), "in row 7, column 'current'"),
        ([[1, 2, 3], [4, 5, pd.NA]], "in row 1, column 2"),
        (pl.DataFrame(ROWS, COLUMN_NAMES).with_columns(pl.col("speed").shift()), "in row 0, column 'speed'"),
        *(
            (pl.DataFrame(ROWS, COLUMN_NAMES).with_columns(flow=value), r"columns \['flow'\]")
            for value in (datetime(2026, 1, 1, tzinfo=UTC), date(2026, 1, 1), time(12), timedelta(1))
        ),
        ([[np.datetime64("2026-01-01", "ns"), 2.5, 3.5]], "datetime64"),
        (ROWS[0], r"got \(3,\)"),
        (ROWS[None], r"got \(1, 300, 3\)"),
        ([[1, 2, 3], [4, 5]], "dense table"),
        (ROWS * 1j, "complex"),
        (sparse.csr_array(ROWS), "dense table"),
    ],
)
def test_invalid_input_error_describes_cause(fitted_detector, method, table, message):
    with pytest.raises(ValueError, match=message):
        getattr(fitted_detector, method)(table)


def test_fit_rejects_empty_table(detector):
    with pytest.raises(ValueError, match="X must not be empty"):
        detector.fit(ROWS[:0])


def test_save_and_load_round_trip_without_pickle(fitted_detector, tmp_path):
    fitted_detector.save(tmp_path / "saved")
    loaded = type(fitted_detector).load(tmp_path / "saved")
    np.testing.assert_equal(vars(loaded), vars(fitted_detector))
    np.testing.assert_array_equal(loaded.decision_function(RECORDS), fitted_detector.decision_function(RECORDS))
    with np.load(tmp_path / "saved", allow_pickle=False) as archive:
        assert not any(array.dtype.hasobject for array in archive.values())


def test_corrupt_file_is_rejected_or_scores_identically(fitted_detector, tmp_path):
    path = tmp_path / "saved"
    rng = np.random.default_rng(0)
    error_messages = []
    fitted_detector.save(path)
    original = path.read_bytes()
    for offset in [*rng.integers(len(original), size=20), *rng.integers(len(original) - 1000, len(original), 20)]:
        truncated = original[:offset]
        for content in (truncated, truncated + bytes([original[offset] ^ 255]) + original[offset + 1 :]):
            path.write_bytes(content)
            try:
                scores = type(fitted_detector).load(path).decision_function(RECORDS)
            except ValueError as error:
                error_messages.append(str(error))
            else:
                np.testing.assert_array_equal(scores, fitted_detector.decision_function(RECORDS))
    assert len(error_messages) >= 40
    assert all(f"is not a saved {type(fitted_detector).__name__}" in message for message in error_messages)


def test_load_rejects_other_detector_class(tmp_path):
    FOLOF().fit(ROWS).save(tmp_path / "saved")
    with pytest.raises(ValueError, match="header specifies FOLOF"):
        IncDGOF.load(tmp_path / "saved")
