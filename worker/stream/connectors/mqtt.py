"""An MQTT session that acknowledges a message only once Kafka has it."""

import select
import ssl
import struct
import time
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from paho.mqtt import MQTTException
from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from worker.errors import InvalidInputError
from worker.inputs.config import SourceConfig
from worker.stream.connectors.connection import ConnectionFailedError, PlantMessage, TailReader
from worker.stream.connectors.rebirth import RebirthPolicy

KEEP_ALIVE_SECONDS = 10  # A dead link is noticed within twice this, well before a `silence` alert.
RESPONSE_TIMEOUT_SECONDS = 10
SESSION_EXPIRY_SECONDS = 7 * 86_400
MAX_BATCH_COUNT = 1000  # Also MQTT 5's limit of unacknowledged messages.
MAX_BATCH_BYTES = 16_000_000
REDELIVERY_WINDOW_COUNT = 5 * MAX_BATCH_COUNT
# A Kafka request costs as much as several messages, so a small batch waits briefly for more. The threshold is below
# the brokers' default limits of unacknowledged messages, at which waiting would only lower the throughput.
MIN_BATCH_COUNT = 16
LINGER_SECONDS = 0.02
PACKET_ID_HEADER = "mqtt-packet-id"
UNSUPPORTED_VERSION_CODE = 0x84


def create_tls_context(source: SourceConfig) -> ssl.SSLContext | None:
    """Return a context that verifies the broker and its host name, or None for mqtt://. Raises InvalidInputError."""
    if not source.public_url.startswith("mqtts:"):
        return None
    setting = f"ca_certificate {source.ca_certificate}"
    try:
        context = ssl.create_default_context(cafile=source.ca_certificate)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Most private authorities omit the key usage extension.
        if source.certificate:
            setting = f"certificate {source.certificate} or private_key {source.private_key}"
            context.load_cert_chain(source.certificate, source.private_key, password="")  # None would prompt.
    except OSError as error:
        raise InvalidInputError(f"cannot load {setting}: {error.strerror}") from None
    return context


class MqttConnection:
    """A Connection. Each message has its MQTT topic as the key, and its payload unchanged."""

    problems = ()

    def __init__(self, source: SourceConfig, read_tail: TailReader | None) -> None:
        self.gap_warning = ""
        self._source = source
        self._is_persistent = read_tail is not None
        self._rebirth_policy = RebirthPolicy() if source.rebirth and self._is_persistent else None
        self._matches_filter = lru_cache(100_000)(partial(paho.topic_matches_sub, _remove_share_prefix(source.topic)))
        self._received: list[paho.MQTTMessage] = []
        self._unacknowledged: list[paho.MQTTMessage] = []
        self._connect_reason: ReasonCode | None = None
        self._subscribe_reason: ReasonCode | None = None
        self._disconnect_reason: ReasonCode | None = None
        self._is_session_resumed = False
        self._written_fingerprints: set[int] = set()
        try:
            self._open_session()
            if read_tail:
                self._load_written_messages(read_tail)
        except Exception:
            self.close()
            raise

    def receive_messages(self, timeout_seconds: float) -> list[PlantMessage]:
        self._read_packets()
        if not self._received:
            self._wait_for_packets(timeout_seconds)
        if 0 < len(self._received) < MIN_BATCH_COUNT:
            time.sleep(LINGER_SECONDS)
            self._read_packets()
        messages = self._received.copy()
        self._received.clear()
        self._unacknowledged += messages
        return [converted for message in messages if (converted := self._convert_message(message))]

    def acknowledge_messages(self) -> None:
        for message in self._unacknowledged:
            self._check_result(self._client.ack(message.mid, message.qos))
        self._unacknowledged = []

    def close(self) -> None:
        with suppress(OSError):
            self._client.disconnect()
        if sock := self._client.socket():
            sock.close()

    def _open_session(self) -> None:
        version = self._source.mqtt_version
        try:
            self._connect(MQTTProtocolVersion.MQTTv311 if version == "3.1.1" else MQTTProtocolVersion.MQTTv5)
        except ConnectionFailedError as error:
            # An older broker refuses version 5 with a code, or just closes the connection.
            is_refused = self._connect_reason is None or self._connect_reason.value == UNSUPPORTED_VERSION_CODE
            if version or error.__cause__ or not is_refused:
                raise
            self.close()
            self._connect(MQTTProtocolVersion.MQTTv311)
        self._check_result(self._client.subscribe(self._source.topic, qos=1)[0])
        if (reason := self._wait_for_response(lambda: self._subscribe_reason)).is_failure:
            raise ConnectionFailedError(f"the broker refused the subscription to {self._source.topic}: {reason}")

    def _connect(self, protocol: MQTTProtocolVersion) -> None:
        source = self._source
        is_version_5 = protocol == MQTTProtocolVersion.MQTTv5
        self._connect_reason = None
        self._client = paho.Client(
            CallbackAPIVersion.VERSION2,
            _get_session_client_id(source) if self._is_persistent else f"check{uuid.uuid4().hex[:16]}",
            clean_session=None if is_version_5 else not self._is_persistent,
            protocol=protocol,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        self._client.on_connect = self._on_connect
        self._client.on_subscribe = self._on_subscribe
        self._client.on_disconnect = self._on_disconnect
        self._client.on_message = lambda _client, _userdata, message: self._received.append(message)
        username, password = source.credentials
        if username or password:
            self._client.username_pw_set(username, password or None)
        if context := create_tls_context(source):
            self._client.tls_set_context(context)
        options: dict[str, Any] = {}
        if is_version_5:
            properties = Properties(PacketTypes.CONNECT)
            properties.ReceiveMaximum = MAX_BATCH_COUNT
            properties.SessionExpiryInterval = SESSION_EXPIRY_SECONDS if self._is_persistent else 0
            options = {"clean_start": not self._is_persistent, "properties": properties}
        try:
            self._client.connect(*source.address, KEEP_ALIVE_SECONDS, **options)
        except (OSError, UnicodeError) as error:
            raise ConnectionFailedError(str(error)) from error
        if (reason := self._wait_for_response(lambda: self._connect_reason)).is_failure:
            raise ConnectionFailedError(f"the broker refused the connection: {reason}")

    def _load_written_messages(self, read_tail: TailReader) -> None:
        """Remember what Kafka already has, since the broker repeats each message whose acknowledgement it missed."""
        if not self._is_session_resumed:
            if read_tail(1):
                self.gap_warning = "the broker had not kept the session, so what was published meanwhile is lost"
            return
        for message in read_tail(REDELIVERY_WINDOW_COUNT):
            if packet_id := dict(message.headers() or ()).get(PACKET_ID_HEADER):
                self._written_fingerprints.add(hash((message.key(), message.value(), packet_id)))

    def _convert_message(self, message: paho.MQTTMessage) -> PlantMessage | None:
        """Return None for a message that must only be acknowledged."""
        try:
            topic = message.topic
        except UnicodeDecodeError:
            raise ConnectionFailedError("the broker sent a topic that is not UTF-8") from None
        # Each subscription repeats the retained messages. A session can also hold the filter of earlier settings.
        if (message.retain and self._is_session_resumed) or not self._matches_filter(topic):
            return None
        if not message.payload:  # It only deletes a retained message.
            return None
        if self._rebirth_policy and (request := self._rebirth_policy.observe_topic(topic)):
            self._client.publish(*request)
        key = topic.encode()
        payload = bytes(message.payload)
        if not message.qos:
            return PlantMessage(key, payload)
        packet_id = b"%d" % message.mid
        if self._written_fingerprints:
            if hash((key, payload, packet_id)) in self._written_fingerprints:
                return None
            if not message.dup:  # Repeated messages come first.
                self._written_fingerprints = set()
        return PlantMessage(key, payload, [(PACKET_ID_HEADER, packet_id)])

    def _wait_for_response(self, get_reason: Callable[[], ReasonCode | None]) -> ReasonCode:
        deadline = time.monotonic() + RESPONSE_TIMEOUT_SECONDS
        while (reason := get_reason()) is None:
            if time.monotonic() > deadline:
                raise ConnectionFailedError(f"no response in {RESPONSE_TIMEOUT_SECONDS} s") from TimeoutError()
            self._wait_for_packets(0.1)
        return reason

    def _wait_for_packets(self, timeout_seconds: float) -> None:
        if sock := self._client.socket():
            poller = select.poll()
            poller.register(sock, select.POLLIN | select.POLLOUT * self._client.want_write())
            poller.poll(1000 * timeout_seconds)
        self._read_packets()

    def _read_packets(self) -> None:
        """Send what is queued, and read until no message is ready or the batch is full."""
        if self._client.want_write():
            self._check_result(self._client.loop_write())
        byte_count = 0
        while byte_count < MAX_BATCH_BYTES:
            count = len(self._received)
            try:
                self._check_result(self._client.loop_read())
            except (ValueError, MQTTException, struct.error) as error:
                raise ConnectionFailedError(f"the broker sent an invalid packet: {error}") from error
            if len(self._received) == count or count + 1 >= MAX_BATCH_COUNT:
                break
            byte_count += len(self._received[-1].payload)
        self._check_result(self._client.loop_misc())

    def _check_result(self, code: MQTTErrorCode) -> None:
        if not code:
            return
        if self._connect_reason is not None and self._connect_reason.is_failure:
            raise ConnectionFailedError(f"the broker refused the connection: {self._connect_reason}")
        if self._disconnect_reason is not None:
            raise ConnectionFailedError(f"the broker ended the session: {self._disconnect_reason}")
        raise ConnectionFailedError(paho.error_string(code).removesuffix(".").lower())

    def _on_connect(self, _client: Any, _userdata: Any, flags: paho.ConnectFlags, reason: ReasonCode, _: Any) -> None:
        self._connect_reason = reason
        self._is_session_resumed = flags.session_present

    def _on_subscribe(self, _client: Any, _userdata: Any, _mid: int, reasons: list[ReasonCode], _: Any) -> None:
        self._subscribe_reason = reasons[0]

    def _on_disconnect(
        self, _client: Any, _userdata: Any, flags: paho.DisconnectFlags, reason: ReasonCode, _: Any
    ) -> None:
        if flags.is_disconnect_packet_from_server:
            self._disconnect_reason = reason


def _get_session_client_id(source: SourceConfig) -> str:
    """A new filter gets a new session. A broker can deliver a message once for each filter that a session holds."""
    return source.client_id or f"{source.kafka_topic}.{zlib.crc32(source.topic.encode()):08x}"


def _remove_share_prefix(topic_filter: str) -> str:
    return topic_filter.split("/", 2)[-1] if topic_filter.startswith("$share/") else topic_filter
