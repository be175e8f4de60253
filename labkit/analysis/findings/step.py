"""Findings about the large tensors of one pass: scores, logits, scratch, old gradients and activations."""

import math

import numpy as np

from labkit.analysis.findings.evidence import MATMUL, NO_ROWS, Evidence, Finding, Mask
from labkit.analysis.findings.loops import pass_starts
from labkit.timeline import Ints
from labkit.units import format_bytes

_LOSS = r"(?i)cross_?entropy|log_?softmax|nll_?loss"
_LOSS_OR_HEAD = _LOSS + r"|[ .]((lm_)?head|logits|loss)$"
_NEARBY = 16  # rows: scaling, masking, a softmax written by hand, a cast and dropout fit in as many
_ADJACENT = 3  # rows: a cast and a reshape may come between a tensor and its successor
_NEARLY_ALL = 0.9
_LEAST_SOFTMAX = 0.001  # of the peak
_MOST_SOFTMAXES = 500  # of different sites or sizes, that are examined
_LENGTHS = np.arange(64, 2**17 + 1)  # of sequences whose scores could matter
_HEAD_RATIO = 8  # the head's output is at least this many times as large as the product before it


def unfused_flex_attention(run: Evidence) -> Finding | None:
    """`flex_attention` runs uncompiled, and its scores are a fifth of the peak."""
    rows = run.clue("unfused_flex") & run.unexplained
    nbytes = run.notable(rows, share=0.2)
    if not nbytes:
        return None
    run.claim(rows)
    cause = (
        "flex_attention is not compiled, so it builds whole score matrices, which grow with the square of "
        f"the length: {format_bytes(nbytes)} at the peak, from {run.place(rows)}."
    )
    remedy = "Call torch.compile(flex_attention), which makes a fused kernel that never stores them."
    return Finding("unfused_flex_attention", nbytes, cause, remedy)


def attention_scores(run: Evidence) -> Finding | None:
    """A softmax between two products."""
    scores = _between_two_products(run)
    if not scores.any():
        scores = _largest_in_attention(run)
    gradients = run.made_in("backward") & run.of("temporaries") & ~run.named(_LOSS)
    reaches_backward = run.made_in("backward") | (run.freed_in("backward") & run.at_peak)
    if reaches_backward[scores].any():
        scores |= gradients & np.isin(run.nbytes, run.nbytes[scores])
    rows = scores & run.unexplained
    nbytes = run.notable(rows, share=0.2)
    if not nbytes:
        return None
    run.claim(rows)
    from_forward = rows & ~gradients
    cause = (
        f"Attention's score matrices, which grow with the square of the length, hold {format_bytes(nbytes)} "
        f"at the peak, from {run.place(from_forward if from_forward.any() else rows)}."
    )
    if run.op("scaled_dot_product_attention|_safe_softmax")[scores].any():
        remedy = (
            "scaled_dot_product_attention fell back to its math backend. For a fused attention kernel, give "
            "it 4-D bf16 or fp16 inputs, and see what sdpa_kernel(SDPBackend.FLASH_ATTENTION) objects to."
        )
    else:
        remedy = (
            "Use a fused attention kernel, which never stores them: F.scaled_dot_product_attention, "
            'need_weights=False in nn.MultiheadAttention, or attn_implementation="sdpa" in transformers. '
            "For a model that cannot use one, checkpoint its blocks."
        )
    return Finding("attention_scores", nbytes, cause, remedy)


def _between_two_products(run: Evidence) -> Mask:
    """Scores come from a batched or square product, go through a softmax, and shrink in a second product."""
    nbytes = run.nbytes
    product = run.op(MATMUL) & ~run.op("linear|addmm")
    batched = run.op("bmm|matmul|einsum")
    backward = run.made_in("backward")
    softmax = run.op(r"(?<!log_)softmax$|\bexp$") & ~run.named(_LOSS_OR_HEAD)
    rows = np.flatnonzero(softmax & (nbytes > _LEAST_SOFTMAX * run.timeline.total.max()))
    _, distinct = np.unique([run.site[rows], nbytes[rows]], axis=1, return_index=True)

    found = run.mask()
    for row in rows[distinct][-_MOST_SOFTMAXES:]:
        size = int(nbytes[row])
        near = np.arange(max(0, row - _NEARBY), min(len(nbytes), row + _NEARBY))
        near = near[product[near] & (backward[near] == backward[row])]
        before = near[(near < row) & np.isin(nbytes[near], [size, size // 2])]  # a softmax may be in fp32
        after = near[(near > row) & (nbytes[near] < size - size // 4)]
        if not before.size or not after.size:
            continue
        square = any(math.isqrt(size // itemsize) ** 2 * itemsize == size for itemsize in (2, 4))
        if square or (batched[before[-1]] and batched[after[0]]):
            for between in range(before[-1], after[0]):
                if nbytes[between] in (2 * size, size, size // 2, size // 4):  # in any dtype, or a mask
                    found |= (run.site == run.site[between]) & (nbytes == nbytes[between])
    return found


def _largest_in_attention(run: Evidence) -> Mask:
    """A snapshot may not name the operations. Scores then have a square size that only attention makes."""
    inside = run.named(r"(?i)attention|attn|softmax") & ~run.named(_LOSS)
    forward = ~run.made_in("backward") & ~run.made_in("optimizer") & (run.allocated > 0)
    forward &= run.of("activations", "temporaries", "unknown")
    rows = inside & forward & run.op(r"^(scaled_dot_product_attention|softmax|dropout|)$")
    if run.watched or run.timeline.origin == "modelled" or not rows.any():
        return run.mask()
    size = run.nbytes[rows].max()
    same = forward & (run.nbytes == size)
    square = (size % (2 * _LENGTHS**2) == 0).any()
    made_twice = (np.diff(np.flatnonzero(same & rows)) <= _ADJACENT).any()  # before and after the softmax
    attends = run.named("(?i)attention|attn")[forward].any()
    is_projection = run.op("linear|mm$")[same].any() or inside[same].mean() < 0.5
    return same & inside if square and made_twice and attends and not is_projection else run.mask()


def logits(run: Evidence) -> Finding | None:
    """The loss's tensors, or a last product far wider than the one before."""
    alive = np.flatnonzero(
        run.unexplained & run.of("activations", "temporaries", "unknown") & (run.allocated > 0)
    )
    rows = alive[(run.named(_LOSS_OR_HEAD) & ~run.of("unknown"))[alive]]
    if rows.size:
        # The logits themselves come just before the loss, at its size or, in half precision, half of it.
        largest = run.nbytes[rows].max()
        before = alive[alive < rows[0]][-_ADJACENT:]
        rows = np.union1d(rows, before[np.isin(run.nbytes[before], [largest, largest // 2])])
    rows = np.union1d(rows, _last_layers_output(run, alive))
    nbytes = run.notable(rows, share=0.25)
    if not nbytes:
        return None
    run.claim(rows)
    if run.backward_follows or run.failures or run.named(_LOSS)[rows].any():
        cause = f"The logits and the loss's copies of them hold {format_bytes(nbytes)} at the peak."
        remedy = "Run the head and the loss a chunk of tokens at a time, and keep no reference to the logits."
    else:
        cause = (
            f"The logits and their copies hold {format_bytes(nbytes)} at the peak, from {run.place(rows)}."
        )
        remedy = (
            "Give the head only the positions that you need (the last, to generate: logits_to_keep=1 in "
            "transformers) or a chunk at a time, and slice before you cast to fp32."
        )
    return Finding("logits", nbytes, cause, remedy)


def _last_layers_output(run: Evidence, alive: Ints) -> Ints:
    """Find the head's output by its shape: the last product of a pass, far wider than the one before."""
    products = run.made_during(*run.peak_stretch, run.op(f"{MATMUL}|embedding$"))
    so_far = products[run.allocated[products] <= run.peak_tick]
    later = products[len(so_far) :]
    if len(so_far) < 2:
        return NO_ROWS
    previous, head = so_far[-2:]
    ends_pass = not later.size or run.site[later[0]] == run.site[products[0]] != run.site[head]
    if not ends_pass or run.nbytes[head] < _HEAD_RATIO * run.nbytes[previous]:
        return NO_ROWS
    if run.failures and not run.op("embedding$")[products].any():
        return NO_ROWS  # any layer is the last of a pass that was cut short
    copies = (alive >= head) | np.isin(run.site[alive], run.site[head : head + 2])
    return alive[copies & np.isin(run.nbytes[alive], [run.nbytes[head], 2 * run.nbytes[head]])]


def foreach_temporaries(run: Evidence) -> Finding | None:
    """The optimizer's scratch sets the peak."""
    nbytes = run.notable(run.at_peak & run.of("temporaries") & run.op("foreach|multi_tensor"))
    if not nbytes or run.timeline.peak_phase != "optimizer":
        return None
    cause = f"The foreach optimizer takes all tensors at once: {format_bytes(nbytes)} of the peak is scratch."
    remedy = "Pass fused=True to the optimizer, or foreach=False, which is slower."
    return Finding("foreach_temporaries", nbytes, cause, remedy)


def unused_gradients(run: Evidence) -> Finding | None:
    """Gradients of weights that no optimizer holds."""
    rows = _never_stepped(run)
    if not rows.any():
        return None
    backwards = run.phases("backward")
    computed = run.alive(backwards[-1].stop - 1 if backwards else run.peak_tick) & run.of("gradients")
    # Small gradients matter too, if they are nearly all the reason for large activations.
    wasted = 0
    if run.size(rows & computed) > _NEARLY_ALL * run.size(computed):
        wasted = run.notable(run.unexplained & run.of("activations"), share=0.2)
    if not wasted and not run.notable(rows & run.unexplained):
        return None
    run.claim(rows)
    rows &= computed if wasted else run.at_peak
    cause = (
        f"{format_bytes(run.size(rows))} of gradients belong to weights that no optimizer in this recording "
        f"steps, from {run.place(rows)}."
    )
    if wasted:
        cause += f" They are nearly all that backward computes from {format_bytes(wasted)} of activations."
    remedy = (
        "Leaving weights out of the optimizer does not freeze them. Call requires_grad_(False) on them, or "
        "run a teacher under torch.no_grad()."
    )
    return Finding("unused_gradients", run.size(rows), cause, remedy)


def _never_stepped(run: Evidence) -> Mask:
    """In a snapshot these are the gradients that last from the first pass on, while others are zeroed."""
    backwards = run.steady_phases("backward")
    if not run.watched and not run.recipe and len(backwards) > 2:
        gradients = run.of("gradients") & ~run.clue("bucket") & run.made_in("backward")
        ends = np.array([phase.stop for phase in backwards])
        zeroed = gradients & (run.freed < backwards[-1].start)
        if len(set(ends.searchsorted(run.allocated[zeroed], "right"))) > 1:
            return gradients & (run.allocated < ends[0]) & (run.freed >= ends[-1])
    return run.clue("never_stepped")


def gradients_in_forward(run: Evidence) -> Finding | None:
    """Old gradients that are not being accumulated: an optimizer has used them, or they go unused."""
    forward = run.latest_start("forward")
    if run.recipe or run.timeline.peak_phase not in ("forward", "backward"):
        return None
    spent = run.clue("stepped") | (run.allocated < max(1, run.latest_start("optimizer")))
    if backward := next((phase for phase in run.steady_phases("backward") if phase.start > forward), None):
        if run.peak_tick > (backward.start + backward.stop) / 2:
            return None  # by now backward would have made most of them afresh
        spent |= run.freed <= backward.start
    rows = run.unexplained & run.of("gradients") & spent & (run.allocated < forward)
    nbytes = run.notable(rows & ~run.clue("bucket") & ~run.op("bucket"))
    if not nbytes:
        return None
    cause = f"{format_bytes(nbytes)} of gradients from an earlier backward stay alive through forward."
    remedy = "Unless you are accumulating them, call zero_grad() before forward, with set_to_none=True."
    return Finding("gradients_in_forward", nbytes, cause, remedy)


def checkpointing_not_running(run: Evidence) -> Finding | None:
    """A module's switch is on, and nothing is recomputed."""
    rows = _kept_for_backward(run)
    nbytes = run.notable(rows, share=0.1, count=3)
    if not nbytes or _recomputes(run):
        return None
    if run.clue("checkpoint_in_eval")[rows].any():
        remedy = "The model is in eval mode, in which it skips checkpointing. Call model.train()."
    elif run.clue("checkpoint_set")[rows].any():
        remedy = "See that forward reads the switch, and calls torch.utils.checkpoint on each block."
    else:
        return None
    run.claim(rows)
    cause = f"Checkpointing is on, but nothing was recomputed: activations hold {format_bytes(nbytes)}."
    return Finding("checkpointing_not_running", nbytes, cause, remedy)


def activations(run: Evidence) -> Finding | None:
    """Half the peak is kept for backward."""
    rows = _kept_for_backward(run)
    nbytes = run.notable(rows, share=0.5, count=3)
    if not nbytes:
        return None
    cause = f"Activations kept for backward hold {format_bytes(nbytes)}, most of the peak."
    smaller = "use smaller microbatches and accumulate gradients"
    if run.recipe and run.recipe.get("batch", 1) == 1:
        smaller = "shorten the sequences"
    remedy = f"Checkpoint the blocks, or {smaller}."
    if run.clue("second_order")[rows].any():
        cause += " Some belong to a backward with create_graph=True, which builds a graph of its own."
        remedy = f"That graph would keep whatever checkpointing recomputed, so {smaller}."
    elif _recomputes(run):
        remedy = f"Checkpointing already runs. Unless it leaves some of each block out, {smaller}."
    elif not run.watched and not run.recipe:
        remedy += " Nothing was recomputed, so if checkpointing is on, see that the model is in train mode."
    if run.watched:
        calls = len(set(pass_starts(run, *run.peak_stretch).searchsorted(run.allocated[rows]).clip(1)))
        if calls > 2:
            cause += f" They come from {calls} calls of the model, with no backward in between."
            remedy = f"If those are microbatches, call backward() after each, not on their sum. {remedy}"
    return Finding("activations", nbytes, cause, remedy)


def _kept_for_backward(run: Evidence) -> Mask:
    """The unexplained activations that a backward pass uses, or would have used but for a failure."""
    needed = run.freed_in("backward")
    recent = run.allocated >= run.peak_stretch[0]
    unused = run.clue("unused_graph")
    if run.backward_follows or (run.failures and not run.watched):
        needed |= recent & ~unused
    elif run.failures and run.op(".").any() and unused[run.at_peak].any():
        needed |= recent
    return run.unexplained & run.of("activations") & needed


def _recomputes(run: Evidence) -> np.bool_:
    return (run.of("activations") & run.made_in("backward") & ~run.clue("second_order")).any()
