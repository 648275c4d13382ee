"""Makes the daemon's folders again if they are deleted, as a logout or a cleaner of /tmp may do.

Without its channels a healthy shell worker could not beat, and without the lock a second daemon
could start.
"""

import asyncio
import contextlib
import os
import socket
from functools import partial
from typing import NamedTuple

from supervisord_lite.daemon.control import ControlServer
from supervisord_lite.daemon.runs import ActiveRun
from supervisord_lite.daemon.supervisor import Supervisor
from supervisord_lite.errors import UserError
from supervisord_lite.system import channels, libc
from supervisord_lite.system.channels import Channel
from supervisord_lite.system.spawn import is_shortage
from supervisord_lite.system.threads import must_succeed

# Lets `rm -r` finish.
_SETTLING_TIME = 0.1


class Repaired(NamedTuple):
    control: socket.socket | None
    queries: socket.socket | None
    channels: dict[str, Channel]
    watcher: int


async def keep_folders_whole(supervisor: Supervisor, control: ControlServer) -> None:
    try:
        watcher = _watch(supervisor)
    except OSError as error:
        supervisor.bus.warn("folders-unwatched", problem=f"inotify: {error.strerror}")
        return
    loop, removed = asyncio.get_running_loop(), asyncio.Event()
    attempts_left = 3
    spawning: list[ActiveRun] = []
    while True:
        in_doubt = removed.is_set()
        loop.add_reader(watcher, removed.set)
        await removed.wait()
        loop.remove_reader(watcher)
        removed.clear()
        await asyncio.sleep(_SETTLING_TIME)
        names = libc.removed_names(watcher)
        if not in_doubt and all(_is_unused(name, supervisor) for name in names):
            continue
        try:
            if repaired := await supervisor.disk.run(partial(_repair, supervisor)):
                os.close(watcher)
                watcher = repaired.watcher
                await _take_on(repaired, supervisor, control)
                removed.set()  # the deletion may still be going on
                spawning = [each for each in supervisor.by_token.values() if not each.channels]
            elif spawning:  # their channels may have been made just before the deletion
                spawning = [
                    a for a in spawning if not a.channels and a.token in supervisor.by_token
                ]
                removed.set()
            attempts_left = 3
        except (OSError, UserError) as error:
            attempts_left -= not is_shortage(error)
            if not attempts_left:
                supervisor.shut_down(f"its folders were deleted and cannot be remade: {error}", 1)
                return
            removed.set()


def _is_unused(name: str, supervisor: Supervisor) -> bool:
    """A name that we have removed ourselves, which is no reason to look at thousands of others."""
    token = name.partition(".")[0]
    return (
        channels.is_ours(name)
        and token not in supervisor.by_token
        and name != supervisor.queries.name
    )


def _watch(supervisor: Supervisor) -> int:
    home = supervisor.home
    return libc.watch_removals([home.runtime.path, home.state.path, home.channels_path])


def _repair(supervisor: Supervisor) -> Repaired | None:
    """In a thread."""
    home = supervisor.home
    tokens = [token for token, active in supervisor.by_token.copy().items() if active.channels]
    present = _channels_in(home.channels_path)
    lost = [
        token
        for token in tokens
        if not present >= {token, token + channels.PIPE_SUFFIX} and token in supervisor.by_token
    ]
    has_control, has_queries = os.path.exists(home.control_path), supervisor.queries.name in present
    intact = home.is_intact() and supervisor.ledger.is_intact()
    if intact and has_control and has_queries and not lost:
        return None
    home.renew()
    supervisor.ledger.renew()
    # A name that nobody listens on must not stay, or the next look would take it for whole.
    with contextlib.ExitStack() as on_failure:
        watcher = _watch(supervisor)
        on_failure.callback(os.close, watcher)
        remade = {}
        for token in lost:
            remade[token] = Channel(home.channels, token)
            on_failure.callback(remade[token].close)
            on_failure.callback(channels.unlink, home.channels, token)
        queries = None
        if not has_queries:
            on_failure.callback(channels.unlink, home.channels, supervisor.queries.name)
            queries = on_failure.enter_context(supervisor.queries.bind())
        control = None if has_control else home.bind_control()
        on_failure.pop_all()
    return Repaired(control, queries, remade, watcher)


def _channels_in(folder: str) -> set[str]:
    """A plain file is none: a shell's `>` makes one where its pipe is missing."""
    try:
        with os.scandir(folder) as entries:
            return {entry.name for entry in entries if not entry.is_file()}
    except (FileNotFoundError, NotADirectoryError):
        return set()


async def _take_on(repaired: Repaired, supervisor: Supervisor, control: ControlServer) -> None:
    if repaired.queries:
        supervisor.queries.listen_on(repaired.queries)
    for token, channel in repaired.channels.items():
        if active := supervisor.by_token.get(token):
            active.add_channel(channel)
            active.signs.excuse_silence()
        else:
            channel.close()
            unlink = partial(channels.unlink, supervisor.home.channels, token)
            supervisor.disk.submit(unlink, must_succeed)
    if repaired.control:
        await control.listen_on(repaired.control)
    supervisor.bus.warn("folders-remade", runtime_dir=supervisor.home.runtime.path)
