"""Mistakes in how a model is sharded or replicated, read from the sizes and lifetimes of the buffers."""

from collections import Counter

import numpy as np

from labkit.analysis.findings.evidence import LEAST_SHARE, NO_ROWS, Evidence, Finding
from labkit.timeline import Ints
from labkit.units import format_bytes

_LONGEST_LAYER = 2000  # weights
_MOST_ROOT_WEIGHTS = 4  # the embedding, the head, and the final norm's weight and bias
_VOCABULARY_SHARE = 0.8  # the least that the embedding and the head make up of the root's gradients
_ROUNDING = 1.01  # the most by which a group's weights may exceed the buffer that they are copied from
_FEWEST_IN_LAYER = 4  # weights
_LEAST_PADDING = 1.1  # the ratio of a padded weight to its gradient


def unsynced_gradients(run: Evidence) -> Finding | None:
    """Unsharded gradients that live on into the next forward pass."""
    usage = run.timeline.categories
    starts = np.array([phase.start for phase in run.steady_phases("forward")] + [run.timeline.ticks])
    rows = np.flatnonzero(run.at_peak & run.of("unsharded_gradients") & run.made_in("backward"))
    carried = rows[run.freed[rows] > starts[starts.searchsorted(run.allocated[rows])]]
    if not usage["all_gather"].most or not run.notable(carried):
        return None
    nbytes = usage["unsharded_gradients"].most
    cause = f"Without sync, every GPU accumulates all the gradients unsharded: {format_bytes(nbytes)}."
    how = "sync='every'" if run.recipe else "leave out set_requires_gradient_sync(False) and no_sync()"
    remedy = f"More GPUs will not shrink that. Reduce after every microbatch: {how}."
    return Finding("unsynced_gradients", nbytes, cause, remedy)


def whole_model_gathered(run: Evidence) -> Finding | None:
    """One group holds all the like layers."""
    nbytes = run.timeline.categories["gathered_parameters"].most
    if not _matters(run, nbytes) or not _is_one_group(run):
        return None
    cause = f"The whole model is gathered at once, as one FSDP group: {format_bytes(nbytes)} on every GPU."
    remedy = _with_setting(run, "Call fully_shard on each block before the root", "bucket=1")
    return Finding("whole_model_gathered", nbytes, cause, remedy)


def root_vocabulary(run: Evidence) -> Finding | None:
    """The last reduce-scatter is mostly two gradients of one size, one from the start of backward."""
    backwards = run.steady_phases("backward")
    if not backwards:
        return None
    _, start, stop = backwards[-1]
    buffers = run.made_during(start, stop, run.of("reduce_scatter"))
    nbytes = run.size(buffers[-1:])
    if len(buffers) < 2 or not _matters(run, nbytes) or _is_one_group(run):
        return None
    gradients = np.flatnonzero(run.alive(run.allocated[buffers[-1]]) & run.of("unsharded_gradients"))
    pair = gradients[run.nbytes[gradients].argsort()[-2:]]
    if len(pair) < 2 or np.ptp(run.nbytes[pair]) or run.size(pair) < _VOCABULARY_SHARE * run.size(gradients):
        return None
    # Under tp both are copied just before they are reduced, so their age says nothing. Their group is first.
    root = next(iter(_groups(run)), NO_ROWS)
    if pair.min() > buffers[0] and not len(gradients) == len(root) <= _MOST_ROOT_WEIGHTS:
        return None
    cause = (
        "The embedding and the head share the root group, so backward ends with a "
        f"{format_bytes(nbytes)} reduce-scatter input."
    )
    remedy = _with_setting(run, "Give each its own fully_shard call", "vocab_groups='own'")
    return Finding("root_vocabulary", nbytes, cause, remedy)


def padded_experts(run: Evidence) -> Finding | None:
    """A gathered weight has its padding, and its gradient has none, so their sizes differ."""
    backwards = run.steady_phases("backward")
    if not backwards:
        return None
    _, start, stop = backwards[0]
    gradients = Counter(run.nbytes[run.made_during(start, stop, run.of("unsharded_gradients"))].tolist())
    groups: list[list[int]] = [group.tolist() for group in _groups(run)]
    gathered = Counter(size for group in groups for size in group)

    unmatched = gradients - gathered
    padding: Counter[int] = Counter()  # by the size of a padded weight
    ratio = 1.0
    for padded, count in sorted((gathered - gradients).items(), reverse=True):
        size = max((size for size in unmatched if size < padded and unmatched[size] >= count), default=0)
        unmatched[size] -= count
        if 0 < _LEAST_PADDING * size < padded <= run.timeline.categories["reduce_scatter"].largest:
            padding[padded] = padded - size
            ratio = max(ratio, padded / size)

    def padding_in(group: list[int]) -> int:
        return sum(padding[size] for size in group)

    worst = max(groups, key=padding_in, default=[])
    nbytes = padding_in(worst)
    if 2 * sum(worst) in run.nbytes[run.of("reduce_scatter")]:  # its gradients are reduced in fp32
        nbytes *= 2
    if not _matters(run, nbytes):
        return None
    cause = (
        "FSDP pads dim 0 to a multiple of the ranks, and some weights, such as stacked experts, have too few "
        f"rows, so their buffers are {ratio:.3g} times too large: {format_bytes(nbytes)} of each "
        "reduce-scatter input is padding."
    )
    how = "expert_shard_dim=1" if run.recipe else "pass fully_shard a shard_placement_fn that gives Shard(1)"
    return Finding("padded_experts", nbytes, cause, f"Shard them on dim 1: {how}.")


def hybrid_outputs(run: Evidence) -> Finding | None:
    """Reduce-scatter outputs that are freed only as backward ends. A `.grad` would outlive it."""
    backwards = run.steady_phases("backward")
    backward = next((phase for phase in backwards if phase.start <= run.peak_tick < phase.stop), None)
    if backward is None:
        return None
    _, start, stop = backward
    last_reduction = max(run.allocated[run.made_during(start, stop, run.of("reduce_scatter"))], default=stop)
    outputs = run.at_peak & run.of("gradients") & (run.timeline.stream != 0)
    outputs &= (last_reduction < run.freed) & (run.freed < stop)
    nbytes = run.notable(run.made_during(start, stop, outputs), count=3)
    if not nbytes:
        return None
    cause = (
        "Hybrid sharding keeps each group's reduce-scatter output for the all-reduce between replicas until "
        f"backward ends, beside the gradients themselves: {format_bytes(nbytes)} at the peak."
    )
    remedy = _with_setting(run, "Shard over all the GPUs, with no replicas", "replicas=1")
    if len(backwards) == 1 or not run.recipe:
        remedy += " Unless you accumulate, it is enough to make reduce_dtype that of the stored weights."
    return Finding("hybrid_outputs", nbytes, cause, remedy)


def ddp_buckets(run: Evidence) -> Finding | None:
    """Buckets lie beside the gradients."""
    buckets = run.at_peak & (run.clue("bucket") | run.op("DDP bucket"))
    gradients = run.at_peak & run.of("gradients") & ~buckets & ~run.freed_in("backward")
    nbytes = run.notable(buckets)
    if not nbytes or not run.notable(gradients):
        return None
    cause = f"DDP's buckets hold a second copy of the gradients: {format_bytes(nbytes)}."
    remedy = "Pass gradient_as_bucket_view=True to DistributedDataParallel."
    return Finding("ddp_buckets", nbytes, cause, remedy)


def frozen_gradients(run: Evidence) -> Finding | None:
    """An FSDP1 unit's flat parameter is mostly frozen weights, and has a gradient."""
    rows = run.clue("mostly_frozen") & run.unexplained
    nbytes = run.notable(rows)
    if not nbytes:
        return None
    run.claim(rows)
    cause = (
        "FSDP1 flattens each unit's frozen and trained weights into one parameter, which has one gradient. "
        f"So {format_bytes(nbytes)} of gradients at the peak are mostly for frozen weights."
    )
    remedy = (
        "Wrap the trained weights, such as LoRA's adapters, in units of their own, as peft's "
        "fsdp_auto_wrap_policy does. Or use fully_shard, which keeps each weight apart."
    )
    return Finding("frozen_gradients", nbytes, cause, remedy)


def _matters(run: Evidence, nbytes: int) -> bool:
    peak = run.timeline.peak_bytes
    return peak is not None and nbytes >= max(1, LEAST_SHARE * peak)


def _with_setting(run: Evidence, remedy: str, setting: str) -> str:
    """A remedy, with the recipe's way to say it if a recipe was run."""
    return f"{remedy} ({setting})." if run.recipe else f"{remedy}."


def _groups(run: Evidence) -> list[Ints]:
    """The sizes of each group's gathered weights, which are copied out one after another, in one forward."""
    backwards = run.steady_phases("backward")
    start, stop = run.stretch_before(backwards[0].start - 1) if backwards else run.peak_stretch
    rows = run.made_during(max(start, run.timeline.start), stop, run.of("gathered_parameters"))
    if not rows.size:
        return []
    groups = []
    latest: dict[int, Ints] = {}  # by the number of its weights
    for sizes in np.split(run.nbytes[rows], np.flatnonzero(np.diff(rows) > 1) + 1):
        # Resharding to fewer ranks makes a group again at a fraction of its size, after any groups inside it.
        whole = latest.pop(len(sizes), sizes)
        is_resharded = whole[0] > sizes[0] > 0 and (whole == sizes * (whole[0] // sizes[0])).all()
        if not is_resharded:
            groups.append(sizes)
            latest[len(sizes)] = sizes
    return groups


def _is_one_group(run: Evidence) -> bool:
    """Whether the longest group is a run of like layers, and no other group holds a layer."""
    groups = _groups(run)
    longest = max(groups, key=len, default=NO_ROWS)
    buffer = run.timeline.categories["all_gather"].largest
    if not 0 < longest.sum() <= _ROUNDING * buffer:
        return False
    others = [group for group in groups if group is not longest and len(group) >= _FEWEST_IN_LAYER]
    # With no backward to count by, like groups are one group in many passes unless two are ever in flight.
    in_flight = run.timeline.held(run.of("all_gather") & (run.nbytes == buffer)).max()
    if in_flight == buffer and not run.steady_phases("backward"):
        others = [group for group in others if not np.array_equal(group, longest)]
    return not others and _repeats(longest)


def _repeats(sizes: Ints) -> bool:
    """Whether much of a list of weights' sizes is one layer's, over and over."""
    for period in range(1, min(len(sizes) // 2, _LONGEST_LAYER) + 1):
        breaks = np.flatnonzero(np.r_[True, sizes[period:] != sizes[:-period], True])
        length = np.diff(breaks).max() - 1 + period
        # A block has short repeats of its own, and a model may have layers of two kinds.
        least_share = 0.7 if period < _FEWEST_IN_LAYER else 0.4
        if length >= max(2 * period, _FEWEST_IN_LAYER, least_share * len(sizes)):
            return True
    return False
