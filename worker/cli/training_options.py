"""The options of the commands that train a model."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, get_args

import typer

from worker.errors import InvalidInputError
from worker.inputs.files.options import FileOptions
lazy from worker.inputs.files.timezones import parse_option_timestamp
lazy from worker.readings import Role, TimeRange
lazy from worker.settings import Settings


def _create_option(help_text: str, metavar: str, show_default: str | bool = False) -> Any:
    return typer.Option(help=help_text, metavar=metavar, show_default=show_default, rich_help_panel="Training")


MethodOption = Annotated[str | None, _create_option("`paper` alarms on IncDGOF alone.", "default|paper")]
BudgetOption = Annotated[float | None, _create_option("False alarms allowed an asset a month.", "N", "1")]
OffOption = Annotated[str | None, _create_option("When the asset is off, such as 'speed < 5'.", "CONDITION")]
GraceOption = Annotated[
    float | None, _create_option("Time after start-up that is neither trained on nor scored.", "SECONDS")
]
ContextOption = Annotated[
    list[str] | None, _create_option("A sensor that explains others and never alarms. Repeatable.", "SENSOR")
]
RoleOption = Annotated[
    list[str] | None,
    _create_option("Replace a sensor's inferred role, as in 'heading=angle'. Repeatable.", "SENSOR=ROLE"),
]
ExcludeOption = Annotated[list[str] | None, _create_option("A time range not to train on. Repeatable.", "FROM..TO")]


def apply_roles(settings: Settings, texts: Sequence[str] | None) -> Settings:
    """Return `settings` with the values of `--role` in `training.sensors`. Each keeps its sensor's other settings."""
    config = settings.training
    for text in texts or ():
        name, _, role_text = (part.strip() for part in text.rpartition("="))
        role: Any = role_text.lower().replace("-", " ")
        if not name or role not in get_args(Role):
            raise InvalidInputError(f"--role {text}: give SENSOR=ROLE, with one of {', '.join(get_args(Role))}")
        sensor = dataclasses.replace(config.get_sensor_config(name), role=role)
        config = dataclasses.replace(config, sensors=(*config.sensors, sensor))
    return settings.model_copy(update={"training": config})


def parse_excluded_ranges(texts: Sequence[str] | None, file_options: FileOptions) -> list[TimeRange]:
    """Parse the values of `--exclude`. Each includes both of its dates."""
    time_ranges = []
    for text in texts or ():
        first_text, _, last_text = (part.strip() for part in text.partition(".."))
        if not (first_text and last_text):
            raise InvalidInputError(f"--exclude {text}: give two dates, such as '2027-01-02 10:00..2027-01-03 06:00'")
        first_time = parse_option_timestamp(first_text, file_options)
        last_time = parse_option_timestamp(last_text, file_options)
        if first_time >= last_time:
            raise InvalidInputError(f"--exclude {text}: it must end after it starts")
        time_ranges.append(TimeRange.from_inclusive(first_time, last_time))
    return time_ranges
