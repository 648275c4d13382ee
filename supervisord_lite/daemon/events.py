"""What has happened, published once for the log, systemd, alerts, metrics and `svctl events`."""

import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

RECENT_EVENTS = 500
_WARNING_INTERVAL = 10.0

# Always holds `event`, `level` and `time`; `instance` if it is about one.
Event = dict[str, Any]
Subscriber = Callable[[Event], None]


class Bus:
    def __init__(self) -> None:
        self.subscribers: list[Subscriber] = []
        self.recent: deque[Event] = deque(maxlen=RECENT_EVENTS)
        self._quiet_until: dict[tuple[str, str | None], float] = {}

    def publish(self, kind: str, level: str = "info", **fields: Any) -> None:
        event = {"event": kind, "level": level, "time": time.time(), **fields}
        self.recent.append(event)
        for subscriber in tuple(self.subscribers):
            try:
                subscriber(event)
            except Exception as error:  # a bug in one must cost neither the others nor the workers
                self.report_bug(error)

    def warn(self, kind: str, **fields: Any) -> None:
        """For what may happen thousands of times a second: once in a while for each instance."""
        if self._is_due(kind, fields.get("instance")):
            self.publish(kind, "warning", **fields)

    def report_bug(self, error: BaseException) -> None:
        if self._is_due("internal-error", type(error).__name__):
            stack = "".join(traceback.format_exception(error))
            self.publish("internal-error", "error", problem=repr(error), stack=stack)

    def _is_due(self, kind: str, subject: str | None) -> bool:
        now = time.monotonic()
        if now < self._quiet_until.get((kind, subject), 0):
            return False
        self._quiet_until[kind, subject] = now + _WARNING_INTERVAL
        return True
