"""transformers' `from_pretrained` gets a checkpoint that has shapes and no data, and flash attention."""

import copy
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from labkit.common.patching import Patches
from labkit.measure.callers import current_line
from labkit.torch_internals.fake import HOST
from labkit.tracing.libraries import flash_attn
from labkit.tracing.notes import Notes, StopTrace
from labkit.tracing.patching import Function, constant, replace_on_import, wrap_on_import

_FLASH_UTILITIES = "transformers.modeling_flash_attention_utils"
# Options of `from_pretrained`: those that find a repository, those that choose its files of weights, and
# those that are for the model although its config would take them.
_HUB_OPTIONS = (
    "cache_dir",
    "revision",
    "token",
    "subfolder",
    "local_files_only",
    "trust_remote_code",
    "proxies",
)
_FILE_OPTIONS = ("adapter_kwargs", "name_or_path", "use_safetensors", "variant")
_MODEL_OPTIONS = ("quantization_config", "dtype", "torch_dtype")


def adapt(patches: Patches, notes: Notes) -> None:
    def choose_attention(
        original: Function, model: Any, attn_implementation: object, *args: object, **kwargs: object
    ) -> object:
        if "flash" not in str(attn_implementation) or not model._supports_flash_attn:
            return original(model, attn_implementation, *args, **kwargs)
        import_module(_FLASH_UTILITIES).lazy_import_flash_attention("flash_attention_2")
        return "flash_attention_2"

    def provide_flash_attention(module: ModuleType) -> None:
        """transformers itself removes the padding, and finds the documents of a packed batch."""
        functions = (
            flash_attn.flash_attn_func,
            flash_attn.flash_attn_varlen_func,
            flash_attn.flash_attn_with_kvcache,
            module._pad_input,
            module._unpad_input,
        )
        patches.replace(module, _lazy_imports=constant(functions))
        patches.set(module, "_loaded_implementation", None)

    patches.on_import(_FLASH_UTILITIES, provide_flash_attention)
    # Threads would load in an order that varies, and the hub's kernels are compiled code to download.
    patches.environment(HF_DEACTIVATE_ASYNC_LOAD="1", USE_HUB_KERNELS="NO")
    wrap_on_import(
        patches,
        "transformers.modeling_utils:PreTrainedModel",
        from_pretrained=partial(load, notes),
        _check_and_adjust_attn_implementation=choose_attention,
    )
    replace_on_import(
        patches,
        "transformers.utils.import_utils",  # which otherwise goes by torch.version.cuda
        is_torch_tf32_available=torch.cuda.is_tf32_supported,
    )


def load(
    notes: Notes,
    original: Function,
    kind: Any,
    pretrained_model_name_or_path: str | None,
    *args: object,
    **kwargs: Any,
) -> object:
    """Fetch only the model's config, and pass it on with a state dict of fake tensors.

    By its name, which is in `CLUE_FUNCTIONS`, what it allocates is known to come from a checkpoint.
    """
    import transformers

    if (name := pretrained_model_name_or_path) is None:
        return original(kind, None, *args, **kwargs)
    if kwargs.pop("use_kernels", None) is not False and find_spec("kernels"):
        notes.say("transformers' layers ran as plain PyTorch. Any fused kernels that it fetches need less.")
    if kwargs.get("gguf_file") or (kwargs.get("adapter_kwargs") or {}).get("_adapter_model_path"):
        raise StopTrace(
            f"{current_line()} loads a GGUF file or an adapter, which a trace cannot. Load the base model."
        )
    hub_options = _take(kwargs, _HUB_OPTIONS)
    config = kwargs.pop("config", None)
    if not isinstance(config, transformers.PreTrainedConfig):
        model_options = _take(kwargs, _MODEL_OPTIONS)
        config, kwargs = kind.config_class.from_pretrained(
            config or name, return_unused_kwargs=True, **hub_options, **kwargs
        )
        kwargs |= model_options
    _take(kwargs, _FILE_OPTIONS + _HUB_OPTIONS)

    config = copy.deepcopy(config)
    if stored := vars(config).pop("quantization_config", None):
        stored = stored if isinstance(stored, dict) else stored.to_dict()
        method = stored.get("quant_method", "bitsandbytes")
        if method == "bitsandbytes":
            kwargs.setdefault("quantization_config", transformers.BitsAndBytesConfig.from_dict(stored))
        else:
            notes.say(f"{name} is quantized by {method}, and was traced with unquantized weights.")
    with torch.device("meta"):
        outline = kind(copy.deepcopy(config), *args)
    checkpoint = _fake_checkpoint(
        outline, config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32
    )
    loaded: Any = original(kind, None, *args, config=config, state_dict=checkpoint, **kwargs)

    model = loaded[0] if isinstance(loaded, tuple) else loaded
    model.name_or_path = model.config.name_or_path = str(name)
    if model.can_generate():
        with suppress(OSError):
            model.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub_options)
    return loaded


def _take(options: dict, names: tuple[str, ...]) -> dict:
    """Remove some options, and return those that were there."""
    return {name: options.pop(name) for name in names if name in options}


def _fake_checkpoint(model: torch.nn.Module, float_dtype: torch.dtype) -> dict[str, torch.Tensor]:
    seen = set()  # a checkpoint holds a tied weight once
    checkpoint = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            dtype = float_dtype if tensor.is_floating_point() else tensor.dtype
            checkpoint[name] = torch.empty(tensor.shape, dtype=dtype, device=HOST)
    return checkpoint
