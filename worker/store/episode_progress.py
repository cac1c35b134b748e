"""The present and peak score of open process episodes, updated between alerts from the recorded scores."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import sqlalchemy as sql
from sqlalchemy import Connection

from worker.monitoring.messages import Scores
from worker.readings import to_datetime, to_timestamp
from worker.store.tables import episodes


class ScoredReading(NamedTuple):
    time: int
    score: float
    top_sensor: str


class EpisodeProgress(NamedTuple):
    """The latest and the highest-scoring of some readings in an open process episode."""

    present: ScoredReading
    peak: ScoredReading

    def merge(self, later: EpisodeProgress) -> EpisodeProgress:
        return EpisodeProgress(later.present, later.peak if later.peak.score > self.peak.score else self.peak)


def compute_progress(scores: Scores) -> EpisodeProgress | None:
    """Return the progress of the process episode that is open at the last scored row, or None if there is none."""
    if not scores.alarm.any():
        return None
    rows = np.flatnonzero(np.isfinite(scores.score) & (scores.top_sensor >= 0))
    rows = rows[rows > rows[~scores.alarm[rows]].max(initial=-1)]
    if not len(rows):
        return None
    peak_row = rows[scores.score[rows].argmax()]
    return EpisodeProgress(_get_scored_reading(scores, rows[-1]), _get_scored_reading(scores, peak_row))


def update_open_episodes(connection: Connection, progress_by_asset: Mapping[str, EpisodeProgress]) -> None:
    """Advance the `present_*` and `peak_*` columns of each asset's open process episode.

    Scores and alerts are recorded in no fixed order, so a score may reach an episode that has already ended. Its
    `cleared` alert then overwrites these columns.
    """
    if not progress_by_asset:
        return
    query = (
        sql.select(*episodes.c["id", "asset", "started", "present_at", "peak_score"])
        .where(episodes.c.ended.is_(None), episodes.c.kind == "process")
        .where(episodes.c.asset.in_(progress_by_asset))
        .with_for_update(skip_locked=True)  # waiting for another recorder could deadlock
    )
    present_rows = []
    peak_rows = []
    for episode in connection.execute(query):
        present, peak = progress_by_asset[episode.asset]
        if present.time >= to_timestamp(episode.present_at or episode.started):
            present_rows.append(_build_parameters(episode.id, "present", present))
        if peak.time >= to_timestamp(episode.started) and peak.score > (episode.peak_score or 0):
            peak_rows.append(_build_parameters(episode.id, "peak", peak))
    for rows in filter(None, (present_rows, peak_rows)):
        connection.execute(episodes.update().where(episodes.c.id == sql.bindparam("episode_id")), rows)


def _get_scored_reading(scores: Scores, row: int) -> ScoredReading:
    top_sensor = scores.sensors[scores.top_sensor[row]]
    return ScoredReading(int(scores.readings.times[row]), float(scores.score[row]), top_sensor)


def _build_parameters(episode_id: str, phase: str, reading: ScoredReading) -> dict[str, Any]:
    return {
        "episode_id": episode_id,
        f"{phase}_at": to_datetime(reading.time),
        f"{phase}_score": reading.score,
        f"{phase}_sensor": reading.top_sensor,
    }
