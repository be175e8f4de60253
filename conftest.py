"""What the tests and the notebooks share: their order, nbval's settings and a browser for figures."""

import functools
import gc
import importlib
import os
import sys
from pathlib import Path

import pytest

LONGEST = ("test_browser.py", "test_site.py")


def pytest_configure():
    folders = [os.environ.get("PYTHONPATH"), str(importlib.import_module("paths").STAND_INS)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def pytest_collectstart(collector):
    """nbval compares an output's plain text, which holds its figures. Its HTML holds compressed data."""
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("text/html",)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """After a lab's cells come the tests that go on in its kernel."""
    report = yield
    if collector.path.parent.name == "notebooks" and collector.path.suffix == ".ipynb" and report.passed:
        report.result += importlib.import_module("after_nbval").checks_of(collector, report.result)
    return report


def pytest_collection_modifyitems(items):
    """Deal out the longest files first, so that neither worker is left to finish one alone."""
    items.sort(key=lambda item: item.path.name not in LONGEST)
    gc.freeze()  # every later collection would otherwise walk all of torch and transformers


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """nbval compares no pictures, so its kernels draw none. The browser tests look at them."""
    with pytest.MonkeyPatch.context() as patch:
        if item.path.suffix == ".ipynb":
            patch.setenv("LABKIT_PICTURE_SCALE", "0")
        yield
    if item.path.suffix == ".ipynb":
        importlib.import_module("after_nbval").prepare_kernel(item.parent)


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    return importlib.import_module("wheel_install").Installed(tmp_path_factory.mktemp("wheel"))


def unavailable(reason):
    (pytest.fail if os.environ.get("LABKIT_REQUIRE_BROWSER") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def browser():
    """The names in tools/browser.py. Without Chromium its tests skip on a laptop, but fail in CI."""
    sys.path.append(str(Path(__file__).parent / "tools"))
    try:
        found = importlib.import_module("browser").find_chromium()
        missing = None if found else "Chromium is not on PATH; install it or set CHROMIUM"
    except ModuleNotFoundError as error:
        missing = f"{error.name} is not installed"
    if missing:
        unavailable(missing)
    return vars(importlib.import_module("browser"))


@pytest.fixture(scope="session")
def violations(browser):
    """The function of that name in tools/accessibility.py. Without axe-core, it skips or fails likewise."""
    tool = importlib.import_module("accessibility")
    if not tool.AXE.is_file():
        unavailable("axe-core is not installed; run .ci/javascript")
    return tool.violations


@pytest.fixture(scope="session")
def scenes_tool(browser):
    """tools/scenes.py."""
    return importlib.import_module("scenes")


@pytest.fixture(scope="module")
def figure_tab(scenes_tool):
    with scenes_tool.tab() as page:
        yield page


@pytest.fixture
def layout_problems(scenes_tool, figure_tab):
    """A function from a figure to its overlapping, clipped or tiny text, on a laptop and on a phone."""
    return functools.partial(scenes_tool.problems, figure_tab)
