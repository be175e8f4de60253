"""The site, opened from a folder in Chromium with outside requests blocked.

Two labs are run, and the others have their saved outputs. LABKIT_WHOLE_SITE=1 runs them all.
"""

import json
import os

import nbformat
import pytest

from labkit import InputError
from labkit.course.labs import labs
from labkit.course.site import build
from labkit.course.site.notebooks import execute

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")]  # Sphinx's
RUN = (
    list(labs()) if os.environ.get("LABKIT_WHOLE_SITE") else ["00_start_here", "04_streams_and_record_stream"]
)
OVERFLOWING = """() => [...document.querySelectorAll(".bd-article :is(p, li, h1, h2, svg, img, .lkp, .cell)")]
  .filter((node) => !node.closest("table") && node.getBoundingClientRect().right > innerWidth + 1)
  .map((node) => node.outerHTML.slice(0, 120))"""

DRAWN = """!document.querySelector('[data-figure=""]')
  && [...document.querySelectorAll("figure:has(.labkit-figure)")]
    .every((figure) => figure.querySelector(":is(.labkit-title, .labkit-text, pre):not(:empty)"))"""

# Highlighted code is most of a page's elements, and one token of each kind and place shows its contrast.
DROP_REPEATED_TOKENS = """() => {
  const seen = new Set();
  for (const token of document.querySelectorAll(".highlight pre > span")) {
    const kind = [token.className, token.closest("details, .cell_input, .cell_output")?.className].join();
    if (seen.has(kind)) token.replaceWith(token.textContent);
    seen.add(kind);
  }
  for (const code of document.querySelectorAll(".highlight pre")) code.normalize();
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    notebooks = {
        name: execute(lab) if name in RUN else nbformat.reads(json.dumps(lab), 4)
        for name, lab in labs().items()
    }
    build.write_site(folder, notebooks)
    return folder


@pytest.fixture(scope="module")
def complaints():
    return []


@pytest.fixture(scope="module")
def shared_tab(browser, complaints):
    with browser["offline_page"](complaints) as page:
        page.set_default_timeout(60_000)
        yield page


@pytest.fixture
def tab(shared_tab, complaints):
    complaints.clear()
    shared_tab.set_viewport_size({"width": 390, "height": 844})
    shared_tab.emulate_media(color_scheme="light")
    yield shared_tab
    assert complaints == []


def look(tab, width, theme):
    tab.set_viewport_size({"width": width, "height": 844})
    tab.emulate_media(color_scheme=theme)
    tab.wait_for_function(f"document.documentElement.dataset.theme === '{theme}'")
    tab.wait_for_function("document.documentElement.scrollWidth <= innerWidth", timeout=10_000)
    tab.wait_for_function(f"!({OVERFLOWING})().length", timeout=10_000)


def test_every_page_fits_a_phone_and_a_laptop_is_accessible_and_its_links_lead_somewhere(
    site, tab, violations
):
    found = []
    for path in sorted(site.glob("*.html")):
        tab.goto("about:blank")  # which is quicker to lay out again
        tab.set_viewport_size({"width": 390, "height": 844})
        tab.emulate_media(color_scheme="light")
        tab.goto(path.as_uri())
        tab.wait_for_function(DRAWN)
        if path.stem in labs():
            question = tab.locator(".bd-article section > p").first.bounding_box()
            assert question["y"] + question["height"] < 844, path.name
        tab.locator(".bd-article details").evaluate_all("all => all.forEach((each) => (each.open = true))")
        look(tab, 390, "light")
        tab.evaluate(DROP_REPEATED_TOKENS)
        found += violations(tab)
        look(tab, 1366, "dark")
        found += violations(tab, "main", contrast_only=True)  # the next test has what is around it
        links = tab.locator("a[href]").evaluate_all("all => all.map((a) => a.getAttribute('href'))")
        assert [link for link in links if ":" not in link and not (site / link.split("#")[0]).exists()] == []
    assert found == []


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_the_sidebars_and_the_results_of_a_search_are_accessible(site, tab, violations, theme):
    for page, ready in [("index.html", ".lkf-play"), ("search.html?q=fragmentation", "#search-results a")]:
        tab.goto(f"{site.as_uri()}/{page}")
        tab.locator(ready).first.wait_for()
        look(tab, 1366, theme)
        assert violations(tab) == []


@pytest.mark.parametrize("name", RUN)
def test_a_labs_predictions_figures_and_controls_work_however_often_they_are_used(
    site, tab, violations, name
):
    tab.goto((site / f"{name}.html").as_uri())
    assert (site / f"{name}.html").stat().st_size < 5_000_000
    assert tab.locator('[data-prediction="open"]').count() and tab.locator(".labkit-recap details").count()
    assert not any(part.is_visible() for part in tab.locator(".lkp-covered .cell_output").all())
    assert name != "00_start_here" or tab.locator(".lkp-covered").count() == 1
    tab.evaluate("driver.predict(document)")
    tab.wait_for_function(
        """!document.querySelector('[data-prediction="open"], .lkp-covered, [data-figure=""]')"""
    )
    for figure in tab.locator("figure:has(.labkit-figure)").all():
        figure.locator(":is(.labkit-title, .labkit-text):not(:empty)").first.wait_for()
        for end in ("i.max || i.length - 1", "0") * 2:
            inputs = figure.locator(".labkit-bar :is(input, select)")
            inputs.evaluate_all(f"(all) => all.forEach((i) => (i.value = {end}, i.oninput(), i.oninput()))")
            figure.locator("svg.marks .role-mark path").first.wait_for(state="attached")
    for theme in ("light", "dark"):
        look(tab, 390, theme)
        assert violations(tab, ".cell_output") == []


def test_on_a_phone_the_triangle_plays_from_the_keyboard_and_the_cheat_sheet_shows_its_numbers(site, tab):
    tab.goto((site / "index.html").as_uri())
    triangle = tab.locator(".lkf-panels").first.locator("svg").last.bounding_box()
    assert triangle["y"] + triangle["height"] < 844
    for _ in range(40):
        tab.keyboard.press("Tab")
        if tab.evaluate("document.activeElement.ariaLabel") == "Play":
            break
    tab.keyboard.press("Enter")
    assert tab.get_by_role("button", name="Pause").bounding_box()["y"] < triangle["y"]
    assert "Author" not in tab.inner_text("body")

    tab.goto((site / "cheat_sheet.html").as_uri())
    edges = tab.locator("td").evaluate_all("all => all.map((cell) => cell.getBoundingClientRect().right)")
    assert max(edges) <= 390


def test_the_front_page_opens_on_the_triangle_and_search_and_downloads_work(site, tab):
    tab.set_viewport_size({"width": 1366, "height": 768})
    tab.goto((site / "index.html").as_uri())
    assert tab.locator("[data-figure]").count() == 3
    assert tab.locator("[data-figure]").first.bounding_box()["y"] < 250
    tab.get_by_role("button", name="Play").first.click()
    tab.get_by_role("button", name="Pause").wait_for()
    tab.goto(f"{(site / 'search.html').as_uri()}?q=fragmentation")
    tab.locator("#search-results a[href^='03_caching_allocator']").first.wait_for()
    assert (
        json.loads((site / "_sources" / "00_start_here.ipynb").read_text("utf-8")) == labs()["00_start_here"]
    )


def test_someone_elses_page_is_never_replaced(tmp_path):
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(InputError, match="left alone"):
        build.build_site(tmp_path)
    assert (tmp_path / "index.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("remote", "address"),
    [
        ("git@example.org:group/labkit.git", "https://example.org/group/labkit"),
        ("https://name:secret@example.org/group/labkit.git", "https://example.org/group/labkit"),
        ("/a/folder/labkit.git", ""),
    ],
)
def test_the_repositorys_address_holds_no_credentials_and_is_never_a_local_path(remote, address, monkeypatch):
    monkeypatch.setenv(build.REPOSITORY, remote)
    assert build.repository() == address
