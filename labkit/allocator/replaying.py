"""Run a Timeline's allocations through the allocator, to learn what a card would have reserved."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from labkit.allocator.blocks import Block, Segment
from labkit.allocator.caching import CachingAllocator, OutOfMemory
from labkit.allocator.layout import Breakdown, SegmentView
from labkit.allocator.private import PrivatePools
from labkit.errors import InputError
from labkit.timeline import Ints, Site, Timeline
from labkit.units import format_bytes

LARGE_ENOUGH = 2**60

# Kinds of event. Within one tick they happen in this order, except that a free never precedes its allocation.
_FREE, _RECYCLE, _ALLOC, _FLUSH, _REFUSED = range(5)


class FailedAllocation(NamedTuple):
    """A request that the card cannot serve. `row` is None for one that failed in the recording too."""

    row: int | None
    tick: int
    nbytes: int
    stream: int
    site: Site
    message: str


@dataclass(frozen=True, eq=False, repr=False)
class Replay:
    """What the allocator did with a timeline. After a failure it goes on without that allocation."""

    timeline: Timeline
    capacity: int | None
    conf: str
    fraction: float | None
    # Bytes at each tick
    allocated: Ints
    active: Ints
    reserved: Ints
    peak_reserved_bytes: int
    retries: int
    failure: FailedAllocation | None  # the first

    @property
    def peak_tick(self) -> int:
        """The first tick at which reserved memory is at its highest."""
        return int(np.argmax(self.reserved))

    def allocator_at(self, tick: int) -> CachingAllocator:
        """The allocator as it was at `tick`. Each call replays the timeline up to there."""
        if not 0 <= tick < self.timeline.ticks:
            raise InputError(f"The timeline has no tick {tick}. Choose from 0 to {self.timeline.ticks - 1}.")
        replayer = Replayer(self.timeline, self.capacity, self.conf, self.fraction)
        for _ in replayer.play(until=tick):
            pass
        return replayer.allocator

    def layout(self, tick: int) -> list[SegmentView]:
        return self.allocator_at(tick).layout()

    def breakdown(self, tick: int) -> Breakdown:
        return self.allocator_at(tick).breakdown()

    def __repr__(self) -> str:
        end = f"out of memory at tick {self.failure.tick}" if self.failure else "fits"
        return (
            f"<Replay: peak reserved {format_bytes(self.peak_reserved_bytes)}, retries {self.retries}, {end}>"
        )


def replay(
    timeline: Timeline, capacity: int | None = None, conf: str = "", fraction: float | None = None
) -> Replay:
    """Replay a whole timeline, warm-up included, on an empty card. With no `capacity`, it is large enough.

    Given a capacity, a request that failed in the recording is tried too, and freed at once if it now fits.
    """
    if not isinstance(timeline, Timeline):
        kind = type(timeline).__name__
        raise InputError(
            f"replay takes a Timeline, not a {kind}. Get one from labkit.load, trace or profile."
        )
    if not timeline.has_history:
        raise InputError(
            "This timeline has only a final state, so there is nothing to replay. "
            "Call torch.cuda.memory._record_memory_history() before the run, and take the snapshot again."
        )
    if fraction is not None and capacity is None:
        raise InputError("A fraction needs a card to be a fraction of. Give a capacity in bytes too.")
    replayer = Replayer(timeline, capacity, conf, fraction)
    allocator = replayer.allocator
    states = [(0, 0, 0, 0)]
    states += [
        (t, allocator.allocated, allocator.active, allocator.reserved)
        for t in replayer.play(timeline.ticks - 1)
    ]
    ticks, *totals = np.array(states, dtype=np.int64).T
    latest = np.searchsorted(ticks, np.arange(timeline.ticks), side="right") - 1
    allocated, active, reserved = (total[latest] for total in totals)
    peak = allocator.device.peak_reserved
    return Replay(
        timeline,
        capacity,
        conf,
        fraction,
        allocated,
        active,
        reserved,
        peak,
        allocator.retries,
        replayer.failure,
    )


class Replayer:
    """Hands a timeline's events to an allocator, one at a time."""

    def __init__(self, timeline: Timeline, capacity: int | None, conf: str, fraction: float | None) -> None:
        self.timeline = timeline
        self.allocator = CachingAllocator(LARGE_ENOUGH if capacity is None else capacity, conf, fraction)
        self.pools = PrivatePools(timeline)
        self.refused = () if capacity is None else timeline.failures
        self.failure: FailedAllocation | None = None
        self.touched: Segment | None = None  # the one segment that the last event changed, if it was one

    def play(self, until: int) -> Iterator[int]:
        """Carry out the events up to tick `until`, yielding the tick after each."""
        timeline = self.timeline
        allocator = self.allocator
        nbytes = timeline.nbytes.tolist()
        streams = timeline.stream.tolist()
        waits = (timeline.reusable > timeline.freed).tolist()
        blocks: dict[int, Block | None] = {}
        for tick, kind, row in self._events(until):
            block = blocks.get(row) if kind == _FREE else None
            if kind == _ALLOC:
                block = blocks[row] = self._alloc(nbytes[row], streams[row], tick, row)
            elif kind == _FREE:
                # A timeline says when a block stopped waiting, not for which stream. So each gets its own.
                if waits[row]:
                    allocator.record_stream(blocks[row], -1 - row)
                allocator.free(blocks.pop(row), at=0)
            elif kind == _RECYCLE:
                allocator.advance(-1 - row, 1)
                allocator.poll()
            elif kind == _FLUSH:
                allocator.empty_cache()
            else:
                request = self.refused[row]
                allocator.free(self._alloc(request.nbytes, request.stream, tick, None, request.source))
            self.touched = block.segment if block else None
            yield tick

    def _alloc(self, nbytes: int, stream: int, tick: int, row: int | None, source: str = "") -> Block | None:
        try:
            return self.pools.alloc(self.allocator, row, nbytes, stream)
        except OutOfMemory as error:
            site = Site(source=source) if row is None else self.timeline.sites[self.timeline.site[row]]
            self.failure = self.failure or FailedAllocation(row, tick, nbytes, stream, site, str(error))
            return None

    def _events(self, until: int) -> Iterator[tuple[int, int, int]]:
        timeline = self.timeline
        rows = np.arange(len(timeline))
        waiting = rows[timeline.reusable > timeline.freed]
        flushes = np.array(timeline.flushes, dtype=np.int64)
        refused = np.array([request.tick for request in self.refused], dtype=np.int64)
        parts = {
            _FREE: (timeline.freed, rows),
            _RECYCLE: (timeline.reusable[waiting], waiting),
            _ALLOC: (timeline.allocated, rows),
            _FLUSH: (flushes, np.arange(len(flushes))),
            _REFUSED: (refused, np.arange(len(refused))),
        }
        tick, row = (np.concatenate(column) for column in zip(*parts.values(), strict=True))
        kind = np.repeat(list(parts), [len(ticks) for ticks, _ in parts.values()])
        rank = kind.astype(float)
        rank[: len(rows)][timeline.freed == timeline.allocated] = _ALLOC + 0.5
        order = np.lexsort((rank, tick))
        order = order[tick[order] <= until]
        return zip(tick[order].tolist(), kind[order].tolist(), row[order].tolist(), strict=True)
