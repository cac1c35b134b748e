"""The Typer configuration that the main command and its groups of subcommands share."""

from collections.abc import Callable
from typing import Any, override

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption


class _FlagHelpCommand(TyperCommand):
    @override
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_flag_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


class _FlagHelpGroup(TyperGroup):
    @override
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_flag_types(self.get_params(ctx))
        super().format_help(ctx, formatter)


class CommandGroup(typer.Typer):
    """A Typer application whose help shows no value type for flags."""

    def __init__(self, description: str) -> None:
        super().__init__(
            cls=_FlagHelpGroup,
            help=description,
            no_args_is_help=True,
            add_completion=False,
            pretty_exceptions_enable=False,  # they would print local variables, including passwords
        )

    def register[F: Callable[..., None]](self, name: str) -> Callable[[F], F]:
        """Return a decorator that adds a function as the subcommand `name`."""
        return self.command(name, cls=_FlagHelpCommand)


def _hide_flag_types(parameters: list[Any]) -> None:
    """Typer shows `<bool>` after a flag, which suggests that it takes a value."""
    for parameter in parameters:
        if isinstance(parameter, TyperOption) and parameter.is_bool_flag:
            parameter.metavar = ""
