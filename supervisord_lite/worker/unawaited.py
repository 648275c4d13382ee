"""Finds asyncio tasks that failed and that nobody will await.

asyncio reports one only when it is garbage-collected, so `self.task = create_task(...)` fails in
silence for ever. But a program may also await a failed task later, and must not be killed for
that. A failed task counts as abandoned when, `GRACE` seconds on, nobody has looked at its result
and whoever started it is not about to: see `_may_yet_be_awaited`.
"""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Callable
from typing import Any

GRACE = 5.0


def watch_tasks(
    loop: asyncio.AbstractEventLoop, report: Callable[[str, BaseException], None]
) -> Callable[[], None]:
    """Watch the tasks that `loop` makes from now on. Returns the function that ends the watch."""
    if loop.get_task_factory() is not None:
        return lambda: None
    watch = _Watch(report)
    loop.set_task_factory(watch)

    def unwatch() -> None:
        if loop.get_task_factory() is watch:
            loop.set_task_factory(None)

    return unwatch


class Task(asyncio.Task[Any]):
    """Counts who is waiting for it: `await`, `gather` and `wait` all add a callback."""

    watchers = 0
    failed_at = 0.0
    starter: weakref.ref[asyncio.Task[Any]] | None = None

    def add_done_callback(self, callback: Any, /, **options: Any) -> None:
        self.watchers += 1
        super().add_done_callback(callback, **options)

    def remove_done_callback(self, callback: Any, /) -> int:
        removed = super().remove_done_callback(callback)
        self.watchers -= removed
        return removed


class _Watch:
    def __init__(self, report: Callable[[str, BaseException], None]) -> None:
        self._report = report
        self._main = asyncio.current_task()
        self._failed: weakref.WeakSet[Task] = weakref.WeakSet()
        self._sweep_due = False

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Task:
        task = Task(coroutine, loop=loop, **options)
        if starter := loop.is_running() and asyncio.current_task(loop):
            task.starter = weakref.ref(starter)
        asyncio.Task.add_done_callback(task, self._finished)
        return task

    def _finished(self, task: Any) -> None:
        if _unretrieved(task):
            task.failed_at = task.get_loop().time()
            self._failed.add(task)
            self._plan_sweep(task.get_loop())

    def _plan_sweep(self, loop: asyncio.AbstractEventLoop) -> None:
        if not self._sweep_due:
            self._sweep_due = True
            loop.call_later(GRACE / 5, self._sweep, loop)

    def _sweep(self, loop: asyncio.AbstractEventLoop) -> None:
        self._sweep_due = False
        if loop.get_task_factory() is not self:
            return
        for task in list(self._failed):
            if not _unretrieved(task):
                self._failed.discard(task)
            elif loop.time() - task.failed_at >= GRACE and not self._may_yet_be_awaited(task):
                self._report(f"task {task.get_name()}", task.exception() or RuntimeError())
        if self._failed:
            self._plan_sweep(loop)

    def _may_yet_be_awaited(self, task: Task) -> bool:
        if task.watchers:
            return True
        starter = task.starter and task.starter()
        if not starter or starter.done():
            return False
        # A request handler or a job ends some time, and is judged then. The main task never does,
        # so it is excused only while it awaits its tasks one by one.
        awaited = getattr(starter, "_fut_waiter", None)
        return starter is not self._main or getattr(awaited, "starter", None) == task.starter


def _unretrieved(task: asyncio.Task[Any]) -> bool:
    """asyncio's own flag; every public way of asking would clear it."""
    return bool(task._log_traceback)
