"""Column-wise access to parsed JSON nodes.

A node is a scalar, a list, a dict, or a struct from `structs.py`, which represents a JSON object.
"""

from collections.abc import Callable
from functools import lru_cache
from itertools import repeat
from operator import attrgetter
from typing import Any

import msgspec

from worker.inputs.decoding.mapping import FieldPath

# The presets read these fields once for each sample. The interpreter specializes a literal attribute access, which
# makes it twice as fast as attrgetter.
_COLUMN_GETTERS: frozendict[str, Callable[[list[Any]], list[Any]]] = frozendict(
    id=lambda nodes: [node.field_id for node in nodes],
    v=lambda nodes: [node.field_v for node in nodes],
    q=lambda nodes: [node.field_q for node in nodes],
    t=lambda nodes: [node.field_t for node in nodes],
    name=lambda nodes: [node.field_name for node in nodes],
    value=lambda nodes: [node.field_value for node in nodes],
    timestamp=lambda nodes: [node.field_timestamp for node in nodes],
    timestamp_ms=lambda nodes: [node.field_timestamp_ms for node in nodes],
    Value=lambda nodes: [node.field_Value for node in nodes],
    SourceTimestamp=lambda nodes: [node.field_SourceTimestamp for node in nodes],
)


@lru_cache(4096)
def to_attribute_name(field_name: str) -> str:
    """Return the struct attribute for a JSON field. Hex encoding makes any field name a valid identifier."""
    return f"field_{field_name}" if field_name in _COLUMN_GETTERS else f"hex_{field_name.encode().hex()}"


def extract_column(nodes: list[Any], path: FieldPath) -> list[Any]:
    """Return the value at `path` in each of `nodes`, or None where it is absent."""
    for depth, field_name in enumerate(path):
        if is_field_excluded(nodes, field_name) or (depth and is_all_null(nodes)):
            return [None] * len(nodes)
        try:
            if type(nodes[0]) is dict:
                nodes = list(map(dict.get, nodes, repeat(field_name)))
            elif get_column := _COLUMN_GETTERS.get(field_name):
                nodes = get_column(nodes)
            else:
                nodes = list(map(attrgetter(to_attribute_name(field_name)), nodes))
        except TypeError, AttributeError:  # the nodes have mixed types, or lack the field
            attribute = to_attribute_name(field_name)
            nodes = [node.get(field_name) if type(node) is dict else getattr(node, attribute, None) for node in nodes]
    return nodes


def is_all_null(nodes: list[Any]) -> bool:
    return not nodes or (nodes[0] is None and nodes.count(None) == len(nodes))


def is_field_excluded(nodes: list[Any], field_name: str) -> bool:
    """Return whether `nodes` is empty, or comes from a parser that rejects messages with a value at `field_name`."""
    return not nodes or field_name in getattr(nodes[0], "excluded_fields", ())


def convert_struct_to_dict(node: Any) -> Any:
    """Return a struct's fields as a dict keyed by their JSON names. Any other node is returned unchanged."""
    if not isinstance(node, msgspec.Struct):
        return node
    items = zip(node.__struct_encode_fields__, msgspec.structs.astuple(node), strict=True)
    return {name: value for name, value in items if value is not msgspec.UNSET}
