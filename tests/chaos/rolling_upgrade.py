"""Upgrades a running deployment from release 0.1.0, one worker at a time, as docs/deploying.md describes."""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from tests.chaos.recovery import RecoveryProbe
from tests.chaos.workload import simulate_history
from tests.support.exports import format_csv
from worker.readings import to_datetime

RELEASE_COMMIT = "5a96c09"
PROJECT_ROOT = Path(__file__).parents[2]


def install_release():
    """Return the command of the release, which is installed from the git history into a cached environment."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    environment_directory = cache_directory / "plantwatch" / f"release-{RELEASE_COMMIT}"
    executable = environment_directory / "bin/plantwatch"
    if not executable.exists():
        with tempfile.TemporaryDirectory() as directory:
            archive = Path(directory, "release.tar.gz")
            subprocess.run(
                ["git", "archive", "--prefix=release/", "-o", archive, RELEASE_COMMIT], cwd=PROJECT_ROOT, check=True
            )
            subprocess.run([sys.executable, "-m", "venv", environment_directory], check=True)
            pip = environment_directory / "bin/pip"
            subprocess.run([pip, "install", "--quiet", f"{archive}[postgres]"], check=True)
    return "env", "-u", "PYTHONPATH", str(executable)


def run_rolling_upgrade(deployment, worker_count, report_progress):
    """Process the workload, starting from an empty database. Returns the outputs and the recovery times."""
    release = install_release()
    _train_with_release(deployment, release)
    workers = {f"worker-{number}": None for number in range(worker_count)}
    for name in workers:
        workers[name] = deployment.start_worker(program=release, instance=name).wait_until_ready()
    step_fraction = 1 / (worker_count + 3)
    recovery_seconds = []
    with closing(RecoveryProbe(deployment)) as probe:
        deployment.publish_workload(step_fraction)
        probe.wait_for_every_asset(0)
        for number, name in enumerate(["the database", *workers], 1):
            deployment.publish_workload((number + 0.5) * step_fraction)
            if name in workers:
                workers[name].stop()
                workers[name] = deployment.start_worker(instance=name)
            else:
                assert deployment.run_command("db", "upgrade").returncode == 0
            ended_at = time.time()
            deployment.publish_workload((number + 1) * step_fraction)
            recovery_seconds.append(probe.wait_for_every_asset(ended_at))
            exited_names = [name for name, worker in workers.items() if not worker.is_alive]
            report_progress(
                f"upgraded {name}; every asset scored {recovery_seconds[-1]:.0f} s later"
                + "".join(f"; {name} has exited: {workers[name].log.splitlines()[-1]}" for name in exited_names)
            )
    return deployment.drain_and_collect(), recovery_seconds


def find_upgrade_errors(deployment, outputs):
    """The two versions score differently, so the outputs are counted instead of compared with a baseline."""
    workload = deployment.workload
    expected_counts = {
        "scores": workload.reading_count,
        "stored readings": workload.reading_count,
        "dead letters": workload.malformed_count,
    }
    errors = [
        f"{len(outputs.deterministic[kind]):,} {kind}, expected {expected_count:,}"
        for kind, expected_count in expected_counts.items()
        if len(outputs.deterministic[kind]) != expected_count
    ]
    # Only the workload's own duplicates share a time.
    distinct_count = len(set(outputs.deterministic["scores"].key_hashes))
    if distinct_count != workload.reading_count - workload.duplicate_count:
        errors.append(
            f"{distinct_count:,} distinct scores, expected {workload.reading_count - workload.duplicate_count:,}"
        )
    events = Counter((alert["id"], alert["event"]) for alert in deployment.read_json("alerts"))
    errors += [
        f"episode {episode} was {event} {count} times"
        for (episode, event), count in events.items()
        if count > 1 and event in ("raised", "cleared")
    ]
    return errors


def _train_with_release(deployment, release):
    history = simulate_history()
    rows = [
        [to_datetime(time).isoformat(), *values]
        for time, values in zip(history.times, history.values.tolist(), strict=True)
    ]
    (deployment.directory / "history.csv").write_text(format_csv([["time", *history.sensors], *rows]))
    first_asset, *other_assets = deployment.workload.asset_names[1:]
    commands = [
        ("train", "history.csv", "--asset", first_asset),
        ("models", "export", first_asset, "model.json"),
        *(("models", "import", "model.json", "--asset", asset) for asset in other_assets),
    ]
    for command in commands:
        result = deployment.run_command(*command, program=release)
        assert result.returncode == 0, result.stderr
