"""The current status of each asset, ranked by how bad it is now."""

from collections import Counter, defaultdict
from datetime import datetime
from operator import attrgetter
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta

from worker.monitoring.config import AlertingConfig
from worker.monitoring.messages import ANOMALOUS, OUTCOMES, TIERS
from worker.monitoring.overrides import AssetOverrides
from worker.monitoring.scoring.step import get_silence_timeout
from worker.monitoring.severity import get_badge_text, get_severity
from worker.readings import SECOND, to_datetime, to_timestamp
from worker.services.errors import NotFoundError
from worker.store import Engine
from worker.store.fleet_queries import (
    LastReading,
    OpenEpisode,
    load_approval_time,
    load_cached_overrides,
    load_fleet_snapshot,
)
from worker.store.paging import ListQuery, Page, slice_page
from worker.store.text_search import create_matcher

# From worst to best. An asset is in every state that applies to it, and is ranked by the worst.
AssetState = Literal["in alarm", "sensor trouble", "silent", "drifting", "not scored", "normal", "retired", "shelved"]
ASSET_STATES: tuple[AssetState, ...] = get_args(AssetState)
STATE_BY_SEVERITY = frozendict[str, AssetState](
    strong="in alarm",
    ordinary="in alarm",
    weak="in alarm",
    instrument="sensor trouble",
    silent="silent",
    drifting="drifting",
    unscored="not scored",
    normal="normal",
    retired="retired",
)
SLOWED_INTERVAL_COUNT = 3  # as in the scorer, a slowed asset is silent after this many of its own intervals
_RANK_BY_SEVERITY = frozendict({severity: ASSET_STATES.index(state) for severity, state in STATE_BY_SEVERITY.items()})


class AssetQuery(ListQuery, frozen=True, kw_only=True):
    state: AssetState | None = None
    order: Annotated[
        Literal["severity", "name"], Meta(description="Severity changes between requests, so page through by name.")
    ] = "severity"


class AssetCondition(msgspec.Struct, frozen=True, gc=False):
    """One reason for an asset's state. The `severity` of a process episode is the tier of the last reading."""

    severity: str
    text: str
    episode: OpenEpisode | None = None


class Shelf(msgspec.Struct, frozen=True):
    """An unexpired shelf. `sensor` is null for the whole asset."""

    sensor: str | None
    until: datetime


class AssetStatus(msgspec.Struct, frozen=True):
    """An asset's present status. `conditions` has the worst first, and is never empty."""

    asset: str
    states: list[AssetState]
    conditions: list[AssetCondition]
    score: Annotated[float | None, Meta(description="Of the last reading; null if that is unscored or stale.")]
    latest_time: Annotated[datetime | None, Meta(description="The event time of the newest reading.")]
    arrival_time: Annotated[datetime | None, Meta(description="When the last reading was recorded.")]
    silent_since: datetime | None
    model_version: int | None = msgspec.field(name="model")
    sample_interval: Annotated[float, Meta(description="The model's, in seconds; 1 without a model.")]
    budget: Annotated[float | None, Meta(description="False alarms a month; null uses the model's.")]
    suspended: Literal["maintenance", "retired"] | None
    shadow: bool
    relearning: Annotated[tuple[str | None, ...], Meta(description="Sensors; null stands for the whole asset.")]
    shelves: tuple[Shelf, ...]


class FleetPage(Page[AssetStatus], frozen=True):
    """A page of assets. `counts` is for the whole fleet, by state. `unassigned_episodes` are on a topic or a group."""

    total: Annotated[int, Meta(description="The number of assets that match.")]
    counts: dict[AssetState, int]
    unassigned_episodes: list[OpenEpisode]


class _RankedAsset(msgspec.Struct, frozen=True, gc=False):
    asset: str
    conditions: list[AssetCondition]
    states: list[AssetState]
    score: float | None
    sort_key: tuple[int, float, str]


def query_fleet(engine: Engine, alerting: AlertingConfig, now: int, query: AssetQuery) -> FleetPage:
    """Return a page of the assets that have readings or a model, at the timestamp `now`."""
    fleet = _Fleet(engine, alerting, now)
    entries = list(map(fleet.rank_asset, fleet.assets))
    counts = Counter(state for entry in entries for state in entry.states)
    if query.state:
        entries = [entry for entry in entries if query.state in entry.states]
    if query.search:
        is_match = create_matcher(query.search)
        entries = [entry for entry in entries if is_match(entry.asset)]
    entries.sort(key=attrgetter("sort_key" if query.order == "severity" else "asset"))
    page = slice_page(entries, query)
    return FleetPage(
        items=list(map(fleet.build_status, page.items)),
        next_cursor=page.next_cursor,
        total=len(entries),
        counts={state: counts[state] for state in ASSET_STATES},
        unassigned_episodes=[episode for episode in fleet.snapshot.open_episodes if episode.asset not in fleet.assets],
    )


def list_asset_statuses(engine: Engine, alerting: AlertingConfig, now: int) -> list[AssetStatus]:
    """Return the status of every asset at the timestamp `now`, in order of name."""
    fleet = _Fleet(engine, alerting, now)
    return [fleet.build_status(fleet.rank_asset(asset)) for asset in sorted(fleet.assets)]


def find_asset_status(engine: Engine, alerting: AlertingConfig, now: int, asset: str) -> AssetStatus | None:
    """Return the status of `asset` at the timestamp `now`, or None if it has neither readings nor a model."""
    fleet = _Fleet(engine, alerting, now, asset)
    return fleet.build_status(fleet.rank_asset(asset)) if fleet.assets else None


def get_asset_status(engine: Engine, alerting: AlertingConfig, now: int, asset: str) -> AssetStatus:
    """As `find_asset_status`, but raises NotFoundError for an unknown asset."""
    if status := find_asset_status(engine, alerting, now, asset):
        return status
    raise NotFoundError(f"No asset is named {asset!r}.")


def select_shelves(overrides: AssetOverrides, now: int) -> tuple[Shelf, ...]:
    return tuple(Shelf(sensor, to_datetime(until)) for sensor, until in overrides.shelves.items() if until > now)


class _Fleet:
    """Ranking is cheap, and is done for every asset. A full status is built only for those that are returned."""

    def __init__(self, engine: Engine, alerting: AlertingConfig, now: int, only_asset: str | None = None) -> None:
        self.snapshot = load_fleet_snapshot(engine, only_asset)
        self.assets = self.snapshot.last_readings.keys() | self.snapshot.models.keys()
        self._engine = engine
        self._now = now
        self._registry = load_cached_overrides(engine)
        sample_intervals = {model.sample_interval for model in self.snapshot.models.values()}
        self._silence_timeouts = {interval: get_silence_timeout(interval, alerting) for interval in sample_intervals}
        self._episodes_by_asset = defaultdict(list)
        for episode in self.snapshot.open_episodes:
            for asset in self.snapshot.group_members.get(episode.id) or [episode.asset]:
                self._episodes_by_asset[asset].append(episode)

    def rank_asset(self, asset: str) -> _RankedAsset:
        reading = self.snapshot.last_readings.get(asset)
        overrides = self._registry.get_asset_overrides(asset)
        is_stale = reading is not None and self._is_stale(reading)
        score = reading.score if reading and not is_stale else None
        conditions = [
            _describe_episode(episode, reading if score is not None else None)
            for episode in self._episodes_by_asset.get(asset, ())
            # A group's silence can stay open after this member has resumed.
            if is_stale or episode.asset == asset
        ]
        if condition := _describe_last_reading(reading, overrides, is_stale, conditions):
            conditions.append(condition)
        if len(conditions) > 1:
            conditions.sort(key=lambda condition: _RANK_BY_SEVERITY[condition.severity])
        states = list(dict.fromkeys([STATE_BY_SEVERITY[condition.severity] for condition in conditions]))
        if overrides.shelves and select_shelves(overrides, self._now):
            states.append("shelved")
        worst = conditions[0]
        # Assets without an episode stay in order of name, so that a calm fleet's page is still.
        ranking_score = 0.0
        if worst.episode:
            is_live = worst.episode.kind == "process" and score is not None
            ranking_score = (score if is_live else worst.episode.present_score) or 0.0
        sort_key = (_RANK_BY_SEVERITY[worst.severity], -ranking_score, asset)
        return _RankedAsset(asset, conditions, states, score, sort_key)

    def build_status(self, entry: _RankedAsset) -> AssetStatus:
        reading = self.snapshot.last_readings.get(entry.asset)
        model = self.snapshot.models.get(entry.asset)
        overrides = self._registry.get_asset_overrides(entry.asset)
        approval_time = load_approval_time(self._engine, entry.asset) if overrides.relearning else None
        pending_relearning = overrides.get_pending_relearning(to_timestamp(approval_time) if approval_time else None)
        return AssetStatus(
            asset=entry.asset,
            states=entry.states,
            conditions=entry.conditions,
            score=entry.score,
            latest_time=to_datetime(reading.latest_time) if reading and reading.latest_time is not None else None,
            arrival_time=to_datetime(reading.arrival_time) if reading else None,
            silent_since=self._get_silence_start(reading, entry.conditions),
            model_version=model.version if model else None,
            sample_interval=model.sample_interval / SECOND if model else 1.0,
            budget=overrides.budget,
            suspended=overrides.suspended,
            shadow=overrides.shadow,
            relearning=tuple(command.sensor for command in pending_relearning),
            shelves=select_shelves(overrides, self._now),
        )

    def _is_stale(self, reading: LastReading) -> bool:
        """A stopped scorer or recorder raises no silence episode, so the console applies the timeout too."""
        model = self.snapshot.models.get(reading.asset)
        idle_duration = self._now - reading.arrival_time
        if model is None or idle_duration <= self._silence_timeouts[model.sample_interval]:
            return False
        # One long interval is an outage. Two in a row are a lower rate.
        return idle_duration > SLOWED_INTERVAL_COUNT * min(reading.last_interval or 0, reading.previous_interval or 0)

    def _get_silence_start(self, reading: LastReading | None, conditions: list[AssetCondition]) -> datetime | None:
        silence = next((condition for condition in conditions if condition.severity == "silent"), None)
        if silence is None:
            return None
        # While messages arrive with old timestamps, only the episode tells when time stopped advancing.
        if silence.episode and not (reading and self._is_stale(reading)):
            return silence.episode.started
        return to_datetime(reading.arrival_time) if reading else None


def _describe_episode(episode: OpenEpisode, scored_reading: LastReading | None) -> AssetCondition:
    if episode.kind == "process" and scored_reading:
        tier = TIERS[scored_reading.tier] or "weak"
        return AssetCondition(tier, tier, episode)
    return AssetCondition(get_severity(episode), get_badge_text(episode), episode)


def _describe_last_reading(
    reading: LastReading | None, overrides: AssetOverrides, is_stale: bool, episode_conditions: list[AssetCondition]
) -> AssetCondition | None:
    """Return the condition that the last reading adds to `episode_conditions`, if any."""
    if overrides.suspended:
        return AssetCondition("retired" if overrides.suspended == "retired" else "unscored", overrides.suspended)
    if reading is None:
        return AssetCondition("unscored", "no readings yet")
    if is_stale:
        has_episode = any(condition.severity == "silent" for condition in episode_conditions)
        return None if has_episode else AssetCondition("silent", "silent")
    if reading.outcome > ANOMALOUS:
        return AssetCondition("unscored", f"unscored: {OUTCOMES[reading.outcome]}")
    return None if episode_conditions else AssetCondition("normal", OUTCOMES[reading.outcome])
