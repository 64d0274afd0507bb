"""Prompts of a given size in tokens, written without the server's tokenizer."""

import itertools
import random
from collections.abc import Callable, Iterator

from server.bench.client import BenchError, Prompt
from server.bench.texts import CLOSINGS, QUESTIONS, TASKS, sentences, size
from server.bench.workloads import Workload

PROBE_SENTENCES = 48  # about 1,200 tokens


class PromptWriter:
    """Sizes prompts by probes of `count_tokens`: the template's cost, and the cost of prose.

    Every prompt opens with a number from `tags`, so that no prefix cache holds it, whether from
    a probe, the warm-up or an earlier run. All the rest follows from the seed.
    """

    def __init__(self, count_tokens: Callable[[Prompt], int], tags: random.Random) -> None:
        self._count_tokens = count_tokens
        self._tags = tags
        self._sentences = sentences()
        stride = len(self._sentences) // PROBE_SENTENCES
        sample = " ".join(self._sentences[::stride])
        self._overhead = self._probe("Hello") - 1
        prose_tokens = self._probe(sample) - self._overhead
        if prose_tokens < size(sample) / 2:
            raise BenchError("the server's usage counts too few prompt tokens to be true")
        self._tokens_per_piece = prose_tokens / size(sample)

    def write(self, workload: Workload, seed: int) -> list[Prompt]:
        rng = random.Random(f"{workload} {seed}")
        room = self._pieces(workload.prompt_tokens - self._overhead)
        if workload.open_questions:
            questions = rng.sample(QUESTIONS, workload.requests)
            return [Prompt(self._system(), _close(question, room)) for question in questions]

        start = rng.randrange(len(self._sentences))
        prose = itertools.cycle(self._sentences[start:] + self._sentences[:start])
        tasks = rng.choices(TASKS, k=workload.requests)
        if not workload.common_tokens:
            return [Prompt(self._system(), _assign(prose, task, room)) for task in tasks]

        system = self._system()
        common = self._measured_passage(prose, workload.common_tokens)
        own = self._pieces(workload.prompt_tokens - workload.common_tokens)
        return [Prompt(system, f"{common}\n\n{_assign(prose, task, own)}") for task in tasks]

    def _measured_passage(self, prose: Iterator[str], tokens: int) -> str:
        """Corrected by a probe of its own, since caches keep only whole blocks.

        A common prefix just short of a block's end costs every request most of a block.
        """
        pieces = self._pieces(tokens - self._overhead)
        text = _passage(prose, pieces)
        missing = self._pieces(tokens - self._probe(text))
        return _passage(itertools.chain([text], prose), size(text) + missing)

    def _probe(self, text: str) -> int:
        return self._count_tokens(Prompt(self._system(), text))

    def _system(self) -> str:
        # A template's own system message would come before the tag, and be cached.
        return f"{self._tags.randrange(10**5, 10**6)}. Answer at length."

    def _pieces(self, tokens: int) -> int:
        return round(tokens / self._tokens_per_piece)


def _close(question: str, pieces: int) -> str:
    versions = (f"{question} {closing}".strip() for closing in CLOSINGS)
    return min(versions, key=lambda text: abs(size(text) - pieces))


def _assign(prose: Iterator[str], task: str, pieces: int) -> str:
    """The next passage and a task about it. The blank line between them counts as two pieces."""
    return f"{_passage(prose, pieces - size(task) - 2)}\n\n{task}"


def _passage(prose: Iterator[str], pieces: int) -> str:
    """The next sentences, cut after the word that reaches the size."""
    words = []
    source = (word for sentence in prose for word in sentence.split())
    while pieces > 0:
        words.append(next(source))
        pieces -= size(words[-1])
    return " ".join(words)
