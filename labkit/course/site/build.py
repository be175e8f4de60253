"""`labkit labs FOLDER --site`: gathering the sources, running Sphinx, and placing what it made.

The site links to the clone's `origin`, or to LABKIT_REPOSITORY. A build replaces only the files that its
`.labkit-site` lists.
"""

import io
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import nbformat
from sphinx.application import Sphinx
from sphinx.util.docutils import docutils_namespace

from labkit.common import web
from labkit.common.files import PathLike, make_folder, shipped, write_atomically
from labkit.common.progress import progress
from labkit.course.editions import unlinked
from labkit.course.labs import ROUTES, labs, title
from labkit.course.site import cheat_sheet
from labkit.course.site.notebooks import execute, first_figure, for_the_site
from labkit.errors import InputError
from labkit.viz.widgets import assets, pages

MANIFEST = ".labkit-site"  # lists the files that labkit made, which alone it may replace
REPOSITORY = "LABKIT_REPOSITORY"
_FRONT_FIGURES = {"triangle": "01", "streams": "04", "experts": "09"}  # each is the first of its lab
_SETTINGS = {
    "project": "labkit",
    "author": "",
    "html_title": "Where GPU memory goes",
    "extensions": ["myst_nb"],
    "html_theme": "sphinx_book_theme",
    "html_static_path": ["_static"],
    "html_css_files": ["labkit.css"],
    "html_js_files": [("site.js", {"defer": "defer"})],
    "html_show_copyright": False,
    "html_show_search_summary": False,  # summaries are fetched, which a page in a folder may not do
    "html_context": {"default_mode": "auto"},
    "myst_heading_anchors": 4,
    "nb_execution_mode": "off",
}


def build_site(folder: PathLike, names: list[str] | None = None) -> Path:
    """Run the labs, or those that are named, and write the site. Gives its front page."""
    target = make_folder(folder)
    notebooks = {name: lab for name, lab in labs().items() if not names or name in names}
    _refuse_others_files(target, ["index.html", *(f"{name}.html" for name in notebooks)])
    executed = {}
    with progress("Building") as report:
        for name, notebook in notebooks.items():
            report(name)
            executed[name] = execute(notebook)
        report("the pages")
        write_site(target, executed)
    return target / "index.html"


def write_site(target: Path, executed: Mapping[str, nbformat.NotebookNode]) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        sources = Path(scratch, "sources")
        built = Path(scratch, "built")
        _gather(make_folder(sources), executed)
        footer = web.render("course/site/footer.html", repository=repository())
        options = {"extra_footer": footer, "use_fullscreen_button": False, "navbar_persistent": []}
        with docutils_namespace():
            settings = _SETTINGS | {"html_theme_options": options}
            trees = Path(scratch, "trees")
            Sphinx(sources, None, built, trees, "html", settings, status=None, warning=io.StringIO()).build()
        for name in executed:  # the download is the lab itself, and not the site's edition of it
            shutil.copy(shipped("notebooks") / f"{name}.ipynb", built / "_sources")
        _place(built, target)


def _gather(sources: Path, executed: Mapping[str, nbformat.NotebookNode]) -> None:
    """Write the labs, the manual and the front pages side by side, so that a link is only a name."""
    shutil.copytree(shipped("docs"), sources, dirs_exist_ok=True)
    manual = sorted(sources.glob("*.md"))
    for page in manual:
        page.write_text(unlinked(page.read_text("utf-8"), keep_pictures=True), "utf-8")
    for name, notebook in executed.items():
        nbformat.write(for_the_site(notebook, executed), sources / f"{name}.ipynb")
    by_number = {name[:2]: name for name in executed}
    figures = {
        subject: first_figure(executed[by_number[number]])
        for subject, number in _FRONT_FIGURES.items()
        if number in by_number
    }
    values = {
        "labs": by_number,
        "titles": {name[:2]: title(notebook) for name, notebook in executed.items()},
        "manual": [page.stem for page in manual],
        "routes": ROUTES.values(),
        "figures": figures,
        "repository": repository(),
    }
    static = make_folder(sources / "_static")
    for path, text in {
        sources / "index.md": web.render("course/site/index.md.j2", **values),
        sources / "cheat_sheet.md": web.render(
            "course/site/cheat_sheet.md.j2", **values, **cheat_sheet.values()
        ),
        static / "labkit.css": assets.VIEWER_STYLE
        + web.source("viz/widgets/controls.css", "course/site/site.css"),
        static / "site.js": web.source("course/site/site.js"),
        static / "labkit.js": f"(() => {{{pages.script()}}})();",
    }.items():
        path.write_text(text, "utf-8")


def repository() -> str:
    """The project's web address: the setting, or else the remote of its clone, without any credentials."""
    address = os.environ.get(REPOSITORY, "")
    clone = shipped("docs").parent
    if not address and (clone / ".git").exists() and shutil.which("git"):
        command = ["git", "-C", str(clone), "remote", "get-url", "origin"]
        address = subprocess.run(command, capture_output=True, text=True).stdout.strip()
    found = re.fullmatch(
        r"(?:https?://(?:[^/]*@)?|(?:ssh://)?git@)([\w.-]+)[:/]([\w./-]+?)(?:\.git)?/?", address
    )
    return f"https://{found[1]}/{found[2]}" if found else ""


def _place(built: Path, target: Path) -> None:
    names = sorted(path.relative_to(built).as_posix() for path in built.rglob("*") if path.is_file())
    _refuse_others_files(target, names)
    with write_atomically(
        target / MANIFEST
    ) as file:  # first, so that a build that is cut short can be redone
        file.write("\n".join(sorted({*names, *_our_files(target)})).encode())
    for name in names:
        make_folder((target / name).parent)
        with write_atomically(target / name) as file:
            file.write((built / name).read_bytes())


def _our_files(target: Path) -> list[str]:
    manifest = target / MANIFEST
    return manifest.read_text("utf-8").splitlines() if manifest.is_file() else []


def _refuse_others_files(target: Path, names: Iterable[str]) -> None:
    for name in sorted(set(names) - set(_our_files(target))):
        if (target / name).exists():
            raise InputError(
                f"{target / name} is not a file of this site, so it was left alone. Name another folder."
            )
