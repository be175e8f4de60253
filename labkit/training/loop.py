"""Building a recipe's model on this rank, and running its training step."""

import zlib
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from labkit.recipe import Recipe
from labkit.recipe.limits import check_support
from labkit.training.clipping import clip_gradients
from labkit.training.experts import Experts
from labkit.training.layers import local
from labkit.training.lora import add_adapters, nf4_levels
from labkit.training.mesh import Meshes
from labkit.training.model import Transformer
from labkit.training.model_parallel import apply_tensor_parallel, apply_ulysses, split_experts
from labkit.training.pretrained import build_pretrained
from labkit.training.sharding import DTYPES, apply_fsdp

STEPS = 2  # the first makes the optimizer's state; the second is the steady one
MAX_GRADIENT_NORM = 1.0
INITIAL_STD = 0.02
INITIAL_NF4_RANGE = 0.05  # a packed matrix has random codes and unit scales, so its levels are scaled down


def build_model(recipe: Recipe) -> nn.Module:
    """The whole model, unsharded. Call it under `torch.device("meta")` to spend no memory."""
    check_support(recipe, "build")
    if recipe.outline:
        model = build_pretrained(recipe)
        blocks = model.get_submodule(recipe.outline.blocks)
        head = model.get_output_embeddings()
    else:
        model = Transformer(
            recipe.spec, norm=recipe.norm, checkpoint=recipe.checkpoint, loss_chunks=recipe.loss_chunks
        )
        blocks = model.blocks
        head = model.head.out
        if recipe.compile in ("loss", "all"):
            model.head.criterion = torch.compile(model.head.criterion)
    model.to(DTYPES[recipe.stored_dtype])
    if recipe.lora:
        dtype = DTYPES[recipe.master_dtype]
        packed = recipe.frozen_dtype == "nf4"
        add_adapters(model, head, recipe.lora, recipe.lora_targets, dtype, packed, recipe.adapts_experts)
    if recipe.compile in ("blocks", "all"):  # checkpointing is inside what is compiled, and FSDP outside
        for block in blocks:
            block.forward = torch.compile(block.forward)
    return model


def parallelize(model: nn.Module, recipe: Recipe, device_type: str = "cpu") -> nn.Module:
    """Apply every kind of parallelism that the recipe asks for, in the order in which they compose."""
    if recipe.strategy == "ddp":
        return model  # see `replicated`
    meshes = Meshes.of(recipe, device_type)
    if isinstance(model, Transformer):
        split_work(model, recipe, meshes)
    apply_fsdp(model, recipe, meshes)
    return model


def split_work(model: Transformer, recipe: Recipe, meshes: Meshes) -> None:
    """Tensor, expert and sequence parallelism. FSDP then shards what each rank is left with."""
    if recipe.tp > 1:
        apply_tensor_parallel(model, meshes.dense["tp"])
    for module in model.modules():
        if isinstance(module, Experts):
            split_experts(module, meshes.experts, recipe.ep, recipe.tp, recipe.imbalance)
    if meshes.sequence is not None:
        apply_ulysses(model, meshes.sequence)


def sharded_on_meta(recipe: Recipe, device_type: str = "cpu") -> nn.Module:
    """The recipe's model, sharded but with no memory yet: `allocate` gives it that."""
    with torch.device("meta"):
        model = build_model(recipe)
    return parallelize(model, recipe, device_type)


def allocate(model: nn.Module, recipe: Recipe, device: str | torch.device) -> None:
    """Give memory to a model on the meta device. Offloaded parameters go on the CPU."""
    if recipe.strategy == "ddp":  # as `.to(device)` would, which copies a tied weight only once
        for module in model.modules():
            if any(
                own.is_meta for own in (*module.parameters(recurse=False), *module.buffers(recurse=False))
            ):
                module.to_empty(device=device, recurse=False)
    else:
        model.to_empty(device="cpu" if recipe.offload else device)
    for buffer in model.buffers():
        buffer.data = buffer.to(device)


def replicated(model: nn.Module, recipe: Recipe) -> nn.Module:
    """Wrap a model that has its memory in DDP, with torch's defaults, if the recipe asks for that.

    On several GPUs its buckets hold the gradients a second time. With no autocast, frozen layers compute in
    `frozen_dtype` and adapters in `master_dtype`, as in a plain peft script.
    """
    return DistributedDataParallel(model) if recipe.strategy == "ddp" and recipe.gpus > 1 else model


@torch.no_grad()
def initialize(model: nn.Module) -> None:
    """Fill shards that `to_empty` made. Ranks that hold copies of one shard draw the same numbers."""
    for buffer in model.buffers():
        buffer.zero_()
    for name, parameter in model.named_parameters():
        place = []  # which shard this is
        if isinstance(parameter, DTensor):
            axes = zip(parameter.device_mesh.get_coordinate() or (), parameter.placements, strict=True)
            place = [index for index, placement in axes if not placement.is_replicate()]
        seed = zlib.crc32(repr((name, place)).encode())
        shard = local(parameter)
        generator = torch.Generator(shard.device).manual_seed(seed)
        if shard.dtype == torch.uint8:
            shard.random_(generator=generator)
        elif name.endswith(".levels"):
            shard.copy_(INITIAL_NF4_RANGE * torch.tensor(nf4_levels()))
        elif parameter.ndim == 1:
            shard.fill_(1)
        else:
            shard.normal_(std=INITIAL_STD, generator=generator)


def microbatch(recipe: Recipe, device: str, seed: int) -> tuple[Tensor, Tensor]:
    """This rank's random tokens and targets. The ranks of tensor parallelism get the same ones."""
    generator = torch.Generator(device).manual_seed(seed * recipe.gpus + dist.get_rank() // recipe.tp)
    shape = (recipe.batch, recipe.seq // recipe.sp)
    draw = partial(torch.randint, recipe.spec.vocab, shape, generator=generator, device=device)
    return draw(), draw()


def train_step(model: Any, optimizer: Optimizer, recipe: Recipe, device: str = "cpu", step: int = 0) -> None:
    optimizer.zero_grad()
    for index in range(recipe.microbatches):
        sync = recipe.sync == "every" or index == recipe.microbatches - 1
        batch = microbatch(recipe, device, seed=step * recipe.microbatches + index)
        if recipe.strategy == "fsdp":
            model.set_requires_gradient_sync(sync)
        with (
            model.no_sync() if isinstance(model, DistributedDataParallel) and not sync else nullcontext(),
            loss_parallel() if recipe.tp > 1 else nullcontext(),
        ):
            (_loss(model, batch, recipe, device) / recipe.microbatches).backward()
    clip_gradients(model, MAX_GRADIENT_NORM)
    optimizer.step()


def _loss(model: Any, batch: tuple[Tensor, Tensor], recipe: Recipe, device: str) -> Tensor:
    with torch.autocast(device, DTYPES[recipe.param_dtype]) if recipe.autocasts else nullcontext():
        if isinstance(model, DistributedDataParallel):
            return model.module.loss(*batch, model)
        return model.loss(*batch)
