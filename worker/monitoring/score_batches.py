"""The scores of many assets in one set of arrays, so that a fleet pays an encoder's fixed cost once for all of them."""

from collections.abc import Sequence
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from detectors.arrays import Int64Array, UInt8Array
from worker.monitoring.messages import Scores
from worker.readings import Readings


class ScoreBatch(NamedTuple):
    """Each sequence has an entry for each asset. The assets have equal numbers of sensors, but not equal names."""

    readings: Sequence[Readings]
    model_versions: Sequence[int | None]
    model_sensors: Sequence[tuple[str, ...]]
    row_offsets: Int64Array  # (assets + 1,)
    rows: Scores  # of all assets, with the names and the model of the first

    @classmethod
    def from_scores(cls, scores: Scores) -> ScoreBatch:
        """Return a batch of one asset."""
        return cls([scores.readings], [scores.model], [scores.sensors], np.array([0, len(scores.outcome)]), scores)

    @classmethod
    def create_unscored(
        cls, blocks: Sequence[Readings], model_versions: Sequence[int | None], outcome_blocks: Sequence[UInt8Array]
    ) -> ScoreBatch:
        """Return a batch in which no reading has a score."""
        times = np.concatenate([block.times for block in blocks])
        values = np.concatenate([block.values for block in blocks])
        nan_scores = np.full(len(times), np.nan)
        rows = Scores(
            readings=Readings(blocks[0].asset, blocks[0].sensors, times, values),
            model=model_versions[0],
            sensors=(),
            outcome=np.concatenate(outcome_blocks),
            score=nan_scores,
            incdgof=nan_scores,
            tier=np.zeros(len(times), np.uint8),
            alarm=np.zeros(len(times), np.bool_),
            top_sensor=np.full(len(times), -1, np.int32),
            missing=None,
        )
        return cls(blocks, model_versions, [()] * len(blocks), np.cumsum([0, *map(len, blocks)]), rows)

    def repeat_for_rows[Item](self, items: list[Item]) -> list[Item]:
        """Return each asset's entry of `items` once for each of its rows."""
        row_counts = np.diff(self.row_offsets)
        if (row_counts == 1).all():
            return items
        return list(chain.from_iterable(map(repeat, items, row_counts.tolist(), strict=True)))

    def select_asset(self, index: int) -> Scores:
        rows = slice(*self.row_offsets[index : index + 2].tolist())
        scores = self.rows
        return Scores(
            readings=self.readings[index],
            model=self.model_versions[index],
            sensors=self.model_sensors[index],
            outcome=scores.outcome[rows],
            score=scores.score[rows],
            incdgof=scores.incdgof[rows],
            tier=scores.tier[rows],
            alarm=scores.alarm[rows],
            top_sensor=scores.top_sensor[rows],
            missing=None if scores.missing is None else scores.missing[rows],
            extrapolated=None if scores.extrapolated is None else scores.extrapolated[rows],
        )
