"""One line that says what the evidence shows, and nothing that it does not."""

import os
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from supervisord_lite import text
from supervisord_lite.daemon import stacks
from supervisord_lite.daemon.stacks import Frame, Section

if TYPE_CHECKING:
    from supervisord_lite.system.facts import ProcessFacts

_SPINNING = 70.0
_LIBRARY = re.compile(
    r"/lib(64)?/python3|-packages/|/node_modules/|^node:|^<frozen |supervisord_lite/"
)
_RUNTIME = re.compile(r"/lib(64)?/python3[.\d]*/(?!.*-packages/)|^node:|^<frozen ")
_PARKED = re.compile(r"/(threading|queue|futures/thread|worker/signals)\.py$")
_HALTED = {"stopped": "stopped by a signal", "tracing-stop": "stopped by a debugger"}


@dataclass(slots=True)
class Evidence:
    """Filled in as it arrives, so that a kill which cannot wait still keeps a part."""

    processes: list["ProcessFacts"] = field(default_factory=list)
    stacks: dict[int, list[Section]] = field(default_factory=dict)

    def stack_text(self) -> str:
        several = len(self.stacks) > 1
        return "\n".join(
            (f"== Process {pid} ==\n" if several else "") + stacks.render(sections)
            for pid, sections in self.stacks.items()
        )


def read(evidence: Evidence) -> str | None:
    process = _subject(evidence)
    pid = process.pid if process else next(iter(evidence.stacks), 0)
    frame = _frame(_section(evidence.stacks.get(pid, []), process))
    where = f" in {frame.function} ({os.path.basename(frame.file)}:{frame.line})" if frame else ""
    if process is None:
        return f"stuck{where}" if where else None

    if process.state in _HALTED:
        doing = _HALTED[process.state] + where
    elif _is_spinning(process):
        doing = f"spinning at {min(round(process.cpu_percent or 0), 100)}% CPU{where}"
    elif process.state == "running" or (process.cpu_percent or 0) > 10:
        doing = f"running{where}"
    else:
        kernel = f" in the kernel's {process.waiting_in}" if process.waiting_in else ""
        doing = ("blocked" if process.state == "disk-sleep" else "waiting") + (where or kernel)
    if not frame:
        doing = f"{process.name} is {doing}"
    if doing.startswith("spinning"):
        return doing
    peers = [each for each in process.connections if not each.startswith("listening")]
    return f"{doing}, {text.listed(peers, 2)}" if peers else doing


def _is_spinning(process: "ProcessFacts") -> bool:
    return max(process.busy_percent or 0, process.cpu_percent or 0) >= _SPINNING


def _subject(evidence: Evidence) -> "ProcessFacts | None":
    """The process that beats; failing that, not a wrapper but what it waits for."""
    parents = {process.parent for process in evidence.processes}

    def interest(process: "ProcessFacts") -> tuple[bool, ...]:
        sections = evidence.stacks.get(process.pid, [])
        return (
            process.state in _HALTED,
            any(stacks.WORK_LOOP in section.title for section in sections),
            _is_spinning(process),
            bool(sections),
            process.pid not in parents or process.waiting_in != "do_wait",
        )

    living = [process for process in evidence.processes if process.state != "zombie"]
    return max(living, key=interest, default=None)


def _section(sections: list[Section], process: "ProcessFacts | None") -> Section | None:
    threads = [section for section in sections if section.is_thread and section.frames]
    tasks = [section for section in sections if not section.is_thread and section.frames]
    if not threads:
        return None
    thread = max(
        threads,
        key=lambda each: (stacks.WORK_LOOP in each.title, not _PARKED.search(each.frames[-1].file)),
    )
    if process and _is_spinning(process):
        return next((each for each in threads if each.tid == process.busiest_thread), thread)
    if tasks and _is_idle_loop(thread):
        return max(tasks, key=lambda task: (stacks.WORK_LOOP in task.title, _depth(task)))
    return thread


def _is_idle_loop(thread: Section) -> bool:
    innermost = thread.frames[-1]
    in_select = innermost.file.endswith("selectors.py") and len(thread.frames) > 1
    in_asyncio = "/asyncio/" in thread.frames[-2 if in_select else -1].file
    return in_asyncio or "/uvloop/" in innermost.file or "/gevent/" in innermost.file


def _depth(task: Section) -> tuple[bool, int]:
    """A task that sleeps or waits for others says less than one that is deep in a call."""
    return not task.frames[-1].file.endswith("asyncio/tasks.py"), len(task.frames)


def _frame(section: Section | None) -> Frame | None:
    """The innermost frame of the user's own code; or of a package, if that is all there is."""
    frames = section.frames[::-1] if section else []
    launcher = [f for f in frames if f.function == "<module>" and "/bin/" in f.file]
    own = (frame for frame in frames if not _LIBRARY.search(frame.file) and frame not in launcher)
    packaged = (frame for frame in frames if not _RUNTIME.search(frame.file))
    return next(own, None) or next(packaged, None) or next(iter(frames), None)
