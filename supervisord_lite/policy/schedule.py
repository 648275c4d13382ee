"""Which instance to look at next."""

from heapq import heapify, heappop, heappush
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")


class Schedule(Generic[T]):
    """At most one wake-up for each item: the earliest asked for.

    A deadline that moves later, as it does at every beat, costs nothing here. The item is woken at
    the old time, finds nothing due, and asks again.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, T]] = []
        self._times: dict[T, float] = {}
        self._order = count()

    def wake_by(self, item: T, time: float | None) -> None:
        if time is not None and time < self._times.get(item, float("inf")):
            self._times[item] = time
            heappush(self._heap, (time, next(self._order), item))
            if len(self._heap) > 2 * len(self._times) + 64:
                self._heap = [each for each in self._heap if self._times.get(each[2]) == each[0]]
                heapify(self._heap)

    def forget(self, item: T) -> None:
        self._times.pop(item, None)

    def next_time(self) -> float | None:
        while self._heap:
            time, _, item = self._heap[0]
            if self._times.get(item) == time:
                return time
            heappop(self._heap)
        return None

    def take_due(self, now: float) -> list[T]:
        due = []
        while (time := self.next_time()) is not None and time <= now:
            due.append(heappop(self._heap)[2])
            del self._times[due[-1]]
        return due
