"""Create the initial schema."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

TIMESTAMP = sa.DateTime(timezone=True)
SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "actions",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("asset", sa.Text(), nullable=False),
        sa.Column("episode", sa.Text()),
        sa.Column("who", sa.Text(), nullable=False),
        sa.Column("time", TIMESTAMP, nullable=False),
        sa.Column("summary", sa.Text(), nullable=False),
        sa.Column("command", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("actions_by_episode", "actions", ["episode"])
    op.create_table(
        "assets",
        sa.Column("asset", sa.Text(), nullable=False),
        sa.Column("latest", sa.BigInteger()),
        sa.Column("arrived", sa.BigInteger(), nullable=False),
        sa.Column("outcome", sa.SmallInteger(), nullable=False),
        sa.Column("score", sa.Double()),
        sa.Column("tier", sa.SmallInteger(), nullable=False),
        sa.Column("model", sa.Integer()),
        sa.PrimaryKeyConstraint("asset"),
    )
    op.create_table(
        "audits",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("asset", sa.Text(), nullable=False),
        sa.Column("started", TIMESTAMP, nullable=False),
        sa.Column("ended", TIMESTAMP, nullable=False),
        sa.Column("revision", sa.Integer(), nullable=False),
        sa.Column("latest", sa.Boolean(), nullable=False),
        sa.Column("audited_at", TIMESTAMP, nullable=False),
        sa.Column("model", sa.Integer()),
        sa.Column("readings", sa.Integer(), nullable=False),
        sa.Column("audited", sa.Integer(), nullable=False),
        sa.Column("late", sa.Integer(), nullable=False),
        sa.Column("clusters", sa.Integer(), nullable=False),
        sa.Column("candidates", sa.Integer(), nullable=False),
        sa.Column("threshold", sa.Double()),
        sa.Column("findings", sa.Integer(), nullable=False),
        sa.Column("missed", sa.Integer(), nullable=False),
        sa.Column("tier", sa.Text()),
        sa.Column("drift", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("audits_by_window", "audits", ["asset", "started", "revision"], unique=True)
    op.create_index("audits_by_end", "audits", ["asset", "ended"])
    op.create_table(
        "blocks",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("asset", sa.Text(), nullable=False),
        sa.Column("started", sa.BigInteger(), nullable=False),
        sa.Column("ended", sa.BigInteger(), nullable=False),
        sa.Column("earliest", sa.BigInteger(), nullable=False),
        sa.Column("latest", sa.BigInteger(), nullable=False),
        sa.Column("readings", sa.Integer(), nullable=False),
        sa.Column("peak", sa.Double()),
        sa.Column("sensors", sa.LargeBinary(), nullable=False),
        sa.Column("records", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("blocks_by_window", "blocks", ["asset", "started"])
    op.create_table(
        "episodes",
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("asset", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("started", TIMESTAMP, nullable=False),
        sa.Column("ended", TIMESTAMP),
        sa.Column("tier", sa.Text()),
        sa.Column("score", sa.Double()),
        sa.Column("incdgof", sa.Double()),
        sa.Column("model", sa.Integer()),
        sa.Column("summary", sa.Text(), nullable=False),
        sa.Column("ending", sa.Text()),
        sa.Column("top_sensor", sa.Text()),
        sa.Column("sensors", sa.JSON(), nullable=False),
        sa.Column("assets", sa.JSON(), nullable=False),
        sa.Column("muted", sa.Text()),
        sa.Column("acknowledged_by", sa.Text()),
        sa.Column("acknowledged_at", TIMESTAMP),
        sa.Column("label", sa.Text()),
        sa.Column("labelled_by", sa.Text()),
        sa.Column("labelled_at", TIMESTAMP),
        sa.Column("audit", sa.Text()),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("episodes_by_asset", "episodes", ["asset", "started"])
    op.create_index("episodes_by_audit", "episodes", ["kind", "audit"])
    op.create_index("episodes_by_time", "episodes", ["started"])
    op.create_index(
        "episodes_open",
        "episodes",
        ["asset"],
        sqlite_where=sa.text("ended IS NULL"),
        postgresql_where=sa.text("ended IS NULL"),
    )
    op.create_table(
        "models",
        sa.Column("asset", sa.Text(), nullable=False),
        sa.Column("version", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("fleet", sa.Text()),
        sa.Column("trained_at", TIMESTAMP, nullable=False),
        sa.Column("trained_by", sa.Text()),
        sa.Column("promoted_at", TIMESTAMP),
        sa.Column("promoted_by", sa.Text()),
        sa.Column("approved_by", sa.Text()),
        sa.Column("replaces", sa.Integer()),
        sa.Column("started", TIMESTAMP, nullable=False),
        sa.Column("ended", TIMESTAMP, nullable=False),
        sa.Column("step", sa.BigInteger(), nullable=False),
        sa.Column("threshold", sa.Double(), nullable=False),
        sa.Column("sensors", sa.JSON(), nullable=False),
        sa.Column("gates", sa.JSON(), nullable=False),
        sa.Column("anchor", sa.Integer()),
        sa.Column("basis", sa.Text()),
        sa.Column("seen", TIMESTAMP),
        sa.Column("checksum", sa.Text(), nullable=False),
        sa.Column("meta", sa.JSON(), nullable=False),
        sa.Column("arrays", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("asset", "version"),
    )
    op.create_index(
        "models_in_use",
        "models",
        ["asset"],
        unique=True,
        sqlite_where=sa.text("status = 'in use'"),
        postgresql_where=sa.text("status = 'in use'"),
    )
    op.create_table(
        "offsets",
        sa.Column("consumer", sa.Text(), nullable=False),
        sa.Column("topic", sa.Text(), nullable=False),
        sa.Column("partition", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("position", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("consumer", "topic", "partition"),
    )
    op.create_table(
        "outbox",
        sa.Column("id", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("episode", sa.Text(), nullable=False),
        sa.Column("event", sa.Text(), nullable=False),
        sa.Column("alert", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("outbox_once", "outbox", ["episode", "event"], unique=True)
    op.create_table(
        "windows",
        sa.Column("asset", sa.Text(), nullable=False),
        sa.Column("started", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("ended", sa.BigInteger(), autoincrement=False, nullable=False),
        sa.Column("readings", sa.BigInteger(), nullable=False),
        sa.Column("arrived", sa.BigInteger(), nullable=False),
        sa.Column("expected", sa.BigInteger(), nullable=False),
        sa.Column("due", sa.Boolean(), nullable=False),
        sa.Column("audit", sa.BigInteger()),
        sa.Column("owner", sa.Text()),
        sa.Column("leased_until", sa.BigInteger(), server_default=sa.text("0"), nullable=False),
        sa.Column("fence", sa.Integer(), server_default=sa.text("0"), nullable=False),
        sa.PrimaryKeyConstraint("asset", "started", "ended"),
    )
    op.create_index(
        "windows_due", "windows", ["ended"], sqlite_where=sa.text("due = 1"), postgresql_where=sa.text("due")
    )
    op.create_table(
        "findings",
        sa.Column("id", SERIAL, nullable=False),
        sa.Column("audit", SERIAL, nullable=False),
        sa.Column("latest", sa.Boolean(), nullable=False),
        sa.Column("asset", sa.Text(), nullable=False),
        sa.Column("started", TIMESTAMP, nullable=False),
        sa.Column("ended", TIMESTAMP, nullable=False),
        sa.Column("readings", sa.Integer(), nullable=False),
        sa.Column("factor", sa.Double(), nullable=False),
        sa.Column("tier", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("summary", sa.Text(), nullable=False),
        sa.Column("top_sensor", sa.Text()),
        sa.Column("sensors", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(
            ["audit"],
            ["audits.id"],
        ),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("findings_by_asset", "findings", ["asset", "ended"])
    op.create_index("findings_by_audit", "findings", ["audit"])
    if op.get_bind().dialect.name == "postgresql":  # or it would try to compress them again
        op.execute("ALTER TABLE blocks ALTER records SET STORAGE EXTERNAL")
        op.execute("ALTER TABLE models ALTER arrays SET STORAGE EXTERNAL")
