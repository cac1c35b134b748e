"""Exit codes and error messages."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from worker.errors import InvalidInputError

EXIT_SUCCESS = 0
EXIT_FAILURE = 1
EXIT_INVALID_INPUT = 2
EXIT_MODEL_HELD = 3


def report_error(error: Exception) -> int:
    """Print `error` as one line on stderr, and return its exit code."""
    print(f"plantwatch: {error}", file=sys.stderr)
    return EXIT_INVALID_INPUT if isinstance(error, InvalidInputError) else EXIT_FAILURE


@contextmanager
def append_hint(error_type: type[InvalidInputError], hint: str) -> Iterator[None]:
    """Append `hint` to the message of an `error_type`. Services name no option, so the command does it here."""
    try:
        yield
    except error_type as error:
        raise InvalidInputError(f"{error}; {hint}") from None
