"""The order and the time limits of a shutdown."""

from collections.abc import Iterable

from supervisord_lite.config.spec import Config
from supervisord_lite.policy.instance import KILL_WAIT, Instance
from supervisord_lite.policy.machine import Event, Phase
from supervisord_lite.policy.worker import Worker

# However long its dependents take, a dependency keeps this much of the drain for itself.
RESERVE = 5.0
RESERVE_SHARE = 1 / 3
# After the last worker: for incidents, alerts and output to get out.
PARTING_TIME = 3.0


def longest_shutdown(config: Config) -> float:
    drain = max((spec.drain_timeout for spec in config.workers.values()), default=0)
    return config.daemon.shutdown_delay + drain + KILL_WAIT + PARTING_TIME


class Shutdown:
    def __init__(
        self, workers: Iterable[Worker], now: float, delay: float, why: str, exit_code: int
    ) -> None:
        self.why = why
        self._exit_code = exit_code
        self._unsignalled = dict.fromkeys(workers)
        self._cleared: set[Worker] = set()  # gone, and so are all that depend on them
        everyone = [each for worker in self._unsignalled for each in worker.instances.values()]
        self.remaining = {instance: instance.run for instance in everyone if instance.run}
        self.killed: list[str] = []

        longest = max((instance.spec.drain_timeout for instance in self.remaining), default=0.0)
        self._begins = now + delay
        self.ends = self._begins + longest
        self._last_call = self.ends - min(RESERVE, longest * RESERVE_SHARE)
        self.draining = False

        for worker in self._unsignalled:
            if worker.rollout:
                worker.rollout.end("the daemon is shutting down")
        for instance in everyone:
            instance.give_up("the daemon is shutting down")
            instance.stop_by = self.ends
            if instance.phase in (Phase.WAITING, Phase.BACKOFF, Phase.SPAWNING):
                instance.stop()
            instance.changed(instance)

    @property
    def finished(self) -> bool:
        return not self.remaining

    @property
    def exit_code(self) -> int:
        return self._exit_code or (1 if self.killed else 0)

    def deadline(self) -> float | None:
        if not self.draining:
            return self._begins
        return self._last_call if self._unsignalled else None

    def tick(self, now: float) -> None:
        if not self.draining and now >= self._begins:
            self.draining = True
            for worker in list(self._unsignalled):
                self.advance(worker)
        if now >= self._last_call:
            for worker in list(self._unsignalled):
                self._signal(worker)

    def observe(self, instance: Instance) -> None:
        run = self.remaining.get(instance)
        if run and (run is not instance.run or instance.phase is Phase.UNKILLABLE):
            del self.remaining[instance]
            if run.forced or instance.phase is Phase.UNKILLABLE:
                self.killed.append(instance.name)

    def advance(self, worker: Worker) -> None:
        """Signals the worker if its dependents are gone, and goes on to those it depends on."""
        candidates = [worker] if self.draining else []
        while candidates:
            worker = candidates.pop()
            if worker not in self._cleared and self._cleared.issuperset(worker.successors):
                self._signal(worker)
                if not worker.with_runs:
                    self._cleared.add(worker)
                    candidates += worker.predecessors

    def hurry(self) -> None:
        self.draining = True
        self._unsignalled.clear()
        for instance, run in list(self.remaining.items()):
            run.requested = True
            instance.handle(Event.KILL)

    def _signal(self, worker: Worker) -> None:
        if worker in self._unsignalled:
            del self._unsignalled[worker]
            for instance in list(worker.with_runs):
                instance.stop()
