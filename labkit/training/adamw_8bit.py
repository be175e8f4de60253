"""AdamW with 8-bit moments, stored as in bitsandbytes' AdamW8bit (Dettmers et al., arXiv 2110.02861).

The state's sizes are that library's. Its tables of values are simpler, so the rounding is not the same.

The state is not paged. A parameter or shard of under 4,096 elements keeps fp32 moments.
"""

import math

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from labkit.models.plan import MOMENT_BLOCK, SMALLEST_8BIT
from labkit.training.blockwise import dequantize_blocks, quantize_blocks
from labkit.training.exact_state import ExactStateOptimizer
from labkit.training.layers import local


@torch.library.custom_op("labkit::adamw_8bit_", mutates_args=("weight", "moments", "scales"))
def _update(
    weight: Tensor,
    grad: Tensor,
    moments: list[Tensor],
    scales: list[Tensor],
    tables: list[Tensor],
    step: int,
    settings: list[float],
) -> None:
    """One operator, because on a GPU it is one kernel with no temporaries. fp32 moments have no scales."""
    lr, beta1, beta2, eps, decay = settings
    stored = list(zip(moments, scales, tables, strict=False))
    mean, square = wide = [dequantize_blocks(*moment, MOMENT_BLOCK) for moment in stored] or moments
    grad = grad.flatten().float()
    mean.lerp_(grad, 1 - beta1)
    square.lerp_(grad.square(), 1 - beta2)
    change = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps)
    weight.copy_(weight.float() * (1 - lr * decay) - lr * change.view_as(weight))
    for (codes, scale, table), values in zip(stored, wide, strict=False):
        codes[:], scale[:] = quantize_blocks(values, table, MOMENT_BLOCK)


class AdamW8bit(ExactStateOptimizer):
    def __init__(self, params: ParamsT, lr: float, betas: tuple[float, float]) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": 1e-8, "weight_decay": 1e-2})
        self._tables: list[Tensor] = []

    def update(self) -> None:
        for group in self.param_groups:
            settings = [group["lr"], *group["betas"], group["eps"], group["weight_decay"]]
            for parameter in group["params"]:
                if parameter.grad is not None:
                    weight = local(parameter)
                    state = self.state[parameter]
                    if not state:
                        state.update(self._blank_state(weight), step=0)
                    state["step"] += 1
                    _update(weight, local(parameter.grad), **state, settings=settings)

    def _blank_state(self, weight: Tensor) -> dict[str, list[Tensor]]:
        def pair(size: int, dtype: torch.dtype) -> list[Tensor]:
            return [weight.new_zeros(size, dtype=dtype) for _ in range(2)]

        size = weight.numel()
        if size < SMALLEST_8BIT:
            return {"moments": pair(size, torch.float32), "scales": [], "tables": []}
        if not self._tables:
            # What each code stands for, spaced evenly in the logarithm: 4 decades, and 8 for the squares.
            sizes = [10 ** (-4 * k / 127) for k in range(128)]
            signed = [*(-x for x in sizes[:-1]), 0.0, *reversed(sizes)]
            positive = [10 ** (-8 * k / 255) for k in reversed(range(256))]
            self._tables = [torch.tensor(values, device=weight.device) for values in (signed, positive)]
        return {
            "moments": pair(size, torch.uint8),
            "scales": pair(math.ceil(size / MOMENT_BLOCK), torch.float32),
            "tables": self._tables,
        }
