"""The tables, the same in both stores. A change to them needs a new VERSION and an upgrade.

A job is `waiting`, `running`, `done` or `dead`, and `due` is the time that matters in that state:
when it may start, when its lease ends, when it may be forgotten, or when it died. `owner` names
one claim and is set only while it runs, so a write that names it cannot come from an old attempt.
"""

from collections.abc import Sequence

VERSION = 1


def statements(
    *, serial: str, indexes: Sequence[str], clustered: str = "", busy: str = ""
) -> list[str]:
    """Safe to run twice. The arguments are each store's words for what they name."""
    of_job = "job BIGINT NOT NULL REFERENCES sv_jobs (id) ON DELETE CASCADE"
    return [
        f"""CREATE TABLE IF NOT EXISTS sv_jobs (
            id {serial}, queue TEXT NOT NULL, key TEXT, state TEXT NOT NULL,
            due DOUBLE PRECISION NOT NULL, created DOUBLE PRECISION NOT NULL,
            attempt INTEGER NOT NULL DEFAULT 0, owner TEXT, holder TEXT, payload TEXT
        ) {busy}""",
        "CREATE UNIQUE INDEX IF NOT EXISTS sv_jobs_key ON sv_jobs (queue, key)"
        " WHERE key IS NOT NULL",
        *(f"CREATE INDEX IF NOT EXISTS {index}" for index in indexes),
        f"""CREATE TABLE IF NOT EXISTS sv_attempts (
            id {serial}, {of_job}, time DOUBLE PRECISION NOT NULL, failure TEXT NOT NULL
        )""",
        "CREATE INDEX IF NOT EXISTS sv_attempts_job ON sv_attempts (job)",
        f"""CREATE TABLE IF NOT EXISTS sv_steps (
            {of_job}, name TEXT NOT NULL, outcome TEXT NOT NULL, PRIMARY KEY (job, name)
        ) {clustered}""",
        "CREATE TABLE IF NOT EXISTS sv_schema (version INTEGER PRIMARY KEY)",
        f"INSERT INTO sv_schema SELECT {VERSION} WHERE NOT EXISTS (SELECT 1 FROM sv_schema)",
    ]
