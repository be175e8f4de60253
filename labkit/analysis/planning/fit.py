"""`labkit.fit`: the fastest recipes that fit, found by estimate and then confirmed by a trace."""

import itertools
from collections.abc import Iterable

from labkit.analysis.planning.fitter import Fitter, room_for
from labkit.analysis.planning.gpu_count import on_more_gpus, shallow_sample
from labkit.analysis.planning.largest import fit_largest
from labkit.analysis.planning.options import Fits, largest_categories
from labkit.analysis.planning.search import Search, kept_fields
from labkit.common.fields import choice
from labkit.common.progress import progress
from labkit.errors import InputError
from labkit.hardware import GPUS
from labkit.recipe import Recipe
from labkit.recipe.limits import check_support, follows_class
from labkit.recipe.stand_in import stand_in
from labkit.simulate.estimate import estimate
from labkit.units import format_bytes
from labkit.verdict import DEFAULT_MARGIN, Margin, read_margin, usable_bytes

_COMPILED = "These were chosen and ordered by eager estimates, and then traced compiled."
_OFFLOADED = (
    "Nothing fits at this precision without offload. It needs memory on the host, and the optimizer's step "
    "on the CPU, often the slowest part, is in no step time. To search without it, use --keep offload."
)


def fit(
    recipe: Recipe,
    *,
    largest: str | None = None,
    keep: Iterable[str] = (),
    free: Iterable[str] = (),
    margin: Margin | str | int = DEFAULT_MARGIN,
) -> Fits:
    """Recipes that train the same tokens a step on the same GPUs, and fit. Fastest first.

    A field that is away from its default is kept, though `batch` may be traded for `microbatches`. `keep`
    names more fields to keep, and `free` names those that may change after all. Precision is given up only
    if nothing fits without that.
    With `largest="seq"` or `"batch"`: the recipe as it is, with the largest value of that field that fits.
    `margin` is the headroom to require, such as "2%" of the card (the default) or "1GiB".

    The search is greedy, so a faster recipe may exist. It tries these in order, each only if nothing before
    it fits:

        1. Microbatches, loss chunks, checkpointing, FSDP's settings, tp, sp and ep. A ddp recipe whose
           strategy is free tries FSDP next. Expandable segments are set if they make room or avoid retries.
        2. Offload, unless the card shares its memory with the CPU. Check the option's host memory against
           your machine. The optimizer's step on the CPU is in no step time.
        3. tp, sp and ep for a transformers class whose shape labkit understands. Its reference model stands
           in, and no script is offered.
        4. Less precision, with each of the above again, as the option's `numerics` says. Under LoRA that is
           16-bit and 4-bit frozen weights, and 8-bit moments last. LoRA is never turned on.

    A compiled recipe is searched by eager estimates, and confirmed by a compiled trace. For a model of over
    eight layers, `fewest_gpus` is modelled, with the allocator's overhead taken from a trace of about four
    layers, and without offload. Run `fit` at that count to confirm it.

    The result's `largest` has the `field`, its `value`, and `too_large`, the smallest value that was traced
    and did not leave the margin. Sequences go in steps of 64 tokens for each rank that shares one. That
    answer may need allocator retries, and its verdict says so.
    """
    if not isinstance(recipe, Recipe):
        raise InputError(f"fit takes a labkit.Recipe, not a {type(recipe).__name__}. Try Recipe('tiny').")
    margin = read_margin(margin)
    if room_for(recipe, margin) <= 0:
        raise InputError(
            f"The margin takes all of the {format_bytes(usable_bytes(recipe))} that is usable. Ask for less."
        )
    if largest is not None:
        return fit_largest(recipe, choice("largest", largest, ("seq", "batch")), margin)

    result = Fits(recipe, margin)
    result.kept = kept_fields(recipe, keep, free)
    if recipe.compile != "none":
        result.notes.append(_COMPILED)
    check_support(stand_in(recipe)[0], "trace")
    with progress("Fitting") as report:
        search = Search(report, result.kept)
        fitter = Fitter(recipe, margin, search)
        # The real class is preferred. labkit's own model stands in if only tp, sp or ep can make room.
        stand_ins = sorted({search.may_stand_in, bool(recipe.outline and recipe.outline.understood)})
        for compromise, may_stand_in in itertools.product(search.compromises(recipe), stand_ins):
            search.may_stand_in = may_stand_in
            for start in search.placements(compromise):
                if options := fitter.options(start):
                    if start.offload and not recipe.offload:
                        result.notes.append(_OFFLOADED)
                    result.offer(options)
                    return result

        obstacle = _obstacle(fitter)
        search.report = lambda status: report(f"nothing fits, so counting the GPUs that would; {status}")
        if more := on_more_gpus(fitter, same_step=False):
            result.fewest_gpus = more.gpus
        advice = _advice_on_gpus(recipe, more or on_more_gpus(fitter, same_step=True))
    result.obstacle = " ".join([obstacle, advice, *_advice_on_fields(recipe, result.kept)])
    result.notes += recipe.assumptions()
    return result


def _obstacle(fitter: Fitter) -> str:
    search = fitter.search
    last_start = search.placements(search.compromises(fitter.recipe)[-1])[-1]
    smallest = search.smallest(last_start)
    timeline = estimate(smallest.replace(microbatches=min(smallest.microbatches, 2), compile="none"))
    peak = timeline.peak_bytes or 0
    parts = ", ".join(f"{size} of {name}" for name, size in largest_categories(timeline)[:3])
    savings = "every other saving" if search.keep else "every saving"
    included = "precision and offload" if smallest.offload else "precision"
    need = "need at least" if smallest.outline and not follows_class(smallest) else "need"
    text = (
        f"Nothing fits. With {savings}, {included} included, tensors {need} {format_bytes(peak)} "
        f"(modelled): {parts}."
    )
    return text if peak > fitter.room else f"{text} In a trace, that does not fit with the margin."


def _advice_on_gpus(recipe: Recipe, more: Recipe | None) -> str:
    if more is None:
        return "No number of these GPUs would do: shorten the sequence, or use a larger card."
    if more.batch == recipe.batch:
        advice = f"With the same batch on each and no change in numerics, {more.gpus} GPUs would do"
    else:
        advice = (
            "More GPUs with the same batch on each would not help. Sharing out this step, "
            f"with batch={more.batch}, microbatches={more.microbatches}, {more.gpus} GPUs would do"
        )
    if recipe.strategy == "ddp":
        advice += " under FSDP"
    if sample := shallow_sample(recipe):
        advice += f" (modelled, and checked by tracing {sample.spec.layers} layers)"
    return f"{advice}."


def _advice_on_fields(recipe: Recipe, kept: list[str]) -> Iterable[str]:
    if kept:
        yield f"To let a kept field change, name it in `free`, as in --free {kept[0]}."
    if recipe.strategy == "ddp":
        if "strategy" in kept and not GPUS[recipe.gpu].shares_memory:
            yield "Only FSDP can offload to the CPU, so that is tried only with --free strategy."
        if not recipe.lora:
            yield "To fine-tune, try training only adapters: lora=16."
