"""Published scripts on the fake GPU, against what their real GPUs logged.

All four Qwen runs reserved more than their traces. They used an earlier transformers, and the order in which
weights are loaded shapes the cache, but that has not been shown to be the cause. vit-l-autocast ran through
Lightning Fabric on torch 2.1, on a card that is not named, and is rebuilt in plain PyTorch. llama3-8b-lora
ran litgpt's own model on data of varying length, and transformers' Llama stands in for it.

The compiled GPT-2 runs have an eager loss, which holds much of their peak, so they test the partitioner more
than the model of fusion. The GPT-2 runs also generated 50 tokens, which the rebuilt scripts do not. Two
published torchtune runs are not rebuilt, since they do not name their counter.
"""

import runpy
import tomllib
from pathlib import Path

import labkit

SCRIPTS = Path(__file__).with_name("scripts")
RUNS = tomllib.loads((SCRIPTS / "published.toml").read_text("utf-8"))


def errors(name: str) -> dict[str, float]:
    run, functions = RUNS[name], runpy.run_path(str(SCRIPTS / "published.py"))
    with labkit.fake_cuda(run["gpu"], run.get("gpus", 1)):
        traced = functions[run["script"]](**run["arguments"])
    return {counter: traced[counter] / logged - 1 for counter, logged in run["logged"].items()}


def row(name: str, found: dict[str, float]) -> str:
    run = RUNS[name]
    cells = [
        f"{run['logged'][counter] / 2**30:.2f} | {round(found[counter], 3) + 0:+.1%}"
        if counter in found
        else " | "
        for counter in ("allocated", "reserved")
    ]
    return f"| [{name}]({run['source']}) | {run['grade']} | {' | '.join(cells)} |"


def main() -> None:
    print("| Run | Grade | Allocated, logged | Error | Reserved, logged | Error |\n|---|---|--:|--:|--:|--:|")
    for name in RUNS:
        print(row(name, errors(name)), flush=True)


if __name__ == "__main__":
    main()
