"""Which tokens attend together: those of one sequence, and those of sequences with one prefix."""

from engine.backends.cpu.target import entry_point, kernel
from engine.batch import BLOCK_SIZE, Ints

SPAN_BLOCKS = 4
SPAN = SPAN_BLOCKS * BLOCK_SIZE  # keys between two rescalings of attention's running sums

FIRST, COUNT, SHARED = range(3)  # a group: its part of `order`, and the keys common to all of it


@entry_point
def group_tokens(
    blocks: Ints, rows: Ints, positions: Ints, most: int, order: Ints, groups: Ints
) -> int:
    """Fills `order` with the tokens' indices, and `groups`. Returns the number of groups."""
    count = placed = 0
    taken = groups[len(rows) :, 0]  # spare room, zeroed by the caller
    for leader in range(len(rows)):
        if taken[leader]:
            continue
        first, shared, previous = placed, positions[leader] // SPAN * SPAN, rows[leader]
        for token in range(leader, len(rows)):
            if placed - first == most or (rows[token] != previous and not shared):
                break
            if taken[token]:
                continue
            if rows[token] != previous:
                common = _common_keys(
                    blocks, rows[leader], rows[token], min(shared, positions[token])
                )
                # A stranger may shorten what the group shares only while it has no other member.
                if common == 0 or (common < shared and previous != rows[leader]):
                    continue
                shared, previous = common, rows[token]
            order[placed], taken[token] = token, 1
            placed += 1
        groups[count, FIRST], groups[count, COUNT], groups[count, SHARED] = (
            first,
            placed - first,
            shared,
        )
        count += 1
    return count


@kernel
def _common_keys(blocks: Ints, one: int, other: int, limit: int) -> int:
    """Whole spans of keys, within `limit`, that two rows hold in the very same blocks."""
    index = 0
    while index < limit // BLOCK_SIZE and blocks[one, index] == blocks[other, index]:
        index += 1
    return index // SPAN_BLOCKS * SPAN
