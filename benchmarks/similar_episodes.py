"""Measure the matching of episodes to labelled examples on TEP: python -m benchmarks.similar_episodes [DATA]

Each fault's run is cut in two. The longest episode of the first part is labelled. The second part is scored as another
asset, and the last alert of its longest episode is matched: against all examples, and against those of other faults.
"""

import sys
from pathlib import Path

from benchmarks.plants import DEFAULT_DATA_DIRECTORY, load_dataset
from worker.monitoring.config import AlertingConfig, TrainingConfig
from worker.monitoring.messages import Alert, Command
from worker.monitoring.model import Model
from worker.monitoring.scoring.state import AssetState
from worker.monitoring.scoring.step import CloseEvent, run_step
from worker.monitoring.similarity import LabelledEpisodes
from worker.monitoring.training.trainer import train_model
from worker.readings import Readings

SPLIT_ROWS = (400, 480, 560, 720)  # each fault starts at row 160 of 960


def find_longest_episode(model: Model, readings: Readings, asset: str) -> Alert | None:
    """Return the `cleared` alert of the longest process episode."""
    result = run_step(model, AssetState(asset), readings, AlertingConfig())
    alerts = result.alerts + run_step(model, result.state, CloseEvent("end of run"), AlertingConfig()).alerts
    endings = [alert for alert in alerts if alert.kind == "process" and alert.event == "cleared"]
    return max(endings, key=lambda alert: alert.time - alert.started, default=None)


def find_best_match(alert: Alert, examples: dict[str, Alert]) -> str | None:
    labelled_episodes = LabelledEpisodes()
    for fault, example in examples.items():
        labelled_episodes.add_label(
            Command(
                id=fault,
                action="labelled",
                asset=example.asset,
                by="benchmark",
                time=example.time,
                episode=example,
                label="fault",
                note=fault,
            )
        )
    return next((match.note for match in labelled_episodes.find_similar(alert)), None)


def main(data_directory: Path = DEFAULT_DATA_DIRECTORY) -> None:
    [plant] = load_dataset("tep", data_directory)
    model = train_model(plant.history, TrainingConfig())
    print("| Split at row | Faults that alarm in both parts | Same fault | Another | No match | Matched if left out |")
    print("|---|---|---|---|---|---|")
    for split_row in SPLIT_ROWS:
        examples = {}
        queries = {}
        for run in (run for run in plant.runs if len(run.fault_bounds)):
            example = find_longest_episode(model, run.readings.select_rows(slice(split_row)), f"{run.name}-a")
            query = find_longest_episode(model, run.readings.select_rows(slice(split_row, None)), f"{run.name}-b")
            if example and query:
                examples[run.name] = example
                queries[run.name] = query
        matches = {fault: find_best_match(query, examples) for fault, query in queries.items()}
        same_count = sum(match == fault for fault, match in matches.items())
        unmatched_count = sum(match is None for match in matches.values())
        left_out_count = sum(
            find_best_match(query, {name: example for name, example in examples.items() if name != fault}) is not None
            for fault, query in queries.items()
        )
        counts = (
            len(queries),
            same_count,
            len(queries) - same_count - unmatched_count,
            unmatched_count,
            left_out_count,
        )
        print(f"| {split_row} | {' | '.join(map(str, counts))} |", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
