"""The time limits of a shutdown."""

from collections.abc import Iterable

from supervisord_lite.config.spec import Config
from supervisord_lite.policy.instance import KILL_WAIT, Instance
from supervisord_lite.policy.machine import Event, Phase
from supervisord_lite.policy.stop_order import StopOrder
from supervisord_lite.policy.worker import Worker

# However long its dependents take, a dependency keeps this much of the drain for itself.
RESERVE = 5.0
RESERVE_SHARE = 1 / 3
# After the last worker: for incidents, alerts and output to get out.
PARTING_TIME = 3.0
REFUSAL = "the daemon is shutting down"


def longest_shutdown(config: Config) -> float:
    drain = max((spec.drain_timeout for spec in config.workers.values()), default=0)
    return config.daemon.shutdown_delay + drain + KILL_WAIT + PARTING_TIME


class Shutdown:
    def __init__(
        self, workers: Iterable[Worker], now: float, delay: float, why: str, exit_code: int
    ) -> None:
        self.why = why
        self._exit_code = exit_code
        self._workers = list(workers)
        self._everyone = [
            (worker, each) for worker in self._workers for each in worker.instances.values()
        ]
        self.remaining = {each: each.run for _, each in self._everyone if each.run}
        self.killed: list[str] = []
        # A kill that was decided before the shutdown does not count against it.
        self._doomed = {run for run in self.remaining.values() if run.reason}

        longest = max((instance.spec.drain_timeout for instance in self.remaining), default=0.0)
        self._begins = now + delay
        self.ends = self._begins + longest
        self._last_call: float | None = self.ends - min(RESERVE, longest * RESERVE_SHARE)
        self._order: StopOrder | None = None

    def begin(self, now: float) -> None:
        """Nothing more is spawned. The runs go on until the delay is over."""
        for worker in self._workers:
            if worker.rollout:
                worker.rollout.end(REFUSAL)
        for _, instance in self._everyone:
            instance.stop_by = self.ends
            instance.give_up(REFUSAL)
            if instance.phase in (Phase.WAITING, Phase.BACKOFF, Phase.SPAWNING):
                instance.end_run()
            instance.changed(instance)
        self.tick(now)

    @property
    def finished(self) -> bool:
        return not self.remaining

    @property
    def exit_code(self) -> int:
        return self._exit_code or (1 if self.killed else 0)

    def deadline(self) -> float | None:
        return self._last_call if self._order else self._begins

    def tick(self, now: float) -> None:
        if now < self._begins:
            return
        self._order = self._order or StopOrder(self._everyone)
        if self._last_call is not None and now >= self._last_call:
            self._last_call = None
            self._order.signal_the_rest()

    def observe(self, instance: Instance) -> None:
        run = self.remaining.get(instance)
        if run and (run is not instance.run or instance.phase is Phase.UNKILLABLE):
            del self.remaining[instance]
            stalled = run.killed_by_us and run not in self._doomed
            if run.forced or stalled or instance.phase is Phase.UNKILLABLE:
                self.killed.append(instance.name)

    def hurry(self) -> None:
        for instance, run in list(self.remaining.items()):
            run.requested = True
            instance.handle(Event.KILL)
