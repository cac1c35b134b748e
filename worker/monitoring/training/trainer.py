"""The entry points of training: from an asset's history to a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from detectors.incdgof.reference import compute_measures
from worker.monitoring.config import TrainingConfig
from worker.monitoring.model import Model
from worker.monitoring.model.projection import impute_missing_values, project_all_rows
from worker.monitoring.model.sensor_thresholds import SensorThresholds
from worker.monitoring.scoring.alarm import compute_trigger_scores
from worker.monitoring.scoring.features import DIST_K_COLUMN, GAIN_COLUMN
from worker.monitoring.training.calibration import allow_for_heavy_tail, fit_peak_distribution, get_coverage
from worker.monitoring.training.cross_validation import OutOfFoldResult, cross_validate
from worker.monitoring.training.fleet import reduce_healthy_values
from worker.monitoring.training.history import SensorLimits, TrainingHistory, prepare_history
from worker.monitoring.training.outliers import find_outlying_segments
from worker.monitoring.training.profile_fitting import fit_history_statistics, fit_profile
from worker.monitoring.training.reporting import build_training_report
from worker.monitoring.training.scaled_history import ScaledHistory, SearchSpace, scale_history
from worker.monitoring.training.score_fitting import compute_min_margin, fit_score_parameters
from worker.monitoring.training.sensitivity import add_sensitivities
from worker.monitoring.training.sensor_calibration import fit_sensor_thresholds
from worker.readings import Float64Array, Readings, TimeRange

CONTEXT_THRESHOLD_FACTOR = 1.05  # live context leaves its trained range, where the fitted effects are less accurate
MAX_FAULT_REMOVAL_ITERATIONS = 3  # a large fault can mask smaller ones until it is removed
MIN_RETAINED_MODE_ROW_COUNT = 5


@dataclass(frozen=True)
class TrainingIteration:
    """The intermediate results for one selection of rows."""

    history: TrainingHistory
    scaled_history: ScaledHistory
    out_of_fold: OutOfFoldResult
    shared_search_space: SearchSpace | None  # with another asset's whitening and reference

    @cached_property
    def search_space(self) -> SearchSpace:
        all_rows_mask = np.ones(len(self.history.times), np.bool_)
        return self.shared_search_space or self.scaled_history.fit_search_space(all_rows_mask)


def train_model(
    readings: Readings,
    config: TrainingConfig,
    excluded_ranges: Sequence[TimeRange] = (),
    limits: SensorLimits | None = None,
    normal_ranges: Sequence[TimeRange] = (),
    previous_model: Model | None = None,
) -> Model:
    """Train on the `readings` outside `excluded_ranges`, in any order. Raises InvalidInputError if too few are usable.

    Short outlying segments are removed as faults, unless they are in `normal_ranges`. Modes of `previous_model` that
    the readings lack are retained.
    """
    history = prepare_history(readings, config, excluded_ranges, limits or {}, normal_ranges, previous_model)
    return _fit_model(history, config, previous_model=previous_model)


def adapt_model(
    model: Model, readings: Readings, excluded_ranges: Sequence[TimeRange] = (), limits: SensorLimits | None = None
) -> Model:
    """Return a model of a similar asset that shares the reference of `model`, with its own scaling and threshold.

    Raises InvalidInputError if too few `readings` are usable, or if they lack a sensor of `model`.
    """
    config = model.training_config
    history = prepare_history(readings, config, excluded_ranges, limits or {}, shared_model=model)
    return reduce_healthy_values(_fit_model(history, config, shared_model=model))


def _fit_model(
    history: TrainingHistory,
    config: TrainingConfig,
    *,
    previous_model: Model | None = None,
    shared_model: Model | None = None,
) -> Model:
    unfiltered_std = np.nanstd(history.values, axis=0)
    iteration, faults, rare_modes = _remove_faults(history, config, shared_model)
    if previous_model and len(retained_values := _find_uncovered_rows(previous_model, iteration)):
        iteration = _run_iteration(iteration.history.prepend_trusted_rows(retained_values), config, shared_model)

    history = iteration.history
    scaled_history = iteration.scaled_history
    projection, reference = iteration.search_space
    context_sensors = history.sensors[history.monitored_count :]
    score_parameters, raw_scores = fit_score_parameters(iteration.out_of_fold, scaled_history, config.method)
    if context_sensors:
        raw_scores *= CONTEXT_THRESHOLD_FACTOR
    min_margin = compute_min_margin(score_parameters, scaled_history)
    peak_distribution = fit_peak_distribution(compute_trigger_scores(raw_scores), history.sample_interval, min_margin)
    healthy_values = history.values[scaled_history.reference_rows]
    if np.isnan(healthy_values).any():
        healthy_values = impute_missing_values(projection, healthy_values)
    profile = fit_profile(history, scaled_history)
    sensor_thresholds = SensorThresholds.create_empty()
    if config.method == "default":
        peak_distribution = allow_for_heavy_tail(
            peak_distribution, get_coverage(len(history.times), history.sample_interval)
        )
        spread_ratios = (unfiltered_std / np.maximum(np.nanstd(history.values, axis=0), projection.scale))[
            : history.monitored_count
        ]
        sensor_thresholds = fit_sensor_thresholds(
            iteration.out_of_fold,
            scaled_history,
            iteration.search_space,
            score_parameters,
            peak_distribution,
            profile,
            spread_ratios,
        )
    model = Model(
        sensors=history.sensors,
        context_sensors=context_sensors,
        off_sensor=history.off_sensor,
        first_time=history.time_range.start,
        last_time=history.time_range.last,
        sample_interval=history.sample_interval,
        training_config=config,
        report=build_training_report(history, scaled_history, profile, len(reference.points), faults, rare_modes),
        profile=profile,
        peak_distribution=peak_distribution,
        dense_region_distance=iteration.out_of_fold.dense_region_distance,
        healthy_values=healthy_values,
        sensor_statistics=fit_history_statistics(history),
        projection=projection,
        score_parameters=score_parameters,
        sensor_thresholds=sensor_thresholds,
        reference=reference,
    )
    return add_sensitivities(model, scaled_history) if config.method == "default" else model


def _run_iteration(history: TrainingHistory, config: TrainingConfig, shared_model: Model | None) -> TrainingIteration:
    scaled_history = scale_history(history, config)
    shared_search_space = None
    if shared_model:
        projection = scaled_history.projection._replace(
            whitening=shared_model.projection.whitening,
            inverse_whitening=shared_model.projection.inverse_whitening,
            precision=shared_model.projection.precision,
            neighbour_weight=shared_model.projection.neighbour_weight,
        )
        shared_search_space = SearchSpace(projection, shared_model.reference)
    out_of_fold = cross_validate(history, shared_search_space or scaled_history)
    return TrainingIteration(history, scaled_history, out_of_fold, shared_search_space)


def _remove_faults(
    history: TrainingHistory, config: TrainingConfig, shared_model: Model | None
) -> tuple[TrainingIteration, list[TimeRange], list[TimeRange]]:
    """Repeatedly remove faults and mark rare modes as trusted.

    Returns the last iteration, the faults and the rare modes, each in time order.
    """
    iteration = _run_iteration(history, config, shared_model)
    faults = []
    rare_modes = []
    for _ in range(MAX_FAULT_REMOVAL_ITERATIONS):
        history = iteration.history
        row_mask = np.ones(len(history.times), np.bool_)
        trusted_mask = history.trusted_mask.copy()
        for rows, is_fault in find_outlying_segments(history, iteration.scaled_history, iteration.out_of_fold):
            time_range = TimeRange.from_inclusive(history.times[rows.start], history.times[rows.stop - 1])
            if is_fault:
                row_mask[rows] = trusted_mask[rows]
                faults.append(time_range)
            elif not shared_model:
                trusted_mask[rows] = True
                rare_modes.append(time_range)
        if row_mask.all() and (trusted_mask == history.trusted_mask).all():
            break
        history = replace(history, trusted_mask=trusted_mask).select_rows(row_mask)
        iteration = _run_iteration(history, config, shared_model)
    return iteration, sorted(faults), sorted(rare_modes)


def _find_uncovered_rows(previous_model: Model, iteration: TrainingIteration) -> Float64Array:
    """Return the healthy rows of `previous_model` whose dist_k exceeds that of nearly all of the held-out rows."""
    projection, reference = iteration.search_space
    features = iteration.out_of_fold.features
    healthy_values = previous_model.healthy_values
    healthy_readings = Readings("", previous_model.sensors, np.arange(len(healthy_values)), healthy_values)
    values = healthy_readings.select_columns(iteration.history.sensors).copy()
    points = project_all_rows(projection, values, np.isnan(values))
    max_dist_k = np.quantile(features[:, DIST_K_COLUMN] / features[:, GAIN_COLUMN], 0.9999)
    uncovered_values = values[compute_measures(reference, points).dist_k > max_dist_k]
    return uncovered_values if len(uncovered_values) >= MIN_RETAINED_MODE_ROW_COUNT else uncovered_values[:0]
