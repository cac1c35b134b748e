"""Matching of an episode's deviation pattern against those of labelled episodes."""

from itertools import product, starmap
from operator import attrgetter

from cachetools import FIFOCache
from msgspec.structs import replace

from worker.monitoring.messages import Alert, Command, DeviationPattern, SimilarEpisode

MIN_SIMILARITY = 0.78
MAX_SIMILAR_EPISODES = 3
MAX_EXAMPLES_PER_FLEET = 200
MAX_FLEET_COUNT = 100
MAX_NOTE_LENGTH = 500

type FleetExamples = FIFOCache[str, tuple[SimilarEpisode, DeviationPattern]]


class LabelledEpisodes:
    """The most recently labelled episodes of each fleet, derived from the command log."""

    def __init__(self) -> None:
        self._examples_by_fleet: FIFOCache[str, FleetExamples] = FIFOCache(MAX_FLEET_COUNT)

    def add_label(self, command: Command) -> None:
        """Store the episode of a `labelled` command, replacing any earlier label. One without a pattern is ignored."""
        episode = command.episode
        if not (command.label and episode and episode.history and (pattern := episode.history.pattern)):
            return
        example = SimilarEpisode(
            id=episode.id,
            asset=episode.asset,
            started=episode.started,
            label=command.label,
            note=command.note[:MAX_NOTE_LENGTH],
            by=command.by,
            similarity=1.0,
        )
        examples = self._examples_by_fleet.get(pattern.fleet) or FIFOCache(MAX_EXAMPLES_PER_FLEET)
        examples[episode.id] = (example, pattern)
        self._examples_by_fleet[pattern.fleet] = examples  # makes the fleet the last to be evicted

    def find_similar(self, alert: Alert) -> tuple[SimilarEpisode, ...]:
        """Return the labelled episodes that resemble the episode of `alert`, the most similar first."""
        pattern = alert.history.pattern if alert.history else None
        if not pattern or not (examples := self._examples_by_fleet.get(pattern.fleet)):
            return ()
        matches = [
            replace(example, similarity=round(similarity, 3))
            for example, example_pattern in examples.values()
            if example.id != alert.id and (similarity := compute_similarity(pattern, example_pattern)) >= MIN_SIMILARITY
        ]
        return tuple(sorted(matches, key=attrgetter("similarity", "started"), reverse=True)[:MAX_SIMILAR_EPISODES])


def compute_similarity(first: DeviationPattern, second: DeviationPattern) -> float:
    """Return the greatest cosine of a phase of `first` and a phase of `second`, from 0 to 1."""
    return max(starmap(_compute_cosine, product(first.phases, second.phases)), default=0.0)


def _compute_cosine(first: dict[str, tuple[float, ...]], second: dict[str, tuple[float, ...]]) -> float:
    """Features of opposite signs count as unrelated."""
    products = (
        max(first_feature * second_feature, 0.0)
        for name, features in first.items()
        for first_feature, second_feature in zip(features, second.get(name, ()), strict=False)
    )
    return min(sum(products), 1.0)
