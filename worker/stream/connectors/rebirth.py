"""Decides when to ask a Sparkplug edge node for its birth certificates. It is the only write to the plant."""

import time
from collections.abc import Callable

from cachetools import LRUCache, TTLCache

from worker.inputs.decoding.sparkplug.topics import DeviceId, parse_topic
lazy from worker.inputs.decoding.sparkplug.binary import encode_rebirth_request

REQUEST_INTERVAL_SECONDS = 60  # For each edge node.
MAX_DEVICE_COUNT = 100_000


class RebirthPolicy:
    """Covers one MQTT connection. Births have QoS 0, so any of them may have been missed before it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._born_devices: LRUCache[DeviceId, None] = LRUCache(MAX_DEVICE_COUNT)
        self._requested_nodes: TTLCache[DeviceId, None] = TTLCache(MAX_DEVICE_COUNT, REQUEST_INTERVAL_SECONDS, clock)

    def observe_topic(self, mqtt_topic: str) -> tuple[str, bytes] | None:
        """Return the topic and the payload of a request, if `mqtt_topic` carries data without a preceding birth."""
        match parse_topic(mqtt_topic):
            case ("BIRTH", DeviceId() as device_id):
                self._born_devices[device_id] = None
            case ("DEATH", DeviceId() as device_id):
                self._born_devices.pop(device_id, None)
            case ("DATA", DeviceId(node_id=node_id) as device_id):
                is_born = device_id in self._born_devices and node_id in self._born_devices
                if not is_born and node_id not in self._requested_nodes:
                    self._requested_nodes[node_id] = None
                    return node_id.format_topic("CMD"), encode_rebirth_request(time.time_ns() // 1_000_000)
        return None
