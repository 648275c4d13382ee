"""What threads and asyncio tasks can both wait for."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop, Future
    from concurrent import futures


def running_loop() -> AbstractEventLoop | None:
    """The loop, if an asyncio task is calling. Programs without asyncio need not import it."""
    if "asyncio" not in sys.modules:
        return None
    import asyncio

    try:
        task = asyncio.current_task()
    except RuntimeError:
        return None
    return task.get_loop() if task else None


class Latch:
    """Opens once and stays open. Unlike an Event, it may be opened in a signal handler."""

    def __init__(self) -> None:
        self.is_open = False
        self._wakers: set[Callable[[], object]] = set()

    def open(self) -> None:
        self.is_open = True
        for wake in self._wakers.copy():
            with contextlib.suppress(RuntimeError):  # woken already, or its loop is closed
                wake()

    def wait(self, seconds: float | None = None) -> bool:
        gate = threading.Lock()
        gate.acquire()
        wake = gate.release
        self._wakers.add(wake)
        try:
            if not self.is_open:
                gate.acquire(timeout=-1 if seconds is None else min(max(seconds, 0), 1e9))
        finally:
            self._wakers.discard(wake)
        return self.is_open

    async def wait_async(self, seconds: float | None = None) -> bool:
        import asyncio

        loop = asyncio.get_running_loop()
        opened = loop.create_future()

        def wake() -> None:
            loop.call_soon_threadsafe(opened.cancel)

        self._wakers.add(wake)
        try:
            if self.is_open:
                wake()  # still yields, so that a loop around this cannot starve other tasks
            await asyncio.wait([opened], timeout=seconds)
        finally:
            self._wakers.discard(wake)
        return self.is_open


class Hold:
    """In force from its making until `release()` or the end of its `with` or `async with` block."""

    def __init__(self, name: str, on_end: Callable[[Hold, BaseException | None], None]) -> None:
        self.name = name
        self._on_end = on_end
        self._once = threading.Lock()

    def release(self) -> None:
        """End the hold, from any thread. A second call does nothing."""
        self._end(None)

    def until(self, future: Future[Any] | futures.Future[Any]) -> None:
        """End the hold when an asyncio task or a `concurrent.futures` future is done."""
        future.add_done_callback(self._end_with)

    def __enter__(self) -> Hold:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._end(error)

    async def __aenter__(self) -> Hold:
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._end(error)

    def _end_with(self, future: Any) -> None:
        self.release()

    def _end(self, error: BaseException | None) -> None:
        if self._once.acquire(blocking=False):
            self._on_end(self, error)


class StartupHold(Hold):
    """A hold whose work must succeed. It is the one that hears of a future's error."""

    def _end_with(self, future: Any) -> None:
        cancelled = future.cancelled()
        self._end(RuntimeError(f"{self.name} was cancelled") if cancelled else future.exception())
