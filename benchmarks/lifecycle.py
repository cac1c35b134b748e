"""Test wear, a new mode, late faults and fleet retraining through the real commands, on Kafka and PostgreSQL.

deploy/with-services python -m benchmarks.lifecycle [wear] [mode] [late] [fleet]
"""

import argparse
import json
import resource
import subprocess
import time
from collections import Counter
from datetime import datetime

import numpy as np
import polars as pl
import sqlalchemy as sql
from msgspec.structs import replace

from benchmarks.deployments import create_deployment
from tests.support.deployment import PLANTWATCH_COMMAND, encode_native_messages, wait_until
from tests.support.records import write_records
from worker.monitoring.backtesting.simulation import NOISE_STD, SENSORS, START, inject_fault, simulate_pump
from worker.monitoring.config import AlertingConfig
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import run_step
from worker.readings import MINUTE, SECOND, TimeRange, to_timestamp
from worker.store import database, models

MODEL_RELOAD_SECONDS = 1.5
LOW_LOAD_VALUES = np.array([666, 14.4, 1.053, 3.002, 1.43, 45.65, 50.265, 1.499])  # the pump at a load of 0.45


class LifecycleDriver:
    """Drives one deployment through its commands, its input topic and SQL."""

    def __init__(self, deployment):
        self.deployment = deployment
        self.engine = database.connect(deployment.settings["db"])
        self.worker = None
        self.sent_count = 0

    def run_command(self, *arguments):
        """Return the command's stdout. It has no timeout, since retraining a fleet takes minutes."""
        result = subprocess.run(
            [*PLANTWATCH_COMMAND, *arguments],
            env=self.deployment.build_environment(),
            cwd=self.deployment.directory,
            capture_output=True,
            text=True,
        )
        assert result.returncode in (0, 3), result.stdout + result.stderr
        return result.stdout

    def train_models(self, histories):
        frames = [
            pl.DataFrame(history.values, list(history.sensors)).with_columns(
                time=pl.Series(history.times).cast(pl.Datetime("us")), asset=pl.lit(history.asset)
            )
            for history in histories
        ]
        pl.concat(frames).write_csv(self.deployment.directory / "history.csv")
        self.run_command("train", "history.csv")

    def start_worker(self):
        self.deployment.create_topic()
        self.worker = self.deployment.start_worker(storage={"audit_idle": 0.5}, alerting={"silence": 86_400})
        self.worker.wait_until_ready()

    def run_query(self, query):
        with self.engine.connect() as connection:
            return connection.execute(sql.text(query)).all()

    def process_readings(self, pump_readings):
        """Publish `pump_readings`, and return when the worker has scored, recorded and audited them."""
        messages = [message for readings in pump_readings for message in encode_native_messages(readings)]
        self.deployment.produce(messages)
        self.sent_count += len(messages)

        def is_audited():
            assert self.worker.is_alive, self.worker.log
            return self.run_query("SELECT sum(readings) FROM windows WHERE NOT due")[0][0] == self.sent_count

        wait_until(is_audited, "the audits", 900)

    def retrain_models(self):
        """Return the retraining result of each asset."""
        outcomes = json.loads(self.run_command("retrain", "--json"))
        time.sleep(MODEL_RELOAD_SECONDS)
        return {outcome["asset"]: outcome["result"] for outcome in outcomes}

    def list_episodes(self):
        """Return all episodes, oldest first."""
        return json.loads(self.run_command("alerts", "list", "--json", "--limit", "10000"))[::-1]


def measure_wear(driver, scale):
    """Each worn pump drifts by 0.3 standard deviations a week: of a sensor's noise, or of the flow's values."""
    rows_per_week = 504
    history_weeks = 8
    wear_weeks = max(1, round(26 * scale))
    weekly_drifts = {sensor: 0.3 * NOISE_STD * (np.array(SENSORS) == sensor) for sensor in SENSORS}
    total_std = simulate_pump("", 10_000).values.std(axis=0)
    weekly_drifts["flow-total-std"] = 0.3 * total_std * (np.array(SENSORS) == "flow")
    weekly_drifts["both-temps"] = weekly_drifts["bearing_temp"] + weekly_drifts["motor_temp"]
    worn_assets = list(weekly_drifts)
    healthy_assets = [f"healthy-{index}" for index in range(4)]
    history_row_count = history_weeks * rows_per_week
    row_count = history_row_count + wear_weeks * rows_per_week
    pump_readings = [
        simulate_pump(asset, row_count, seed, sample_interval=20 * MINUTE)
        for seed, asset in enumerate(worn_assets + healthy_assets)
    ]
    elapsed_weeks = np.arange(row_count - history_row_count)[:, None] / rows_per_week
    for readings in pump_readings:
        readings.values[history_row_count:] += elapsed_weeks * weekly_drifts.get(readings.asset, 0)

    driver.train_models(readings.select_rows(slice(history_row_count)) for readings in pump_readings)
    driver.start_worker()
    weekly_results = []
    for start_row in range(history_row_count, row_count, rows_per_week):
        driver.process_readings(
            readings.select_rows(slice(start_row, start_row + rows_per_week)) for readings in pump_readings
        )
        weekly_results.append(driver.retrain_models())

    open_episodes = [episode for episode in driver.list_episodes() if not episode["ended"]]
    alarmed_assets = {episode["asset"] for episode in open_episodes if episode["kind"] in ("process", "drift")}
    held_count = sum(weekly_results[-1][asset] == "held" for asset in worn_assets)
    last_promotion_weeks = [
        max((week for week, results in enumerate(weekly_results, 1) if results[asset] == "promoted"), default=0)
        for asset in worn_assets
    ]
    healthy_results = Counter(results[asset] for results in weekly_results for asset in healthy_assets)
    yield (
        f"Worn pumps after {wear_weeks} weekly retrainings",
        f"{held_count} of {len(worn_assets)} held, {len(alarmed_assets & set(worn_assets))} with an open episode",
    )
    yield (
        "The last week in which a worn pump's model was promoted",
        f"{min(last_promotion_weeks)} to {max(last_promotion_weeks)}",
    )
    yield "Promoted retrainings of healthy pumps", f"{healthy_results['promoted']} of {healthy_results.total()}"


def measure_new_mode(driver, scale):
    """A fault and then a third operating mode are labelled, and both recur after retraining."""
    pump_readings = []
    for index in range(max(1, round(10 * scale))):
        readings = simulate_pump(f"pump-{index}", 32_000, index)
        for start_row in (16_000, 24_000):
            noise = np.random.default_rng([index, start_row]).normal(size=(1000, len(SENSORS))) * NOISE_STD
            readings.values[start_row : start_row + 1000] = LOW_LOAD_VALUES + noise
        for start_row in (13_000, 28_000):
            readings = inject_fault(readings, SENSORS[index % len(SENSORS)], start_row, start_row + 200, 10)
        pump_readings.append(readings)

    def find_episodes(start_row, end_row):
        time_range = TimeRange(START + start_row * SECOND, START + end_row * SECOND)
        return [
            episode
            for episode in driver.list_episodes()
            if to_timestamp(datetime.fromisoformat(episode["started"])) in time_range
        ]

    def count_assets(episodes):
        return len({episode["asset"] for episode in episodes})

    driver.train_models(readings.select_rows(slice(10_000)) for readings in pump_readings)
    driver.start_worker()
    driver.process_readings(readings.select_rows(slice(10_000, 20_000)) for readings in pump_readings)
    fault_episodes = find_episodes(13_000, 13_200)
    mode_episodes = find_episodes(16_000, 17_000)
    for label, episodes in (("fault", fault_episodes), ("normal", mode_episodes)):
        for episode in episodes:
            driver.run_command("alerts", "label", episode["id"], label)
    promoted_count = Counter(driver.retrain_models().values())["promoted"]
    driver.process_readings(readings.select_rows(slice(20_000, None)) for readings in pump_readings)
    for title, count in (
        ("Pumps whose new mode alarms", count_assets(mode_episodes)),
        ("… whose model is promoted once it is labelled normal", promoted_count),
        ("… whose new mode then raises no episode", len(pump_readings) - count_assets(find_episodes(24_000, 25_020))),
        ("… whose labelled fault is detected again", count_assets(find_episodes(28_000, 28_200))),
    ):
        yield title, f"{count} of {len(pump_readings)}"


def measure_late_readings(driver, scale):
    """A minute of readings arrives after its window's audit, with one sensor offset by 0, 10 or 25 times its noise."""
    fault_sizes = (0, 10, 25)
    sensors = SENSORS[: max(1, round(len(SENSORS) * scale))]
    faults_by_asset = {f"{sensor}-{size}": (sensor, size) for size in fault_sizes for sensor in sensors}
    history_row_count = 7200
    row_count = 10_800
    late_rows = np.arange(8000, 8060)
    on_time_rows = np.setdiff1d(np.arange(history_row_count, row_count), late_rows)
    pump_readings = [
        inject_fault(simulate_pump(asset, row_count, seed), sensor, late_rows[0], late_rows[-1] + 1, size)
        for seed, (asset, (sensor, size)) in enumerate(faults_by_asset.items())
    ]
    driver.train_models(readings.select_rows(slice(history_row_count)) for readings in pump_readings)
    driver.start_worker()
    driver.process_readings(readings.select_rows(on_time_rows) for readings in pump_readings)
    driver.process_readings(readings.select_rows(late_rows) for readings in pump_readings)

    findings_query = "SELECT asset, top_sensor FROM findings WHERE latest AND status = 'missed' ORDER BY factor"
    top_sensors = dict(driver.run_query(findings_query))
    queued_count = len(driver.run_query("SELECT 1 FROM outbox"))
    episodes_query = "SELECT asset FROM episodes WHERE kind = 'audit'"
    driver.worker.wait_until(lambda: len(driver.run_query(episodes_query)) == queued_count, "the alerts")
    for size in fault_sizes:
        expected_sensors = {f"{sensor}-{size}": sensor for sensor in sensors}
        detected_count = sum(asset in top_sensors for asset in expected_sensors)
        attributed_count = sum(top_sensors.get(asset) == sensor for asset, sensor in expected_sensors.items())
        alert_count = sum(asset in expected_sensors for (asset,) in driver.run_query(episodes_query))
        yield (
            f"Late readings offset by {size}: detected, attributed, alerted",
            f"{detected_count}, {attributed_count}, {alert_count} of {len(sensors)}",
        )


def measure_fleet_retraining(driver, scale):
    """The readings are scored and stored in this process: publishing ten million to Kafka would only take longer."""
    history_row_count = 20_000
    assets_per_simulation = 10
    driver.train_models([simulate_pump("pump-0", history_row_count)])
    model = models.load_model(driver.engine, "pump-0", 1)
    for index in range(max(1, round(100 * scale))):
        if index % assets_per_simulation == 0:
            readings = simulate_pump(
                "pump", 100_000, index // assets_per_simulation + 1, START + history_row_count * SECOND
            )
            scores = run_step(model, AssetState("pump"), readings, AlertingConfig()).scores
        asset = f"pump-{index}"
        if index:
            models.save_model(driver.engine, asset, model, "benchmark")
        write_records(driver.engine, [replace(scores, readings=replace(readings, asset=asset))])

    initial_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    started_at = time.perf_counter()
    outcomes = json.loads(driver.run_command("retrain", "--json"))
    wall_seconds = time.perf_counter() - started_at
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = usage.ru_utime + usage.ru_stime - initial_usage.ru_utime - initial_usage.ru_stime
    retrained_count = sum(outcome["version"] == 2 for outcome in outcomes)
    yield (
        f"Retraining {retrained_count} assets of 100,000 readings of 8 sensors",
        f"{wall_seconds:.0f} s ({cpu_seconds:.0f} CPU seconds, {usage.ru_maxrss / 1024:.0f} MB)",
    )


CASES = {
    "wear": measure_wear,
    "mode": measure_new_mode,
    "late": measure_late_readings,
    "fleet": measure_fleet_retraining,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--scale", type=float, default=1.0, help="fraction of the full size")
    arguments = parser.parse_args()
    print("| What | Result |\n|---|---|")
    for name in arguments.cases or CASES:
        with create_deployment() as deployment:
            for title, result in CASES[name](LifecycleDriver(deployment), arguments.scale):
                print(f"| {title} | {result} |", flush=True)


if __name__ == "__main__":
    main()
