"""Recording every allocation that torch's operations make, on real tensors or fake ones.

A dispatch mode sees each operation's results. It hands their storages to `storages.py`, and what it knows of
them to `categories.py` and `clues.py`.
"""

import gc
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, ParamSpec, TypeVar

import torch
from torch import UntypedStorage
from torch.autograd.graph import Node

from labkit import torch_internals as internals
from labkit.common.patching import Patches
from labkit.measure.callers import callers, is_inside
from labkit.measure.categories import PROVISIONAL, Categories, first_category
from labkit.measure.clues import Roots
from labkit.measure.loop_state import Holding, LoopState, claim_process
from labkit.measure.storages import StorageFollower
from labkit.timeline import Site
from labkit.torch_internals import compiler

_NO_MEMORY = ("profiler.", "prim.")
# The operations that join tensors, and the argument that holds the pieces. To pad as it joins, code copies.
_JOINS = {"aten.cat": 0, "aten.copy_": 1}

P = ParamSpec("P")
T = TypeVar("T")


@cache
def op_name(op: object) -> str:
    """'aten.mm' for torch.ops.aten.mm.default."""
    return str(getattr(op, "overloadpacket", op))


class Recorder(StorageFollower, internals.TorchDispatchMode):
    """Fills a TimelineBuilder while `recording()` is open. The fake GPU subclasses it."""

    supports_higher_order_operators = True

    def __init__(self, device_type: str = "cpu") -> None:
        internals.TorchDispatchMode.__init__(self)
        StorageFollower.__init__(self, device_type)
        self.categories = Categories(self.builder)
        self.loop = LoopState(self._change_phase, self._note_holdings)
        self.loop.on_backward = self._note_backward
        self.loop.on_pass = self._note_pass
        self.loop.on_new_optimizer = lambda: self._clues.rows.pop("never_stepped", None)
        self._forward_sites: dict[int, tuple[str, str]] = {}  # module and line, by autograd node's number
        self._idle_node_number = internals.next_node_number()  # a later node means a new graph
        self._threads: set[int] = set()
        self._paused = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or else torch.compile would silently give up, and stay off afterwards

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper imports Dynamo and slows every call, so `recording` hides us instead

    @contextmanager
    def recording(self) -> Iterator[Patches]:
        with Patches() as patches:
            claim_process(patches)
            compiler.hide_from_dynamo()
            patches.callback(self._stop)
            self.loop.watch(patches)
            gc.callbacks.append(self._clues.note_collector)
            patches.callback(gc.callbacks.remove, self._clues.note_collector)
            # FSDP frees and refills parameters by resizing their storage, which no dispatch mode sees.
            patches.wrap(UntypedStorage, "resize_", self._resize)
            patches.on_import(
                "torch.distributed.tensor",
                lambda _: internals.around_shape_inference(patches, self.unrecorded),
            )
            patches.wrap(threading.Thread, "start", self._start_thread)
            self._threads.add(threading.get_ident())
            patches.enter_context(self)
            yield patches

    def __torch_dispatch__(
        self,
        op: internals.OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if any(map(internals.is_wrapper, types)):
            return NotImplemented  # we are called again for the operations on the local tensors
        name = op_name(op)
        kwargs = kwargs or {}
        if self._paused or name.startswith(_NO_MEMORY):
            return op(*args, **kwargs)
        if internals.is_composite(op) or (name in internals.FUSED_LAYERS and args[0].is_cpu):
            return internals.run_in_parts(self, op, args, kwargs)  # under inference_mode these arrive whole
        if self.loop.phase == "backward" and (in_place := self._in_place_form(op, args)) is not None:
            return in_place(*args, **kwargs).detach()
        if name != "aten.lift_fresh":  # whose argument torch.tensor() has only just made
            with self._lock:
                self.note_inputs(self._storages((args, kwargs) if kwargs else args))
        result = op(*args, **kwargs)
        with self._lock:
            changed = [each for each in self._storages(result) if self._size(each) != each.nbytes()]
            self.note_result(name, args, kwargs, result, changed)
        return result

    def _in_place_form(self, op: object, args: Sequence[Any]) -> internals.OpOverload | None:
        """What a backward formula would have called for `op`, had no dispatch mode been watching."""
        if (in_place := internals.IN_PLACE_SCATTERS.get(id(op))) is None:
            return None
        if not internals.SCATTERING_NODES.fullmatch(type(internals.running_node()).__name__):
            return None
        is_zeros = any("zeros" in self.builder.site[row].op for row in self.rows_of(args[0]))
        return in_place if is_zeros else None

    # Threads

    def _start_thread(self, start: Callable[..., None], thread: Any) -> None:
        """A dispatch mode belongs to one thread, so hand it to each thread that a recorded one starts."""
        if threading.get_ident() in self._threads:
            run = thread.run

            def recorded() -> None:
                del thread.run
                self._threads.add(threading.get_ident())
                try:
                    with self.thread_state():
                        run()
                finally:
                    self._threads.discard(threading.get_ident())

            thread.run = recorded
        start(thread)

    def thread_state(self) -> AbstractContextManager[object]:
        """The context in which a new thread runs."""
        internals.push_dispatch_mode(self)  # for the life of the thread; it does nothing once we have stopped
        return nullcontext()

    # Operations

    def note_inputs(self, storages: list[UntypedStorage]) -> None:
        """Before an operation: count the inputs that were made before recording, and detect a forward."""
        loop = self.loop
        category = self.builder.category
        if loop.phase is None and internals.next_node_number() > self._idle_node_number:
            _, fsdp, clue = callers()
            # Sharding, saving and copying number autograd nodes too.
            if fsdp or clue or is_inside(internals.DTENSOR_CONVERSIONS):
                self._idle_node_number = internals.next_node_number()
            else:
                loop.enter("forward")  # no module was called, but autograd has begun a graph
        for storage in storages:
            if id(storage) not in self._followed and self._is_ours(storage):
                self._add(storage, Site(), "unknown", earlier=True)
            if loop.phase == "forward":
                row = self._rows.get(id(storage))
                if row is not None and category[row] == "unknown":
                    category[row] = "activations"

    def note_result(
        self,
        op: str,
        args: Sequence[object],
        kwargs: dict[str, object],
        result: Any,
        changed: list[UntypedStorage],
    ) -> None:
        """After an operation: record the storages that it made or resized, which are `changed`."""
        loop = self.loop
        node = internals.running_node() if loop.phase == "backward" else None
        recomputing = node is not None and (bool(loop.modules) or torch.is_grad_enabled())
        if self.categories.recomputed and not recomputing:
            self.categories.end_recomputation()
        if changed or self._has_new_node():
            rows = self._allocate(changed, op, None if recomputing else node)
            if recomputing:
                self.categories.recomputed += rows
                if loop.creates_graph and not loop.modules:
                    self._clues.rows["second_order"].update(rows)
        if op in _JOINS and node is None and args:
            pieces = self.rows_of(args[_JOINS[op]])
            for row in self.rows_of(result) if pieces else ():
                self._clues.note_join(row, pieces, result.ndim)
        if op in internals.BUFFER_ARGUMENTS:
            places = dict(enumerate(args)) | kwargs | {"result": result}
            for place, category in internals.BUFFER_ARGUMENTS[op].items():
                self.label(places.get(place), category)
        if node is not None and (leaf := internals.accumulated_leaf(node)) is not None:
            self._note_gradient(leaf, result)

    def _note_gradient(self, leaf: torch.Tensor, result: object) -> None:
        """An operation has run in the autograd node that fills `leaf.grad`."""
        self.loop.leaves.add(id(leaf))
        if leaf.grad is not None and result is not leaf.grad and not torch.is_grad_enabled():
            return  # a hook that runs after accumulation, such as an optimizer's
        _, fsdp, _ = callers()
        if not fsdp:  # or else it is a backward bucket's hook
            gathered = any(self.builder.category[row] == "gathered_parameters" for row in self.rows_of(leaf))
            self.label(result, "unsharded_gradients" if gathered else "gradients")

    def _has_new_node(self) -> bool:
        """Whether this forward pass has made an autograd node whose site is not yet noted."""
        return self.loop.phase == "forward" and internals.next_node_number() - 1 not in self._forward_sites

    def site(self, op: str) -> Site:
        """The module and line to which the running operation's allocations are attributed."""
        source, _, _ = callers()
        node = None if self.loop.modules or torch.is_grad_enabled() else internals.running_node()
        return self._site(op, source, node)

    def _site(self, op: str, source: str, node: Node | None) -> Site:
        """Backward runs none of the user's lines, so a node's allocations take its forward's site."""
        module = self.loop.modules[-1] if self.loop.modules else ""
        if node is not None:
            module, source = self._forward_sites.get(internals.node_number(node), (module, source))
        return Site(module, op, source)

    def _allocate(self, storages: Iterable[UntypedStorage], op: str, node: Node | None) -> list[int]:
        """Record storages that are new or have a new size. `node` is the autograd node that made them."""
        source, fsdp, clue = callers(own=self.loop.phase is None)
        site = self._site(op, source, node)
        new_node = -1
        if node is None and self._has_new_node():
            new_node = internals.next_node_number() - 1
            self._forward_sites[new_node] = site.module, source
        # DDP makes its buckets with `empty`. The other clues are of what is done to a model from outside it.
        applies = op == "aten.empty" if clue == "bucket" else not site.module
        is_unfused_flex = clue == "unfused_flex"  # which is a part of a pass like any other
        if is_unfused_flex or not applies:
            clue = ""
        category = first_category(site, fsdp, clue, self.loop.phase, self._stream() if fsdp else 0)
        rows = []
        for storage in storages:
            if self._size(storage) != storage.nbytes():
                old = self._rows.pop(id(storage), None)
                rows += self._add(storage, site, category)
                if old is not None:
                    self._free(old)
                    if fsdp[:1] == [internals.FSDP_FREE_FUNCTION]:
                        self.builder.category[old] = "gathered_parameters"
        self.categories.of_phase += rows
        if is_unfused_flex:
            self._clues.rows["unfused_flex"].update(rows)
        if clue:
            self._clues.rows[clue].update(rows)
        elif rows and new_node >= self._idle_node_number and torch.is_grad_enabled():
            self._clues.note_graph(new_node, rows)
        return rows

    def _note_backward(self, roots: Roots, retains: bool) -> None:
        loop = self.loop
        if loop.phase == "forward" and not loop.is_repeating and (clue := loop.checkpointing_clue()):
            self._clues.rows[clue].update(self.categories.of_phase)
        self._clues.note_backward(roots, retains)

    def _resize(self, resize: Callable[..., T], storage: UntypedStorage, nbytes: int) -> T:
        ours = self._is_ours(storage) and not self._paused
        if ours and id(storage) not in self._followed:
            self._add(storage, Site(), "unknown", earlier=True)
        result = resize(storage, nbytes)
        if ours:
            self._allocate([storage], "storage.resize_", internals.running_node())
        return result

    def unrecorded(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function with recording paused."""
        was_paused = self._paused
        self._paused = True
        try:
            return function(*args, **kwargs)
        finally:
            self._paused = was_paused

    # The training loop

    def label(self, value: object, category: str) -> None:
        self.categories.label(self.rows_of(value), category)

    def _note_holdings(self, holdings: Iterator[Holding]) -> None:
        """Label the tensors that models and optimizers hold, and count those that are new to us."""
        builder = self.builder
        state: list[int] = []
        for tensor, category, owner in holdings:
            for storage in self.unrecorded(self._storages, tensor):
                if id(storage) not in self._followed:
                    self._add(storage, Site(owner), category, earlier=True)
                if (row := self._rows.get(id(storage))) is None:
                    continue
                if builder.category[row] in PROVISIONAL:
                    builder.category[row] = category
                if category == "optimizer_state":
                    state.append(row)
                if category == "gradients" and self.loop.phase == "optimizer":
                    self._clues.stepped.append(row)
                if owner and not builder.site[row].module:
                    builder.site[row] = builder.site[row]._replace(module=owner)
        if state:
            self._clues.revise("in_state", state)
        if self.loop.phase == "optimizer":  # redone each step, since a model's optimizer may appear later
            self._clues.revise("second_model", self.unrecorded(self.rows_of, self.loop.second_models()))
            self._clues.revise("never_stepped", self.unrecorded(self.rows_of, self.loop.stray_gradients()))
        if self.loop.phase in ("optimizer", "backward") and (frozen := self.loop.frozen_gradients()):
            self._clues.rows["mostly_frozen"].update(self.unrecorded(self.rows_of, frozen))

    def _note_pass(self) -> None:
        self._clues.note_pass()
        self.categories.begin_pass()

    def _change_phase(self, phase: str | None) -> None:
        self.categories.end_phase(None if self.loop.step_failed else self.loop.phase)
        if phase == "forward":
            self._clues.note_forward()
        self._idle_node_number = internals.next_node_number()
        self.builder.enter(phase)

    def _stop(self) -> None:
        self._note_holdings(self.loop.holdings())
        if self.loop.phase == "forward":  # any other phase was cut short, so its temporaries stay so
            self.loop.enter(None)
        self._paused = True  # for threads that run on
        self._followed.clear()  # which cancels their callbacks
        self._rows.clear()
