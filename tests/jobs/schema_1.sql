-- A database as schema version 1 left it, but for each store's own indexes.
-- Never edit this file: every later release must open it.
CREATE TABLE sv_jobs (
    id {serial}, queue TEXT NOT NULL, key TEXT, state TEXT NOT NULL,
    due DOUBLE PRECISION NOT NULL, created DOUBLE PRECISION NOT NULL,
    attempt INTEGER NOT NULL DEFAULT 0, owner TEXT, holder TEXT, payload TEXT
);
CREATE UNIQUE INDEX sv_jobs_key ON sv_jobs (queue, key) WHERE key IS NOT NULL;
CREATE TABLE sv_attempts (
    id {serial}, job BIGINT NOT NULL REFERENCES sv_jobs (id) ON DELETE CASCADE,
    time DOUBLE PRECISION NOT NULL, failure TEXT NOT NULL
);
CREATE INDEX sv_attempts_job ON sv_attempts (job);
CREATE TABLE sv_steps (
    job BIGINT NOT NULL REFERENCES sv_jobs (id) ON DELETE CASCADE,
    name TEXT NOT NULL, outcome TEXT NOT NULL, PRIMARY KEY (job, name)
) {clustered};
CREATE TABLE sv_schema (version INTEGER PRIMARY KEY);
INSERT INTO sv_schema VALUES (1);
INSERT INTO sv_jobs (queue, key, state, due, created, attempt, owner, holder, payload) VALUES
    ('q', 'waiting', 'waiting', 1000, 900, 1, NULL, NULL, '{"n":1}'),
    ('q', 'running', 'running', 1000, 900, 1, '00ff00ff00ff00ff 12500000000 950000000000',
     '{"host":"a","space":"b 1","pid":7,"born":9,"instance":"w:0","slot":"s","run":"r","allowed":5,
       "asked_to_stop":false}',
     '{"n":2}'),
    ('q', 'done', 'done', 1e12, 900, 1, NULL, NULL, NULL),
    ('q', 'dead', 'dead', 1000, 900, 1, NULL, NULL, '{"n":4}');
INSERT INTO sv_attempts (job, time, failure) VALUES (4, 1000,
    '{"reason": "permanent", "summary": "s", "error": "e", "worker": "w", "incident": null}');
INSERT INTO sv_steps VALUES (1, 'charge', '{"async": false, "result": "ch_1"}');
