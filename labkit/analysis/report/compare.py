"""What changed between two runs. Each is taken at its own peak, by category and by line.

Lines are matched by file name and function, so an edit that only moves them is no change. In JSON,
`change_bytes` is the later peak less the earlier. Each of `categories` has `before`, `after` and `change`. So
does each of the 100 `lines` that changed most, with its `category`, `source`, `module` and `op`. `findings`
has the kinds that are `gone`, `new` and `remaining`. `before` and `after` are the two reports, and `warnings`
says what makes them hard to compare.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from labkit.analysis.findings.owners import Owner, describe, owners
from labkit.analysis.report.base import BaseReport, Contents, Table
from labkit.analysis.report.single import Report
from labkit.timeline import CATEGORIES, Site, Timeline
from labkit.units import format_bytes

MAX_LINES = 100
_SHOWN_LINES = 8
_LINE_NUMBER = re.compile(r"(?<=:)\d+\b|(?<=^cell line )\d+")


class HolderChange(NamedTuple):
    """One holder's bytes in each run. Its place is that in the later run, if it is there."""

    before: int
    after: int
    change: int
    category: str
    source: str
    module: str
    op: str

    @classmethod
    def of(cls, owner: Owner, before: int, after: int) -> "HolderChange":
        return cls(before, after, after - before, owner.category, owner.source, owner.module, owner.op)

    @property
    def place(self) -> str:
        return describe(Site(self.module, self.op, self.source))


def signed(nbytes: int) -> str:
    return f"+{format_bytes(nbytes)}" if nbytes > 0 else format_bytes(nbytes)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(BaseReport):
    before: Report
    after: Report

    @property
    def change_bytes(self) -> int:
        return self.after.held_bytes - self.before.held_bytes

    @cached_property
    def categories(self) -> dict[str, dict[str, int]]:
        changes = {}
        for name in CATEGORIES:
            old = self.before.timeline.categories[name].at_peak
            new = self.after.timeline.categories[name].at_peak
            changes[name] = {"before": old, "after": new, "change": new - old}
        return changes

    @cached_property
    def lines(self) -> list[HolderChange]:
        """The holders that changed, the largest change first."""
        old = _holders_by_function(self.before.timeline)
        new = _holders_by_function(self.after.timeline)
        lines = [line for function in old | new for line in _paired(old[function], new[function])]
        return sorted((line for line in lines if line.change), key=lambda line: (-abs(line.change), line))

    def to_dict(self) -> dict[str, object]:
        return {
            "change_bytes": self.change_bytes,
            "categories": self.categories,
            "lines": [line._asdict() for line in self.lines[:MAX_LINES]],
            "findings": self._kinds(),
            "warnings": self._notes(),
            "before": self.before.to_dict(),
            "after": self.after.to_dict(),
        }

    def contents(self) -> Contents:
        subtitle = f"Before: {self.before.headline()}. After: {self.after.headline()}."
        kinds = self._kinds()
        advice = [
            (f"Gone: {cause}", "") for kind, _, cause, _ in self.before.findings if kind in kinds["gone"]
        ]
        for kind, _, cause, remedy in self.after.findings:
            status = "New" if kind in kinds["new"] else "Still there"
            advice.append((f"{status}: {cause}", remedy))
        timelines = {"After": self.after.timeline, "Before": self.before.timeline}
        return Contents(
            self._headline(), subtitle, self.tables("Before", "After"), advice, self._notes(), timelines
        )

    def tables(self, before_heading: str, after_heading: str) -> list[Table]:
        categories: Table = [("Category", before_heading, after_heading, "Change")]
        for name, sizes in sorted(self.categories.items(), key=lambda item: -abs(item[1]["change"])):
            before, after, change = sizes.values()
            if before or after:
                categories.append((name, format_bytes(before), format_bytes(after), signed(change)))
        lines: Table = [("Holder", "Change", after_heading, "Allocated at")]
        for line in self.lines[:_SHOWN_LINES]:
            lines.append((line.category, signed(line.change), format_bytes(line.after), line.place))
        if rest := self.lines[_SHOWN_LINES:]:
            change = sum(line.change for line in rest)
            after = sum(line.after for line in rest)
            lines.append((f"{len(rest)} more", signed(change), format_bytes(after), ""))
        return [categories, lines] if self.lines else [categories]

    def _kinds(self) -> dict[str, list[str]]:
        old = [finding.kind for finding in self.before.findings]
        new = [finding.kind for finding in self.after.findings]
        return {
            "gone": [kind for kind in old if kind not in new],
            "new": [kind for kind in new if kind not in old],
            "remaining": [kind for kind in new if kind in old],
        }

    def _have_peaks(self) -> bool:
        return self.before.timeline.has_history and self.after.timeline.has_history

    def _headline(self) -> str:
        old = self.before.held_bytes
        new = self.after.held_bytes
        what = "The peak" if self._have_peaks() else "What is held"
        if old == new:
            return f"{what} is the same: {format_bytes(new)}"
        text = f"{what} {'rose' if new > old else 'fell'} by {format_bytes(abs(new - old))}"
        if old:
            text += f" ({abs(new - old) / old:.0%})"
        return f"{text}, from {format_bytes(old)} to {format_bytes(new)}"

    def _notes(self) -> list[str]:
        old = self.before.timeline
        new = self.after.timeline
        notes = []
        if old.origin != new.origin:
            notes.append(
                f"One run is {old.origin} and the other {new.origin}, which explains some of the change."
            )
        if self._have_peaks() and old.peak_phase != new.peak_phase:
            notes.append(
                f"One peak is {_when(old)} and the other {_when(new)}, so the holders are of different "
                "moments."
            )
        notes += [note if note in new.warnings else f"Before: {note}" for note in old.warnings]
        notes += [f"After: {note}" for note in new.warnings if note not in old.warnings]
        return list(dict.fromkeys(notes))


def _when(timeline: Timeline) -> str:
    return f"in {timeline.peak_phase}" if timeline.peak_phase else "outside every phase"


def _location(owner: Owner) -> list[str]:
    """Its file and line, and its module. Only if it has neither does its operation identify it."""
    return [
        describe(Site(source=owner.source, op="" if owner.source or owner.module else owner.op)),
        owner.module,
    ]


def _line_numbers(owner: Owner) -> list[int]:
    return [int(number) for text in _location(owner) for number in _LINE_NUMBER.findall(text)]


def _holders_by_function(timeline: Timeline) -> defaultdict[tuple[str, ...], list[Owner]]:
    """The holders of the peak in the order of their lines, by their category and the rest of their place."""
    holders = defaultdict(list)
    for owner in sorted(owners(timeline, timeline.alive(timeline.peak_tick)), key=_line_numbers):
        function = (_LINE_NUMBER.sub("", text) for text in _location(owner))
        holders[owner.category, *function].append(owner)
    return holders


def _paired(old: list[Owner], new: list[Owner]) -> Iterator[HolderChange]:
    """Match the holders of one function. An edit above them moves their lines, but keeps their order."""
    # What two holders must have in common to be one, from the best evidence to the weakest.
    likenesses: list[Callable[[Owner], object]] = [
        lambda owner: (_line_numbers(owner), owner.op),
        lambda owner: (owner.bytes, owner.op),
        _line_numbers,
    ]
    if [owner.op for owner in old] == [owner.op for owner in new]:
        likenesses = [lambda owner: owner.op]
    for likeness in likenesses:
        waiting = defaultdict(list)
        for owner in new:
            waiting[str(likeness(owner))].append(owner)
        unmatched = []
        for owner in old:
            if alike := waiting[str(likeness(owner))]:
                match = alike.pop(0)
                yield HolderChange.of(match, owner.bytes, match.bytes)
            else:
                unmatched.append(owner)
        old = unmatched
        new = [owner for alike in waiting.values() for owner in alike]
    yield from (HolderChange.of(owner, owner.bytes, 0) for owner in old)
    yield from (HolderChange.of(owner, 0, owner.bytes) for owner in new)
