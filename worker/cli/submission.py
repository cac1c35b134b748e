"""Submitting an operator's command to the workers."""

from contextlib import suppress
from typing import Any

from worker.cli.options import resolve_user
from worker.cli.output import print_lines, print_warning
from worker.errors import TransientError
lazy from worker.formatting import format_count
lazy from worker.monitoring.messages import Action
lazy from worker.monitoring.overrides import describe_command
lazy from worker.services.commands import build_command, find_target_warning, wait_until_recorded
lazy from worker.services.database import connect_database
lazy from worker.settings import Settings
lazy from worker.stream import commands

RECORDING_TIMEOUT_SECONDS = 10


def submit_command(settings: Settings, action: Action, asset: str, user: str | None, **fields: Any) -> None:
    """Send a command to Kafka, then wait until it is in SQL, where the next `retrain` reads it.

    `fields` are the keyword parameters of `build_command`.
    """
    command = build_command(action, asset, resolve_user(user), **fields)
    commands.send_command(settings, command)
    members = command.episode.assets if command.episode else ()
    subject = format_count(len(members), "asset") if members else command.asset
    print_lines(f"{subject}: {describe_command(command)}")
    with suppress(TransientError):  # shelving an asset must work while the database is unavailable
        engine = connect_database(settings)
        if warning := find_target_warning(engine, command):
            print_warning(warning)
        if not wait_until_recorded(engine, command, RECORDING_TIMEOUT_SECONDS):
            print_warning("Kafka holds the action, but no worker has recorded it yet. It takes effect when one does.")
