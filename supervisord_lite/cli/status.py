"""`svctl status`."""

from typing import Any

import click

from supervisord_lite import text
from supervisord_lite.cli import render
from supervisord_lite.cli.completion import targets_argument
from supervisord_lite.cli.connection import Connection, pass_connection
from supervisord_lite.cli.render import Cell

NOT_RUNNING = 3
Row = dict[str, Any]


@click.command()
@targets_argument(required=False)
@render.json_option
@pass_connection
def status(connection: Connection, targets: tuple[str, ...], as_json: bool) -> None:
    """Show each instance's state, heartbeat and task.

    Exits 3 if an instance that should run is not running.

    \b
    Examples:
      svctl status
      svctl status --json @web
    """
    answer = connection.ask("status", targets=targets)
    rows = answer["instances"]
    if as_json:
        render.print_json(answer)
    else:
        headers = ["NAME", "STATE", "PID", "UPTIME", "RESTARTS", "HEARTBEAT", "DETAIL"]
        render.table(headers, [_cells(row) for row in rows])
    if any(row["should_run"] and row["state"] != "running" for row in rows):
        raise SystemExit(NOT_RUNNING)


def _cells(row: Row) -> list[object]:
    uptime = row["uptime"] and text.duration(round(row["uptime"]))
    return [
        row["name"],
        state(row),
        row["pid"],
        uptime,
        row["restarts"],
        heartbeat(row),
        detail(row),
    ]


def state(row: Row) -> Cell:
    return Cell(row["state"], render.STATE_COLOURS.get(row["state"]))


def heartbeat(row: Row) -> Cell:
    age, timeout = row["heartbeat_age"], row["heartbeat_timeout"]
    if row["unwatched_for"]:
        return Cell(f"unwatched for {text.duration(round(row['unwatched_for']))}", "yellow")
    if timeout is None:
        return Cell("unwatched" if row["state"] == "running" else "-", None)
    late = age is not None and age > timeout / 2 and not row["task_timeout"]
    shown = "-" if age is None else text.duration(age)
    return Cell(f"{shown} / {text.duration(timeout)}", "yellow" if late else None)


def detail(row: Row) -> str:
    parts = [row["why"]]
    if row["retry_in"] is not None:
        parts.insert(0, f"retry in {text.duration(row['retry_in'])}")
    if row["state"] == "running" and not row["ready"]:
        parts.append("not ready")
    if row["task"] is not None:
        limit = f" / {text.duration(row['task_timeout'])}" if row["task_timeout"] else ""
        parts.append(f"{row['task']} ({text.duration(row['task_age'])}{limit})")
    else:
        parts.append(row["status"])
    if row["dropped_lines"]:
        parts.append(f"{text.counted(row['dropped_lines'], 'line')} of output dropped")
    if (incident := row["incident"]) and not row["why"]:
        parts.append(f"{incident['reason']} {render.ago(incident['time'])}: {incident['reading']}")
    return "; ".join(filter(None, parts))
