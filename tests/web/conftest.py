"""The console's routes on a loopback port, without a worker."""

import asyncio
import http.client
import json
import threading
from typing import NamedTuple
from urllib.parse import urlencode

import pytest
from aiohttp import web

from tests.support.console import train_pump_model
from worker.settings import Settings
from worker.store import database
from worker.stream.health import HealthMonitor
from worker.web.console import install_console


class HttpResponse(NamedTuple):
    status: int
    text: str
    headers: dict

    @property
    def json(self):
        return json.loads(self.text)


class ConsoleServer:
    """`sent_commands` collects the commands that would go to Kafka. `now` is the health monitor's clock."""

    def __init__(self, engine, loop, sent_commands, settings):
        self.now = 0
        self.sent_commands = sent_commands
        self.health = HealthMonitor(lambda: self.now)
        app = web.Application()
        install_console(app, settings, engine, self.health)
        self.runner = web.AppRunner(app)
        asyncio.run_coroutine_threadsafe(self._start_site(), loop).result()
        self.port = self.runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"

    async def _start_site(self):
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()

    def request(self, path, form=None, headers=(), body=None, **query):
        """Send a POST if `form` or the JSON `body` is given, and a GET otherwise."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        content = urlencode(form) if form else None if body is None else json.dumps(body)
        headers = {"Content-Type": "application/x-www-form-urlencoded" if form else "application/json", **dict(headers)}
        connection.request("POST" if content else "GET", f"{path}?{urlencode(query, doseq=True)}", content, headers)
        raw_response = connection.getresponse()
        response = HttpResponse(raw_response.status, raw_response.read().decode(), dict(raw_response.headers))
        connection.close()
        return response


@pytest.fixture(scope="session")
def model():
    return train_pump_model()


@pytest.fixture
def sqlite_engine(sqlite_url):
    engine = database.connect(sqlite_url)
    yield engine
    engine.dispose()


@pytest.fixture
def start_console(monkeypatch):
    sent_commands = []
    monkeypatch.setattr("worker.stream.commands.send_command", lambda _, command: sent_commands.append(command))
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    servers = []

    def start_server(engine, **web_settings):
        servers.append(ConsoleServer(engine, loop, sent_commands, Settings(web=web_settings)))
        return servers[-1]

    yield start_server
    for server in servers:
        asyncio.run_coroutine_threadsafe(server.runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
