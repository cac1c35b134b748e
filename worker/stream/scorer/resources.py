"""What a worker's scorers share. It outlives the restart of a scorer."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from worker.store import Engine
from worker.stream.leader.outbox_reader import OutboxReader
from worker.stream.scorer.database_poller import DatabasePoller
from worker.stream.scorer.model_cache import ModelCache
from worker.stream.scorer.outages import OutageCoordinator


@dataclass
class InputProgress:
    """The progress on the sensor topics, for the scorer of the by-asset topic. Times are monotonic seconds."""

    caught_up_at: float = -math.inf  # When this worker's partitions last had no backlog.
    group_backlog_since: float | None = None  # Since when any worker's partition has had one.

    def set_group_backlog(self, since: float | None) -> None:
        self.group_backlog_since = since


class ScorerResources:
    """The scorers' caches of the database, and the poller that refreshes them. The caller starts `poller`."""

    def __init__(self, engine: Engine, model_capacity: int, scorer_names: Iterable[str]) -> None:
        self.model_cache = ModelCache(engine, model_capacity, scorer_names)
        self.outages = OutageCoordinator(engine)
        self.outbox_reader = OutboxReader(engine)
        self.input_progress = InputProgress()
        self.batch_sizes: dict[str, int] = {}  # By scorer name. A batch that timed out must not be repeated whole.
        self.poller = DatabasePoller(self._refresh_caches)

    def _refresh_caches(self) -> bool:
        has_more_models = self.model_cache.refresh()
        self.outages.refresh()
        self.outbox_reader.refresh()
        return has_more_models
