"""The models of this worker's assets, published to the scorers as immutable snapshots."""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import islice

from worker.monitoring.model import Model
from worker.monitoring.scoring.packed_model import get_packed_model
from worker.readings import SECOND
from worker.store import Engine, model_queries, models
from worker.stream import metrics

MAX_LOADS_PER_REFRESH = 250  # A model that a partition waits for must not queue behind a thousand others.


@dataclass(frozen=True)
class ModelSnapshot:
    """The cache's content at one moment."""

    versions_in_use: frozendict[str, int] | None = None  # Of every asset in the database. None until the first query.
    models: frozendict[str, Model | None] = field(default_factory=frozendict)  # None if no version can be loaded.
    generation: int = 0  # Increases when models are loaded.

    def has_model(self, asset: str) -> bool:
        """Return whether the database has a model in use for `asset`, loaded or not."""
        return self.versions_in_use is not None and asset in self.versions_in_use

    def is_resolved(self, asset: str) -> bool:
        """Return whether the asset's model is loaded, or the database has confirmed that it has none."""
        return asset in self.models or (self.versions_in_use is not None and asset not in self.versions_in_use)


@dataclass(frozen=True)
class ModelRequest:
    """The assets of one scorer, and whether that scorer is assigned every partition of its topics."""

    assets: frozenset[str] = frozenset()
    holds_all_partitions: bool = False


class ModelCache:
    """Each scorer in `scorer_names` sets its request and reads `snapshot`. One other thread calls `refresh`.

    If the worker holds every partition, the models of up to `capacity` assets are loaded before they are requested.
    """

    def __init__(self, engine: Engine, capacity: int, scorer_names: Iterable[str]) -> None:
        self.snapshot = ModelSnapshot()
        self._engine = engine
        self._capacity = capacity
        # The keys never change and each value has one writer, so no lock is needed.
        self._requests = dict.fromkeys(scorer_names, ModelRequest())
        # The version in use at each load. It differs from the model's if that version is corrupt.
        self._attempted_versions: dict[str, int] = {}
        self._refreshed_inputs: tuple[object, ...] = ()  # What `_outdated_assets` was computed from.
        self._outdated_assets: list[str] = []
        self._oldest_training_seconds: float | None = None

    @property
    def holds_all_partitions(self) -> bool:
        """Whether every asset is this worker's."""
        return all(request.holds_all_partitions for request in self._requests.values())

    @property
    def requested_assets(self) -> frozenset[str]:
        return frozenset[str]().union(*(request.assets for request in self._requests.values()))

    def set_request(self, scorer_name: str, request: ModelRequest) -> None:
        """Replace the scorer's request. The next refresh evicts the models that are no longer needed."""
        if request != self._requests[scorer_name]:  # An equal one would have to be compared again by each refresh.
            self._requests[scorer_name] = request

    def extend_request(self, scorer_name: str, assets: Iterable[str]) -> None:
        request = self._requests[scorer_name]
        self._requests[scorer_name] = replace(request, assets=request.assets.union(assets))

    def refresh(self) -> bool:
        """Evict unneeded models, and load up to MAX_LOADS_PER_REFRESH. Returns whether more remain to be loaded.

        Raises TransientError if the database is unavailable. The models that are loaded then stay in `snapshot`.
        """
        listing = model_queries.get_versions_listing(self._engine)
        inputs = (listing, *self._requests.values())
        if inputs != self._refreshed_inputs:
            self._select_models()
            self._refreshed_inputs = inputs
        if assets := self._outdated_assets[:MAX_LOADS_PER_REFRESH]:
            self._load_models(assets)
            del self._outdated_assets[: len(assets)]
        metrics.MODEL_AGE.set(time.time() - self._oldest_training_seconds if self._oldest_training_seconds else 0)
        return bool(self._outdated_assets)

    def _select_models(self) -> None:
        """Evict the models that are not needed, and list the assets whose models must be loaded."""
        versions = frozendict(models.get_versions_in_use(self._engine))
        needed_assets = self._list_needed_assets(versions)
        loaded_models = dict(self.snapshot.models)
        for asset in loaded_models.keys() - set(needed_assets):
            del loaded_models[asset]
            del self._attempted_versions[asset]
        self._publish_snapshot(ModelSnapshot(versions, frozendict(loaded_models), self.snapshot.generation))
        self._outdated_assets = [
            asset for asset in needed_assets if self._attempted_versions.get(asset) != versions[asset]
        ]

    def _load_models(self, assets: list[str]) -> None:
        versions = self.snapshot.versions_in_use
        assert versions is not None
        loaded_models = models.load_scoring_models(self._engine, assets)
        for model in filter(None, loaded_models.values()):
            get_packed_model(model, None)  # Otherwise the scorer would pack a whole fleet in its first batch.
        self._attempted_versions |= {asset: versions[asset] for asset in assets}
        self._publish_snapshot(
            ModelSnapshot(versions, self.snapshot.models | loaded_models, self.snapshot.generation + 1)
        )

    def _publish_snapshot(self, snapshot: ModelSnapshot) -> None:
        self.snapshot = snapshot
        training_times = [model.trained_at / SECOND for model in snapshot.models.values() if model]
        metrics.MODELS.set(len(training_times))
        self._oldest_training_seconds = min(training_times, default=None)

    def _list_needed_assets(self, versions: frozendict[str, int]) -> list[str]:
        """Return the assets whose models belong in memory, the requested ones first."""
        requested_assets = self.requested_assets
        needed_assets = [asset for asset in requested_assets if asset in versions]
        if self.holds_all_partitions:
            needed_assets += [asset for asset in islice(versions, self._capacity) if asset not in requested_assets]
        return needed_assets
