"""Autograd with sizes in place of tensors: what a stage of a model allocates, keeps and frees, in order.

As in torch, a buffer is freed when the last reference to it goes. So in the code that runs on this, as in a
real model, a local variable keeps its tensor alive.
"""

import sys
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from labkit.hardware import Gpu
from labkit.recipe import DTYPE_BYTES
from labkit.simulate.costs import Collective, kernel_seconds

# Every stage has these two slots, which its neighbours allocate.
INPUT = 0
OUTPUT_GRADIENT = 1


@dataclass
class Slot:
    """One allocation of a stage. Each replay of the stage gives it a row of the timeline."""

    nbytes: int = 0
    category: str = ""
    module: str = ""
    op: str = ""


class Hook(NamedTuple):
    """A point at which FSDP may act. The `name` is that of the method of `Fsdp` that does so."""

    name: str
    module: str


class GradientReady(NamedTuple):
    weight: str
    slot: int
    is_view: bool = False


class HostSync:
    """The CPU waits for the GPU."""


Cue = Hook | GradientReady | Collective | HostSync | None


class Stretch(NamedTuple):
    """Some allocations and frees, the compute time that they take, and then a cue for whoever replays it."""

    look_up: Callable[[list[int]], Sequence[int]]  # the entry of a table for each of its events
    seconds: float
    cue: Cue


@dataclass(eq=False)
class Buffer:
    """A storage, which logs its own free."""

    log: list[int]
    slot: int
    nbytes: int
    is_view: bool = False  # autograd sees it through a view, whose base also holds the storage

    def __del__(self) -> None:
        self.log.append(~self.slot)

    def hand_over(self) -> int:
        """From here on, something other than this stage frees it."""
        self.log = []
        return self.slot


# Given the gradient of an operation's result, it gives one for each of the operation's inputs.
Backward = Callable[[Buffer], Sequence[Buffer | None]]


@dataclass(eq=False)
class Node:
    """One operation in the graph, or the accumulation of a weight's gradient."""

    backward: Backward
    inputs: list["Node | None"]
    module: str
    is_weight: bool = False
    uses: int = 0  # the operations that take its result, and whose backward has not run yet
    saved: object = None
    gradient: Buffer | None = None
    recompute: Callable[[], None] | None = None


class Value(NamedTuple):
    """A tensor. A view has fewer bytes than its buffer, and a weight has no buffer here."""

    nbytes: int
    dtype: str = ""
    buffer: Buffer | None = None
    node: Node | None = None  # None if it needs no gradient

    @property
    def gradient_bytes(self) -> int:
        return self.nbytes if self.node else 0

    def bytes_as(self, dtype: str) -> int:
        return self.nbytes // DTYPE_BYTES[self.dtype] * DTYPE_BYTES[dtype]


Layer = Callable[[Value], Value]


def _slice_of(indices: list[int]) -> slice:
    """The slice that picks one index, or none."""
    return slice(indices[0], indices[0] + 1 or None) if indices else slice(0)


class _Checkpoint:
    """One call of a checkpointed function."""

    def __init__(self, selective: bool) -> None:
        self.selective = selective
        self.recomputing = False
        self.matmuls = 0  # so far in this pass
        self.waiting: deque[Node] = deque()  # the nodes whose saved tensors were dropped
        self.kept: deque[list[Buffer]] = deque()  # the results that selective checkpointing keeps


class _Recomputed(Exception):
    """Checkpointing stops recomputing once it has made the last tensor that backward needs."""


class Autograd:
    """Records one stage. `hooked_modules` are those on which FSDP may have hooks."""

    def __init__(self, gpu: Gpu, hooked_modules: Collection[str]) -> None:
        self.gpu = gpu
        self.hooked_modules = hooked_modules
        self.module = ""  # the one to which allocations are attributed
        self.slots = [Slot(), Slot()]
        self.log: list[int] = []  # of events: a slot when it is allocated, and ~slot when it is freed
        self.casts: dict[str, Value] = {}  # autocast's cache of weights
        self._stretches: list[Stretch] = []
        self._start = 0  # where in the log the present stretch begins
        self._seconds = 0.0
        self._nodes: list[Node] = []
        self._weights: dict[str, Node] = {}
        self._checkpoint: _Checkpoint | None = None

    def new(self, nbytes: int, op: str) -> Buffer:
        slot = len(self.slots)
        self.slots.append(Slot(nbytes, "temporaries", self.module, op))
        self.log.append(slot)
        return Buffer(self.log, slot, nbytes)

    def spend(self, nbytes: float, flops: float = 0, width: int = 2, op: str = "") -> None:
        """Add the time of a kernel with this much memory traffic and arithmetic."""
        self._seconds += kernel_seconds(self.gpu, nbytes, flops, width, op)

    def cue(self, cue: Cue) -> None:
        events = self.log[self._start :]
        # itemgetter is the quickest way, but it gives a sequence only for two or more items.
        look_up = itemgetter(*events) if len(events) > 1 else itemgetter(_slice_of(events))
        self._stretches.append(Stretch(look_up, self._seconds, cue))
        self._start = len(self.log)
        self._seconds = 0.0

    def take_stretches(self) -> list[Stretch]:
        """What has been recorded since the last call."""
        self.cue(None)
        stretches = self._stretches
        self._stretches = []
        return stretches

    def mark_activations(self, start: int = 0) -> None:
        """Count as activations the temporaries, from `start` in the log on, that are still alive."""
        events = set(self.log[start:])
        for slot in events:
            if slot >= 0 and ~slot not in events and self.slots[slot].category == "temporaries":
                self.slots[slot].category = "activations"

    def weight(self, name: str, nbytes: int, dtype: str, trained: bool) -> Value:
        if trained and name not in self._weights:
            self._weights[name] = Node(lambda _: (), [], name, is_weight=True)
        return Value(nbytes, dtype, node=self._weights.get(name))

    def node(self, inputs: Sequence[Value], backward: Backward) -> Node | None:
        """Put an operation in the graph, unless it has inputs and none of them needs a gradient."""
        sources = [value.node for value in inputs]
        if sources and not any(sources):
            return None
        node = Node(backward, sources, self.module)
        if not (self._checkpoint and self._checkpoint.recomputing):
            self._nodes.append(node)
            for source in filter(None, sources):
                source.uses += 1
        return node

    def save(self, node: Node | None, *tensors: object) -> None:
        """Keep tensors for a node's backward. A checkpoint drops them, and makes them again later."""
        checkpoint = self._checkpoint
        if node is None:
            return
        if checkpoint is None:
            node.saved = tensors
        elif not checkpoint.recomputing:
            checkpoint.waiting.append(node)
        else:
            checkpoint.waiting.popleft().saved = tensors
            if not checkpoint.waiting:
                raise _Recomputed

    def costly(self, op: str, sizes: Sequence[int], traffic: float, flops: float, width: int) -> list[Buffer]:
        """The results of attention or of a matmul. Selective checkpointing keeps all but every second mm."""
        checkpoint = self._checkpoint
        kept = None
        if checkpoint and checkpoint.selective:
            checkpoint.matmuls += op == "mm"
            if op != "mm" or checkpoint.matmuls % 2:
                if not checkpoint.recomputing:
                    kept = checkpoint.kept
                elif checkpoint.kept:
                    return checkpoint.kept.popleft()
        self.spend(traffic, flops, width, op)
        results = [self.new(nbytes, op) for nbytes in sizes]
        if kept is not None:
            kept.append(list(results))
        return results

    def hooked(self, module: str, layer: Layer, x: Value) -> Value:
        """Run a module, with a cue at each of the four places where FSDP would have a hook on it."""
        if module not in self.hooked_modules:
            return layer(x)
        self.cue(Hook("pre_forward", module))
        y = layer(self._cue_in_backward(Hook("post_backward", module), x))
        self.cue(Hook("post_forward", module))
        return self._cue_in_backward(Hook("pre_backward", module), y)

    def _cue_in_backward(self, hook: Hook, x: Value) -> Value:
        def backward(gradient: Buffer) -> list[Buffer]:
            self.cue(hook)
            return [gradient]

        return x._replace(node=self.node([x], backward))

    def checkpoint(self, mode: str, layer: Layer, x: Value) -> Value:
        if mode == "none":
            return layer(x)
        checkpoint = self._checkpoint = _Checkpoint(selective=mode == "selective")
        y = layer(x)
        self._checkpoint = None

        def recompute() -> None:
            """This closure holds the input for as long as any of the nodes holds the closure."""
            if checkpoint.waiting:
                start = len(self.log)
                checkpoint.recomputing = True
                checkpoint.matmuls = 0
                self._checkpoint = checkpoint
                with suppress(_Recomputed):
                    layer(x)
                self._checkpoint = None
                self.casts.clear()
                self.mark_activations(start)

        for node in checkpoint.waiting:
            node.recompute = recompute
        return y

    def backward(self) -> None:
        """Run the nodes, latest first. The output's node must have been given its gradient."""
        while self._nodes:
            node = self._nodes.pop()
            if node.gradient is None:
                node.saved = node.recompute = None
                continue
            if node.recompute:
                node.recompute()
            self.module = node.module
            results = list(node.backward(node.gradient))
            node.gradient = node.saved = node.recompute = None
            for source in node.inputs:
                self._accumulate(source, results.pop(0))
            for source in filter(None, node.inputs):
                source.uses -= 1
                if source.is_weight and not source.uses and source.gradient:
                    self.cue(
                        GradientReady(source.module, source.gradient.hand_over(), source.gradient.is_view)
                    )

    def _accumulate(self, node: Node | None, gradient: Buffer | None) -> None:
        if node is None or gradient is None:
            return
        if node.gradient is None:
            node.gradient = gradient
            return
        self.spend(3 * gradient.nbytes)
        # torch adds in place if nothing else holds the sum so far. The call itself is one reference.
        is_shared = sys.getrefcount(node.gradient) > 2 or node.gradient.is_view
        if is_shared or node.gradient.nbytes != gradient.nbytes:
            gradient = self.new(gradient.nbytes, "add")  # which frees the term before the old sum
            node.gradient = gradient
