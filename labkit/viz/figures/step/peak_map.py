"""A map of where the peak falls, over models and numbers of tokens, beside the curve of the chosen point."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from labkit.errors import InputError
from labkit.timeline import CATEGORIES, Timeline
from labkit.units import format_bytes
from labkit.viz.charts.style import COLORS
from labkit.viz.figures.layout import Rect, label_below, label_left, legend_entry, panel_title
from labkit.viz.figures.peaks import peak_of
from labkit.viz.figures.player import Control, Figure, Panel, Scene
from labkit.viz.figures.shapes import INK, PAPER, Shape, Shapes, box, centred, dot, line
from labkit.viz.figures.step.curve import Plot, category_band, largest_first, step_span

MAX_SIDE = 12  # models, and numbers of tokens
# Each place has the colour of what makes a peak there, and shorter names for a narrow region of the map.
_PLACES = {
    "at the apex": (COLORS["activations"], ["at the apex", "apex"]),
    "in a recomputed block": ("#F7D27E", ["in a recomputed block", "recomputing", "tooth"]),
    "in the loss": (COLORS["temporaries"], ["in the loss", "loss"]),
    "partway through backward": (COLORS["unsharded_gradients"], ["mid-backward", "mid"]),
    "at the end of backward": (COLORS["gradients"], ["end of backward", "end"]),
    "in the optimizer": (COLORS["optimizer_state"], ["in the optimizer", "optimizer", "opt"]),
}
_KEPT = ("parameters", "optimizer_state", "gradients", "activations")
_PHASES = {"forward": 20, "backward": 32, "optimizer": 16}  # the points of the curve in each
_PANELS = [Panel("map", 430, 336, drag=True), Panel("curve", 440, 336)]
_MAP = Rect(122, 44, 306, 252)
_CURVE = _MAP.between(0, 388)


class _Point(NamedTuple):
    """What one point of the map shows."""

    origin: str
    place: str
    caption: str
    curve: list[Shape]


def peak_place(timeline: Timeline) -> str:
    """Name the place where a step's peak falls, such as "at the apex".

    Forward and the first quarter of backward count as the apex, and its last quarter as the end of backward.
    A peak is in the loss if the loss made the newest tensor, and is not the apex if it holds activations that
    backward has recomputed.
    """
    span = step_span(timeline)
    tick = timeline.peak_tick
    newest = timeline.sites[timeline.site[timeline.alive(tick)[-1]]]
    progress = (tick - span.backward) / (span.optimizer - span.backward)
    if timeline.peak_phase == "optimizer":
        return "in the optimizer"
    if any(word in newest.module + newest.op for word in ("loss", "log_softmax")):
        return "in the loss"
    if progress <= 0.25:
        activations = timeline.rows("activations")
        recomputed = timeline.held(activations[timeline.allocated[activations] >= span.backward])
        return "in a recomputed block" if recomputed[tick] else "at the apex"
    return "at the end of backward" if progress >= 0.75 else "partway through backward"


def peak_map(
    run: Callable[..., Timeline],
    models: Mapping[str, object],
    tokens: Sequence[int],
    *,
    subtitle: str = "",
    **toggles: Mapping[str, object],
) -> Figure:
    """Call `run(model, tokens, **toggles)` at every point. `models` and each toggle map labels to values.

    It takes up to 12 models and 12 numbers of tokens.
    """
    names = list(models)
    counts = sorted(set(map(int, tokens)))
    if not (0 < len(names) <= MAX_SIDE and 0 < len(counts) <= MAX_SIDE):
        raise InputError(f"A map needs 1 to {MAX_SIDE} models, and 1 to {MAX_SIDE} numbers of tokens.")

    def cell(name: str, count: int) -> Rect:
        return _MAP.row(names[::-1].index(name), len(names)).column(counts.index(count), len(counts))

    @cache
    def point(name: str, count: int, /, **labels: str) -> _Point:
        options = {toggle: toggles[toggle][label] for toggle, label in labels.items()}
        return _point(run(models[name], count, **options), f"{name}, {count:,} tokens")

    def regions(labels: Mapping[str, str]) -> Shapes:
        """The map itself, for one option of each toggle."""
        yield from panel_title("Where the peak falls", "↑ more parameters. Drag the point.")
        places = [[point(name, count, **labels).place for count in counts] for name in names]
        borders = []
        stretches = defaultdict(list)  # of cells along a row with the same place. The longest gets its name.
        for row, name in enumerate(names):
            yield label_left(f"model {row}", cell(name, counts[0]), [name, f"{name[:10]}…"])
            left = _MAP.x
            for column, count in enumerate(counts):
                place = places[row][column]
                here = cell(name, count)
                sets = {"model": name, "tokens": count}
                yield box(
                    f"cell {row} {count}",
                    *here,
                    fill=_PLACES[place][0],
                    tint=0.5,
                    round=0,
                    sets=sets,
                    data=place,
                )
                if column and places[row][column - 1] != place:
                    left = here.x
                    borders.append(line(f"side {row} {count}", here.down(left), weight=2))
                if row and places[row - 1][column] != place:
                    borders.append(line(f"base {row} {count}", here.across(here.bottom), weight=2))
                stretches[place].append(here.between(left, here.right))
        yield from borders
        for place, found in stretches.items():
            longest = max(found, key=lambda stretch: round(stretch.width))
            yield centred(
                place, longest.mid_x, longest.mid_y - 5, _PLACES[place][1], bold=True, room=longest.width
            )
        for count in counts[::2] if len(counts) > MAX_SIDE / 2 else counts:
            words = str(count) if count % 1024 else f"{count // 1024}k"
            yield label_below(f"tokens {count}", cell(names[0], count), words)
        yield label_below("axis", _MAP.below(0, 18), "tokens in a step →", size=12)

    maps = cache(lambda **labels: list(regions(labels)))

    def draw(model: str, tokens: int, **labels: str) -> list[Scene]:
        chosen = point(model, tokens, **labels)
        here = cell(model, tokens)
        handle = dot("point", here.mid_x, here.mid_y + 7, 7, fill=PAPER, stroke=INK, weight=3)
        return [Scene(chosen.caption, {"map": [*maps(**labels), handle], "curve": chosen.curve})]

    controls = {toggle: Control(list(labels)) for toggle, labels in toggles.items()}
    first_labels = {toggle: control.first for toggle, control in controls.items()}
    origin = point(names[0], counts[0], **first_labels).origin
    controls["model"] = Control(names, kind="slider", start=names[len(names) // 2])
    controls["tokens"] = Control(
        {f"{n:,}": n for n in counts}, kind="slider", start=counts[2 * len(counts) // 3]
    )
    return Figure(
        "Tokens and parameters decide where the peak falls", origin, _PANELS, draw, controls, subtitle
    )


def _point(timeline: Timeline, title: str) -> _Point:
    """Categories that are not in `_KEPT` are drawn as temporaries."""
    place = peak_place(timeline)
    peak = peak_of(timeline)
    bands = [category_band(timeline, name) for name in _KEPT]
    bands.append(category_band(timeline, "temporaries", *set(CATEGORIES).difference(_KEPT)))
    plot = Plot(_CURVE, 1.06 * peak)
    shapes = [*panel_title(title), *plot.step(timeline, bands, _PHASES)]
    for index, band in enumerate(bands[-2:]):  # these two are often too thin to hold a name
        shapes += legend_entry(
            band.key, plot.footer.below(2, 16).column(index, 2), band.name, fill=band.color
        )
    held = largest_first(bands, timeline.peak_tick)
    shares = ", ".join(f"{name} {nbytes / peak:.0%}" for nbytes, name in held if nbytes / peak >= 0.005)
    caption = f"{title}: the peak is {format_bytes(peak)}, {place}. Alive then: {shares}."
    return _Point(timeline.origin, place, caption, shapes)
