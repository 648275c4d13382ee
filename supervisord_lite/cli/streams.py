"""`svctl logs` and `svctl events`."""

import contextlib
import json
import sys

import click

from supervisord_lite import stamps, text
from supervisord_lite.cli import render
from supervisord_lite.cli.completion import targets_argument
from supervisord_lite.cli.connection import Answer, Connection, pass_connection

_follow = click.option("-f", "--follow", is_flag=True, help="Go on printing as more comes.")


@click.command()
@targets_argument(required=False)
@_follow
@click.option("-n", "count", type=click.IntRange(min=0), default=50, help="Lines; 50 by default.")
@render.json_option
@pass_connection
def logs(
    connection: Connection, targets: tuple[str, ...], follow: bool, count: int, as_json: bool
) -> None:
    """Show recent output, merged in order of time.

    The daemon keeps the last 64 KB of each instance, with or without log_dir.

    \b
    Example:
      svctl logs -f mailer @web
    """

    def show(item: Answer) -> None:
        if as_json:
            shown = stamps.as_json(item["lines"].encode(), item["instance"], item["time"])
        else:
            lines = text.printable_lines(item["lines"]) if sys.stdout.isatty() else item["lines"]
            shown = stamps.as_text(lines.encode(), item["instance"], item["time"])
        click.echo(shown, nl=False)

    with contextlib.suppress(KeyboardInterrupt):
        connection.ask(
            "logs", show, ends_with_daemon=follow, targets=targets, follow=follow, count=count
        )


@click.command()
@_follow
@click.option("-n", "count", type=click.IntRange(min=0), help="Past events; all kept by default.")
@click.option(
    "--json", is_flag=True, expose_value=False, help="Changes nothing: it is always JSON."
)
@pass_connection
def events(connection: Connection, follow: bool, count: int | None) -> None:
    """Print the daemon's events, one JSON object a line.

    \b
    Example:
      svctl events -f -n 0 | jq 'select(.event == "incident")'
    """

    def show(event: Answer) -> None:
        click.echo(json.dumps(event))

    with contextlib.suppress(KeyboardInterrupt):
        connection.ask("events", show, ends_with_daemon=follow, follow=follow, count=count)
