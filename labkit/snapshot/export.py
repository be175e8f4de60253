"""Writing a Timeline as a CUDA memory snapshot, for PyTorch's own viewer."""

import dataclasses
import pickle
import re
from contextlib import suppress

import numpy as np

from labkit.allocator import CachingAllocator, OutOfMemory
from labkit.allocator.blocks import Block
from labkit.allocator.layout import SegmentView
from labkit.allocator.private import PrivatePools
from labkit.allocator.replaying import LARGE_ENOUGH
from labkit.allocator.settings import SMALL_SEGMENT
from labkit.common.files import PathLike, write_atomically
from labkit.snapshot import extras
from labkit.snapshot.schema import Event, Frame
from labkit.timeline import CATEGORIES, Failure, Site, Timeline

_SPACING = 2**44  # between the addresses of two segments
_FREES, _ALLOCS, _FAILURES, _FLUSHES = range(4)  # the order within a tick


def export(timeline: Timeline, path: PathLike) -> None:
    """Write the ticks from `timeline.start` on. What is held by then is allocated by the first events.

    A timeline has no addresses, so the allocator's model gives them.
    """
    snapshot = _snapshot(timeline, CachingAllocator(LARGE_ENOUGH), timeline.start)
    with write_atomically(path) as file:
        pickle.dump(snapshot, file, protocol=4)


def as_snapshot(timeline: Timeline, start: int | None, allocator: CachingAllocator) -> dict[str, object]:
    """What an `allocator` that began empty would dump, with its history turned on at `start`, or never.

    The events before `start` are kept as well, and marked as warm-up.
    """
    timeline = dataclasses.replace(timeline, start=start or 0, has_history=start is not None)
    return _snapshot(timeline, allocator, 0)


def _snapshot(timeline: Timeline, allocator: CachingAllocator, start: int) -> dict[str, object]:
    writer = _Writer(timeline, allocator)
    ticks: list[int] = []  # of each event
    for tick, _, index, action in _actions(timeline, start):
        writer.write(action, index)
        ticks += [tick] * (len(writer.events) - len(ticks))
    if timeline.seconds is not None:
        for event, seconds in zip(writer.events, timeline.seconds[ticks].tolist(), strict=True):
            event["time_us"] = 1 + round(seconds * 1e6)
    if not timeline.has_history:
        writer.events = []
        writer.rows = []
        ticks = []
    return {
        "segments": [writer.segment(view) for view in allocator.layout()],
        "device_traces": [writer.events],
        "categories": list(CATEGORIES),
        extras.KEY: extras.describe(timeline, ticks, writer.rows),
    }


def _actions(timeline: Timeline, start: int) -> list[tuple[int, int, int, str]]:
    """All that happens from `start` on, in order: its tick, its place in the tick, its index and its name.

    The index is of a row or a failure. Rows that never hold a byte are left out.
    """
    actions = [(tick, _FLUSHES, 0, "flush") for tick in timeline.flushes]
    actions += [(failure.tick, _FAILURES, index, "oom") for index, failure in enumerate(timeline.failures)]
    allocated = np.maximum(timeline.allocated, start)
    rows = np.flatnonzero((timeline.reusable > allocated) & (timeline.nbytes > 0))
    columns = rows, allocated[rows], timeline.freed[rows], timeline.reusable[rows]
    for row, made, freed, reusable in np.column_stack(columns).tolist():
        actions.append((made, _ALLOCS, row, "alloc"))
        actions.append((max(made, freed), _ALLOCS if freed <= made else _FREES, row, "free_requested"))
        actions.append((reusable, _FREES, row, "free_completed"))
    # One row's events stay together and in order, which is how a free that does not wait is written.
    actions.sort(key=lambda action: action[:3])
    return [action for action in actions if start <= action[0] < timeline.ticks]


def _address(segment: int, offset: int) -> int:
    return (segment + 1) * _SPACING + offset


def _frames(site: Site) -> list[Frame]:
    frames = [Frame(filename="labkit", line=0, name=name) for name in (site.op, site.module) if name]
    if match := re.fullmatch(r"(.*):(\d{1,9})(?: in (.*))?", site.source):
        frames.append(Frame(filename=match[1], line=int(match[2]), name=match[3] or "<module>"))
    elif site.source:
        frames.append(Frame(filename=site.source, line=0, name=""))
    return frames


class _Writer:
    """Carries out a timeline's actions on an allocator, and notes the events that PyTorch would."""

    def __init__(self, timeline: Timeline, allocator: CachingAllocator) -> None:
        self.timeline = timeline
        self.allocator = allocator
        self.events: list[Event] = []
        self.rows: list[int] = []  # the timeline's row for each alloc event
        self._pools = PrivatePools(timeline)
        self._frames = [_frames(site) for site in timeline.sites]
        self._live: dict[int, tuple[Block, int]] = {}  # each row's block and address
        self._made: dict[int, Event] = {}  # the alloc event of each address in use
        self._waiting: set[int] = set()  # the addresses that are freed but not yet reusable
        self._pieces: set[tuple[int, int, int]] = set()  # what the driver has given: address, size, stream
        self._driver_calls = 0

    def write(self, action: str, index: int) -> None:
        if action == "alloc":
            self._alloc(index)
        elif action == "oom":
            self._fail(self.timeline.failures[index])
        elif action == "flush":
            self.allocator.empty_cache()
            self._note_driver_calls([])
        else:
            self._free(action, index)

    def _alloc(self, row: int) -> None:
        timeline = self.timeline
        size = int(timeline.nbytes[row])
        stream = int(timeline.stream[row])
        site = int(timeline.site[row])
        block = self._pools.alloc(self.allocator, row, size, stream)
        assert block is not None
        frames = self._frames[site]
        self._note_driver_calls(frames)
        address = _address(block.segment.number, block.offset)
        event = Event(action="alloc", addr=address, size=size, stream=stream, frames=frames, site=site)
        event["category"] = CATEGORIES[timeline.category[row]]
        self.events.append(event)
        self.rows.append(row)
        self._live[row] = block, address
        self._made[address] = event

    def _free(self, action: str, row: int) -> None:
        block, address = self._live[row]
        event = self._made[address].copy()
        event["action"] = action
        del event["category"], event["site"]
        self.events.append(event)
        if action == "free_requested":
            self._waiting.add(address)
        else:
            self.allocator.free(block)
            self._waiting.remove(address)
            del self._live[row], self._made[address]

    def _fail(self, failure: Failure) -> None:
        _, size, stream, free, source = failure
        if self.allocator.device.capacity < LARGE_ENOUGH:
            with suppress(OutOfMemory):  # which empties the cache, as it did in the run
                self.allocator.free(self.allocator.alloc(size, stream))
            self._note_driver_calls([])
        frames = _frames(Site(source=source))
        self.events.append(
            Event(action="oom", size=int(size), stream=int(stream), device_free=int(free or 0), frames=frames)
        )

    def _note_driver_calls(self, frames: list[Frame]) -> None:
        """Write an event for each segment, or page of an expandable one, that has gone or come."""
        calls = self.allocator.device.allocs + self.allocator.device.frees
        if calls == self._driver_calls:
            return
        self._driver_calls = calls
        settings = self.allocator.settings
        pieces = set()
        for view in self.allocator.layout():
            page = SMALL_SEGMENT if view.pool == "small" else settings.large_segment
            size = page if settings.expandable_segments else view.size
            first = _address(view.number, view.offset)
            pieces |= {(address, size, view.stream) for address in range(first, first + view.size, size)}
        changes = {
            "segment_unmap" if settings.expandable_segments else "segment_free": self._pieces - pieces,
            "segment_map" if settings.expandable_segments else "segment_alloc": pieces - self._pieces,
        }
        for action, changed in changes.items():
            for address, size, stream in sorted(changed):
                self.events.append(
                    Event(action=action, addr=address, size=size, stream=stream, frames=frames)
                )
        self._pieces = pieces

    def segment(self, view: SegmentView) -> dict[str, object]:
        """A segment's final state, as a snapshot lists it."""
        blocks = []
        allocated = active = 0
        for block in view.blocks:
            address = _address(view.number, block.offset)
            entry = dict(address=address, size=block.size, requested_size=block.requested, frames=[])
            entry["state"] = "inactive"
            if made := self._made.get(address):
                entry.update(frames=made["frames"], category=made["category"], site=made["site"])
                entry["state"] = "active_pending_free"
                active += block.size
                if address not in self._waiting:
                    entry["state"] = "active_allocated"
                    allocated += block.size
            blocks.append(entry)
        return {
            "device": 0,
            "address": _address(view.number, view.offset),
            "total_size": view.size,
            "allocated_size": allocated,
            "active_size": active,
            "requested_size": sum(block.requested for block in view.blocks),
            "stream": view.stream,
            "segment_type": view.pool,
            "segment_pool_id": (0, view.private_pool),
            "is_expandable": self.allocator.settings.expandable_segments,
            "frames": [],
            "blocks": blocks,
        }
