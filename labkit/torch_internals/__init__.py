"""The private parts of torch that labkit depends on. This module has those that any recording needs.

`tests/torch_internals/test_internals.py` checks that each one still behaves as labkit expects.
"""

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._ops import OpOverload as OpOverload
from torch._prims_common import suggest_memory_format
from torch.autograd.graph import Node
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from labkit.common.patching import Patches

no_function_modes = torch._C.DisableTorchFunction
no_dispatch_modes = torch._C._DisableTorchDispatch
push_dispatch_mode = torch._C._push_on_torch_dispatch_stack
dispatch_modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack
suggested_layout = suggest_memory_format


def is_fake(tensor: Tensor) -> bool:
    """Whether a tensor has a shape but no data, because it is on the fake GPU or came from there."""
    return any(storage.device.type == "meta" for storage in storages(tensor))


# Autograd


def around_backward(patches: Patches, wrapper: Callable[..., object]) -> None:
    """Wrap the one call that `Tensor.backward`, `autograd.backward` and `autograd.grad` all end in."""
    patches.wrap(torch.autograd, "_engine_run_backward", wrapper)


def backward_request(args: tuple[Any, ...]) -> tuple[Any, bool, bool]:
    """From that call's arguments: the roots, `retain_graph` and `create_graph`."""
    roots, _, retain_graph, create_graph = (*args, (), (), (), ())[:4]
    return roots, bool(retain_graph), bool(create_graph)


running_node = torch._C._current_autograd_node
next_node_number = torch._C._autograd._get_sequence_nr


def node_number(node: Node) -> int:
    return node._sequence_nr()


def accumulated_leaf(node: Node) -> Tensor | None:
    """The tensor whose `.grad` this autograd node fills, if that is what it does."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None  # type: ignore[attr-defined]


# These nodes scatter a gradient into new zeros. They do it in place, unless a dispatch mode is watching: see
# `gather_backward` and its kind in TensorAdvancedIndexing.cpp, and `index_backward` in FunctionsManual.cpp.
SCATTERING_NODES = re.compile(
    r"(Gather|Index|IndexSelect|MaskedSelect|Take|Trace|Topk|Sort|Kthvalue|Mode"
    r"|Max|Min|Median|Nanmedian|Cummax|Cummin)Backward\d"
)
_aten = torch.ops.aten
IN_PLACE_SCATTERS = {
    id(_aten.scatter.src): _aten.scatter_.src,
    id(_aten.scatter_add.default): _aten.scatter_add_.default,
    id(_aten.index_put.default): _aten.index_put_.default,
    id(_aten.index_add.default): _aten.index_add_.default,
    id(_aten.index_fill.int_Tensor): _aten.index_fill_.int_Tensor,
    id(_aten.masked_scatter.default): _aten.masked_scatter_.default,
    id(_aten.put.default): _aten.put_.default,
}
# DTensor's functions that number an autograd node, even for a tensor that needs no gradient.
DTENSOR_CONVERSIONS = ("to_local", "from_local", "redistribute")


# Tensors, modules and operations


@cache
def is_wrapper(kind: type) -> bool:
    """Whether tensors of this class, as DTensors do, keep their data in other tensors."""
    return hasattr(kind, "__tensor_flatten__")


def storages(tensor: Tensor) -> list[torch.UntypedStorage]:
    """The storages behind a tensor: several for sparse ones and wrappers, none for opaque ones."""
    if is_wrapper(type(tensor)):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
    elif torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # inside vmap or grad
        parts = [torch._C._functorch.get_unwrapped(tensor)]
    elif tensor.layout is torch.strided:
        return [tensor.untyped_storage()] if torch._C._has_storage(tensor) else []
    elif tensor.layout is torch.sparse_coo:
        parts = [tensor._indices(), tensor._values()]
    elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        parts = [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    elif tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        parts = [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    else:
        parts = []
    return [storage for part in parts if isinstance(part, Tensor) for storage in storages(part)]


def named_modules(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `Module.named_modules`, but it also works on modules that cannot be hashed."""
    seen = set()
    pending = [(prefix, model)]
    while pending:
        name, module = pending.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield name, module
            children = reversed(module._modules.items())
            pending += [(f"{name}.{key}" if name else key, child) for key, child in children]  # type: ignore[misc]


def own_tensors(module: nn.Module) -> list[Tensor]:
    """A module's parameters and buffers, without those of its children."""
    return [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def recurrent_weights(layer: nn.RNNBase) -> list[Tensor]:
    """The weights that cuDNN would flatten, or none if some are missing or are wrappers."""
    weights = [each for each in layer._flat_weights if each is not None]
    if any(map(is_wrapper, map(type, weights))):
        return []
    return weights if len(weights) == len(layer._flat_weights_names) else []


def flattened_count(parameter: Tensor) -> int | None:
    """The weights in an FSDP1 flat parameter before it was sharded, or 0 for a view of one."""
    if hasattr(parameter, "_param_infos"):
        return sum(vars(parameter)["_numels"])
    return 0 if getattr(parameter, "_fsdp_flattened", False) else None


def flat_parameter(module: nn.Module) -> Any:
    """That of an FSDP1 unit, which `use_orig_params` hides from `parameters()`. Otherwise None."""
    return getattr(vars(module).get("_handle"), "flat_param", None)


def mostly_frozen_gradients(module: nn.Module) -> list[Tensor | None]:
    """The gradient of an FSDP1 unit's flat parameter, if most of the weights in that are frozen."""
    flat = flat_parameter(module)
    if flat is None or not flat._params:
        return []
    sizes = zip(flat._numels, flat._params, strict=True)
    frozen = sum(size for size, weight in sizes if not weight.requires_grad)
    return [flat.grad, vars(flat).get("_saved_grad_shard")] if 2 * frozen > sum(flat._numels) else []


_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Operators with a derivative of their own, which every device computes from the same other operators.
# Their temporaries are as large as their inputs.
_EXPLICIT_COMPOSITES = {
    "aten::logsumexp",
    "aten::binary_cross_entropy_with_logits",
    "aten::soft_margin_loss",
    "aten::soft_margin_loss_backward",
    "aten::_euclidean_dist",
    "aten::dist",
    "aten::isinf",
    "aten::allclose",
    "aten::ldexp",
    "aten::mvlgamma",
    "aten::linalg_pinv",
    "aten::_trilinear",
    "aten::_unsafe_masked_index",
    "aten::_unsafe_masked_index_put_accumulate",
}
_EXPLICIT_KEYS = (
    torch._C.DispatchKey.CompositeExplicitAutograd,
    torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional,
)


@cache
def _composite_key(op: object) -> torch._C.DispatchKey | None:
    if not (isinstance(op, OpOverload) and torch._C._dispatch_has_kernel(op.name())):
        return None
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if has_kernel("CPU"):
        return None
    explicit = _EXPLICIT_KEYS if op.name().partition(".")[0] in _EXPLICIT_COMPOSITES else ()
    return next(filter(has_kernel, (_COMPOSITE, *explicit)), None)


def is_composite(op: object) -> bool:
    """Whether an operator has no CPU kernel of its own, and is decomposed into other operators."""
    return _composite_key(op) is not None


def run_in_parts(
    mode: TorchDispatchMode, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Run an operation so that `mode` sees the operations inside it."""
    with mode:
        return op._op_dk(_composite_key(op) or torch._C.DispatchKey.CPU, *args, **kwargs)


def around_shape_inference(patches: Patches, wrapper: Callable[..., object]) -> None:
    """Wrap the place where DTensor runs an operation at global size, on fake tensors, to learn a shape."""
    from torch.distributed.tensor._sharding_prop import ShardingPropagator

    patches.wrap(ShardingPropagator, "_propagate_tensor_meta_non_cached", wrapper)


# The categories of some operators' arguments: {operator: {position or keyword: category}}.
BUFFER_ARGUMENTS: dict[str, dict[int | str, str]] = {
    "fsdp.all_gather_copy_in": {1: "all_gather"},
    "fsdp.chunk_cat": {0: "unsharded_gradients", "out": "reduce_scatter"},
    "c10d.alltoall_base_": {0: "all_to_all", 1: "all_to_all"},
    "_c10d_functional.all_to_all_single": {0: "all_to_all", "result": "all_to_all"},
}
# The category of an allocation, by the function of FSDP that makes it.
FSDP_FUNCTIONS = {
    "init_all_gather_outputs": "gathered_parameters",
    "alloc_storage": "gathered_parameters",
    "to_sharded_post_forward": "gathered_parameters",
    "to_accumulated_grad_if_needed": "unsharded_gradients",
    "_get_reduce_scatter_tensors": "gradients",  # FSDP1's shard of a flat parameter's gradient
    "_cast_grad_to_param_dtype": "gradients",
}
FSDP_REDUCE_FUNCTION = "foreach_reduce"
FSDP_FREE_FUNCTION = "free_storage"
# Functions of torch that allocate outside a training step, and the clue (measure/clues.py) that each gives.
CLUE_FUNCTIONS = {
    "__deepcopy__": "copied",
    "load": "loaded",
    "full_tensor": "unsharded",
    "_gather_state_dict": "unsharded",
    "_ddp_init_helper": "bucket",
    "_pre_forward": "bucket",  # where DDP rebuilds its buckets
    "sdpa_dense": "unfused_flex",
    "sdpa_dense_backward": "unfused_flex",
}
# Whole layers that run as one operation in evaluation, and make their temporaries inside it.
FUSED_LAYERS = ("aten._transformer_encoder_layer_fwd", "aten._native_multi_head_attention")


@cache
def attention_ops() -> set[OpOverload]:
    """The fused kernels that `scaled_dot_product_attention` may choose."""
    names = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
    return {getattr(torch.ops.aten, f"_scaled_dot_product_{name}").default for name in names}


# Process groups


def default_to_cpu() -> None:
    """Make torch choose the CPU wherever code names no device, for the rest of this process.

    `fully_shard` with no mesh and `barrier` take the accelerator that torch was built for, even if the
    machine has none. Code that asks for `torch.cuda` by name still gets it.
    """
    torch._C._get_accelerator = lambda check=False: torch.device("cpu")
    torch._C._accelerator_getAccelerator = lambda: None  # type: ignore[assignment, return-value]


def hide_gloo_buffers(patches: Patches) -> None:
    """Keep dispatch modes from seeing the copy of its input that gloo's reduce-scatter works in.

    The copy is made unseen, inside the operation, and is first seen when `wait` reads the result from it.
    A recorder would take it for a tensor from before the recording.
    """

    def wait(original: Callable[..., bool], *args: object, **kwargs: object) -> bool:
        with no_dispatch_modes():
            return original(*args, **kwargs)

    if dist.is_available():
        patches.wrap(dist.Work, "wait", wait)


@contextmanager
def fake_process_group(ranks: int, rank: int = 0) -> Iterator[None]:
    """Be one rank of `ranks`, with collectives that return at once and move nothing."""
    with leaving_no_process_group():
        dist.init_process_group("fake", store=fake_store(), rank=rank, world_size=ranks)
        yield


def fake_store() -> "dist.Store":
    from torch.testing._internal.distributed.fake_pg import FakeStore  # which registers the backend

    return FakeStore()


@contextmanager
def leaving_no_process_group() -> Iterator[None]:
    """Destroy any process group that the block started, and undo the side effects of starting it."""
    excepthook = sys.excepthook  # which torch replaces with one that prefixes "[rank0]"
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
        sys.excepthook = excepthook
        if "torch.distributed.tensor" in sys.modules:
            from torch.distributed.tensor.debug import _clear_sharding_prop_cache

            _clear_sharding_prop_cache()  # its entries name process groups that no longer exist


# CUDA's allocator


@contextmanager
def cuda_history() -> Iterator[None]:
    """Have the CUDA allocator keep a history, unless the user already turned that on."""
    torch.cuda.init()  # asking about the history before this crashes the process
    if torch._C._cuda_isHistoryEnabled():
        yield
        return
    torch.cuda.memory._record_memory_history(stacks="python")
    try:
        yield
    finally:
        torch.cuda.memory._record_memory_history(enabled=None)


def cuda_snapshot() -> dict[str, Any]:
    return torch.cuda.memory._snapshot()
