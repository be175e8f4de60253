"""A chain of layers that the reader cuts into checkpointed segments, above the memory of its step.

Recomputing a segment in backward makes a hump in the curve, which the labs call a tooth.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

import numpy as np

from labkit.common import fields
from labkit.errors import InputError
from labkit.timeline import CATEGORIES, Timeline
from labkit.units import format_bytes as size
from labkit.viz.charts.style import COLORS
from labkit.viz.figures.choices import Subset, segments, subsets, toggled
from labkit.viz.figures.layout import Rect, around
from labkit.viz.figures.peaks import peak_of
from labkit.viz.figures.player import Control, Figure, Panel, Scene
from labkit.viz.figures.shapes import (
    GREY,
    INK,
    PAPER,
    Options,
    Shapes,
    bar,
    box,
    dot,
    hint,
    line,
    outline,
    strong,
)
from labkit.viz.figures.step.curve import Band, Plot, step_span
from labkit.viz.figures.wording import plural, range_name

MAX_CLICKABLE = 9  # layers; every way of cutting them is run
_PHASES = {"forward": 24, "backward, last segment first": 56}  # the points of the curve in each
_CHAIN = Rect(1, 26, 756, 42)
_CURVE = Rect(0, 128, 690, 212)
_KEPT = COLORS["activations"]
_REBUILT = "#F7D27E"


def teeth(run: Callable[[list[int]], Timeline], lengths: Sequence[int]) -> Figure:
    """Draw `run(lengths)`, a chain checkpointed in segments. In a short chain, the reader moves the cuts.

    The cuts can be moved in a chain of up to 9 layers.
    """
    lengths = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    if not isinstance(lengths, Sequence) or not lengths:
        raise InputError("Give the segments' lengths as a list of whole numbers, such as [3, 3, 3].")
    edges = tuple(accumulate(fields.whole("length", length, 1, 1000) for length in lengths))
    given = edges[:-1]
    layers = edges[-1]
    clickable = layers <= MAX_CLICKABLE
    choices = subsets(range(1, layers)) if clickable else [given]
    runs = {cuts: run(list(map(len, segments(cuts, layers)))) for cuts in choices}
    peaks = list(map(peak_of, runs.values()))
    plot = Plot(_CURVE, 1.08 * max(peaks))

    @cache
    def draw(cuts: Subset) -> list[Scene]:
        timeline = runs[cuts]
        pieces = segments(cuts, layers)
        bands = _bands(timeline)
        sizes = " + ".join(str(len(piece)) for piece in pieces)
        kept, rebuilt, rest = (size(band.held[timeline.peak_tick]) for band in bands)
        caption = (
            f"Segments of {sizes} layers: the peak is {size(peak_of(timeline))}, with {kept} kept from "
            f"forward, {rebuilt} recomputed, and {rest} of temporaries and the rest."
        )
        if clickable:
            is_best = peak_of(timeline) < 1.01 * min(peaks)
            caption += (
                " No way of cutting does better." if is_best else f" The best cuts reach {size(min(peaks))}."
            )
        shapes = [
            *_chain(cuts, layers, clickable),
            *plot.step(timeline, bands, _PHASES),
            strong("heading", 0, _CURVE.y - 15, "Memory during one training step"),
            *_teeth(timeline, plot, bands[1], pieces),
        ]
        return [Scene(caption, {"chain": shapes})]

    first = runs[choices[0]]
    controls = {"cuts": Control(choices, kind="hidden", start=given)}
    title = "Checkpointing: short segments keep more inputs, and long ones recompute more at once"
    return Figure(title, first.origin, [Panel("chain", 760, 390)], draw, controls, first.label)


def _bands(timeline: Timeline) -> list[Band]:
    late = timeline.allocated >= step_span(timeline).backward
    saved = timeline.category == CATEGORIES.index("activations")
    return [
        Band("kept", "inputs kept", _KEPT, timeline.held(saved & ~late)),
        Band("rebuilt", "recomputed", _REBUILT, timeline.held(saved & late)),
        Band("rest", "temporaries", f"{GREY}33", timeline.held(~saved)),
    ]


def _chain(cuts: Subset, layers: int, clickable: bool) -> Shapes:
    """The segments, the layers in them, and a button in each gap between two layers."""
    advice = (
        "Click between two layers to cut or join them" if clickable else "The chain, in checkpointed segments"
    )
    yield hint("hint", 0, 10, advice, size=12)
    places = [_CHAIN.column(layer, layers) for layer in range(layers)]
    for piece in segments(cuts, layers):
        first = places[piece[0]]
        whole = first.through(places[piece[-1]])
        yield box(f"segment {piece[0]}", *whole.inset(3), fill=_REBUILT, tint=0.35, stroke=_KEPT, round=8)
        yield bar(f"input {piece[0]}", *first.inset(3).below(6, 17), ["input kept", "kept"], fill=_KEPT)
    for layer, place in enumerate(places):
        inside = place.inset(14 if clickable else 5, 8)
        yield outline(f"layer {layer}", *inside, [f"layer {layer}", str(layer)], fill=PAPER)
        if clickable and layer:
            is_cut = layer in cuts
            look = Options(weight=2) if is_cut else Options(dash=True, opacity=0.5)
            target = around(place.x, place.mid_y, 0.9 * place.width, place.height + 10)
            yield line(f"cut {layer}", target.down(place.x), **look)
            yield dot(f"knob {layer}", place.x, place.mid_y, 5, fill=INK if is_cut else PAPER, stroke=INK)
            tip = f"{'Join' if is_cut else 'Cut between'} layers {layer - 1} and {layer}"
            yield box(
                f"gap {layer}", *target, fill=PAPER, tint=0, tip=tip, sets={"cuts": toggled(cuts, layer)}
            )


def _teeth(timeline: Timeline, plot: Plot, rebuilt: Band, pieces: list[range]) -> Shapes:
    """Each tooth is one segment, recomputed. They come in reverse, so each is named beneath the axis."""
    span = step_span(timeline)
    recomputing = rebuilt.held[span.backward : span.optimizer] > 0
    changes = span.backward + np.flatnonzero(np.diff(np.r_[0, recomputing, 0]))
    teeth = changes.reshape(-1, 2)  # a start and a stop for each
    if len(teeth) != len(pieces):
        return
    for piece, sides in zip(reversed(pieces), np.interp(teeth, *plot.sample(timeline, _PHASES)), strict=True):
        name = f"{plural('layer', len(piece))} {range_name(piece)}"
        words = [f"a tooth: {name}, recomputed", name, range_name(piece)]
        place = plot.footer.below(3, 18).between(*sides)
        yield bar(f"tooth {piece[0]}", *place, words, fill=_REBUILT, data=len(piece))
