"""Beats, prints numbered lines, and now and then misbehaves. It records all that it does."""

import ctypes
import fcntl
import os
import random
import signal
import sys
import threading
import time

from supervisord_lite import heartbeat

SEED, MEAN_CALM, TIMEOUT = sys.argv[1], float(sys.argv[2]), float(sys.argv[3])
INSTANCE = f"{os.environ['SV_WORKER']}:{os.environ['SV_INSTANCE']}"
RUN = os.environ["SV_RUN"]
RECORDS = os.open("records", os.O_WRONLY | os.O_APPEND)
printed = 0


def record(kind, at=None, detail="-"):
    line = f"{kind} {RUN} {os.getpid()} {at or time.monotonic()} {printed} {detail}\n"
    os.write(RECORDS, line.encode())


def lock(name, complaint):
    """A lock that a predecessor still holds shows that it, or its child, is alive."""
    held = os.open(f"locks/{INSTANCE}.{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    try:
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        record(complaint)
    return held


def beat():
    before = time.monotonic()
    heartbeat.beat()
    record("beat", before)


def say(lines):
    global printed
    text = "".join(f"{RUN} {printed + n} {'.' * 30}\n" for n in range(lines))
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()
    printed += lines


def flood():
    for _ in range(40):
        say(50)
        beat()


def spin():
    for _ in range(200):  # not for ever: a hundred spinners would starve the healthy
        sum(range(20_000))
    time.sleep(3600)


def deadlock():
    held = threading.Lock()
    held.acquire()
    held.acquire()


def overrun_task():
    with heartbeat.task("endless", timeout=TIMEOUT):
        while True:
            heartbeat.beat()
            time.sleep(0.2)


def leave(*_):
    record("exit")
    os._exit(0)


HANGS = {
    "sleep": lambda: time.sleep(3600),
    "spin": spin,
    "gil": lambda: ctypes.PyDLL(None).sleep(3600),
    "deadlock": deadlock,
    "sigstop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "task": overrun_task,
}
CRASHES = {
    "exit": lambda: os._exit(3),
    "sigkill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "sigusr": lambda: os.kill(os.getpid(), signal.SIGUSR2),
}

signal.signal(signal.SIGTERM, leave)
record("start")
own, childs = lock("main", "doubled"), lock("child", "leaked")
os.write(own, b".")  # so the file's size counts this instance's runs
chance = random.Random(f"{SEED} {INSTANCE} {os.fstat(own).st_size}")
if chance.random() < 0.4:
    os.set_inheritable(childs, True)
    os.posix_spawnp("sleep", ["sleep", "3600"], os.environ, setsid=chance.random() < 0.5)
os.close(childs)

while True:
    beat()
    say(1)
    time.sleep(0.25)
    if chance.random() < 0.25 / MEAN_CALM:
        kind, faults = chance.choice([("hang", HANGS), ("crash", CRASHES), ("flood", {"-": flood})])
        name = chance.choice(list(faults))
        beat()
        record(kind, detail=name)
        faults[name]()
        if kind == "hang":  # woken by a SIGCONT that was meant for a short pause
            time.sleep(3600)
