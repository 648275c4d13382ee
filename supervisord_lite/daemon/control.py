"""The control socket. One request a connection, and one JSON object a line each way.

The daemon greets with its config file. It answers with any number of `progress` and `item` lines,
and then one last line: the result, or an `error` with its `exit_code`.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from supervisord_lite import __version__, text
from supervisord_lite.config.values import MAX_DURATION
from supervisord_lite.daemon.log import to_json
from supervisord_lite.daemon.supervisor import Supervisor
from supervisord_lite.errors import UsageError, UserError

MAX_REQUEST_SIZE = 1 << 20
MAX_CLIENTS = 128
_REQUEST_TIME = 10.0
# A follower that is this far behind misses items until it has caught up.
_MOST_UNSENT = 1 << 20

Answer = dict[str, Any]


class Request(msgspec.Struct, forbid_unknown_fields=True):
    command: str
    targets: list[Annotated[str, Meta(max_length=200)]] = []
    wait: bool = True
    rolling: bool = False
    dry_run: bool = False
    follow: bool = False
    count: Annotated[int, Meta(ge=0, le=10**9)] | None = None
    signal: Annotated[int, Meta(ge=1, le=64)] | None = None
    seconds: Annotated[float, Meta(ge=0, le=MAX_DURATION)] | None = None


class Client:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._skipped = 0

    @property
    def is_behind(self) -> bool:
        return self._writer.transport.get_write_buffer_size() > _MOST_UNSENT

    def write(self, line: Answer) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(to_json(line) + b"\n")

    async def send(self, line: Answer) -> None:
        self.write(line)
        await self._writer.drain()

    def offer(self, item: Callable[[], Answer]) -> None:
        """Never waits: a follower that is behind costs nothing, and is told what it missed."""
        if self._writer.is_closing() or self.is_behind:
            self._skipped += 1
            return
        if self._skipped:
            self._skipped = 0
            self.write({"progress": "skipped ahead, as this client could not keep up"})
        with contextlib.suppress(ConnectionError):
            self.write({"item": item()})

    async def hang_up(self) -> None:
        """Returns when the client has."""
        while await self._reader.read(4096):
            pass


Handler = Callable[[Request, Client], Awaitable[Answer]]


def parse_request(line: bytes) -> Request:
    try:
        return msgspec.json.decode(line, type=Request)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"not a valid request: {str(error)[:200]}") from None


class ControlServer:
    def __init__(self, supervisor: Supervisor, handlers: Mapping[str, Handler]) -> None:
        self._supervisor, self._handlers = supervisor, handlers
        self._server: asyncio.AbstractServer | None = None
        self._clients: set[asyncio.StreamWriter] = set()

    async def listen_on(self, bound: socket.socket) -> None:
        if self._server:
            self._server.close()
        self._server = await asyncio.start_unix_server(
            self._serve, sock=bound, limit=MAX_REQUEST_SIZE
        )

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = Client(reader, writer)
        self._clients.add(writer)
        try:
            config = self._supervisor.config.path
            client.write({"config": config, "pid": os.getpid(), "version": __version__})
            await client.send(await self._answer(reader, client))
        except (ConnectionError, asyncio.TimeoutError):
            pass
        finally:
            self._clients.discard(writer)
            writer.close()

    async def _answer(self, reader: asyncio.StreamReader, client: Client) -> Answer:
        try:
            try:
                line = await asyncio.wait_for(reader.readline(), _REQUEST_TIME)
            except ValueError:
                raise UsageError(f"request is larger than {text.size(MAX_REQUEST_SIZE)}") from None
            if len(self._clients) > MAX_CLIENTS:
                raise UserError(f"more than {MAX_CLIENTS} clients are connected")
            request = parse_request(line)
            if request.command not in self._handlers:
                raise UsageError(f"unknown command '{request.command[:50]}'")
            return await self._handlers[request.command](request, client)
        except UserError as error:
            return {"error": str(error), "exit_code": error.exit_code}
        except (ConnectionError, asyncio.TimeoutError):
            raise
        except OSError as error:
            return {"error": f"the daemon failed: {error.strerror}", "exit_code": 1}
        except Exception as error:
            self._supervisor.bus.report_bug(error)
            return {"error": f"the daemon failed: {error!r}", "exit_code": 1}
