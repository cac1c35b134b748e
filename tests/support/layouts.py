"""Encoders for each message layout. An encoder takes one row of readings and returns `(key, body)` pairs."""

import json
import math
from dataclasses import replace

from confluent_kafka import Message

from worker.inputs.assembly import assemble_rows, flush_rows
from worker.inputs.config import InputConfig, SourceConfig
from worker.inputs.decoding.decoder import MessageDecoder
from worker.readings import Readings, concatenate_readings, to_datetime

KAFKA_TIMESTAMP_MS = 1_800_000_000_000  # of every message from build_message


def build_message(body, key=None):
    """Build a Kafka message on the topic `sensors`. A `body` other than bytes or None is encoded as JSON."""
    value = body if isinstance(body, bytes | None) else json.dumps(body, separators=(",", ":")).encode()
    key = key.encode() if isinstance(key, str) else key
    return Message(topic="sensors", key=key, value=value, timestamp=(1, KAFKA_TIMESTAMP_MS))


def format_iso_timestamp(timestamp):
    return to_datetime(timestamp).isoformat().replace("+00:00", "Z")


def encode_native(asset, timestamp, values):
    return [(asset, {"asset": asset, "time": format_iso_timestamp(timestamp), "values": values})]


def encode_flat(asset, timestamp, values):
    return [(asset, {"timestamp": timestamp // 1000, **values})]


def _build_telegraf_metric(asset, timestamp, values):
    return {"fields": values, "name": "modbus", "tags": {"host": "edge", "name": asset}, "timestamp": timestamp * 1000}


def encode_telegraf(asset, timestamp, values):
    return [(None, _build_telegraf_metric(asset, timestamp, values))]


def encode_telegraf_batch(asset, timestamp, values):
    items = list(values.items())
    metrics = [_build_telegraf_metric(asset, timestamp, dict(half)) for half in (items[::2], items[1::2])]
    return [(None, {"metrics": metrics})]


def encode_opcua_scalars(asset, timestamp, values):
    data_set = {
        "DataSetWriterId": 1,
        "DataSetWriterName": asset,
        "Timestamp": format_iso_timestamp(timestamp),
        "Payload": values,
    }
    return [(None, {"MessageId": "27", "MessageType": "ua-data", "Messages": [data_set]})]


def encode_opcua(asset, timestamp, values):
    source_timestamp = format_iso_timestamp(timestamp)
    data_values = {tag: {"Value": value, "SourceTimestamp": source_timestamp} for tag, value in values.items()}
    return encode_opcua_scalars(asset, timestamp, data_values)


def encode_sparkplug(asset, timestamp, values):
    metrics = [
        {"name": tag, "timestamp": timestamp // 1000, "dataType": "Double", "value": value}
        for tag, value in values.items()
    ]
    return [(asset, {"timestamp": timestamp // 1000, "metrics": metrics, "seq": 2})]


def encode_kepware(asset, timestamp, values):
    records = [{"id": f"{asset}.{tag}", "v": value, "q": True, "t": timestamp // 1000} for tag, value in values.items()]
    return [(None, {"timestamp": timestamp // 1000, "values": records})]


def encode_single_tag(asset, timestamp, values):
    return [(f"{asset}.{tag}", {"timestamp_ms": timestamp // 1000, "value": value}) for tag, value in values.items()]


def add_connect_envelope(encode):
    """Return an encoder that wraps the bodies from `encode` in Kafka Connect's envelope."""

    def encode_with_envelope(asset, timestamp, values):
        schema = {"type": "struct", "fields": [{"type": "double", "optional": True, "field": tag} for tag in values]}
        return [(key, {"schema": schema, "payload": body}) for key, body in encode(asset, timestamp, values)]

    return encode_with_envelope


PLAIN_LAYOUTS = {
    "native": (encode_native, SourceConfig()),
    "flat": (encode_flat, SourceConfig()),
    "telegraf": (encode_telegraf, SourceConfig(layout="telegraf")),
    "telegraf batch": (encode_telegraf_batch, SourceConfig(layout="telegraf")),
    "opcua": (encode_opcua, SourceConfig(layout="opcua")),
    "opcua bare": (encode_opcua_scalars, SourceConfig(layout="opcua")),
    "sparkplug": (encode_sparkplug, SourceConfig(layout="sparkplug")),
    "kepware": (encode_kepware, SourceConfig(layout="kepware")),
    "tag": (encode_single_tag, SourceConfig(layout="tag")),
}
LAYOUTS = PLAIN_LAYOUTS | {
    f"connect {name}": (add_connect_envelope(encode), replace(source, envelope="payload"))
    for name, (encode, source) in PLAIN_LAYOUTS.items()
}


def build_messages(encode, *fleet):
    """Encode the readings in `fleet`, interleaved by row. The kepware layout needs asset names of the form `a.b`."""
    messages = []
    for row_index in range(len(fleet[0])):
        for readings in fleet:
            values = dict(zip(readings.sensors, readings.values[row_index].tolist(), strict=True))
            pairs = encode(readings.asset, int(readings.times[row_index]), values)
            messages += [build_message(body, key) for key, body in pairs]
    return messages


def create_decoder(source=None, **input_settings):
    """Create a decoder for one source, by default the native layout."""
    return MessageDecoder(InputConfig(sources=(source or SourceConfig(),), **input_settings))


def decode_and_assemble(messages, source=None, batch_size=1000, **input_settings):
    """Return the decoded and assembled rows by asset, and the rejection reasons by message index."""
    config = InputConfig(sources=(source or SourceConfig(),), **input_settings)
    decoder = MessageDecoder(config)
    chunks_by_asset = {}
    states = {}
    rejected = {}
    for start in range(0, len(messages), batch_size):
        decoded = decoder.decode_messages("sensors", messages[start : start + batch_size])
        rejected |= {start + index: reason for index, reason in decoded.rejected}
        for block in decoded.keyed + decoded.unkeyed:
            if not isinstance(block, Readings):
                states[block.asset], block = assemble_rows(states.get(block.asset), block, config.assembly)
            chunks_by_asset.setdefault(block.asset, []).append(block)
    for asset, state in states.items():
        chunks_by_asset[asset].append(flush_rows(state, config.assembly)[1])
    return {asset: concatenate_readings(chunks) for asset, chunks in chunks_by_asset.items()}, rejected


def collect_samples(decoded):
    """Return the non-missing values of a DecodedBatch by asset, as sorted `(timestamp, sensor, value)` tuples."""
    samples_by_asset = {}
    for block in decoded.keyed + decoded.unkeyed:
        if isinstance(block, Readings):
            times = block.times.repeat(len(block.sensors))
            sensors = block.sensors * len(block)
        else:
            times = block.times
            sensors = [block.sensors[column] for column in block.columns]
        for timestamp, sensor, value in zip(times.tolist(), sensors, block.values.ravel().tolist(), strict=True):
            if not math.isnan(value):
                samples_by_asset.setdefault(block.asset, []).append((timestamp, sensor, value))
    return {asset: sorted(samples) for asset, samples in samples_by_asset.items()}
