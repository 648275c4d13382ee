"""Where output ends up. Writing may block, so it is done only by a lane's thread."""

import contextlib
import fcntl
import os
import select
import stat
import sys
import termios
from itertools import pairwise
from typing import Protocol

from supervisord_lite.system import descriptors, paths

MAX_LINE = 8 << 20
# Larger writes were measured to cost the kernel more for each byte, and less evenly.
_FILE_PIECE = 64 << 10


class Sink(Protocol):
    # Bytes taken so far, which tells how much of a failed write got through.
    written: int

    def write(self, data: bytes) -> None: ...


def queued_bytes(descriptor: int, request: int = termios.FIONREAD) -> int:
    try:
        return int.from_bytes(fcntl.ioctl(descriptor, request, bytes(4)), sys.byteorder)
    except OSError:
        return 0


class Inherited:
    """Our stdout or stderr. It is shared with others, so it is never reopened or reconfigured."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        found = os.fstat(descriptor)
        self._is_pipe = stat.S_ISFIFO(found.st_mode)
        self.is_terminal = os.isatty(descriptor)
        self.is_journal = os.environ.get("JOURNAL_STREAM") == f"{found.st_dev}:{found.st_ino}"
        self.has_reader = self._is_pipe or self.is_terminal or stat.S_ISSOCK(found.st_mode)
        self.written = 0

    def write(self, data: bytes) -> None:
        # In small pieces, so that a slow reader can be told from one that has stopped.
        piece = select.PIPE_BUF if self.has_reader else len(data)
        rest = memoryview(data)
        while rest:
            try:
                count = os.write(self._descriptor, rest[:piece])
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            else:
                rest = rest[count:]
                self.written += count

    def progress(self) -> tuple[int, int]:
        """Changes whenever the reader takes anything."""
        request = termios.FIONREAD if self._is_pipe else termios.TIOCOUTQ
        return self.written, queued_bytes(self._descriptor, request) if self.has_reader else 0


class LogFile:
    """Rotated between lines, and made again if it is deleted or moved away."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.max_size = 0
        self.backups = 0
        self.written = 0
        self._keep_open = True
        self._descriptor: int | None = None
        self._opened: os.stat_result | None = None
        self._mid_line = False
        self._torn = False

    def write(self, data: bytes) -> None:
        size = self._open()
        try:
            if self._torn:
                size += self._append(memoryview(b"\n"))
                self.written -= 1  # ours, not the writer's
            start = 0
            while start < len(data):
                end = self._fitting(data, start, size)
                if end == start:
                    size = self._rotate()
                else:
                    size += self._append(memoryview(data)[start:end])
                    start = end
            self._torn = False
        except OSError:
            self._torn = self._mid_line
            raise
        finally:
            if not self._keep_open:
                self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def _fitting(self, data: bytes, start: int, size: int) -> int:
        """Where the part of `data` that belongs in the present file ends."""
        room = self.max_size - size
        assert self._opened
        if not self.max_size or len(data) - start <= room or not stat.S_ISREG(self._opened.st_mode):
            return len(data)
        if room > 0 and (newline := data.rfind(b"\n", start, start + room)) >= 0:
            return newline + 1
        if size and not (self._mid_line and room > -MAX_LINE):
            return start
        return data.find(b"\n", start) + 1 or len(data)

    def _append(self, data: memoryview) -> int:
        assert self._descriptor is not None
        done = 0
        while done < len(data):
            count = os.write(self._descriptor, data[done : done + _FILE_PIECE])
            done += count
            self.written += count
            self._mid_line = data[done - 1] != ord("\n")
        return done

    def _open(self) -> int:
        """The file's size."""
        if self._descriptor is not None and self._opened:
            with contextlib.suppress(OSError):
                if os.path.samestat(on_disk := os.stat(self.path), self._opened):
                    return on_disk.st_size
        self.close()
        with paths.reach(self.path, make_folders=0o755) as place:
            # A set-group-id folder is how an operator lets a log shipper in.
            mode = 0o640 if os.fstat(place.folder).st_mode & stat.S_ISGID else 0o600
            self._descriptor = place.open(os.O_WRONLY | os.O_APPEND | os.O_CREAT, mode)
        self._keep_open = not descriptors.is_scarce(self._descriptor)
        self._opened = os.fstat(self._descriptor)
        # A planted FIFO must not be able to block the lane.
        os.set_blocking(self._descriptor, not stat.S_ISFIFO(self._opened.st_mode))
        return self._opened.st_size

    def _rotate(self) -> int:
        with paths.reach(self.path) as place:
            place.check_folder()  # the path may have been swapped since it was opened
            names = [place.name, *(f"{place.name}.{n + 1}" for n in range(self.backups))]
            with contextlib.suppress(FileNotFoundError):
                os.unlink(names[-1], dir_fd=place.folder)
            for newer, older in reversed(list(pairwise(names))):
                with contextlib.suppress(FileNotFoundError):
                    os.rename(newer, older, src_dir_fd=place.folder, dst_dir_fd=place.folder)
        self._mid_line = False
        return self._open()
