"""Self-contained HTML pages, which need no network and no kernel."""

from labkit.common import web
from labkit.viz.widgets import assets, precomputed
from labkit.viz.widgets.controls import Interactive
from labkit.viz.widgets.display import Display
from labkit.viz.widgets.frames import Frame

MAX_FRAMES = 400


def page(*parts: object, title: str = "labkit") -> str:
    """An HTML page of `parts` in order: timelines, charts, frames, widgets, and strings as plain text.

    It precomputes every combination of a widget's controls, up to 400 (300 on the site) and 3.8 MB between
    its widgets. Past that it offers fewer options, and says so. `Control(options, page=[...])` chooses which,
    for a text that asks the reader to try particular ones.
    """
    widgets = sum(isinstance(part, Interactive) for part in parts)

    def figure(part: object) -> str:
        if callable(html := getattr(part, "html", None)):  # a stepped figure brings its own player
            return html()
        if isinstance(part, Display):
            return part.figure(MAX_FRAMES, widgets)
        return precomputed.figure(Frame.of(part))

    code = script().replace("</script", "<\\/script")
    style = web.source("viz/widgets/page.css", "viz/widgets/controls.css")
    head = f"<style>{assets.VIEWER_STYLE}{style}</style>"
    return web.render(
        "viz/widgets/page.html", title=title, head=head, parts=parts, figure=figure, script=code
    )


def script() -> str:
    """The JavaScript that draws every figure above it."""
    return f'"use strict";{assets.viewer_script("viz/widgets/page.js")}'
