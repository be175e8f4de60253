"""Expert parallelism on real ranks: either the weights or the tokens move between GPUs."""

from collections.abc import Iterable

from labkit.errors import InputError
from labkit.viz.charts.style import COLORS
from labkit.viz.figures.experts.layer import LayerView, Ranks, rows_height
from labkit.viz.figures.experts.steps import STORED, bytes_held, bytes_sent, captions, kib, largest
from labkit.viz.figures.layout import Rect, label_above, legend_entry, s_curve
from labkit.viz.figures.player import HALF, Figure, Panel, Scene
from labkit.viz.figures.shapes import (
    GREY,
    INK,
    RED,
    Options,
    Point,
    Shape,
    Shapes,
    bar,
    box,
    centred,
    heading,
    hint,
    line,
    outline,
    small,
    wire,
)
from labkit.viz.figures.wording import plural, range_name

# The name of each thing that takes memory, and the offset of its row of tiles from the top of the buffers.
_ROWS = {
    "gathered_parameters": ("unsharded weights, bf16", 17),
    "unsharded_gradients": ("unsharded gradients, bf16", 48),
    "reduce_scatter": ("reduce-scatter input, fp32", 79),
    "all_gather": ("all-gather buffer, bf16", 122),
    "parameters": ("stored weights, fp32", 205),  # these two labels are under their tiles
    "gradients": ("stored gradients, fp32", 219),
}
# The height of an expert in each of FSDP's buffers, which is in proportion to its bytes.
_BUFFERS = {"gathered_parameters": 12, "unsharded_gradients": 12, "reduce_scatter": 24, "all_gather": 12}
_GRADIENTS = ("gradients", "unsharded_gradients", "reduce_scatter")  # these tiles are pale
_SINGLE_WIDTH = 620  # of the panel, if there is just one
_MARGIN = 10  # left of the labels
_HOME = 53  # the top of a GPU's own tokens
_WIRES = 28  # their height
_SHARDS = 162  # their offset from the top of the buffers
_SHARD = 24  # the height of an expert in fp32
_BRACKET = 24  # the height of one that joins GPUs which share experts


def expert_parallelism(*runs: Ranks) -> Figure:
    """One layer of experts through forward and backward, for one run of `run_experts` or two side by side.

    Each scene is one instant, whose labelled sizes add up to GPU 0's memory, and the last is the peak. Runs
    come from `labkit.measure.routing.run_experts`.
    """
    if not 1 <= len(runs) <= 2:
        raise InputError(
            "Give one run or two, such as expert_parallelism(run_experts(ep=1), run_experts(ep=4))."
        )
    width = HALF if len(runs) == 2 else _SINGLE_WIDTH
    layers = [LayerView(run, width) for run in runs]
    if len({(len(layer.ranks), len(layer.owner), len(layer.runner)) for layer in layers}) > 1:
        raise InputError("To be drawn side by side, runs need the same gpus, experts and tokens.")
    ranks = [rank for run in runs for rank in run]
    most = max(sum(bytes_held(rank.timeline, "peak").values()) for rank in ranks)
    # The tops of the tokens that are being run, of the buffers, and of the bars of memory.
    bench = _HOME + rows_height(len(ranks[0].picks)) + _WIRES + 3
    top = bench + max(rows_height(len(rank.ran)) for rank in ranks) - 1
    bars = top + 246 + max(_BRACKET * layer.ep + 6 if layer.mixed else 0 for layer in layers)
    frame = Rect(0, 0, width, bars + 42)

    def panel(layer: LayerView, step: str) -> Shapes:
        held = [bytes_held(rank.timeline, step) for rank in layer.ranks]
        yield box("frame", *frame.inset(1, 1), stroke=INK, opacity=0.55, round=8)
        yield heading("title", 8, 11, _title(layer), room=width - 12)
        yield from layer.cards(19, top + _SHARDS + _SHARD - 16)
        yield from _tokens(layer, step, bench, top)
        yield from _weight_wires(layer, step, top + _SHARDS)
        yield from _weights(layer, step, top, held)
        yield from _weight_labels(layer, step, top, held[0])
        yield from _memory(frame.band(bars, 17).inset(_MARGIN), held[0], most)
        sent = bytes_sent(layer, step)
        words = f"Sent between GPUs {'in the whole step' if step == 'peak' else 'so far'}: {kib(sent)} KiB"
        yield small("sent", _MARGIN, frame.bottom - 13, words, bold=True, data=sent)

    sides = dict(zip(["left", "right"], layers, strict=False))
    scenes = [
        Scene(caption, {side: list(panel(layer, step)) for side, layer in sides.items()}, step)
        for step, caption in captions(layers).items()
    ]
    title = "A token and its expert must meet on one GPU"
    if all(layer.mixed for layer in layers):
        title = "Tokens move within one group of GPUs, and weights within another"
    subtitle = (
        "ep is how many GPUs swap tokens; CPU ranks stand in for GPUs; only the experts' memory is counted"
    )
    panels = [Panel(side, width, frame.height) for side in sides]
    return Figure(title, "measured", panels, lambda: scenes, {}, subtitle, seconds=3.2)


def _title(layer: LayerView) -> list[str]:
    if len(layer.ranks) == 1:
        return ["One GPU: nothing has to move"]
    if layer.ep == 1:
        return ["Move the weights: FSDP alone, ep=1"]
    moving = "some of each" if layer.mixed else "the tokens"
    return [f"Move {moving}: expert parallelism, ep={layer.ep}", f"Move {moving}: ep={layer.ep}"]


def _joined(gpus: Iterable[int]) -> str:
    return " and ".join(map(str, gpus))


def _wire(key: str, ends: list[Point], backward: bool, color: str | None) -> Shape:
    """An arrow in a colour if it crosses to another GPU, and else a thin grey one."""
    points = s_curve(*(reversed(ends) if backward else ends))
    return wire(f"wire {key} {backward}", points, stroke=color or GREY, weight=1.6 if color else 1, head=True)


def _tokens(layer: LayerView, step: str, bench: float, bottom: float) -> Shapes:
    """Tokens wait at the top of their GPU, and come down to `bench` to be run."""
    moving = step in ("dispatch", "combine")
    y = _HOME - 8
    if layer.mixed:
        for first in range(0, len(layer.ranks), layer.ep):
            gpus = range(first, first + layer.ep)
            place = layer.columns[first].through(layer.columns[gpus[-1]]).band(y - 8, bottom - y + 8)
            yield box(f"swap {first}", *place, stroke=INK, round=6)
            yield centred(
                f"swap name {first}", place.mid_x, y, f"GPUs {_joined(gpus)} swap tokens", bold=True
            )
    else:
        words = "tokens" if step == "rest" else "tokens, each with its expert's number"
        if moving:
            words = "tokens cross in an all-to-all" if layer.travellers else "tokens stay on their GPU"
        yield small("label tokens", _MARGIN, y, words)
    for token, gpu in sorted(layer.runner.items()):
        home = layer.seat(*token, _HOME)
        seat = layer.seat(gpu, sorted(layer.ranks[gpu].ran).index(token), bench)
        if moving:
            color = layer.hue(layer.owner[layer.picks[token]]) if gpu != token[0] else None
            yield _wire(
                f"route {token}",
                [(home.mid_x, bench - _WIRES - 5), (seat.mid_x, bench)],
                step == "combine",
                color,
            )
        if step in ("dispatch", "compute"):
            yield layer.token("home", token, home, tint=0.22)
            yield layer.token("token", token, seat, data=gpu)
        else:
            yield layer.token("token", token, home, routed=step != "rest", data=token[0])


def _weight_wires(layer: LayerView, step: str, floor: float) -> Shapes:
    """The all-gather from the shards at `floor` up to the buffers, or the reduce-scatter back down."""
    if layer.sharers == 1 or step not in ("gather", "reduce"):
        return
    for gpu, rank in enumerate(layer.ranks):
        for source in {layer.owner[expert] for expert in rank.gathered}:
            lean = (source - gpu) * layer.columns[gpu].width / 9  # keeps the wires' ends apart
            ends = [
                (layer.columns[source].mid_x - lean / 2, floor - 1),
                (layer.columns[gpu].mid_x + lean, floor - _WIRES),
            ]
            color = layer.hue(source) if source != gpu else None
            yield _wire(f"link {source} {gpu}", ends, step == "reduce", color)


def _weights(layer: LayerView, step: str, top: float, held: list[dict[str, int]]) -> Shapes:
    """The shards on the floor of each GPU, and the buffers above them. A tile's area is its bytes."""
    floor = top + _SHARDS
    pitch = min((layer.columns[0].width - 2) / len(layer.owner), 26)
    stored = [name for name in STORED if held[0][name]]  # the gradients join the weights at the end

    def shard(expert: int, category: str) -> Rect:
        gpu = layer.owner[expert]
        experts = layer.ranks[gpu].stored
        index = stored.index(category) * len(experts) + experts.index(expert)
        return layer.slot(gpu, index, len(stored) * len(experts), pitch, floor, _SHARD)

    def tile(
        category: str, gpu: int, expert: int, place: Rect, tint: float = 1, ghost: float | None = None
    ) -> Shape:
        """A ghost is a tile that does not exist now. It has that opacity, and no number."""
        color = layer.color(expert)
        look = Options(fill=color, tint=tint, round=2, opacity=ghost)
        if category in _GRADIENTS:
            look |= {"tint": 0.3, "stroke": color}
        if ghost is None:
            look["data"] = expert
        return bar(
            f"{category} {gpu} {expert}", *place.inset(0.5), str(expert) if ghost is None else "", **look
        )

    for gpu, rank in enumerate(layer.ranks):
        count = len(rank.gathered)
        used = {layer.picks[token] for token in rank.ran}
        for index, expert in enumerate(rank.gathered):
            rows = {
                name: layer.slot(gpu, index, count, pitch, top + _ROWS[name][1], height)
                for name, height in _BUFFERS.items()
            }
            # Before it exists, a tile waits unseen at its source, so that it is seen to come from there.
            sources = {
                "all_gather": shard(expert, "parameters"),
                "gathered_parameters": rows["all_gather"]
                if layer.sharers > 1
                else shard(expert, "parameters"),
                "reduce_scatter": rows["unsharded_gradients"],
            }
            for name, place in rows.items():
                if held[gpu][name]:
                    left = place.band(place.y, place.height * held[gpu][name] / largest(layer, name))
                    idle = step == "compute" and name == "gathered_parameters" and expert not in used
                    yield tile(name, gpu, expert, left, tint=0 if idle else 1)
                    if idle:
                        slash = [(place.x + 1, place.bottom), (place.right - 1, place.y)]
                        yield line(f"unused {gpu} {expert}", slash, stroke=RED, weight=1.6)
                elif step == "reduce" and name == "reduce_scatter":  # it has flown to the gradient's shard
                    yield tile(name, gpu, expert, shard(expert, "gradients"), ghost=0.3)
                elif name in sources and "gradients" not in stored:
                    yield tile(name, gpu, expert, sources[name], ghost=0)
    for expert, gpu in layer.owner.items():
        for category in stored:
            yield tile(category, gpu, expert, shard(expert, category))


def _weight_labels(layer: LayerView, step: str, top: float, held: dict[str, int]) -> Shapes:
    """The names of the buffers and the shards, and a bracket around the GPUs that share experts."""
    floor = top + _SHARDS
    for name, (words, offset) in _ROWS.items():
        if held[name]:
            place = Rect(0, top + offset - 14, layer.width, 12)
            yield from legend_entry(name, place, f"{words}: {kib(held[name])} KiB", fill=COLORS[name])
    if not any(held[name] for name in _BUFFERS):
        words = "the buffers have been freed" if held["gradients"] else "no buffers yet"
        yield hint("empty", layer.width / 2, top + _SHARDS / 2, words, anchor="middle")
    if layer.sharers == 1 and step in ("gather", "reduce"):
        collective = "reduce-scatter" if step == "reduce" else "all-gather"
        yield centred("stay", layer.width / 2, floor - 14, f"no {collective}: each expert stays on its GPU")
    if layer.mixed:
        for first in range(layer.ep):
            gpus = range(first, len(layer.ranks), layer.ep)
            experts = range(min(layer.ranks[first].gathered), max(layer.ranks[first].gathered) + 1)
            ends = layer.columns[first].through(layer.columns[gpus[-1]]).inset(layer.columns[0].width / 2)
            place = ends.band(floor + 66 + _BRACKET * first, 16)
            bracket = place.down(place.x) + place.down(place.right)[::-1]
            yield line(f"share {first}", bracket, stroke=layer.hue(first), weight=2)
            words = f"{_joined(gpus)} share {plural('expert', len(experts))} {range_name(experts)}"
            yield bar(f"share name {first}", *place, [f"GPUs {words}", words], bold=True)


def _memory(track: Rect, held: dict[str, int], most: int) -> Shapes:
    """GPU 0's memory as a sum and as a bar, on a scale that ends at `most` bytes."""
    total = f"{kib(sum(held.values()))} KiB"
    terms = [kib(nbytes) for nbytes in held.values() if nbytes]
    worked = f"{' + '.join(terms)} = {total}" if len(terms) > 1 else total
    words = [f"Memory on GPU 0: {worked}", f"GPU 0: {worked}"]
    yield label_above("total", track, words, track.width, anchor="start", bold=True)
    yield outline("track", *track, round=0)
    for name, nbytes, place in track.stack(held, most):
        size = kib(nbytes) if nbytes else ""
        tip = f"{_ROWS[name][0]}: {size} KiB" if nbytes else ""
        yield bar(f"bar {name}", *place, size, fill=COLORS[name], round=0, tip=tip, data=nbytes)
