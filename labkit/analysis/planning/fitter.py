"""Tracing the search's candidates, and lowering its budget after each that turns out not to fit."""

import dataclasses
import sys

from labkit.allocator import replay
from labkit.analysis.exports.proof import shortened
from labkit.analysis.findings.allocator import with_expandable
from labkit.analysis.planning.options import Option
from labkit.analysis.planning.search import Search, least_bytes
from labkit.hardware import GPUS
from labkit.recipe import Recipe
from labkit.recipe.stand_in import stand_in
from labkit.timeline import Timeline
from labkit.verdict import Margin, conditions_of, decide, usable_bytes, verdict_of

MOST_OPTIONS = 3
MOST_TRACES = 8


def trace_candidate(recipe: Recipe) -> Timeline:
    from labkit.tracing.trace import trace  # only now is torch needed

    return trace(shortened(stand_in(recipe)[0]))


def room_for(recipe: Recipe, margin: Margin) -> int:
    """The bytes that a search aims under. Only a trace's verdict says that a recipe fits."""
    return usable_bytes(recipe) - margin.of(GPUS[recipe.gpu])


class Fitter:
    def __init__(self, recipe: Recipe, margin: Margin, search: Search) -> None:
        self.recipe = recipe  # as it was asked for
        self.margin = margin
        self.search = search
        self.room = room_for(recipe, margin)
        self.budget: float = self.room  # for modelled peaks
        self._tried: dict[Recipe, Option | None] = {}

    def options(self, start: Recipe) -> list[Option]:
        """The variants of `start` that fit, fastest first."""
        self.budget = self.room
        if least_bytes(start) > self.room:
            return []
        found: list[Option] = []
        for attempt in range(MOST_TRACES):
            untried = (each for each in self.search.candidates(start, self.budget) if each not in self._tried)
            candidate = next(untried, None)
            if not found and (candidate is None or attempt == MOST_TRACES - 1):
                candidate = self._last_resort(start)
            if candidate is None or len(found) == MOST_OPTIONS:
                break
            if option := self.confirm(candidate):
                found.append(option)
        return sorted(found, key=lambda option: self.search.seconds(option.recipe))

    def _last_resort(self, start: Recipe) -> Recipe | None:
        """The smallest variant, if it has any chance. Compiled code may need less than its estimate."""
        smallest = self.search.with_fewer_chunks(self.search.smallest(start))
        has_chance = self.search.peak(smallest) <= self.room or start.compile != "none"
        return smallest if has_chance and smallest not in self._tried else None

    def confirm(self, candidate: Recipe) -> Option | None:
        """The option that a candidate gives, if its trace fits with the margin."""
        if candidate in self._tried:
            return self._tried[candidate]
        self.search.report(f"tracing candidate {len(self._tried) + 1}")
        recipe = candidate
        timeline = trace_candidate(candidate)
        self.search.learn(candidate, timeline)
        if verdict_of(timeline).retries or not self._holds(timeline):
            expanded, replayed = self.with_expandable_segments(candidate, timeline)
            if self._holds(replayed) or not self._holds(timeline):
                recipe = expanded
                timeline = replayed
        if self._holds(timeline):
            self._tried[candidate] = Option.of(self.recipe, recipe, timeline, self.margin)
        else:
            self._tried[candidate] = None
            reserved = self.room - self.spare(timeline)
            self.budget = min(self.budget, self.search.needs(candidate) * self.room / reserved)
        return self._tried[candidate]

    def _holds(self, timeline: Timeline) -> bool | None:
        return verdict_of(timeline).holds(self.margin)

    def spare(self, timeline: Timeline) -> int:
        """The headroom that is left after the margin."""
        return (verdict_of(timeline).headroom_bytes or 0) - self.margin.of(GPUS[self.recipe.gpu])

    def with_expandable_segments(self, recipe: Recipe, timeline: Timeline) -> tuple[Recipe, Timeline]:
        """The same run with that setting, if it may be added. Only the allocator has to run again."""
        runs_on_windows = sys.platform == "win32" and recipe.gpus == 1  # several GPUs need NCCL, and so Linux
        if runs_on_windows or "expandable" in recipe.allocator or "allocator" in self.search.keep:
            return recipe, timeline
        recipe = recipe.replace(allocator=with_expandable(recipe.allocator))
        replayed = dataclasses.replace(timeline, reserved=replay(timeline, conf=recipe.allocator).reserved)
        host = verdict_of(timeline).host_bytes or 0
        run = dataclasses.replace(conditions_of(recipe), retries=0, host_bytes=host, host_bytes_at_peak=host)
        return recipe, decide(replayed, run)
