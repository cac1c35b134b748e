"""Record the course of each episode and every sensor that it blamed."""

import sqlalchemy as sa
from alembic import op

from worker.store.column_types import EscapedText

revision = "0002"
down_revision = "0001"

TIMESTAMP = sa.DateTime(timezone=True)


def upgrade() -> None:
    _add_episode_history()
    _create_episode_sensors()
    _create_outage_tables()
    _add_model_storage()
    _add_retraining_holds()
    _create_retrainings()
    _add_listing_support()
    _fence_previous_release()


def _fence_previous_release() -> None:
    """Leave read-only views under the old names, so that a running worker of 0.1.0 retries until it is replaced.

    Its recorder would skip the messages of an upgraded scorer, and its auditor would store empty audits of new blocks.
    """
    for old_name, new_name in (("offsets", "recorder_offsets"), ("windows", "audit_windows")):
        op.rename_table(old_name, new_name)
        # PostgreSQL would pass writes through a view of a single table.
        op.execute(f"CREATE VIEW {old_name} AS SELECT {new_name}.* FROM {new_name} CROSS JOIN (SELECT 1) AS one")


def _add_episode_history() -> None:
    for phase in ("onset", "peak", "present"):
        op.add_column("episodes", sa.Column(f"{phase}_at", TIMESTAMP))
        op.add_column("episodes", sa.Column(f"{phase}_score", sa.Double()))
        op.add_column("episodes", sa.Column(f"{phase}_sensor", sa.Text()))
    op.add_column("episodes", sa.Column("continued_by", sa.Text()))
    op.add_column("episodes", sa.Column("history", sa.JSON()))
    op.add_column("episodes", sa.Column("similar_episodes", sa.JSON(), nullable=False, server_default="[]"))
    # Revision 0001 kept only an episode's last alert, without its time.
    op.execute(
        "UPDATE episodes SET peak_score = score, peak_sensor = top_sensor, "
        "present_score = score, present_sensor = top_sensor"
    )


def _create_episode_sensors() -> None:
    episode_sensors = op.create_table(
        "episode_sensors",
        sa.Column("episode", sa.Text(), nullable=False),
        sa.Column("sensor", EscapedText(), nullable=False),
        sa.Column("first_at", TIMESTAMP),
        sa.Column("last_at", TIMESTAMP),
        sa.Column("peak_at", TIMESTAMP),
        sa.Column("value", sa.Double()),
        sa.Column("expected", sa.Double()),
        sa.Column("share", sa.Double()),
        sa.Column("factor", sa.Double()),
        sa.Column("tier", sa.Text()),
        sa.Column("drift_offset", sa.Double()),
        sa.Column("drift_rate", sa.Double()),
        sa.Column("days_to_limit", sa.Double()),
        sa.Column("accepted_at", TIMESTAMP),
        sa.PrimaryKeyConstraint("episode", "sensor"),
    )
    episodes = sa.table("episodes", sa.column("id"), sa.column("sensors", sa.JSON()))
    rows = {
        (episode_id, sensor["name"]): {
            "episode": episode_id,
            "sensor": sensor["name"],
            **{name: sensor[name] for name in ("value", "expected", "share", "factor", "tier")},
        }
        for episode_id, sensors in op.get_bind().execute(episodes.select())
        for sensor in sensors
    }
    op.bulk_insert(episode_sensors, list(rows.values()))


def _create_retrainings() -> None:
    op.create_table(
        "retrainings",
        sa.Column("asset", sa.Text(), nullable=False),
        sa.Column("time", TIMESTAMP, nullable=False),
        sa.Column("result", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer()),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("asset"),
    )


def _add_listing_support() -> None:
    op.add_column("assets", sa.Column("second_latest", sa.BigInteger()))
    op.add_column("assets", sa.Column("third_latest", sa.BigInteger()))
    op.create_index("audits_by_time", "audits", ["started"])
    op.create_index("findings_by_time", "findings", ["started"])


def _create_outage_tables() -> None:
    op.create_table(
        "overdue_assets",
        sa.Column("asset", sa.Text(), primary_key=True),
        sa.Column("watermark", sa.BigInteger(), nullable=False),
        sa.Column("has_timed_out", sa.Boolean(), nullable=False),
        sa.Column("is_time_stalled", sa.Boolean(), nullable=False),
        sa.Column("reported_at", sa.BigInteger(), nullable=False),
        sa.Column("outage", sa.Text()),
    )
    op.create_table(
        "outages",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("member_count", sa.Integer(), nullable=False),
        sa.Column("changed_at", sa.BigInteger(), nullable=False),
    )


def _add_model_storage() -> None:
    op.create_table(
        "model_references",
        sa.Column("digest", sa.Text(), primary_key=True),
        sa.Column("arrays", sa.LargeBinary(), nullable=False),
    )
    op.add_column("models", sa.Column("reference_digest", sa.Text()))
    op.add_column("models", sa.Column("pruned_at", TIMESTAMP))
    if op.get_bind().dialect.name == "postgresql":  # or it would try to compress them again
        op.execute("ALTER TABLE model_references ALTER arrays SET STORAGE EXTERNAL")


def _add_retraining_holds() -> None:
    op.add_column("models", sa.Column("rolled_back_from", sa.Integer()))
    op.add_column("models", sa.Column("accepted_offsets", sa.JSON(), nullable=False, server_default="{}"))
    op.execute(
        "UPDATE models SET rolled_back_from = (SELECT max(rejected.version) FROM models AS rejected "
        "WHERE rejected.asset = models.asset AND rejected.status = 'rolled back' "
        "AND rejected.replaces = models.version) WHERE status = 'in use'"
    )
