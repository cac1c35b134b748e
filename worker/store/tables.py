"""The schema. A change here needs a revision in migrations/.

The tables that users query store times as SQL timestamps. The internal tables store microseconds since the Unix epoch.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    SmallInteger,
    Table,
    Text,
    text,
)

from worker.store.column_types import EscapedText, Serial, UtcDateTime

SCHEMA_REVISION = "0002"
metadata = MetaData()

models = Table(
    "models",
    metadata,
    Column("asset", EscapedText, primary_key=True),
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("status", Text, nullable=False),  # in use, held, replaced, rolled back
    Column("origin", Text, nullable=False),  # train, retrain, import
    Column("fleet", EscapedText),  # the pattern of the assets that share its reference
    Column("trained_at", UtcDateTime, nullable=False),
    Column("trained_by", EscapedText),
    Column("promoted_at", UtcDateTime),
    Column("promoted_by", EscapedText),
    Column("approved_by", EscapedText),  # null if it was promoted automatically
    Column("replaces", Integer),  # the version that was in use before it
    Column("started", UtcDateTime, nullable=False),
    Column("ended", UtcDateTime, nullable=False),
    Column("step", BigInteger, nullable=False),
    Column("threshold", Double, nullable=False),
    Column("sensors", JSON, nullable=False),
    Column("gates", JSON, nullable=False),
    Column("anchor", Integer),  # the approved version that its drift was measured from
    Column("basis", Text),  # SHA-256 of the labels, overrides and settings used by retraining
    Column("seen", UtcDateTime),  # event time of the asset's newest reading at retraining
    Column("checksum", Text, nullable=False),
    Column("meta", JSON, nullable=False),
    Column("arrays", LargeBinary, nullable=False),
    Column("reference_digest", Text),  # in `model_references`; null if `arrays` is uncompressed and holds the reference
    Column("pruned_at", UtcDateTime),  # when retention deleted its arrays
    Column("rolled_back_from", Integer),  # set by a rollback to it, until the next promotion
    Column("accepted_offsets", JSON, nullable=False, server_default="{}"),  # by sensor, from the version it replaces
    Index(
        "models_in_use",
        "asset",
        unique=True,
        sqlite_where=text("status = 'in use'"),
        postgresql_where=text("status = 'in use'"),
    ),
)

retrainings = Table(
    "retrainings",
    metadata,
    Column("asset", EscapedText, primary_key=True),
    Column("time", UtcDateTime, nullable=False),
    Column("result", Text, nullable=False),  # promoted, held, skipped, failed
    Column("version", Integer),  # of the candidate, null if there was none
    Column("reason", EscapedText, nullable=False),
)

model_references = Table(
    "model_references",
    metadata,
    Column("digest", Text, primary_key=True),  # SHA-256 of the uncompressed arrays
    Column("arrays", LargeBinary, nullable=False),
)

episodes = Table(
    "episodes",
    metadata,
    Column("id", EscapedText, primary_key=True),
    Column("asset", EscapedText, nullable=False),
    Column("kind", Text, nullable=False),
    Column("started", UtcDateTime, nullable=False),
    Column("ended", UtcDateTime),  # null while it is open
    Column("tier", Text),
    Column("score", Double),
    Column("incdgof", Double),
    Column("model", Integer),
    Column("summary", EscapedText, nullable=False),
    Column("ending", EscapedText),  # the summary of the alert that cleared it
    Column("top_sensor", EscapedText),
    Column("sensors", JSON, nullable=False),
    Column("assets", JSON, nullable=False),
    Column("muted", Text),
    Column("acknowledged_by", EscapedText),
    Column("acknowledged_at", UtcDateTime),
    Column("label", Text),
    Column("labelled_by", EscapedText),
    Column("labelled_at", UtcDateTime),
    Column("audit", Text),  # of a process episode: confirmed, no finding, or null until it is audited
    Column("onset_at", UtcDateTime),
    Column("onset_score", Double),
    Column("onset_sensor", EscapedText),
    Column("peak_at", UtcDateTime),
    Column("peak_score", Double),
    Column("peak_sensor", EscapedText),
    Column("present_at", UtcDateTime),
    Column("present_score", Double),
    Column("present_sensor", EscapedText),
    Column("continued_by", EscapedText),  # id of the episode that took over its deviation
    Column("history", JSON(none_as_null=True)),  # of its last alert
    Column("similar_episodes", JSON, nullable=False, server_default="[]"),
    Index("episodes_by_asset", "asset", "started"),
    Index("episodes_by_time", "started"),
    Index("episodes_open", "asset", sqlite_where=text("ended IS NULL"), postgresql_where=text("ended IS NULL")),
    Index("episodes_by_audit", "kind", "audit"),
)

episode_sensors = Table(
    "episode_sensors",
    metadata,
    Column("episode", EscapedText, primary_key=True),
    Column("sensor", EscapedText, primary_key=True),
    Column("first_at", UtcDateTime),
    Column("last_at", UtcDateTime),
    Column("peak_at", UtcDateTime),  # this and the next five columns describe the sensor's own peak
    Column("value", Double),
    Column("expected", Double),
    Column("share", Double),
    Column("factor", Double),
    Column("tier", Text),
    Column("drift_offset", Double),
    Column("drift_rate", Double),
    Column("days_to_limit", Double),
    Column("accepted_at", UtcDateTime),  # event time
)

actions = Table(
    "actions",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("action", Text, nullable=False),
    Column("asset", EscapedText, nullable=False),  # a name or a pattern
    Column("episode", EscapedText),
    Column("who", EscapedText, nullable=False),
    Column("time", UtcDateTime, nullable=False),
    Column("summary", EscapedText, nullable=False),
    Column("command", JSON, nullable=False),
    Index("actions_by_episode", "episode"),
)

audits = Table(
    "audits",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("asset", EscapedText, nullable=False),
    Column("started", UtcDateTime, nullable=False),
    Column("ended", UtcDateTime, nullable=False),
    Column("revision", Integer, nullable=False),
    Column("latest", Boolean, nullable=False),
    Column("audited_at", UtcDateTime, nullable=False),
    Column("model", Integer),
    Column("readings", Integer, nullable=False),
    Column("audited", Integer, nullable=False),  # 0 means that no reading could be audited, not no findings
    Column("late", Integer, nullable=False),
    Column("clusters", Integer, nullable=False),
    Column("candidates", Integer, nullable=False),
    Column("threshold", Double),
    Column("findings", Integer, nullable=False),
    Column("missed", Integer, nullable=False),
    Column("tier", Text),  # of its worst finding
    Column("drift", JSON, nullable=False),
    Index("audits_by_window", "asset", "started", "revision", unique=True),
    Index("audits_by_end", "asset", "ended"),
    Index("audits_by_time", "started"),
)

findings = Table(
    "findings",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("audit", Serial, ForeignKey("audits.id"), nullable=False),
    Column("latest", Boolean, nullable=False),
    Column("asset", EscapedText, nullable=False),
    Column("started", UtcDateTime, nullable=False),
    Column("ended", UtcDateTime, nullable=False),
    Column("readings", Integer, nullable=False),
    Column("factor", Double, nullable=False),
    Column("tier", Text, nullable=False),
    Column("status", Text, nullable=False),  # confirmed, missed
    Column("summary", EscapedText, nullable=False),
    Column("top_sensor", EscapedText),
    Column("sensors", JSON, nullable=False),
    Index("findings_by_audit", "audit"),
    Index("findings_by_asset", "asset", "ended"),
    Index("findings_by_time", "started"),
)

assets = Table(
    "assets",
    metadata,
    Column("asset", EscapedText, primary_key=True),
    Column("latest", BigInteger),  # event time of the newest reading that was neither late, repeated nor ahead
    Column("arrived", BigInteger, nullable=False),  # this and the following columns describe the last arrival
    Column("outcome", SmallInteger, nullable=False),  # index into OUTCOMES
    Column("score", Double),
    Column("tier", SmallInteger, nullable=False),  # index into TIERS
    Column("model", Integer),
    Column("second_latest", BigInteger),  # the two event times before `latest`, which give the present rate
    Column("third_latest", BigInteger),
)

windows = Table(
    "audit_windows",
    metadata,
    Column("asset", EscapedText, primary_key=True),
    Column("started", BigInteger, primary_key=True, autoincrement=False),
    Column("ended", BigInteger, primary_key=True, autoincrement=False),
    Column("readings", BigInteger, nullable=False),
    Column("arrived", BigInteger, nullable=False),
    Column("expected", BigInteger, nullable=False),  # wall-clock time by which the next reading is expected
    Column("due", Boolean, nullable=False),  # it has readings that no audit includes
    Column("audit", BigInteger),  # id of its latest audit
    Column("owner", EscapedText),
    Column("leased_until", BigInteger, nullable=False, server_default=text("0")),
    Column("fence", Integer, nullable=False, server_default=text("0")),  # fencing token of the lease
    Index("windows_due", "ended", sqlite_where=text("due = 1"), postgresql_where=text("due")),
)

blocks = Table(
    "blocks",
    metadata,
    Column("id", Serial, primary_key=True),  # ascending in order of arrival
    Column("asset", EscapedText, nullable=False),
    Column("started", BigInteger, nullable=False),  # of its window
    Column("ended", BigInteger, nullable=False),
    Column("earliest", BigInteger, nullable=False),  # of its readings
    Column("latest", BigInteger, nullable=False),
    Column("readings", Integer, nullable=False),
    Column("peak", Double),  # the highest score, null if none was scored
    Column("sensors", LargeBinary, nullable=False),
    Column("records", LargeBinary, nullable=False),
    Index("blocks_by_window", "asset", "started"),
)

overdue_assets = Table(
    "overdue_assets",
    metadata,
    Column("asset", EscapedText, primary_key=True),
    Column("watermark", BigInteger, nullable=False),
    Column("has_timed_out", Boolean, nullable=False),
    Column("is_time_stalled", Boolean, nullable=False),
    Column("reported_at", BigInteger, nullable=False),
    Column("outage", Text),
)

outages = Table(
    "outages",
    metadata,
    Column("id", Text, primary_key=True),  # of its episode
    Column("member_count", Integer, nullable=False),
    Column("changed_at", BigInteger, nullable=False),
)

offsets = Table(
    "recorder_offsets",
    metadata,
    Column("consumer", EscapedText, primary_key=True),
    Column("topic", EscapedText, primary_key=True),
    Column("partition", Integer, primary_key=True, autoincrement=False),
    Column("position", BigInteger, nullable=False),
)

outbox = Table(
    "outbox",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("episode", EscapedText, nullable=False),
    Column("event", Text, nullable=False),
    Column("alert", JSON, nullable=False),
    Index("outbox_once", "episode", "event", unique=True),
)
