"""Time the fleet page at 10,000 assets, and a month of one asset in Chromium, on SQLite and on PostgreSQL."""

import asyncio
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import aiohttp
import msgspec
import numpy as np
import sqlalchemy as sql
from aiohttp import web
from playwright.async_api import async_playwright

from tests.support.databases import create_postgres_database
from tests.support.records import make_alert, make_scores, write_records
from worker.monitoring.backtesting.simulation import START, simulate_pump
from worker.monitoring.config import TrainingConfig
from worker.monitoring.model import Model
from worker.monitoring.training.trainer import train_model
from worker.readings import DAY, MINUTE, SECOND
from worker.settings import Settings
from worker.store import Engine, database, models, tables
from worker.stream.health import HealthMonitor
from worker.web.console import install_console

ASSET_COUNT = 10_000
OPEN_EPISODE_COUNT = 1500
MODEL_STUB_BYTES = 8192  # larger than a database page, as a real model is; the fleet page never reads it
RUN_COUNT = 7
INTERVALS_BY_ASSET = frozendict({"minute": MINUTE, "second": SECOND})


def record_fleet(engine: Engine) -> None:
    names = [f"pump-{number:05}" for number in range(ASSET_COUNT)]
    with engine.begin() as connection:
        row = dict(connection.execute(tables.models.select()).mappings().first()) | {"arrays": bytes(MODEL_STUB_BYTES)}
        connection.execute(tables.models.insert(), [row | {"asset": name} for name in names])
    readings = simulate_pump("", 3)
    scores = [make_scores(msgspec.structs.replace(readings, asset=name), model=1) for name in names]
    alerts = [
        make_alert(id=name, asset=name, kind="drift" if index % 5 else "process", score=2.0 + index)
        for index, name in enumerate(names[:OPEN_EPISODE_COUNT])
    ]
    write_records(engine, scores, alerts)


def record_month(engine: Engine, model: Model, asset: str, interval: int) -> None:
    models.save_model(engine, asset, replace(model, sample_interval=interval))
    generator = np.random.default_rng(0)
    for day in range(30):
        scores = make_scores(simulate_pump(asset, DAY // interval, day, START + day * DAY, interval), model=1)
        scores.score[:] = generator.uniform(0.2, 0.9, len(scores.score))
        write_records(engine, [scores])


async def print_timing(title: str, operation: Callable[[], Awaitable[object]]) -> None:
    wall_times = []
    cpu_times = []
    for _ in range(RUN_COUNT):
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        await operation()
        wall_times.append(1000 * (time.perf_counter() - wall_start))
        cpu_times.append(1000 * (time.process_time() - cpu_start))
    milliseconds = (wall_times[0], statistics.median(wall_times), statistics.median(cpu_times))
    print(f"| {title} | {' | '.join(f'{value:.0f}' for value in milliseconds)} |", flush=True)


async def measure_console(database_url: str, model: Model) -> None:
    engine = database.connect(database_url)
    for asset, interval in INTERVALS_BY_ASSET.items():
        record_month(engine, model, asset, interval)
    record_fleet(engine)
    with engine.begin() as connection:
        connection.execute(sql.text("ANALYZE"))
    app = web.Application()
    install_console(app, Settings(), engine, HealthMonitor())
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"

    async with aiohttp.ClientSession(raise_for_status=True) as session:

        async def fetch_fleet_page() -> None:
            await (await session.get(url)).read()

        await print_timing(f"{engine.name}: the fleet page", fetch_fleet_page)
    async with async_playwright() as playwright:
        page = await (await playwright.chromium.launch(executable_path=shutil.which("chromium"))).new_page()
        for asset in INTERVALS_BY_ASSET:

            async def draw_month(asset: str = asset) -> None:
                await page.goto(f"{url}/asset?name={asset}&last={30 * DAY // SECOND}")
                await page.wait_for_function("() => plantwatchCharts.views.size === 3", polling=10)

            await print_timing(f"{engine.name}: a month at one reading a {asset}", draw_month)
    await runner.cleanup()
    engine.dispose()


def main() -> None:
    model = train_model(simulate_pump("pump", 10_000), TrainingConfig())
    print("| Milliseconds | First | Median | Server CPU |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(measure_console(f"sqlite:///{directory}/console.db", model))
    if server_url := os.environ.get("PLANTWATCH_DB"):
        with create_postgres_database(server_url) as database_url:
            asyncio.run(measure_console(database_url, model))


if __name__ == "__main__":
    main()
