"""Pure functions from timelines to Altair charts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import altair as alt
from altair.utils.schemapi import debug_mode

from labkit.errors import InputError, suggest
from labkit.timeline import Timeline
from labkit.units import format_bytes
from labkit.viz.charts import marks
from labkit.viz.charts.layers import CAPACITY_DASH, TimelinePlot
from labkit.viz.charts.style import DESCRIPTION, HEIGHT, WIDTH, spoken, unit_for

Runs = Mapping[str, Timeline] | Sequence[Timeline]
_HEADROOM = 1.12
_COMPARED_HEADROOM = 1.2
_COMPARED_HEIGHT = 150
_BAR_HEIGHT = 32
_BAR_LABEL = 1 / 8  # of the x axis, about


@debug_mode(False)
def timeline_chart(
    timeline: Timeline,
    *,
    title: str | None = None,
    subtitle: str | None = None,
    x: str | None = None,
    x_max: float | None = None,
    y_max: float | None = None,
    capacity: float | None = None,
    baseline: Timeline | None = None,
    reserved: bool = True,
    stripes: bool = False,
    lanes: str | None = None,
    window: tuple[int, int] | None = None,
    cursor: int | None = None,
    width: int = WIDTH,
    height: int = HEIGHT,
) -> alt.LayerChart | alt.VConcatChart:
    """Memory over a run, stacked by category, with its phases and its true peak.

    `x` is "events" or "seconds", and `x_max` is in that unit. `y_max` and `capacity` are in bytes.
    `baseline` is outlined. `stripes` draws single allocations. `lanes` puts `timeline.work` "above" or
    "below". `window` zooms to a range of ticks, and `cursor` marks one. The subtitle always gives the origin.

    `title` and `subtitle` replace the finding and the label. `x="seconds"` needs a timeline with a clock. By
    events, a baseline is stretched so that its phases line up. There are up to 600 stripes, the most visible
    first, with the oldest lowest. Lanes' boxes whose names share a first word share a colour. `width` and
    `height` are pixels, and a chart shrinks to fit its window.

    Zooming and listing need no kernel, because the chart carries a summary. That has every event of a
    timeline with up to 10,000. Of a longer one it has the highest and lowest instants in each of 1,100, 200
    or 20 bins, and the names of the holders that allocate most. Stripes and the reserved line gain no detail
    on zooming. Layers count as one holder, such as `blocks.*.mlp`.
    """
    runs = [timeline] if baseline is None else [timeline, baseline]
    for run in runs:
        if not isinstance(run, Timeline):
            raise InputError(f"Cannot draw a {type(run).__name__}. Give a Timeline, such as run.timeline.")
    timed = _is_timed(x, lanes, runs)
    whole = (timeline.start, timeline.ticks)
    start, stop = window or whole
    if not 0 <= start < stop <= timeline.ticks:
        raise InputError(f"window={window} must be a range of ticks between 0 and {timeline.ticks}.")
    if timed and x_max is None and baseline is not None and window is None:
        x_max = _longest(runs, timed)
    if timed and x_max:
        x_max *= 1e3
    top = y_max or _HEADROOM * max(_highest(timeline, reserved), _peak(runs[-1]), capacity or 0, 1)
    plot = TimelinePlot(timeline, start, stop, timed, top, width, x_max)

    layers = [plot.stripes() if stripes else plot.stack()]
    layers += plot.lines(reserved, capacity, baseline) + plot.phases() + plot.peak()
    if cursor is not None:
        layers.append(plot.cursor(cursor))
    chart: alt.LayerChart | alt.VConcatChart
    chart = alt.LayerChart(layer=[*layers, plot.summary()], width=width, height=height)
    if lanes and timeline.work:
        panels = [plot.lanes(), chart] if lanes == "above" else [chart, plot.lanes()]
        resolve = {"scale": {"x": "shared", "color": "independent"}, "legend": {"color": "independent"}}
        chart = alt.VConcatChart(vconcat=panels, spacing=8, resolve=resolve)

    notes = [timeline.label if subtitle is None else subtitle, timeline.origin]
    if (start, stop) != whole:
        notes.append(f"zoomed to events {start - timeline.start:,} to {stop - timeline.start:,}")
    chart.title = _heading(title or _finding(timeline), *notes)
    chart.description = DESCRIPTION + _finding(timeline)
    return chart


@debug_mode(False)
def compare(runs: Runs, *, title: str | None = None, subtitle: str = "", **options: Any) -> alt.VConcatChart:
    """Timelines one above another on shared axes. `options` are those of `timeline_chart`."""
    named = _named(runs)
    timed = _is_timed(options.get("x"), options.get("lanes"), named.values())
    highest = max(_highest(run, options.get("reserved", True)) for run in named.values())
    shared: marks.Spec = {
        "y_max": max(highest, options.get("capacity") or 0, 1) * _COMPARED_HEADROOM,
        "x_max": _longest(named.values(), timed),
        "height": _COMPARED_HEIGHT,
    }
    panels = []
    for name, run in named.items():
        panel = timeline_chart(run, **shared | options)
        finding = _finding(run)
        panel.title = {"text": f"{name}: {finding[0].lower()}{finding[1:]}", "fontSize": 12, "offset": 6}
        panel.description = alt.Undefined
        panels.append(panel)
    areas = [panel.layer[0].encoding for panel in panels if isinstance(panel, alt.LayerChart)]
    one_legend = marks.category_fill(name for area in areas for name in area.fill["scale"]["domain"])
    for area in areas:
        area.fill = one_legend
    heading = _comparison_heading(named, title, subtitle)
    return alt.VConcatChart(vconcat=panels, title=heading, spacing=14, description=DESCRIPTION)


@debug_mode(False)
def peak_bars(
    runs: Runs,
    *,
    title: str | None = None,
    subtitle: str = "",
    capacity: float | None = None,
    x_max: float | None = None,
    width: int = 560,
) -> alt.LayerChart:
    """A bar for each timeline: what it holds at its peak, by category. `capacity` and `x_max` are bytes."""
    named = _named(runs)
    right = x_max or max(*map(_peak, named.values()), capacity or 0, 1) * _HEADROOM
    unit_name, unit = unit_for(right)
    parts: list[marks.Spec] = []
    totals = []
    for name, run in named.items():
        left: float = 0
        for category, usage in run.categories.items():
            if size := usage.at_peak:
                ends = {"x": left / unit, "end": (left + size) / unit}
                parts.append({"run": name, "category": spoken(category), "size": format_bytes(size), **ends})
                left += size
        if capacity and left < capacity < left + right * _BAR_LABEL:  # the rule would strike the label out
            left = capacity
        totals.append({"run": name, "x": min(left, right) / unit, "text": format_bytes(_peak(run))})

    x = marks.from_zero("x", right / unit, title=f"{unit_name} per rank at the peak", tickCount=8)
    y = marks.bars("run", named, 0.25)
    fill = marks.category_fill((part["category"] for part in parts), columns=4)
    layers = [
        marks.boxes(parts, {"clip": True}, x=x, y=y, fill=fill, tooltip=marks.tooltip("category", "size")),
        marks.texts(totals, {"align": "left", "dx": 5, "fontWeight": "bold"}, x=x, y=y),
    ]
    if capacity is not None and capacity <= right:
        card = [{"x": capacity / unit, "text": f"capacity, {format_bytes(capacity)}"}]
        layers.append(
            marks.layer(card, {"type": "rule", "strokeDash": CAPACITY_DASH, "strokeWidth": 1.3}, x=x)
        )
        layers.append(marks.texts(card, {"y": -9}, x=x))
    return alt.LayerChart(
        layer=layers,
        width=width,
        height=_BAR_HEIGHT * len(named),
        title=_comparison_heading(named, title, subtitle),
        description=DESCRIPTION + "; ".join(f"{total['run']}: {total['text']}" for total in totals),
    )


def _named(runs: Runs) -> dict[str, Timeline]:
    timelines = (
        list(runs.values() if isinstance(runs, Mapping) else runs) if isinstance(runs, Iterable) else []
    )
    if not timelines or not all(isinstance(timeline, Timeline) for timeline in timelines):
        raise InputError("Give timelines by name, such as {'before': run.timeline, 'after': other.timeline}.")
    if isinstance(runs, Mapping):
        return {str(name): timeline for name, timeline in runs.items()}
    return {f"{number}. {timeline.label or 'run'}": timeline for number, timeline in enumerate(timelines, 1)}


def _is_timed(x: str | None, lanes: str | None, timelines: Iterable[Timeline]) -> bool:
    """Check the options for the x axis, and return whether it shows time."""
    if x not in (None, "events", "seconds"):
        raise InputError(f"x={x!r} is not an axis. {suggest(x, ['events', 'seconds'])}")
    if lanes not in (None, "above", "below"):
        raise InputError(f"lanes={lanes!r} is not a place. {suggest(lanes, ['above', 'below'])}")
    if lanes and x == "events":
        raise InputError("Lanes are timed in seconds. Leave out x='events', or leave out lanes.")
    timed = x == "seconds" or bool(lanes)
    if timed and any(timeline.seconds is None for timeline in timelines):
        raise InputError("This timeline has no clock. Leave out x='seconds' and lanes to draw it by events.")
    return timed


def _peak(timeline: Timeline) -> int:
    """The peak, or what is held at the end if the timeline has no history."""
    return int(timeline.total[timeline.peak_tick])


def _highest(timeline: Timeline, reserved: bool) -> int:
    """The most bytes that a timeline's chart draws."""
    if reserved and timeline.reserved is not None:
        return max(_peak(timeline), int(timeline.reserved[timeline.start :].max()))
    return _peak(timeline)


def _longest(timelines: Iterable[Timeline], timed: bool) -> float:
    """The length of the longest timeline, in seconds or in events."""
    return max(
        float(run.seconds[-1] - run.seconds[run.start])
        if timed and run.seconds is not None
        else run.ticks - run.start
        for run in timelines
    )


def _finding(timeline: Timeline) -> str:
    """The peak, its phase and its largest category, in a sentence."""
    if not (total := _peak(timeline)):
        return "No memory held"
    name, usage = max(timeline.categories.items(), key=lambda item: item[1].at_peak)
    phase = f" in {timeline.peak_phase}" if timeline.peak_phase else ""
    size = f"Peak {format_bytes(total)}{phase}" if timeline.has_history else f"{format_bytes(total)} held"
    return f"{size}, {usage.at_peak / total:.0%} of it {spoken(name)}"


def _heading(title: str, *notes: str) -> dict[str, str]:
    return {"text": title, "subtitle": " · ".join(dict.fromkeys(filter(None, notes)))}


def _comparison_heading(runs: Mapping[str, Timeline], title: str | None, subtitle: str) -> dict[str, str]:
    """By default, the title compares the highest peak with the lowest."""
    peaks = {name: _peak(run) for name, run in runs.items()}
    low = min(peaks, key=peaks.__getitem__)
    high = max(peaks, key=peaks.__getitem__)
    contrast = (
        f"The peak goes from {format_bytes(peaks[high])} ({high}) to {format_bytes(peaks[low])} ({low})"
    )
    if peaks[low] == peaks[high]:
        contrast = f"The peak is {format_bytes(peaks[low])} in every run"
    return _heading(title or contrast, subtitle, *(run.origin for run in runs.values()))
