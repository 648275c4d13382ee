"""What both stores have in common: a list of statements is one transaction, with a deadline."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from time import monotonic, sleep
from typing import Any

from supervisord_lite.errors import ConfigError, UserError
from supervisord_lite.jobs import schema
from supervisord_lite.text import duration

# SQL with `:name` parameters. `:now` is the store's clock, and `{lock}` and `{skip_locked}` are
# row locks where the store has them.
Statement = tuple[str, Mapping[str, object]]
Rows = list[tuple[Any, ...]]

PATIENCE = 4.0
# No wait goes longer than this without a call to `pulse`.
SLICE = 0.05

_every: "weakref.WeakSet[Database]" = weakref.WeakSet()
_every_lock = threading.RLock()
_held_for_fork: list["Database"] = []


class Unavailable(UserError, ConnectionError):
    """The database is away, silent or refusing. What was asked may or may not have been stored."""


class Missing(Unavailable):
    """Nothing has been stored there yet, and this caller is not one to make it."""


class Database(ABC):
    """One connection, made when needed and dropped at any error. Safe in threads and over fork."""

    name: str  # fit to be shown
    # Conditions that together cover sv_jobs, each with an index that starts with `queue`.
    INDEXED: Sequence[str]
    _FIND_SCHEMA: str
    _CREATE_SCHEMA: Sequence[str]

    def __init__(self, *, create: bool, patience: float, pulse: Callable[[], None] | None) -> None:
        self._create = create
        self._patience = patience
        self._pulse = pulse or (lambda: None)
        self._deadline = 0.0
        self._lock = threading.Lock()
        with _every_lock:
            _every.add(self)

    def run(self, *statements: Statement) -> list[Rows]:
        """Each statement's rows, once all of them are committed."""
        deadline = monotonic() + self._patience
        if not self._lock.acquire(timeout=self._patience):
            raise self._silent()
        try:
            self._deadline = deadline
            if not self._connected():
                self._disconnect()
                self._connect()
                self._check_schema()
            return self._transact(statements)
        except BaseException:
            self._disconnect()
            raise
        finally:
            self._lock.release()

    def query(self, sql: str, /, **parameters: object) -> Rows:
        return self.run((sql, parameters))[0]

    def close(self) -> None:
        with self._lock:
            self._disconnect()

    def announcement(self, queue: str) -> list[Statement]:
        """What to add to a transaction that makes a job of `queue` wait."""
        return []

    def listen(self, queue: str | None) -> None:
        """Hear of that queue's announcements from now on, or of none."""
        return

    def may_have_news(self) -> bool:
        """Waits one SLICE at most. A store without announcements must always be asked again."""
        sleep(SLICE)
        return True

    def _check_schema(self) -> None:
        if not self._transact([(self._FIND_SCHEMA, {})])[0]:
            if not self._create:
                raise Missing(f"no job has been put in {self.name} yet")
            self._transact([(sql, {}) for sql in self._CREATE_SCHEMA])
        [[(version,)]] = self._transact([("SELECT max(version) FROM sv_schema", {})])
        if version != schema.VERSION:
            raise ConfigError(
                f"{self.name} holds jobs in schema version {version}, and this supervisord-lite "
                f"knows version {schema.VERSION}: upgrade it"
            )

    def _keep_waiting(self, complaint: str = "gave no answer") -> None:
        self._pulse()
        if monotonic() > self._deadline:
            raise self._silent(complaint)

    def _silent(self, complaint: str = "gave no answer") -> Unavailable:
        return Unavailable(f"{self.name} {complaint} for {duration(self._patience)}")

    @abstractmethod
    def _connected(self) -> bool: ...

    @abstractmethod
    def _connect(self) -> None: ...

    @abstractmethod
    def _disconnect(self) -> None: ...

    @abstractmethod
    def _transact(self, statements: Sequence[Statement]) -> list[Rows]: ...


def _before_fork() -> None:
    # A child that inherits an open SQLite file believes that it holds its parent's locks, even on
    # a new connection, and can lose commits. So no connection crosses a fork.
    _every_lock.acquire()
    for database in _every:
        database._lock.acquire()
        _held_for_fork.append(database)
        database._disconnect()


def _after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop()._lock.release()
    _every_lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
