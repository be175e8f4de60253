"""CUDA graphs. A replay uses the addresses that its capture was given, so those stay in a private pool.

Allocated memory falls once a graph is captured, since a replay asks the allocator for nothing. Reserved
memory does not.
"""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, UntypedStorage, cuda, nn

from labkit.common.patching import Patches
from labkit.measure.loop_state import tensors_in
from labkit.torch_internals import compiler, devices
from labkit.tracing.device.mode import FakeDevice
from labkit.tracing.patching import constant, nothing

PoolHandle = tuple[int, int]  # as torch has it. Ours are numbered in the second place.
_STATIC = ("parameters", "gathered_parameters", "optimizer_state")  # their addresses do not change


def provide_graphs(patches: Patches, gpu: FakeDevice) -> "GraphTrees":
    """Replace what is compiled in `torch.cuda.graph`, `make_graphed_callables` and `MemPool`."""
    memory = gpu.memory
    numbers = itertools.count(1)
    users: Counter[int] = Counter()

    def new_handle() -> PoolHandle:
        return 0, next(numbers)

    def hold(owner: object, pool: PoolHandle) -> weakref.finalize:
        """Keep a pool until its owner is collected, or the result is called."""
        users[pool[1]] += 1
        return weakref.finalize(owner, let_go, pool[1])

    def let_go(number: int) -> None:
        users[number] -= 1
        if not users[number]:
            memory.release_pool(number)

    class CUDAGraph:
        __init__ = instantiate = enable_debug_mode = register_generator_state = reset = nothing

        def capture_begin(self, pool: PoolHandle | None = None, *args: object, **kwargs: object) -> None:
            if not memory.stream:
                raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
            pool = pool or new_handle()
            vars(self).update(pool=constant(pool), reset=hold(self, pool))
            memory.private_pool = pool[1]
            memory.allocator.is_capturing = True

        def capture_end(self) -> None:
            memory.private_pool = 0
            memory.allocator.is_capturing = False

        def replay(self) -> None:
            memory.launches += 1
            memory.on_replay()

    class MemPool:
        def __init__(self, *args: object, **kwargs: object) -> None:
            self.id = new_handle()
            hold(self, self.id)

    def is_capturing() -> bool:
        return memory.allocator.is_capturing

    devices.without_pinned_cache(patches)
    patches.set(cuda.graph, "default_capture_stream", None)
    patches.replace(cuda, use_mem_pool=lambda pool, device=None: _allocating_in(gpu, pool.id[1]))
    patches.set(cuda, "MemPool", MemPool)
    for owner in (cuda, cuda.graphs):
        patches.set(owner, "CUDAGraph", CUDAGraph)
        patches.replace(owner, graph_pool_handle=new_handle, is_current_stream_capturing=is_capturing)
    return GraphTrees(gpu, next(numbers))


@contextmanager
def _allocating_in(gpu: FakeDevice, pool: int) -> Iterator[None]:
    outer = gpu.memory.private_pool
    gpu.memory.private_pool = pool
    try:
        yield
    finally:
        gpu.memory.private_pool = outer


class GraphTrees:
    """`torch.compile(mode="reduce-overhead")`, after Inductor's cudagraph_trees.py.

    All compiled graphs share one private pool. Each runs there once to warm up, and is captured on its
    second call. We go on running it there, which reuses the same blocks as a replay would.
    """

    def __init__(self, gpu: FakeDevice, pool: int) -> None:
        self._gpu = gpu
        self._pool = pool
        self._calls: Counter[object] = Counter()
        self._outputs: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()  # of this iteration
        self._iteration: int | None = None
        self._awaits_backward = False

    def run(self, graph: Callable[[list], object], kind: compiler.GraphKind, inputs: list) -> object:
        self._note_iteration()
        if not self._calls or self._calls[graph] == 1:  # as `torch.cuda.graph` does
            self._gpu.memory.empty_cache()
        with _allocating_in(self._gpu, self._pool):
            if self._calls[graph]:
                inputs[:] = [each.clone() if self._moves(each) else each for each in inputs]
            self._calls[graph] += 1
            outputs = graph(inputs)
        self._outputs.update(each.untyped_storage() for each in tensors_in(outputs) if self._owns(each))
        if kind != "inference":
            self._awaits_backward = kind == "forward"
        return outputs

    def _note_iteration(self) -> None:
        """A new iteration takes back the last one's outputs, even those that are still referred to."""
        iteration, is_marked = compiler.current_iteration()
        if iteration != self._iteration and (is_marked or not self._awaits_backward):
            self._iteration = iteration
            for storage in list(self._outputs):
                self._gpu.take_back(storage)
            self._outputs.clear()

    def _owns(self, tensor: Tensor) -> bool:
        return any(self._gpu.memory.pool_of(row) == self._pool for row in self._gpu.rows_of(tensor))

    def _moves(self, value: object) -> bool:
        """Whether an input may be at another address next time, and so must be copied into the pool."""
        if not isinstance(value, Tensor) or isinstance(value, nn.Parameter) or self._owns(value):
            return False
        return any(self._gpu.builder.category[row] not in _STATIC for row in self._gpu.rows_of(value))
