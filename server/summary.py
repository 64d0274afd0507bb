"""What the server prints once it is ready."""

import json
import shlex
import socket

from engine.messages import Ready, Sampling


def summary(names: list[str], sampling: Sampling, engine: Ready, listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    facts = {
        "model": ", ".join(names),
        "device": engine.device,
        "kernels": engine.kernels,
        "threads": engine.threads,
        "KV cache": f"{engine.blocks * engine.block_size:,} tokens "
        f"(up to {engine.cache_bytes / 2**20:,.0f} MiB)",
        "context": f"{engine.max_model_len:,} tokens",
        "sampling": f"temperature {sampling.temperature:g}, top_k {sampling.top_k or 'off'}, "
        f"top_p {sampling.top_p:g}, min_p {sampling.min_p:g}, "
        f"repetition_penalty {sampling.repetition_penalty:g}",
    }
    body = {"model": names[0], "messages": [{"role": "user", "content": "Hello!"}], "stream": True}
    return "\n".join(
        [
            f"\nwrenserve is ready at {url}",
            *(f"  {label:<10}{value}" for label, value in facts.items()),
            *(f"  {'note':<10}{note}" for note in engine.notes),
            f"\ncurl -N {url}/v1/chat/completions -H 'Content-Type: application/json' "
            f"-d {shlex.quote(json.dumps(body))}\n",
        ]
    )
