"""The daemon from its start to its exit."""

import asyncio
import contextlib
import gc
import os
import signal
from functools import partial
from time import monotonic
from typing import Any

from supervisord_lite import __version__, text
from supervisord_lite.config.spec import Config
from supervisord_lite.daemon import repair
from supervisord_lite.daemon.actions import Actions, settled
from supervisord_lite.daemon.control import ControlServer
from supervisord_lite.daemon.events import Bus
from supervisord_lite.daemon.log import Log
from supervisord_lite.daemon.reloading import Reloader
from supervisord_lite.daemon.reports import Reports
from supervisord_lite.daemon.services import services_for
from supervisord_lite.daemon.supervisor import Supervisor
from supervisord_lite.errors import UserError
from supervisord_lite.policy.instance import KILL_WAIT
from supervisord_lite.policy.shutdown import PARTING_TIME, Shutdown
from supervisord_lite.system.home import Home
from supervisord_lite.system.lanes import Destinations
from supervisord_lite.system.signals import defer, handle_signals
from supervisord_lite.system.spawn import is_shortage
from supervisord_lite.system.termination import write_termination_log

_WAITING_REPORT_INTERVAL = 5.0


def run(config: Config, log_format: str) -> int:
    """The exit code. The caller should not wait for threads, which may be stuck for good."""
    return asyncio.new_event_loop().run_until_complete(_run(config, log_format))


async def _run(config: Config, log_format: str) -> int:
    home = Home(config.daemon)
    try:
        return await Daemon(config, home, log_format).run()
    finally:
        home.clean_up()


class Daemon:
    def __init__(self, config: Config, home: Home, log_format: str) -> None:
        self._bus = Bus()
        self._destinations = Destinations()
        self._bus.subscribers.append(Log(self._destinations.stderr, log_format))
        asyncio.get_running_loop().set_exception_handler(self._on_loop_error)
        self._supervisor = supervisor = Supervisor(config, home, self._bus, self._destinations)
        self._reloader = Reloader(supervisor)
        self._actions = Actions(supervisor, self._reloader)
        self._control = ControlServer(
            supervisor, self._actions.handlers | Reports(supervisor).handlers
        )
        self._services = services_for(supervisor)
        self._began = False
        self._interrupts = 0

    async def run(self) -> int:
        supervisor = self._supervisor
        handle_signals(
            {
                signal.SIGCHLD: defer(supervisor.trees.reap),
                signal.SIGTERM: defer(lambda: supervisor.shut_down("SIGTERM")),
                signal.SIGQUIT: defer(lambda: supervisor.shut_down("SIGQUIT")),
                signal.SIGINT: defer(self._on_interrupt),
                signal.SIGHUP: defer(self._on_hangup),
                signal.SIGCONT: supervisor.clock.continued,
            }
        )
        supervisor.trees.reap()
        control = supervisor.home.bind_control()
        for service in self._services:
            await service.start()
        self._bus.publish(
            "daemon-started",
            version=__version__,
            pid=os.getpid(),
            config=supervisor.config.path,
            socket=supervisor.home.control_path,
        )
        await self._end_leftovers()
        if not supervisor.fleet.shutdown:
            gc.freeze()  # what exists now stays, and would only lengthen every collection
            attempts = self._reloader.begin()
            self._began = True
            supervisor.background(self._announce_readiness(list(attempts.values())))
        await self._control.listen_on(control)
        supervisor.background(repair.keep_folders_whole(supervisor, self._control))
        return await self._finish(await self._wait_for_shutdown())

    async def _end_leftovers(self) -> None:
        ended, survivors = await self._supervisor.disk.run(self._supervisor.ledger.end_leftovers)
        if ended:
            self._bus.publish("leftovers-ended", "warning", pids=ended[:20], count=len(ended))
        if survivors:
            pids = text.listed(map(str, survivors))
            raise UserError(f"processes of an earlier daemon survived SIGKILL: {pids}")

    async def _announce_readiness(self, attempts: list[Any]) -> None:
        await settled(attempts)
        if not self._supervisor.fleet.shutdown:
            failed = sum(attempt.problem is not None for attempt in attempts)
            self._bus.publish("daemon-ready", started=len(attempts) - failed, failed=failed)

    async def _wait_for_shutdown(self) -> Shutdown:
        supervisor, begun = self._supervisor, asyncio.Event()
        self._bus.subscribers.append(lambda _: begun.set() if supervisor.fleet.shutdown else None)
        while not (shutdown := supervisor.fleet.shutdown):
            await begun.wait()
        # The policy ends it sooner. This limit holds even if the policy has a bug.
        while (left := shutdown.ends + KILL_WAIT + 0.5 - supervisor.clock.now()) > 0:
            try:
                await asyncio.wait_for(
                    supervisor.finished.wait(), min(left, _WAITING_REPORT_INTERVAL)
                )
                break
            except asyncio.TimeoutError:
                names = text.listed(instance.name for instance in shutdown.remaining)
                time_left = text.duration(round(shutdown.ends - supervisor.clock.now()))
                self._bus.publish("still-draining", waiting_for=names, time_left=time_left)
        return shutdown

    async def _finish(self, shutdown: Shutdown) -> int:
        supervisor, until = self._supervisor, monotonic() + PARTING_TIME
        exit_code = shutdown.exit_code or int(not shutdown.finished)
        for active in list(supervisor.by_token.values()):
            active.kill()
            active.close()
        self._bus.publish(
            "daemon-exiting",
            "error" if exit_code else "info",
            why=shutdown.why,
            exit_code=exit_code,
            killed=shutdown.killed or None,
        )
        reason = shutdown.why + (
            f"; killed {text.listed(shutdown.killed)}" if shutdown.killed else ""
        )
        path = supervisor.config.daemon.termination_log
        supervisor.incidents.after_writing(partial(write_termination_log, path, reason))
        closing = [supervisor.background(service.close()) for service in self._services]
        if closing:
            await asyncio.wait(closing, timeout=PARTING_TIME - 0.5)
        strays = await self._kill_strays(until) if not supervisor.by_token else True
        if not strays:
            supervisor.ledger.clear()
        while supervisor.incidents.is_writing and monotonic() < until:
            await asyncio.sleep(0.002)
        # A reader that is slow but still reading may use what is left of the drain.
        drain_left = 0 if self._interrupts > 1 else shutdown.ends - supervisor.clock.now()
        await self._destinations.flush(max(until, monotonic() + max(drain_left, 0.1)))
        self._actions.say_farewell(exit_code, shutdown.killed)
        return exit_code

    async def _kill_strays(self, until: float) -> bool:
        """Those that could be traced to no run. True if any are left."""
        killed: set[int] = set()
        with contextlib.suppress(OSError):
            while (strays := self._supervisor.trees.kill_strays()) and monotonic() < until:
                killed.update(strays)
                await asyncio.sleep(0.002)
            if killed:
                self._bus.publish("strays-killed", "warning", pids=sorted(killed)[:20])
            return bool(strays)
        return True

    def _on_interrupt(self) -> None:
        self._interrupts += 1
        self._supervisor.shut_down("SIGINT; a second Ctrl-C kills at once")
        if self._interrupts > 1 and (shutdown := self._supervisor.fleet.shutdown):
            shutdown.hurry()

    def _on_hangup(self) -> None:
        async def reload() -> None:
            with contextlib.suppress(UserError):  # it has been published
                await self._reloader.reload()

        if self._began:
            self._supervisor.background(reload())

    def _on_loop_error(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception") or RuntimeError(context["message"])
        if is_shortage(error):
            self._bus.warn("host-exhausted", problem=str(error))
        else:
            self._bus.report_bug(error)
