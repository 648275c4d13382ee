"""The few facts about processes that restarts need, without looking at every process."""

import contextlib
import os
import signal
from typing import NamedTuple

_HAS_CHILDREN_FILES = os.path.exists("/proc/thread-self/children")


class Stat(NamedTuple):
    state: str
    parent: int
    session: int
    started: int  # in ticks since boot; with the pid, it names one process for good


def read(path: str) -> bytes:
    """Empty if the process is gone or not ours to look at."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def stat(pid: int) -> Stat | None:
    fields = read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
    return (
        Stat(fields[0].decode(), int(fields[1]), int(fields[3]), int(fields[19]))
        if fields
        else None
    )


def entries(folder: str) -> list[int]:
    """The numbers in a folder of /proc: processes, threads or descriptors."""
    try:
        return [int(name) for name in os.listdir(folder) if name.isdecimal()]
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def children(pid: int, *, of_main_thread: bool = False) -> list[int]:
    if not _HAS_CHILDREN_FILES:
        return [each for each in entries("/proc") if (s := stat(each)) and s.parent == pid]
    threads = [pid] if of_main_thread else entries(f"/proc/{pid}/task")
    return [int(each) for t in threads for each in read(f"/proc/{pid}/task/{t}/children").split()]


def family(roots: list[int], most: int = 1 << 22) -> list[int]:
    """The roots and their descendants, parents first."""
    found = list(roots)
    for pid in found:
        if len(found) >= most:
            break
        found += children(pid)
    return found[:most]


def session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def marks(pid: int) -> list[str]:
    """What ties a process to a run: its SV_RUN, and the pipes that it writes its output to.

    This can block on a process in disk sleep, so it is for threads.
    """
    environment = read(f"/proc/{pid}/environ").split(b"\0")
    found = [each[7:].decode("latin-1") for each in environment if each.startswith(b"SV_RUN=")]
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            found.append(os.readlink(f"/proc/{pid}/fd/{descriptor}"))
    return found


def pipe_mark(descriptor: int) -> str:
    return f"pipe:[{os.fstat(descriptor).st_ino}]"


def send(pid: int, number: int, *, group: bool = False) -> None:
    """A process that is gone, or has become another user's, is found out by waiting for it."""
    assert pid > 1
    with contextlib.suppress(ProcessLookupError, PermissionError):
        (os.killpg if group else os.kill)(pid, number)


def ask_to_stop(pid: int, number: int, *, group: bool = False) -> None:
    send(pid, number, group=group)
    send(pid, signal.SIGCONT, group=group)  # a stopped process could not act on it
