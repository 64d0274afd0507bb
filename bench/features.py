"""What the API's features cost beside plain chat: `python -m bench.features MODEL`."""

import json
import random
import re
import time
from collections import defaultdict
from enum import StrEnum
from multiprocessing.pool import ThreadPool
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import rich
import typer
from rich.table import Table

from bench.limits import flops
from bench.peers import ROOT, checkpoint
from bench.process import Running, running
from bench.servers import Server, prepare
from server.bench.client import SAMPLING, BenchError, Client, Prompt
from server.bench.prompts import PromptWriter
from server.bench.report import exit_on_error
from server.bench.workloads import WORKLOADS, Name, Workload

SCORED_TOKENS = 2000
_WARM_UP = Workload(8, 8, prompt_tokens=64, output_tokens=8)
# Too long to finish, so that these replies have as many tokens as the others.
_FINDING = {
    "type": "object",
    "properties": {
        "claim": {"type": "string"},
        "kind": {"enum": ["fact", "opinion", "question"]},
        "weight": {"type": "integer", "minimum": 0, "maximum": 100},
    },
    "required": ["claim", "kind", "weight"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": _FINDING, "minItems": 20}


class Variant(StrEnum):
    CHAT = "chat"
    SCHEMA = "schema"
    LOGPROBS = "logprobs"
    COMPLETIONS = "completions"
    RESPONSES = "responses"
    MESSAGES = "messages"


class FeatureClient(Client):
    """Parses only a stream's usage, so that it takes as little of the cores in every dialect."""

    def post(self, path: str, body: dict[str, Any]) -> bytes:
        with self._open(path, json.dumps(body).encode()) as response:
            return response.read()

    def stream(self, variant: Variant, prompt: Prompt, tokens: int) -> None:
        path, fields = _request(variant, prompt, tokens)
        reply = self.post(path, {"stream": True, "ignore_eos": True, **dict(SAMPLING), **fields})
        counts = re.findall(rb'"(?:completion|output)_tokens":(\d+)', reply)
        if counts[-1:] != [b"%d" % tokens]:
            raise BenchError(f"a {variant} reply was not {tokens} tokens long: {reply[-300:]!r}")


def _request(variant: Variant, prompt: Prompt, tokens: int) -> tuple[str, dict[str, Any]]:
    """The same prompt in each dialect. For Completions it is written out in ChatML."""
    turns = [{"role": "system", "content": prompt.system}, {"role": "user", "content": prompt.user}]
    limit = {"max_tokens": tokens, "stream_options": {"include_usage": True}}
    chat = limit | {"messages": turns}
    match variant:
        case Variant.CHAT:
            return "/chat/completions", chat
        case Variant.SCHEMA:
            form = {"type": "json_schema", "json_schema": {"name": "findings", "schema": SCHEMA}}
            return "/chat/completions", chat | {"response_format": form, "ignore_eos": False}
        case Variant.LOGPROBS:
            return "/chat/completions", chat | {"logprobs": True, "top_logprobs": 5}
        case Variant.COMPLETIONS:
            text = "".join(f"<|im_start|>{t['role']}\n{t['content']}<|im_end|>\n" for t in turns)
            return "/completions", limit | {"prompt": f"{text}<|im_start|>assistant\n"}
        case Variant.RESPONSES:
            return "/responses", {"input": turns, "max_output_tokens": tokens}
        case Variant.MESSAGES:
            return "/messages", {
                "system": prompt.system,
                "messages": turns[1:],
                "max_tokens": tokens,
            }


def crowd_table(
    server: Running, client: FeatureClient, variants: list[Variant], repeats: int
) -> Table:
    writer = PromptWriter(client.count_tokens, random.Random())

    def run(variant: Variant, workload: Workload, seed: int) -> tuple[float, float]:
        """Tokens per second, and the API process's CPU time for each token."""
        jobs = [(variant, p, workload.output_tokens) for p in writer.write(workload, seed)]
        start, cpu_start = time.perf_counter(), sum(server.process.cpu_times()[:2])
        with ThreadPool(workload.clients) as pool:
            pool.starmap(client.stream, jobs, chunksize=1)
        seconds, cpu = time.perf_counter() - start, sum(server.process.cpu_times()[:2]) - cpu_start
        tokens = workload.requests * workload.output_tokens
        return tokens / seconds, cpu / tokens

    for variant in variants:
        run(variant, _WARM_UP, seed=0)
    runs: dict[Variant, list[tuple[float, float]]] = defaultdict(list)
    for seed in range(repeats):
        for variant in variants[:: -1 if seed % 2 else 1]:  # back and forth, to cancel a drift
            runs[variant].append(run(variant, WORKLOADS[Name.CROWD], seed))

    table = Table("crowd", "tokens/s", "median", f"of {variants[0]}", "API CPU µs/token")
    baseline = median(rate for rate, _ in runs[variants[0]])
    for variant in variants:
        rates, costs = zip(*runs[variant], strict=True)
        each, middle = " ".join(f"{rate:.0f}" for rate in rates), median(rates)
        share, cost = f"{middle / baseline:.1%}", f"{median(costs) * 1e6:.0f}"
        table.add_row(variant, each, f"{middle:.0f}", share, cost)
    return table


def scoring_operations(folder: Path) -> float:
    """The multiplications and additions of the linear layers, the head and causal attention."""
    config = json.loads((folder / "config.json").read_bytes())
    width, heads = config["hidden_size"], config["num_attention_heads"]
    kv_width = width // heads * config["num_key_value_heads"]
    layer = width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"] + SCORED_TOKENS)
    per_token = config["num_hidden_layers"] * layer + width * config["vocab_size"]
    return float(2 * per_token * SCORED_TOKENS)


def scoring_table(client: FeatureClient, least_seconds: float, repeats: int) -> Table:
    kinds = {"echo": {"echo": True, "logprobs": 1}, "prefill alone": {}}
    seconds = defaultdict(list)
    for kind in [*kinds] * repeats:
        prompt = random.choices(range(1000, 30_000), k=SCORED_TOKENS)
        start = time.perf_counter()
        client.post("/completions", {"prompt": prompt, "max_tokens": 0} | kinds[kind])
        seconds[kind].append(time.perf_counter() - start)
    table = Table(
        f"{SCORED_TOKENS} tokens", "seconds", f"of echo's {least_seconds:.2f} s of arithmetic"
    )
    for kind, times in seconds.items():
        each = " ".join(f"{value:.2f}" for value in times)
        table.add_row(kind, each, f"{median(times) / least_seconds:.2f}")
    return table


def main(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    variants: Annotated[
        list[Variant] | None,
        typer.Option("--variant", "-v", help="May be repeated.", show_default="all"),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1)] = 4,
) -> None:
    """Run crowd with each feature and in each dialect, then score a prompt."""
    with exit_on_error():
        folder = checkpoint(model)
        with running(prepare(Server.WRENSERVE, folder), ROOT / "logs" / "features.log") as server:
            client = FeatureClient(server.url)
            rich.print(crowd_table(server, client, variants or list(Variant), repeats))
            least_seconds = scoring_operations(folder) / flops()
            rich.print(scoring_table(client, least_seconds, max(repeats, 3)))


if __name__ == "__main__":
    typer.run(main)
