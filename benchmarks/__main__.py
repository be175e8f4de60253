"""Every benchmark, each in a process of its own: `python benchmarks`, or `python benchmarks tracing`."""

import os
import subprocess
import sys
from pathlib import Path

NAMES = (
    "accuracy",
    "script_accuracy",
    "titan_accuracy",
    "operators",
    "throughput",
    "tracing",
    "looking_ahead",
    "estimating",
    "fitting",
    "explaining",
    "allocating",
    "redrawing",
    "scrubbing",
)


def main(names: list[str]) -> int:
    if unknown := set(names) - set(NAMES):
        sys.exit(f"There is no benchmark {min(unknown)!r}. Choose from: {', '.join(NAMES)}.")
    failed = False
    for name in names or NAMES:
        print(f"\n== {name}", flush=True)
        script = Path(__file__).with_name(f"{name}.py")
        failed |= subprocess.call([sys.executable, script], env={**os.environ, "OMP_NUM_THREADS": "1"}) != 0
    return int(failed)


sys.exit(main(sys.argv[1:]))
