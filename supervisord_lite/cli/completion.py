"""Shell completion, with the names of workers."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import click

from supervisord_lite.cli.connection import Connection
from supervisord_lite.errors import UserError

# click's own script takes bash's words, which are cut at the ':' of an instance and a tag's '@'.
_BASH = r"""_svctl() {
    local line=${COMP_LINE:0:COMP_POINT} words kind value
    read -ra words <<< "$line"
    [[ $line == *[[:space:]] ]] && words+=("")
    local typed=${words[-1]}
    local kept=${typed%"$2"}
    COMPREPLY=()
    while IFS=, read -r kind value; do
        case $kind in
            plain) COMPREPLY+=("${value#"$kept"}") ;;
            file | dir) compopt -o default ;;
        esac
    done < <(env COMP_WORDS="${words[*]}" COMP_CWORD=$((${#words[@]} - 1)) \
        _SVCTL_COMPLETE=bash_complete "$1" 2> /dev/null)
}
complete -F _svctl svctl"""


def names(*kinds: str) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    def complete(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
        options = context.find_root().params
        with contextlib.suppress(UserError):
            config = options.get("config") and os.path.expanduser(options["config"])
            known = Connection(config, None if config else options.get("socket")).ask("names")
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
    if shell == "bash":
        click.echo(_BASH)
        return
    from click.shell_completion import get_completion_class

    script = get_completion_class(shell)
    assert script
    click.echo(script(context.find_root().command, {}, "svctl", "_SVCTL_COMPLETE").source())
