"""Load imbalance: when the router favours an expert, its GPU gets more tokens and the others wait."""

from collections import Counter
from collections.abc import Mapping

from labkit.errors import InputError
from labkit.viz.figures.experts.layer import PITCH, TOKEN_HEIGHT, LayerView, Ranks, rows_height
from labkit.viz.figures.layout import Key, Lanes, Rect, label_above, label_below
from labkit.viz.figures.player import HALF, Control, Figure, Panel, Scene
from labkit.viz.figures.shapes import GREY, HATCH, RED, Shapes, arrow, box, small, strong

_HOME = 24  # the top of a GPU's own tokens
_FOOTER = 48  # the height of the experts under the piles, and of the time axis under the lanes
_LANES_LEFT = 56
_PILE_WIDTH = 56


def expert_load(runs: Mapping[Key, Ranks], label: str = "router's bias") -> Figure:
    """How tokens pile up, and who waits. A slider chooses among runs of `run_experts`.

    Work is counted in tokens, not timed. Each run has `ep` equal to its 2 to 4 GPUs.
    """
    if not isinstance(runs, Mapping) or not runs:
        raise InputError("Give runs by name, such as {1: run_experts(ep=4, bias={5: 1})}.")
    layers = {name: LayerView(run, HALF) for name, run in runs.items()}
    if any(layer.ep == 1 or layer.sharers > 1 for layer in layers.values()):
        raise InputError("Give runs in which all the GPUs swap tokens, such as run_experts(ep=4, gpus=4).")
    longest = max(len(rank.ran) for layer in layers.values() for rank in layer.ranks)
    home_height = max(rows_height(len(layer.ranks[0].picks)) for layer in layers.values())
    floor = _HOME + home_height + TOKEN_HEIGHT + max(longest, 7) * PITCH

    def draw(run: Key) -> list[Scene]:
        layer = layers[run]
        loads = [len(rank.ran) for rank in layer.ranks]
        most = max(loads)
        mean = sum(loads) / len(loads)
        busiest = loads.index(most)
        favourite, count = Counter(sorted(layer.picks.values())).most_common(1)[0]

        def scene(key: str, caption: str, done: int = 0, away: bool = True) -> Scene:
            panels = {
                "piles": list(_piles(layer, floor, away)),
                "lanes": list(_lanes(layer, floor, longest, done)),
            }
            return Scene(caption, panels, key, opening=key == "dispatch")

        share = len(layer.ranks[0].picks)
        return [
            scene(
                "route", f"The router sends {count} of {sum(loads)} tokens to expert {favourite}.", away=False
            ),
            scene(
                "dispatch",
                f"Dispatch. GPU {busiest} gets {most} of the {sum(loads)} tokens, and the mean is {mean:g}.",
            ),
            scene(
                "share",
                f"Each GPU runs its own pile. With an even router, all would be done at time {share}.",
                done=share,
            ),
            scene(
                "wait",
                f"GPU {busiest} is done at time {most}, which is {most / mean:.1f} times "
                f"the mean. Until then the GPUs spend {1 - mean / most:.0%} of their time waiting.",
                done=most,
            ),
            scene(
                "combine",
                "Combine. The second all-to-all needs every GPU, so the busiest one sets the pace.",
                done=most,
                away=False,
            ),
        ]

    return Figure(
        "Every GPU waits for the one with the most tokens",
        "measured",
        [Panel(name, HALF, floor + _FOOTER) for name in ("piles", "lanes")],
        draw,
        {"run": Control(list(layers), label, "slider", list(layers)[-1])},
        "one layer on CPU ranks; the work is counted, not timed",
        seconds=2.6,
    )


def _piles(layer: LayerView, floor: float, away: bool) -> Shapes:
    """The tokens on their home GPUs or, if `away`, piled on the GPUs that run them."""
    yield from layer.cards(0, floor + _FOOTER)
    for gpu, rank in enumerate(layer.ranks):
        experts = layer.columns[gpu].band(floor + 3, 24)
        pitch = min((experts.width - 8) / len(rank.gathered), 44)
        for index, expert in enumerate(rank.gathered):
            place = layer.slot(gpu, index, len(rank.gathered), pitch, experts.y, experts.height)
            yield box(f"expert {gpu} {expert}", *place.inset(1), str(expert), fill=layer.color(expert))
        yield label_below(f"label {gpu}", experts, "experts")
        for height, token in enumerate(rank.ran, 1):
            home = layer.seat(*token, _HOME)
            if away:
                piled = layer.slot(gpu, 0, 1, _PILE_WIDTH, floor - height * PITCH, TOKEN_HEIGHT)
                yield layer.token("home", token, home, tint=0.22)
                yield layer.token("token", token, piled, data=gpu)
            else:
                yield layer.token("token", token, home, data=token[0])


def _lanes(layer: LayerView, floor: float, longest: int, done: int) -> Shapes:
    """Each GPU's work and waiting, after the time that it takes to run `done` tokens."""
    pitch = floor / len(layer.ranks)
    first = Rect(_LANES_LEFT, pitch / 2, HALF - _LANES_LEFT - 8, TOKEN_HEIGHT)
    lanes = Lanes(range(len(layer.ranks)), first, pitch, longest)
    yield arrow("time", first.across(floor + 16), stroke=GREY)
    yield small("time label", first.x, floor + 32, "time, counted in tokens run")
    for gpu, rank in enumerate(layer.ranks):
        yield strong(f"lane {gpu}", 0, lanes[gpu].mid_y, f"GPU {gpu}")
        for turn, token in enumerate(rank.ran[:done]):
            yield layer.token("ran", token, lanes.span(gpu, turn, turn + 1, gap=2), data=gpu)
        if (wait := done - len(rank.ran)) > 0:
            place = lanes.span(gpu, len(rank.ran), done, gap=2).inset(0, -4)
            yield box(f"hatch {gpu}", *place, fill=HATCH, stroke=RED, opacity=0.55)
            yield label_above(f"wait {gpu}", place, "waits", color=RED, data=wait)
