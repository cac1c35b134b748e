"""Extraction of assets, tags, timestamps and values from parsed messages, as columns."""

from datetime import tzinfo
from functools import partial, reduce
from itertools import chain
from operator import iadd
from typing import Any, NamedTuple

import msgspec
import numpy as np

from worker.inputs.decoding.batch import NULL_CODE, LookupScope, MessageBatch, NameEncoder
from worker.inputs.decoding.mapping import FieldPath, MessageMapping, get_field_names, get_reserved_fields, parse_paths
from worker.inputs.decoding.nodes import convert_struct_to_dict, extract_column, is_all_null
from worker.inputs.decoding.structs import RecordSchema
from worker.inputs.timestamps import INVALID_TIMESTAMP, parse_timestamps
from worker.inputs.values import compute_quality_mask, parse_numbers, to_index_array
from worker.readings import BoolArray, Float64Array, IndexArray, TimestampArray

_SCALAR_TYPES = frozenset({float, int, bool, str, type(None)})


class RecordColumns(NamedTuple):
    """The records of a batch. The codes refer to the batch's name encoder."""

    message_indices: IndexArray  # (records,)
    asset_codes: IndexArray  # (records,): the code of an asset name, or NULL_CODE
    tag_codes: IndexArray  # (records,): the code of a single tag, or of a tuple of tags
    value_counts: IndexArray  # (records,)
    values: Float64Array  # (value_counts.sum(),)
    times: TimestampArray  # one for each value if the mapping has `assemble`, otherwise one for each record
    is_unparsed: BoolArray  # like `values`: the value is missing although its quality is good
    is_unreadable: BoolArray  # like `values`: the value is unparsed, and is not null


def extract_records(
    mapping: MessageMapping, zone: tzinfo, batch: MessageBatch, roots: list[Any], message_indices: IndexArray
) -> tuple[RecordColumns, RecordSchema | None]:
    """Return the records in `roots`, the parsed messages at `message_indices`, and their schema if they share one.

    A message that does not match `mapping` is added to `batch.rejected`, and the caller must ignore its records.
    """
    record_scope = _create_record_scope(mapping, batch, roots, message_indices)
    value_scope = record_scope
    record_count = len(record_scope.nodes)
    encoder = batch.name_encoder
    schema = None
    asset_codes = record_scope.find_name_codes(mapping.asset)
    if mapping.values:
        values_objects, values_path = _find_values_objects(mapping, record_scope)
        reserved_fields = get_reserved_fields(mapping, values_path or ())
        tag_codes, value_counts, value_nodes = _flatten_values_objects(values_objects, reserved_fields, encoder)
        if values_path is not None and value_nodes and tag_codes.min() == tag_codes.max():
            schema = RecordSchema(values_path, encoder.list_names()[tag_codes[0]])
        if mapping.series and (series_codes := record_scope.find_name_codes(mapping.series)).any():
            tag_codes = encoder.combine_codes(tag_codes, series_codes, _qualify_tags)
        if mapping.tag and any(type(name) is tuple and "value" in name for name in encoder.list_names()):
            tag_codes = encoder.combine_codes(tag_codes, record_scope.find_name_codes(mapping.tag), _rename_value_field)
        has_nested_values = bool(mapping.value) and not _SCALAR_TYPES.issuperset(map(type, value_nodes))
        value_paths = (*parse_paths(mapping.value), ()) if has_nested_values else ((),)
        if mapping.assemble or mapping.quality:
            record_indices = np.arange(record_count).repeat(value_counts)
            value_scope = record_scope.create_child_scope(record_indices, value_nodes if has_nested_values else None)
    else:
        tag_codes = record_scope.find_name_codes(mapping.tag)
        value_counts = np.ones(record_count, np.intp)
        record_scope.reject_items(tag_codes == NULL_CODE, f"a record has no tag name at {mapping.tag}")
        value_nodes = record_scope.nodes
        value_paths = parse_paths(mapping.value)

    values = _extract_numbers(value_nodes, value_paths)
    is_unparsed = np.isnan(values)  # bad quality explains a missing value, so those values are cleared below
    convert_quality = partial(compute_quality_mask, is_opc_ua=mapping.quality_codes == "ua")
    for is_good in value_scope.iter_columns(mapping.quality, convert_quality):
        values[~is_good] = np.nan
        is_unparsed &= is_good
    if is_unparsed.any() and not mapping.values:
        _reject_absent_values(mapping, record_scope, np.flatnonzero(is_unparsed).tolist())
    elif is_unparsed.any() and not mapping.value:
        _reject_nested_values(record_scope, value_nodes, value_counts, is_unparsed)
    _reject_empty_records(mapping, record_scope, value_counts)

    time_scope = value_scope if mapping.assemble else record_scope
    time_columns = time_scope.iter_columns(mapping.time, partial(parse_timestamps, zone=zone))
    times = time_scope.coalesce_columns(time_columns, INVALID_TIMESTAMP)
    time_scope.reject_items(times == INVALID_TIMESTAMP, f"there is no ISO 8601 or epoch time at {mapping.time}")
    is_unreadable = _find_unreadable_values(value_nodes, value_paths, is_unparsed)
    columns = (asset_codes, tag_codes, value_counts, values, times, is_unparsed, is_unreadable)
    return RecordColumns(record_scope.message_indices, *columns), schema


def _create_record_scope(
    mapping: MessageMapping, batch: MessageBatch, roots: list[Any], message_indices: IndexArray
) -> LookupScope:
    """Unwrap envelopes and lists of messages. A message without the `records` field is itself a record."""
    for envelope_path in (*parse_paths(mapping.envelope), None):
        if roots and not isinstance(roots[0], msgspec.Struct) and list in map(type, roots):
            roots, parent_indices = _flatten_children(roots, roots)
            message_indices = message_indices[parent_indices]
        if envelope_path is not None:
            roots = extract_column(roots, envelope_path)
    message_scope = LookupScope(batch, message_indices, [(roots, None)])
    for path in parse_paths(mapping.records):
        if not is_all_null(record_lists := extract_column(roots, path)):
            records, parent_indices = _flatten_children(roots, record_lists)
            return message_scope.create_child_scope(parent_indices, records)
    return message_scope


def _flatten_children(parents: list[Any], children: list[Any]) -> tuple[list[Any], IndexArray]:
    """Concatenate each parent's list of children, and return the parent index of each child.

    An element of `children` that is not a list is a single child, and None makes the parent its own child.
    """
    if set(map(type, children)) != {list}:
        children = [
            child if type(child) is list else [parent if child is None else child]
            for parent, child in zip(parents, children, strict=True)
        ]
    child_counts = to_index_array(list(map(len, children)))
    return reduce(iadd, children, []), np.arange(len(children)).repeat(child_counts)


def _find_values_objects(mapping: MessageMapping, scope: LookupScope) -> tuple[list[Any], FieldPath | None]:
    """Return each record's values object, and its path if that is the same in all records.

    The objects are either all dicts, without reserved fields, or all structs of one type.
    """
    records = scope.nodes
    values_objects: list[Any] = [None] * len(records)
    unresolved_indices = np.arange(len(records))
    for path in parse_paths(mapping.values):
        is_all_unresolved = len(unresolved_indices) == len(records)
        unresolved = records if is_all_unresolved else [records[index] for index in unresolved_indices.tolist()]
        if is_all_null(candidates := extract_column(unresolved, path)):
            continue
        for name in () if path else get_field_names(mapping.foreign):
            if not is_all_null(foreign_values := extract_column(unresolved, (name,))):
                is_foreign = [value is not None for value in foreign_values]
                scope.reject_items(unresolved_indices[is_foreign], f"{name!r} is of another layout")
        types = set(map(type, candidates))
        if is_all_unresolved and len(types) == 1 and isinstance(candidates[0], msgspec.Struct):
            return candidates, path
        if types != {dict}:
            candidates = list(map(convert_struct_to_dict, candidates))
            is_invalid = [not isinstance(candidate, dict | None) for candidate in candidates]
            reason = f"{'.'.join(path) or 'the record'} is not an object of tags and values"
            scope.reject_items(unresolved_indices[is_invalid], reason)
            candidates = [candidate if isinstance(candidate, dict | None) else {} for candidate in candidates]
        candidates = _remove_fields(candidates, get_reserved_fields(mapping, path))
        if is_all_unresolved and types == {dict}:
            return candidates, path
        for index, candidate in zip(unresolved_indices.tolist(), candidates, strict=True):
            values_objects[index] = candidate
        unresolved_indices = unresolved_indices[[candidate is None for candidate in candidates]]
    return [values_object or {} for values_object in values_objects], None


def _remove_fields(objects: list[Any], field_names: tuple[str, ...]) -> list[Any]:
    """Return `objects`, which are dicts or None, without `field_names`."""
    if field_names and (present_names := set(field_names) & set().union(*filter(None, objects))):
        return [node and {name: node[name] for name in node if name not in present_names} for node in objects]
    return objects


def _flatten_values_objects(
    values_objects: list[Any], reserved_fields: tuple[str, ...], encoder: NameEncoder
) -> tuple[IndexArray, IndexArray, list[Any]]:
    """Return the code of each object's tuple of tags, its number of tags, and the concatenated value nodes."""
    if not values_objects or not isinstance(values_objects[0], msgspec.Struct):
        value_nodes = list(chain.from_iterable(map(dict.values, values_objects)))
        value_counts = to_index_array(list(map(len, values_objects)))
        return encoder.encode_names(map(tuple, values_objects)), value_counts, value_nodes
    field_names = values_objects[0].__struct_encode_fields__
    tags = tuple(name for name in field_names if name not in reserved_fields)
    # Copying entire structs and deleting the reserved fields is faster than reading each tag's attribute.
    value_nodes = reduce(iadd, map(msgspec.structs.astuple, values_objects), [])
    stride = len(field_names)
    for index in reversed(range(len(field_names))):
        if field_names[index] in reserved_fields:
            del value_nodes[index::stride]
            stride -= 1
    tag_codes = encoder.encode_names([tags]).repeat(len(values_objects))
    return tag_codes, np.full(len(values_objects), len(tags)), value_nodes


def _rename_value_field(tags: tuple[str, ...], name: str | None) -> tuple[str, ...]:
    return tuple(name if name and tag == "value" else tag for tag in tags)


def _qualify_tags(tags: tuple[str, ...], series: str | None) -> tuple[str, ...]:
    return tuple(series if tag == "value" else f"{series}/{tag}" for tag in tags) if series else tags


def _find_unreadable_values(nodes: list[Any], paths: tuple[FieldPath, ...], is_unparsed: BoolArray) -> BoolArray:
    """Return which of the unparsed `nodes` have text, an object or a list at `paths`, and not a null or NaN."""
    is_unreadable = np.zeros(len(is_unparsed), bool)
    if len(indices := np.flatnonzero(is_unparsed)):
        unparsed_nodes = [nodes[index] for index in indices.tolist()]
        for path in paths:
            column = extract_column(unparsed_nodes, path)
            is_unreadable[indices] |= [isinstance(node, str | dict | list) and bool(node) for node in column]
    return is_unreadable


def _extract_numbers(nodes: list[Any], paths: tuple[FieldPath, ...]) -> Float64Array:
    """Return the first number at any of `paths` in each node, or NaN."""
    values = parse_numbers(extract_column(nodes, paths[0]))
    for path in paths[1:]:
        if missing_indices := np.flatnonzero(np.isnan(values)).tolist():
            values[missing_indices] = parse_numbers(extract_column([nodes[index] for index in missing_indices], path))
    return values


def _reject_absent_values(mapping: MessageMapping, scope: LookupScope, record_indices: list[int]) -> None:
    """Reject single-tag records without a value field. A null is a missing value, but no field means another layout."""
    for index in record_indices:
        record = convert_struct_to_dict(scope.nodes[index])
        if type(record) is dict:
            has_value = not record.keys().isdisjoint(get_field_names(mapping.value))
        else:
            has_value = () in parse_paths(mapping.value)
        if not has_value and not _is_blank_allowed(mapping, record):
            scope.reject_items([index], f"a record has no value at {mapping.value}")


def _reject_nested_values(
    scope: LookupScope, value_nodes: list[Any], value_counts: IndexArray, is_unparsed: BoolArray
) -> None:
    """Reject records that have objects and no numbers as values: they need a mapping that reads inside the objects."""
    record_indices = np.arange(len(value_counts)).repeat(value_counts)[is_unparsed]
    has_no_number = np.bincount(record_indices, minlength=len(value_counts)) == value_counts
    is_object = np.array([type(value_nodes[index]) is dict for index in np.flatnonzero(is_unparsed).tolist()])
    reason = "it has objects where numbers should be: set `values` or `value`"
    scope.reject_items(record_indices[has_no_number[record_indices] & is_object], reason)


def _reject_empty_records(mapping: MessageMapping, scope: LookupScope, value_counts: IndexArray) -> None:
    """Reject records without values, unless `mapping.blank` allows them, and messages without records."""
    reason = f"there are no values at {mapping.values or mapping.records or mapping.value}"
    for index in (value_counts == 0).nonzero()[0].tolist():
        if not _is_blank_allowed(mapping, convert_struct_to_dict(scope.nodes[index])):
            scope.reject_items([index], reason)
    record_counts = np.bincount(scope.message_indices, minlength=len(scope.batch.payloads))
    scope.batch.reject_messages((record_counts == 0).nonzero()[0], reason)


def _is_blank_allowed(mapping: MessageMapping, record: Any) -> bool:
    return type(record) is dict and any(map(record.get, get_field_names(mapping.blank)))
