"""Findings about copies of the weights. A copy is known by its tensors' sizes, which match the model's."""

from collections import Counter

import numpy as np

from labkit.analysis.findings.evidence import NO_ROWS, Evidence, Finding, Mask, Rows
from labkit.timeline import Ints
from labkit.units import format_bytes

_LEAST_CAST = 0.25  # the share of the weights that autocast must have copied
_TOLERANCE = 0.1  # the share of a model's bytes by which a copy of it may differ


def full_state_dict(run: Evidence) -> Finding | None:
    """Shards are gathered to be saved."""
    rows = run.clue("unsharded") & run.at_peak & ~run.freed_in("backward") & ~run.made_in("optimizer")
    nbytes = run.notable(rows, count=3)
    if not nbytes:
        return None
    run.claim(run.clue("unsharded"))
    cause = f"Gathering a full state dict puts {format_bytes(nbytes)} on this GPU, at {run.place(rows)}."
    remedy = (
        "Save the shards with torch.distributed.checkpoint, or move each tensor to the CPU as it arrives: "
        "StateDictOptions(full_state_dict=True, cpu_offload=True)."
    )
    return Finding("full_state_dict", nbytes, cause, remedy)


def autocast_cache(run: Evidence) -> Finding | None:
    """Casts of the weights that backward does not need, and that all die together when the block ends."""
    weights = run.at_peak & run.of("parameters")
    if not weights.any():
        weights = run.at_peak & run.of("unknown")
    in_forward = run.made_in("forward")
    casts = run.op("_to_copy" if run.watched else r"_to_copy|^(to|linear|conv\w*|matmul|)$")
    casts &= run.unexplained & ~weights & run.of("activations", "temporaries", "unknown")
    casts &= ~run.freed_in("backward") & (in_forward | run.op("_to_copy"))
    rows = np.flatnonzero(casts & np.isin(2 * run.nbytes, run.nbytes[weights]))
    if not rows.size or (run.clue("unused_graph") & run.at_peak & ~casts).sum() > 2:
        return None  # a graph would keep them anyway
    freed = run.freed[rows]
    rows = rows[abs(freed - np.median(freed)) <= 2 * len(rows)]
    others = run.at_peak & in_forward & ~run.mask(rows)
    if not run.watched and others.sum() > max(4, len(rows) // 2):
        return None
    nbytes = run.notable(rows, count=3)
    if not nbytes or not _LEAST_CAST <= 2 * nbytes / run.size(weights) <= 1:
        return None
    if not in_forward[rows].any() and np.diff(rows).max() == 1:
        return None  # they were made in one go, so they are a copy that the code asked for
    run.claim(rows)
    cause = (
        f"Autocast caches a half-precision copy of each weight until its block ends: {format_bytes(nbytes)} "
        "at the peak."
    )
    remedy = "Pass cache_enabled=False to torch.autocast or, for inference alone, cast the model itself."
    return Finding("autocast_cache", nbytes, cause, remedy)


def second_weights(run: Evidence) -> Finding | None:
    """One line holds the model's sizes over again, or a second model is never trained."""
    rows = _copies(run) | (run.clue("second_model") & run.at_peak)
    if not rows.any() and not run.watched:
        rows = run.mask(_untrained_twin(run))
    nbytes = run.notable(rows)
    if not nbytes:
        return None
    run.claim(rows)
    if run.mostly(rows, run.clue("loaded")):
        what = "A loaded checkpoint"
        remedy = 'Load it with map_location="cpu" and mmap=True, and delete it after load_state_dict.'
    else:
        what = "A second set of weights (an average, a teacher or a saved copy)"
        remedy = "Keep an average or a saved copy on the CPU. Hold a teacher in bf16, or shard it as well."
    cause = f"{what} holds {format_bytes(nbytes)} beside the model's own, from {run.place(rows)}."
    return Finding("second_weights", nbytes, cause, remedy)


def _copies(run: Evidence) -> Mask:
    """What one line holds, where that is the model's tensors over again."""
    unknown = run.of("unknown")
    copied = run.of("activations", "temporaries") & run.op("clone|copy|set_|zeros")
    copied |= unknown & run.op("clone|copy|empty|zeros|set_|^to$")
    copied &= ~run.freed_in("backward") & ~run.made_in("optimizer")
    copied |= unknown & run.op("^$") & (run.allocated > 0)
    rows = np.flatnonzero(run.unexplained & (copied | run.clue("copied") | run.clue("loaded")))
    _, line_of_site = np.unique([site.source for site in run.timeline.sites], return_inverse=True)
    lines = line_of_site[run.site[rows]]
    found = run.mask()
    for line in np.flatnonzero(np.bincount(lines) > 1):
        own = rows[lines == line]
        found[own] = run.notable(own) and _is_model_again(run, own)
    return found


def _is_model_again(run: Evidence, rows: Ints) -> bool:
    """Whether `rows` have the sizes of the model's weights, in any precision."""
    parameters = run.at_peak & run.of("parameters")
    if run.watched and run.in_module[parameters].any():
        parameters &= run.in_module  # an optimizer may also hold an input
    others = parameters & ~run.mask(rows)
    model = _sizes(run, others) or _sizes(run, run.at_peak & run.of("gradients"))
    is_declared = others.sum() > 1 and (not run.watched or run.in_module[others].any())
    if not is_declared and (model.total() < 3 or len(model) < 2):
        return False  # it may be an input that is being optimised, and other data has the same size
    gradients = run.timeline.categories["gradients"].most
    if parameters[rows].any() and not 0 < gradients <= (1 + _TOLERANCE) * sum(model.elements()):
        return False  # these are layers that were copied to build one model
    copy = _sizes(run, rows)
    # An fp32 copy beside optimizer state of its own sizes is the master copy, which the optimizer steps.
    may_be_master = not run.watched and copy <= _sizes(run, run.at_peak & run.of("optimizer_state"))
    scales = (1, 0.5) if may_be_master else (1, 0.5, 2)
    return any(_covers(copy, Counter(int(size * scale) for size in model.elements())) for scale in scales)


def _untrained_twin(run: Evidence) -> Ints:
    """Two models built by the same lines, of which one is trained: every size has half as many gradients."""
    backwards = run.steady_phases("backward")
    rows = np.flatnonzero(run.at_peak & run.of("parameters"))
    if run.recipe or not backwards or len(rows) < 4:
        return NO_ROWS
    gradients = run.alive(backwards[-1].stop - 1) & run.of("gradients")
    first, second = np.array_split(rows, 2)
    model = _sizes(run, first)
    trains_one = _covers(_sizes(run, gradients), model) and run.size(gradients) < (1 + _TOLERANCE) * run.size(
        first
    )
    return second if trains_one and model == _sizes(run, second) else NO_ROWS


def _sizes(run: Evidence, rows: Rows) -> Counter[int]:
    """How many of the rows have each size."""
    return Counter(run.nbytes[rows].tolist())


def _covers(sizes: Counter[int], model: Counter[int]) -> bool:
    """Whether nearly all of a model's bytes are in tensors that have a match in `sizes`."""
    return sum((sizes & model).elements()) >= (1 - _TOLERANCE) * sum(model.elements()) > 0
