"""The errors that CUDA's kernels raise and torch's meta kernels do not: devices, dtypes, indices, old cards.

Where it is in doubt whether a GPU would refuse a call, the call is allowed.
"""

import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from labkit.hardware import Gpu
from labkit.torch_internals import fake
from labkit.tracing.kernels import values
from labkit.tracing.kernels.operators import Call

# These copy between devices, read only a tensor's shape, or take lengths or numbers from the host.
_TAKES_HOST_TENSORS = re.compile(
    r"copy_?$|^_copy_from|_like$|^_?new_|^_foreach_|^_fused_(adam|sgd|adagrad)|^_assert|same_s|^is_set_to"
    r"|^(slice|select|diagonal|as_strided)_scatter|^bernoulli|^fill|ctc_loss|^_pack_padded|attention_backward"
)
_INDEXING = re.compile(r"^(_unsafe_|_)?index(_put(_|_impl_)?)?$")

# The positions of the arguments that must have one dtype. The norms are stricter than on the CPU: see
# layer_norm_kernel.cu and group_norm_kernel.cu.
_MATMULS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), (0, 1)),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addmv"), (0, 1, 2)),
}
_LIKELIHOODS = ("nll_loss_forward", "nll_loss2d_forward")
_ONE_DTYPE = {
    **_MATMULS,
    **dict.fromkeys(("convolution", "native_group_norm", "binary_cross_entropy"), (0, 1, 2)),
    **dict.fromkeys((*_LIKELIHOODS, "masked_scatter", "masked_scatter_"), (0, 2)),
    **dict.fromkeys(("index_add", "index_add_", "index_copy", "index_copy_"), (0, 3)),
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_3d", "_cdist_forward", "complex"), (0, 1)),
    "_cudnn_rnn": (0, 3, 4, 5),
    "native_layer_norm": (0, 2, 3),
}
_SCATTERS = ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_put")
_EMBEDDINGS = ("embedding", "_embedding_bag", "_embedding_bag_forward_only")
_TAKES_INDICES = {*_EMBEDDINGS, "index", "index_select", "gather", *_LIKELIHOODS}
_TAKES_INDICES |= {name + suffix for name in _SCATTERS for suffix in ("", "_")}
_NEEDS_AMPERE = ((8, 0), "FlashAttention only supports Ampere GPUs or newer.")
_NEEDS_FP8 = ((8, 9), "torch._scaled_mm is only supported on CUDA devices with compute capability >= 8.9.")
_OLDEST_CARD = {
    "_scaled_dot_product_flash_attention": _NEEDS_AMPERE,
    "_flash_attention_forward": _NEEDS_AMPERE,
    "_scaled_mm": _NEEDS_FP8,
    "_scaled_mm_v2": _NEEDS_FP8,
}


def is_a_gpus_error(error: Exception) -> bool:
    """Whether a real GPU would have raised this too: it ran out of memory, or a check here failed."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, torch.OutOfMemoryError) or frame.f_globals is globals()


def check_devices(call: Call, gpu_index: int) -> None:
    """For a call with inputs on the GPU and elsewhere. TensorIterator.cpp lets a CPU scalar be an input."""
    if call.op.namespace != "aten" or (_TAKES_HOST_TENSORS.search(call.name) and "index" not in call.name):
        return
    inputs = call.inputs
    if _INDEXING.match(call.name):
        if _is_on_host(call.args[0]) and any(
            _is_on_gpu(index) for index in call.args[1] if index is not None
        ):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
            )
        inputs = [each for each in (call.args[0], *call.args[2:3]) if isinstance(each, Tensor)]
    strays = [tensor for tensor in inputs if tensor.ndim and tensor.numel()] + call.written
    if any(map(_is_on_host, strays)):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"cuda:{gpu_index} and cpu! (in {call.operator.full_name})"
        )


def _is_on_host(tensor: Tensor) -> bool:
    device = tensor.untyped_storage().device
    return device.type == "cpu" or device == fake.HOST


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.untyped_storage().device == fake.GPU


def check_kernel(call: Call, card: Gpu) -> None:
    """Raise if the card has no kernel for a call's operator and dtypes."""
    if call.op.namespace != "aten":
        return
    name = call.name
    if name in _OLDEST_CARD and card.capability < _OLDEST_CARD[name][0]:
        raise RuntimeError(_OLDEST_CARD[name][1])
    dtypes = [tensor.dtype for tensor in _must_match(call)]
    if len(set(dtypes)) > 1:
        raise RuntimeError(
            f"{name}: expected tensors of the same dtype, but got {', '.join(map(str, dtypes))}"
        )
    if name in _MATMULS and not (dtypes[0].is_floating_point or dtypes[0].is_complex):
        raise NotImplementedError(f'"{name}_cuda" not implemented for {dtypes[0]}')
    if name.removesuffix("_") == "masked_scatter" and call.args[1].dtype is not torch.bool:
        raise RuntimeError(f"{name} only supports boolean masks, but got {call.args[1].dtype}")
    if name in _LIKELIHOODS and call.args[1].dtype not in (torch.long, torch.uint8):
        raise RuntimeError(f"{name}: expected a target of dtype torch.int64, but got {call.args[1].dtype}")


def check_indices(call: Call) -> None:
    """Raise for an index that is known and out of range, which fails an assertion inside a CUDA kernel."""
    if not (call.name in _TAKES_INDICES and call.op.namespace == "aten"):
        return
    for index, size, lowest in _indexed_dimensions(call.name, *call.args):
        if index.dtype in (torch.int32, torch.int64) and values.is_known(index):
            numbers = values.on_host(index)
            is_bad = (numbers < lowest) | (numbers >= size)
            if call.name in _LIKELIHOODS:
                is_bad &= numbers != call.args[4]  # ignore_index
            if is_bad.any():
                raise RuntimeError(
                    f"CUDA error: device-side assert triggered. Index {int(numbers[is_bad][0])} is out of "
                    f"range for a dimension of size {size} (in {call.operator.full_name})"
                )


def _indexed_dimensions(name: str, x: Tensor, *args: Any) -> Iterator[tuple[Tensor, int, int]]:
    """Each tensor of indices, with the size that it indexes and the lowest index that is allowed."""
    shape = x.shape or (1,)
    if name in _EMBEDDINGS:
        yield args[0], shape[0], 0
    elif name in _LIKELIHOODS:
        yield args[0], shape[min(1, x.ndim - 1)], 0
    elif isinstance(args[0], int):
        yield args[1], shape[args[0]], 0
    else:
        dim = 0
        for index in args[0]:
            if index is not None:
                yield index, shape[dim], -shape[dim]
            dim += index.ndim if index is not None and index.itemsize == 1 else 1  # a mask spans several


def _must_match(call: Call) -> list[Tensor]:
    positions: tuple[int, ...] = _ONE_DTYPE.get(call.name, ())
    if call.name in _MATMULS and isinstance(call.args[-1], torch.dtype):
        positions = positions[-2:]  # with `out_dtype`, the bias may have that
    elif _INDEXING.match(call.name) and "put" in call.name and call.args[2].numel() > 1:
        positions = (0, 2)
    given = [call.args[position] for position in positions if position < len(call.args)]
    return [tensor for tensor in given if isinstance(tensor, Tensor)]
