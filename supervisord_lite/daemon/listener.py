"""Turns one run's messages into the signs that the policy knows."""

import asyncio
import contextlib
import os
from typing import TYPE_CHECKING

from supervisord_lite.policy.run import Run
from supervisord_lite.policy.signs import Signs
from supervisord_lite.policy.watchdog import MAX_OPEN_TASKS
from supervisord_lite.system import descriptors, libc, messages, procfs
from supervisord_lite.system.messages import Malformed

if TYPE_CHECKING:
    from supervisord_lite.daemon.supervisor import Supervisor

MAX_PROCESSES_PER_RUN = 2048


class Listener:
    __slots__ = ("_name", "_now", "_run", "_signs", "_supervisor", "_task_owners")

    def __init__(self, supervisor: "Supervisor", name: str, run: Run, signs: Signs) -> None:
        self._supervisor, self._name, self._run, self._signs = supervisor, name, run, signs
        self._now = supervisor.clock.now
        # A pidfd for each child that has opened a task, to hear of its end. Without one,
        # its tasks still count, and end when it says so or at their deadlines.
        self._task_owners: dict[int, int | None] = {}

    def beat(self) -> None:
        if self._signs.beat(self._now()):
            self._supervisor.settle_soon()

    def message(self, message: bytes, sender: int | None) -> None:
        """`sender` is None on the pipe, and 0 for one outside our pid namespace."""
        try:
            fields = messages.parse(message)
            # The lines' order does not matter. A beat cancels only an earlier message's extension.
            if len(fields) > 1:
                fields.sort(key=lambda field: _ORDER.get(field[0], 0))
            for key, value in fields:
                self._obey(key, value, sender)
        except Malformed as error:
            self.malformed(error)
        self._supervisor.settle_soon()

    def malformed(self, error: Malformed) -> None:
        self._supervisor.bus.warn("bad-message", instance=self._name, problem=str(error))

    def close(self) -> None:
        for pid in list(self._task_owners):
            self._forget(pid)

    def is_alive(self, pid: int) -> bool:
        """Whether that pid is still the child which opened a task."""
        return pid in self._task_owners

    def _obey(self, key: str, value: str, sender: int | None) -> None:
        signs = self._signs
        match key, value:
            case "X_SV_TASK", _:
                self._open_task(*messages.task(value), sender)
            case "X_SV_TASK_END", _:
                signs.close_task(self._owner(value, sender), value)
            case "WATCHDOG", "1":
                self.beat()
            case "WATCHDOG", "trigger":
                signs.trigger()
            case "WATCHDOG", _:
                raise Malformed("WATCHDOG takes 1 or trigger")
            case "WATCHDOG_USEC", _:
                signs.set_timeout(timeout := messages.seconds(key, value))
                self._supervisor.switchboard.allow_for(timeout or float("inf"))
            case "EXTEND_TIMEOUT_USEC", _:
                signs.extend(messages.seconds(key, value))
            case "READY", "1":
                signs.ready()
            case "X_SV_READY", "0":
                signs.not_ready()
            case "STOPPING", "1":
                signs.leaving()
            case "STATUS", _:
                signs.status(value)

    def _owner(self, key: str, sender: int | None) -> int:
        claimed = messages.claimed_pid(key) if sender is None else sender
        return claimed or self._run.pid or 0

    def _open_task(self, key: str, timeout: float | None, name: str, sender: int | None) -> None:
        pid = self._owner(key, sender)
        if pid != self._run.pid and pid not in self._task_owners and not self._watch(pid):
            return  # the task has ended with its process
        if not self._signs.open_task(pid, key, name, timeout):
            raise Malformed(f"more than {MAX_OPEN_TASKS} tasks are open")

    def _watch(self, pid: int) -> bool:
        """False if it is gone."""
        for each in [each for each, watch in self._task_owners.items() if watch is None]:
            if procfs.session_of(each) is None:
                self._process_ended(each)
        if len(self._task_owners) >= MAX_PROCESSES_PER_RUN:
            raise Malformed(f"more than {MAX_PROCESSES_PER_RUN} processes have opened tasks")
        if procfs.session_of(pid) is None:
            return False
        self._task_owners[pid] = None
        with contextlib.suppress(OSError):
            if descriptors.is_scarce(watch := libc.watch_process(pid)):
                os.close(watch)
            else:
                self._task_owners[pid] = watch
                asyncio.get_running_loop().add_reader(watch, self._process_ended, pid)
        return True

    def _process_ended(self, pid: int) -> None:
        self._forget(pid)
        self._signs.process_ended(pid)
        self._supervisor.settle_soon()

    def _forget(self, pid: int) -> None:
        if (watch := self._task_owners.pop(pid)) is not None:
            asyncio.get_running_loop().remove_reader(watch)
            os.close(watch)


_ORDER = {
    "STOPPING": -2,
    "X_SV_READY": -1,
    "WATCHDOG": 1,
    "WATCHDOG_USEC": 2,
    "EXTEND_TIMEOUT_USEC": 3,
}
