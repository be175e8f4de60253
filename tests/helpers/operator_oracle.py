"""Compare the fake GPU with real CPU tensors on torch's own samples of its operators, forward and backward.

`python operator_oracle.py [COUNT | NAME ...]` prints, as JSON, how each operator differs: all of them, COUNT
seeded ones, or those named. It needs a process of its own, since torch's test suite changes global settings.
"""

import json
import math
import random
import sys
import tomllib
import unittest
import warnings
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from itertools import accumulate, islice, product
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import labkit

CAUSES = tomllib.loads(Path(__file__).with_name("operator_differences.toml").read_text("utf-8"))["cause"]
SAMPLES_SEEN = 100  # of each operator
SAMPLES_RUN = 5
ELEMENTS = 2**15  # a sample is doubled until an argument or a result has so many
MOST_RESULTS = 16  # or until it has so many results
MOST_DOUBLINGS = 14
# The time that these take grows much faster than their tensors.
COSTLY = (
    "ormqr",
    "lstsq",
    "cosine_similarity",
    "multilabel_margin_loss",
    "conv_transpose",
    "conv3d",
    "bilinear",
    "combinations",
    "unique",
)
COSTLY_ELEMENTS = 2**13
# A peak agrees within this share, plus some bytes for scalars and for the allocator's rounding.
TOLERANCE = 0.02
SLACK = 8192
ROUNDING = 1024  # for each result, and for its gradient
LARGE = 8 * SLACK  # if neither the inputs nor the peak reach this, a comparison of memory says little
FP32 = 4  # bytes


class Outcome(NamedTuple):
    layouts: list  # of the results, and then of the gradients
    peaks: list[int]  # of forward, and of backward if there is one, above the inputs


def operators():
    if not find_spec("expecttest"):  # of which the samples need only a base class
        sys.modules["expecttest"] = SimpleNamespace(TestCase=unittest.TestCase)
    from torch.testing._internal.common_methods_invocations import op_db

    dense = [op for op in op_db if "sparse" not in op.name and "jiterator" not in op.name]
    return [op for op in dense if torch.float32 in op.dtypes and torch.float32 in op.dtypesIfCUDA]


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def as_call(sample):
    return (sample.input, *sample.args), sample.kwargs


def moved(call, device):
    def move(tensor):
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, move, call)
    if "device" in kwargs:
        kwargs["device"] = device
    return tuple(device if isinstance(arg, str) and arg == "cpu" else arg for arg in args), kwargs


# Samples


def chosen_samples(op):
    """The largest sample, and a seeded few with other settings."""
    torch.manual_seed(0)
    random.seed(0)
    numpy.random.seed(0)
    samples = op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd, set_seed=False)
    calls = sorted(map(as_call, islice(samples, SAMPLES_SEEN)), key=size_of)
    scalable = [call for call in calls if size_of(call) > len(tensors(call))] or calls
    by_settings = {str(tree_map_only(torch.Tensor, torch.Tensor.dim, call)): call for call in scalable}
    others = [call for call in by_settings.values() if call is not calls[-1]]
    return [calls[-1], *random.Random(0).sample(others, min(len(others), SAMPLES_RUN - 1))]


def size_of(call):
    return sum(map(torch.numel, tensors(call)))


def doubled(call, grows, with_sizes):
    """Repeat the tensors along the dimensions that `grows` picks. Tuples of sizes may have to follow."""
    largest = max(tensors(call), key=torch.numel, default=None)

    def is_sizes(value):
        return isinstance(value, tuple | list) and bool(value) and all(type(each) is int for each in value)

    def double(leaf):
        if is_sizes(leaf) and with_sizes:
            return tuple(2 * size if size > 1 else size for size in leaf)
        if not (isinstance(leaf, torch.Tensor) and leaf.ndim):
            return leaf
        repeats = [2 if grows(leaf, dim, largest) else 1 for dim in range(leaf.ndim)]
        return leaf.detach().repeat(repeats).requires_grad_(leaf.requires_grad)

    args, kwargs = call
    double_all = partial(tree_map, double, is_leaf=is_sizes)
    return tuple(map(double_all, args)), double_all(kwargs)


# Ways to grow a sample. The first that its operator accepts is used.
GROWTH = (
    lambda x, dim, largest: dim == 0 and x.ndim == largest.ndim > 2 and x.size(0) == largest.size(0),
    lambda x, dim, largest: x.size(dim) > 1,
    lambda x, dim, largest: dim == 0 and x.shape[:1] == largest.shape[:1],
    lambda x, dim, largest: dim == 0 and x is largest,
    lambda x, dim, largest: dim == x.ndim - 1 and x is largest,
)


def extent(op, call):
    """The elements of a call's largest argument or result, and how many results it has."""
    layouts = run(op, *moved(call, "cpu"), lambda: None)
    sizes = [*map(torch.numel, tensors(call)), *(math.prod(shape) for shape, *_ in layouts)]
    return max(sizes, default=0), len(layouts)


def scaled_up(op, call):
    if op.name == "_segment_reduce":  # which crashes if its larger arguments do not suit each other
        return call
    enough = COSTLY_ELEMENTS if any(name in op.name for name in COSTLY) else ELEMENTS
    elements, results = extent(op, call)
    for grows, with_sizes in product(GROWTH, (False, True)):
        with suppress(Exception):
            for _ in range(MOST_DOUBLINGS):
                if elements >= enough or results >= MOST_RESULTS:
                    return call
                larger = doubled(call, grows, with_sizes)
                grown, results = extent(op, larger)
                if size_of(larger) <= size_of(call) and grown <= elements:
                    break
                call = larger
                elements = grown
    return call


# Running


def layout(tensor):
    """The stride of a dimension of one element means nothing."""
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return list(tensor.shape), str(tensor.dtype), strides if tensor.numel() else []


def run(op, args, kwargs, before_backward):
    results = tensors(op.op(*args, **kwargs))
    roots = [result for result in results if result.requires_grad]
    leaves = [tensor for tensor in tensors((args, kwargs)) if tensor.requires_grad]
    if roots and leaves:
        before_backward()
        zeros = list(map(torch.zeros_like, roots))
        results += tensors(torch.autograd.grad(roots, leaves, zeros, allow_unused=True))
    return list(map(layout, results))


def mark_backward():
    with torch.profiler.record_function("backward starts"):
        pass


def run_on_cpu(op, call):
    """torch's profiler sees every call of the CPU's allocator, also from inside a kernel."""
    args, kwargs = moved(call, "cpu")
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        layouts = run(op, args, kwargs, mark_backward)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    peaks = [0]
    for event, held in zip(events, accumulate(event.nbytes() for event in events), strict=True):
        if event.name() == "backward starts":
            peaks.append(held)
        peaks[-1] = max(peaks[-1], held)
    return Outcome(layouts, peaks)


def run_on_fake_gpu(op, call):
    def end_phase():
        peaks.append(torch.cuda.max_memory_allocated() - inputs)
        torch.cuda.reset_peak_memory_stats()

    args, kwargs = moved(call, "cuda")
    peaks = []
    inputs = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    layouts = run(op, args, kwargs, end_phase)
    end_phase()
    return Outcome(layouts, peaks)


def real_cases(op):
    calls = []
    for sample in chosen_samples(op):
        with suppress(RuntimeError):  # a few read the storage around a view, which its copy lacks
            calls.append(scaled_up(op, sample))
    return [(call, run_on_cpu(op, call)) for call in calls]


def refused_calls(op):
    """The calls that torch's tests expect to fail on the CPU, and that do."""
    for error in op.error_inputs("cpu") if op.error_inputs_func else ():
        call = as_call(error.sample_input)
        if any(tensor.is_meta for tensor in tensors(call)):  # which cannot be copied
            continue
        args, kwargs = moved(call, "cpu")
        try:
            op.op(*args, **kwargs)
        except Exception as raised:
            yield call, str(raised).partition("\n")[0][:120]


# Comparing


def differences(real, traced):
    if [each[:2] for each in traced.layouts] != [each[:2] for each in real.layouts]:
        yield "shapes", f"{traced.layouts}, not {real.layouts}"
    elif traced.layouts != real.layouts:
        yield "strides", f"{traced.layouts}, not {real.layouts}"
    for phase, expected, got in zip(("forward", "backward"), real.peaks, traced.peaks, strict=False):
        if abs(got - expected) > TOLERANCE * expected + SLACK + ROUNDING * len(real.layouts):
            yield "more" if got > expected else "less", f"{phase} peaks at {got}, not {expected}"


def compare_one(op, cases, refusals):
    found = {}
    for call, real in cases:
        try:
            found |= differences(real, run_on_fake_gpu(op, call))
        except BaseException as error:  # a trace is stopped by one that is no Exception
            found["raises"] = str(error)[:200]
    accepted = []
    for call, message in refusals:
        args, kwargs = moved(call, "cuda")
        try:
            op.op(*args, **kwargs)
        except Exception:
            continue
        except BaseException:  # the trace stopped, which is not the operator's error
            pass
        accepted.append(message)
    causes = [cause for cause in CAUSES if op.full_name in cause["operators"]]
    return dict(
        differences=found,
        kinds=[cause["kind"] for cause in causes],
        unlisted={how: found[how] for how in found if not any(how in cause["differs"] for cause in causes)},
        is_large=any(max(*real.peaks, FP32 * size_of(call)) >= LARGE for call, real in cases),
        samples=len(cases),
        refused=len(refusals) - len(accepted),
        accepted=accepted,
    )


def take_workspaces():
    """cuBLAS's workspaces have no counterpart on the CPU, so they are allocated before any comparison."""
    weight = torch.ones(2, 2, device="cuda", requires_grad=True)
    weight.register_hook(lambda grad: torch.addmm(grad[0], grad, grad))
    torch.addmm(weight[0], weight, weight).sum().backward()


def compare(chosen):
    real = [(op, real_cases(op), list(refused_calls(op))) for op in chosen]
    with labkit.fake_cuda(allocator="expandable_segments:True"):  # which splits every block to size
        take_workspaces()
        return {op.full_name: compare_one(op, cases, refusals) for op, cases, refusals in real}


def choose(words):
    if not words:
        return operators()
    if words[0].isdigit():
        return random.Random(0).sample(operators(), int(words[0]))
    return [op for op in operators() if op.full_name in words]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(compare(choose(sys.argv[1:])), indent=0))
