"""Findings about the allocator: requests that failed, and memory that is reserved and holds no tensor."""

import dataclasses
import sys
from contextlib import suppress

from labkit.allocator import replay
from labkit.allocator.settings import SMALL_SEGMENT, Settings
from labkit.analysis.findings.evidence import LEAST_SHARE, Evidence, Finding
from labkit.analysis.findings.owners import describe
from labkit.errors import InputError
from labkit.snapshot import pools
from labkit.timeline import Site, Timeline
from labkit.units import format_bytes

MAX_REPLAYED = 100_000  # allocations. A replay of more would keep the reader waiting.
EXPANDABLE = "expandable_segments:True"

_LEAST_SAVING = 0.02  # the share of reserved memory below which a setting is not worth advising
_LEAST_LISTED = 0.01  # the share of the spare memory below which a part of it is not named
_FRAGMENTATION = "This is fragmentation: the bytes were there, in pieces."
_SHRINK = "Expandable segments would not help, so shrink the largest holders."
# The parts of reserved memory that hold no tensor.
_SPARE = {
    "split": "free in split blocks",
    "cached": "in whole cached segments",
    "other_streams": "in other streams' pools",
    "waiting": "freed but waiting on a stream",
    "private": "in private pools (CUDA graphs)",
    "rounding": "of rounding",
}


def out_of_memory(run: Evidence) -> Finding | None:
    """A request failed."""
    if not run.failures:
        return None
    timeline = run.timeline
    tick, nbytes, _, device_free, source = run.failures[-1]
    tick = min(tick, timeline.ticks - 1)
    cause = "Out of memory"
    if len(run.failures) > 1:
        cause += f" {len(run.failures)} times, last"
    if phase := timeline.phase_at(tick):
        cause += f" in {phase}"
    cause += f": a request for {format_bytes(nbytes)}"
    if source:
        cause += f" at {describe(Site(source=source))}"
    cause += f" failed with {format_bytes(timeline.total[tick])} held"
    cause += "." if device_free is None else f" and {format_bytes(device_free)} free on the device."

    parts = timeline.info.get("pools_at_failure", {})  # only a snapshot has the addresses that these need
    if spare := _spare(parts):
        cause += (
            f" Another {format_bytes(spare)} was reserved ({_listed(parts)}), "
            f"and the largest free piece was {format_bytes(parts['largest_free'])}."
        )
    elif timeline.reserved is not None and (spare := int(timeline.reserved[tick] - timeline.total[tick])):
        cause += f" Another {format_bytes(spare)} was reserved."

    if timeline.info.get("fits") is False and (needed := timeline.info.get("needed_bytes")):
        remedy = _remedy_for_whole_run(timeline, needed)
    else:
        remedy = _remedy_for_request(timeline, tick, spare)
    return Finding("out_of_memory", nbytes, cause, remedy)


def _remedy_for_whole_run(timeline: Timeline, needed: int) -> str:
    """The trace went on past the failure, so what the run needs is known."""
    usable = timeline.info.get("usable_bytes", 0)
    if needed > usable:
        return (
            f"The tensors themselves do not fit, by {format_bytes(needed - usable)}: shrink the largest "
            "holders of the peak."
        )
    with suppress(InputError):  # the allocator's model lacks one of the run's settings
        whole = dataclasses.replace(timeline, failures=())
        if not replay(whole, usable, with_expandable(_conf(timeline)), fraction=1).failure:
            return f"{_FRAGMENTATION} In a replay of the whole run, {_setting()} made it fit."
    return f"{_FRAGMENTATION} {_SHRINK}"


def _remedy_for_request(timeline: Timeline, tick: int, spare: int) -> str:
    """Nothing is known past the failure. Some memory is always in pieces, so a little is not the cause."""
    failure = timeline.failures[-1]
    free = failure.device_free or 0
    if free >= failure.nbytes + Settings.large_segment:  # there was room for any segment
        return "The device had room, so look for a cap such as set_per_process_memory_fraction."
    if not free < failure.nbytes <= free + spare:
        return "The tensors themselves do not fit: shrink this request or the largest holders."
    if spare < LEAST_SHARE * (spare + timeline.total[tick]):
        return "Tensors nearly filled the card, and more may have followed: shrink the largest holders."
    if _can_replay(timeline) and timeline.reserved is not None and failure.device_free is not None:
        with suppress(InputError):
            capacity = int(timeline.reserved[tick]) + free
            if replay(timeline, capacity, with_expandable(_conf(timeline))).failure or _expands(timeline):
                return f"{_FRAGMENTATION} {_SHRINK}"
            return f"{_FRAGMENTATION} In a replay, {_setting()} would have met the request."
    remedy = _remedy_for_spare(timeline, timeline.info.get("pools_at_failure", {}))
    return f"{_FRAGMENTATION} {remedy or _SHRINK}"


def waiting_frees(run: Evidence) -> Finding | None:
    """Freed blocks wait on another stream."""
    nbytes = run.notable(run.at_peak & (run.freed <= run.peak_tick))
    if not nbytes:
        return None
    cause = f"{format_bytes(nbytes)} is freed but waits on another stream, which max_memory_allocated hides."
    remedy = (
        "In place of record_stream, keep the tensor, make its own stream wait for the user, then drop it."
    )
    return Finding("waiting_frees", nbytes, cause, remedy)


def reserved_over_allocated(run: Evidence) -> Finding | None:
    """Reserved memory holds no tensor, and a setting may save 2% of it."""
    timeline = run.timeline
    if timeline.reserved is None:
        return None
    tick = pools.fullest_tick(timeline)
    reserved = int(timeline.reserved[tick])
    spare = reserved - run.size(run.alive(tick) & (run.freed > tick))
    if spare < max(SMALL_SEGMENT, LEAST_SHARE * reserved):
        return None
    parts = timeline.info.get("pools_at_peak", {})
    if not parts and _can_replay(timeline):
        replayed = pools.replayed(timeline, tick, 0, _conf(timeline))
        if _spare(replayed) == spare:  # or else it was reserved under other conditions
            parts = replayed
    when = "At its highest" if timeline.has_history else "At the end"
    cause = f"{when}, reserved memory exceeds allocated by {format_bytes(spare)}"
    cause += f": {_listed(parts)}." if parts else "."
    remedy = _remedy_for_spare(timeline, parts)
    return Finding("reserved_over_allocated", spare, cause, remedy) if remedy else None


def _remedy_for_spare(timeline: Timeline, parts: dict[str, int]) -> str:
    """What would reserve less, or an empty string if nothing would."""
    advice = _advice_on_expandable_segments(timeline)
    largest = max(_SPARE, key=parts.__getitem__) if parts else None
    if largest == "private":
        return "A CUDA graph keeps all that its capture needed. Let graphs share a pool, or do without them."
    if largest == "other_streams":
        return f"Each stream has its own pool, so allocate on fewer streams. {advice}".strip()
    return advice


def _advice_on_expandable_segments(timeline: Timeline) -> str:
    if _expands(timeline):
        return ""
    if not _starts_empty(timeline):
        return f"If short of memory, try {_setting()} (only a history from empty gives the saving)."
    reserved = timeline.peak_reserved_bytes
    if not reserved or not _can_replay(timeline):
        return f"Try {_setting()}. For the saving, run labkit.replay(timeline, conf={EXPANDABLE!r})."
    try:
        saved = reserved - replay(timeline, conf=with_expandable(_conf(timeline))).peak_reserved_bytes
    except InputError:
        return f"Try {_setting()}."
    if saved < _LEAST_SAVING * reserved:
        return ""
    return f"In a replay, {_setting()} would have saved {format_bytes(saved)}."


def _setting() -> str:
    """c10/cuda/CUDAAllocatorConfig.h ignores it on Windows, where a run from Linux may also be read."""
    where = " on Linux (Windows ignores it)" if sys.platform == "win32" else ""
    return f"PYTORCH_CUDA_ALLOC_CONF={EXPANDABLE}{where}"


def with_expandable(conf: str) -> str:
    """The allocator's settings, with expandable segments added."""
    return f"{conf},{EXPANDABLE}" if conf else EXPANDABLE


def _conf(timeline: Timeline) -> str:
    return str(timeline.info.get("allocator", timeline.info.get("recipe", {}).get("allocator", "")))


def _expands(timeline: Timeline) -> bool:
    return EXPANDABLE in _conf(timeline).replace(" ", "")


def _starts_empty(timeline: Timeline) -> bool:
    return timeline.has_history and timeline.info.get("replayable", True)


def _can_replay(timeline: Timeline) -> bool:
    return _starts_empty(timeline) and len(timeline) <= MAX_REPLAYED


def _spare(parts: dict[str, int]) -> int:
    return sum(parts.get(name, 0) for name in _SPARE)


def _listed(parts: dict[str, int]) -> str:
    names = [name for name in _SPARE if parts[name] > _LEAST_LISTED * _spare(parts)]
    names.sort(key=parts.__getitem__, reverse=True)
    return ", ".join(f"{format_bytes(parts[name])} {_SPARE[name]}" for name in names)
