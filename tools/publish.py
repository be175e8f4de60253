"""Turn a jupytext draft, or a lab itself, into the executed notebook that is committed.

python tools/publish.py /tmp/03_caching_allocator.py       writes notebooks/03_caching_allocator.ipynb
python tools/publish.py notebooks/*.ipynb                  runs the labs again and refreshes their outputs

It formats and runs the cells, and saves a picture in place of each widget. It refuses warnings, paths of your
machine and charts that need the network. A cell that begins with `# Drawing` starts folded, and the site
leaves out one tagged `notebook-only`. No output is saved of a cell that a prediction covers, or that is
tagged `reveals`: the tests compare its digest.
"""

import argparse
import base64
import html
import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jupytext
import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from outputs import DIGEST, digest, html_of, text_of
from PIL import Image

from labkit.common.files import write_atomically
from labkit.course.labs import tasks
from labkit.course.passes import NO_PROGRESS
from labkit.errors import InputError
from labkit.viz.widgets.display import PICTURE_SCALE, SCALE
from labkit.viz.widgets.frames import small_png

ROOT = Path(__file__).resolve().parent.parent
FOLDED = "# Drawing"  # such a cell teaches nothing
IGNORED = "nbval-ignore-output"
METADATA = {
    "kernelspec": {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def formatted(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    """The notebook with ids that do not change from run to run, sorted imports and ruff's layout."""
    notebook.metadata, notebook.nbformat_minor = nbformat.from_dict(METADATA), 5
    for index, cell in enumerate(notebook.cells):
        cell.id = f"cell-{index}"
        tags = [tag for tag in cell.metadata.get("tags", ()) if tag != IGNORED]
        cell.metadata = nbformat.from_dict({"tags": tags} if tags else {})
        if cell.source.startswith(FOLDED):
            cell.metadata.jupyter = {"source_hidden": True}
    text = nbformat.writes(notebook)
    for step in (["check", "--select=I", "--fix-only"], ["format"]):
        command = [sys.executable, "-m", "ruff", *step, "--quiet", "--stdin-filename=notebooks/lab.ipynb"]
        text = subprocess.check_output(command, input=text, encoding="utf-8", cwd=ROOT)
    return nbformat.reads(text, 4)


def shrink(output: nbformat.NotebookNode) -> None:
    """Leave a small picture in place of a widget, which would say 'model not found' until it is run."""
    output.data.pop("application/vnd.jupyter.widget-view+json", None)
    if "image/png" in output.data:
        png = base64.b64decode(output.data["image/png"])
        image = Image.open(io.BytesIO(png))
        if image.mode != "P":
            output.data["image/png"] = small_png(png)
        output.metadata.setdefault("image/png", {"width": round(image.width / SCALE)})


def withhold_answers(notebook: nbformat.NotebookNode) -> None:
    """Leave out each saved output that answers a prediction. Its digest stays, for the tests."""
    covered = 0
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        page = html_of(cell.get("outputs", ()))
        question = re.search(r'<div class="lkp-question">.*?</div>', page, re.S)
        hidden = covered > 0 or "reveals" in tags
        covered -= 1
        if question:
            covered = int(re.findall(r'"covers": (\d+)', html.unescape(page))[0])
            shown = f"{question[0]}<p><i>Run this cell to give your answer.</i></p>"
            stand_in = {"text/html": shown, "text/plain": text_of(cell.outputs).splitlines()[0]}
        elif hidden and cell.get("outputs"):
            stand_in = {"text/plain": "Run this cell once you have made your prediction."}
        else:
            continue
        cell.metadata.tags = [*tags, IGNORED]
        cell.metadata[DIGEST] = digest(cell.outputs)
        cell.outputs = [nbformat.v4.new_output("display_data", stand_in)]


def publish(source: Path, folder: Path) -> Path:
    notebook = formatted(jupytext.read(source))
    tasks(notebook)
    client = NotebookClient(notebook, timeout=600, record_timing=False, store_widget_state=False)
    client.coalesce_streams = True
    client.execute(cwd=str(folder), env={**os.environ, PICTURE_SCALE: str(SCALE), NO_PROGRESS: "1"})
    notebook.metadata = nbformat.from_dict(METADATA)
    for index, cell in enumerate(notebook.cells):
        for output in cell.get("outputs", ()):
            if output.get("name") == "stderr":
                raise InputError(f"cell {index} warns. Remove the cause:\n{output.text}")
            if "data" in output:
                shrink(output)
            text = output.get("text", "") + "".join(
                output.get("data", {}).get(f"text/{kind}", "") for kind in ("plain", "html")
            )
            if "cdn.jsdelivr" in text:
                raise InputError(f"cell {index} needs the network. Wrap its chart in viz.show().")
            for path in (ROOT, Path.home(), Path(sys.prefix), Path(tempfile.gettempdir())):
                if f"{path}{os.sep}" in text:
                    raise InputError(f"cell {index} prints a path of this machine, under {path}.")
    withhold_answers(notebook)
    target = folder / f"{source.stem}.ipynb"
    with write_atomically(target) as file:
        file.write(f"{nbformat.writes(notebook)}\n".encode())
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--to", type=Path, default=ROOT / "notebooks", help="where to run and write the labs")
    arguments = parser.parse_args()
    for source in arguments.sources:
        try:
            target = publish(source, arguments.to)
        except (InputError, CellExecutionError, OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"{source}: {error}")
        print(f"{target.name}: {target.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
