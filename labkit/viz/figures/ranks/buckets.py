"""FSDP groups that the reader chooses, above the computation, communication and peak that result."""

from functools import cache, partial
from itertools import pairwise

from labkit.errors import InputError
from labkit.recipe import Recipe
from labkit.simulate.uneven import estimate_groups
from labkit.timeline import Timeline, Work
from labkit.units import format_bytes
from labkit.viz.charts.style import COLORS, WORK_COLORS
from labkit.viz.figures.choices import segments, subsets
from labkit.viz.figures.layout import Lanes, Rect, around, legend_entry, vertical
from labkit.viz.figures.peaks import REST, SHARDS, parts_at_peak, peak_of
from labkit.viz.figures.player import Control, Figure, Panel, Scene
from labkit.viz.figures.shapes import (
    ACCENT,
    PAPER,
    RED,
    Label,
    Options,
    Shape,
    Shapes,
    bar,
    box,
    centred,
    guide,
    line,
    outline,
    small,
    strong,
)
from labkit.viz.figures.wording import numbered, plural, range_name

MAX_BLOCKS = 8
_PANEL = Panel("buckets", 880, 380)
_GROUPS = Rect(4, 24, 872, 72)
_COMPUTE = _GROUPS.band(164, 30)
_LANE_PITCH = 62
_PEAK = _GROUPS.band(312, 30)
_NOTICEABLE = 5e-4  # seconds of waiting
_FOLLOWED = Options(stroke=ACCENT, weight=2.5)
# The parts of the peak, and the categories in each. A part has the colour of its first category.
_PARTS = {
    "shards": SHARDS,
    "whole gradients": ["unsharded_gradients"],
    "whole weights": ["gathered_parameters"],
    "all-gather": ["all_gather"],
    "reduce-scatter": ["reduce_scatter"],
    "activations, etc.": REST,
}


def buckets(recipe: Recipe) -> Figure:
    """Model every way to group a recipe's blocks. Buttons between the blocks join and split groups.

    It takes up to 8 blocks, and runs no ranks.
    """
    if not isinstance(recipe, Recipe) or not isinstance(recipe.bucket, int):
        raise InputError("buckets takes a labkit.Recipe whose bucket is a number of blocks.")
    if (count := recipe.spec.layers) > MAX_BLOCKS:
        raise InputError(
            f"The figure has room for {MAX_BLOCKS} blocks. Pass recipe.replace(layers={MAX_BLOCKS})."
        )
    gaps = range(1, count)
    runs = {cuts: estimate_groups(recipe, list(map(len, segments(cuts, count)))) for cuts in subsets(gaps)}
    lanes = Lanes(
        ["compute", "network"], _COMPUTE, _LANE_PITCH, max(run.info["step_seconds"] for run in runs.values())
    )
    highest = max(map(peak_of, runs.values()))

    @cache
    def draw(**setting: bool) -> list[Scene]:
        cuts = tuple(gap for gap in gaps if setting[f"cut {gap}"])
        groups = segments(cuts, count)
        run = runs[cuts]
        shapes = [
            *_blocks(groups, count),
            *_work(run, groups, lanes),
            *_totals(run, lanes),
            *_peak(run, highest),
        ]
        scenes = []
        for phase, order in {"forward": groups, "backward": groups[::-1]}.items():
            for group in order:
                caption, frames = _follow(run, lanes, phase, group)
                this = box("this group", *_group_place(group, count), **_FOLLOWED | {"round": 9})
                scenes.append(Scene(caption, {"buckets": [this, *shapes, *frames]}, f"{phase} {group[0]}"))
        caption = (
            f"With {len(groups)} {plural('group', len(groups))}, the blocks need {len(_collectives(run)[0])} "
            f"collectives. A step takes {_ms(run.info['step_seconds'])}, of which the GPU waits "
            f"{_ms(run.info['exposed_seconds'])}. "
            "Larger groups mean fewer collectives, but longer waits at both ends and larger buffers."
        )
        return [*scenes, Scene(caption, {"buckets": shapes}, "step", opening=True)]

    return Figure(
        "What travels together decides the waiting and the peak",
        "modelled",
        [_PANEL],
        draw,
        {f"cut {gap}": Control([False, True], kind="hidden", start=gap % recipe.bucket == 0) for gap in gaps},
        f"{recipe.spec.name} on {recipe.gpus} x {recipe.gpu}, {recipe.batch * recipe.seq:,} tokens; "
        "blue frames follow one group",
        seconds=2.5,
    )


def _ms(seconds: float) -> str:
    return f"{1000 * seconds:.0f} ms"


def _collectives(run: Timeline) -> tuple[list[Work], list[Work]]:
    """The collectives of the blocks, and those of the embedding and the head."""
    every = [work for work in run.work if work.lane != "compute"]
    blocks = [work for work in every if " blocks." in work.name]
    return blocks, [work for work in every if work not in blocks]


def _title(key: str, y: float, words: Label) -> Shape:
    return strong(key, _GROUPS.x, y - 13, words, room=_GROUPS.width)


def _group_place(group: range, count: int) -> Rect:
    return _GROUPS.column(group[0], count).through(_GROUPS.column(group[-1], count)).inset(6)


def _blocks(groups: list[range], count: int) -> Shapes:
    """The groups, the blocks in them, and a button in each gap between two blocks."""
    yield _title("hint", _GROUPS.y, ["Choose the groups: each is one fully_shard call", "Choose the groups"])
    purple = COLORS["all_gather"]
    for group in groups:
        place = _group_place(group, count)
        name = range_name(group)
        yield box(f"group {group[0]}", *place, fill=purple, stroke=purple, tint=0.16, round=9, data=group)
        yield centred(
            f"call {group[0]}",
            place.mid_x,
            place.y + 12,
            [f"fully_shard({name})", f"group {name}", name],
            room=place.width,
        )
    for block in range(count):
        place = _GROUPS.column(block, count)
        yield box(
            f"block {block}",
            *place.band(48, 30).inset(20),
            [f"block {block}", str(block)],
            fill=WORK_COLORS["forward"],
        )
        if block:
            key = f"cut {block}"
            button = partial(bar, key, *around(place.x, place.bottom, 80, 24), round=12)
            pair = f"blocks {block - 1} and {block}"
            if any(group[0] == block for group in groups):
                yield button(["join", "+"], fill=ACCENT, tip=f"Join {pair}", sets={key: False})
            else:
                yield button(
                    ["split", "cut", "|"], fill=PAPER, stroke=ACCENT, tip=f"Split {pair}", sets={key: True}
                )


def _work(run: Timeline, groups: list[range], lanes: Lanes) -> Shapes:
    """The computation, its waits and the collectives. Each kind is named where it first appears."""

    def wait(key: str, start: float, stop: float) -> Shapes:
        if stop > start + 1e-9:
            place = lanes.span("compute", start, stop, gap=0)
            tip = f"waits {1000 * (stop - start):.1f} ms"
            yield bar(key, *place, "waits", fill=RED, round=0, tip=tip, data=stop - start)

    names = {f"blocks.{group[0]}": range_name(group) for group in groups}
    busy_until = 0.0
    firsts: dict[str, float] = {}
    in_order = sorted(run.work, key=lambda work: work.start)
    keys = numbered(f"{work.lane} {work.name}" for work in in_order)  # a group is gathered twice
    for key, (lane, name, start, stop) in zip(keys, in_order, strict=True):
        kind, _, module = name.partition(" ")
        in_blocks = module.startswith("blocks")
        label: Label = ""
        if lane == "compute":
            yield from wait(f"wait before {key}", busy_until, start)
            busy_until = stop
            label = module.removeprefix("blocks.") if in_blocks else ""
        elif module in names:
            label = [f"{kind} {names[module]}", names[module]]
        place = lanes.span(lane if lane == "compute" else "network", start, stop, gap=0)
        if in_blocks:
            firsts.setdefault(kind, place.x)
        yield bar(
            key,
            *place,
            label,
            fill=WORK_COLORS[kind],
            stroke=PAPER,
            weight=0.6,
            round=1,
            tip=name,
            data=stop - start,
        )
    yield from wait("wait at the end", busy_until, run.info["step_seconds"])
    y = lanes.frame.bottom
    for kind, x in firsts.items():
        if kind in ("forward", "backward"):
            yield small(f"name {kind}", _COMPUTE.x if kind == "forward" else x, _COMPUTE.y - 12, kind)
        elif kind in ("all-gather", "reduce-scatter"):
            left = min(x + 3, _PANEL.width - 240)  # or a phone would clip the name
            yield guide(f"pointer {kind}", [*vertical(x + 3, y, y + 5), (left, y + 5)])
            yield small(f"name {kind}", left, y + 13, kind)


def _totals(run: Timeline, lanes: Lanes) -> Shapes:
    """A heading over each lane, and the end of the step."""
    step = run.info["step_seconds"]
    waiting = run.info["exposed_seconds"]
    words = [
        f"The GPU computes for {_ms(step - waiting)} and waits (red) for {_ms(waiting)}",
        f"GPU computes {_ms(step - waiting)} and waits (red) {_ms(waiting)}",
    ]
    yield _title("compute lane", _COMPUTE.y - 19, words)
    blocks, others = _collectives(run)
    tiny = all(lanes.x(work.stop) - lanes.x(work.start) < 20 for work in others)  # pixels
    rest = f"{len(others)} {'tiny ones' if tiny else 'more'}"
    words = [
        f"Meanwhile the network carries {len(blocks)} collectives for the blocks, "
        f"and {rest} for the embedding and the head",
        f"Network: {len(blocks)} collectives, and {rest}",
    ]
    yield _title("network lane", lanes["network"].y, words)
    x = lanes.x(step)
    yield line("end", vertical(x, _COMPUTE.y - 20, _COMPUTE.bottom))
    yield small("step", x - 4, _COMPUTE.y - 12, _ms(step), anchor="end", bold=True)


def _peak(run: Timeline, highest: int) -> Shapes:
    yield _title("peak", _PEAK.y, f"Peak memory on each GPU: {format_bytes(peak_of(run))}")
    yield outline("scale", *_PEAK, opacity=0.5, round=1)
    legend = _PEAK.below(5, 32)
    for index, (part, nbytes, place) in enumerate(_PEAK.stack(parts_at_peak(run, _PARTS), highest)):
        fill = COLORS[_PARTS[part][0]]
        tip = f"{part}: {format_bytes(nbytes)}"
        yield bar(f"bytes {part}", *place, part, fill=fill, round=1, tip=tip, data=nbytes)
        yield from legend_entry(part, legend.row(index // 3, 2).column(index % 3, 3), [tip, part], fill=fill)


def _follow(run: Timeline, lanes: Lanes, phase: str, group: range) -> tuple[str, list[Shape]]:
    """A caption for one group's forward or backward, and frames around its computation and collectives."""

    def named(*names: str) -> list[Work]:
        return [work for work in run.work if work.name in names]

    def frame(key: str, lane: str, start: float, stop: float) -> Shape:
        return box(key, *lanes.span(lane, start, stop, gap=0).inset(0, -1), **_FOLLOWED)

    own = named(*(f"{phase} blocks.{block}" for block in group))
    ready = max(
        (work.stop for work in run.work if work.lane == "compute" and work.stop <= own[0].start), default=0
    )
    gathers = named(f"all-gather blocks.{group[0]}")
    traffic = gathers[:1] if phase == "forward" else gathers[1:] + named(f"reduce-scatter blocks.{group[0]}")
    frames = [frame("now", "compute", ready, own[-1].stop)]
    frames += [frame(f"now {index}", "network", work.start, work.stop) for index, work in enumerate(traffic)]

    if (late := own[0].start - ready) > _NOTICEABLE:
        why = f"The GPU first waits {_ms(late)}: too little ran beforehand to hide the all-gather."
    else:
        why = "The weights arrived while other blocks ran, so the GPU starts at once."
    if (stall := sum(after.start - before.stop for before, after in pairwise(own))) > _NOTICEABLE:
        why += f" Later it waits {_ms(stall)} for the previous reduce-scatter to finish."
    elif phase == "backward" and group[0]:
        why += " The reduce-scatter starts when the whole group is done."
    elif phase == "backward":
        why += " No block is left to hide this last group's reduce-scatter."
    return f"{phase.capitalize()} of {plural('block', len(group))} {range_name(group)}. {why}", frames
