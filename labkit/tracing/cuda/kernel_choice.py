"""CUDA's choice of kernels, which decides what tensors backward keeps.

They are registered with the dispatcher, so they apply however a function was imported.
"""

from functools import partial

import torch
from torch import Tensor

from labkit.common.patching import Patches
from labkit.torch_internals import OpOverload, compiler, fake, is_wrapper
from labkit.tracing.cuda.attention import attention
from labkit.tracing.cuda.recurrent import provide_recurrent_layers
from labkit.tracing.device.mode import FakeDevice
from labkit.tracing.kernels import values
from labkit.tracing.kernels.results import convolution_layout
from labkit.tracing.notes import Caveat
from labkit.tracing.patching import Function

aten = torch.ops.aten


def choose_kernels(patches: Patches, gpu: FakeDevice) -> None:
    fake.register(
        patches,
        "AutogradMeta",
        {
            aten.dropout.default: _dropout,
            aten.scaled_dot_product_attention.default: partial(attention, gpu.card),
            aten.ctc_loss.Tensor: partial(_ctc_loss, gpu),
            aten.softmax.int: partial(_softmax, aten.softmax.int, aten._softmax),
            aten.log_softmax.int: partial(_softmax, aten.log_softmax.int, aten._log_softmax),
            aten.mish_backward.default: _mish_backward,
            aten.linear.default: _linear,
            aten.cumprod_backward.default: _cumprod_backward,
        },
    )
    fake.register(
        patches,
        "Meta",
        {aten._fused_rms_norm.default: _rms_norm, aten._fused_rms_norm_backward.default: _rms_norm_backward},
    )
    provide_recurrent_layers(patches, gpu.notes)
    compiler.run_eager_cond(patches)
    compiler.choose_convolution_layouts(patches, convolution_layout)


def _ctc_loss(
    gpu: FakeDevice, scores: Tensor, targets: Tensor, steps: Tensor, lengths: Tensor, *args: object
) -> object:
    """LossCTC.cpp reads the lengths on the host, wherever they are, unless a dispatch mode is watching."""
    target_lengths = [targets.size(-1)] * lengths.numel()
    if values.is_known(lengths):
        target_lengths = lengths.flatten().tolist()
    else:
        gpu.notes.add(Caveat.GUESSED_SHAPE)
    return aten.ctc_loss.IntList(scores, targets, [len(scores)] * steps.numel(), target_lengths, *args)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> object:
    """Where Linear.cpp cannot fuse the bias, it adds it in place, unless a dispatch mode is watching."""
    if bias is None or fake.tracing_shapes() or x.ndim == 2 or x.is_contiguous() or is_wrapper(type(bias)):
        return fake.decomposed(aten.linear.default, x, weight, bias)
    return (x @ weight.t()).add_(bias)


def _cumprod_backward(grad: Tensor, x: Tensor, dim: int, output: Tensor) -> object:
    """ReduceOps.cpp's way for an input with no zeros. Under a dispatch mode it loops over the dimension."""
    if fake.tracing_shapes() or values.is_known(x):
        return fake.decomposed(aten.cumprod_backward.default, grad, x, dim, output)
    steps = [x == 0, output * grad]  # C++ frees none of these until the sums are flipped back
    steps.append(steps[-1].flip(dim))
    return steps[-1].cumsum(dim).flip(dim).div_(x)


def _mish_backward(grad: Tensor, x: Tensor) -> object:
    """CUDA has one kernel for it, and the meta device has a formula."""
    if fake.tracing_shapes():
        return fake.decomposed(aten.mish_backward.default, grad, x)
    return torch.empty_like(x)


def _dropout(x: Tensor, p: float, train: bool) -> object:
    if train and 0 < p < 1 and x.numel():
        return torch.native_dropout(x, p, True)[0]  # which keeps a bool mask
    return fake.decomposed(aten.dropout.default, x, p, train)


def _softmax(op: OpOverload, kernel: Function, x: Tensor, dim: int, dtype: object = None) -> object:
    if x.dtype is torch.float16 and dtype is torch.float32:
        return kernel(x, dim, True)  # with no fp32 copy of the input
    return fake.decomposed(op, x, dim, dtype)


def _rms_norm(x: Tensor, shape: list[int], *_: object) -> object:
    """The fused kernel keeps its input and one fp32 value a row."""
    rows = x.shape[: -len(shape)] + (1,) * len(shape)
    return x.new_empty(x.shape), x.new_empty(rows, dtype=torch.promote_types(x.dtype, torch.float32))


def _rms_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Tensor, wanted: list[bool]
) -> object:
    return x.new_empty(x.shape) if wanted[0] else None, torch.empty_like(weight) if wanted[1] else None
