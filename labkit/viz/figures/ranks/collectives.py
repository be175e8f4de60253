"""Collectives drawn from top to bottom: what each rank brought, where it went, and what each rank got."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from labkit.common import fields
from labkit.errors import InputError
from labkit.viz.figures.layout import Rect, around, horizontal
from labkit.viz.figures.player import Figure
from labkit.viz.figures.ranks.columns import (
    COLUMN_GAP,
    HEADER,
    TILE,
    WIDTH,
    WIRES,
    Columns,
    side_label,
    tile,
    vacancy,
    values_label,
    wire_down,
)
from labkit.viz.figures.ranks.recordings import MAX_RANKS, record_ranks
from labkit.viz.figures.shapes import HATCH, INK, PAPER, Shape, Shapes, bar, box, guide, outline, strong
from labkit.viz.figures.wording import plural

if TYPE_CHECKING:
    from labkit.measure.exchanges import Copy, Exchange

_ACROSS = 4  # tiles in a line of one column, which a group's slices share
_MAX_LINES = 3  # a slice that needs more lines of tiles is drawn as a single tile
_PAGE = 420  # a collective that would end below this starts again from the top
_REDUCING = ("all-reduce", "reduce-scatter")
_GAP = 22  # between two collectives, and for the names of the nodes


class _Tile(NamedTuple):
    """Some of a tensor's elements, and the ranks whose numbers went into them."""

    values: NDArray
    place: Rect
    owners: Sequence[int]
    part: int  # which of the group's slices it lies in


_Row = list[list[_Tile]]  # each rank's tiles


def collectives(
    function: Callable[..., object],
    ranks: int = 4,
    *,
    args: Sequence[object] = (),
    title: str = "What the ranks sent to each other",
    names: Sequence[str] = (),
    why: Sequence[str] = (),
    node: int | None = None,
    padding: bool = False,
) -> Figure:
    """Run `function(*args)` on real ranks, and draw every collective that they call.

    `names` says what each collective carries, and `why` adds a sentence to its caption. `node` outlines
    machines of that many GPUs. With `padding`, zeros are drawn as padding.

    It takes 2 to 8 ranks, tensors of 65,536 elements, and 100 collectives and yields, as do `holdings`,
    `dispatch` and `sequence_splits`. They see all-reduce, reduce-scatter, all-gather and `all_to_all_single`,
    also when FSDP2 or a DTensor calls them, and name any other collective as not drawn.
    """
    names, why = ([words] if isinstance(words, str) else words for words in (names, why))
    node = node if node is None else fields.whole("node", node, 1, MAX_RANKS)
    recording = record_ranks(function, ranks, args)
    if not recording.exchanges:
        raise InputError("The ranks called no all-reduce, reduce-scatter, all-gather or all-to-all to draw.")
    columns = Columns(ranks)
    top = _GAP if node else 0
    steps: list[tuple[str, list[Shape], dict[str, Rect]]] = []
    page: list[Shape] = []
    got: _Row = []
    previous = None
    opening = 0  # the last scene of the first page
    y = bottom = 0.0  # where the latest tiles end, and the lowest
    for index, exchange in enumerate(recording.exchanges):
        name = names[index] if index < len(names) else ""
        if page and y + 2 * TILE * max(_lines(exchange, 0), 1) + WIRES > _PAGE:
            page = []
            opening = opening or len(steps) - 1
        if not (page and previous and _continues(previous, exchange)):
            if page:
                page.append(guide(f"rule {index}", horizontal(y + _GAP / 2, 0, WIDTH), opacity=0.6))
            y = y + _GAP if page else top + HEADER
            got = _row(columns, exchange, exchange.sent, y, sliced=exchange.kind == "all-gather")
            page += _shapes(f"brought {index}", got, padding)
            page += side_label(f"brings {index}", y + TILE / 2, f"brings {name}", opacity=0.75)
            steps.append((_caption_before(exchange, name or "tensor"), page.copy(), {}))
        between = _bottom(got) + WIRES / 2
        y = between + WIRES / 2
        got, wires, sources = _deliver(columns, index, exchange, got, y, node or ranks)
        page = [*wires, *page, *_shapes(f"got {index}", got, padding)]
        if node and any(group[0] // node != group[-1] // node for group in exchange.groups):
            place = around(columns.column(node).x - COLUMN_GAP / 2, between, 88, 18)
            page.append(
                bar(f"slow {index}", *place, ["slow link", "slow"], fill=PAPER, stroke=INK, bold=True)
            )
        page += side_label(f"kind {index}", between, exchange.kind, bold=True)
        page += side_label(f"gets {index}", y + TILE / 2, f"gets {name}", opacity=0.75)
        steps.append((" ".join([_caption_after(exchange), *why[index : index + 1]]), page.copy(), sources))
        previous = exchange
        y = _bottom(got)
        bottom = max(bottom, y + 8)
    frame = list(columns.frame(top, bottom))
    if node:
        frame += _nodes(columns, node, bottom + 2)
    for caption, shapes, sources in steps:
        columns.add(caption, frame + shapes, sources)
    key = "Colours say whose numbers a tile holds, and a band of colours means that they were added"
    return columns.figure(title, key, bottom + 5, opening or -1, recording)


def _nodes(columns: Columns, size: int, height: float) -> Shapes:
    """An outline around each machine of `size` GPUs."""
    for node, first in enumerate(range(0, columns.ranks, size)):
        last = columns.column(min(first + size, columns.ranks) - 1, 1, height)
        place = columns.column(first, 1).through(last).inset(-3)
        yield box(f"node {node}", *place, stroke=INK, opacity=0.6, round=8)
        yield strong(f"name of node {node}", place.mid_x, _GAP / 2, f"node {node}", anchor="middle")


def _bottom(row: _Row) -> float:
    return max(each.place.bottom for tiles in row for each in tiles)


def _continues(previous: "Exchange", exchange: "Exchange") -> bool:
    """Whether the last collective's output, as it is drawn, is this one's input."""
    pairs = zip(previous.received, exchange.sent, strict=True)
    same = all(np.array_equal(a.values.ravel(), b.values.ravel()) for a, b in pairs)
    gathers_the_same = exchange.kind == "all-gather" and exchange.groups == previous.groups
    return same and previous.kind == "reduce-scatter" and (exchange.kind == "all-reduce" or gathers_the_same)


def _slice_size(exchange: "Exchange", rank: int) -> int:
    whole = max(exchange.sent[rank].values.size, exchange.received[rank].values.size)
    return math.ceil(whole / len(exchange.groups[rank]))


def _lines(exchange: "Exchange", rank: int) -> int:
    """The lines that a slice takes with a tile for each element, or 0 if it is drawn as one tile."""
    lines = math.ceil(_slice_size(exchange, rank) / max(_ACROSS // len(exchange.groups[rank]), 1))
    return lines if lines <= _MAX_LINES and not exchange.splits[rank] else 0


def _row(
    columns: Columns, exchange: "Exchange", tensors: Sequence["Copy"], y: float, *, sliced: bool
) -> _Row:
    """Lay tensors out with their slices side by side. With `sliced`, each is its own rank's slice alone."""
    row = []
    for rank, (group, (values, _)) in enumerate(zip(exchange.groups, tensors, strict=True)):
        me = group.index(rank)
        if sliced:
            slices = {me: values}
        elif rows := exchange.splits[rank]:
            if tensors is exchange.received:
                rows = [exchange.splits[other][me] for other in group]
            slices = dict(enumerate(np.split(values, np.cumsum(rows)[:-1])))
        else:
            cuts = _slice_size(exchange, rank) * np.arange(1, len(group))
            slices = dict(enumerate(np.split(values.ravel(), cuts)))
        whole = not _lines(exchange, rank)
        across = 1 if whole else max(_ACROSS // len(group), 1)
        tiles = []
        for part, piece in slices.items():
            for at, numbers in enumerate([piece.ravel()] if whole else piece.reshape(-1, 1)):
                place = columns.cell(rank, part, len(group), y + TILE * (at // across))
                tiles.append(_Tile(numbers, place.column(at % across, across, gap=2), [rank], part))
        row.append(tiles)
    return row


def _deliver(
    columns: Columns, index: int, exchange: "Exchange", brought: _Row, y: float, node: int
) -> tuple[_Row, list[Shape], dict[str, Rect]]:
    """The tiles that each rank received, the wires to them, and the place that each tile flies in from."""
    kind = exchange.kind
    wires = {}
    sources = {}
    if kind == "all-reduce":
        got = [
            _in_place(tiles, copy.values, y) for tiles, copy in zip(brought, exchange.received, strict=True)
        ]
    else:
        got = _row(columns, exchange, exchange.received, y, sliced=kind == "reduce-scatter")

    def in_slice(tiles: list[_Tile], part: int) -> list[_Tile]:
        """The tiles that travel together. In an all-reduce, all of them do."""
        return [each for each in tiles if each.part == part or kind == "all-reduce"]

    for rank, (group, tiles) in enumerate(zip(exchange.groups, got, strict=True)):
        for at, target in enumerate(tiles):
            key = f"got {index} {rank} {at}"
            owners: set[int] = set()
            for sender in group if kind in _REDUCING else [group[target.part]]:
                given = in_slice(brought[sender], target.part if kind == "all-gather" else group.index(rank))
                source = given[len(in_slice(tiles[:at], target.part))]
                owners.update(source.owners)
                sources[key] = source.place
                sources |= {f"stripe {owner} of {key}": source.place for owner in source.owners}
                if len(source.values):
                    name = f"{index} from {sender} to {rank}"
                    weight = 3.5 if sender // node != rank // node else 1.4  # thick between nodes
                    wires[name] = wire_down(
                        name, _bounds(given), _bounds(in_slice(tiles, target.part)), sender, weight
                    )
            tiles[at] = target._replace(owners=sorted(owners))
    return got, list(wires.values()), sources


def _in_place(tiles: list[_Tile], result: NDArray, y: float) -> list[_Tile]:
    """The result of an all-reduce, laid out at `y` as its input was."""
    pieces = np.split(result.ravel(), np.cumsum([len(each.values) for each in tiles])[:-1])
    drop = y - tiles[0].place.y
    return [
        _Tile(values, place._replace(y=place.y + drop), owners, part)
        for (_, place, owners, part), values in zip(tiles, pieces, strict=True)
    ]


def _bounds(tiles: Sequence[_Tile]) -> Rect:
    """The smallest rectangle that holds the tiles."""
    x, y, *_ = tiles[0].place
    return Rect(x, y, max(each.place.right for each in tiles) - x, tiles[-1].place.bottom - y)


def _shapes(name: str, row: _Row, padding: bool) -> Shapes:
    for rank, tiles in enumerate(row):
        for at, (values, place, owners, _) in enumerate(tiles):
            key = f"{name} {rank} {at}"
            if not len(values):
                yield vacancy(key, place)
            elif padding and not values.any():
                yield outline(f"hatch of {key}", *place, fill=HATCH, opacity=0.6)
                yield bar(key, *place, ["pad", "0"], halo=True, tip="padding", data=values)
            else:
                tip = f"{len(values):,} numbers" if len(values) > 1 else ""
                yield from tile(key, place, values_label(values), owners, tip=tip, data=values)


def _caption_before(exchange: "Exchange", name: str) -> str:
    count = exchange.sent[0].values.size
    numbers = f"{count:,} {plural('number', count)}"
    what = f"its slice of the {name}" if exchange.kind == "all-gather" else f"its own {name}"
    brackets = "" if _lines(exchange, 0) else " A tile stands for as many numbers as it says in brackets."
    return f"Each GPU brings {what} to the {exchange.kind}. GPU 0 brings {numbers}.{brackets}"


def _group_name(group: Sequence[int]) -> str:
    *others, last = map(str, group)
    return f"GPUs {', '.join(others)} and {last}" if others else f"GPU {last}"


def _caption_after(exchange: "Exchange") -> str:
    first, *others = map(_group_name, dict.fromkeys(exchange.groups))
    who = f"{first} work together, and so do {'; '.join(others)}. Each" if others else "every GPU"
    if exchange.kind == "all-gather":
        return f"All-gather: {who} gets all the slices, joined."
    if exchange.kind == "all-to-all":
        return f"All-to-all: {who} sends a different slice to each of the others."
    name, example = _reduction(exchange)
    if exchange.kind == "reduce-scatter":
        return f"Reduce-scatter: {who} gets only its own slice of the {name}.{example}"
    share = f"the {name} of what its group brought" if others else f"the whole {name}"
    return f"All-reduce: {who} gets {share}.{example}"


def _reduction(exchange: "Exchange") -> tuple[str, str]:
    """Whether GPU 0 got a sum, a mean or another result, and a sentence that works out its first number."""
    got = exchange.received[0].values.ravel()
    if len(got):
        terms = np.array([exchange.sent[rank].values.ravel()[: len(got)] for rank in exchange.groups[0]])
        formula = " + ".join(values_label(term[:1])[0] for term in terms)
        for name, value, working in [
            ("sum", terms.sum(0), formula),
            ("mean", terms.mean(0), f"({formula}) ÷ {len(terms)}"),
        ]:
            if np.allclose(got, value, rtol=0.02, atol=0):  # bf16 rounds as it adds
                return name, f" GPU 0's {values_label(got[:1])[0]} is {working}."
    return "result", ""
