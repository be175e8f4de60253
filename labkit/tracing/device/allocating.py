"""The recorder of the fake GPU, whose allocations go through the caching allocator as they happen."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet, ref

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import Node

from labkit import torch_internals as internals
from labkit.hardware import Gpu
from labkit.measure.recorder import Recorder
from labkit.timeline import Site, Timeline
from labkit.torch_internals import collectives, fake
from labkit.tracing.device.idle_optimizers import IdleOptimizers
from labkit.tracing.device.memory import Memory
from labkit.tracing.kernels.operators import Call
from labkit.tracing.kernels.scratch import Scratch, Workspaces
from labkit.tracing.kernels.values import copy_of
from labkit.tracing.notes import Caveat, Notes

# Two formulas of FunctionsManual.cpp cost more under a dispatch mode. One gives up working in place, and
# `prod_backward` takes the steps that it otherwise keeps for an input with zeros.
aten = torch.ops.aten
_IN_PLACE = {aten.mul.Tensor: aten.mul_.Tensor, aten.sub.Tensor: aten.sub_.Tensor}
_AROUND_ZEROS = {"aten.cat", "aten.cumprod", "aten.flip"}


def _node_is(name: str) -> bool:
    return type(internals.running_node()).__name__.startswith(f"{name}Backward")


class AllocatingRecorder(Recorder):
    """A Recorder that can run out of memory, and that knows about streams and kernels' scratch space."""

    def __init__(self, card: Gpu, conf: str, gpus: int) -> None:
        super().__init__("meta")
        self.card = card
        self.gpus = gpus
        self.notes = Notes()
        self.memory = Memory(self.builder, card, conf)
        self.memory.set_aside(card.allowance(card.connections(gpus)))
        self.idle_optimizers = IdleOptimizers()
        self.uncounted: WeakSet[UntypedStorage] = WeakSet()  # never given memory, whatever writes to them
        self._workspaces = Workspaces(card)
        self._connections: dict[str, int] = {}  # of NCCL, by process group
        self._is_fusing = False  # whether a compiled kernel's intermediate results are being made
        self._compiled_line = ""  # from which the running operation of a compiled graph came
        self._deferred: list[tuple[ref[UntypedStorage], Site]] | None = None
        self._node_streams: dict[int, int] = {}  # where the autograd nodes made on side streams will run
        self._backward_stream = 0
        self._node = -1  # the number of the running autograd node
        self._node_row = 0  # the first row that it made

    def timeline_so_far(self) -> Timeline:
        self._note_holdings(self.loop.holdings())
        return self.memory.timeline()

    # What a kernel needs besides its results

    def _add_communicator(self, call: Call) -> None:
        """NCCL makes a group's communicator, and takes memory for it, at the group's first collective."""
        if group := collectives.group_of(call.op, call.args):
            count = self.card.connections(group.size(), collectives.is_all_to_all(call.op))
            if count > self._connections.get(group.group_name, 0):
                self._connections[group.group_name] = count
                self.memory.set_aside(self.card.allowance(sum(self._connections.values())))

    def _use_scratch(self, op: str, scratch: Scratch) -> None:
        """Allocate and free a kernel's temporaries, and allocate any workspace that it is first to use."""
        if scratch.caveat:
            self.notes.once(scratch.caveat)
        stream = self._stream()
        workspaces = self._workspaces.first_use(scratch.workspaces, self.loop.phase == "backward", stream)
        if not (workspaces or any(scratch.temporaries)):
            return
        site = self.site(op)
        rows = [self.memory.alloc(size, "temporaries", site, stream) for size in scratch.temporaries if size]
        for name, size in workspaces:
            self.memory.alloc(size, "temporaries", Site("", name, site.source), stream)
        for row in reversed(rows):
            self.memory.free(row)

    def _accumulates(self, call: Call) -> bool:
        """Whether autograd is summing two gradients here, which it does in place when no mode is watching."""
        if (node := internals.running_node()) is None:
            return False
        if (number := internals.node_number(node)) != self._node:
            self._node = number
            self._node_row = len(self.builder.nbytes)
        if call.op is not torch.ops.aten.add.Tensor or torch.is_grad_enabled():
            return False
        old, new = call.args[:2]
        if not isinstance(new, Tensor) or (old.shape, old.dtype) != (new.shape, new.dtype):
            return False
        row = self._rows.get(id(old.untyped_storage()))
        return row is not None and row < self._node_row and fake.has_one_owner(old) and not copy_of(old)

    def _in_place_form(self, op: object, args: Sequence[Any]) -> internals.OpOverload | None:
        if op in _IN_PLACE and _node_is("BinaryCrossEntropyWithLogits") and not torch.is_grad_enabled():
            is_current = internals.node_number(internals.running_node()) == self._node
            row = min(self.rows_of(args[0]), default=-1)
            if is_current and row >= self._node_row and self.builder.site[row].op != "aten.neg":
                return _IN_PLACE[op]
        return super()._in_place_form(op, args)

    # Results that get their memory later, or never

    @contextmanager
    def in_registers(self, is_fused: bool = True) -> Iterator[None]:
        """Results that a compiled kernel makes take no memory, until they are given to `store`."""
        self._is_fusing = is_fused
        try:
            yield
        finally:
            self._is_fusing = False

    @contextmanager
    def attributed_to(self, line: str) -> Iterator[None]:
        """Compiled code runs none of the user's lines, but its graph remembers them."""
        self._compiled_line = line
        try:
            yield
        finally:
            self._compiled_line = ""

    def store(self, tensors: list[Tensor], op: str) -> None:
        with self._lock, internals.no_function_modes():
            self.note_result(op, (), {}, tensors, self._resized(tensors))

    @contextmanager
    def counting_survivors(self) -> Iterator[None]:
        """Count nothing until the block ends, and then only what is still alive."""
        deferred = self._deferred = []
        yield
        self._deferred = None
        for reference, site in deferred:
            if (storage := reference()) is not None and id(storage) not in self._rows:
                self._add(storage, site, "unknown")

    def take_back(self, storage: UntypedStorage) -> None:
        """Free a storage's memory, though tensors still refer to it."""
        self.uncounted.add(storage)
        if (row := self._rows.pop(id(storage), None)) is not None:
            self._free(row)

    def _resized(self, tensors: list[Tensor]) -> list[UntypedStorage]:
        """The storages whose size is not the one that is on record."""
        return [
            storage
            for storage in map(Tensor.untyped_storage, tensors)
            if self._size(storage) not in (None, storage.nbytes()) and storage not in self.uncounted
        ]

    # The Recorder's own methods

    def _site(self, op: str, source: str, node: Node | None) -> Site:
        site = super()._site(op, source, node)
        return site._replace(source=self._compiled_line) if self._compiled_line else site

    def _is_ours(self, storage: UntypedStorage) -> bool:
        return storage.device.index == fake.GPU_INDEX

    def _add(self, storage: UntypedStorage, site: Site, category: str, *, earlier: bool = False) -> list[int]:
        if self._is_fusing or (site.op in _AROUND_ZEROS and _node_is("Prod")):
            self._follow(storage)
        elif self._deferred is not None:
            self._follow(storage)
            self._deferred.append((ref(storage), site))
        else:
            return super()._add(storage, site, category)
        return []

    def _alloc(self, nbytes: int, category: str, site: Site, stream: int, earlier: bool) -> int:
        try:
            return self.memory.alloc(nbytes, category, site, stream)
        except torch.OutOfMemoryError:
            if self.loop.phase == "forward":  # the error is about to free what backward would have needed
                self.categories.end_phase("forward")
            raise

    def _free(self, row: int) -> None:
        self.memory.free(row)

    # Streams

    def _note_launch(self) -> None:
        self.memory.launches += 1
        if self.memory.stream and torch.is_grad_enabled():
            self._node_streams[internals.next_node_number() - 1] = self.memory.stream

    def _stream(self) -> int:
        """Backward runs each node on the stream that its forward ran on, unless a hook chooses another."""
        stream = self.memory.stream
        if self._node_streams and self.loop.phase == "backward" and stream == self._backward_stream:
            return self._node_streams.get(self._node, 0)
        return stream

    def _change_phase(self, phase: str | None) -> None:
        if phase == "backward":
            self._backward_stream = self.memory.stream
        super()._change_phase(phase)

    def record_stream(self, tensor: Tensor, stream: int) -> None:
        for row in self.rows_of(tensor):
            if stream != self.builder.stream[row]:
                self.notes.once(Caveat.RECORD_STREAM)
                self.memory.record_stream(row, stream)
