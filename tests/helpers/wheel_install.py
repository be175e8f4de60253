"""The wheel, installed away from the checkout. Its dependencies are this environment's."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from paths import ROOT, STAND_INS


class Installed:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.python_path = os.pathsep.join(map(str, [home / "packages", STAND_INS]))
        build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", home / "dist", ROOT]
        subprocess.run(build, check=True, capture_output=True)  # by way of the source distribution
        with zipfile.ZipFile(next((home / "dist").glob("*.whl"))) as wheel:
            wheel.extractall(home / "packages")
        assert self.python("-c", "import labkit; print(labkit.__file__)").startswith(str(home))

    def python(self, *arguments: str) -> str:
        env = {**os.environ, "PYTHONPATH": self.python_path}
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=self.home, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr
        return done.stdout
