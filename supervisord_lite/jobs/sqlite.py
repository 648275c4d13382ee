"""The store in a file: write-ahead log, synced at every commit."""

import os
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache

from supervisord_lite.errors import ConfigError
from supervisord_lite.jobs import schema
from supervisord_lite.jobs.database import Database, Missing, Rows, Statement, Unavailable
from supervisord_lite.jobs.rights import Account, acting_as, is_shared, keeper

_NEEDED = (3, 35)  # for RETURNING
# SQLite's own wait grows to 100 ms, which lets busy workers starve a producer.
_LONGEST_PAUSE = 0.005
_SETTINGS = (
    "synchronous = FULL",
    "foreign_keys = ON",
    "trusted_schema = OFF",
    "journal_size_limit = 16777216",
)
# Closing any descriptor of a file drops all of the process's locks on it.
_creating = threading.Lock()


class SQLite(Database):
    INDEXED = ("TRUE",)
    _FIND_SCHEMA = "SELECT 1 FROM sqlite_master WHERE name = 'sv_schema'"
    _CREATE_SCHEMA = schema.statements(
        serial="INTEGER PRIMARY KEY AUTOINCREMENT",
        # The last job done, those running and the first one waiting sort side by side, so
        # finishing one and claiming the next writes a single page of it.
        indexes=["sv_jobs_state ON sv_jobs (queue, state, due)"],
        clustered="WITHOUT ROWID",
    )

    def __init__(
        self, path: str, *, create: bool, patience: float, pulse: Callable[[], None] | None
    ) -> None:
        if sqlite3.sqlite_version_info < _NEEDED:
            raise ConfigError(f"jobs need SQLite 3.35 or newer, not {sqlite3.sqlite_version}")
        self.name = path
        self._connection: sqlite3.Connection | None = None
        self._account: Account | None = None
        self._inode = 0
        super().__init__(create=create, patience=patience, pulse=pulse)

    def _connected(self) -> bool:
        # Commits to a file that was deleted or replaced would succeed, and be lost.
        try:
            return self._connection is not None and os.stat(self.name).st_ino == self._inode
        except OSError:
            return False

    def _connect(self) -> None:
        with self._errors_explained(), _creating:
            if self._create:
                self._make_file()
            self._account = keeper(self.name)
            with acting_as(self._account):
                self._inode = os.stat(self.name).st_ino
                if not os.access(self.name, os.R_OK | os.W_OK, effective_ids=True):
                    raise PermissionError(0, "Permission denied")
                escaped = self.name.replace("%", "%25").replace("?", "%3F").replace("#", "%23")
                self._connection = sqlite3.connect(
                    f"file://{escaped}?mode=rw",
                    uri=True,
                    timeout=0,
                    isolation_level=None,
                    check_same_thread=False,
                )
        for setting in ("journal_mode = WAL", *_SETTINGS) if self._create else _SETTINGS:
            self._transact([(f"PRAGMA {setting}", {})])

    def _make_file(self) -> None:
        with acting_as(keeper(self.name)), suppress(FileExistsError):
            made = os.open(self.name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
            try:
                os.fchmod(made, 0o660 if is_shared(os.path.dirname(self.name)) else 0o600)
            finally:
                os.close(made)

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            # The last to close deletes the log, which root must not if the file was given away.
            with suppress(OSError):
                self._account = self._account or keeper(self.name)
            with acting_as(self._account):
                connection.close()

    def __del__(self) -> None:
        if hasattr(self, "_connection"):
            self._disconnect()

    def _transact(self, statements: Sequence[Statement]) -> list[Rows]:
        assert self._connection
        while True:
            try:
                if self._account is None:
                    return _execute(self._connection, statements)
                with acting_as(self._account):
                    return _execute(self._connection, statements)
            except sqlite3.Error as error:
                if "database is locked" not in str(error):
                    raise self._explained(str(error)) from None
            self._keep_waiting("stayed locked")
            time.sleep(random.random() * _LONGEST_PAUSE)

    @contextmanager
    def _errors_explained(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            if os.path.isdir(os.path.dirname(self.name)):
                raise Missing(f"{self.name} does not exist") from None
            raise Unavailable(f"cannot use {self.name}: its folder does not exist") from None
        except OSError as error:
            raise self._explained(error.strerror or str(error)) from None
        except sqlite3.Error as error:
            raise self._explained(str(error)) from None

    def _explained(self, reason: str) -> Exception:
        if "not a database" in reason or os.path.isdir(self.name):
            return ConfigError(f"{self.name} is not a SQLite database")
        if any(words in reason for words in ("denied", "readonly", "unable to open")):
            uid = self._account.uid if self._account else os.geteuid()
            reason += f" (uid {uid} must be able to write the file and its folder)"
        return Unavailable(f"cannot use {self.name}: {reason}")


def _execute(connection: sqlite3.Connection, statements: Sequence[Statement]) -> list[Rows]:
    with connection:
        if len(statements) > 1 or not statements[0][0].startswith(("SELECT", "PRAGMA")):
            connection.execute("BEGIN IMMEDIATE")
        now = time.time()
        return [
            connection.execute(_translated(sql), {**parameters, "now": now}).fetchall()
            for sql, parameters in statements
        ]


@lru_cache(maxsize=256)
def _translated(sql: str) -> str:
    return sql.format(lock="", skip_locked="")  # a writer has the whole file to itself
