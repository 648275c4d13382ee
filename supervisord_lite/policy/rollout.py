"""A rolling restart: one instance at a time, halting at the first that fails."""

from collections import deque
from collections.abc import Iterable

from supervisord_lite.policy.effects import Attempt
from supervisord_lite.policy.instance import Instance
from supervisord_lite.policy.worker import Standing, Worker


class Rollout:
    def __init__(self, steps: Iterable[tuple[Worker, Instance]]) -> None:
        self._steps = deque(steps)
        self.workers = list(dict.fromkeys(worker for worker, _ in self._steps))
        self.outcome = Attempt()
        self.restarted: list[Instance] = []
        self.current: Instance | None = None
        self.failed: tuple[Instance, str] | None = None
        self._attempt = Attempt().finish()
        for worker in self.workers:
            if worker.rollout:
                worker.rollout.end("replaced by a later rollout")
            worker.rollout = self

    @property
    def untouched(self) -> int:
        return len(self._steps)

    def advance(self) -> None:
        while self._attempt.done and not self.outcome.done:
            if self.current and self._attempt.problem:
                self._halt(self.current, self._attempt.problem)
                return
            if self.current:
                self.restarted.append(self.current)
                self.current = None
            if not self._steps:
                self.end(None)
                return
            worker, instance = self._steps[0]
            worker.find_obstacle()
            # A serving instance is not taken down only to wait for its dependency.
            if instance.wanted and instance.run and worker.obstacle:
                if worker.obstacle[1] is not Standing.PENDING:
                    self._halt(instance, str(worker.hindrance))
                return
            self._steps.popleft()
            if instance.wanted:
                self.current, self._attempt = instance, instance.restart()

    def _halt(self, instance: Instance, problem: str) -> None:
        instance.notice("rollout-halted", "error", problem=problem, untouched=self.untouched)
        self.failed = (instance, problem)
        self.end(f"halted at {instance.name}")

    def end(self, problem: str | None) -> None:
        for worker in self.workers:
            worker.rollout = None
        self.outcome.finish(problem)
