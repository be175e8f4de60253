"""A recipe as a training script, in plain PyTorch or for transformers' Trainer.

Both allocate what `trace` does. They build and shard the model in the same way, since Trainer has no settings
for most of a recipe's choices.

Both build transformers' class for a config, clip gradients to a norm of 1, and train on random data. For a
preset, `train.py` uses a copy of the reference model. They import labkit only for `backward_bucket`.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Iterable
from functools import partial

from labkit.analysis.exports.imports import imports_for
from labkit.analysis.exports.parts import copied
from labkit.analysis.exports.sharding import blocks_of, sharding_statements
from labkit.analysis.exports.text import DTYPES, comment, render
from labkit.errors import InputError
from labkit.hardware import GPUS
from labkit.models.plan import is_packed, takes_adapter
from labkit.models.pretrained import Outline, ParameterShape, Pretrained, untagged
from labkit.recipe import MATRIX_OPTIMIZERS, Recipe
from labkit.recipe.limits import reference_only_fields

_KERNELS = {"foreach": "foreach=True", "fused": "fused=True", "loop": "foreach=False"}
_TRAINERS_ADAMW = {"foreach": "adamw_torch", "fused": "adamw_torch_fused"}
_LITERAL_WIDTH = 100


def pytorch_files(recipe: Recipe) -> dict[str, str]:
    _require_own_model(recipe)
    machines = nodes(recipe)
    launch = f"$ torchrun --nproc-per-node {recipe.gpus // machines}"
    if machines > 1:
        launch += f" --nnodes {machines} --rdzv-backend c10d --rdzv-endpoint HOST:PORT"
    usage = [
        "Put your own data in `batches`. Run it, or check its memory first with no GPU:",
        f"{launch} train.py",
    ]
    if not recipe.outline:
        usage.insert(
            0, "The model is labkit's transformer of this shape. A config.json gives the real class."
        )
    around_forward = around_microbatch = ""
    if recipe.autocasts:
        around_forward = f"with torch.autocast(tokens.device.type, {DTYPES[recipe.param_dtype]}):"
    if recipe.tp > 1:
        around_microbatch = "with loss_parallel():"
    elif recipe.strategy == "ddp" and recipe.gpus > 1 and recipe.sync == "last":
        around_microbatch = "with nullcontext() if index == MICROBATCHES - 1 else model.no_sync():"
    return _files(
        recipe,
        "train.py",
        "parts",
        "Training in plain PyTorch, checked with torch 2.13 and transformers 5.27.",
        usage,
        matrix_optimizer=recipe.optimizer in MATRIX_OPTIMIZERS,
        optimizer_call=_optimizer_call(recipe),
        around_forward=around_forward,
        around_microbatch=around_microbatch,
    )


def trainer_files(recipe: Recipe) -> dict[str, str]:
    if not recipe.outline:
        raise InputError("Trainer needs a transformers class. Give the model's config.json, not its shape.")
    _require_own_model(recipe)
    title = "Training with Trainer, checked with accelerate 1.16 and transformers 5.27."
    usage = [
        "Put your own data in `main`, or call make_trainer(weights, dataset).train() from your script. Start "
        "it on each machine, or check its memory first with no GPU:",
        "$ accelerate launch --config_file accelerate.yaml trainer_config.py",
    ]
    files = _files(
        recipe, "trainer_config.py", "trainer_parts", title, usage, optim=_trainers_optimizer(recipe)
    )
    return files | {"accelerate.yaml": render("accelerate.yaml", recipe, nodes=nodes(recipe))}


def nodes(recipe: Recipe) -> int:
    """The fewest machines of equal size that hold the recipe's GPUs."""
    most = GPUS[recipe.gpu].node
    return recipe.gpus // max(size for size in range(1, most + 1) if recipe.gpus % size == 0)


def _files(
    recipe: Recipe, name: str, parts_module: str, title: str, usage: list[str], **variables: object
) -> dict[str, str]:
    """The script `name`, and beside it a module of the parts that no library has, if it uses any."""
    body = render(
        name,
        recipe,
        blocks=blocks_of(recipe),
        sharding=sharding_statements(recipe),
        mesh=_mesh,
        chunking=partial(_chunking, recipe),
        compiles_loss=_compiles_loss(recipe),
        scales_loss=_scales_loss(recipe),
        **_model_variables(recipe),
        **variables,
    )
    # Python reads an encoding from a comment in the first two lines, so the model's name comes third.
    trace = f"$ labkit trace {name} --gpu {recipe.gpu} --gpus {recipe.gpus}"
    header = [comment(title), comment(recipe.describe()), comment(*usage, trace)]
    if limits := _limits(recipe):
        header.append(comment("What this cannot express:", *limits))
    sections = ["\n#\n".join(header)]

    imports, parts = imports_for(body, parts_module)
    if recipe.allocator:  # this must come before torch is imported
        sections += ["import os", f'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = {recipe.allocator!r}']
        imports = imports.removeprefix("import os\n")
    files = {name: "\n\n".join([*sections, imports, body])}
    if parts:
        files[f"{parts_module}.py"] = copied(parts, name)
    return files


def _require_own_model(recipe: Recipe) -> None:
    """A script trains the user's model, and never the reference model that can stand in for it."""
    if recipe.outline and (names := reference_only_fields(recipe)):
        settings = ", ".join(f"{name}={getattr(recipe, name)}" for name in names)
        raise InputError(
            f"labkit cannot apply {settings} to transformers' {recipe.outline.architecture}, so it has no "
            f"script for your model. Leave {', '.join(names)} at the default."
        )


def _limits(recipe: Recipe) -> list[str]:
    """A list item for each of the recipe's choices that no script can carry out on a GPU."""
    limits = []
    if recipe.imbalance > 1:
        limits.append(f"- imbalance={recipe.imbalance}: the router decides how many tokens each rank gets.")
    if recipe.param_dtype == "fp16" and not _scales_loss(recipe):
        limits.append("- param_dtype=fp16: there is no loss scaling, as GradScaler cannot unscale bf16.")
    if recipe.frozen_dtype == "nf4" and not recipe.outline:
        limits.append("- frozen_dtype=nf4: parts.py unpacks without bitsandbytes' kernel, so it needs more.")
    return limits


def _scales_loss(recipe: Recipe) -> bool:
    return recipe.param_dtype == "fp16" and recipe.master_dtype == "fp32"


def _compiles_loss(recipe: Recipe) -> bool:
    return recipe.compile in ("loss", "all")


def _chunking(recipe: Recipe, model: str) -> str:
    """The first line of the `with` statement in which a transformers class chunks its loss, if it does."""
    if recipe.loss_chunks == 1:
        return ""
    criterion = ", torch.compile(summed_loss)" if _compiles_loss(recipe) else ""
    return (
        f"with loss_in_chunks({model}, {recipe.loss_chunks}{criterion}):"
        "  # so that the whole logits never exist"
    )


def _mesh(**sizes: int) -> str:
    """The call that makes a device mesh, with no needless dimensions."""
    kept = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
    return f"init_device_mesh(device, {tuple(kept.values())}, mesh_dim_names={tuple(kept)})".replace("'", '"')


def _optimizer_call(recipe: Recipe) -> str:
    sharded = recipe.strategy == "fsdp"
    kernels = _KERNELS[recipe.optimizer_impl]
    adamw = f"torch.optim.AdamW(trained, LR, (0.9, 0.95), {kernels})"
    rest = f"{adamw} if trained else None, lr=LR"
    sgd = "_FusedSGD" if sharded and recipe.optimizer_impl == "fused" else "torch.optim.SGD"
    calls = {
        "adamw": adamw,
        "sgd": f"{sgd}(trained, LR, momentum=0.9, {kernels})",
        "compact-adamw": "CompactAdamW(trained, LR, (0.9, 0.95))",
        "adamw-8bit": f"{'' if sharded else 'bnb.optim.'}AdamW8bit(trained, LR, (0.9, 0.95))",
        "muon": f'WholeMatrix(matrices, torch.optim.Muon, {rest}, adjust_lr_fn="match_rms_adamw")',
        "soap": f"WholeMatrix(matrices, pytorch_optimizer.SOAP, {rest})",
        "kron": f"WholeMatrix(matrices, pytorch_optimizer.Kron, {rest})",
        "mars": f"WholeMatrix(matrices, pytorch_optimizer.MARS, {rest}, foreach=True)",
    }
    return calls[recipe.optimizer]


def _trainers_optimizer(recipe: Recipe) -> str:
    """Trainer's name for the recipe's optimizer."""
    if recipe.optimizer == "adamw-8bit" and recipe.strategy == "ddp":
        return "adamw_bnb_8bit"
    if recipe.optimizer == "adamw" and recipe.optimizer_impl in _TRAINERS_ADAMW:
        return _TRAINERS_ADAMW[recipe.optimizer_impl]
    field = "optimizer_impl" if recipe.optimizer == "adamw" else "optimizer"
    raise InputError(
        f"Trainer has no optimizer that matches {field}={getattr(recipe, field)} under {recipe.strategy}. "
        "Use the pytorch format."
    )


def _model_variables(recipe: Recipe) -> dict[str, str]:
    """What the templates need to know about the model, as Python source."""
    if not isinstance(recipe.model, Pretrained):
        sizes = dataclasses.asdict(recipe.spec)
        del sizes["name"], sizes["source"]
        return {"shape": f"SPEC = ModelSpec({_wrapped(f'{name}={size!r}' for name, size in sizes.items())})"}
    outline = recipe.model.outline(recipe.layers)
    config = _config_at_depth(recipe.model.config, recipe.layers)
    items = (f"{key!a}: {value!a}" for key, value in json.loads(config, object_hook=untagged).items())
    task = "ImageTextToText" if outline.architecture.endswith("ForConditionalGeneration") else "CausalLM"
    adapted = '"all-linear"'  # under this name, peft adapts routers and stacked experts as well
    if recipe.lora_targets != "all-linear":
        adapted = _linear_layers(outline, partial(takes_adapter, targets=recipe.lora_targets))
    return {
        "shape": f"CONFIG = {{{_wrapped(items)}}}",
        "auto_class": f"transformers.AutoModelFor{task}",
        "packed_layers": _linear_layers(outline, is_packed),
        "adapted_layers": adapted,
    }


def _config_at_depth(config: str, layers: int | None) -> str:
    """A Hugging Face config as JSON, with whatever a change of depth changes in it."""
    if layers is None:
        return config
    import torch

    from labkit.huggingface.outline import build_class

    with torch.device("meta"):
        built = json.loads(build_class(config, layers).config.to_json_string(use_diff=False))
    return json.dumps({key: built.get(key, value) for key, value in json.loads(config).items()})


def _linear_layers(outline: Outline, wanted: Callable[[str], bool]) -> str:
    """A regular expression, as Python source, for the linear layers whose paths are `wanted`."""

    def patterns(parts: Iterable[tuple[ParameterShape, ...]]) -> list[str]:
        paths = {tensor.name.removesuffix(".weight") for part in parts for tensor in part if tensor.linear}
        return sorted(map(re.escape, filter(wanted, paths - {"table", "lm_head"})))

    embedding, *blocks, head = outline.tensors
    inside = rf"{re.escape(outline.blocks)}\.\d+\.({'|'.join(patterns(blocks))})"
    return ascii("|".join([inside, *patterns([embedding, head])]))


def _wrapped(items: Iterable[str]) -> str:
    """The arguments or items of a long literal, several to a line."""
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + len(item) < _LITERAL_WIDTH:
            lines[-1] += f" {item},"
        else:
            lines.append(f"{item},")
    return "".join(f"\n    {line}" for line in lines) + "\n"
