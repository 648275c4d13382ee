"""What a reload has to do, worked out without doing any of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from supervisord_lite.config.spec import WorkerSpec
from supervisord_lite.config.tables import settings
from supervisord_lite.policy.instance import Instance
from supervisord_lite.policy.machine import Phase
from supervisord_lite.policy.worker import Worker

_KEYS = settings(WorkerSpec)
_LAUNCH_KEYS = [key for key, setting in _KEYS.items() if not setting.live]
_WATCH_KEYS = ["heartbeat_timeout", "probe", "ready"]

# A digest of what an instance's env files hold now, by worker and number.
EnvDigests = Mapping[tuple[str, int], int]


@dataclass(slots=True)
class Change:
    name: str
    action: str  # add, remove, update or restart
    keys: list[str] = field(default_factory=list)
    restarts: list[Instance] = field(default_factory=list)


def plan(
    workers: Mapping[str, Worker], specs: Mapping[str, WorkerSpec], digests: EnvDigests
) -> list[Change]:
    present = {name: worker for name, worker in workers.items() if not worker.removed}
    changes = [Change(name, "remove") for name in present if name not in specs]
    for name, spec in specs.items():
        if name not in present:
            changes.append(Change(name, "add"))
            continue
        worker = present[name]
        keys = dict.fromkeys(_differing(worker.spec, spec, list(_KEYS)))
        restarts = []
        for instance in worker.members()[: count_after(worker, spec)]:
            if instance.wanted and (why := _restart_reasons(instance, spec, digests)):
                keys.update(dict.fromkeys(why))
                restarts.append(instance)
        # Those that are down go first: trying the change on them costs nothing.
        restarts.sort(key=lambda instance: instance.phase is Phase.RUNNING)
        if keys:
            changes.append(Change(name, "restart" if restarts else "update", list(keys), restarts))
    return changes


def count_after(worker: Worker, spec: WorkerSpec) -> int:
    """An operator's `scale` stands until `count` itself changes."""
    return worker.count if spec.count == worker.spec.count and not worker.removed else spec.count


def adopt(instance: Instance, spec: WorkerSpec) -> None:
    """Applies what can be applied to the present process, and keeps the rest for its restart."""
    old = instance.spec
    kept = _LAUNCH_KEYS + (_WATCH_KEYS if _watches_closer(instance, spec) else [])
    if differing := _differing(old, spec, kept):
        instance.spec = replace(spec, **{key: getattr(old, key) for key in differing})
        instance.upgrade = spec
    else:
        instance.spec, instance.upgrade = spec, None
    if instance.run and instance.spec.timeout != old.timeout:
        instance.run.watchdog.timeout = instance.spec.timeout
    if instance.run and instance.spec.probe != old.probe:
        instance.run.watchdog.refresh(instance.world.now())


def _differing(old: WorkerSpec, new: WorkerSpec, keys: list[str]) -> list[str]:
    return [] if old == new else [key for key in keys if getattr(old, key) != getattr(new, key)]


def _restart_reasons(instance: Instance, spec: WorkerSpec, digests: EnvDigests) -> list[str]:
    reasons = _differing(instance.spec, spec, _LAUNCH_KEYS)
    if _watches_closer(instance, spec):
        reasons += _differing(instance.spec, spec, _WATCH_KEYS)
    digest = digests.get((spec.name, instance.number))
    never_read = instance.env_digest is None and instance.phase in (Phase.WAITING, Phase.SPAWNING)
    if digest is not None and digest != instance.env_digest and not never_read:
        reasons.append("env_file")
    return reasons


def _watches_closer(instance: Instance, spec: WorkerSpec) -> bool:
    """Whether the new watch could kill a healthy process that was started under the old one."""
    old, run = instance.spec, instance.run
    if run is None:
        return False
    if (old.readiness == "exit") != (spec.readiness == "exit"):
        return True
    if spec.timeout is None:
        return False
    if old.timeout is None or spec.timeout < old.timeout or (old.probe and not spec.probe):
        return True
    return spec.must_beat and not old.must_beat and not run.watchdog.armed
