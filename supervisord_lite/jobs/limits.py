"""What may be stored."""

import json

from supervisord_lite.errors import UsageError
from supervisord_lite.text import size

PAYLOAD_LIMIT = 1024 * 1024
NAME_LIMIT = 250
DEPTH_LIMIT = 100
_LONGEST_DELAY = 1e9


class Refused(UsageError, ValueError, TypeError):
    """A payload, name or delay cannot be stored. Like `json`, it may be either kind of error."""


def check_name(what: str, name: object) -> str:
    if not isinstance(name, str):
        raise Refused(f"{what} must be a string, not {type(name).__name__}")
    if not 0 < len(name) <= NAME_LIMIT:
        raise Refused(f"{what} must have 1 to {NAME_LIMIT} characters, not {len(name)}")
    if "\0" in name or name.encode(errors="replace").decode() != name:
        raise Refused(f"{what} must be valid Unicode with no NUL character")
    return name


def check_delay(name: str, seconds: object) -> float:
    if not isinstance(seconds, int | float) or not 0 <= seconds < _LONGEST_DELAY:
        raise Refused(f"{name} must be a number of seconds, 0 or more, not {seconds!r}")
    return float(seconds)


def payload_text(payload: object) -> str:
    try:
        text = json.dumps(payload, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        length = len(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise Refused(f"the payload is not JSON: {error}") from None
    if length > PAYLOAD_LIMIT:
        raise Refused(
            f"the payload is {length:,} bytes of JSON and the limit is {size(PAYLOAD_LIMIT)}: "
            "store the data elsewhere and put a reference to it"
        )
    if text.count("[") + text.count("{") > DEPTH_LIMIT and _is_too_deep(payload):
        raise Refused(f"the payload is nested more than {DEPTH_LIMIT} levels deep")
    return text


def _is_too_deep(payload: object) -> bool:
    """What just fits on the producer's stack would not fit on a reader's."""
    level = [payload]
    for _ in range(DEPTH_LIMIT):
        level = [
            item
            for each in level
            if isinstance(each, dict | list | tuple)
            for item in (each.values() if isinstance(each, dict) else each)
        ]
    return any(isinstance(each, dict | list | tuple) for each in level)
