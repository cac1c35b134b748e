"""`plantwatch alerts`."""

from contextlib import closing, suppress
from enum import StrEnum
from typing import Annotated, Any

import typer
lazy import msgspec

from worker.cli.command_group import CommandGroup
from worker.cli.options import (
    AssetFilterOption,
    BrokersOption,
    DatabaseOption,
    JsonOption,
    NoteOption,
    UserOption,
)
from worker.cli.output import convert_to_row, format_value, print_lines, print_rows, print_warning
from worker.cli.submission import submit_command
from worker.errors import FatalError, InvalidInputError, TransientError
lazy from worker.formatting import format_list, parse_duration
lazy from worker.monitoring.messages import Action, Alert
lazy from worker.monitoring.overrides import matches_pattern
lazy from worker.services import event_log
lazy from worker.services.commands import find_episode, find_sensor_episodes
lazy from worker.services.database import connect_database
lazy from worker.settings import Settings, load_settings
lazy from worker.stream.kafka.metadata import fetch_cluster_metadata
lazy from worker.stream.kafka.reader import TopicReader

POLL_TIMEOUT_SECONDS = 0.2
MAX_LISTED_SENSORS = 3
EPISODE_COLUMNS = ("id", "asset", "kind", "tier", "started", "state", "onset", "peak", "now", "blamed", "summary")

EpisodeIdArgument = Annotated[
    str, typer.Argument(metavar="ID", help="An episode's id, or a prefix of one.", show_default=False)
]
OptionalAssetArgument = Annotated[
    str | None, typer.Argument(metavar="[ASSET]", help="A name, or a pattern with * and ?.", show_default=False)
]
EpisodeOption = Annotated[
    str | None,
    typer.Option(
        "--episode", help="Instead of ASSET: this episode's asset, or the members of a group.", show_default=False
    ),
]
SensorOption = Annotated[str | None, typer.Option(help="Only alerts about this sensor.", show_default=False)]

app = CommandGroup("See episodes, and act on them.")


class KindChoice(StrEnum):
    PROCESS = "process"
    DRIFT = "drift"
    SENSOR = "sensor"
    SILENCE = "silence"
    AUDIT = "audit"
    INPUT = "input"


class LabelChoice(StrEnum):
    FAULT = "fault"
    NORMAL = "normal"


@app.register("list")
def list_episodes(
    asset_pattern: AssetFilterOption = "*",
    only_open: Annotated[bool, typer.Option("--open", help="Only episodes that have not cleared.")] = False,
    kind: Annotated[KindChoice | None, typer.Option(help="Only episodes of this kind.", show_default=False)] = None,
    worst_first: Annotated[
        bool, typer.Option("--worst", help="Sort by peak score, or by present score while open.")
    ] = False,
    limit: Annotated[int, typer.Option(min=1, max=1_000_000, help="The maximum number of episodes.")] = 50,
    database_url: DatabaseOption = None,
    as_json: JsonOption = False,
) -> None:
    """List episodes, the newest first. Times are UTC."""
    engine = connect_database(load_settings(db=database_url))
    episodes = event_log.list_episodes(engine, asset_pattern, only_open, limit, kind and kind.value, worst_first)
    rows = [convert_to_row(episode) if as_json else _build_table_row(episode) for episode in episodes]
    print_rows(rows, EPISODE_COLUMNS, as_json, "No episodes.")


@app.register("ack")
def acknowledge_episode(
    episode_id: EpisodeIdArgument,
    note: NoteOption = "",
    user: UserOption = None,
    brokers: BrokersOption = None,
    database_url: DatabaseOption = None,
) -> None:
    """Acknowledge an episode: somebody is handling it."""
    settings = load_settings(brokers=brokers, db=database_url)
    _submit_episode_command(settings, "acknowledged", episode_id, user, note=note)


@app.register("label")
def label_episode(
    episode_id: EpisodeIdArgument,
    label: LabelChoice,
    note: NoteOption = "",
    user: UserOption = None,
    brokers: BrokersOption = None,
    database_url: DatabaseOption = None,
) -> None:
    """Label an episode. Retraining includes a normal one, and must still detect a fault."""
    settings = load_settings(brokers=brokers, db=database_url)
    _submit_episode_command(settings, "labelled", episode_id, user, label=label.value, note=note)


@app.register("accept")
def accept_drift(
    episode_id: EpisodeIdArgument,
    sensor: Annotated[str | None, typer.Option(help="Only this sensor's drift.", show_default=False)] = None,
    note: NoteOption = "",
    user: UserOption = None,
    brokers: BrokersOption = None,
    database_url: DatabaseOption = None,
) -> None:
    """Accept a drift as the new normal. Its episode clears, and retraining learns the offset."""
    settings = load_settings(brokers=brokers, db=database_url)
    _submit_episode_command(settings, "accepted", episode_id, user, sensor=sensor, note=note)


@app.register("shelve")
def shelve_alerts(
    duration: Annotated[str, typer.Option("--for", help="How long, such as 30m, 8h or 2d.", show_default=False)],
    asset_pattern: OptionalAssetArgument = None,
    episode_id: EpisodeOption = None,
    sensor: SensorOption = None,
    note: NoteOption = "",
    user: UserOption = None,
    brokers: BrokersOption = None,
    database_url: DatabaseOption = None,
) -> None:
    """Suppress notifications for a time. Scoring and recording continue."""
    settings = load_settings(brokers=brokers, db=database_url)
    fields = {"sensor": sensor, "duration": parse_duration(duration), "note": note}
    sensor_episodes = {}
    if asset_pattern and sensor and not episode_id:
        with suppress(TransientError):  # shelving must work while the database is unavailable
            sensor_episodes = find_sensor_episodes(connect_database(settings), asset_pattern, sensor)
    if asset_pattern not in sensor_episodes:
        _submit_shelving_command(settings, "shelved", asset_pattern, episode_id, user, **fields)
    for asset, episode in sensor_episodes.items():
        submit_command(settings, "shelved", asset, user, episode=episode, **fields)


@app.register("unshelve")
def unshelve_alerts(
    asset_pattern: OptionalAssetArgument = None,
    episode_id: EpisodeOption = None,
    sensor: SensorOption = None,
    user: UserOption = None,
    brokers: BrokersOption = None,
    database_url: DatabaseOption = None,
) -> None:
    """End a shelf early: the asset's own, or with --sensor that sensor's."""
    settings = load_settings(brokers=brokers, db=database_url)
    _submit_shelving_command(settings, "unshelved", asset_pattern, episode_id, user, sensor=sensor)


@app.register("tail")
def tail_alerts(
    asset_pattern: AssetFilterOption = "*",
    from_start: Annotated[bool, typer.Option("--from-start", help="Begin with all that the topic holds.")] = False,
    brokers: BrokersOption = None,
    as_json: JsonOption = False,
) -> None:
    """Follow the alerts topic, one line for each alert, until Ctrl-C."""
    settings = load_settings(brokers=brokers)
    topic = settings.get_topic_name("alerts")
    if topic not in fetch_cluster_metadata(settings).topics:
        raise FatalError(f"topic {topic} does not exist: start a worker with `plantwatch run` first")
    with closing(TopicReader(settings, topic)) as reader:
        for message in reader.read_to_end():
            if from_start:
                _print_alert(message.value(), asset_pattern, as_json)
        print_warning(f"Following {topic}.")
        while True:
            for message in reader.poll(POLL_TIMEOUT_SECONDS):
                _print_alert(message.value(), asset_pattern, as_json)


def _print_alert(payload: bytes | None, asset_pattern: str, as_json: bool) -> None:
    try:
        alert = msgspec.json.decode(payload or b"", type=Alert)
    except msgspec.DecodeError:
        print_warning("Skipped a message that is not an alert.")
        return
    if not any(matches_pattern(asset_pattern, asset) for asset in (alert.asset, *alert.assets)):
        return
    if as_json:
        print(msgspec.json.encode(alert).decode(), flush=True)
    else:
        fields = (alert.time, alert.id, alert.asset, alert.kind, alert.event, alert.tier, alert.muted, alert.summary)
        print_lines("  ".join(format_value(field) for field in fields if field))


def _build_table_row(episode: event_log.EpisodeRecord) -> dict[str, Any]:
    return convert_to_row(episode) | {
        "state": _describe_state(episode),
        "onset": _format_score(episode.onset_score, episode.onset_sensor),
        "peak": _format_score(episode.peak_score, episode.peak_sensor),
        "now": None if episode.ended else _format_score(episode.present_score, episode.present_sensor),
        "blamed": format_list(episode.blamed_sensors, MAX_LISTED_SENSORS) if episode.blamed_sensors else None,
    }


def _format_score(score: float | None, sensor: str | None) -> str | None:
    return None if score is None else f"{score:,.1f} {sensor or ''}".rstrip()


def _describe_state(episode: event_log.EpisodeRecord) -> str:
    if not episode.ended:
        status = "open"
    elif episode.continued_by:
        status = "became drift"
    elif episode.ending is None:
        status = "notice"
    else:
        status = "cleared"
    acknowledgement = "acknowledged" if episode.acknowledged_by else None
    audit_status = "no finding" if episode.audit == "no finding" else None
    return ", ".join(filter(None, (status, episode.muted, acknowledgement, episode.label, audit_status)))


def _submit_episode_command(
    settings: Settings, action: Action, id_prefix: str, user: str | None, **fields: Any
) -> None:
    episode = find_episode(connect_database(settings), id_prefix)
    submit_command(settings, action, episode.asset, user, episode=episode, **fields)


def _submit_shelving_command(
    settings: Settings,
    action: Action,
    asset_pattern: str | None,
    id_prefix: str | None,
    user: str | None,
    **fields: Any,
) -> None:
    if asset_pattern and not id_prefix:
        submit_command(settings, action, asset_pattern, user, **fields)
    elif id_prefix and not asset_pattern:
        _submit_episode_command(settings, action, id_prefix, user, **fields)
    else:
        raise InvalidInputError("give either ASSET or --episode")
