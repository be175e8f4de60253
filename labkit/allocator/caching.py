"""The caching allocator. Start at `CachingAllocator.alloc`.

Asking the driver for memory is slow, and giving it back waits for the GPU. So PyTorch keeps what it has been
given and hands it out again. Four totals follow from that:

    requested   what tensors asked for, until their blocks can be reused
    allocated   the blocks of live tensors
    active      allocated, plus blocks that are freed but wait for another stream
    reserved    active, plus free blocks: all that the driver has given
"""

import numbers
from collections import defaultdict, deque

from labkit.allocator import expandable
from labkit.allocator.blocks import ALLOCATED, FREE, PENDING, Block, Device, Pool
from labkit.allocator.layout import Breakdown, SegmentView, account_for, picture
from labkit.allocator.settings import MIN_BLOCK, SMALL_REQUEST, parse_conf
from labkit.common import fields
from labkit.errors import InputError
from labkit.units import GiB, KiB, MiB


class OutOfMemory(RuntimeError):
    """The card cannot serve a request, even with the cache emptied. The message has PyTorch's wording."""


class CachingAllocator:
    """PyTorch's CUDA allocator for one card of `capacity` bytes. Streams are whole numbers; 0 is the default.

    `conf` is a `PYTORCH_CUDA_ALLOC_CONF` string. `fraction` is as in `set_per_process_memory_fraction`.
    """

    def __init__(self, capacity: int, conf: str = "", fraction: float | None = None) -> None:
        self.settings = parse_conf(conf)
        self.device = Device(_byte_count("capacity", capacity, least=1))
        self.outside = 0  # what the card has besides `capacity`, which the CUDA context and NCCL take
        self.set_fraction(self.settings.fraction if fraction is None else fraction)
        self._pools: dict[tuple[int, bool, int], Pool] = {}
        self._releasable = {0}  # the ordinary pools, and the private ones that no graph needs any more
        self.is_capturing = False  # a CUDA graph, during which nothing may wait for the GPU
        self._live: set[Block] = set()
        self._large_lookups = 0  # the garbage collector's clock

        self._events: defaultdict[int, deque[tuple[float, Block]]] = defaultdict(deque)
        self._reached: dict[int, float] = {}  # how far the GPU has got on each stream
        self._worth_polling: set[int] = set()

        self.requested = self.allocated = self.active = 0
        self.retries = self.ooms = 0
        self._peak_requested = self.peak_allocated = self._peak_active = 0

    @property
    def reserved(self) -> int:
        return self.device.reserved

    def set_fraction(self, fraction: float) -> None:
        share = fields.real("fraction", fraction, 0, 1)
        self._limit = int(share * (self.device.capacity + self.outside)) if share < 1 else None

    def reset_peak_stats(self) -> None:
        self._peak_requested = self.requested
        self.peak_allocated = self.allocated
        self._peak_active = self.active
        self.device.peak_reserved = self.reserved

    # Allocating

    def alloc(self, nbytes: int, stream: int = 0, private_pool: int = 0) -> Block | None:
        """A block for a tensor made while `stream` is current. Zero bytes need no block, and get None.

        Private pools are numbered from 1. One keeps its segments until it is given to `release_pool`.
        """
        if type(nbytes) is not int or nbytes < 0:
            nbytes = _byte_count("nbytes", nbytes, least=0)
        if nbytes == 0:
            return None
        if self._worth_polling and not self.is_capturing:
            self.poll()
        size = self.settings.block_size(nbytes)
        key = (stream, size <= SMALL_REQUEST, private_pool)
        pool = self._pools.get(key) or self._pools.setdefault(key, Pool(*key))
        found = self._best_fit(pool, size) or self._from_driver(pool, size)
        block = self._hand_out(found, pool, size)

        block.requested = nbytes
        self._live.add(block)
        self.requested += nbytes
        self.allocated += block.size
        self.active += block.size
        self._peak_requested = max(self._peak_requested, self.requested)
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self._peak_active = max(self._peak_active, self.active)
        return block

    def _best_fit(self, pool: Pool, size: int) -> Block | None:
        """The smallest cached block that is large enough."""
        settings = self.settings
        if not (pool.small or pool.private):
            self._large_lookups += 1
        place = pool.first_fitting(size)
        if place == len(pool.free):
            return None
        block = expandable.best_fit(pool, place) if settings.expandable_segments else pool.free[place][-1]
        # With max_split_size_mb, an oversize block is kept for a request of nearly its own size.
        too_large = (
            settings.max_split if size < settings.max_split else size + settings.max_non_split_rounding
        )
        return block if block.size < too_large else None

    def _hand_out(self, found: Block, pool: Pool, size: int) -> Block:
        """Take the front of a free block. A remainder too small to split off counts as allocated too."""
        rest = found.size - size
        if pool.small or self.settings.expandable_segments:
            split = rest >= MIN_BLOCK
        else:
            split = rest > SMALL_REQUEST and size < self.settings.max_split
        pool.remove(found)
        block = found.cut(size if split else found.size, ALLOCATED)
        if split:
            pool.add(found)
        return block

    def _from_driver(self, pool: Pool, size: int) -> Block:
        """Get new memory, giving back more and more of the cache until the driver says yes."""
        self._collect_garbage()
        block = self._grow(pool, size)
        if block is None and self._release_oversize(pool, size):
            block = self._grow(pool, size)
        if block is None and not self.is_capturing:
            self.retries += 1  # on a real GPU, a stall
            self.empty_cache()
            block = self._grow(pool, size)
        if block is None:
            self.ooms += 1
            raise OutOfMemory(self._oom_message(self.settings.segment_size(size)))
        return block

    def _grow(self, pool: Pool, size: int) -> Block | None:
        segment_size = self.settings.segment_size(size)
        if self._limit is not None and self.reserved + segment_size > self._limit:
            return None
        if self.settings.expandable_segments:
            return expandable.grow(self.device, pool, size, expandable.page_size(pool, self.settings))
        return self.device.cuda_malloc(pool, segment_size)

    # Freeing, and other streams

    def record_stream(self, block: Block | None, stream: int) -> None:
        """Note that `stream` uses the block too. Nothing happens until the free."""
        if block is not None:
            self._check_live(block, "record a stream on")
            if stream != block.segment.pool.stream:
                block.other_streams |= {stream}

    def free(self, block: Block | None, at: float | None = None) -> None:
        """Drop a tensor. Its own stream may reuse the block at once, because a stream runs in order.

        If other streams were recorded, each gets an event stamped `at`, and the block waits for them all.
        Without `at`, the events fire when their streams next advance.
        """
        if block is None:
            return
        self._check_live(block, "free")
        self._live.remove(block)
        self.allocated -= block.size
        if not block.other_streams:
            self._recycle(block)
            return
        block.state = PENDING
        for stream in block.other_streams:
            stamp = self._reached.get(stream, float("-inf")) if at is None else at
            self._events[stream].append((stamp, block))
            self._worth_polling.add(stream)

    def advance(self, stream: int, t: float) -> None:
        """The events on `stream` that are stamped before `t` have fired. The allocator has yet to notice."""
        self._reached[stream] = max(t, self._reached.get(stream, t))
        self._worth_polling.add(stream)

    def poll(self) -> None:
        """Notice the events that have fired. An allocation begins with this; frees and statistics do not."""
        while self._worth_polling:
            stream = self._worth_polling.pop()
            events = self._events.get(stream)
            reached = self._reached.get(stream, float("-inf"))
            while events and events[0][0] < reached:
                self._fire(stream, events.popleft()[1])
            if not events:
                self._events.pop(stream, None)

    def _fire(self, stream: int, block: Block) -> None:
        block.other_streams -= {stream}
        if not block.other_streams:
            self._recycle(block)

    def _recycle(self, block: Block) -> None:
        self.active -= block.size
        self.requested -= block.requested
        block.state = FREE
        block.requested = 0
        block.free_since = self._large_lookups
        block.segment.pool.merge_and_add(block)

    def _check_live(self, block: Block, verb: str) -> None:
        if not isinstance(block, Block):
            raise InputError(f"Cannot {verb} a {type(block).__name__}. Pass the block that alloc returned.")
        if block not in self._live:
            if block.state is ALLOCATED:
                raise InputError(f"Cannot {verb} a block of another allocator. Use the one that made it.")
            raise InputError(
                f"Cannot {verb} a block that is already freed. Free each block once, after its last use."
            )

    # Giving memory back to the driver

    def release_pool(self, private_pool: int) -> None:
        """The last graph that used a private pool is gone, so `empty_cache` may give its segments back."""
        self._releasable.add(private_pool)

    def empty_cache(self) -> None:
        """Wait for every pending block, then give back each wholly free segment (or page) of every stream."""
        while self._events:
            stream, events = self._events.popitem()
            for _, block in events:
                self._fire(stream, block)
        for pool in self._pools.values():
            if pool.private not in self._releasable:
                continue
            for *_, block in list(pool.free):
                if self.settings.expandable_segments:
                    expandable.unmap(self.device, block, expandable.page_size(pool, self.settings))
                elif block.is_whole_segment:
                    self.device.cuda_free(block)

    def _release_oversize(self, pool: Pool, size: int) -> bool:
        """With max_split_size_mb: give back one oversize block that covers the request, or else several."""
        if self.settings.expandable_segments:
            return False
        wanted = max(size, self.settings.max_split)
        if (place := pool.first_fitting(wanted)) < len(pool.free):
            self.device.cuda_free(pool.free[place][-1])
            return True
        while wanted > 0 and pool.free and (largest := pool.free[-1][-1]).size >= self.settings.max_split:
            wanted -= largest.size
            self.device.cuda_free(largest)
        return wanted <= 0

    def _collect_garbage(self) -> None:
        """With a threshold and a fraction: give back the large segments that have been idle longest."""
        if self._limit is None or not self.settings.gc_threshold:
            return
        threshold = int(self.settings.gc_threshold * self._limit)
        while self.reserved > threshold:
            pools = [pool for pool in self._pools.values() if not (pool.small or pool.private)]
            idle = [block for pool in pools for *_, block in pool.free if block.is_whole_segment]
            if not idle or self.settings.expandable_segments:
                return
            mean = sum(block.free_since for block in idle) / len(idle)
            for block in idle:
                if block.free_since <= mean:
                    self.device.cuda_free(block)

    # Looking inside

    def memory_stats(self) -> dict[str, int]:
        """The main entries of `torch.cuda.memory_stats()`, under the same names."""
        free = (entry[-1] for pool in self._pools.values() for entry in pool.free)
        split = sum(block.size for block in free if not block.is_whole_segment)
        return {
            "requested_bytes.all.current": self.requested,
            "requested_bytes.all.peak": self._peak_requested,
            "allocated_bytes.all.current": self.allocated,
            "allocated_bytes.all.peak": self.peak_allocated,
            "active_bytes.all.current": self.active,
            "active_bytes.all.peak": self._peak_active,
            "reserved_bytes.all.current": self.reserved,
            "reserved_bytes.all.peak": self.device.peak_reserved,
            "inactive_split_bytes.all.current": 0 if self.settings.expandable_segments else split,
            "allocation.all.current": len(self._live),
            "num_device_alloc": self.device.allocs,
            "num_device_free": self.device.frees,
            "num_alloc_retries": self.retries,
            "num_ooms": self.ooms,
        }

    def layout(self) -> list[SegmentView]:
        """Every segment and its blocks, as they are now."""
        return picture(self.device.segments.values())

    def breakdown(self, stream: int | None = None) -> Breakdown:
        """Where the reserved bytes are: those of one stream's pools, or all."""
        segments = (s for s in self.device.segments.values() if stream is None or s.pool.stream == stream)
        return account_for(segments, self.settings)

    def _oom_message(self, tried: int) -> str:
        capacity = self.device.capacity
        allowed = "" if self._limit is None else f"{_as_torch_writes(self._limit)} allowed; "
        return (
            f"CUDA out of memory. Tried to allocate {_as_torch_writes(tried)}. "
            f"GPU 0 has a total capacity of {_as_torch_writes(capacity + self.outside)} "
            f"of which {_as_torch_writes(capacity - self.reserved)} is free. {allowed}"
            f"Of the allocated memory {_as_torch_writes(self.allocated)} is allocated by PyTorch, "
            f"and {_as_torch_writes(self.reserved - self.allocated)} is reserved by PyTorch but unallocated."
        )


def _as_torch_writes(nbytes: int) -> str:
    for name, unit in (("GiB", GiB), ("MiB", MiB), ("KiB", KiB)):
        if nbytes > unit:
            return f"{nbytes / unit:.2f} {name}"
    return f"{nbytes} bytes"


def _byte_count(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
        raise fields.refuse(name, value, "must be a whole number of bytes, such as 8 * 2**30.")
    if value < least:
        raise fields.refuse(
            name, value, f"cannot be {'negative' if value else 'zero'}. Give a size in bytes."
        )
    return int(float(value)) if not isinstance(value, numbers.Integral) else int(value)
