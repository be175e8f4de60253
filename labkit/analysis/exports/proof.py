"""Offering a script only if that script, traced, fits the card and reaches the figure that was shown.

It is traced for three steps, as `labkit trace` would trace it. Over three microbatches are lowered to three,
since later ones repeat the second. Each script costs a trace, so it is traced only when it is asked for:
`labkit fit` traces the `train.py` that it prints, `--export` every script of one option, and `--json` every
script of every option. `--format` narrows those, and `labkit.fit` traces none until `files`, `withheld` or
`export` is used.
"""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from labkit.analysis.exports import FORMATS, SCRIPTS, export, read_format, save
from labkit.common.progress import progress
from labkit.errors import InputError
from labkit.hardware import GPUS
from labkit.recipe import Recipe
from labkit.timeline import Timeline
from labkit.units import format_bytes
from labkit.verdict import Margin, Verdict, verdict_of

TOLERANCE = 0.01  # of the peak that was shown
STEPS = 3  # the first makes the optimizer's state, and DDP settles its buckets in the second
TRACED_MICROBATCHES = 3  # later ones repeat the allocations of the second


class Proof(NamedTuple):
    objection: str  # empty if the format is offered
    lacks_room: bool = False


def shortened(recipe: Recipe) -> Recipe:
    """The recipe with no more microbatches than a trace needs."""
    return recipe.replace(microbatches=min(recipe.microbatches, TRACED_MICROBATCHES))


def trace_export(script: Path, recipe: Recipe) -> tuple[Timeline, str]:
    """Trace a script as `labkit trace` would, on the recipe's GPUs. The text is its error, if it had one."""
    from labkit.tracing.scripts.job import ScriptJob
    from labkit.tracing.scripts.process import trace_script

    result = trace_script(ScriptJob(str(script), steps=STEPS, gpu=recipe.gpu, gpus=recipe.gpus), quiet=True)
    return result.timeline, result.error


class Exports:
    """The files of a traced recipe. Each format's script is traced once, when it is first asked for."""

    def __init__(self, recipe: Recipe, timeline: Timeline, margin: Margin) -> None:
        self.recipe = recipe
        self.peak_bytes = int(timeline.total.max())  # set-up counts, as it does in a script's peak
        self.verdict = verdict_of(timeline)
        self.margin = margin
        self._proofs: dict[str, Proof] = {}

    def proof(self, format: str) -> Proof:
        format = read_format(format)
        if format not in self._proofs:
            try:
                self._proofs[format] = self._prove(format) if format in SCRIPTS else Proof("")
            except InputError as refusal:
                self._proofs[format] = Proof(str(refusal))
        return self._proofs[format]

    def withheld(self, formats: Iterable[str] = FORMATS) -> dict[str, str]:
        """Those of `formats` that are not offered, each with its reason."""
        return {format: reason for format in formats if (reason := self.proof(format).objection)}

    def files(self, formats: Iterable[str] = FORMATS) -> dict[str, str]:
        """By name, the files of those of `formats` that are offered."""
        files: dict[str, str] = {}
        for format in formats:
            if not self.proof(format).objection:
                files |= export(self.recipe, format)
        return files

    def _prove(self, format: str) -> Proof:
        name = SCRIPTS[format]
        files = export(shortened(self.recipe), format)
        if not self.verdict.holds(self.margin):
            return self._no_room("The recipe itself", self.verdict)
        with progress("Exporting") as report, tempfile.TemporaryDirectory() as folder:
            report(f"tracing {name}")
            timeline, error = trace_export(save(files, folder) / name, self.recipe)
        if error:
            return Proof(f"{name} could not be traced. {error}")
        verdict = verdict_of(timeline)
        if verdict.fits is None:
            return Proof(f"The trace of {name} has no verdict. {verdict.sentence}")
        if not verdict.holds(self.margin):
            return self._no_room(name, verdict)
        peak = timeline.peak_bytes or 0
        if abs(peak - self.peak_bytes) > TOLERANCE * self.peak_bytes:
            return Proof(
                f"Traced, {name} peaks at {format_bytes(peak)}, which is not within {TOLERANCE:.0%} of the "
                f"{format_bytes(self.peak_bytes)} shown."
            )
        return Proof("")

    def _no_room(self, subject: str, verdict: Verdict) -> Proof:
        margin = format_bytes(self.margin.of(GPUS[self.recipe.gpu]))
        return Proof(f"{subject} does not leave the margin of {margin}. {verdict.sentence}", lacks_room=True)


def withheld_sentences(withheld: dict[str, str]) -> list[str]:
    return [f"The {format} format is withheld. {reason}" for format, reason in withheld.items()]
