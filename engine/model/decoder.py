"""The Qwen2.5 decoder. Llama's is the same without the QKV bias."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import torch

from engine.model.checkpoint import Checkpoint
from engine.model.ops import Activation, Ops, Projection, Role, Weight


@dataclass(frozen=True)
class Layer(Generic[Weight]):
    qkv: Weight
    attention_out: Weight
    gate_up: Weight
    down: Weight


@dataclass(frozen=True)
class Decoder(Generic[Weight]):
    embedding: Weight
    layers: list[Layer[Weight]]
    head: Weight

    def logits(self, ops: Ops[Activation, Weight]) -> Activation:
        """One row of logits for each sampled position of the batch that `ops` works on."""
        hidden = ops.embed(self.embedding)
        for index, layer in enumerate(self.layers):
            queries = ops.project_qkv(hidden, layer.qkv, index)
            if layer is self.layers[-1]:
                # The cache is complete, and no later layer reads the other rows.
                hidden, queries = ops.keep_sampled(hidden), ops.keep_sampled(queries)
            hidden = ops.add_projection(hidden, ops.attend(queries, index), layer.attention_out)
            gated = ops.project_gated(hidden, layer.gate_up)
            hidden = ops.add_projection(hidden, gated, layer.down)
        return ops.project_logits(hidden, self.head)


def load_decoder(checkpoint: Checkpoint, pack: Callable[[Projection], Weight]) -> Decoder[Weight]:
    """Reads one projection at a time, so that only the packed weights stay in memory."""
    read = checkpoint.read

    def load_layer(prefix: str) -> Layer[Weight]:
        def stack(*names: str) -> torch.Tensor:
            return torch.cat([read(prefix + name) for name in names])

        qkv = stack(*(f"self_attn.{name}_proj.weight" for name in "qkv"))
        bias = None
        if checkpoint.spec.qkv_bias:
            bias = stack(*(f"self_attn.{name}_proj.bias" for name in "qkv"))
        gate_up = stack("mlp.gate_proj.weight", "mlp.up_proj.weight")
        return Layer(
            pack(Projection(Role.QKV, qkv, read(prefix + "input_layernorm.weight"), bias)),
            pack(Projection(Role.ATTENTION_OUT, read(prefix + "self_attn.o_proj.weight"))),
            pack(
                Projection(Role.GATE_UP, gate_up, read(prefix + "post_attention_layernorm.weight"))
            ),
            pack(Projection(Role.DOWN, read(prefix + "mlp.down_proj.weight"))),
        )

    layers = [load_layer(f"model.layers.{index}.") for index in range(checkpoint.spec.layers)]
    embedding, head = read("model.embed_tokens.weight"), read_head(checkpoint)
    packed_head = pack(head)
    if "lm_head.weight" not in checkpoint or torch.equal(head.matrix, embedding):
        return Decoder(packed_head, layers, packed_head)
    return Decoder(pack(Projection(Role.VOCABULARY, embedding)), layers, packed_head)


def read_head(checkpoint: Checkpoint) -> Projection:
    """A stored head that differs wins over the configuration's tie, as in transformers."""
    name = "lm_head.weight" if "lm_head.weight" in checkpoint else "model.embed_tokens.weight"
    return Projection(Role.VOCABULARY, checkpoint.read(name), checkpoint.read("model.norm.weight"))
