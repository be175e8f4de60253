"""torch.compile on the fake GPU. Dynamo and the partitioner are torch's own, and decide what is saved.

Only Inductor's last stage is modelled. Its kernels fuse elementwise operations and reductions, so a value
takes memory only if something that cannot be fused reads it, or the graph returns it.
"""

import operator
import warnings
from collections import defaultdict
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from labkit.common.patching import Patches
from labkit.measure.callers import line_in
from labkit.measure.loop_state import tensors_in
from labkit.measure.recorder import op_name
from labkit.torch_internals import compiler, fake
from labkit.tracing.cuda.graphs import GraphTrees
from labkit.tracing.device.mode import FakeDevice
from labkit.tracing.kernels.shapes import empty_like
from labkit.tracing.patching import Function

ASSUMED = (
    "Compiled code was traced with torch's own Dynamo and partitioner. Fusion is assumed: an elementwise "
    "result takes memory only if a matmul or other library kernel reads it, or it is saved or returned. "
    "Inductor's padding, pattern matching and autotuning are left out."
)
CAPTURED = (
    "Every compiled graph is assumed to be captured as a CUDA graph. Its tensors are shown in each step, "
    "though on a GPU a replay allocates nothing, and only reserved memory shows their pool."
)
_SCATTERS = ("aten.scatter", "aten.index_put", "aten._unsafe_index_put")
_TAKE_ANY_LAYOUT = ("aten.mm.", "aten.addmm.", "aten.bmm.")
_GRAPH_INPUTS = ("primals", "tangents", "arg")  # how their names begin


def provide_compiler(patches: Patches, gpu: FakeDevice, trees: GraphTrees) -> None:
    used = False

    def compiling(original: Function, *args: object, **kwargs: object) -> object:
        nonlocal used
        with patches.suspended(torch.Tensor):  # Dynamo must see torch's own methods, and no CUDA device
            if not used:
                compiler.forget_torchs_functions()
            used = True
            return gpu.unrecorded(original, *args, **kwargs)

    def compile_graph(graph: GraphModule, kind: compiler.GraphKind, captures: bool) -> Function:
        gpu.notes.say(ASSUMED)
        run = partial(_run, gpu, graph)
        if not captures:
            return run
        gpu.notes.say(CAPTURED)
        return partial(trees.run, run, kind)

    def refuses(tensors: list[torch.Tensor]) -> bool:
        """As `_check_triton_bf16_support` in Inductor's compile_fx.py."""
        has_bf16 = any(tensor.dtype is torch.bfloat16 and tensor.device == fake.GPU for tensor in tensors)
        if not has_bf16 or torch.cuda.is_bf16_supported(including_emulation=False):
            return False
        gpu.notes.say("This card has no bf16, so torch.compile leaves the code that uses it uncompiled.")
        return True

    def forget() -> None:
        _plan.cache_clear()
        compiler.forget_torchs_functions()
        if used:
            compiler.forget_compiled_code()

    warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
    patches.callback(forget)
    compiler.around_compilation(patches, compiling)
    compiler.fold_constants(patches)
    compiler.translate_devices(patches, gpu)
    compiler.replace_inductor(patches, compile_graph, refuses)


def _is_view(node: Node) -> bool:
    aliases = node.target in (operator.getitem, torch.ops.aten._unsafe_view.default)
    return node.op == "call_function" and (aliases or getattr(node.target, "is_view", False))


def _is_generated(node: Node) -> bool:
    return node.op == "call_function" and not _is_view(node) and compiler.is_generated(node.target)


def _scatters(node: Node) -> bool:
    """Whether a node scatters into a buffer. Inductor turns a scatter of a constant into a comparison."""
    name = str(node.target)
    return name.startswith(_SCATTERS) and ".value" not in name


def _is_reduction(node: Node) -> bool:
    return torch.Tag.reduction in getattr(node.target, "tags", ()) or "var_mean" in str(node.target)


def _is_read_from_memory(node: Node) -> bool:
    return any(
        _is_read_from_memory(user) if _is_view(user) else not _is_generated(user) for user in node.users
    )


class _Plan(NamedTuple):
    inlined: set[Node]  # the nodes whose values stay in registers
    dying: defaultdict[Node, list[Node]]  # for each node, the values that can be freed after it


@lru_cache(maxsize=256)
def _plan(graph: Graph) -> _Plan:
    inlined = set()
    lazy = set()  # those and their views, which are computed where they are used
    for node in graph.nodes:
        if _is_generated(node) and not (_is_read_from_memory(node) or _is_reduction(node) or _scatters(node)):
            inlined.add(node)
        if node in inlined or (_is_view(node) and node.args[0] in lazy):
            lazy.add(node)
    last_use: dict[Node, Node] = {}
    for node in reversed(graph.nodes):  # what a lazy value reads must last until that is used
        uses = [last_use[user] if user in lazy else user for user in node.users]
        last_use[node] = max(uses, default=node)  # nodes compare by their order in the graph
    dying = defaultdict(list)
    for node in graph.nodes:
        dying[last_use[node]].append(node)
    return _Plan(inlined, dying)


def _run(gpu: FakeDevice, module: GraphModule, inputs: list) -> object:
    """Interpret a forward or backward graph, allocating and freeing as Inductor's code would."""
    inlined, dying = _plan(module.graph)
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    inputs.clear()
    *nodes, output = module.graph.nodes
    for node in nodes:
        if node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node.op == "call_function":
            is_generated = _is_generated(node)
            with gpu.attributed_to(_source_line(node)):
                with gpu.in_registers(is_generated):
                    values[node] = _call(node, values)
                if is_generated and node not in inlined:
                    _store(gpu, node, values, dying[node])
        for done in dying[node]:
            values.pop(done, None)
    return map_arg(output.args[0], values.__getitem__)


def _source_line(node: Node) -> str:
    """A random kernel that is recomputed is wrapped in a new node, and only its results keep the stack."""
    return line_in(next((each.stack_trace for each in (node, *node.users) if each.stack_trace), ""))


def _call(node: Node, values: dict[Node, Any]) -> object:
    if isinstance(node.target, compiler.HigherOrderOperator) and "flex_attention" in str(node.target):
        # This is one fused kernel, which makes only its results.
        return fake.map_tensors(partial(empty_like, device=fake.GPU), node.meta["val"])
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return compiler.call_in_place(node.target, args, kwargs)  # type: ignore[arg-type]


def _store(gpu: FakeDevice, node: Node, values: dict[Node, Any], dying: list[Node]) -> None:
    """A generated kernel writes over an input of the same size and type, if nothing else needs that input."""
    results = list(tensors_in(values[node]))
    if len(results) == 1 and not _is_reduction(node) and not _transposes(node, values):
        for other in dying:
            is_own = other is not node and not other.name.startswith(_GRAPH_INPUTS)
            if is_own and _can_hold(values.get(other), results[0]):
                del values[other]
    gpu.store(results, op_name(node.target))


def _transposes(node: Node, values: dict[Node, Any]) -> bool:
    """A copy into another layout reads and writes at different places, so it cannot work in place."""
    if node.target is not torch.ops.aten.clone.default:
        return False
    if all(str(user.target).startswith(_TAKE_ANY_LAYOUT) for user in node.users):  # so it keeps the old one
        return False
    return values[node.all_input_nodes[0]].stride() != values[node].stride()


def _can_hold(old: object, new: torch.Tensor) -> bool:
    return isinstance(old, torch.Tensor) and old.dtype == new.dtype and old.numel() == new.numel()
