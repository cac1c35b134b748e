"""Birth and death certificates, which give the meaning of the messages that follow them."""

from bisect import insort
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from worker.inputs.decoding.sparkplug.topics import DeviceId

MAX_CERTIFICATES_PER_DEVICE = 256  # Earlier ones serve a backlog, which may predate the latest birth.
MAX_ENTRY_COUNT = 4_000_000  # Metrics and certificates. Beyond it, the least recently used edge nodes are dropped.
_ENTRIES_PER_CERTIFICATE = 10


class MessagePosition(NamedTuple):
    timestamp_ms: int  # Kafka's
    partition: int
    offset: int

    def is_after(self, other: MessagePosition) -> bool:
        """Compare by offset within a partition, and by timestamp across partitions."""
        if self.partition == other.partition and self.offset != other.offset:
            return self.offset > other.offset
        return self.timestamp_ms > other.timestamp_ms


class Certificate(msgspec.Struct, frozen=True, array_like=True):
    """A birth or a death. It is stored as an array, so the field order must not change."""

    device_id: DeviceId
    position: MessagePosition
    is_death: bool
    session_number: int | None = None  # An edge node's `bdSeq`.
    clock_offset_ms: int = 0  # The birth's own timestamp, less Kafka's.
    names_by_alias: dict[int, str] = {}
    datatypes: dict[str, int] = {}  # By the name of each sensor. 0 if the birth does not give one.


type NodeCertificates = dict[str, list[Certificate]]  # By device name, in order. The node's own are under "".


class CertificateRegistry:
    """The certificates of one Kafka topic. They may be added in any order, and more than once."""

    def __init__(self) -> None:
        self._nodes: LRUCache[DeviceId, NodeCertificates] = LRUCache(MAX_ENTRY_COUNT, _count_entries)

    def add_certificate(self, certificate: Certificate, expiry_timestamp_ms: int = 0) -> list[Certificate]:
        """Add `certificate`. Evict and return those of its device that a birth before the expiry has replaced."""
        node_id = certificate.device_id.node_id
        devices = self._nodes.get(node_id, {})
        certificates = [
            other for other in devices.get(certificate.device_id.device, ()) if other.position != certificate.position
        ]
        insort(certificates, certificate, key=lambda entry: entry.position)
        expired_indices = [
            index
            for index, entry in enumerate(certificates)
            if not entry.is_death and entry.position.timestamp_ms < expiry_timestamp_ms
        ]
        evicted_count = max(0, *expired_indices, len(certificates) - MAX_CERTIFICATES_PER_DEVICE)
        devices[certificate.device_id.device] = certificates[evicted_count:]
        self._nodes[node_id] = devices
        return certificates[:evicted_count]

    def find_birth(self, device_id: DeviceId, position: MessagePosition) -> Certificate | None:
        """Return the birth in effect at `position`: the latest before it, unless the device or its node has died."""
        devices = self._nodes.get(device_id.node_id, {})
        birth = _find_latest_birth(devices.get(device_id.device, []), position)
        if birth is None:
            return None
        for certificates in (devices.get(name, []) for name in {device_id.device, ""}):
            for other in reversed(certificates):
                if not other.position.is_after(birth.position):
                    break
                if other.is_death and position.is_after(other.position) and _ends_session(other, certificates):
                    return None
        return birth

    def find_ended_births(self, death: Certificate) -> list[Certificate]:
        """Return the births that `death` ends: a device's own, or those of a node and all its devices."""
        devices = self._nodes.get(death.device_id.node_id, {})
        if not _ends_session(death, devices.get(death.device_id.device, [])):
            return []
        names = [death.device_id.device] if death.device_id.device else devices
        device_ids = [death.device_id._replace(device=name) for name in names]
        return [birth for device_id in device_ids if (birth := self.find_birth(device_id, death.position))]


def _find_latest_birth(certificates: list[Certificate], position: MessagePosition) -> Certificate | None:
    for certificate in reversed(certificates):
        if not (certificate.is_death or certificate.position.is_after(position)):
            return certificate
    return None


def _ends_session(death: Certificate, certificates: list[Certificate]) -> bool:
    """Return False for the will of an old session, which a broker can publish after the next birth."""
    birth = _find_latest_birth(certificates, death.position)
    return birth is None or birth.session_number is None or death.session_number in (None, birth.session_number)


def _count_entries(devices: NodeCertificates) -> int:
    count = sum(_ENTRIES_PER_CERTIFICATE + len(entry.datatypes) for entries in devices.values() for entry in entries)
    return min(count, MAX_ENTRY_COUNT)
