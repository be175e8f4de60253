"""The widget that draws frames in a notebook, and the box that puts controls above it.

An output holds a live widget, a PNG and a line of text. LABKIT_PICTURE_SCALE=0 leaves the PNG out, which
saves about 0.3 seconds a chart. When JupyterLab saves, saving.js puts the last picture in the widget's place,
whether or not the notebook is trusted. It replaces other libraries' widgets only in a lab, or where they hold
one of ours. Other editors, and real-time collaboration, save by other routes.

While the kernel works, the old chart fades. If the kernel is interrupted or gone, a chart that does not match
the controls is hidden. Where JupyterLab runs callbacks on another thread, as 4.6 can, an interrupt does not
reach them.
"""

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypedDict

import anywidget
import ipywidgets
import traitlets

from labkit.common import web
from labkit.viz.charts.marks import Spec
from labkit.viz.widgets import assets, precomputed
from labkit.viz.widgets.frames import Frame, describe_error, encode, small_png

PICTURE_SCALE = "LABKIT_PICTURE_SCALE"  # of the PNG that each output carries; 0 leaves it out
SCALE = 1.5  # sharp enough on a dense screen
STATIC_SITE = "LABKIT_STATIC_SITE"  # while the site is built, how many widgets the lab precomputes
SITE_FRAMES = 300


class Message(TypedDict, total=False):
    """What the browser sends. Each message has one of these keys."""

    pictures: bool  # the viewer cannot load, so every frame needs a PNG
    click: dict[str, object]  # the row of the mark that was clicked
    zoom: list[float] | None  # a range of x to draw, or None for all of it
    pick: list[float]  # the range of x under a click


@cache
def _send_viewer() -> anywidget.AnyWidget:
    """Send Vega's megabyte to the browser once. A request for it would wait until Run All had finished."""

    class Runtime(anywidget.AnyWidget):
        # Saving is hooked before any output is drawn.
        _esm = (
            f"if (!globalThis.labkitViewer) {{\n{assets.viewer_script('viz/widgets/saving.js')}\n}}\n"
            "export default { initialize: ({ model }) => labkitViewer.saveWithPictures(model) };"
        )

    return Runtime()


class View(anywidget.AnyWidget):
    """Draws a frame, given as JSON text, which is far quicker to send than nested lists."""

    _esm = web.source("viz/widgets/widget.js")
    _css = assets.VIEWER_STYLE
    frame = traitlets.Unicode().tag(sync=True)
    # The settings that the frame shows, and whether a new frame is being drawn.
    state = traitlets.Dict().tag(sync=True)
    # A PNG in base64, for front ends that isolate each output, where the viewer cannot load.
    picture = traitlets.Unicode().tag(sync=True)
    owner = traitlets.Unicode().tag(sync=True)  # the id by which a notebook's output names the Display


class Display(ipywidgets.VBox):
    """Controls above a View, which shows whatever `draw()` returns."""

    # The controls that have an `index`. The chart is stale whenever one is not where the frame has it.
    selectors: Sequence[ipywidgets.Widget] = ()
    error: BaseException | None = None  # that the last drawing raised
    _needs_pictures = False

    def __init__(self, draw: Callable[[], object], controls: Sequence[ipywidgets.Widget] = ()) -> None:
        _send_viewer()
        self._draw = draw
        self.frame = Frame.of(draw())
        self.view = View(frame=encode(self.frame_json()), state=self._state())
        self.view.on_msg(self._answer)
        bar = [ipywidgets.Box(controls, _dom_classes=["labkit-controls"])] if controls else []
        super().__init__([*bar, self.view], _dom_classes=["labkit-display"])
        self.view.owner = self.model_id

    def frame_json(self) -> Spec:
        """What is sent to the browser."""
        return self.frame.to_json()

    def describe_settings(self) -> str:
        """Where the controls stand, in words that go under a saved picture."""
        return ""

    def figure(self, max_frames: int, widgets: int) -> str:
        """The widget for a page with no kernel."""
        return precomputed.figure(self.frame)

    def receive(self, message: Message) -> None:
        """Answer a click or a drag in the browser."""

    def redraw(self, _change: object = None) -> None:
        """Draw again. Jupyter shows nothing when a callback raises, so the error goes in the widget."""
        state = self._state()
        self.view.state = {**self.view.state, "busy": True}
        self.error = None
        try:
            self.frame = Frame.of(self._draw())
            frame = encode(self.frame_json())
            picture = self._picture() if self._needs_pictures else ""
        except (Exception, KeyboardInterrupt) as error:
            self.error = error
            frame = encode({"error": describe_error(error)})
            picture = ""
        with self.view.hold_sync():
            self.view.frame = frame
            self.view.picture = picture
            self.view.state = {**state, "redrawn": True}

    def _state(self) -> dict[str, object]:
        indices = {selector.model_id: selector.index for selector in self.selectors}
        return {"indices": indices, "settings": self.describe_settings()}

    def _picture(self) -> str:
        scale = float(os.environ.get(PICTURE_SCALE) or SCALE)
        try:
            return small_png(self.frame.to_png(scale)) if scale else ""
        except ValueError:  # vl-convert refuses some charts, such as those that fetch data
            return ""

    def _answer(self, _view: View, message: Message, _buffers: object) -> None:
        if "pictures" in message:
            self._needs_pictures = True
            self.view.picture = self.view.picture or self._picture()
        else:
            self.receive(message)

    def __repr__(self) -> str:
        return repr(self.frame)

    def _repr_mimebundle_(self, **kwargs: object) -> dict[str, object]:
        if widgets := os.environ.get(STATIC_SITE):
            return {"text/html": self.figure(SITE_FRAMES, int(widgets)), "text/plain": repr(self)}
        bundle = {**super()._repr_mimebundle_(**kwargs), "text/plain": repr(self)}
        if picture := self._picture():
            bundle["image/png"] = self.view.picture = picture
        return bundle
