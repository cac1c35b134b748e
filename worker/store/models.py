"""The `models` table. Each asset has numbered versions, at most one of them in use. No row is ever deleted."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import datetime
from typing import Any, Literal

import msgspec
import sqlalchemy as sql
import structlog
from sqlalchemy import ColumnElement, Connection, Engine, Row

from worker.errors import FatalError, InvalidInputError
from worker.monitoring.model import Model
from worker.monitoring.model.gate_result import GateResult
from worker.monitoring.model.serialization import deserialize_model, serialize_model, split_reference, validate_format
from worker.readings import get_current_timestamp, to_datetime, to_timestamp
from worker.store import model_arrays
from worker.store.database import begin_transaction
from worker.store.tables import models

log = structlog.get_logger()

type ModelOrigin = Literal["train", "retrain", "import"]
type ModelStatus = Literal["in use", "held", "replaced", "rolled back"]

DIGEST_KEY = "reference_digest"  # in `meta`, where the checksum covers it
IS_IN_USE = models.c.status == sql.literal_column("'in use'")  # a bound parameter would not match the partial index
_anchor = models.alias("anchor")
# The training time of the model if a user approved it, and otherwise that of its anchor.
APPROVED_TRAINING_TIME = sql.func.coalesce(
    sql.select(_anchor.c.trained_at)
    .where(_anchor.c.asset == models.c.asset, _anchor.c.version == models.c.anchor, models.c.approved_by.is_(None))
    .scalar_subquery(),
    models.c.trained_at,
).label("approved_training_time")
CONTENT_QUERY = sql.select(
    *models.c["asset", "version", "arrays", "checksum", "trained_at", "pruned_at"],
    sql.cast(models.c.meta, sql.Text).label("metadata_json"),
    APPROVED_TRAINING_TIME,
)


class ModelEntry(msgspec.Struct, frozen=True):
    """A row of `models` without the model itself. The encoded names are the column names and the `--json` keys."""

    asset: str
    version: int
    status: ModelStatus
    origin: ModelOrigin
    fleet: str | None
    trained_at: datetime
    trained_by: str | None
    promoted_at: datetime | None
    promoted_by: str | None
    approved_by: str | None
    replaced_version: int | None = msgspec.field(name="replaces")
    started: datetime
    ended: datetime
    threshold: float
    sensors: tuple[str, ...]
    gates: tuple[GateResult, ...]
    anchor_version: int | None = msgspec.field(name="anchor")  # the approved version that drift was measured from
    input_digest: str | None = msgspec.field(name="basis")  # of the labels, overrides and settings of its retraining
    latest_reading_at: datetime | None = msgspec.field(name="seen")  # the asset's newest reading at its retraining
    accepted_offsets: dict[str, float] = {}  # of the accepted drifts that it learnt, by sensor
    rolled_back_from: int | None = None  # set by a rollback to it, until the next promotion
    pruned_at: datetime | None = None


ENTRY_COLUMNS = tuple(models.c[field.encode_name] for field in msgspec.structs.fields(ModelEntry))


class CandidateModel(msgspec.Struct, frozen=True):
    """A retrained model, with the values for its ModelEntry."""

    model: Model
    gates: Sequence[GateResult]
    fleet: str | None
    anchor_version: int | None
    input_digest: str
    latest_reading_at: datetime
    accepted_offsets: Mapping[str, float]


def save_model(
    engine: Engine,
    asset: str,
    model: Model,
    user: str | None = None,
    origin: ModelOrigin = "train",
    fleet: str | None = None,
) -> ModelEntry:
    """Store a model that `user` trained or imported as the next version. It is promoted if none is in use."""
    row, reference_content = _build_model_row(model)
    row |= {"origin": origin, "fleet": fleet, "trained_by": user, "gates": ()}
    with lock_models(engine, asset) as connection:
        version = _insert_next_version(connection, asset, row, reference_content)
        if _select_in_use(connection, asset) is None:
            _set_in_use(connection, asset, version, user, approved_by=user)
        return _select_entry(connection, asset, version)


def save_candidate(
    engine: Engine, asset: str, candidate: CandidateModel, expected_entries: list[ModelEntry]
) -> ModelEntry | None:
    """Store `candidate` as the next version, and promote it if it passed every gate.

    Returns None, having stored nothing, if the asset's models differ from `expected_entries`.
    """
    row, reference_content = _build_model_row(candidate.model)
    row |= {
        "origin": "retrain",
        "gates": candidate.gates,
        "fleet": candidate.fleet,
        "anchor": candidate.anchor_version,
        "basis": candidate.input_digest,
        "seen": candidate.latest_reading_at,
        "accepted_offsets": dict(candidate.accepted_offsets),
    }
    with lock_models(engine, asset) as connection:
        if select_entries(connection, models.c.asset == asset) != expected_entries:
            return None
        version = _insert_next_version(connection, asset, row, reference_content)
        if all(gate.passed for gate in candidate.gates):
            current = _select_in_use(connection, asset)
            _set_in_use(connection, asset, version, None, replaces=current.version if current else None)
        return _select_entry(connection, asset, version)


def promote_model(engine: Engine, asset: str, version: int, user: str) -> None:
    """Put `version` in use, approved by `user`. For the version in use, this records only the approval.

    Raises InvalidInputError if the version cannot be loaded.
    """
    load_model(engine, asset, version)
    with lock_models(engine, asset) as connection:
        if _select_entry(connection, asset, version).pruned_at:
            raise InvalidInputError(f"{asset}: model {version} has just been deleted by retention")
        replaced_version = None
        if current := _select_in_use(connection, asset):
            replaced_version = current.replaces if current.version == version else current.version
        _set_in_use(connection, asset, version, user, approved_by=user, replaces=replaced_version)


def roll_back_model(engine: Engine, asset: str, user: str) -> int:
    """Put the previously used version back in use, and return it. Versions that retention deleted are skipped.

    Raises InvalidInputError if there is none or it cannot be loaded, and FatalError after a concurrent promotion.
    """
    entries = list_models(engine, asset)
    current = next((entry for entry in entries if entry.status == "in use"), None)
    unvisited = {entry.version: entry for entry in entries if entry is not current}
    target = unvisited.pop(current.replaced_version or 0, None) if current else None
    while target and target.pruned_at:
        target = unvisited.pop(target.replaced_version or 0, None)
    if current is None or target is None:
        raise InvalidInputError(f"{asset} has no earlier model to go back to: see `plantwatch models list`")
    load_model(engine, asset, target.version)
    with lock_models(engine, asset) as connection:
        if any(_select_entry(connection, asset, entry.version) != entry for entry in (current, target)):
            raise FatalError(f"another model of {asset} has just been put in use: see `plantwatch models list`")
        _set_in_use(connection, asset, target.version, user, rolled_back_from=current.version)
    return target.version


def list_models(engine: Engine, asset: str | None = None, status: ModelStatus | None = None) -> list[ModelEntry]:
    """Return the models of `asset` with `status`, sorted by asset and version. None matches any."""
    conditions = []
    if asset is not None:
        conditions.append(models.c.asset == asset)
    if status is not None:
        conditions.append(models.c.status == status)
    with engine.connect() as connection:
        return select_entries(connection, *conditions)


def list_fleet_models(engine: Engine) -> list[ModelEntry]:
    """Return the approved models that a fleet shares, except those that were rolled back."""
    with engine.connect() as connection:
        return select_entries(
            connection, models.c.fleet.is_not(None), models.c.approved_by.is_not(None), models.c.status != "rolled back"
        )


def get_versions_in_use(engine: Engine) -> dict[str, int]:
    """Return the version in use of each asset that has one."""
    with engine.connect() as connection:
        rows = connection.execute(sql.select(models.c.asset, models.c.version).where(IS_IN_USE))
        return {row.asset: row.version for row in rows}


def load_model(engine: Engine, asset: str, version: int) -> Model:
    """Load a version. Raises InvalidInputError if it is absent or corrupt, or has a newer format."""
    with engine.connect() as connection:
        row = connection.execute(CONTENT_QUERY.where(models.c.asset == asset, models.c.version == version)).first()
    if row is None:
        raise InvalidInputError(f"{asset} has no model {version}: see `plantwatch models list`")
    return _restore_model(engine, row)


def load_scoring_models(engine: Engine, assets: Sequence[str]) -> dict[str, Model | None]:
    """Return `load_model_in_use` for each of `assets`, without the healthy rows, which scoring does not use."""
    with engine.connect() as connection:
        rows = connection.execute(CONTENT_QUERY.where(models.c.asset.in_(assets), IS_IN_USE)).all()
    loaded_models: dict[str, Model | None] = dict.fromkeys(assets)
    for row in rows:
        try:
            loaded_models[row.asset] = _restore_model(engine, row, scoring_only=True)
        except InvalidInputError:
            loaded_models[row.asset] = load_model_in_use(engine, row.asset)
    return loaded_models


def _restore_model(engine: Engine, row: Row[*tuple[Any, ...]], scoring_only: bool = False) -> Model:
    """Deserialize a row of CONTENT_QUERY."""
    asset = row.asset
    version = row.version
    if row.pruned_at:
        raise InvalidInputError(
            f"{asset}: model {version} was deleted on {row.pruned_at:%F} by storage.keep_model_days"
        )
    try:
        metadata = msgspec.json.decode(row.metadata_json, type=dict[str, Any])
        validate_format(metadata, version)  # first, since a newer format may have another checksum
        _verify_checksum(metadata, row.arrays, row.checksum, version)
        if digest := metadata.get(DIGEST_KEY):
            reference = model_arrays.load_reference(engine, digest, metadata, version)
            model = deserialize_model(
                metadata, model_arrays.decompress_arrays(row.arrays), version, reference=reference
            )
        else:
            model = deserialize_model(metadata, row.arrays, version)
    except InvalidInputError as error:
        raise InvalidInputError(f"{asset}: {error}") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise InvalidInputError(f"{asset}: model {version} is corrupt: {error}") from None
    model = replace(
        model, trained_at=to_timestamp(row.trained_at), approved_at=to_timestamp(row.approved_training_time)
    )
    if scoring_only:
        model = replace(model, healthy_values=model.healthy_values[:0].copy())
    if digest:
        model_arrays.share_reference(digest, model)
    return model


def load_model_in_use(engine: Engine, asset: str) -> Model | None:
    """Load the model in use, falling back through the versions that it replaced. Returns None if none loads."""
    query = sql.select(models.c.version, models.c.replaces, IS_IN_USE.label("is_in_use")).filter_by(asset=asset)
    with engine.connect() as connection:
        rows = connection.execute(query).all()
    fallback_versions = {row.version: row.replaces for row in rows}
    version = next((row.version for row in rows if row.is_in_use), 0)
    while version in fallback_versions:
        try:
            return load_model(engine, asset, version)
        except InvalidInputError as error:
            log.error("model refused", asset=asset, version=version, problem=str(error))
        version = fallback_versions.pop(version)  # removed, because `replaces` can form a cycle
    return None


def compute_checksum(metadata: dict[str, Any], arrays: bytes) -> str:
    """Return the SHA-256 of a serialized model, in hexadecimal."""
    return hashlib.sha256(msgspec.json.encode(metadata, order="sorted") + arrays).hexdigest()


def verify_and_deserialize(metadata: dict[str, Any], arrays: bytes, expected_checksum: str, version: int) -> Model:
    """Deserialize a model. Raises InvalidInputError if its checksum or its content is invalid."""
    _verify_checksum(metadata, arrays, expected_checksum, version)
    return deserialize_model(metadata, arrays, version)


def compress_stored_models(engine: Engine) -> int:
    """Compress and deduplicate the models that are stored uncompressed, and return their count. It loses nothing."""
    is_uncompressed = models.c.reference_digest.is_(None) & models.c.pruned_at.is_(None)
    with engine.connect() as connection:
        keys = connection.execute(sql.select(models.c.asset, models.c.version).where(is_uncompressed)).all()
    compressed_count = 0
    for asset, version in keys:
        try:
            columns, reference_content = _build_content_columns(load_model(engine, asset, version))
        except InvalidInputError as error:
            log.error("model not compressed", problem=str(error))
            continue
        with lock_models(engine, asset) as connection:
            model_arrays.save_reference(connection, columns["reference_digest"], reference_content)
            update = models.update().filter_by(asset=asset, version=version).where(is_uncompressed)
            compressed_count += connection.execute(update.values(columns)).rowcount
    return compressed_count


def lock_models(engine: Engine, asset: str) -> AbstractContextManager[Connection]:
    """Begin a transaction in which no other one changes the models of `asset`."""
    return begin_transaction(engine, lock_name=f"model {asset}")


def _verify_checksum(metadata: dict[str, Any], arrays: bytes, expected_checksum: str, version: int) -> None:
    if compute_checksum(metadata, arrays) != expected_checksum:
        raise InvalidInputError(f"model {version} is corrupt: its checksum does not match")


def _build_content_columns(model: Model) -> tuple[dict[str, Any], bytes]:
    """Return the columns that hold `model`, and the uncompressed arrays of its reference."""
    metadata, content = serialize_model(model)
    own_content, reference_content = split_reference(metadata, content)
    digest = model_arrays.compute_digest(reference_content)
    metadata[DIGEST_KEY] = digest
    arrays = model_arrays.compress_arrays(own_content)
    columns = {
        "checksum": compute_checksum(metadata, arrays),
        "meta": metadata,
        "arrays": arrays,
        "reference_digest": digest,
    }
    return columns, reference_content


def _build_model_row(model: Model) -> tuple[dict[str, Any], bytes]:
    """Return the row of `model`, and the uncompressed arrays of its reference."""
    columns, reference_content = _build_content_columns(model)
    columns |= {
        "status": "held",
        "trained_at": to_datetime(get_current_timestamp()),
        "started": to_datetime(model.first_time),
        "ended": to_datetime(model.last_time),
        "step": model.sample_interval,
        "threshold": model.threshold,
        "sensors": model.sensors,
    }
    return columns, reference_content


def _insert_next_version(connection: Connection, asset: str, row: dict[str, Any], reference_content: bytes) -> int:
    model_arrays.save_reference(connection, row["reference_digest"], reference_content)
    version = 1 + (connection.scalar(sql.select(sql.func.max(models.c.version)).filter_by(asset=asset)) or 0)
    connection.execute(models.insert(), row | {"asset": asset, "version": version})
    return version


def select_entries(connection: Connection, *conditions: ColumnElement[bool]) -> list[ModelEntry]:
    query = sql.select(*ENTRY_COLUMNS).where(*conditions).order_by(models.c.asset, models.c.version)
    return [msgspec.convert(row, ModelEntry, from_attributes=True) for row in connection.execute(query).mappings()]


def _select_entry(connection: Connection, asset: str, version: int) -> ModelEntry:
    [entry] = select_entries(connection, models.c.asset == asset, models.c.version == version)
    return entry


def _select_in_use(connection: Connection, asset: str) -> Row[Any, Any] | None:
    """Return `version` and `replaces` of the asset's model in use."""
    query = sql.select(models.c.version, models.c.replaces).where(models.c.asset == asset, IS_IN_USE)
    return connection.execute(query).first()


def _set_in_use(
    connection: Connection,
    asset: str,
    version: int,
    user: str | None,
    rolled_back_from: int | None = None,
    **column_values: object,
) -> None:
    """Put `version` in use and set its `column_values`. The version that was in use is replaced or rolled back."""
    outgoing = models.update().where(models.c.asset == asset, IS_IN_USE)
    connection.execute(outgoing.values(status="rolled back" if rolled_back_from else "replaced", rolled_back_from=None))
    column_values["rolled_back_from"] = rolled_back_from
    connection.execute(
        models.update()
        .filter_by(asset=asset, version=version)
        .values(status="in use", promoted_at=to_datetime(get_current_timestamp()), promoted_by=user, **column_values)
    )
