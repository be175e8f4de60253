"""The private pools of a timeline, which its clues record so that a replay can use them too."""

from labkit.allocator.blocks import Block
from labkit.allocator.caching import CachingAllocator
from labkit.timeline import Timeline

# Each of these is followed by a pool's number.
IN_POOL = "in_pool_"  # the rows that were allocated there
RELEASED = "released_pool_"  # the last row that was made before it was released


class PrivatePools:
    def __init__(self, timeline: Timeline) -> None:
        self._pool_of_row: dict[int, int] = {}
        self._released_after: dict[int, list[int]] = {}
        for clue, rows in timeline.clues.items():
            if (number := clue.removeprefix(IN_POOL)).isdecimal():
                self._pool_of_row |= dict.fromkeys(rows.tolist(), int(number))
            elif (number := clue.removeprefix(RELEASED)).isdecimal() and len(rows):
                self._released_after.setdefault(int(rows[-1]), []).append(int(number))

    def alloc(self, allocator: CachingAllocator, row: int | None, nbytes: int, stream: int) -> Block | None:
        """Allocate a row from the pool that it came from."""
        row = -1 if row is None else row
        block = allocator.alloc(nbytes, stream, self._pool_of_row.get(row, 0))
        for pool in self._released_after.get(row, ()):
            allocator.release_pool(pool)
        return block
