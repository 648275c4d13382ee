"""The control commands that only report."""

import asyncio
import contextlib
import heapq
from collections.abc import Callable, Iterator
from functools import partial

import msgspec

from supervisord_lite.daemon import reading, status
from supervisord_lite.daemon.control import Answer, Client, Handler, Request
from supervisord_lite.daemon.events import Event
from supervisord_lite.daemon.examination import Examination
from supervisord_lite.daemon.supervisor import Supervisor
from supervisord_lite.errors import UsageError
from supervisord_lite.policy.instance import Instance
from supervisord_lite.system.incident_files import choose
from supervisord_lite.system.output import Chunk

MAX_LOG_LINES = 100_000
_STACK_TIME = 1.0
_STACKS_AT_ONCE = 50


class Reports:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self.handlers: dict[str, Handler] = {
            "status": self._status,
            "usage": self._usage,
            "names": self._names,
            "jobs-url": self._jobs_url,
            "incidents": self._incidents,
            "stack": self._stack,
            "logs": self._logs,
            "events": self._events,
        }

    def _chosen(self, request: Request) -> list[Instance]:
        fleet = self._supervisor.fleet
        return fleet.select(request.targets) if request.targets else fleet.instances()

    async def _status(self, request: Request, _: Client) -> Answer:
        return {"instances": status.rows(self._supervisor, self._chosen(request))}

    async def _usage(self, _request: Request, _client: Client) -> Answer:
        meter = self._supervisor.meter
        measured = {name: usage._asdict() for name, usage in (await meter.measure()).items()}
        return {"usage": measured, "time": meter.taken_at}

    async def _names(self, _request: Request, _client: Client) -> Answer:
        fleet = self._supervisor.fleet
        tags = {f"@{tag}" for worker in fleet.workers.values() for tag in worker.spec.tags}
        instances = [instance.name for instance in fleet.instances()]
        return {"workers": list(fleet.workers), "instances": instances, "tags": sorted(tags)}

    async def _jobs_url(self, _request: Request, _client: Client) -> Answer:
        return {"url": self._supervisor.config.jobs.url}

    async def _incidents(self, request: Request, client: Client) -> Answer:
        incidents = self._supervisor.incidents
        await self._supervisor.caught_up()
        filed = choose(await incidents.index(), request.targets, self._instances_named)
        async for incident in incidents.load(filed[: request.count]):
            await client.send({"item": incident})
        return {"total": len(filed)}

    def _instances_named(self, target: str) -> list[str]:
        return [instance.name for instance in self._supervisor.fleet.select([target])]

    async def _stack(self, request: Request, client: Client) -> Answer:
        chosen = self._chosen(request)
        for start in range(0, len(chosen), _STACKS_AT_ONCE):
            batch = map(self._live_stack, chosen[start : start + _STACKS_AT_ONCE])
            for item in await asyncio.gather(*batch):
                await client.send({"item": item})
        return {}

    async def _live_stack(self, instance: Instance) -> Answer:
        slot = self._supervisor.slots.get(instance.name)
        found = {"instance": instance.name, "state": instance.phase.state}
        if not (slot and slot.active and slot.active.run.pid):
            return {**found, "reading": None, "stack": "", "processes": []}
        examination = Examination(slot.active)
        await examination.finish(_STACK_TIME, doomed=False)
        await examination.spy_on_silent()
        evidence = examination.evidence
        return {
            **found,
            "reading": reading.read(evidence),
            "stack": evidence.stack_text(),
            "processes": msgspec.to_builtins(evidence.processes),
        }

    async def _logs(self, request: Request, client: Client) -> Answer:
        if (request.count or 0) > MAX_LOG_LINES:
            raise UsageError(f"at most {MAX_LOG_LINES} lines can be asked for")
        slots, followers = self._supervisor.slots, self._supervisor.outputs.followers
        outputs = [slots[each.name].output for each in self._chosen(request) if each.name in slots]
        newest_first = heapq.merge(
            *(
                _labelled(output.name, reversed(output.recent))
                for output in outputs
                if output.recent
            ),
            key=lambda each: -each[1].time,
        )
        # Written before the first await, so that no line falls between these and those followed.
        for name, chunk in reversed(list(_last_lines(newest_first, request.count or 0))):
            client.write({"item": _log_item(name, chunk)})
        if request.follow:
            is_wanted = self._matcher(request)

            def follow(name: str, chunk: Chunk) -> None:
                if is_wanted(name):
                    client.offer(partial(_log_item, name, chunk))

            followers.append(follow)
            try:
                await client.hang_up()
            finally:
                followers.remove(follow)
        return {}

    async def _events(self, request: Request, client: Client) -> Answer:
        bus = self._supervisor.bus
        for event in list(bus.recent)[::-1][: request.count][::-1]:
            client.write({"item": event})
        if request.follow:

            def follow(event: Event) -> None:
                client.offer(lambda: event)

            bus.subscribers.append(follow)
            try:
                await client.hang_up()
            finally:
                bus.subscribers.remove(follow)
        return {}

    def _matcher(self, request: Request) -> Callable[[str], bool]:
        """Also for instances that a scale or a reload adds later."""
        verdicts: dict[str, bool] = {}

        def is_wanted(name: str) -> bool:
            if name not in verdicts:
                everyone = (instance.name for instance in self._supervisor.fleet.instances())
                verdicts.update(dict.fromkeys([*everyone, name], False))
                for target in request.targets or ["all"]:
                    with contextlib.suppress(UsageError):  # a reload has removed it
                        verdicts.update(dict.fromkeys(self._instances_named(target), True))
            return verdicts[name]

        return is_wanted


def _labelled(name: str, chunks: Iterator[Chunk]) -> Iterator[tuple[str, Chunk]]:
    return ((name, chunk) for chunk in chunks)


def _last_lines(chunks: Iterator[tuple[str, Chunk]], count: int) -> Iterator[tuple[str, Chunk]]:
    for name, chunk in chunks:
        if count <= 0:
            return
        lines = chunk.lines.split(b"\n")[-count - 1 :]
        count -= len(lines) - 1
        yield name, chunk._replace(lines=b"\n".join(lines))


def _log_item(name: str, chunk: Chunk) -> Answer:
    return {"instance": name, "time": chunk.time, "lines": chunk.lines.decode(errors="replace")}
