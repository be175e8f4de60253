"""Reading peft's adapter_config.json as LoRA on its base model.

The base may be a preset, a path or a hub name. `r` sets `lora`, and `target_modules` sets the smallest
`lora_targets` that covers them. Fields that are given override the file. What a recipe cannot express is
named in `adapter_notes`, which copies and recipe files keep and comparisons ignore: a subset of those layers,
a regular expression, dropout, DoRA, trained biases, `modules_to_save` and ranks by layer.
"""

import os
from collections.abc import Callable
from pathlib import Path

from labkit.common import fields
from labkit.errors import InputError, prefixed
from labkit.models.plan import MAX_RANK, folded_rank, takes_adapter
from labkit.models.presets import MODELS
from labkit.models.pretrained import HUB_NAME, Adapter, Pretrained

# The layers of a preset's block, under transformers' names.
_LINEARS = [f"self_attn.{name}_proj" for name in "qkvo"] + ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]
_MIXTURE = ["mlp.gate", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
# peft reads the names that experts' matrices had before transformers 5 stacked them.
_STACKED = dict.fromkeys(["gate_proj", "up_proj", "w1", "w3"], "gate_up_proj") | {"w2": "down_proj"}
# Settings that move memory and that no Recipe field holds, and the values that turn them off.
_NOT_COUNTED = (
    "lora_dropout",
    "modules_to_save",
    "use_dora",
    "bias",
    "lora_bias",
    "rank_pattern",
    "layers_to_transform",
    "exclude_modules",
    "target_parameters",
    "trainable_token_indices",
    "layer_replication",
    "use_qalora",
)
_OFF = ("", "none", "null", "false", "0", "0.0", "[]", "{}")
_PEFT_DEFAULT_RANK = 8


def read_adapter(settings: dict[str, object], source: str, read_base: Callable[[str], Pretrained]) -> Adapter:
    """`settings` has its keys in lower case."""
    if (kind := fields.word(settings.get("peft_type"))) != "lora":
        raise InputError(f"this adapter is {kind[:40].upper()}, not LoRA. Trace its script: labkit trace.")
    base = _base_model(settings.get("base_model_name_or_path"), Path(source).expanduser(), read_base)
    rank = fields.whole("r", settings.get("r", _PEFT_DEFAULT_RANK), 1, MAX_RANK)
    fields.real("lora_dropout", settings.get("lora_dropout") or 0, 0, 1)
    uncounted = [key for key in _NOT_COUNTED if fields.word(settings.get(key)) not in _OFF]

    linears, stacked = _adaptable(base)
    modules = settings.get("target_modules")
    parameters = settings.get("target_parameters")
    if stacked and isinstance(modules, list) and isinstance(parameters, list):  # as peft saves all-linear
        modules = modules + [str(name).removesuffix(".weight") for name in parameters]
        uncounted = [key for key in uncounted if key != "target_parameters"]
        if settings.get("rank_pattern") == {r".*\.gate_up_proj": 2 * rank}:  # which peft sets by itself
            uncounted.remove("rank_pattern")
    targets, notes = _targets(modules, linears, stacked)
    if uncounted:
        notes.append(f"A recipe cannot express the adapter's {', '.join(uncounted)}, which is not counted.")
    if fields.word(task := settings.get("task_type")) not in ("none", "causal-lm"):
        notes.append(f"The adapter's task is {str(task)[:40]}. What is counted is a language model's head.")
    return Adapter(base, rank, targets, tuple(notes))


def _base_model(name: object, adapter: Path, read_base: Callable[[str], Pretrained]) -> str | Pretrained:
    """A preset, a path beside the adapter or from here, or a hub name."""
    if not isinstance(name, str) or not (name := name.strip()):
        raise InputError("this LoRA adapter names no base model. Give that model, and set lora to its r.")
    if fields.word(name) in MODELS:
        return fields.word(name)
    beside = os.path.join(adapter if os.path.isdir(adapter) else adapter.parent, name)
    with prefixed(
        f"this LoRA adapter's base model, {name[:200]!r}, cannot be read. Give the base model's "
        "config.json, and set lora to the adapter's r. Why: "
    ):
        if os.path.exists(beside):
            return read_base(beside)
        if os.path.exists(name) or HUB_NAME.fullmatch(name):
            return read_base(name)
        raise InputError("there is no such file or folder here.")


def _adaptable(base: str | Pretrained) -> tuple[list[str], list[str]]:
    """The paths, within a block, of the linear layers and of the other parameters that all-linear adapts."""
    if not isinstance(base, Pretrained):
        return _LINEARS, _MIXTURE if MODELS[base].experts else []
    outline = base.outline()
    paths = {
        tensor.name.removesuffix(".weight"): tensor.linear for part in outline.tensors for tensor in part
    }
    stacked = [path for path, linear in paths.items() if not linear and folded_rank(path, 1)]
    return [path for path, linear in paths.items() if linear], stacked if outline.adapts_experts else []


def _targets(given: object, linears: list[str], stacked: list[str]) -> tuple[str, list[str]]:
    """The smallest choice of `lora_targets` that covers the named layers, and a note if it is not exact."""
    if fields.word(given) == "all-linear":
        return "all-linear", []
    named: set[str] = set()
    unmatched = []
    for entry in given if isinstance(given, list) else []:
        name = str(entry).strip().lower()
        matches = _matching(name, linears) + _matching(_STACKED.get(name, name), stacked)
        named.update(matches)
        if not matches:
            unmatched.append(name[:40])
    # With no target_modules, peft adapts a part of attention, which depends on the model.
    in_attention = given is None or (named and all(takes_adapter(layer, "attention") for layer in named))
    targets = "attention" if in_attention else "all-linear"
    notes = []
    if named != {layer for layer in linears + stacked if takes_adapter(layer, targets)}:
        notes.append(
            f"A recipe cannot express the adapter's target_modules, {str(given)[:120]}. It counts "
            f"lora_targets={targets!r}, which may be more. Trace your script for exactly those."
        )
    if unmatched:
        notes.append(
            f"The adapters on {', '.join(unmatched[:8])} are not counted: no block has such a linear layer."
        )
    return targets, notes


def _matching(name: str, layers: list[str]) -> list[str]:
    """The layers whose dotted path ends in `name`, or is the end of it."""
    return [
        layer
        for layer in layers
        if f".{layer.lower()}".endswith(f".{name}") or name.endswith(f".{layer.lower()}")
    ]
