"""The private parts of torch with which the fake GPU makes its tensors and steers dispatch.

A fake tensor is a plain `torch.Tensor` whose storage is on the meta device, at an index of its own. So
parameters and subclasses work as usual, C++ code passes the device on, and nothing has data to read.
"""

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

from labkit.common.patching import Patches, import_quickly
from labkit.errors import InputError
from labkit.torch_internals import OpOverload, no_dispatch_modes, no_function_modes

# The devices of fake tensors: those on the fake GPU, and those that stand for host memory.
GPU_INDEX = 100
HOST_INDEX = 101
INDICES = (GPU_INDEX, HOST_INDEX)
GPU = torch.device("meta", GPU_INDEX)
HOST = torch.device("meta", HOST_INDEX)

_AUTOCAST = torch._C.DispatchKey.AutocastCUDA
_AUTOCAST_POLICIES = ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")

# Taken before any trace has patched `torch.Tensor`.
_make_wrapper = torch._C.TensorBase._make_wrapper_subclass
_get_device = torch._C.TensorBase.device.__get__
data_descriptor = vars(torch._C.TensorBase)["data"]

swap_contents = torch._C._swap_tensor_impl
tensor_factories = _device_constructors
attention_priority = torch._C._get_sdp_priority_order
without_autocast = partial(torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(_AUTOCAST))


def import_before_patching() -> None:
    """These modules keep references to torch's functions when imported, so they must see the real ones."""
    import_quickly("torch._dynamo")
    if torch.distributed.is_available():
        import_quickly("torch.distributed.fsdp")
        import_quickly("torch.distributed.tensor")


# Tensors


class _StorageOwner(Tensor):
    """Only a subclass can be given a storage on a device of our choice. A view of it is a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __torch_dispatch__ = classmethod(lambda *_: NotImplemented)  # type: ignore[assignment]


def new_tensor(
    shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, nbytes: int, device: torch.device
) -> Tensor:
    """A tensor on `GPU` or `HOST`, with a new storage. Call it only from inside a dispatch mode."""
    owner = _make_wrapper(_StorageOwner, (0,), dtype=dtype, device=device, storage_size=nbytes)
    with no_dispatch_modes():
        return owner.as_strided(shape, stride)


def device_of(tensor: Tensor) -> torch.device:
    """The device that C++ sees, which for fake tensors is `GPU` or `HOST`."""
    with no_function_modes():
        return _get_device(tensor)


def map_tensors(function: Callable[[Tensor], object], tree: object) -> Any:
    """Apply `function` to the tensors in an operation's arguments or results."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, list | tuple) and not isinstance(tree, torch.Size):
        parts = [map_tensors(function, part) for part in tree]
        return parts if isinstance(tree, list) else tuple(parts)
    if type(tree) is dict:
        return {key: map_tensors(function, part) for key, part in tree.items()}
    return tree


@cache
def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def is_torchs_fake(kind: type) -> bool:
    """Whether this is a class with which torch itself works out shapes, in the compiler and in DTensor."""
    return kind.__name__ in ("FakeTensor", "FunctionalTensor")


def is_plain_leaf(tensor: Tensor) -> bool:
    return tensor.is_leaf and not tensor._is_view() and not is_torchs_fake(type(tensor))


def has_one_owner(tensor: Tensor) -> bool:
    """Whether autograd's engine is the caller, and may add to this gradient in place (input_buffer.cpp)."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("labkit."):
        frame = frame.f_back
    storage = tensor.untyped_storage()
    return (
        frame.f_code.co_name == "_engine_run_backward"
        and tensor._use_count() <= 4  # type: ignore[attr-defined]  # three are the dispatcher's and Python's
        and torch._C._storage_Use_Count(storage._cdata) <= 2
        and torch._prims_common.is_non_overlapping_and_dense_or_false(tensor)
    )


# Dispatch


def tracing_shapes() -> bool:
    """Whether torch is itself running code on its own fake tensors, as the compiler does."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def decomposed(op: OpOverload, *args: object) -> object:
    """What a composite operation does on devices that have no kernel of their own for it."""
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


@contextmanager
def dispatching_like_cuda() -> Iterator[None]:
    """Set the thread-local dispatcher state under which fake tensors behave as CUDA tensors do."""
    with ExitStack() as stack:
        # CUDA's tensors carry the autocast key. Ours do not, so the thread carries it for them.
        stack.enter_context(torch._C._IncludeDispatchKeyGuard(_AUTOCAST))
        # `torch.tensor` then moves its data to the device by an operation that a dispatch mode sees.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        yield


@contextmanager
def function_mode(mode: TorchFunctionMode) -> Iterator[None]:
    """Like `with mode`, but it removes that very mode, even if `set_default_device` has reordered them."""
    torch._C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        modes.remove(mode)
        for other in reversed(modes):
            torch._C._push_on_torch_function_stack(other)


def register(patches: Patches, key: str, kernels: Mapping[OpOverload, Callable[..., object]]) -> None:
    """Make these the kernels of some `aten` operations, for one dispatch key."""
    library = torch.library.Library("aten", "IMPL")
    patches.callback(library._destroy)
    with warnings.catch_warnings(action="ignore"):  # that torch's own kernels are overridden
        for op, kernel in kernels.items():
            library.m.impl(op.name().removeprefix("aten::"), key, kernel, False)  # type: ignore[union-attr]


@cache
def autocast_policies() -> dict[OpOverload, str]:
    """CUDA's autocast policy for each operator. They are read from a header, since Python cannot see them."""
    path = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
    if not path.exists():
        raise InputError(f"Autocast cannot be traced without {path}. Install torch with its headers, by pip.")
    header = path.read_text("utf-8").replace("\\\n", "")
    policies = {}
    for policy in _AUTOCAST_POLICIES:
        macro = re.findall(rf"define AT_FORALL_{policy}\(_\)(.*)", header)[0]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", macro):
            policies[getattr(getattr(torch.ops.aten, name), overload or "default")] = policy
    return policies


def inference_as_no_grad(patches: Patches) -> None:
    """Inference mode needs the same memory, but it skips the dispatch keys at which we choose kernels."""

    @contextmanager
    def no_grad(mode: bool) -> Iterator[None]:
        with torch.set_grad_enabled(not mode):
            yield

    patches.enter_context(torch.inference_mode(False))
    patches.set(torch._C, "_InferenceMode", no_grad)
