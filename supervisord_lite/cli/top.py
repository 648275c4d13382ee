"""`svctl top`: a live view of the fleet."""

import contextlib
import os
import re
import select
import signal
import sys
import termios
import time
import tty
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import click

from supervisord_lite import text
from supervisord_lite.cli import render, status
from supervisord_lite.cli.completion import targets_argument
from supervisord_lite.cli.connection import Answer, Connection, pass_connection
from supervisord_lite.cli.render import Cell
from supervisord_lite.cli.status import Row
from supervisord_lite.errors import Unreachable

_INTERVAL = 1.0
_FIRST_INTERVAL = 0.6  # CPU use needs two readings
_BAR = 10
_INCIDENTS = 5
# The width from which each optional column is shown.
_SHOWN_FROM = {"CPU": 44, "MEMORY": 52, "RESTARTS": 100, "UPTIME": 110, "PID": 120, "DETAIL": 70}
_MOVES = {"j": 1, "\x1b[B": 1, "k": -1, "\x1b[A": -1, "g": -(10**6), "G": 10**6}
_PAGES = {" ": 1, "\x1b[6~": 1, "b": -1, "\x1b[5~": -1}


def _lateness(row: Row) -> float | None:
    """How much of the deadline in force is used up."""
    if row["task_timeout"] and not row["unwatched_for"]:
        return float(row["task_age"] / row["task_timeout"])
    return (
        (row["heartbeat_age"] or 0) / row["heartbeat_timeout"] if row["heartbeat_timeout"] else None
    )


def _trouble(row: Row) -> tuple[bool, bool]:
    return row["state"] == "running" or not row["should_run"], (_lateness(row) or 0) < 0.5


_ORDERS: dict[str, tuple[str, Callable[[Row], object]]] = {
    "t": ("trouble first", _trouble),
    "c": ("by CPU", lambda row: -(row["cpu_percent"] or 0)),
    "m": ("by memory", lambda row: -(row["memory"] or 0)),
    "n": ("in config order", lambda _: 0),
}


@dataclass
class View:
    connection: Connection
    targets: tuple[str, ...]
    rows: list[Row] = field(default_factory=list)
    incidents: list[Answer] = field(default_factory=list)
    order: str = "t"
    first: int = 0
    page: int = 1
    problem: str | None = None
    _cpu: dict[str, tuple[float, float]] = field(default_factory=dict)

    def refresh(self) -> None:
        ask, earlier = self.connection.ask, self._cpu
        usage = ask("usage")
        shown = {row["run"]: row["cpu_percent"] for row in self.rows}
        self.rows, self._cpu = ask("status", targets=self.targets)["instances"], {}
        for row in self.rows:
            used = usage["usage"].get(row["name"])
            row["memory"], row["cpu_percent"] = used and used["memory"], None
            if used:
                self._cpu[row["run"]] = (usage["time"], used["cpu_seconds"])
                then, before = earlier.get(row["run"], self._cpu[row["run"]])
                spent, elapsed = max(used["cpu_seconds"] - before, 0), usage["time"] - then
                row["cpu_percent"] = spent / elapsed * 100 if elapsed else shown.get(row["run"])
        latest = [{**row["incident"], "name": row["name"]} for row in self.rows if row["incident"]]
        self.incidents = sorted(latest, key=lambda each: -each["time"])[:_INCIDENTS]

    def press(self, key: str) -> None:
        self.first += _MOVES.get(key, 0) + _PAGES.get(key, 0) * self.page
        if key in _ORDERS:
            self.order, self.first = key, 0

    def lines(self, columns: int, height: int | None) -> list[str]:
        recent = [
            text.printable(f"{render.ago(i['time'])}  {i['name']}  {i['reason']}: {i['reading']}")
            for i in self.incidents[: None if height is None else max(height - 8, 0) // 4]
        ]
        recent = ["", render.paint("Recent incidents", bold=True), *recent] if recent else []
        self.page = len(self.rows) if height is None else max(height - len(recent) - 3, 1)
        self.first = max(min(self.first, len(self.rows) - self.page), 0)
        name, key = _ORDERS[self.order]
        rows = sorted(self.rows, key=key)[self.first : self.first + self.page]  # type: ignore[arg-type]

        headers = [
            "NAME",
            "STATE",
            "PID",
            "UPTIME",
            "RESTARTS",
            "CPU",
            "MEMORY",
            "HEARTBEAT",
            "DETAIL",
        ]
        headers = [header for header in headers if columns >= _SHOWN_FROM.get(header, 0)]
        cells = [[_cells(row, columns)[header] for header in headers] for row in rows]
        lines = [self.problem or self._summary(), *render.table_lines(headers, cells), *recent]
        if height is not None:
            span = f"{self.first + bool(rows)}-{self.first + len(rows)} of {len(self.rows)}"
            lines += [""] * (height - len(lines) - 1)
            lines.append(f"q quit  j/k scroll  t/c/m/n sort  |  {span}, {name}")
        return lines

    def _summary(self) -> str:
        states = Counter(row["state"] for row in self.rows)
        cpu = sum(row["cpu_percent"] or 0 for row in self.rows)
        memory = text.size(sum(row["memory"] or 0 for row in self.rows))
        counts = [render.paint(f"{n} {s}", render.STATE_COLOURS.get(s)) for s, n in states.items()]
        return f"{', '.join(counts) or 'no instances'}  |  CPU {cpu:.0f}%  memory {memory}"


def _cells(row: Row, columns: int) -> dict[str, object]:
    heartbeat, used = status.heartbeat(row), _lateness(row)
    if used is not None:
        filled = min(round(used * _BAR), _BAR)
        bar = "█" * filled + "·" * (_BAR - filled)
        colour = "red" if used > 0.8 else "yellow" if used > 0.5 else "green"
        heartbeat = Cell(f"{bar} {heartbeat.text}" if columns >= 80 else bar, colour)
    name, room = row["name"], max(columns // 4, 12)
    return {
        "NAME": name if len(name) <= room else f"{name[: room - 6]}…{name[-5:]}",
        "STATE": status.state(row),
        "PID": row["pid"],
        "UPTIME": row["uptime"] and text.duration(round(row["uptime"])),
        "RESTARTS": row["restarts"],
        "CPU": None if row["cpu_percent"] is None else f"{row['cpu_percent']:.0f}%",
        "MEMORY": row["memory"] and text.size(row["memory"]),
        "HEARTBEAT": heartbeat,
        "DETAIL": status.detail(row),
    }


@contextlib.contextmanager
def _screen() -> Iterator[int]:
    """Takes over the terminal, and yields a descriptor that turns readable when it is resized."""
    saved = termios.tcgetattr(sys.stdin)
    resized, waker = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(waker)
    signal.signal(signal.SIGWINCH, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    tty.setcbreak(sys.stdin)
    # The other screen, no cursor, and long lines cut at the edge instead of wrapped.
    click.echo("\x1b[?1049h\x1b[?25l\x1b[?7l", nl=False)
    try:
        yield resized
    finally:
        click.echo("\x1b[?7h\x1b[?25h\x1b[?1049l", nl=False)
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, saved)


def _watch(view: View, resized: int) -> None:
    due = time.monotonic() + _FIRST_INTERVAL
    while True:
        columns, height = os.get_terminal_size()
        lines = view.lines(columns or 80, height or 24)[: height or 24]
        click.echo("\x1b[H" + "\r\n".join(f"\x1b[2K{line}" for line in lines) + "\x1b[J", nl=False)
        ready, _, _ = select.select([0, resized], [], [], max(due - time.monotonic(), 0))
        if resized in ready:
            os.read(resized, 100)
        if 0 in ready:
            typed = os.read(0, 100).decode(errors="ignore")
            if not typed or "q" in typed:
                return
            for key in re.findall(r"\x1b\[\d*.|.", typed):
                view.press(key)
        if time.monotonic() >= due:
            try:
                view.refresh()
                view.problem = None
            except Unreachable as error:
                view.problem = render.paint(text.printable(str(error)), "red")
            due = time.monotonic() + _INTERVAL


@click.command()
@targets_argument(required=False)
@render.json_option
@pass_connection
def top(connection: Connection, targets: tuple[str, ...], as_json: bool) -> None:
    """Watch CPU, memory, heartbeats and incidents live.

    Without a terminal, or with --json, it prints one reading and exits.

    \b
    Example:
      svctl top @web
    """
    view = View(connection, targets)
    view.refresh()
    if sys.stdin.isatty() and sys.stdout.isatty() and not as_json:
        with contextlib.suppress(KeyboardInterrupt), _screen() as resized:
            _watch(view, resized)
        return
    time.sleep(_FIRST_INTERVAL)
    view.refresh()
    if as_json:
        render.print_json({"instances": view.rows})
    else:
        click.echo("\n".join(view.lines(200, None)))
