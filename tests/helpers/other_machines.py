"""Makes torch answer as if it had been built for an accelerator, in a lab's kernel and in its ranks.

A lab with ranks runs as on a CUDA build under nbval, and as on a Mac in the browser.
"""

import atexit
import re
import shutil
import sys
import tempfile
from pathlib import Path

from labkit.course.labs import labs, source, support_file
from labkit.measure import ranks

NOTEBOOKS = Path(__file__).resolve().parents[2] / "notebooks"
# As a sitecustomize.py, Python runs this in the launcher and in each spawned rank, before any of labkit.
BUILT_FOR = """
import torch
torch._C._get_accelerator = torch._C._accelerator_getAccelerator = lambda *check: torch.device("{}")
torch.built_for = torch._C._get_accelerator
"""


def has_ranks(name: str) -> bool:
    (lab,) = labs(name[:2]).values()
    code = [source(lab, index) for index, cell in enumerate(lab["cells"]) if cell["cell_type"] == "code"]
    support = (NOTEBOOKS / support_file(name)).read_text("utf-8")
    return bool(re.search(r"run_ranks|labkit\.run\(", "\n".join([*code, support])))


def before_lab(accelerator: str) -> str:
    """Code for a fresh kernel."""
    return f"_start_methods = __import__('runpy').run_path({__file__!r})['become']({accelerator!r})"


def after_lab(accelerator: str) -> str:
    """Code that raises unless the lab has started ranks, and they were those of that machine."""
    ask = "__import__('labkit').run_ranks(lambda: __import__('torch').built_for().type, 1)"
    first = "spawn" if accelerator == "mps" else ranks._START_METHOD
    return f"assert _start_methods[0] == {first!r} and {ask} == [{accelerator!r}]"


def become(accelerator: str) -> list[str]:
    """Gives a list that gets the start method of each call of `run_ranks`.

    A Mac spawns its ranks. That costs seconds for each, so here only those of the first call are spawned.
    """
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    Path(folder, "sitecustomize.py").write_text(BUILT_FOR.format(accelerator))
    sys.path.insert(0, folder)
    exec(BUILT_FOR.format(accelerator), {})

    usual_launcher = ranks._launcher
    usual_method = ranks._START_METHOD
    methods: list[str] = []

    def launcher() -> ranks._Launcher:
        method = "spawn" if accelerator == "mps" and not methods else usual_method
        if methods and method != methods[-1]:
            usual_launcher().close()
        ranks._START_METHOD = method
        methods.append(method)
        return usual_launcher()

    ranks._launcher = launcher
    return methods
