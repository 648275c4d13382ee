"""Queues between the loop and the threads that write output: one for each stream or folder."""

import asyncio
import os
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Protocol

from supervisord_lite.system.sinks import MAX_LINE, Inherited, LogFile, Sink
from supervisord_lite.system.threads import Pool, must_succeed

READER_PATIENCE = 2.0
_MOST_FILE_LANES = 16
_BATCH = 1 << 20
# What may pile up from writers that cannot be held back: for a reader that has stopped, and in all.
_STUCK_LIMIT, _LIMIT = 16 << 20, 256 << 20
_WRITER_LIMIT = MAX_LINE + (2 << 20)
_ENTRY_COST = 100
_STDOUT = ("/dev/stdout", "/dev/fd/1", "/proc/self/fd/1")
_STDERR = ("/dev/stderr", "/dev/fd/2", "/proc/self/fd/2")


class Writer(Protocol):
    pending: int

    def written(self) -> None: ...
    def lost(self, data: bytes, why: str) -> None: ...


Entry = tuple[Sink, Writer, bytes]
Loss = tuple[Writer, bytes, str]


class Lane:
    def __init__(self, thread: Pool, stream: Inherited | None = None) -> None:
        self._thread = thread
        self.has_reader = bool(stream and stream.has_reader)
        self._stream = stream
        self.capacity = 128 << 10 if self.has_reader else 2 << 20
        self.pending = 0
        self._batch: list[Entry] = []
        self._batch_size = 0
        self._finished = 0
        self._progress: object = None
        self._progress_at = 0.0

    def put(self, sink: Sink, writer: Writer, data: bytes, *, polite: bool = False) -> None:
        """A polite writer waits while the lane is full, so its data is always taken."""
        if not polite and self.pending > self.capacity:
            stuck = self.is_stuck()
            if writer.pending > _WRITER_LIMIT or self.pending > (_STUCK_LIMIT if stuck else _LIMIT):
                writer.lost(data, "nobody is reading it" if stuck else "it is read too slowly")
                return
        if not self.pending:
            self._progress_at = monotonic()
        cost = len(data) + _ENTRY_COST
        self.pending += cost
        writer.pending += cost
        self._batch.append((sink, writer, data))
        self._batch_size += cost
        if not self._thread.pending or self._batch_size >= min(_BATCH, self.capacity // 16):
            self._submit()

    def takes_last_words(self) -> bool:
        """A run that has ended cannot wait, and has at most a pipe and a line left to give."""
        return self.pending <= self.capacity or (self.pending <= _LIMIT and not self.is_stuck())

    def is_stuck(self) -> bool:
        progress = (self._finished, self._stream and self._stream.progress())
        if progress != self._progress:
            self._progress, self._progress_at = progress, monotonic()
        return self.pending > 0 and monotonic() - self._progress_at > READER_PATIENCE

    def then(self, job: Callable[[], None]) -> None:
        """Runs `job` in the thread, after all that has been put."""
        self._submit()
        self._thread.submit(job, self._job_done)

    def _job_done(self, result: object) -> None:
        self._submit()
        must_succeed(result)

    def _submit(self) -> None:
        if batch := self._batch:
            self._batch, self._batch_size = [], 0
            self._thread.submit(partial(_write, batch), partial(self._written, batch))

    def _written(self, batch: list[Entry], losses: list[Loss] | Exception) -> None:
        self._finished += 1
        self._submit()
        for _, writer, data in batch:
            self.pending -= len(data) + _ENTRY_COST
            writer.pending -= len(data) + _ENTRY_COST
        for writer, data, why in [] if isinstance(losses, Exception) else losses:
            writer.lost(data, why)
        for writer in {writer: None for _, writer, _ in batch}:
            writer.written()
        must_succeed(losses)


def _write(batch: list[Entry]) -> list[Loss]:
    by_sink: dict[Sink, list[Entry]] = {}
    for entry in batch:
        by_sink.setdefault(entry[0], []).append(entry)
    losses: list[Loss] = []
    for sink, entries in by_sink.items():
        before = sink.written
        try:
            sink.write(b"".join([data for _, _, data in entries]))
        except OSError as error:
            where = f"{sink.path}: " if isinstance(sink, LogFile) else ""
            taken = sink.written - before
            for _, writer, data in entries:
                if taken < len(data):
                    losses.append((writer, data[taken:], f"{where}{error.strerror}"))
                taken = max(taken - len(data), 0)
    return losses


class Destination:
    """A sink with its lane. Instances that name the same path share one."""

    __slots__ = ("_unfinished_by", "lane", "sink", "users")

    def __init__(self, sink: Inherited | LogFile, lane: Lane) -> None:
        self.sink = sink
        self.lane = lane
        self.users = 0
        self._unfinished_by: str | None = None

    def put(self, author: str, writer: Writer, data: bytes, *, polite: bool = False) -> None:
        """Raw output may end mid-line, and another author's must not continue that line."""
        if self._unfinished_by not in (None, author):
            data = b"\n" + data
        self._unfinished_by = None if data.endswith(b"\n") else author
        self.lane.put(self.sink, writer, data, polite=polite)


class Destinations:
    def __init__(self) -> None:
        self.stdout = self.stderr = self._inherited(1)
        if not os.path.sameopenfile(1, 2):
            self.stderr = self._inherited(2)
        self._files: dict[str, Destination] = {}
        self._folders: dict[str, Lane] = {}
        self._file_lanes = [Lane(Pool("files"))]

    def acquire(self, path: str | None, max_size: int, backups: int) -> Destination:
        if path is None or path in _STDOUT:
            return self.stdout
        if path in _STDERR:
            return self.stderr
        if path not in self._files:
            self._files[path] = Destination(LogFile(path), self._lane_for(os.path.dirname(path)))
        destination = self._files[path]
        assert isinstance(destination.sink, LogFile)
        destination.sink.max_size, destination.sink.backups = max_size, backups
        destination.users += 1
        return destination

    def release(self, destination: Destination) -> None:
        if isinstance(sink := destination.sink, LogFile):
            destination.users -= 1
            if not destination.users:
                del self._files[sink.path]
                destination.lane.then(sink.close)

    async def flush(self, until: float) -> None:
        """Waits for those readers that are still reading, at most to that monotonic time."""
        lanes = [self.stdout.lane, self.stderr.lane, *self._file_lanes]
        while monotonic() < until and any(lane.pending and not lane.is_stuck() for lane in lanes):
            await asyncio.sleep(0.002)

    def _inherited(self, descriptor: int) -> Destination:
        sink = Inherited(descriptor)
        return Destination(sink, Lane(Pool("output"), sink))

    def _lane_for(self, folder: str) -> Lane:
        """Folders may be on different disks, and one that hangs should not hold up the others."""
        if folder not in self._folders:
            if 0 < len(self._folders) < _MOST_FILE_LANES:
                try:
                    self._file_lanes.append(Lane(Pool("files")))
                except RuntimeError:
                    return self._file_lanes[0]
            self._folders[folder] = self._file_lanes[len(self._folders) % len(self._file_lanes)]
        return self._folders[folder]
