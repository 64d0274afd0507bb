"""Finished responses, kept in memory for retrieval and for previous_response_id."""

import json
from dataclasses import dataclass

from cachetools import TTLCache

from server.api.wire import to_json
from server.errors import ApiError
from server.text.conversation import Json, Message

STORE_BYTES = 64 << 20
STORE_SECONDS = 3600


@dataclass(frozen=True, slots=True)
class _Entry:
    """As bytes, whose size is known and which the garbage collector need not walk."""

    response: bytes
    history: bytes  # the whole conversation, so that it outlives the responses before it

    def size(self) -> int:
        return len(self.response) + len(self.history)


class ResponseStore:
    """When it is full, the least recently used go first."""

    def __init__(self, capacity: int = STORE_BYTES, seconds: float = STORE_SECONDS) -> None:
        self._entries: TTLCache[tuple[bytes, str], _Entry] = TTLCache(
            capacity, seconds, getsizeof=_Entry.size
        )

    def put(self, tenant: bytes, response: Json, history: list[Message]) -> None:
        entry = _Entry(to_json(response), json.dumps(history).encode())
        if entry.size() <= self._entries.maxsize:
            self._entries[tenant, response["id"]] = entry

    def response(self, tenant: bytes, response_id: str) -> bytes:
        return self._find(tenant, response_id, "response_id").response

    def history(self, tenant: bytes, response_id: str) -> list[Message]:
        history: list[Message] = json.loads(
            self._find(tenant, response_id, "previous_response_id").history
        )
        return history

    def delete(self, tenant: bytes, response_id: str) -> None:
        self._find(tenant, response_id, "response_id")
        self._entries.pop((tenant, response_id), None)

    def _find(self, tenant: bytes, response_id: str, param: str) -> _Entry:
        if entry := self._entries.get((tenant, response_id)):
            return entry
        raise ApiError(
            f"The response {response_id!r} was not found: it has expired, was deleted or was not "
            "stored under this API key. Send the whole conversation as input.",
            param=param,
            code="previous_response_not_found" if param == "previous_response_id" else "not_found",
            status=404,
        )
