"""Stops instances side by side, but a worker only once those that depend on it are gone."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

from supervisord_lite.policy.effects import Attempt
from supervisord_lite.policy.instance import Instance
from supervisord_lite.policy.worker import Worker


class StopOrder:
    """Only the given instances count: a dependent that is left running holds nothing back."""

    def __init__(self, chosen: Iterable[tuple[Worker, Instance]]) -> None:
        self.attempts: dict[Instance, Attempt] = {}
        self._unsignalled: dict[Worker, list[Instance]] = {}
        self._runs_left: Counter[Worker] = Counter()
        for worker, instance in chosen:
            attempt = self.attempts[instance] = instance.expect_stop()
            self._unsignalled.setdefault(worker, []).append(instance)
            if not attempt.done:
                self._runs_left[worker] += 1
                attempt.on_done.append(partial(self._run_over, worker))

        # A reload may link the workers anew meanwhile.
        self._gates = {worker: worker.gate for worker in self._unsignalled}
        self._followers_left = Counter(self._gates.values())
        self._gates_left = Counter(
            worker for gate in self._followers_left for worker in gate.predecessors
        )
        self._go_on([worker for worker in self._unsignalled if not self._gates_left[worker]])

    def signal_the_rest(self) -> None:
        for worker in list(self._unsignalled):
            self._signal(worker)

    def _run_over(self, worker: Worker) -> None:
        self._runs_left[worker] -= 1
        if not self._runs_left[worker] and not self._gates_left[worker]:
            self._go_on([worker])

    def _go_on(self, free: list[Worker]) -> None:
        """`free` are workers whose dependents are all gone."""
        while free:
            worker = free.pop()
            self._signal(worker)
            if self._runs_left[worker]:
                continue
            gate = self._gates[worker]
            self._followers_left[gate] -= 1
            if not self._followers_left[gate]:
                self._gates_left.subtract(gate.predecessors.keys())
                free += [
                    other
                    for other in gate.predecessors
                    if other in self._gates and not self._gates_left[other]
                ]

    def _signal(self, worker: Worker) -> None:
        for instance in self._unsignalled.pop(worker, ()):
            if not self.attempts[instance].done:
                instance.end_run()
