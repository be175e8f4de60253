"""The parts that all figures of ranks use: a column for each GPU, with tiles and meters in it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Unpack

from numpy.typing import NDArray

from labkit.common import fields
from labkit.units import format_bytes
from labkit.viz.charts.style import PALETTE
from labkit.viz.figures.layout import LINE, Rect, label_left, s_curve
from labkit.viz.figures.player import Figure, Panel, Scene
from labkit.viz.figures.shapes import (
    INK,
    PAPER,
    Label,
    Options,
    Point,
    Shape,
    Shapes,
    backdrop,
    bar,
    box,
    outline,
    small,
    wire,
)
from labkit.viz.figures.wording import join_notes

if TYPE_CHECKING:
    from labkit.measure.exchanges import Recording

WIDTH = 880
COLUMN_GAP = 9
_COLUMNS = Rect(128, 0, 747, 0)  # to their left are the labels
# Heights
HEADER = 32  # the GPUs' names
TILE = 26  # a line of tiles
WIRES = 58  # the wires between two lines
METER = 24

OWNERS = [*PALETTE[:6], PALETTE[7], "#6655BB"]


class Columns:
    """A column for each GPU, and the scenes that are drawn in them."""

    def __init__(self, ranks: int) -> None:
        self.ranks = ranks
        self.scenes: list[tuple[str, list[Shape]]] = []  # each one's caption and shapes

    def column(self, rank: int, y: float = 0, height: float = 0) -> Rect:
        """A band across one GPU's column."""
        return _COLUMNS.band(y, height).column(rank, self.ranks, COLUMN_GAP)

    def cell(self, rank: int, index: int, across: int, y: float, pitch: float = TILE) -> Rect:
        """The place of a tile, where they lie `across` to a line in lines that begin at `y`."""
        line, at = divmod(index, across)
        return self.column(rank, y + line * pitch, pitch - 2).inset(4).column(at, across, gap=2)

    def frame(self, top: float, bottom: float) -> Shapes:
        """The background and the heading of every column."""
        for rank in range(self.ranks):
            yield backdrop(f"column {rank}", *self.column(rank, top, bottom - top), round=6)
            names = [f"GPU {rank}", str(rank)]
            yield box(
                f"gpu {rank}", *self.column(rank, top, 22), names, fill=OWNERS[rank], bold=True, round=6
            )

    def ports(self, sender: int, y: float, receiver: int, end_y: float) -> list[Point]:
        """A wire between two columns, each of which has a place along its width for every other."""
        start = self.cell(sender, receiver, self.ranks, 0)
        end = self.cell(receiver, sender, self.ranks, 0)
        return s_curve((start.mid_x, y), (end.mid_x, end_y))

    def meters(
        self, key: str, name: str, y: float, amounts: Sequence[int], most: int, bold: bool = False
    ) -> Shapes:
        """A named line with a bar in each column, on a scale that ends at `most` bytes."""
        yield from side_label(f"label {key}", y + 9, name, bold=bold)
        for rank, amount in enumerate(amounts):
            place = self.cell(rank, 0, 1, y, 20)
            yield outline(f"scale of {key} {rank}", *place, opacity=0.5)
            filled = place._replace(width=place.width * amount / max(most, 1))
            yield box(f"{key} {rank}", *filled, fill=INK, tint=0.22, data=amount)
            words = format_bytes(amount)
            yield small(
                f"amount of {key} {rank}", place.right - 5, place.mid_y, words, anchor="end", room=place.width
            )

    def add(self, caption: str, shapes: Iterable[Shape], sources: Mapping[str, Rect] = {}) -> None:
        """Add a scene. A new shape whose key is in `sources` flies in from that place."""
        keyed = {shape.key: shape for shape in shapes}
        for key in list(keyed):
            if key.startswith("tile "):  # the dashes of its vacancy would fray its edge
                keyed.pop(key.replace("tile", "vacancy", 1), None)
        if self.scenes:
            _, before = self.scenes[-1]
            new = keyed.keys() - {shape.key for shape in before}
            before += [box(key, *place, opacity=0) for key, place in sources.items() if key in new]
        self.scenes.append((caption, list(keyed.values())))

    def figure(
        self, title: str, subtitle: str, height: float, opening: int, *recordings: "Recording"
    ) -> Figure:
        """The finished figure. Its subtitle names any collective that ran but could not be drawn."""
        count = len(self.scenes)
        opening = fields.whole("opening", opening, -count, count - 1) % count
        scenes = [
            Scene(caption, {"ranks": shapes}, opening=index == opening)
            for index, (caption, shapes) in enumerate(self.scenes)
        ]
        left_out = ", ".join(name for recording in recordings for name in recording.left_out)
        subtitle = join_notes(
            subtitle, f"{self.ranks} CPU processes stand in for GPUs", left_out and f"not drawn: {left_out}"
        )
        return Figure(
            title, "measured", [Panel("ranks", WIDTH, height)], lambda: scenes, {}, subtitle, seconds=3
        )


def side_label(key: str, y: float, words: str, **options: Unpack[Options]) -> Shapes:
    """A label left of the columns, on up to three lines.

    A phone has room for only one word on each, or for a part of one that ends in a hyphen. A very short word
    stays with its neighbour.
    """
    lines = re.findall(r"(?:\S{1,3} )?[^\s-]+-?(?: \S{1,2}\b(?!\S))?", words)[:3]
    block = _COLUMNS.band(y, 0).inset(0, -LINE * len(lines) / 2)
    for index, part in enumerate(lines):
        shortened = [f"{part[:length]}…" for length in (12, 6, 4) if length < len(part)]
        yield label_left(f"{key} {index}", block.row(index, len(lines)), [part, *shortened], **options)


def values_label(values: NDArray) -> list[str]:
    """The wordings of a tile: its one value, or else how many it has. Adding zero turns -0 into 0."""
    if len(values) == 1:
        return [f"{values[0] + 0:.4g}", f"{values[0] + 0:.2g}", "…"]
    return [f"({len(values):,})", "…"]


def tile(key: str, place: Rect, label: Label, owners: Sequence[int], **options: Unpack[Options]) -> Shapes:
    """A tile in its owner's colour. A sum over several ranks is blank, with a stripe for each of them."""
    if len(owners) == 1:
        yield bar(key, *place, label, **options | {"fill": OWNERS[owners[0]]})
        return
    yield outline(
        key, *place.band(place.y + 6, place.height - 6), label, **options | {"fill": PAPER, "round": 1}
    )
    for index, owner in enumerate(owners):
        stripe = place.band(place.y, 7).column(index, len(owners))
        yield box(f"stripe {owner} of {key}", *stripe, fill=OWNERS[owner], round=0)


def vacancy(key: str, place: Rect, label: Label = "") -> Shape:
    """The dashed outline of a place where a tile was, or will be."""
    return outline(f"vacancy {key}", *place, label, dash=True, opacity=0.7)


def wire_down(key: str, source: Rect, target: Rect, sender: int, weight: float = 1.4) -> Shape:
    """A wire from some tiles to others below them, in the sender's colour."""
    points = s_curve((source.mid_x, source.bottom), (target.mid_x, target.y))
    return wire(f"wire {key}", points, stroke=OWNERS[sender], weight=weight)
