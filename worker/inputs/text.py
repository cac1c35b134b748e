"""Decoding of bytes to text, for exports and tag tables."""

lazy import chardet

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_MAX_INVALID_PER_MULTIBYTE = 4


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252 `data`, without its byte order mark. Undecodable bytes become U+FFFD.

    Raises UnicodeError if `data` is binary.
    """
    # chardet examines only a prefix by default, and an ASCII prefix does not distinguish UTF-8 from Windows-1252.
    encoding = chardet.detect(data, max_bytes=max(1, len(data)), include_encodings=ENCODINGS)["encoding"]
    if encoding is None:
        raise UnicodeError("the content is not UTF-8, UTF-16 or Windows-1252 text")
    if encoding.lower() in ("cp1252", "windows-1252") and _is_damaged_utf8(data):
        encoding = "utf-8-sig"
    return data.decode(encoding, errors="replace")


def _is_damaged_utf8(data: bytes) -> bool:
    """Return whether `data` has valid multibyte sequences, which Windows-1252 text forms only by rare accident."""
    text = data.decode(errors="replace")
    invalid_count = text.count("\ufffd")
    multibyte_count = len(text) - len(text.encode("ascii", errors="ignore")) - invalid_count
    return 0 < invalid_count <= _MAX_INVALID_PER_MULTIBYTE * multibyte_count
