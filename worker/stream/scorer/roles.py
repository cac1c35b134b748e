"""A worker runs two scorers: one on the sensor topics, and one on what the first repartitions by asset."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from confluent_kafka import Message

from worker.inputs.decoding.decoder import DecodedBatch
from worker.settings import Settings
from worker.stream.scorer import repartition
from worker.stream.scorer.source_tracker import DisconnectedAssets, SourceTracker


@dataclass(frozen=True)
class ScorerRole:
    name: str  # Part of the consumer group, the transactional id and the metric labels, so it must not change.
    topics: list[str]
    decode_messages: Callable[[str, list[Message]], DecodedBatch]
    reads_sensor_topics: bool
    fetch_disconnected_assets: Callable[[], DisconnectedAssets] = DisconnectedAssets

    @property
    def is_partitioned_by_key(self) -> bool:
        """Whether a key keeps an asset on one worker. The assignor does not co-partition several topics."""
        return len(self.topics) == 1 and not self.topics[0].startswith("^")


def build_scorer_roles(settings: Settings) -> tuple[ScorerRole, ScorerRole]:
    """Return the role for the sensor topics, and the role for the by-asset topic."""
    tracker = SourceTracker(settings)
    by_asset_topic = settings.get_topic_name("by_asset")
    create_role = partial(ScorerRole, fetch_disconnected_assets=tracker.fetch_disconnected_assets)
    return (
        create_role("scorer", settings.inputs.consumed_topics, tracker.decode_messages, reads_sensor_topics=True),
        create_role("by-asset", [by_asset_topic], repartition.decode_messages, reads_sensor_topics=False),
    )
