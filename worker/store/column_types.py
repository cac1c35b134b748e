"""Column types with the same behaviour on SQLite and PostgreSQL."""

import re
from datetime import UTC, datetime
from weakref import WeakKeyDictionary

from sqlalchemy import BigInteger, DateTime, Dialect, Integer, Text, TypeDecorator

ESCAPE_CHARACTER = "\uffff"  # a Unicode noncharacter, so it does not occur in valid text
UNSTORABLE_CHARACTER = re.compile("[\0\ud800-\udfff\uffff]")
ESCAPE_SEQUENCE = re.compile("\uffff([0-9a-f]{4})")
# In a database whose encoding has neither that character nor most others, such as LATIN1.
LEGACY_ESCAPE_CHARACTER = "\x1a"  # SUB
LEGACY_ESCAPE_CANDIDATE = re.compile("[^\x01-\x19\x1b-\x7f]")
LEGACY_ESCAPE_SEQUENCE = re.compile("\x1a([0-9a-f]{6})")

# The Python codec of each such database, set when it is connected to.
legacy_encodings = WeakKeyDictionary[Dialect, str]()

Serial = BigInteger().with_variant(Integer, "sqlite")  # SQLite auto-increments only an INTEGER primary key


class EscapedText(TypeDecorator[str]):
    """Text that round-trips any string. PostgreSQL would reject a NUL or a lone surrogate on every retry."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        if value and (encoding := legacy_encodings.get(dialect)):
            return LEGACY_ESCAPE_CANDIDATE.sub(lambda match: _escape_unencodable(match[0], encoding), value)
        return value and UNSTORABLE_CHARACTER.sub(lambda match: f"{ESCAPE_CHARACTER}{ord(match[0]):04x}", value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        escape_sequence = LEGACY_ESCAPE_SEQUENCE if dialect in legacy_encodings else ESCAPE_SEQUENCE
        return value and escape_sequence.sub(lambda match: chr(int(match[1], 16)), value)


class UtcDateTime(TypeDecorator[datetime]):
    """A timezone-aware datetime, stored in UTC because SQLite does not store the offset."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)  # every PostgreSQL session is set to UTC


def _escape_unencodable(character: str, encoding: str) -> str:
    if not character.isascii() and character.encode(encoding, "ignore").decode(encoding) == character:
        return character
    return f"{LEGACY_ESCAPE_CHARACTER}{ord(character):06x}"
