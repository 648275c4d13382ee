"""Lays a draft out as TOML that a person would want to keep."""

import os
from collections import Counter
from typing import Any

import tomlkit

from supervisord_lite import text
from supervisord_lite.config.document import Table
from supervisord_lite.config.importers.draft import Draft
from supervisord_lite.config.spec import WorkerSpec
from supervisord_lite.config.tables import settings

_WIDTH = 100
_NEVER_SHARED = ("command", "environment", "count", "tags", "after", "depends_on", "log_file")
_ONLY_FOR_RESTARTS = ("max_restarts", "backoff")


def to_toml(draft: Draft) -> str:
    shared = _shared(list(draft.workers.values()))
    blocks = [f"# Imported from {text.printable(os.path.basename(draft.path))}."]
    blocks += _table("daemon", draft.daemon)
    blocks += _table("defaults", _in_order({**draft.defaults, **shared}))
    for name, worker in draft.workers.items():
        own = {key: value for key, value in worker.items() if shared.get(key) != value}
        blocks += _table(f"workers.{tomlkit.key(name).as_string()}", _in_order(own))
    # Only a basic string can hold such a character, and as an escape no terminal obeys it.
    return "".join(
        char if char.isprintable() or char == "\n" else f"\\U{ord(char):08x}"
        for char in "\n\n".join(blocks) + "\n"
    )


def _shared(workers: list[Table]) -> Table:
    """The commonest value of each key that every worker sets."""
    restarted = [worker for worker in workers if worker.get("restart") != "never"]
    shared = {}
    for key in settings(WorkerSpec).keys() - _NEVER_SHARED:
        values = [each.get(key) for each in (restarted if key in _ONLY_FOR_RESTARTS else workers)]
        if len(values) < 2 or None in values:
            continue
        commonest, times = Counter(map(repr, values)).most_common(1)[0]
        # A table is merged with its default, not replaced, so it is shared by all or none.
        if times >= (len(values) if isinstance(values[0], dict) else 2):
            shared[key] = next(value for value in values if repr(value) == commonest)
    return shared


def _in_order(worker: Table) -> Table:
    return {key: worker[key] for key in settings(WorkerSpec) if key in worker}


def _table(header: str, table: Table) -> list[str]:
    lines, blocks = [], []
    for key, value in table.items():
        line = _pair(key, value)
        if len(line) > _WIDTH and isinstance(value, dict):
            blocks += _table(f"{header}.{key}", value)
        else:
            lines.append(line)
    return ["\n".join([f"[{header}]", *lines]), *blocks] if lines else blocks


def _pair(key: str, value: Any) -> str:
    return f"{tomlkit.key(key).as_string()} = {_value(value)}"


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(_pair(*pair) for pair in value.items()) + " }"
    if isinstance(value, str):
        spares_escapes = ('"' in value or "\\" in value) and "'" not in value
        return tomlkit.string(value, literal=spares_escapes and value.isprintable()).as_string()
    return str(tomlkit.item(value).as_string())
