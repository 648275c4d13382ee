"""`depends_on` and `after`: resolves their tags, and sorts the workers by them."""

from graphlib import CycleError, TopologicalSorter

from msgspec.structs import replace

from supervisord_lite import text
from supervisord_lite.config.spec import WorkerSpec
from supervisord_lite.config.tables import WrongKey

MAX_DEPENDENCIES = 1_000_000

_KEYS = ("depends_on", "after")
_LONGEST_CYCLE_SHOWN = 20


class WrongOrder(WrongKey):
    def __init__(self, worker: str, key: str, problem: str) -> None:
        super().__init__(f"workers.{worker}.{key}", problem)
        self.worker = worker


def in_start_order(workers: dict[str, WorkerSpec]) -> dict[str, WorkerSpec]:
    """The same workers, each after those that it waits for, and with names in place of tags."""
    members = {name: [name] for name in workers}
    for name, spec in workers.items():
        for tag in spec.tags:
            members.setdefault(f"@{tag}", []).append(name)
    _check_targets(workers, members)
    resolved = {name: _without_tags(spec, members) for name, spec in workers.items()}

    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(resolved, ()))
    for name, spec in resolved.items():
        sorter.add(name, *spec.predecessors)
    try:
        return {name: resolved[name] for name in sorter.static_order()}
    except CycleError as error:
        cycle = error.args[1][::-1]
        key = "depends_on" if cycle[1] in resolved[cycle[0]].depends_on else "after"
        if len(cycle) > _LONGEST_CYCLE_SHOWN:
            cycle[_LONGEST_CYCLE_SHOWN - 2 : -1] = ["..."]
        raise WrongOrder(cycle[0], key, f"a cycle: {' -> '.join(cycle)}") from None


def _check_targets(workers: dict[str, WorkerSpec], members: dict[str, list[str]]) -> None:
    total = 0
    for name, spec in workers.items():
        for key in _KEYS:
            for target in getattr(spec, key):
                if target not in members:
                    hint = text.suggestion(target, members)
                    raise WrongOrder(name, key, f"there is no worker '{target}'{hint}")
                total += len(members[target])
            if total > MAX_DEPENDENCIES:
                raise WrongOrder(name, key, f"past the limit of {MAX_DEPENDENCIES} dependencies")


def _without_tags(spec: WorkerSpec, members: dict[str, list[str]]) -> WorkerSpec:
    def names(targets: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for target in targets for name in members[target]))

    return replace(spec, depends_on=names(spec.depends_on), after=names(spec.after))
