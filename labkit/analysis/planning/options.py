"""What `fit` returns, and how it is shown."""

import textwrap
from collections.abc import Collection
from dataclasses import dataclass, field

from labkit.analysis.code import training_code
from labkit.analysis.exports import FORMATS
from labkit.analysis.exports.proof import Exports, withheld_sentences
from labkit.analysis.planning.changes import numerics, outcome, spelled
from labkit.errors import InputError
from labkit.hardware import GPUS
from labkit.recipe import Recipe
from labkit.recipe.stand_in import stand_in
from labkit.throughput import TIME_CAVEAT
from labkit.timeline import Timeline
from labkit.units import format_bytes
from labkit.verdict import Margin, Verdict, usable_bytes

WIDTH = 100


@dataclass(frozen=True)
class Option:
    """A recipe that fits. Its peaks are traced, and its time is modelled.

    Its peaks and warnings are from its trace, and include set-up, as a script's do. `step_seconds` is a
    modelled lower bound, or None. `code` is three functions for `trace_step`. In JSON, `verdict` is the
    verdict's sentence, and `headroom_bytes`, `retries` and `host_bytes` are keys of the option.
    """

    recipe: Recipe
    peak_bytes: int
    peak_reserved_bytes: int
    step_seconds: float | None  # a lower bound; None unless the recipe `has_step_time`
    numerics: str  # what it gives up, if anything
    code: str = field(repr=False)  # three functions for `trace_step`, which use labkit's own model and loop
    verdict: Verdict
    warnings: tuple[str, ...]  # of its trace
    exports: Exports = field(repr=False, compare=False)

    @classmethod
    def of(cls, asked: Recipe, recipe: Recipe, timeline: Timeline, margin: Margin) -> "Option":
        """The option of `recipe`, a variant of the one that was `asked` for, from its trace."""
        exports = Exports(recipe, timeline, margin)
        return cls(
            recipe=recipe,
            peak_bytes=exports.peak_bytes,
            peak_reserved_bytes=timeline.peak_reserved_bytes or 0,
            step_seconds=outcome(recipe).step_seconds if recipe.has_step_time else None,
            numerics=numerics(asked, recipe),
            code=training_code(recipe),
            verdict=exports.verdict,
            warnings=tuple(timeline.warnings),
            exports=exports,
        )

    @property
    def files(self) -> dict[str, str]:
        """By name, the files of every format that is offered. The first use traces their scripts."""
        return self.exports.files()

    @property
    def withheld(self) -> dict[str, str]:
        """Each format that is not in `files`, with the reason."""
        return self.exports.withheld()

    def export(self, format: str) -> dict[str, str]:
        """The files of one format, tracing only that one. If it is withheld, the error says why."""
        if withheld := self.exports.withheld([format]):
            raise InputError(*withheld_sentences(withheld))
        return self.exports.files([format])

    def to_dict(self, formats: Collection[str] = FORMATS) -> dict[str, object]:
        return {
            "recipe": self.recipe.to_dict(),
            "peak_bytes": self.peak_bytes,
            "peak_reserved_bytes": self.peak_reserved_bytes,
            "headroom_bytes": self.verdict.headroom_bytes,
            "retries": self.verdict.retries,
            "host_bytes": self.verdict.host_bytes,
            "verdict": self.verdict.sentence,
            "step_seconds": self.step_seconds,
            "numerics": self.numerics,
            "warnings": list(self.warnings),
            "code": self.code,
            "files": self.exports.files(formats),
            "withheld": self.exports.withheld(formats),
        }


class Fits(list[Option]):
    """The options, fastest first. If there are none, `obstacle` and `fewest_gpus` say why, and what would."""

    def __init__(self, recipe: Recipe, margin: Margin) -> None:
        self.recipe = recipe
        self.margin_bytes = margin.of(GPUS[recipe.gpu])
        self.obstacle = ""
        self.fewest_gpus: int | None = None
        self.largest: dict[str, object] | None = None  # if one was asked for: its field, value and too_large
        self.notes: list[str] = []
        self.kept: list[str] = []  # the choices that the search was not allowed to change

    def offer(self, options: list[Option]) -> None:
        """Add the options, and note what holds for all of them. Each shows its other warnings itself."""
        self.extend(options)
        notes = [stand_in(option.recipe)[1] for option in options]
        notes += [text for text in options[0].warnings if all(text in each.warnings for each in options)]
        if any(option.step_seconds for option in options):
            notes.append(TIME_CAVEAT)
        self.notes += dict.fromkeys(filter(None, notes))

    def to_dict(self, formats: Collection[str] = FORMATS) -> dict[str, object]:
        """This traces the scripts of `formats`, for every option."""
        return {
            "fits": bool(self),
            "options": [option.to_dict(formats) for option in self],
            "overhead_bytes": self.recipe.overhead_bytes,
            "margin_bytes": self.margin_bytes,
            "obstacle": self.obstacle or None,
            "fewest_gpus": self.fewest_gpus,
            "largest": self.largest,
            "kept": self.kept,
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        lines = self._heading()
        for rank, option in enumerate(self, 1):
            lines.append(
                f"\n{rank}. Peak {format_bytes(option.peak_bytes)}, "
                f"{format_bytes(option.peak_reserved_bytes)} reserved (traced)"
            )
            lines += _wrapped(self._details(option), "   ")
        if self and self.notes:
            lines.append("")
        return "\n".join([*lines, *_wrapped([self.obstacle, *self.notes])])

    def _heading(self) -> list[str]:
        recipe = self.recipe
        usable = usable_bytes(recipe)
        why = f"after {format_bytes(recipe.overhead_bytes)} for the CUDA context"
        if usable < GPUS[recipe.gpu].capacity - recipe.overhead_bytes:
            why = "under the allocator's per_process_memory_fraction"
        elif recipe.gpus > 1:
            why += " and NCCL"
        tokens = "" if self.largest else f", {recipe.tokens_per_step:,} tokens a step"
        texts = [
            f"{recipe.spec.name} on {recipe.gpus} x {recipe.gpu}{tokens}",
            f"{format_bytes(usable)} is usable, {why}. The margin is {format_bytes(self.margin_bytes)}.",
        ]
        if self.kept:
            kept = spelled({name: getattr(recipe, name) for name in self.kept})
            texts.append(f"Kept as you set them: {kept}.")
        return _wrapped(texts)

    def _details(self, option: Option) -> list[str]:
        before = self.recipe.to_dict()
        changes = {name: value for name, value in option.recipe.to_dict().items() if value != before[name]}
        texts = [option.verdict.sentence]
        if option.step_seconds:
            texts.append(f"At least {option.step_seconds:.3g} s a step (modelled)")
        texts += [spelled(changes) or "as it is", f"Numerics: {option.numerics or 'unchanged'}"]
        return texts + [warning for warning in option.warnings if warning not in self.notes]


def largest_categories(timeline: Timeline) -> list[tuple[str, str]]:
    """Each category's name and its size at the peak, in words, from the largest down."""
    by_size = sorted(timeline.categories.items(), key=lambda item: -item[1].at_peak)
    return [(name.replace("_", " "), format_bytes(usage.at_peak)) for name, usage in by_size]


def _wrapped(texts: list[str], indent: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(WIDTH, initial_indent=indent, subsequent_indent=indent)
    return [line for text in texts for line in wrapper.wrap(text)]
