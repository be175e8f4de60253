"""The allocator against recordings of PyTorch's own binary: see tests/data/allocator/README.md."""

import gzip
import json
from contextlib import suppress

import pytest
from paths import DATA

from labkit import CachingAllocator, OutOfMemory

TRACES = sorted((DATA / "allocator").glob("*.json.gz"))
TOTALS = ("allocated", "active", "reserved", "requested", "inactive_split")
COUNTS = ("num_device_alloc", "num_device_free", "num_alloc_retries", "num_ooms")


def apply(allocator, blocks, index, op):
    """Carry out one operation of a trace, and return the row that it leaves."""
    place = []
    match op:
        case ["a", name, nbytes, stream]:
            blocks[name] = None
            with suppress(OutOfMemory):
                blocks[name] = allocator.alloc(nbytes, stream, blocks.get("pool", 0))
            block = blocks[name]
            place = [block.segment.number, block.offset, block.size] if block else [-1, 0, 0]
        case ["f", name]:
            allocator.free(blocks.pop(name), at=index)
        case ["r", name, stream]:
            allocator.record_stream(blocks[name], stream)
        case ["d", stream, stamp]:
            allocator.advance(stream, stamp)
        case ["e"]:
            allocator.empty_cache()
        case ["b", pool, captures]:
            blocks["pool"] = pool
            allocator.is_capturing = bool(captures)
        case ["n", *_]:
            blocks["pool"] = 0
            allocator.is_capturing = False
        case ["x", pool]:
            allocator.release_pool(pool)
    stats = allocator.memory_stats()
    totals = [stats[f"{name}_bytes.all.current"] for name in TOTALS]
    return [*totals, allocator.device.malloc_calls, *(stats[name] for name in COUNTS), *place]


def check(trace):
    allocator, blocks = CachingAllocator(trace["capacity"], trace["conf"], trace["fraction"]), {}
    for index, (op, row) in enumerate(zip(trace["ops"], trace["rows"], strict=True)):
        assert apply(allocator, blocks, index, op) == row, f"operation {index}: {op}"
    stats = allocator.memory_stats()
    assert {name: stats[f"{name}_bytes.all.peak"] for name in TOTALS[:4]} == trace["final"]["peak"]
    segments = [[*s[:5], [[b.size, b.state[0].upper()] for b in s.blocks]] for s in allocator.layout()]
    assert segments == trace["final"]["segments"]


@pytest.mark.parametrize("path", TRACES, ids=lambda path: path.name.split(".")[0])
def test_every_row_and_the_final_layout_match_the_real_allocator(path):
    check(json.loads(gzip.decompress(path.read_bytes())))


def test_no_trace_is_missing():
    assert len(TRACES) >= 33
