"""What the allocator cuts memory into.

A *segment* is one piece of memory from the driver. It is cut into *blocks*, which lie end to end. Free blocks
wait in a *pool*. Each stream has two pools of its own, one for small requests and one for large ones.
A CUDA graph allocates from a *private pool*, which is another such set of pools that nothing else can use.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass

from labkit.units import format_bytes

ALLOCATED = "allocated"  # a tensor lives here
PENDING = "pending"  # the tensor is gone, but another stream may still be using the memory
FREE = "free"
UNMAPPED = "unmapped"  # in an expandable segment: addresses with no memory behind them


@dataclass(slots=True, eq=False, repr=False)
class Block:
    """A stretch of one segment."""

    segment: "Segment"
    offset: int
    size: int
    state: str
    before: "Block | None" = None
    after: "Block | None" = None
    requested: int = 0  # the tensor's own size
    other_streams: frozenset[int] = frozenset()  # noted by record_stream, until their events are seen to fire
    free_since: int = 0  # on the garbage collector's clock

    @property
    def is_whole_segment(self) -> bool:
        return self.before is None and self.after is None

    def cut(self, size: int, state: str) -> "Block":
        """Make a new block of the first `size` bytes. This one keeps the rest, or drops out if empty."""
        front = Block(self.segment, self.offset, size, state, self.before, self)
        if self.before:
            self.before.after = front
        else:
            self.segment.first = front
        self.before = front
        self.offset += size
        self.size -= size
        if not self.size:
            self.unlink()
        return front

    def unlink(self) -> None:
        if self.before:
            self.before.after = self.after
        elif self.after:
            self.segment.first = self.after
        if self.after:
            self.after.before = self.before

    def __repr__(self) -> str:
        place = f"segment {self.segment.number}, offset {format_bytes(self.offset)}"
        return f"<Block of {format_bytes(self.size)}, {self.state}: {place}>"


class Segment:
    """One cudaMalloc, or with expandable segments one range of addresses. Numbered from 0, oldest first."""

    def __init__(self, number: int, pool: "Pool", size: int, state: str) -> None:
        self.number = number
        self.pool = pool
        self.first = Block(self, 0, size, state)

    def __iter__(self) -> Iterator[Block]:
        block: Block | None = self.first
        while block:
            yield block
            block = block.after


class Pool:
    """The free blocks of one stream and one size class. No other stream can use them."""

    def __init__(self, stream: int, small: bool, private: int = 0) -> None:
        self.stream = stream
        self.small = small
        self.private = private  # the number of the private pool that this is a part of, or 0
        # Smallest first, then oldest segment, then lowest offset: the order in which best fit prefers them.
        self.free: list[tuple[int, int, int, Block]] = []
        self.holes: list[tuple[int, int, Block]] = []  # unmapped blocks, in the order of their addresses

    def first_fitting(self, size: float) -> int:
        """The place in `free` of the smallest block with at least `size` bytes, or else its length."""
        return bisect_left(self.free, (size,))

    def add(self, block: Block) -> None:
        if block.state is FREE:
            insort(self.free, (block.size, block.segment.number, block.offset, block))
        else:
            insort(self.holes, (block.segment.number, block.offset, block))

    def remove(self, block: Block) -> None:
        if block.state is FREE:
            del self.free[bisect_left(self.free, (block.size, block.segment.number, block.offset))]
        else:
            del self.holes[bisect_left(self.holes, (block.segment.number, block.offset))]

    def merge_and_add(self, block: Block) -> None:
        """Join `block` to its neighbours that are in the same state. Blocks never join across segments."""
        for neighbour in (block.before, block.after):
            if neighbour and neighbour.state is block.state:
                self.remove(neighbour)
                neighbour.unlink()
                block.offset = min(block.offset, neighbour.offset)
                block.size += neighbour.size
        self.add(block)


class Device:
    """The driver's side: a card that hands out memory until it is full, and counts the calls."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.segments: dict[int, Segment] = {}
        self.reserved = self.peak_reserved = 0
        self.allocs = self.frees = 0
        self.malloc_calls = 0  # failed ones too
        self._segments_made = 0

    def take(self, size: int) -> bool:
        if self.reserved + size > self.capacity:
            return False
        self.allocs += 1
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return True

    def give_back(self, size: int) -> None:
        self.frees += 1
        self.reserved -= size

    def new_segment(self, pool: Pool, size: int, state: str) -> Block:
        segment = self.segments[self._segments_made] = Segment(self._segments_made, pool, size, state)
        self._segments_made += 1
        pool.add(segment.first)
        return segment.first

    def drop_segment(self, block: Block) -> None:
        block.segment.pool.remove(block)
        del self.segments[block.segment.number]

    def cuda_malloc(self, pool: Pool, size: int) -> Block | None:
        self.malloc_calls += 1
        return self.new_segment(pool, size, FREE) if self.take(size) else None

    def cuda_free(self, block: Block) -> None:
        """Only a whole segment can go back to the driver. That is the root of fragmentation."""
        self.drop_segment(block)
        self.give_back(block.size)
