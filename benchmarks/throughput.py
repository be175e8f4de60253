"""Modelled throughput against the logs of published runs, in tokens for each GPU and second.

These H100s are described as limited to 500 W, and the rates were measured on cards without that limit.
Attention on an H100 is timed at the 608 TFLOP/s of cuDNN, which today's torch chooses there. FlashAttention-2
reaches about 330 (https://github.com/Azure/AI-benchmarking-guide).

Four pairs are ordered wrongly. The plain and the chunked loss are one recipe to labkit, because that run
chunks only the cross-entropy. And the model puts the batch of 2 ahead of three runs with a batch of 1, by 3
to 4%, where the logs put it level with one and 3% behind two. That run comes from a torchtitan two or three
months older.
"""

import itertools
import statistics

from labkit.analysis.planning.changes import outcome
from labkit.throughput import logged_runs


def main() -> None:
    runs = logged_runs()
    ratios = {name: run.step_seconds / outcome(run.recipe).step_seconds for name, run in runs.items()}
    modelled = {name: ratios[name] * run.tokens_per_second for name, run in runs.items()}
    print("| Run | GPUs | Logged | Modelled | Ratio |\n|---|---|--:|--:|--:|")
    for name, run in runs.items():
        setup = f"[{name}]({run.source}) | {run.recipe.gpus} x {run.recipe.gpu}"
        speeds = f"{run.tokens_per_second:,} | {modelled[name]:,.0f}"
        print(f"| {setup} | {speeds} | {ratios[name]:.2f} |")
    median = statistics.median(ratios.values())
    print(f"\nThe median is {median:.3f}, against a target of 1.35: {'ok' if median <= 1.35 else 'MISS'}")
    print("\nPairs with the same model and card, the faster in the logs first:")
    fastest = sorted(runs.items(), key=lambda item: -item[1].tokens_per_second)
    for (first, a), (second, b) in itertools.combinations(fastest, 2):
        if (a.recipe.model, a.recipe.gpu) == (b.recipe.model, b.recipe.gpu):
            logged, ours = (
                a.tokens_per_second / b.tokens_per_second - 1,
                modelled[first] / modelled[second] - 1,
            )
            source = "one source" if a.source == b.source else "two sources"
            mark = "ok  " if ours > 1e-9 else "MISS"
            print(f"{mark} {first}, {second} ({source}): {logged:+.1%}, {ours:+.1%}")


if __name__ == "__main__":
    main()
