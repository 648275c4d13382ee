"""Ending a process that may be too broken to end itself."""

import contextlib
import ctypes
import os
import sys
import threading
import time
from typing import NoReturn

from supervisord_lite import heartbeat
from supervisord_lite.text import duration, printable

FAILURE = 1
# How long the last words may take: a full pipe or a held lock must not put off the exit.
LAST_WORDS = 3.0

_CLOCK_MONOTONIC = 1
_SIGEV_THREAD = 2
_librt = ctypes.CDLL("librt.so.1", use_errno=True)


class _Event(ctypes.Structure):
    """struct sigevent, which is 64 bytes."""

    _fields_ = (
        ("argument", ctypes.c_long),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("rest", ctypes.c_char * 48),
    )


def check_seconds(name: str, seconds: float) -> float:
    if not 0 < seconds < 1e9:
        raise ValueError(f"{name} must be a positive number of seconds, not {seconds!r}")
    return seconds


def say(message: str, details: str = "") -> None:
    """Write to standard error. Not through `logging`, whose lock may be the one that is stuck."""
    text = f"supervisord-lite: {printable(message)}\n{details}".encode(errors="backslashreplace")
    with contextlib.suppress(OSError), open(2, "wb", closefd=False) as stderr:
        stderr.write(text)


def exit_now(code: int = FAILURE) -> NoReturn:
    """Exit from any thread, without waiting for the others."""
    ExitTimer(LAST_WORDS, code)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code)


class ExitTimer:
    """Has the C library call `_exit` after `seconds`, which needs neither the GIL nor a signal.

    `faulthandler` can do that too, but its one timer belongs to the program.
    """

    def __init__(self, seconds: float, code: int = FAILURE) -> None:
        self._pid = os.getpid()
        self._timers: list[ctypes.c_void_p] = []
        timer = ctypes.c_void_p()
        event = _Event(code, 0, _SIGEV_THREAD, ctypes.cast(_librt._exit, ctypes.c_void_p))
        # It fails only when the process is out of threads or timers; callers also exit in Python.
        if _librt.timer_create(_CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(timer)) == 0:
            self._timers.append(timer)
            once = (ctypes.c_long * 4)(0, 0, *divmod(int(seconds * 1e9), 10**9))
            _librt.timer_settime(timer, 0, once, None)

    def cancel(self) -> None:
        with contextlib.suppress(IndexError):
            if self._pid == os.getpid():  # a forked child has none of its parent's timers
                _librt.timer_delete(self._timers.pop())


class Deadline:
    """Unless cancelled within `seconds`, logs `complaint` and the stacks, and exits."""

    def __init__(self, seconds: float, complaint: str) -> None:
        self._backstop = ExitTimer(seconds + LAST_WORDS)
        self._timer = threading.Timer(seconds, _expire, [complaint])
        self._timer.name = "deadline"
        self._timer.daemon = True
        with contextlib.suppress(RuntimeError):  # no more threads: the backstop must do
            self._timer.start()

    def cancel(self) -> None:
        self._timer.cancel()
        self._backstop.cancel()


def limit_stray_threads(seconds: float) -> None:
    """Exit if other threads keep the process alive for `seconds` after the main one has ended."""

    def watch() -> None:
        threading.main_thread().join()
        ExitTimer(seconds + LAST_WORDS)
        time.sleep(seconds)  # not a Deadline: by now Python 3.12 starts no more threads
        _expire(f"threads are still running {duration(seconds)} after the program's end")

    with contextlib.suppress(RuntimeError):
        threading.Thread(target=watch, name="exit", daemon=True).start()


def _expire(complaint: str) -> NoReturn:
    say(f"{complaint}; exiting", heartbeat.stacks())
    exit_now()
