"""The private parts of torch that find the accelerator, start CUDA, and take devices from Python."""

import ctypes
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Protocol, TypeVar

import torch
from torch import Tensor, UntypedStorage

from labkit.common.patching import Patches
from labkit.torch_internals import fake, is_wrapper

T = TypeVar("T")

# The library and the mangled name of `torch::utils::set_requires_device_init`.
_LIBRARIES = {"win32": "torch_python.dll", "darwin": "libtorch_python.dylib"}
_SYMBOL = (
    "?set_requires_device_init@utils@torch@@YAXW4DeviceType@c10@@_N@Z"
    if sys.platform == "win32"
    else "_ZN5torch5utils24set_requires_device_initEN3c1010DeviceTypeEb"
)
_CUDA_DEVICE_TYPE = 1


class DeviceProperties(SimpleNamespace):
    """What `torch.cuda.get_device_properties` returns. Dynamo knows a constant by its exact type."""


class DeviceNames(Protocol):
    """Translates between the devices that traced code names and those that fake tensors are really on."""

    def visible_device(self, device: torch.device) -> torch.device: ...

    def actual_device(self, device: T) -> T | torch.device: ...


def become_accelerator(patches: Patches, exchange_device: Callable[[int], int]) -> None:
    """Have torch choose CUDA, and take device="cuda" as far as the dispatcher without starting it."""
    if not torch.cuda.is_initialized():
        patches.callback(_forget_cuda_start_up)
    patches.replace(
        torch._C,
        _get_accelerator=lambda *_: torch.device("cuda"),
        _accelerator_exchangeDevice=exchange_device,
        _accelerator_maybeExchangeDevice=exchange_device,
    )
    patches.replace(
        torch.cuda,
        _lazy_init=lambda: None,
        _exchange_device=exchange_device,
        _maybe_exchange_device=exchange_device,
        _sleep=lambda cycles: None,
    )
    patches.callback(torch.get_device_module.cache_clear)
    torch.get_device_module.cache_clear()


def _forget_cuda_start_up() -> None:
    """Clear the C++ flag that says CUDA has started, so that real CUDA code can start it later."""
    library = Path(torch.__file__).parent / "lib" / _LIBRARIES.get(sys.platform, "libtorch_python.so")
    with suppress(OSError, AttributeError):
        ctypes.PyDLL(str(library))[_SYMBOL](ctypes.c_int8(_CUDA_DEVICE_TYPE), ctypes.c_bool(True))
        return
    if torch.cuda.is_available():  # the flag could not be cleared, so start CUDA to make it true
        torch.cuda.init()


def without_pinned_cache(patches: Patches) -> None:
    """A capture begins by emptying the cache of pinned memory, which a build for the CPU cannot do."""
    patches.set(torch._C, "_host_emptyCache", lambda: None)


def keep_default_device(patches: Patches) -> None:
    """Restore the default device afterwards, since a default of "cuda" would break every later cell."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    patches.callback(torch.set_default_device, context and context.device)


def translate_devices(patches: Patches, names: DeviceNames) -> None:
    """Translate devices in the private C++ functions that take them from Python, or hand them back."""
    make_wrapper = Tensor._make_wrapper_subclass

    def parse_to(original: Callable[..., tuple], *args: object, **kwargs: object) -> object:
        device, *rest = original(*(names.actual_device(x) if type(x) is int else x for x in args), **kwargs)
        return device and names.visible_device(device), *rest

    def group(original: Callable[..., dict], *args: object) -> object:
        groups = original(*args).items()
        return {(names.visible_device(device), dtype): tensors for (device, dtype), tensors in groups}

    def move_storage(
        original: Callable[..., object], storage: UntypedStorage, *, device: object, **options: bool
    ) -> object:
        if names.actual_device(device) is not fake.GPU:
            return original(storage, device=device, **options)
        return torch.empty(0, dtype=torch.uint8).set_(storage).to(fake.GPU).untyped_storage()

    def make_subclass(*args: object, **kwargs: object) -> Tensor:
        if "device" in kwargs and not fake.tracing_shapes():
            kwargs["device"] = names.actual_device(kwargs["device"])
        return make_wrapper(*args, **kwargs)  # type: ignore[arg-type]

    patches.wrap(torch._C._nn, "_parse_to", parse_to)
    patches.wrap(torch._C, "_group_tensors_by_device_and_dtype", group)
    patches.wrap(UntypedStorage, "to", move_storage)  # which is how torch.load reaches the GPU
    patches.set(Tensor, "_make_wrapper_subclass", staticmethod(make_subclass))


def around_module_conversion(patches: Patches, wrapper: Callable[..., object]) -> None:
    """Wrap the method behind `Module.to`, and have it assign to `.data` when a tensor changes device."""

    def is_compatible(original: Callable[..., bool], *tensors: Tensor) -> bool:
        has_fake = any(fake.device_of(tensor).index in fake.INDICES for tensor in tensors)
        return original(*tensors) or (has_fake and not any(map(is_wrapper, map(type, tensors))))

    patches.wrap(torch.nn.Module, "_apply", wrapper)
    patches.wrap(torch, "_has_compatible_shallow_copy_type", is_compatible)
