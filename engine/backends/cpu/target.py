"""The processor that kernels are compiled for, and where they are kept.

Numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES select another target than the host.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.registry import cpu_target

_TRIPLE, _CPU, _FEATURES = cpu_target.target_context.codegen().magic_tuple()


def _has(feature: str) -> bool:
    return f"+{feature}" in _FEATURES.split(",")


IS_X86 = _TRIPLE.startswith("x86_64")
HAS_BF16 = _has("avx512bf16")
HAS_VNNI = _has("avx512vnni")
INSTRUCTION_SET = (
    "AVX-512 BF16"
    if HAS_BF16
    else "AVX-512"
    if _has("avx512f")
    else "AVX2"
    if _has("avx2")
    else _CPU
)

LANES = 16  # fp32 values in a vector; LLVM splits it over narrower registers
PANEL = 4 * LANES  # outputs of a product that are computed together
TILE_ROWS = 6  # rows of a product that are computed together
ACCUMULATORS = 24 if _has("avx512f") else 6  # vectors that fit the registers beside the inputs

# The type of a product's left side. uint16 holds bf16; without its instructions, fp32 is faster.
OPERAND: Any = np.uint16 if HAS_BF16 else np.float32
CODE: Any = np.int8 if HAS_VNNI else np.int16  # the same, for integer products

Function = TypeVar("Function", bound=Callable[..., Any])

# Kernels allocate nothing, and reference counts shared between threads would only cost time.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Function) -> Function:
    """Compiles a function that only other kernels call."""
    # Left unset, forceinline would be inherited from the first caller.
    compile_ = numba.njit(no_cpython_wrapper=True, forceinline=False, **_OPTIONS)
    return cast(Function, compile_(function))


def inlined(function: Function) -> Function:
    """A kernel that is called too often to have its arguments copied: a Step is 130 words."""
    compile_ = numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
    return cast(Function, compile_(function))


def entry_point(function: Function) -> Function:
    """Compiles a function that Python calls, without the GIL, and keeps it on disk."""
    # Numba notices edits only to the function's own file, so the folder stands for all the others.
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    sources = [path for path in sources if path.parent.name in ("cpu", "model", "engine")]
    version = sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "wrenserve" / "kernels" / version
    with suppress(OSError):  # a read-only container then compiles at every start
        folder.mkdir(parents=True, exist_ok=True)
    numba.config.CACHE_DIR = str(folder)
    compile_ = numba.njit(nogil=True, cache=os.access(folder, os.W_OK), **_OPTIONS)
    return cast(Function, compile_(function))
