"""An OPC UA subscription that first fills the gap since the last value on Kafka from the server's history."""

import asyncio
import time
from itertools import batched
from typing import Any

from asyncua import Client, Node, ua
from asyncua.ua.uaerrors import UaStatusCodeError
from confluent_kafka import Message

from worker.formatting import format_list
from worker.inputs.config import InputConfig, SourceConfig
from worker.readings import HOUR, SECOND, TimeRange, to_timestamp
from worker.stream.connectors.connection import ConnectionFailedError, PlantMessage, TailReader
from worker.stream.connectors.opcua.browsing import NODES_PER_REQUEST, Variable, find_variables
from worker.stream.connectors.opcua.history import HistoryReader
from worker.stream.connectors.opcua.samples import Sample, SampleConverter, decode_samples, encode_samples
from worker.stream.connectors.opcua.session import open_session

MAX_PUBLISHING_INTERVAL_SECONDS = 0.5
SERVER_QUEUE_SIZE = 1000  # Values of one variable. The server may lower it.
TAIL_MESSAGE_COUNT = 500
MAX_GAP = 7 * 24 * HOUR
IN_FLIGHT_DURATION = 2 * SECOND  # How much older than the last value written an unwritten one can be.
MIN_REPORTED_GAP = 10 * SECOND
OVERLAP_SECONDS = 5  # For this long after the gap is filled, the subscription can repeat the history's values.
MAX_BUFFERED_SAMPLE_COUNT = 2_000_000
REFRESH_INTERVAL_SECONDS = 600  # A value that does not change is repeated, so that it does not become stale.
MAX_BLOCKING_SECONDS = 60  # A longer browse continues within `receive_messages`.
CLOSE_TIMEOUT_SECONDS = 2


class OpcUaConnection:
    """A Connection. Its event loop runs only inside its methods, so a slow Kafka slows the subscription."""

    def __init__(self, config: InputConfig, source: SourceConfig, read_tail: TailReader | None) -> None:
        self.problems: list[str] = []
        self._config = config
        self._source = source
        self._read_tail = read_tail
        self._converters: dict[Node, SampleConverter] = {}
        self._live_samples: list[Sample] = []
        self._history_samples: list[Sample] = []
        self._live_by_tag: dict[str, Sample] = {}  # Each tag's last sample from the subscription.
        self._filled_times: dict[str, int] = {}  # Each tag's last timestamp from before it.
        self._overlap_deadline: float | None = None  # None until the gap is filled.
        self._has_subscription_ended = False
        self._gap_reader: HistoryReader | None = None  # Set if the gap is long enough to report.
        self._loop = asyncio.new_event_loop()
        self._subscribed = self._loop.create_future()
        self._task = self._loop.create_task(self._run_session())
        try:
            self._run_loop(MAX_BLOCKING_SECONDS, self._subscribed)
        except Exception:
            self.close()
            raise

    @property
    def gap_warning(self) -> str:
        tags = self._gap_reader.unavailable_tags if self._gap_reader else []
        return f"the server has no history of {format_list(tags)} to fill the gap" if tags else ""

    def receive_messages(self, timeout_seconds: float) -> list[PlantMessage]:
        self._run_loop(timeout_seconds)
        samples = self._history_samples
        self._history_samples = []
        return encode_samples(samples) + encode_samples(self._take_live_samples())

    def acknowledge_messages(self) -> None:
        """The server keeps nothing for an acknowledgement. What Kafka misses is read from the history."""

    def close(self) -> None:
        self._task.cancel()  # This closes the session.
        self._loop.run_until_complete(asyncio.wait([self._task], timeout=CLOSE_TIMEOUT_SECONDS))
        if remaining_tasks := asyncio.all_tasks(self._loop):
            for task in remaining_tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(remaining_tasks, timeout=CLOSE_TIMEOUT_SECONDS))
        self._loop.close()

    def datachange_notification(self, node: Node, _value: Any, notification: Any) -> None:
        """asyncua calls this for each value."""
        self._live_samples += self._converters[node].convert_value(notification.monitored_item.Value)

    def status_change_notification(self, _notification: Any) -> None:
        """asyncua calls this when the subscription has ended. A new session fills the gap."""
        self._has_subscription_ended = True

    def _run_loop(self, timeout_seconds: float, *futures: asyncio.Future[None]) -> None:
        waiting = asyncio.wait([self._task, *futures], timeout=timeout_seconds, return_when=asyncio.FIRST_COMPLETED)
        self._loop.run_until_complete(waiting)
        if self._task.cancelled():  # asyncua cancels the pending requests of a connection that closes.
            raise ConnectionFailedError("the connection was lost")
        if self._task.done():
            self._task.result()

    def _take_live_samples(self) -> list[Sample]:
        if self._overlap_deadline is None:
            if len(self._live_samples) > MAX_BUFFERED_SAMPLE_COUNT:
                raise ConnectionFailedError(f"over {MAX_BUFFERED_SAMPLE_COUNT:,} values arrived while a gap was filled")
            return []
        samples = self._live_samples
        self._live_samples = []
        self._live_by_tag.update({sample.tag: sample for sample in samples})
        if time.monotonic() < self._overlap_deadline:
            return [sample for sample in samples if sample.time > self._filled_times.get(sample.tag, 0)]
        return samples

    async def _run_session(self) -> None:
        """Run until the connection fails."""
        async with open_session(self._source) as client:
            browse_result = await find_variables(client, self._config, self._source)
            tail = self._read_tail(TAIL_MESSAGE_COUNT) if self._read_tail else []
            self.problems = browse_result.problems + await self._subscribe(client, browse_result.variables)
            self._subscribed.set_result(None)
            if tail:
                await self._fill_gap(client, browse_result.variables, list(tail))
            self._overlap_deadline = time.monotonic() + OVERLAP_SECONDS
            await self._watch_session(client, OVERLAP_SECONDS)
            while True:
                previous_samples = self._live_by_tag.copy()
                await self._watch_session(client, REFRESH_INTERVAL_SECONDS)
                unchanged = [sample for tag, sample in previous_samples.items() if self._live_by_tag[tag] is sample]
                self._live_samples[:0] = unchanged
                if browse_result.problems and await find_variables(client, self._config, self._source) != browse_result:
                    raise ConnectionFailedError("the server's nodes have changed")

    async def _subscribe(self, client: Client, variables: list[Variable]) -> list[str]:
        """Return the problems of the variables that the server refuses."""
        interval_seconds = self._source.interval
        self._converters = {variable.node: SampleConverter(variable.tag) for variable in variables}
        subscription = await client.create_subscription(
            1000 * min(interval_seconds, MAX_PUBLISHING_INTERVAL_SECONDS), self
        )
        problems = []
        for chunk in batched(variables, NODES_PER_REQUEST, strict=False):
            results = await subscription.subscribe_data_change_many(
                [variable.node for variable in chunk],
                queuesize=SERVER_QUEUE_SIZE,
                sampling_interval=1000 * interval_seconds,
            )
            for variable, result in zip(chunk, results, strict=True):
                if isinstance(result, UaStatusCodeError):
                    problems.append(f"{variable.tag} ({result})")
        return problems

    async def _fill_gap(self, client: Client, variables: list[Variable], tail: list[Message]) -> None:
        written_samples = [sample for message in tail for sample in decode_samples(message.value() or b"")]
        if not written_samples:
            return
        self._filled_times = {sample.tag: sample.time for sample in written_samples}
        # Kafka's timestamp bounds a device whose clock is ahead.
        last_time = min(max(self._filled_times.values()), 1000 * tail[-1].timestamp()[1])
        server_time = to_timestamp(await client.get_node(ua.NodeIds.Server_ServerStatus_CurrentTime).read_value())
        # The server's CurrentTime can be a second old.
        gap = TimeRange(max(last_time - IN_FLIGHT_DURATION, server_time - MAX_GAP), server_time + IN_FLIGHT_DURATION)
        start_times = {tag: max(last + 1, server_time - MAX_GAP) for tag, last in self._filled_times.items()}
        start_times |= {tag.removesuffix("[0]"): start for tag, start in start_times.items()}  # An array's variable.
        reader = HistoryReader(client, variables)
        if gap.end - gap.start > MIN_REPORTED_GAP:
            self._gap_reader = reader
        async for samples in reader.iter_windows(gap, start_times):
            self._history_samples += samples
            self._filled_times.update({sample.tag: sample.time for sample in samples})
            while self._history_samples:
                await asyncio.sleep(0.01)

    async def _watch_session(self, client: Client, duration_seconds: float) -> None:
        deadline = time.monotonic() + duration_seconds
        while time.monotonic() < deadline:
            await client.check_connection()
            if self._has_subscription_ended:
                raise ConnectionFailedError("the subscription has ended")
            await asyncio.sleep(0.2)
