"""`svctl logs` and `svctl events`."""

import contextlib
import json
import time

import click

from supervisord_lite import stamps, text
from supervisord_lite.cli import render
from supervisord_lite.cli.completion import targets_argument
from supervisord_lite.cli.connection import Answer, Connection, pass_connection

_follow = click.option("-f", "--follow", is_flag=True, help="Go on printing as more comes.")


@click.command()
@targets_argument(required=False)
@_follow
@click.option(
    "-n", "count", metavar="N", type=click.IntRange(min=0), default=50, help="Lines; 50 by default."
)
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
        if "skipped" in item:
            click.echo("note: some output was skipped, as it was not read fast enough", err=True)
        elif "cut_short" in item:
            click.echo(f"note: {text.printable(_describe_cut(item))}", err=True)
        elif as_json:
            about = {"time": stamps.timestamp(item["time"]), "instance": item["instance"]}
            lines = item["lines"][:-1].split("\n")
            click.echo("\n".join(json.dumps({**about, "line": line}) for line in lines))
        else:
            # Also into a pipe, as grep and tail lead to a terminal too.
            shown = text.printable_lines(item["lines"]).encode()
            click.echo(stamps.as_text(shown, item["instance"], item["time"]), nl=False)

    with contextlib.suppress(KeyboardInterrupt):
        connection.ask(
            "logs", show, ends_with_daemon=follow, targets=targets, follow=follow, count=count
        )


def _describe_cut(item: Answer) -> str:
    files = [path for path in item["cut_short"].values() if path and not path.startswith("/dev/")]
    where = f"see {text.listed(dict.fromkeys(files), 3)}" if files else "log_dir would keep more"
    return (
        f"older lines of {text.listed(item['cut_short'])} are not shown, as the daemon keeps "
        f"only {text.size(item['kept'])} of each instance; {where}"
    )


@click.command()
@_follow
@click.option(
    "-n", "count", metavar="N", type=click.IntRange(min=0), help="Past events; all kept by default."
)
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
        if "event" not in event:  # a script must learn of the gap from the stream itself
            event = {"event": "events-skipped", "level": "warning", "time": time.time(), **event}
        click.echo(json.dumps(event))

    with contextlib.suppress(KeyboardInterrupt):
        connection.ask("events", show, ends_with_daemon=follow, follow=follow, count=count)
