"""JSON and server-sent events as bytes."""

import json
import uuid
from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import Response

# Legal inside a JSON string, but clients that use str.splitlines() would cut the event there.
_LINE_BREAKS = {c.encode(): rb"\u%04x" % ord(c) for c in "\x85\u2028\u2029"}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def to_json(payload: Any) -> bytes:
    try:
        return msgspec.json.encode(payload)
    except UnicodeEncodeError:  # it quotes half an emoji from the request, which UTF-8 cannot carry
        return json.dumps(payload, ensure_ascii=False).encode(errors="replace")


def json_response(
    payload: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(payload), status, headers, "application/json")


def event(payload: Any) -> bytes:
    data = to_json(payload)
    if not data.isascii():
        for line_break, escape in _LINE_BREAKS.items():
            data = data.replace(line_break, escape)
    return b"data: %b\n\n" % data


def named_event(payload: Mapping[str, Any]) -> bytes:
    return b"event: %b\n%b" % (payload["type"].encode(), event(payload))
