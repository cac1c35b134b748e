"""The messages of the records topic, which carry scored readings from the scorer to the recorder."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec

from worker.store.blocks import RecordChunk
from worker.stream.serialization import encode_in_parts

KEY_COUNT = 16  # An asset always has the same key, which keeps its chunks in order.
CHUNKS_KEY = "chunks"

# Release 0.1.0 wrote a single chunk in each message.
_decode_value = msgspec.msgpack.Decoder(RecordChunk | dict[str, list[RecordChunk]]).decode


def encode_record_messages(chunks: Iterable[RecordChunk]) -> Iterator[tuple[str, bytes]]:
    """Yield the key and the value of each message. Many assets share one, since a message costs more than a reading."""
    chunks_by_key = defaultdict(list)
    for chunk in chunks:
        chunks_by_key[zlib.crc32(chunk.asset.encode()) % KEY_COUNT].append(chunk)
    for key, key_chunks in chunks_by_key.items():
        for value in encode_in_parts(key_chunks, _encode_chunks):
            yield str(key), value


def decode_record_message(value: bytes) -> list[RecordChunk]:
    """Raises ValueError if `value` is malformed."""
    decoded: RecordChunk | dict[str, list[RecordChunk]] = _decode_value(value)
    return [decoded] if isinstance(decoded, RecordChunk) else decoded.get(CHUNKS_KEY, [])


def _encode_chunks(chunks: list[RecordChunk]) -> bytes:
    return msgspec.msgpack.encode({CHUNKS_KEY: chunks})
