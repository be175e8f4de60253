"""Recurrent layers as cuDNN runs them, by aten/src/ATen/native/cudnn/RNN.cpp and AutocastRNN.cpp."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from labkit.common.patching import Patches
from labkit.torch_internals import OpOverload, fake, recurrent_weights
from labkit.tracing.notes import Caveat, Notes
from labkit.tracing.patching import Function

aten = torch.ops.aten
_MODES = (aten.rnn_relu, aten.rnn_tanh, aten.lstm, aten.gru)  # in cuDNN's order


def provide_recurrent_layers(patches: Patches, notes: Notes) -> None:
    def run(op: OpOverload, x: Tensor, *args: Any) -> object:
        notes.once(Caveat.RECURRENT)
        uses_cudnn = torch.backends.cudnn.enabled and fake.device_of(x) == fake.GPU
        if op.overloadpacket not in _MODES or fake.tracing_shapes() or not uses_cudnn:
            return fake.decomposed(op, x, *args)
        if op is op.overloadpacket.data:  # a packed sequence, whose batch sizes change no size here
            args = args[1:]
        return _run_layer(_MODES.index(op.overloadpacket), x, *args)

    ops = [aten.lstm_cell.default, aten.gru_cell.default]
    for layer in _MODES:
        ops += layer.input, layer.data
    fake.register(patches, "AutogradMeta", {op: partial(run, op) for op in ops})
    patches.wrap(nn.RNNBase, "flatten_parameters", _flatten_weights)


def _run_layer(
    mode: int,
    x: Tensor,
    state: Tensor | list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool = False,
) -> tuple[Tensor, ...]:
    states = [state] if isinstance(state, Tensor) else state
    is_flat = len({weight.untyped_storage() for weight in weights}) == 1
    if torch.is_autocast_enabled("cuda") and x.dtype is not torch.float64:
        x, states, weights = fake.map_tensors(Tensor.half, (x, states, weights))  # even if it asks for bf16
        is_flat = True
    if batch_first:
        x = x.transpose(0, 1)
    buffer = weights[0].detach() if is_flat else None
    cell = states[1] if len(states) > 1 else None
    settings = mode, states[-1].size(-1), 0, layers, False, dropout, train, bidirectional, (), None
    output, *finals = aten._cudnn_rnn(x, weights, 0, buffer, states[0], cell, *settings)
    return output.transpose(0, 1) if batch_first else output, *finals[: len(states)]


def _flatten_weights(original: Function, layer: nn.RNNBase) -> None:
    """cuDNN copies all of a layer's weights into one new buffer, and makes them views of it."""
    weights = recurrent_weights(layer)
    if not (weights and all(fake.device_of(weight) == fake.GPU for weight in weights)):
        original(layer)
        return
    cudnn = torch.backends.cudnn
    is_alike = len({weight.dtype for weight in weights}) == 1
    is_shared = len({weight.data_ptr() for weight in weights}) < len(weights)
    if is_shared or not (cudnn.enabled and is_alike and weights[0].dtype in cudnn.CUDNN_TENSOR_DTYPES):
        return
    sizes = [weight.numel() for weight in weights]
    with torch.no_grad():
        for weight, part in zip(weights, weights[0].new_zeros(sum(sizes)).split(sizes), strict=True):
            weight.set_(part.view_as(weight))
