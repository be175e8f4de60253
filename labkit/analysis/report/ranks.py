"""A folder with a file for each rank: a row for each, and why the worst differs from a typical one.

A file's rank comes from its timeline or its name. Logs, scripts and pictures are passed over, and any other
file that cannot be read is named in `warnings`. In JSON, each of `ranks` has `rank`, `file`, `origin`,
`peak_bytes`, `peak_reserved_bytes`, `peak_phase`, `out_of_memory`, `categories` at the peak, and the kinds of
its `findings`. `worst` is the file that ran out of memory or has the highest peak, and `typical` the median
of the others. `why` is a sentence, and `difference` compares the two.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeGuard

from labkit.analysis.report.base import BaseReport, Contents
from labkit.analysis.report.compare import Comparison, signed
from labkit.analysis.report.page import is_our_page
from labkit.analysis.report.single import report_on
from labkit.common.files import PathLike
from labkit.common.progress import progress
from labkit.errors import InputError
from labkit.snapshot.load import load
from labkit.units import format_bytes

ALIKE = 0.01  # of the peak
_OTHER_FILES = re.compile(r"^\.|\.(log|out|err|txt|md|csv|toml|ya?ml|py|sh|png|svg|ipynb)$", re.IGNORECASE)


class Rank(NamedTuple):
    rank: int | None  # None if neither the file nor its name says
    file: str
    origin: str
    peak_bytes: int | None
    peak_reserved_bytes: int | None
    peak_phase: str | None
    out_of_memory: bool
    categories: dict[str, int]  # at the peak or, with no history, at the end
    findings: list[str]  # their kinds

    @property
    def name(self) -> str:
        return self.file if self.rank is None else f"rank {self.rank}"


@dataclass(frozen=True, eq=False, repr=False)
class Ranks(BaseReport):
    ranks: list[Rank]
    worst: Rank  # one that ran out of memory, or else the one with the highest peak
    typical: Rank  # the median of the others
    difference: Comparison  # from the typical rank to the worst
    warnings: list[str]

    def to_dict(self) -> dict[str, object]:
        return {
            "ranks": [row._asdict() for row in self.ranks],
            "worst": self.worst.file,
            "typical": self.typical.file,
            "why": self._why(),
            "difference": self.difference.to_dict(),
            "warnings": self._notes(),
        }

    def contents(self) -> Contents:
        worst = self.difference.after
        headline = f"Worst of {len(self.ranks)}: {self.worst.name}. {worst.headline()}"
        tables = [[("Rank", "Peak", "Reserved", "In", "Mostly", "Findings"), *map(_cells, self.ranks)]]
        if self._differs():
            tables += self.difference.tables(self.typical.name, self.worst.name)
        advice = []
        for kind, _, cause, remedy in worst.findings:
            count = sum(kind in row.findings for row in self.ranks)
            where = f"Only on {self.worst.name}" if count == 1 else f"On {count} of {len(self.ranks)}"
            advice.append((f"{where}: {cause}", remedy))
        timelines = {self.worst.name: worst.timeline, self.typical.name: self.difference.before.timeline}
        return Contents(headline, self._why(), tables, advice, self._notes(), timelines)

    def _differs(self) -> bool:
        return abs(self.difference.change_bytes) > ALIKE * self.difference.before.held_bytes

    def _why(self) -> str:
        if self.worst is self.typical:
            return "There is no other rank to compare it with."
        subject = "It ran out of memory, and" if self.worst.out_of_memory else "It"
        typical = f"{self.typical.name}, the median of the others"
        if not self._differs():
            return f"{subject} is within {ALIKE:.0%} of {typical}."
        change = self.difference.change_bytes
        line = max(self.difference.lines, key=lambda line: line.change * change)
        return (
            f"{subject} holds {format_bytes(abs(change))} {'more' if change > 0 else 'less'} than {typical}. "
            f"The largest difference is {signed(line.change)} of {line.category}, from {line.place}."
        )

    def _notes(self) -> list[str]:
        return [*self.warnings, *self.difference.after.timeline.warnings]


def _cells(row: Rank) -> tuple[str, ...]:
    sizes = ["unknown" if n is None else format_bytes(n) for n in (row.peak_bytes, row.peak_reserved_bytes)]
    mostly = max(row.categories, key=row.categories.__getitem__)
    return row.name, *sizes, row.peak_phase or "-", mostly, ", ".join(row.findings) or "-"


def is_folder(subject: object) -> TypeGuard[PathLike]:
    return isinstance(subject, str | os.PathLike) and os.path.isdir(os.path.expanduser(subject))


def rank_files(folder: PathLike) -> list[Path]:
    try:
        entries = list(Path(folder).expanduser().iterdir())
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the path.") from None
    entries.sort(key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))
    files = [p for p in entries if p.is_file() and not _OTHER_FILES.search(p.name) and not is_our_page(p)]
    if not files:
        inner = [path for path in entries if path.is_dir() and not path.name.startswith(".")]
        hint = f"Name one of its folders, such as {inner[-1]}." if inner else "Put one there for each rank."
        raise InputError(f"{folder} holds no snapshot or timeline. {hint}")
    return files


def explain_folder(folder: PathLike, device: int | None = None) -> Ranks:
    """Only one timeline is in memory at a time, so the two that are compared are read twice."""
    files = rank_files(folder)
    rows = []
    notes = []
    with progress("Reading") as say:
        for file in files:
            say(file.name)
            try:
                rows.append(_read_rank(file, device))
            except InputError as error:
                notes.append(f"Left out, since it cannot be read: {error}")
    if not rows:
        raise InputError(f"{folder} holds no snapshot or timeline that can be read. {notes[0]}")

    named = zip(rows, _ranks_in([row.file for row in rows]), strict=True)
    rows = [row._replace(rank=number) if row.rank is None else row for row, number in named]
    known = [row.rank for row in rows if row.rank is not None]
    if len(known) != len(set(known)):
        notes.append("Several files are of the same rank, so they go by their names.")
        rows = [row._replace(rank=None) for row in rows]
    elif missing := max(known, default=-1) + 1 - len(known):
        notes.append(
            f"There is no file for {missing} of the ranks below {max(known)}, which may have died first."
        )
    rows.sort(key=lambda row: (row.rank is None, row.rank))

    # A rank with no history shows only what it held at the end, which is no peak to compare with.
    worst, *others = sorted(rows, key=_severity, reverse=True)
    others = [row for row in others if row.peak_bytes is not None] or others or [worst]
    typical = others[len(others) // 2]
    reports = [report_on(load(files[0].with_name(row.file), device)) for row in (typical, worst)]
    return Ranks(rows, worst, typical, Comparison(*reports), notes)


def _severity(row: Rank) -> tuple[bool, bool, int]:
    return row.out_of_memory, row.peak_bytes is not None, sum(row.categories.values())


def _ranks_in(names: list[str]) -> list[int | None]:
    """The rank in each name: the number after "rank", or else the only number in which the names differ."""
    marked = [re.search(r"rank[-_ =]?(\d+)", name, re.IGNORECASE) for name in names]
    if any(marked):
        return [int(match[1]) if match else None for match in marked]
    numbers = [map(int, re.findall(r"\d+", name)) for name in names]
    counting = [each for each in zip(*numbers, strict=False) if sorted(each) == list(range(len(names)))]
    return list(counting[0]) if len(counting) == 1 else [None] * len(names)


def _read_rank(file: Path, device: int | None) -> Rank:
    report = report_on(load(file, device))
    timeline = report.timeline
    rank = timeline.info.get("rank")
    return Rank(
        rank if type(rank) is int else None,
        file.name,
        timeline.origin,
        timeline.peak_bytes,
        timeline.peak_reserved_bytes,
        timeline.peak_phase,
        bool(timeline.failures),
        {name: usage.at_peak for name, usage in timeline.categories.items()},
        [finding.kind for finding in report.findings],
    )
