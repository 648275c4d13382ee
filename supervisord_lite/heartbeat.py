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

import _socket  # `socket` is slow to import, and gevent makes it wait where we must not
import _thread
import gc
import os
import sys
from itertools import count
from time import monotonic

TYPE_CHECKING = False  # importing `typing` would cost more than all the rest
if TYPE_CHECKING:
    from collections.abc import Iterator
    from types import FrameType
    from typing import Any

__all__ = ["beat", "notify", "ready", "stacks", "task"]

_NAME_LIMIT = 500
_FRAME_LIMIT = 100
_ASYNC_TASK_LIMIT = 1000
_ALIKE_TASK_LIMIT = 20  # so that a crowd of idle connections cannot push out the one stuck task
_HIDING_AWAITABLES = (
    "anext_awaitable",
    "async_generator_asend",
    "async_generator_athrow",
    "coroutine_wrapper",
)
_OWN_THREAD_MODULES = ("supervisord_lite.worker.", "supervisord_lite.jobs.timer")
_SO_COOKIE = 57

_address = os.environ.get("NOTIFY_SOCKET", "")
_query_address = os.environ.get("SV_QUERY_SOCKET", "") if _address else ""
_pipe_path = os.environ.get("SV_NOTIFY_PIPE", "")
_next_beat = 0.0 if _address else float("inf")
_connections: dict[str, _Connection] = {}
_reporters: dict[int, object] = {}  # pid -> the claim of the call that started its thread
_task_numbers = count(id(_reporters))  # apart from those of a second copy of this file
_timed_tasks: dict[int, tuple[float, tuple[int, int]]] = {}  # number -> deadline, _runner()
_last_runner = (0, 0)


def beat() -> None:
    """Say that the work loop has turned. Never blocks and never raises."""
    if monotonic() >= _next_beat:
        _send_beat()


def ready() -> None:
    """Say that start-up is over."""
    notify("READY=1")


def notify(message: str) -> bool:
    """Send sd_notify lines; False if no supervisor listens. Waits while its queue is full."""
    global _next_beat, _pace
    if not _address:
        return False
    if usec := f"\n{message}".partition("\nWATCHDOG_USEC=")[2]:
        _next_beat, _pace = 0.0, _pace_for(usec.partition("\n")[0])
    return _send(message.encode(errors="replace"), 0)


class task:
    """Name the work in hand. With a `timeout`, it has that many seconds, whatever beats arrive."""

    __slots__ = ("_entries", "_name", "_usec")

    def __init__(self, name: object, timeout: float | None = None) -> None:
        if timeout is not None and not 0 < timeout < 1e9:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self._name = _one_line(name)
        self._usec = 0 if timeout is None else round(timeout * 1e6) or 1
        self._entries: dict[int, int] = {}  # task number -> the frame whose `with` opened it

    def __enter__(self) -> task:
        global _last_runner
        number = next(_task_numbers)
        runner = _last_runner = _runner()
        if self._usec:
            _timed_tasks[number] = (monotonic() + self._usec / 1e6, runner)
        self._entries[number] = id(sys._getframe(1))
        if _query_address:
            notify(f"X_SV_TASK={number} {self._usec} {self._name}")
        elif _address:
            notify(f"STATUS={self._name}\nWATCHDOG=1")
            _extend_for_systemd(0)
        return self

    def __exit__(self, *_: object) -> None:
        # Threads and coroutines may share one object, and each must close its own entry.
        caller = id(sys._getframe(1))
        entries = self._entries.copy()
        number = max(entries, key=lambda each: (entries[each] == caller, each))
        self._entries.pop(number, None)
        _timed_tasks.pop(number, None)
        if _query_address:
            notify(f"X_SV_TASK_END={number}")
        elif _address:
            notify("STATUS=\nWATCHDOG=1")
            _extend_for_systemd(0)


def stacks() -> str:
    """Every thread's stack and every asyncio task's await chain, innermost call last."""
    return "".join(_stack_sections())


class _Connection(_socket.socket):
    """A socket that notices when the program has closed it, and perhaps reused its number."""

    def __init__(self, kind: int) -> None:
        self._cookie: object = None
        super().__init__(_socket.AF_UNIX, kind)
        self.settimeout(None)  # whatever setdefaulttimeout() says
        self._cookie = self._identify()

    def is_ours(self) -> bool:
        return self._identify() == self._cookie

    def __del__(self) -> None:
        (self.close if self.is_ours() else self.detach)()

    def _identify(self, level: int = _socket.SOL_SOCKET, option: int = _SO_COOKIE) -> object:
        try:
            return self.getsockopt(level, option, 8)  # unlike fstat(), this keeps the GIL
        except OSError as error:
            return error.errno


def _pace_for(usec: str) -> float:
    """One beat per 1% of the timeout is sent. The daemon allows that 1%, so skipping is safe."""
    return float(usec) / 1e8 if usec.isdecimal() else 0.01


def _one_line(name: object) -> str:
    return str(name)[:_NAME_LIMIT].replace("\n", " ").replace("\0", " ")


def _runner() -> tuple[int, int]:
    """The calling thread, and the id() of its asyncio task or greenlet."""
    try:
        current = sys.modules["greenlet"].getcurrent() if "gevent" in sys.modules else None
        if (asyncio := sys.modules.get("asyncio")) and asyncio._get_running_loop():
            current = asyncio.current_task()
    except (AttributeError, KeyError):  # half imported
        current = None
    return _native("get_ident")(), id(current)


def _send_beat() -> None:
    global _last_runner, _next_beat
    _last_runner = _runner()
    # Timed before the send, so that no skipped beat is later than the sent one plus the pace.
    now = monotonic()
    if _send(b"WATCHDOG=1", _socket.MSG_DONTWAIT) or _beat_through_pipe():
        _next_beat = now + _pace
        _extend_for_systemd(_socket.MSG_DONTWAIT)


def _beat_through_pipe() -> bool:
    """For when the socket's short queue is full, perhaps of messages that are not beats."""
    try:
        pipe = os.open(_pipe_path, os.O_RDWR | os.O_NONBLOCK)  # also a reader, so no SIGPIPE
        try:
            os.write(pipe, b"WATCHDOG=1\n")
        finally:
            os.close(pipe)
    except OSError as error:
        return isinstance(error, BlockingIOError)  # thousands of beats are waiting
    return True


def _extend_for_systemd(flags: int) -> None:
    """systemd knows no tasks, and each beat cancels the time that was asked for one."""
    left = max(_timed_tasks.copy().values(), default=(0,))[0] - monotonic()
    if left > 0 and not _query_address:
        _send(b"EXTEND_TIMEOUT_USEC=%d" % (left * 1e6), flags)


def _send(message: bytes, flags: int) -> bool:
    for _ in range(2):  # once more if the supervisor has made its socket anew
        try:
            _sender().send(message, flags | _socket.MSG_NOSIGNAL)
            return True
        except BlockingIOError:
            break
        except OSError as error:
            if error.errno is None:
                raise  # not ours: a signal handler raised it, such as a TimeoutError on SIGALRM
            _connections.pop("notify", None)
    return False


def _sender() -> _Connection:
    sender = _connections.get("notify")
    if not (sender and sender.is_ours()):
        if (line := _connections.get("stacks")) and not line.is_ours():
            _forget_reporter()
        sender = _Connection(_socket.SOCK_DGRAM)
        sender.connect("\0" + _address[1:] if _address[0] == "@" else _address)
        _connections["notify"] = sender
    if _query_address and not _reporters:
        _start_reporter()
    return sender


def _native(name: str) -> Any:
    """A function of `_thread` that works on real threads, even after gevent has patched it."""
    original = getattr(sys.modules.get("gevent.monkey"), "get_original", None)
    return original("_thread", name) if original else getattr(_thread, name)


def _start_reporter() -> None:
    claim = object()
    if _reporters.setdefault(os.getpid(), claim) is not claim or sys.is_finalizing():
        return
    import faulthandler
    import signal

    dump_signal = signal.SIGRTMAX - 2
    # The thread inherits this mask, so it never takes a signal that was meant for the program.
    mask = signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {dump_signal})
    try:
        line = _connections["stacks"] = _Connection(_socket.SOCK_STREAM)
        # For when C code holds the GIL. The daemon uses it only on a process it is about to kill.
        faulthandler.register(dump_signal, line.fileno())
        greeted = _native("allocate_lock")()
        greeted.acquire()
        _native("start_new_thread")(_report_stacks, (line, dump_signal, greeted))
        # The caller's next step may take the GIL for good.
        greeted.acquire(timeout=0.05)
    except (OSError, RuntimeError):
        pass  # out of descriptors or threads: beats matter more than stacks
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _forget_reporter() -> None:
    """The next message starts a new one."""
    _reporters.clear()
    if line := _connections.pop("stacks", None):
        line.__del__()


def _report_stacks(line: _Connection, dump_signal: int, greeted: _thread.LockType) -> None:
    hello = f"stacks {os.path.basename(_address)} {_thread.get_native_id()} {dump_signal}\n"
    try:
        try:
            line.connect(_query_address)
            line.sendall(hello.encode(), _socket.MSG_NOSIGNAL)
        finally:
            greeted.release()
        while line.recv(1) and line.is_ours():
            try:
                for section in _stack_sections():
                    line.sendall(section.encode(errors="backslashreplace"), _socket.MSG_NOSIGNAL)
            except Exception:
                pass  # an odd object must not cost the threads already sent, or the next answer
            line.sendall(b"\0", _socket.MSG_NOSIGNAL)
    except OSError:
        pass  # the daemon is gone


def _stack_sections() -> Iterator[str]:
    """Threads first and in one piece: they should arrive even if the tasks take too long."""
    # Not enumerate(): its lock may be the one that is stuck.
    threads = dict(getattr(sys.modules.get("threading"), "_active", {}))
    # Whose deadline comes first: the daemon's reading starts from the stack with this mark.
    _, (due_thread, due_task) = min(_timed_tasks.copy().values(), default=(0, _last_runner))
    sections: list[str] = []
    for ident, frame in sys._current_frames().items():
        frames = _callers(frame)
        if not _is_our_thread(frames):
            thread = threads.get(ident)
            name = thread.name if thread else "MainThread" if ident == _main_thread else ident
            tid = thread.native_id if thread else os.getpid() if ident == _main_thread else 0
            section = _section(f"Thread {_one_line(name)} (tid {tid})", frames, ident == due_thread)
            sections.insert(0 if ident == _main_thread else len(sections), section)
    yield "".join(sections)

    sections = []
    alike: dict[object, int] = {}
    for each, name, frames in _suspended():
        place = tuple([(frame.f_code, frame.f_lasti) for frame in frames])
        alike[place] = alike.get(place, 0) + 1
        due = id(each) == due_task
        if due or (alike[place] <= _ALIKE_TASK_LIMIT and len(sections) < _ASYNC_TASK_LIMIT):
            sections.append(_section(f"Task {_one_line(name)}", frames, due))
    if sections:
        yield "".join(sections)


def _is_our_thread(frames: list[FrameType]) -> bool:
    """The reporter, or a thread of the worker toolkit that runs none of the program's code."""
    modules = {str(frame.f_globals.get("__name__")) for frame in frames} - {"threading", __name__}
    toolkit = modules and all(name.startswith(_OWN_THREAD_MODULES) for name in modules)
    return bool(toolkit) or frames[0].f_code.co_name == "_report_stacks"


def _suspended() -> Iterator[tuple[object, str, list[FrameType]]]:
    """The unfinished tasks of every loop; all_tasks() must be told which loop to look at."""
    if tasks := sys.modules.get("asyncio.tasks"):
        known = getattr(tasks, "_scheduled_tasks", getattr(tasks, "_all_tasks", None))
        if known is not None and sys.version_info < (3, 14):
            found = [reference() for reference in known.data.copy()]
        else:
            found = _instances(tasks.Task)
        for each in found:
            if each is not None and not each.done():
                yield each, each.get_name(), _await_chain(each)
    if "gevent" in sys.modules:
        for each in _instances(sys.modules["greenlet"].greenlet):
            if frame := each.gr_frame:
                yield each, getattr(each, "name", "greenlet"), _callers(frame)


def _instances(kind: type) -> list[Any]:
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def _callers(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _await_chain(waiter: Any) -> list[FrameType]:
    """Goes on into the task that a task waits for, as under gather() or wait_for()."""
    frames: list[FrameType] = []
    while hasattr(waiter, "get_coro") and len(frames) < _FRAME_LIMIT:
        if not (own := _awaited(waiter.get_coro())):
            break
        frames += own
        future = getattr(waiter, "_fut_waiter", None)
        awaited: list[Any] = [future, *getattr(future, "_children", ())]
        if own[-1].f_globals.get("__name__") in ("asyncio.tasks", "asyncio.taskgroups"):
            names = own[-1].f_locals
            awaited += [names.get("fut"), *names.get("fs", ())]
            awaited += getattr(names.get("self"), "_tasks", ())
        waiter = next((w for w in awaited if hasattr(w, "get_coro") and not w.done()), None)
    return frames


def _awaited(awaitable: Any) -> list[FrameType]:
    frames = []
    while awaitable is not None:
        if type(awaitable).__name__ in _HIDING_AWAITABLES:
            awaitable = gc.get_referents(awaitable)[0]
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


def _section(title: str, frames: list[FrameType], due: bool) -> str:
    lines = [
        f'  File "{frame.f_code.co_filename}", line {frame.f_lineno}, in {frame.f_code.co_name}\n'
        for frame in frames[-_FRAME_LIMIT:]
    ]
    return f"{title}{' [work loop]' if due else ''}:\n{''.join(lines)}\n"


def _after_fork() -> None:
    global _main_thread, _next_beat
    _main_thread = _native("get_ident")()
    _next_beat = 0.0
    _timed_tasks.clear()
    _forget_reporter()  # threads are not inherited


_pace = _pace_for(os.environ.get("WATCHDOG_USEC", ""))
_main_thread = _native("get_ident")()
if _address:
    os.register_at_fork(after_in_child=_after_fork)
    try:  # noqa: SIM105 (contextlib is slow to import)
        _sender()  # now, while the program still has descriptors and rights to spare
    except OSError:
        pass
