"""Replaying past readings through the scoring step, and evaluating the alerts against known faults."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from worker.errors import InvalidInputError
from worker.inputs.tags import read_tag_table
from worker.monitoring.backtesting.evaluation import AlarmMetrics, BacktestSummary, evaluate_backtest, evaluate_budget
from worker.monitoring.backtesting.replay import replay_readings
from worker.monitoring.backtesting.scheduled_retraining import RetrainingSchedule, ScheduledRetraining
from worker.monitoring.backtesting.trace import BacktestTrace, ReplayBatch, collect_trace
from worker.monitoring.model import Model
from worker.readings import DAY, TimeRange
from worker.services.backtest_targets import BacktestTarget
from worker.services.events import ProgressCallback
from worker.settings import Settings

MAX_LISTED_SENSORS = 10
COMPARED_BUDGETS = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
MAX_AUTOMATIC_COMPARISON_ROWS = 10_000  # each compared budget is one more replay

type BatchObserver = Callable[[BacktestTarget, Iterator[ReplayBatch]], Iterable[ReplayBatch]]


class ReplayOptions(msgspec.Struct, frozen=True):
    """Durations are in microseconds."""

    lead_time: int  # an alert sent this long before a known fault catches it
    retraining_interval: int | None
    compare_budgets: bool | None  # None compares them only for a small input without retraining


class AssetBacktest(msgspec.Struct, frozen=True, eq=False):
    """The result for one asset. `models` are those that scored, by version; if none, the notes give the reason."""

    target: BacktestTarget
    models: Mapping[int, Model]
    trace: BacktestTrace
    summary: BacktestSummary
    period: TimeRange | None  # of the whole fleet


def run_backtest(
    targets: Sequence[BacktestTarget],
    settings: Settings,
    options: ReplayOptions,
    observe_batches: BatchObserver,
    on_event: ProgressCallback,
) -> Iterator[AssetBacktest]:
    """Score and evaluate the targets one at a time, yielding each result.

    `observe_batches` must pass on every batch; it is the only access to the full scores and alerts, which are not kept.
    Raises InvalidInputError if no target has a model. In a fleet, that is after the last result.
    """
    if options.compare_budgets is None:
        is_small = sum(target.estimate_row_count() for target in targets) <= MAX_AUTOMATIC_COMPARISON_ROWS
        options = replace(options, compare_budgets=is_small and not options.retraining_interval)
    period = _find_fleet_period(targets) if len(targets) > 1 else None
    has_any_model = False
    for target in targets:
        model: Model | None
        try:
            if target.first_reading is None:
                raise InvalidInputError(f"{target.asset} has no reading to score.")
            model = target.prepare_model(settings, on_event)
            notes = _check_sensors(target, model)
            has_any_model = True
        except InvalidInputError as error:
            if len(targets) == 1:
                raise
            model = None
            notes = [str(error)]
        retraining = _create_retraining(target, model, settings, options)
        end_time = period.last if period else None
        batches = replay_readings(
            model, target.asset, target.iter_chunks(), settings.alerting, retraining=retraining, end_time=end_time
        )
        trace = collect_trace(observe_batches(target, batches))
        if model and (overlap_count := target.count_training_overlap(model, trace.times)):
            notes.append(
                f"{overlap_count:,} readings of {target.asset} are in the training range, "
                "so they look healthier than new ones."
            )
        summary = evaluate_backtest(target.asset, model, trace, target.known_faults, options.lead_time, period)
        summary = replace(summary, notes=notes, retraining_runs=retraining.runs if retraining else None)
        if model and summary.metrics and options.compare_budgets:
            compared_metrics = _compare_budgets(target, model, summary.metrics, settings, options)
            summary = replace(summary, metrics_by_budget=compared_metrics)
        initial_models = {model.version: model} if model else {}
        yield AssetBacktest(target, retraining.models if retraining else initial_models, trace, summary, period)
    if not has_any_model:
        raise InvalidInputError("no asset has a model to score with, for the reasons above")


def _find_fleet_period(targets: Sequence[BacktestTarget]) -> TimeRange | None:
    periods = [period for target in targets if (period := target.find_period())]
    if not periods:
        return None
    return TimeRange(min(period.start for period in periods), max(period.end for period in periods))


def _create_retraining(
    target: BacktestTarget, model: Model | None, settings: Settings, options: ReplayOptions, budget: float | None = None
) -> ScheduledRetraining | None:
    if not (model and options.retraining_interval):
        return None
    schedule = RetrainingSchedule(
        interval=options.retraining_interval,
        history_duration=int(settings.retraining.days * DAY),
        max_drift=settings.retraining.max_drift,
        limits=read_tag_table(settings.inputs.tags).get_sensor_limits(target.asset),
    )
    return ScheduledRetraining(model, target.asset, schedule, budget)


def _compare_budgets(
    target: BacktestTarget, model: Model, model_metrics: AlarmMetrics, settings: Settings, options: ReplayOptions
) -> list[AlarmMetrics]:
    """Replay under each other budget: the scorer's state depends on its alarms, so scores cannot be reused."""
    metrics = [model_metrics]
    for budget in set(COMPARED_BUDGETS) - {model_metrics.budget}:
        retraining = _create_retraining(target, model, settings, options, budget)
        batches = replay_readings(
            model, target.asset, target.iter_chunks(), settings.alerting, budget=budget, retraining=retraining
        )
        metrics.append(evaluate_budget(budget, collect_trace(batches), target.known_faults, options.lead_time))
    return sorted(metrics, key=lambda budget_metrics: budget_metrics.budget)


def _check_sensors(target: BacktestTarget, model: Model) -> list[str]:
    """Return a note if the readings lack some of the model's sensors. Raises InvalidInputError if they lack all."""
    missing_sensors = target.find_missing_sensors(model)
    if not missing_sensors:
        return []
    if len(missing_sensors) == len(model.sensors):
        raise InvalidInputError(
            f"{target.asset}'s history has sensors such as {missing_sensors[0]!r}, but its readings have none of them: "
            "name the columns alike, or join them in a tag table"
        )
    return [f"{target.asset}'s readings lack {', '.join(missing_sensors[:MAX_LISTED_SENSORS])}, which the model knows."]
