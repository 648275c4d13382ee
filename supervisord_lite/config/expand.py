"""`${NAME}` in strings, and relative paths.

The instance's number is not known when a file is read, so `${SV_INSTANCE}` becomes a marker that
`fill` replaces at each spawn. The marker is made of NULs, which no real value can hold.
"""

import os
import re
from collections.abc import Mapping

_REFERENCE = re.compile(r"\$\$\{|\$\{([^}]*)(\}?)")
_VARIABLE = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)(?::-(.*))?", re.S)
_INSTANCE = re.compile(r"SV_INSTANCE(?:\+([0-9]{1,9}))?(?::0([1-9])|:-.*)?", re.S)
_MARKER = re.compile("\0([0-9]+),([0-9])\0")


class Invalid(Exception):
    """A wrong value. The message is complete but for the file and key."""


def expand(template: str, variables: Mapping[str, str]) -> str:
    if "\0" in template:
        raise Invalid("holds a NUL character")

    def replace(reference: re.Match[str]) -> str:
        if reference[0] == "$${":
            return "${"
        inside = reference[1] if reference[2] else ""
        if "SV_WORKER" in variables and (instance := _INSTANCE.fullmatch(inside)):
            return f"\0{instance[1] or 0},{instance[2] or 0}\0"
        variable = _VARIABLE.fullmatch(inside)
        if not variable or "${" in inside:
            raise Invalid("expected ${NAME} or ${NAME:-default}; write $${ for a literal ${")
        name, default = variable.groups()
        if default is not None:
            return variables.get(name) or default
        if name not in variables:
            raise Invalid(f"${{{name}}} is not set in the environment")
        return variables[name]

    return _REFERENCE.sub(replace, template) if "${" in template else template


def fill(value: str, instance: int) -> str:
    if "\0" not in value:
        return value
    return _MARKER.sub(lambda found: str(instance + int(found[1])).zfill(int(found[2])), value)


def absolute(path: str, folder: str) -> str:
    """Leaves symlinks and `..` alone: where they lead may change before the next spawn."""
    if not path:
        raise Invalid("expected a path, not an empty string")
    parts = os.path.join(folder, os.path.expanduser(path)).split("/")
    return "/" + "/".join(part for part in parts if part not in ("", "."))
