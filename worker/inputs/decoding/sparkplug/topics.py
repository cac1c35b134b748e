"""Sparkplug's topic namespace: `spBv1.0/group/type/node[/device]`."""

import re
from typing import Any, NamedTuple

NAMESPACE = "spBv1.0"
_TOPIC_PATTERN = re.compile(r"spBv1\.0/([^/]+)/[ND](BIRTH|DATA|DEATH|CMD)/([^/]+)(?:/(.+))?")


class DeviceId(NamedTuple):
    """A device, or the edge node itself if `device` is empty."""

    group: str
    node: str
    device: str = ""

    @property
    def node_id(self) -> DeviceId:
        return DeviceId(self.group, self.node)

    def format_topic(self, message_kind: str) -> str:
        """Return the topic for `message_kind`, which is BIRTH, DATA, DEATH or CMD."""
        if self.device:
            return f"{NAMESPACE}/{self.group}/D{message_kind}/{self.node}/{self.device}"
        return f"{NAMESPACE}/{self.group}/N{message_kind}/{self.node}"


class SparkplugTopic(NamedTuple):
    message_kind: str  # BIRTH, DATA, DEATH, CMD or STATE
    device_id: DeviceId


def parse_topic(key: Any) -> SparkplugTopic | None:
    """Parse an MQTT topic or a Kafka key. Returns None if it is not in Sparkplug's namespace."""
    text = key.decode(errors="replace") if isinstance(key, bytes) else str(key)
    if match := _TOPIC_PATTERN.fullmatch(text):
        group, message_kind, node, device = match.groups("")
        return SparkplugTopic(message_kind, DeviceId(group, node, device))
    if text.startswith((f"{NAMESPACE}/STATE/", "STATE/")):  # Sparkplug 3.0, and 2.2
        return SparkplugTopic("STATE", DeviceId("", ""))
    return None
