"""What the rules for findings share: a timeline's peak, its phases, and questions about its rows.

A row is one allocation. A set of rows is either a `Mask`, with an entry for every row, or their indices.
"""

import re
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from labkit.analysis.findings.owners import describe, owners
from labkit.timeline import CATEGORIES, PHASES, Ints, Phase, Site, Timeline

Mask = NDArray[np.bool_]
Rows = Mask | Ints

LEAST_SHARE = 0.05  # the share of the peak below which most findings are not reported
NO_ROWS = np.array([], np.int64)
MATMUL = r"(?i)(\b|_)(b|add|baddb)?mm$|matmul$|linear$|einsum$"


class Finding(NamedTuple):
    """`kind` is stable, for programs. `bytes` is how much memory the finding is about."""

    kind: str
    bytes: int
    cause: str
    remedy: str


class Evidence:
    """One run, as the rules see it. A rule calls `claim` on what it explains, and later ones skip that."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.nbytes = timeline.nbytes
        self.allocated = timeline.allocated
        self.freed = timeline.freed
        self.site = timeline.site
        self.failures = timeline.failures
        self.peak_tick = timeline.peak_tick
        self.recipe = timeline.info.get("recipe", {})  # empty unless a recipe was run
        self.at_peak = self.alive(self.peak_tick)
        self.unexplained = self.at_peak.copy()  # the rows of the peak that no rule has claimed
        self.extended = self.clue("extended")  # the rule for concatenation adds those that it infers
        # The recorder saw autograd's graph and the modules. Any other source shows only their effects.
        self.watched = "unused_graph" in timeline.clues

    # Choosing rows

    def mask(self, rows: Rows = NO_ROWS) -> Mask:
        mask = np.zeros(len(self.timeline), bool)
        mask[rows] = True
        return mask

    def alive(self, tick: int) -> Mask:
        return self.mask(self.timeline.alive(tick))

    def clue(self, name: str) -> Mask:
        """The rows of one of the recorder's clues, which measure/clues.py lists."""
        return self.mask(self.timeline.clues.get(name, NO_ROWS))

    def of(self, *categories: str) -> Mask:
        return np.isin(self.timeline.category, list(map(CATEGORIES.index, categories)))

    def op(self, pattern: str) -> Mask:
        """The rows whose operation matches a regular expression."""
        return self._matching(pattern, [site.op for site in self.timeline.sites])

    def named(self, pattern: str) -> Mask:
        """The rows whose module, operation, file or function matches. Folders say nothing about the code."""
        names = [f"{op} {describe(Site(source=line))} {module}" for module, op, line in self.timeline.sites]
        return self._matching(pattern, names)

    @cached_property
    def in_module(self) -> Mask:
        return self._matching(".", [site.module for site in self.timeline.sites])

    def _matching(self, pattern: str, text_of_each_site: list[str]) -> Mask:
        return np.array([re.search(pattern, text) for text in text_of_each_site], bool)[self.site]

    def made_in(self, phase: str) -> Mask:
        return self._phase_codes[self.allocated] == PHASES.index(phase)

    def freed_in(self, phase: str) -> Mask:
        return self._phase_codes[self.freed] == PHASES.index(phase)

    @cached_property
    def _phase_codes(self) -> NDArray[np.int8]:
        codes = np.full(self.timeline.ticks + 1, -1, np.int8)
        for name, start, stop in self.timeline.phases:
            codes[start:stop] = PHASES.index(name)
        return codes

    def made_during(self, start: int, stop: int, among: Mask | None = None) -> Ints:
        rows = np.arange(*self.allocated.searchsorted([start, stop]))
        return rows if among is None else rows[among[rows]]

    # Phases

    def phases(self, name: str) -> list[Phase]:
        return [phase for phase in self.timeline.phases if phase.name == name]

    def steady_phases(self, name: str) -> list[Phase]:
        """The phases with this name, leaving out the warm-up."""
        return [phase for phase in self.phases(name) if phase.stop > self.timeline.start]

    def latest_start(self, name: str) -> int:
        """The tick at which a phase with this name last began before the peak, or 0 if none did."""
        return max((start for _, start, _ in self.phases(name) if start <= self.peak_tick), default=0)

    @cached_property
    def stretches(self) -> list[tuple[int, int]]:
        """The spans of ticks that have no backward pass and no optimizer step in them."""
        others = [phase for phase in self.timeline.phases if phase.name != "forward"]
        starts = [1] + [phase.stop for phase in others]
        stops = [phase.start for phase in others] + [self.timeline.ticks]
        return [(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]

    def stretch_before(self, tick: int) -> tuple[int, int]:
        """The stretch that holds this tick, or else the last one before it."""
        return max((span for span in self.stretches if span[0] <= tick), default=(0, 0))

    @property
    def peak_stretch(self) -> tuple[int, int]:
        return self.stretch_before(self.peak_tick)

    @property
    def backward_follows(self) -> bool:
        """Whether the peak's stretch ends in a backward pass."""
        return self.timeline.phase_at(self.peak_stretch[1]) == "backward"

    # Reporting rows

    def size(self, rows: Rows) -> int:
        return int(self.nbytes[rows].sum())

    def notable(self, rows: Rows, *, share: float = LEAST_SHARE, count: int = 0) -> int:
        """The bytes of `rows` if they are at least this share of the peak and this many, or else 0."""
        peak = self.timeline.peak_bytes
        nbytes = self.size(rows)
        return nbytes if peak and nbytes >= share * peak and len(self.nbytes[rows]) >= count else 0

    def mostly(self, rows: Rows, kind: Mask) -> bool:
        """Whether over half of the bytes of `rows` are of this kind."""
        return 2 * self.size(self.mask(rows) & kind) > self.size(rows)

    def place(self, rows: Rows) -> str:
        """Where most of `rows` were allocated."""
        return owners(self.timeline, rows)[0].place

    def claim(self, rows: Rows) -> None:
        self.unexplained[rows] = False
