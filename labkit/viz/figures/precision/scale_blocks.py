"""What a transpose does to the blocks of a quantized matrix that share a scale."""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import combinations_with_replacement, product
from typing import TYPE_CHECKING

from labkit.errors import InputError
from labkit.viz.charts.style import PALETTE
from labkit.viz.figures.layout import Rect, horizontal
from labkit.viz.figures.player import HALF, Control, Figure, Panel, Scene
from labkit.viz.figures.shapes import GREY, INK, PAPER, RED, Options, Shape, arrow, bar, box, heading, small

if TYPE_CHECKING:
    from torch import Tensor

Pair = tuple[int, int]  # rows and columns

_FIRST_ROW = Rect(10, 46, HALF - 20, 30)


def scale_blocks(
    matrix: "Tensor", rounded: Callable[["Tensor", Pair], "Tensor"], blocks: Sequence[Pair]
) -> Figure:
    """Draw a small square matrix, quantized for forward and for backward by `rounded(matrix, block)`.

    Each of `blocks` is the rows and columns of the elements that share a scale.

    The matrix is at most 8 x 8, and no block has more rows than columns.
    """
    side = len(matrix) if getattr(matrix, "ndim", 0) == 2 else 0
    finite = 2 <= side <= 8 and all(map(math.isfinite, matrix.flatten().tolist()))
    if not finite or matrix.shape[1] != side:
        raise InputError(
            "Give a square matrix of finite numbers, with a side of 2 to 8, such as weight[:8, :8]."
        )
    divisors = [n for n in range(1, side + 1) if side % n == 0]
    allowed = list(combinations_with_replacement(divisors, 2))
    if not blocks or any(not isinstance(b, Sequence) or tuple(b) not in allowed for b in blocks):
        raise InputError(
            f"Give blocks whose sides divide {side}, with no more rows than columns, "
            f"such as [(1, {side}), ({side}, {side})]."
        )

    def draw(block: Pair) -> list[Scene]:
        exact = matrix.tolist()
        forward = rounded(matrix, block).tolist()
        backward = rounded(matrix.T, block).T.tolist()
        changed = {(r, c) for r in range(side) for c in range(side) if forward[r][c] != backward[r][c]}
        left = "Forward multiplies by W"
        right = "Backward multiplies by its transpose"
        quantized = _grid(left, forward, block)
        name = _name(block)
        square = block[0] == block[1]
        turned = "The blocks now run down the columns, across the sum, and the kernel cannot use them."
        if square:
            turned = "A square block is still the same block after the transpose."
        verdict = ", so one copy serves both passes."
        if changed:
            verdict = ", in bold red, so forward and backward see different weights."
        story = [
            ("This is a weight matrix, in full precision.", _grid(left, exact, None), []),
            (
                f"Cut it into blocks of {name}. The largest value in each, boxed, sets the block's scale.",
                _grid(left, exact, block, box_largest=True),
                [],
            ),
            ("Round every value to one of the few steps that its block's scale allows.", quantized, []),
            (
                "Backward needs the same weights. Start from the copy that forward used.",
                quantized,
                _grid("A copy of W, not yet transposed", forward, block),
            ),
            (f"Transpose it. {turned}", quantized, _grid(right, forward, block, transposed=True)),
            (
                f"{'As a check,' if square else 'So backward must'} quantize the transpose afresh, in blocks "
                f"of {name}: {len(changed)} of the {side * side} values come out different{verdict}",
                quantized,
                _grid(right, backward, (block[1], block[0]), transposed=True, changed=changed),
            ),
        ]
        return [
            Scene(caption, {"forward": first, "backward": second}, opening=index == len(story) - 2)
            for index, (caption, first, second) in enumerate(story)
        ]

    return Figure(
        "Blocks that share a scale do not always survive a transpose",
        "measured",
        [Panel(name, HALF, _FIRST_ROW.y + side * _FIRST_ROW.height) for name in ("forward", "backward")],
        draw,
        {"block": Control({_name(block): tuple(block) for block in blocks})},
        "each coloured block has one scale",
        seconds=3,
    )


def _name(block: Pair) -> str:
    return f"{block[0]} × {block[1]}"


def _grid(
    title: str,
    values: list[list[float]],
    block: Pair | None,
    *,
    transposed: bool = False,
    changed: Collection[Pair] = (),
    box_largest: bool = False,
) -> list[Shape]:
    """A matrix over its blocks. `values` and `block` are in W's own layout, even when it is transposed."""
    side = len(values)
    width = _FIRST_ROW.width / side
    x, y, _, height = _FIRST_ROW

    def place(row: int, column: int, rows: int = 1, columns: int = 1) -> Rect:
        if transposed:
            row, column, rows, columns = column, row, columns, rows
        return Rect(x + column * width, y + row * height, columns * width, rows * height).inset(1.5, 1.5)

    shapes = [
        heading("title", x, 8, title),
        small("sum", x, y - 15, "the product sums along rows"),
        arrow("along", horizontal(y - 15, _FIRST_ROW.mid_x + 9, _FIRST_ROW.right), stroke=GREY),
    ]
    largest = set()
    if block:
        rows, columns = block
        for row, column in product(range(0, side, rows), range(0, side, columns)):
            fill = PALETTE[(row // rows * 2 + column // columns) % 4]
            shapes.append(
                box(f"block {row} {column}", *place(row, column, *block), fill=fill, tint=0.25, stroke=fill)
            )
            inside = product(range(row, row + rows), range(column, column + columns))
            largest.add(max(inside, key=lambda at: abs(values[at[0]][at[1]])))
    for row, column in product(range(side), repeat=2):
        value = values[row][column]
        look = Options(data=value)
        if (row, column) in changed:
            look |= Options(color=RED, fill=PAPER, tint=0.75, bold=True)
        elif box_largest and (row, column) in largest:
            look |= Options(stroke=INK, bold=True)
        label = f"{value + 0:.2f}"  # adding 0 drops the sign of -0.0
        shapes.append(bar(f"cell {row, column}", *place(row, column), label, **look))
    return shapes
