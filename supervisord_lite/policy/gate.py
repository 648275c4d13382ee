"""What stands between a worker and its start: the workers that it depends on or comes after."""

from collections import OrderedDict
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from supervisord_lite.policy.worker import Worker


class Standing(Enum):
    READY = auto()
    PENDING = auto()  # on its way, and has not failed yet
    FAILING = auto()  # but will be tried again
    LOST = auto()  # failed for good
    IDLE = auto()  # not wanted

    __hash__ = object.__hash__


# Worst first.
_CLAUSES = {
    Standing.LOST: ", which has failed for good",
    Standing.IDLE: ", which is stopped",
    Standing.FAILING: ", which is failing",
    Standing.PENDING: "",
}


class Gate:
    """Workers with the same predecessors share one.

    So when one tier of workers comes after another, a change in the first is noted once, and not
    once for each worker of the second.
    """

    def __init__(self, predecessors: "dict[Worker, bool]") -> None:
        # True for `depends_on`, False for `after`.
        self.predecessors = predecessors
        # That of the worst-off predecessor which has to be waited for.
        self.standing = Standing.READY
        # Those that are held up now, and want to hear when `standing` changes.
        self.held: dict[Worker, None] = {}
        self._obstacles: dict[Standing, OrderedDict[Worker, None]] = {
            standing: OrderedDict() for standing in _CLAUSES
        }

    @property
    def hindrance(self) -> str | None:
        if self.standing is Standing.READY:
            return None
        worst = next(iter(self._obstacles[self.standing]))
        return f"waiting for {worst.spec.name}{_CLAUSES[self.standing]}"

    def note(self, predecessor: "Worker", standing: Standing) -> "list[Worker]":
        """Returns the workers that should look again."""
        for group in self._obstacles.values():
            group.pop(predecessor, None)
        required = self.predecessors[predecessor]
        if standing is Standing.PENDING or (required and standing is not Standing.READY):
            self._obstacles[standing][predecessor] = None
        before = self.standing
        self.standing = next((key for key in _CLAUSES if self._obstacles[key]), Standing.READY)
        if self.standing is before:
            return []
        held, self.held = self.held, {}
        return list(held)
