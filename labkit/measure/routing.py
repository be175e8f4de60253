"""One small layer of experts, run on real ranks, with a record of where each token went."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from labkit.common.fields import must_divide, real, refuse, whole
from labkit.measure.profile import profile
from labkit.measure.ranks import run_ranks
from labkit.models.presets import ModelSpec
from labkit.timeline import Timeline
from labkit.training.experts import MixtureOfExperts
from labkit.training.mesh import mesh_of
from labkit.training.model_parallel import split_experts

HIDDEN = 128
WIDTH = 256  # of each expert


@dataclass(frozen=True)
class RoutedRank:
    """What one rank held and did in a forward and a backward pass."""

    stored: list[int]  # the experts of its shard
    gathered: list[int]  # the experts that it had ready to run
    picks: list[int]  # the router's choice for each of its own tokens
    ran: list[tuple[int, int]]  # the tokens that its experts were given, as (home rank, index there)
    token_bytes: int
    timeline: Timeline


def run_experts(
    ep: int = 1,
    *,
    gpus: int = 4,
    experts: int = 8,
    tokens: int = 3,
    bias: Mapping[int, float] | None = None,
    seed: int = 0,
) -> list[RoutedRank]:
    """Run a mixture of experts under FSDP2 on gloo ranks, which stand in for `gpus` GPUs.

    Each rank has `tokens` tokens, and an untrained router picks one expert for each. `bias` adds to the
    router's scores for some experts, as in `{5: 1.0}`. The sizes are limited to what a figure can draw.

    That is 1 to 4 ranks, 16 experts, and 6 tokens a rank.
    """
    gpus = whole("gpus", gpus, 1, 4)
    experts = whole("experts", experts, 1, 16)
    ep = whole("ep", ep, 1, gpus)
    tokens = whole("tokens", tokens, 1, 6)
    seed = whole("seed", seed, 0, 2**32)
    must_divide("ep", ep, gpus, "gpus")
    must_divide("gpus", gpus, experts, "experts")
    if not isinstance(bias, Mapping | None):
        raise refuse("bias", bias, "must give an amount for each favoured expert, such as {5: 1.0}.")
    offsets = [0.0] * experts
    for expert, amount in (bias or {}).items():
        offsets[whole("an expert in bias", expert, 0, experts - 1)] = real("bias", amount, -100, 100)
    return run_ranks(_one_rank, gpus, args=(ep, tokens, offsets, seed))


def _one_rank(ep: int, tokens: int, offsets: list[float], seed: int) -> RoutedRank:
    ranks = dist.get_world_size()
    torch.manual_seed(seed)
    spec = ModelSpec(
        vocab=1, hidden=HIDDEN, layers=1, heads=1, ffn=1, experts=len(offsets), top_k=1, expert_ffn=WIDTH
    )
    layer = MixtureOfExperts(spec, fused_norm=True)
    batches = torch.randn(ranks, 1, tokens, HIDDEN).bfloat16()
    for small in (layer.norm, layer.router):  # frozen, so that every buffer holds experts and nothing else
        small.bfloat16().requires_grad_(False)
    # Experts and tokens are recognised by their values, so that the record shows what really arrived.
    all_experts = layer.experts.gate.detach().bfloat16()[:, 0].tolist()
    all_tokens = layer.norm(batches).flatten(0, 2).tolist()

    mesh = mesh_of("cpu", shard=ranks // ep, ep=ep)
    split_experts(layer.experts, mesh, ep, tp=1, imbalance=1)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(layer.experts, mesh=mesh["shard"], mp_policy=policy, reshard_after_forward=False)
    picks: list[int] = []
    gathered: list[int] = []
    ran: list[tuple[int, int]] = []

    def experts_here() -> list[int]:
        gate = layer.experts.gate
        weight = gate.to_local() if isinstance(gate, DTensor) else gate
        return [all_experts.index(row) for row in weight.detach()[:, 0].bfloat16().tolist()]

    def route(module: object, inputs: object, scores: Tensor) -> Tensor:
        scores = scores.float() + torch.tensor(offsets)
        picks[:] = scores.softmax(-1).topk(1).indices.flatten().tolist()
        return scores

    def compute(
        rows: Tensor, *rest: object, original: Callable[..., Tensor] = layer.experts.compute
    ) -> Tensor:
        gathered[:] = experts_here()
        ran[:] = [divmod(all_tokens.index(row), tokens) for row in rows.tolist()]
        return original(rows, *rest)

    layer.router.register_forward_hook(route)
    layer.experts.compute = compute  # type: ignore[method-assign, assignment]
    stored = experts_here()
    batch = batches[dist.get_rank()].clone().requires_grad_()
    with profile(layer) as run:
        layer(batch).float().square().sum().backward()
    return RoutedRank(stored, gathered, picks, ran, batch.nbytes // tokens, run.timeline)
