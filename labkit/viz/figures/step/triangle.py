"""The peak-memory triangle: the model, the stack of what is in memory now, and the curve that it traces."""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import groupby

import numpy as np

from labkit.common.thinning import bin_peaks
from labkit.errors import InputError
from labkit.timeline import CATEGORIES, Timeline
from labkit.units import format_bytes as size
from labkit.viz.charts.style import COLORS
from labkit.viz.figures.choices import Subset, subsets, toggled
from labkit.viz.figures.layout import (
    LINE,
    Rect,
    around,
    horizontal,
    label_above,
    legend_entry,
    panel_title,
    vertical,
)
from labkit.viz.figures.player import Control, Figure, Panel, Scene
from labkit.viz.figures.shapes import (
    ACCENT,
    GREY,
    INK,
    PAPER,
    Options,
    Shapes,
    area,
    arrow,
    bar,
    box,
    dot,
    guide,
    heading,
    line,
    section,
    small,
)
from labkit.viz.figures.step.anatomy import OPTIMIZER, Anatomy, Turn
from labkit.viz.figures.step.curve import Band, Plot, category_band
from labkit.viz.figures.step.moments import Moment, moments
from labkit.viz.figures.wording import join_notes

MAX_CLICKABLE = 6  # blocks; every combination of them is run
_MODEL = Rect(2, 44, 110, 302)
_CURVE = Rect(10, 44, 495, 268)
_STACK = _CURVE.between(160, 328)  # in the model's panel, on the curve's scale
_SAMPLES = 12  # in each column of the curve. The number is fixed, so that one curve can morph into another.
_AMBERS = (COLORS["activations"], "#F5C252")
_GREENS = (COLORS["gradients"], "#3DBB97")
_LEGEND = _CURVE.below(48, 17).between(0, 554)  # its first row
_LEGEND_COLUMNS = 3
_IDLE = Options(fill=GREY, tint=0.14, round=0)
_RUNNING = Options(fill=ACCENT, tint=0.3, bold=True)
_BUTTON = Options(stroke=GREY, round=7)  # only what can be clicked has an outline and round corners


def triangle(run: Timeline | Callable[[Subset], Timeline], *, title: str = "") -> Figure:
    """Step through a training step, part by part of the model.

    `run` is a Timeline. Or it is a function from the numbers of the blocks to checkpoint to a Timeline, and
    then clicking a block checkpoints it.

    It opens before forward. An activation belongs to the block whose backward frees it. Blocks are numbered
    modules, or else the top-level ones. Over 8 are grouped, a modelled timeline has them as one, and clicking
    takes up to 6. Of several passes, the one with the peak is drawn. Columns are not to scale in time.
    """
    plain = Anatomy(run(()) if callable(run) else run)
    steps: dict[Subset, Anatomy] = {(): plain}
    if callable(run):
        blocks = [part.block for part in plain.parts if part.block is not None]
        if not 0 < len(blocks) <= MAX_CLICKABLE:
            raise InputError(
                f"Clicking needs a model with 1 to {MAX_CLICKABLE} numbered blocks, since every combination "
                "is run. Use fewer blocks, or pass one Timeline."
            )
        steps |= {chosen: Anatomy(run(chosen)) for chosen in subsets(blocks)[1:]}
    plot = Plot(_CURVE, 1.05 * max(step.timeline.peak_bytes or 0 for step in steps.values()))
    baseline = _Curve(plain, plot)

    @cache
    def draw(checkpointed: Subset) -> list[Scene]:
        curve = _Curve(steps[checkpointed], plot)
        backdrop = list(curve.backdrop())
        marks = list(curve.marks(baseline if checkpointed else None))
        scenes = []
        for moment in moments(curve.step):
            panels = {
                "model": [
                    *_stack(curve, moment.tick),
                    *_model(curve.step, moment, checkpointed, callable(run)),
                ],
                "curve": [*backdrop, *curve.playhead(moment), *marks, *curve.legend(moment.tick)],
            }
            scenes.append(Scene(moment.caption, panels, moment.key, opening=moment.key == "floor"))
        return scenes

    timeline = plain.timeline
    entries = max(len(_categories(step)) for step in steps.values())
    height = _LEGEND.y + math.ceil(entries / _LEGEND_COLUMNS) * _LEGEND.height
    passes = sum(phase.name == "backward" and phase.stop > timeline.start for phase in timeline.phases)
    return Figure(
        title or "Forward stacks up activations, and backward takes them off again",
        timeline.origin,
        [Panel("model", 330, _LEGEND.y), Panel("curve", _LEGEND.width, height)],
        draw,
        {"checkpointed": Control(list(steps), kind="hidden")},
        join_notes(timeline.label, "the pass with the highest peak" if passes > 1 else "", "tensors only"),
    )


def _categories(step: Anatomy) -> list[str]:
    return [name for name in CATEGORIES if step.timeline.categories[name].most]


def _bands(step: Anatomy) -> Iterator[Band]:
    """The curve's bands, lowest first. Gradients and activations have one for each part of the model."""
    parts = list(enumerate(step.parts))
    for category in _categories(step):
        if category == "gradients":
            for i, part in reversed(parts):
                name = f"{part.name} gradients"
                yield Band(f"gradients {i}", name, _GREENS[i % 2], step.gradients[i], category, owner=i)
        elif category == "activations":
            for i, part in parts:
                name = f"{part.name} activations"
                yield Band(f"saved {i}", name, _AMBERS[i % 2], step.saved[i], part.name, owner=i)
        else:
            yield category_band(step.timeline, category)


class _Curve:
    """The curve of one step, with a column for each part's forward and backward, and one for the rest."""

    def __init__(self, step: Anatomy, plot: Plot) -> None:
        self.step = step
        self.plot = plot
        self.total = step.timeline.total
        self.ticks: list[int] = []
        for turn in step.columns:
            ticks = bin_peaks(self.total, turn.start, turn.stop, _SAMPLES - 2)
            shown = [step.tooth(turn) or turn.start - 1, turn.stop - 1]  # the ticks of this turn's scenes
            self.ticks += sorted(ticks + shown)
        widths = {turn: self._width(turn) for turn in step.columns}
        self.columns = {turn: place for turn, _, place in plot.footer.stack(widths, sum(widths.values()))}
        xs = [np.linspace(place.x, place.right, _SAMPLES) for place in self.columns.values()]
        self.xs = np.ravel(xs).round(1)
        self.ys = plot.y(self.total[self.ticks])
        self.bands = [band for band in _bands(step) if band.held[self.ticks].any()]
        self.categories = [category_band(step.timeline, name) for name in _categories(step)]

    def _width(self, turn: Turn) -> float:
        """Columns are not to scale in time. The blocks get most of the room."""
        if turn.part == OPTIMIZER:
            return 1
        if self.step.parts[turn.part].outer:
            return 0.4 if turn.part else 0.8  # the head and the loss share a label
        return 1.3

    def backdrop(self) -> Shapes:
        yield from self.plot.axis()
        yield from self.plot.bands(self.bands, self.ticks, self.xs)
        parts = self.step.parts
        footer = self.plot.footer
        # Each column is labelled, but neighbours outside the blocks (the head and the loss) share a label.
        runs = groupby(self.step.turns, lambda turn: parts[turn.part].outer or parts[turn.part])
        for index, (_, group) in enumerate(runs):
            turns = list(group)
            part = parts[turns[0].part]
            names = [part.name, part.short, part.short.split("–")[0]]
            if part.outer and part.name == "head":
                names = ["head, loss", part.short]
            place = self.columns[turns[0]].through(self.columns[turns[-1]]).inset(0.5)
            yield section(f"column {index}", *place, [*names, part.short[0]], size=10, round=0, tip=names[0])
        turning = self.xs[len(parts) * _SAMPLES]
        update = self.xs[-_SAMPLES]
        for name, left, right in [("forward", footer.x, turning), ("backward", turning, update)]:
            place = footer.below(4, 16).between(left, right).inset(3)
            yield arrow(f"{name} arrow", place.across(place.mid_y), stroke=GREY)
            yield box(f"{name} gap", *around(place.mid_x, place.mid_y, 104, place.height), name, fill=PAPER)
        yield small("update", update + 3, footer.mid_y, "update", size=10)

    def legend(self, tick: int) -> Shapes:
        """Name every colour, with what it holds now, since a band or a slab can be too thin for a label."""
        for index, band in enumerate(self.categories):
            row, column = divmod(index, _LEGEND_COLUMNS)
            place = _LEGEND.band(_LEGEND.y + row * _LEGEND.height, _LEGEND.height)
            words = [f"{band.name} {size(band.held[tick])}", band.name, band.name.split()[0]]
            yield from legend_entry(band.key, place.column(column, _LEGEND_COLUMNS), words, fill=band.color)

    def playhead(self, moment: Moment) -> Shapes:
        """The present point of the curve, and a veil over what is still to come."""
        first = moment.column * _SAMPLES
        here = [at for at in range(first, first + _SAMPLES) if self.ticks[at] == moment.tick] or [first]
        x = self.xs[here[0 if moment.key in ("floor", "peak") else -1]]
        y = self.plot.y(self.total[moment.tick])
        tint = 0 if moment.key in ("floor", "peak") else 0.62
        yield box("future", *_CURVE.between(x, _CURVE.right + 1), fill=PAPER, tint=tint, round=0)
        yield line("level", horizontal(y, 0, x), stroke=ACCENT, dash=True)
        yield line("playhead", _CURVE.below(-4, 8).down(x), stroke=ACCENT, weight=4)
        yield dot("now", x, y, 6, fill=ACCENT, stroke=PAPER, data=moment.tick)

    def marks(self, baseline: "_Curve | None") -> Shapes:
        """The title, the peak's dot and the outline of the step without checkpoints."""
        advice = "grey outline: with no checkpoints" if baseline else ""
        yield from panel_title("Memory through one step", advice, _CURVE.x)
        if baseline:
            yield guide("before", zip(baseline.xs, baseline.ys.round(), strict=True), opacity=0.7)
        peak = self.step.peak
        yield from self.plot.peak(self.xs[self.ticks.index(peak)], int(self.total[peak]))


def _part_place(step: Anatomy, index: int) -> Rect:
    """The box of one part. The model runs upwards, as the stack grows."""
    row = _MODEL.row(len(step.parts) - 1 - index, len(step.parts))
    return around(row.mid_x, row.mid_y, row.width, min(row.height - 12, 34))


def _stack(curve: _Curve, tick: int) -> Shapes:
    """A slab for what each band holds at a tick, with a ribbon to the part of the model that owns it."""
    sizes = {index: int(band.held[tick]) for index, band in enumerate(curve.bands)}
    for index, nbytes, slab in _STACK.stack(sizes, curve.plot.y.most, gap=1, upward=True):
        band = curve.bands[index]
        if band.owner is not None:
            part = _part_place(curve.step, band.owner).inset(0, 3)
            corners = slab.down(slab.x) + part.down(part.right)[::-1]
            yield area(f"ribbon {band.key}", corners, fill=band.color, tint=0.24 if slab.height > 0.5 else 0)
        names = [band.name, band.short or band.name]
        labels = [f"{name}  {size(nbytes)}" for name in names] + names
        yield bar(f"slab {band.key}", *slab, labels, fill=band.color, round=0, tip=labels[0], data=nbytes)
    yield label_above("total", slab, size(sum(sizes.values())), size=12, bold=True, color=ACCENT)
    yield heading("stack heading", _STACK.mid_x, 10, "In memory now", anchor="middle")


def _model(step: Anatomy, moment: Moment, checkpointed: Subset, clickable: bool) -> Shapes:
    """A box for each part, and arrows between them that turn round once backward has passed."""
    turn = step.columns[moment.column]
    yield from panel_title("The model", "tick a block to checkpoint it" if clickable else "", _MODEL.x)
    for index, part in enumerate(step.parts):
        place = _part_place(step, index)
        look = _IDLE | _RUNNING if index == turn.part and moment.key != "floor" else _IDLE
        names = [part.name, part.short, f"{part.name[:11]}…"]
        if clickable and part.block is not None:
            ticked = part.block in checkpointed
            tip = f"{'Stop checkpointing' if ticked else 'Checkpoint'} {part.name}"
            sets = {"checkpointed": toggled(checkpointed, part.block)}
            yield box(f"part {index}", *place, names, **look | _BUTTON | Options(sets=sets, tip=tip))
            yield from _tick_box(index, place.x + LINE, place.mid_y, ticked)
        else:
            yield box(f"part {index}", *place, names, **look)
        if index:
            ends = vertical(place.mid_x, _part_place(step, index - 1).y - 1, place.bottom + 2)
            if turn.part == OPTIMIZER or (turn.backward and index > turn.part):
                ends.reverse()
            yield arrow(f"flow {index}", ends, stroke=GREY)


def _tick_box(index: int, x: float, y: float, ticked: bool) -> Shapes:
    yield box(f"tick box {index}", *around(x, y, 12, 12), fill=INK if ticked else PAPER, stroke=INK, round=2)
    if ticked:
        yield line(f"tick {index}", [(x - 3.5, y), (x - 1, y + 3), (x + 4, y - 3)], stroke=PAPER, weight=2)
