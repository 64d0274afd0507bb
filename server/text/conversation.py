"""What every dialect's messages become: the shapes that chat templates take."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from server.text.calls import CLOSE_TAG, OPEN_TAG

Json = dict[str, Any]
Message = Json  # a role, text content, perhaps tool calls

_TOOL_INSTRUCTIONS = f"""You can call these functions:
<tools>
%s
</tools>

To call one, reply with its name and its arguments in this form:
{OPEN_TAG}
{{"name": <function name>, "arguments": <JSON object>}}
{CLOSE_TAG}"""


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: list[Message]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)


def message(role: str, content: str, calls: Sequence[Json] = ()) -> Message:
    """Templates know neither the developer role nor the function role."""
    role = {"developer": "system", "function": "tool"}.get(role, role)
    return {"role": role, "content": content} | ({"tool_calls": list(calls)} if calls else {})


def past_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """Templates write the arguments as JSON, so a string would be encoded twice."""
    arguments = arguments or {}
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = json.loads(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_result(call_id: str, content: str) -> Message:
    return message("tool", content) | {"tool_call_id": call_id}


def with_tools_as_text(messages: list[Message], tools: list[Json]) -> list[Message]:
    """For a template that would drop tools, calls or results, or has another format for them."""
    plain: list[Message] = []
    for are_results, run in groupby(messages, lambda turn: turn["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
            plain.append(message("user", "\n".join(results)))
        else:
            plain += map(_calls_as_text, run)
    if not tools:
        return plain
    instructions = _TOOL_INSTRUCTIONS % "\n".join(_dumps(tool["function"]) for tool in tools)
    if plain[0]["role"] == "system":
        instructions = f"{plain.pop(0)['content']}\n\n{instructions}"
    return [message("system", instructions), *plain]


def _calls_as_text(turn: Message) -> Message:
    calls = [
        f"{OPEN_TAG}\n{_dumps(c['function'])}\n{CLOSE_TAG}" for c in turn.get("tool_calls", ())
    ]
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
