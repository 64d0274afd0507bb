"""Messages to tokens, so that only the chat template can make a control token."""

import json
import re
import secrets
from collections.abc import Sequence
from inspect import signature
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateError
from tokenizers import AddedToken, Tokenizer, normalizers

from server.errors import ApiError
from server.text.calls import OPEN_TAG
from server.text.conversation import Conversation, Json, with_tools_as_text

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_INFILL = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>")
_INFILL_ENDS = (*_INFILL, "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>")


def control_tokens(tokenizer: "TokenizersBackend") -> dict[int, AddedToken]:
    """The special tokens, and added ones that are spelled as tags, like Qwen's <tool_call>."""
    added = tokenizer.added_tokens_decoder
    return {i: t for i, t in added.items() if t.special or re.fullmatch("<.+>", t.content)}


class PromptEncoder:
    """Renders and tokenizes conversations.

    The tokenizer finds control tokens before it normalizes. So each spelling of one in a message
    is broken by a marker that normalizing removes, and is then tokenized like any other text.
    """

    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self._transformers = tokenizer
        self.template = tokenizer.chat_template
        self.named_tokens = tokenizer.special_tokens_map  # eos_token and the like
        # As a keyword these would steer transformers instead: `chat_template` is code to run.
        self._reserved_variables = {
            "messages",
            *signature(tokenizer.apply_chat_template).parameters,
        }
        # Random, so that no user's own text contains it and loses it.
        self._marker = "".join(chr(0xFDD0 + secrets.randbelow(32)) for _ in range(16))
        controls = control_tokens(tokenizer)
        self.controls = {token.content: index for index, token in controls.items()}
        spellings = "|".join(map(re.escape, self.controls)) or "(?!)"
        self._control_start = re.compile(f"(?={spellings})(.)", re.DOTALL)

        self._tokenizer: Tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.add_tokens([_unnormalized(t) for t in controls.values() if t.normalized])
        steps = [normalizers.Replace(self._marker, ""), self._tokenizer.normalizer]
        self._tokenizer.normalizer = normalizers.Sequence([s for s in steps if s is not None])

    def encode_chat(self, conversation: Conversation, tools: Sequence[Json] = ()) -> list[int]:
        if not self.template:
            raise ApiError(
                "This model has no chat template. Serve its instruct variant.", param="messages"
            )
        if reserved := self._reserved_variables.intersection(conversation.template_variables):
            reason = f"chat_template_kwargs: {min(reserved)!r} is not a variable of the template."
            raise ApiError(reason, param="chat_template_kwargs")
        messages, declared = self._as_text([conversation.messages, list(tools)])
        if OPEN_TAG not in str(self.template):
            messages, declared = with_tools_as_text(messages, declared), None
        try:
            text = self._transformers.apply_chat_template(
                messages,
                tools=declared or None,
                tokenize=False,
                add_generation_prompt=conversation.add_generation_prompt,
                continue_final_message=conversation.continue_final_message,
                **self._as_text(conversation.template_variables),
            )
        except (TemplateError, TypeError, ValueError) as error:
            reason = f"The model's chat template refuses these messages: {error}"
            raise ApiError(reason, param="messages") from None
        return self._encode(str(text))

    def encode_raw(self, text: str, add_special_tokens: bool) -> list[int]:
        """For a caller who is the template's author: control tokens are read as such."""
        return self._encode(_well_formed(text), add_special_tokens)

    def encode_text(self, text: str) -> list[int]:
        return self._encode(self._as_text(text))

    def encode_infill(self, prefix: str, suffix: str) -> list[int]:
        if not all(spelling in self.controls for spelling in _INFILL):
            reason = "suffix: this model's tokenizer has no fill-in-the-middle tokens."
            raise ApiError(reason, param="suffix")
        before, between, after = (self.controls[spelling] for spelling in _INFILL)
        return [before, *self.encode_text(prefix), between, *self.encode_text(suffix), after]

    @property
    def infill_ends(self) -> list[int]:
        """Code models end the middle with any of these."""
        return [self.controls[spelling] for spelling in _INFILL_ENDS if spelling in self.controls]

    def grammar_tokenizer(self) -> str:
        """The tokenizer as JSON, with its control tokens under names that no user can guess.

        llguidance tokenizes the text that a grammar forces. A schema that spelled the end token
        would otherwise end the reply there.
        """
        secret = secrets.token_hex(8)
        names = {
            json.dumps(s, ensure_ascii=False): f'"<{secret}{t}>"' for s, t in self.controls.items()
        }
        spellings = "|".join(map(re.escape, names)) or "(?!)"
        return re.sub(spellings, lambda match: names[match[0]], self._tokenizer.to_str())

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Unlike encode(), the batch call releases the GIL.
        [encoding] = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def _as_text(self, value: Any) -> Any:
        """Breaks every control token's spelling in a JSON value."""
        match value:
            case str():
                return self._control_start.sub(rf"\1{self._marker}", _well_formed(value))
            case list():
                return [self._as_text(item) for item in value]
            case dict():
                return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        return value


def _unnormalized(token: AddedToken) -> AddedToken:
    kept = {name: getattr(token, name) for name in ("lstrip", "rstrip", "single_word", "special")}
    return AddedToken(token.content, normalized=False, **kept)


def _well_formed(text: str) -> str:
    """JSON can carry half an emoji, which no tokenizer takes: it becomes U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
