"""Replies that free their generation however they end, a hang-up included."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec
from fastapi import Response
from sse_starlette import EventSourceResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from server.generation import Generation

_SEND_TIMEOUT = 60  # seconds that a client may leave its stream unread
# Legal inside a JSON string, but clients that use str.splitlines() would cut the event there.
_LINE_BREAKS = {c.encode(): rb"\u%04x" % ord(c) for c in "\x85\u2028\u2029"}


def event(payload: Any) -> bytes:
    """One server-sent event."""
    data = msgspec.json.encode(payload)
    if not data.isascii():
        for line_break, escape in _LINE_BREAKS.items():
            data = data.replace(line_break, escape)
    return b"data: %b\n\n" % data


class EventStream(EventSourceResponse):
    def __init__(self, generation: Generation, events: AsyncIterator[bytes]) -> None:
        super().__init__(events, sep="\n", send_timeout=_SEND_TIMEOUT)
        self._generation = generation

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:  # not in the generator, whose `finally` never runs if it never started
            self._generation.close()


class WholeReply(Response):
    def __init__(self, generation: Generation, build: Callable[[], Awaitable[Any]]) -> None:
        super().__init__()
        self._generation = generation
        self._build = build

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message left to receive is the disconnect.
        hang_up, reply = asyncio.ensure_future(receive()), asyncio.ensure_future(self._build())
        try:
            await asyncio.wait([hang_up, reply], return_when=asyncio.FIRST_COMPLETED)
            if reply.done():
                body = msgspec.json.encode(reply.result())
                await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            hang_up.cancel()
            reply.cancel()
            self._generation.close()


class BodiesAreJson:
    """Middleware: `curl -d` labels its JSON a form, and no route takes anything but JSON."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            others = [header for header in scope["headers"] if header[0] != b"content-type"]
            scope["headers"] = [*others, (b"content-type", b"application/json")]
        await self._app(scope, receive, send)
