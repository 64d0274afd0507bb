"""Each back end against transformers in fp32."""

import pydoc_data.topics

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.standin import QWEN as QWEN_SHAPE
from tests.support.checkpoints import smol_folder, write_checkpoint
from tests.support.driving import load_backend, logits_of

SHAPES = {
    "qwen": {},
    "large key biases": {"key_bias": 300.0},
    "llama, untied, in shards": {
        "kind": "llama",
        "hidden_size": 448,
        "tie_word_embeddings": False,
        "shard": "500KB",
    },
    "heads of 128": {"head_dim": 128, "num_attention_heads": 6, "num_key_value_heads": 2},
    "nothing a whole panel": {
        "vocab_size": 333,
        "hidden_size": 72,
        "intermediate_size": 100,
        "head_dim": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
    },
    "heads of 80, stored in fp32": {"head_dim": 80, "dtype": torch.float32},
}


def transformers_logits(folder, tokens, last, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.inference_mode():
        return model(torch.tensor(tokens)[None], logits_to_keep=last).logits[0].float()


def rms(difference):
    return float(difference.square().mean().sqrt())


def assert_agrees(name, folder, length, last):
    """The reference to fp32 rounding; 16-bit kernels no worse than transformers' own bf16."""
    tokens = np.random.default_rng(0).integers(320, size=length).tolist()
    exact = transformers_logits(folder, tokens, last)
    error = rms(logits_of(load_backend(name, folder), tokens, last) - exact)
    if name == "reference":
        assert error < 1e-4
    else:
        assert error < rms(transformers_logits(folder, tokens, last, torch.bfloat16) - exact)


@pytest.mark.parametrize("name", ["reference", "cpu"])
@pytest.mark.parametrize("shape", SHAPES)
def test_random_checkpoints(name, shape, tmp_path):
    assert_agrees(name, write_checkpoint(tmp_path, **SHAPES[shape]), length=650, last=650)


def test_the_whole_context(tmp_path):
    assert_agrees("cpu", write_checkpoint(tmp_path, num_attention_heads=2), length=32768, last=50)


@pytest.mark.large
def test_qwen_at_full_size(tmp_path):
    assert_agrees("cpu", write_checkpoint(tmp_path, **QWEN_SHAPE), length=150, last=32)


def test_real_weights_keep_their_distribution():
    folder = smol_folder()
    tokens = AutoTokenizer.from_pretrained(folder).encode(pydoc_data.topics.topics["types"][:6000])[
        :600
    ]
    exact = transformers_logits(folder, tokens, 600).log_softmax(1)
    ours = logits_of(load_backend("cpu", folder), tokens, 600).log_softmax(1)
    assert (exact.exp() * (exact - ours)).sum(1).mean() <= 0.0006
