"""Takes alerts to the command and the webhook. Each goes its own way, so none waits for another."""

import asyncio
import contextlib
import os
import random
from collections.abc import Awaitable, Callable
from importlib import import_module
from time import monotonic
from typing import TYPE_CHECKING

from supervisord_lite import jitter, text
from supervisord_lite.daemon.events import Event
from supervisord_lite.daemon.log import to_json
from supervisord_lite.daemon.services import complaint
from supervisord_lite.daemon.supervisor import Supervisor
from supervisord_lite.errors import UserError
from supervisord_lite.policy.shutdown import PARTING_TIME
from supervisord_lite.system import procfs
from supervisord_lite.system.spawn import Launch

if TYPE_CHECKING:
    import aiohttp

TRIES = 8
MOST_UNDER_WAY = 32
_TRY_TIME = 30.0
_LAST_CHANCE = PARTING_TIME - 0.75
_LAST_CHANCE_PAUSE = 0.5

# Returns what went wrong, or None.
Carrier = Callable[[bytes], Awaitable[str | None]]


class Deliveries:
    """The config is read at each try, so a reload that mends a receiver saves its retries."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._carriers: dict[str, Carrier] = {"command": self._run, "webhook": self._post}
        self._under_way: dict[str, dict[asyncio.Task[None], None]] = {
            receiver: {} for receiver in self._carriers
        }
        self._closing = asyncio.Event()
        self._command_ended = float("-inf")
        self._session: aiohttp.ClientSession | None = None

    async def prepare(self) -> None:
        """Loads the HTTP client off the loop, and ahead of a daemon's last seconds."""
        if self._supervisor.config.alerts.webhook and not self._session:
            await self._supervisor.disk.run(lambda: import_module("aiohttp"))
            import aiohttp

            # One session looks a name up once at a time, so a dead resolver holds one thread.
            self._session = self._session or aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(force_close=True), trust_env=True
            )

    def send(self, alert: Event) -> None:
        for receiver, tasks in self._under_way.items():
            if getattr(self._supervisor.config.alerts, receiver):
                if len(tasks) >= MOST_UNDER_WAY:
                    del tasks[oldest := next(iter(tasks))]
                    oldest.cancel()
                tasks[self._supervisor.background(self._deliver(receiver, alert))] = None

    async def close(self) -> None:
        self._closing.set()
        until = monotonic() + _LAST_CHANCE
        if tasks := [task for each in self._under_way.values() for task in each]:
            await asyncio.wait(tasks, timeout=_LAST_CHANCE)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        # A command such as `mail` leaves the delivery to a child, which our exit would kill.
        until = min(until, self._command_ended + _TRY_TIME)
        with contextlib.suppress(OSError):
            while self._supervisor.fleet.shutdown and monotonic() < until and _has_children():
                await asyncio.sleep(0.02)
        if self._session:
            await self._session.close()

    async def _deliver(self, receiver: str, alert: Event) -> None:
        bus, body = self._supervisor.bus, to_json(alert) + b"\n"
        about = {"receiver": receiver, "alert": alert["kind"]}
        problem: str | None = "no answer"
        try:
            for step in range(TRIES):
                if step:
                    await self._pause(step - 1)
                if not (problem := await self._try(receiver, body)):
                    return
                bus.warn("alert-delayed", **about, problem=problem)
        finally:
            self._under_way[receiver].pop(asyncio.current_task(), None)  # type: ignore[arg-type]
            if problem:
                bus.publish("alert-lost", "error", **about, problem=problem)

    async def _try(self, receiver: str, body: bytes) -> str | None:
        try:
            return await asyncio.wait_for(self._carriers[receiver](body), _TRY_TIME)
        except asyncio.TimeoutError:
            return f"no answer in {text.duration(_TRY_TIME)}"
        except (UserError, OSError) as error:
            return str(error)

    async def _pause(self, step: int) -> None:
        if self._closing.is_set():
            await asyncio.sleep(_LAST_CHANCE_PAUSE)
            return
        delay = jitter.backoff(step, random.random(), initial=1, factor=3, cap=300)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._closing.wait(), delay)

    async def _run(self, body: bytes) -> str | None:
        config = self._supervisor.config
        if not config.alerts.command:
            return None
        launch = Launch(config.alerts.command, config.folder)
        done = await self._supervisor.commands.run(lambda: launch, body)
        self._command_ended = monotonic()
        return complaint(done) if done.returncode else None

    async def _post(self, body: bytes) -> str | None:
        """The URL is a secret, and aiohttp's errors quote it, so their text is never used."""
        await self.prepare()
        if not (url := self._supervisor.config.alerts.webhook) or not self._session:
            return None
        import aiohttp

        headers = {"Content-Type": "application/json"}
        try:
            async with self._session.post(
                url, data=body, headers=headers, allow_redirects=False
            ) as response:
                return None if response.status < 300 else f"HTTP status {response.status}"
        except aiohttp.ClientSSLError as error:
            return type(error).__name__
        except OSError as error:
            is_plain = error.errno and error.errno > 0
            return os.strerror(error.errno or 0) if is_plain else type(error).__name__
        except (aiohttp.ClientError, ValueError) as error:
            return type(error).__name__


def _has_children() -> bool:
    return bool(procfs.children(os.getpid()))
