"""What a run's own messages, its probes and its held-back output mean for it."""

from supervisord_lite.policy.instance import Instance
from supervisord_lite.policy.machine import LIVE, Event, Phase
from supervisord_lite.policy.run import Run
from supervisord_lite.policy.schedule import Schedule
from supervisord_lite.policy.watchdog import MAX_OPEN_TASKS, MOST_EXCUSED, Task, lead

_MOST_OF_A_DRAIN = 0.1
_READY_AT_A_BEAT = ("uptime", "heartbeat")
_READY_AT_ITS_WORD = ("uptime", "heartbeat", "notify")


class Signs:
    """Speaks for one run. Beats and tasks are frequent, so they go round the state machine."""

    __slots__ = ("_instance", "_now", "_run", "_schedule", "_watchdog")

    def __init__(self, instance: Instance, run: Run, schedule: Schedule[Instance]) -> None:
        self._instance = instance
        self._run = run
        self._watchdog = run.watchdog
        self._now = instance.world.now
        self._schedule = schedule

    def beat(self, now: float) -> bool:
        """True if it did more than store the time."""
        watchdog = self._watchdog
        unusual = not watchdog.armed or watchdog.extended_until or watchdog.excused
        watchdog.last_beat = watchdog.since = now
        watchdog.excused = watchdog.extended_until = 0.0
        if unusual:
            self._take_note_of_beat(_READY_AT_A_BEAT)
        return bool(unusual)

    def probe_passed(self) -> None:
        self.beat(self._now())
        self._take_note_of_beat(("probe",))

    def _take_note_of_beat(self, kinds_made_ready: tuple[str, ...]) -> None:
        instance, run = self._instance, self._run
        if run is not instance.run:
            return
        if instance.phase is Phase.RUNNING or instance.spec.readiness == "exit":
            instance.arm(run)
        elif instance.spec.readiness in kinds_made_ready and not run.withholds_readiness:
            instance.handle(Event.READY)
        instance.changed(instance)

    def excuse_silence(self) -> None:
        """It could not have been heard, through our own fault."""
        self._watchdog.refresh(self._now())

    def ready(self) -> None:
        self._run.withholds_readiness = False
        if self._instance.spec.readiness in _READY_AT_ITS_WORD:
            self._instance.report(self._run, Event.READY)

    def not_ready(self) -> None:
        self._run.withholds_readiness = True

    def leaving(self) -> None:
        self._instance.report(self._run, Event.LEAVING)

    def trigger(self) -> None:
        if not self._instance.is_unwatched():
            self._instance.report(self._run, Event.STALLED)

    def status(self, text: str) -> None:
        self._run.status = text or None

    def paces_its_beats(self) -> None:
        self._watchdog.paced = True

    def set_timeout(self, seconds: float) -> None:
        if self._instance.spec.timeout is not None:
            self._watchdog.timeout, self._watchdog.own_timeout = seconds or None, True
        self.beat(self._now())
        self._instance.changed(self._instance)

    def extend(self, seconds: float) -> None:
        until, instance = self._now() + seconds, self._instance
        self._watchdog.extended_until = max(self._watchdog.extended_until, until)
        if self._run is instance.run and instance.phase is Phase.STARTING:
            instance.due = max(instance.due, until)

    def open_task(self, pid: int, key: str, name: str, timeout: float | None) -> bool:
        """False if too many are open."""
        if len(self._watchdog.tasks) >= MAX_OPEN_TASKS:
            return False
        self.close_task(pid, key)
        task = self._watchdog.tasks[pid, key] = Task(pid, name, timeout, self._now())
        self._watchdog.last_task = task.since
        if timeout:
            self._schedule.wake_by(self._instance, task.deadline - lead(timeout))
        return True

    def close_task(self, pid: int, key: str) -> None:
        if (pid, key) in self._watchdog.tasks:
            self._watchdog.last_task = now = self._now()
            self._watchdog.close_task((pid, key), now)
            self._watch_heartbeat_again()

    def process_ended(self, pid: int) -> None:
        self._watchdog.close_tasks_of(pid, self._now())
        self._watch_heartbeat_again()

    def _watch_heartbeat_again(self) -> None:
        if deadline := self._watchdog.heartbeat_deadline():
            self._schedule.wake_by(self._instance, deadline - lead(self._watchdog.timeout))

    def may_wait(self, waited: float) -> bool:
        """The run has been blocked on its output for `waited` more. May it be kept waiting?"""
        instance, run = self._instance, self._run
        if run is not instance.run or instance.phase not in LIVE:
            run.drain_held += waited  # a drain's deadline cannot move, so little of it is spent
            return run.drain_held < instance.spec.drain_timeout * _MOST_OF_A_DRAIN
        if instance.phase is Phase.STARTING and instance.spec.readiness != "exit":
            if run.start_excused >= instance.spec.start_timeout * MOST_EXCUSED:
                return False
            run.start_excused += waited
            instance.due += waited
        return self._watchdog.excuse(waited)
