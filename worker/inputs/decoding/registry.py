"""Conversion of Schema Registry messages (Avro, Protobuf, JSON Schema) to JSON, with confluent-kafka."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from http import HTTPStatus
from io import BytesIO
from typing import Any, Literal, cast

import httpx2
import msgspec
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.schema_registry.error import OAuthTokenError, SchemaRegistryError
from confluent_kafka.schema_registry.json_schema import JSONDeserializer
from confluent_kafka.schema_registry.serde import SchemaId
from confluent_kafka.serialization import SerializationError

from worker.errors import InvalidInputError, TransientError
from worker.inputs.decoding.batch import KafkaMessage
from worker.inputs.decoding.protobuf_schemas import create_message_parser

_MAGIC_BYTES = (b"\0", b"\1")  # before a 32-bit schema id, and before a GUID
_DEFAULT_CLIENT_PROPERTIES = frozendict({"timeout": 5, "max.retries": 0})
_NUMERIC_PROPERTIES = (
    "timeout",
    "max.retries",
    "retries.wait.ms",
    "retries.max.wait.ms",
    "cache.capacity",
    "cache.latest.ttl.sec",
)
# The default strategy sends a request for every topic.
_DESERIALIZER_CONFIG = frozendict({"subject.name.strategy": lambda *_: None})
_REQUEST_ERRORS = (SchemaRegistryError, OAuthTokenError, httpx2.HTTPError, httpx2.InvalidURL, httpx2.StreamError)


class RegistryDeserializer:
    """Deserializes payloads in Confluent's wire format. Raises TransientError if the registry is unavailable."""

    def __init__(self, properties: dict[str, Any], max_message_bytes: int) -> None:
        client_properties: dict[str, Any] = dict(_DEFAULT_CLIENT_PROPERTIES)
        for name, value in properties.items():
            dotted_name = name.replace("_", ".")
            client_properties[dotted_name] = _parse_number(name, value) if dotted_name in _NUMERIC_PROPERTIES else value
        try:
            client = SchemaRegistryClient.new_client(client_properties)
        except ValueError, TypeError, OSError:  # the error's text can contain the URL, including its password
            raise InvalidInputError(
                "setting inputs.registry: confluent-kafka rejects its url or another property"
            ) from None
        self._max_message_bytes = max_message_bytes
        self._get_subject_reader = lru_cache(4096)(partial(_SubjectReader, client))

    def convert_values(self, topic: str, messages: Sequence[KafkaMessage]) -> tuple[list[Any], dict[int, str]]:
        """Return the values with each framed one converted to JSON, and the reason for each failure, by index.

        A value that fails becomes None. One that is not framed, or is over the size limit, is unchanged.
        """
        return self._convert_payloads(f"{topic}-value", [_get_framed_payload(message, "value") for message in messages])

    def convert_keys(self, topic: str, messages: Sequence[KafkaMessage]) -> list[Any]:
        """Return the keys with each framed one converted to JSON. One that fails is unchanged."""
        keys = [_get_framed_payload(message, "key") for message in messages]
        distinct_keys = list(set(keys))
        json_keys, _ = self._convert_payloads(f"{topic}-key", distinct_keys)
        converted = dict(zip(distinct_keys, json_keys, strict=True))
        return [converted[key] or message.key() for key, message in zip(keys, messages, strict=True)]

    def _convert_payloads(self, subject: str, payloads: list[Any]) -> tuple[list[Any], dict[int, str]]:
        converted = list(payloads)
        rejected = {}
        reader = self._get_subject_reader(subject)
        unknown_schemas: set[object] = set()
        for index, payload in enumerate(payloads):
            if payload and payload.startswith(_MAGIC_BYTES) and len(payload) <= self._max_message_bytes:
                try:
                    converted[index] = reader.convert_payload(payload, unknown_schemas)
                except InvalidInputError as error:
                    converted[index] = None
                    rejected[index] = str(error)
        return converted, rejected


class _SubjectClient:
    """A client that looks up ids with a subject, since an id is unique only within the subject's context.

    The deserializers could pass the subject themselves, but would then also require executors for the schema's rules.
    """

    def __init__(self, client: SchemaRegistryClient, subject: str) -> None:
        self._client = client
        self._subject = subject
        self._fetch_cached_schema = lru_cache(256)(self._fetch_schema)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def get_schema(self, schema_id: int, *_: Any) -> Schema:
        return self._fetch_cached_schema(schema_id)

    def _fetch_schema(self, schema_id: int) -> Schema:
        try:
            return self._client.get_schema(schema_id, self._subject)
        except SchemaRegistryError as error:
            if not _is_not_found_error(error):
                raise
        return self._client.get_schema(schema_id)  # The producer does not name subjects after the topic.


class _SubjectReader:
    """Deserializes the keys or the values of one topic."""

    def __init__(self, client: SchemaRegistryClient, subject: str) -> None:
        self._client = cast(SchemaRegistryClient, _SubjectClient(client, subject))
        self._deserialize_avro = AvroDeserializer(self._client, conf=dict(_DESERIALIZER_CONFIG))
        self._deserialize_json = JSONDeserializer(
            None, schema_registry_client=self._client, conf=dict(_DESERIALIZER_CONFIG)
        )
        self._get_protobuf_parser = lru_cache(256)(self._create_protobuf_parser)

    def convert_payload(self, payload: bytes, unknown_schemas: set[object]) -> bytes:
        """Convert one framed payload. `unknown_schemas` avoids repeating a failed lookup within a batch."""
        header = SchemaId("AVRO")
        with suppress(SerializationError):
            header.from_bytes(BytesIO(payload))
        schema_key = str(header.guid) if header.guid else header.id or 0
        if schema_key in unknown_schemas or (isinstance(schema_key, int) and not 0 < schema_key < 2**31):
            raise InvalidInputError(f"Schema Registry has no schema {schema_key}")
        try:
            schema_type = self._get_schema(schema_key).schema_type
        except Exception as error:
            # A registry that predates GUIDs has no such endpoint.
            is_guid_unsupported = header.guid and getattr(error, "http_status_code", None) == HTTPStatus.NOT_FOUND
            if not (_is_not_found_error(error) or is_guid_unsupported):
                raise _create_unavailable_error(error) from None
            unknown_schemas.add(schema_key)
            raise InvalidInputError(f"Schema Registry has no schema {schema_key}") from None
        try:
            return msgspec.json.encode(self._deserialize_payload(payload, schema_key, schema_type))
        except Exception as error:  # the three libraries raise many exception types for malformed bytes
            if isinstance(error, _REQUEST_ERRORS) and not _is_not_found_error(error):
                raise _create_unavailable_error(error) from None
            raise InvalidInputError(f"the message does not fit its schema {schema_key}: {str(error)[:200]!r}") from None

    def _get_schema(self, schema_key: int | str) -> Schema:
        if isinstance(schema_key, str):
            return self._client.get_schema_by_guid(schema_key)
        return self._client.get_schema(schema_key)

    def _deserialize_payload(self, payload: bytes, schema_key: int | str, schema_type: str | None) -> Any:
        if schema_type == "PROTOBUF":
            header = SchemaId(schema_type)
            body = header.from_bytes(BytesIO(payload)).read()
            return self._get_protobuf_parser(schema_key, tuple(header.message_indexes or [0]))(body)
        return self._deserialize_json(payload) if schema_type == "JSON" else self._deserialize_avro(payload)

    def _create_protobuf_parser(self, schema_key: int | str, indices: tuple[int, ...]) -> Callable[[bytes], Any]:
        return create_message_parser(self._client, self._get_schema(schema_key), indices)


def _get_framed_payload(message: KafkaMessage, part: Literal["key", "value"]) -> Any:
    """Return the key or the value, after the framing from its schema id header if it has one."""
    payload = message.key() if part == "key" else message.value()
    if payload is not None and (headers := message.headers()):
        return (dict(headers).get(f"__{part}_schema_id") or b"") + payload
    return payload


def _parse_number(name: str, value: Any) -> float:
    """An environment variable is a string, and confluent-kafka requires a number."""
    try:
        return msgspec.convert(value, float, strict=False)
    except msgspec.ValidationError:
        raise InvalidInputError(f"setting inputs.registry.{name} must be a number, got {value!r}") from None


def _is_not_found_error(error: Exception) -> bool:
    """Return whether `error` has a registry code 404xx, such as 40403. A plain 404 means that the URL is wrong."""
    return isinstance(error, SchemaRegistryError) and error.error_code // 100 == HTTPStatus.NOT_FOUND


def _create_unavailable_error(error: Exception) -> TransientError:
    cause = f"HTTP {error.http_status_code}" if isinstance(error, SchemaRegistryError) else type(error).__name__
    return TransientError(f"Schema Registry is unavailable or denies access ({cause}): check inputs.registry")
