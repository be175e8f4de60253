"""The workbench: a control for every field of a recipe, over its estimate, its trace and its exports."""

import itertools
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython

import labkit
from labkit.analysis import exports
from labkit.analysis.exports.proof import Exports, withheld_sentences
from labkit.analysis.exports.text import comment
from labkit.common.files import PathLike
from labkit.errors import InputError
from labkit.recipe import Recipe
from labkit.timeline import Timeline
from labkit.tracing.scripts import process
from labkit.tracing.scripts.job import ScriptJob
from labkit.tracing.scripts.retracing import trace_rank
from labkit.verdict import DEFAULT_MARGIN
from labkit.viz.widgets.display import Display
from labkit.viz.widgets.frames import Frame, describe_error
from labkit.viz.workbench.form import JOB, SNUG, TABS, WHOLE_LABEL, RecipeForm, row
from labkit.viz.workbench.frames import Result, frame_of, predict
from labkit.viz.workbench.uploader import Uploader
from labkit.viz.workbench.uploads import open_uploads

_FIRST_FILE = exports.SCRIPTS["pytorch"]
_HELP = """<style>
.labkit-workbench textarea { font: 12px/1.4 monospace; white-space: pre; }
.labkit-workbench .widget-dropdown > select { appearance: auto; background-image: none; padding-right: 0; }
.labkit-workbench .widget-upload { width: auto; }
</style><small>Point at a name to see what it means. Empty a box to see its choices.</small>"""


class Workbench(Display):
    """What `workbench` returns. `inputs[name]` is a field's ipywidget, and `recipe` is what they spell."""

    baseline: Result | None = None
    _shown: Result | None = None
    _uploaded: Result | None = None  # shown in place of the recipe, until a control moves

    def __init__(self, recipe: Recipe) -> None:
        self._form = RecipeForm(recipe, self._show_recipe)
        self._traces: dict[Recipe, Result] = {}
        self._exports: dict[Recipe, Exports] = {}
        self.inputs = self._form.inputs
        self.selectors = [each for each in self.inputs.values() if isinstance(each, ipywidgets.Dropdown)]

        self.file = ipywidgets.Dropdown(description="file", style=WHOLE_LABEL, layout=SNUG)
        self.code = ipywidgets.Textarea(rows=16, layout={"width": "99%"})
        buttons = [self._button("Trace the scripts", self.prove), self._button("Save all files", self.save)]
        pages = [row(*(self.inputs[name] for name in names)) for names in TABS.values()]
        pages.append(ipywidgets.VBox([row(self.file, *buttons), self.code]))
        self.tabs = ipywidgets.Tab(pages, titles=[*TABS, "Export"])

        self.pin = ipywidgets.ToggleButton(description="Pin as baseline", layout=SNUG)
        self.status = ipywidgets.Label()
        self.upload = Uploader(self._reporting, partial(setattr, self.status, "value"), self._open_files)
        self.path = ipywidgets.Text(placeholder="a file on disk, or a script and its arguments")
        on_disk = [
            self._button("Open the file", lambda: self.open_file(self.path.value.strip().strip("\"'"))),
            self._button("Run and trace the script", lambda: self.trace_script(self.path.value)),
        ]
        self.messages = ipywidgets.Output()
        self.report = ipywidgets.Output()  # on an uploaded snapshot
        parts = [
            ipywidgets.HTML(_HELP),
            row(*(self.inputs[name] for name in JOB)),
            self.tabs,
            row(self._button("Confirm by trace", self.confirm), self.pin, self.upload, self.status),
            row(self.path, *on_disk),
            self.messages,
        ]
        panel = ipywidgets.VBox(parts, layout={"width": "100%"}, _dom_classes=["labkit-workbench"])
        super().__init__(self._frame, [panel])
        self.children += (self.report,)

        self.pin.observe(self._on_pin, "value")
        self.tabs.observe(self._show_files, "selected_index")
        self.file.observe(self._show_files, "value")

    @property
    def recipe(self) -> Recipe:
        return self._form.read()

    def set(self, recipe: Recipe | None = None, /, **fields: object) -> None:
        """Move the controls to a recipe, or move some of them, and draw once."""
        self._form.fill((recipe or self.recipe).replace(**fields))
        self._show_recipe()

    def confirm(self) -> None:
        """Trace the recipe, and show that in place of its estimate."""
        if (recipe := self.recipe) not in self._traces:
            with self._progress("Tracing"):
                self._traces[recipe] = predict(recipe, traced=True)
        self._show_recipe()

    def prove(self) -> Exports:
        """Trace the recipe and then its scripts, so that the Export tab can offer those that hold."""
        self.confirm()
        if (recipe := self.recipe) not in self._exports:
            proved = Exports(recipe, self._traces[recipe].timeline, DEFAULT_MARGIN)
            with self._progress("Tracing the scripts"):
                proved.withheld()
            self._exports[recipe] = proved
        self._show_files()
        return self._exports[recipe]

    def save(self, folder: PathLike | None = None) -> None:
        """Write every format that is offered into a new folder."""
        names = (f"exported-{number}" for number in itertools.count(1))
        folder = folder or next(itertools.filterfalse(os.path.lexists, names))
        exports.check_folder(folder)
        proved = self.prove()
        files = proved.files()
        saved = f"Saved in {exports.save(files, folder)}: {', '.join(files)}"
        self._say("\n".join([saved, *withheld_sentences(proved.withheld())]))

    def open_file(self, path: PathLike) -> None:
        """Open a config, a recipe file, a snapshot or a timeline. No code runs."""
        if not str(path):
            raise InputError("Type the path of a file in the box first.")
        self._open_files([Path(path).expanduser()])

    def trace_script(self, command: str) -> None:
        """Run a script, given with its arguments, as `labkit trace` would on the cards that are chosen."""
        words = [word.strip('"') for word in shlex.split(command, posix=os.name != "nt")]
        if not words or not os.path.isfile(script := os.path.expanduser(words[0])):
            raise InputError("Type the path of a Python script in the box, followed by its arguments.")
        recipe = self.recipe
        job = ScriptJob(
            script, tuple(words[1:]), gpu=recipe.gpu, gpus=recipe.gpus, allocator=recipe.allocator
        )
        with self._progress("Tracing"):
            result = trace_rank(job, lambda job, quiet: process.trace_script(job, quiet=quiet), True)
        if len(result.timeline):
            self._show_timeline(result.timeline)
        if result.error:
            raise InputError(result.error)

    def _show_recipe(self) -> None:
        self._uploaded = None
        self.messages.outputs = self.report.outputs = ()
        self.redraw()
        self._show_files()

    def _frame(self) -> Frame:
        self._shown = self._uploaded
        if not self._shown:
            try:
                recipe = self.recipe
            except InputError as error:  # its field may be out of sight
                place = "".join(f" It is on the {tab} tab." for tab in TABS if error.field in TABS[tab])
                raise InputError(f"{error}{place}") from None
            if recipe.compile != "none" and recipe not in self._traces:
                return Frame(
                    text=f"compile={recipe.compile!r}: cannot be estimated, since the compiler decides what "
                    "is saved. Press Confirm by trace."
                )
            self._shown = self._traces.get(recipe) or predict(recipe, traced=False)
        return frame_of(self._shown, self.baseline)

    def _on_pin(self, _change: object) -> None:
        if self.pin.value and not self._shown:
            self.pin.value = False
            self._say("There is no chart to pin.")
            return
        self.baseline = self._shown if self.pin.value else None
        self.pin.description = "Unpin the baseline" if self.pin.value else "Pin as baseline"
        self.redraw()

    def _show_files(self, _change: object = None) -> None:
        """The exports are written only while their tab is open."""
        if self.tabs.selected_index != len(TABS):
            return
        try:
            files = self._files(self.recipe)
        except InputError as error:
            files = {_FIRST_FILE: f"# {error}"}
        chosen = self.file.value if self.file.value in files else _FIRST_FILE
        self.file.options = list(files)
        self.file.value = chosen
        self.code.value = files[chosen]

    def _files(self, recipe: Recipe) -> dict[str, str]:
        """A script that is not offered keeps its place in the list, and says why."""
        if proved := self._exports.get(recipe):
            reasons = proved.withheld().items()
            return proved.files() | {
                exports.SCRIPTS[name]: comment("Withheld.", why) for name, why in reasons
            }
        waiting = comment('A script is offered only once it is seen to fit. Press "Trace the scripts".')
        return exports.export(recipe, "recipe") | dict.fromkeys(exports.SCRIPTS.values(), waiting)

    def _open_files(self, paths: list[Path]) -> None:
        with self._progress("Reading"):
            uploads = open_uploads(paths)
        for upload in uploads:
            if isinstance(upload, Timeline):
                self._show_timeline(upload)
                continue
            if isinstance(upload, Recipe):
                self._form.fill(upload)
            else:
                self._form.choose_model(upload)
            self._show_recipe()
            if not self.error:
                self._say(f"Opened {self.recipe.describe()}")

    def _show_timeline(self, timeline: Timeline) -> None:
        self._uploaded = Result(timeline)
        self.redraw()
        report = labkit.explain(timeline)
        data = {"text/plain": str(report), "text/html": report._repr_html_()}
        self.report.outputs = ({"output_type": "display_data", "data": data, "metadata": {}},)
        self._say(f"Showing {timeline.label or 'the upload'}. Move a control to go back to the recipe.")

    def _button(self, label: str, action: Callable[[], object]) -> ipywidgets.Button:
        button = ipywidgets.Button(description=label, layout=SNUG)
        button.on_click(lambda _: self._reporting(action))
        return button

    def _reporting(self, action: Callable[[], object]) -> None:
        """Jupyter shows nothing when a callback raises, so the error goes in the widget."""
        self.messages.outputs = ()
        try:
            action()
        except KeyboardInterrupt:
            self._say("Interrupted.")
        except Exception as error:
            self._say(describe_error(error))

    def _say(self, text: str) -> None:
        self.messages.outputs = ({"output_type": "stream", "name": "stdout", "text": text},)

    @contextmanager
    def _progress(self, title: str) -> Iterator[None]:
        """A button has no cell for labkit's progress line to go under, so this puts it beside the button."""

        def divert(message: dict[str, Any]) -> None:
            self.status.value = message["content"].get("data", {}).get("text/plain") or f"{title}…"

        with ExitStack() as stack:
            stack.callback(setattr, self.status, "value", "")
            self.status.value = f"{title}…"
            if hasattr(publisher := getattr(get_ipython(), "display_pub", None), "register_hook"):
                publisher.register_hook(divert)  # type: ignore[union-attr]
                stack.callback(publisher.unregister_hook, divert)  # type: ignore[union-attr]
            yield


def workbench(start: object = "llama3-8b", /, **fields: Any) -> Workbench:
    """Explore a training set-up in a notebook. `start` is a Recipe or a model, and `fields` change it.

    Fields that the model or the strategy rules out are greyed out and ignored. An estimate that does not
    follow the code of a Hugging Face class says "at least". Upload a recipe file together with the config
    that it names. "Save all files" writes the scripts that hold with the default margin in a new folder,
    `exported-N`. A page with no kernel shows only the first chart.
    """
    recipe = start.replace(**fields) if isinstance(start, Recipe) else Recipe(**{"model": start, **fields})
    return Workbench(recipe)
