"""Working out what an operation returns, from the shapes and types of its arguments alone.

A transformer repeats the same few hundred calls in every layer and step. So torch's meta kernels answer each
call once, and later calls copy that answer.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from labkit.torch_internals import distributed, fake
from labkit.tracing.kernels.operators import Call
from labkit.tracing.kernels.results import RESULTS

# Makes a call's result on a device, and adds the new tensors to the call's `made`.
Maker = Callable[[Call, torch.device], object]
_PLAIN = {type(None), bool, int, float, complex, str, torch.dtype, torch.layout, torch.memory_format}
_META = torch.device("meta")


class _Input(NamedTuple):
    position: int
    tensor: Tensor


def signature(values: Iterable[object]) -> Hashable:
    """All that a result's shape can depend on. Devices, generators and process groups are not part of it."""
    parts: list[object] = []
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            parts += kind, value
        elif isinstance(value, Tensor):
            parts += value.dtype, value.shape, value.stride()
        elif isinstance(value, (list, tuple)):  # a union would be built anew for each value
            parts.append(signature(value))
    return tuple(parts)


def run_meta_kernel(call: Call) -> Maker:
    """Learn a call's result, by running it on copies of its arguments on the plain meta device."""
    copies = {id(tensor): empty_like(tensor, _META) for tensor in call.inputs}
    args, kwargs = fake.map_tensors(lambda tensor: copies[id(tensor)], (call.args, call.kwargs))
    if kwargs.get("device"):
        kwargs["device"] = _META
    if kwargs.get("generator"):
        kwargs["generator"] = None
    kernel = call.op if call.written else RESULTS.get(call.operator.full_name, call.op)
    result = kernel(*args, **kwargs)
    inputs: dict[UntypedStorage, _Input] = {}
    for position, tensor in enumerate(call.inputs):
        copy = copies[id(tensor)]
        inputs.setdefault(copy.untyped_storage(), _Input(position, copy))
    return maker(result, inputs, keeps_storage=kernel is not call.op)


def empty_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Unlike `torch.empty_like`, it keeps any strides, and does not dispatch on the tensor's class."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def maker(result: object, inputs: dict[UntypedStorage, _Input], keeps_storage: bool = False) -> Maker:
    """A function that rebuilds `result`, each of whose tensors is an input, a view of one, or new."""
    if isinstance(result, list | tuple):
        container = list if isinstance(result, list) else tuple
        parts = [maker(part, inputs) for part in result]
        return lambda call, device: container([make(call, device) for make in parts])
    if not isinstance(result, Tensor):
        return lambda *_: result
    shape = result.shape
    stride = result.stride()
    dtype = result.dtype
    if source := inputs.get(result.untyped_storage()):
        position = source.position
        offset = result.storage_offset()

        def same_tensor(call: Call, device: torch.device) -> Tensor:
            tensor = call.inputs[position]
            return tensor if tensor.shape == shape else tensor.resize_(shape)  # as an `out=` argument may

        def view(call: Call, device: torch.device) -> Tensor:
            base = call.inputs[position]
            return base.as_strided(shape, stride, base.storage_offset() + offset)

        return same_tensor if source.tensor is result else view

    # A meta kernel may return a slice of something larger, where the real one makes only the result.
    span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    nbytes = span * dtype.itemsize if result.numel() else 0
    if keeps_storage:
        nbytes = result.untyped_storage().nbytes()

    def new_tensor(call: Call, device: torch.device) -> Tensor:
        call.made.append(fake.new_tensor(shape, stride, dtype, nbytes, device))
        return call.made[-1]

    return new_tensor


def collective_result(call: Call) -> object:
    """c10d's operators fill their first argument, and return it with a handle, or only a handle."""
    parts = tuple(
        distributed.finished_work(call.written) if "Work" in str(part.type) else call.args[0]
        for part in fake.schema(call.op).returns
    )
    return parts[0] if len(parts) == 1 else parts or None
