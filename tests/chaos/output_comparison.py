"""Collects every output of a run, and compares it with a baseline run."""

import json
import sys
from array import array
from contextlib import closing
from typing import NamedTuple

import numpy as np

from tests.support.deployment import CommittedReader
from worker.store import readings, tables

BRACES_TO_COMMAS = bytes.maketrans(b"{}", b",,")
MAX_RETAINED_OUTPUTS = 10_000
REVISION_DEPENDENT_COLUMNS = ("id", "revision", "audited_at", "audit")  # depend on how often a window was audited


class OutputHashes:
    """A multiset of (key, content) outputs, stored as hashes so that millions fit in memory.

    The first MAX_RETAINED_OUTPUTS are also kept, to show a mismatch.
    """

    def __init__(self, outputs=()):
        self.key_hashes = array("q")
        self.record_hashes = array("q")
        self.retained_outputs = []
        for key, content in outputs:
            if len(self.retained_outputs) < MAX_RETAINED_OUTPUTS:
                self.retained_outputs.append((key, content))
            self.key_hashes.append(hash(key))
            self.record_hashes.append(hash((key, content)))

    def __len__(self):
        return len(self.key_hashes)


class OutputDifference(NamedTuple):
    lost: int = 0
    duplicated: int = 0  # or unexpected
    differing: int = 0


class RunOutputs(NamedTuple):
    deterministic: dict[str, OutputHashes]
    timing_dependent: dict[str, OutputHashes]  # checked only for duplicates


def compare_outputs(expected: RunOutputs, actual: RunOutputs) -> dict[str, OutputDifference]:
    differences = {}
    for kind, actual_hashes in actual.deterministic.items():
        expected_hashes = expected.deterministic[kind]
        lost_count = _count_unmatched(expected_hashes.key_hashes, actual_hashes.key_hashes)
        differences[kind] = OutputDifference(
            lost=lost_count,
            duplicated=_count_unmatched(actual_hashes.key_hashes, expected_hashes.key_hashes),
            differing=_count_unmatched(expected_hashes.record_hashes, actual_hashes.record_hashes) - lost_count,
        )
    for kind, hashes in actual.timing_dependent.items():
        differences[kind] = OutputDifference(duplicated=len(hashes) - len(set(hashes.key_hashes)))
    return differences


def find_mismatches(expected: RunOutputs, actual: RunOutputs) -> dict[str, OutputDifference]:
    """Return the non-zero differences, by kind of output, and print an example of each."""
    mismatches = {kind: difference for kind, difference in compare_outputs(expected, actual).items() if any(difference)}
    for kind in mismatches.keys() & actual.deterministic.keys():
        for label, run, other_run in (("expected", expected, actual), ("actual", actual, expected)):
            other_hashes = set(other_run.deterministic[kind].record_hashes)
            outputs = [
                output for output in run.deterministic[kind].retained_outputs if hash(output) not in other_hashes
            ]
            print(f"{kind}, only in the {label} run: {min(outputs, key=repr, default=None)}", file=sys.stderr)
    return mismatches


def collect_outputs(deployment, engine, assets) -> RunOutputs:
    """Read the deployment's tables, and its topics with read_committed isolation."""
    alerts = deployment.read_json("alerts")
    dead_letters = deployment.read_json("dead-letters")
    episodes = _select_all(engine, tables.episodes)
    audits = _select_all(engine, tables.audits)
    findings = _select_all(engine, tables.findings)

    def is_timing_dependent(alert):
        return alert["kind"] == "silence" or alert["asset"].startswith(f"{deployment.name}.")

    with closing(CommittedReader(deployment.brokers, deployment.get_topic_name("scores"))) as reader:
        values = (message.value() for message in reader.read_new())
        scores = OutputHashes((value[: value.index(b'"status"')], _split_json_members(value)) for value in values)
    deterministic = {
        "scores": scores,
        "alerts": OutputHashes(
            (_get_alert_key(alert), _get_alert_content(alert)) for alert in alerts if not is_timing_dependent(alert)
        ),
        "dead letters": OutputHashes(
            ((letter["partition"], letter["offset"]), (letter["reason"], letter["value"])) for letter in dead_letters
        ),
        "stored readings": OutputHashes(row for asset in assets for row in _iter_stored_readings(engine, asset)),
        "episodes": OutputHashes(
            (row["id"], _get_episode_content(row)) for row in episodes if not is_timing_dependent(row)
        ),
        "audits": _hash_latest_revisions(audits),
        "findings": _hash_latest_revisions(findings),
    }
    timing_dependent = {
        "timing-dependent alerts": OutputHashes(
            (_get_alert_key(alert), None) for alert in alerts if is_timing_dependent(alert)
        ),
        "audit revisions": OutputHashes(((row["asset"], row["started"], row["readings"]), None) for row in audits),
    }
    return RunOutputs(deterministic, timing_dependent)


def _count_unmatched(hashes, other_hashes):
    """Return the size of the multiset difference `hashes - other_hashes`."""
    left = np.sort(np.array(hashes, np.int64))
    right = np.sort(np.array(other_hashes, np.int64))
    occurrence_indices = np.arange(len(left)) - np.searchsorted(left, left)
    match_counts = np.searchsorted(right, left, "right") - np.searchsorted(right, left)
    return int((occurrence_indices >= match_counts).sum())


def _select_all(engine, table):
    with engine.connect() as connection:
        return [dict(row) for row in connection.execute(table.select()).mappings()]


def _get_alert_key(alert):
    return alert["id"], alert["event"], alert["event"] == "escalated" and alert["tier"]


def _get_alert_content(alert):
    """An audit alert's content is not compared: it comes from whichever revision found the fault first."""
    return None if alert["kind"] == "audit" else repr(alert)


def _get_episode_content(row):
    """While an episode is open, its peak and present follow whichever scores were recorded after its last alert."""
    ignored_prefixes = () if row["ended"] else ("peak_", "present_")
    return _get_alert_content({name: value for name, value in row.items() if not name.startswith(ignored_prefixes)})


def _hash_latest_revisions(rows):
    latest_rows = (
        {name: value for name, value in row.items() if name not in REVISION_DEPENDENT_COLUMNS}
        for row in rows
        if row["latest"]
    )
    return OutputHashes(
        ((row["asset"], row["started"]), json.dumps(row, default=str, sort_keys=True)) for row in latest_rows
    )


def _split_json_members(document):
    """Return the unordered `"name":value` members of a score. Decoding millions of scores would be much slower."""
    return frozenset(document.translate(BRACES_TO_COMMAS).split(b","))


def _iter_stored_readings(engine, asset):
    """Yield ((asset, time), bytes of the scoring result and the values) for each stored reading."""
    stored = readings.load_readings(engine, asset)
    values = stored.readings.select_columns(tuple(sorted(stored.readings.sensors)))
    result_bytes = np.ascontiguousarray(stored.results).view(np.uint8).reshape(len(values), stored.results.itemsize)
    row_bytes = np.hstack([result_bytes, np.ascontiguousarray(values).view(np.uint8)])
    keys = ((asset, time) for time in stored.readings.times.tolist())
    return zip(keys, row_bytes.view(f"V{row_bytes.shape[1]}").ravel().tolist(), strict=True)
