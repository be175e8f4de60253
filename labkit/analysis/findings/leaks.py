"""Findings about what a loop leaves behind, whether it trains, evaluates or generates."""

import numpy as np

from labkit.analysis.findings.evidence import Evidence, Finding, Mask
from labkit.analysis.findings.growing import LEAST_GROWTH, growths
from labkit.analysis.findings.loops import loops, pass_starts
from labkit.timeline import Ints
from labkit.units import format_bytes

_NO_GRAD = "Run code that needs no backward under torch.no_grad() or torch.inference_mode()"
_FEW = 4  # allocations
_KEPT_SHARE = 1 / 3  # of all that a pass makes. A pass that keeps more has built a graph.


def reference_cycle(run: Evidence) -> Finding | None:
    """Python's collector freed the tensors. `labkit trace` runs it after the last of `--steps`."""
    # What the current step made is in use, whoever frees it later. A whole model may be collected at the end.
    ticks = np.concatenate([ticks for ticks, _ in loops(run)])
    latest = max(ticks[ticks <= run.peak_tick], default=run.timeline.ticks)
    rows = run.clue("collected") & run.at_peak & (run.allocated > 0) & (run.allocated <= latest)
    rows &= ~run.of("parameters", "optimizer_state", "gradients")
    nbytes = run.notable(rows, count=2)
    if not nbytes:
        return None
    run.claim(run.clue("collected"))
    cause = (
        f"{format_bytes(nbytes)} of the peak sits in reference cycles, and is freed only when Python's "
        f"garbage collector runs. The largest part is allocated at {run.place(rows)}."
    )
    remedy = (
        "Break the cycle that holds those tensors (an object that refers to itself, a closure or a stored "
        "exception), or call gc.collect() after each step. torch.utils.viz._cycles can show the cycle."
    )
    return Finding("reference_cycle", nbytes, cause, remedy)


def growth(run: Evidence) -> Finding | None:
    """Memory that is higher at the same point of every iteration of a loop.

    One place holds more tensors, or one tensor is extended, at the same point of each step or of each pass
    with no backward. It needs 1 KiB a step. Evaluation and generation end, so there it also needs a rate that
    would double the peak within 10,000 passes, or 1,000 beside a KV cache. An optimizer's state and a KV
    cache are not growth. A queue that is still filling when the recording ends cannot be told from a leak.
    """
    largest = max(growths(run), key=lambda each: each.rate * each.iterations, default=None)
    if largest is None:
        return None
    rate, iterations, unit, rows, is_joined = largest
    explained = run.mask(rows) & run.at_peak & ~run.unexplained
    if (is_joined and explained.any()) or run.clue("collected")[explained].any():
        return None  # it is a concatenation or a cycle, which has been named
    run.claim(np.isin(run.site, run.site[rows]) & ~run.freed_in("backward"))
    run.claim(run.clue("among_skipped"))  # where the same loop went on
    cause = (
        f"Memory grows by {format_bytes(rate)} a {unit}, over {iterations} "
        f"{'passes' if unit == 'pass' else 'steps'}. The largest part is allocated at {run.place(rows)}."
    )
    if is_joined:
        remedy = _remedy_for_joining(run, rows)
    elif run.mostly(rows, graph := _unused_graph(run)):
        run.claim(graph)
        cause += f" Each {unit} builds an autograd graph that no backward frees."
        remedy = (
            f"{_NO_GRAD}, and call .item() or .detach().cpu() on what goes into a running total or a list."
        )
    elif run.mostly(rows, graph := run.clue("retained")):
        run.claim(graph)
        cause += " Backward runs with retain_graph=True, so it frees nothing of any step's graph."
        remedy = (
            "Call .detach() on what one step hands to the next, such as a hidden state or a running loss, "
            "and drop retain_graph=True."
        )
    elif unit == "pass":
        remedy = (
            "The outputs pile up. Keep only what you need of each (.item(), or .clone() of a slice, which "
            "would keep the whole tensor), or move it with .cpu()."
        )
    else:
        remedy = (
            "This looks like a leak. Find what keeps those tensors: a list or running total that needs "
            ".item() or .detach().cpu(), a hook, a reference cycle, or a collective that nobody waits for."
        )
    return Finding("growth", rate, cause, remedy)


def concatenation(run: Evidence) -> Finding | None:
    """One line, outside every module, that extends a tensor with `torch.cat` in each iteration of a loop."""
    joins = run.op(r"(cat|concat\w*|stack)$" if run.watched else r"(cat|concat\w*|stack)$|^$")
    joins &= ~run.in_module & ~run.named(r"(?i)cache|past|forward") & ~run.made_in("backward")
    if "extended" in run.timeline.clues:  # a batch that is joined afresh may happen to be longer each time
        joins &= run.extended
    for site in np.unique(run.site[joins & run.unexplained]):
        own = run.site == site
        if not run.timeline.sites[site].op and (np.diff(run.nbytes[own]) < 0).any():
            continue  # with no operation named, only a tensor that never starts over is evidence enough
        latest = run.made_during(0, run.peak_tick + 1, own)[-_FEW:]
        held = own & run.unexplained
        nbytes = run.notable(held, share=0.1)
        if nbytes and _is_chain(run, latest):
            run.claim(own)
            run.extended |= own
            before, after = run.nbytes[latest[-2:]]
            cause = (
                f"A tensor grows by {format_bytes(after - before)} each time it is concatenated, at "
                f"{run.place(held)}. It holds {format_bytes(nbytes)} at the peak."
            )
            return Finding("concatenation", nbytes, cause, _remedy_for_joining(run, latest))
    return None


def _is_chain(run: Evidence, rows: Ints) -> bool:
    """Whether each row is a longer copy of the one before, made in a later iteration of some loop."""
    made = run.allocated[rows]
    freed = run.freed[rows]
    if len(rows) < _FEW or (np.diff(run.nbytes[rows]) < LEAST_GROWTH).any():
        return False
    # Each result outlives the making of the next, which is how it can be an input to it, and no more.
    if (freed[:-1] <= made[1:]).any() or (freed[:-2] > made[2:]).any():
        return False
    # A dense block joins features too, but many times in one iteration.
    return any(np.diff(ticks.searchsorted(made)).all() for ticks, _ in loops(run))


def _remedy_for_joining(run: Evidence, rows: Ints) -> str:
    if run.named(r"trainer_pt_utils\.py")[rows].any():
        return (
            "Trainer keeps every batch's logits for compute_metrics. Reduce them with "
            "preprocess_logits_for_metrics, or set eval_accumulation_steps=1 to move them to the CPU."
        )
    return (
        "torch.cat copies, so the old tensor and the new one exist together. Move each piece off the GPU "
        "with .detach().cpu() and join them there, or write the pieces into a tensor that is allocated once."
    )


def retained_graph(run: Evidence) -> Finding | None:
    """A graph that `retain_graph=True` kept past an optimizer's step, and that no backward frees."""
    rows = run.clue("retained") & run.unexplained & run.of("activations") & ~run.freed_in("backward")
    rows &= run.allocated < run.latest_start("optimizer")
    nbytes = run.notable(rows, count=3)
    if not nbytes:
        return None
    run.claim(rows)
    cause = (
        f"retain_graph=True keeps {format_bytes(nbytes)} of activations after their step's backward. "
        f"The largest part is allocated at {run.place(rows)}."
    )
    remedy = "Drop retain_graph=True from the last backward of each step, so that it frees the graph."
    return Finding("retained_graph", nbytes, cause, remedy)


def unused_graph(run: Evidence) -> Finding | None:
    """No backward reaches a graph."""
    rows = _unused_graph(run) & run.unexplained
    if run.failures:  # the pass that was cut short may have been on its way to a backward
        start, _ = run.stretch_before(run.failures[-1].tick)
        passes = pass_starts(run, start, run.timeline.ticks)
        rows &= run.allocated < (passes[-1] if len(passes) > 1 else start)
    nbytes = run.notable(rows, share=0.1, count=3)
    if not nbytes:
        return None
    run.claim(rows)
    cause = (
        f"Autograd keeps {format_bytes(nbytes)} at the peak for a backward that this recording never runs. "
        f"The largest part is allocated at {run.place(rows)}."
    )
    return Finding("unused_graph", nbytes, cause, f"{_NO_GRAD}. model.eval() does not turn autograd off.")


def _unused_graph(run: Evidence) -> Mask:
    """Rows kept for a backward that never runs. A snapshot shows a pass that keeps much of what it makes."""
    if run.watched:  # a change to a view in place hides its node from the walk of the graph
        return run.clue("unused_graph") & ~run.freed_in("backward")
    rows = run.made_during(*run.peak_stretch, run.made_in("forward") & run.of("activations", "temporaries"))
    used = rows[run.freed_in("backward")[rows]]
    if used.size:  # then only the passes before the first that is used can be at fault
        passes = pass_starts(run, *run.peak_stretch)
        rows = rows[run.allocated[rows] < max(passes[passes <= run.allocated[used[0]]], default=0)]
    elif run.backward_follows:
        return run.mask()
    # Without a graph, a tensor dies within a few operations, unless it is an output or in a cache.
    rows = rows[~run.named(r"(?i)cache|\bcat\b|past")[rows]]
    soon = np.append(run.allocated[rows], [run.timeline.ticks - 1] * _FEW)[_FEW:]
    kept = rows[run.freed[rows] > soon]
    # A graph dies all at once, with nothing allocated in between.
    moment = run.allocated.searchsorted(run.freed[kept])
    kept = kept[np.bincount(moment)[moment] >= _FEW]
    are_close = kept.size and np.median(np.diff(rows.searchsorted(kept))) < _FEW
    return run.mask(kept) if are_close and run.size(kept) > _KEPT_SHARE * run.size(rows) else run.mask()
