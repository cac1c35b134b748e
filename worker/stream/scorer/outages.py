"""Groups the silent assets of all workers into outages, each with one `silence` alert.

Each scorer reports its overdue assets. The database poller merges the reports in SQL, and raises and clears the alerts
through the outbox in the same transaction.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from worker.monitoring.messages import Alert
from worker.monitoring.overrides import GROUP_ASSET
from worker.readings import DAY, SECOND, get_current_timestamp
from worker.settings import Settings
from worker.store import Engine, assets, silences
from worker.store.silences import OutageRow, OverdueRow, SilenceTables
from worker.stream.stream_alerts import build_cleared_alert, build_raised_alert

MIN_GROUP_SIZE = 3  # This many assets that fall silent together get a single alert.
MAX_SUMMARY_ASSETS = 3
MAX_MEMBER_BYTES = 400_000  # A command on the alert holds the names twice, and Kafka's default limit is 1 MB.
MIN_MEMBER_BYTES = 100_000
CLEARED_SUMMARY = "at least half of the silent assets are back, suspended or moved"
# An outage stays open while members keep leaving it. Otherwise each remaining half would be raised again.
RECOVERY_PAUSE = 10 * SECOND
CONFIRMATION_INTERVAL = 60 * SECOND
MAX_CANDIDATE_AGE = 5 * CONFIRMATION_INTERVAL  # An asset that no worker has confirmed for longer joins no outage.
ROW_LIFETIME = DAY


class OverdueAsset(NamedTuple):
    watermark: int
    has_timed_out: bool
    is_time_stalled: bool


@dataclass
class SilenceReport:
    """One scorer's view of its assets."""

    max_member_bytes: int = MAX_MEMBER_BYTES
    overdue_assets: dict[str, OverdueAsset] = field(default_factory=dict)
    # The stored watermark of each asset that is back, is suspended or has an alert outside SQL.
    withdrawn_assets: dict[str, int] = field(default_factory=dict)
    stalled_assets: list[str] = field(default_factory=list)  # Their latest recorded timestamps are requested.


class SilenceSnapshot(NamedTuple):
    """The database's view of all workers' assets."""

    latest_timestamps: Mapping[str, int] = frozendict()  # They show whether an asset has moved to another partition.
    overdue_assets: Mapping[str, OverdueRow] = frozendict()
    candidate_count: int = 0  # Of the overdue assets that are in no outage.


class OutagePlan(NamedTuple):
    tables: SilenceTables
    raised_alerts: list[Alert]
    cleared_ids: list[str]


class OutageCoordinator:
    """Each scorer sets its request and reads `snapshot`. One other thread calls `refresh`."""

    def __init__(self, engine: Engine) -> None:
        self.snapshot = SilenceSnapshot()
        self._engine = engine
        self._reports: dict[str, SilenceReport] = {}
        self._stalled_assets: dict[str, list[str]] = {}

    def set_request(self, scorer_name: str, report: SilenceReport) -> None:
        self._reports[scorer_name] = report
        self._stalled_assets[scorer_name] = report.stalled_assets

    def refresh(self) -> None:
        """Merge the reports into SQL. Raises TransientError if the database is unavailable."""
        # Each report is merged once, so that a blocked scorer does not contradict its partitions' next owner.
        reports = [self._reports.pop(scorer_name) for scorer_name in list(self._reports)]
        now = get_current_timestamp()
        tables = silences.load_silence_tables(self._engine)
        if reports and plan_outages(tables, reports, now).tables != tables:
            with silences.lock_silence_tables(self._engine) as transaction:
                tables, raised_alerts, cleared_ids = plan_outages(transaction.tables, reports, now)
                cleared_alerts = [
                    build_cleared_alert(transaction.load_raised_alert(episode_id), CLEARED_SUMMARY)
                    for episode_id in cleared_ids
                ]
                transaction.save_tables(tables, cleared_alerts + raised_alerts)
        stalled_assets = list(chain.from_iterable(self._stalled_assets.copy().values()))
        self.snapshot = SilenceSnapshot(
            latest_timestamps=assets.get_latest_timestamps(self._engine, stalled_assets) if stalled_assets else {},
            overdue_assets=tables.overdue_assets,
            candidate_count=len(_select_candidates(tables.overdue_assets, now)),
        )


def plan_outages(tables: SilenceTables, reports: Sequence[SilenceReport], now: int) -> OutagePlan:
    """Return the tables after `reports` at the wall-clock timestamp `now`, and the outages to raise and to clear."""
    rows = _merge_reports(tables.overdue_assets, reports, now)
    previous_counts = Counter(row.outage for row in tables.overdue_assets.values())
    remaining_counts = Counter(row.outage for row in rows.values())
    outages = {}
    for episode_id, outage in tables.outages.items():
        remaining_count = remaining_counts[episode_id]
        changed_at = outage.changed_at if remaining_count == previous_counts[episode_id] else now
        is_recovering = remaining_count >= MIN_GROUP_SIZE and now - changed_at < RECOVERY_PAUSE
        if 2 * remaining_count > outage.member_count or is_recovering:
            outages[episode_id] = OutageRow(outage.member_count, changed_at)
    cleared_ids = [episode_id for episode_id in tables.outages if episode_id not in outages]
    rows |= {asset: row._replace(outage=None) for asset, row in rows.items() if row.outage in cleared_ids}

    candidates = _select_candidates(rows, now)
    raised_alerts = []
    if len(candidates) >= MIN_GROUP_SIZE and any(row.has_timed_out for row in candidates.values()):
        raised_alerts = list(build_outage_alerts(candidates, min(report.max_member_bytes for report in reports)))
    for alert in raised_alerts:
        outages[alert.id] = OutageRow(len(alert.assets), now)
        rows |= {asset: rows[asset]._replace(outage=alert.id) for asset in alert.assets}
    return OutagePlan(SilenceTables(rows, outages), raised_alerts, cleared_ids)


def get_max_member_bytes(settings: Settings) -> int:
    """Return the size limit of an alert's member names. `batch.size` has been lowered to the topics' message limit."""
    message_bytes = int(settings.kafka.get("batch.size", 1_000_000))
    return max(MIN_MEMBER_BYTES, min(MAX_MEMBER_BYTES, message_bytes * 2 // 5))


def build_outage_alerts(members: Mapping[str, OverdueAsset | OverdueRow], max_member_bytes: int) -> Iterator[Alert]:
    """Yield one alert that lists all `members`, or several if their names take more than `max_member_bytes`."""
    are_all_stalled = all(member.is_time_stalled for member in members.values())
    description = "send only old times" if are_all_stalled else "fell silent together"
    groups: dict[int, list[str]] = {}
    byte_count = 0
    for asset in sorted(members):
        byte_count += len(asset.encode()) + len('"",')
        groups.setdefault(byte_count // max_member_bytes, []).append(asset)
    for group in groups.values():
        examples = ", ".join(group[:MAX_SUMMARY_ASSETS]) + (", …" if len(group) > MAX_SUMMARY_ASSETS else "")
        summary = f"{len(group)} assets {description}: {examples}"
        yield build_raised_alert("silence", GROUP_ASSET, group[0], summary, tuple(group))


def _merge_reports(
    stored_rows: Mapping[str, OverdueRow], reports: Sequence[SilenceReport], now: int
) -> dict[str, OverdueRow]:
    rows = {asset: row for asset, row in stored_rows.items() if now - row.reported_at < ROW_LIFETIME}
    for report in reports:
        for asset, watermark in report.withdrawn_assets.items():
            if asset in rows and rows[asset].watermark == watermark:
                del rows[asset]
        for asset, overdue in report.overdue_assets.items():
            row = stored_rows.get(asset)
            if row is None or row.watermark != overdue.watermark:
                rows[asset] = OverdueRow(*overdue, reported_at=now, outage=None)
            else:
                reported_at = row.reported_at if now - row.reported_at < CONFIRMATION_INTERVAL else now
                rows[asset] = OverdueRow(*overdue, reported_at=reported_at, outage=row.outage)
    return rows


def _select_candidates(rows: Mapping[str, OverdueRow], now: int) -> dict[str, OverdueRow]:
    return {
        asset: row for asset, row in rows.items() if row.outage is None and now - row.reported_at < MAX_CANDIDATE_AGE
    }
