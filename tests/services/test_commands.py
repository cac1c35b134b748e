from datetime import timedelta

import pytest

from tests.support.records import make_scores, write_records
from worker.errors import InvalidInputError
from worker.monitoring.backtesting.simulation import simulate_pump
from worker.monitoring.overrides import build_action_alert
from worker.services.commands import build_command, find_target_warning, wait_until_recorded


def test_build_command_sets_the_expiry_from_the_duration_and_validates_it():
    command = build_command("shelved", "pump", "operator", duration=timedelta(hours=8))
    assert command.until - command.time == timedelta(hours=8)
    with pytest.raises(InvalidInputError, match="expiry in the future"):
        build_command("shelved", "pump", "operator", duration=timedelta(0))


def test_target_warning_is_given_only_if_no_asset_matches(engine):
    write_records(engine, [make_scores(simulate_pump("pump", 5))])
    assert find_target_warning(engine, build_command("retired", "p*", "operator")) is None
    assert "No known asset matches fan" in find_target_warning(engine, build_command("retired", "fan", "operator"))


def test_wait_until_recorded_times_out_unless_the_action_is_stored(engine):
    command = build_command("retired", "pump", "operator")
    assert not wait_until_recorded(engine, command, timeout_seconds=0)
    write_records(engine, alerts=[build_action_alert(command)])
    assert wait_until_recorded(engine, command, timeout_seconds=0)
