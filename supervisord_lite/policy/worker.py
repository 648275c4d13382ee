"""A worker's instances as a group: whether others may count on it, and whose turn it is."""

from collections import Counter
from enum import Enum, auto
from typing import TYPE_CHECKING

from supervisord_lite.config.spec import WorkerSpec
from supervisord_lite.policy.instance import Instance
from supervisord_lite.policy.machine import Event, Phase

if TYPE_CHECKING:
    from supervisord_lite.policy.rollout import Rollout


class Standing(Enum):
    READY = auto()
    PENDING = auto()  # on its way, and has not failed yet
    FAILING = auto()  # but will be tried again
    LOST = auto()  # failed for good
    IDLE = auto()  # not wanted

    __hash__ = object.__hash__


class Worker:
    def __init__(self, spec: WorkerSpec) -> None:
        self.spec = spec
        # What is wanted now: an operator's `scale` may differ from the spec.
        self.count = 0
        self.removed = False
        # Includes those past `count` that are still draining.
        self.instances: dict[int, Instance] = {}
        self.predecessors: list[Worker] = []
        self.successors: list[Worker] = []
        self.rollout: Rollout | None = None
        # The dependency that holds the worker back, and how it stands.
        self.obstacle: tuple[Worker, Standing] | None = None

        # Kept up as instances change, so that no event has to look at every sibling.
        self.with_runs: set[Instance] = set()
        self.waiting: dict[Instance, None] = {}
        self._recyclable: dict[Instance, None] = {}
        self._standings: dict[Instance, Standing] = {}
        self._tally: Counter[Standing] = Counter()

    def members(self) -> list[Instance]:
        return [self.instances[number] for number in range(self.count)]

    def take_stock(self, instance: Instance) -> None:
        if before := self._standings.pop(instance, None):
            self._tally[before] -= 1
        (self.with_runs.add if instance.run else self.with_runs.discard)(instance)
        for group, belongs in (
            (self.waiting, instance.phase is Phase.WAITING),
            (self._recyclable, instance.phase is Phase.RUNNING and instance.recycle),
        ):
            if belongs:
                group[instance] = None
            else:
                group.pop(instance, None)
        if instance.number < self.count:
            self._standings[instance] = self._standing_of(instance)
            self._tally[self._standings[instance]] += 1
        elif not instance.run:
            self.instances.pop(instance.number, None)

    def _standing_of(self, instance: Instance) -> Standing:
        failed = instance.previous is not None and instance.previous.reason is not None
        if not instance.wanted:
            return Standing.IDLE
        if instance.phase is Phase.RUNNING or (instance.phase is Phase.EXITED and not failed):
            return Standing.READY
        if instance.phase in (Phase.EXITED, Phase.FATAL):
            return Standing.LOST
        if instance.phase is Phase.WAITING and self.obstacle:
            return Standing.FAILING if self.obstacle[1] is Standing.IDLE else self.obstacle[1]
        on_first_try = not instance.streak or not instance.starting.done
        return Standing.PENDING if on_first_try else Standing.FAILING

    @property
    def standing(self) -> Standing:
        """A service needs one ready instance once all have had a try; a one-shot step needs all."""
        order = [Standing.PENDING, Standing.READY, Standing.FAILING, Standing.LOST, Standing.IDLE]
        if self.spec.readiness == "exit":
            order.insert(3, order.pop(1))
        return next((standing for standing in order if self._tally[standing]), Standing.READY)

    def find_obstacle(self) -> None:
        """The worst-off predecessor that it has to wait for."""
        obstacles = [
            (other, standing)
            for other in self.predecessors
            if (standing := other.standing) is not Standing.READY
            and (standing is Standing.PENDING or other.spec.name in self.spec.depends_on)
        ]
        before = self.obstacle
        self.obstacle = max(
            obstacles, key=lambda each: each[1] is not Standing.PENDING, default=None
        )
        if self.obstacle != before:
            for instance in list(self.waiting):
                self.take_stock(instance)

    @property
    def hindrance(self) -> str | None:
        if not self.obstacle:
            return None
        other, standing = self.obstacle
        clause = {
            Standing.FAILING: ", which is failing",
            Standing.LOST: ", which has failed for good",
            Standing.IDLE: ", which is stopped",
        }.get(standing, "")
        return f"waiting for {other.spec.name}{clause}"

    def start_waiting(self) -> None:
        if not self.obstacle:
            for instance in list(self.waiting):
                instance.handle(Event.CLEARED)
        elif self.obstacle[1] is not Standing.PENDING:
            for instance in self.waiting:
                instance.starting.finish(self.hindrance)

    def recycle_next(self) -> None:
        """One at a time. Age alone never takes the last ready instance while others are down."""
        if not self._recyclable or self._tally[Standing.PENDING] or self.rollout:
            return
        last_one = self._tally[Standing.READY] == 1 and self._tally[Standing.FAILING] > 0
        for instance in self._recyclable:
            assert instance.run and instance.recycle
            reason, why = instance.recycle
            if (reason or not last_one) and not self.obstacle:
                instance.notice("recycling", why=why)
                if reason:
                    instance.run.fail(reason, why)
                instance.restart(upgrade=False)
                return
