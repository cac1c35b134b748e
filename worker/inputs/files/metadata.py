"""The start time and the sample interval that a data logger states above its table."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from worker.inputs.files.column_names import to_name_key
from worker.inputs.files.options import FileOptions

# By the name key of a row's first cell, the pattern of its second cell. These are LabVIEW's names.
_VALUE_PATTERNS = frozendict(
    date=re.compile(r"\d{4}/\d\d/\d\d"),
    time=re.compile(r"\d\d:\d\d:\d\d([.,]\d{1,6})?"),
    deltax=re.compile(r"\d{1,4}[.,]\d+"),  # seconds
)


def parse_metadata(rows: Sequence[Sequence[str]]) -> dict[str, str]:
    """Return the known properties in `rows`, with a decimal point. A later row overrides an earlier one."""
    metadata = {}
    for row in rows:
        if (
            len(row) > 1
            and (pattern := _VALUE_PATTERNS.get(key := to_name_key(row[0])))
            and (match := pattern.match(row[1]))
        ):
            metadata[key] = match[0].replace(",", ".")
    return metadata


def apply_metadata(options: FileOptions, metadata: Mapping[str, str], has_time_column: bool) -> FileOptions:
    """Return `options` with `start` and `every` from `metadata`, unless they are set."""
    if metadata.keys() != _VALUE_PATTERNS.keys():
        return options
    every = options.every or (None if has_time_column else f"{metadata['deltax']}s")
    return replace(options, start=options.start or f"{metadata['date']} {metadata['time']}", every=every)
