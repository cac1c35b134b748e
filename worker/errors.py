"""Error classes, one for each way that a caller handles a failure. Each message is one line that names the cause."""


class InvalidInputError(ValueError):
    """The input is invalid. A command exits with status 2, and a message goes to the dead-letter topic."""


class TransientError(Exception):
    """A service is temporarily unavailable. The caller may retry the same operation."""


class FatalError(Exception):
    """Continuing would give incorrect results. A command exits with status 1."""
