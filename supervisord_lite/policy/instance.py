"""One instance: what is wanted of it, what it is doing, and the handlers of `machine.TABLE`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from supervisord_lite import jitter, text
from supervisord_lite.config.spec import WorkerSpec
from supervisord_lite.policy import effects
from supervisord_lite.policy.effects import Attempt, Notice, World
from supervisord_lite.policy.machine import LIVE, TABLE, Event, Phase
from supervisord_lite.policy.run import Reason, Run, overran
from supervisord_lite.policy.watchdog import Task, Watchdog, lead

# For exec to happen at all, on a hung disk. start_timeout begins once it has.
SPAWN_TIMEOUT = 90.0
EXAMINATION_TIME = 0.22
KILL_WAIT = 5.0
LIFETIME_JITTER = 0.1
# A main process that exits this soon after its stalled child was killed was only its wrapper.
WRAPPER_EXIT_TIME = 2.0
NEVER = float("inf")

Action = Callable[[Run], None]


class Instance:
    def __init__(
        self, spec: WorkerSpec, number: int, world: World, changed: Callable[["Instance"], None]
    ) -> None:
        self.spec = spec
        self.number = number
        self.name = f"{spec.name}:{number}"
        self.world = world
        self.changed = changed

        self.wanted = False
        # A reloaded spec that needs a new process. Crashes keep the old one, so that a halted
        # rollout does not spread by itself.
        self.upgrade: WorkerSpec | None = None
        self.unwatched_until: float | None = None
        self.stop_by = NEVER
        self._start_afresh = False
        self._take_upgrade = False

        self.phase = Phase.STOPPED
        self.due = NEVER
        self.run: Run | None = None
        self.previous: Run | None = None
        self.env_digest: int | None = None
        self.restarts = 0
        self.streak = 0  # restarts since the last long healthy run
        self.failures = 0  # in a row
        self.recycle: tuple[Reason | None, str] | None = None
        self.starting = Attempt().finish()
        self.stopping = Attempt().finish()

    # Requests

    def start(self, *, upgrade: bool = True) -> Attempt:
        self.wanted, self._take_upgrade = True, upgrade
        if self.starting.done and self.phase is not Phase.RUNNING:
            self.starting = Attempt()
        self._start_afresh = self.phase not in (Phase.SPAWNING, *LIVE)
        attempt = Attempt().finish() if self.phase is Phase.RUNNING else self.starting
        self.handle(Event.START)
        return attempt

    def stop(self) -> Attempt:
        self.give_up("it was stopped")
        return self._end_run()

    def restart(self, *, upgrade: bool = True) -> Attempt:
        if self.run:
            self._end_run()
        return self.start(upgrade=upgrade)

    def give_up(self, why: str) -> None:
        """Spawn nothing more, but leave the present run alone."""
        self.wanted = False
        self.starting.finish(why)

    def _end_run(self) -> Attempt:
        if self.run:
            self.run.requested = True
            if self.stopping.done and self.phase is not Phase.UNKILLABLE:
                self.stopping = Attempt()
        attempt = self.stopping if self.run else Attempt().finish()
        self.handle(Event.STOP)
        return attempt

    def unwatch(self, seconds: float) -> None:
        self.unwatched_until = self.world.now() + seconds
        self.notice("unwatched", "warning", time_left=text.duration(seconds))
        self.changed(self)

    # Reports from the system. Each names its run, and one about an earlier run is ignored.

    def spawned(self, run: Run, pid: int) -> None:
        if run is self.run:
            run.pid, run.started = pid, self.world.now()
            self.notice("spawned", pid=pid, run=run.id)
            self.handle(Event.SPAWNED)

    def spawn_failed(self, run: Run, problem: str | None) -> None:
        """With no `problem`, the spawn was called off before it began."""
        if run is self.run:
            if problem:
                run.fail(Reason.SPAWN_FAILED, problem)
            self.handle(Event.SPAWN_FAILED)

    def exited(self, run: Run, returncode: int) -> None:
        if run is not self.run:
            return
        run.returncode, run.ended = returncode, self.world.now()
        if not run.requested and run.reason is None:
            if run.ended - (run.child_stalled_at or -NEVER) < WRAPPER_EXIT_TIME:
                run.fail(Reason.STALL, "ended with its stalled child")
                run.reported = True
            elif returncode in self.spec.permanent_exit_codes:
                run.fail(Reason.PERMANENT)
            elif returncode:
                run.fail(Reason.CRASH)
        elif returncode not in (0, -self.spec.stop_signal, 128 + self.spec.stop_signal):
            run.fail(Reason.CRASH, run.summary + " while it was stopping")
        self.handle(Event.EXITED)

    def report(self, run: Run, event: Event) -> None:
        if run is self.run:
            self.handle(event)

    # Time

    def deadline(self) -> float | None:
        run, due = self.run, self.due
        if run and self.phase in LIVE:
            due = min(self._live_deadlines(run), key=lambda each: each[0])[0]
        elif run and self.phase is Phase.DRAINING:
            due = min(due, self.stop_by)
            # The drain's end is hard, so evidence is collected ahead of it.
            due -= 0 if run.examined else EXAMINATION_TIME
        return None if due == NEVER else due

    def tick(self, now: float) -> None:
        due = self.deadline()
        if due is not None and due <= now:
            self.handle(Event.DEADLINE)
        else:
            self.changed(self)

    def is_unwatched(self) -> bool:
        return self.unwatched_until is not None and self.world.now() < self.unwatched_until

    def _live_deadlines(self, run: Run) -> list[tuple[float, Action]]:
        """Each time at which a live run needs a decision, with what to do then."""
        spec, watchdog = self.spec, run.watchdog
        deadlines: list[tuple[float, Action]] = []
        if self.phase is Phase.STARTING and spec.readiness == "uptime":
            uptime_reached = NEVER if run.withholds_readiness else (run.started or 0)
            deadlines.append((uptime_reached + spec.min_uptime, self._become_ready))
        if self.unwatched_until is not None:
            return [*deadlines, (self.unwatched_until, self._watch_again)]
        deadlines.append(self._fateful(run, self.due, spec.start_timeout, self._time_out_start))
        if task := watchdog.tightest_task():
            time_out = partial(self._time_out_task, task=task)
            deadlines.append(self._fateful(run, task.deadline, task.timeout, time_out, task.pid))
        elif silent_by := watchdog.heartbeat_deadline():
            deadlines.append(self._fateful(run, silent_by, watchdog.timeout, self._time_out_beat))
        if spec.max_lifetime and self.phase is Phase.RUNNING and not self.recycle:
            end_of_life = (run.started or 0) + spec.max_lifetime * run.lifetime_share
            deadlines.append((end_of_life, self._age_out))
        return deadlines

    def _fateful(
        self, run: Run, time: float, timeout: float | None, kill: Action, pid: int | None = None
    ) -> tuple[float, Action]:
        """A deadline that kills is first met a little early, to start on the evidence."""
        if run.suspected_for == time:
            return time, kill

        def suspect(run: Run) -> None:
            run.suspected_for = time
            self.world.emit(effects.Suspect(self, run, None if pid == run.pid else pid))

        return time - lead(timeout), suspect

    # The machine

    def handle(self, event: Event) -> None:
        if row := TABLE.get((self.phase, event)):
            before = self.phase
            getattr(self, row.handler)(self.run)
            assert self.phase is before or self.phase in row.targets, (before, event, self.phase)
        self.changed(self)

    def notice(self, kind: str, level: str = "info", **fields: Any) -> None:
        self.world.emit(Notice(kind, level, self, fields))

    def _enter(self, phase: Phase, time_limit: float = NEVER) -> None:
        self.phase, self.due = phase, self.world.now() + time_limit

    def _wait(self, _: Run | None) -> None:
        self.streak = self.failures = 0
        self._enter(Phase.WAITING)

    def _rest(self, _: Run | None) -> None:
        self._enter(Phase.STOPPED)
        self.notice("stopped")

    def _spawn(self, _: Run | None) -> None:
        if self.upgrade and self._take_upgrade and self.phase is Phase.WAITING:
            self.spec, self.upgrade = self.upgrade, None
        self.run = Run(self.world.new_run_id(), Watchdog(self.spec.timeout))
        self.run.lifetime_share -= LIFETIME_JITTER * self.world.chance()
        self._start_afresh = False
        self._enter(Phase.SPAWNING, SPAWN_TIMEOUT)
        self.world.emit(effects.Spawn(self, self.run))

    def _respawn(self, _: Run | None) -> None:
        self.restarts += 1
        self._spawn(None)

    def _await_readiness(self, run: Run) -> None:
        self._enter(Phase.STARTING, self._time_to_start())

    def _time_to_start(self) -> float:
        return NEVER if self.spec.readiness == "exit" else self.spec.start_timeout

    def _abandon_spawn(self, run: Run) -> None:
        run.fail(Reason.SPAWN_FAILED, f"not spawned within {text.duration(SPAWN_TIMEOUT)}")
        self._kill(run)

    def _become_ready(self, run: Run) -> None:
        self._enter(Phase.RUNNING)
        run.ready_at = self.world.now()
        run.watchdog.refresh(run.ready_at)
        self.notice("ready", pid=run.pid)
        if self.spec.must_beat or run.watchdog.last_beat is not None:
            self.arm(run)
        self.starting.finish()

    def arm(self, run: Run) -> None:
        watchdog = run.watchdog
        if not watchdog.armed and watchdog.timeout and not self.spec.must_beat:
            self.notice("watchdog-armed", timeout=text.duration(watchdog.timeout))
        watchdog.armed = True

    def _judge(self, run: Run) -> None:
        min(self._live_deadlines(run), key=lambda each: each[0])[1](run)

    def _watch_again(self, run: Run) -> None:
        self.unwatched_until = None
        run.watchdog.restart_all(self.world.now())
        if self.phase is Phase.STARTING:
            self._await_readiness(run)
        self.notice("watched-again")

    def _age_out(self, run: Run) -> None:
        self.recycle = (None, "it reached max_lifetime")

    def _time_out_start(self, run: Run) -> None:
        waited = text.duration(self.world.now() - (run.started or 0))
        run.fail(Reason.START_TIMEOUT, f"not ready after {waited}")
        self._examine(run)

    def _time_out_beat(self, run: Run) -> None:
        missing = "successful probe" if self.spec.probe else "heartbeat"
        run.fail(Reason.STALL, f"no {missing} for {text.duration(run.watchdog.timeout or 0)}")
        self._examine(run)

    def _time_out_task(self, run: Run, task: Task) -> None:
        if task.pid == run.pid:
            run.fail(Reason.STALL, overran(task.name, task.timeout))
            self._examine(run)
        else:
            run.child_stalled_at = self.world.now()
            run.watchdog.close_tasks_of(task.pid, run.child_stalled_at)
            self.world.emit(effects.KillChild(self, run, task))

    def _examine(self, run: Run) -> None:
        run.fail(Reason.STALL, "it reported a stall itself")
        run.examined = True
        self._enter(Phase.EXAMINING, EXAMINATION_TIME)
        self.world.emit(effects.Examine(self, run, doomed=not self.spec.stall_grace))

    def _end_stalled(self, run: Run) -> None:
        if self.spec.stall_grace:
            self._enter(Phase.DRAINING, self.spec.stall_grace)
            self._drain(run)
        else:
            self._kill(run)

    def _allow_drain_time(self, run: Run) -> None:
        self._enter(Phase.DRAINING, self.spec.drain_timeout)
        self.notice("stopping", pid=run.pid, time_left=text.duration(self.spec.drain_timeout))

    def _drain(self, run: Run) -> None:
        if self.phase is not Phase.DRAINING:
            self._allow_drain_time(run)
        if run.requested:  # a stall's grace may be longer than the drain that was asked for
            self.due = min(self.due, self.world.now() + self.spec.drain_timeout)
        self.world.emit(effects.Drain(self, run))

    def _end_drain(self, run: Run) -> None:
        if run.examined:
            self._force(run, "still alive at the end of its drain")
        else:
            run.examined = True
            self.world.emit(effects.Examine(self, run, doomed=False))

    def _force(self, run: Run, problem: str = "killed without a drain, on request") -> None:
        run.fail(Reason.DRAIN_TIMEOUT, problem)
        run.forced = True
        self.notice("forced-kill", "warning", pid=run.pid, problem=run.summary)
        self._kill(run)

    def _kill(self, run: Run) -> None:
        run.sent_sigkill = run.returncode is None
        self._enter(Phase.KILLING, KILL_WAIT)
        self.world.emit(effects.Kill(self, run))

    def _report_survivor(self, run: Run) -> None:
        self._enter(Phase.UNKILLABLE)
        problem = "a process survived SIGKILL, and holds back the next run"
        self.notice("unkillable", "error", pid=run.pid, problem=problem)
        self.stopping.finish(problem)
        self.starting.finish(problem)

    def _follow_run(self, run: Run) -> None:
        self.run, self.previous, self.recycle = None, run, None
        self.world.emit(effects.Ended(self, run))
        self.stopping.finish()
        if not self.wanted:
            self._rest(None)
        elif self._start_afresh:
            self.restarts += 1
            self._wait(None)
        else:
            self._apply_restart_policy(run)

    def _apply_restart_policy(self, run: Run) -> None:
        spec, failed = self.spec, run.reason is not None
        if run.healthy_for() >= spec.backoff.reset_after:
            self.streak = self.failures = 0
        self.failures = self.failures + 1 if failed else 0
        limit = spec.restart_limit
        finished = not failed and (spec.restart != "always" or spec.readiness == "exit")
        self.starting.finish(None if finished else run.summary)

        if run.reason is Reason.PERMANENT:
            self._enter(Phase.FATAL)
            self.notice("fatal", "error", problem=f"{run.summary}, which is permanent")
        elif finished or spec.restart == "never":
            self._enter(Phase.EXITED)
            self.notice("exited", "warning" if failed else "info", outcome=run.summary)
        elif limit is not None and self.failures > limit:
            self._enter(Phase.FATAL)
            failures = text.counted(self.failures, "failure")
            self.notice("fatal", "error", problem=f"{failures} in a row; last: {run.summary}")
        elif self.streak == 0:
            self.streak = 1
            self._respawn(None)
        else:
            grow = spec.backoff
            chance = self.world.chance()
            delay = jitter.backoff(
                self.streak - 1, chance, initial=grow.initial, factor=grow.factor, cap=grow.max
            )
            self.streak += 1
            self._enter(Phase.BACKOFF, delay)
            self.notice("backoff", "warning", retry_in=text.duration(delay), after=run.summary)
