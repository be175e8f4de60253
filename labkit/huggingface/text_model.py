"""From a config as it was given to the full config of the text model in it.

Of a multimodal model, the text model and its head are counted, without the towers and projectors. `layers`
cuts a hybrid's pattern of layers short, or repeats it. A width or depth that is absent takes the class's
default.
"""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

from labkit.errors import InputError, did_you_mean
from labkit.huggingface.keys import default_sizes, respelled
from labkit.huggingface.values import IGNORED, tidy

_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING
_MULTIMODAL = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def text_model_config(settings: dict[str, Any]) -> tuple[dict[str, Any], tuple[str, ...]]:
    """The text model's config with its class's defaults filled in, and what to tell the user about it."""
    lower = {str(key).strip().lower(): value for key, value in settings.items()}
    listed = lower.get("architectures") or []
    architectures = [str(name).strip() for name in (listed if isinstance(listed, list) else [listed])]
    kind = _config_class(str(lower.get("model_type") or "").strip().lower(), architectures)
    notes = []
    if "quantization_config" in lower:
        notes.append(
            "The checkpoint is quantized. This is the cost of training it at the recipe's own dtypes."
        )
    given: dict[str, Any] = tidy(settings, kind) | {"model_type": kind.model_type}
    whole, text = _parse(kind, given)
    if whole.is_encoder_decoder or not (type(text) in _CAUSAL or kind in _CAUSAL or kind in _MULTIMODAL):
        raise InputError(f"{kind.model_type} is not a causal language model. Use labkit.trace_step for it.")

    # The text model's sizes are in a section of their own, or else at the top.
    section = next((name for name in kind.sub_configs if getattr(whole, name, None) is text), "")
    nested = isinstance(given.get(section), dict)
    sizes, renaming = respelled(given[section] if nested else given, type(text))
    if renaming:
        notes.append(renaming)
        whole, text = _parse(kind, {**given, section: sizes} if nested else sizes)
    if section and not nested:  # only some classes pass sizes down from the top
        sizes = {name: value for name, value in sizes.items() if getattr(text, name, None) == value}
    notes += default_sizes(sizes, text)

    config = text if type(text) in _CAUSAL else whole
    classes: Mapping[Any, Any] = _CAUSAL if type(config) in _CAUSAL else _MULTIMODAL
    built = classes[type(config)].__name__
    if text is not whole:
        part = f", {built}," if config is text else f" of {built}"
        notes.append(f"Only the text model{part} is counted: any vision tower or audio encoder is left out.")
    elif architectures and built.lower() not in map(str.lower, architectures):
        notes.append(
            f"The config names {architectures[0][:80]}. What is counted is transformers' own {built}."
        )
    if any(re.match("mamba_|state_size|linear_conv", key) for key in vars(text)):
        notes.append(
            "A trace runs transformers' plain PyTorch form of the state-space or linear-attention layers. "
            "With their fused kernels installed, a GPU holds fewer activations than that."
        )
    return _without_ignored(json.loads(config.to_json_string(use_diff=False))), tuple(notes)


def _config_class(model_type: str, architectures: list[str]) -> type[PreTrainedConfig]:
    if model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    multimodal = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    known = {name.lower(): name for name in (*causal.values(), *multimodal.values())}
    for name in map(str.lower, architectures):
        if name in known:
            return getattr(transformers, known[name]).config_class
    if not model_type and not architectures:
        raise InputError("it has neither model_type nor architectures. Give the model's config.json.")
    raise InputError(
        f"transformers {transformers.__version__} knows neither the model_type {model_type[:80]!r} nor any "
        f"class in architectures, and labkit never runs remote code. {did_you_mean(model_type, causal)}"
        "Upgrade transformers, or build the model yourself and use labkit.trace_step."
    )


def _parse(
    kind: type[PreTrainedConfig], settings: dict[str, Any]
) -> tuple[PreTrainedConfig, PreTrainedConfig]:
    """The whole config, and its text model's, which may be the same object."""
    try:
        whole = kind.from_dict(copy.deepcopy(settings))  # classes edit the sections that they are given
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise InputError(f"transformers rejects this config ({reason}). Correct that setting.") from None
    return whole, whole.get_text_config(decoder=True)


def _without_ignored(values: dict[str, object]) -> dict[str, object]:
    return {
        key: _without_ignored(value) if isinstance(value, dict) and "model_type" in value else value
        for key, value in values.items()
        if not IGNORED.search(key)
    }
