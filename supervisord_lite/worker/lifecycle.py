"""A worker's life from start-up to a clean exit, for threads and for asyncio."""

from __future__ import annotations

import os
import signal
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from supervisord_lite import heartbeat
from supervisord_lite.text import duration
from supervisord_lite.worker.crashes import (
    CrashHandlers,
    call_logged,
    crashed,
    install_crash_handlers,
    log_failure,
)
from supervisord_lite.worker.exits import (
    FAILURE,
    LAST_WORDS,
    Deadline,
    ExitTimer,
    check_seconds,
    exit_now,
    limit_stray_threads,
    say,
)
from supervisord_lite.worker.signals import StopSignals
from supervisord_lite.worker.waiting import Hold, Latch, StartupHold, running_loop

Callback = TypeVar("Callback", bound=Callable[[], object])

DRAIN_TIMEOUT = 30.0
# After a crash the block has this long to end, so that handlers can run in their own thread.
_CRASH_GRACE = 1.0
# A launcher may pass on the Ctrl-C that the terminal has already sent us.
_ECHOED_INTERRUPT = 0.25

# Stopping and readiness belong to the process, so nested Lifecycles share them.
_open: list[Lifecycle] = []
_lock = threading.RLock()


class Lifecycle:
    """Turns stop signals into `stopping`, reports readiness, and cleans up as its block ends.

    A stop runs the `on_stop` callbacks. The end of the block then waits for the holds and runs the
    `on_shutdown` handlers. `drain_timeout` limits all of it: by default the supervisor's limit
    applies, or 30 s if there is none. `handler_timeout` is a tighter limit for the handlers.
    """

    def __init__(
        self,
        *,
        drain_timeout: float | None = None,
        handler_timeout: float | None = None,
        exit_on_crash: bool = True,
    ) -> None:
        for name, limit in (("drain_timeout", drain_timeout), ("handler_timeout", handler_timeout)):
            if limit is not None:
                check_seconds(name, limit)
        self._drain_timeout = drain_timeout
        self._handler_timeout = handler_timeout
        self._exit_on_crash = exit_on_crash
        self._pid: int | None = None
        self._loop: object = None
        self._signals: StopSignals | None = None
        self._crash_handlers: CrashHandlers | None = None
        self._wants_ready: bool | None = None
        self._startup: set[Hold] = set()
        self._startup_error: BaseException | None = None
        self._holds: dict[Hold, Latch] = {}
        self._stop_callbacks: deque[Callable[[], object]] = deque()
        self._handlers: deque[Callable[[], object]] = deque()
        self._timers: list[Deadline | ExitTimer] = []
        self._stopping = self._signalled = self._requested = False
        self._interrupted_at: float | None = None
        self._stop_claim, self._handlers_claim = threading.Lock(), threading.Lock()
        self._stop_begun, self._stop_announced = Latch(), Latch()
        self._first_ready, self._handlers_done = Latch(), Latch()

    @property
    def stopping(self) -> bool:
        """True once a stop signal has come, `shutdown()` was called or the block has ended."""
        return self._stopping

    @property
    def is_ready(self) -> bool:
        """True if `ready()` is in force, no start-up work holds it back and no stop has begun."""
        lives = {self, *_open}
        held_back = any(life._startup or life._wants_ready is False for life in lives)
        return not (held_back or self._stopping) and any(life._wants_ready for life in lives)

    def ready(self) -> None:
        """Report readiness, as soon as no start-up work holds it back."""
        self._wants_ready = True
        self._report_readiness()

    def not_ready(self) -> None:
        """Withdraw readiness until the next `ready()`. The worker is not restarted for it."""
        self._wants_ready = False
        self._report_readiness()

    def hold_ready(self, name: str = "start-up work") -> Hold:
        """Hold readiness back. If the work fails, the block stops and raises its error."""
        hold = StartupHold(name, self._end_startup)
        self._startup.add(hold)
        self._report_readiness()
        return hold

    def hold(self, name: str = "work") -> Hold:
        """Keep the end of the block, and so the shutdown handlers, waiting for work in flight."""
        hold = Hold(name, lambda ended, _error: self._holds.pop(ended).open())
        self._holds[hold] = Latch()
        return hold

    def sleep(self, seconds: float | None = None) -> Any:
        """Wait that long, or until a stop begins; gives `stopping`. Await it in asyncio."""
        return (self._stop_begun.wait_async if running_loop() else self._stop_begun.wait)(seconds)

    def wait_ready(self, seconds: float | None = None) -> Any:
        """Wait for the first readiness or a stop; gives `is_ready`. Await it in asyncio."""

        async def wait() -> bool:
            return await self._first_ready.wait_async(seconds) and self.is_ready

        return wait() if running_loop() else self._first_ready.wait(seconds) and self.is_ready

    def on_stop(self, callback: Callback) -> Callback:
        """Call `callback` when a stop begins, or now if one has: to wake what `sleep` cannot.

        It may run in any thread, but never inside a signal handler. If an asyncio task registers
        it, it runs in that task's loop, and may be async.
        """
        _check_function(callback)
        loop = running_loop()
        self._stop_callbacks.append(partial(self._in_loop, loop, callback) if loop else callback)
        if self._stop_begun.is_open:
            self._run_stop_callbacks()
        return callback

    def on_shutdown(self, handler: Callback) -> Callback:
        """Call `handler`, which may be async, as the block ends, after those registered earlier."""
        _check_function(handler)
        self._handlers.append(handler)
        return handler

    def shutdown(self) -> None:
        """Begin to stop, as a stop signal would. Any thread may call it, any number of times."""
        for life in {self, *_open}:
            life._requested = True
            life._begin_stop()

    def __enter__(self) -> Lifecycle:
        if self._pid is not None:
            raise RuntimeError("a Lifecycle can be entered only once; make a new one")
        self._pid = os.getpid()
        _open.append(self)
        if self._exit_on_crash:
            self._crash_handlers = install_crash_handlers(self._after_crash)
        if not any(life._signals for life in _open):
            if threading.current_thread() is threading.main_thread():
                self._signals = StopSignals(_note_signal, _stop_on_signal)
            else:
                say("stop signals are not caught: enter a Lifecycle in the main thread first")
        if any(life._signalled for life in _open):
            _stop_on_signal()
        elif any(life._requested for life in _open):
            self.shutdown()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._pid != os.getpid():
            return  # a forked child is on its way out; the clean-up is its parent's
        with self._closing(error):
            self._stop_announced.wait()
            while released := self._next_hold():
                released.wait()
            self._run_handlers()
            self._handlers_done.wait()

    async def __aenter__(self) -> Lifecycle:
        self._loop = running_loop()
        return self.__enter__()

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        with self._closing(error):
            await self._stop_announced.wait_async()
            while released := self._next_hold():
                await released.wait_async()
            with self._claim_handlers() as handlers:
                for handler in handlers:
                    await _await_logged("shutdown handler", handler)
            await self._handlers_done.wait_async()

    def _report_readiness(self) -> None:
        with _lock:  # so that the last message sent is the last change made
            if self._stopping:
                return
            if not self.is_ready:
                heartbeat.notify("X_SV_READY=0")
                return
            heartbeat.ready()
            for life in {self, *_open}:
                life._first_ready.open()

    def _end_startup(self, hold: Hold, error: BaseException | None) -> None:
        if error is None:
            self._startup.discard(hold)
            self._report_readiness()
        elif not self._stopping:
            self._startup_error = error
            say(f"{hold.name} failed with {error!r}; stopping")
            self.shutdown()

    def _begin_stop(self) -> None:
        self._stopping = True
        if not self._stop_claim.acquire(blocking=False):
            return
        try:
            if self in _open:
                self._limit_drain()
        finally:
            self._stop_begun.open()
            self._first_ready.open()
        try:
            self._run_stop_callbacks()
        finally:
            self._stop_announced.open()

    def _limit_drain(self) -> None:
        """See that somebody is counting: the supervisor, or else this process."""
        # A run's main process leads its session. A pool's child must not drain the whole run, and
        # a program that merely leaves the block may have more to do.
        if (self._signalled or self._requested) and os.getsid(0) == os.getpid():
            supervised = heartbeat.notify("STOPPING=1")
        else:
            supervised = self._signalled and heartbeat.notify("X_SV_PING=1")  # only: anyone there?
        limit = self._own_limit(supervised)
        if limit is None:
            return
        self._timers.append(Deadline(limit, f"the stop took more than {duration(limit)}"))
        if not supervised and (self._requested or self._holds or self._handlers):
            heartbeat.notify(f"EXTEND_TIMEOUT_USEC={int((limit + LAST_WORDS) * 1e6)}")

    def _own_limit(self, supervised: bool) -> float | None:
        """A library's Lifecycle, nested in the program's, keeps to the program's limit."""
        given = [life._drain_timeout for life in (self, *_open) if life._drain_timeout]
        return given[0] if given else None if supervised else DRAIN_TIMEOUT

    def _in_loop(self, loop: Any, callback: Callable[[], object]) -> None:
        import asyncio

        if not loop.is_closed():
            done = asyncio.run_coroutine_threadsafe(_await_logged("stop callback", callback), loop)
            if loop is self._loop:  # any other loop might stand still while the block ends
                self.hold("stop callback").until(done)

    def _run_stop_callbacks(self) -> None:
        for callback in _drained(self._stop_callbacks):
            call_logged("stop callback", callback)

    def _next_hold(self) -> Latch | None:
        return None if crashed() else next(iter(self._holds.copy().values()), None)

    @contextmanager
    def _claim_handlers(self) -> Iterator[Iterator[Callable[[], object]]]:
        """The handlers, under their time limit, for the first caller only."""
        if not self._handlers_claim.acquire(blocking=False):
            yield iter(())
            return
        deadline = None
        if limit := self._handler_timeout:
            deadline = Deadline(limit, f"the shutdown handlers took more than {duration(limit)}")
        try:
            yield _drained(self._handlers)
        finally:
            if deadline:
                deadline.cancel()
            self._handlers_done.open()

    def _run_handlers(self) -> None:
        with self._claim_handlers() as handlers:
            for handler in handlers:
                call_logged("shutdown handler", handler)

    def _after_crash(self) -> None:
        for life in _open.copy():
            life._begin_stop()
        for released in self._holds.copy().values():
            released.open()
        if not self._handlers_done.wait(_CRASH_GRACE):
            self._run_handlers()
            self._handlers_done.wait()

    @contextmanager
    def _closing(self, error: BaseException | None) -> Iterator[None]:
        error = error or self._startup_error
        try:
            self._begin_stop()
            yield
        finally:
            _open.remove(self)
            if self._signals:
                self._signals.close()
            if self._crash_handlers and error:
                self._crash_handlers.keep_main_hook_only()
            elif self._crash_handlers:
                self._crash_handlers.uninstall()
            if not self._signalled:  # a signal asked for the whole process to end
                self._hand_back_to_program()
        if crashed():
            raise SystemExit(FAILURE)
        if error and error is self._startup_error:
            raise error

    def _hand_back_to_program(self) -> None:
        """The program may go on, but after `shutdown()` stray threads may not hold up its exit."""
        for timer in self._timers:
            timer.cancel()
        if self._requested and self._timers:
            limit_stray_threads(self._drain_timeout or DRAIN_TIMEOUT)


def _check_function(function: object) -> None:
    if not callable(function):
        raise TypeError(f"{function!r} cannot be called; pass the function itself, without ()")


def _note_signal(number: int) -> None:
    """Runs in the signal handler, so it takes no lock."""
    supervised = "NOTIFY_SOCKET" in os.environ
    for life in _open.copy():
        limit = life._own_limit(supervised)
        if limit and not life._stopping:  # a runaway regex lets handlers run, but no other thread
            life._timers.append(ExitTimer(limit + LAST_WORDS))
        life._stopping = life._signalled = True
        if number == signal.SIGINT and not supervised:
            life._interrupted_at = life._interrupted_at or monotonic()
            if monotonic() - life._interrupted_at > _ECHOED_INTERRUPT:
                exit_now(128 + signal.SIGINT)


def _stop_on_signal() -> None:
    for life in _open.copy():
        life._signalled = True
        life._begin_stop()


def _drained(queue: deque[Callable[[], object]]) -> Iterator[Callable[[], object]]:
    """Each item once, even if several threads take them."""
    with suppress(IndexError):
        while True:
            yield queue.popleft()


async def _await_logged(what: str, function: Callable[[], object]) -> None:
    try:
        if isinstance(result := function(), Awaitable):
            await result
    except (Exception, SystemExit):
        log_failure(what, function)


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _open.clear()


os.register_at_fork(after_in_child=_after_fork)
