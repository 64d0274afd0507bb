"""transformers' continuous batching on the same jobs, in process: it pays for no HTTP or text."""

import random
import time
from typing import Any

import torch
import transformers

from bench.crowd import Job
from bench.gpu.setting import Figures, Setting
from server.bench.client import SAMPLING, BenchError


def measure(setting: Setting) -> Figures:
    loader: Any = transformers.AutoModelForCausalLM
    model = loader.from_pretrained(setting.folder, dtype=torch.bfloat16).to(setting.device)
    generation = transformers.GenerationConfig(do_sample=True, eos_token_id=-1, **dict(SAMPLING))
    # On a CPU it would size its cache from all of the machine's memory.
    limits = {"num_blocks": 16, "max_batch_tokens": 16} if setting.rehearsal else {}
    batching: Any = transformers.ContinuousBatchingConfig
    with model.continuous_batching_context_manager(
        generation, block=False, continuous_batching_config=batching(**limits)
    ) as manager:

        def run(*jobs: Job) -> int:
            for job in jobs:
                prompt = random.choices(range(model.config.vocab_size), k=job.prompt_tokens)
                manager.add_request(prompt, max_new_tokens=job.output_tokens)
            results = [manager.get_result(timeout=120) for _ in jobs]
            if failed := [result for result in results if result is None or result.error]:
                raise BenchError(f"transformers failed: {failed[0] and failed[0].error}")
            return sum(len(result.generated_tokens) for result in results)

        run(setting.solo_jobs()[0])  # warms up
        yield "attention", model.config._attn_implementation
        start = time.perf_counter()
        yield "one stream tokens/s", run(setting.solo_jobs()[0]) / (time.perf_counter() - start)
        start = time.perf_counter()
        yield "crowd tokens/s", run(*setting.crowd_jobs()) / (time.perf_counter() - start)
