"""A process's offer to report its own stacks, over its connection to the query socket."""

import asyncio
import contextlib
import signal
import socket
from collections.abc import Callable
from time import monotonic

from supervisord_lite.system import procfs

_MOST_TEXT = 512 << 10
# Long enough for a thread that only has to queue for the GIL.
_GENTLE_TIME = 0.1
# faulthandler marks no end, and writes a few bytes at a time.
_DUMP_QUIET_TIME = 0.003


class Reporter:
    def __init__(
        self,
        line: socket.socket,
        pid: int,
        dump: tuple[int, int] | None,
        on_close: Callable[[], object],
    ) -> None:
        """`dump` is the thread and the signal that make faulthandler write to `line`."""
        self._line, self.pid, self._dump, self._on_close = line, pid, dump, on_close
        self.threads: list[int] = []  # as they were at a forced dump
        self._text = b""
        self._answer = ""
        self._asked_at: float | None = None
        self._heard: asyncio.Event | None = None
        asyncio.get_running_loop().add_reader(line, self._read)

    def ask(self) -> None:
        if self._asked_at is None:
            self._asked_at, self._text = monotonic(), b""
            with contextlib.suppress(OSError):
                self._line.send(b"?")

    def ask_afresh(self) -> None:
        """Forgets the answer to an earlier question, which may be from another hang."""
        self._answer = ""
        self.ask()

    async def stacks(self, until: float, *, doomed: bool) -> str:
        """Empty if it has not answered by that monotonic time."""
        self.ask()
        if doomed and self._dump and not self._answer:
            await self._answered_by(min(until, (self._asked_at or 0) + _GENTLE_TIME))
            if self._asked_at is not None and not self._text:
                await self._force_dump(*self._dump, until)
                # A loop that sits in select() is not holding the GIL, and has tasks to tell of.
                if b"selectors.py" not in self._text:
                    until = 0
        await self._answered_by(until)
        return self._answer or self._text.decode(errors="replace")

    def close(self) -> None:
        if self._line.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._line)
            self._line.close()
            self._asked_at = None
            self._on_close()
        if self._heard:
            self._heard.set()

    async def _force_dump(self, thread: int, number: int, until: float) -> None:
        if signal.SIGRTMIN <= number <= signal.SIGRTMAX and self._line.fileno() >= 0:
            # kill() prefers the thread that it names, so the stuck one's system call goes on.
            with contextlib.suppress(OSError):
                self.threads = procfs.entries(f"/proc/{self.pid}/task")
            procfs.send(thread if thread in self.threads else self.pid, number)
            while await self._hear(until):
                while await self._hear(min(until, monotonic() + _DUMP_QUIET_TIME)):
                    pass
                if not self._is_running(thread):
                    break

    def _is_running(self, thread: int) -> bool:
        """A silence in the dump is not its end if the writer has only lost the CPU."""
        state = procfs.read(f"/proc/{self.pid}/task/{thread}/stat").rpartition(b") ")[2]
        return state.startswith(b"R") and not self._text.endswith(b" in <module>\n")

    async def _answered_by(self, until: float) -> None:
        while await self._hear(until):
            pass

    async def _hear(self, until: float) -> bool:
        """Whether more arrived in time, of an answer that is still open."""
        if self._asked_at is None:
            return False
        heard = self._heard = self._heard or asyncio.Event()
        size = len(self._text)
        timer = asyncio.get_running_loop().call_at(until, heard.set)
        await heard.wait()
        timer.cancel()
        self._heard = None
        return len(self._text) > size and monotonic() < until

    def _read(self) -> None:
        try:
            data = self._line.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.close()
            return
        more, end, _ = data.partition(b"\0")
        self._text = (self._text + more)[:_MOST_TEXT]
        if end:
            self._answer, self._asked_at, self._text = (
                self._text.decode(errors="replace"),
                None,
                b"",
            )
        if self._heard:
            self._heard.set()
