"""A batch of Kafka messages, and the vectorized lookup of a mapping's paths in it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import itemgetter
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from worker.inputs.decoding.mapping import KAFKA_METADATA_FIELDS, parse_paths
from worker.inputs.decoding.nodes import extract_column, is_all_null, is_field_excluded
from worker.inputs.values import to_index_array
from worker.readings import IndexArray

type ConvertedMessage = tuple[int, Any, bytes]  # the index of the original message, a key, and JSON

NULL_CODE = 0  # the code of None in a NameEncoder


class KafkaMessage(Protocol):
    """The methods of `confluent_kafka.Message` that decoding uses."""

    def key(self) -> Any: ...
    def value(self) -> Any: ...
    def headers(self) -> Any: ...
    def timestamp(self) -> tuple[int, int]: ...
    def partition(self) -> int | None: ...
    def offset(self) -> int | None: ...


class NameEncoder:
    """Dictionary encoding of the names in a batch, so that each distinct name is processed once."""

    def __init__(self) -> None:
        self._codes: dict[Any, int] = defaultdict(count(1).__next__, {None: NULL_CODE})

    def list_names(self) -> list[Any]:
        """Return the names, indexed by code."""
        return list(self._codes)

    def encode_names(self, names: Iterable[Any]) -> IndexArray:
        """Return the code of each of the hashable `names`."""
        return to_index_array(list(map(self._codes.__getitem__, names)))

    def encode_values(self, values: list[Any]) -> IndexArray:
        """Return the code of each non-empty string, bytes or integer as text, and NULL_CODE for any other value."""
        local_codes: dict[Any, int] = defaultdict(count().__next__)
        try:
            codes = itemgetter(*values)(local_codes) if len(values) > 1 else [local_codes[value] for value in values]
        except TypeError:  # a JSON list or object is unhashable
            return self.encode_names(map(_convert_to_name, values))
        types = set(map(type, local_codes))
        if types & {int, float, bool} and set(map(type, values)) & {float, bool}:  # 1, 1.0 and True are one dict key
            return self.encode_names(map(_convert_to_name, values))
        names = local_codes if types == {str} and "" not in local_codes else map(_convert_to_name, local_codes)
        return self.encode_names(names)[to_index_array(codes)]

    def combine_codes(self, left: IndexArray, right: IndexArray, combine: Callable[[Any, Any], Any]) -> IndexArray:
        """Return the code of `combine(left name, right name)` for each item. It is called once per distinct pair."""
        names = self.list_names()
        pair_codes, pair_indices = factorize_codes(left * len(names) + right)
        pairs = (divmod(pair_code, len(names)) for pair_code in pair_codes.tolist())
        return self.encode_names(combine(names[first], names[second]) for first, second in pairs)[pair_indices]


def factorize_codes(codes: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Equivalent to `np.unique(codes, return_inverse=True)`, but counts instead of sorting if the codes are small."""
    if codes.max(initial=0) > 8 * len(codes) + 4096:
        return np.unique(codes, return_inverse=True)
    is_present = np.bincount(codes) > 0
    return is_present.nonzero()[0], (is_present.cumsum() - 1)[codes]


def _convert_to_name(value: Any) -> str | None:
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return (str(value) or None) if type(value) in (str, int) else None


@dataclass
class MessageBatch:
    """Messages of one topic that are being decoded. A message's index is its position in `payloads`."""

    topic: str
    messages: Sequence[KafkaMessage]
    payloads: list[Any]  # the values of `messages[message_slice]`, as JSON bytes
    keys: list[Any]  # the keys of `messages`, without Schema Registry framing or a Kafka Connect envelope
    rejected: dict[int, str] = field(default_factory=dict)  # message index -> reason
    name_encoder: NameEncoder = field(default_factory=NameEncoder)
    message_slice: slice = field(default_factory=lambda: slice(None))

    def reject_messages(self, indices: IndexArray, reason: str) -> None:
        """Reject the messages at `indices`. A message that is already rejected keeps its first reason."""
        for index in indices.tolist():
            self.rejected.setdefault(index, reason)

    def slice_chunk(self, message_slice: slice) -> MessageBatch:
        """Return a chunk of this unsliced batch. `messages` and `keys` are seldom read, so they are not copied."""
        payloads = self.payloads[message_slice]
        return MessageBatch(self.topic, self.messages, payloads, self.keys, {}, self.name_encoder, message_slice)

    def select_messages(self, indices: list[int]) -> MessageBatch:
        """Return an independent batch of the messages at `indices` of this unsliced batch."""
        return MessageBatch(
            self.topic,
            [self.messages[index] for index in indices],
            [self.payloads[index] for index in indices],
            [self.keys[index] for index in indices],
        )

    def get_metadata_column(self, field_name: str) -> list[Any]:
        """Return each message's `$time`, `$key`, `$raw_key` or `$topic`."""
        if field_name == "$raw_key":
            return [message.key() for message in self.messages[self.message_slice]]
        if field_name == "$time":
            return [message.timestamp()[1] for message in self.messages[self.message_slice]]
        return self.keys[self.message_slice] if field_name == "$key" else [self.topic] * len(self.payloads)


@dataclass
class LookupScope:
    """Items (messages, records or values) with their ancestor nodes. A path is looked up innermost level first."""

    batch: MessageBatch
    message_indices: IndexArray  # (items,)
    # Each level's nodes, and each item's index into them. The indices are None if the nodes are the items.
    levels: list[tuple[list[Any], IndexArray | None]]

    @property
    def nodes(self) -> list[Any]:
        """The nodes of the innermost level."""
        return self.levels[0][0]

    def create_child_scope(self, parent_indices: IndexArray, child_nodes: list[Any] | None) -> LookupScope:
        """Return the scope of child items, where child `i` belongs to item `parent_indices[i]`."""
        levels: list[tuple[list[Any], IndexArray | None]] = [] if child_nodes is None else [(child_nodes, None)]
        for nodes, node_indices in self.levels:
            levels.append((nodes, parent_indices if node_indices is None else node_indices[parent_indices]))
        return LookupScope(self.batch, self.message_indices[parent_indices], levels)

    def reject_items(self, selector: Any, reason: str) -> None:
        """Reject the messages that contain the items at `selector`, which is a list of indices or a mask."""
        self.batch.reject_messages(self.message_indices[selector], reason)

    def iter_columns(
        self, expression: str | None, convert: Callable[[list[Any]], NDArray[Any]]
    ) -> Iterator[NDArray[Any]]:
        """Yield each item's converted value for each path of `expression` and each level that is not all null."""
        for path in parse_paths(expression):
            if path[0] in KAFKA_METADATA_FIELDS:
                yield convert(self.batch.get_metadata_column(path[0]))[self.message_indices]
                continue
            for nodes, node_indices in self.levels:
                if not is_field_excluded(nodes, path[0]) and not is_all_null(column := extract_column(nodes, path)):
                    yield convert(column) if node_indices is None else convert(column)[node_indices]

    def coalesce_columns(self, columns: Iterable[NDArray[Any]], null_value: int) -> NDArray[np.int64]:
        """Return each item's first value in `columns` that is not `null_value`, like SQL's COALESCE."""
        result = None
        for column in columns:
            result = column if result is None else np.where(result == null_value, column, result)
            if null_value not in result:
                break
        return np.full(len(self.message_indices), null_value) if result is None else result

    def find_name_codes(self, expression: str | None) -> IndexArray:
        """Return the code of each item's first name at `expression`, or NULL_CODE. `a+b` needs both fields."""
        return self.coalesce_columns(self._iter_name_codes(expression), NULL_CODE)

    def _iter_name_codes(self, expression: str | None) -> Iterator[IndexArray]:
        for alternative in (expression or "").split("|"):
            if "+" not in alternative:
                yield from self.iter_columns(alternative, self.batch.name_encoder.encode_values)
                continue
            first_component, _, other_components = alternative.partition("+")
            if (suffix_codes := self.find_name_codes(other_components)).any():
                yield self.batch.name_encoder.combine_codes(
                    self.find_name_codes(first_component),
                    suffix_codes,
                    lambda prefix, suffix: f"{prefix}/{suffix}" if prefix and suffix else None,
                )
