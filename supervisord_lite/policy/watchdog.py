"""When one run counts as stalled: its heartbeat window and its open tasks."""

from dataclasses import dataclass

MAX_OPEN_TASKS = 10_000
# The client skips beats for this share of the timeout, so the same share is always allowed.
CLIENT_PACE = 0.01
# Held-back output may stretch a deadline by this share, and is dropped rather than held longer.
MOST_EXCUSED = 0.5
# Evidence starts to be gathered this long before a deadline, so that the kill need not wait for it.
LONGEST_LEAD = 0.2


def lead(timeout: float | None) -> float:
    return min(LONGEST_LEAD, (timeout or 0) / 5)


@dataclass(slots=True, eq=False)
class Task:
    pid: int
    name: str
    timeout: float | None
    since: float
    excused: float = 0.0

    @property
    def deadline(self) -> float:
        return self.since + self.excused + (self.timeout or float("inf"))


class Watchdog:
    __slots__ = (
        "advertised",
        "armed",
        "excused",
        "extended_until",
        "last_beat",
        "last_task",
        "own_timeout",
        "paced",
        "since",
        "tasks",
        "timeout",
    )

    def __init__(self, timeout: float | None) -> None:
        self.timeout = timeout
        # A client that paces itself goes by the timeout at its spawn, whatever has changed since.
        self.advertised = timeout or 0.0
        self.own_timeout = False  # the run has replaced the configured one
        self.paced = False
        self.armed = False
        self.last_beat: float | None = None
        self.last_task: float | None = None  # when one was last opened or finished
        self.since = 0.0
        self.excused = 0.0
        self.extended_until = 0.0
        self.tasks: dict[tuple[int, str], Task] = {}

    def refresh(self, now: float) -> None:
        self.since, self.excused = now, 0.0

    def restart_all(self, now: float) -> None:
        self.refresh(now)
        for task in self.tasks.values():
            task.since, task.excused = now, 0.0

    def heartbeat_deadline(self) -> float | None:
        if not self.armed or self.timeout is None:
            return None
        slack = CLIENT_PACE * max(self.timeout, self.advertised if self.paced else 0)
        return max(self.since + self.excused + self.timeout + slack, self.extended_until)

    def tightest_task(self) -> Task | None:
        timed = (task for task in self.tasks.values() if task.timeout)
        return min(timed, key=lambda task: task.deadline, default=None)

    def current_task(self) -> Task | None:
        """The one that an operator most wants to hear of."""
        if not self.tasks:
            return None
        return self.tightest_task() or next(reversed(self.tasks.values()))

    def close_tasks_of(self, pid: int, now: float) -> None:
        for key in [key for key in self.tasks if key[0] == pid]:
            self.close_task(key, now)

    def close_task(self, key: tuple[int, str], now: float) -> None:
        if self.tasks.pop(key).timeout:
            self.refresh(now)

    def excuse(self, seconds: float) -> bool:
        """Moves the deadlines on by time that we made the run wait. False once no more is fair."""
        windows: list[tuple[Task | Watchdog, float]]
        windows = [(task, task.timeout) for task in self.tasks.values() if task.timeout]
        if not windows and self.armed and self.timeout:
            windows = [(self, self.timeout)]
        if any(window.excused >= timeout * MOST_EXCUSED for window, timeout in windows):
            return False
        for window, _ in windows:
            window.excused += seconds
        return True
