"""Operators' requests from the console and the API, checked against the database."""

import hashlib
import uuid
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from worker.errors import InvalidInputError
from worker.formatting import format_list, parse_duration
from worker.monitoring.messages import Action, Command, Label
from worker.monitoring.overrides import is_pattern, matches_pattern
from worker.services.commands import build_command
from worker.services.errors import ConflictError, NotFoundError
from worker.services.event_log import get_episode
from worker.services.model_overview import ModelQuery, ModelVersion, get_version, query_models
from worker.store import Engine, models
from worker.store.assets import list_assets
from worker.store.event_queries import AwareDatetime

MAX_AUTHOR_LENGTH = 100
MAX_NOTE_LENGTH = 1000
# The actions that take each optional field.
ACTIONS_BY_FIELD = frozendict(
    sensor=("shelved", "unshelved", "relearning", "accepted"),
    label=("labelled",),
    duration=("shelved",),
    budget=("budgeted",),
    since=("relearning",),
    ends=("resumed",),
)

AuthorName = Annotated[str, Meta(description="The author, if the credentials name none. A named token overrides it.")]


class ActionRequest(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An action on either an `episode`, by id, or an `asset`, by exact name."""

    action: Action
    episode: str | None = None
    asset: str | None = None
    sensor: str | None = None
    label: Label | None = None
    duration: Annotated[str | None, Meta(description="Of a shelf, such as 30m, 8h or 2d.")] = None
    budget: Annotated[float | None, Meta(description="False alarms a month; null restores the model's.")] = None
    since: Annotated[AwareDatetime | None, Meta(description="When the asset that is relearnt was changed.")] = None
    ends: Annotated[Literal["shadowed", "relearning"] | None, Meta(description="What `resumed` ends.")] = None
    note: Annotated[str, Meta(max_length=MAX_NOTE_LENGTH)] = ""
    by: AuthorName = ""


class ModelRequest(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """`promote` puts `version` in use. `rollback` takes `version` out of use, and restores the one that it replaced."""

    action: Literal["promote", "rollback"]
    asset: str
    version: Annotated[int, Meta(ge=1, le=2**31 - 1)]
    by: AuthorName = ""


def compute_request_id(request: ActionRequest | ModelRequest, idempotency_key: str) -> str:
    """Return an id that is the same for equal requests with equal keys, and random if the key is empty."""
    key = idempotency_key.encode(errors="replace") or uuid.uuid4().bytes
    return hashlib.blake2b(key + msgspec.json.encode(request), digest_size=16).hexdigest()


def prepare_command(engine: Engine, request: ActionRequest, command_id: str) -> Command:
    """Return the command for `request`. Raises InvalidInputError if a field is invalid or names nothing."""
    _validate_author(request.by)
    for name, actions in ACTIONS_BY_FIELD.items():
        if getattr(request, name) is not None and request.action not in actions:
            raise InvalidInputError(f"{name} applies to {format_list(actions)}, not to the action {request.action!r}")
    if request.action == "shelved" and request.duration is None:
        raise InvalidInputError("the action 'shelved' requires a duration")
    episode = get_episode(engine, request.episode) if request.episode is not None else None
    if episode and request.asset is None:
        asset = episode.asset
    elif request.asset is not None and not episode:
        asset = request.asset
        _validate_asset(engine, asset)
    else:
        raise InvalidInputError("exactly one of episode and asset is required")
    if request.sensor is not None and request.action != "unshelved":
        _validate_sensor(engine, asset, request.sensor, episode.blamed_sensors if episode else ())
    command = build_command(
        request.action,
        asset,
        request.by,
        episode=episode.to_alert() if episode else None,
        sensor=request.sensor,
        label=request.label,
        budget=request.budget,
        since=request.since,
        duration=None if request.duration is None else parse_duration(request.duration),
        ends=request.ends,
        note=request.note.strip(),
    )
    return msgspec.structs.replace(command, id=command_id)


def change_model(engine: Engine, request: ModelRequest) -> ModelVersion:
    """Apply `request`, and return the version in use. Raises ConflictError to roll back one that is not in use."""
    _validate_author(request.by)
    entry = get_version(engine, request.asset, request.version)
    if request.action == "promote":
        models.promote_model(engine, entry.asset, entry.version, request.by)
        return get_version(engine, entry.asset, entry.version)
    if entry.status != "in use":
        raise ConflictError(f"model {entry.version} of {entry.asset} is {entry.status}, so it cannot be rolled back")
    return get_version(engine, entry.asset, models.roll_back_model(engine, entry.asset, request.by))


def _validate_author(author: str) -> None:
    if not (0 < len(author) <= MAX_AUTHOR_LENGTH and author.isprintable()):
        raise InvalidInputError(
            f"the author's name (by) must have 1 to {MAX_AUTHOR_LENGTH} printable characters, got {author[:200]!r}"
        )


def _validate_asset(engine: Engine, asset: str) -> None:
    known_assets = list_assets(engine)
    if asset not in known_assets:
        raise NotFoundError(f"No asset is named {asset!r}.")
    if is_pattern(asset) and (
        others := [name for name in known_assets if name != asset and matches_pattern(asset, name)]
    ):
        raise InvalidInputError(f"{asset} is also a pattern that matches {format_list(others)}: act on its episode")


def _validate_sensor(engine: Engine, asset: str, sensor: str, blamed_sensors: tuple[str, ...]) -> None:
    versions = query_models(engine, ModelQuery(asset=asset, status="in use")).items
    known_sensors = list(dict.fromkeys([*blamed_sensors, *(versions[0].sensors if versions else ())]))
    if sensor not in known_sensors:
        raise InvalidInputError(f"{asset} has no sensor {sensor!r}; it has {format_list(known_sensors) or 'no model'}")
