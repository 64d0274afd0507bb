"""The flags of `wrenserve serve`. Each is also a WRENSERVE_* variable, which the flag overrides."""

import os
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from engine.config import BackendChoice, Device

DEFAULT_MODEL = "Qwen/Qwen2.5-0.5B-Instruct"


@dataclass(frozen=True)
class Settings:
    model: str
    host: str
    port: int
    served_model_name: list[str]
    max_model_len: int | None
    max_num_seqs: int
    device: Device
    backend: BackendChoice
    kv_cache_tokens: int | None
    threads: int | None
    gpu_memory_utilization: float

    @property
    def names(self) -> list[str]:
        """By default also the name's last part: some clients take a slash for a provider."""
        default = [self.model, Path(self.model).name or self.model]
        return list(dict.fromkeys(self.served_model_name or default))


def add_flags(parser: ArgumentParser) -> None:
    def flag(name: str, meaning: str, default: Any = None, **options: Any) -> None:
        variable = "WRENSERVE_" + name.removeprefix("--").replace("-", "_").upper()
        shown = f"default: {default}; " if default else ""
        value = os.environ.get(variable, "").strip()
        # Kubernetes sets WRENSERVE_PORT to tcp://... beside a Service that is named wrenserve.
        if value and not value.startswith("tcp://"):
            default = value.split() if options.get("nargs") == "+" else value
        parser.add_argument(name, default=default, help=f"{meaning} ({shown}{variable})", **options)

    def choice(name: str, meaning: str, literal: Any) -> None:
        allowed = get_args(literal)
        flag(name, meaning, "auto", type=_one_of(allowed), metavar="|".join(allowed))

    def count(name: str, meaning: str, low: int, high: int, default: int | None = None) -> None:
        flag(name, meaning, default, type=_integer(low, high), metavar="N")

    flag("model", "a hub name or a folder", DEFAULT_MODEL, nargs="?", metavar="MODEL")
    flag("--host", "the address to listen on", "127.0.0.1")
    count("--port", "the port to listen on; 0 takes a free one", 0, 65535, 8000)
    flag("--served-model-name", "what requests call the model", [], nargs="+", metavar="NAME")
    count("--max-model-len", "the most tokens in a prompt and its answer", 2, 2**24)
    count("--max-num-seqs", "the most sequences in one step", 1, 4096, 256)
    choice("--device", "auto takes a GPU if there is one", Device)
    choice("--backend", "reference runs plain torch in place of the tuned kernels", BackendChoice)
    count("--kv-cache-tokens", "the KV cache's size, otherwise set from the memory", 2, 2**31)
    count("--threads", "threads for the kernels, otherwise one for each usable core", 1, 1024)
    meaning = "the most of the GPU's memory to use"
    flag("--gpu-memory-utilization", meaning, 0.9, type=_share, metavar="SHARE")


def _share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise ArgumentTypeError(f"{text!r} is not above 0 and at most 1")
    return float(text)


def _integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(text)

    return parse


def _one_of(allowed: tuple[str, ...]) -> Callable[[str], str]:
    """Unlike argparse's `choices`, this also checks a value that came from a variable."""

    def parse(text: str) -> str:
        if text not in allowed:
            raise ArgumentTypeError(f"{text!r} is not one of {', '.join(allowed)}")
        return text

    return parse
