"""Shell completion, with the names of workers."""

import contextlib
from collections.abc import Callable
from typing import Any

import click

from supervisord_lite.cli.connection import Connection
from supervisord_lite.errors import UserError


def names(*kinds: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def complete(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
        options = context.find_root().params
        with contextlib.suppress(UserError):
            known = Connection(options.get("config"), options.get("socket")).ask("names")
            offered = [name for kind in kinds for name in known.get(kind, [kind])]
            return [n for n in offered if n.startswith(typed) and (":" in typed or ":" not in n)]
        return []

    return complete


complete_target = names("workers", "tags", "instances", "all")


def targets_argument(*, required: bool) -> Callable[[Any], Any]:
    metavar = "TARGET..." if required else "[TARGET...]"
    return click.argument(
        "targets", nargs=-1, required=required, metavar=metavar, shell_complete=complete_target
    )


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the shell's completion script.

    \b
    Example, for ~/.bashrc:
      eval "$(svctl completion bash)"
    """
    from click.shell_completion import get_completion_class

    script = get_completion_class(shell)
    assert script
    click.echo(script(context.find_root().command, {}, "svctl", "_SVCTL_COMPLETE").source())
