"""flash-attn's functions, as calls of torch's own copy of the same kernels.

Both save the queries, keys, values, output and log-sum-exp, and `kernels/scratch.py` has what their backward
allocates. FlashAttention 3 and the hub's builds are counted as version 2. The further copies of the queries'
gradient that `deterministic=True` makes are left out.
"""

import sys
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from labkit.common.patching import Patches
from labkit.tracing.libraries.missing import note_missing, package_of, stand_in_for
from labkit.tracing.notes import Notes
from labkit.tracing.patching import replace_on_import

VERSION = "2.8.3"  # whose source this follows
_HEAD_MULTIPLE = 8
_LARGEST_HEAD = 256


def _attend(q: Tensor, k: Tensor, v: Tensor, starts: tuple, longest: tuple, options: dict) -> object:
    """No mask, window or dropout changes what the kernel allocates, so the other options are ignored."""
    width = q.size(-1)
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if width > _LARGEST_HEAD:
        raise RuntimeError(f"FlashAttention forward only supports head dimension at most {_LARGEST_HEAD}")
    if padding := -width % _HEAD_MULTIPLE:
        q, k, v = (F.pad(each, (0, padding)) for each in (q, k, v))
    out, log_sums, *_ = torch.ops.aten._flash_attention_forward(q, k, v, *starts, *longest, 0.0, False, False)
    if padding:
        out = out[..., :width]
    return (out, log_sums, None) if options.get("return_attn_probs") else out


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *args: object, **options: object) -> object:
    return _attend(q, k, v, (None, None), (q.size(1), k.size(1)), options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: object,
    softcap: float = 0.0,
    **options: object,
) -> object:
    """transformers reads this signature, and refuses Gemma 2 unless it names `softcap`."""
    return _attend(q, k, v, (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k), options)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: object, **options: object) -> object:
    q, k, v = qkv.unbind(-3)
    return flash_attn_func(q, k, v, **options)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: object, **options: object) -> object:
    k, v = kv.unbind(-3)
    return flash_attn_func(q, k, v, **options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: object, **options: object
) -> object:
    q, k, v = qkv.unbind(-3)
    return _attend(q, k, v, (cu_seqlens, cu_seqlens), (max_seqlen, max_seqlen), options)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: object, **options: object) -> object:
    return flash_attn_varlen_func(q, *kv.unbind(-3), *args, **options)  # type: ignore[arg-type]


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, *args: object, **options: object
) -> object:
    """It writes new keys and values into the cache, and allocates its output."""
    return flash_attn_func(q, k_cache, v_cache)


FUNCTIONS = {name: value for name, value in vars().items() if name.startswith("flash_attn_")}
_HIDDEN_FROM = ("torch", "transformers", "diffusers", "deepspeed")  # which look for it unasked
_INTERFACES = ("flash_attn.flash_attn_interface", "flash_attn_interface")


def adapt(patches: Patches, notes: Notes) -> None:
    def module_for(name: str) -> ModuleType | None:
        if name == "flash_attn_2_cuda":  # the binary, which flash-attn can be installed without
            return ModuleType(name)
        if name not in ("flash_attn", *_INTERFACES):
            note_missing(notes, name, "flash_attn")
            return None
        package = name.partition(".")[0]
        notes.say(f"The GPU's machine is taken to have {package}. If not, pass --without {package}.")
        return package_of(name, {"__version__": VERSION, **FUNCTIONS})

    def replace_functions(interface: ModuleType) -> None:
        for name, function in FUNCTIONS.items():
            patches.set(interface, name, function)

    def has_kernel(repository: str, *args: object, **kwargs: object) -> bool:
        """`kernels` downloads compiled code from the hub, and only flash-attn's is known here."""
        if "flash-att" not in repository:
            note_missing(notes, f"the hub's {repository}", "kernels")
        return "flash-att" in repository

    def get_kernel(repository: str, *args: object, **kwargs: object) -> ModuleType:
        if not has_kernel(repository):
            raise FileNotFoundError(f"{repository} is compiled for GPUs, and the fake GPU cannot run it.")
        return package_of(repository, {"flash_attn_interface": sys.modules[__name__], **FUNCTIONS})

    packages = ("flash_attn", "flash_attn_2_cuda", "flash_attn_interface")
    stand_in_for(patches, packages, module_for, _HIDDEN_FROM)
    for name in _INTERFACES:
        patches.on_import(name, replace_functions)
    replace_on_import(patches, "kernels", get_kernel=get_kernel, has_kernel=has_kernel)
