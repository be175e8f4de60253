"""Choosing each row's category. It depends on what later happens to the row, so a first guess is revised."""

from collections.abc import Iterable

import torch

from labkit import torch_internals as internals
from labkit.timeline import Site
from labkit.timeline_builder import TimelineBuilder

# These categories are guessed from when an allocation lived, so direct evidence may replace them.
PROVISIONAL = ("unknown", "temporaries", "activations")
# What a phase has made, if it is still alive when the phase ends.
_SURVIVORS: dict[str | None, str] = {"forward": "activations", "optimizer": "optimizer_state"}
_TRANSFORMERS_CACHE = "cache_utils.py:"  # the file of all its cache classes


def first_category(site: Site, fsdp: list[str], clue: str, phase: str | None, stream: int) -> str:
    """What a new allocation is taken for, from the code that is running."""
    if fsdp:
        if internals.FSDP_REDUCE_FUNCTION in fsdp and stream and site.op != "aten.div":
            return "gradients"  # the reduce-scatter's output, or its cast
        if category := internals.FSDP_FUNCTIONS.get(fsdp[0]):
            return "reduce_scatter" if site.op == "aten.constant_pad_nd" else category
    if site.source.startswith(_TRANSFORMERS_CACHE) and not torch.is_grad_enabled():
        return "kv_cache"
    if clue == "bucket":
        return "gradients"
    return "temporaries" if phase and not clue else "unknown"


class Categories:
    """Revises the categories of a builder's rows as passes and phases end."""

    def __init__(self, builder: TimelineBuilder) -> None:
        self._builder = builder
        self.of_phase: list[int] = []  # the rows made in this phase
        self.recomputed: list[int] = []  # those made by the recomputation that is running
        self._pass_start = -1  # the index in `of_phase` at which this forward pass began, or -1

    def label(self, rows: Iterable[int], category: str) -> None:
        for row in rows:
            if self._builder.category[row] in (*PROVISIONAL, "gradients"):
                self._builder.category[row] = category

    def end_recomputation(self) -> None:
        self._label_survivors(self.recomputed, "activations")

    def begin_pass(self) -> None:
        """Whatever the previous forward pass of this phase left alive is an activation."""
        if self._pass_start >= 0:
            self._label_survivors(self.of_phase[self._pass_start :], "activations")
        self._pass_start = len(self.of_phase)

    def end_phase(self, phase: str | None) -> None:
        self.end_recomputation()
        self._label_survivors(self.of_phase, _SURVIVORS.get(phase, "unknown"))
        self._pass_start = -1

    def _label_survivors(self, rows: list[int], category: str) -> None:
        """The rows that are still alive were not temporaries. This empties `rows`."""
        for row in rows:
            if self._builder.category[row] == "temporaries" and self._builder.is_alive(row):
                self._builder.category[row] = category
        rows.clear()
