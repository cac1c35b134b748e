"""`plantwatch replay`."""

from pathlib import Path
from typing import Annotated

import typer

from worker.cli.file_options import add_file_options
from worker.cli.options import BrokersOption
from worker.cli.progress import print_event
from worker.errors import InvalidInputError
from worker.inputs.files.options import FileOptions
lazy from worker.readings import get_current_timestamp
lazy from worker.services.exports import load_export
lazy from worker.settings import load_settings
lazy from worker.stream.kafka.clients import create_admin_client
lazy from worker.stream.kafka.metadata import fetch_cluster_metadata
lazy from worker.stream.kafka.topics import create_topic
lazy from worker.stream.replay import merge_readings, publish_rows, throttle_rows


@add_file_options
def replay_file(
    file: Annotated[Path, typer.Argument(help="An export of readings.")],
    asset: Annotated[str | None, typer.Option(help="The asset's name.", show_default="from the file")] = None,
    topic: Annotated[
        str | None, typer.Option(help="Created if it is missing.", show_default="the sensor topic")
    ] = None,
    speed: Annotated[float | None, typer.Option(help="A multiple of real time.", show_default="full speed")] = None,
    shift_to_now: Annotated[
        bool, typer.Option("--shift-to-now", help="Shift the times: to end now, or with --speed to start now.")
    ] = False,
    brokers: BrokersOption = None,
    *,
    file_options: FileOptions,
) -> None:
    """Publish a file's readings to a topic."""
    if speed is not None and not speed > 0:
        raise InvalidInputError(f"--speed must be above 0, got {speed:g}")
    settings = load_settings(brokers=brokers)
    topic = topic or settings.inputs.consumed_topics[0]
    if topic.startswith("^"):
        raise InvalidInputError(f"{topic} is a pattern: name the topic to publish to with --topic")
    existing_topics = fetch_cluster_metadata(settings).topics
    export = load_export(file, file_options, settings.inputs, print_event, asset)
    if topic not in existing_topics:
        create_topic(create_admin_client(settings), topic, settings.topics.partitions, {})
        print(f"Created the topic {topic}.")
    time_shift = 0
    if shift_to_now:
        time_bounds = [timestamp for name in export.asset_names for timestamp in export.get_time_bounds(name)]
        time_shift = get_current_timestamp() - (min(time_bounds) if speed else max(time_bounds))
    rows = merge_readings(map(export.iter_raw_chunks, export.asset_names), time_shift)
    published_count = publish_rows(settings, topic, throttle_rows(rows, speed) if speed else rows)
    print(f"Published {published_count:,} readings to {topic}.")
