"""What the daemon keeps for an instance from one run to the next."""

from collections import deque
from typing import TYPE_CHECKING, Any

from supervisord_lite.config.expand import fill
from supervisord_lite.config.spec import WorkerSpec
from supervisord_lite.system.output import InstanceOutput, Outputs, Route

if TYPE_CHECKING:
    from supervisord_lite.daemon.runs import ActiveRun

_HISTORY_LENGTH = 10


class Slot:
    __slots__ = ("active", "history", "incident", "output")

    def __init__(self, name: str, outputs: Outputs) -> None:
        self.output = InstanceOutput(outputs, name)
        self.active: ActiveRun | None = None
        # How the last runs ended, oldest first.
        self.history: deque[dict[str, Any]] | tuple[()] = ()
        # The id, reason, time and reading of the latest incident.
        self.incident: dict[str, Any] | None = None

    def remember(self, ending: dict[str, Any]) -> None:
        history = self.history = self.history or deque(maxlen=_HISTORY_LENGTH)
        history.append(ending)


def route_for(spec: WorkerSpec, number: int, log_dir: str | None) -> Route:
    stdout = spec.log_file or (log_dir and f"{log_dir}/{spec.name}:{number}.log")
    named = [path for path in (spec.log_file, spec.stderr_file) if path]
    return Route(
        stdout=fill(stdout, number) if stdout else None,
        stderr=fill(spec.stderr_file, number) if spec.stderr_file else None,
        format=spec.log_format,
        max_size=spec.log_max_size,
        backups=spec.log_backups,
        exclusive=bool(stdout) and all(fill(path, number) != path for path in named),
    )
