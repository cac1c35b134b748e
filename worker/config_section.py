"""Declaration of a settings section, and conversion of its validation errors."""

import dataclasses
from typing import cast, dataclass_transform

import pydantic.dataclasses
from pydantic import ConfigDict, ValidationError

from worker.errors import InvalidInputError

# Input values are hidden in validation errors because they may be secrets.
_SECTION_CONFIG = ConfigDict(extra="forbid", use_attribute_docstrings=True, hide_input_in_errors=True)
_UNKNOWN_KEY_ERRORS = frozenset({"extra_forbidden", "unexpected_keyword_argument"})
_NUMERIC_BOUND_ERRORS = frozenset({"greater_than", "greater_than_equal", "less_than", "less_than_equal"})


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(dataclasses.field,))
def config_section[T](section_class: type[T]) -> type[T]:
    """Make `section_class` a frozen, keyword-only dataclass that pydantic validates on construction.

    An unknown key or a violated constraint raises `pydantic.ValidationError`. Attribute docstrings become the
    descriptions in the settings reference.
    """
    decorate = pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_SECTION_CONFIG)
    return cast(type[T], decorate(section_class))


def convert_validation_error(error: ValidationError, *section_path: str) -> InvalidInputError:
    """Return an error that names the first invalid setting, prefixed with `section_path`.

    The input value is included only for a numeric bound, since any other value may be a secret.
    """
    details = error.errors()[0]
    if details["type"] in _UNKNOWN_KEY_ERRORS:
        reason = "no such setting"
    elif details["type"] == "value_error":
        reason = details["msg"].removeprefix("Value error, ")
    else:
        reason = details["msg"][0].lower() + details["msg"][1:]
    if details["type"] in _NUMERIC_BOUND_ERRORS:
        reason += f", got {details['input']}"
    setting_name = ".".join(map(str, (*section_path, *details["loc"])))
    return InvalidInputError(f"setting {setting_name}".strip() + f": {reason}")
