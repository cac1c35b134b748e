"""Text search that ignores case and accents.

A search compiles to regular expressions that Python, SQLite and PostgreSQL interpret alike, so it needs no extension
and does not depend on the database's locale.
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from functools import cache

COMBINING_MARKS = r"[\u0300-\u036f]"
ALPHABETS_END = 0x2000  # the code points below include Latin, Greek and Cyrillic, with their accented forms


def build_word_patterns(search_text: str) -> list[str]:
    """Return a regular expression for each word of `search_text`. A match must contain all of them."""
    words = re.sub(COMBINING_MARKS, "", unicodedata.normalize("NFC", search_text)).split()
    return [f"{COMBINING_MARKS}*".join(map(_build_character_pattern, word)) for word in words]


def create_matcher(search_text: str) -> Callable[[str], bool]:
    """Return a predicate that is true of the texts that contain every word of `search_text`."""
    patterns = [re.compile(pattern) for pattern in build_word_patterns(search_text)]
    return lambda text: all(pattern.search(text) for pattern in patterns)


def _build_character_pattern(character: str) -> str:
    variants = _group_letter_variants().get(_get_base_letter(character))
    # Not a character class: a database that cannot encode a letter stores it, and receives it, as several characters.
    return f"(?:{'|'.join(variants)})" if variants else re.escape(character)


@cache
def _group_letter_variants() -> dict[str, str]:
    variants: dict[str, str] = defaultdict(str)
    for letter in filter(str.isalpha, map(chr, range(ALPHABETS_END))):
        variants[_get_base_letter(letter)] += letter
    return dict(variants)


def _get_base_letter(character: str) -> str:
    """Return the Unicode name without case and diacritics. Unlike decomposition, this also covers ø and ł."""
    name = unicodedata.name(unicodedata.normalize("NFD", character)[0], character)
    return re.sub(" (CAPITAL|SMALL|FINAL|DOTLESS)| WITH .*", "", name) if character.isalpha() else character
