"""Messages to tokens, so that only the chat template can make a control token."""

import json
import re
import secrets
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer, normalizers

from server.errors import ApiError

if TYPE_CHECKING:
    from transformers import TokenizersBackend

Message = dict[str, Any]  # as chat templates take it: a role, text content, perhaps tool calls


def control_tokens(tokenizer: "TokenizersBackend") -> list[AddedToken]:
    """The special tokens, and added ones that are spelled as tags, like Qwen's <tool_call>."""
    added = tokenizer.added_tokens_decoder.values()
    return [token for token in added if token.special or re.fullmatch("<.+>", token.content)]


class PromptEncoder:
    """Renders and tokenizes conversations.

    The tokenizer finds control tokens before it normalizes. So each spelling of one in a message
    is broken by a marker that normalizing removes, and is then tokenized like any other text.
    """

    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self._transformers = tokenizer
        # Random, so that no user's own text contains it and loses it.
        self._marker = "".join(chr(0xFDD0 + secrets.randbelow(32)) for _ in range(16))
        controls = control_tokens(tokenizer)
        spellings = "|".join(re.escape(token.content) for token in controls) or "(?!)"
        self._control_start = re.compile(f"(?={spellings})(.)", re.DOTALL)

        self._tokenizer: Tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.add_tokens([_unnormalized(token) for token in controls if token.normalized])
        steps = [normalizers.Replace(self._marker, ""), self._tokenizer.normalizer]
        self._tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])

    def encode_chat(self, messages: list[Message]) -> list[int]:
        template = self._transformers.chat_template
        if not template:
            raise ApiError(
                "This model has no chat template. Serve its instruct variant.", param="messages"
            )
        if "tool_calls" not in str(template):
            messages = [_tool_calls_as_text(message) for message in messages]
        try:
            text = self._transformers.apply_chat_template(
                self._as_text(messages), tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            reason = f"The model's chat template refuses these messages: {error}"
            raise ApiError(reason, param="messages") from None
        # Unlike encode(), the batch call releases the GIL.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return list(encoding.ids)

    def _as_text(self, value: Any) -> Any:
        """Breaks every control token's spelling in a JSON value."""
        match value:
            case str():
                # JSON can carry half an emoji, which no tokenizer takes: it becomes U+FFFD.
                whole = value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
                return self._control_start.sub(rf"\1{self._marker}", whole)
            case list():
                return [self._as_text(item) for item in value]
            case dict():
                return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        return value


def _unnormalized(token: AddedToken) -> AddedToken:
    kept = {name: getattr(token, name) for name in ("lstrip", "rstrip", "single_word", "special")}
    return AddedToken(token.content, normalized=False, **kept)


def _tool_calls_as_text(message: Message) -> Message:
    """For a template that would drop an assistant's calls."""
    calls = (
        json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())
    )
    parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return message | {"content": "\n".join(filter(None, parts))}
