"""Exercises that check themselves.

A lab says `check = exercises.load("01")`, and each exercise cell ends in `check("name", answer)`. The
checkers live out of sight in `support/lab01.py`, beside the notebooks, and so do the answers to the lab's
predictions.

A support file is copied with its lab, so later releases keep whatever it imports. A copy that has none uses
the shipped one. So keep the names in `check.materials`, and give an exercise a new name if its arguments
change. An exercise that is gone gets a plain message.

An answer is blank while a `...` is left in it, and the rest of the lab must run with it there. The solution's
code replaces all of its cell but the `check(...)`. A checker enforces the stated budget, accepts any right
answer, and names a mistake only when the answer shows it.

Passes and the chosen route are noted in `.labkit-progress.json` beside the notebooks, except under pytest or
when LABKIT_NO_PROGRESS is set.
"""

import html
import runpy
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from labkit.common.files import shipped
from labkit.course.blanks import first_gap_left, is_blank
from labkit.course.labs import support_file
from labkit.course.passes import COLORS, MARKS, progress, record_pass
from labkit.course.signposts import Signpost
from labkit.errors import InputError, suggest

__all__ = ["Wrong", "exercise", "load", "prediction", "progress", "require"]

Checker = Callable[..., str | None]


class Wrong(Exception):
    """Raised by a checker, with a message that names the mistake and does not give the answer."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Wrong(message)


@dataclass(frozen=True)
class Exercise:
    checker: Checker
    wrong: Mapping[str, str]
    right: Sequence[str]


def exercise(*, wrong: Mapping[str, str], right: Sequence[str] = ()) -> Callable[[Checker], Exercise]:
    """Mark a checker. It runs the reader's work, and raises Wrong or returns a remark on the result.

    For the tests, `wrong` maps the code of typical wrong answers to words that the reply must contain,
    and `right` lists the code of right answers other than the lab's own solution.
    """
    return lambda checker: Exercise(checker, wrong, right)


@dataclass(frozen=True)
class Prediction:
    ask: Callable[..., object]


def prediction(ask: Callable[..., object]) -> Prediction:
    """Mark a function that works out an answer, and returns a question from `labkit.viz.predict`."""
    return Prediction(ask)


@dataclass(frozen=True, repr=False)
class Verdict:
    name: str
    status: str  # passed, wrong or blank
    message: str

    def __bool__(self) -> bool:
        return self.status == "passed"

    def __repr__(self) -> str:
        return f"{MARKS[self.status]} {self.name}: {self.message}"

    def _repr_html_(self) -> str:
        color = COLORS[self.status]
        style = f"border-left:4px solid {color};background:{color}1a;padding:6px 10px;white-space:pre-wrap"
        return f'<div style="{style}"><b>{MARKS[self.status]}</b> {html.escape(self.message)}</div>'


@dataclass(frozen=True, repr=False)
class Checks:
    """One lab's checkers. Calling it never raises, so Run All carries on."""

    lab: str
    exercises: Mapping[str, Exercise]
    folder: Path
    materials: Mapping[str, Any]  # all that the support file defines, such as its drawing code

    def __call__(self, name: str, /, *work: object, **more: object) -> Verdict:
        if name not in self.exercises:
            present = ", ".join(map(repr, self.exercises))
            message = (
                f"The course no longer has an exercise called {name!r}, so it cannot be checked. "
                f"Compare your answer with the solution. Lab {self.lab} now checks: {present}."
            )
            return Verdict(name, "blank", message)
        answers = [*work, *more.values()]
        if is_blank(answers):
            if line := first_gap_left(self.lab, answers):
                message = f"Partly answered. This line still has a ... in it:\n    {line}"
                return Verdict(name, "blank", message)
            return Verdict(name, "blank", "Not answered yet. Replace each ... and run the cell again.")
        try:
            remark = self.exercises[name].checker(*work, **more)
        except Wrong as mistake:
            return Verdict(name, "wrong", f"Not yet. {mistake}")
        except Exception as error:
            return Verdict(name, "wrong", f"Not yet. Running your answer raised {_describe(error)}")
        record_pass(self.folder, self.lab, name)
        return Verdict(name, "passed", f"Right. {remark or ''}".strip())

    def predict(self, name: str, /, *runs: object, **more: object) -> object:
        """Ask one of the lab's predictions. The other arguments are what its answer is worked out from."""
        found = {key: item for key, item in self.materials.items() if isinstance(item, Prediction)}
        if name not in found:
            raise InputError(f"Lab {self.lab} has no prediction {name!r}. {suggest(name, found)}")
        return found[name].ask(*runs, **more)

    def next_lab(self) -> Signpost:
        return Signpost(self.lab, self.folder)


def load(lab: str) -> Checks:
    """The checkers of a lab, by its number: those beside the notebook, or else those that labkit ships."""
    for folder in (Path.cwd(), shipped("notebooks")):
        path = folder / support_file(lab)
        if path.is_file():
            found = runpy.run_path(str(path))
            checkers = {name: item for name, item in found.items() if isinstance(item, Exercise)}
            return Checks(lab, checkers, Path.cwd(), found)
    raise InputError(f"There is no {support_file(lab)}. Give the lab's number as two digits, such as '01'.")


def _describe(error: Exception) -> str:
    """The error, with the last line of the reader's own code that it passed through."""
    description = f"{type(error).__name__}: {error}"
    frames = traceback.walk_tb(error.__traceback__)
    own = [(frame, number) for frame, number in frames if frame.f_globals.get("__name__") == "__main__"]
    for frame in traceback.StackSummary.extract(iter(own[-1:])):
        if frame.line:
            description += f"\n    {frame.line}"
    return description
