"""Exporting and importing a model as one JSON file, to transfer it between databases."""

from codecs import BOM_UTF8
from pathlib import Path
from typing import Any

import msgspec

from worker.errors import InvalidInputError
from worker.monitoring.model import Model
from worker.monitoring.model.serialization import serialize_model
from worker.store.models import compute_checksum, verify_and_deserialize

MODEL_FILE_FORMAT = 1
MAX_FILE_BYTES = 2**30


class ModelFileHeader(msgspec.Struct):
    """The part of a model file that is the same in every format."""

    format: int = msgspec.field(name="plantwatch_model")


class ModelFile(ModelFileHeader):
    """A model file of MODEL_FILE_FORMAT."""

    asset: str = msgspec.field(name="asset")
    version: int = msgspec.field(name="version")
    checksum: str = msgspec.field(name="checksum")
    metadata: dict[str, Any] = msgspec.field(name="meta")
    arrays: bytes = msgspec.field(name="arrays")


def write_model_file(path: Path, asset: str, model: Model) -> None:
    """Write the `model` of `asset` to `path`, replacing any existing file."""
    metadata, arrays = serialize_model(model)
    checksum = compute_checksum(metadata, arrays)
    model_file = ModelFile(MODEL_FILE_FORMAT, asset, model.version, checksum, metadata, arrays)
    path.write_bytes(msgspec.json.encode(model_file))


def read_model_file(path: Path) -> tuple[str, Model]:
    """Return the asset that the file was exported from, and the model.

    Raises InvalidInputError if the file is missing, too large or corrupt, or has a newer format.
    """
    if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
        raise InvalidInputError(f"{path} is not a file, or exceeds the maximum size of a model file (1 GB)")
    content = path.read_bytes().removeprefix(BOM_UTF8)
    try:
        file_format = msgspec.json.decode(content, type=ModelFileHeader).format
        if file_format > MODEL_FILE_FORMAT:
            raise InvalidInputError(f"it has format {file_format}, from a newer plantwatch: upgrade this one")
        model_file = msgspec.json.decode(content, type=ModelFile)
        model = verify_and_deserialize(model_file.metadata, model_file.arrays, model_file.checksum, model_file.version)
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not a complete file from `plantwatch models export`: {error}") from None
    return model_file.asset, model
