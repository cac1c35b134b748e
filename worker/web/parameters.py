"""Conversion of query strings and form fields to the services' request records."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

import msgspec

from worker.errors import InvalidInputError


def parse_parameters[T: msgspec.Struct](
    parameters: Iterable[tuple[str, str]], record_type: type[T], *, ignore_unknown: bool = False
) -> T:
    """Return the record for `parameters`, omitting empty ones. Raises InvalidInputError for an invalid one."""
    is_sequence_by_name = _get_parameter_names(record_type)
    values_by_name = defaultdict(list)
    for name, value in parameters:
        if name not in is_sequence_by_name and not ignore_unknown:
            raise InvalidInputError(f"unknown parameter {name!r}, expected: {', '.join(is_sequence_by_name) or 'none'}")
        if value and name in is_sequence_by_name:
            values_by_name[name].append(value)
    fields: dict[str, str | list[str]] = {}
    for name, values in values_by_name.items():
        if len(values) > 1 and not is_sequence_by_name[name]:
            raise InvalidInputError(f"the parameter {name} takes one value, got {len(values)}")
        fields[name] = values if is_sequence_by_name[name] else values[0]
    try:
        return msgspec.convert(fields, record_type, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInputError(f"invalid parameter: {error}") from None


@cache
def _get_parameter_names(record_type: type[msgspec.Struct]) -> dict[str, bool]:
    """Return whether each field, by its encoded name, takes several values."""
    return {field.encode_name: field.default == () for field in msgspec.structs.fields(record_type)}
