"""Traced peak reserved memory against the published H100 runs, as the table in docs/accuracy.md.

A reference transformer is built on the meta device and given to the real `fully_shard`, as rank 0 of a fake
process group. Set-up and two steps run on the fake GPU, which sends every allocation through
`CachingAllocator` on the stream that FSDP2 chose. The second step is shown, but the first shapes the cache.

The model has separate query, key and value projections, rotary embeddings in fp32, keys and values repeated
to the full head count, fused attention, SwiGLU, and a loss on `logits.float()`. Its `zero_grad` opens the
step, it clips its gradients, and its checkpointing is inside the FSDP group.

llama2-7b's log shows 22.73 GiB active, against 20.70 traced. The tensor-parallel runs spanned several nodes
and name no launcher, so their allocator's setting is unknown. Two more rows of their pull request suggest
expandable segments: with tp=8 and batch=32 they logged 70.79 GiB on 32 GPUs and 63.27 GiB on 64. The errors
are -5.6% and -0.4% with the default allocator, and 0.0% and -0.2% with expandable segments. That is an
inference from errors, so both readings stay.

torchtitan's Qwen3 computed its rotary embedding in bf16, and under tensor parallelism it gathered every head
before the query and key norms (pytorch/torchtitan#1867). Both change only tensors inside a checkpointed
block, none of which is alive at the peak, in the backward of the loss. They could still change how the
default allocator's segments are split, which has not been traced.

The compiled deepseek-16b run, which docs/accuracy.md also gives, logged 66.98 GiB. Its routing was
unbalanced, and it used FlexAttention. The compiled llama3-8b run logged 47.65 GiB.
"""

import statistics

from labkit import trace
from labkit.published import published_runs, readings
from labkit.units import GiB


def main() -> None:
    print(
        "| Run | Allocator | In the target | Tensors, traced | Reserved, traced | Reserved, logged | Error |"
    )
    print("|---|---|---|--:|--:|--:|--:|")
    worst: dict[str, float] = {}  # a run with two readings counts by the worse one
    for name, run in published_runs().items():
        recipes = readings(name)
        for recipe in recipes:
            timeline = trace(recipe)
            tensors, reserved = timeline.peak_bytes / GiB, (timeline.peak_reserved_bytes or 0) / GiB
            error = reserved / run.reserved_gib - 1
            if run.in_target:
                worst[name] = max(worst.get(name, 0), abs(error))
            allocator = ("if " if len(recipes) > 1 else "") + (
                "expandable" if recipe.allocator else "default"
            )
            setup = f"[{name}]({run.source}) | {allocator} | {'yes' if run.in_target else 'no'}"
            figures = f"{tensors:.2f} | {reserved:.2f} | {run.reserved_gib:.2f} | {error:+.1%}"
            print(f"| {setup} | {figures} |", flush=True)
    errors = worst.values()
    print(f"\nWorst {max(errors):.1%} (at most 5%), median {statistics.median(errors):.1%} (2.5%)")


if __name__ == "__main__":
    main()
