"""Parsing of sensor values and quality flags, for messages and files."""

import math
import re
import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any

import msgspec
import numpy as np

from worker.readings import BoolArray, Float64Array, IndexArray

BOOLEAN_WORDS = frozendict(
    dict.fromkeys(("true", "on", "yes", "open", "opened", "running", "run", "active"), 1.0)
    | dict.fromkeys(("false", "off", "no", "closed", "close", "stopped", "stop", "inactive"), 0.0)
)
# Historians write 1E+30 or the largest float32 for a missing value. The margin covers 1E+30 rounded to float32.
MIN_SENTINEL_MAGNITUDE = 0.999e30
MAX_ARRAY_LENGTH = 64  # Each element of an array is a sensor. A longer array is a waveform, and is not read.

_DECIMAL_PATTERN = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.ASCII)
_GOOD_QUALITY_PATTERN = re.compile(r"^(ok|true|yes|valid|normal)(?![a-z])|good")
_BAD_QUALITY_PATTERN = re.compile(r"bad|uncertain|not?[ _]?good")
# Niagara writes a set of flags in braces. The others, such as {alarm} and {overridden}, leave the value valid.
_BAD_NIAGARA_STATUS_PATTERN = re.compile(r"down|fault|stale|disabled|null|bad")


def parse_number(value: Any) -> float:
    """Convert a number, a numeric string or a Boolean word to a float. A sentinel or any other value gives NaN."""
    if isinstance(value, str):
        text = value.strip().lower()
        value = float(text) if _DECIMAL_PATTERN.fullmatch(text) else BOOLEAN_WORDS.get(text)
    return float(value) if isinstance(value, int | float) and abs(value) < MIN_SENTINEL_MAGNITUDE else math.nan


def parse_numbers(values: list[Any]) -> Float64Array:
    """Apply `parse_number` to each of `values`."""
    numbers = np.empty(len(values))
    try:
        struct.pack_into(f"{len(values)}d", numbers.data, 0, *values)  # three times as fast as NumPy's conversion
    except struct.error, OverflowError:
        try:
            numbers[:] = msgspec.convert(values, list[float | None], strict=False)  # nulls and numeric strings
        except msgspec.ValidationError, UnicodeError:
            numbers[:] = [value if type(value) is float else parse_number(value) for value in values]
    numbers[np.abs(numbers) >= MIN_SENTINEL_MAGNITUDE] = np.nan
    return numbers


def to_index_array(values: Sequence[int]) -> IndexArray:
    """Equivalent to `np.array(values, np.intp)`, and several times as fast."""
    try:
        return np.frombuffer(bytearray(values), np.uint8).astype(np.intp)
    except ValueError:
        return np.frombuffer(bytearray(struct.pack(f"{len(values)}n", *values)), np.intp)


def is_good_quality(flag: Any, is_opc_ua: bool = False) -> bool:
    """Return whether a quality flag marks its value as valid. None is good; an uncertain or unknown flag is not.

    A good numeric flag is 1 or OPC DA's 192 to 255, or with `is_opc_ua` a status code whose severity is Good.
    """
    if isinstance(flag, dict):
        flag = flag.get("Code", flag.get("Symbol", not flag))
    if isinstance(flag, str):
        text = flag.strip().lower()
        if text.startswith("{") and text.endswith("}"):
            return not _BAD_NIAGARA_STATUS_PATTERN.search(text)
        if not _DECIMAL_PATTERN.fullmatch(text):
            return not text or bool(_GOOD_QUALITY_PATTERN.search(text) and not _BAD_QUALITY_PATTERN.search(text))
        flag = float(text)
    if flag is None or isinstance(flag, bool):
        return flag is not False
    return isinstance(flag, int | float) and (0 <= flag < 2**30 if is_opc_ua else flag == 1 or 192 <= flag <= 255)


def compute_quality_mask(flags: list[Any], is_opc_ua: bool) -> BoolArray:
    """Apply `is_good_quality` to each of `flags`."""
    if flags.count(True) == len(flags):
        return np.ones(len(flags), bool)
    try:
        is_good_cached = lru_cache(None, typed=True)(is_good_quality)
        return to_index_array(list(map(is_good_cached, flags, repeat(is_opc_ua)))) > 0
    except TypeError:  # a JSON object or list is unhashable
        return np.array([is_good_quality(flag, is_opc_ua) for flag in flags])
