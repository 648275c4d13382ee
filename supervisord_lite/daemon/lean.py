"""Keeps libraries that the daemon does not use out of its memory."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# structlog imports the first six if they are installed (6 MB), and asyncio imports ssl (4 MB).
_UNUSED = ("rich", "pygments", "colorama", "better_exceptions", "greenlet", "twisted", "ssl")


@contextmanager
def imports() -> Iterator[None]:
    """Within it, those look as if they were not installed."""
    hidden = [name for name in _UNUSED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def enable_tls() -> None:
    """For probes and webhooks, which a reload may bring at any time."""
    import ssl
    from asyncio import base_events, selector_events, sslproto

    if vars(sslproto)["ssl"] is None:
        importlib.reload(sslproto)
        for module in (base_events, selector_events):
            vars(module)["ssl"] = ssl
