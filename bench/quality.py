"""The CPU kernels' distance from transformers in fp32: `python -m bench.quality MODEL`."""

import argparse
import inspect
import pydoc_data.topics
from pathlib import Path
from typing import Annotated

import numpy as np
import rich
import torch
import typer
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.peers import checkpoint
from engine.backends.cpu.backend import CpuBackend
from engine.batch import Batch, SequenceTable, blocks_for
from engine.messages import Request
from engine.model.checkpoint import Checkpoint
from engine.resources import usable_cores
from server.bench.report import figures_table
from server.model import load_model

_TOKENS = 1024  # of each text


def texts() -> dict[str, str]:
    return {
        "prose": pydoc_data.topics.topics["types"],
        "code": inspect.getsource(argparse.ArgumentParser),
        "Chinese": Path(__file__).with_name("chinese.txt").read_text(encoding="utf-8"),
    }


def logprobs(backend: CpuBackend, tokens: list[int]) -> torch.Tensor:
    """(tokens, token_count)"""
    table, blocks = SequenceTable.empty(1, len(tokens)), blocks_for(len(tokens))
    backend.prepare(table, blocks)
    table.set_sampling(0, Request(id=0, prompt=tokens, max_tokens=1))
    table.tokens[0, :-1], table.blocks[0] = tokens, range(blocks)
    chunks = []
    for start in range(0, len(tokens), backend.prefill_tokens):
        starts, ends = np.array([[start], [min(start + backend.prefill_tokens, len(tokens))]])
        chunks.append(backend.logits(Batch(table, np.array([0]), starts, ends, ends - starts, [])))
    return torch.from_numpy(np.concatenate(chunks)).log_softmax(1)


def main(model: Annotated[str, typer.Argument(help="A hub name or a folder.")]) -> None:
    """Mean KL divergence and perplexity, in bf16 and in int8."""
    folder = checkpoint(model)
    spec, tokenizer = load_model(str(folder)).spec, AutoTokenizer.from_pretrained(folder)
    with Checkpoint(folder, spec) as weights:
        backends = [CpuBackend(weights, usable_cores(), int8) for int8 in (False, True)]
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    headers = "KL bf16", "KL int8", "Perplexity fp32", "bf16", "int8"
    table = figures_table("Text", *headers, caption=f"The first {_TOKENS} tokens of each text.")
    for name, text in texts().items():
        tokens = tokenizer.encode(text[: 20 * _TOKENS])[:_TOKENS]
        ids = torch.tensor(tokens)
        with torch.inference_mode():
            exact = theirs(ids[None]).logits[0, :, : spec.token_count].log_softmax(1)
        ours = [logprobs(backend, tokens) for backend in backends]
        divergences = [f"{(exact.exp() * (exact - each)).sum(1).mean():.5f}" for each in ours]
        losses = [torch.nn.functional.nll_loss(each[:-1], ids[1:]) for each in (exact, *ours)]
        table.add_row(name, *divergences, *(f"{loss.exp():.3f}" for loss in losses))
    rich.print(table)


if __name__ == "__main__":
    typer.run(main)
