from datetime import datetime

import msgspec
import pytest

from tests.support.records import make_alert, make_command
from worker.errors import InvalidInputError
from worker.monitoring.backtesting.simulation import START
from worker.monitoring.messages import Alert, ScoringOverrides, SensorContribution
from worker.monitoring.overrides import OverrideRegistry, build_action_alert, matches_pattern
from worker.readings import to_datetime

UNTIL = to_datetime(START + 100)


def build_registry(*commands):
    registry = OverrideRegistry()
    for command in commands:
        registry.apply_command(command)
    return registry


def test_shelving_mutes_matching_assets_until_it_expires():
    registry = build_registry(make_command("shelved", "pump-*", until=UNTIL))
    assert registry.get_mute_reason(make_alert(asset="pump-1"), START + 99) == "shelved"
    assert registry.get_mute_reason(make_alert(asset="pump-1"), START + 100) is None
    assert registry.get_mute_reason(make_alert(asset="fan-1"), START) is None
    assert registry.get_scoring_overrides("pump-1", None) == ScoringOverrides()


def test_shelved_sensor_mutes_only_alerts_that_rank_it_first():
    assert (
        build_registry(make_command("shelved", sensor="flow", until=UNTIL)).get_mute_reason(make_alert(), START)
        == "shelved"
    )
    assert (
        build_registry(make_command("shelved", sensor="speed", until=UNTIL)).get_mute_reason(make_alert(), START)
        is None
    )


def test_later_command_takes_precedence_for_names_and_patterns():
    unshelve_pump = make_command("unshelved", "pump")
    shelve_all = make_command("shelved", "*", until=UNTIL)
    assert build_registry(shelve_all, unshelve_pump).get_mute_reason(make_alert(), START) is None
    assert build_registry(shelve_all, unshelve_pump).get_mute_reason(make_alert(asset="fan"), START) == "shelved"
    assert build_registry(unshelve_pump, shelve_all).get_mute_reason(make_alert(), START) == "shelved"


def make_sensor_alert(tier, *names):
    return make_alert(tier=tier, sensors=tuple(SensorContribution(name, 1.0, 2.0, 0.5, 3.0, tier) for name in names))


@pytest.mark.parametrize(
    ("alert", "expected_reason"),
    [
        (make_sensor_alert("weak", "flow"), "shelved"),
        (make_sensor_alert("ordinary", "flow", "pressure"), "shelved"),
        (make_sensor_alert("strong", "flow"), None),
        (make_sensor_alert("ordinary", "flow", "temperature"), None),
        (make_sensor_alert("ordinary", "pressure", "flow"), None),
    ],
)
def test_sensor_shelf_covers_neither_a_new_sensor_nor_a_higher_tier(alert, expected_reason):
    episode = make_sensor_alert("ordinary", "flow", "pressure")
    registry = build_registry(make_command("shelved", sensor="flow", episode=episode, until=UNTIL))
    assert registry.get_mute_reason(alert, START) == expected_reason


def test_alert_on_several_sensors_is_muted_once_all_are_shelved():
    alert = make_sensor_alert("strong", "flow", "pressure")
    registry = build_registry(make_command("shelved", sensor="flow", until=UNTIL))
    assert registry.get_mute_reason(alert, START) is None
    registry.apply_command(make_command("shelved", sensor="pressure", until=UNTIL))
    assert registry.get_mute_reason(alert, START) == "shelved"


def test_unshelving_an_asset_keeps_its_sensors_shelves():
    registry = build_registry(
        make_command("shelved", sensor="flow", until=UNTIL),
        make_command("shelved", until=UNTIL),
        make_command("unshelved"),
    )
    assert registry.get_mute_reason(make_sensor_alert("weak", "flow"), START) == "shelved"
    assert registry.get_mute_reason(make_sensor_alert("weak", "speed"), START) is None


def test_shelving_a_group_silence_shelves_only_its_members():
    outage = make_alert(asset="*", kind="silence", assets=("pump-1", "pump-2"))
    registry = build_registry(make_command("shelved", "*", episode=outage, until=UNTIL))
    assert registry.get_mute_reason(outage, START) == "shelved"
    assert registry.get_mute_reason(make_alert(asset="pump-2", kind="silence"), START) == "shelved"
    assert registry.get_mute_reason(make_alert(asset="*", kind="silence", assets=("fan-1", "fan-2")), START) is None
    assert registry.get_mute_reason(make_alert(asset="fan-1"), START) is None
    registry.apply_command(make_command("unshelved", "*", episode=outage))
    assert registry.get_mute_reason(outage, START) is None


def test_group_shelf_without_members_from_an_earlier_release_mutes_no_outage():
    registry = build_registry(make_command("shelved", "*", episode=make_alert(asset="*", kind="silence"), until=UNTIL))
    assert registry.get_mute_reason(make_alert(asset="*", kind="silence", assets=("fan-1", "fan-2")), START) is None


def test_scoring_overrides_have_the_last_acceptance_of_each_sensor():
    commands = [
        make_command("accepted", time=time, sensor=sensor) for time, sensor in enumerate(["flow", None, "flow"])
    ]
    accepted_drifts = build_registry(*commands).get_scoring_overrides("pump", None).accepted_drifts
    assert set(accepted_drifts) == {(commands[1].id, None), (commands[2].id, "flow")}


def test_multi_asset_alert_is_muted_only_if_all_assets_are():
    registry = build_registry(make_command("shadowed", "pump-*"))
    assert registry.get_mute_reason(make_alert(asset="*", assets=("pump-1", "pump-2")), START) == "shadow"
    assert registry.get_mute_reason(make_alert(asset="*", assets=("pump-1", "fan")), START) is None


def test_pattern_treats_brackets_as_literal():
    assert matches_pattern("tank[1]*", "tank[1].level")
    assert not matches_pattern("tank[1]*", "tank1")


def test_relearning_ends_with_a_model_trained_after_the_command():
    asset_registry = build_registry(make_command("maintenance"), make_command("relearning"))
    assert asset_registry.get_scoring_overrides("pump", START - 1) == ScoringOverrides(suspended="learning")
    assert asset_registry.get_scoring_overrides("pump", START + 1) == ScoringOverrides()
    sensor_registry = build_registry(make_command("relearning", sensor="flow"))
    assert sensor_registry.get_scoring_overrides("pump", START - 1) == ScoringOverrides(ignored_sensors=("flow",))
    assert sensor_registry.get_scoring_overrides("pump", START + 1) == ScoringOverrides()


def test_resuming_from_maintenance_keeps_shadow_mode_and_budget():
    registry = build_registry(
        make_command("shadowed"), make_command("budgeted", budget=5.0), make_command("maintenance")
    )
    assert registry.get_scoring_overrides("pump", None) == ScoringOverrides(5.0, "maintenance")
    registry.apply_command(make_command("resumed"))
    assert registry.get_scoring_overrides("pump", None) == ScoringOverrides(5.0)
    assert registry.get_mute_reason(make_alert(), START) == "shadow"
    registry.apply_command(make_command("resumed", ends="shadowed"))
    assert registry.get_mute_reason(make_alert(), START) is None


@pytest.mark.parametrize(
    "invalid_command",
    [
        make_command("shelved"),
        make_command("shelved", until=to_datetime(START - 1)),
        make_command("shelved", until=datetime.fromisoformat("2030-01-01")),
        make_command("budgeted", budget=0.0),
        make_command("budgeted", budget=float("nan")),
        make_command("labelled", episode=make_alert()),
        make_command("acknowledged"),
        make_command("accepted", episode=make_alert()),
        make_command("accepted", episode=make_alert("cleared", kind="drift")),
        make_command("accepted", episode=make_alert(kind="drift"), sensor="speed"),
    ],
)
def test_invalid_command_is_rejected(invalid_command):
    with pytest.raises(InvalidInputError):
        OverrideRegistry().apply_command(invalid_command)


def test_action_alert_has_the_episode_id_user_and_time():
    label_command = make_command("labelled", episode=make_alert(), label="normal", time=START + 5, note="new product")
    published = msgspec.json.decode(msgspec.json.encode(build_action_alert(label_command)), type=Alert)
    assert (published.id, published.event, published.label, published.by) == ("e1", "labelled", "normal", "operator")
    assert (published.time, published.summary) == (label_command.time, "labelled normal by operator: new product")
