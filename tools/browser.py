"""Run labs in JupyterLab and Chromium with outside requests blocked, and say what a learner would see.

python tools/browser.py 01_peak_memory_triangle --shots /tmp/shots [--dark | --both] [--no-run]
"""

import argparse
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from playwright.sync_api import Page, sync_playwright

from labkit.course.passes import NO_PROGRESS

NOTEBOOKS = Path(__file__).resolve().parent.parent / "notebooks"
TIMEOUT = 300  # seconds; generous, since a slow machine is not a failure
SLIDERS = ".jp-OutputArea .noUi-handle"
TOGGLES = ".labkit-controls .widget-toggle-buttons button:not(.mod-active)"
_SCRIPT = Path(__file__).with_suffix(".js")
_FLAGS = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]


def find_chromium() -> str | None:
    names = [os.environ.get("CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome"]
    return next(filter(None, map(shutil.which, names)), None)


@contextmanager
def offline_page(complaints: list[str], *, dark: bool = False, width: int = 1280) -> Iterator[Page]:
    """A tab that reaches only this machine. Outside requests and script errors go to `complaints`."""

    def outside(url: str) -> bool:
        return urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname != "127.0.0.1"

    def block(route) -> None:
        complaints.append(f"outside request: {route.request.url}")
        route.abort()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_FLAGS)
        viewport, scheme = {"width": width, "height": 900}, "dark" if dark else "light"
        context = browser.new_context(viewport=viewport, color_scheme=scheme, service_workers="block")
        context.route(outside, block)
        context.add_init_script(path=_SCRIPT)
        page = context.new_page()
        page.set_default_timeout(TIMEOUT * 1000)
        page.on("pageerror", lambda error: complaints.append(f"script error: {error}"))
        yield page
        browser.close()


@contextmanager
def server(folder: Path, dark: bool) -> Iterator[str]:
    """A JupyterLab on loopback that shares no settings with the user's. Yields its address."""
    settings = {
        "notebook-extension/tracker": {"windowingMode": "none"},
        "apputils-extension/themes": {"theme": f"JupyterLab {'Dark' if dark else 'Light'}"},
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "docmanager-extension/plugin": {"autosave": False},
    }
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        home, token = Path(name), secrets.token_hex(16)
        for plugin, values in settings.items():
            path = home / "JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))
        folders = "LAB_SETTINGS", "LAB_WORKSPACES", "_CONFIG", "_DATA", "_RUNTIME"
        env = {f"JUPYTER{kind}_DIR": str(home / f"JUPYTER{kind}_DIR") for kind in folders}
        env |= {"JUPYTER_TOKEN": token, "IPYTHONDIR": str(home / "ipython"), NO_PROGRESS: "1"}
        command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
        command += [f"--port={20000 + secrets.randbelow(20000)}", f"--ServerApp.root_dir={folder}"]
        command += ["--expose-app-in-browser", "--LabApp.extension_manager=readonly"]
        with (home / "log").open("w") as log:
            process = subprocess.Popen(
                command, env=os.environ | env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        try:
            log_text = (home / "log").read_text
            deadline = time.monotonic() + TIMEOUT
            while not (port := re.search(r"is running at.*?127.0.0.1:(\d+)/", log_text(), re.S)):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"JupyterLab did not start:\n{log_text()[-2000:]}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port[1]}/lab?token={token}"
        finally:
            process.terminate()  # the server shuts its kernels down
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()


class Lab:
    """One server and one browser, in which notebooks are opened in turn. Nothing is saved unasked."""

    def __init__(self, folder: Path = NOTEBOOKS, *, dark: bool = False, width: int = 1280) -> None:
        self.complaints: list[str] = []
        with ExitStack() as stack:
            address = stack.enter_context(server(folder, dark))
            self.page = stack.enter_context(offline_page(self.complaints, dark=dark, width=width))
            self.page.goto(address)
            self.page.wait_for_function("window.jupyterapp")
            self.page.evaluate("async () => { await jupyterapp.restored; jupyterapp.shell.collapseLeft(); }")
            self.close = stack.pop_all().close

    def open(self, name: str, *, kernel: bool = True) -> None:
        """Close the last notebook and open another. Reading one needs no kernel."""
        # The page keeps the promise, since Chromium may collect one that only its debugger is waiting for.
        begin = "([path, start]) => { driver.opening = driver.open(path, start); }"
        self.page.evaluate(begin, [f"{name}.ipynb", kernel])
        self.page.wait_for_function("driver.opening.then(() => true)")
        if kernel:
            self.page.wait_for_function("driver.idle()")
        self.complaints.clear()

    def run_all(self) -> None:
        """Run every cell, and wait until every widget has drawn or failed."""
        self.page.evaluate("driver.runAll()")
        self.page.wait_for_function("driver.ran && driver.idle()", polling=250)
        self.page.wait_for_function("driver.settled()", polling=250, timeout=60_000)

    def execute(self, code: str) -> None:
        """Run code in the kernel, outside any cell."""
        self.page.evaluate("code => { driver.reply = driver.execute(code); }", code)
        reply = self.page.wait_for_function("driver.reply").json_value()
        if reply["status"] != "ok":
            raise RuntimeError(f"{code}\n\ngave {reply.get('ename')}: {reply.get('evalue')}")

    def predict(self) -> None:
        """Commit to an answer in each prediction, which uncovers the cells below it."""
        self.page.evaluate("driver.predict()")

    def save(self) -> None:
        self.page.evaluate("driver.panel().context.save()")

    def problems(self) -> list[str]:
        return self.complaints + self.page.evaluate("driver.problems()")

    def charts(self) -> int:
        return self.page.evaluate("driver.charts().length")

    def move(self, selector: str = SLIDERS, index: int = 0, *, back: bool = False) -> float | None:
        """Nudge a slider or press a toggle. Milliseconds until its chart changes, or None for never."""
        control = self.page.locator(selector).nth(index)
        control.scroll_into_view_if_needed()
        elapsed = control.evaluate("(control, back) => driver.move(control, back)", back)
        self.page.wait_for_function("driver.idle()")
        return elapsed

    def theme(self, *, dark: bool) -> None:
        self.page.emulate_media(color_scheme="dark" if dark else "light")
        self.page.evaluate("dark => driver.theme(dark)", dark)

    def photograph(self, stem: Path, height: int = 1500) -> list[Path]:
        """Save the notebook as pictures `height` pixels tall."""
        assert self.page.viewport_size
        self.page.set_viewport_size({"width": self.page.viewport_size["width"], "height": height})
        paths, more = [], True
        while more:
            more = self.page.evaluate("top => driver.scroll(top)", len(paths) * (height - 160))
            self.page.wait_for_timeout(300)
            paths.append(stem.with_name(f"{stem.name}-{len(paths) + 1}.png"))
            self.page.screenshot(path=paths[-1])
        return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("labs", nargs="+", type=Path)
    parser.add_argument("--folder", type=Path, default=NOTEBOOKS)
    parser.add_argument("--shots", type=Path, help="a folder for screenshots")
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--both", action="store_true", help="screenshots in both themes, from one run")
    parser.add_argument("--no-run", action="store_true", help="only open: what a learner sees first")
    arguments = parser.parse_args()
    lab, failed = Lab(arguments.folder.resolve(), dark=arguments.dark), False
    try:
        for name in (path.stem for path in arguments.labs):
            lab.open(name)
            if not arguments.no_run:
                lab.run_all()
                print(f"{name}: {lab.charts()} charts", *lab.problems(), sep="\n  ")
                failed |= bool(lab.problems())
            if arguments.shots:
                arguments.shots.mkdir(parents=True, exist_ok=True)
                for index, question in enumerate(lab.page.locator('[data-prediction="open"]').all()):
                    question.screenshot(path=arguments.shots / f"{name}-question-{index + 1}.png")
                lab.predict()
                for dark in (False, True) if arguments.both else (arguments.dark,):
                    lab.theme(dark=dark)
                    print(*lab.photograph(arguments.shots / f"{name}{'-dark' * dark}"), sep="\n")
    finally:
        lab.close()
    sys.exit(failed)


if __name__ == "__main__":
    main()
