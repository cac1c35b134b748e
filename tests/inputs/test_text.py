import pytest

from worker.inputs.text import decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("ascii_line_count", [0, 30_000])
def test_decode_text_decodes_supported_encoding(encoding, ascii_line_count):
    text = "tag,unit\n" + "flow,l/min\n" * ascii_line_count + "Pumpe-Süd,°C\n"
    assert decode_text(text.encode(encoding)) == text


def test_decode_text_accepts_empty_input():
    assert decode_text(b"") == ""


def test_decode_text_rejects_binary_data():
    with pytest.raises(UnicodeError, match="not UTF-8, UTF-16 or Windows-1252"):
        decode_text(b"\x89PNG\r\n\x1a\n" + bytes(range(256)))
