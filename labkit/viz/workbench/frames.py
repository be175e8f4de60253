"""What the workbench says about a recipe or an uploaded timeline. No widgets are here."""

from contextlib import suppress
from typing import NamedTuple

import labkit
from labkit.analysis.findings.rules import findings
from labkit.analysis.planning.changes import outcome
from labkit.errors import InputError
from labkit.recipe import Recipe
from labkit.recipe.limits import follows_class
from labkit.recipe.stand_in import stand_in
from labkit.simulate.estimate import LEFT_OUT
from labkit.throughput import TIME_CAVEAT
from labkit.timeline import Timeline
from labkit.units import format_bytes
from labkit.verdict import usable_bytes, verdict_of
from labkit.viz.charts.style import spoken
from labkit.viz.charts.timelines import timeline_chart
from labkit.viz.widgets.frames import Frame

DRAWN_MICROBATCHES = 3  # later ones repeat the second
NAMED_SHARE = 0.05  # of the peak
TALLEST_LINE = 3  # times the peak. An axis that reached any higher would squeeze the chart flat.
_HEADROOM = 1.25
_HEADINGS = ["", "Peak of tensors", "Reserved", "Tokens a step", "Step (modelled)"]


class Result(NamedTuple):
    timeline: Timeline
    recipe: Recipe | None = None  # an uploaded snapshot has none
    seconds: float | None = None
    notes: tuple[str, ...] = ()

    def peak(self, nbytes: int) -> str:
        """A peak in words. An estimate is too low for a Hugging Face class whose code it does not follow."""
        recipe = self.recipe
        if self.timeline.origin == "modelled" and recipe and recipe.outline and not follows_class(recipe):
            return f"at least {format_bytes(nbytes)}"
        return format_bytes(nbytes)


def predict(recipe: Recipe, traced: bool) -> Result:
    drawn = recipe.replace(microbatches=min(recipe.microbatches, DRAWN_MICROBATCHES))
    shortened = drawn.microbatches < recipe.microbatches
    drawn, stand_in_note = stand_in(drawn) if traced else (drawn, "")
    timeline = labkit.trace(drawn) if traced else labkit.estimate(drawn)
    seconds = None
    if not traced and not shortened:
        seconds = timeline.info.get("step_seconds")
    elif recipe.has_step_time:
        with suppress(InputError):
            seconds = outcome(recipe).step_seconds

    notes = [_makeup(timeline), stand_in_note]
    if traced or recipe.offload:
        notes.append(verdict_of(timeline).sentence)
    for warning in timeline.warnings:
        if warning not in (TIME_CAVEAT, LEFT_OUT):
            notes.append(warning)
    if not traced:
        notes.append("An estimate counts only tensors. A trace adds what the allocator reserves around them.")
    if shortened:
        notes.append(f"Only {DRAWN_MICROBATCHES} of the microbatches are drawn, since the others are alike.")
    if seconds:
        notes.append(TIME_CAVEAT)
    return Result(timeline, recipe, seconds, tuple(filter(None, notes)))


def frame_of(result: Result, baseline: Result | None) -> Frame:
    timeline, recipe, _, notes = result
    capacity = usable_bytes(recipe) if recipe else 0
    table = [_HEADINGS, _row("This", result)]
    lines = {"The card's capacity": capacity}
    if baseline:
        table.append(_row("Baseline", baseline))
        lines["The baseline"] = baseline.timeline.peak_bytes or 0

    top = max(int(timeline.total.max()), timeline.peak_reserved_bytes or 0)
    in_view = {name: nbytes for name, nbytes in lines.items() if nbytes <= TALLEST_LINE * top}
    remarks = [f"{name} goes above the top of the chart." for name in lines if name not in in_view]
    y_max = _HEADROOM * max(1, top, *in_view.values()) if remarks else None
    if recipe and baseline and baseline.recipe and recipe != baseline.recipe:
        remarks.append(_difference(baseline.recipe, recipe))
    chart = timeline_chart(
        timeline,
        title=_title(result, capacity) if recipe else None,
        subtitle=recipe.describe() if recipe else None,
        capacity=capacity if recipe else None,
        baseline=baseline.timeline if baseline else None,
        y_max=y_max,
    )
    return Frame(chart, text="\n".join([*notes[:1], *remarks, *notes[1:]]), table=table)


def _title(result: Result, usable: int) -> str:
    """Only a trace knows the reserved memory, so only a trace can say that it fits."""
    verdict = verdict_of(result.timeline)
    peak = result.peak(verdict.needed_bytes or 0)
    room = f"{format_bytes(usable)} usable"
    if result.timeline.origin == "traced":
        reserved = format_bytes(result.timeline.peak_reserved_bytes or 0)
        answer = "It fits" if verdict.fits else "It does not fit"
        return f"{answer}: {peak} of tensors and {reserved} reserved, of {room}"
    return f"{'Too large' if verdict.fits is False else 'Not yet confirmed'}: tensors need {peak}, of {room}"


def _row(name: str, result: Result) -> list[str]:
    timeline, recipe, seconds, _ = result
    tensors = result.peak(timeline.total[timeline.peak_tick])
    if timeline.reserved is not None:
        reserved = format_bytes(timeline.reserved.max())
    else:
        reserved = "needs a trace" if timeline.origin == "modelled" else "unknown"
    if not timeline.has_history:
        tensors = f"unknown; {tensors} at the end"
        reserved += " at the end"
    tokens = f"{recipe.tokens_per_step:,}" if recipe else ""
    step = f"at least {seconds:.3g} s" if seconds else ""
    return [f"{name} ({timeline.origin})", tensors, reserved, tokens, step]


def _makeup(timeline: Timeline) -> str:
    """The largest parts of the peak, and the cause of the first finding."""
    parts = sorted(timeline.categories.items(), key=lambda item: -item[1].at_peak)
    least = max(1, NAMED_SHARE * (timeline.peak_bytes or 0))
    sizes = [f"{spoken(name)} {format_bytes(part.at_peak)}" for name, part in parts if part.at_peak >= least]
    causes = [finding.cause for finding in findings(timeline)[:1]]
    return " ".join([f"At the peak: {', '.join(sizes)}.", *causes])


def _difference(before: Recipe, after: Recipe) -> str:
    old, new = ({**recipe.to_dict(), "model": recipe.spec.name} for recipe in (before, after))
    changes = ", ".join(f"{name}={value}" for name, value in new.items() if value != old[name])
    text = f"Changed from the outlined baseline: {changes}."
    if before.tokens_per_step != after.tokens_per_step:
        text += " The tokens in a step differ."
    return text
