"""Drafts from a request's own text and its prediction, and so never from another's."""

from typing import NamedTuple

import numpy as np

from engine.batch import Ints
from engine.messages import Request
from engine.scheduling.acceptance import Source

_LENGTHS = (1, 2, 3, 4, 8, 16)  # of the matches that are searched for
_SURE_LENGTH = 4  # a match this long moves the place in the prediction


class Match(NamedTuple):
    """An earlier place that ends in the same `length` tokens as the sequence does."""

    source: Source
    length: int
    following: list[int]


def _as_text(tokens: Ints | list[int]) -> str:
    """One character for each token, since nothing else in Python searches as fast as `str`."""
    return np.asarray(tokens, "<u4").tobytes().decode("utf-32-le", "surrogatepass")


class Lookup:
    def __init__(self, request: Request) -> None:
        self._text = ""
        # The prediction follows the end of the prompt, as the answer will.
        lead = request.prompt[-_LENGTHS[-1] :] if request.prediction else []
        self._prediction = _as_text(lead + request.prediction)
        self._place = len(lead)

    def matches(self, tokens: Ints, most: int) -> list[Match]:
        """The longest match in each source for the end of `tokens`, which only ever grow."""
        self._text += _as_text(tokens[len(self._text) :])
        found = self._in_prediction(most), self._in_own_text(most)
        return [match for match in found if match]

    def _in_prediction(self, most: int) -> Match | None:
        prediction, last = self._prediction, len(self._prediction) - 1
        for length in reversed(_LENGTHS) if prediction else ():
            tail = self._text[-length:]
            # An edit mostly goes on from where it was, so the nearest match ahead is the best.
            at = prediction.find(tail, max(self._place - len(tail), 0), last)
            if at >= 0 or (at := prediction.rfind(tail, 0, last)) >= 0:
                end = at + len(tail)
                if len(tail) >= _SURE_LENGTH:
                    self._place = end
                return Match(
                    Source.PREDICTION, len(tail), [*map(ord, prediction[end : end + most])]
                )
        return None

    def _in_own_text(self, most: int) -> Match | None:
        text, end, matched = self._text, len(self._text) - 1, 0
        for length in _LENGTHS[1:]:
            if (at := text.rfind(text[-length:], 0, end)) < 0:
                break
            end, matched = at + length, length
        if not matched:
            return None
        return Match(Source.OWN_TEXT, matched, [*map(ord, text[end : end + most])])
