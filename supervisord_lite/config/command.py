"""A command as users write it, turned into arguments."""

import re
import shlex
from typing import Any

from supervisord_lite.config.expand import Invalid
from supervisord_lite.config.values import Kind, Scope, string

# The kernel takes no longer argument, and splitting a longer string is slow.
MAX_COMMAND_LENGTH = 128 << 10

_PROTECTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*"|\$\{[^{}]*\}""", re.S)
_SHELL_ONLY = re.compile(r"&&|\|\||>>|\$\(|[&|;<>`]|^\s*[A-Za-z_]\w*=")


def _join_continued_lines(written: str) -> str:
    return _PROTECTED.sub(lambda found: "" if found[0] == "\\\n" else found[0], written)


def _split(written: str, scope: Scope) -> list[str]:
    if len(written) > MAX_COMMAND_LENGTH:
        raise Invalid(f"longer than the limit of {MAX_COMMAND_LENGTH} characters")
    try:
        words = shlex.split(string(_join_continued_lines(written), scope))
    except ValueError as error:
        raise Invalid(f"cannot be split into words: {str(error).lower()}") from None
    # Checked before expansion, so that a `&` inside a variable's value is only text.
    if operator := _SHELL_ONLY.search(_PROTECTED.sub("-", written)):
        raise Invalid(
            f"'{operator[0].strip()}' needs a shell, and none runs: set shell = true, or quote it"
        )
    return words


def _arguments(value: Any, scope: Scope) -> tuple[str, ...]:
    if isinstance(value, list):
        words = [str(item) if type(item) is int else string(item, scope) for item in value]
    elif isinstance(value, str):
        words = _split(value, scope)
    else:
        raise TypeError
    if not words or not words[0]:
        raise Invalid("names no program")
    return tuple(words)


def _script(value: Any, _: Scope) -> tuple[str, ...]:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise TypeError
    return ("/bin/sh", "-c", value)


COMMAND = Kind(
    _arguments,
    "a string, or an array of strings",
    {"type": ["string", "array"], "items": {"type": ["string", "integer"]}},
    secret=True,
)
SCRIPT = Kind(_script, "a string, as shell = true", {"type": "string"}, secret=True)
