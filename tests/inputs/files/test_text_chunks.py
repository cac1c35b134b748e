"""Decoding of files that span several blocks."""

import pytest

from worker.inputs.files.text_chunks import iter_text_chunks

ASCII_LINES = "2026-03-13 10:00,pump-1,1.5\n" * 100


def read_text(path, encoding=None):
    return "".join(iter_text_chunks(path, encoding, 500))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_non_ascii_name_after_first_block_is_decoded(write_file, small_chunks, encoding):
    text = ASCII_LINES + "2026-03-13 10:00,Pumpe-Süd,1.5\n"
    assert read_text(write_file(text.encode(encoding))) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_block_boundary_splits_no_character_or_line_ending(write_file, small_chunks, encoding):
    for padding_length in range(50):
        text = "x" * padding_length + "2026-03-13 10:00,Süd 流量 \N{FACTORY},1.5\n" * 100
        assert read_text(write_file(text.replace("\n", "\r\n").encode(encoding))) == text


def test_explicit_encoding_replaces_only_invalid_bytes(write_file):
    assert read_text(write_file("Süd\n".encode() + b"\xff\n"), "utf-8") == "Süd\n\ufffd\n"
