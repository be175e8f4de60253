"""Packages of GPU kernels that are not installed here, and may well be on the machine that will train."""

import sys
import traceback
from collections.abc import Callable, Collection, Mapping
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType

from labkit.common.patching import Patches
from labkit.measure.callers import current_line, role
from labkit.tracing.notes import Notes

# A script that cannot import one of these often goes on with plain PyTorch, which needs other memory.
_WITHOUT_STAND_INS = (
    "apex",
    "causal_conv1d",
    "cut_cross_entropy",
    "deep_ep",
    "fla",
    "kernels",
    "liger_kernel",
    "mamba_ssm",
    "transformer_engine",
    "xformers",
)


def adapt(patches: Patches, notes: Notes) -> None:
    _add_last_finder(patches, _Watcher(notes))


def note_missing(notes: Notes, name: str, package: str) -> None:
    notes.missing_kernels = (
        f"{current_line()} asks for {name}, which is not here, so a GPU may run other code. "
        f"If the GPU's machine lacks it too, pass --without {package}."
    )


def stand_in_for(
    patches: Patches,
    packages: Collection[str],
    make: Callable[[str], ModuleType | None],
    hidden_from: Collection[str] = (),
) -> None:
    """Import `make(name)` for any module of these packages that is not installed, until the trace ends."""
    _add_last_finder(patches, _StandIns(patches, packages, make, hidden_from))


def package_of(name: str, contents: Mapping[str, object], kind: type[ModuleType] = ModuleType) -> ModuleType:
    module = kind(name)
    vars(module).update(contents)
    return module


def _add_last_finder(patches: Patches, finder: "_Watcher | _StandIns") -> None:
    """Python asks the last finder only for what it has not found."""
    sys.meta_path.append(finder)
    patches.callback(sys.meta_path.remove, finder)


def _importer() -> FrameType:
    """The frame that is importing a module, or asking whether it could."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    machinery = ("importlib", "_frozen_importlib", __name__, Patches.__module__)
    return next(frame for frame in frames if not frame.f_globals.get("__name__", "").startswith(machinery))


class _Watcher:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Libraries look for many packages that they will not use, so only the user's own code counts."""
        if name in _WITHOUT_STAND_INS and role(_importer().f_code.co_filename) == "user":
            note_missing(self._notes, name, name)


class _StandIns:
    """A finder, and the loader of what it finds."""

    def __init__(
        self,
        patches: Patches,
        packages: Collection[str],
        make: Callable[[str], ModuleType | None],
        hidden_from: Collection[str],
    ) -> None:
        self._patches = patches
        self._packages = packages
        self._make = make
        self._hidden_from = hidden_from

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in self._packages or path:  # an installed package has a path
            return None
        importer = _importer().f_globals.get("__name__", "").partition(".")[0]
        if path is None and importer in self._hidden_from:
            return None
        if (module := self._make(name)) is None:
            return None
        return ModuleSpec(name, self, loader_state=module, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        self._patches.callback(sys.modules.pop, spec.name, None)
        return spec.loader_state

    def exec_module(self, module: ModuleType) -> None:
        pass
