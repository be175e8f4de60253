"""Copies of the labs for learners and teachers, all made from the same notebooks.

When a lab is copied afresh, a support file that differs is kept beside the new one, as `lab01.1.py`.
"""

import itertools
import json
import re
from collections.abc import Iterable
from pathlib import Path

from labkit.common.files import PathLike, list_folder, make_folder, shipped, write_atomically
from labkit.course.labs import SUPPORT, Notebook, labs, support_file, tasks

MANUAL = "labkit-docs"  # in a copy; not "docs", since the folder may be a project that has its own


def edition(notebook: Notebook, solutions: str) -> Notebook:
    """`solutions` is "folded", as the labs have them, "none" or "filled"."""
    cells = list(notebook["cells"])
    for task in reversed(tasks(notebook)):
        if solutions == "filled":
            source = task.filled().splitlines(keepends=True)
            cells[task.cell] = {**cells[task.cell], "source": source, "outputs": [], "execution_count": None}
        if solutions != "folded":
            del cells[task.solution]
    return {**notebook, "cells": cells}


def copy_labs(folder: PathLike, solutions: str = "folded") -> tuple[list[str], list[str]]:
    """The names of the labs that were written, and of those that were there already and are left alone."""
    path = make_folder(folder)
    present = {file.name.lower() for file in list_folder(path)}
    written = []
    kept = []
    for name, notebook in labs().items():
        if f"{name}.ipynb" in present:
            kept.append(name)
            continue
        _copy_support(name, path)
        text = json.dumps(edition(notebook, solutions), indent=1, ensure_ascii=False)
        with write_atomically(path / f"{name}.ipynb") as file:  # JupyterLab opens nothing above its folder
            file.write(f"{text}\n".replace("](../docs/", f"]({MANUAL}/").encode())
        written.append(name)
    _copy_manual(make_folder(path / MANUAL))
    return written, kept


def trust(paths: Iterable[Path]) -> None:
    """Sign labs that were just copied, as `jupyter trust` does.

    JupyterLab runs no output's script in a notebook that holds any untrusted output. So without this, a
    reload in the middle of a lab would still its figures and hide the answers that the learner gave.
    """
    import nbformat
    from nbformat.sign import NotebookNotary

    notary = NotebookNotary()
    for path in paths:
        notary.sign(nbformat.read(path, 4))


def _copy_support(lab: str, folder: Path) -> None:
    """A fresh lab needs today's support file. One that differs from it is kept, under another name."""
    make_folder(folder / SUPPORT)
    content = (shipped("notebooks") / support_file(lab)).read_bytes()
    target = folder / support_file(lab)
    if target.exists() and target.read_bytes() != content:
        names = (target.with_suffix(f".{number}.py") for number in itertools.count(1))
        target.rename(next(name for name in names if not name.exists()))
    with write_atomically(target) as file:
        file.write(content)


def _copy_manual(folder: Path) -> None:
    """The pages that are not there yet."""
    present = {file.name.lower() for file in list_folder(folder)}
    for page in shipped("docs").glob("*.md"):
        if page.name not in present:
            text = unlinked(page.read_text("utf-8"))
            with write_atomically(folder / page.name) as file:
                file.write(text.encode())


def unlinked(page: str, keep_pictures: bool = False) -> str:
    """A page of the manual, in which a link to another file of the repository has become plain text."""
    start = "(?<!!)" if keep_pictures else "!?"
    return re.sub(start + r"\[([^]]*)]\((?!\w+:|#|\w+\.md)[^)\s]+\)", r"\1", page)


def other_editions(folder: PathLike, names: list[str], solutions: str) -> list[str]:
    """Those of the named labs in `folder` that show solutions when none were asked for, or the reverse."""
    shipped_labs = labs()
    different = []
    for path in list_folder(Path(folder).expanduser()):
        name = path.name.lower().removesuffix(".ipynb")
        if name not in names:
            continue
        try:
            cells = json.loads(path.read_text("utf-8-sig"))["cells"]
            sources = ["".join(cell["source"]) for cell in cells]
        except (OSError, ValueError, LookupError, TypeError):  # not a notebook, so no edition at all
            continue
        folded = any("<summary>Solution" in source for source in sources)
        filled = [task.filled() in sources for task in tasks(shipped_labs[name])]
        if {"none": folded or any(filled), "filled": not all(filled), "folded": False}[solutions]:
            different.append(name)
    return different
