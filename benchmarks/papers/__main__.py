"""Rerun both papers' experiments. Run from the repository root: python -m benchmarks.papers [DATA]"""

import argparse
from pathlib import Path

from benchmarks.papers import folof, incdgof
from benchmarks.papers.folof_datasets import DEFAULT_DATA_DIRECTORY

EXPERIMENTS = frozendict(incdgof=incdgof.main, folof=folof.main)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=DEFAULT_DATA_DIRECTORY)
    parser.add_argument("--only", choices=EXPERIMENTS)
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"data must be a directory that contains tabular/ and uci/, got {arguments.data}")
    for name in [arguments.only] if arguments.only else EXPERIMENTS:
        EXPERIMENTS[name](arguments.data)


if __name__ == "__main__":
    main()
