"""`fit` for Llama-3-70B on 64 GPUs: the search against the traces that confirm it. Then a hopeless job."""

import time
from unittest.mock import patch

from labkit import Recipe, Timeline, fit, trace


def main() -> None:
    trace(Recipe("tiny", layers=1))  # imports
    traces = []

    def timed_trace(recipe: Recipe) -> Timeline:
        start = time.process_time()
        timeline = trace(recipe)
        traces.append(time.process_time() - start)
        return timeline

    patch("labkit.tracing.trace.trace", timed_trace).start()
    start = time.process_time()
    options = fit(Recipe("llama3-70b", gpus=64, seq=8192))
    rest = time.process_time() - start - sum(traces)
    print(f"{len(options)} options; {len(traces)} traces of {min(traces):.1f} to {max(traces):.1f} s")
    print(
        f"searching and replays: {rest:.1f} s, {rest / min(traces):.2f}x the quickest trace (target: under 1)"
    )
    start, before = time.process_time(), sum(traces)
    refusal = fit(Recipe("llama3-405b", gpus=8, gpu="rtx-4090"), keep=["offload"])
    assert not refusal, "with offload it fits, and without that it must not"
    seconds, traced = time.process_time() - start, sum(traces) - before
    print(f"nothing fits Llama-3-405B on 8 x rtx-4090, and {refusal.fewest_gpus} would: {seconds:.1f} s")
    print(
        f"  {traced:.1f} s of it tracing; {seconds / traces[0]:.2f}x one trace of the 70B (target: under 1)"
    )


if __name__ == "__main__":
    main()
