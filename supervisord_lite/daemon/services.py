"""The optional parts of the daemon. Each subscribes to its events, and none can hold it up."""

from typing import Protocol

from supervisord_lite.daemon.supervisor import Supervisor


class Service(Protocol):
    async def start(self) -> None:
        """Before any worker is spawned. A UserError ends the daemon with its exit code."""

    async def close(self) -> None:
        """After the `daemon-exiting` event. It is given a few seconds at most."""


def services_for(supervisor: Supervisor) -> list[Service]:
    return []
