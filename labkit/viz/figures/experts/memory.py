"""A real model's peak against its card, as expert parallelism grows."""

from collections.abc import Mapping
from itertools import pairwise

from labkit.errors import InputError
from labkit.timeline import Timeline
from labkit.units import GiB
from labkit.viz.charts.style import COLORS
from labkit.viz.figures.layout import Rect, Scale, label_above, label_below, label_left, legend_entry
from labkit.viz.figures.peaks import REST, SHARDS, parts_at_peak
from labkit.viz.figures.player import WIDTH, Control, Figure, Panel, Scene
from labkit.viz.figures.shapes import PAPER, RED, Shapes, area, backdrop, bar, line
from labkit.viz.figures.wording import join_notes

Layout = tuple[int, int]  # the GPUs, and ep

_INPUT = "reduce-scatter input"
# The parts of a bar. The buffers come first, so that they stay in place when the GPUs change.
_PARTS = {
    _INPUT: ["reduce_scatter"],
    "gradient buffer": ["unsharded_gradients"],
    "weight buffer": ["gathered_parameters"],
    "all-gather buffer": ["all_gather"],
    "activations, etc.": REST,
    "shards": SHARDS,
}
_LEGEND = Rect(0, 0, WIDTH, 54)
_FIRST_BAR = Rect(110, 84, WIDTH - 120, 34)
_PITCH = 62  # from one bar to the next


def _gib(nbytes: float) -> str:
    return f"{nbytes / GiB:,.1f}"


def expert_memory(runs: Mapping[Layout, Timeline], capacity: float, subtitle: str = "") -> Figure:
    """What one GPU holds at its peak, for runs keyed by `(gpus, ep)`. `capacity` is the card's bytes.

    It takes up to five values of each.
    """
    keys = list(runs) if isinstance(runs, Mapping) else []
    if not keys or not all(
        isinstance(k, tuple) and len(k) == 2 and isinstance(runs[k], Timeline) for k in keys
    ):
        raise InputError("Give timelines keyed by (gpus, ep), such as {(64, 8): labkit.estimate(recipe)}.")
    counts, eps = (sorted(set(values)) for values in zip(*keys, strict=True))
    if len(keys) < len(counts) * len(eps) or max(len(counts), len(eps)) > 5:
        raise InputError("Give a run for every pair of gpus and ep, with at most five values of each.")
    if not capacity > 0:
        raise InputError(f"capacity={capacity!r} must be the card's size in bytes.")
    held = {key: parts_at_peak(run, _PARTS) for key, run in runs.items()}
    totals = [sum(parts.values()) for parts in held.values()]
    # A bar that is far longer than the card is cut off, so that the others can be read.
    most = max([1.2 * capacity, *(total for total in totals if total < 2.5 * capacity)])
    chart = _FIRST_BAR.band(_FIRST_BAR.y - 22, _PITCH * len(eps) + 4)
    card = chart.between(chart.x, Scale(chart.x, chart.right, most)(capacity))

    def draw(gpus: int) -> list[Scene]:
        shapes = [backdrop("card", *card, round=0)]
        for index, (part, categories) in enumerate(_PARTS.items()):
            place = _LEGEND.column(index // 3, 2).row(index % 3, 3)
            shapes += legend_entry(part, place, part, fill=COLORS[categories[0]])
        for index, ep in enumerate(eps):
            track = _FIRST_BAR.band(_FIRST_BAR.y + index * _PITCH, _FIRST_BAR.height)
            shapes += _stacked_bar(ep, held[gpus, ep], track, most, capacity)
            shapes.append(line(f"capacity {ep}", track.inset(0, -3).down(card.right), dash=True, weight=1.6))
        shapes.append(label_below("limit", card, f"the card: {_gib(capacity)} GiB", anchor="end", bold=True))
        return [Scene(_caption(gpus, {ep: held[gpus, ep] for ep in eps}, capacity), {"peaks": shapes})]

    steps = [(held[n, low], held[n, high]) for n in counts for low, high in pairwise(eps)]
    shrinks = steps and all(after[_INPUT] < before[_INPUT] for before, after in steps)
    return Figure(
        f"The {_INPUT} shrinks as ep grows" if shrinks else "What one GPU holds at its peak",
        runs[keys[0]].origin,
        [Panel("peaks", WIDTH, chart.bottom + 22)],
        draw,
        {"gpus": Control(counts, "GPUs", "toggle", counts[-1])},
        join_notes(subtitle, "GiB of tensors on one GPU at its peak, without the allocator's overhead"),
    )


def _stacked_bar(ep: int, parts: dict[str, int], track: Rect, most: float, capacity: float) -> Shapes:
    total = sum(parts.values())
    yield label_left(f"ep {ep}", track, f"ep={ep}", size=12, bold=True)
    for part, nbytes, place in track.stack(parts, most):
        shown = place.between(min(place.x, track.right), min(place.right, track.right))
        size = _gib(nbytes)
        fill = COLORS[_PARTS[part][0]]
        yield bar(
            f"part {ep} {part}", *shown, size, fill=fill, round=0, tip=f"{part}: {size} GiB", data=nbytes
        )
    if total > most:
        cut = track.between(track.right - 22, track.right - 16).inset(0, -1)
        slanted = cut.between(cut.x + 8, cut.right + 8)
        yield area(f"cut {ep}", slanted.across(cut.y) + cut.across(cut.bottom)[::-1], fill=PAPER)
    sizes = f"{_gib(parts[_INPUT])} of a peak of {_gib(total)} GiB"
    color = RED if total > capacity else None
    words = [f"{_INPUT}: {sizes}", f"input: {sizes}"]
    yield label_above(f"total {ep}", track, words, track.width, anchor="start", bold=True, color=color)


def _caption(gpus: int, bars: dict[int, dict[str, int]], capacity: float) -> str:
    ends = {ep: bars[ep] for ep in (min(bars), max(bars))}

    def sizes(part: str) -> str:
        return " and ".join(f"{_gib(parts[part])} GiB with ep={ep}" for ep, parts in ends.items())

    fitting = [f"ep={ep}" for ep, parts in bars.items() if sum(parts.values()) <= capacity]
    verdict = f"The tensors fit the card with {', '.join(fitting)}." if fitting else "No bar fits the card."
    return f"On {gpus} GPUs, the {_INPUT} takes {sizes(_INPUT)}. The shards take {sizes('shards')}. {verdict}"
