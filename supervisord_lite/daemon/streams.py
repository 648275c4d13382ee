"""The control commands that replay what is recent and may then follow: `logs` and `events`."""

import heapq
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import TypeVar

from supervisord_lite.daemon.control import Answer, Client, Handler, Request
from supervisord_lite.daemon.events import Event
from supervisord_lite.daemon.supervisor import Supervisor
from supervisord_lite.errors import UsageError
from supervisord_lite.policy.instance import Instance
from supervisord_lite.system.output import RECENT_SIZE, Chunk, InstanceOutput

T = TypeVar("T")
MAX_LOG_LINES = 100_000


class Streams:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.handlers: dict[str, Handler] = {"logs": self._logs, "events": self._events}

    async def _logs(self, request: Request, client: Client) -> Answer:
        if (request.count or 0) > MAX_LOG_LINES:
            raise UsageError(f"at most {MAX_LOG_LINES} lines can be asked for")
        slots, targets = self._supervisor.slots, request.targets or ["all"]
        chosen = self._supervisor.fleet.select(targets)
        outputs = [slots[each.name].output for each in chosen if each.name in slots]
        recent, cut_short = _last_lines(outputs, request.count or 0)
        is_wanted = self._matcher(targets)

        def follow(name: str, chunk: Chunk) -> None:
            if is_wanted(name):
                client.offer(partial(_log_item, name, chunk))

        def items() -> Iterator[Answer]:
            yield from (_log_item(name, chunk) for name, chunk in recent)
            if cut_short:
                files = {each.name: each.route and each.route.stdout for each in cut_short}
                yield {"cut_short": files, "kept": RECENT_SIZE}

        return await _stream(request, client, items(), self._supervisor.outputs.followers, follow)

    async def _events(self, request: Request, client: Client) -> Answer:
        def follow(event: Event) -> None:
            client.offer(lambda: event)

        bus = self._supervisor.bus
        recent = reversed(list(reversed(bus.recent))[: request.count])
        return await _stream(request, client, recent, bus.subscribers, follow)

    def _matcher(self, targets: list[str]) -> Callable[[str], bool]:
        """Also for instances that a scale or a reload adds later."""
        fleet = self._supervisor.fleet
        verdicts: dict[str, bool] = {}

        def select(targets: list[str]) -> list[Instance]:
            try:
                return fleet.select(targets)
            except UsageError:  # a reload has removed one of them
                half = len(targets) // 2
                return select(targets[:half]) + select(targets[half:]) if half else []

        def is_wanted(name: str) -> bool:
            if name not in verdicts:
                everyone = [instance.name for instance in fleet.instances()]
                verdicts.update(dict.fromkeys([*everyone, name], False))
                verdicts.update((each.name, True) for each in select(targets))
            return verdicts[name]

        return is_wanted


async def _stream(
    request: Request, client: Client, recent: Iterator[Answer], followers: list[T], follow: T
) -> Answer:
    """Subscribes before its first wait, so that nothing falls between the past and the future."""
    if not request.follow:
        await client.replay(recent)
        return {}
    followers.append(follow)
    try:
        await client.replay(recent)
        await client.hang_up()
    finally:
        followers.remove(follow)
    return {}


def _last_lines(
    outputs: list[InstanceOutput], count: int
) -> tuple[list[tuple[str, Chunk]], list[InstanceOutput]]:
    """Oldest first; and the outputs whose forgotten lines might have been among them."""
    newest_first = heapq.merge(
        *(zip(repeat(output), reversed(output.recent)) for output in outputs if output.recent),
        key=lambda each: -each[1].time,
    )
    found, cut_short = [], []
    for output, chunk in newest_first:
        if count <= 0:
            break
        count -= chunk.lines.count(b"\n")
        if count > 0 and output.has_forgotten and chunk is next(iter(output.recent)):
            cut_short.append(output)
        if count < 0:
            chunk = chunk._replace(lines=chunk.lines.split(b"\n", -count)[-1])
        found.append((output.name, chunk))
    return found[::-1], cut_short


def _log_item(name: str, chunk: Chunk) -> Answer:
    lines = chunk.lines.decode(errors="backslashreplace")
    return {"instance": name, "time": chunk.time, "lines": lines}
