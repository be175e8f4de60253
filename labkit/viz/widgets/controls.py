"""A chart function wired to controls, each of which has a finite list of options."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from numbers import Real

import ipywidgets

from labkit.errors import InputError
from labkit.viz.control import Control
from labkit.viz.widgets import precomputed
from labkit.viz.widgets.display import Display, Message
from labkit.viz.widgets.frames import Frame

MAX_TOGGLES = 5
MAX_TOGGLE_TEXT = 44  # characters, in all the labels of a row of toggles
_CHARACTER = 7  # pixels
_TRACK = 150  # pixels, of a slider
_LEAST_READOUT = 72  # pixels


def kind_of(control: Control) -> str:
    """A control's own kind, or else the one that suits its options."""
    if control.kind:
        return control.kind
    if len(control.values) > 2 and all(isinstance(value, Real) for value in control.values):
        return "slider"
    if len(control.labels) <= MAX_TOGGLES and len("".join(control.labels)) <= MAX_TOGGLE_TEXT:
        return "toggle"
    return "dropdown"


def _input(name: str, control: Control, index: int) -> ipywidgets.Widget:
    label = control.label or name.replace("_", " ")
    style = {"description_width": "initial"}
    common = {"options": control.labels, "index": index, "description": label, "style": style}
    match kind_of(control):
        case "hidden":
            raise InputError(f"{name} is hidden, which only a figure's control can be. Try kind='click'.")
        case "toggle":
            style["button_width"] = "auto"
            return ipywidgets.ToggleButtons(**common)
        case "slider":
            readout = max(_LEAST_READOUT, _CHARACTER * max(map(len, control.labels)))
            width = _TRACK + _CHARACTER * len(label) + readout
            return ipywidgets.SelectionSlider(**common, layout={"width": f"{width}px"})
    return ipywidgets.Dropdown(**common, layout={"width": "auto"})


class Interactive(Display):
    """What `interact` returns. `inputs[name]` is the ipywidget of `controls[name]`."""

    def __init__(self, function: Callable[..., object], controls: Mapping[str, Control]) -> None:
        self.function = function
        self.controls = controls
        self.start = {name: _first_index(function, name, control) for name, control in controls.items()}
        self.inputs = {name: _input(name, control, self.start[name]) for name, control in controls.items()}
        self.selectors = list(self.inputs.values())
        super().__init__(lambda: function(**self.values), self.selectors)
        for widget in self.selectors:
            widget.observe(self.redraw, "index")

    @property
    def values(self) -> dict[str, object]:
        """The arguments that the controls now select."""
        return {name: self.controls[name].values[widget.index] for name, widget in self.inputs.items()}

    def figure(self, max_frames: int, widgets: int) -> str:
        """The widget for a page, with its frames drawn beforehand. `widgets` share the page's room."""

        def draw(*indices: int) -> Frame:
            chosen = zip(self.controls.items(), indices, strict=True)
            return Frame.of(self.function(**{name: each.values[index] for (name, each), index in chosen}))

        menus = [
            precomputed.Menu(name, self.inputs[name].description, kind_of(control), control, self.start[name])
            for name, control in self.controls.items()
        ]
        return precomputed.figure_with_controls(draw, menus, max_frames, widgets)

    def describe_settings(self) -> str:
        return "; ".join(f"{each.description}: {each.options[each.index]}" for each in self.selectors)

    def receive(self, message: Message) -> None:
        row = message.get("click", {})
        for name, control in self.controls.items():
            if control.kind == "click" and name in row:
                for index, option in enumerate(zip(control.values, control.labels, strict=True)):
                    if row[name] in option:
                        self.inputs[name].index = index
                        break


def _first_index(function: Callable[..., object], name: str, control: Control) -> int:
    """The option to start at: the control's own start, or else the function's default, or else the first."""
    parameter = inspect.signature(function).parameters.get(name)
    if control.start is not None or parameter is None or parameter.default is parameter.empty:
        return control.values.index(control.first)
    if parameter.default not in control.values:
        raise InputError(f"{name} defaults to {parameter.default!r}. Add that to its options, or change it.")
    return control.values.index(parameter.default)


def interact(function: Callable[..., object], /, **controls: Control | Iterable[object]) -> Interactive:
    """Show `function(**arguments)` under a control for each argument, starting at the function's defaults.

    The function returns an Altair chart, a Timeline or a Frame, and depends on nothing but its arguments.

    A control is a list, a mapping from labels to values, or a `Control`. Three or more numbers make a slider,
    a few short words a toggle, and anything else a dropdown. With a "click" control, `Frame(overview,
    detail)` lets one chart drive another. Cache slow work with `functools.cache`. An error appears in the
    widget. Raise `InputError` for a combination that makes no sense, since the labs' tests accept only that.

    While only rows, titles and text change, the chart is updated in place. Anything else, such as a new axis
    limit, redraws it, which is slower.
    """
    made = {name: each if isinstance(each, Control) else Control(each) for name, each in controls.items()}
    return Interactive(function, made)
