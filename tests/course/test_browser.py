"""The labs as the wheel gives them, in real JupyterLab and Chromium, with outside requests blocked."""

import nbformat
import other_machines
import pytest
from jupyter_lab import reopen, run_notebook
from outputs import text_of
from paths import ROOT

from labkit.course.labs import tasks

LABS = sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))
pytestmark = pytest.mark.slow


class TestLabs:
    @pytest.fixture(scope="class")
    @staticmethod
    def folder(installed):
        """A learner's copy with the solutions filled in, since nbval runs the labs without them."""
        installed.python("-m", "labkit", "labs", "mine", "--no-open", "--solved")
        assert (installed.home / "mine" / "labkit-docs" / "glossary.md").is_file()
        return installed.home / "mine"

    @pytest.fixture(scope="class")
    @staticmethod
    def jupyter(browser, installed, folder):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", installed.python_path)
            lab = browser["Lab"](folder)
        yield lab
        lab.close()

    @pytest.mark.parametrize("name", LABS)
    def test_it_runs_offline_redraws_and_reopens_with_its_pictures(self, browser, jupyter, folder, name):
        saved = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
        pictures = sum(
            "image/png" in o.get("data", ()) for cell in saved.cells for o in cell.get("outputs", ())
        )
        jupyter.open(name)
        if other_machines.has_ranks(name):
            jupyter.execute(other_machines.before_lab("mps"))
        jupyter.run_all()
        assert jupyter.problems() == []
        if other_machines.has_ranks(name):
            jupyter.execute(other_machines.after_lab("mps"))
        jupyter.predict()
        assert jupyter.page.locator('[data-prediction="open"], .lkp-covered').count() == 0
        assert jupyter.page.locator(".labkit-view, [data-figure]").count() >= pictures > 0
        assert jupyter.charts() > 0
        sliders = jupyter.page.locator(browser["SLIDERS"]).count()
        if sliders or jupyter.page.locator(browser["TOGGLES"]).count():
            assert jupyter.move(browser["SLIDERS" if sliders else "TOGGLES"]) is not None
        else:
            assert jupyter.page.locator("[data-figure] [data-scrubber]").count()
        assert jupyter.problems() == []
        if name == "13_make_it_fit":
            self.upload_files(jupyter)
        charts = jupyter.page.locator(".labkit-view:has(svg.marks)").count()
        jupyter.save()
        cells = nbformat.read(folder / f"{name}.ipynb", 4).cells
        answers = [cell for cell in cells if "exercise" in cell.metadata.get("tags", ())]
        for task, answer in zip(tasks(saved), answers, strict=True):
            assert f"✓ {task.name}: " in text_of(answer.outputs)
        assert reopen(jupyter, folder / f"{name}.ipynb", trusted=LABS.index(name) % 2)[1] >= charts

    def test_a_prediction_takes_keys_covers_cells_and_is_remembered(self, jupyter, folder):
        page = run_notebook(
            jupyter, folder / "predicting.ipynb", PREDICTION, "print(2 * 21)", "print('next')"
        )
        answer, following = (page.locator(".jp-OutputArea pre", has_text=text) for text in ("42", "next"))
        assert following.is_visible() and not answer.is_visible()
        page.locator(".lkp input").click()
        page.keyboard.type("21\n")  # outside a text box, JupyterLab would make the cell a heading
        assert "50% too low" in page.inner_text(".lkp") and answer.is_visible()
        jupyter.run_all()
        assert "50% too low" in page.inner_text(".lkp") and jupyter.problems() == []
        jupyter.save()
        jupyter.open("predicting", kernel=False)
        page.get_by_role("button", name="Predict again").click()
        following.wait_for()
        assert answer.count() and not answer.is_visible()

    @staticmethod
    def upload_files(jupyter):
        uploads = {
            "config.json": (
                b'\xef\xbb\xbf{"model_type": "llama", "num_hidden_layers": 2}',
                "config.json on 16",
            ),
            "run.timeline": ((ROOT / "tests" / "data" / "version1.timeline").read_bytes(), "Most ever"),
            "notes.txt": (b"hello" * 2_500_000, "unknown format"),  # more than one of Jupyter's messages
        }
        for name, (content, answer) in uploads.items():
            with jupyter.page.expect_file_chooser() as chooser:
                jupyter.page.locator("button.widget-upload").click()
            chooser.value.set_files({"name": name, "mimeType": "application/octet-stream", "buffer": content})
            jupyter.page.locator(".widget-output").get_by_text(answer).first.wait_for(timeout=90_000)


PREDICTION = """
from labkit.viz import predict

predict.number("What is twice 21?", 42, origin="measured", why="Arithmetic.", covers=1)
"""
