"""Reads a file, gzipped or not, as chunks of whole lines in bounded memory."""

import gzip
import io
from collections.abc import Buffer, Iterator
from pathlib import Path
from typing import BinaryIO, cast, override

from worker.errors import InvalidInputError
from worker.inputs.files.options import MAX_LINE_LENGTH
from worker.inputs.text import decode_text

DECODE_BLOCK_BYTES = 4_000_000  # even, so that blocks are aligned to UTF-16 code units
_GZIP_MAGIC = b"\x1f\x8b"


def open_binary(path: Path) -> BinaryIO:
    """Open `path` for reading, decompressing it if its content is gzip."""
    with path.open("rb") as file:
        is_gzip = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    return cast(BinaryIO, gzip.open(path)) if is_gzip else path.open("rb")


def iter_text_chunks(path: Path, encoding: str | None, chunk_length: int) -> Iterator[str]:
    """Yield about `chunk_length` characters at a time, as whole lines ending in "\\n".

    A chunk ends inside quotes only if they stay open for more than MAX_LINE_LENGTH characters. With no `encoding`,
    `decode_text` decodes the file. Raises InvalidInputError for binary content or an overlong line.
    """
    with open_binary(path) as file:
        stream = file if encoding else io.BufferedReader(_Utf8Transcoder(file))
        with io.TextIOWrapper(stream, encoding or "utf-8", errors="replace") as text_file:
            while chunk := text_file.read(chunk_length):
                chunk += _read_to_row_end(text_file, chunk)
                _validate_line_lengths(chunk)
                yield chunk.removeprefix("\ufeff")


def _validate_line_lengths(chunk: str) -> None:
    start = 0
    while len(chunk) - start > MAX_LINE_LENGTH:
        if not (start := chunk.rfind("\n", start, start + MAX_LINE_LENGTH + 1) + 1):
            raise InvalidInputError(f"a line is longer than the limit of {MAX_LINE_LENGTH:,} characters")


def _read_to_row_end(file: io.TextIOBase, chunk: str) -> str:
    lines = [file.readline(MAX_LINE_LENGTH + 1)]
    # A membership test is much faster than a count, and most files have no quotes.
    quote_count = (chunk.count('"') if '"' in chunk else 0) + lines[0].count('"')
    remaining_length = MAX_LINE_LENGTH
    while quote_count % 2 and remaining_length > 0 and lines[-1]:
        lines.append(file.readline(MAX_LINE_LENGTH + 1))
        quote_count += lines[-1].count('"')
        remaining_length -= len(lines[-1])
    return "".join(lines)


class _Utf8Transcoder(io.RawIOBase):
    """Presents `file` as UTF-8. It is decoded block by block, because it may be larger than memory."""

    def __init__(self, file: BinaryIO) -> None:
        self._blocks = _iter_blocks(file)
        self._buffer = io.BytesIO()
        self._is_known_text = False

    @override
    def readable(self) -> bool:
        return True

    @override
    def readinto(self, buffer: Buffer, /) -> int:
        while not (byte_count := self._buffer.readinto(buffer)) and (block := next(self._blocks, None)):
            try:
                self._buffer = io.BytesIO(self._transcode_block(block))
            except UnicodeError:
                raise InvalidInputError(
                    "not CSV, Parquet, xlsx or JSON Lines; if it is text, specify its --encoding"
                ) from None
        return byte_count

    def _transcode_block(self, block: bytes) -> bytes:
        # Detection takes as long as parsing, and ASCII is the same in every supported encoding but UTF-16.
        if self._is_known_text and block.isascii() and b"\0" not in block:
            return block
        self._is_known_text = True
        return decode_text(block).encode()


def _iter_blocks(file: BinaryIO) -> Iterator[bytes]:
    """Yield blocks that end on character boundaries."""
    block = file.read(DECODE_BLOCK_BYTES)
    while len(next_block := file.read(DECODE_BLOCK_BYTES)) == DECODE_BLOCK_BYTES:
        # In every supported encoding, a character ends at an even offset that follows two bytes below 0x80.
        even_offsets = range(len(block), len(block) // 2, -2)
        end = next((offset for offset in even_offsets if block[offset - 2 : offset].isascii()), len(block))
        yield block[:end]
        block = block[end:] + next_block
    yield block + next_block  # a remainder of a few bytes could not be decoded reliably by itself
