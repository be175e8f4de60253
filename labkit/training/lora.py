"""LoRA's adapters on a frozen model, whose matrices may be stored in 4 bits.

The operations follow peft's, and the storage follows bitsandbytes', so that the memory is theirs. The ideas
are those of Hu et al. (arXiv 2106.09685) and Dettmers et al. (arXiv 2305.14314).
"""

import math
from statistics import NormalDist
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from labkit.huggingface.outline import linear_layers
from labkit.models.plan import (
    NF4_BLOCK,
    folded_rank,
    in_indexer,
    is_packed,
    is_router,
    owner_of_lora_a,
    takes_adapter,
)
from labkit.timeline import Info
from labkit.training.blockwise import dequantize_blocks, quantize_blocks
from labkit.training.layers import autocast_input, linear, local

NF4_CODES = 16
SCALING = 2.0  # LoRA's alpha over its rank, whose value moves no memory


def nf4_levels() -> tuple[float, ...]:
    """NormalFloat's 16 values: evenly spaced quantiles of a normal distribution, 7 below zero and 8 above."""
    edge = 1 - (1 / 30 + 1 / 32) / 2  # the outermost quantile, as the QLoRA paper's code chooses it

    def side(count: int) -> list[float]:
        return [NormalDist().inv_cdf(0.5 + (edge - 0.5) * k / count) for k in range(1, count + 1)]

    levels = [*(-level for level in reversed(side(7))), 0, *side(8)]
    return tuple(level / levels[-1] for level in levels)


def pack(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Two 4-bit codes in each byte, and each block's largest magnitude in fp32."""
    values = F.pad(weight.flatten().float(), (0, weight.numel() % 2))
    codes, scales = quantize_blocks(values, values.new_tensor(nf4_levels()), NF4_BLOCK)
    return (codes[::2] * NF4_CODES + codes[1::2]).to(torch.uint8), scales


@torch.library.custom_op("labkit::unpack", mutates_args=())
def unpack(codes: Tensor, scales: Tensor, levels: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """One operator, because on a GPU it is one kernel, which allocates only its result."""
    codes = torch.stack([codes // NF4_CODES, codes % NF4_CODES], 1).flatten()[: math.prod(shape)]
    return dequantize_blocks(codes, scales, levels, NF4_BLOCK).to(dtype).view(shape)


unpack.register_fake(lambda codes, scales, levels, shape, dtype: codes.new_empty(shape, dtype=dtype))


class _PackedProduct(torch.autograd.Function):
    """Backward unpacks the matrix again, so that the unpacked copy need not be kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: list[int], *stored: Tensor) -> Tensor:
        ctx.shape = shape
        ctx.stored = stored
        return F.linear(x, unpack(*stored, shape, x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad @ unpack(*ctx.stored, ctx.shape, grad.dtype), None, None, None, None


class PackedLinear(nn.Module):
    """A frozen linear layer in NF4. Its tensors are parameters, since DDP broadcasts buffers every step."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.shape = list(weight.shape)
        self.bias = bias
        if weight.is_meta:  # the same shapes, without the time that meta arithmetic takes
            codes = weight.new_empty(math.ceil(weight.numel() / 2), dtype=torch.uint8)
            scales = weight.new_empty(math.ceil(weight.numel() / NF4_BLOCK), dtype=torch.float32)
        else:
            codes, scales = pack(weight)
        stored = codes, scales, scales.new_tensor(nf4_levels())
        self.weight, self.scales, self.levels = (nn.Parameter(each, requires_grad=False) for each in stored)

    def forward(self, x: Tensor) -> Tensor:
        y = _PackedProduct.apply(autocast_input(x), self.shape, self.weight, self.scales, self.levels)
        return y if self.bias is None else y.add_(self.bias)


class Adapted(nn.Module):
    """A frozen layer, plus a trained product of two thin matrices."""

    def __init__(self, base: nn.Module, outputs: int, inputs: int, rank: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.base = base
        self.lora_a = linear(inputs, rank).to(dtype)
        self.lora_b = linear(rank, outputs).to(dtype)
        nn.init.zeros_(self.lora_b.weight)

    weight = property(lambda self: self.base.weight)  # some of transformers' classes look at these
    bias = property(lambda self: self.base.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = self.base(x)
        # peft makes this copy even when autocast will cast it straight back, except over a 4-bit layer.
        if not (isinstance(self.base, PackedLinear) and torch.is_autocast_enabled(x.device.type)):
            x = x.to(self.lora_a.weight.dtype)
        return (y + self.lora_b(self.lora_a(x)) * SCALING).to(y.dtype)


class Folded(nn.Module):
    """An adapter for a parameter that its module uses in its own way, such as a stack of experts.

    As in peft, the module is given a copy of the parameter, to which the two factors' product is added.
    If there is an `owner`, this adapter uses that one's first factor.
    """

    def __init__(self, weight: Tensor, rank: int, dtype: torch.dtype, owner: "Folded | None") -> None:
        super().__init__()
        *stack, outputs, inputs = weight.shape
        self.shares = [owner] if owner else []  # the list keeps it from becoming a submodule of this one
        if owner is None:
            self.lora_a = nn.Parameter(weight.new_empty(*stack, inputs, rank, dtype=dtype))
            nn.init.uniform_(self.lora_a, -(inputs**-0.5), inputs**-0.5)
        self.lora_b = nn.Parameter(weight.new_zeros(*stack, outputs, rank, dtype=dtype))

    def forward(self, weight: Tensor) -> Tensor:
        owner = self.shares[0] if self.shares else self
        a, b = (local(factor).to(weight.dtype) for factor in (owner.lora_a, self.lora_b))
        with torch.autocast(weight.device.type, enabled=False):
            return (torch.baddbmm if weight.ndim == 3 else torch.addmm)(local(weight), b, a.mT, alpha=SCALING)


def _fold_adapter(module: Any, path: str, name: str, rank: int, dtype: torch.dtype) -> None:
    """Adapt the parameter `name` of the module at `path`."""
    owner_name = owner_of_lora_a(f"{path}.{name}").rpartition(".")[2]
    owner = None if owner_name == name else module.parametrizations[owner_name][0]
    adapter = Folded(getattr(module, name), rank, dtype, owner)
    parametrize.register_parametrization(module, name, adapter, unsafe=True)  # which skips a trial run


def add_adapters(
    model: nn.Module,
    head: nn.Module,
    rank: int,
    targets: str,
    dtype: torch.dtype,
    packed: bool,
    experts: bool = True,
) -> None:
    """Freeze `model` and adapt its linear layers. The head is neither adapted nor packed.

    With `experts`, all-linear also adapts the routers and stacked experts that are not linear layers.

    As in peft, the fused gate and up matrices get twice the rank. Each such adapter is added to a copy of its
    weight, which backward keeps, so without checkpointing the experts are held twice. This covers the presets
    and the classes for which peft does it, which gpt-oss, for one, is not. Packed matrices are unpacked
    whole, in forward and again in backward. Embeddings, norms, routers and experts are not packed.
    """
    model.requires_grad_(False)
    linears = linear_layers(model, head)
    for path, module in list(model.named_modules()):
        if path in linears:
            layer = module
            if packed and is_packed(path):  # GPT-2's Conv1D stores its matrix transposed
                layer = PackedLinear(
                    module.weight if isinstance(module, nn.Linear) else module.weight.T, module.bias
                )
            if takes_adapter(path, targets) and is_router(path):
                _fold_adapter(module, path, "weight", rank, dtype)
            elif takes_adapter(path, targets):
                layer = Adapted(layer, *linears[path], rank, dtype)
            model.set_submodule(path, layer.requires_grad_(False) if in_indexer(path) else layer)
        elif experts and targets == "all-linear":
            for name, weight in list(module.named_parameters(recurse=False)):
                own_rank = folded_rank(f"{path}.{name}".removesuffix(".weight"), rank)
                if own_rank and weight.ndim > 1:
                    _fold_adapter(module, path, name, own_rank, dtype)


def count_parameters(model: nn.Module) -> Info:
    """For a timeline's `info`. A packed matrix counts as the weights that it stands for."""
    total = sum(parameter.numel() for parameter in model.parameters())
    for layer in model.modules():
        if isinstance(layer, PackedLinear):
            stored = layer.weight.numel() + layer.scales.numel() + layer.levels.numel()
            total += math.prod(layer.shape) - stored
    # peft counts an indexer's adapters as trainable, although no gradient reaches them.
    trained = sum(p.numel() for name, p in model.named_parameters() if p.requires_grad or ".lora_" in name)
    return {"parameters": total, "trainable_parameters": trained}
