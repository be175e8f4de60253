"""The fake GPU's memory: a live caching allocator, and the streams that use it."""

import dataclasses
import os
from collections import deque

import numpy as np
import torch

from labkit.allocator import CachingAllocator, OutOfMemory, parse_conf
from labkit.allocator.blocks import PENDING, Block
from labkit.allocator.private import IN_POOL, RELEASED
from labkit.allocator.replaying import LARGE_ENOUGH
from labkit.hardware import Gpu
from labkit.timeline import Failure, Site, Timeline
from labkit.timeline_builder import TimelineBuilder
from labkit.tracing.device.host import HostMemory
from labkit.tracing.patching import nothing

# The kernels that the CPU can queue before a launch blocks it.
LAUNCH_QUEUE = 1024


class Memory:
    """Sends each event to both the allocator and the timeline. Time is counted in kernel launches."""

    def __init__(self, builder: TimelineBuilder, card: Gpu, conf: str) -> None:
        self.builder = builder
        self.card = card
        self.conf = conf
        self.capacity = card.capacity  # what the allocator can have
        self.allocator = CachingAllocator(card.capacity, conf)
        self.fraction: float | None = None
        self.host = HostMemory(self._note_together)
        self.peak_together = 0  # of reserved memory and tensors on the host
        # Asked at each failure: whether to go on as if the card were large enough, or to raise the error.
        self.goes_on = lambda: False
        self.on_allocation = nothing  # which is given the bytes
        self.overran = False  # whether it did go on
        self.retries_at_failure = 0
        self.reads_environment = False  # whether the first allocation should read the settings from there
        self.stream = 0  # the current one
        self.private_pool = 0  # the one that allocations now go to, if any
        self.has_private_pools = False
        self.on_replay = nothing  # of a CUDA graph
        self.launches = 0
        self.peaks_from = 0  # the tick at which the peaks were last reset
        self.failures: list[Failure] = []
        self._finished = 0  # the launches that the CPU has waited for
        self._blocks: dict[int, Block | None] = {}  # by row
        self._pending: deque[tuple[int, Block]] = deque()
        self._reserved = [(0, 0)]  # (tick, bytes), whenever that changes
        self._flushes: list[int] = []
        self._busy = False
        self._late: list[int] = []  # rows that Python's collector freed while the allocator was busy

    def alloc(self, nbytes: int, category: str, site: Site, stream: int) -> int:
        if self.reads_environment:
            self._start_allocator()
        self._busy = True
        try:
            if self._pending and not self.allocator.is_capturing:
                self._poll()
            try:
                block = self.allocator.alloc(nbytes, stream, self.private_pool)
            except OutOfMemory as error:
                self._note_failure(nbytes, site, stream)
                if self.overran or not self.goes_on():
                    raise torch.OutOfMemoryError(str(error)) from None
                self.overran = True
                self._set_limits()
                block = self.allocator.alloc(nbytes, stream, self.private_pool)
            self._recycle()  # a retry waits for them all
            row = self.builder.alloc(nbytes, category, site, stream)
            self._blocks[row] = block
            if self.private_pool:
                self.has_private_pools = True
                self.builder.clues[f"{IN_POOL}{self.private_pool}"].add(row)
            self.on_allocation(nbytes)
            return row
        finally:
            self._note_reserved()
            self._finish_event()

    def _note_failure(self, nbytes: int, site: Site, stream: int) -> None:
        self._recycle()
        self.builder.tick += 1
        self._note_reserved()
        self.retries_at_failure = self.allocator.retries
        free = max(0, self.capacity - self.allocator.reserved)
        self.failures.append(Failure(self.builder.tick, nbytes, stream, free, site.source))

    def free(self, row: int) -> None:
        if self._busy:
            self._late.append(row)
            return
        self._busy = True
        block = self._blocks.pop(row)
        self.allocator.free(block, at=self.launches)
        if block and block.state is PENDING:
            self.builder.free(row, pending=True)
            self._pending.append((row, block))
        else:
            self.builder.free(row)
        self._finish_event()

    def _finish_event(self) -> None:
        self._busy = False
        while self._late:
            self.free(self._late.pop())

    def bytes_in(self, category: str) -> int:
        """What the living allocations of one category hold."""
        builder = self.builder
        return sum(builder.nbytes[row] for row in list(self._blocks) if builder.category[row] == category)

    def pool_of(self, row: int) -> int:
        """The private pool of a living allocation, or 0."""
        block = self._blocks[row]
        return block.segment.pool.private if block else 0

    def release_pool(self, pool: int) -> None:
        self.allocator.release_pool(pool)
        if f"{IN_POOL}{pool}" in self.builder.clues:
            self.builder.clues[f"{RELEASED}{pool}"].add(len(self.builder.nbytes) - 1)

    def record_stream(self, row: int, stream: int) -> None:
        self.allocator.record_stream(self._blocks[row], stream)

    def synchronize(self, launches: int | None = None) -> None:
        """The CPU has waited for everything that was launched so far, or up to an event."""
        if self.allocator.is_capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.launches += 1
        self._finished = max(self._finished, self.launches if launches is None else launches)

    def empty_cache(self) -> None:
        self.allocator.empty_cache()
        self._recycle()
        self.builder.tick += 1
        self._flushes.append(self.builder.tick)
        self._note_reserved()

    def reset_peaks(self) -> None:
        self.allocator.reset_peak_stats()
        self.peaks_from = self.builder.tick

    def set_aside(self, nbytes: int) -> None:
        """Keep this much of the card, in all, for the CUDA context and NCCL."""
        self.capacity = self.card.capacity - nbytes
        self._set_limits()

    def set_fraction(self, fraction: float) -> None:
        self.allocator.set_fraction(fraction)  # which refuses a bad one
        self.fraction = fraction
        self._set_limits()

    @property
    def fraction_of_card(self) -> float:
        return self.allocator.settings.fraction if self.fraction is None else self.fraction

    @property
    def share(self) -> float:
        """The fraction of `capacity` that may be used."""
        return min(1, self.fraction_of_card * self.card.capacity / self.capacity)

    def _set_limits(self) -> None:
        self.allocator.outside = self.card.capacity - self.capacity
        self.allocator.device.capacity = LARGE_ENOUGH if self.overran else self.capacity
        self.allocator.set_fraction(1 if self.overran else self.fraction_of_card)

    def _start_allocator(self) -> None:
        """Read the allocator's settings now, since a script may set them before it first uses the GPU."""
        self.reads_environment = False
        self.conf = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
        self.allocator.settings = parse_conf(self.conf)
        self._set_limits()

    def _poll(self) -> None:
        for stream in {stream for _, block in self._pending for stream in block.other_streams}:
            self.allocator.advance(stream, max(self._finished, self.launches - LAUNCH_QUEUE))
        self.allocator.poll()
        self._recycle()

    def _recycle(self) -> None:
        while self._pending and self._pending[0][1].state is not PENDING:
            self.builder.recycle(self._pending.popleft()[0])

    def _note_reserved(self) -> None:
        if self.allocator.reserved != self._reserved[-1][1]:
            self._reserved.append((self.builder.tick, self.allocator.reserved))
            self._note_together()

    def _note_together(self) -> None:
        self.peak_together = max(self.peak_together, self.allocator.reserved + self.host.nbytes)

    def timeline(self) -> Timeline:
        """Everything up to now."""
        timeline = self.builder.timeline("traced", flushes=list(self._flushes), failures=list(self.failures))
        ticks, sizes = np.array(self._reserved, dtype=np.int64).T
        reserved = sizes[np.searchsorted(ticks, np.arange(timeline.ticks), side="right") - 1]
        return dataclasses.replace(timeline, reserved=reserved)
