"""Time `plantwatch --help`, and the demo's first alert with an empty and a filled kernel cache."""

import subprocess
import sys
import tempfile
import time

from benchmarks.processes import PLANTWATCH_COMMAND, SINGLE_THREAD_ENVIRONMENT, measure_command


def measure_first_alert_seconds(cache_directory: str) -> float:
    environment = SINGLE_THREAD_ENVIRONMENT | {"NUMBA_CACHE_DIR": cache_directory, "PYTHONUNBUFFERED": "1"}
    started_at = time.perf_counter()
    with subprocess.Popen(
        [*PLANTWATCH_COMMAND, "demo"], cwd=cache_directory, env=environment, stdout=subprocess.PIPE, text=True
    ) as demo:
        seconds = next(time.perf_counter() - started_at for line in demo.stdout if "process raised" in line)
        demo.terminate()
        demo.communicate()
    return seconds


def main() -> None:
    print("| Start-up | Seconds |\n|---|--:|")
    for title, command in (
        ("`plantwatch --help`", [*PLANTWATCH_COMMAND, "--help"]),
        ("Its limit: importing Typer", [sys.executable, "-c", "import typer"]),
    ):
        print(f"| {title} | {measure_command(command, SINGLE_THREAD_ENVIRONMENT, run_count=5).wall_seconds:.2f} |")
    with tempfile.TemporaryDirectory() as cache_directory:
        for cache_state in ("not yet compiled", "cached"):
            seconds = measure_first_alert_seconds(cache_directory)
            print(f"| The demo's first alert, kernels {cache_state} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
