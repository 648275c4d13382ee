"""What the kernel can tell of any process. Reading it may block, so it is for threads."""

import contextlib
import os
import socket
import sys
import time
from functools import lru_cache
from typing import NamedTuple

import psutil
from msgspec import Struct

from supervisord_lite.system import procfs

MOST_PROCESSES = 64
_MOST_THREADS = 512
_MOST_CONNECTIONS = 20
_MOST_DESCRIPTORS = 2000
_TCP_STATES = {"01": "connected to", "02": "connecting to", "08": "closed by", "0A": "listening on"}
# One reading of the kernel's socket table, which is slow, serves all who stall together.
_TABLE_LIFETIME = 0.25


class ProcessFacts(Struct):
    pid: int
    parent: int
    name: str  # not the command line, which may hold secrets
    state: str
    cpu_percent: float | None
    # Time on a CPU or queueing for one: on a busy host, a spinning process gets little CPU.
    busy_percent: float | None
    busiest_thread: int | None
    memory: int
    waiting_in: str | None
    connections: list[str]


class Usage(NamedTuple):
    cpu_seconds: float
    memory: int


class Baseline:
    """How much each thread had run at one moment."""

    def __init__(self, roots: list[int]) -> None:
        self.time = time.monotonic()
        self.threads = {pid: _thread_times(pid) for pid in procfs.family(roots, MOST_PROCESSES)}


def collect(roots: list[int], baseline: Baseline | None) -> list[ProcessFacts]:
    found = []
    for pid in procfs.family(roots, MOST_PROCESSES):
        with contextlib.suppress(psutil.Error):
            found.append(_facts(psutil.Process(pid), baseline))
    return found


def usage(roots: list[int], *, exact_above: int | None = None) -> Usage:
    """Of a whole tree. Resident sizes count shared pages once for each process, so a total above
    `exact_above` is measured again, the slow way that shares them out."""
    processes, cpu, memory = [], 0.0, 0
    for pid in procfs.family(roots):
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            times, resident = process.cpu_times(), process.memory_info().rss
            cpu += times.user + times.system + times.children_user + times.children_system
            memory += resident
            processes.append((process, resident))
    if exact_above is not None and memory > exact_above and len(processes) > 1:
        for process, resident in processes:
            with contextlib.suppress(psutil.Error):
                memory += process.memory_full_info().pss - resident
    return Usage(cpu, memory)


def is_python(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return "python" in os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    return False


def _facts(process: psutil.Process, baseline: Baseline | None) -> ProcessFacts:
    pid = process.pid
    cpu = busy = busiest = None
    if baseline and (before := baseline.threads.get(pid)):
        share = 100 / (time.monotonic() - baseline.time)
        spent = {
            tid: (ran - before[tid][0], ran + queued - sum(before[tid]))
            for tid, (ran, queued) in _thread_times(pid).items()
            if tid in before
        }
        if spent:
            busiest = max(spent, key=lambda tid: spent[tid][0])
            cpu = round(sum(ran for ran, _ in spent.values()) * share, 1)
            busy = round(spent[busiest][1] * share, 1)
    channel = procfs.read(f"/proc/{pid}/wchan").decode()
    with process.oneshot():
        return ProcessFacts(
            pid=pid,
            parent=process.ppid(),
            name=os.fsencode(process.name()).decode(errors="replace"),
            state=process.status(),
            cpu_percent=cpu,
            busy_percent=busy,
            busiest_thread=busiest,
            memory=process.memory_info().rss,
            waiting_in=channel if channel not in ("", "0") else None,
            connections=_connections(pid),
        )


def _thread_times(pid: int) -> dict[int, tuple[float, float]]:
    """Seconds on a CPU and in the queue for one."""
    times = {}
    for tid in procfs.entries(f"/proc/{pid}/task")[:_MOST_THREADS]:
        if fields := procfs.read(f"/proc/{pid}/task/{tid}/schedstat").split():
            times[tid] = (int(fields[0]) / 1e9, int(fields[1]) / 1e9)
    return times


def _connections(pid: int) -> list[str]:
    """psutil would read the whole socket table for each process, even one with no connection."""
    found = []
    for descriptor in procfs.entries(f"/proc/{pid}/fd")[:_MOST_DESCRIPTORS]:
        link = f"/proc/{pid}/fd/{descriptor}"
        with contextlib.suppress(OSError):
            target = os.readlink(link)
            if target.startswith("socket:"):
                protocol = os.getxattr(link, "system.sockprotoname").rstrip(b"\0")
                if table := {b"TCP": "tcp", b"TCPv6": "tcp6"}.get(protocol):
                    found.append(
                        _socket_table(table, time.monotonic() // _TABLE_LIFETIME).get(target)
                    )
    return list(dict.fromkeys(filter(None, found)))[:_MOST_CONNECTIONS]


@lru_cache(maxsize=2)
def _socket_table(table: str, _period: float) -> dict[str, str]:
    described = {}
    for row in procfs.read(f"/proc/net/{table}").decode().splitlines()[1:]:
        _, local, remote, state, *_, inode = row.split()[:10]
        if state in _TCP_STATES:
            address = _address(local if state == "0A" else remote)
            described[f"socket:[{inode}]"] = f"{_TCP_STATES[state]} {address}"
    return described


def _address(written: str) -> str:
    host, port = written.split(":")
    words = [int(host[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(host), 8)]
    if len(words) == 1:
        return f"{socket.inet_ntoa(words[0])}:{int(port, 16)}"
    return f"[{socket.inet_ntop(socket.AF_INET6, b''.join(words))}]:{int(port, 16)}"
