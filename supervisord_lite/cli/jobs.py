"""`svctl jobs` and `svctl dlq`. They use the database itself, so they need no daemon."""

import heapq
import json
import sys
from contextlib import closing
from datetime import datetime
from itertools import islice
from textwrap import indent
from typing import Any

import click

from supervisord_lite.cli.render import ago, json_option, print_json, table
from supervisord_lite.errors import UsageError, UserError
from supervisord_lite.jobs import Queue, reports
from supervisord_lite.jobs.database import PATIENCE, Database, Missing
from supervisord_lite.jobs.limits import PAYLOAD_LIMIT, check_name
from supervisord_lite.jobs.location import database_at
from supervisord_lite.jobs.rights import drop_root_groups
from supervisord_lite.text import counted, printable, printable_lines, size, suggestion

_COUNTING_PATIENCE = 30.0
_LISTED = 50
_ID = click.IntRange(1, 2**63 - 1)
# JSON that is spaced out or escaped is longer than what is stored.
_INPUT_LIMIT = 8 * PAYLOAD_LIMIT

url_option = click.option(
    "--url", metavar="URL", help="A SQLite file or a postgresql:// URL, in place of [jobs] url."
)
queue_option = click.option("-q", "--queue", metavar="QUEUE", help="Only this queue.")


@click.group()
def jobs() -> None:
    """Add jobs and count them."""


@click.group()
def dlq() -> None:
    """Read, replay and purge the jobs that have failed for good."""


@jobs.command()
@click.argument("queue")
@click.argument("payload", metavar="JSON")
@click.option("--key", help="Do nothing if the queue has a job with this key.")
@click.option(
    "--delay",
    type=float,
    default=0,
    metavar="SECONDS",
    help="Start it no sooner than this.",
)
@url_option
@json_option
def put(
    queue: str, payload: str, key: str | None, delay: float, url: str | None, as_json: bool
) -> None:
    """Add a job to QUEUE. With - for JSON, the payload is read from standard input.

    \b
    Example:
      svctl jobs put emails '{"to": "a@example.org"}' --key welcome-42
    """
    value = _parsed(sys.stdin.buffer.read(_INPUT_LIMIT + 1) if payload == "-" else payload)
    with closing(Queue(queue, _located(url))) as target:
        job_id = target.put(value, key=key, delay=delay)
    if as_json:
        print_json({"id": job_id, "queue": queue, "key": key, "added": job_id is not None})
    elif job_id is None:
        click.echo(printable(f"{queue} already has a job with the key {key}; nothing was added"))
    else:
        click.echo(printable(f"added job {job_id} to {queue}"))


@jobs.command()
@url_option
@json_option
def stats(url: str | None, as_json: bool) -> None:
    """Count each queue's jobs.

    \b
    Example:
      svctl jobs stats
    """
    database = _database(url, patience=_COUNTING_PATIENCE)
    depths = {
        name: {what: reports.count(database, name, what) for what in reports.COUNTS}
        for name in _queues(database, None)
    }
    if as_json:
        print_json({"queues": depths})
    elif depths:
        rows = [[name, *depth.values()] for name, depth in depths.items()]
        table(["QUEUE", *map(str.upper, reports.COUNTS)], rows)
    else:
        click.echo(printable(f"no jobs in {database.name}"))


@dlq.command("list")
@queue_option
@click.option(
    "-n",
    "--limit",
    type=click.IntRange(1, sys.maxsize),
    metavar="N",
    help=f"At most this many. The default is {_LISTED}, or all with --json.",
)
@url_option
@json_option
def list_dead(queue: str | None, limit: int | None, url: str | None, as_json: bool) -> None:
    """List the dead letters, newest first.

    \b
    Example:
      svctl dlq list --queue emails
    """
    database = _database(url, patience=_COUNTING_PATIENCE)
    names = _queues(database, queue)
    newest = heapq.merge(*(reports.every_death(database, name) for name in names), reverse=True)
    wanted = islice(newest, limit or (None if as_json else _LISTED))
    letters = filter(None, (reports.dead_letter(database, job_id) for _, job_id in wanted))
    if as_json:
        print_json({"jobs": list(letters)})
    elif rows := [_row(letter) for letter in letters]:
        table(["ID", "QUEUE", "KEY", "DIED", "ATTEMPTS", "LAST ERROR"], rows)
        if (more := _count_dead(database, names) - len(rows)) > 0:
            click.echo(f"and {more} older; -n shows more")
    else:
        click.echo("no dead letters")


@dlq.command()
@click.argument("job_id", metavar="ID", type=_ID)
@url_option
@json_option
def show(job_id: int, url: str | None, as_json: bool) -> None:
    """Show a dead letter's payload and every attempt's error.

    \b
    Example:
      svctl dlq show 17
    """
    database = _database(url)
    _queue_of_dead(database, job_id)
    letter = reports.dead_letter(database, job_id)
    if letter is None:
        raise UserError(f"job {job_id} has just been replayed or purged")
    if as_json:
        print_json(letter)
        return
    click.echo(printable(f"job {job_id} of {letter['queue']}, died {ago(letter['died'])}"))
    if letter["key"]:
        click.echo(f"key:     {printable(letter['key'])}")
    click.echo(f"put:     {_moment(letter['created'])}")
    click.echo(f"payload: {printable(json.dumps(letter['payload'], ensure_ascii=False))}")
    for number, attempt in enumerate(letter["attempts"], 1):
        where = f"{_moment(attempt['time'])}, {attempt['worker']}"
        click.echo("\n" + printable(f"attempt {number}: {attempt['reason']}, {where}"))
        click.echo(indent(printable_lines(attempt["error"]).rstrip(), "  "))
        if incident := attempt["incident"]:
            click.echo(printable(f"  incident: svctl why {incident['id']}"))


@dlq.command()
@click.argument("ids", metavar="[ID]...", nargs=-1, type=_ID)
@click.option("--all", "everything", is_flag=True, help="Every dead letter.")
@queue_option
@url_option
@json_option
def replay(
    ids: tuple[int, ...], everything: bool, queue: str | None, url: str | None, as_json: bool
) -> None:
    """Queue dead letters again, with all their retries. Their history is kept.

    \b
    Examples:
      svctl dlq replay 17 18
      svctl dlq replay --all --queue emails
    """
    if bool(ids) == everything:
        raise UsageError("name the dead letters to replay, or else give --all")
    database = _database(url)
    if ids:
        chosen = _chosen(database, ids, queue)
        total = sum(reports.replay(database, name, job_id) for job_id, name in chosen.items())
    else:
        names = _queues(database, queue)
        until = reports.clock(database) if names else 0
        total = sum(reports.replay_all(database, name, until) for name in names)
    _report("replayed", total, as_json)


@dlq.command()
@click.argument("ids", metavar="[ID]...", nargs=-1, type=_ID)
@queue_option
@click.option("-y", "--yes", is_flag=True, help="Do not ask.")
@url_option
@json_option
def purge(
    ids: tuple[int, ...], queue: str | None, yes: bool, url: str | None, as_json: bool
) -> None:
    """Delete these dead letters, or all of them, for good. Asks first.

    \b
    Examples:
      svctl dlq purge 17
      svctl dlq purge --queue emails
    """
    database = _database(url, patience=_COUNTING_PATIENCE)
    chosen = _chosen(database, ids, queue)
    names = [] if ids else _queues(database, queue)
    until = reports.clock(database) if names else 0  # what dies while we ask was not asked about
    if (number := len(chosen) or _count_dead(database, names)) and not yes:
        try:
            click.confirm(
                f"Delete {counted(number, 'dead letter')} for good?", abort=True, err=True
            )
        except click.Abort:
            raise UserError("nothing was deleted; --yes skips the question") from None
    total = sum(reports.purge(database, job_id) for job_id in chosen)
    total += sum(reports.purge_all(database, name, until) for name in names)
    _report("purged", total, as_json)


def _located(url: str | None) -> str:
    located: str | None = url or click.get_current_context().obj.jobs_url()
    if not located:
        raise UsageError("no database for jobs: set [jobs] url in the config, or give --url")
    drop_root_groups()
    return located


def _database(url: str | None, patience: float = PATIENCE) -> Database:
    database = database_at(_located(url), create=False, patience=patience)
    return click.get_current_context().with_resource(closing(database))


def _parsed(text: str | bytes) -> object:
    if len(text) > _INPUT_LIMIT:
        raise UsageError(f"the payload is past the limit of {size(PAYLOAD_LIMIT)}")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"""the payload is not JSON ({error}); write it like '{{"to": "a@example.org"}}'"""
        ) from None


def _queues(database: Database, only: str | None) -> list[str]:
    try:
        names = reports.queues(database)
    except Missing as error:
        click.echo(printable(str(error)), err=True)
        names = []
    if only is None:
        return names
    if check_name("a queue's name", only) not in names:
        raise UsageError(printable(f"no queue '{only}' has any job{suggestion(only, names)}"))
    return [only]


def _count_dead(database: Database, names: list[str]) -> int:
    return sum(reports.count(database, name, "dead") for name in names)


def _queue_of_dead(database: Database, job_id: int) -> str:
    try:
        found = reports.whereabouts(database, job_id)
    except Missing:
        found = None
    if found is None:
        raise UsageError(f"there is no job {job_id}")
    queue, state = found
    if state != "dead":
        raise UsageError(f"job {job_id} is not a dead letter: it is {state}")
    return queue


def _chosen(database: Database, ids: tuple[int, ...], queue: str | None) -> dict[int, str]:
    """Each id's queue. All are checked before any is changed."""
    if ids and queue is not None:
        raise UsageError("give either ids or --queue")
    return {job_id: _queue_of_dead(database, job_id) for job_id in ids}


def _row(letter: dict[str, Any]) -> list[object]:
    attempts = letter["attempts"]
    cells = [letter["id"], letter["queue"], letter["key"], ago(letter["died"])]
    return [*cells, len(attempts), attempts[-1]["summary"]]


def _moment(epoch: float) -> str:
    return datetime.fromtimestamp(epoch).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def _report(verb: str, total: int, as_json: bool) -> None:
    if as_json:
        print_json({verb: total})
    else:
        click.echo(f"{verb} {counted(total, 'dead letter')}")
