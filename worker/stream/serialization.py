"""The JSON messages of the sensor, scores and dead-letter topics.

Field names are published keys, and the classes' docstrings are the descriptions in docs/schemas.
"""

from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import compress
from typing import Any, Literal

import msgspec
import numpy as np
from confluent_kafka import Message

from worker.monitoring.messages import OUTCOME_REASONS, OUTCOME_STATUSES, TIERS, Tier
from worker.monitoring.score_batches import ScoreBatch
from worker.readings import Readings
from worker.stream.json_templates import PLACEHOLDER, render_messages

MAX_DEAD_LETTER_VALUE_BYTES = 700_000
MESSAGE_OVERHEAD_BYTES = 512  # Kafka's batch and record headers, and the compression frame.
MAX_DEAD_LETTER_KEY_BYTES = 4096
MAX_REASON_LENGTH = 1000
VARIANT_CODE_BYTES = 4
MAX_PART_BYTES = 200_000

type EncodedMessage = tuple[bytes | None, bytes]  # key, value


class Score(msgspec.Struct, omit_defaults=True, gc=False):
    """The scoring result for one reading."""

    asset: str
    time: datetime
    status: Literal["normal", "anomalous", "unscored"]
    score: float | None
    incdgof: float | None
    tier: Tier | None
    model: int | None
    values: dict[str, float]
    reason: str | None = None
    missing: list[str] | None = None
    outside_trained_range: bool = False


class NativeReading(msgspec.Struct, gc=False):
    """One reading."""

    asset: str
    time: datetime
    values: dict[str, float]


class DeadLetter(msgspec.Struct):
    """A rejected message. `key` and `value` are its bytes, and `size` is the value's length before truncation."""

    reason: str
    topic: str
    partition: int
    offset: int
    size: int
    key: bytes | None
    value: bytes | None


encode_json = msgspec.json.Encoder().encode


def encode_readings(readings: Readings) -> Iterator[bytes]:
    """Yield a NativeReading message for each row, without the missing values."""

    def build_template(finite_mask: bytes) -> bytes:
        return encode_json(NativeReading(PLACEHOLDER, PLACEHOLDER, _build_placeholders(readings.sensors, finite_mask)))

    # Numba would compile another kernel for a read-only or strided array.
    values = np.require(readings.values, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    assets = [encode_json(readings.asset)] * len(readings)
    return render_messages(build_template, assets, readings.times, values, np.empty((len(readings), 0), np.uint8))


def encode_scores(batch: ScoreBatch) -> Iterator[bytes]:
    """Yield a Score message for each row."""
    scores = batch.rows
    readings = scores.readings
    numbers = np.concatenate([scores.score[:, None], scores.incdgof[:, None], readings.values], axis=1)
    extrapolated_mask = np.zeros(len(readings), np.bool_) if scores.extrapolated is None else scores.extrapolated
    # Assets with the same model version and sensor names are one variant, and share their templates.
    input_sensors = [block.sensors for block in batch.readings]
    asset_variants = list(zip(batch.model_versions, input_sensors, batch.model_sensors, strict=True))
    variant_indices = {variant: index for index, variant in enumerate(dict.fromkeys(asset_variants))}
    variants = list(variant_indices)
    variant_codes = np.array(list(map(variant_indices.get, asset_variants)), "<u4").repeat(np.diff(batch.row_offsets))
    code_columns = [variant_codes.view(np.uint8).reshape(-1, VARIANT_CODE_BYTES)]
    code_columns += [column[:, None] for column in (scores.outcome, scores.tier, extrapolated_mask.view(np.uint8))]
    if scores.missing is not None:
        code_columns.append(scores.missing.view(np.uint8))

    def build_template(signature: bytes) -> bytes:
        codes = signature[numbers.shape[1] :]
        model_version, sensors, model_sensors = variants[int.from_bytes(codes[:VARIANT_CODE_BYTES], "little")]
        outcome, tier, is_extrapolated, *missing_mask = codes[VARIANT_CODE_BYTES:]
        status: Any = OUTCOME_STATUSES[outcome]
        template = Score(
            asset=PLACEHOLDER,
            time=PLACEHOLDER,
            status=status,
            score=PLACEHOLDER if signature[0] else None,
            incdgof=PLACEHOLDER if signature[1] else None,
            tier=TIERS[tier],
            model=model_version,
            values=_build_placeholders(sensors, signature[2:]),
            reason=OUTCOME_REASONS[outcome],
            missing=list(compress(model_sensors, missing_mask)) or None,
            outside_trained_range=bool(is_extrapolated),
        )
        return encode_json(template)

    assets = batch.repeat_for_rows([encode_json(block.asset) for block in batch.readings])
    return render_messages(build_template, assets, readings.times, numbers, np.concatenate(code_columns, axis=1))


def encode_in_parts[Item](items: list[Item], encode: Callable[[list[Item]], bytes]) -> Iterator[bytes]:
    """Yield consecutive parts of `items`, each encoded in at most MAX_PART_BYTES unless it is a single item."""
    if not items:
        return
    value = encode(items)
    if len(value) <= MAX_PART_BYTES or len(items) == 1:
        yield value
        return
    part_length = max(1, len(items) * MAX_PART_BYTES // len(value))
    for start in range(0, len(items), part_length):
        yield from encode_in_parts(items[start : start + part_length], encode)


def encode_dead_letter(message: Message, reason: str, max_bytes: int) -> EncodedMessage:
    """Return the dead letter for `message`, truncated so that a topic limited to `max_bytes` accepts it."""
    key = message.key()
    key = key and key[: min(MAX_DEAD_LETTER_KEY_BYTES, max_bytes // 8)]
    value = message.value()
    dead_letter = DeadLetter(
        reason=reason[: min(MAX_REASON_LENGTH, max_bytes // 24)],  # JSON escapes a character in up to 6 bytes.
        topic=message.topic() or "",
        partition=message.partition() or 0,
        offset=message.offset() or 0,
        size=len(value or b""),
        key=key,
        value=None,
    )
    # Compression expands incompressible data by up to 1 byte in 255.
    free_bytes = max_bytes - max_bytes // 255 - MESSAGE_OVERHEAD_BYTES - len(key or b"") - len(encode_json(dead_letter))
    base64_capacity = max(0, free_bytes) // 4 * 3
    dead_letter.value = value and value[: min(MAX_DEAD_LETTER_VALUE_BYTES, base64_capacity)]
    return key, encode_json(dead_letter)


def _build_placeholders(sensors: tuple[str, ...], finite_mask: bytes) -> dict[str, float]:
    return dict.fromkeys(compress(sensors, finite_mask), PLACEHOLDER)
