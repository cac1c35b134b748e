"""Saves an OPC UA server's history as a Parquet file in the long layout, which `train` and `backtest` read."""

import asyncio
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from pathlib import Path

import polars as pl

from worker.errors import InvalidInputError, TransientError
from worker.formatting import format_list, format_time_range
from worker.inputs.config import InputConfig, SourceConfig
from worker.inputs.decoding.tag_resolver import TagResolver
from worker.inputs.tags import TagTable, read_tag_table
from worker.readings import TimeRange
from worker.stream.connectors.connection import ConnectionFailedError
from worker.stream.connectors.opcua.browsing import find_variables
from worker.stream.connectors.opcua.history import HistoryReader
from worker.stream.connectors.opcua.session import open_session

_SCHEMA = pl.Schema({"asset": pl.String, "tag": pl.String, "time": pl.Int64, "value": pl.Float64})


@dataclass
class ExportSummary:
    value_count: int = 0
    assets: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)


def export_history(
    config: InputConfig, sources: Sequence[SourceConfig], time_range: TimeRange, path: Path
) -> ExportSummary:
    """Write the history of `sources` to `path`, which is replaced only on success.

    Raises InvalidInputError if there is no value in `time_range`, and TransientError if a connection fails.
    """
    summary = ExportSummary()
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=path.parent) as directory:
        chunk_paths = (Path(directory, f"{index:09}.chunk") for index in count())
        for source in sources:
            try:
                asyncio.run(_write_chunks(config, source, time_range, chunk_paths, summary))
            except ConnectionFailedError as error:
                raise TransientError(f"{source.public_url}: {error}") from None
        if not summary.value_count:
            causes = [f"the server has no value from {format_time_range(time_range)} UTC", *summary.warnings]
            raise InvalidInputError("; ".join(causes))
        frame = pl.scan_parquet(sorted(Path(directory).glob("*.chunk")), glob=False)
        frame.with_columns(pl.col("time").cast(pl.Datetime("us", "UTC"))).sink_parquet(Path(directory, "output"))
        Path(directory, "output").replace(path)
    return summary


async def _write_chunks(
    config: InputConfig, source: SourceConfig, time_range: TimeRange, paths: Iterator[Path], summary: ExportSummary
) -> None:
    async with open_session(source) as client:
        browse_result = await find_variables(client, config, source)
        reader = HistoryReader(client, browse_result.variables)
        resolve_tag = cache(_TagNamer(config, source).resolve_tag)
        tags_with_values: set[str] = set()
        async for samples in reader.iter_windows(time_range):
            rows = [(*names, sample.time, sample.value) for sample in samples if (names := resolve_tag(sample.tag))]
            pl.DataFrame(rows, _SCHEMA, orient="row").write_parquet(next(paths))
            summary.value_count += len(rows)
            summary.assets.update(row[0] for row in rows)
            tags_with_values.update(sample.tag.removesuffix("[0]") for sample in samples)
    summary.warnings += [f"cannot read {problem}" for problem in browse_result.problems]
    complete_tags = tags_with_values.difference(reader.unavailable_tags)
    if missing_tags := [variable.tag for variable in browse_result.variables if variable.tag not in complete_tags]:
        summary.warnings.append(f"{source.public_url} has no history of {format_list(missing_tags)}")


class _TagNamer:
    """Names tags so that the file reader, which applies the tag table itself, gives the worker's sensors."""

    def __init__(self, config: InputConfig, source: SourceConfig) -> None:
        self._tag_table = read_tag_table(config.tags)
        self._resolver = TagResolver(source.resolve_mapping(), self._tag_table, config.limits.sensors)
        self._pattern_resolver = TagResolver(source.resolve_mapping(), TagTable(), config.limits.sensors)

    def resolve_tag(self, tag: str) -> tuple[str, str] | None:
        """Return the file's asset and tag, or None if the worker would not read `tag`."""
        bindings = self._resolver.resolve_signature((None, tag))
        pattern_bindings = self._pattern_resolver.resolve_signature((None, tag))
        if isinstance(bindings, str) or not bindings:
            return None
        definition = self._tag_table.find_tag(tag)
        if definition or isinstance(pattern_bindings, str):
            return bindings[0].asset, tag
        return bindings[0].asset, pattern_bindings[0].sensors[0]
