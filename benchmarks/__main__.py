"""Run each speed benchmark in its own process: `make bench`, or `make bench ARGS="library stream"`."""

import subprocess
import sys

BENCHMARKS = (
    "library",
    "folof",
    "decoding",
    "backtest",
    "large_file",
    "start_up",
    "stream",
    "connectors",
    "fleet",
    "scaling",
    "limits",
    "lifecycle",
    "console",
)

for name in sys.argv[1:] or BENCHMARKS:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
