"""Takes the scorer's partitions from assigned, to restored, to active once their models have loaded."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future

from confluent_kafka import Message

from worker.stream.kafka.consumer import count_messages_before
from worker.stream.scorer.connections import ScorerConnections
from worker.stream.scorer.model_cache import ModelRequest
from worker.stream.scorer.partition_state import PartitionState
from worker.stream.scorer.resources import ScorerResources

type ScorerBatch = list[tuple[PartitionState, list[Message]]]

PAUSE_FILL_RATIO = 2  # A partition is paused while its buffer is this full.


class PartitionAssignment:
    """The partitions of the scorer `scorer_name`, which admits at most `max_asset_count` assets without a model."""

    def __init__(
        self, scorer_name: str, max_asset_count: int, connections: ScorerConnections, resources: ScorerResources
    ) -> None:
        self.generation = 0  # Increases when a partition is restored, revoked or activated.
        self._scorer_name = scorer_name
        self._max_asset_count = max_asset_count
        self._consumer = connections.consumer
        self._start_restore = connections.start_restore
        self._model_cache = resources.model_cache
        self._poller = resources.poller
        self._known_states: list[PartitionState] = []
        self._restore_future: Future[list[PartitionState]] | None = None

    @property
    def restored_states(self) -> list[PartitionState]:
        """The restored partitions that are still assigned. One that was revoked and reassigned is a new object."""
        assigned_partitions = set(self._consumer.partitions.values())
        return [state for state in self._known_states if state.partition in assigned_partitions]

    @property
    def active_states(self) -> list[PartitionState]:
        """The restored partitions that wait for no model."""
        return [state for state in self.restored_states if not state.awaited_assets]

    @property
    def is_ready(self) -> bool:
        """Whether every assigned partition is active."""
        return self._consumer.has_joined and len(self.active_states) == len(self._consumer.partitions)

    def update_partitions(self) -> None:
        """Collect and start restores, and resume each partition whose models have loaded. Raises a restore's error."""
        states = self.restored_states + self._collect_restored_states()
        if states != self._known_states:
            self._known_states = states
            self.generation += 1
            self.update_model_request()
            self._poller.request_refresh()
        new_partitions = [partition for partition in self._consumer.partitions.values() if partition.offset is None]
        if new_partitions and not self._restore_future:
            self._restore_future = self._start_restore(new_partitions)
        snapshot = self._model_cache.snapshot
        for state in self.restored_states:
            if state.awaited_assets:
                state.awaited_assets = {asset for asset in state.awaited_assets if not snapshot.is_resolved(asset)}
                if not state.awaited_assets:
                    self.generation += 1
            is_enabled = not state.awaited_assets and state.partition.fill_ratio < PAUSE_FILL_RATIO
            self._consumer.set_fetching(state.partition, is_enabled)

    def select_batch(self, detect_repartition: Callable[[PartitionState], bool | None]) -> ScorerBatch:
        """Return the messages to process now. `detect_repartition` returns a state's `needs_repartition`.

        Partitions that share assets are aligned by timestamp, so that a backlog in one makes no reading late.
        """
        needs_repartition = {state: detect_repartition(state) for state in self.active_states}
        batch = {state: state.partition.pending for state in needs_repartition}
        if any(needs_repartition.values()):
            # A partition without a message so far may also share assets.
            aligned_partitions = [state.partition for state in batch if needs_repartition[state] is not False]
            limit = self._consumer.compute_alignment_limit(aligned_partitions)
            for state, messages in batch.items():
                if needs_repartition[state]:
                    batch[state] = messages[: count_messages_before(messages, limit)]
        return [(state, messages) for state, messages in batch.items() if messages]

    def admit_assets(self, assets_by_state: dict[PartitionState, set[str]]) -> set[str]:
        """Request the models of new assets, and return the assets that exceed `max_asset_count`.

        A partition whose models do not load within a short wait gets `awaited_assets`, and must not be processed.
        """
        new_assets_by_state = {state: assets - state.assets.keys() for state, assets in assets_by_state.items()}
        new_assets = set[str]().union(*new_assets_by_state.values())
        if not new_assets:
            return set()
        asset_count = sum(len(state.assets) for state in self.restored_states)
        remaining_capacity = max(0, self._max_asset_count - asset_count)
        # An asset with a model is always admitted, so that a flood of unknown names cannot exclude it.
        snapshot = self._model_cache.snapshot
        assets_without_model = sorted(asset for asset in new_assets if not snapshot.has_model(asset))
        rejected_assets = set(assets_without_model[remaining_capacity:])
        if admitted_assets := new_assets - rejected_assets:
            self._model_cache.extend_request(self._scorer_name, admitted_assets)
            if not snapshot.models.keys() >= admitted_assets:
                self._poller.wait_for_refresh()
                snapshot = self._model_cache.snapshot
        for state, assets in new_assets_by_state.items():
            state.awaited_assets = {asset for asset in assets - rejected_assets if not snapshot.is_resolved(asset)}
        return rejected_assets

    def update_model_request(self) -> None:
        """Request the models of the restored partitions' assets, and once all are restored, release the others."""
        states = self.restored_states
        assets = frozenset(asset for state in states for asset in (*state.assets, *state.awaited_assets))
        if not self._consumer.has_joined or len(states) < len(self._consumer.partitions):
            # After an aborted transaction, the restore finds the same assets again.
            self._model_cache.extend_request(self._scorer_name, assets)
            return
        partition_counts = Counter(state.partition.topic for state in states)
        holds_all_partitions = bool(states) and all(
            partition_counts[state.partition.topic] == state.topic_partition_count for state in states
        )
        self._model_cache.set_request(self._scorer_name, ModelRequest(assets, holds_all_partitions))

    def _collect_restored_states(self) -> list[PartitionState]:
        if not (self._restore_future and self._restore_future.done()):
            return []
        states = self._restore_future.result()
        self._restore_future = None
        for state in states:
            state.partition.offset = state.start_offset
            state.awaited_assets = set(state.assets)
        return states
