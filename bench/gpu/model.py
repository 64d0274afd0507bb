"""Writes the model that the other stages load, and notes what they run on."""

from importlib.metadata import version

import torch

from bench.gpu.setting import Figures, Setting
from bench.standin import write_standin


def measure(setting: Setting) -> Figures:
    yield "versions", {name: version(name) for name in ("torch", "triton", "transformers")}
    yield "device", "interpreter" if setting.rehearsal else torch.cuda.get_device_name()
    write_standin(setting.folder, setting.shape)
