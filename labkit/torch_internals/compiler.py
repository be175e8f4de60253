"""The private parts of torch.compile: Dynamo's view of devices, AOTAutograd and the partitioner."""

import inspect
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any, Literal

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from labkit.common.patching import Patches
from labkit.torch_internals import OpOverload, TorchDispatchMode
from labkit.torch_internals.devices import DeviceNames, DeviceProperties
from labkit.torch_internals.fake import GPU

GraphKind = Literal["forward", "backward", "inference"]

_RECORDING_CODE = ("labkit.tracing", "labkit.measure", "labkit.common.patching", "labkit.torch_internals")
# The look-ahead calls the user's modules, and Dynamo leaves alone all that a hidden function calls.
_CALLS_USER_CODE = "labkit.tracing.scripts"


def hide_from_dynamo() -> None:
    """Keep Dynamo from compiling our hooks and dispatch modes when compiled code calls them."""
    for name in list(sys.modules):
        if name.startswith(_RECORDING_CODE) and not name.startswith(_CALLS_USER_CODE):
            _hide_module(name)


@cache
def _hide_module(name: str) -> None:
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    pending = list(vars(sys.modules[name]).values())
    while pending:
        thing = pending.pop()
        if isinstance(thing, CodeType):
            frames.set_code_exec_strategy(thing, skip)
            pending += thing.co_consts
        elif isinstance(thing, FunctionType) and thing.__globals__.get("__name__") == name:
            pending.append(thing.__code__)
        elif isinstance(thing, type) and thing.__module__ == name:
            pending += vars(thing).values()


def around_compilation(patches: Patches, wrapper: Callable[..., object]) -> None:
    """Wrap the call in which Dynamo traces one frame and has it compiled."""
    patches.wrap(torch._dynamo.convert_frame, "_compile", wrapper)


def keep_out_of_compiled_code(patches: Patches, mode: TorchFunctionMode) -> None:
    """Take a function mode off the stack while compiled code runs.

    Dynamo would otherwise trace through the mode, and break the graph where a real run does not.
    """
    state = threading.local()
    original = torch._dynamo.eval_frame._maybe_set_eval_frame

    def switch(callback: Callable | None) -> object:
        depth = torch._C._len_torch_function_stack()
        caller = id(sys._getframe(1))
        if getattr(state, "caller", None) == caller:  # the compiled function that took it off is returning
            torch._C._push_on_torch_function_stack(mode)
            state.caller = None
        elif callback is not None and depth and torch._C._get_function_stack_at(depth - 1) is mode:
            torch._C._pop_torch_function_stack()
            state.caller = caller
        return original(callback)

    # Dynamo also knows this function as `set_eval_frame`, which must stay as it is.
    patches.set(torch._dynamo.eval_frame, "_maybe_set_eval_frame", switch, rebind=False)


def forget_compiled_code() -> None:
    torch._dynamo.reset()


def forget_torchs_functions() -> None:
    """Clear Dynamo's tables of torch's functions, which patching has made stale."""
    torch._dynamo.trace_rules.clear_lru_cache()


def fold_constants(patches: Patches) -> None:
    """Dynamo answers calls such as `get_device_properties` while it compiles, so have it answer ours too."""
    folded = vars(torch._dynamo.variables.torch)["constant_fold_functions"]
    for module in (torch.cuda, torch.accelerator):
        for function in list(vars(module).values()):
            if (
                isinstance(function, FunctionType)
                and inspect.unwrap(function) in folded
                and function not in folded
            ):
                folded[function] = None
                patches.callback(folded.pop, function)
    torch._dynamo.utils.common_constant_types.add(DeviceProperties)


def translate_devices(patches: Patches, names: DeviceNames) -> None:
    """Show CUDA devices to the code that Dynamo traces, and put the fake GPU's device in its graph."""

    def describe(original: Callable[..., dict], tensor: object) -> object:
        facts = original(tensor)
        return facts | {"device": names.visible_device(facts["device"])}

    def add_node(
        original: Callable[..., object],
        tracer: object,
        kind: str,
        target: object,
        args: Sequence[object],
        kwargs: dict[str, object] | None,
        *rest: object,
        **options: object,
    ) -> object:
        kwargs = dict(kwargs or {})
        if kind == "call_method" and target == "cuda":
            target = "to"
            args = (args[0], "cuda")
            kwargs.clear()
        is_move = kind == "call_method" and target == "to"
        args = tuple(
            names.actual_device(arg) if isinstance(arg, torch.device) or (is_move and position == 1) else arg
            for position, arg in enumerate(args)
        )
        if "device" in kwargs:
            kwargs["device"] = names.actual_device(kwargs["device"])
        return original(tracer, kind, target, args, kwargs, *rest, **options)

    def resolve(original: Callable[..., DispatchKey], op: object, key: DispatchKey) -> DispatchKey:
        """A composite operation that also has a meta kernel in Python would otherwise skip autograd."""
        if key == DispatchKey.AutogradMeta and isinstance(op, OpOverload):
            has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
            composite = DispatchKey.CompositeImplicitAutograd
            if has_kernel(composite) and not (has_kernel(key) or has_kernel(DispatchKey.Meta)):
                return composite
        return original(op, key)

    patches.wrap(torch._ops, "resolve_key", resolve)
    patches.wrap(torch._dynamo.variables.tensor.TensorVariable, "specialize", describe)
    patches.wrap(torch._dynamo.output_graph.SubgraphTracer, "create_proxy", add_node)


def choose_convolution_layouts(patches: Patches, choose: Callable[[Tensor, Tensor], object]) -> None:
    """Have the compiler expect the strides that the fake GPU's convolutions will give."""

    def layout(original: Callable[..., object], x: Tensor, weight: Tensor, backend: object) -> object:
        return choose(x, weight) if x.device == GPU else original(x, weight, backend)

    patches.wrap(torch._C, "_conv_determine_backend_memory_format", layout)


def replace_inductor(
    patches: Patches,
    compile_graph: Callable[[GraphModule, GraphKind, bool], Callable[[list], object]],
    refuses: Callable[[list[Tensor]], bool],
) -> None:
    """Do all that Inductor does up to its forward and backward graphs, and hand each to `compile_graph`.

    Its last argument says whether CUDA graphs are on. A function is left uncompiled if `refuses` is true of
    its forward graph's inputs and outputs.
    """

    def compile_one(kind: GraphKind, captures: bool, graph: GraphModule, examples: object) -> object:
        ends = [*graph.graph.find_nodes(op="placeholder"), *graph.graph.output_node().all_input_nodes]
        tensors = [value for node in ends if isinstance(value := node.meta.get("val"), Tensor)]
        if kind != "backward" and refuses(tensors):
            raise torch._dynamo.exc.SkipFrame("the card cannot run the generated code")
        call = compile_graph(graph, kind, captures)
        vars(call)["_boxed_call"] = True  # it takes over its list of inputs, so that they die early
        return call

    def backend(
        inductor: torch._TorchCompileInductorWrapper, graph: GraphModule, examples: list, **options: object
    ) -> object:
        from torch._dynamo.backends.common import aot_autograd
        from torch._functorch.partitioners import min_cut_rematerialization_partition
        from torch._inductor.decomposition import select_decomp_table

        captures = inductor.config.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs)
        return aot_autograd(
            fw_compiler=partial(compile_one, "forward", captures),
            bw_compiler=partial(compile_one, "backward", captures),
            inference_compiler=partial(compile_one, "inference", captures),
            decompositions=select_decomp_table(),
            partition_fn=partial(min_cut_rematerialization_partition, compiler="inductor"),
            keep_inference_input_mutations=True,
        )(graph, examples)

    patches.replace(torch._TorchCompileInductorWrapper, __call__=backend)


def keep_triton_from_torch(patches: Patches) -> None:
    """Have torch find that Triton is missing, which it remembers, before a stand-in appears."""
    import torch._inductor.runtime.triton_compat

    torch.utils._triton.has_triton_package()
    patches.replace(torch.library, wrap_triton=lambda kernel: kernel)


def python_kernel(op: OpOverload) -> Callable[..., object] | None:
    """The function that a `torch.library.custom_op` runs on CUDA."""
    definition = torch._library.custom_ops.OPDEFS.get(op._schema.name)
    kernels = definition._backend_fns if definition else {}
    return kernels.get("cuda") or kernels.get(None)


def call_in_place(op: Callable[..., object], args: Sequence[object], kwargs: dict[str, Any]) -> object:
    """Call a node's operator. If that stands for one that changes its arguments, copy none, like Inductor."""
    if str(op) == "auto_functionalized_v2":
        return op(*args, **kwargs, _only_clone_these_bases=())
    if str(op) == "triton_kernel_wrapper_functional":
        op(**kwargs | {"tensors_to_clone": []})
        return {name: kwargs["kwargs"][name] for name in kwargs["tensors_to_clone"]}
    return op(*args, **kwargs)


def tell_written_arguments(patches: Patches, written: Callable[[object], set[str]]) -> None:
    """torch learns what a real Triton kernel writes by compiling it, which needs a GPU."""
    module = torch._higher_order_ops.triton_kernel_wrap

    def mutated(
        kernel_index: int, constants: int, kwargs: dict[str, object], descriptors: object
    ) -> list[str]:
        names = written(module.kernel_side_table.get_kernel(kernel_index))
        return [name for name, value in kwargs.items() if name in names and isinstance(value, Tensor)]

    patches.replace(module, get_mutated_tensors=mutated)


def current_iteration() -> tuple[int, bool]:
    """What tells one iteration of CUDA graphs from the next, and whether the user marks them."""
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    return CUDAGraphTreeManager.get_curr_generation(), CUDAGraphTreeManager.user_invoked_mark_step()


@cache
def is_generated(op: object) -> bool:
    """Whether Inductor writes this operation's code, and so can fuse it, rather than calling a library."""
    from torch._inductor.lowering import fallbacks, lowerings

    from_library = any(word in str(op) for word in ("mm.", "convolution", "attention"))
    return isinstance(op, OpOverload) and op in lowerings and op not in fallbacks and not from_library


def run_higher_order(
    mode: TorchDispatchMode, op: HigherOrderOperator, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Run an operator that takes functions or other operators, so that `mode` sees what those do."""
    with mode:
        if op.name() == "cond":
            return _run_branch(*args)  # type: ignore[arg-type]
        for position, arg in enumerate(args):
            if isinstance(arg, OpOverload) and "rng" in op.name():  # it only sets the generator's state
                result = arg(*args[position + 1 :], **kwargs)
                return (torch.cuda.get_rng_state(), result) if "save" in op.name() else result
        return op.py_kernels[DispatchKey.CompositeExplicitAutograd](*args, **kwargs)


def _run_branch(condition: Tensor, if_true: Callable, if_false: Callable, operands: Sequence) -> object:
    return (if_true if condition else if_false)(*operands)


def run_eager_cond(patches: Patches) -> None:
    """`torch.cond` saves only its operands, and runs its branch again in backward, as a checkpoint does."""

    def call(original: Callable, function: FunctionType, args: Sequence, *rest: object) -> object:
        if function.__name__ != "_cond_op_wrapper":
            return original(function, args, *rest)
        return checkpoint(_run_branch, *args, use_reentrant=False)

    patches.wrap(torch._higher_order_ops.utils, "_hop_compile_and_call", call)


def around_compiled_allocations(patches: Patches, wrapper: Callable[..., object]) -> None:
    """Inductor's generated code allocates by this C function, which no dispatch mode sees."""

    def patch(module: object) -> None:
        patches.wrap(torch._C._dynamo.guards, "_empty_strided_cpu", wrapper)
        patches.rebind("torch._inductor.")  # each generated module has bound it to a name of its own

    patches.on_import("torch._inductor.codecache", patch)
