"""`plantwatch run`."""

import faulthandler
import os
import sys
from datetime import UTC, datetime
from typing import Annotated, NoReturn
lazy import asyncio

import typer
lazy import structlog

from worker.cli.exits import EXIT_FAILURE, EXIT_SUCCESS, report_error
from worker.cli.options import BrokersOption, DatabaseOption, TopicsOption
from worker.errors import FatalError, InvalidInputError, TransientError
from worker.stream.agents import AGENTS
lazy from worker.logs import configure_logging
lazy from worker.services.database import connect_database
lazy from worker.settings import load_settings
lazy from worker.stream.app import Worker
lazy from worker.stream.kafka.startup import StartPosition, acquire_instance_name, initialize_group_offsets
lazy from worker.stream.kafka.topics import prepare_topics
lazy from worker.stream.source_log import prepare_source_topics
lazy from worker.web.console import install_console


def run_worker(
    brokers: BrokersOption = None,
    database_url: DatabaseOption = None,
    topics: TopicsOption = None,
    agent_lists: Annotated[
        list[str] | None, typer.Option("--agents", help=f"Some of {','.join(AGENTS)}.", show_default="all")
    ] = None,
    start_text: Annotated[
        str, typer.Option("--from", help="Where a new group starts: earliest, latest or a time.")
    ] = "earliest",
    instance: Annotated[
        str | None, typer.Option(help="This worker's name, the same after a restart.", show_default="from the host's")
    ] = None,
) -> None:
    """Score the sensor topics, record and audit, until stopped."""
    agent_names = _parse_agent_names(agent_lists)
    start_position = _parse_start_position(start_text)
    settings = load_settings(brokers=brokers, db=database_url, instance=instance).with_sensor_topics(topics)
    configure_logging()
    faulthandler.enable()  # a crash in a library's native code would otherwise leave no traceback
    sensor_topics = settings.inputs.consumed_topics if "scorer" in agent_names else []
    prepare_source_topics(settings)
    settings = prepare_topics(settings, sensor_topics)
    initialize_group_offsets(settings, sensor_topics, start_position)
    engine = connect_database(settings)

    async def run_and_exit() -> NoReturn:
        try:
            worker = Worker(settings, settings.instance or acquire_instance_name(settings.name), engine, agent_names)
            install_console(worker.web_app, settings, engine, worker.health)
            await worker.run(detect_stalls=True)
            exit_code = EXIT_SUCCESS
        except (InvalidInputError, TransientError, FatalError) as error:
            exit_code = report_error(error)
        except Exception:
            structlog.get_logger().exception("stopped by an error")
            exit_code = EXIT_FAILURE
        sys.stderr.flush()
        os._exit(exit_code)  # a normal exit would join threads that are still blocked on Kafka or the database

    asyncio.run(run_and_exit())


def _parse_agent_names(agent_lists: list[str] | None) -> list[str]:
    """Parse the values of `--agents`, each of which is a comma-separated list."""
    agent_names = [name.strip() for agent_list in agent_lists or AGENTS for name in agent_list.split(",")]
    if unknown_names := set(agent_names) - set(AGENTS):
        raise InvalidInputError(f"--agents: there is no {min(unknown_names)!r}; choose from {', '.join(AGENTS)}")
    return agent_names


def _parse_start_position(text: str) -> StartPosition:
    if text == "earliest":
        return "earliest"
    if text == "latest":
        return "latest"
    try:
        start_time = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidInputError(
            f"--from {text}: give earliest, latest, or a time such as 2027-01-02T10:00:00Z"
        ) from None
    return start_time if start_time.tzinfo else start_time.replace(tzinfo=UTC)
