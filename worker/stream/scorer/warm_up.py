"""Loads the scoring kernels before a worker joins its groups.

The first worker after an installation compiles them, and would otherwise hold its partitions unscored meanwhile.
"""

from contextlib import suppress

import numpy as np

from worker.errors import TransientError
from worker.monitoring.overrides import OverrideRegistry
from worker.readings import Readings, Samples
from worker.settings import Settings
from worker.store import Engine, models
from worker.stream.kafka.consumer import PartitionBuffer
from worker.stream.scorer.model_cache import ModelSnapshot
from worker.stream.scorer.partition_state import PartitionState
from worker.stream.scorer.processor import BatchProcessor
from worker.stream.serialization import encode_scores

ROW_COUNT = 32


def warm_up_kernels(settings: Settings, engine: Engine) -> int:
    """Score some healthy rows of a stored model, if there is one, and discard the scores. Returns their count."""
    model = None
    with suppress(TransientError):  # The model cache reports it.
        if asset := min(models.get_versions_in_use(engine), default=None):
            model = models.load_model_in_use(engine, asset)
    if model is None:
        return 0
    values = model.healthy_values[:ROW_COUNT].copy()
    times = model.last_time + model.sample_interval * np.arange(len(values))
    times[:2] = times[1], times[0]  # Disorder has a kernel of its own.
    blocks: list[Readings | Samples] = [Readings("rows", model.sensors, times, values)]
    if any(source.resolve_mapping().assemble for source in settings.inputs.sources):
        columns = np.tile(np.arange(len(model.sensors), dtype=np.int32), len(times))
        blocks.append(Samples("samples", model.sensors, times.repeat(len(model.sensors)), columns, values.ravel()))

    snapshot = ModelSnapshot(models=frozendict({block.asset: model for block in blocks}))
    processor = BatchProcessor(settings, snapshot, OverrideRegistry())
    state = PartitionState(PartitionBuffer("warm-up", 0), state_partition=0, topic_partition_count=1)
    for block in blocks:
        processor.queue_block(state, block)
    processor.score_queued_readings()
    return sum(len(list(encode_scores(batch))) for batch in processor.output.scores)
