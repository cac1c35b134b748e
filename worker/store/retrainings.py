"""The `retrainings` table: the outcome of each asset's last retraining."""

from sqlalchemy import Engine

from worker.readings import get_current_timestamp, to_datetime
from worker.store.database import begin_transaction, create_upsert
from worker.store.tables import retrainings


def save_retraining_outcome(engine: Engine, asset: str, result: str, version: int | None, reason: str) -> None:
    """Replace the outcome of `asset`, at the current time."""
    values = {"time": to_datetime(get_current_timestamp()), "result": result, "version": version, "reason": reason}
    with begin_transaction(engine) as connection:
        insert = create_upsert(connection, retrainings).values(asset=asset, **values)
        connection.execute(insert.on_conflict_do_update(index_elements=["asset"], set_=values))
