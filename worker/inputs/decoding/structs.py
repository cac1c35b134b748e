"""JSON parsers that decode to msgspec structs with only the fields that a mapping reads.

They affect only speed: a message that they reject is parsed again into dicts, with the same result.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from itertools import chain
from typing import Any, Literal, NamedTuple

import msgspec

from worker.inputs.decoding.mapping import FieldPath, MessageMapping, get_field_names, get_reserved_fields, parse_paths
from worker.inputs.decoding.nodes import to_attribute_name

type JsonParser = Callable[[bytes], Any]
type FieldTypes = dict[str, Any]  # JSON field name -> type annotation

MAX_SPECIALIZED_NAMES = 2048  # applies to the asset and tag names, and to the tags of a record schema
MAX_SPECIALIZED_NAME_LENGTH = 255


class RecordSchema(NamedTuple):
    """The location and the tags of a record's values object."""

    values_path: FieldPath
    tags: tuple[str, ...]


class ParserSpecialization(NamedTuple):
    """The assumptions that a specialized parser makes. It rejects a message that violates them."""

    schema: RecordSchema | None = None  # the schema of every record
    names: frozenset[str] | None = None  # all asset and tag names
    absent_fields: frozenset[str] | None = None  # mapped fields that are null or absent in every message
    # Omit `absent_fields` from the structs and reject every unknown field. The structs are smaller, and so faster.
    forbid_unknown_fields: bool = False


class AdaptiveParsers:
    """One source's typed parsers. Iteration yields them fastest first.

    The first is specialized to the messages received so far, which doubles its speed. The second is general.
    """

    def __init__(self, mapping: MessageMapping) -> None:
        self._mapping = mapping
        self._general_parser = _build_parser(mapping, ParserSpecialization())
        mapped_fields = chain(
            get_reserved_fields(mapping, ()),
            *parse_paths(mapping.value),
            *parse_paths(mapping.asset),
            *parse_paths(mapping.series),
        )
        self._specialization = ParserSpecialization(
            names=frozenset(), absent_fields=frozenset(mapped_fields), forbid_unknown_fields=True
        )

    def __iter__(self) -> Iterator[JsonParser]:
        return filter(None, (_build_parser(self._mapping, self._specialization), self._general_parser))

    def generalize_for_message(self, payload: bytes) -> None:
        """Drop an assumption that is violated by `payload`, which is valid JSON that a typed parser rejected."""
        if self._specialization.forbid_unknown_fields:
            relaxed = self._specialization._replace(forbid_unknown_fields=False)
            with suppress(msgspec.DecodeError, UnicodeError):
                if parse := _build_parser(self._mapping, relaxed):
                    parse(payload)
                    self._specialization = relaxed
                    return
        absent_fields = frozenset(
            name for name in self._specialization.absent_fields or () if f'"{name}"'.encode() not in payload
        )
        self._specialization = self._specialization._replace(absent_fields=absent_fields)

    def specialize_for_batch(self, schema: RecordSchema | None, batch_names: list[Any]) -> None:
        """Assume `schema`, which all records of a batch had, and add the batch's asset and tag names."""
        if schema and len(schema.tags) > MAX_SPECIALIZED_NAMES:
            schema = None
        names = self._specialization.names
        if names is not None and (new_names := {name for name in set(batch_names) - names if type(name) is str}):
            can_enumerate = (
                len(names) + len(new_names) <= MAX_SPECIALIZED_NAMES
                and all(map(str.isprintable, new_names))
                and max(map(len, new_names)) <= MAX_SPECIALIZED_NAME_LENGTH
            )
            names = names | new_names if can_enumerate else None
        self._specialization = self._specialization._replace(schema=schema, names=names)


@lru_cache(64)
def _build_parser(mapping: MessageMapping, specialization: ParserSpecialization) -> JsonParser | None:
    """Return a typed parser, or None if structs cannot represent `mapping`."""
    values_paths = parse_paths(mapping.values)
    records_paths = parse_paths(mapping.records)
    if any(len(path) > 1 for path in (*values_paths, *records_paths)):
        return None
    if () in values_paths and (specialization.schema is None or records_paths):
        return None
    try:
        return msgspec.json.Decoder(_MessageTypeBuilder(mapping, specialization).build_message_type()).decode
    except ValueError:  # msgspec does not support a quotation mark or a backslash in a field name
        return None


class _MessageTypeBuilder:
    def __init__(self, mapping: MessageMapping, specialization: ParserSpecialization) -> None:
        self._mapping = mapping
        self._specialization = specialization
        self._absent_fields = specialization.absent_fields or frozenset()
        self._field_types: FieldTypes = {}  # the type of a field with this name, at any depth
        if specialization.absent_fields is not None:
            self._field_types = self._infer_scalar_types()
        if self._absent_fields:
            self._add_asset_container_types()

    def build_message_type(self) -> Any:
        mapping = self._mapping
        values_path, tags = self._specialization.schema or (None, ())
        value_type = self._build_value_type()
        optional_types: FieldTypes = {}
        required_types: FieldTypes = dict.fromkeys(tags, value_type)
        if values_path is None:
            optional_types = {name: dict[str, value_type] | None for (name,) in parse_paths(mapping.values)}  # type: ignore[valid-type]
        elif values_path:
            reserved_fields = get_reserved_fields(mapping, values_path)
            values_type = self._define_struct(reserved_fields, {}, required_types, forbid_unknown_fields=True)
            required_types = {values_path[0]: values_type}

        record_fields = get_reserved_fields(mapping, ())
        record_type = self._define_struct(
            record_fields, optional_types, required_types, forbid_unknown_fields=values_path == ()
        )
        message_type = record_type
        for (records_field,) in parse_paths(mapping.records):
            # A message without the records field is itself a record, so it may have any record field.
            field_types = optional_types | {name: field_type | None for name, field_type in required_types.items()}
            field_types[records_field] = list[record_type] | record_type | None  # type: ignore[valid-type]
            message_type = self._define_struct(record_fields, field_types, {})
        for envelope_path in parse_paths(mapping.envelope):
            for name in reversed(envelope_path):
                message_type = self._define_struct((), {}, {name: message_type})
        return message_type

    def _build_value_type(self) -> Any:
        """Return the type of one field of the values object."""
        mapping = self._mapping
        if not (parse_paths(mapping.values) and mapping.value):
            return Any
        object_type = self._define_struct(get_field_names(mapping.value, mapping.time, mapping.quality), {}, {})
        return object_type | float | int | bool | str | None

    def _infer_scalar_types(self) -> FieldTypes:
        """Return types that let msgspec avoid allocating a string for each timestamp and each name."""
        mapping = self._mapping
        other_expressions = (mapping.asset, mapping.tag, mapping.series, mapping.value, mapping.quality)
        other_fields = {name for expression in other_expressions for path in parse_paths(expression) for name in path}
        time_fields = [path[0] for path in parse_paths(mapping.time) if len(path) == 1 and path[0] not in other_fields]
        field_types: FieldTypes = dict.fromkeys(time_fields, datetime | int | float | None)
        names = self._specialization.names
        for expression in (mapping.asset, None if mapping.values else mapping.tag):
            present_paths = [path for path in parse_paths(expression) if path[0] not in self._absent_fields]
            if names and present_paths and len(present_paths[0]) == 1:
                field_types[present_paths[0][0]] = Literal[tuple(names)] | int | None
        return field_types | dict.fromkeys(self._absent_fields)

    def _add_asset_container_types(self) -> None:
        """Add a struct type for each object that contains the asset name, such as Telegraf's `tags`."""
        mapping = self._mapping
        expressions = [expression for expression in vars(mapping).values() if type(expression) is str]
        typed_fields = {*self._field_types, *get_field_names(mapping.values, mapping.records)}
        for name in set(get_field_names(mapping.asset)) - typed_fields:
            if not any((name,) in parse_paths(expression) for expression in expressions):
                self._field_types[name] = self._define_struct(get_reserved_fields(mapping, (name,)), {}, {}) | None

    def _define_struct(
        self,
        optional_fields: tuple[str, ...],
        optional_types: FieldTypes,
        required_types: FieldTypes,
        forbid_unknown_fields: bool = False,
    ) -> Any:
        """Define a struct with the fields of `required_types` and `optional_fields`, typed by `optional_types`."""
        excluded_fields = self._absent_fields - {*optional_types, *required_types}
        types = {
            name: optional_types.get(name, self._field_types.get(name, Any))
            for name in optional_fields
            if name not in required_types
        }
        if self._specialization.forbid_unknown_fields and not excluded_fields.isdisjoint(types):
            types = {name: field_type for name, field_type in types.items() if name not in excluded_fields}
            forbid_unknown_fields = True
        # The value of a single-tag record defaults to UNSET, which distinguishes an absent field from a null.
        unset_fields = () if parse_paths(self._mapping.values) else get_field_names(self._mapping.value)
        fields: list[Any] = [(to_attribute_name(name), field_type) for name, field_type in required_types.items()]
        fields += [
            (to_attribute_name(name), field_type, msgspec.UNSET if name in unset_fields else None)
            for name, field_type in types.items()
        ]
        return msgspec.defstruct(
            "Node",
            fields,
            rename={to_attribute_name(name): name for name in (*required_types, *types)},
            namespace={"excluded_fields": excluded_fields},
            forbid_unknown_fields=forbid_unknown_fields,
            gc=False,
        )
