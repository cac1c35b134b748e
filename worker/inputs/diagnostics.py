"""Diagnostics for `plantwatch check`: how a sample of messages decodes, and whether it matches the models."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import msgspec
import numpy as np

from worker.formatting import format_list
from worker.inputs.decoding.batch import KafkaMessage
from worker.inputs.decoding.decoder import DecodedBatch, MessageDecoder, format_layout_settings
from worker.inputs.decoding.mapping import OPC_UA_ASSET_WITHOUT_PUBLISHER
from worker.inputs.decoding.tag_resolver import UNASSIGNED_ASSET
from worker.inputs.merged_series import MERGED_SERIES_ADVICE, describe_merged_telegraf_series, find_overwritten_assets
from worker.readings import Readings, Samples, to_datetime

MAX_DETAIL_LINES = 12
MAX_LISTED_ASSETS = 200
MAX_COMPARED_METRICS = 20_000
SPARKPLUG_PATTERN_WITHOUT_GROUP = r"(?:spBv1\.0/[^/]+/[^/]+/)?(?P<asset>.+)"  # The asset names of release 0.1.0.
# By layout, the settings that give the asset names of release 0.1.0.
_PREVIOUS_NAME_SETTINGS = frozendict(
    sparkplug=f"asset_pattern = '{SPARKPLUG_PATTERN_WITHOUT_GROUP}'",
    opcua=f'asset = "{OPC_UA_ASSET_WITHOUT_PUBLISHER}"',
    telegraf='asset = "tags.asset|tags.machine|tags.device|tags.name|tags.host|name"',
)
_RAW_KEY_SETTING = 'asset = "asset|$raw_key"'


class CheckResult(msgspec.Struct, frozen=True):
    """The result of one check. The field names are the keys of `plantwatch check --json`."""

    status: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    details: Sequence[str] = ()


class InputDiagnostics:
    """Call `check_messages` for each topic, and then `check_models` once."""

    def __init__(self, decoder: MessageDecoder) -> None:
        self._decoder = decoder
        self._received_sensors: dict[str, dict[str, bool]] = {}  # asset -> sensor -> whether any value was valid
        self._assembled_assets: set[str] = set()
        self._layouts: dict[str, str] = {}  # by asset

    def check_messages(
        self, topic: str, messages: Sequence[KafkaMessage], example_count: int, subject: str = ""
    ) -> Iterator[CheckResult]:
        """Decode a sample of `topic`, and show the decoding of its last `example_count` messages."""
        subject = subject or topic
        decoded = self._decoder.decode_messages(topic, messages)
        blocks = decoded.keyed + decoded.unkeyed
        for block in blocks:
            self._record_sensors(block)
        example_messages = messages[max(0, len(messages) - example_count) :]
        examples = [line for message in example_messages for line in self._describe_message(topic, message)]
        accepted_count = len(messages) - len(decoded.rejected)
        asset_count = len({block.asset for block in blocks})
        source = self._decoder.find_source(topic)
        self._layouts |= {block.asset: source.layout for block in blocks if source}
        text = (
            f"{accepted_count:,} of the newest {len(messages):,} messages are read with "
            f"{source and format_layout_settings(source)}; assets: {asset_count:,}"
        )
        yield CheckResult("ok" if 2 * accepted_count > len(messages) and blocks else "FAIL", subject, text, examples)
        if decoded.rejected:
            reason_counts = Counter(reason for _, reason in decoded.rejected).most_common(MAX_DETAIL_LINES)
            details = [f"{count:,}: {reason}" for reason, count in reason_counts]
            yield CheckResult("note", subject, f"{len(decoded.rejected):,} would go to the dead letters", details)
        if decoded.unreadable:
            counts = Counter((value.asset, value.sensor) for value in decoded.unreadable).most_common(MAX_DETAIL_LINES)
            details = [f"{count:,}: {sensor} of {asset}" for (asset, sensor), count in counts]
            text = f"{len(decoded.unreadable):,} values are not numbers and are missing; the tag table can ignore a tag"
            yield CheckResult("note", subject, text, details)
        if assets := find_overwritten_assets(decoded):
            text = f"{format_list(assets)}: a sensor has several values for one time: {MERGED_SERIES_ADVICE}"
            yield CheckResult("FAIL", subject, text)
        elif details := describe_merged_telegraf_series(
            self._decoder, topic, messages, dict(decoded.rejected), MAX_COMPARED_METRICS
        ):
            text = "series that differ in these fields are merged: add them to the source's `asset` or `series`"
            yield CheckResult("FAIL", subject, text, details[:MAX_DETAIL_LINES])

    def list_sensors(self, topic: str, messages: Sequence[KafkaMessage]) -> list[str]:
        """Return a line for each asset in `messages`, with its sensors."""
        decoded = self._decoder.decode_messages(topic, messages)
        sensors_by_asset: dict[str, set[str]] = {}
        for block in decoded.keyed + decoded.unkeyed:
            sensors_by_asset.setdefault(block.asset, set()).update(block.sensors)
        lines = [f"{asset}: {format_list(sorted(sensors), 50)}" for asset, sensors in sorted(sensors_by_asset.items())]
        omitted_count = len(lines) - MAX_LISTED_ASSETS
        return lines[:MAX_LISTED_ASSETS] + ([f"and {omitted_count:,} more"] if omitted_count > 0 else [])

    def check_models(self, model_sensors: Mapping[str, Sequence[str]]) -> Iterator[CheckResult]:
        """Compare the sensors received so far with `model_sensors`, the sensors of each asset's model."""
        received_sensors = dict(self._received_sensors)
        complete_assets = []
        unknown_sensor_lines = []
        if unassigned_tags := received_sensors.pop(UNASSIGNED_ASSET, None):
            text = f"no asset for {format_list(list(unassigned_tags))}: add them to the tag table"
            yield CheckResult("FAIL", "tags", text)
        for asset in sorted(received_sensors.keys() & model_sensors.keys()):
            received = received_sensors[asset]
            valid_names = {sensor.casefold() for sensor, has_valid_value in received.items() if has_valid_value}
            unknown_names = valid_names - {sensor.casefold() for sensor in model_sensors[asset]}
            if missing_sensors := [sensor for sensor in model_sensors[asset] if sensor.casefold() not in valid_names]:
                text = f"its model expects {format_list(missing_sensors)}, and gets no good value"
                if asset in self._assembled_assets and valid_names and not unknown_names:
                    yield CheckResult("note", asset, f"{text}: for tags sent only on change, try a larger --sample")
                else:
                    yield CheckResult("FAIL", asset, f"{text}; the messages have {format_list(list(received))}")
            else:
                complete_assets.append(asset)
            if unknown_sensors := [sensor for sensor in received if sensor.casefold() in unknown_names]:
                unknown_sensor_lines.append(f"{asset}: {format_list(unknown_sensors)}")
        if complete_assets:
            yield CheckResult("ok", "models", f"every sensor arrives for {format_list(complete_assets)}")
        if untrained_assets := sorted(received_sensors.keys() - model_sensors.keys()):
            text = f"recorded but not scored until `plantwatch train`: {format_list(untrained_assets)}"
            yield CheckResult("note", "models", text)
        if absent_assets := sorted(model_sensors.keys() - received_sensors.keys()):
            yield CheckResult("note", "models", f"a model, but no message in the sample: {format_list(absent_assets)}")
        for asset in absent_assets:
            if new_names := [name for name in untrained_assets if _is_renamed(asset, name, self._layouts[name])]:
                text = (
                    f"its readings arrive as {format_list(new_names)}, which has no model: to keep the name,"
                    f" give the source {_PREVIOUS_NAME_SETTINGS.get(self._layouts[new_names[0]], _RAW_KEY_SETTING)}"
                )
                yield CheckResult("FAIL", asset, text)
        if unknown_sensor_lines:
            text = "sensors that are recorded but in no model"
            yield CheckResult("note", "models", text, unknown_sensor_lines[:MAX_DETAIL_LINES])

    def _record_sensors(self, block: Readings | Samples) -> None:
        is_valid = ~np.isnan(block.values)
        if isinstance(block, Samples):
            self._assembled_assets.add(block.asset)
            valid_counts = np.bincount(block.columns[is_valid], minlength=len(block.sensors))
        else:
            valid_counts = is_valid.sum(axis=0)
        received = self._received_sensors.setdefault(block.asset, {})
        for sensor, valid_count in zip(block.sensors, valid_counts.tolist(), strict=True):
            received[sensor] = received.get(sensor, False) or valid_count > 0

    def _describe_message(self, topic: str, message: KafkaMessage) -> list[str]:
        """Return the truncated message, followed by the result of decoding it."""
        key = (message.key() or b"").decode(errors="replace")
        value = (message.value() or b"").decode(errors="replace")
        text = " ".join(value[:2000].split()) or "(nothing)"
        if not text.isprintable():
            text = f"({len(message.value()):,} bytes of binary data)"
        heading = (f"key {key[:80]}: " if key else "") + text[:160] + ("..." if len(text) > 160 else "")
        result_lines = _describe_decoded_batch(self._decoder.decode_messages(topic, [message]))
        return [heading, *(f"  -> {line}" for line in result_lines[:MAX_DETAIL_LINES])]


def _is_renamed(previous_name: str, name: str, layout: str) -> bool:
    """Return whether release 0.1.0 gave `previous_name` to the asset that `layout` now calls `name`."""
    if layout == "telegraf":
        return name.rpartition("/")[0] == previous_name
    if layout in _PREVIOUS_NAME_SETTINGS:
        return name.endswith(f"/{previous_name}")
    return f'"{name}"' in previous_name


def _describe_decoded_batch(decoded: DecodedBatch) -> list[str]:
    lines = [f"rejected: {reason}" for _, reason in decoded.rejected]
    for block in decoded.keyed + decoded.unkeyed:
        if isinstance(block, Samples):
            sensors = tuple(block.sensors[column] for column in block.columns)
        else:
            sensors = block.sensors * len(block)
        values = [f"{value:.10g}".replace("nan", "missing") for value in block.values.ravel()]
        assignments = [f"{sensor}={value}" for sensor, value in zip(sensors, values, strict=True)]
        timestamp = to_datetime(block.times[0]).isoformat().replace("+00:00", "Z")
        lines.append(f"{block.asset} at {timestamp}: {format_list(assignments)}")
    return lines or ["no readings"]
