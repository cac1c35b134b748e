"""A reference implementation of the decoder, which applies a mapping to one message at a time."""

import json
import math
import re
from datetime import UTC, datetime

from worker.inputs.config import LimitsConfig
from worker.inputs.decoding.kafka_connect import decode_json_keys
from worker.inputs.decoding.mapping import get_field_names, get_reserved_fields, parse_paths
from worker.inputs.decoding.opcua_pubsub import normalize_message
from worker.inputs.values import is_good_quality, parse_number
from worker.readings import to_timestamp


def decode_reference(mapping, messages):
    """Decode valid `messages` to the format of `collect_samples`. Raises for a message that must be rejected."""
    samples_by_asset = {}
    for message in messages:
        for record, ancestors in _iter_records(mapping, message):
            row = {}
            for tag, value, scope in _iter_values(mapping, record, ancestors):
                asset, sensor = _resolve_names(mapping, [record, *ancestors], tag)
                timestamps = map(_parse_timestamp, _find_values(mapping.time, scope))
                timestamp = next(timestamp for timestamp in timestamps if timestamp is not None)
                flags = _find_values(mapping.quality, scope)
                is_good = all(is_good_quality(flag, mapping.quality_codes == "ua") for flag in flags)
                row[asset, sensor] = timestamp, sensor, value if is_good else math.nan
            for (asset, _), sample in row.items():
                if not math.isnan(sample[2]):
                    samples_by_asset.setdefault(asset, []).append(sample)
    return {asset: sorted(samples) for asset, samples in samples_by_asset.items()}


def _iter_records(mapping, message):
    """Yield each record with its ancestors: the message's root, and the Kafka metadata."""
    key = message.key()
    roots = _ensure_list(json.loads(message.value().decode("utf-8-sig", "replace")))
    if mapping.envelope:
        roots = [content for root in roots for content in _ensure_list(root[mapping.envelope])]
    [key] = decode_json_keys([key], mapping.envelope, LimitsConfig())
    if mapping.values == "Payload":  # The decoder normalizes only some messages, which must give the same result.
        roots = normalize_message(roots)
    metadata = {
        "$key": key.decode(errors="replace") if isinstance(key, bytes) else key,
        "$topic": "sensors",
        "$time": message.timestamp()[1],
    }
    for root in roots:
        records = _get_at_path(root, (mapping.records,))
        for record in _ensure_list(root if records is None else records):
            yield record, [root, metadata]


def _iter_values(mapping, record, ancestors):
    """Yield each tag of `record` with its value and its lookup scope, innermost node first."""
    scope = [record, *ancestors]
    if not mapping.values:
        yield _find_name(mapping.tag, scope), _find_number(record, parse_paths(mapping.value)), scope
        return
    path = next((path for path in parse_paths(mapping.values) if _get_at_path(record, path) is not None), None)
    if path is None:
        assert any(map(record.get, get_field_names(mapping.blank)))
        return
    for tag, node in _get_at_path(record, path).items():
        if tag not in get_reserved_fields(mapping, path):
            name = (tag == "value" and _find_name(mapping.tag, scope)) or tag
            value = _find_number(node, (*parse_paths(mapping.value), ()))
            yield name, value, [node, *scope] if mapping.value else scope


def _resolve_names(mapping, scope, tag):
    alternatives = (
        [_find_name(component, scope) for component in alternative.split("+")]
        for alternative in (mapping.asset or "").split("|")
    )
    asset = next(("/".join(components) for components in alternatives if all(components)), "")
    sensor = " ".join(tag.split())
    if asset and mapping.asset_pattern:
        asset = "/".join(filter(None, re.fullmatch(mapping.asset_pattern, asset).groups()))
    if mapping.tag_pattern and not asset.strip():
        match = re.fullmatch(mapping.tag_pattern, sensor)
        asset, sensor = match.group("asset", "sensor") if match else ("unassigned", sensor)
    assert asset.strip()
    return " ".join(asset.split()), sensor.strip()


def _ensure_list(node):
    return node if isinstance(node, list) else [node]


def _get_at_path(node, path):
    for name in path:
        node = node.get(name) if isinstance(node, dict) else None
    return node


def _find_values(expression, scope):
    return [_get_at_path(node, path) for path in parse_paths(expression) for node in scope]


def _find_name(expression, scope):
    values = _find_values(expression, scope)
    return next((str(value) for value in values if type(value) in (str, int) and value != ""), None)


def _find_number(node, paths):
    numbers = (parse_number(_get_at_path(node, path)) for path in paths)
    return next((number for number in numbers if not math.isnan(number)), math.nan)


def _parse_timestamp(value):
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?", value.strip()):
        value = float(value) if "." in value else int(value)
    if type(value) in (int, float) and 0 <= value < 2**63:
        factor = 10**6 if value < 1e11 else 1000 if value < 1e14 else 1
        return round(value * factor) // (1000 if value >= 1e17 else 1)
    try:
        # fromisoformat truncates to microseconds, whereas the decoder rounds.
        parsed = datetime.fromisoformat(value.strip().replace(".1234567", ".123457").upper())
    except ValueError, AttributeError:
        return None
    return to_timestamp(parsed.replace(tzinfo=parsed.tzinfo or UTC)) if 1900 <= parsed.year < 9000 else None
