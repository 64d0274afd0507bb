"""The forms of the decoder that the CPU keeps."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace

from engine.backends.cpu.packing import Packed, Packer
from engine.model.checkpoint import Checkpoint
from engine.model.decoder import Decoder, load_decoder
from engine.model.ops import Projection, Role

_DRAFT_SHARE = 0.395  # of the weights' memory, at most


@dataclass(frozen=True)
class Weights:
    served: Decoder[Packed]
    draft: Decoder[Packed] | None = None

    @property
    def screened(self) -> Decoder[Packed] | None:
        """`served`, with the draft's head to screen its own."""
        if self.draft is None:
            return None
        return replace(self.served, head=replace(self.served.head, screen=self.draft.head))


def load_weights(checkpoint: Checkpoint, int8: bool, drafts: bool, pool: Executor) -> Weights:
    """An 8-bit model gets no draft: a pass of one would cost two thirds of its own."""
    exact = Packer(checkpoint.spec, dict.fromkeys(Role, 16), pool)
    if int8:
        decoder = load_decoder(checkpoint, Packer(checkpoint.spec, dict.fromkeys(Role, 8), pool))
        # A step reads one row of the embedding for each token, so its width costs no time.
        embedding = exact(Projection(Role.VOCABULARY, checkpoint.read("model.embed_tokens.weight")))
        return Weights(replace(decoder, embedding=embedding))

    served = load_decoder(checkpoint, exact)
    checkpoint.notes += [f"The {dtype} weights are rounded to bf16." for dtype in exact.narrowed]
    if not drafts:
        return Weights(served)
    draft = load_decoder(checkpoint, Packer(checkpoint.spec, _draft_bits(served), pool))
    return Weights(served, replace(draft, embedding=served.embedding))


def _draft_bits(served: Decoder[Packed]) -> dict[Role, int]:
    """6 bits guess better than 5 by more than they cost. The head needs 8 to screen."""
    head = served.head.panels.size
    body = sum(w.panels.size for layer in served.layers for w in vars(layer).values())
    fits = 6 * body + 8 * head <= _DRAFT_SHARE * 16 * (body + head)
    return dict.fromkeys(Role, 6) | {Role.VOCABULARY: 8, Role.GATE_UP: 6 if fits else 5}
