"""`plantwatch demo`."""

import os
import re
import sqlite3
import subprocess
from contextlib import closing

from tests.support.deployment import PLANTWATCH_COMMAND


def run_demo(directory, *arguments):
    """Return the output and the number of stored audits. The configured broker and database must not be used."""
    environment = os.environ | {"PLANTWATCH_BROKERS": "nowhere.invalid:1", "PLANTWATCH_DB": "sqlite:///plant.db"}
    process = subprocess.run(
        [*PLANTWATCH_COMMAND, "demo", *arguments], cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert not (directory / "plant.db").exists()
    with closing(sqlite3.connect(directory / "plantwatch-demo.db")) as connection:
        return process.stdout, connection.execute("SELECT count(*) FROM audits").fetchone()[0]


def test_demo_detects_every_simulated_fault_and_names_its_sensor(tmp_path):
    (tmp_path / "plantwatch-demo.db").write_text("from an earlier run")
    backup_path = tmp_path / "plantwatch-demo.db.saved"
    backup_path.touch()
    output, audit_count = run_demo(tmp_path, "--seconds", "3")
    assert backup_path.exists()
    assert "Caught 4 of 4 faults, with 0 false alarms." in output
    assert len(re.findall(r"pump-\d +(\w+) +\w+ alert after \d+ s +\1 ", output)) == 4
    assert "The console is at http://127.0.0.1:" in output
    assert audit_count >= 3


def test_demo_explains_and_audits_cooling_fault_in_real_data(tmp_path, shared_directory):
    tep_directory = shared_directory / "data/plant/tep/plant"
    output, audit_count = run_demo(
        tmp_path, "--train", tep_directory / "train.csv.gz", "--data", tep_directory / "fault04.csv.gz"
    )
    assert re.search(r"process raised, \w+: (\w+)", output)[1] in ("XMV_10", "XMEAS_9")
    assert "960 readings" in output
    assert audit_count
