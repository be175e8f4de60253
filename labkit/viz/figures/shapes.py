"""The shapes of which scenes are made. Coordinates are pixels from the top left corner of a panel.

A panel squeezes sideways to fit a narrow window. Positions and widths squeeze with it, but text, line widths,
dots and arrowheads keep their size.

Text never shrinks, so a label may be a list of wordings, of which the first that fits is shown. It is never
markup. A colour is "#rrggbb", or INK, PAPER, GREY, RED, ACCENT or, as a fill, HATCH. A label on a solid fill
is black or white by itself.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, TypedDict, Unpack

INK = "currentColor"  # the page's text colour, in either theme
PAPER = "paper"  # the page's background
HATCH = "hatch"  # a fill of thin diagonal lines, to lay over another shape
# These three can be read on both backgrounds.
GREY = "#8a8f98"
RED = "#E5484D"
ACCENT = "#2F81F7"

Label = str | Sequence[str]  # or several wordings, longest first: the first that fits is shown
Point = tuple[float, float]


class Options(TypedDict, total=False):
    """What a shape takes besides its place and its label. None and False leave an option unset."""

    fill: str | None
    stroke: str | None
    color: str | None  # of the label
    tint: float | None  # the opacity of the fill alone
    opacity: float | None
    weight: float | None  # the outline's width
    dash: bool
    round: float  # the corners' radius
    head: bool
    bend: float | None
    closed: bool
    size: float  # of text, which is 12 pixels by default
    bold: bool
    mono: bool
    anchor: str  # "start", "middle" or "end"
    halo: bool  # a rim around text, in the background's colour
    # The rest are not style, and become fields of the shape.
    tip: str  # shown on hover, and read by screen readers
    # Makes the shape a button that sets these controls. In a `Panel(drag=True)`, dragging chooses the nearest
    # such shape. Give those controls sliders too, for the keyboard.
    sets: Mapping[str, object]
    data: object  # what the shape stands for, for tests. It is not sent to the browser.


@dataclass(frozen=True, eq=False)
class Shape:
    """Something drawn. From one scene to the next, a shape moves to the place of the one with its key."""

    key: str
    kind: str
    at: tuple[float, ...]
    label: tuple[str, ...]
    tip: str  # shown on hover, and read by screen readers
    sets: Mapping[str, object]  # clicking it gives these controls these values
    data: object  # what it stands for, such as bytes. It is for tests, and stays in Python.
    style: Mapping[str, Any]


Shapes = Iterator[Shape]


def _shape(key: str, kind: str, at: Iterable[float], label: Label, options: Options) -> Shape:
    known = Options.__optional_keys__
    if unknown := options.keys() - known:
        raise TypeError(f"A shape has no option {min(unknown)!r}. Choose from {sorted(known)}.")
    labels = tuple(filter(None, [label] if isinstance(label, str) else label))
    behaviour = options.pop("tip", ""), options.pop("sets", {}), options.pop("data", None)
    style = {name: value for name, value in options.items() if value is not None and value is not False}
    return Shape(key, kind, tuple(map(float, at)), labels, *behaviour, style)


def ink_on(fill: str) -> str:
    """Black or white, whichever has more contrast with #rrggbb. On a see-through #rrggbbaa, INK."""
    if len(fill) != len("#rrggbb"):
        return INK
    red, green, blue = ((channel / 255) ** 2.2 for channel in bytes.fromhex(fill[1:]))
    luminance = 0.2126 * red + 0.7152 * green + 0.0722 * blue
    return "#111" if luminance > 0.19 else "#fff"


def _readable(options: Options) -> Options:
    """Give the label on a solid fill a colour that can be read there, unless it has one."""
    fill = options.get("fill") or ""
    tint = options.get("tint")
    if fill.startswith("#") and (tint is None or tint > 0.7):
        options.setdefault("color", ink_on(fill))
    return options


def box(
    key: str, x: float, y: float, width: float, height: float, label: Label = "", **options: Unpack[Options]
) -> Shape:
    """A rectangle. Its label is centred, and is left out where it does not fit."""
    return _shape(key, "box", (x, y, width, height), label, _readable({"round": 3, **options}))


def dot(key: str, x: float, y: float, radius: float, label: Label = "", **options: Unpack[Options]) -> Shape:
    """A circle around (x, y)."""
    return _shape(key, "dot", (x, y, radius), label, _readable({"fill": INK, **options}))


def text(key: str, x: float, y: float, label: Label, *, room: float = 0, **options: Unpack[Options]) -> Shape:
    """One line, centred vertically on y. With `room`, it is left out where it is wider than that."""
    return _shape(key, "text", (x, y, room), label, {"anchor": "start", **options})


def line(key: str, points: Iterable[Point], **options: Unpack[Options]) -> Shape:
    """A line through points. Between just two, `bend` curves it sideways by that many pixels."""
    return _shape(key, "line", chain(*points), "", {"stroke": INK, **options})


def arrow(key: str, points: Iterable[Point], **options: Unpack[Options]) -> Shape:
    """A line with a head at its last point."""
    return line(key, points, **Options(head=True, weight=1.5) | options)


def area(key: str, points: Iterable[Point], **options: Unpack[Options]) -> Shape:
    """A filled polygon."""
    return line(key, points, **Options(stroke=None, closed=True) | options)


# The house style. A figure can override any of these options.
heading = partial(text, bold=True, size=13)
strong = partial(text, bold=True)
small = partial(text, size=11)
centred = partial(small, anchor="middle")
hint = partial(small, opacity=0.75)
bar = partial(box, size=11)  # stands for an amount or for a span of time
outline = partial(bar, stroke=GREY)
section = partial(bar, fill=GREY, tint=0.18)  # names one part of an axis or of a table
backdrop = partial(box, fill=GREY, tint=0.12)  # lies behind a lane or a column
guide = partial(line, stroke=GREY)
wire = partial(line, weight=1.4, opacity=0.85)  # carries data from one GPU to another
