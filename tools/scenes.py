"""Step a figure through its scenes in Chromium: find faults in its layout, and photograph it.

python tools/scenes.py draft.py --to /tmp/sheets [--set mode=1] [--scenes 0,4,5] [--views dark-narrow]

Every Figure among the script's global variables is checked, and gets a contact sheet for each view.

It lists text that overlaps, is clipped or is under 10 pixels. Look at the sheets too, since it cannot see a
line through a label. In a test, the fixture `layout_problems` runs the same check.
"""

import argparse
import io
import math
import random
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path

from browser import offline_page
from PIL import Image
from playwright.sync_api import Page

from labkit.viz.figures import Figure

WIDTHS = {"wide": 1366, "narrow": 390}
VIEWS = [f"{theme}-{width}" for theme in ("light", "dark") for width in WIDTHS]
TALLEST = 640  # what JupyterLab leaves of a window 768 pixels tall
_SCRIPT = Path(__file__).with_suffix(".js")


@contextmanager
def tab() -> Iterator[Page]:
    """A browser tab for `load`, `problems` and `sheet`. A script error or an outside request fails it."""
    complaints: list[str] = []
    with offline_page(complaints) as page:
        page.set_default_timeout(60_000)
        yield page
    assert not complaints, complaints


def load(page: Page, figure: Figure | str, view: str = "light-wide") -> None:
    """Show a figure, or a page that holds one, in a fresh document that is ready for the mouse."""
    page.goto("about:blank")
    _show(page, figure, view)


def _show(page: Page, figure: Figure | str, view: str) -> None:
    page.set_content(figure if isinstance(figure, str) else figure.page())
    page.wait_for_selector('[data-figure="live"]', state="attached")
    if not page.evaluate("'inspector' in globalThis"):  # it outlives the page's content
        page.add_script_tag(path=_SCRIPT)
    _look(page, view)


def _look(page: Page, view: str) -> None:
    theme, width = view.split("-")
    page.emulate_media(color_scheme="dark" if theme == "dark" else "light", reduced_motion="reduce")
    page.set_viewport_size({"width": WIDTHS[width], "height": 768})
    page.evaluate("inspector.settle()")


def problems(page: Page, figure: Figure, settings: int = 12) -> list[str]:
    """Text that overlaps, is clipped or is tiny, and a figure too large for its window, at both widths.

    It looks at every scene of the starting setting, the first, the last, and a seeded sample of the others.
    """
    controls = figure.controls.values()
    every = list(product(*(range(len(control.values)) for control in controls)))  # as the options' numbers
    start = tuple(control.values.index(control.first) for control in controls)
    sample = random.Random(0).sample(every, min(settings, len(every)))
    chosen = list(map(list, dict.fromkeys([start, every[0], every[-1], *sample])))
    found: dict[str, str] = {}

    def survey(width: str, tallest: int) -> None:
        for fault, where in page.evaluate("both => inspector.survey(...both)", [chosen, tallest]):
            found.setdefault(f"{width}: {fault}", where)

    _show(page, figure, "light-wide")
    survey("wide", TALLEST)
    _look(page, "light-narrow")
    survey("narrow", 10_000)  # a phone scrolls
    return [f"{fault} ({where})" for fault, where in found.items()]


def sheet(
    page: Page,
    figure: Figure,
    view: str,
    setting: dict[str, int] | None = None,
    scenes: list[int] | None = None,
) -> Image.Image:
    """Scenes in a grid. `setting` gives the number of an option for some of the controls."""
    load(page, figure, view)
    sets = [[list(figure.controls).index(name), option] for name, option in (setting or {}).items()]
    count = page.evaluate("sets => inspector.choose(sets)", sets)
    pictures = []
    for index in scenes or range(count):
        page.evaluate("index => inspector.player.step(index)", index % count)
        clip = page.locator("[data-figure]").bounding_box()
        pictures.append(Image.open(io.BytesIO(page.screenshot(clip=clip, full_page=True))))
    width, height = (max(picture.size[axis] for picture in pictures) + 28 for axis in (0, 1))
    columns = min(len(pictures), 2 if view.endswith("wide") else 5)
    size = columns * width, math.ceil(len(pictures) / columns) * height
    grid = Image.new("RGB", size, "#121212" if view.startswith("dark") else "white")
    for number, picture in enumerate(pictures):
        grid.paste(picture, (number % columns * width + 14, number // columns * height + 14))
    return grid


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("script", type=Path)
    parser.add_argument("--to", type=Path, help="a folder for contact sheets; without it, only check")
    parser.add_argument("--views", default=",".join(VIEWS), help="default: %(default)s")
    parser.add_argument("--scenes", default="", help="which scenes, counted from 0; default: all")
    parser.add_argument("--set", action="append", default=[], metavar="CONTROL=N", help="choose option N")
    arguments = parser.parse_args()
    scenes = [int(index) for index in arguments.scenes.split(",") if index]
    asked = {name: int(option) for name, option in (pair.split("=") for pair in arguments.set)}
    figures = {name: f for name, f in runpy.run_path(str(arguments.script)).items() if isinstance(f, Figure)}
    failed = not figures
    with tab() as page:
        for name, figure in figures.items():
            found = problems(page, figure)
            print(f"{name}: {len(figure.html()) // 1000} kB, {len(found)} problems", *found[:20], sep="\n  ")
            failed |= bool(found)
            setting = {control: option for control, option in asked.items() if control in figure.controls}
            for view in arguments.views.split(",") if arguments.to else ():
                arguments.to.mkdir(parents=True, exist_ok=True)
                sheet(page, figure, view, setting, scenes).save(arguments.to / f"{name}-{view}.png")
    sys.exit(failed)


if __name__ == "__main__":
    main()
