"""Tokens to text, as they come."""

import codecs
import json
import re
from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

from engine.config import StartupError
from server.text.calls import CLOSE_TAG, OPEN_TAG

if TYPE_CHECKING:
    from transformers import TokenizersBackend

# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 up.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_OF_CHARACTER = dict(enumerate(sorted(set(range(0x100)) - _PRINTABLE), start=0x100))


class Vocabulary:
    """Each token's bytes, which need not be whole characters."""

    def __init__(self, tokenizer: "TokenizersBackend") -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        added = tokenizer.added_tokens_decoder
        tags = (OPEN_TAG, CLOSE_TAG)  # the call parser has to see them
        self.special = frozenset(
            t for t in added if added[t].special and added[t].content not in tags
        )
        self._spellings = {token: added[token].content.encode() for token in added}

        decoder = json.loads(self._tokenizer.decoder.__getstate__())
        steps = {step["type"] for step in decoder.get("decoders", [decoder])}
        self._byte_level = steps == {"ByteLevel"}
        if not self._byte_level and "ByteFallback" not in steps:
            raise StartupError(
                f"The tokenizer's decoder ({', '.join(sorted(steps))}) is not supported. "
                "Serve a model with a byte-level or byte-fallback tokenizer."
            )
        self.strips_first_space = "Strip" in steps

    def spelling(self, token: int) -> bytes:
        if token not in self._spellings:
            self._spellings[token] = self._spell(self._tokenizer.id_to_token(token) or "")
        return self._spellings[token]

    def decode(self, tokens: Iterable[int]) -> str:
        """A whole text, special tokens included."""
        decoder = TextDecoder(self)
        return decoder.push(tokens) + decoder.flush()

    def _spell(self, piece: str) -> bytes:
        if self._byte_level:
            return piece.translate(_BYTE_OF_CHARACTER).encode("latin-1")
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()


class TextDecoder:
    """Gives out whole characters only.

    `begins_text` drops the space that some tokenizers put before a text's first word.
    """

    def __init__(
        self, vocabulary: Vocabulary, skipped: Container[int] = (), begins_text: bool = True
    ) -> None:
        self._spelling = vocabulary.spelling
        self._skipped = skipped
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._strip_space = begins_text and vocabulary.strips_first_space

    def push(self, tokens: Iterable[int]) -> str:
        data = b"".join([self._spelling(token) for token in tokens if token not in self._skipped])
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """U+FFFD if the text was cut inside a character."""
        return self._utf8.decode(b"", final=True)
