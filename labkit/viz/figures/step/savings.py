"""Making a step fit: one change after another, with what each takes out of the peak and what it leaves."""

from collections.abc import Mapping

from labkit.common import fields
from labkit.errors import InputError
from labkit.timeline import Timeline
from labkit.units import format_bytes as size
from labkit.viz.charts.style import COLORS, spoken
from labkit.viz.figures.layout import Lanes, Rect, label_above
from labkit.viz.figures.peaks import peak_of
from labkit.viz.figures.player import Figure, Panel, Scene
from labkit.viz.figures.shapes import Shapes, bar, line, small
from labkit.viz.figures.step.curve import Plot, category_band

MAX_STEPS = 6
_PHASES = {"forward": 26, "backward": 40, "update": 16}  # the points of the curve in each
_PANELS = [Panel("peaks", 430, 316), Panel("step", 430, 316)]
_FIRST_BAR = Rect(0, 46, 426, 26)
_BARS_HEIGHT = 276
_CURVE = Rect(0, 34, 386, 256)


def savings(steps: Mapping[str, Timeline], capacity: int) -> Figure:
    """Draw a scene for each named timeline, with its peak as a bar and its step as a curve.

    `capacity` is the card's memory, in bytes.

    It takes up to six timelines of one origin, and counts only tensors.
    """
    timelines = list(steps.values()) if isinstance(steps, Mapping) else []
    if not 0 < len(timelines) <= MAX_STEPS or not all(isinstance(t, Timeline) for t in timelines):
        raise InputError(f'Give 1 to {MAX_STEPS} timelines by name, such as {{"as it is": timeline}}.')
    if len(origins := sorted({timeline.origin for timeline in timelines})) > 1:
        raise InputError(f"These timelines are {' and '.join(origins)}. Give timelines of one origin.")
    capacity = int(fields.real("capacity", capacity, 1, 2**60))
    pitch = _BARS_HEIGHT / max(len(steps), 4)
    lanes = Lanes(range(len(steps)), _FIRST_BAR, pitch, max(capacity, *map(peak_of, timelines)))
    edge = lanes.x(capacity)
    side = "end" if edge > _FIRST_BAR.mid_x else "start"
    bars = [small("card name", edge, 12, f"the card: {size(capacity)}", anchor=side)]
    scenes = []
    before = None
    for index, (name, timeline) in enumerate(steps.items()):
        bars = [*bars, *_bar(lanes, index, name, timeline, edge)]
        panels = {"peaks": bars, "step": list(_curve(timeline, capacity))}
        scenes.append(Scene(_caption(name, timeline, before, capacity), panels))
        before = timeline
    subtitle = (
        f"{timelines[0].label}. Only tensors are drawn, and a real run needs room for CUDA and the "
        "allocator's gaps as well"
    )
    return Figure(
        "Each saving uncovers the next thing in the way", origins[0], _PANELS, lambda: scenes, {}, subtitle
    )


def _at_peak(timeline: Timeline) -> dict[str, int]:
    return {category: usage.at_peak for category, usage in timeline.categories.items()}


def _bar(lanes: Lanes, index: int, name: str, timeline: Timeline, edge: float) -> Shapes:
    """One peak, divided among its categories. A name is left out where the card's `edge` would cross it."""
    lane = lanes[index]
    yield label_above(
        f"change {index}", lane, f"{name}: {size(peak_of(timeline))}", anchor="start", size=12, bold=True
    )
    for category, nbytes, place in lane.stack(_at_peak(timeline), lanes.x.most):
        if nbytes:
            words = spoken(category)
            label = words if abs(place.mid_x - edge) > 5 * len(words) else ""
            tip = f"{words}: {size(nbytes)}"
            yield bar(
                f"part {index} {category}",
                *place,
                label,
                fill=COLORS[category],
                round=0,
                tip=tip,
                data=nbytes,
            )
    yield line(f"card {index}", lane.inset(0, -4).down(edge), dash=True, weight=2)


def _curve(timeline: Timeline, capacity: int) -> Shapes:
    plot = Plot(_CURVE, 1.12 * max(peak_of(timeline), capacity))
    bands = [category_band(timeline, name) for name, usage in timeline.categories.items() if usage.most]
    *curve, peak_size = plot.step(timeline, bands, _PHASES)
    yield from curve
    yield line("card", _CURVE.across(plot.y(capacity)), dash=True, weight=2)
    yield peak_size  # over the card's line, which would strike it out


def _caption(name: str, now: Timeline, before: Timeline | None, capacity: int) -> str:
    held = _at_peak(now)
    words = f"{name}. "
    if before is not None:
        fall = {category: nbytes - held[category] for category, nbytes in _at_peak(before).items()}
        most = max(fall, key=fall.__getitem__)
        if fall[most] > 0:
            words += f"The largest saving at the peak is {size(fall[most])} of {spoken(most)}. "
    largest = max(held, key=held.__getitem__)
    room = capacity - peak_of(now)
    verb = "is" if before is None else "is now"
    verdict = f"{size(room)} of the card is spare" if room >= 0 else f"the peak is {size(-room)} too high"
    return f"{words}The largest part {verb} {size(held[largest])} of {spoken(largest)}, and {verdict}."
