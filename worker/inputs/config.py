"""The `inputs` section of the settings."""

import re
from collections.abc import Sequence
from dataclasses import field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

from pydantic import Field, ValidationError, field_validator, model_validator

from worker.config_section import config_section, convert_validation_error
from worker.inputs.decoding.mapping import LAYOUT_PRESETS, OPC_UA_CONNECTOR_MAPPING, MessageMapping, parse_paths
from worker.inputs.transport import TransportConfig, validate_pattern

DEFAULT_MAX_SENSOR_COUNT = 1000


@config_section
class SourceConfig(TransportConfig, MessageMapping):
    """A transport and the mapping of its messages. A mapping field that is None takes its value from `layout`."""

    layout: str = "native"
    """native (which also decodes flat messages), flat, telegraf, opcua, sparkplug, kepware or tag."""
    zone: str = "UTC"
    """The time zone of timestamps without an offset, such as Europe/Oslo."""

    def resolve_mapping(self) -> MessageMapping:
        """Return the preset for `layout`, overridden by the mapping fields that are set."""
        values = {mapping_field.name: getattr(self, mapping_field.name) for mapping_field in fields(MessageMapping)}
        overrides = {name: value for name, value in values.items() if value is not None}
        if self.transport_kind == "opcua":
            return replace(OPC_UA_CONNECTOR_MAPPING, **overrides)
        if self.transport_kind == "mqtt":  # The connector writes the MQTT topic as the key.
            overrides |= {
                name: overrides[name].replace("$topic", "$key") for name in overrides.keys() & {"asset", "tag"}
            }
        if self.layout == "sparkplug" and re.search(r"(Value|_value)\b", self.value or ""):
            overrides["value"] = f"value|{self.value}"  # Typed fields are converted to `value` before they are read.
        preset = LAYOUT_PRESETS[self.layout]
        if set(parse_paths(preset.series)) & set(parse_paths(self.asset)):  # The asset already separates the series.
            overrides.setdefault("series", None)
        return replace(preset, **overrides)

    def with_kafka_topic(self, topic: str) -> Self:
        """Return a source that reads the Kafka topic `topic` with this mapping."""
        if self.consumed_topic == topic:
            return self
        transport_defaults: dict[str, Any] = {setting.name: setting.default for setting in fields(TransportConfig)}
        transport_defaults["topic"] = topic
        return replace(self, **transport_defaults)

    @field_validator("layout")
    @classmethod
    def _validate_layout(cls, layout: str) -> str:
        if layout not in LAYOUT_PRESETS:
            raise ValueError(f"unknown layout {layout!r}: choose from {', '.join(LAYOUT_PRESETS)}")
        return layout

    @field_validator("zone")
    @classmethod
    def _validate_zone(cls, zone: str) -> str:
        try:
            ZoneInfo(zone)
        except KeyError, ValueError, OSError:
            raise ValueError(f"unknown time zone {zone!r}: use an IANA name such as Europe/Oslo") from None
        return zone

    @model_validator(mode="after")
    def _validate_mapping(self) -> Self:
        mapping = self.resolve_mapping()
        validate_pattern("asset_pattern", mapping.asset_pattern, required_group="asset")
        validate_pattern("tag_pattern", mapping.tag_pattern, required_group="sensor")
        _validate_paths(mapping)
        if self.rebirth and self.layout != "sparkplug":
            raise ValueError(f'`rebirth` needs layout = "sparkplug", got {self.layout!r}')
        return self


def _validate_paths(mapping: MessageMapping) -> None:
    if not parse_paths(mapping.time):
        raise ValueError('a source needs `time`: "$time" is the timestamp of the Kafka message')
    if not parse_paths(mapping.values) and not (parse_paths(mapping.tag) and parse_paths(mapping.value)):
        raise ValueError("a source needs `values`, or both `tag` and `value`")
    if mapping.value and not mapping.assemble:
        raise ValueError(f"`value` is {mapping.value!r}, so records are not complete rows: set assemble = true")
    for setting_name in ("records", "envelope"):
        if len(parse_paths(expression := getattr(mapping, setting_name))) > 1:
            raise ValueError(f"`{setting_name}` must be a single path, got {expression!r}")
    for setting_name in ("envelope", "records", "asset", "time", "tag", "series", "quality", "foreign", "blank"):
        if () in parse_paths(expression := getattr(mapping, setting_name)):
            raise ValueError(f"`{setting_name}` must name a field, not the record itself, got {expression!r}")


@config_section
class AssemblyConfig:
    """How single-sensor samples are assembled into rows. Durations are in seconds of event time."""

    step: Annotated[float | None, Field(ge=1e-6, le=1e7)] = None
    """Seconds between rows. By default there is one row for each scan of the tags, at any rate."""
    lateness: Annotated[float, Field(ge=0, le=1e9)] = 5.0
    """Seconds that a row stays open for out-of-order samples."""
    stale: Annotated[float, Field(ge=0, le=1e9)] = 86_400.0
    """Seconds that a value is held after its tag's last sample."""


@config_section
class LimitsConfig:
    """Input that exceeds a limit is rejected."""

    message_bytes: Annotated[int, Field(ge=1)] = 1_000_000
    """The maximum size of a message, in bytes."""
    nesting: Annotated[int, Field(ge=1, le=200)] = 64
    """The maximum nesting depth of objects and lists in a message."""
    # The upper bound keeps an asset's state within one Kafka message.
    sensors: Annotated[int, Field(ge=1, le=2000)] = DEFAULT_MAX_SENSOR_COUNT
    """The maximum number of sensors of one asset."""
    assets: Annotated[int, Field(ge=1)] = 10_000
    """The maximum number of assets on one worker."""


@config_section
class InputConfig:
    """The sources of readings, and how they are decoded."""

    sources: tuple[SourceConfig, ...] = (SourceConfig(),)
    """The sensor topics, MQTT brokers and OPC UA servers."""
    tags: Path | None = None
    """The tag table: a CSV file that applies to both topics and files."""
    registry: dict[str, Any] = field(default_factory=dict, repr=False)
    """Schema Registry's `url`, and any other property of confluent-kafka's Schema Registry client."""
    assembly: AssemblyConfig = field(default_factory=AssemblyConfig)
    limits: LimitsConfig = field(default_factory=LimitsConfig)

    @property
    def consumed_topics(self) -> list[str]:
        """The Kafka topics and patterns that the scorer reads."""
        return [source.consumed_topic for source in self.sources]

    @property
    def connector_sources(self) -> list[SourceConfig]:
        return [source for source in self.sources if source.url]

    def find_source(self, topic: str) -> SourceConfig | None:
        """Return the source with exactly this Kafka `topic`, or else the first whose pattern matches it."""
        exact_matches = (source for source in self.sources if source.consumed_topic == topic)
        pattern_matches = (
            source
            for source in self.sources
            if source.consumed_topic.startswith("^") and re.match(source.consumed_topic, topic)
        )
        return next(exact_matches, None) or next(pattern_matches, None)

    def with_connector_topics(self, deployment_name: str) -> Self:
        """Return a copy in which each source with a `url` has a `kafka_topic`."""
        sources = [
            replace(source, kafka_topic=source.derive_kafka_topic(deployment_name))
            if not source.consumed_topic
            else source
            for source in self.sources
        ]
        return replace(self, sources=tuple(sources))

    def with_topics(self, topics: Sequence[str] | None) -> Self:
        """Return a copy that consumes only `topics`, or `self` if `topics` is empty or None.

        Each topic takes the mapping of its own source, or else that of the first source. Raises InvalidInputError
        for an invalid topic name or pattern.
        """
        if not topics:
            return self
        try:
            sources = [
                (self.find_source(topic) or self.sources[0]).with_kafka_topic(topic) for topic in dict.fromkeys(topics)
            ]
        except ValidationError as error:
            raise convert_validation_error(error, "inputs", "sources") from None
        return replace(self, sources=tuple(sources))

    @field_validator("sources")
    @classmethod
    def _validate_sources(cls, sources: tuple[SourceConfig, ...]) -> tuple[SourceConfig, ...]:
        topics = [source.consumed_topic or source.derive_kafka_topic("") for source in sources]
        if not topics or len(set(topics)) < len(topics):
            names = [source.consumed_topic or source.public_url for source in sources]
            hint = ": give each its own kafka_topic" if any(source.url for source in sources) else ""
            raise ValueError(f"sources must list at least one topic, and each topic once, got {names}{hint}")
        return sources

    @field_validator("registry")
    @classmethod
    def _validate_registry(cls, properties: dict[str, Any]) -> dict[str, Any]:
        if properties and "url" not in properties:
            raise ValueError("`url` is required")
        return properties
