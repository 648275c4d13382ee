"""Decides which events are worth an alert, words them, and sums up storms."""

import asyncio
import os
from dataclasses import dataclass, field

from supervisord_lite import text
from supervisord_lite.daemon.deliveries import Deliveries
from supervisord_lite.daemon.events import Event
from supervisord_lite.daemon.supervisor import Supervisor

# Each kind of alert, with what it says of its subject. An incident's kind is its reason; those left
# out are a graceful recycling, or are told as `fatal` and `forced-kill`.
_WORDING = {
    "stall": "stalled",
    "crash": "crashed",
    "start-timeout": "did not become ready",
    "spawn-failed": "could not be spawned",
    "fatal": "will not be restarted",
    "forced-kill": "had to be killed",
    "unkillable": "cannot be killed",
    "dead-letter": "has a new dead letter",
    "daemon-exiting": "has exited",
}
_MOST_SUBJECTS = 50
_LONGEST_QUOTE = 500
# Chat services obey <!channel> and <links> even in a code span, and a backtick would end the span.
_INERT = str.maketrans("<>`", "\u2039\u203a'")


@dataclass
class _Storm:
    """What has happened of one kind since its last alert."""

    timer: asyncio.TimerHandle
    count: int = 0
    latest: Event = field(default_factory=dict)
    subjects: dict[str, None] = field(default_factory=dict)


class Alerts:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._deliveries = Deliveries(supervisor)
        self._storms: dict[str, _Storm] = {}

    async def start(self) -> None:
        await self._deliveries.prepare()

    async def close(self) -> None:
        for kind, storm in self._storms.items():
            storm.timer.cancel()
            self._sum_up(kind, storm)
        await self._deliveries.close()

    def on_event(self, event: Event) -> None:
        kind = event["reason"] if event["event"] == "incident" else event["event"]
        if kind not in _WORDING:
            return
        # Exit code 1 for a forced kill has been told as such.
        if kind == "daemon-exiting" and event["exit_code"] <= bool(event["killed"]):
            return
        if storm := self._storms.get(kind):
            storm.count, storm.latest = storm.count + 1, event
            if len(storm.subjects) < _MOST_SUBJECTS:
                storm.subjects[_subject(event)] = None
        else:
            self._open_window(kind)
            self._send(kind, event, _sentence(kind, event), 1, [_subject(event)])

    def _open_window(self, kind: str) -> None:
        window = self._supervisor.config.alerts.window
        timer = asyncio.get_running_loop().call_later(window, self._close_window, kind)
        self._storms[kind] = _Storm(timer)

    def _close_window(self, kind: str) -> None:
        if (storm := self._storms.pop(kind)).count:
            self._open_window(kind)
            self._sum_up(kind, storm)

    def _sum_up(self, kind: str, storm: _Storm) -> None:
        if storm.count:
            sentence = _sentence(kind, storm.latest)
            if storm.count > 1:
                among = text.listed(storm.subjects)
                sentence = f"{storm.count} more {kind} events ({among}). The latest: {sentence}"
            self._send(kind, storm.latest, sentence, storm.count, list(storm.subjects))

    def _send(self, kind: str, event: Event, words: str, count: int, subjects: list[str]) -> None:
        host, name = os.uname().nodename, self._supervisor.config.daemon.name
        sender = f"{name} on {host}" if name else host
        about = {"kind": kind, "count": count, "subjects": subjects, "host": host, "daemon": name}
        self._deliveries.send({"text": f"[{sender}] {words}", **about, **event})


def _subject(event: Event) -> str:
    if "queue" in event:
        return f"queue {_quoted(event['queue'])}"
    return str(event.get("instance", "the daemon"))


def _sentence(kind: str, event: Event) -> str:
    problem, reading = event.get("problem") or event.get("why") or "", event.get("reading") or ""
    details = [reading] if reading.startswith(problem) else [problem, reading]
    sentence = f"{_subject(event)} {_WORDING[kind]}"
    if event.get("task"):
        sentence += f" in task {_quoted(event['task'])}"
    if "job" in event:
        sentence += f", job {event['job']}"
    said = "; ".join(filter(None, details))
    return f"{sentence}: {_quoted(said)}" if said else sentence


def _quoted(words: str) -> str:
    """A worker's words, which must not mention, link or format anything in a chat."""
    return f"`{text.printable(words[:_LONGEST_QUOTE]).translate(_INERT)}`"
