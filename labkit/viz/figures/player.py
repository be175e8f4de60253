"""A figure: panels, controls, and a function that gives the scenes for each setting of the controls.

A row holds 900 pixels of panels, with 16 between them. In a narrower window a panel squeezes down to its
`least` width, which fits a phone, and then the panels stack. A figure must be at most 640 pixels tall on a
laptop, which leaves about 450 for the panels. Equal shapes are stored once, and all is compressed. Keep it
under about 300 kB.

Every combination of the controls is computed beforehand, up to 4,096. When one moves, the player shows the
new setting's opening scene. Once the reader has stepped, it stays on the scene with the same key, or else the
same number. The browser remembers the controls. Nothing plays by itself, shapes jump if the system asks for
reduced motion, and keys that the player does not use go to the notebook.

A figure that one lab needs goes in that lab's support file. Any other goes in its subject's folder here, and
is exported from `__init__.py`.
"""

import base64
import gzip
import itertools
import json
import math
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import vl_convert

from labkit.common import fields, web
from labkit.common.files import PathLike, write_atomically
from labkit.errors import InputError
from labkit.timeline import ORIGINS
from labkit.viz.control import Control
from labkit.viz.figures import still
from labkit.viz.figures.packing import Packer
from labkit.viz.figures.shapes import Shape, strong, text
from labkit.viz.figures.still import escape
from labkit.viz.figures.wording import join_notes
from labkit.viz.widgets import assets
from labkit.viz.widgets.frames import small_png

MAX_SETTINGS = 4096
WIDTH = 900  # pixels, for a row of panels in a laptop's window
GAP = 16  # between two panels
HALF = (WIDTH - GAP) // 2  # for each of two panels
PHONE = 330  # for a panel on a phone
# In a picture of one scene:
_MARGIN = 10
_PANELS_TOP = 48.0
_LEAST_WIDTH = 560.0  # leaves room for the title
_CAPTION_LETTER = 6.8
_CAPTION_LINE = 19


@dataclass(frozen=True)
class Panel:
    """A drawing area. Panels sit side by side, squeeze down to `least` pixels, and then stack."""

    name: str
    width: float
    height: float
    least: float = PHONE
    drag: bool = False  # dragging here chooses the nearest shape that `sets` something


@dataclass(frozen=True)
class Scene:
    """One step: what happens and why, and each panel's shapes from back to front."""

    caption: str
    panels: Mapping[str, Sequence[Shape]]
    key: str = ""  # when a control moves, the player stays on the scene with the same key
    opening: bool = False  # the most telling scene, on which the figure opens

    def __getitem__(self, key: str) -> Shape:
        return {shape.key: shape for shape in self.shapes()}[key]

    def shapes(self, prefix: str = "") -> list[Shape]:
        """The shapes, in any panel, whose keys begin with `prefix`."""
        return [shape for shapes in self.panels.values() for shape in shapes if shape.key.startswith(prefix)]


def all_settings(controls: Mapping[str, Control]) -> Iterator[dict[str, object]]:
    """Every combination of the controls' values, unless there are too many to compute beforehand."""
    values = [control.values for control in controls.values()]
    if (count := math.prod(map(len, values))) > MAX_SETTINGS:
        raise InputError(f"The controls have {count:,} settings. Offer at most {MAX_SETTINGS:,}.")
    return (dict(zip(controls, chosen, strict=True)) for chosen in itertools.product(*values))


@dataclass(frozen=True, repr=False, eq=False)
class Figure:
    """A stepped figure, which shows itself in a notebook. `draw(**setting)` returns a list of scenes."""

    title: str
    origin: str  # one of ORIGINS
    panels: Sequence[Panel]
    draw: Callable[..., Sequence[Scene]]
    controls: Mapping[str, Control] = field(default_factory=dict)
    subtitle: str = ""  # what was run, and what the figure leaves out
    seconds: float = 1.8  # for each scene, while playing

    def __post_init__(self) -> None:
        fields.choice("origin", self.origin, ORIGINS)
        self.settings()  # refuses too many

    def settings(self) -> Iterator[dict[str, object]]:
        return all_settings(self.controls)

    def scenes(self, **setting: object) -> Sequence[Scene]:
        """The scenes at a setting. Controls that are not named stay at their start."""
        return self.draw(**{name: control.first for name, control in self.controls.items()} | setting)

    @cached_property
    def opening(self) -> Scene:
        scenes = self.scenes()
        return scenes[_opening(scenes)]

    @property
    def byline(self) -> str:
        return join_notes(self.subtitle, self.origin)

    def html(self) -> str:
        """A fragment that needs nothing else. Where scripts are removed, its still pictures remain."""
        pictures = ""
        for panel in self.panels:
            shapes = still.draw(self.opening.panels.get(panel.name, ()))
            source = _base64(still.document(shapes, panel.width, panel.height).encode())
            pictures += (
                f'<img alt="{escape(panel.name)}" style="vertical-align: top" '
                f'src="data:image/svg+xml;base64,{source}"> '
            )
        data = json.dumps(self._packed(), separators=(",", ":"), allow_nan=False).encode()
        scenes = f'data-scenes="{_base64(gzip.compress(data, 9, mtime=0))}"'
        style, player = assets.custom_element(Path(__file__), "labkit-player", scenes)
        return (
            f'<div data-figure class="lkf tex2jax_ignore mathjax_ignore">{style}'
            f'<div class="lkf-title"><b>{escape(self.title)}</b></div>'
            f'<div class="lkf-byline"><small>{escape(self.byline)}</small></div>'
            f'<div class="lkf-body"><div>{pictures}</div><div>{escape(self.opening.caption)}</div>'
            "<small><i>This is a still picture. Run the cell to step through the figure.</i></small></div>"
            f"{player}</div>"
        )

    def page(self) -> str:
        """A stand-alone web page."""
        body = f"max-width: {WIDTH}px; margin: 16px auto; padding: 0 16px"
        head = f"<style>html {{ color-scheme: light dark }} body {{ {body} }}</style>"
        return web.render("common/document.html", title=self.title, head=head, body=self.html())

    def save(self, path: PathLike) -> None:
        """Write the figure as a page (.html), or its opening scene as a picture (.svg or .png)."""
        forms = {".html": lambda: self.page().encode(), ".svg": lambda: self.svg().encode(), ".png": self.png}
        if (suffix := Path(path).suffix.lower()) not in forms:
            raise InputError(f"Cannot tell what to write to {path}. End its name in .html, .svg or .png.")
        content = forms[suffix]()
        with write_atomically(path) as file:
            file.write(content)

    def svg(self, scene: Scene | None = None, *, themed: bool = True) -> str:
        """One scene, with the title and the caption."""
        scene = scene or self.opening
        body = ""
        x = bottom = 0.0
        y = _PANELS_TOP
        width = _LEAST_WIDTH
        for panel in self.panels:
            if x and x + panel.width > WIDTH:  # start another row
                x = 0
                y = bottom + GAP / 2
            shapes = still.draw(scene.panels.get(panel.name, ()))
            body += f'<g transform="translate({x + _MARGIN:g} {y:g})">{shapes}</g>'
            bottom = max(bottom, y + panel.height)
            width = max(width, x + panel.width)
            x += panel.width + GAP
        words = [
            strong("", _MARGIN, 16, self.title, size=16),
            text("", _MARGIN, 35, self.byline, opacity=0.75),
        ]
        for line in textwrap.wrap(scene.caption, int(width / _CAPTION_LETTER)):
            words.append(text("", _MARGIN, bottom + GAP, line, size=14))
            bottom += _CAPTION_LINE
        return still.document(body + still.draw(words), width + 2 * _MARGIN, bottom + 14, themed=themed)

    def png(self, scene: Scene | None = None, scale: float = 1) -> bytes:
        return vl_convert.svg_to_png(self.svg(scene, themed=False), scale=scale)

    def _packed(self) -> dict[str, object]:
        """What player.js reads: the panels, the controls, and the scenes of every setting."""
        packer = Packer({name: control.values for name, control in self.controls.items()})
        stories = []
        for setting in self.settings():
            scenes = self.draw(**setting)
            rows = []
            for scene in scenes:
                lists = [packer.add_panel(scene.panels.get(panel.name, ())) for panel in self.panels]
                rows.append([scene.key, packer.tables["captions"][scene.caption], lists])
            stories.append({"opening": _opening(scenes), "scenes": rows})
        controls = [
            {
                "label": control.label or name,
                "kind": control.kind or "toggle",
                "options": control.labels,
                "start": control.values.index(control.first),
            }
            for name, control in self.controls.items()
        ]
        tables = {name: list(table) for name, table in packer.tables.items()}
        panels = list(map(vars, self.panels))
        return {"panels": panels, "controls": controls, "stories": stories, "seconds": self.seconds, **tables}

    def __repr__(self) -> str:
        """The title, the origin and the opening caption, which hold the figures that nbval compares."""
        return f"{self.title}\n{self.byline}\n{self.opening.caption}"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/html": self.html(), "image/png": small_png(self.png()), "text/plain": repr(self)}


def _opening(scenes: Sequence[Scene]) -> int:
    return next((index for index, scene in enumerate(scenes) if scene.opening), 0)


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
