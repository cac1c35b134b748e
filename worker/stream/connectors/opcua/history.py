"""Reads the raw history that an OPC UA server keeps of its variables."""

from collections.abc import AsyncIterator, Mapping, Sequence
from itertools import batched

from asyncua import Client, ua
from asyncua.ua.uaerrors import UaStatusCodeError

from worker.readings import MINUTE, TimeRange, to_datetime
from worker.stream.connectors.opcua.browsing import NODES_PER_REQUEST, Variable
from worker.stream.connectors.opcua.samples import Sample, SampleConverter

TARGET_WINDOW_SAMPLE_COUNT = 100_000  # The window adapts to hold about this many, which bounds the memory.
INITIAL_WINDOW = 10 * MINUTE
MAX_WINDOW = 24 * 60 * MINUTE
_HISTORY_READ_MASK = 1 << ua.AccessLevel.HistoryRead


class HistoryReader:
    """Reads `variables`. Those without a readable history are moved to `unavailable_tags`."""

    def __init__(self, client: Client, variables: Sequence[Variable]) -> None:
        self.unavailable_tags: list[str] = []
        self._client = client
        self._variables = variables

    async def iter_windows(
        self, time_range: TimeRange, start_times: Mapping[str, int] = frozendict()
    ) -> AsyncIterator[list[Sample]]:
        """Yield the samples of consecutive windows. `start_times` replaces the start of `time_range` for some tags."""
        converters = {variable: SampleConverter(variable.tag) for variable in await self._select_historized()}
        next_times = {variable: start_times.get(variable.tag, time_range.start) for variable in converters}
        window = INITIAL_WINDOW
        window_end = time_range.start
        while next_times and window_end < time_range.end:
            window_end = min(window_end + window, time_range.end)
            samples = []
            for variable, start in [item for item in next_times.items() if item[1] < window_end]:
                try:
                    data_values = await variable.node.read_raw_history(
                        to_datetime(start), to_datetime(window_end), return_bounds=False
                    )
                except UaStatusCodeError:
                    await self._client.nodes.server_state.read_value()  # Raises if the session is what has failed.
                    self.unavailable_tags.append(variable.tag)
                    del next_times[variable]
                    continue
                converted = (sample for value in data_values for sample in converters[variable].convert_value(value))
                # Some servers include the end of the range, or repeat a value after a continuation point.
                unique = {(sample.tag, sample.time): sample for sample in converted}
                samples += [sample for sample in unique.values() if start <= sample.time < window_end]
                next_times[variable] = window_end
            yield samples
            if len(samples) > TARGET_WINDOW_SAMPLE_COUNT:
                window = max(MINUTE, window // 2)
            elif 2 * len(samples) < TARGET_WINDOW_SAMPLE_COUNT:
                window = min(MAX_WINDOW, 2 * window)

    async def _select_historized(self) -> list[Variable]:
        historized = []
        for variables in batched(self._variables, NODES_PER_REQUEST, strict=False):
            nodes = [variable.node for variable in variables]
            levels = await self._client.read_attributes(nodes, ua.AttributeIds.AccessLevel)
            for variable, level in zip(variables, levels, strict=True):
                if level.Value and (level.Value.Value or 0) & _HISTORY_READ_MASK:
                    historized.append(variable)
                else:
                    self.unavailable_tags.append(variable.tag)
        return historized
