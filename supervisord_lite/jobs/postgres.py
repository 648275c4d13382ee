"""The store on a PostgreSQL server.

It uses psycopg's thin layer over libpq. That sends a whole transaction in one round trip, and
leaves the waiting to us, so a server that has gone silent cannot outlast the deadline.
"""

import hashlib
import re
import select
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult

from supervisord_lite.errors import ConfigError
from supervisord_lite.jobs import schema
from supervisord_lite.jobs.database import SLICE, Database, Rows, Statement, Unavailable

_STATES = ("waiting", "running", "done", "dead")
_NOW = "date_part('epoch', statement_timestamp())"
_FROM_TEXT: dict[int, Callable[[bytes], object]] = {20: int, 23: int, 701: float}  # by type id
_DEFAULTS = {"application_name": "supervisord-lite", "keepalives_idle": "30"}
_SETTINGS = (
    "default_transaction_isolation = 'read committed'",
    "extra_float_digits = 3",
    "client_min_messages = error",
    # Plans are kept, and one that was made while the table was empty must still use its index.
    "enable_seqscan = off",
    "enable_bitmapscan = off",
    "plan_cache_mode = force_generic_plan",
    "jit = off",
)


class Postgres(Database):
    INDEXED = tuple(f"state = '{state}'" for state in _STATES)
    _FIND_SCHEMA = "SELECT 1 WHERE to_regclass('sv_schema') IS NOT NULL"
    _CREATE_SCHEMA = (
        "SELECT pg_advisory_xact_lock(hashtext('sv_schema'))",
        *schema.statements(
            serial="BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
            # Partial, so a query can use only the one that was meant for it, whatever the planner
            # believes about a table that fills and empties all day.
            indexes=[
                f"sv_jobs_{state} ON sv_jobs (queue, due, id) WHERE state = '{state}'"
                for state in _STATES
            ],
            # By default the clean-up waits for a fifth of the table, and claims wade through it.
            busy="WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 2000)",
        ),
    )

    def __init__(
        self, url: str, *, create: bool, patience: float, pulse: Callable[[], None] | None
    ) -> None:
        self._options = _options(url)
        user, host, port, dbname = (
            self._options.get(key, "") for key in ("user", "host", "port", "dbname")
        )
        self.name = f"postgresql://{user and user + '@'}{host}{port and ':' + port}/{dbname}"
        self._connection: psycopg.Connection[Any] | None = None
        self._prepared: dict[bytes, bytes] = {}
        self._listening: str | None = None
        self._heard = False
        super().__init__(create=create, patience=patience, pulse=pulse)

    def announcement(self, queue: str) -> list[Statement]:
        return [("SELECT pg_notify(:channel, '')", {"channel": _channel(queue)})]

    def listen(self, queue: str | None) -> None:
        if queue != self._listening:
            self.query(f"LISTEN {_channel(queue)}" if queue else "UNLISTEN *")
            self._listening = queue

    def may_have_news(self) -> bool:
        if (connection := self._connection) and not self._heard:
            try:
                _poll(connection.pgconn.socket, select.POLLIN, SLICE)
            except psycopg.Error:
                return True
        with self._lock:
            news = not self._connected() or self._heard or not self._listening
            self._heard = False
        return news

    def _connected(self) -> bool:
        """Reads what the server has sent unasked, which includes its goodbye."""
        if not self._connection:
            return False
        line = self._connection.pgconn
        try:
            while _poll(line.socket, select.POLLIN, 0):
                line.consume_input()
            while line.notifies():
                self._heard = True
        except psycopg.Error:
            return False
        return True

    def _connect(self) -> None:
        # In a thread, because looking up the host's name has no time limit.
        attempt: Future[psycopg.Connection[Any]] = Future()
        threading.Thread(target=self._dial, args=[attempt], name="connect", daemon=True).start()
        try:
            while not wait([attempt], SLICE).done:
                self._keep_waiting()
        except BaseException:
            attempt.add_done_callback(_hang_up)
            raise
        if error := attempt.exception():
            raise self._explained(str(error))
        self._connection = attempt.result()
        self._connection.pgconn.enter_pipeline_mode()
        limit = f"statement_timeout = {self._patience * 1000:.0f}"
        self._transact([(f"SET {setting}", {}) for setting in (*_SETTINGS, limit)])

    def _dial(self, attempt: "Future[psycopg.Connection[Any]]") -> None:
        # The limit is for each host, so a second one gets its turn when the first is silent.
        options: dict[str, Any] = {"connect_timeout": 2, **_DEFAULTS, **self._options}
        if "," not in options.get("host", ""):
            options["connect_timeout"] = int(self._patience) + 1
        options["client_encoding"] = "utf8"
        try:
            attempt.set_result(psycopg.connect(**options))
        except Exception as error:
            attempt.set_exception(error)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        self._prepared.clear()
        self._listening = None
        if connection:
            connection.close()

    def __del__(self) -> None:
        if hasattr(self, "_heard"):
            self._disconnect()

    def _transact(self, statements: Sequence[Statement]) -> list[Rows]:
        assert self._connection
        line = self._connection.pgconn
        try:
            wanted = [flag for each in statements for flag in self._send(line, *each)]
            line.pipeline_sync()  # all that precedes it is one transaction
            results = self._receive(line)
        except psycopg.Error as error:
            raise self._explained(str(error)) from None
        return [_rows(result) for result, keep in zip(results, wanted, strict=True) if keep]

    def _send(self, line: PGconn, sql: str, parameters: Any) -> list[bool]:
        """For each result that will come, whether it holds the statement's rows."""
        command, names = _translated(sql)
        values = [None if (v := parameters[name]) is None else str(v).encode() for name in names]
        if known := self._prepared.get(command):
            line.send_query_prepared(known, values)
            return [True]
        name = self._prepared[command] = b"sv%d" % len(self._prepared)
        line.send_prepare(name, command)
        line.send_query_prepared(name, values)
        return [False, True]

    def _receive(self, line: PGconn) -> list[PGresult]:
        results: list[PGresult] = []
        while line.flush():
            self._await_socket(line, select.POLLIN | select.POLLOUT)
        while True:
            while line.is_busy():
                self._await_socket(line, select.POLLIN)
            result = line.get_result()
            if result is None:  # between two statements, unless the connection has broken
                if line.status != psycopg.pq.ConnStatus.OK:
                    raise self._explained(line.get_error_message())
            elif result.status == ExecStatus.PIPELINE_SYNC:
                return results
            elif result.status == ExecStatus.FATAL_ERROR:
                raise self._explained(result.get_error_message())
            else:
                results.append(result)

    def _await_socket(self, line: PGconn, events: int) -> None:
        while not _poll(line.socket, events, SLICE):
            self._keep_waiting()
        line.consume_input()

    def _explained(self, message: str) -> Unavailable:
        reason = " ".join(message.strip().partition("\n")[0].split())
        return Unavailable(f"cannot use {self.name}: {reason}")


def _options(url: str) -> dict[str, str]:
    try:
        options = {key: str(value) for key, value in conninfo_to_dict(url).items()}
    except (psycopg.Error, ValueError):
        options = None  # libpq's message would quote the URL
    # A stray @ or / makes part of the password pass for a name that messages would show.
    if (
        options is None
        or "@" in options.get("host", "") + options.get("dbname", "")
        or not re.fullmatch(r"[\d,]*", options.get("port", ""))
    ):
        raise ConfigError(
            "the jobs URL is not of the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE?OPTIONS"
            "; in a password, write @ as %40, / as %2F and % as %25"
        )
    return options


def _hang_up(attempt: "Future[psycopg.Connection[Any]]") -> None:
    if not attempt.exception():
        attempt.result().close()


def _channel(queue: str) -> str:
    return "sv_" + hashlib.sha256(queue.encode()).hexdigest()[:32]


def _poll(descriptor: int, events: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, events)
    return bool(poller.poll(seconds * 1000))


@lru_cache(maxsize=256)
def _translated(sql: str) -> tuple[bytes, list[str]]:
    """The statement with `$1`, `$2`… and the name of each."""
    sql = sql.format(lock="FOR UPDATE", skip_locked="FOR UPDATE SKIP LOCKED").replace(":now", _NOW)
    names = list(dict.fromkeys(re.findall(r":(\w+)", sql)))
    return re.sub(r":(\w+)", lambda found: f"${names.index(found[1]) + 1}", sql).encode(), names


def _rows(result: PGresult) -> Rows:
    readers = [_FROM_TEXT.get(result.ftype(n), bytes.decode) for n in range(result.nfields)]
    return [
        tuple(
            None if (text := result.get_value(row, column)) is None else read(text)
            for column, read in enumerate(readers)
        )
        for row in range(result.ntuples)
    ]
