"""The page that `--html` writes, in Chromium."""

from dataclasses import replace

import numpy as np
import pytest

from labkit import Recipe, Timeline, estimate, explain
from labkit.analysis.report import page as pages
from labkit.timeline import CATEGORIES, Site
from labkit.timeline_builder import TimelineBuilder
from labkit.units import format_bytes

pytestmark = pytest.mark.slow


def noise(rows):
    """Random sizes and lifetimes, which pack worse than any real run."""
    random, ticks = np.random.default_rng(0), 2 * rows + 1
    allocated = np.arange(1, ticks, 2)
    freed = np.minimum(allocated + 1 + 2 * random.geometric(1000 / rows, rows), ticks)
    sites = [Site(f"blocks.{n % 7}", "mm", f"model.py:{n} in forward") for n in range(300)]
    columns = (
        random.integers(len(CATEGORIES), size=rows),
        np.zeros(rows, int),
        random.integers(300, size=rows),
    )
    return Timeline(
        "measured", ticks, random.integers(1, 2**26, rows), allocated, freed, freed, *columns, sites
    )


def small_run(*sizes):
    """An activation of each size in MiB, each from a line of its own."""
    builder = TimelineBuilder()
    for line, size in enumerate(sizes, 1):
        builder.alloc(size * 2**20, "activations", Site(source=f"net.py:{line}"))
    return builder.timeline("measured")


@pytest.fixture
def open_report(open_page):
    def open_ready(*timelines):
        tab = open_page(pages.page(explain(*timelines)))
        tab.wait_for_selector("[data-ready]")
        return tab

    return open_ready


def place(tab, along, up):
    """The point at fractions of the chart's width and height."""
    tab.locator("#chart").scroll_into_view_if_needed()
    box = tab.locator("#chart").bounding_box()
    return box["x"] + along * box["width"], box["y"] + (1 - up) * box["height"]


@pytest.mark.parametrize(
    ("rows", "room"), [(500_000, pages.MAX_BYTES), (20_000, 100_000)], ids=["million", "thinned"]
)
def test_the_page_lists_any_instant_exactly(rows, room, open_report, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "MAX_BYTES", room)
    timeline = noise(rows)
    tab = open_report(timeline)
    assert (tmp_path / "page.html").stat().st_size < min(10_000_000, room + 50_000)
    assert format_bytes(timeline.peak_bytes) in tab.inner_text("#instant")
    assert tab.is_visible("#thinned") == (rows < 500_000)

    tab.mouse.move(*place(tab, 0.53, 0.5))
    tab.mouse.down()
    tab.mouse.move(*place(tab, 0.57, 0.5))
    tab.mouse.up()
    tab.mouse.click(*place(tab, 0.1, 0.5))
    tab.keyboard.press("ArrowRight")
    tick = int(tab.input_value("#event"))
    assert 0.5 < tick / timeline.ticks < 0.6  # inside what was dragged over
    alive = timeline.alive(tick)
    sums = np.bincount(timeline.category[alive], timeline.nbytes[alive])
    listed = tab.locator(".depth0 td:nth-child(2)").all_inner_texts()
    assert listed == [format_bytes(size) for size in sorted(sums, reverse=True) if size]
    tab.locator(".depth1 button").first.click()
    assert tab.locator(".depth2").count() and "model.py" in tab.inner_text("#legend")


def test_pointing_at_a_tensor_names_its_line_and_lifetime(open_report):
    tab = open_report(small_run(300, 100))
    tab.mouse.move(*place(tab, 0.95, 0.3))
    assert tab.inner_text("#pointed") == "300.0 MiB of activations · net.py:1 · made: 1 · freed: never"
    tab.mouse.move(*place(tab, 0.95, 0.85))
    assert "100.0 MiB of activations · net.py:2" in tab.inner_text("#pointed")


def test_the_filter_narrows_the_list_and_each_run_has_a_button(open_report):
    tab = open_report(small_run(300, 100), small_run(7))
    tab.get_by_role("button", name="before").click()
    tab.fill("#filter", "NET.py:2")
    assert tab.locator(".depth1 td:nth-child(2)").all_inner_texts() == ["100.0 MiB"]
    assert "all that matches" in tab.inner_text("#legend")
    tab.get_by_role("button", name="after").click()
    assert "At the peak: 7.00 MiB held" in tab.inner_text("#instant")


def test_a_snapshot_with_no_history_has_a_list_and_no_chart(open_report):
    tab = open_report(replace(small_run(3), has_history=False))
    assert tab.inner_text("#instant").startswith("At the end: 3.00 MiB") and not tab.is_visible("#chart")


def test_compared_runs_share_a_scale_and_one_that_does_not_fit_shows_the_card(open_report):
    too_large = replace(small_run(300, 100), info={"fits": False, "usable_bytes": 250 * 2**20})
    tab = open_report(too_large, small_run(7))
    labels = {}
    for name in ("before", "after"):
        tab.get_by_role("button", name=name).click()
        labels[name] = [
            text
            for text in tab.locator("#chart svg").first.locator("text").all_text_contents()
            if "B" in text
        ]
    assert labels["before"] == [*labels["after"], "the card has 250.0 MiB"]


@pytest.mark.parametrize("runs", [1, 2])
def test_the_page_is_accessible_in_both_themes(open_report, violations, runs):
    tab = open_report(*[estimate(Recipe("llama3-8b", layers=2, seq=seq)) for seq in (65536, 512)[:runs]])
    tab.locator(".depth1 button").first.click()
    for theme, width in [("dark", 390), ("light", 1280)]:
        tab.emulate_media(color_scheme=theme)
        tab.set_viewport_size({"width": width, "height": 900})
        assert violations(tab) == []


def test_axe_notices_faint_text_a_missing_label_and_what_the_keyboard_cannot_reach(open_page, violations):
    faults = '<p style="color:#ccc">faint</p><input><pre style="width:9px;overflow:auto">long line</pre>'
    rules = {fault.split(": ")[1] for fault in violations(open_page(faults))}
    assert rules >= {"color-contrast", "label", "scrollable-region-focusable"}
