"""Collects evidence from a run's processes, without holding up the loop or the kill."""

import asyncio
import contextlib
import shutil
import sysconfig
from functools import cache, partial
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from supervisord_lite.daemon import stacks
from supervisord_lite.daemon.reading import Evidence
from supervisord_lite.errors import UserError
from supervisord_lite.system import procfs, spawn
from supervisord_lite.system.reporters import Reporter

if TYPE_CHECKING:
    from supervisord_lite.daemon.runs import ActiveRun
    from supervisord_lite.system.facts import Baseline

# CPU use cannot be told from a shorter time.
_SHORTEST_READING = 0.05
# Older first readings are from a deadline that the run met after all.
_FRESH_FOR = 1.0
_MOST_REPORTERS = 64
_MOST_SPIED = 4


class Survey(NamedTuple):
    baseline: "Baseline"
    pythons: list[int]


class Examination:
    """Begins harmlessly, a little before a deadline, so that little is left for `finish`."""

    def __init__(self, active: "ActiveRun", child: int | None = None) -> None:
        self._active, self.child = active, child
        self._supervisor = supervisor = active.supervisor
        self._began = monotonic()
        self.evidence = Evidence()
        self._roots = [child] if child else supervisor.trees.roots([active.tree])[active.tree]
        for reporter in self._reporters():
            reporter.ask_afresh()
        self._survey = supervisor.examiners.run(self._take_survey)
        self._spying = supervisor.background(self._spy_on_unequipped())

    def is_fresh(self, child: int | None) -> bool:
        return child == self.child and monotonic() - self._began < _FRESH_FOR

    async def finish(self, time_limit: float, *, doomed: bool) -> None:
        until = monotonic() + time_limit
        asking = [self._ask(reporter, until, doomed) for reporter in self._reporters()]
        parts = asyncio.gather(self._collect_facts(), self._spying, *asking)
        # The reporters keep to the limit themselves, and need a moment to hand in what they have.
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(parts, time_limit + 0.005)

    async def spy_on_silent(self) -> None:
        """For a live run: a process whose reporter cannot get the GIL is read from outside."""
        await self._spy([each.pid for each in self._reporters()])

    def abandon(self) -> None:
        self._spying.cancel()

    def _reporters(self) -> list[Reporter]:
        reporters = self._active.reporters
        if self.child:
            return [reporters[self.child]] if self.child in reporters else []
        return list(reporters.values())[:_MOST_REPORTERS]

    def _take_survey(self) -> Survey | None:
        """In a thread. None for a pid that is not this run's to have examined."""
        from supervisord_lite.system import facts

        if self.child and not self._supervisor.trees.owns(self._active.tree, self.child):
            return None
        baseline = facts.Baseline(self._roots)
        spied = [pid for pid in baseline.threads if facts.is_python(pid)] if _py_spy() else []
        return Survey(baseline, spied)

    async def is_own(self) -> bool:
        return await asyncio.shield(self._survey) is not None

    async def _collect_facts(self) -> None:
        with contextlib.suppress(OSError):
            if survey := await asyncio.shield(self._survey):
                from supervisord_lite.system import facts

                await asyncio.sleep(survey.baseline.time + _SHORTEST_READING - monotonic())
                collect = partial(facts.collect, self._roots, survey.baseline)
                self.evidence.processes = await self._supervisor.examiners.run(collect)

    async def _ask(self, reporter: Reporter, until: float, doomed: bool) -> None:
        report = await reporter.stacks(until, doomed=doomed)
        if sections := stacks.parse(report, reporter.threads):
            self.evidence.stacks[reporter.pid] = sections

    async def _spy_on_unequipped(self) -> None:
        with contextlib.suppress(OSError):
            if survey := await asyncio.shield(self._survey):
                await self._spy(
                    [pid for pid in survey.pythons if pid not in self._active.reporters]
                )

    async def _spy(self, pids: list[int]) -> None:
        missing = [pid for pid in pids if pid not in self.evidence.stacks][:_MOST_SPIED]
        await asyncio.gather(*map(self._spy_on, missing))

    async def _spy_on(self, pid: int) -> None:
        def launch() -> spawn.Launch:
            if not (program := _py_spy()) or not procfs.stat(pid):
                raise UserError("nothing to run")
            arguments = [program, "dump", "--nonblocking", "--json", "--full-filenames", "--pid"]
            # With the worker's rights, as it parses whatever the worker has in memory.
            identity, _ = spawn.identity_of(self._active.instance.spec)
            return spawn.Launch([*arguments, str(pid)], "/", {}, identity)

        with contextlib.suppress(UserError, OSError, ValueError, asyncio.TimeoutError):
            async with self._supervisor.spy_permits:
                done = await asyncio.wait_for(self._supervisor.commands.run(launch), 3)
            if done.returncode == 0:
                self.evidence.stacks[pid] = stacks.from_py_spy(done.output)


@cache
def _py_spy() -> str | None:
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
