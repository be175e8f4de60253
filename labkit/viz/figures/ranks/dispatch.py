"""Dispatch and combine: each token goes to its expert's rank and back. Its values identify it on the way."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from labkit.errors import InputError
from labkit.viz.figures.layout import Rect
from labkit.viz.figures.player import Figure
from labkit.viz.figures.ranks.columns import HEADER, OWNERS, WIRES, Columns, side_label, tile, vacancy
from labkit.viz.figures.ranks.recordings import record_ranks
from labkit.viz.figures.shapes import INK, Shape, Shapes, bar, box, wire

if TYPE_CHECKING:
    from labkit.measure.exchanges import Exchange

MAX_ROWS = 48
_ACROSS = 2  # tiles in a line
_PITCH = 19  # from one line to the next
_NAME = 23  # the height of an expert's name


class Trip(NamedTuple):
    """One row that was dispatched, with its place in each tensor on the way."""

    token: int  # its number among the tokens of all the ranks
    home: int  # the rank that it came from
    expert: int  # the rank that it went to
    sent: int  # its row in the tensor that its home rank sent
    arrived: int  # its row in the tensor that the expert's rank received

    def rank(self, area: str) -> int:
        """The rank that holds it in one area of the figure: "tokens", "expert" or "results"."""
        return self.expert if area == "expert" else self.home


def dispatch(function: Callable[..., object], tokens: ArrayLike, *, args: Sequence[object] = ()) -> Figure:
    """Run an expert layer on real ranks, and draw where its tokens went.

    `tokens[rank]` are the rows that a rank starts with. If the function returns the layer's output, alone or
    first in a tuple, the figure also shows how that is ordered.

    It draws up to 48 rows.
    """
    tokens = np.array(tokens.tolist() if hasattr(tokens, "tolist") else tokens, dtype=float)
    if tokens.ndim != 3 or not tokens.size:
        raise InputError("tokens must have the shape (ranks, tokens on a rank, features).")
    ranks = len(tokens)
    recording = record_ranks(function, ranks, args)
    swaps = [exchange for exchange in recording.exchanges if exchange.kind == "all-to-all"]
    moves = [swap for swap in swaps if swap.sent[0].values.ndim == 2 and len(swap.groups[0]) == ranks]
    if len(moves) < 2:
        raise InputError("The ranks must send rows in two all-to-alls, a dispatch and then a combine.")
    out, back = moves[:2]
    trips = _trips(out, tokens)
    for trip in trips:
        result = back.sent[trip.expert].values[trip.arrived :][:1]
        if not np.array_equal(result, back.received[trip.home].values[trip.sent :][:1]):
            raise InputError("The second all-to-all does not retrace the first. Swap the two lists of sizes.")
    loads = [len(tensor.values) for tensor in out.received]
    busiest = loads.index(max(loads))
    routes = Counter((trip.home, trip.expert) for trip in trips)
    # Three orders of the rows: as the tokens stood, as they were sent, and as they arrived.
    by_token = sorted(trips, key=lambda trip: trip.token)
    original = {trip: [other for other in by_token if other.home == trip.home].index(trip) for trip in trips}
    sent = {trip: trip.sent for trip in trips}
    arrived = {trip: trip.arrived for trip in trips}

    columns = Columns(ranks)
    home_height = _PITCH * math.ceil((max(sent.values()) + 1) / _ACROSS)
    homes = Rect(0, HEADER, 0, home_height)
    experts = homes.below(WIRES, _NAME + 1 + _PITCH * math.ceil(max(loads) / _ACROSS))
    results = experts.below(WIRES, home_height)
    tops = {"tokens": homes.y, "expert": experts.y + _NAME, "results": results.y}

    def place(area: str, trip: Trip, index: int) -> Rect:
        return columns.cell(trip.rank(area), index, _ACROSS, tops[area], _PITCH)

    def tiles(area: str, order: Mapping[Trip, int], done: bool = False) -> Shapes:
        for trip, index in order.items():
            label = _label(trip, done)
            if done and area == "expert":
                label = [f"t{trip.token} ✓", f"t{trip.token}", str(trip.token)]
            data = trip.token, area, trip.rank(area), index
            key = f"token {trip.home} {trip.sent}"
            yield from tile(
                key, place(area, trip, index), label, [trip.expert], data=data, stroke=INK if done else None
            )

    def wires(name: str, home_y: float, expert_y: float, outward: bool = True) -> Shapes:
        yield from side_label(f"kind {name}", (home_y + expert_y) / 2, name)
        for (home, expert), count in sorted(routes.items()):
            ends = (home, home_y, expert, expert_y) if outward else (expert, expert_y, home, home_y)
            weight = min(0.4 + 0.8 * count, 4)
            yield wire(
                f"wire {name} {home} {expert}",
                columns.ports(*ends),
                stroke=OWNERS[expert],
                weight=weight,
                head=True,
                data=count,
            )

    def names(counted: bool) -> Shapes:
        for rank, load in enumerate(loads):
            words = (
                [f"expert {rank}: {load} tokens", f"{load} tokens", str(load)]
                if counted
                else f"expert {rank}"
            )
            yield bar(f"load {rank}", *columns.column(rank, experts.y, _NAME), words, bold=True)

    frame = list(columns.frame(0, results.bottom + 6))  # what stays, once it has been drawn
    for name, area in {"tokens": homes, "experts": experts, "results": results}.items():
        frame += side_label(f"label {name}", area.mid_y, name)
    for rank in range(ranks):
        outer = columns.column(rank, experts.y, experts.height).inset(2)
        frame.append(box(f"expert {rank}", *outer, stroke=OWNERS[rank], weight=1.5, round=5))

    def add(caption: str, *layers: Iterable[Shape]) -> None:
        columns.add(caption, chain(frame, *layers))

    caption = "The router has picked an expert for each token. A tile has the colour of that expert's GPU."
    add(caption, names(counted=False), tiles("tokens", original))
    caption = "Each GPU sorts its tokens by destination, because an all-to-all sends consecutive rows."
    add(caption, names(counted=False), tiles("tokens", sent))
    frame += names(counted=True)
    if swaps[0] is not out and [tensor.values.tolist() for tensor in swaps[0].sent] == list(out.splits):
        room = [
            vacancy(f"{trip.expert} {index}", place("expert", trip, index)) for trip, index in arrived.items()
        ]
        add(
            "A small all-to-all of counts tells each GPU how many tokens to make room for.",
            room,
            tiles("tokens", sent),
        )
    frame += wires("dispatch", homes.bottom, experts.y)
    frame += [
        vacancy(f"left {trip.home} {index}", place("tokens", trip, index), _label(trip))
        for trip, index in sent.items()
    ]
    opening = len(columns.scenes)
    caption = (
        f"Dispatch: an all-to-all carries each token to its expert. GPU {busiest} gets {max(loads)} of "
        f"the {len(trips)} and GPU {loads.index(min(loads))} gets {min(loads)}. "
        "Memory follows the router's choices."
    )
    add(caption, tiles("expert", arrived))
    caption = "Each expert transforms the tokens that it was sent. The experts' weights never move."
    add(caption, tiles("expert", arrived, done=True))
    for trip, index in arrived.items():
        label = [f"t{trip.token}", str(trip.token)]
        frame.append(vacancy(f"served {trip.home} {trip.sent}", place("expert", trip, index), label))
    returning = list(wires("combine", results.y, experts.bottom, outward=False))
    caption = "Combine: a second all-to-all carries each result back to the GPU that its token came from."
    add(caption, returning, tiles("results", sent, done=True))
    if final := _final_order(trips, back, recording.results):
        caption = "Each GPU undoes its sort, so that every result stands where its token stood."
        if final != original:
            caption = "The results have come home, but they do not stand where their tokens stood."
        add(caption, returning, tiles("results", final, done=True))
    if len(moves) > 2 and moves[2].splits == out.splits:
        senders = sum(expert == busiest for _, expert in routes)
        caption = (
            f"In backward the gradients retrace the route. Expert {busiest}'s gradient adds up terms from "
            f"the losses of {senders} GPUs."
        )
        add(caption, wires("gradient", results.y, experts.bottom), tiles("results", final or sent, done=True))
    title = "Tokens travel to their experts, and the results travel back"
    key = "t5 → 1 (or 5:1) is token 5, bound for expert 1; ← marks its result"
    return columns.figure(title, key, results.bottom + 7, opening, recording)


def _label(trip: Trip, done: bool = False) -> list[str]:
    """Every wording names the expert, so that on a phone it is not told by colour alone."""
    sign = "←" if done else "→"
    return [
        f"t{trip.token} {sign} {trip.expert}",
        f"{trip.token}{sign}{trip.expert}",
        f"{trip.token}:{trip.expert}",
    ]


def _find(rows: Iterable[ArrayLike], row: NDArray) -> int | None:
    """Where `row` is among `rows`, if it is there exactly once."""
    found = [index for index, other in enumerate(rows) if np.array_equal(other, row)]
    return found[0] if len(found) == 1 else None


def _trips(out: "Exchange", tokens: NDArray) -> list[Trip]:
    """Match each row of the dispatch, `out`, with the token that has the same values."""
    if (count := sum(len(tensor.values) for tensor in out.sent)) > MAX_ROWS or not count:
        raise InputError(f"The ranks dispatch {count:,} rows. The figure has room for 1 to {MAX_ROWS}.")
    ranks = len(tokens)
    trips = []
    arrived = [0] * ranks
    for home, tensor in enumerate(out.sent):
        experts = np.repeat(range(ranks), out.splits[home] or len(tensor.values) // ranks).tolist()
        for sent, (row, expert) in enumerate(zip(tensor.values, experts, strict=True)):
            if (index := _find(tokens[home], row)) is None:
                raise InputError(
                    f"Row {sent} that rank {home} dispatched is not exactly one of tokens[{home}]. Tokens "
                    "are followed by their values, so pass the rows that are sent, and make them all differ."
                )
            trips.append(Trip(home * tokens.shape[1] + index, home, expert, sent, arrived[expert]))
            arrived[expert] += 1
    return trips


def _final_order(trips: list[Trip], back: "Exchange", results: Sequence[Any]) -> dict[Trip, int]:
    """Where each row that came back stands in its rank's output. Empty if the output is something else."""
    order = {}
    for trip in trips:
        output = results[trip.home]
        if isinstance(output, tuple) and output:
            output = output[0]
        if getattr(output, "ndim", 0) != 2:
            return {}
        if (index := _find(output.tolist(), back.received[trip.home].values[trip.sent])) is None:
            return {}
        order[trip] = index
    return order
