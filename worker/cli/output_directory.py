"""The `--out` directory of `backtest` and `audit`. No file that plantwatch did not write is replaced or deleted."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
lazy import json
lazy import tempfile

from worker.errors import InvalidInputError

ASSET_REPORT_DIRECTORY = "assets"
SIGNATURE_BYTE_COUNT = 4096
# How each output file starts, in every release.
_REPORT_SIGNATURE = "(?s)<!doctype html>.* · plantwatch</title>".encode()
_SIGNATURES = frozendict(
    {
        "scores.csv": rb"time,status,score,incdgof,",
        "alerts.jsonl": rb'\Z|\{"id":"\w+","event":',
        "summary.json": rb'\{\s*"readings": \d+,\s*"scored":',
        "findings.csv": rb"asset,started,ended,peak,",
        "finding_sensors.csv": rb"asset,finding,sensor,",
        "factors.csv": rb"asset,time,factor\n",
    }
)


def validate_output_directory(
    output_directory: Path, output_names: Sequence[str], input_paths: Iterable[Path | None]
) -> None:
    """Raise InvalidInputError if `output_directory` is a file, or if an output would overwrite an input."""
    output_paths = {(output_directory / name).resolve() for name in output_names}
    for path in filter(None, input_paths):
        if path.resolve() in output_paths:
            raise InvalidInputError(f"the results would replace {path}: give another --out")
    if output_directory.exists() and not output_directory.is_dir():
        raise InvalidInputError(f"--out {output_directory} is a file: give a directory")


@contextmanager
def stage_outputs(output_directory: Path, output_names: Sequence[str]) -> Iterator[Path]:
    """Yield a temporary directory whose files replace those of the previous run in `output_directory` on success.

    A failed run therefore leaves the previous results intact. Raises InvalidInputError if a file of another origin
    is in the way: at once for `output_names`, and at the end for any other.
    """
    _validate_replaceable(output_directory / name for name in output_names)
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=output_directory) as name:
        staging_directory = Path(name)
        yield staging_directory
        destinations = {
            path: output_directory / path.relative_to(staging_directory) for path in staging_directory.rglob("*.*")
        }
        _validate_replaceable(destinations.values())
        for destination in destinations.values():
            if destination.parent.is_file():
                raise InvalidInputError(f"{destination.parent} is a file, not a directory: give another --out")
        if "summary.json" in output_names:
            _delete_asset_reports(output_directory)
        for staged_path, destination in destinations.items():
            destination.parent.mkdir(exist_ok=True)
            staged_path.replace(destination)


def _validate_replaceable(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.exists() and not _is_own_output(path):
            raise InvalidInputError(f"plantwatch did not write {path}, so it will not replace it: give another --out")


def _is_own_output(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(_SIGNATURES.get(path.name, _REPORT_SIGNATURE), file.read(SIGNATURE_BYTE_COUNT)))


def _delete_asset_reports(output_directory: Path) -> None:
    """Delete the pages that the previous run's summary.json lists. A user's copy of one is not listed, and stays."""
    asset_directory = output_directory / ASSET_REPORT_DIRECTORY
    try:
        summaries = json.loads((output_directory / "summary.json").read_bytes())["assets"]
        paths = [output_directory / summary["report"] for summary in summaries]
    except FileNotFoundError, ValueError, KeyError, TypeError:  # there is no previous run, or its summary was edited
        return
    deleted_paths = [path for path in paths if path.parent == asset_directory and _is_own_output(path)]
    for path in deleted_paths:
        path.unlink(missing_ok=True)
    if deleted_paths:
        with suppress(OSError):  # it holds other files
            asset_directory.rmdir()
