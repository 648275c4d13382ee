"""Every change that a producer or a worker makes to one queue, for both stores."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from supervisord_lite.jobs.database import Database, Statement
from supervisord_lite.jobs.failures import Failure

BATCH = 500

_OWNED = "id = :id AND owner = :owner"
_RELEASED = "owner = NULL, holder = NULL"
_CLAIM = """
    UPDATE sv_jobs SET state = 'running', due = :now + :lease, attempt = attempt + 1,
        owner = :owner, holder = :holder
    WHERE id = (
        SELECT id FROM sv_jobs WHERE state = 'waiting' AND queue = :queue AND due <= :now
        ORDER BY due, id LIMIT 1 {skip_locked}
    ) RETURNING id, owner, attempt, key, payload"""


class Claim(NamedTuple):
    id: int
    owner: str
    attempt: int
    key: str | None
    payload: str


class Held(NamedTuple):
    """A job that some worker has claimed."""

    id: int
    owner: str
    attempt: int
    holder: str
    lease_left: float


@dataclass(frozen=True)
class Ledger:
    """The methods that return statements end an attempt. They do nothing if it is not the job's
    current one, so they can be repeated when an answer was lost."""

    database: Database
    queue: str
    retention: float

    def put(self, payload: str, key: str | None, delay: float) -> int | None:
        values = {"queue": self.queue, "key": key, "payload": payload, "delay": delay}
        forget = """
            DELETE FROM sv_jobs WHERE queue = :queue AND key = :key
            AND CASE state WHEN 'done' THEN due <= :now END"""
        insert = """
            INSERT INTO sv_jobs (queue, key, state, due, created, payload)
            VALUES (:queue, :key, 'waiting', :now + :delay, :now, :payload)
            ON CONFLICT DO NOTHING RETURNING id"""
        *_, inserted = self.database.run(
            *self.database.announcement(self.queue),
            *([] if key is None else [(forget, values)]),
            (insert, values),
        )
        return int(inserted[0][0]) if inserted else None

    def claim(
        self, owner: str, holder: str, lease: float, ending: list[Statement]
    ) -> tuple[bool, Claim | None]:
        """Commits the last attempt's `ending` too, and says whether that still owned its job."""
        values = {"queue": self.queue, "owner": owner, "holder": holder, "lease": lease}
        *ended, claimed = self.database.run(*ending, (_CLAIM, values))
        return not ended or bool(ended[-1]), Claim(*claimed[0]) if claimed else None

    def commit(self, ending: list[Statement]) -> bool:
        return not ending or bool(self.database.run(*ending)[-1])

    def rewrite_holder(self, job: Claim, holder: str) -> None:
        sql = f"UPDATE sv_jobs SET holder = :holder WHERE {_OWNED}"
        self.database.query(sql, id=job.id, owner=job.owner, holder=holder)

    def done(self, job: Claim | Held) -> list[Statement]:
        changes = "state = 'done', due = :now + :retention, payload = NULL"
        return [_end(job, changes, retention=self.retention)]

    def refund(self, job: Claim | Held) -> list[Statement]:
        changes = "state = 'waiting', due = created, attempt = attempt - 1"
        return [*self.database.announcement(self.queue), _end(job, changes)]

    def retry(self, job: Claim | Held, failure: Failure, delay: float) -> list[Statement]:
        return [
            *self.database.announcement(self.queue),
            _record(job, failure),
            _end(job, "state = 'waiting', due = :now + :delay", delay=delay),
        ]

    def bury(self, job: Claim | Held, failure: Failure) -> list[Statement]:
        return [_record(job, failure), _end(job, "state = 'dead', due = :now")]

    def next_due(self) -> float | None:
        """Seconds until a job may start, if any is waiting."""
        rows = self.database.query(
            "SELECT due - :now FROM sv_jobs WHERE state = 'waiting' AND queue = :queue"
            " ORDER BY due LIMIT 1",
            queue=self.queue,
        )
        return float(rows[0][0]) if rows else None

    def held(self) -> list[Held]:
        rows = self.database.query(
            "SELECT id, owner, attempt, holder, due - :now FROM sv_jobs"
            " WHERE state = 'running' AND queue = :queue ORDER BY due",
            queue=self.queue,
        )
        return [Held(*row) for row in rows]

    def forget_expired(self) -> bool:
        """Deletes some finished jobs that are past their retention. True if there may be more."""
        expired = (
            "SELECT id FROM sv_jobs WHERE state = 'done' AND queue = :queue AND due <= :now"
            " ORDER BY due LIMIT"
        )
        if not self.database.query(f"{expired} 1", queue=self.queue):
            return False
        delete = f"DELETE FROM sv_jobs WHERE id IN ({expired} {BATCH} {{skip_locked}}) RETURNING id"
        return len(self.database.query(delete, queue=self.queue)) == BATCH

    def step(self, job: Claim, name: str) -> tuple[bool, Any]:
        """Whether the attempt still owns the job, and what was saved for that step."""
        rows = self.database.query(
            "SELECT (SELECT outcome FROM sv_steps WHERE job = :id AND name = :name)"
            f" FROM sv_jobs WHERE {_OWNED}",
            id=job.id,
            owner=job.owner,
            name=name,
        )
        return bool(rows), json.loads(rows[0][0]) if rows and rows[0][0] else None

    def save_step(self, job: Claim, name: str, outcome: str) -> None:
        # Not fenced: the step has happened, whoever owns the job now.
        self.database.query(
            "INSERT INTO sv_steps SELECT id, :name, :outcome FROM sv_jobs WHERE id = :id"
            " ON CONFLICT DO NOTHING",
            id=job.id,
            name=name,
            outcome=outcome,
        )


def _end(job: Claim | Held, changes: str, **values: object) -> Statement:
    sql = f"UPDATE sv_jobs SET {changes}, {_RELEASED} WHERE {_OWNED} RETURNING id"
    return sql, {"id": job.id, "owner": job.owner, **values}


def _record(job: Claim | Held, failure: Failure) -> Statement:
    sql = (
        "INSERT INTO sv_attempts (job, time, failure)"
        f" SELECT id, :now, :failure FROM sv_jobs WHERE {_OWNED} {{lock}}"
    )
    return sql, {"id": job.id, "owner": job.owner, "failure": failure.as_json()}
