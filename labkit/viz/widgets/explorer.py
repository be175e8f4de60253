"""How a Timeline shows itself: a chart whose zooms and clicks the kernel answers from the whole timeline."""

from typing import Any

import ipywidgets
import numpy as np

from labkit.analysis.report.explorer.summary import summarize
from labkit.common.thinning import bin_peaks
from labkit.timeline import Timeline
from labkit.units import format_bytes
from labkit.viz.charts.marks import Spec
from labkit.viz.charts.timelines import timeline_chart
from labkit.viz.widgets.display import Display, Message
from labkit.viz.widgets.frames import Frame

_SNUG = {"width": "auto"}


class Explorer(Display):
    """A timeline's chart. `options` are those of `timeline_chart`, and gestures change them."""

    def __init__(self, timeline: Timeline, stripes: bool = False, **options: Any) -> None:
        self.timeline = timeline
        self.options: Spec = {"window": None, "cursor": None, **options}
        self.stripes = ipywidgets.ToggleButton(bool(stripes), description="Stripes", layout=_SNUG)
        self.at_peak = ipywidgets.Button(description="List the peak", layout=_SNUG)
        reset = ipywidgets.Button(description="Reset", layout=_SNUG)
        self.stripes.observe(self.redraw, "value")
        self.at_peak.on_click(lambda _: self._change(cursor=timeline.peak_tick))
        reset.on_click(lambda _: self._change(window=None, cursor=None))
        super().__init__(self._frame, [ipywidgets.HBox([self.stripes, self.at_peak, reset])])

    def _frame(self) -> Frame:
        timeline = self.timeline
        options = {**self.options, "x_max": None} if self.options["window"] else self.options
        chart = timeline_chart(timeline, stripes=self.stripes.value, **options)
        if (tick := self.options["cursor"]) is None:
            return Frame(chart)
        phase = f", in {name}" if (name := timeline.phase_at(tick)) else ""
        size = format_bytes(int(timeline.total[tick]))
        return Frame(chart, text=f"Alive at event {tick - timeline.start:,}{phase}: {size}")

    def frame_json(self) -> Spec:
        """The frame asks for gestures, and has a summary of the cursor's instant that names every holder."""
        tick = self.options["cursor"]
        alive = None if tick is None else summarize(self.timeline, np.array([tick]), max_holders=None)
        return {**self.frame.to_json(), "gestures": True, "alive": alive}

    def receive(self, message: Message) -> None:
        if "pick" in message:
            # A pixel can cover many events. The highest of them is the one that the reader saw.
            [tick] = bin_peaks(self.timeline.total, *self._ticks(message["pick"]), 1)
            self._change(cursor=tick)
        elif places := message.get("zoom"):
            self._change(window=self._ticks(places))
        elif "zoom" in message:
            self._change(window=None, cursor=None)

    def _change(self, **options: object) -> None:
        self.options |= options
        self.redraw()

    def _ticks(self, places: list[float]) -> tuple[int, int]:
        """The range of ticks between two places on the x axis."""
        timeline = self.timeline
        ticks = np.floor(places) + timeline.start
        if timeline.seconds is not None and (self.options.get("x") == "seconds" or self.options.get("lanes")):
            seconds = np.divide(places, 1e3) + timeline.seconds[timeline.start]
            ticks = np.searchsorted(timeline.seconds, seconds, "right") - 1
        first, last = np.clip(ticks, timeline.start, timeline.ticks - 1)
        return int(first), int(last) + 1


def show(content: object, **options: Any) -> Display:
    """Draw a Timeline, an Altair chart or a Frame, offline. `options` are those of `timeline_chart`.

    While its kernel runs, a Timeline draws each zoom afresh, and so reaches every event, stripe and name.
    Wrap any Altair chart of your own in this, since Altair's renderer needs the network. Give it a title that
    states a finding, and a subtitle with its origin.
    """
    if isinstance(content, Timeline):
        return Explorer(content, **options)
    if options:
        raise TypeError(f"show() takes {', '.join(options)} only with a Timeline.")
    return Display(lambda: content)
