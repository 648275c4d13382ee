"""A Python worker that records the seconds that one call of each named kind takes."""

import os
import sys
import time
import timeit

FOLDER = os.path.dirname(__file__)


def hot_loop(statement, rounds, **names):
    """Ten calls a round, so that the loop itself hardly counts."""
    return timeit.timeit(f"{statement}\n" * 10, globals=names, number=rounds) / rounds / 10


def empty():
    return hot_loop("call()", 300_000, call=lambda: None)


def load():
    started = time.monotonic()
    from supervisord_lite import heartbeat  # noqa: F401

    return time.monotonic() - started


def beat():
    from supervisord_lite import heartbeat

    return hot_loop("beat()", 500_000, beat=heartbeat.beat)


def task():
    from supervisord_lite import heartbeat

    return hot_loop("with task('invoice 4711', timeout=600): pass", 200, task=heartbeat.task)


def pipe():
    """What a shell does for `echo`, several pipefuls of it, so that the reader counts too."""
    statement = (
        r"line = os.open(path, os.O_WRONLY); os.write(line, b'WATCHDOG=1\n'); os.close(line)"
    )
    return hot_loop(statement, 3000, os=os, path=os.environ["SV_NOTIFY_PIPE"])


def gunicorn():
    from gunicorn.config import Config
    from gunicorn.workers.workertmp import WorkerTmp

    return hot_loop("notify()", 15_000, notify=WorkerTmp(Config()).notify)


def sdnotify():
    """Its best case: the queue is emptied off the clock, so it never waits or wakes a reader."""
    import socket

    from sdnotify import SystemdNotifier

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        os.environ["NOTIFY_SOCKET"] = os.path.join(FOLDER, "notify")
        listener.bind(os.environ["NOTIFY_SOCKET"])
        names = {"notify": SystemdNotifier(debug=True).notify}
        burst = timeit.Timer("notify('WATCHDOG=1')\n" * 10, globals=names)
        rounds, spent = 10_000, 0.0
        for _ in range(rounds):
            spent += burst.timeit(1)
            for _ in range(10):
                listener.recv(64)
    return spent / rounds / 10


if __name__ == "__main__":
    with open(os.path.join(FOLDER, "records"), "a", buffering=1) as records:
        for kind in sys.argv[1].split(","):
            records.write(f"{os.getpid()} {kind} {globals()[kind]()}\n")
    time.sleep(3600)
