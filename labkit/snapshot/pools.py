"""Where the reserved bytes that hold no tensor are, at one instant."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from labkit.allocator import replay
from labkit.allocator.blocks import PENDING
from labkit.allocator.settings import MIN_BLOCK
from labkit.snapshot.history import GROW, SHRINK, History
from labkit.timeline import Timeline

PARTS = ("tensors", "waiting", "rounding", "split", "cached", "other_streams", "private", "largest_free")


class _Segment(NamedTuple):
    address: int
    size: int
    stream: int
    private: bool = False  # in the pool of a CUDA graph or a MemPool


def fullest_tick(timeline: Timeline) -> int:
    """Of the ticks at which reserved memory is at its highest, the one at which the most is in use."""
    assert timeline.reserved is not None
    return int(np.argmax(np.where(timeline.reserved == timeline.reserved.max(), timeline.total, -1)))


def private_segments(history: History) -> set[int]:
    """The addresses of the final segments that belong to a CUDA graph or a MemPool."""
    return {segment["address"] for segment in history.segments if any(segment.get("segment_pool_id", ()))}


def recorded(history: History, tick: int, stream: int) -> dict[str, int]:
    """Divide up reserved memory as `stream` sees it, from a snapshot's own addresses."""
    rows = (history.allocated <= tick) & (tick < history.reusable)
    columns = history.address[rows], history.nbytes[rows], history.freed[rows] <= tick
    blocks = zip(*(column.tolist() for column in columns), strict=True)
    return _divide(_segments_at(history, tick), blocks, stream)


def replayed(timeline: Timeline, tick: int, stream: int, conf: str) -> dict[str, int]:
    """The same from the allocator's model, for a timeline that has no addresses."""
    segments = []
    blocks = []
    for view in replay(timeline, conf=conf).layout(tick):
        base = view.number << 64
        segments.append(_Segment(base + view.offset, view.size, view.stream, bool(view.private_pool)))
        for offset, _, state, requested in view.blocks:
            if requested:
                blocks.append((base + offset, requested, state == PENDING))
    return _divide(segments, blocks, stream)


def _segments_at(history: History, tick: int) -> list[_Segment]:
    """Start from the final segments, and undo the events after `tick`."""
    # Pages are mapped and unmapped in pieces, so only the edges of ranges can be counted. Neighbouring pages
    # of a stream join up, and ordinary segments do not.
    edges: defaultdict[tuple[int, int | None], Counter[int]] = defaultdict(Counter)

    def count(address: int, size: int, stream: int, is_pages: object, sign: int) -> None:
        group = edges[stream, None if is_pages else address]
        group[address] += sign
        group[address + size] -= sign

    for final in history.segments:
        count(final["address"], final["total_size"], final.get("stream", 0), final.get("is_expandable"), 1)
    for kind, sign in ((GROW, -1), (SHRINK, 1)):
        for event in history.pick(np.flatnonzero((history.kind == kind) & (history.tick > tick))):
            count(event["addr"], event["size"], event.get("stream", 0), event["action"].endswith("map"), sign)

    private = private_segments(history)
    segments = []
    for (stream, _), group in edges.items():
        depth = 0
        for start, end in pairwise(sorted(filter(group.get, group))):
            depth += group[start]
            if depth > 0:
                segments.append(_Segment(start, end - start, stream, start in private))
    return segments


def _divide(segments: list[_Segment], blocks: Iterable[tuple[int, int, bool]], stream: int) -> dict[str, int]:
    """A block is an address, a size and whether it waits for another stream.

    All PARTS but `largest_free`, the largest piece that `stream` could use, add up to the reserved bytes.
    """
    parts = dict.fromkeys(PARTS, 0)
    remaining = sorted(blocks, reverse=True)
    for segment in sorted(segments):
        position = segment.address
        end = position + segment.size
        gaps = []
        while remaining and remaining[-1][0] < end:
            address, nbytes, waits = remaining.pop()
            rounding = -nbytes % MIN_BLOCK
            parts["waiting" if waits else "tensors"] += nbytes
            parts["rounding"] += rounding
            gaps.append(max(0, address - position))
            position = address + nbytes + rounding
        gaps.append(max(0, end - position))
        if segment.private:
            parts["private"] += sum(gaps)
        elif segment.stream != stream:
            parts["other_streams"] += sum(gaps)
        else:
            parts["split" if len(gaps) > 1 else "cached"] += sum(gaps)
            parts["largest_free"] = max(parts["largest_free"], *gaps)
    return parts
