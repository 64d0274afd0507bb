"""Every variant that Qwen2.5-0.5B launches, through Triton's compiler and ptxas."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
import pytest
from transformers import AutoConfig

from bench.standin import QWEN as QWEN_SHAPE
from server.model_spec import model_spec
from tests.support.checkpoints import TINY

# What sm_86, sm_89 and sm_120 allow a program. The larger GPUs allow more.
SHARED_BYTES = 99 * 1024


def compile_variants(root, capability):
    config = AutoConfig.for_model("qwen2", **TINY | QWEN_SHAPE).to_dict()
    spec = msgspec.json.encode(model_spec(config, 151665))
    command = [sys.executable, "-m", "tests.support.compiling", str(capability), spec]
    output = subprocess.check_output(command, cwd=root, env=os.environ | {"TRITON_INTERPRET": "0"})
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture(scope="module")
def variants(pytestconfig):
    with ThreadPoolExecutor() as pool:
        compiled = pool.map(partial(compile_variants, pytestconfig.rootpath), (80, 90))
        return dict(zip((80, 90), compiled, strict=True))


@pytest.mark.parametrize("capability", [80, 90])
def test_all_fit_shared_memory_and_registers(variants, capability):
    assert len({variant["name"] for variant in variants[capability]}) == 11
    for variant in variants[capability]:
        assert variant["shared"] <= SHARED_BYTES, variant
        assert variant["spilled"] == 0, variant


@pytest.mark.parametrize(("capability", "instruction"), [(80, "mma"), (90, "wgmma")])
def test_large_tiles_use_the_tensor_cores(variants, capability, instruction):
    large = [v for v in variants[capability] if v["name"] == "attend" or (v["rows"] or 0) >= 64]
    assert {tuple(variant["tensor_cores"]) for variant in large} == {(instruction,)}


def test_only_weights_are_touched_before_the_wait(variants):
    """This is what makes dependent launch right, whatever the timing."""
    assert {variant["waits"] for variant in variants[90]} == {1}
    early = {name for variant in variants[90] for name in variant["before_wait"]}
    assert early == {"matrix", "norm", "bias"}
