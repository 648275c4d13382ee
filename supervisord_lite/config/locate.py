"""Where the config file and the daemon's folders are. The daemon and `svctl` must agree on it."""

import os
from typing import NamedTuple

from supervisord_lite.config.expand import Invalid, absolute, expand
from supervisord_lite.errors import ConfigError

PRODUCT = "supervisord-lite"
DEFAULT_FILES = (f"./{PRODUCT}.toml", f"/etc/{PRODUCT}/{PRODUCT}.toml")
CONTROL_SOCKET = "control.sock"


class Folders(NamedTuple):
    """The `[daemon]` keys that say where a daemon lives."""

    name: str | None = None
    runtime_dir: str | None = None
    state_dir: str | None = None

    def runtime_choices(self, uid: int) -> list[str]:
        """Best first: the daemon takes the first that it can use, and `svctl` tries each."""
        if self.runtime_dir:
            return [self.runtime_dir]
        user = os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{uid}"
        return self._choices("RUNTIME_DIRECTORY", "/run", user, uid, "")

    def state_choices(self, uid: int) -> list[str]:
        if self.state_dir:
            return [self.state_dir]
        user = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
        return self._choices("STATE_DIRECTORY", "/var/lib", user, uid, "-state")

    def _choices(self, variable: str, system: str, user: str, uid: int, suffix: str) -> list[str]:
        folder = f"{PRODUCT}-{self.name}" if self.name else PRODUCT
        choices = [f"{base}/{folder}" for base in ([system, user] if uid == 0 else [user])]
        if from_systemd := os.environ.get(variable, "").partition(":")[0]:
            shared = self.name and os.path.basename(from_systemd) != folder
            choices.insert(0, f"{from_systemd}/{self.name}" if shared else from_systemd)
        for temporary in dict.fromkeys([os.environ.get("TMPDIR") or "/tmp", "/tmp"]):
            choices.append(f"{temporary}/{folder}-{uid}{suffix}")
        return [choice for choice in choices if choice.startswith("/")]


def default_file() -> str | None:
    return next((os.path.abspath(path) for path in DEFAULT_FILES if os.path.exists(path)), None)


def is_planted(folder: str) -> bool:
    """Whether another user made this default folder first, in a place where anyone can."""
    try:
        open_to_all = os.stat(os.path.dirname(folder)).st_mode & 0o002
        return bool(open_to_all) and os.lstat(folder).st_uid not in (0, os.geteuid())
    except OSError:
        return False


def folders_of(path: str) -> Folders:
    from supervisord_lite.config.document import read_table

    table = read_table(path, "daemon")
    found = {}
    for key in table.keys() & Folders._fields:
        try:
            if not isinstance(table[key], str):
                raise Invalid("expected a string")
            value = expand(table[key], os.environ)
            found[key] = value if key == "name" else absolute(value, os.path.dirname(path))
        except Invalid as error:
            raise ConfigError(f"{path}: daemon.{key}: {error}") from None
    return Folders(**found)
