"""Ends the process when a job outlasts its time, so that it never runs on beside its retry."""

import ctypes
import os
import signal
import struct
import threading
import time

from supervisord_lite import heartbeat
from supervisord_lite.worker.exits import ExitTimer, exit_now, say

# Between the polite exit, which prints the stacks, and the kernel's.
LAST_WORDS = 1.0

_SIGEV_SIGNAL = 0
_TIMER_ABSTIME = 1
_TIMES = struct.Struct("4l")  # struct itimerspec: the interval, then the first expiry
_NEVER = bytes(_TIMES.size)
_librt = ctypes.PyDLL("librt.so.1", use_errno=True)  # keeps the GIL: these calls never wait


def uptime() -> float:
    """A clock that nobody sets, and that counts while the machine is suspended, as a lease does."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class JobTimer:
    """A thread explains and exits. If it cannot, because C code holds the GIL or the process is
    stopped, a kernel timer sends SIGKILL."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._armed: tuple[float, str] | None = None
        self._shielded: ExitTimer | None = None
        self._is_init = os.getpid() == 1
        self._closed = threading.Event()
        self._timer = ctypes.c_void_p()
        event = (ctypes.c_int * 16)()  # struct sigevent: a pointer, the signal, the way to notify
        first = ctypes.sizeof(ctypes.c_void_p) // ctypes.sizeof(ctypes.c_int)
        event[first], event[first + 1] = signal.SIGKILL, _SIGEV_SIGNAL
        if _librt.timer_create(time.CLOCK_BOOTTIME, event, ctypes.byref(self._timer)):
            raise OSError(ctypes.get_errno(), "cannot create the timer that ends an overdue job")
        threading.Thread(target=self._watch, name="job-timer", daemon=True).start()

    def arm(self, started: float, job_name: str) -> None:
        due = started + self._seconds
        self._armed = due, job_name
        once = _TIMES.pack(0, 0, *divmod(int((due + LAST_WORDS) * 1e9), 10**9))
        _librt.timer_settime(self._timer, _TIMER_ABSTIME, once, None)
        if self._is_init:  # the kernel shields a container's first process from its own SIGKILL
            self._shielded = ExitTimer(max(due + LAST_WORDS - uptime(), 1e-6))

    def disarm(self) -> None:
        self._armed = None
        _librt.timer_settime(self._timer, 0, _NEVER, None)
        if self._shielded:
            self._shielded.cancel()

    def close(self) -> None:
        self._closed.set()
        _librt.timer_delete(self._timer)

    def _watch(self) -> None:
        # A later job is always due later, so nothing needs to wake this thread.
        pause = self._seconds
        while not self._closed.wait(pause):
            armed = self._armed
            pause = armed[0] - uptime() if armed else self._seconds
            if armed and pause <= 0 and self._armed is armed:
                say(f"{armed[1]} has run past its timeout; exiting", heartbeat.stacks())
                exit_now()
