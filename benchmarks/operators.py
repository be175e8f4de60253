"""Every operator in torch's `op_db`, on the fake GPU and on real CPU tensors. It takes about two minutes."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

ORACLE = Path(__file__).parents[1] / "tests" / "helpers" / "operator_oracle.py"
# An operator with several causes is counted under the first of these.
KINDS = ("fault", "unexplained", "library", "values", "cuda")


def main() -> int:
    oracle = subprocess.run([sys.executable, ORACLE], capture_output=True, text=True)
    if oracle.returncode:
        sys.exit(oracle.stderr[-2000:])
    results = json.loads(oracle.stdout)
    counts: Counter[str] = Counter()
    surprises = []
    for name, result in results.items():
        if result["unlisted"]:
            surprises.append(f"{name} differs in a way that is not listed: {result['unlisted']}")
        elif result["differences"]:
            counts[min(result["kinds"], key=KINDS.index)] += 1
        elif result["kinds"]:
            surprises.append(f"{name} is listed, and does not differ")
        else:
            counts["the same" if result["is_large"] else "the same, but too small to compare memory"] += 1
    samples = sum(result["samples"] for result in results.values())
    print(f"{len(results)} operators, {samples} samples")
    for kind, count in counts.most_common():
        print(f"{count:5} {kind}")
    accepted = [f"{name}: {message}" for name, result in results.items() for message in result["accepted"]]
    refused = sum(result["refused"] for result in results.values())
    print(f"{refused} of {refused + len(accepted)} bad calls raise. These do not:", *accepted, sep="\n  ")
    print(*surprises, sep="\n")
    return int(bool(surprises))


if __name__ == "__main__":
    sys.exit(main())
