"""The stored form of a model's arrays: compressed, with each distinct reference stored and loaded once."""

import hashlib
from compression import zstd
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import sqlalchemy as sql
from sqlalchemy import Connection, Engine

from detectors.incdgof.reference import Reference
from worker.errors import InvalidInputError
from worker.monitoring.model import Model
from worker.monitoring.model.serialization import ALIGNMENT_BYTES, deserialize_reference
from worker.store.database import acquire_advisory_lock, begin_transaction
from worker.store.tables import model_references, models

REFERENCES_LOCK = "model references"

# A model in memory for each reference. An entry goes when its model does.
_models_by_digest = WeakValueDictionary[str, Model]()


def compress_arrays(content: bytes) -> bytes:
    """Return the number of byte planes, then a Zstandard frame of those planes, with the count that compresses better.

    Planes suit computed floats, whose high bytes are similar. Readings with few decimals repeat whole instead.
    """
    return min((_compress_planes(content, plane_count) for plane_count in (1, ALIGNMENT_BYTES)), key=len)


def decompress_arrays(compressed: bytes) -> bytes:
    """Invert `compress_arrays`. Raises ValueError if `compressed` is malformed."""
    try:
        return np.frombuffer(zstd.decompress(compressed[1:]), np.uint8).reshape(compressed[0], -1).T.tobytes()
    except (zstd.ZstdError, IndexError) as error:
        raise ValueError(str(error)) from None


def compute_digest(reference_content: bytes) -> str:
    return hashlib.sha256(reference_content).hexdigest()


def save_reference(connection: Connection, digest: str, content: bytes) -> None:
    """Store a reference unless it is stored. The transaction must also store the model that has its `digest`."""
    acquire_advisory_lock(connection, REFERENCES_LOCK)
    if not connection.scalar(sql.select(model_references.c.digest).filter_by(digest=digest)):
        connection.execute(model_references.insert(), {"digest": digest, "arrays": compress_arrays(content)})


def load_reference(engine: Engine, digest: str, metadata: dict[str, Any], version: int) -> Reference:
    """Return the reference of a model in memory that has `digest`, or load it. Raises InvalidInputError if corrupt."""
    if model := _models_by_digest.get(digest):
        return model.reference
    with engine.connect() as connection:
        compressed = connection.scalar(sql.select(model_references.c.arrays).filter_by(digest=digest))
    try:
        content = decompress_arrays(compressed or b"")
        if compute_digest(content) != digest:
            raise ValueError("its digest does not match")
        return deserialize_reference(metadata, content)
    except (ValueError, KeyError) as error:
        raise InvalidInputError(f"the reference of model {version} is corrupt: {error}") from None


def share_reference(digest: str, model: Model) -> None:
    """Let `load_reference` return the reference of `model` while it is in memory."""
    _models_by_digest.setdefault(digest, model)


def delete_unused_references(engine: Engine) -> None:
    used_digests = sql.select(models.c.reference_digest).where(models.c.reference_digest.is_not(None))
    with begin_transaction(engine, lock_name=REFERENCES_LOCK) as connection:
        connection.execute(model_references.delete().where(model_references.c.digest.not_in(used_digests)))


def _compress_planes(content: bytes, plane_count: int) -> bytes:
    planes = np.frombuffer(content, np.uint8).reshape(-1, plane_count).T
    compressor = zstd.ZstdCompressor()
    # Each plane starts a block, which gives it its own entropy table.
    blocks = [compressor.compress(plane.tobytes(), compressor.FLUSH_BLOCK) for plane in planes]
    return b"".join([bytes([plane_count]), *blocks, compressor.flush()])
