"""The digest of a retraining's inputs, which is stored in `models.basis`.

The hashed text is a stored format. If it changes, the next retraining of every asset stores a duplicate candidate. It
has the form of a Python `repr`, but is written from the tables below, so it does not depend on any Python name.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from worker.monitoring.messages import Alert, Command, SensorContribution
from worker.monitoring.overrides import AssetOverrides
from worker.monitoring.training.history import SensorLimits
from worker.readings import TimeRange
from worker.store.config import RetrainingConfig

# The name of each record type in the text, and the encoded names of its hashed fields, in order.
RECORD_LAYOUTS: Mapping[type, tuple[str, str]] = frozendict(
    {
        Command: ("Command", "id action asset by time episode sensor label budget since until ends note"),
        Alert: (
            "Alert",
            "id event kind asset started time score incdgof tier model summary sensors "
            "assets notice muted by label until command",
        ),
        SensorContribution: ("Blame", "name value expected share factor tier"),
    }
)


def compute_input_digest(
    anchor_version: int | None,
    fault_ranges: Sequence[TimeRange],
    normal_ranges: Sequence[TimeRange],
    overrides: AssetOverrides,
    config: RetrainingConfig,
    limits: SensorLimits,
    accepted_offsets: Mapping[str, float] = frozendict(),
) -> str:
    """Return the SHA-256, in hexadecimal, of the inputs of a retraining other than its readings."""
    commands = ", ".join(f"{sensor!r}: {_format_value(command)}" for sensor, command in overrides.relearning.items())
    inputs = [
        repr(anchor_version),
        repr([time_range.start for time_range in fault_ranges]),
        repr([(time_range.start, time_range.last) for time_range in normal_ranges]),
        f"{{{commands}}}",
        repr(overrides.budget),
        f"Retraining(days={config.days!r}, max_drift={config.max_drift!r})",
    ]
    if accepted_offsets:
        inputs.append(repr(sorted(accepted_offsets)))
    sensor_limits = {sensor: tuple(bounds) for sensor, bounds in limits.items()}
    text = _format_tuple([_format_tuple(inputs), repr(sensor_limits)])
    return hashlib.sha256(text.encode()).hexdigest()


def _format_value(value: object) -> str:
    if isinstance(value, tuple):
        return _format_tuple(map(_format_value, value))
    if isinstance(value, msgspec.Struct):
        type_name, keys = RECORD_LAYOUTS[type(value)]
        values_by_key = {field.encode_name: getattr(value, field.name) for field in msgspec.structs.fields(value)}
        arguments = ", ".join(f"{key}={_format_value(values_by_key[key])}" for key in keys.split())
        return f"{type_name}({arguments})"
    return repr(value)


def _format_tuple(formatted_items: Iterable[str]) -> str:
    items = list(formatted_items)
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"
