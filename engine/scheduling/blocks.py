"""The KV pool's bookkeeping: who holds each block, and which blocks are a known prefix."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is free, used (by one sequence or more), or cached: unused but still published."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * size
        # A stack, so that memory already touched is reused before any fresh page.
        self._free = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # next to be evicted first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def find_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest published run at the start of `hashes`."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._block_of:
                break
            blocks.append(self._block_of[block_hash])
        return blocks

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """`shared` followed by `count` blank blocks, or None if the pool lacks them."""
        if count + sum(block in self._cached for block in shared) > self.available:
            return None
        for block in shared:
            self._cached.pop(block, None)
        blocks = [*shared, *(self._blank() for _ in range(count))]
        for block in blocks:
            self._holders[block] += 1
        return blocks

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offers a full block to later sequences, unless its content is already on offer."""
        if self._block_of.setdefault(block_hash, block) == block:
            self._hash_of[block] = block_hash

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: a suffix is useless without its prefix, so it should be evicted sooner.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._hash_of:
                self._cached[block] = None
            else:
                self._free.append(block)

    def _blank(self) -> int:
        if self._free:
            return self._free.pop()
        block, _ = self._cached.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block
