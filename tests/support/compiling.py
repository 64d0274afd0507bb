"""Compiles every kernel that a model launches, for a GPU that need not be there.

    python -m tests.support.compiling CAPABILITY SPEC_JSON

It prints one line of JSON for each variant. It is a program of its own because Triton decides on
import whether to interpret.
"""

import json
import re
import subprocess
import sys
import tempfile

import msgspec
import torch
import triton
from triton.backends.compiler import GPUTarget

from engine.backends.cuda.backend import CudaBackend
from engine.backends.cuda.program import Launch
from engine.batch import SequenceTable
from engine.config import ModelSpec
from engine.model.checkpoint import tensor_shapes


class ShapesOnly(dict):
    """A checkpoint without values."""

    def __init__(self, spec):
        shapes = tensor_shapes(spec)
        del shapes["lm_head.weight"]
        super().__init__(shapes)
        self.spec, self.notes = spec, []

    def read(self, name):
        return torch.empty(self[name], dtype=torch.bfloat16, device="meta")


class Compiler:
    """Both the back end's stream and Triton's driver, so kernels specialize as in a launch."""

    device, multiprocessors = torch.device("meta"), 132

    def __init__(self, capability):
        self.capability, self.dependent_launch = capability, capability >= 90
        self.variants = {}

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def capture(self, program):
        for launch in program:
            if isinstance(launch, Launch):
                assert max(launch.grid[1:], default=1) < 2**16
                kernel = launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)
                self.variants[kernel.hash] = kernel, launch.options


def touched_before_the_wait(ttir):
    """The arguments behind each access to memory that comes before the wait for earlier kernels."""
    header, _, body = ttir.partition("tt.func public")[2].partition("\n")
    sources = {name: {name} for name in re.findall(r"%(\w+):", header)}
    touched = set()
    for line in re.split(r"griddepcontrol.wait|grid_dependency_wait", body)[0].splitlines():
        defined, _, expression = line.partition(" = ") if " = " in line else ("", "", line)
        used = set().union(*(sources.get(name, ()) for name in re.findall(r"%(\w+)", expression)))
        sources |= dict.fromkeys(re.findall(r"%(\w+)", defined), used)
        if re.search(r"tt\.(load|store|atomic)", line):
            touched |= used
    return sorted(touched)


def describe(kernel, options):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "name": kernel.name,
        "rows": options.get("ROWS"),
        "shared": kernel.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "waits": kernel.asm["ptx"].count("griddepcontrol.wait"),
        "before_wait": touched_before_the_wait(kernel.asm["ttir"]),
        "tensor_cores": sorted(set(re.findall(r"\b(wgmma|mma)\.", kernel.asm["ptx"]))),
    }


def compile_model(capability, spec):
    compiler = Compiler(capability)
    triton.runtime.driver.set_active(compiler)
    backend = CudaBackend(ShapesOnly(spec), compiler)
    backend.prepare(SequenceTable.empty(256, spec.context_length), blocks=1000)
    return compiler.variants.values()


if __name__ == "__main__":
    for variant in compile_model(
        int(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=ModelSpec)
    ):
        print(json.dumps(describe(*variant)))
