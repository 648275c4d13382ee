"""A real systemd of one's own, which needs no booted systemd and leaves the host's alone.

    with PrivateSystemd() as systemd:
        systemd.add_unit("nap.service", "[Service]\\nExecStart=/bin/sleep 60")
        systemd.systemctl("start", "nap.service")

It is a user manager in its own cgroup, with its own /run. Any number can run at once.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
import textwrap
import time
from pathlib import Path

MANAGER = "/lib/systemd/systemd"
PATIENCE = 30
JOIN_CGROUP = 'echo $$ > "$0/cgroup.procs" && exec "$@"'
MOUNT = """
    mount -n -t tmpfs -o mode=755 tmpfs /run && mkdir -p /run/systemd/system &&
    mount -n -t cgroup2 cgroup2 /sys/fs/cgroup && exec "$0" "$@"
"""


def cgroup_root():
    """Where cgroup2 is mounted, or None."""
    mounts = (line.split() for line in Path("/proc/mounts").read_text().splitlines())
    return next((Path(mount[1]) for mount in mounts if mount[2] == "cgroup2"), None)


def unavailable():
    """What is missing for a private systemd here, or None if one can run."""
    for program in (MANAGER, "systemctl", "unshare", "nsenter", "mount"):
        if not shutil.which(program):
            return program
    if os.geteuid() != 0:
        return "root"
    if not (root := cgroup_root()) or not os.access(root, os.W_OK):
        return "a writable cgroup2 mount"
    if subprocess.run(["unshare", "--mount", "--cgroup", "true"], capture_output=True).returncode:
        return "the right to make mount and cgroup namespaces"
    return None


class PrivateSystemd:
    """Units inherit `environment`. Their output and the manager's own go to the file `log`."""

    def __init__(self, environment=()):
        self._extra_environment = dict(environment)

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            self.folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="systemd-")))
            self.folder.chmod(0o755)  # for units with User=
            self.cgroup = cgroup_root() / self.folder.name
            self.cgroup.mkdir()
            undo.callback(self._remove_cgroup)
            self._launch()
            undo.callback(self._manager.wait)
            undo.callback(self._manager.kill)
            _wait_until(self._answers, "systemd does not answer")
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_):
        """Kills the manager and all that it started. Stop a unit first for a graceful end."""
        self._undo.close()

    def add_unit(self, name, text):
        """Saves a unit or a drop-in. One that systemd has loaded already needs `daemon-reload`."""
        path = self.units / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text) + "\n")

    def run(self, *command, check=True, timeout=90):
        """Runs a command where it sees the manager's /run."""
        result = subprocess.run(
            ["nsenter", f"--target={self.pid}", "--mount", *map(str, command)],
            env=self.env,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        if check and result.returncode:
            log = self.log.read_text(errors="replace")[-4000:]
            raise RuntimeError(f"{command} exited {result.returncode}: {result.stderr}{log}")
        return result

    def systemctl(self, *arguments, **run):
        return self.run("systemctl", "--user", *arguments, **run)

    def show(self, unit, name):
        """One property of a unit, such as MainPID or ActiveState."""
        return self.systemctl("show", "--value", f"--property={name}", unit).stdout.strip()

    def pids(self):
        """The manager and every process under it."""
        found = []
        for folder, _, _ in os.walk(self.cgroup):
            with contextlib.suppress(OSError):  # systemd removes a unit's cgroup as it ends
                found += map(int, Path(folder, "cgroup.procs").read_text().split())
        return found

    def _launch(self):
        self.units, self.log = self.folder / "units", self.folder / "systemd.log"
        (self.folder / "runtime").mkdir(mode=0o700)
        # Ordinary services require this target, so they need no DefaultDependencies=no.
        self.add_unit("basic.target", "[Unit]\nDefaultDependencies=no")
        self.env = {
            "PATH": os.environ["PATH"],
            **self._extra_environment,
            "HOME": str(self.folder),
            "XDG_RUNTIME_DIR": str(self.folder / "runtime"),
            "SYSTEMD_UNIT_PATH": str(self.units),
        }
        command = [
            *("sh", "-c", JOIN_CGROUP, self.cgroup),
            *("unshare", "--mount", "--cgroup", "sh", "-c", MOUNT),
            *(MANAGER, "--user", "--unit=basic.target"),
            *("--log-target=console", "--default-standard-output=inherit"),  # there is no journal
        ]
        with open(self.log, "ab") as log:
            self._manager = subprocess.Popen(
                command,
                env=self.env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self._manager.pid  # each step above replaces the one before

    def _answers(self):
        if self._manager.poll() is not None:
            raise RuntimeError(f"systemd exited: {self.log.read_text()}")
        return (self.folder / "runtime/systemd/private").exists() and (
            self.systemctl("is-active", "basic.target", check=False).returncode == 0
        )

    def _remove_cgroup(self):
        def removed():
            for pid in self.pids():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            for folder, _, _ in os.walk(self.cgroup, topdown=False):
                with contextlib.suppress(OSError):  # busy until its last process is gone
                    os.rmdir(folder)
            return not self.cgroup.exists()

        _wait_until(removed, f"{self.cgroup} still holds processes")


def _wait_until(condition, complaint):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{complaint} after {PATIENCE} s")
        time.sleep(0.02)
