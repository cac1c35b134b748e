"""The locations of the asset, timestamp, values and quality in a message. Each named layout is a preset mapping."""

from dataclasses import dataclass
from functools import cache
from typing import Literal

type FieldPath = tuple[str, ...]  # the keys from a JSON object to a nested field; empty for the object itself


@dataclass(frozen=True, kw_only=True)
class MessageMapping:
    """Path expressions that locate each part of a reading in a message.

    A path is a dotted field name, or one of KAFKA_METADATA_FIELDS. `a|b` is `a`, or `b` where `a` is absent.
    """

    envelope: str | None = None
    """The field that wraps the entire message: `payload` for Kafka Connect."""
    records: str | None = None
    """The list of records in a message. A message without that field is a single record."""
    asset: str | None = None
    """The asset name. `a+b` joins two fields with a slash. If empty, `tag_pattern` and the tag table provide it."""
    time: str | None = None
    """The timestamp of the reading."""
    values: str | None = None
    """The object that has a field for each tag; `.` for the record itself. Empty if a record has a single tag."""
    tag: str | None = None
    """The name of a record's single tag, or the replacement name for a field of `values` that is called `value`."""
    series: str | None = None
    """Fields that distinguish series with equal tag names. They prefix each name in `values`, and replace `value`."""
    value: str | None = None
    """The value of a record's single tag (`.` for a scalar record), or of a field of `values` that is an object."""
    quality: str | None = None
    """Quality flags. If any is bad, the value is missing."""
    quality_codes: Literal["da", "ua"] | None = None
    """Which numeric flags are good: OPC DA's (1, and 192 to 255) or OPC UA's (below 2^30)."""
    asset_pattern: str | None = None
    """A regular expression whose group `asset` is the part of the asset name to keep, after any group `site`."""
    tag_pattern: str | None = None
    """A regular expression that splits a tag into the groups `asset` and `sensor`."""
    assemble: bool | None = None
    """Whether samples are assembled into rows. If false, each record is a complete row."""
    foreign: str | None = None
    """Fields that identify another layout. A flat record that has one is rejected rather than decoded incorrectly."""
    blank: str | None = None
    """Fields that, if set, allow a record without values, such as a keep-alive. Other such records are rejected."""


KAFKA_METADATA_FIELDS = ("$key", "$raw_key", "$topic", "$time")
_TIME_FIELDS = "time|timestamp|ts|timestamp_ms|datetime|Time|Timestamp"
_NESTED_LAYOUT_FIELDS = "values|value|fields|metrics|Messages|Payload|payload"
OPC_UA_ASSET_WITHOUT_PUBLISHER = "DataSetWriterName|PublisherId+DataSetWriterId|PublisherId|$key|DataSetWriterId"

LAYOUT_PRESETS = frozendict(
    flat=MessageMapping(asset="asset|$key", time=_TIME_FIELDS, values=".", foreign=_NESTED_LAYOUT_FIELDS),
    native=MessageMapping(asset="asset|$key", time=_TIME_FIELDS, values="values|.", foreign=_NESTED_LAYOUT_FIELDS),
    telegraf=MessageMapping(
        records="metrics",
        asset="tags.asset|tags.machine|tags.device|tags.name+tags.slave_id|tags.name|tags.host|name",
        time="timestamp",
        values="fields",
        tag="name",
        series="tags.topic",
        quality="fields.Quality",
        blank="fields",
        assemble=True,
    ),
    opcua=MessageMapping(
        records="Messages",
        asset=f"PublisherId+DataSetWriterName|{OPC_UA_ASSET_WITHOUT_PUBLISHER}",
        time="SourceTimestamp|Timestamp|ServerTimestamp|$time",
        values="Payload",
        value="Value|Value.Body|Body",
        quality="Status|StatusCode",
        quality_codes="ua",
        assemble=True,
        blank="MessageType",
    ),
    sparkplug=MessageMapping(
        records="metrics",
        asset="$key",
        asset_pattern=r"(?:spBv1\.0/(?P<site>[^/]+)/[ND](?:BIRTH|DATA)/|(?!spBv1\.0/))(?P<asset>.+)",
        time="timestamp",
        tag="name",
        value="value",
        blank="isNull|is_null",
        quality="properties.Quality.value",
        assemble=True,
    ),
    kepware=MessageMapping(
        records="values",
        time="t|timestamp",
        tag="id",
        tag_pattern=r"(?P<asset>[^.]+\.[^.]+)\.(?P<sensor>.+)",
        value="v",
        quality="q",
        assemble=True,
    ),
    tag=MessageMapping(
        asset="asset",
        time="timestamp_ms|timestamp|time|ts",
        tag="tag|sensor|$key|$topic",
        tag_pattern=r"(?P<asset>.+)[./:](?P<sensor>.+)",
        value="value",
        quality="quality",
        assemble=True,
    ),
)
# The messages that the OPC UA connector writes. A tag is a browse path.
OPC_UA_CONNECTOR_MAPPING = MessageMapping(
    records="values", time="t", tag="id", tag_pattern=r"(?P<asset>.+)/(?P<sensor>.+)", value="v", assemble=True
)


@cache
def parse_paths(expression: str | None) -> tuple[FieldPath, ...]:
    """Return every path in a path expression, in order."""
    dotted_names = [name.strip() for name in (expression or "").replace("+", "|").split("|")]
    return tuple(tuple(filter(None, name.split("."))) for name in dotted_names if name)


@cache
def get_field_names(*expressions: str | None, parent_path: FieldPath = ()) -> tuple[str, ...]:
    """Return the distinct fields of the object at `parent_path` that `expressions` refer to."""
    depth = len(parent_path)
    paths = [path for expression in expressions for path in parse_paths(expression)]
    names = [path[depth] for path in paths if len(path) > depth and path[:depth] == parent_path]
    return tuple(dict.fromkeys(name for name in names if name not in KAFKA_METADATA_FIELDS))


def get_reserved_fields(mapping: MessageMapping, parent_path: FieldPath) -> tuple[str, ...]:
    """Return the fields of the object at `parent_path` that `mapping` refers to, and that are therefore not tags."""
    return get_field_names(
        mapping.asset,
        mapping.time,
        mapping.tag,
        mapping.series,
        mapping.quality,
        mapping.values or mapping.value,
        mapping.records,
        mapping.foreign,
        mapping.blank,
        parent_path=parent_path,
    )
