"""Where the tests find the project's files."""

from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
DATA = ROOT / "tests" / "data"
NOTEBOOKS = ROOT / "notebooks"
STAND_INS = ROOT / "tests" / "helpers" / "stand_ins"
