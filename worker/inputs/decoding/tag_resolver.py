"""Resolution of tags to assets and sensors: by the tag table, then the mapping's patterns, then the message."""

import re
from itertools import filterfalse
from operator import itemgetter

import msgspec
from cachetools import FIFOCache

from worker.errors import InvalidInputError
from worker.inputs.decoding.mapping import MessageMapping
from worker.inputs.tags import MAX_NAME_BYTES, TagDefinition, TagTable, is_valid_name, normalize_name

UNASSIGNED_ASSET = "unassigned"  # the asset of a tag for which neither the message nor the tag table has one
MAX_CACHE_BYTES = 64_000_000  # approximate; bounds the memory that unlimited distinct names can use

type RecordSignature = tuple[str | None, tuple[str, ...] | str | None]  # a record's asset, and its tags or single tag
type SensorBinding = tuple[int, float, float]  # a sensor's index among the record's values, its scale and its offset


class AssetBinding(msgspec.Struct, frozen=True, gc=False):
    """The values of a record that belong to one asset."""

    asset: str
    kafka_key: bytes  # `asset`, encoded
    sensors: tuple[str, ...]
    sensor_bindings: tuple[SensorBinding, ...]  # one for each of `sensors`
    is_identity: bool  # the asset takes all the record's values, in order and unscaled


def describe_tag_conflict(asset: str, sensor: str, tag: str, other_tag: str) -> str:
    """Return the reason to reject a message in which two tags map to one sensor."""
    return (
        f"both {tag!r} and {other_tag!r} map to the sensor {sensor!r} of {asset!r}:"
        " give one another sensor, or ignore it, in inputs.tags"
    )


class TagResolver:
    """Resolves the record signatures of one source, and caches the results."""

    def __init__(self, mapping: MessageMapping, tag_table: TagTable, max_sensor_count: int) -> None:
        # Records that are assembled share their rows, and a table or a pattern can give two tags one name.
        self.can_merge_records = bool(mapping.assemble and (tag_table or mapping.tag_pattern))
        self._mapping = mapping
        self._tag_table = tag_table
        self._max_sensor_count = max_sensor_count
        # Each entry is the bindings and their estimated size. A FIFO cache has the cheapest hit: it records nothing.
        self._cache: FIFOCache[RecordSignature, tuple[tuple[AssetBinding, ...], int]] = FIFOCache(
            MAX_CACHE_BYTES, getsizeof=itemgetter(1)
        )

    def resolve_signature(self, signature: RecordSignature) -> tuple[AssetBinding, ...] | str:
        """Return a binding for each asset in a record with `signature`, or the reason to reject the record."""
        try:
            return self._cache[signature][0]
        except KeyError:
            pass
        asset = signature[0] or ""
        tags = (signature[1],) if isinstance(signature[1], str) else signature[1] or ()
        try:
            bindings = self._bind_tags(asset, tags) if tags else ()
        except InvalidInputError as error:
            return str(error)
        estimated_bytes = 700 + 3 * len(asset) + sum(150 + 2 * len(tag) for tag in tags)
        if estimated_bytes <= self._cache.maxsize:
            self._cache[signature] = bindings, estimated_bytes
        return bindings

    def _bind_tags(self, message_asset: str, tags: tuple[str, ...]) -> tuple[AssetBinding, ...]:
        if max(map(len, (message_asset, *tags))) > 2 * MAX_NAME_BYTES:  # checked first, to bound regex matching time
            raise InvalidInputError(f"a name is over {MAX_NAME_BYTES} bytes")
        message_asset = normalize_name(self._apply_asset_pattern(message_asset))
        sensors_by_asset: dict[str, dict[str, SensorBinding]] = {}
        for index, tag in enumerate(tags):
            asset, sensor, definition = self._resolve_tag(message_asset, normalize_name(tag))
            if definition and definition.is_ignored:
                continue
            sensors = sensors_by_asset.setdefault(asset, {})
            if sensor in sensors and (other_tag := tags[sensors[sensor][0]]) != tag:
                raise InvalidInputError(describe_tag_conflict(asset, sensor, other_tag, tag))
            sensors[sensor] = (index, definition.scale, definition.offset) if definition else (index, 1.0, 0.0)
            if len(sensors) > self._max_sensor_count:
                raise InvalidInputError(
                    f"{asset!r} has over {self._max_sensor_count:,} sensors (inputs.limits.sensors)"
                )
        identity_bindings = tuple((index, 1.0, 0.0) for index in range(len(tags)))
        bindings = []
        for asset, sensors in sensors_by_asset.items():
            for name in filterfalse(is_valid_name, (asset, *sensors)):
                raise InvalidInputError(f"the name {name!r} is not printable text of 1 to {MAX_NAME_BYTES} bytes")
            sensor_bindings = tuple(sensors.values())
            is_identity = sensor_bindings == identity_bindings
            bindings.append(AssetBinding(asset, asset.encode(), tuple(sensors), sensor_bindings, is_identity))
        return tuple(bindings)

    def _apply_asset_pattern(self, asset: str) -> str:
        if not (asset and self._mapping.asset_pattern):
            return asset
        if not (match := re.fullmatch(self._mapping.asset_pattern, asset)):
            raise InvalidInputError(f"the asset {asset!r} does not match asset_pattern")
        return "/".join(filter(None, (match.groupdict().get("site"), match["asset"])))

    def _resolve_tag(self, message_asset: str, tag: str) -> tuple[str, str, TagDefinition | None]:
        """Return the asset, the sensor, and the definition of the full tag or else of its sensor part."""
        definition = self._tag_table.find_tag(tag, message_asset)
        pattern = self._mapping.tag_pattern
        asset = message_asset or (definition.asset if definition else "")
        sensor = tag
        match = re.fullmatch(pattern, tag) if pattern else None
        if match and not (asset and "asset" in match.re.groupindex):
            asset = asset or normalize_name(match.groupdict().get("asset") or "")
            sensor = normalize_name(match["sensor"] or tag)
        if definition and (definition.asset or definition.sensor != definition.name):
            sensor = definition.sensor
        elif not definition and (definition := self._tag_table.find_tag(sensor, asset)):
            asset = asset or definition.asset
            sensor = definition.sensor
        if not asset and not (pattern or self._tag_table):
            if self._mapping.asset:
                raise InvalidInputError(f"the message names no asset at {self._mapping.asset}")
            raise InvalidInputError("the message names no asset at all: set the asset of its source")
        return asset or UNASSIGNED_ASSET, sensor, definition
