"""Step through a simulated CUDA program, showing its code, the CPU, the streams and each block of memory."""

from collections.abc import Mapping
from functools import cache

from labkit.simulate.actions import Action
from labkit.simulate.races import Use
from labkit.simulate.streams import Run
from labkit.units import format_bytes
from labkit.viz.figures.layout import Lanes, Rect, label_left, panel_title, vertical
from labkit.viz.figures.player import Control, Figure, Panel, Scene
from labkit.viz.figures.shapes import (
    ACCENT,
    INK,
    RED,
    Shape,
    Shapes,
    arrow,
    backdrop,
    bar,
    dot,
    guide,
    heading,
    line,
    small,
)
from labkit.viz.figures.simulated import listing
from labkit.viz.figures.simulated.captions import Moment, block_states, moments, overlap
from labkit.viz.figures.simulated.marks import LEGEND_PITCH, PURPLE, RACE, color, flag, legend
from labkit.viz.figures.simulated.run_view import (
    CPU,
    RunView,
    kernel_look,
    letter,
    require_room,
    span,
    wordings,
)
from labkit.viz.figures.wording import join_notes

_WIDTH = 548
_FIRST_LANE = Rect(104, 36, 432, 22)
_LANE_PITCH = 47
_FLOOR = 395  # which the blocks reach, unless their strips would be too thick or too thin
_BLOCK_GAP = 7
_CODE_HEIGHT = 430  # at most, with the legend


def streams(runs: Run | Mapping[str, Run], *, title: str = "", at_end: bool = False) -> Figure:
    """Step through what `simulate(program)` returned. Several runs, by name, get a toggle.

    The figure opens where Python first frees a tensor, or with `at_end` on the whole run and its verdict.

    It takes 200 calls, 10 blocks and 4 streams. `viz.streams_chart` draws longer programs.
    """
    given = runs if isinstance(runs, Mapping) and runs else {"": runs}
    named = {name: require_room(run, calls=200, blocks=10, streams=4) for name, run in given.items()}
    every = list(named.values())
    longest = max(run.ms for run in every)
    drawings = {name: _Drawing(run, longest) for name, run in named.items()}
    height = round(max(drawing.bottom for drawing in drawings.values())) + 22
    legend_height = LEGEND_PITCH * max(len(_meanings(drawing)) for drawing in drawings.values())
    code_height = min(
        max(drawing.listing.height for drawing in drawings.values()), _CODE_HEIGHT - legend_height
    )

    def draw(program: str) -> list[Scene]:
        drawing = drawings[program]
        meanings = _meanings(drawing)

        def panels(moment: Moment, lit: Action | None, ink: str) -> dict[str, list[Shape]]:
            code = drawing.listing.shapes(code_height, lit and lit.line, ink)
            shapes = list(drawing.shapes(moment, moment is end))
            marks = {shape.key.split()[0] for shape in shapes}
            key = legend({mark: words for mark, words in meanings.items() if mark in marks}, code_height)
            return {"code": [*code, *key], "streams": shapes}

        *steps, end = moments(drawing)
        frees = (moment for moment in steps if moment.action and moment.action.kind == "free")
        first = end if at_end else next(frees, None)
        scenes = [Scene(m.caption, panels(m, m.action, ACCENT), opening=m is first) for m in steps]
        races = drawing.run.races
        culprit = drawing.launch_of(races[0].second) if races else None
        costs = [
            f"{name} takes {run.ms:.3g} ms and {format_bytes(run.peak('reserved'))}"
            + (" with a race" if run.races else "")
            for name, run in named.items()
            if name != program
        ]
        comparison = f" For comparison, {', and '.join(costs[:2])}." if costs else ""
        return [*scenes, Scene(end.caption + comparison, panels(end, culprit, RED), "end", opening=at_end)]

    return Figure(
        title or "What Python asks for, and when the GPU does it",
        "modelled",
        [Panel("code", listing.WIDTH, code_height + legend_height), Panel("streams", _WIDTH, height)],
        cache(draw),
        {"program": Control(list(named), kind="toggle" if len(named) > 1 else "hidden")},
        join_notes(every[0].timeline.label, "assumes that streams never slow each other down"),
        seconds=2.4,
    )


def _meanings(view: RunView) -> dict[str, str]:
    """The legend: what each mark of this run stands for. A mark is the first word of its shapes' keys."""
    waits = view.calls["wait"] + view.calls["synchronize"]
    waiters = {f"the {a.stream} stream" if a.stream else "the CPU" for a in waits}
    meanings = {"cpu": "the CPU launches a kernel", "launch": "from a launch to the start of its kernel"}
    if waits or view.sets_aside or view.calls["record"]:
        meanings["flag"] = "an event, drawn at the time when it fires"
    if "the compute stream" in waiters:
        meanings["wait"] = "the compute stream waits for that event"
    if others := waiters - {"the compute stream"}:
        who = min(others)[:24] if len(others) == 1 else "another stream, or the CPU,"
        meanings["hold"] = f"{who} waits for that event"
    if view.sets_aside:
        meanings["hatch"] = "freed, but set aside until its event fires"
        meanings["waiting"] = "fired; the allocator will notice when next asked"
    if view.run.races:
        meanings["missing"] = "a wait that is missing"
    if view.run.clashes:
        meanings["race"] = "two kernels use one block out of order"
    return meanings


class _Drawing(RunView):
    """The lanes of one run, and its blocks of memory under them.

    A block has a strip for Python and one for each stream, since they can use it at the same time.
    """

    def __init__(self, run: Run, ms: float) -> None:
        super().__init__(run, _FIRST_LANE, _LANE_PITCH, ms)
        self.listing = listing.Listing(action.line for action in run.actions if action.line)
        self.memory_title = self.lanes.frame.bottom + 24
        room = (_FLOOR + 3 - self.memory_title) / max(len(self.first_rows), 1) - _BLOCK_GAP
        self.strip = max(min(room / len(self.lanes), 26), 3)  # the height of one
        self.bottom = self.memory_title + 11
        blocks = []
        for _ in self.first_rows:
            blocks.append(
                Lanes(self.lanes, _FIRST_LANE.band(self.bottom + 2, self.strip - 1), self.strip, ms)
            )
            self.bottom += self.strip * len(self.lanes) + _BLOCK_GAP
        self.strips = [blocks[block] for block in self.blocks]  # of each tensor's block

    def launch_of(self, use: Use) -> Action:
        """The launch of the kernel on one side of a race."""
        return [action for action in self.calls["launch"] if action.stream == use.stream][use.number - 1]

    def shapes(self, moment: Moment, last: bool) -> Shapes:
        actions = self.run.actions[: moment.done]
        if not last:
            yield from self._playhead(moment.now)  # behind the kernels, so that it strikes out no label
        titles = ["The CPU queues kernels, and the GPU's streams run them", "The CPU and the GPU's streams"]
        yield from panel_title(titles, room=_WIDTH)
        yield from self.backdrop(self.bottom)
        for name, lane in self.lanes.items():
            names = CPU if name == CPU else [f"{name} stream", name, f"{name[:6]}…"]
            yield label_left(f"lane name {name}", lane, names)
        for index, action in enumerate(actions):
            if action.kind == "launch":
                ends = self.lanes.link(CPU, action.at, action.stream, action.start, reach=0)
                if action is moment.action:
                    yield line(f"launch {index}", ends, stroke=ACCENT, weight=2)
                else:
                    yield guide(f"launch {index}", ends, opacity=0.55)
        yield from self.cpu(moment.now)
        for index, action in enumerate(actions):
            if action.kind == "launch":
                yield self.kernel(index, action, moment.now)
                yield from self._uses(index, action, moment.now)
            elif action.kind == "empty":
                yield from self._tensor(action.row, moment.now, actions[-1].tick)
        for index, action in enumerate(actions):
            yield from self._event(index, action, ACCENT if action is moment.action else INK)
        yield from self._clashes(moment.now)
        if last and self.run.races:
            first, second, _ = race = self.run.races[0]
            ends = self.lanes.link(first.stream, first.stop, second.stream, second.start)
            yield arrow("missing 0", ends, stroke=RED, dash=True, weight=2, data=race)
        if moment.action and moment.action.kind == "empty" and self.strip >= 9:
            yield from self._checks(moment.action, actions)
        reserved = self.timeline.reserved
        nbytes = reserved[actions[-1].tick] if actions and reserved is not None else 0
        words = [f"{name}: {format_bytes(nbytes)} reserved" for name in ("Who is using each block", "Blocks")]
        yield heading("memory", 0, self.memory_title, words, room=_WIDTH, halo=True)

    def _playhead(self, now: float) -> Shapes:
        x = self.lanes.x(now)
        y = _FIRST_LANE.y - 10
        yield line("playhead", vertical(x, y, self.memory_title - 10), stroke=ACCENT, weight=2, data=now)
        yield line(
            "playhead below", vertical(x, self.memory_title + 10, self.bottom), stroke=ACCENT, weight=2
        )
        yield dot("now", x, y, 4, fill=ACCENT)
        words = ["now; faded kernels are still queued", "now"]
        yield small("queued", x + 9, y, words, color=ACCENT, room=max(_WIDTH - x - 9, 1))

    def _tensor(self, row: int, now: float, tick: int) -> Shapes:
        """Up to `now`, the time for which Python holds a tensor, and for which its block then waits."""
        timeline = self.timeline
        strips = self.strips[row]
        if row in self.first_rows:
            yield from self._block(row)
        made, freed, reusable = (
            self.time(ticks[row]) if ticks[row] <= tick else now
            for ticks in (timeline.allocated, timeline.freed, timeline.reusable)
        )
        name = self.names[row]
        yield span(
            f"held {row}",
            strips,
            CPU,
            made,
            freed,
            wordings(name),
            fill=color(row),
            tip=f"Python holds {name}",
        )
        if timeline.freed[row] <= tick and timeline.reusable[row] > timeline.freed[row]:
            yield from self.waiting(strips, CPU, row, freed, reusable)

    def _block(self, row: int) -> Shapes:
        block = letter(self.blocks[row])
        place = self.strips[row].frame.between(0, _FIRST_LANE.right).inset(0, -2)
        tip = f"block {block}, {format_bytes(self.run.places[row].size)}"
        yield backdrop(f"block {block}", *place, tip=tip, data=row)
        yield heading(f"letter {block}", 4, place.mid_y, block)
        if self.strip >= 11:
            for name, strip in self.strips[row].items():
                words = ["Python holds", "Python"] if name == CPU else [f"{name} uses", name]
                yield label_left(f"user {block} {name}", strip, words, edge=18, size=10)

    def _uses(self, index: int, action: Action, now: float) -> Shapes:
        for row in dict.fromkeys(action.writes + action.reads):
            verb = "writes" if row in action.writes else "reads"
            name = self.names[row]
            words = [f"{verb} {name}", f"{verb} {name.split()[-1]}" if name.strip() else verb, verb]
            look = kernel_look(action, now, row) | {"tip": f"{action.name} {words[0]}", "size": 10}
            yield span(
                f"use {index} {row}",
                self.strips[row],
                action.stream,
                action.start,
                action.stop,
                words,
                **look,
            )

    def _event(self, index: int, action: Action, ink: str) -> Shapes:
        """A flag for the event that a call records or waits for, and an arrow from it to whoever waits."""
        x = self.lanes.x(action.stop)
        if action.kind == "free" and action.stop:
            strip = self.strips[action.row][CPU]
            yield from flag(index, x, strip.bottom + 1, strip.y, ink)
        waits = action.kind in ("wait", "synchronize") and action.name in self.lanes
        if waits or action.kind == "record":
            stream = action.name if waits else action.stream
            lane = self.lanes[stream]
            if stream == self.streams[-1]:  # these hang down, clear of the arrows that arrive from above
                yield from flag(index, x, lane.y, lane.bottom + 10, ink)
            else:
                yield from flag(index, x, lane.bottom, lane.y - 11, ink)
        if waits and action.stream != action.name:
            # The arrow ends where the CPU goes on, or where the waiting stream's next kernel starts.
            later = (
                a.start for a in self.run.actions[index:] if (a.kind, a.stream) == ("launch", action.stream)
            )
            end = action.at if action.kind == "synchronize" else next(later, max(action.start, action.stop))
            ends = self.lanes.link(action.name, action.stop, action.stream or CPU, end)
            if action.stream == "compute":
                yield arrow(f"wait {index}", ends, stroke=ink, data=action)
            else:  # bent, or it would lie on the arrow that goes down
                yield arrow(
                    f"hold {index}",
                    ends,
                    stroke=PURPLE,
                    weight=2,
                    bend=-8 if action.stream else 9,
                    data=action,
                )

    def _clashes(self, now: float) -> Shapes:
        """Mark each block in which two kernels have clashed so far, with a badge or else a red frame."""
        roomy = self.strip > 20
        for index, clash in enumerate(self.run.clashes):
            start, stop = overlap(clash)
            if start >= now:
                continue
            times = start, min(stop, now)
            blocks = {}
            for use in (clash.first, clash.second):
                launch = self.launch_of(use)
                for row in launch.reads + launch.writes:
                    if self.names[row] == use.tensor:
                        blocks[self.blocks[row]] = self.strips[row]
            for block, strips in blocks.items():
                top = strips.span(self.streams[0], *times)
                place = top.band(top.y - 1, self.strip * len(self.streams) + 1)
                yield bar(
                    f"race {index} {block}",
                    *place,
                    stroke=None if roomy else RED,
                    weight=2,
                    tip=str(clash),
                    data=times,
                )
                if roomy:
                    badge = place.band(place.mid_y - 5, 10)
                    yield bar(f"clash {index} {block}", *badge, ["race", "!"], fill=RACE, round=0, size=10)

    def _checks(self, request: Action, actions: list[Action]) -> Shapes:
        """When Python asks for memory, say beside each block whether the allocator can use it."""
        flags = {self.blocks[action.row]: action.stop for action in actions if action.kind == "free"}
        found = {self.blocks[request.row]: ("+ new block", "")} | block_states(self, request)
        for block, (words, _) in found.items():
            x = min(self.lanes.x(max(request.at, flags.get(block, 0))) + 14, _WIDTH - 24)
            y = self.strips[self.first_rows[block]][CPU].mid_y
            ink = ACCENT if block == self.blocks[request.row] else INK
            yield small(
                f"check {block}",
                x,
                y,
                [words, words[0]],
                room=_WIDTH - x,
                color=ink,
                bold=True,
                halo=True,
                data=words,
            )
