"""`labkit.sweep`: trying every combination of some recipe fields."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from labkit.analysis.planning.changes import outcome
from labkit.common.fields import choice
from labkit.common.progress import progress
from labkit.errors import InputError, suggest
from labkit.hardware import GPUS
from labkit.recipe import Recipe
from labkit.simulate.estimate import estimate
from labkit.timeline import Timeline

if TYPE_CHECKING:
    import pandas

MAX_ROWS = 10_000
COSTS = ("step_seconds", "exposed_seconds", "collectives", "collective_bytes")
RESULTS = (
    "peak_bytes",
    "peak_reserved_bytes",
    *COSTS,
    "tokens_per_gpu_second",
    "fits",
    "headroom_bytes",
    "best",
    "origin",
    "reason",
)
_WHOLE_NUMBERS = ("peak_bytes", "peak_reserved_bytes", "collectives", "collective_bytes")
Row = dict[str, Any]  # its keys and their types depend on what is swept
Source = Callable[[Recipe], Timeline]


def sweep(recipe: Recipe, /, *, source: str | Source = "estimate", **fields: object) -> "pandas.DataFrame":
    """A row for each combination of the fields' values, from `source`: "estimate" or "trace".

    `best` marks the rows that no other beats on both memory and speed. An impossible one has a `reason`.

    The other columns are the swept fields, `peak_bytes`, `peak_reserved_bytes`, `step_seconds`,
    `exposed_seconds`, `collectives`, `collective_bytes`, `tokens_per_gpu_second`, `fits` and `origin`.
    Compiled rows need "trace". They have no times, and nor have rows on a card that is given by its size.
    Such a row is `best` only if it is the smallest.
    """
    if not isinstance(recipe, Recipe):
        raise InputError(f"sweep takes a labkit.Recipe, not a {type(recipe).__name__}. Try Recipe('tiny').")
    try:
        from labkit.analysis.planning.sweep_table import SweepTable
    except ModuleNotFoundError:
        raise InputError(
            "labkit.sweep gives a DataFrame: pip install pandas, or use `labkit sweep`."
        ) from None
    fixed = {"model": recipe.model, **recipe.changes()}
    rows = sweep_rows(fixed, fields, source if callable(source) else source_named(source))
    return SweepTable(rows).astype(dict.fromkeys(_WHOLE_NUMBERS, "Int64"))


def source_named(name: str) -> Source:
    if choice("source", name, ("estimate", "trace")) == "estimate":
        return estimate
    from labkit.tracing.trace import trace  # only now is torch needed

    return trace


def sweep_rows(fixed: Mapping[str, object], swept: Mapping[str, object], source: Source) -> list[Row]:
    """A row for each combination: the swept fields, then RESULTS. Time is modelled, whatever the source."""
    readers = {field.name: field.metadata["read"] for field in dataclasses.fields(Recipe)}
    for name in swept:
        if name not in readers:
            raise InputError(f"A recipe has no field {name!r}. {suggest(name, readers)}")
    fixed = {name: readers[name](name, value) for name, value in fixed.items() if name not in swept}
    values = [_values(name, given) for name, given in swept.items()]
    count = math.prod(map(len, values))
    if count > MAX_ROWS:
        raise InputError(
            f"That is over the limit of {MAX_ROWS:,} combinations. Sweep fewer values at a time."
        )
    rows = []
    with progress("Sweeping") as report:
        for number, combination in enumerate(itertools.product(*values), 1):
            report(f"{number} of {count}")
            rows.append(_row(fixed, dict(zip(swept, combination, strict=True)), source))
    _mark_best([(row, speed) for row, speed in rows if not row["reason"]])
    return [row for row, _ in rows]


def _values(name: str, given: object) -> list[object]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return [given]
    values = list(itertools.islice(given, MAX_ROWS + 1))
    if not values:
        raise InputError(f"{name}: there are no values to sweep. Give at least one.")
    return values


def _row(fixed: Mapping[str, Any], chosen: Row, source: Source) -> tuple[Row, float]:
    """A row, and the speed by which it is ranked, which is 0 if there is none."""
    row: Row = {
        name: value if isinstance(value, int | float) else str(value) for name, value in chosen.items()
    }
    row |= dict.fromkeys(RESULTS) | {"best": False, "reason": ""}
    try:
        recipe = Recipe(**fixed, **chosen)
        row |= {name: recipe.spec.name if name == "model" else getattr(recipe, name) for name in chosen}
        timeline = source(recipe)
        costs = timeline.info
        if "collectives" not in costs and "step_seconds" not in costs and recipe.compile == "none":
            costs = estimate(recipe).info
    except InputError as error:
        return row | {"reason": str(error)}, 0
    row.update(
        {name: costs.get(name) for name in COSTS},
        peak_bytes=timeline.peak_bytes,
        peak_reserved_bytes=timeline.peak_reserved_bytes,
        fits=timeline.info["fits"],
        headroom_bytes=timeline.info.get("headroom_bytes"),
        origin=timeline.origin,
    )
    tokens = recipe.tokens_per_step / recipe.gpus
    speed = 0.0
    if row["step_seconds"]:
        speed = row["tokens_per_gpu_second"] = tokens / row["step_seconds"]
    elif GPUS[recipe.gpu].has_rates and recipe.compile == "none":  # a class that is ranked, and not timed
        speed = tokens / outcome(recipe).step_seconds
    return row, float(f"{speed:.9g}")  # so that a rounding error decides nothing


def _mark_best(rows: list[tuple[Row, float]]) -> None:
    """The best trade-offs: no other row is as small and as fast, and better at one of the two.

    A row that has no speed can be best only by being the smallest.
    """
    best_peak = None
    best_speed = -math.inf
    for row, speed in sorted(rows, key=lambda pair: (pair[0]["peak_bytes"], -pair[1])):
        if speed > best_speed or (speed == best_speed and row["peak_bytes"] == best_peak):
            row["best"] = True
            best_peak = row["peak_bytes"]
            best_speed = speed
