"""A record of the runs in progress, by which a later daemon ends those of a killed one."""

import contextlib
import os
import signal
import time
from typing import NamedTuple

from supervisord_lite.system import paths, procfs

_NAME = "runs"
_ROW_SIZE = 160
# They have lost their output and their watchdog, and every start waits for them.
LONGEST_GRACE = 5.0
_KILL_WAIT = 5.0


class Entry(NamedTuple):
    run: str
    pipe: str
    stop_signal: int
    drain_timeout: float
    pid: int = 0
    started: int = 0


class Leftovers(NamedTuple):
    ended: list[int]
    survivors: list[int]


class Ledger:
    """One fixed row for each instance, overwritten in place. A stale row matches no process."""

    def __init__(self, folder: int) -> None:
        self._folder = folder
        self._file = paths.open_own(_NAME, os.O_RDWR | os.O_CREAT, folder)
        self._rows: dict[str, int] = {}
        # Pids and start times mean nothing after a reboot or in another container.
        boot = procfs.read("/proc/sys/kernel/random/boot_id").decode().strip()
        self._era = f"{boot}-{os.stat('/proc/self/ns/pid').st_ino}"

    def row_of(self, instance: str) -> int:
        return self._rows.setdefault(instance, len(self._rows))

    def write(self, row: int, entry: Entry) -> None:
        """For threads. A full disk must not stop a worker from starting."""
        line = " ".join(map(str, (self._era, *entry))).ljust(_ROW_SIZE - 1) + "\n"
        with contextlib.suppress(OSError):
            os.pwrite(self._file, line.encode(), row * _ROW_SIZE)

    def clear(self) -> None:
        with contextlib.suppress(OSError):
            os.ftruncate(self._file, 0)

    def is_intact(self) -> bool:
        return os.fstat(self._file).st_nlink > 0

    def renew(self) -> None:
        """After a deletion: what we still hold open is copied to a new file."""
        fresh = paths.open_own(_NAME, os.O_RDWR | os.O_CREAT, self._folder)
        if not os.path.sameopenfile(fresh, self._file):
            with contextlib.suppress(OSError):
                os.pwrite(fresh, self._content(), 0)
            os.dup2(fresh, self._file, inheritable=False)
        os.close(fresh)

    def end_leftovers(self) -> Leftovers:
        """For threads. Stops as a drain does: parents first, and SIGKILL in the end."""
        entries = self._entries()
        known: dict[tuple[int, int], Entry] = {}
        asked: set[int] = set()
        began = time.monotonic()
        alive: dict[int, procfs.Stat] = {}
        while entries and (alive := _find(entries, known)):
            waited = time.monotonic() - began
            if waited > LONGEST_GRACE + _KILL_WAIT:
                break
            for pid, found in alive.items():
                entry = known[pid, found.started]
                if waited >= min(entry.drain_timeout, LONGEST_GRACE):
                    procfs.send(pid, signal.SIGKILL)
                elif found.parent not in alive and pid not in asked:
                    asked.add(pid)
                    procfs.ask_to_stop(pid, entry.stop_signal)
            time.sleep(0.02)  # they are not our children, so there is no SIGCHLD to wait for
        if not alive:
            self.clear()
        return Leftovers([pid for pid, _ in known if pid not in alive], list(alive))

    def _content(self) -> bytes:
        return os.pread(self._file, os.fstat(self._file).st_size, 0)

    def _entries(self) -> list[Entry]:
        entries = []
        for line in self._content().replace(b"\0", b"").decode("latin-1").splitlines():
            with contextlib.suppress(ValueError):
                era, run, pipe, stop_signal, drain_timeout, pid, started = line.split()
                if era == self._era:
                    entries.append(
                        Entry(
                            run,
                            pipe,
                            int(stop_signal),
                            float(drain_timeout),
                            int(pid),
                            int(started),
                        )
                    )
        return entries


def _find(entries: list[Entry], known: dict[tuple[int, int], Entry]) -> dict[int, procfs.Stat]:
    """The living processes of those runs. A pid alone proves nothing: it may be reused."""
    everyone = {pid: found for pid in procfs.entries("/proc") if (found := procfs.stat(pid))}
    ancestor = os.getpid()  # a worker may have started this very daemon
    while ancestor in everyone:
        ancestor = everyone.pop(ancestor).parent
    everyone.pop(1, None)

    mains = {(entry.pid, entry.started): entry for entry in entries}
    by_mark = {mark: entry for entry in entries for mark in (entry.run, entry.pipe)}
    owners: dict[int, Entry] = {}
    # Oldest first, so that parents and session leaders come before their followers.
    for pid, found in sorted(everyone.items(), key=lambda each: (each[1].started, each[0])):
        process = (pid, found.started)
        owner = known.get(process) or mains.get(process)
        owner = owner or owners.get(found.parent) or owners.get(found.session)
        owner = owner or next(filter(None, map(by_mark.get, procfs.marks(pid))), None)
        if owner:
            owners[pid] = known[process] = owner
    return {pid: everyone[pid] for pid in owners if everyone[pid].state != "Z"}
