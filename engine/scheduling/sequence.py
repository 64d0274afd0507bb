"""A request's state that outlives its place in the running batch."""

from hashlib import sha256

import numpy as np

from engine.batch import BLOCK_SIZE, Ints
from engine.messages import Request


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        # While the sequence runs this is a view of its table row, which keeps growing.
        self.tokens: Ints = np.array(request.prompt, np.int32)
        self.blocks: list[int] = []
        self.started = False
        self.hashes: list[bytes] = []

    def hash_blocks(self, count: int) -> None:
        """Extends `hashes` to `count` blocks. Each hash stands for all the tokens up to its end."""
        for index in range(len(self.hashes), count):
            parent = self.hashes[-1] if self.hashes else b""
            block = self.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]
            self.hashes.append(sha256(parent + block.tobytes()).digest())
