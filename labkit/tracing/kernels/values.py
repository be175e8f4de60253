"""The values of fake tensors, as far as a trace has any.

Tokens, masks and counters steer ordinary code, so small tensors that were computed from real data keep a real
copy on the host. Everything else is made up: a number is 1, and a condition is what that would give. So a
loss is finite, and no gradient overflows. A copy or a condition is kept as an attribute of the storage.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from labkit.torch_internals.fake import map_tensors
from labkit.tracing.kernels.operators import Call, collect_tensors

CPU = torch.device("cpu")
# The most elements that keep a copy. Weights and activations should not, and masks should.
MAX_FLOATS = 2**12
MAX_INTEGERS = 2**22
# A copy's uncertainty: it is what a GPU would hold, or it follows from an even routing, or it is a guess.
EXACT, ROUTED, GUESSED = range(3)
# These read only the shape of their input, so its values do not matter.
_CONSTANT = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_ASSERTING = {"multinomial", "_assert_async"}  # which refuse the same values on every device


@dataclass
class HostCopy:
    storage: UntypedStorage
    uncertainty: int = EXACT


def copy_of(tensor: Tensor) -> HostCopy | None:
    return vars(tensor.untyped_storage()).get("copy")


def is_real(tensor: Tensor) -> bool:
    return tensor.untyped_storage().device.type == "cpu"


def uncertainty_of(tensor: Tensor) -> int:
    if is_real(tensor) or not tensor.numel():
        return EXACT
    return copy.uncertainty if (copy := copy_of(tensor)) else GUESSED


def is_known(tensor: Tensor) -> bool:
    return uncertainty_of(tensor) == EXACT


def _is_small(tensor: Tensor) -> bool:
    most = MAX_FLOATS if tensor.is_floating_point() or tensor.is_complex() else MAX_INTEGERS
    return tensor.numel() <= most and tensor.untyped_storage().nbytes() <= most * torch.int64.itemsize


def on_host(tensor: Tensor) -> Tensor:
    """A real tensor with this one's values: a view of its copy, or else one made-up value, expanded."""
    if is_real(tensor):
        return tensor
    storage = tensor.untyped_storage()
    if (copy := copy_of(tensor)) and copy.storage.nbytes() == storage.nbytes():
        empty = torch.empty(0, dtype=tensor.dtype, device=CPU)
        return empty.set_(copy.storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    value = vars(storage).get("condition", False) if tensor.dtype is torch.bool else 1
    return torch.full((), value, device=CPU).to(tensor.dtype).expand(tensor.shape)


def evaluate(call: Call, convert: Callable[[Tensor], Tensor] = on_host) -> Any:
    """Run a call on the host, with whatever values there are."""
    args, kwargs = map_tensors(convert, (call.args, call.kwargs))
    if kwargs.get("device"):
        kwargs["device"] = CPU
    if call.name == "histc":  # with which routers count their tokens. Only CUDA's takes integers.
        return call.op(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    return call.op(*args, **kwargs)


def propagate(call: Call) -> bool:
    """Compute a call's values on the host where that is possible and cheap. Returns whether it was."""
    made = call.made
    written = call.written
    is_empty = "empty" in call.name
    uncertainty = EXACT
    has_all_values = True
    for tensor in () if is_empty or call.name in _CONSTANT else call.inputs:
        if copy := copy_of(tensor):
            uncertainty = max(uncertainty, copy.uncertainty)
        elif tensor.numel() and not is_real(tensor):
            uncertainty = GUESSED
            has_all_values = False
            break
    # Indices and conditions steer the code, so they are computed even from made-up values.
    if has_all_values or (made and not written and not made[-1].is_floating_point()):
        if not has_all_values and _make_up_choices(call):
            return True
        is_random = is_empty or torch.Tag.nondeterministic_seeded in call.op.tags
        has_random_floats = is_random and any(map(torch.is_floating_point, made + written))
        is_cheap = all(map(_is_small, made if has_all_values else made + call.inputs))
        spoils_real_data = uncertainty != EXACT and any(map(is_real, written))
        if is_cheap and not (has_random_floats or spoils_real_data) and _compute(call, uncertainty):
            return True
        if len(made) == 1 and made[0].dtype is torch.bool:
            _guess_condition(call)
    _forget_written(call)
    return False


def exchange(call: Call) -> None:
    """Give a collective's output the values that it would have if every rank sent what this one does."""
    if call.name == "broadcast_":
        return
    if all(map(_is_small, call.inputs)) and all(map(copy_of, call.written)):
        with suppress(RuntimeError):
            evaluate(call)
    if call.name.startswith(("alltoall", "recv", "scatter")):  # a peer sends what suits this rank
        for copy in filter(None, map(copy_of, call.written)):
            copy.uncertainty = max(copy.uncertainty, ROUTED)
    _forget_written(call)


def _forget_written(call: Call) -> None:
    """Unknown values were written. Counters and flags keep their old ones, as guesses."""
    for tensor in call.written:
        if copy := copy_of(tensor):
            copy.uncertainty = GUESSED
            if tensor.is_floating_point() and tensor.numel() > 1:
                del vars(tensor.untyped_storage())["copy"]


def _keep(tensor: Tensor, values: Tensor, uncertainty: int) -> None:
    storage = tensor.untyped_storage()
    zeros = torch.zeros(storage.nbytes(), dtype=torch.uint8, device=CPU)
    vars(storage)["copy"] = HostCopy(zeros.untyped_storage(), uncertainty)
    on_host(tensor).copy_(values)


def _compute(call: Call, uncertainty: int) -> bool:
    try:
        values = evaluate(call)
    except (RuntimeError, IndexError):  # no kernel for the CPU, or made-up indices that are out of range
        if uncertainty == EXACT and call.name in _ASSERTING:
            raise
        return False
    if "empty" in call.name:
        values.zero_()  # or else what the memory held could pass for a bad index
    for copy in filter(None, map(copy_of, call.written)):
        copy.uncertainty = max(copy.uncertainty, uncertainty)
    if call.op.namespace == "_c10d_functional":  # the other ranks are taken to send what this one does
        values = map_tensors(torch.ops._c10d_functional.wait_tensor, values)
        uncertainty = max(uncertainty, ROUTED)
    for tensor, value in zip(collect_tensors([call.result]), collect_tensors([values]), strict=False):
        if id(tensor) in map(id, call.made) and tensor.shape == value.shape:
            _keep(tensor, value, uncertainty)
    return True


def _guess_condition(call: Call) -> None:
    """Decide a large elementwise condition, or its `any` or `all`, from one element of each argument."""
    if torch.Tag.pointwise in call.op.tags or call.name in ("any", "all", "_to_copy"):
        with suppress(RuntimeError):
            sample = evaluate(call, lambda tensor: on_host(tensor)[(slice(1),) * tensor.ndim])
            vars(call.made[0].untyped_storage())["condition"] = bool(sample.all())


def _make_up_choices(call: Call) -> bool:
    """A router spreads its tokens evenly, and a sampler picks the middle token, which is never special."""
    if call.name not in ("topk", "argmax", "multinomial"):
        return False
    scores = call.args[0]
    picks = call.made[-1]
    if not (_is_small(picks) and scores.ndim):
        return False
    if call.name == "topk":
        dim = call.args[2] if len(call.args) > 2 else -1
        turns = torch.arange(picks.numel(), device=CPU) % scores.size(dim)
        _keep(picks, turns.view(picks.movedim(dim, -1).shape).movedim(-1, dim), ROUTED)
    else:
        choices = scores.size(-1) if call.name == "multinomial" else scores.numel() // max(1, picks.numel())
        _keep(picks, torch.full((), choices // 2, device=CPU), GUESSED)
    return True


def selected(mask: Tensor) -> int:
    """How many elements are true, or the most that could be."""
    return mask.numel() if uncertainty_of(mask) == GUESSED else int(on_host(mask).count_nonzero())


def sized_by_values(call: Call) -> object:
    """A result of the size that the values give. Where there are none, it is the largest possible."""
    source = call.args[0]

    def empty(*shape: int, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def all_different(tensor: Tensor) -> Tensor:
        return torch.arange(tensor.numel(), device=CPU).view(tensor.shape).to(tensor.dtype)

    if call.name == "nonzero":
        return empty(source.ndim, selected(source)).T
    if call.name == "masked_select":
        mask = call.args[1]
        whole = torch.broadcast_shapes(source.shape, mask.shape).numel()
        return empty(selected(mask) * whole // max(1, mask.numel()), dtype=source.dtype)
    if call.name == "index":
        indices: list[Tensor | None] = []
        for index in call.args[1]:
            if index is None:
                indices.append(None)
            elif index.dtype in (torch.bool, torch.uint8):
                indices += [empty(selected(index))] * index.ndim
            else:
                indices.append(empty(*index.shape))
        return call.op(empty(*source.shape, dtype=source.dtype), indices)
    is_worst_case = "unique" in call.name and uncertainty_of(source) == GUESSED
    result = evaluate(call, all_different if is_worst_case else on_host)
    return map_tensors(lambda tensor: tensor.to("meta"), result)
