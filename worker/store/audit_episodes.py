"""What the scorer's episodes say about a window that is being audited."""

import sqlalchemy as sql
from sqlalchemy import Engine

from worker.readings import MAX_TIMESTAMP, TimeRange, to_datetime, to_timestamp
from worker.store.tables import episode_sensors, episodes


def get_drift_offsets(engine: Engine, asset: str, timestamp: int, model_end_time: int) -> dict[str, float]:
    """Return each sensor's offset in a drift episode that is open at `timestamp`.

    An accepted drift also counts, if the model's history, which ends at `model_end_time`, is no later.
    """
    is_open = episodes.c.ended.is_(None) | (episodes.c.ended >= to_datetime(timestamp))
    query = (
        sql.select(episode_sensors.c.sensor, episode_sensors.c.drift_offset)
        .join(episodes, episode_sensors.c.episode == episodes.c.id)
        .where(episodes.c.asset == asset, episodes.c.kind == "drift", episodes.c.started <= to_datetime(timestamp))
        .where(is_open | (episode_sensors.c.accepted_at >= to_datetime(model_end_time)))
        .where(episode_sensors.c.drift_offset.is_not(None))
        .order_by(episodes.c.started)
    )
    with engine.connect() as connection:
        return {row.sensor: row.drift_offset for row in connection.execute(query)}


def list_episode_ranges(engine: Engine, asset: str, time_range: TimeRange) -> list[tuple[TimeRange, str | None]]:
    """Return the extent of each process episode that overlaps `time_range`, and that of each drift with its sensor."""
    is_drift_sensor = (episode_sensors.c.episode == episodes.c.id) & (episodes.c.kind == "drift")
    query = (
        sql.select(episodes.c.started, episodes.c.ended, episode_sensors.c.sensor)
        .outerjoin(episode_sensors, is_drift_sensor)
        .where(episodes.c.asset == asset, episodes.c.started < to_datetime(time_range.end))
        .where((episodes.c.kind == "process") | episode_sensors.c.sensor.is_not(None))
        .where(episodes.c.ended.is_(None) | (episodes.c.ended >= to_datetime(time_range.start)))
    )
    with engine.connect() as connection:
        return [
            (TimeRange.from_inclusive(to_timestamp(started), to_timestamp(ended) if ended else MAX_TIMESTAMP), sensor)
            for started, ended, sensor in connection.execute(query)
        ]
