"""Tool calls in a model's text, with one result however the text is split.

A call is `{"name": ..., "arguments": {...}}`. Qwen2.5 puts it between tags. Qwen2.5-Coder often
leaves it bare or in a code fence, at the start of a line. Once a call has opened, the grammar of
tools.py allows nothing but well-formed calls. It is built from the patterns here, so that the two
agree on where that is.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import regex

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"
FENCE = r"```[a-z]{0,8}\n"
GAP = r"[ \n]{0,8}"

_HEADER_END = re.compile(rf'"([^"]+)",{GAP}"arguments":\s*(?=\{{)')


def header(names: Iterable[str]) -> str:
    """The pattern of a call up to its arguments."""
    choice = "|".join(name.replace(".", r"\.") for name in names)
    return rf'\{{{GAP}"name": ?"(?:{choice})",{GAP}"arguments":'


def call_opening(names: Iterable[str], after_text: bool) -> regex.Pattern[str]:
    """What opens the first call. The parser puts a line break before the reply."""
    if not after_text:  # the reply may be JSON instead, in which no line can begin with a tag
        return regex.compile(rf"\n{OPEN_TAG}")
    return regex.compile(rf"{GAP}(?:{OPEN_TAG}|\n(?:{FENCE})?{header(names)})")


@dataclass(slots=True)
class CallDelta:
    index: int
    name: str | None  # in a call's first delta only
    arguments: str  # the model's own text


class CallParser:
    """Passes on the text before the first call, and collects the calls."""

    def __init__(self, opening: regex.Pattern[str]) -> None:
        self._opening = opening
        self._held, self._padding = "\n", 1
        self._deltas: list[CallDelta] = []
        self._depth = 0  # of braces, inside arguments
        self._in_string = self._escaped = False
        self.opened = False
        self.count = 0

    def push(self, text: str) -> str:
        """The text that cannot be part of a call."""
        text, self._held = self._held + text, ""
        if self.opened:
            self._read_calls(text)
            return ""
        match = self._opening.search(text, partial=True)
        start = match.start() if match else len(text)
        if match and not match.partial:
            self.opened = True
            self._read_calls(text[start:])
        else:
            self._held = text[start:]
        plain = text[self._padding : start]
        if start:
            self._padding = 0
        return plain

    def flush(self) -> str:
        """What was held back because it might have opened a call."""
        held, self._held = self._held, ""
        return "" if self.opened else held[self._padding :]

    def take(self) -> list[CallDelta]:
        """What the calls have gained, at most one delta for each."""
        deltas, self._deltas = self._deltas, []
        return deltas

    def _read_calls(self, text: str) -> None:
        while text:
            if not self._depth:
                if not (match := _HEADER_END.search(text)):
                    self._held = text
                    return
                self._deltas.append(CallDelta(self.count, match[1], ""))
                self.count += 1
                text = text[match.end() :]
            elif not self._deltas:
                self._deltas.append(CallDelta(self.count - 1, None, ""))
            end = self._scan_arguments(text)
            self._deltas[-1].arguments += text[:end]
            text = text[end:]

    def _scan_arguments(self, text: str) -> int:
        """How much of the text belongs to the arguments."""
        for end, character in enumerate(text, start=1):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return end
        return len(text)
