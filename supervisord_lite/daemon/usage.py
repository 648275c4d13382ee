"""CPU and memory of whole process trees, for `max_memory`, `svctl top` and the metrics."""

import asyncio
import contextlib
from time import monotonic
from typing import TYPE_CHECKING

from supervisord_lite.daemon.runs import ActiveRun
from supervisord_lite.policy.machine import Phase

if TYPE_CHECKING:
    from supervisord_lite.daemon.supervisor import Supervisor
    from supervisord_lite.system.facts import Usage

_MEMORY_INTERVAL = 1.0
_LONGEST_MEMORY_INTERVAL = 30.0
# With thousands of processes, sweeps grow apart rather than take more of a core than this.
_MOST_OF_A_CORE = 0.1
_REUSED_FOR = 0.5


class Meter:
    def __init__(self, supervisor: "Supervisor") -> None:
        self._supervisor = supervisor
        self._latest: asyncio.Future[dict[ActiveRun, Usage]] | None = None
        self.taken_at = 0.0
        self._watching: asyncio.Task[None] | None = None

    async def measure(self) -> dict[str, "Usage"]:
        """By instance. Those who ask at about the same time share one sweep."""
        if not self._latest or (self._latest.done() and monotonic() > self.taken_at + _REUSED_FOR):
            self.taken_at = monotonic()
            self._latest = self._sweep(list(self._supervisor.by_token.values()))
        measured = await asyncio.shield(self._latest)
        return {active.instance.name: usage for active, usage in measured.items()}

    def follow_config(self) -> None:
        if self._watching:
            self._watching.cancel()
        limited = any(spec.max_memory for spec in self._supervisor.config.workers.values())
        self._watching = self._supervisor.background(self._watch_memory()) if limited else None

    async def _watch_memory(self) -> None:
        supervisor = self._supervisor
        while True:
            began = monotonic()
            limited = [
                active
                for active in supervisor.by_token.values()
                if active.instance.spec.max_memory and active.instance.phase is Phase.RUNNING
            ]
            with contextlib.suppress(OSError):
                for active, usage in (await self._sweep(limited)).items():
                    supervisor.fleet.measured(active.instance, active.run, usage.memory)
                supervisor.settle_soon()
            rest = (monotonic() - began) / _MOST_OF_A_CORE
            await asyncio.sleep(min(max(rest, _MEMORY_INTERVAL), _LONGEST_MEMORY_INTERVAL))

    def _sweep(self, runs: list[ActiveRun]) -> "asyncio.Future[dict[ActiveRun, Usage]]":
        roots = self._supervisor.trees.roots([active.tree for active in runs])

        def sweep() -> dict[ActiveRun, "Usage"]:
            from supervisord_lite.system import facts

            return {
                active: facts.usage(roots[active.tree], exact_above=active.instance.spec.max_memory)
                for active in runs
                if roots[active.tree]
            }

        return self._supervisor.disk.run(sweep)
