"""A totalizer and a wrapping angle, from the shared example files."""

import pytest

from tests.support.synthetic_asset import get_raised_alerts, run_scoring
from worker.inputs.config import InputConfig
from worker.inputs.files.options import FileOptions
from worker.monitoring.config import TrainingConfig
from worker.monitoring.training.trainer import train_model
from worker.services.exports import load_export


@pytest.fixture
def score_file(shared_directory):
    """A function that trains on the first rows of a file, and scores the others."""

    def train_and_score(name, training_row_count):
        path = shared_directory / "cases" / "files" / name
        readings = load_export(path, FileOptions(), InputConfig(), lambda _: None, "asset").read_all()[0]
        model = train_model(readings.select_rows(slice(training_row_count)), TrainingConfig())
        return run_scoring(model, readings.select_rows(slice(training_row_count, None)))

    return train_and_score


def test_totalizer_raises_no_episode(score_file):
    assert not score_file("totalizer.csv", 960).alerts


def test_angle_around_north_is_raised_when_the_same_data_around_south_is(score_file):
    north, south = (
        [(alert.time, alert.sensors[0].name) for alert in get_raised_alerts(score_file(name, 1400))]
        for name in ("angle-north.csv", "angle-south-control.csv")
    )
    assert north == south
    assert len(north) == 1
