"""Probes beat for programs that cannot."""

import asyncio
import os
import socket
from collections.abc import Iterable
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from supervisord_lite.config.expand import fill
from supervisord_lite.config.spec import Probe, WorkerSpec
from supervisord_lite.config.values import parse_address
from supervisord_lite.errors import UserError
from supervisord_lite.policy.machine import LIVE, Phase
from supervisord_lite.system import environment, spawn

if TYPE_CHECKING:
    from supervisord_lite.daemon.runs import ActiveRun

_STARTING_INTERVAL = 0.1
_STARTING_SLOWDOWN = 1.3
_READINESS_CHECK = 0.5
# Probes overlap, so that neither a slow answer nor one that never comes costs a healthy run.
# Unanswered ones are spread over the timeout, which leaves about this many in flight.
_MOST_AT_ONCE = 4


def prepare(specs: Iterable[WorkerSpec]) -> None:
    """Loads what their probes need. That is too slow for the loop once it has workers to watch."""
    if any(spec.probe and spec.probe.http for spec in specs):
        import_module("aiohttp")


async def keep_probing(active: "ActiveRun", probe: Probe) -> None:
    instance, loop = active.instance, asyncio.get_running_loop()
    flying: set[asyncio.Task[None]] = set()
    pause = min(_STARTING_INTERVAL, probe.interval)

    def is_live() -> bool:
        return instance.run is active.run and instance.phase in LIVE

    try:
        while is_live():
            began, starting = loop.time(), instance.phase is Phase.STARTING
            patience = active.run.watchdog.timeout or probe.interval * _MOST_AT_ONCE
            flying.add(attempt := active.supervisor.background(_attempt(active, probe, patience)))
            attempt.add_done_callback(flying.discard)
            await asyncio.wait([attempt], timeout=max(probe.interval, patience / _MOST_AT_ONCE))
            if not attempt.done():
                active.probe_problem = "no answer"
            if starting and active.probe_problem:
                await _wait_while_starting(active, began + pause)
                pause = min(pause * _STARTING_SLOWDOWN, probe.interval)
            else:
                await asyncio.sleep(began + probe.interval - loop.time())
    finally:
        if not is_live():  # after a reload, the answers that are on their way still count
            for attempt in flying:
                attempt.cancel()


async def _wait_while_starting(active: "ActiveRun", until: float) -> None:
    """Once a run has said that it is ready, a failure from before then is out of date."""
    loop = asyncio.get_running_loop()
    while active.instance.phase is Phase.STARTING:
        if (left := until - loop.time()) <= 0:
            return
        await asyncio.sleep(min(left, _READINESS_CHECK))
    active.probe_problem = None


async def _attempt(active: "ActiveRun", probe: Probe, patience: float) -> None:
    try:
        problem = await asyncio.wait_for(_try(active, probe), patience)
    except asyncio.TimeoutError:  # later attempts have had their say since
        return
    except UserError as error:
        problem = str(error)
    except OSError as error:
        problem = os.strerror(error.errno) if error.errno and error.errno > 0 else str(error)
        if spawn.is_shortage(error):  # our failure, not the worker's
            active.signs.excuse_silence()
            active.supervisor.bus.warn(
                "probe-not-run", instance=active.instance.name, problem=problem
            )
    active.probe_problem = problem
    if problem is None:
        active.signs.probe_passed()
        active.supervisor.settle_soon()


async def _try(active: "ActiveRun", probe: Probe) -> str | None:
    """What went wrong, or None."""
    spec, number = active.instance.spec, active.instance.number
    if probe.exec:
        done = await active.supervisor.commands.run(partial(_launch, spec, number, probe.exec))
        said = done.output.strip().rpartition("\n")[2][:200]
        return (
            f"exit code {done.returncode}: {said}".removesuffix(": ") if done.returncode else None
        )
    if probe.tcp:
        host, port = parse_address(fill(probe.tcp, number))
        await _connect(host or "localhost", port)
        return None
    assert probe.http
    return await _get(fill(probe.http, number))


def _launch(spec: WorkerSpec, number: int, command: tuple[str, ...]) -> spawn.Launch:
    """As the worker's user, in its directory and with its environment, but not its channels."""
    launch = spawn.worker_launch(spec, number, environment.from_files(spec, number), {})
    launch.arguments = [fill(argument, number) for argument in command]
    return launch


async def _connect(host: str, port: int) -> None:
    try:
        transport, _ = await asyncio.get_running_loop().create_connection(
            asyncio.Protocol, host, port
        )
    except (UnicodeError, socket.gaierror):
        raise UserError(f"cannot resolve {host}") from None
    transport.close()


async def _get(url: str) -> str | None:
    import aiohttp

    try:
        async with aiohttp.request("GET", url, allow_redirects=False) as response:
            return None if response.status < 400 else f"HTTP status {response.status}"
    except aiohttp.ClientSSLError:
        return "the TLS handshake failed, or the certificate is not trusted"
    except UnicodeError:
        return "cannot resolve the host"
    except aiohttp.ClientConnectorError as error:
        raise error.os_error from None
    except aiohttp.ClientError as error:
        return type(error).__name__  # its text may hold the URL, and that a password
