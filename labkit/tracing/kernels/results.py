"""What CUDA's kernels return, where torch has no meta kernel or one that lays its result out otherwise."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from labkit.torch_internals import suggested_layout
from labkit.torch_internals.fake import map_tensors

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of dimensions
# The values kept for each hidden unit and step: by two plain RNNs, an LSTM's gates and cell, and a GRU's two
# sets of gates. cuDNN is closed, so the last two are inferred from the sizes in pytorch/pytorch#2895.
_KEPT_BY_MODE = (1, 1, 5, 6)


def convolution_layout(x: Tensor, weight: Tensor) -> torch.memory_format:
    """As `cudnn_conv_suggest_memory_format` in ConvUtils.h: channels last if either argument is."""
    layout = _CHANNELS_LAST.get(weight.ndim)
    uses_cudnn = torch.backends.cudnn.enabled and x.dtype is not torch.float64
    if layout and uses_cudnn and layout in (suggested_layout(x), suggested_layout(weight)):
        return layout
    return torch.contiguous_format


def _convolution(x: Tensor, weight: Tensor, *args: object) -> Tensor:
    result = torch.ops.aten.convolution.default(x, weight, *args)
    return torch.empty_like(result, memory_format=convolution_layout(x, weight))


def _like(*positions: int) -> Callable[..., object]:
    """For a kernel whose results have the shapes of the arguments at these positions."""

    def results(*args: Tensor, **_: object) -> object:
        made = tuple(args[position].new_empty(args[position].shape) for position in positions)
        return made if len(made) > 1 else made[0]

    return results


def _with_mask(x: Tensor, *_: object) -> object:
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


def _householder_factors(x: Tensor) -> object:
    *batch, rows, columns = x.shape
    return x.new_empty(*batch, columns, rows).mT, x.new_empty(*batch, min(rows, columns))


def _least_squares(a: Tensor, b: Tensor, *_: object, **__: object) -> object:
    """CUDA's only driver, gels, finds no rank or singular values."""
    columns = b if b.ndim == a.ndim else b[..., None]
    solution = a.mT @ columns
    residuals = solution.sum(-2) if a.size(-2) > a.size(-1) else a.new_empty(0)
    return solution if columns is b else solution[..., 0], residuals, a.new_empty(0).long(), a.new_empty(0)


def _shrunk_loss(x: Tensor, target: Tensor, reduction: int = 1, *_: object) -> Tensor:
    """Loss.cpp resizes every element's loss to a scalar, which keeps the storage for as long as it lives."""
    losses = x - target
    return losses.resize_(()) if reduction else losses


def _recurrent(
    x: Tensor, weights: list[Tensor], _: int, buffer: Tensor | None, h: Tensor, c: Tensor | None, *args: int
) -> object:
    """The reserve space holds what backward needs of each step, and the outputs between the layers."""
    mode, hidden, _, layers, _, _, train, bidirectional = args[:8]
    directions = 2 if bidirectional else 1
    output = x.new_empty(*x.shape[:-1], directions * h.size(-1))
    units = x.shape[:-1].numel() * directions * hidden * layers
    reserve = (_KEPT_BY_MODE[mode] * units + (layers - 1) * output.numel()) if train else 0
    return (
        output,
        torch.empty_like(h),
        h.new_empty(0 if c is None else c.shape),
        x.new_empty(reserve),
        x.new_empty(sum(map(torch.numel, weights))) if buffer is None else buffer,
    )


def _recurrent_backward(x: Tensor, weights: list[Tensor], *args: Any) -> object:
    *_, train, _, _, _, _, wanted = args
    if not train:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    return map_tensors(lambda like: like.new_empty(like.shape), (x, *args[2:4], weights if wanted[3] else []))


# Each function takes its operator's arguments, on the meta device.
RESULTS: dict[str, Callable[..., object]] = {
    "aten.convolution": _convolution,
    "aten._cudnn_rnn": _recurrent,
    "aten._cudnn_rnn_backward": _recurrent_backward,
    "aten.mse_loss": _shrunk_loss,
    "aten.smooth_l1_loss": _shrunk_loss,
    "aten.binary_cross_entropy": lambda x, target, _=None, *rest: _shrunk_loss(x, target, *rest),
    "aten.linalg_lstsq": _least_squares,
    "aten.geqrf": _householder_factors,
    "aten._ctc_loss_backward": _like(1),
    "aten.multi_margin_loss_backward": _like(1),
    "aten.multilabel_margin_loss_backward": _like(1),
    "aten.fractional_max_pool3d_backward": _like(1),
    "aten.binomial": _like(0),
    "aten._sample_dirichlet": _like(0),
    "aten._dirichlet_grad": _like(0),
    "aten._standard_gamma_grad": _like(0),
    "aten._masked_softmax": _like(0),
    "aten._masked_softmax_backward": _like(0),
    "aten.fake_quantize_per_tensor_affine_cachemask": _with_mask,
    "aten.fake_quantize_per_channel_affine_cachemask": _with_mask,
    "aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _with_mask,
    "aten._fake_quantize_learnable_per_tensor_affine": _like(0),
    "aten._fake_quantize_learnable_per_channel_affine": _like(0),
    "aten._fake_quantize_learnable_per_tensor_affine_backward": _like(1, 2, 3),
    "aten._fake_quantize_learnable_per_channel_affine_backward": _like(1, 2, 3),
}
