"""Modelled time: a roofline for kernels, and latency plus bandwidth for collectives, at measured rates.

A kernel takes the slower of its arithmetic and its memory traffic. A collective takes a ring's latency, plus
its bytes over the slowest link, and across nodes it can use the network cards of all its ranks. FSDP's
collectives run in order beside compute, and those of tp, sp and ep stop it. The CPU is infinitely quick,
except that it waits for a router's counts, so the loss of implicit prefetch is understated.

4-bit weights are unpacked at full bandwidth. Under autocast, peft skips a cast over them, so they can come
out quicker than bf16. The arithmetic of matrix optimizers and an offloaded optimizer's step are not timed. A
class that `estimate` does not follow has no time, unless labkit's transformer has the same matrices, and its
recipes are ranked by their matmuls and collectives.
"""

import math
from typing import NamedTuple

from labkit.hardware import Gpu

GIGA = 1e9
TERA = 1e12
# NCCL's tuning constants for a ring in its Simple protocol, as torch/_inductor/comm_analysis.py quotes them.
START_SECONDS = 8.4e-6
LINK_HOP_SECONDS = 3.4e-6
NETWORK_HOP_SECONDS = 14e-6


def kernel_seconds(gpu: Gpu, nbytes: float, flops: float = 0, width: int = 2, op: str = "") -> float:
    """A kernel waits for the slower of its arithmetic and its memory traffic. `width` is a number's bytes."""
    if width == 4:
        rate = gpu.fp32_tflops
    elif op == "attention" and gpu.attention_tflops:
        rate = gpu.attention_tflops
    else:
        rate = gpu.tflops
    return max(flops / (rate * TERA), nbytes / (gpu.memory_gbs * GIGA))


class ProcessGroup(NamedTuple):
    """The ranks of one collective: how many there are, and how far apart their numbers lie."""

    ranks: int
    stride: int = 1


class Collective(NamedTuple):
    kind: str  # all-gather, reduce-scatter, all-reduce or all-to-all
    nbytes: int  # of the whole tensor or, for an all-to-all, of this rank's rows
    group: ProcessGroup

    def cost(self, gpu: Gpu) -> tuple[float, int]:
        """The seconds that it takes, and the bytes that one rank sends."""
        kind, nbytes, (ranks, stride) = self
        laps = 2 if kind == "all-reduce" else 1
        sent = laps * nbytes * (ranks - 1) // ranks
        together = max(1, min(ranks, gpu.linked // stride))  # on one fast link
        nodes = math.ceil(ranks / together)
        link = gpu.link_gbs * GIGA
        network = gpu.network_gbs * GIGA
        if kind == "all-to-all":  # every rank sends straight to every other
            hop = NETWORK_HOP_SECONDS if nodes > 1 else LINK_HOP_SECONDS
            transfer = nbytes / ranks * max((together - 1) / link, (ranks - together) / network)
            return START_SECONDS + hop + transfer, sent
        if nodes > 1:  # a ring leaves each node once, and can use the network cards of all its ranks there
            bandwidth = network if together == 1 else min(link, together * network)
        elif kind == "all-reduce" and gpu.all_reduce_gbs:
            bandwidth = gpu.all_reduce_gbs * GIGA
        else:
            bandwidth = link
        hops = (ranks - nodes) * LINK_HOP_SECONDS + (nodes - 1) * NETWORK_HOP_SECONDS
        return START_SECONDS + laps * hops + sent / bandwidth, sent
