"""Invalid requests that a caller can tell apart, in order to name the option or field that corrects each one."""

from worker.errors import InvalidInputError


class EmptyDatabaseError(InvalidInputError):
    """The request needs stored readings, and the database has none."""


class EmptyTimeRangeError(InvalidInputError):
    """The requested time range contains no reading."""


class EmptyTrainingRangeError(InvalidInputError):
    """The requested training range contains no reading."""


class OversizedTimeRangeError(InvalidInputError):
    """The requested time range contains more values than can be processed at once."""


class NoModelInUseError(InvalidInputError):
    """The request needs the asset's model in use, and it has none."""


class InvalidAssetNameError(InvalidInputError):
    """An asset name is unprintable or too long."""


class NotFoundError(InvalidInputError):
    """The request names an asset, episode, finding or model that does not exist."""


class ConflictError(InvalidInputError):
    """The request was made on a state that has since changed."""
