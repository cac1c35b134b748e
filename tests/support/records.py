"""Builders for scores, alerts and commands at fixed times, and shortcuts to write and read them in the store."""

import msgspec
import numpy as np

from worker.monitoring.backtesting.simulation import START
from worker.monitoring.messages import ANOMALOUS, OUTCOMES, Alert, Command, Scores, SensorContribution
from worker.monitoring.score_batches import ScoreBatch
from worker.readings import to_datetime
from worker.store import blocks, recording


def make_scores(readings, outcome="normal", model=None):
    """Return Scores proportional to the first sensor. `outcome` is one name, or a list with a name for each row."""
    row_count = len(readings)
    outcome_names = [outcome] * row_count if isinstance(outcome, str) else outcome
    outcome_codes = np.array([OUTCOMES.index(name) for name in outcome_names], np.uint8)
    score = np.where(outcome_codes <= ANOMALOUS, readings.values[:, 0] / 2000, np.nan)
    zeros = np.zeros(row_count, np.uint8)
    return Scores(readings, model, (), outcome_codes, score, score * 3, zeros, zeros.astype(bool), zeros, None)


def make_alert(event="raised", id="e1", asset="pump", started=START, time=START, **fields):
    alert = Alert(
        id=id,
        event=event,
        kind="process",
        asset=asset,
        started=to_datetime(started),
        time=to_datetime(time),
        score=2.0,
        incdgof=5.0,
        tier="weak",
        model=1,
        summary="flow is low",
        sensors=(SensorContribution("flow", 1.0, 2.0, 0.9, 3.0, "weak"),),
    )
    return msgspec.structs.replace(alert, **fields)


def make_command(action, asset="pump", time=START, **fields):
    return Command(id=f"{action}-{time}", action=action, asset=asset, by="operator", time=to_datetime(time), **fields)


def make_chunks(*score_batches):
    return [chunk for scores in score_batches for chunk in blocks.encode_chunks(ScoreBatch.from_scores(scores))]


def write_records(engine, scores=(), alerts=(), now=None):
    """Store `scores` and `alerts` as the recorder does, with the arrival time `now`."""
    batch = recording.prepare_batch(make_chunks(*scores), alerts)
    assert recording.write_batch(engine, batch, "recorder", {}, now)


def select_rows(engine, table, **column_values):
    """Return the rows of `table` with these column values, in primary key order."""
    with engine.connect() as connection:
        return connection.execute(table.select().filter_by(**column_values).order_by(*table.primary_key)).all()
