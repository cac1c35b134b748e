"""The file format of a fitted estimator: a NumPy archive with a JSON header and no pickled objects."""

import json
from collections.abc import Mapping
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.npyio import NpzFile

FORMAT_VERSION = 1


class RecordLayout(NamedTuple):
    """How an attribute that is a NamedTuple is stored: one array for each field, as `<key_prefix>.<field key>`.

    The prefix and keys are part of the file format, so they stay fixed when Python names change.
    """

    key_prefix: str
    record_type: type[Any]
    field_keys: Mapping[str, str]  # field name -> key

    def get_key(self, field: str) -> str:
        return f"{self.key_prefix}.{self.field_keys[field]}"


def flatten_attributes(attributes: Mapping[str, Any], layouts: Mapping[str, RecordLayout]) -> dict[str, Any]:
    """Convert fitted attributes to archive entries. An attribute that is not in `layouts` is stored under its name."""
    entries: dict[str, Any] = {}
    for name, value in attributes.items():
        if name in layouts:
            entries |= {layouts[name].get_key(field): array for field, array in value._asdict().items()}
        else:
            entries[name] = value.astype(str) if name == "feature_names_in_" else value
    return entries


def unflatten_attributes(entries: Mapping[str, Any], layouts: Mapping[str, RecordLayout]) -> dict[str, Any]:
    """Invert `flatten_attributes`. Raises KeyError for a missing field, and ValueError for an unexpected key."""
    names_by_prefix = {layout.key_prefix: name for name, layout in layouts.items()}
    attributes = {}
    for prefix in {key.partition(".")[0] for key in entries}:
        if prefix in names_by_prefix:
            name = names_by_prefix[prefix]
            layout = layouts[name]
            fields = {field: entries[layout.get_key(field)] for field in layout.field_keys}
            attributes[name] = layout.record_type(**fields)
        elif prefix.endswith("_") and not prefix.startswith("_"):
            attributes[prefix] = entries[prefix].astype(object) if prefix == "feature_names_in_" else entries[prefix]
        else:
            raise ValueError(f"key {prefix!r} is not a fitted attribute")
    return attributes


def write_archive(
    path: str | PathLike[str], detector_name: str, parameters: Mapping[str, Any], entries: Mapping[str, Any]
) -> None:
    """Write `entries` to exactly `path`, with a header that holds the class name and constructor parameters."""
    header = {"detector": detector_name, "format": FORMAT_VERSION, "params": parameters}
    encoded_header = json.dumps(header, default=lambda value: value.tolist())
    with Path(path).open("wb") as file:
        np.savez(file, allow_pickle=False, **entries, header=encoded_header)


def parse_archive(content: bytes, detector_name: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the parameters and entries of an archive. Raises ValueError for another detector or format version."""
    with NpzFile(BytesIO(content), allow_pickle=False) as archive:
        entries = {key: array if array.ndim else array.item() for key, array in archive.items()}
    header = json.loads(str(entries.pop("header")))
    if (header["detector"], header["format"]) != (detector_name, FORMAT_VERSION):
        raise ValueError(f"its header specifies {header['detector']} in format {header['format']}")
    return header["params"], entries
