"""Builds Protobuf message classes from Schema Registry's schemas, and converts their messages to JSON objects."""

import base64
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import confluent_kafka.schema_registry.protobuf  # noqa: F401  # adds Google's and Confluent's types to the default pool
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from google.protobuf.message import Message
from grpc_tools import protoc

from worker.inputs.decoding.kafka_connect import decode_decimal

_ROOT_FILE_NAME = "plantwatch-schema.proto"
_DECIMAL_TYPE = "confluent.type.Decimal"
_BASE64_PATTERN = re.compile(r"[A-Za-z0-9+/]+=*")
_IMPORT_PATTERN = re.compile(r"""\bimport\s+(?:public\s+|weak\s+)?["']([^"']+)["']""")
_BUILTIN_PREFIXES = ("google/protobuf/", "confluent/")


def create_message_parser(
    client: SchemaRegistryClient, schema: Schema, message_indices: tuple[int, ...]
) -> Callable[[bytes], Any]:
    """Return a function that converts an unframed message, of the type at `message_indices`, to a JSON object."""
    files: dict[str, Any] = {}
    _collect_schema_files(client, _ROOT_FILE_NAME, schema, files)
    pool = descriptor_pool.DescriptorPool()
    for file_proto in files.values():
        pool.AddSerializedFile(file_proto.SerializeToString())
    type_name = files[_ROOT_FILE_NAME].message_type[message_indices[0]].name
    descriptor = pool.FindFileByName(_ROOT_FILE_NAME).message_types_by_name[type_name]
    for index in message_indices[1:]:
        descriptor = descriptor.nested_types[index]
    message_class = message_factory.GetMessageClass(descriptor)
    has_decimals = any("/decimal.proto" in name for name in files)

    def parse_message(payload: bytes) -> Any:
        message = message_class.FromString(payload)
        # proto3 omits a field that is zero, but zero is a valid reading.
        node = json_format.MessageToDict(
            message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
        )
        return _convert_decimals(message, node) if has_decimals else node

    return parse_message


def _collect_schema_files(client: SchemaRegistryClient, file_name: str, schema: Schema, files: dict[str, Any]) -> None:
    """Add the FileDescriptorProto of `schema` to `files`, after those of its dependencies."""
    text = schema.schema_str or ""
    # A registry returns .proto text. Some return a base64 descriptor, if the schema was registered as one.
    file_proto = FileDescriptorProto.FromString(base64.b64decode(text)) if _BASE64_PATTERN.fullmatch(text) else None
    references: dict[Any, Any] = {reference.name: reference for reference in schema.references or ()}
    for dependency in _IMPORT_PATTERN.findall(text) if file_proto is None else file_proto.dependency:
        if dependency not in references or dependency.startswith(_BUILTIN_PREFIXES):
            with suppress(KeyError):  # The import is in a comment, or else the schema fails to build.
                _collect_builtin_files(descriptor_pool.Default().FindFileByName(dependency), files)
        elif dependency not in files:
            registered = client.get_version(references[dependency].subject, references[dependency].version, True)
            _collect_schema_files(client, dependency, registered.schema, files)
    if file_proto is None:
        file_proto = _compile_schema(text, files)
    file_proto.name = file_name
    files[file_name] = file_proto


def _collect_builtin_files(file_descriptor: Any, files: dict[str, Any]) -> None:
    for dependency in file_descriptor.dependencies:
        _collect_builtin_files(dependency, files)
    files.setdefault(file_descriptor.name, FileDescriptorProto.FromString(file_descriptor.serialized_pb))


def _compile_schema(text: str, dependencies: dict[str, Any]) -> Any:
    """Compile .proto `text` with protoc, which writes its errors to stderr. Raises ValueError if it fails."""
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        (directory / _ROOT_FILE_NAME).write_text(text, encoding="utf-8")
        (directory / "input").write_bytes(FileDescriptorSet(file=dependencies.values()).SerializeToString())
        arguments = [
            f"--proto_path={directory}",
            f"--descriptor_set_in={directory / 'input'}",
            f"--descriptor_set_out={directory / 'output'}",
        ]
        if protoc.main(["protoc", *arguments, _ROOT_FILE_NAME]):
            raise ValueError("protoc cannot compile the schema")
        return FileDescriptorSet.FromString((directory / "output").read_bytes()).file[0]


def _convert_decimals(message: Any, node: Any) -> Any:
    """Return `node`, the JSON form of `message`, with each of Confluent's decimals as a number."""
    if not isinstance(message, Message) or message.DESCRIPTOR.full_name.startswith("google.protobuf."):
        return node
    if message.DESCRIPTOR.full_name == _DECIMAL_TYPE:
        return decode_decimal(node["value"], node["scale"])
    for field, value in message.ListFields():
        if field.message_type is None or field.is_extension:
            continue
        child = node[field.name]
        if not field.is_repeated:
            node[field.name] = _convert_decimals(value, child)
        elif isinstance(child, list):
            node[field.name] = list(map(_convert_decimals, value, child, strict=True))
        else:  # a map
            node[field.name] = {
                name: _convert_decimals(value[key], child[name]) for key, name in zip(value, child, strict=True)
            }
    return node
