"""`plantwatch check`."""

from typing import Annotated

import typer

from worker.cli.exits import EXIT_FAILURE
from worker.cli.options import BrokersOption, DatabaseOption, JsonOption, TopicsOption
from worker.cli.output import print_json, print_lines
lazy from worker import logs
lazy from worker.cli.preflight import run_preflight_checks
lazy from worker.settings import load_settings


def check_deployment(
    brokers: BrokersOption = None,
    database_url: DatabaseOption = None,
    topics: TopicsOption = None,
    sample_size: Annotated[
        int, typer.Option("--sample", min=1, max=1_000_000, help="How many of a topic's newest messages to read.")
    ] = 2000,
    example_count: Annotated[
        int, typer.Option("--show", min=0, help="Messages of a topic to show, each with how it is read.")
    ] = 3,
    listen_seconds: Annotated[
        float, typer.Option("--listen", min=0.5, max=3600, help="Seconds to listen to each MQTT or OPC UA source.")
    ] = 5,
    as_json: JsonOption = False,
) -> None:
    """Test the settings, Kafka, the database and the sources, and show how messages are read. Changes nothing."""
    settings = load_settings(brokers=brokers, db=database_url).with_sensor_topics(topics)
    logs.configure_logging()
    results = []
    for result in run_preflight_checks(settings, sample_size, example_count, listen_seconds):
        results.append(result)
        if not as_json:
            print_lines(
                f"{result.status:5}{result.subject}: {result.text}", *(f"       {line}" for line in result.details)
            )
    if as_json:
        print_json(results)
    if any(result.status == "FAIL" for result in results):
        raise typer.Exit(EXIT_FAILURE)
