"""Output lines with their time and instance, as log files and `svctl logs` show them."""

import time
from functools import lru_cache


@lru_cache(maxsize=4)
def _to_the_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def timestamp(epoch: float) -> str:
    return f"{_to_the_second(int(epoch))}.{int(epoch % 1 * 1000):03}Z"


def as_text(lines: bytes, instance: str, epoch: float | None) -> bytes:
    """`lines` ends with a newline."""
    prefix = f"{instance} | " if epoch is None else f"{timestamp(epoch)} {instance} | "
    stamp = prefix.encode()
    return b"".join([stamp, memoryview(lines.replace(b"\n", b"\n" + stamp))[: -len(stamp)]])


def as_json(lines: bytes, instance: str, epoch: float) -> bytes:
    from msgspec.json import encode

    opening = b'{"time":"%s","instance":%s,"line":' % (timestamp(epoch).encode(), encode(instance))
    encoded = map(encode, lines[:-1].decode(errors="backslashreplace").split("\n"))
    return opening + (b"}\n" + opening).join(encoded) + b"}\n"
