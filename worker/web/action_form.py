"""Parsing of the pages' action form."""

from collections.abc import Mapping
from urllib.parse import parse_qsl

from worker.services.actions import ActionRequest, ModelRequest
from worker.web.parameters import parse_parameters


def parse_action_form(form: Mapping[str, str]) -> ActionRequest | ModelRequest:
    """Return the request of the button that was pressed. Raises InvalidInputError for an invalid field.

    The button's value is a query string that names the action and its target as they were shown, so that a change
    between rendering and posting cannot redirect the action.
    """
    fields = dict(parse_qsl(form.get("request", ""))) | {"by": form.get("by", "")}
    if "version" in fields:
        return parse_parameters(fields.items(), ModelRequest)
    fields["note"] = form.get("note", "")
    if fields.get("action") == "shelved":
        fields |= {name: form.get(name, "") for name in ("sensor", "duration")}
    return parse_parameters(fields.items(), ActionRequest)
