"""The forms of the decoder that the CPU keeps."""

from concurrent.futures import Executor
from dataclasses import dataclass, replace

from engine.backends.cpu.packing import Packed, Packer
from engine.model.checkpoint import Checkpoint
from engine.model.decoder import Decoder, load_decoder, read_head
from engine.model.ops import Role

_DRAFT_SHARE = 0.395  # of the weights' memory, at most


@dataclass(frozen=True)
class Weights:
    served: Decoder[Packed]
    screen: Packed | None = None  # the head in 8 bits
    draft: Decoder[Packed] | None = None

    @property
    def screened(self) -> Decoder[Packed]:
        return replace(self.served, head=replace(self.served.head, screen=self.screen))


def load_weights(checkpoint: Checkpoint, int8: bool, drafts: bool, pool: Executor) -> Weights:
    """An 8-bit model gets no draft: a pass of one would cost three quarters of its own."""
    # The head stays at 16 bits. In 8 it would add a quarter to the error, and screening hides
    # most of its cost.
    bits = dict.fromkeys(Role, 8 if int8 else 16) | {Role.VOCABULARY: 16}
    packer = Packer(checkpoint.spec, bits, pool)
    served = load_decoder(checkpoint, packer)
    checkpoint.notes += [f"The {dtype} weights are rounded to bf16." for dtype in packer.narrowed]
    if drafts and not int8:
        draft = load_decoder(checkpoint, Packer(checkpoint.spec, _draft_bits(served), pool))
        return Weights(served, draft.head, replace(draft, embedding=served.embedding))
    screen = Packer(checkpoint.spec, {Role.VOCABULARY: 8}, pool)(read_head(checkpoint))
    return Weights(served, screen)


def _draft_bits(served: Decoder[Packed]) -> dict[Role, int]:
    """6 bits guess better than 5 by more than they cost. The head needs 8 to screen."""
    head = served.head.panels.size
    body = sum(w.panels.size for layer in served.layers for w in vars(layer).values())
    fits = 6 * body + 8 * head <= _DRAFT_SHARE * 16 * (body + head)
    return dict.fromkeys(Role, 6) | {Role.VOCABULARY: 8, Role.GATE_UP: 6 if fits else 5}
