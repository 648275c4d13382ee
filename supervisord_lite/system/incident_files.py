"""Incidents on disk: `state_dir/incidents/INSTANCE/TIME-ID.json`. `svctl` reads them too."""

import contextlib
import json
import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from supervisord_lite.errors import UserError
from supervisord_lite.system import paths

FORMAT = 1
KEPT_PER_INSTANCE = 20
_FIELDS = {
    *("id", "instance", "reason", "problem", "reading", "time", "pid", "exit_code", "signal"),
    *("killed_by_supervisor", "requested", "task", "status", "uptime", "heartbeat_age", "history"),
    *("processes", "stack", "output"),
}
_FOLDER = "incidents"
_PASSING = "unfinished"

Incident = dict[str, Any]


class Filed(NamedTuple):
    """Sorts by time."""

    name: str
    instance: str

    @classmethod
    def of(cls, incident: Incident) -> "Filed":
        return cls(f"{int(incident['time'] * 1e6):017}-{incident['id']}.json", incident["instance"])

    @property
    def id(self) -> str:
        return self.name.partition("-")[2].removesuffix(".json")

    def matches(self, target: str) -> bool:
        """A worker, an instance, a glob, `all`, or enough of the start of an id."""
        names = (self.instance, self.instance.rpartition(":")[0], "all")
        by_id = len(target) >= 6 and self.id.startswith(target)
        return by_id or any(fnmatchcase(name, target) for name in names)


def save(state_dir: int, incident: Incident) -> None:
    with contextlib.ExitStack() as opened:
        folder = state_dir
        for name in (_FOLDER, incident["instance"]):
            folder = paths.open_own_folder(name, 0o700, folder)
            opened.callback(os.close, folder)
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with open(os.open(_PASSING, flags, 0o600, dir_fd=folder), "w") as file:
            file.write(json.dumps(incident))
        os.rename(_PASSING, Filed.of(incident).name, src_dir_fd=folder, dst_dir_fd=folder)
        # The new one is spared even if the clock has stepped back.
        others = sorted(set(os.listdir(folder)) - {Filed.of(incident).name}, reverse=True)
        for name in others[KEPT_PER_INSTANCE - 1 :]:
            os.unlink(name, dir_fd=folder)


def index(state_dir: int, wanted: Callable[[str], bool] = lambda _: True) -> list[Filed]:
    """Newest first, of the instances that are `wanted`."""
    found = []
    for instance in filter(wanted, _names(state_dir, _FOLDER)):
        names = _names(state_dir, f"{_FOLDER}/{instance}")
        found += [Filed(name, instance) for name in names if name.endswith(".json")]
    return sorted(found, reverse=True)


def choose(
    every: list[Filed], targets: list[str], instances_named: Callable[[str], list[str]]
) -> list[Filed]:
    """`instances_named` knows tags and workers with no incident, and refuses an unknown name."""
    chosen = set() if targets else set(every)
    for target in targets:
        found = [filed for filed in every if filed.matches(target)]
        names = set() if found else set(instances_named(target))
        chosen.update(found, (filed for filed in every if filed.instance in names))
    return sorted(chosen, reverse=True)


def load(state_dir: int, filed: Filed) -> Incident | None:
    """None if it has been pushed out meanwhile, or is damaged, as by a power cut."""
    try:
        path = f"{_FOLDER}/{filed.instance}/{filed.name}"
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=state_dir), "rb") as file:
            incident = json.load(file)
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(incident, dict) or not isinstance(incident.get("format"), int):
        return None
    if incident["format"] > FORMAT:
        raise UserError(f"incident {filed.id} was written by a newer version; upgrade to read it")
    return incident if incident.keys() >= _FIELDS else None


def _names(state_dir: int, path: str) -> list[str]:
    try:
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=state_dir)
    except (FileNotFoundError, NotADirectoryError):
        return []
    try:
        return os.listdir(folder)
    finally:
        os.close(folder)
