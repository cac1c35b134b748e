"""Grouping of a batch's records into blocks of readings or samples, by asset."""

from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from worker.inputs.decoding.batch import MessageBatch, factorize_codes
from worker.inputs.decoding.records import RecordColumns
from worker.inputs.decoding.tag_resolver import AssetBinding, TagResolver, describe_tag_conflict
from worker.inputs.values import to_index_array
from worker.readings import BoolArray, IndexArray, Readings, Samples, concatenate_readings

# The blocks of messages that are not keyed by their asset, then of those that are: the index is `is_keyed`.
type BlockLists = tuple[list[Any], list[Any]]

MAX_CELLS_PER_VALUE = 16  # the sparsity limit for merging rows with different sensors into one block


class UnreadableValue(NamedTuple):
    """A value with good quality that is neither null nor a number, such as text or an object. It is missing."""

    message_index: int
    asset: str
    sensor: str


class RecordGrouper:
    """Groups the records of one batch. Each distinct signature (asset and tags) is resolved once.

    Construction adds the messages whose signature is invalid to `batch.rejected`. `raw_keys` are the Kafka keys as
    received, since those determine the partition.
    """

    def __init__(self, records: RecordColumns, resolver: TagResolver, batch: MessageBatch, raw_keys: list[Any]) -> None:
        self._records = records
        names = batch.name_encoder.list_names()
        signature_codes, self._signature_indices = factorize_codes(records.asset_codes * len(names) + records.tag_codes)
        asset_codes, tag_codes = np.divmod(signature_codes, len(names))
        assets = map(names.__getitem__, asset_codes.tolist())
        tags = list(map(names.__getitem__, tag_codes.tolist()))
        resolutions = list(map(resolver.resolve_signature, zip(assets, tags, strict=True)))
        self._bindings = self._reject_unresolved(resolutions, batch)  # by signature index
        if resolver.can_merge_records:
            self._reject_tag_conflicts(tags, batch)
        self._is_rejected: BoolArray | None = None  # by message index
        if batch.rejected:
            self._is_rejected = np.zeros(len(raw_keys), bool)
            self._is_rejected[list(batch.rejected)] = True
        self._is_keyed = self._compute_keyed_mask(raw_keys)  # by record index

    def group_rows(self) -> BlockLists:
        """Return `Readings` blocks, with each record as a complete row."""
        records = self._records
        group_ids = self._signature_indices * 2 + self._is_keyed
        order = _argsort_stable(group_ids)
        if self._is_rejected is not None:
            order = order[~self._is_rejected[records.message_indices[order]]]
        times = records.times[order]
        record_count = len(records.value_counts)
        max_value_count = int(records.value_counts.max(initial=0))
        matrix = None
        if max_value_count * record_count == len(records.values):
            matrix = records.values.reshape(record_count, max_value_count).take(order, axis=0)
        value_starts = np.cumsum(records.value_counts) - records.value_counts
        blocks: BlockLists = ([], [])
        block_slices: BlockLists = ([], [])
        for group_id, run in _find_runs(group_ids[order]):
            for binding in self._bindings[group_id >> 1]:
                if binding.is_identity and matrix is not None:
                    values = matrix[run]
                else:
                    value_indices, scales, offsets = np.array(binding.sensor_bindings).T
                    values = records.values[value_starts[order[run], None] + value_indices.astype(np.intp)]
                    if not binding.is_identity:
                        values = values * scales + offsets
                blocks[group_id & 1].append(Readings(binding.asset, binding.sensors, times[run], values))
                block_slices[group_id & 1].append(run)
        return _merge_by_asset(blocks[0], block_slices[0], order), _merge_by_asset(blocks[1], block_slices[1], order)

    def group_samples(self) -> BlockLists:
        """Return `Samples` blocks, with each value as a sample.

        The samples of one message are sorted by time, because gateways order them by tag.
        """
        records = self._records
        # Each tag of each signature has a slot, which holds its asset, column, scale and offset.
        tag_counts = np.zeros(len(self._bindings), np.intp)
        tag_counts[self._signature_indices] = records.value_counts
        first_slots = np.cumsum(tag_counts) - tag_counts
        slot_count = int(tag_counts.sum())
        slot_assets = [0] * slot_count
        slot_columns = [0] * slot_count
        slot_scales = [1.0] * slot_count
        slot_offsets = [0.0] * slot_count
        # asset -> its index, and its columns by sensor. Index 0 collects the samples to drop.
        assets: dict[str, tuple[int, dict[str, int]]] = {"": (0, {})}
        for first_slot, bindings in zip(first_slots.tolist(), self._bindings, strict=True):
            for binding in bindings:
                if binding.asset not in assets:
                    assets[binding.asset] = len(assets), {}
                asset_index, columns_by_sensor = assets[binding.asset]
                for sensor, (value_index, scale, offset) in zip(binding.sensors, binding.sensor_bindings, strict=True):
                    slot = first_slot + value_index
                    slot_assets[slot] = asset_index
                    slot_scales[slot] = scale
                    slot_offsets[slot] = offset
                    slot_columns[slot] = columns_by_sensor.setdefault(sensor, len(columns_by_sensor))

        slots, message_indices, is_keyed = self._expand_to_values(first_slots)
        group_ids = to_index_array(slot_assets)[slots] * 2 + is_keyed
        if self._is_rejected is not None:
            group_ids[self._is_rejected[message_indices]] = 0
        times = records.times
        needs_time_sort = ((times[1:] < times[:-1]) & (message_indices[1:] == message_indices[:-1])).any()
        order = np.lexsort((times, message_indices, group_ids)) if needs_time_sort else _argsort_stable(group_ids)
        slots = slots[order]
        times = times[order]
        values = records.values[order]
        if slot_scales.count(1) + slot_offsets.count(0) < 2 * slot_count:
            values = values * np.array(slot_scales)[slots] + np.array(slot_offsets)[slots]
        columns = np.array(slot_columns, np.int32)[slots]
        asset_entries = list(assets.items())
        blocks: BlockLists = ([], [])
        for group_id, run in _find_runs(group_ids[order]):
            asset, (_, columns_by_sensor) = asset_entries[group_id >> 1]
            if asset:
                samples = Samples(asset, tuple(columns_by_sensor), times[run], columns[run], values[run])
                blocks[group_id & 1].append(samples)
        return blocks

    def list_unreadable_values(self) -> list[UnreadableValue]:
        """Return the unreadable values of accepted messages, except those of tags that the tag table ignores."""
        records = self._records
        if not len(value_indices := np.flatnonzero(records.is_unreadable)):
            return []
        value_ends = np.cumsum(records.value_counts)
        record_indices = np.searchsorted(value_ends, value_indices, side="right")
        tag_indices = value_indices - (value_ends - records.value_counts)[record_indices]
        names_by_tag = {
            (signature_index, tag_index): (binding.asset, sensor)
            for signature_index in set(self._signature_indices[record_indices].tolist())
            for binding in self._bindings[signature_index]
            for sensor, (tag_index, _, _) in zip(binding.sensors, binding.sensor_bindings, strict=True)
        }
        tags = zip(self._signature_indices[record_indices].tolist(), tag_indices.tolist(), strict=True)
        return [
            UnreadableValue(message_index, *names_by_tag[tag])
            for message_index, tag in zip(records.message_indices[record_indices].tolist(), tags, strict=True)
            if tag in names_by_tag and (self._is_rejected is None or not self._is_rejected[message_index])
        ]

    def _reject_unresolved(self, resolutions: list[Any], batch: MessageBatch) -> list[tuple[AssetBinding, ...]]:
        """Reject the messages whose signature resolved to a reason, and return each signature's bindings."""
        if str not in map(type, resolutions):
            return resolutions
        index_pairs = zip(self._records.message_indices.tolist(), self._signature_indices.tolist(), strict=True)
        for message_index, signature_index in index_pairs:
            if isinstance(resolutions[signature_index], str):
                batch.rejected.setdefault(message_index, resolutions[signature_index])
        return [() if isinstance(resolution, str) else resolution for resolution in resolutions]

    def _reject_tag_conflicts(self, signature_tags: list[Any], batch: MessageBatch) -> None:
        """Reject each message in which two records have different tags for one sensor."""
        tags_by_signature = [
            {
                (binding.asset, sensor): tags if isinstance(tags, str) else tags[value_index]
                for binding in bindings
                for sensor, (value_index, _, _) in zip(binding.sensors, binding.sensor_bindings, strict=True)
            }
            for tags, bindings in zip(signature_tags, self._bindings, strict=True)
        ]
        distinct_pairs = {pair for tags_by_sensor in tags_by_signature for pair in tags_by_sensor.items()}
        if len(dict(distinct_pairs)) == len(distinct_pairs):
            return
        first_tags: dict[tuple[int, str, str], str] = {}
        index_pairs = zip(self._records.message_indices.tolist(), self._signature_indices.tolist(), strict=True)
        for message_index, signature_index in index_pairs:
            for (asset, sensor), tag in tags_by_signature[signature_index].items():
                if (first_tag := first_tags.setdefault((message_index, asset, sensor), tag)) != tag:
                    batch.rejected.setdefault(message_index, describe_tag_conflict(asset, sensor, first_tag, tag))

    def _compute_keyed_mask(self, raw_keys: list[Any]) -> BoolArray:
        """Return whether each record has exactly one asset, and its message has that asset as its key."""
        asset_keys = [bindings[0].kafka_key if len(bindings) == 1 else b"" for bindings in self._bindings]
        codes_by_key = {key: code for code, key in enumerate(asset_keys, 1) if key}
        if codes_by_key.keys().isdisjoint(raw_keys):
            return np.zeros(len(self._signature_indices), bool)
        # The two defaults differ from each other and from every code, so they never compare equal.
        actual_codes = to_index_array(list(map(codes_by_key.get, raw_keys, repeat(0))))
        expected_codes = to_index_array(list(map(codes_by_key.get, asset_keys, repeat(len(asset_keys) + 1))))
        is_keyed: BoolArray = actual_codes[self._records.message_indices] == expected_codes[self._signature_indices]
        return is_keyed

    def _expand_to_values(self, first_slots: IndexArray) -> tuple[IndexArray, IndexArray, BoolArray]:
        """Return each value's slot, its message index, and whether it is keyed by its asset."""
        records = self._records
        value_counts = records.value_counts
        record_slots = first_slots[self._signature_indices]
        if (value_counts == 1).all():
            return record_slots, records.message_indices, self._is_keyed
        value_starts = np.cumsum(value_counts) - value_counts
        slots = (record_slots - value_starts).repeat(value_counts) + np.arange(len(records.values))
        return slots, records.message_indices.repeat(value_counts), self._is_keyed.repeat(value_counts)


def _merge_by_asset(blocks: list[Readings], block_slices: list[slice], order: IndexArray) -> list[Readings]:
    """Restore arrival order among each asset's blocks. `order[block_slices[i]]` are the records of `blocks[i]`."""
    if len({block.asset for block in blocks}) == len(blocks):
        return blocks
    block_indices_by_asset: dict[str, list[int]] = {}
    for index, block in enumerate(blocks):
        block_indices_by_asset.setdefault(block.asset, []).append(index)
    merged = []
    for block_indices in block_indices_by_asset.values():
        asset_blocks = [blocks[index] for index in block_indices]
        record_indices = np.concatenate([order[block_slices[index]] for index in block_indices])
        merged += _interleave_blocks(asset_blocks, np.argsort(record_indices, kind="stable"))
    return merged


def _interleave_blocks(blocks: list[Readings], row_order: IndexArray) -> list[Readings]:
    """Return the concatenated rows of one asset's `blocks` in `row_order`, as one block unless it is too sparse."""
    if len(blocks) == 1:
        return blocks
    cell_count = len(row_order) * len({sensor for block in blocks for sensor in block.sensors})
    if cell_count <= MAX_CELLS_PER_VALUE * sum(block.values.size for block in blocks):
        return [concatenate_readings(blocks).select_rows(row_order)]
    # With a new sensor name in each row, one block would take quadratic memory. Emit a block for each run instead.
    row_counts = list(map(len, blocks))
    block_indices = np.arange(len(blocks)).repeat(row_counts)[row_order]
    row_indices = np.concatenate(list(map(np.arange, row_counts)))[row_order]
    return [blocks[block_index].select_rows(row_indices[run]) for block_index, run in _find_runs(block_indices)]


def _argsort_stable(group_ids: IndexArray) -> IndexArray:
    # NumPy uses radix sort for integers of at most 16 bits.
    return group_ids.astype(np.min_scalar_type(group_ids.max(initial=0))).argsort(kind="stable")


def _find_runs(values: IndexArray) -> list[tuple[int, slice]]:
    """Return the value and the slice of each run of equal consecutive `values`."""
    starts = [0, *((values[1:] != values[:-1]).nonzero()[0] + 1).tolist()] if len(values) else []
    runs = [slice(start, end) for start, end in pairwise([*starts, len(values)])]
    return list(zip(values[starts].tolist(), runs, strict=True))
