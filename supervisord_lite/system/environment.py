"""The environment that a worker's processes get. It reads files, so it is for threads."""

import io
import os
import re
import stat
from collections import ChainMap

from supervisord_lite.config import document
from supervisord_lite.config.expand import Invalid, expand, fill
from supervisord_lite.config.spec import WorkerSpec
from supervisord_lite.errors import ConfigError
from supervisord_lite.system import paths

# What our own supervisor told us is not for our workers.
_PRIVATE = re.compile(
    r"NOTIFY_SOCKET|WATCHDOG_(USEC|PID)|LISTEN_(PID|FDS|FDNAMES)|JOURNAL_STREAM|SYSTEMD_EXEC_PID"
    r"|SV_(WORKER|INSTANCE|RUN|SLOT|STOP_SIGNAL|NOTIFY_PIPE|QUERY_SOCKET)"
)
INHERITED = {name: value for name, value in os.environ.items() if not _PRIVATE.fullmatch(name)}
_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'")


def from_files(spec: WorkerSpec, number: int) -> dict[str, str]:
    values: dict[str, str] = {}
    known = ChainMap({"SV_WORKER": spec.name}, values, INHERITED)
    for template in spec.env_file:
        from dotenv.parser import parse_stream

        path = fill(template, number)
        for line in parse_stream(io.StringIO(_read(path), newline=None)):
            written = line.original.string
            blank = written[: len(written) - len(written.lstrip())]
            where = f"env_file {path}: line {line.original.line + blank.count(chr(10))}"
            if line.error or "\0" in written or "=" in (line.key or ""):
                raise ConfigError(f"{where}: expected NAME=value")
            if line.key and line.value is not None:
                try:
                    literal = _SINGLE_QUOTED.match(written)
                    values[line.key] = (
                        line.value if literal else fill(expand(line.value, known), number)
                    )
                except Invalid as error:
                    raise ConfigError(f"{where}: {error}") from None
    return values


def digest(values: dict[str, str]) -> int:
    """Tells a reload whether the files say something new, whatever their comments and order."""
    return hash(frozenset(values.items()))


def _read(path: str) -> str:
    try:
        with paths.reach(path) as place, open(place.open(os.O_RDONLY), "rb") as file:
            mode = os.fstat(file.fileno()).st_mode
            if not stat.S_ISREG(mode) and path != os.devnull:
                raise ConfigError(f"env_file {path}: not a regular file")
            return document.decode(file.read(document.MAX_FILE_SIZE + 1), f"env_file {path}")
    except OSError as error:
        raise ConfigError(f"env_file {path}: {error.strerror}") from None
