"""Catches the stop signals on behalf of every open Lifecycle of the process.

A Python signal handler runs only when the main thread returns to Python, and may have interrupted
the holder of any lock. So it does next to nothing, and a listening thread does the rest. That
thread also hears of the signal straight from the C handler, while the main thread is stuck in C.
"""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_END = 0  # no signal has this number
_forking = threading.local()
_installed: list["StopSignals"] = []


def stop_signals() -> set[int]:
    named = os.environ.get("SV_STOP_SIGNAL", "")
    catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    return {signal.SIGTERM, signal.SIGINT} | {each for each in catchable if f"{each:d}" == named}


class StopSignals:
    """Calls `in_handler(number)` in the signal handler and `in_thread()` in the listening thread.

    Make it and close it in the main thread.
    """

    def __init__(self, in_handler: Callable[[int], None], in_thread: Callable[[], None]) -> None:
        self._in_handler = in_handler
        self._in_thread = in_thread
        self._numbers = stop_signals()
        self._reader, self._writer = socket.socketpair()
        self._reader.settimeout(None)
        self._writer.setblocking(False)
        self._previous: dict[int, Any] = {}
        _installed.append(self)
        for number in self._numbers:
            self._previous[number] = signal.signal(number, self._handle)
        self._swap_wakeup_fd(-1, self._writer.fileno())
        threading.Thread(target=self._listen, name="stop-signals", daemon=True).start()

    def close(self) -> None:
        if self in _installed:
            self._uninstall()
            self._wake(_END)
            self._writer.close()

    def _uninstall(self) -> None:
        _installed.remove(self)
        self._swap_wakeup_fd(self._writer.fileno(), -1)
        for number, previous in self._previous.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if previous is None else previous)

    @staticmethod
    def _swap_wakeup_fd(expected: int, new: int) -> None:
        """An event loop that has the descriptor keeps it."""
        found = signal.set_wakeup_fd(new, warn_on_full_buffer=False)
        if found != expected:
            signal.set_wakeup_fd(found)

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self._in_handler(number)
        self._wake(number)

    def _wake(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._writer.fileno(), bytes([number]))

    def _listen(self) -> None:
        with self._reader:
            while (number := (self._reader.recv(1) or b"\0")[0]) != _END:
                if number in self._numbers:
                    self._in_thread()


def _before_fork() -> None:
    # Until the child has dropped our handlers, a signal for it would be lost or stop its parent.
    blocked = stop_signals() if _installed else ()
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)


def _unblock() -> None:
    if hasattr(_forking, "mask"):
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """A pool ends its children with SIGTERM, so they must not inherit our handler."""
    for each in _installed[::-1]:
        each._uninstall()
        each._writer.close()
    _unblock()


os.register_at_fork(before=_before_fork, after_in_parent=_unblock, after_in_child=_in_child)
