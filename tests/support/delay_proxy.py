"""A TCP proxy on loopback that adds latency."""

import asyncio
import threading
from contextlib import suppress

READ_BYTES = 1 << 18
MAX_QUEUED_CHUNKS = 64


class DelayProxy:
    """Forwards each key of `target_ports` to its value. `round_trip_seconds` may be changed at any time."""

    def __init__(self, target_ports, round_trip_seconds=0.0):
        self.round_trip_seconds = round_trip_seconds
        self.addresses = ",".join(f"127.0.0.1:{port}" for port in target_ports)
        self._target_ports = target_ports
        self._started = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        assert self._started.wait(30)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    async def _serve(self):
        self._loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        servers = [await asyncio.start_server(self._relay_connection, "127.0.0.1", port) for port in self._target_ports]
        self._started.set()
        await self._stopping.wait()
        for server in servers:
            server.close()

    async def _relay_connection(self, client_reader, client_writer):
        target_port = self._target_ports[client_writer.get_extra_info("sockname")[1]]
        with suppress(OSError, asyncio.CancelledError):
            server_reader, server_writer = await asyncio.open_connection("127.0.0.1", target_port)
            await asyncio.gather(
                self._relay_stream(client_reader, server_writer), self._relay_stream(server_reader, client_writer)
            )
        client_writer.close()

    async def _relay_stream(self, reader, writer):
        queue = asyncio.Queue(MAX_QUEUED_CHUNKS)

        async def read_chunks():
            with suppress(OSError):
                while chunk := await reader.read(READ_BYTES):
                    await queue.put((self._loop.time() + self.round_trip_seconds / 2, chunk))
            await queue.put(None)

        read_task = asyncio.create_task(read_chunks())
        try:
            while item := await queue.get():
                due_at, chunk = item
                await asyncio.sleep(due_at - self._loop.time())
                writer.write(chunk)
                await writer.drain()
        finally:
            read_task.cancel()
            writer.close()


def create_kafka_proxy(nodes, round_trip_seconds=0.0):
    """Return a proxy for the PROXIED listeners of the KafkaServers `nodes`."""
    return DelayProxy({node.proxy_port: node.ports["PROXIED"] for node in nodes}, round_trip_seconds)
