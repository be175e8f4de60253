"""The bits of a float, and its place on a number line."""

import math
from typing import TYPE_CHECKING

from labkit.errors import InputError
from labkit.viz.charts.style import PALETTE
from labkit.viz.figures.layout import Rect, Scale, horizontal
from labkit.viz.figures.player import Control, Figure, Panel, Scene
from labkit.viz.figures.shapes import (
    ACCENT,
    GREY,
    INK,
    Options,
    Shape,
    Shapes,
    arrow,
    box,
    centred,
    dot,
    guide,
    line,
    small,
    strong,
)

if TYPE_CHECKING:
    from torch import Tensor

_WIDTH = 760
_LINE = Rect(20, 134, 710, 16)  # the number line is its bottom, and its ticks stand in it
_ZOOM = Rect(20, 250, 720, 24)  # the zoomed line runs through its middle
_ZOOMED_GAP = 150  # between two numbers there
_EXPONENT = PALETTE[1]
_MANTISSA = PALETTE[4]


def float_bits(number: "Tensor") -> Figure:
    """Draw the bits of one positive 8-bit or 16-bit float, and its place among the format's other numbers.

    Clicking flips any of the mantissa's seven highest bits and the exponent's three lowest. One number line
    can show the whole range that those reach.
    """
    import torch

    if not (
        torch.is_tensor(number) and number.is_floating_point() and number.numel() == 1 and number.nbytes <= 2
    ):
        raise InputError("Give one 8-bit or 16-bit float, such as torch.tensor(256, dtype=torch.bfloat16).")
    width = 8 * number.nbytes
    integers = torch.uint8 if width == 8 else torch.int16
    values = torch.arange(2 ** (width - 1)).to(integers).view(number.dtype).float().tolist()
    if not 0 < number.item() < math.inf or values[0] != 0:
        raise InputError(
            f"Give a number that is finite and above zero in a signed format, not {number.item()}."
        )
    first = values.index(number.item())
    drawing = _NumberLine(values, width, first)
    fixed = first & ~sum(1 << bit for bit in drawing.clickable)

    def draw(**bits: int) -> list[Scene]:
        return [drawing.scene(fixed + sum(bits[f"bit{bit}"] << bit for bit in drawing.clickable))]

    controls = {f"bit{b}": Control([0, 1], kind="hidden", start=first >> b & 1) for b in drawing.clickable}
    title = (
        f"The gaps between {str(number.dtype).removeprefix('torch.')} numbers double at every power of two"
    )
    panel = Panel("bits", _WIDTH, _ZOOM.bottom + 46)
    return Figure(title, "measured", [panel], draw, controls, "each tick is one number")


class _NumberLine:
    """A format's numbers near the code `first`. A code is a float's bits, read as an integer."""

    def __init__(self, values: list[float], width: int, first: int) -> None:
        self.values = values  # of each code whose sign bit is 0
        self.width = width  # in bits
        self.finite = [value for value in values if value < math.inf]
        self.steps = steps = values.index(2.0) - values.index(1.0)  # from one power of two to the next
        self.digits = steps.bit_length() - 1  # the mantissa's bits
        self.bias = values.index(1.0) // steps
        self.clickable = range(max(0, self.digits - 7), self.digits + 3)
        lowest = first - first % (8 * steps)
        powers = [code for code in range(lowest, lowest + 8 * steps, steps) if values[code] < math.inf]
        self.x = Scale(_LINE.x, _LINE.right, self.finite[min(powers[-1] + steps, len(self.finite) - 1)])
        self.bits = Rect(0, 20, min(_WIDTH, 60 * width), 36)
        lengths = {"sign": 1, "exponent": width - 1 - self.digits, "mantissa": self.digits}
        self.fields = {name: place for name, _, place in self.bits.stack(lengths, width)}
        # Every scene shares these shapes, so the player stores them once.
        self.background = list(self._background(powers))
        self.boxes = {(bit, on): self._bit(bit, on) for bit in range(width) for on in (0, 1)}

    def scene(self, code: int) -> Scene:
        shapes = self.background + [self.boxes[bit, code >> bit & 1] for bit in reversed(range(self.width))]
        value = self.values[code]
        if not value < math.inf:
            return Scene(f"These bits stand for {value}, which is not on the line.", {"bits": shapes})
        exponent = max(code // self.steps, 1)
        gap = self.values[exponent * self.steps] / self.steps
        shapes += [*self._number(code, exponent), *self._zoomed(code, gap)]
        caption = f"The gap here is {gap:.3g}, so adding less than half of that changes nothing."
        return Scene(f"Click an outlined bit. {caption}", {"bits": shapes})

    def _background(self, powers: list[int]) -> Shapes:
        """The two lines, a tick for every number, and the names of the bit fields."""
        yield line("line", _LINE.across(_LINE.bottom))
        yield line("zoom", _ZOOM.across(_ZOOM.mid_y))
        yield small(
            "zoomed", _ZOOM.x, _ZOOM.bottom + 36, "Zoomed in. Results in the blue range round to the dot."
        )
        for start in powers:
            values = self.finite[start : start + self.steps]
            comb = [(self.x(value), _LINE.bottom - rise) for value in values for rise in (0, 9, 0)]
            yield line(f"comb {start}", comb, weight=0.6, data=len(values))
        for value in sorted({0, *(self.values[start] for start in powers[-3:]), self.x.most}):
            yield centred(f"at {value}", self.x(value), _LINE.bottom + 13, f"{value:.6g}")
        for name, place in self.fields.items():
            yield strong(name, place.x, 8, [name, "±" if name == "sign" else name[0]], room=place.width)

    def _bit(self, bit: int, on: int) -> Shape:
        fill = _MANTISSA if bit < self.digits else _EXPONENT if bit < self.width - 1 else GREY
        look = Options(fill=fill, tint=0.9 if on else 0.2, mono=True, size=15, data=on)
        if bit in self.clickable:
            look |= Options(sets={f"bit{bit}": 1 - on}, stroke=INK, tip=f"Flip bit {bit}, which is {on}")
        return box(
            f"bit {bit}", *self.bits.column(self.width - 1 - bit, self.width).inset(2), str(on), **look
        )

    def _number(self, code: int, exponent: int) -> Shapes:
        """What the fields stand for, and the number on the upper line among those with its exponent."""
        steps = self.steps
        leading = int(code >= steps)  # subnormal numbers have no leading 1
        power = self.values[exponent * steps]
        scale = [
            f"2^({exponent} − {self.bias}) = {power:.4g}",
            f"2^{exponent - self.bias} = {power:.4g}",
            f"{power:.4g}",
        ]
        field = self.fields["exponent"].below(0, 32)
        yield strong("power", field.x, field.mid_y, scale, room=field.width, size=14)
        yield strong("times", field.right, field.mid_y, f"× ({leading} + {code % steps}/{steps})", size=14)
        alike = _LINE.between(self.x(power * leading), min(self.x(power * (1 + leading)), _LINE.right))
        yield box("same exponent", *alike, fill=_EXPONENT, tint=0.3, round=0)
        count = f"{steps} numbers from each power of two to the next"
        yield small("count", _LINE.right, _LINE.y - 32, count, anchor="end")
        value = self.values[code]
        x = self.x(value)
        for side, corner in zip(("left", "right"), _ZOOM.across(_ZOOM.y - 24), strict=True):
            yield guide(f"lens {side}", [(x, _LINE.bottom + 22), corner], dash=True)
        yield dot("here", x, _LINE.bottom, 5, fill=ACCENT)
        unclipped = min(max(x, 70), _WIDTH - 70)
        yield centred(
            "value", unclipped, _LINE.y - 12, f"{value:.6g}", size=14, bold=True, color=ACCENT, data=value
        )

    def _zoomed(self, code: int, gap: float) -> Shapes:
        """The lower line: a number, two neighbours on each side, and the range that rounds to it."""
        near = {i: self.finite[code + i] for i in range(-2, 3) if 0 <= code + i < len(self.finite)}
        x = _ZOOM.mid_x
        xs = {i: x + (value - near[0]) / gap * _ZOOMED_GAP for i, value in near.items()}
        low, high = ((xs.get(i, x) + x) / 2 for i in (-1, 1))
        yield box("rounds here", *_ZOOM.between(low, high), fill=ACCENT, tint=0.22, round=0)
        for i, value in near.items():
            yield line(f"tick {i}", _ZOOM.inset(0, 4).down(xs[i]), weight=1.5)
            if abs(i) <= 1:
                yield centred(f"near {i}", xs[i], _ZOOM.bottom + 11, f"{value:.5g}", bold=not i, data=value)
        yield dot("there", x, _ZOOM.mid_y, 5, fill=ACCENT)
        if 1 in near:
            yield arrow("span", horizontal(_ZOOM.y - 7, x, xs[1]))
            yield centred("gap", high, _ZOOM.y - 18, f"gap {gap:.3g}", size=12, bold=True, data=gap)
