"""A copy of an allocator's segments at one moment, and a breakdown of its reserved bytes."""

from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from labkit.allocator import expandable
from labkit.allocator.blocks import ALLOCATED, FREE, PENDING, UNMAPPED, Block, Segment
from labkit.allocator.settings import Settings


class BlockView(NamedTuple):
    offset: int
    size: int
    state: str  # "allocated", "pending" or "free"
    requested: int  # 0 if free


class SegmentView(NamedTuple):
    """A segment. An expandable one appears once for each unbroken run of mapped pages."""

    number: int
    offset: int
    size: int
    stream: int
    pool: str  # "small" or "large"
    blocks: tuple[BlockView, ...]
    private_pool: int = 0  # of a CUDA graph


class Breakdown(NamedTuple):
    """Reserved bytes in five parts, which add up to `reserved`."""

    requested: int = 0  # what live tensors asked for
    rounding: int = 0  # the rest of their blocks
    waiting: int = 0  # blocks that are freed, but wait for another stream
    split: int = 0  # free, but in a partly used segment (or page), which cannot go back to the driver
    cached: int = 0  # wholly free segments (or pages)

    @property
    def reserved(self) -> int:
        return sum(self)


def picture(segments: Iterable[Segment]) -> list[SegmentView]:
    views = []
    for segment in segments:
        for unmapped, run in groupby(segment, key=lambda block: block.state is UNMAPPED):
            if not unmapped:
                blocks = tuple(BlockView(b.offset, b.size, b.state, b.requested) for b in run)
                size = sum(block.size for block in blocks)
                pool = segment.pool
                kind = "small" if pool.small else "large"
                views.append(
                    SegmentView(
                        segment.number, blocks[0].offset, size, pool.stream, kind, blocks, pool.private
                    )
                )
    return views


def account_for(segments: Iterable[Segment], settings: Settings) -> Breakdown:
    requested = rounding = waiting = split = cached = 0
    for segment in segments:
        for block in segment:
            if block.state is ALLOCATED:
                requested += block.requested
                rounding += block.size - block.requested
            elif block.state is PENDING:
                waiting += block.size
            elif block.state is FREE:
                whole = _releasable(block, settings)
                cached += whole
                split += block.size - whole
    return Breakdown(requested, rounding, waiting, split, cached)


def _releasable(block: Block, settings: Settings) -> int:
    if settings.expandable_segments:
        return expandable.whole_pages(block, expandable.page_size(block.segment.pool, settings))[1]
    return block.size if block.is_whole_segment else 0
