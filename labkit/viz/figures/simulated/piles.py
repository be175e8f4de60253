"""The blocks that simulated programs reserve, side by side, under one slider for the CPU's speed."""

from collections.abc import Callable, Mapping, Sequence

from labkit.errors import InputError
from labkit.simulate.streams import Run
from labkit.units import format_bytes
from labkit.viz.figures.layout import LINE, Lanes, Rect, Scale, horizontal, label_left
from labkit.viz.figures.player import GAP, WIDTH, Control, Figure, Panel, Scene
from labkit.viz.figures.shapes import ACCENT, GREY, PAPER, Shapes, arrow, dot, heading, line, small, text
from labkit.viz.figures.simulated.marks import LEGEND_PITCH, color, legend
from labkit.viz.figures.simulated.run_view import CPU, RunView, letter, require_room, span, wordings

_FIRST_LANE = Rect(84, 56, 0, 16)  # its width depends on the number of programs
_LANE_PITCH = 20
_AXIS = 340
_LEGEND = _AXIS + 26


def piles(programs: Mapping[str, Callable[..., Run]], launch_ms: Sequence[float]) -> Figure:
    """Call up to three functions with each `launch_ms=`, the time that the CPU takes to queue a kernel.

    Each may make 400 calls, and use 24 blocks and 3 streams.
    """
    if not (0 < len(programs) <= 3 and len(launch_ms)):
        raise InputError("Give one to three programs by name, and at least one value of launch_ms.")
    speeds = sorted(set(map(float, launch_ms)), reverse=True)
    runs = {
        (name, ms): require_room(program(launch_ms=ms), calls=400, blocks=24, streams=3)
        for ms in speeds
        for name, program in programs.items()
    }
    longest = max(run.ms for run in runs.values())
    most = max(run.peak("reserved") for run in runs.values())
    width = min(WIDTH / len(programs) - GAP, 560)
    first_lane = _FIRST_LANE.between(_FIRST_LANE.x, width - 8)

    def draw(launch_ms: float) -> list[Scene]:
        answers = []
        panels = {}
        for name in programs:
            view = RunView(runs[name, launch_ms], first_lane, _LANE_PITCH, longest)
            peaks = [runs[name, ms].peak("reserved") for ms in speeds]
            answers.append(_answer(name, view, peaks))
            panels[name] = [*_lanes(name, view), *_pile(view, most, peaks[0])]
        return [Scene(" ".join(answers), panels)]

    options = {f"{ms:g} ms to queue a kernel": ms for ms in speeds}
    return Figure(
        "Does a faster CPU need more GPU memory?",
        "modelled",
        [Panel(name, width, _LEGEND + 3 * LEGEND_PITCH, least=280) for name in programs],
        draw,
        {"launch_ms": Control(options, "CPU: slower ↔ faster", "slider")},
        "the CPU queues kernels, and the GPU runs them later; each tensor has a colour",
    )


def _answer(name: str, view: RunView, peaks: list[int]) -> str:
    """Answer the title's question for one program, given its peaks from the slowest CPU to the fastest."""
    now = format_bytes(view.run.peak("reserved"))
    if len(set(peaks)) == 1:
        return f"With {name}, no: it reserves {now} at every speed."
    if peaks[-1] <= peaks[0] or not view.sets_aside:
        return f"With {name}, it reserves {now} at this speed."
    return (
        f"With {name}, yes: it reserves {now} at this speed, and {format_bytes(peaks[-1])} with the fastest "
        "CPU. Whenever the CPU asks for memory while no old block can be used, it gets a new one."
    )


def _lanes(name: str, view: RunView) -> Shapes:
    """The program's name and its rule for reusing blocks, over what the CPU and the streams did."""
    run = view.run
    cpu = view.lanes[CPU]
    races = {0: "", 1: ", with a race"}.get(len(run.races), f", with {len(run.races)} races")
    yield heading("heading", 0, 10, [name + races, f"{name[:28]}…"], size=14, room=cpu.right)
    rule = ["A freed block is reused at once."]
    if view.sets_aside:
        rule = ["A freed block is set aside until the GPU is done with it.", "A freed block is set aside."]
    elif not run.races:
        rule.insert(0, "A freed block is reused at once; the next kernel waits its turn.")
    yield text("rule", 0, 27, rule, room=cpu.right)
    yield from view.backdrop(_AXIS)
    yield label_left("lane name CPU", cpu, ["CPU: queue", CPU])
    for stream in view.streams:
        kinds = {action.name.partition(" ")[0] for action in view.calls["launch"] if action.stream == stream}
        words = [f"GPU: {kinds.pop()}", stream] if len(kinds) == 1 else stream
        yield label_left(f"lane name {stream}", view.lanes[stream], words)
    yield from view.cpu()
    for index, action in enumerate(view.calls["launch"]):
        yield view.kernel(index, action)
    end = view.lanes.x(run.ms)
    yield arrow("lead", horizontal(cpu.mid_y, view.lanes.x(view.last_call) + 3, end), stroke=ACCENT)
    lead = f"the CPU finishes {run.ms - view.last_call:.0f} ms ahead"
    yield small("about lead", max(end, 0.7 * cpu.right), cpu.y - 10, lead, anchor="end", color=ACCENT)


def _pile(view: RunView, most: int, slowest: int) -> Shapes:
    """A row for each block. `most` is the bytes at the top, and `slowest` the peak with the slowest CPU."""
    run = view.run
    lanes = view.lanes.frame
    frame = lanes.below(27, _AXIS - 30 - lanes.bottom)
    sizes = {row: run.places[row].size for row in view.first_rows}
    # The rows differ in height, so they are added one by one. Kernels are drawn in the lower part of each.
    rows = Lanes[object]((), frame, 0, view.lanes.x.most)
    for first, nbytes, place in frame.stack(sizes, most, gap=2, upward=True):
        block = view.blocks[first]
        rows[block] = place
        rows["kernels", block] = place.band(place.y + 0.4 * place.height, 0.6 * place.height)
        taken = view.time(view.timeline.allocated[first])
        yield span(f"block {block}", rows, block, taken, run.ms, fill=GREY, tint=0.12, data=nbytes)
        if place.height >= 11:
            yield label_left(f"name {block}", place, f"block {letter(block)}")
    for row, block in enumerate(view.blocks):
        freed = view.time(view.timeline.freed[row])
        if view.fires[row] > freed:
            yield from view.waiting(rows, block, row, freed, view.fires[row])
        label = wordings(view.names[row])[-1]
        for index, action in enumerate(view.calls["launch"]):
            if row in action.reads + action.writes:
                yield span(
                    f"use {index} {row}",
                    rows,
                    ("kernels", block),
                    action.start,
                    action.stop,
                    label,
                    fill=color(row),
                )
    for row, block in enumerate(view.blocks):
        asked = view.time(view.timeline.allocated[row])
        yield dot(f"request {row}", rows.x(asked), rows[block].row(0, 5).bottom, 4, stroke=PAPER, data=asked)

    y = Scale(frame.bottom - 1, frame.y - 1, most)
    reserved = run.peak("reserved")
    yield line("reserved", frame.across(y(reserved)), weight=2, data=reserved)
    yield heading(
        "total", frame.right, y(reserved) - 11, f"{format_bytes(reserved)} reserved", anchor="end", size=14
    )
    if slowest < reserved:
        end = rows.x(run.ms)
        yield line("slowest", horizontal(y(slowest), end, frame.right), dash=True, data=slowest)
        for index, words in enumerate([[format_bytes(slowest)], ["with the slowest CPU", "slowest CPU"]]):
            room = max(frame.right - end - 2, 1)
            yield small(
                f"slowest {index}", frame.right, y(slowest) + 9 + index * LINE, words, anchor="end", room=room
            )
    meanings = {"request": "the CPU asks for memory, and gets this block"}
    if view.blocks:
        meanings["use"] = f"a kernel writes or reads {view.names[0][:16]}"
    if view.sets_aside:
        meanings["hatch"] = "freed by Python, but set aside"
    yield from legend(meanings, _LEGEND)
