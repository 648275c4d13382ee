"""Empty jobs through one worker, side by side with Huey and Procrastinate.

    python -m benchmarks.jobs [--rounds N] [--rows N] [--only sqlite|postgres]

Each round fills a queue and times how long its worker takes to empty it. The contenders take
turns, so that a change in the machine's load meets all of them. Every commit is synced to disk.
"""

import argparse
import asyncio
import contextlib
import logging
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from supervisord_lite import jobs
from supervisord_lite.jobs import reports
from supervisord_lite.jobs.location import database_at
from supervisord_lite.jobs.monitor import INTERVAL, Monitor
from tests.servers import postgres_server

JOBS = 3000
QUEUE = "bench"


def rate(count, finished, drain):
    finished.clear()
    started = time.perf_counter()
    drain()
    elapsed = time.perf_counter() - started
    assert len(finished) == count, (len(finished), count)
    return count / elapsed


def ours(url):
    queue = jobs.Queue(QUEUE, url)
    finished = []

    def one_round():
        for _ in range(JOBS):
            queue.put(None)
        return rate(JOBS, finished, lambda: queue.work(lambda _: finished.append(1), burst=True))

    return one_round


def huey(path, *, log=None):
    """Its consumer logs two lines for each job unless it is told to be quiet."""
    from huey import SqliteHuey
    from huey.consumer_options import ConsumerConfig

    queue = SqliteHuey(filename=path, fsync=True)
    finished = []
    empty = queue.task(name="empty")(lambda: finished.append(1))
    [(worker, _)] = queue.create_consumer(workers=1).worker_threads
    worker.initialize()

    logger = logging.getLogger("huey")
    if log:
        ConsumerConfig(logfile=log).setup_logger(logger)

    def drain():
        logger.setLevel(logging.INFO if log else logging.WARNING)
        while len(finished) < JOBS:
            worker.loop()

    def one_round():
        for _ in range(JOBS):
            empty()
        return rate(JOBS, finished, drain)

    return one_round


def procrastinate(url):
    import procrastinate

    count = JOBS // 3
    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))
    finished = []

    @app.task(name="empty")
    async def empty():  # async is its faster kind
        finished.append(1)

    async def create():
        async with app.open_async():
            await app.schema_manager.apply_schema_async()

    def one_round():
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            run = loop.run_until_complete
            run(app.connector.open_async())
            run(empty.batch_defer_async(*[{}] * count))
            try:
                return rate(count, finished, lambda: run(app.run_worker_async(wait=False)))
            finally:
                run(app.connector.close_async())

    asyncio.run(create())
    return one_round


def crowded(url, state, rows):
    """The URL, with that many keyed rows in the queue that are due in a day."""
    with contextlib.closing(database_at(url, patience=300)) as database:
        database.query(
            f"""WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})
            INSERT INTO sv_jobs (queue, key, state, due, created, payload)
            SELECT '{QUEUE}', 'old-' || i, '{state}', :now + 86400 + i / 1000.0, :now, 'null' FROM n
            """
        )
    return url


def sync_time(folder):
    """Both queues sync once for each job, so this is the least that a job can cost either."""
    with open(f"{folder}/synced", "wb", buffering=0) as file:

        def write_and_sync():
            os.pwrite(file.fileno(), bytes(8192), 0)
            os.fdatasync(file.fileno())

        return statistics.median(timeit.repeat(write_and_sync, number=1, repeat=500))


def monitor_cost(url):
    """The share of the time that the monitor spends on its queries."""
    with contextlib.closing(database_at(url, patience=30)) as database:
        monitor, spent, turns = Monitor(database, since=0), 0, 5
        monitor.report()
        for _ in range(turns):
            time.sleep(INTERVAL)
            started = time.perf_counter()
            report = monitor.report()
            spent += time.perf_counter() - started
        assert report["queues"][QUEUE]["delayed"] == reports.count(database, QUEUE, "delayed")
    return spent / (turns * INTERVAL)


IDLE_WORKER = """
import sys, time
from supervisord_lite import jobs
jobs.Queue("idle", sys.argv[1]).work(lambda job: print(time.monotonic() - job.payload, flush=True))
"""


def idle_worker(url):
    """Its share of a CPU, and the seconds from each call of `put` to the start of the job."""
    queue = jobs.Queue("idle", url)
    command = [sys.executable, "-c", IDLE_WORKER, url]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:

        def pickup():
            time.sleep(random.uniform(0.02, 0.12))
            queue.put(time.monotonic())
            return float(worker.stdout.readline())

        def cpu_seconds():
            return int(Path(f"/proc/{worker.pid}/schedstat").read_text().split()[0]) / 1e9

        try:
            waits = [pickup() for _ in range(31)][1:]  # the first includes its start-up
            before = cpu_seconds()
            time.sleep(3)
            return (cpu_seconds() - before) / 3, waits
        finally:
            worker.terminate()


def compare(store, rivals, new_url, settle, options):
    delayed = crowded(new_url(), "waiting", options.rows)
    contenders = {
        **rivals,
        "supervisord-lite": ours(new_url()),
        f"  with {options.rows:,} finished": ours(crowded(new_url(), "done", options.rows)),
        f"  with {options.rows:,} delayed": ours(delayed),
    }
    settle()
    rates = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, one_round in contenders.items():
            rates[name].append(one_round())
    print(f"\n{store}: jobs a second, {options.rounds} rounds")
    headings = "".join(f"{'x ' + name:>18}" for name in rivals)
    print(f"{'':28}{'median':>8}{'least':>8}{'most':>8}{headings}")
    for name, measured in rates.items():
        median = statistics.median(measured)
        ratios = "".join(f"{median / statistics.median(rates[each]):18.2f}" for each in rivals)
        print(f"{name:28}{median:8.0f}{min(measured):8.0f}{max(measured):8.0f}{ratios}")
    print(f"the monitor is busy {monitor_cost(delayed):.2%} of the time with the delayed jobs")
    share, waits = idle_worker(delayed)
    print(
        f"an idle worker uses {share:.2%} of a CPU, and starts a new job after "
        f"{statistics.median(waits) * 1000:.0f} ms (median) or {max(waits) * 1000:.0f} ms (most)"
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", choices=["sqlite", "postgres"])
    options = parser.parse_args(arguments)
    logging.getLogger("procrastinate").setLevel(logging.ERROR)
    if options.only != "postgres":
        # Not /tmp, which is often in memory, where a sync costs nothing.
        with tempfile.TemporaryDirectory(prefix="svl-bench-", dir="/var/tmp") as folder:
            paths = (f"{folder}/{number}.db" for number in range(5))
            rivals = {
                "Huey": huey(next(paths), log=f"{folder}/huey.log"),
                "Huey --quiet": huey(next(paths)),
            }
            print(f"One sync to this disk takes {sync_time(folder) * 1e6:.0f} microseconds.")
            compare("SQLite", rivals, paths.__next__, os.sync, options)
    if options.only != "sqlite":
        with postgres_server(durable=True) as server:

            def settle():
                server.execute("VACUUM ANALYZE")
                server.execute("CHECKPOINT")

            rivals = {"Procrastinate": procrastinate(server.fresh_url())}
            compare("PostgreSQL", rivals, server.fresh_url, settle, options)


if __name__ == "__main__":
    main()
