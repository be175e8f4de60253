"""The wheel, installed away from the checkout. test_browser.py runs the labs that it copies."""

import json

import pytest
from paths import ROOT

pytestmark = pytest.mark.slow


def test_it_holds_the_labs_and_nothing_stray(installed):
    files = [
        path for path in (installed.home / "packages" / "labkit" / "_notebooks").rglob("*") if path.is_file()
    ]
    count = len(list((ROOT / "notebooks").glob("*.ipynb")))
    assert sorted(path.suffix for path in files) == [".ipynb"] * count + [".py"] * count


def test_it_traces_and_explains(installed):
    python = installed.python
    traced = json.loads(python("-m", "labkit", "estimate", "tiny", "--trace", "--save", "t", "--json"))
    assert traced["origin"] == "traced"
    assert json.loads(python("-m", "labkit", "explain", "t", "--json"))["peak_bytes"] == traced["peak_bytes"]
