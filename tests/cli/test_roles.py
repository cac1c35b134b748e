"""Roles and rules from the tag table, the settings and `--role`."""

import sys
from pathlib import Path

import pytest

from worker.cli.main import main
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.readings import to_datetime


@pytest.fixture
def run_training(tmp_path, monkeypatch, capsys):
    """A function that trains on a simulated pump with extra arguments, and returns the exit code and the output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PLANTWATCH_DB", raising=False)
    readings = simulate_pump("pump", 400)
    rows = [[to_datetime(time).isoformat(), *row] for time, row in zip(readings.times, readings.values, strict=True)]
    Path("pump.csv").write_text("\n".join(",".join(map(str, row)) for row in [["time", *readings.sensors], *rows]))

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["plantwatch", "train", "pump.csv", "--asset", "pump", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, "".join(capsys.readouterr())

    return run_command


def test_option_overrides_settings_which_override_the_tag_table(run_training):
    Path("tags.csv").write_text("tag,role,direction,min_deviation\nflow,,high,2\nspeed,switch,,\nabsent,,low,\n")
    Path("plantwatch.toml").write_text(
        '[inputs]\ntags = "tags.csv"\n[[training.sensors]]\nname = "FLOW"\nmin_deviation = 3\nprocess_low = 10\n'
    )
    exit_code, output = run_training("--role", "speed=context")
    assert exit_code == 0
    assert "flow: only high values are harmful, deviations under 3 are ignored, the lower process limit is 10" in output
    assert "raises no drift: speed." in output
    assert "Given a role or a rule, but absent: absent." in output


def test_unknown_role_is_rejected(run_training):
    exit_code, output = run_training("--role", "speed=fast")
    assert exit_code == 2
    assert "--role speed=fast: give SENSOR=ROLE" in output
