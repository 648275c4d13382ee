"""Probes beat for programs that cannot."""

import asyncio
import os
import socket
from functools import partial
from typing import TYPE_CHECKING

from supervisord_lite import text
from supervisord_lite.config.expand import fill
from supervisord_lite.config.spec import Probe, WorkerSpec
from supervisord_lite.config.values import parse_address
from supervisord_lite.errors import UserError
from supervisord_lite.policy.machine import LIVE, Phase
from supervisord_lite.system import environment, spawn

if TYPE_CHECKING:
    from supervisord_lite.daemon.runs import ActiveRun

_STARTING_INTERVAL = 0.1
# Probes overlap, so that neither a slow answer nor one that never comes costs a healthy run.
_MOST_AT_ONCE = 4


async def keep_probing(active: "ActiveRun", probe: Probe) -> None:
    instance, loop = active.instance, asyncio.get_running_loop()
    flying: set[asyncio.Task[None]] = set()
    pause, last = min(_STARTING_INTERVAL, probe.interval), float("-inf")
    try:
        while instance.phase in LIVE:
            starting = instance.phase is Phase.STARTING and pause < probe.interval
            due = loop.time() >= last + probe.interval * 0.99 or (starting and not flying)
            if due and len(flying) < _MOST_AT_ONCE:
                last = loop.time()
                flying.add(attempt := active.supervisor.background(_attempt(active, probe)))
                attempt.add_done_callback(flying.discard)
            await asyncio.sleep(
                pause if starting else max(last + probe.interval - loop.time(), 0.01)
            )
            pause *= 1.3
    finally:
        for attempt in flying:
            attempt.cancel()


async def _attempt(active: "ActiveRun", probe: Probe) -> None:
    patience = active.run.watchdog.timeout or probe.interval * _MOST_AT_ONCE
    try:
        problem = await asyncio.wait_for(_try(active, probe), patience)
    except asyncio.TimeoutError:
        problem = f"no answer in {text.duration(patience)}"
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
    except aiohttp.ClientConnectorError as error:
        raise error.os_error from None
    except aiohttp.ClientError as error:
        return type(error).__name__  # its text may hold the URL, and that a password
