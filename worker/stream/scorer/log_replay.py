"""Brings a restored partition's checkpoints up to date with its log, before anything else is applied to them.

The scores were published before. So were the alerts, but a checkpoint followed each: any alert of a replay is new,
because the model has changed since.
"""

from itertools import batched, zip_longest

from worker.monitoring.scoring.reordering import advance_ordered_streams
from worker.stream.scorer.partition_state import PartitionState
from worker.stream.scorer.processor import BatchProcessor, QueuedRows
from worker.stream.scorer.state_log import LoggedInput

ASSETS_PER_STEP = 16


def replay_log(processor: BatchProcessor, state: PartitionState) -> None:
    """Does nothing after the first call for `state`. The models of its assets must be loaded."""
    logged_inputs = state.log.drain_restored_inputs(state.assets)
    for entries in batched(logged_inputs.items(), ASSETS_PER_STEP, strict=False):
        _replay_reordering(processor, state, dict(entries))
        for blocks in zip_longest(*(logged.blocks for _, logged in entries)):
            processor.advance_checkpoints(
                [
                    QueuedRows(state, state.assets[block.asset], processor.models.get(block.asset), block)
                    for block in blocks
                    if block is not None
                ]
            )


def _replay_reordering(processor: BatchProcessor, state: PartitionState, logged_inputs: dict[str, LoggedInput]) -> None:
    intervals = {asset: model.sample_interval for asset in logged_inputs if (model := processor.models.get(asset))}
    if not intervals:
        return
    next_states, _ = advance_ordered_streams(
        [state.assets[asset].reorder for asset in intervals],
        [logged_inputs[asset].ordered_times for asset in intervals],
        list(intervals.values()),
    )
    for asset, next_state in zip(intervals, next_states, strict=True):
        if len(logged_inputs[asset].ordered_times):  # Otherwise the logged state is current, with its pending rows.
            state.assets[asset].reorder = next_state
