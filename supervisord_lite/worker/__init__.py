"""Optional helpers that run inside a worker, with or without a supervisor."""

from supervisord_lite.worker.crashes import CrashHandlers, install_crash_handlers
from supervisord_lite.worker.lifecycle import Lifecycle
from supervisord_lite.worker.loop_beat import LoopBeat, beat_from_loop
from supervisord_lite.worker.waiting import Hold
from supervisord_lite.worker.watchdog import Watchdog

__all__ = [
    "CrashHandlers",
    "Hold",
    "Lifecycle",
    "LoopBeat",
    "Watchdog",
    "beat_from_loop",
    "install_crash_handlers",
]
