"""Parsing of JSON payloads with msgspec, within the size and nesting limits."""

import re
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from detectors.jit.decorators import kernel
from worker.errors import InvalidInputError
from worker.inputs.config import LimitsConfig
from worker.inputs.decoding.structs import AdaptiveParsers
from worker.inputs.values import to_index_array
from worker.readings import BoolArray, IndexArray

_parse_untyped = msgspec.json.Decoder().decode
_parse_with_overflow = msgspec.json.Decoder(float_hook=float).decode  # a float that is out of range becomes infinite

# Group 1 is the text up to the next NaN or Infinity outside a string; the pattern never backtracks.
_NON_FINITE_PATTERN = re.compile(r'((?:[^"NI]++|"(?:[^"\\]++|\\.)*+"?)*+)(?:((?<!-)NaN|Infinity)|.|\Z)', re.DOTALL)
_JSON_START_PATTERN = re.compile(rb"(?:\xef\xbb\xbf)?\s*+[\[{\0]")  # A zero byte starts Schema Registry's framing.
_OVERFLOWING_NUMBER = "1e999"
# An escaped backslash, a surrogate pair, or an unpaired surrogate (group 1).
_SURROGATE_PATTERN = re.compile(r"\\\\|\\u(?i:d[89ab][\da-f]{2})\\u(?i:d[c-f][\da-f]{2})|(\\u(?i:d[89a-f][\da-f]{2}))")


def parse_payloads(
    payloads: list[Any], limits: LimitsConfig, typed_parsers: AdaptiveParsers | None, rejected: dict[int, str]
) -> tuple[list[Any], IndexArray]:
    """Return the root node and the index of each payload that is JSON within `limits`.

    The reason for each other payload is added to `rejected`, by index. All nodes come from the first parser that
    accepts every valid payload, so a malformed message does not move its batch to a slower parser.
    """
    _check_limits(payloads, limits, rejected)
    for parse in (*(typed_parsers or ()), _parse_untyped):
        roots: list[Any] = []
        indices = [index for index in range(len(payloads)) if index not in rejected] if rejected else None
        payload_count = len(payloads if indices is None else indices)
        remaining_payloads = iter(payloads) if indices is None else map(payloads.__getitem__, indices)
        malformed_count = 0
        while len(roots) + malformed_count < payload_count:
            with suppress(msgspec.DecodeError, UnicodeError):
                roots.extend(map(parse, remaining_payloads))  # on an error, extend keeps the nodes parsed so far
                break
            position = len(roots) + malformed_count
            failed_index = position if indices is None else indices[position]
            try:
                root = parse_lenient_json(payloads[failed_index])
            except InvalidInputError as error:
                rejected[failed_index] = str(error)
                malformed_count += 1
                continue
            if typed_parsers and parse is not _parse_untyped:
                typed_parsers.generalize_for_message(payloads[failed_index])
                break
            roots.append(root)
        if len(roots) + malformed_count == payload_count:
            break
    all_indices = np.arange(len(payloads))
    return roots, np.delete(all_indices, list(rejected)) if rejected else all_indices


def starts_like_json(payload: bytes) -> bool:
    """Return whether `payload` starts as a JSON object or list does, and so is in no other encoding."""
    return _JSON_START_PATTERN.match(payload) is not None


def parse_payload(payload: bytes, limits: LimitsConfig) -> Any:
    """Parse one payload of valid size. Raises InvalidInputError unless it is JSON within the nesting limit."""
    rejected: dict[int, str] = {}
    if payload.count(b"{") + payload.count(b"[") > limits.nesting:
        _check_limits([payload], limits, rejected)
    if rejected:
        raise InvalidInputError(rejected[0])
    return parse_lenient_json(payload)


def validate_payload_size(payload: bytes | None, limits: LimitsConfig) -> None:
    """Raise InvalidInputError if `payload` is empty or exceeds `limits`."""
    if not payload or len(payload) > limits.message_bytes:
        rejected: dict[int, str] = {}
        _check_limits([payload], limits, rejected)
        raise InvalidInputError(rejected[0])


def parse_lenient_json(payload: bytes) -> Any:
    """Parse JSON that may have a byte order mark, invalid Unicode, NaN or Infinity, all of which gateways send.

    Invalid Unicode becomes U+FFFD, and a non-finite number becomes infinity, which is a missing value like NaN.
    Raises InvalidInputError for any other syntax error.
    """
    try:
        return _parse_untyped(payload)
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = "if it is from Schema Registry, set inputs.registry.url" if payload[0] == 0 else str(error)
    text = payload.decode("utf-8-sig", "replace")
    if "NaN" in text or "Infinity" in text:
        text = _NON_FINITE_PATTERN.sub(_replace_non_finite, text)
    if "\\u" in text:
        text = _SURROGATE_PATTERN.sub(lambda match: "\ufffd" if match[1] else match[0], text)
    try:
        return _parse_with_overflow(text)
    except msgspec.DecodeError:
        raise InvalidInputError(f"the message is not JSON: {cause.removeprefix('JSON is malformed: ')}") from None


def _replace_non_finite(match: re.Match[str]) -> str:
    # The spaces keep the replacement from merging with an adjacent token into a valid number.
    return f"{match[1].removesuffix('-')} {_OVERFLOWING_NUMBER} " if match[2] else match[0]


def _check_limits(payloads: list[Any], limits: LimitsConfig, rejected: dict[int, str]) -> None:
    """Add each payload that is empty, too large or too deeply nested to `rejected`."""
    try:
        sizes = to_index_array(list(map(len, payloads)))
    except TypeError:  # a tombstone is None
        payloads = [payload or b"" for payload in payloads]
        sizes = to_index_array(list(map(len, payloads)))
    for index in (sizes == 0).nonzero()[0].tolist():
        rejected[index] = "the message is empty"
    for index in (sizes > limits.message_bytes).nonzero()[0].tolist():
        rejected[index] = f"the message is over {limits.message_bytes:,} bytes (inputs.limits.message_bytes)"
    if sizes.max(initial=0) > 2 * limits.nesting:
        is_too_deep = _find_excess_nesting(np.frombuffer(b"".join(payloads), np.uint8), sizes, limits.nesting)
        for index in is_too_deep.nonzero()[0].tolist():
            rejected.setdefault(index, f"the message is nested over {limits.nesting} deep (inputs.limits.nesting)")


@kernel
def _find_excess_nesting(payloads: NDArray[np.uint8], sizes: IndexArray, max_depth: int) -> BoolArray:
    """Return whether each of the concatenated `payloads` nests deeper than `max_depth`.

    `byte | 32` maps a square bracket to the corresponding brace.
    """
    is_too_deep = np.zeros(len(sizes), np.bool_)
    start = 0
    for index, size in enumerate(sizes):
        payload = payloads[start : start + size]
        start += size
        opening_count = np.int32(0)
        for offset in range(len(payload)):  # this loop is vectorized, and clears nearly every message
            opening_count = np.int32(opening_count + (np.uint8(payload[offset] | 32) == ord("{")))
        if opening_count <= max_depth or size <= 2 * max_depth:  # a shorter payload cannot close every bracket
            continue
        depth = 0
        is_in_string = False
        is_escaped = False
        for byte in payload:
            if is_in_string:
                is_in_string = is_escaped or byte != ord('"')
                is_escaped = not is_escaped and byte == ord("\\")
            elif depth <= max_depth:
                is_in_string = byte == ord('"')
                depth += (byte | 32 == ord("{")) - (byte | 32 == ord("}"))
        is_too_deep[index] = depth > max_depth
    return is_too_deep
