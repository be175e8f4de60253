"""Whether a run fits its card. `decide` is the only function that says so, for every command and widget."""

import dataclasses
import re
from dataclasses import dataclass
from typing import NamedTuple

from labkit.allocator import parse_conf
from labkit.common import fields
from labkit.hardware import GPUS, Gpu
from labkit.recipe import Recipe
from labkit.timeline import Info, Seen, Timeline
from labkit.units import format_bytes, parse_bytes

LONGEST_RUN = 1_000_000  # steps. Growth that would take longer to fill the card is only mentioned.
# Tensors on the host are mentioned once they reach this share of the card.
NOTABLE_ON_HOST = 0.05
NOTABLE_IN_SHARED_MEMORY = 0.001


@dataclass(frozen=True)
class Margin:
    """The headroom that is required of a run: a share of the card, or a number of bytes."""

    share: float = 0.0
    nbytes: int = 0

    def of(self, card: Gpu) -> int:
        return self.nbytes + int(self.share * card.capacity)


DEFAULT_MARGIN = Margin(share=0.02)


def read_margin(value: Margin | str | int) -> Margin:
    """A margin as people type it: "2%", "1GiB" or 0."""
    if isinstance(value, Margin):
        return value
    text = str(value).strip()
    if text == "0":
        return Margin()
    if percent := re.fullmatch(r"(\d{1,2}(?:\.\d+)?) ?%", text):
        return Margin(share=float(percent[1]) / 100)
    if (nbytes := parse_bytes(text)) is not None:
        return Margin(nbytes=nbytes)
    raise fields.refuse("margin", value, "must be a share under 100%, such as 2%, or a size, such as 1GiB.")


class Verdict(NamedTuple):
    """None always means unknown. docs/snapshots.md defines the fields, which are keys of a report too.

    Under a `per_process_memory_fraction`, headroom is measured from that cap, if it is lower than the card
    less its allowance. An estimate counts in `host_bytes` only what is offloaded.
    """

    fits: bool | None
    needed_bytes: int | None
    headroom_bytes: int | None
    retries: int | None
    host_bytes: int | None
    gpu: str | None
    sentence: str

    def holds(self, margin: Margin = DEFAULT_MARGIN) -> bool | None:
        """Whether the run fits with the margin to spare."""
        if not self.fits or self.headroom_bytes is None or self.gpu is None:
            return self.fits
        return self.headroom_bytes >= margin.of(GPUS[self.gpu])


def verdict_of(timeline: Timeline) -> Verdict:
    """What `decide` said of a timeline."""
    info = timeline.info
    return Verdict(
        fits=info.get("fits"),
        needed_bytes=info.get("needed_bytes"),
        headroom_bytes=info.get("headroom_bytes"),
        retries=info.get("retries"),
        host_bytes=info.get("host_bytes"),
        gpu=info.get("gpu"),
        sentence=info.get("verdict", ""),
    )


@dataclass(frozen=True)
class Conditions:
    """What a source knows of a run on its card, besides the timeline."""

    card: Gpu
    gpus: int
    allowance: int  # for the CUDA context and NCCL
    fraction: float = 1.0  # of the card, at which the allocator is capped
    retries: int | None = None
    since: int = 0  # the tick from which the run is judged, if it recovered from running out of memory
    host_bytes: int = 0  # the peak of tensors on the host
    host_bytes_at_peak: int = 0  # what they add to the GPU's peak, if the two share one memory
    ran_out: bool = False  # a request failed, and the code did not recover
    stopped_there: bool = False  # the trace did not go on past that request
    unknown_because: str = ""  # why too little was seen to say that it fits
    missing_kernels: str = ""  # why the code may have taken another path than on a GPU
    # From the look-ahead through a script
    seen: Seen | None = None
    unseen: str = ""  # a sentence on what was passed over, if anything was
    carried_bytes: int = 0  # what the passes that were not run would have added to the peak
    growth_bytes: float = 0  # in each step, if the script would have gone on

    @property
    def usable(self) -> int:
        """The most that PyTorch's allocator may reserve."""
        return min(self.card.capacity - self.allowance, int(self.fraction * self.card.capacity))


def conditions_of(recipe: Recipe) -> Conditions:
    """What is known before a recipe runs."""
    return Conditions(
        GPUS[recipe.gpu], recipe.gpus, recipe.overhead_bytes, parse_conf(recipe.allocator).fraction
    )


def usable_bytes(recipe: Recipe) -> int:
    """What the allocator may reserve: the card less its allowance, or the share that the recipe allows."""
    return conditions_of(recipe).usable


def decide(timeline: Timeline, conditions: Conditions) -> Timeline:
    """The timeline, with its verdict in `info`."""
    beyond = conditions.carried_bytes  # what takes room on the card, and is not in the timeline
    if conditions.card.shares_memory:
        beyond += conditions.host_bytes_at_peak
    needed = int(timeline.total[conditions.since :].max()) + beyond
    headroom = _headroom(timeline, conditions, beyond)
    fits: bool | None
    if conditions.missing_kernels:
        fits = headroom = None
        sentence = f"There is no verdict, and no figure here can be trusted. {conditions.missing_kernels}"
    elif conditions.ran_out or (headroom is not None and headroom < 0):
        fits = False
        sentence = _why_not(conditions, needed)
    elif headroom is None:
        fits = None
        sentence = (
            f"Its tensors need {format_bytes(needed)}, and the card has {_room(conditions)}. "
            "Only a trace can say whether the reserved memory fits."
        )
    elif conditions.unknown_because:
        fits = None
        sentence = f"There is no verdict, since {conditions.unknown_because}."
    else:
        fits, sentence = _with_growth(conditions, headroom, needed)
    sentences = [sentence, _on_the_host(conditions), _what_was_seen(conditions)]
    info: Info = {
        **timeline.info,
        "gpu": conditions.card.name,
        "fits": fits,
        "needed_bytes": None if conditions.stopped_there or conditions.missing_kernels else needed,
        "headroom_bytes": headroom,
        "usable_bytes": conditions.usable,
        "host_bytes": conditions.host_bytes,
        "verdict": " ".join(filter(None, sentences)),
    }
    if conditions.retries is not None:
        info["retries"] = conditions.retries
    if conditions.seen is not None:
        info["seen"] = conditions.seen
    return dataclasses.replace(timeline, info=info)


def _headroom(timeline: Timeline, conditions: Conditions, beyond: int) -> int | None:
    """An estimate has no reserved memory, so its headroom is known only where the tensors are too large."""
    if timeline.reserved is None:
        left = conditions.usable - int(timeline.total.max()) - beyond
        return left if left < 0 else None
    headroom = conditions.usable - int(timeline.reserved[conditions.since :].max()) - beyond
    if conditions.ran_out and headroom >= 0:
        failure = timeline.failures[-1]
        return min(-1, (failure.device_free or 0) - failure.nbytes)
    return headroom


def _room(conditions: Conditions) -> str:
    usable = format_bytes(conditions.usable)
    if conditions.usable < conditions.card.capacity - conditions.allowance:
        return f"{usable} under the allocator's cap"
    outside = "the CUDA context and NCCL" if conditions.gpus > 1 else "the CUDA context"
    return f"{usable} after {format_bytes(conditions.allowance)} for {outside}"


def _why_not(conditions: Conditions, needed: int) -> str:
    if conditions.stopped_there:
        return (
            f"It does not fit: it ran out of memory with {format_bytes(needed)} held, and the card has "
            f"{_room(conditions)}. What it needs is unknown, since it stopped there."
        )
    sentence = f"It does not fit: it needs {format_bytes(needed)}, and the card has {_room(conditions)}."
    if needed <= conditions.usable:
        sentence += " The tensors alone would fit, but not the memory that is reserved around them."
    return sentence


def _with_growth(conditions: Conditions, headroom: int, needed: int) -> tuple[bool | None, str]:
    """The verdict on a run that has fitted so far."""
    spare = f"{format_bytes(headroom)} to spare ({headroom / conditions.card.capacity:.1%} of the card)"
    if conditions.retries:
        count = (
            "1 allocator retry" if conditions.retries == 1 else f"{conditions.retries:,} allocator retries"
        )
        spare += f", but only after {count}, in which the GPU stalls while the cache is emptied"
    sentence = f"It fits, with {spare}."
    if not conditions.growth_bytes or conditions.seen is None:
        return True, sentence
    last = conditions.seen["steps"] + int((conditions.usable - needed) / conditions.growth_bytes)
    growth = f"memory grows by {format_bytes(conditions.growth_bytes)} a step"
    if last > LONGEST_RUN:
        return True, f"{sentence} Its {growth}, which would take {last:,} steps to fill the card."
    return None, f"So far it has {spare}, but {growth}. It runs out by step {last:,}, if it goes that far."


def _on_the_host(conditions: Conditions) -> str:
    """A sentence on the tensors on the host, unless they are too few to matter."""
    card = conditions.card
    nbytes = conditions.host_bytes
    if card.shares_memory and conditions.host_bytes_at_peak > NOTABLE_IN_SHARED_MEMORY * card.capacity:
        shared = format_bytes(conditions.host_bytes_at_peak)
        return f"That counts {shared} of tensors on the CPU, which shares the card's memory."
    if nbytes < int(NOTABLE_ON_HOST * card.capacity):
        return ""
    sentence = f"Tensors on the host take {format_bytes(nbytes)}"
    if (ranks := min(conditions.gpus, card.node)) > 1:
        sentence += (
            f" for this rank, or {format_bytes(ranks * nbytes)} for a host of {ranks} GPUs if all do the same"
        )
    return f"{sentence}."


def _what_was_seen(conditions: Conditions) -> str:
    if (seen := conditions.seen) is None:
        return ""
    steps = _counted(seen["steps"], "step")
    evaluations = _counted(seen["evaluations"], "evaluation")
    saves = _counted(seen["saves"], "save")
    if seen["ended"]:
        return f"The trace saw the whole script: {steps}, {evaluations} and {saves}."
    return f"The trace saw {steps}, {evaluations} and {saves}. {conditions.unseen}".rstrip()


def _counted(count: int, noun: str) -> str:
    return {0: f"no {noun}", 1: f"1 {noun}"}.get(count, f"{count:,} {noun}s")
