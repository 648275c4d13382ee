"""Tell the supervisor that this process is making progress.

    heartbeat.beat()                                   # from the work loop
    heartbeat.ready()
    with heartbeat.task("invoice 4711", timeout=600):  # names the work
        ...

One file that needs only the standard library, so it can be copied into a project. With no
supervisor the calls do nothing; under plain systemd they feed its watchdog.

Under supervisord-lite, importing it starts one sleeping thread that reports this process's stacks
when the daemon asks.
"""

from __future__ import annotations

import _thread
import os
import sys
from itertools import count
from time import monotonic

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from collections.abc import Iterator
    from socket import socket
    from types import FrameType
    from typing import Any

__all__ = ["beat", "notify", "ready", "stacks", "task"]

_NAME_LIMIT = 500
_FRAME_LIMIT = 100
_ASYNC_TASK_LIMIT = 1000

_address = os.environ.get("NOTIFY_SOCKET", "")
_query_address = os.environ.get("SV_QUERY_SOCKET", "") if _address else ""
_usec = os.environ.get("WATCHDOG_USEC", "")
# One beat per 1% of the timeout is sent. The daemon allows that 1%, so skipping is never fatal.
_pace = int(_usec) / 1e8 if _usec.isdecimal() else 0.01
_next_beat = 0.0 if _address else float("inf")
_task_numbers = count(1)
_connections: dict[str, socket] = {}
_reporters: dict[int, object] = {}  # pid -> the claim of the call that started its thread
_reporter_threads: set[int] = set()


def beat() -> None:
    """Say that the work loop has turned. Never blocks and never raises."""
    if monotonic() >= _next_beat:
        _send_beat()


def ready() -> None:
    """Say that start-up is over."""
    notify("READY=1")


def notify(message: str) -> bool:
    """Send sd_notify lines; False if no supervisor listens. Waits while its queue is full."""
    return bool(_address) and _send(message.encode(errors="replace"), wait=True)


class task:
    """Name the work in hand. With a `timeout`, it has that many seconds, whatever beats arrive."""

    __slots__ = ("_entries", "_name", "_usec")

    def __init__(self, name: object, timeout: float | None = None) -> None:
        if timeout is not None and not 0 < timeout < 1e9:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self._name = str(name)[:_NAME_LIMIT].replace("\n", " ").replace("\0", " ")
        self._usec = 0 if timeout is None else int(timeout * 1e6) + 1
        self._entries: list[int] = []

    def __enter__(self) -> task:
        number = next(_task_numbers)
        self._entries.append(number)
        if _query_address:
            notify(f"X_SV_TASK={number} {self._usec} {self._name}")
        elif _address:
            notify(f"STATUS={self._name}\nWATCHDOG=1")
            if self._usec:  # apart, as systemd lets a beat in the same message cancel it
                notify(f"EXTEND_TIMEOUT_USEC={self._usec}")
        return self

    def __exit__(self, *_: object) -> None:
        number = self._entries.pop()
        notify(f"X_SV_TASK_END={number}" if _query_address else "STATUS=\nWATCHDOG=1")


def stacks() -> str:
    """Every thread's stack and every asyncio task's await chain, innermost call last."""
    return "".join(_stack_sections())


def _send_beat() -> None:
    global _next_beat
    # Timed before the send, so that no skipped beat is later than the sent one plus the pace.
    now = monotonic()
    if _send(b"WATCHDOG=1", wait=False):
        _next_beat = now + _pace


def _send(message: bytes, *, wait: bool) -> bool:
    """False if the message neither arrived nor found earlier ones still unread."""
    import socket

    if not _reporters:
        _start_reporter()
    flags = socket.MSG_NOSIGNAL | (0 if wait else socket.MSG_DONTWAIT)
    for _ in range(2):  # the program may have closed our descriptor, or the daemon its end
        try:
            (_connections.get("notify") or _connect()).send(message, flags)
            return True
        except BlockingIOError:
            return True
        except OSError as error:
            broken = _connections.pop("notify", None)
            if broken and error.errno in (9, 88):  # EBADF, ENOTSOCK: the number is not ours now
                broken.detach()
    return False


def _connect() -> socket:
    import socket

    sender = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        sender.settimeout(None)  # whatever setdefaulttimeout() says
        sender.connect("\0" + _address[1:] if _address[0] == "@" else _address)
    except OSError:
        sender.close()
        raise
    _connections["notify"] = sender
    return sender


def _start_reporter() -> None:
    claim = object()
    if _reporters.setdefault(os.getpid(), claim) is not claim or not _query_address:
        return
    import faulthandler
    import signal
    import socket

    dump_signal = signal.SIGRTMAX - 2
    # The thread inherits this mask, so it never takes a signal that was meant for the program.
    mask = signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {dump_signal})
    try:
        line = _connections["stacks"] = socket.socket(socket.AF_UNIX)
        line.settimeout(None)
        # For when C code holds the GIL. The daemon uses it only on a process it is about to kill.
        faulthandler.register(dump_signal, line.fileno())
        greeted = _thread.allocate_lock()
        greeted.acquire()
        _thread.start_new_thread(_report_stacks, (line, dump_signal, greeted))
        # The caller's next step may take the GIL for good.
        greeted.acquire(timeout=0.05)
    except (OSError, RuntimeError):
        pass  # out of descriptors or threads: beats matter more than stacks
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _report_stacks(line: socket, dump_signal: int, greeted: _thread.LockType) -> None:
    import socket

    _reporter_threads.add(_thread.get_ident())
    hello = f"stacks {os.path.basename(_address)} {_thread.get_native_id()} {dump_signal}\n"
    try:
        try:
            line.connect(_query_address)
            line.sendall(hello.encode(), socket.MSG_NOSIGNAL)
        finally:
            greeted.release()
        while line.recv(1):
            for section in _stack_sections():
                line.sendall(section.encode(errors="backslashreplace"), socket.MSG_NOSIGNAL)
            line.sendall(b"\0", socket.MSG_NOSIGNAL)
    except OSError:
        pass  # the daemon is gone


def _stack_sections() -> Iterator[str]:
    """Threads first and in one piece: they should arrive even if the tasks take too long."""
    threading = sys.modules.get("threading")
    # Not enumerate(): its lock may be the one that is stuck.
    threads = dict(getattr(threading, "_active", {}))
    sections = []
    for ident, frame in sorted(sys._current_frames().items(), reverse=True):
        if ident not in _reporter_threads:
            thread = threads.get(ident)
            name = thread.name if thread else "MainThread" if ident == _main_thread else ident
            tid = thread.native_id if thread else os.getpid() if ident == _main_thread else 0
            sections.append(_section(f"Thread {name} (tid {tid})", _callers(frame)))
    yield "".join(sections)

    tasks = sys.modules.get("asyncio.tasks")
    if tasks:
        yield "".join(
            _section(f"Task {each.get_name()}", _awaited(each.get_coro()))
            for each in _async_tasks(tasks)[:_ASYNC_TASK_LIMIT]
        )


def _async_tasks(tasks: Any) -> list[Any]:
    """The unfinished tasks of every loop; all_tasks() must be told which loop to look at."""
    import gc

    known = getattr(tasks, "_scheduled_tasks", None) or getattr(tasks, "_all_tasks", None)
    if known is not None and sys.version_info < (3, 14):
        found = [reference() for reference in known.data.copy()]
    else:
        found = [each for each in gc.get_objects() if issubclass(type(each), tasks.Task)]
    return [each for each in found if each is not None and not each.done()]


def _callers(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _awaited(awaitable: Any) -> list[FrameType]:
    import gc

    frames = []
    while awaitable is not None:
        if type(awaitable).__name__ in ("async_generator_asend", "coroutine_wrapper"):
            awaitable = gc.get_referents(awaitable)[0]  # these hide what they drive
        for frame_name, next_name in (
            ("cr_frame", "cr_await"),
            ("ag_frame", "ag_await"),
            ("gi_frame", "gi_yieldfrom"),
        ):
            if frame := getattr(awaitable, frame_name, None):
                frames.append(frame)
                awaitable = getattr(awaitable, next_name)
                break
        else:
            break
    return frames


def _section(title: str, frames: list[FrameType]) -> str:
    lines = [
        f'  File "{frame.f_code.co_filename}", line {frame.f_lineno}, in {frame.f_code.co_name}\n'
        for frame in frames[-_FRAME_LIMIT:]
    ]
    return f"{title}:\n{''.join(lines)}\n"


def _after_fork() -> None:
    """The thread is not inherited. The child's first message starts its own."""
    global _main_thread, _next_beat
    _main_thread = _thread.get_ident()
    _next_beat = 0.0
    _reporters.clear()
    _reporter_threads.clear()
    if line := _connections.pop("stacks", None):
        line.close()


_main_thread = _thread.get_ident()
if _address:
    os.register_at_fork(after_in_child=_after_fork)
    _start_reporter()
