"""What every report is made of, and how that is shown as text and as HTML."""

import re
import textwrap
from abc import ABC, abstractmethod
from collections.abc import Callable
from html import escape
from typing import NamedTuple

from labkit.timeline import Timeline

WIDTH = 100

Table = list[tuple[str, ...]]  # the headings, then the rows
_NUMBER = re.compile(r"[-+]?[\d.,]+( [KMGT]?i?B|%)?|unknown|")


class Contents(NamedTuple):
    headline: str
    subtitle: str
    tables: list[Table]
    advice: list[tuple[str, str]]  # causes, each with its remedy or an empty string
    notes: list[str]
    timelines: dict[str, Timeline]  # by name, those that a page lets its reader explore
    verdict: str = ""  # whether it fits, if the report is about one run on one card

    def lines(self, format_table: Callable[[Table], list[str]]) -> list[str]:
        lines = wrap(self.headline) + wrap(self.subtitle) + wrap(self.verdict)
        for table in self.tables:
            lines += ["", *map(_one_line, format_table(table))]
        lines.append("")
        for cause, remedy in self.advice:
            lines += wrap(f"{cause} {remedy}", "* ")
        for note in self.notes:
            lines += wrap(note, "Note: ")
        return lines

    def html_parts(self) -> dict[str, str]:
        items = "".join(f"<li>{escape(cause)} <em>{escape(fix)}</em></li>" for cause, fix in self.advice)
        below = "<br>".join(escape(text) for text in (self.subtitle, self.verdict) if text)
        return {
            "head": f"<p><strong>{escape(self.headline)}</strong><br>{below}</p>",
            "tables": "".join(map(_html_table, self.tables)),
            "advice": f"<ul>{items}</ul>" if items else "",
            "notes": "".join(f"<p><small>{escape(note)}</small></p>" for note in self.notes),
        }


class BaseReport(ABC):
    """It prints as text, and shows itself as tables in a notebook."""

    @abstractmethod
    def to_dict(self) -> dict[str, object]:
        """The report as JSON values. docs/snapshots.md describes the keys."""

    @abstractmethod
    def contents(self) -> Contents: ...

    def __repr__(self) -> str:
        return "\n".join(self.contents().lines(_text_table)).rstrip()

    def _repr_html_(self) -> str:
        body = "".join(self.contents().html_parts().values())
        # These classes stop MathJax from reading a dollar sign in a file's name as the start of a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _numeric_columns(table: Table) -> list[int]:
    return [at for at in range(1, len(table[0])) if all(_NUMBER.fullmatch(row[at]) for row in table[1:])]


def _text_table(table: Table) -> list[str]:
    columns = []
    for index, cells in enumerate(zip(*table, strict=True)):
        align = str.rjust if index in _numeric_columns(table) else str.ljust
        width = max(map(len, cells))
        columns.append([align(cell, width) for cell in cells])
    return ["  ".join(row) for row in zip(*columns, strict=True)]


def _html_table(table: Table) -> str:
    numeric = _numeric_columns(table)

    def row(cells: tuple[str, ...], tag: str) -> str:
        html = ""
        for index, cell in enumerate(cells):
            align = "right;white-space:nowrap" if index in numeric else "left"
            kind = tag if cell else "td"  # an empty corner is no heading
            html += f'<{kind} style="padding:0.15em 0.8em;text-align:{align}">{escape(cell)}</{kind}>'
        return f"<tr>{html}</tr>"

    body = "".join(row(cells, "td") for cells in table[1:])
    return f'<table style="margin:0 0 1em"><thead>{row(table[0], "th")}</thead><tbody>{body}</tbody></table>'


def _printable(text: str) -> str:
    """A name from a file must not be able to steer the terminal."""
    return "".join(char if char.isprintable() else "?" for char in text)


def _one_line(text: str) -> str:
    line = _printable(text.rstrip())
    return line if len(line) <= WIDTH else f"{line[: WIDTH - 3]}..."


def wrap(text: str, lead: str = "") -> list[str]:
    indent = "  " if lead else ""
    return textwrap.wrap(
        _printable(text), WIDTH, initial_indent=lead, subsequent_indent=indent, break_on_hyphens=False
    )
