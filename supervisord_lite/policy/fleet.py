"""All workers together. The daemon calls a method here or on an instance, and then `settle`."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

from supervisord_lite import text
from supervisord_lite.config.spec import MAX_INSTANCES, WorkerSpec
from supervisord_lite.errors import UsageError, UserError
from supervisord_lite.policy import plan
from supervisord_lite.policy.effects import Attempt, Notice, World
from supervisord_lite.policy.instance import Instance
from supervisord_lite.policy.machine import Phase
from supervisord_lite.policy.rollout import Rollout
from supervisord_lite.policy.run import Reason, Run
from supervisord_lite.policy.schedule import Schedule
from supervisord_lite.policy.shutdown import Shutdown
from supervisord_lite.policy.worker import Standing, Worker

Attempts = dict[Instance, Attempt]


class Fleet:
    def __init__(self, world: World) -> None:
        self.world = world
        self.workers: dict[str, Worker] = {}
        self.schedule: Schedule[Instance] = Schedule()
        self.shutdown: Shutdown | None = None
        self.shutdown_delay = 0.0
        self._unsettled: OrderedDict[Worker, None] = OrderedDict()
        self._last_standing: dict[Worker, Standing] = {}

    def instances(self) -> list[Instance]:
        workers = self.workers.values()
        return [worker.instances[n] for worker in workers for n in sorted(worker.instances)]

    def holds(self, instance: Instance) -> bool:
        """False once a scale-down or a reload has retired it."""
        worker = self.workers.get(instance.spec.name)
        return worker is not None and worker.instances.get(instance.number) is instance

    def worker_of(self, instance: Instance) -> Worker:
        return self.workers[instance.spec.name]

    def select(self, targets: Iterable[str]) -> list[Instance]:
        """The instances that workers' and instances' names, globs, `@tag`s or `all` stand for."""
        everyone = self.instances()
        by_name = {instance.name: instance for instance in everyone}
        chosen: set[Instance] = set()
        for target in targets:
            found = [by_name[target]] if target in by_name else []
            workers = [self.workers[target]] if target in self.workers else []
            if target.startswith("@"):
                workers = [each for each in self.workers.values() if target[1:] in each.spec.tags]
            elif target == "all":
                return everyone
            elif any(wildcard in target for wildcard in "*?["):
                workers = [w for name, w in self.workers.items() if fnmatchcase(name, target)]
                found = [each for each in everyone if fnmatchcase(each.name, target)]
            if not found and not workers:
                raise UsageError(f"nothing is named '{target}'{self._nearest(target, by_name)}")
            chosen.update(found, *(worker.instances.values() for worker in workers))
        return [instance for instance in everyone if instance in chosen]

    def _nearest(self, target: str, instance_names: Iterable[str]) -> str:
        tags = {f"@{tag}" for worker in self.workers.values() for tag in worker.spec.tags}
        return text.suggestion(target, instance_names if ":" in target else [*self.workers, *tags])

    # Operators' requests

    def start(self, instances: Iterable[Instance], *, restart: bool = False) -> Attempts:
        """Also starts what they depend on, if that is stopped or has failed for good."""
        self._refuse_during_shutdown()
        members = [each for each in instances if each.number < self.worker_of(each).count]
        attempts = {each: each.restart() if restart else each.start() for each in members}
        needy = list({self.worker_of(instance) for instance in members})
        while needy:
            for name in needy.pop().spec.depends_on:
                dependency = self.workers[name]
                if dependency.standing in (Standing.IDLE, Standing.LOST):
                    attempts |= {each: each.start() for each in dependency.members()}
                    needy.append(dependency)
        return attempts

    def roll(self, instances: Iterable[Instance]) -> Rollout:
        self._refuse_during_shutdown()
        rollout = Rollout((self.worker_of(instance), instance) for instance in instances)
        rollout.advance()
        return rollout

    def scale(self, name: str, count: int) -> Attempts:
        self._refuse_during_shutdown()
        worker = self.workers.get(name)
        if worker is None or worker.removed:
            raise UsageError(f"there is no worker '{name}'{text.suggestion(name, self.workers)}")
        others = sum(other.count for other in self.workers.values() if other is not worker)
        if not 0 <= count <= MAX_INSTANCES - others:
            raise UsageError(f"{others + count} instances are past the limit of {MAX_INSTANCES}")
        return self._resize(worker, count, start=self._is_wanted(worker))

    def configure(
        self, specs: Mapping[str, WorkerSpec], changes: Iterable[plan.Change]
    ) -> tuple[Attempts, list[Rollout]]:
        """Carries out a plan, at the start or at a reload."""
        self._refuse_during_shutdown()
        attempts: Attempts = {}
        rollouts = []
        for change in changes:
            worker = self.workers.get(change.name)
            if worker and change.action == "remove":
                worker.removed = True
                attempts |= self._resize(worker, 0, start=False)
                continue
            if worker is None:
                worker = self.workers[change.name] = Worker(specs[change.name])
                worker.removed = True  # as far as its past goes, a new worker is a removed one
            attempts |= self._respecify(worker, specs[change.name])
            if change.restarts:
                rollouts.append(Rollout((worker, instance) for instance in change.restarts))
        self._link(specs)
        for rollout in rollouts:  # dependencies first, so that their dependents wait for them
            rollout.advance()
        return attempts, rollouts

    def shut_down(self, why: str, exit_code: int = 0) -> None:
        if self.shutdown is None:
            now = self.world.now()
            self.world.emit(Notice("shutting-down", fields={"why": why}))
            workers = list(self.workers.values())
            self.shutdown = Shutdown(workers, now, self.shutdown_delay, why, exit_code)
            for instance in list(self.shutdown.remaining):
                self.shutdown.observe(instance)
            self.shutdown.tick(now)

    def measured(self, instance: Instance, run: Run, memory: int) -> None:
        limit = instance.spec.max_memory
        if run is instance.run and limit and memory > limit and not instance.is_unwatched():
            why = f"used {text.size(memory)}, past its max_memory of {text.size(limit)}"
            instance.recycle = (Reason.MEMORY, why)
            instance.changed(instance)

    # Time

    def deadline(self) -> float | None:
        times = [self.schedule.next_time(), self.shutdown.deadline() if self.shutdown else None]
        return min((time for time in times if time is not None), default=None)

    def tick(self, catch_up: Callable[[Instance], None]) -> None:
        """`catch_up` hands over what an instance has said but we have not yet read."""
        now = self.world.now()
        for instance in self.schedule.take_due(now):
            catch_up(instance)
            instance.tick(now)
        if self.shutdown:
            self.shutdown.tick(now)

    def settle(self) -> None:
        """Draws the consequences for other instances of all that has changed."""
        while self._unsettled:
            worker, _ = self._unsettled.popitem(last=False)
            if self.shutdown:
                self.shutdown.advance(worker)
            elif worker.removed and not worker.instances:
                self._forget(worker)
            else:
                self._advance(worker)

    def _advance(self, worker: Worker) -> None:
        worker.find_obstacle()
        worker.start_waiting()
        if worker.rollout:
            worker.rollout.advance()
        worker.recycle_next()
        if self._last_standing.get(worker) is not (standing := worker.standing):
            self._last_standing[worker] = standing
            self._unsettled.update(dict.fromkeys(worker.successors))
        if worker.spec.essential and worker.waiting and standing is Standing.LOST:
            self.shut_down(f"{worker.spec.name} is essential, and {worker.hindrance}", 1)

    def _changed(self, instance: Instance) -> None:
        if not self.holds(instance):
            return
        worker = self.worker_of(instance)
        worker.take_stock(instance)
        self._unsettled[worker] = None
        if (deadline := instance.deadline()) is None:
            self.schedule.forget(instance)
        self.schedule.wake_by(instance, deadline)
        if self.shutdown:
            self.shutdown.observe(instance)
        elif worker.spec.essential and instance.phase in (Phase.EXITED, Phase.FATAL):
            self._end_with(worker, instance)

    def _end_with(self, worker: Worker, instance: Instance) -> None:
        run = instance.previous
        assert run
        # A step that succeeded is there for those that follow it; replicas all get to finish.
        is_step = worker.spec.readiness == "exit" and worker.successors
        at_work = worker.with_runs or any(i.phase is Phase.BACKOFF for i in worker.members())
        if run.reason or not (is_step or at_work):
            self.shut_down(f"{instance.name} is essential: {run.summary}", run.outcome)

    def _refuse_during_shutdown(self) -> None:
        if self.shutdown:
            raise UserError("the daemon is shutting down")

    def _is_wanted(self, worker: Worker) -> bool:
        """Whether further instances should run: not if an operator has stopped all the others."""
        members = worker.members()
        return any(each.wanted for each in members) if members else worker.spec.autostart

    def _respecify(self, worker: Worker, spec: WorkerSpec) -> Attempts:
        count = plan.count_after(worker, spec)
        toggled = worker.removed or spec.autostart != worker.spec.autostart
        worker.spec, worker.removed = spec, False
        for instance in list(worker.instances.values()):
            plan.adopt(instance, spec)
            instance.changed(instance)
        kept = worker.members()[:count] if toggled else []
        attempts = {each: each.start() if spec.autostart else each.stop() for each in kept}
        return attempts | self._resize(worker, count, start=self._is_wanted(worker))

    def _resize(self, worker: Worker, count: int, *, start: bool) -> Attempts:
        surplus, first_new = worker.members()[count:], worker.count
        worker.count = count
        attempts = {instance: instance.stop() for instance in surplus}
        for number in range(first_new, count):
            # One that is still draining after a scale-down is taken back, and so never doubled.
            if number not in worker.instances:
                worker.instances[number] = Instance(worker.spec, number, self.world, self._changed)
            instance = worker.instances[number]
            if start:
                attempts[instance] = instance.start()
            else:
                instance.changed(instance)
        self._unsettled[worker] = None
        return attempts

    def _link(self, specs: Mapping[str, WorkerSpec]) -> None:
        self.workers = {name: self.workers[name] for name in (*specs, *self.workers)}
        for worker in self.workers.values():
            worker.successors = []
        for worker in self.workers.values():
            names = () if worker.removed else worker.spec.predecessors
            worker.predecessors = [self.workers[name] for name in names]
            for other in worker.predecessors:
                other.successors.append(worker)
        self._unsettled = OrderedDict.fromkeys(self.workers.values())

    def _forget(self, worker: Worker) -> None:
        if worker.rollout:
            worker.rollout.advance()
        self.workers.pop(worker.spec.name, None)
        self._last_standing.pop(worker, None)
