"""Settings, in order of precedence: command-line options, PLANTWATCH_* variables, plantwatch.toml."""

import os
import re
import tomllib
from dataclasses import field, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from worker.config_section import config_section, convert_validation_error
from worker.errors import InvalidInputError
from worker.inputs.config import InputConfig
from worker.monitoring.config import AlertingConfig, TrainingConfig
from worker.store.config import RetrainingConfig, StorageConfig

MIN_WEB_TOKEN_LENGTH = 16
_FILE_REFERENCE_PREFIX = "file:"


@config_section
class TopicsConfig:
    """The topics that plantwatch writes. Each name defaults to `<name>.<topic>`."""

    scores: str = ""
    """A score for each reading."""
    alerts: str = ""
    """Each change in an episode, and each operator action."""
    dead_letters: str = ""
    """Messages that could not be decoded."""
    state: str = ""
    """Each asset's state. Compacted."""
    commands: str = ""
    """Operator commands for the workers. Retained indefinitely."""
    by_asset: str = ""
    """Readings that were not keyed by asset, repartitioned by asset."""
    records: str = ""
    """Scored readings in blocks, for the recorder."""
    forwarded: str = ""
    """The notifications that were sent to the receiver. Compacted."""
    sources: str = ""
    """Sparkplug births and the connectors' state. Compacted, and created only if a source needs it."""
    partitions: int = 12
    """The partition count of the scores, records, state and by-asset topics, when the worker creates them."""
    dead_letter_bytes: Annotated[int, Field(ge=2048)] = 1_000_000
    """Dead letters are truncated to this size, or to their topic's `max.message.bytes` if that is less."""


def _validate_token_length(token: str) -> str:
    if len(token) < MIN_WEB_TOKEN_LENGTH:
        raise ValueError(f"the token must have at least {MIN_WEB_TOKEN_LENGTH} characters")
    return token


@config_section
class NamedToken:
    """The credential of one person or program."""

    token: Annotated[str, AfterValidator(_validate_token_length)] = field(repr=False)
    """The password or bearer token, of at least 16 characters."""
    role: Literal["viewer", "operator"] = "viewer"
    """A viewer reads. An operator also acts."""


@config_section
class WebConfig:
    """The HTTP server for the console, the API, health checks and metrics."""

    host: str = "127.0.0.1"
    """The address to listen on. On a non-loopback address without a token, only health and metrics are served."""
    port: Annotated[int, Field(ge=0, le=65_535)] = 6066
    """The port to listen on. 0 selects a free port."""
    token: str = field(default="", repr=False)
    """A shared operator password, of at least 16 characters. Users sign in with it and their own name."""
    tokens: dict[str, NamedToken] = field(default_factory=dict)
    """A `token` and a `role` (`viewer` or `operator`) for each name. An action carries its token's name."""

    @field_validator("token")
    @classmethod
    def _validate_token(cls, token: str) -> str:
        return token and _validate_token_length(token)

    @model_validator(mode="after")
    def _validate_unique_tokens(self) -> Self:
        names_by_token = {self.token: "token"}
        for name, entry in self.tokens.items():
            if not (name.strip() and name.isprintable()):
                raise ValueError(f"each name in tokens must be printable and not blank, got {name!r}")
            if entry.token in names_by_token:
                raise ValueError(f"tokens.{name} must differ from {names_by_token[entry.token]}")
            names_by_token[entry.token] = f"tokens.{name}"
        return self


@config_section
class ForwardConfig:
    """The receiver of alert notifications. Set at most one kind; a URL may contain `user:password@`."""

    alertmanager: str | tuple[str, ...] = field(default="", repr=False)
    """Alertmanager's URL, such as http://localhost:9093. Give a cluster's URLs as a list or separated by commas."""
    webhook: str = field(default="", repr=False)
    """A URL that receives each change in an episode, as a JSON POST request."""
    token: str = field(default="", repr=False)
    """A bearer token for the receiver."""
    min_tier: Literal["weak", "ordinary", "strong"] = "weak"
    """An episode is forwarded once it reaches this tier. An episode without a tier is always forwarded."""
    min_drift_tier: Literal["weak", "ordinary", "strong"] | None = None
    """The tier from which a drift episode is forwarded. By default, `min_tier`."""

    @property
    def alertmanager_urls(self) -> tuple[str, ...]:
        if not isinstance(self.alertmanager, str):
            return self.alertmanager
        # A password may contain a comma.
        return tuple(filter(None, re.split(r"\s*,\s*(?=https?://)|,(?=[^@]*$)", self.alertmanager)))

    @property
    def receiver_urls(self) -> tuple[str, ...]:
        return (self.webhook,) if self.webhook else self.alertmanager_urls

    def get_min_tier(self, kind: str) -> Literal["weak", "ordinary", "strong"]:
        """Return the tier from which an episode of this kind is forwarded."""
        return self.min_drift_tier if kind == "drift" and self.min_drift_tier else self.min_tier

    @model_validator(mode="after")
    def _validate_receiver(self) -> Self:
        if self.alertmanager and self.webhook:
            raise ValueError("set either alertmanager or webhook, not both: Alertmanager can route alerts to a webhook")
        if not all(re.fullmatch(r"https?://[^\s/?#]+\S*", url) for url in self.receiver_urls):
            setting_name = "alertmanager" if self.alertmanager else "webhook"
            raise ValueError(f"{setting_name} must be a URL that starts with http:// or https://")
        if not self.token.isprintable():
            raise ValueError("token must be one line of printable characters")
        if self.token and any(re.match(r"https?://[^/]*@", url) for url in self.receiver_urls):
            raise ValueError("token cannot be combined with credentials in the URL")
        return self


class Settings(BaseSettings):
    """All settings of a deployment. Create them with `load_settings`."""

    model_config = SettingsConfigDict(
        env_prefix="PLANTWATCH_", env_nested_delimiter="__", frozen=True, use_attribute_docstrings=True
    )

    name: str = Field("plantwatch", pattern=r"^[\w.-]+$")
    """The deployment's name, which is the prefix of its topics and consumer groups."""
    instance: str | None = Field(None, pattern=r"^[\w.-]+$")
    """This worker's name: unique, and stable across restarts. By default the host name and a number."""
    brokers: str | None = None
    """Kafka's bootstrap servers, as host:port."""
    db: str = Field("sqlite:///plantwatch.db", repr=False)
    """SQLAlchemy URL of the database."""
    kafka: dict[str, str | int | float | bool] = Field({}, repr=False)
    """librdkafka properties, passed to every client."""
    inputs: InputConfig = InputConfig()
    training: TrainingConfig = TrainingConfig()
    alerting: AlertingConfig = AlertingConfig()
    topics: TopicsConfig = TopicsConfig()
    web: WebConfig = WebConfig()
    storage: StorageConfig = StorageConfig()
    retraining: RetrainingConfig = RetrainingConfig()
    forward: ForwardConfig = ForwardConfig()

    def get_topic_name(self, topic_key: str) -> str:
        """Return the Kafka topic for `topic_key`, which is a field of `TopicsConfig` such as "dead_letters"."""
        return str(getattr(self.topics, topic_key) or f"{self.name}.{topic_key.replace('_', '-')}")

    def with_sensor_topics(self, topics: list[str] | None) -> Self:
        """Return a copy that consumes `topics`, or the configured sources if `topics` is empty or None.

        Raises InvalidInputError if a source matches a topic that plantwatch writes.
        """
        inputs = self.inputs.with_topics(topics)
        topic_keys = [topic_field.name for topic_field in fields(self.topics) if topic_field.type is str]
        for output_topic in map(self.get_topic_name, topic_keys):
            if source := inputs.find_source(output_topic):
                raise InvalidInputError(
                    f"the sensor topic {source.topic} matches {output_topic}, which plantwatch writes: narrow it"
                )
        return self.model_copy(update={"inputs": inputs})

    @model_validator(mode="before")
    @classmethod
    def _validate_file_references(cls, values: Any) -> Any:
        return _resolve_file_references(values)

    @field_validator("inputs")
    @classmethod
    def _validate_connector_topics(cls, inputs: InputConfig, info: ValidationInfo) -> InputConfig:
        return inputs.with_connector_topics(info.data.get("name", "plantwatch"))

    @field_validator("kafka", mode="before")
    @classmethod
    def _validate_kafka_properties(cls, properties: Any) -> Any:
        return _flatten_kafka_properties(properties) if isinstance(properties, dict) else properties

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, env_settings, InitSettingsSource(settings_cls, _read_settings_file())


def load_settings(**overrides: Any) -> Settings:
    """Load the settings, with `overrides` taking precedence. Raises InvalidInputError for an invalid setting.

    An override of None is ignored. The overrides of a section are passed as a dict.
    """
    try:
        return Settings(**_drop_none_values(overrides))
    except ValidationError as error:
        raise convert_validation_error(error) from None
    except SettingsError as error:
        raise InvalidInputError(f"settings: {error}") from None


def _read_settings_file() -> dict[str, Any]:
    path = Path(os.environ.get("PLANTWATCH_CONFIG", "plantwatch.toml"))
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except FileNotFoundError:
        if "PLANTWATCH_CONFIG" in os.environ:
            raise InvalidInputError(f"PLANTWATCH_CONFIG is {path}, which does not exist") from None
        return {}
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path}: the encoding must be UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{path}: {error}") from None


def _resolve_file_references(value: Any) -> Any:
    """Replace each string of the form `file:PATH`, at any depth of `value`, with that file's content."""
    if isinstance(value, dict):
        return {name: _resolve_file_references(nested_value) for name, nested_value in value.items()}
    if isinstance(value, list):
        return list(map(_resolve_file_references, value))
    if isinstance(value, str) and value.startswith(_FILE_REFERENCE_PREFIX):
        try:
            return Path(value.removeprefix(_FILE_REFERENCE_PREFIX)).read_text("utf-8-sig").strip()
        except OSError as error:
            raise ValueError(f"cannot read {error.filename}: {error.strerror}") from None
    return value


def _flatten_kafka_properties(properties: dict[str, Any]) -> dict[str, Any]:
    """Restore librdkafka's dotted names: a variable name cannot contain dots, and TOML nests a dotted key."""
    flattened: dict[str, Any] = {}
    for name, value in properties.items():
        prefix = name if name == "log_level" else name.replace("_", ".")
        nested = _flatten_kafka_properties(value) if isinstance(value, dict) else {"": value}
        flattened |= {f"{prefix}.{suffix}".rstrip("."): leaf for suffix, leaf in nested.items()}
    return flattened


def _drop_none_values(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _drop_none_values(value) if isinstance(value, dict) else value
        for name, value in values.items()
        if value is not None
    }
