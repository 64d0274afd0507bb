"""What a reply must look like, in llguidance's Lark syntax. The engine compiles it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from server.errors import ApiError
from server.text.conversation import Json

MAX_GRAMMAR_LENGTH = 256_000

FormatKind = Literal["json", "regex", "choice", "grammar"]

# Unbounded, a model can fill its whole answer with it. Banned, it takes to empty arrays.
_WHITESPACE = r" |\n[ \t]{0,20}"
# llguidance names the keyword in its other complaints.
_KEYWORD_OF_COMPLAINT = (
    ("regex parse error", "pattern"),
    ("Pointer", "$ref"),
    ("Resource", "$ref"),
    ("circular", "$ref"),
)


@dataclass(frozen=True)
class Format:
    kind: FormatKind
    value: Any
    param: str  # the request's field, for errors

    def lark(self) -> str:
        """Raises ApiError for what is already known not to compile."""
        try:
            match self.kind:
                case "json":
                    return f"start: {json_rule(self.value)}"
                case "regex":
                    return f"start: /{regex_to_lark(self.value, 'dw')}/"
                case "choice":
                    return f"start: CHOICE\nCHOICE: {' | '.join(map(json.dumps, self.value))}"
                case "grammar":
                    return any_to_lark(self.value.encode().decode())  # refuses half an emoji
        except Exception as error:  # the GBNF parser has no narrower type
            raise unenforceable(self.param, error) from None


def unenforceable(param: str, reason: object) -> ApiError:
    return ApiError(f"{param} cannot be enforced: {reason}", param=param, code="invalid_grammar")


def json_rule(schema: Json, lenient: bool = False) -> str:
    """Raises ValueError, naming the keyword. `lenient` passes over unimplemented keywords."""
    if not lenient and any(map(_counts_on_distinct_keys, _objects(schema))):
        raise ValueError("minProperties: llguidance could reach it by repeating a key")
    # This replaces a client's own options, which could switch the guarantees off.
    options = {"whitespace_pattern": _WHITESPACE, "lenient": lenient, "coerce_one_of": lenient}
    rule = f"%json {json.dumps(schema | {'x-guidance': options})}"
    if reason := complaint(f"start: {rule}"):
        keywords = (f"{keyword}: " for words, keyword in _KEYWORD_OF_COMPLAINT if words in reason)
        raise ValueError(next(keywords, "") + reason)
    return rule


def complaint(lark: str) -> str:
    """Why a grammar does not compile, as far as that is known without the vocabulary."""
    if len(lark) > MAX_GRAMMAR_LENGTH:
        return f"it is longer than {MAX_GRAMMAR_LENGTH:,} characters"
    return _validate(lark)


@lru_cache(256)
def _validate(lark: str) -> str:
    failed, reasons = LLMatcher.validate_grammar_with_warnings(
        lark, limits=LLParserLimits(verbose_errors=False)
    )
    return reasons[0][:500] if failed else ""


def _objects(value: Any) -> Iterator[Json]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _objects(item)


def _counts_on_distinct_keys(schema: Json) -> bool:
    least, required = schema.get("minProperties"), schema.get("required")
    named = len(required) if isinstance(required, list) else 0
    return isinstance(least, int | float) and least > named + 1
