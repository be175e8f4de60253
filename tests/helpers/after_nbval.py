"""Tests that go on in a lab's kernel once nbval has run and compared its cells, so that it runs only once.

They try every answer to each exercise, move every control, and then run a seeded half of the cells again,
out of order. With LABKIT_RERUN_SEED set, every cell runs again, in that seed's order.
"""

import html
import json
import os
import random
import re
import weakref
from pathlib import Path

import nbformat
import other_machines
import pytest
from outputs import DIGEST, digest, html_of, text_of

from labkit import exercises
from labkit.course.labs import tasks

WIDGET = "application/vnd.jupyter.widget-view+json"
SWEEP = f"__import__('runpy').run_path({str(Path(__file__).with_name('widget_sweep.py'))!r})['sweep_all']()"

_prepared = weakref.WeakSet()


def prepare_kernel(collector):
    """Before its first cell, the kernel of a lab with ranks becomes that of a CUDA build."""
    if collector.kernel not in _prepared and other_machines.has_ranks(collector.path.stem):
        reply = collector.kernel.kc.execute_interactive(
            other_machines.before_lab("cuda"), silent=True, timeout=600
        )
        assert reply["content"]["status"] == "ok", reply["content"]
    _prepared.add(collector.kernel)


def is_figure(output):
    return "data-figure" in output.get("data", {}).get("text/html", "")


class Lab:
    """A lab whose cells nbval has just run."""

    def __init__(self, collector, cell_items):
        self.collector = collector
        self.name = collector.path.stem
        self.notebook = nbformat.read(collector.path, 4)
        code = [index for index, cell in enumerate(self.notebook.cells) if cell.cell_type == "code"]
        self.items = dict(zip(code, cell_items, strict=True))
        self.tasks = {task.cell: task for task in tasks(self.notebook)}

    def first_outputs(self, index):
        return self.items[index].test_outputs

    def run(self, source):
        """The text that some code shows. It must neither raise nor warn."""
        outputs = []

        def collect(message):
            if message["msg_type"] in ("stream", "display_data", "execute_result", "error"):
                outputs.append(nbformat.v4.output_from_msg(message))

        self.collector.kernel.kc.execute_interactive(source, output_hook=collect, timeout=600)
        faults = [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
        assert not faults, f"{source}\n\ngave\n\n{text_of(faults)}"
        return text_of(outputs)


def solutions_pass_and_blank_and_wrong_answers_do_not(lab):
    checkers = exercises.load(lab.name[:2]).exercises
    assert set(checkers) == {task.name for task in lab.tasks.values()}
    for task in lab.tasks.values():
        checker = checkers[task.name]
        assert "○" in text_of(lab.first_outputs(task.cell))
        assert checker.wrong and all(checker.wrong.values())
        for code, words in checker.wrong.items():
            reply = lab.run(task.filled(code))
            assert "✗" in reply and words in reply, f"{code}\n\ngave\n\n{reply}"
        for code in (*checker.right, task.answer):  # the solution comes last, and stays in force
            reply = lab.run(task.filled(code))
            assert "✓" in reply, f"{code}\n\ngave\n\n{reply}"
    if other_machines.has_ranks(lab.name):
        lab.run(other_machines.after_lab("cuda"))


def every_control_redraws_its_widget(lab):
    swept = int(lab.run(SWEEP))
    assert swept or any(is_figure(output) for index in lab.items for output in lab.first_outputs(index))


def every_chart_has_a_saved_picture_and_a_title(lab):
    for index in lab.items:
        saved = lab.notebook.cells[index]
        drawn = [
            output
            for output in lab.first_outputs(index)
            if is_figure(output) or (WIDGET in output.get("data", ()) and "Upload" not in text_of([output]))
        ]
        pictures = sum("image/png" in output.get("data", ()) for output in saved.outputs)
        assert pictures >= len(drawn) or DIGEST in saved.metadata, f"Publish the lab again:\n{saved.source}"
        assert "<chart>" not in text_of(saved.outputs), f"Give this chart a title:\n{saved.source}"


def outputs_that_are_not_saved_are_those_that_were_published(lab):
    for index in lab.items:
        saved = lab.notebook.cells[index]
        if DIGEST in saved.metadata and "# NBVAL_IGNORE_OUTPUT\n" not in saved.source:
            outputs = lab.first_outputs(index)
            assert digest(outputs) == saved.metadata[DIGEST], (
                f"{saved.source}\n\nnow gives\n\n{text_of(outputs)}"
            )


def the_saved_lab_gives_away_no_prediction(lab):
    """Neither the reason nor a numeric answer is in sight. Folded text, such as the recap, may hold them."""
    saved = ""
    for cell in lab.notebook.cells:
        outputs = cell.get("outputs", ())
        saved += re.sub(r"<details>.*?</details>", "", cell.source, flags=re.S) + "\n" + text_of(outputs)
    for index in lab.items:
        outputs = lab.first_outputs(index)
        form = re.search(r'<labkit-prediction[^>]* data-form="(.*?)"', html_of(outputs))
        if not form:
            continue
        *_, answer, why = text_of(outputs).splitlines()
        assert why[:50] not in saved, f"The lab shows the reason for a prediction: {why}"
        if json.loads(html.unescape(form[1])).get("unit"):
            words = answer.rpartition(" (")[0]
            assert not re.search(rf"(?<![\d.,]){re.escape(words)}", saved), (
                f"The lab shows the answer {words}"
            )


def cells_run_again_out_of_order_give_the_same_text(lab):
    seed = os.environ.get("LABKIT_RERUN_SEED")
    order = random.Random(seed or lab.name).sample(list(lab.items), len(lab.items) // (1 if seed else 2))
    for at, index in enumerate(order):
        source = lab.notebook.cells[index].source
        if index in lab.tasks:
            assert "✓" in lab.run(lab.tasks[index].filled()), f"Cell {index}, after cells {order[:at]}"
            continue
        again = lab.run(source)
        if "# NBVAL_IGNORE_OUTPUT\n" not in source:  # such a cell measures something that varies
            first = text_of(lab.first_outputs(index))
            assert again == first, f"Cell {index}, after cells {order[:at]}, gave\n{again}\nnot\n{first}"


CHECKS = (
    solutions_pass_and_blank_and_wrong_answers_do_not,
    every_control_redraws_its_widget,
    every_chart_has_a_saved_picture_and_a_title,
    outputs_that_are_not_saved_are_those_that_were_published,
    the_saved_lab_gives_away_no_prediction,
    cells_run_again_out_of_order_give_the_same_text,
)


class Check(pytest.Item):
    def __init__(self, *, lab, check, **node):
        super().__init__(**node)
        self.lab = lab
        self.check = check

    def runtest(self):
        if any(item.test_outputs is None for item in self.lab.items.values()):
            pytest.skip("it needs every cell of the lab to have run")
        self.check(self.lab)

    def reportinfo(self):
        return self.path, None, self.name


def checks_of(collector, cell_items):
    lab = Lab(collector, cell_items)
    return [Check.from_parent(collector, name=check.__name__, lab=lab, check=check) for check in CHECKS]
