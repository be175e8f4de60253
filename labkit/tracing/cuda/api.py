"""`torch.cuda` and `torch.accelerator`, answered by the fake GPU: its devices, memory and random state."""

import pickle
import sys
import traceback
from collections.abc import Callable
from typing import NamedTuple
from uuid import UUID

import torch
from torch import accelerator, cuda

from labkit.allocator import CachingAllocator
from labkit.allocator.statistics import memory_statistics
from labkit.common.patching import Patches
from labkit.hardware import Gpu
from labkit.snapshot.export import as_snapshot
from labkit.torch_internals.devices import DeviceProperties, become_accelerator
from labkit.tracing.device.mode import FakeDevice
from labkit.tracing.patching import constant, nothing
from labkit.units import KiB, MiB

_HAVE_KERNELS = ("bitsandbytes", "torchao", "triton", "xformers", "deepspeed", "kernels", "flash_attn")
_SEEDING = ("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state")
_RNG_STATE_BYTES = 16
_BUS_BITS = 4096  # libraries multiply the bus's width by its clock, and only their product is the card's


class _Chip(NamedTuple):
    """Libraries tune their kernels by these. No size in a trace depends on them."""

    threads: int  # for each multiprocessor, as are the next two
    shared_kib: int
    fp32_lanes: int
    l2_mib: int  # of the best-known card of that capability


# Threads and shared memory are as in libcudacxx's arch_traits.h.
_CHIPS = {
    (7, 5): _Chip(1024, 64, 64, 4),
    (8, 0): _Chip(2048, 164, 64, 40),
    (8, 6): _Chip(1536, 100, 128, 6),
    (8, 9): _Chip(1536, 100, 128, 72),
    (9, 0): _Chip(2048, 228, 128, 50),
    (9, 4): _Chip(2048, 64, 128, 4),  # AMD's
    (10, 0): _Chip(2048, 228, 128, 126),
    (12, 0): _Chip(1536, 100, 128, 96),
}


def provide_cuda(patches: Patches, gpu: FakeDevice, devices: int) -> None:
    """Make CUDA available, with `devices` cards in this machine."""

    def exchange_device(index: int) -> int:
        """torch passes a negative index to leave the device as it is."""
        if index < 0:
            return -1
        if index >= devices:
            gpu.check_index(index)
        previous = gpu.index
        gpu.index = index
        return previous

    def set_device(device: torch.device | str | int) -> None:
        index = device if type(device) is int else torch.device(device).index
        if index is not None:
            exchange_device(index)

    major, minor = gpu.card.capability
    become_accelerator(patches, exchange_device)
    patches.wrap(cuda, "is_available", _is_available)
    patches.replace(
        cuda,
        device_count=constant(devices),
        current_device=lambda: gpu.index,
        set_device=set_device,
        get_device_properties=constant(_properties(gpu.card)),
        get_arch_list=constant([f"sm_{major}{minor}"]),
        is_bf16_supported=lambda including_emulation=True: major >= 8 or including_emulation,
        is_tf32_supported=constant(major >= 8),
        is_initialized=constant(True),
        utilization=constant(0),
        init=nothing,
        ipc_collect=nothing,
        set_sync_debug_mode=nothing,
    )
    patches.replace(
        accelerator,
        is_available=constant(True),
        current_accelerator=constant(torch.device("cuda")),
        device_count=cuda.device_count,
        current_device_index=cuda.current_device,
        set_device_index=set_device,
    )
    patches.replace(
        cuda.nvtx,
        range_push=nothing,
        range_pop=nothing,
        range_start=constant(0),
        range_end=nothing,
        mark=nothing,
    )
    patches.replace(cuda.profiler, start=nothing, stop=nothing)
    patches.replace(torch.backends.cudnn, is_acceptable=constant(False))
    for mps in (torch.mps, torch.backends.mps):
        patches.replace(mps, is_available=constant(False))
    patches.replace(torch, set_default_tensor_type=_set_default_tensor_type)
    _provide_memory(patches, gpu)
    _provide_generators(patches, devices)


def _set_default_tensor_type(kind: type | str) -> None:
    """`kind` is a class such as `torch.cuda.FloatTensor`, or its name."""
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    module, _, class_name = name.rpartition(".")
    torch.set_default_dtype(torch.float32 if class_name == "Tensor" else getattr(torch, class_name).dtype)
    torch.set_default_device("cuda" if module == "torch.cuda" else None)


def _is_available(original: Callable[[], bool]) -> bool:
    """Say yes, except while a library that would then load real CUDA kernels is being imported."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name == "<module>" and package in _HAVE_KERNELS:
            return original()
    return True


def _properties(card: Gpu) -> DeviceProperties:
    major, minor = card.capability
    chip = _CHIPS[max((known for known in _CHIPS if known <= card.capability), default=min(_CHIPS))]
    is_amd = bool(card.amd_architecture)
    reserved_kib = 1 if major >= 8 and not is_amd else 0  # of each block's shared memory, for the system
    bytes_per_cycle = 2 * _BUS_BITS / 8  # at double data rate
    return DeviceProperties(
        name=card.name.upper(),
        major=major,
        minor=minor,
        total_memory=card.capacity,
        multi_processor_count=card.multiprocessors,
        is_integrated=int(card.shares_memory),
        is_multi_gpu_board=0,
        gcnArchName=card.amd_architecture or card.name.upper(),
        uuid=UUID(int=0),
        pci_bus_id=0,
        pci_device_id=0,
        pci_domain_id=0,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=chip.threads,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=(64 if is_amd else 48) * KiB,
        shared_memory_per_block_optin=(chip.shared_kib - reserved_kib) * KiB,
        shared_memory_per_multiprocessor=chip.shared_kib * KiB,
        L2_cache_size=(card.l2_mib or chip.l2_mib) * MiB,
        clock_rate=round(card.fp32_tflops * 1e9 / (2 * chip.fp32_lanes * card.multiprocessors)),  # in kHz
        warp_size=64 if is_amd else 32,
        memory_bus_width=_BUS_BITS,
        memory_clock_rate=round(card.memory_gbs * 1e6 / bytes_per_cycle),  # in kHz
    )


def _provide_memory(patches: Patches, gpu: FakeDevice) -> None:
    memory = gpu.memory
    allocator = memory.allocator
    history_start = None  # the tick at which `_record_memory_history` was called

    def statistics(device: object = None) -> object:
        return memory_statistics(
            memory.timeline(), memory.capacity, memory.conf, memory.share, memory.peaks_from
        )

    def record_history(enabled: object = "all", *args: object, **kwargs: object) -> None:
        nonlocal history_start
        if not enabled:
            history_start = None
        elif history_start is None:
            history_start = memory.builder.tick

    def snapshot(*args: object, **kwargs: object) -> dict[str, object]:
        empty = CachingAllocator(memory.capacity, memory.conf, memory.share)
        return as_snapshot(gpu.timeline_so_far(), history_start, empty)

    def dump(filename: str = "dump_snapshot.pickle", *args: object, **kwargs: object) -> None:
        with open(filename, "wb") as file:
            pickle.dump(snapshot(), file)

    def free_and_total(device: object = None) -> tuple[int, int]:
        return max(0, memory.capacity - allocator.reserved), gpu.card.capacity

    for owner in (cuda, cuda.memory, accelerator, accelerator.memory):  # each has some of these
        patches.replace(
            owner,
            memory_allocated=lambda device=None: allocator.allocated,
            max_memory_allocated=lambda device=None: allocator.peak_allocated,
            memory_reserved=lambda device=None: allocator.reserved,
            max_memory_reserved=lambda device=None: allocator.device.peak_reserved,
            reset_peak_memory_stats=lambda device=None: memory.reset_peaks(),
            reset_accumulated_memory_stats=nothing,
            empty_cache=memory.empty_cache,
            memory_stats=cuda.memory_stats,
            memory_stats_as_nested_dict=statistics,
            mem_get_info=free_and_total,
            get_memory_info=free_and_total,
            set_per_process_memory_fraction=lambda fraction, device=None: memory.set_fraction(fraction),
            get_per_process_memory_fraction=lambda device=None: memory.fraction_of_card,
            get_allocator_backend=constant("native"),
            memory_snapshot=lambda *args, **kwargs: snapshot()["segments"],
            _record_memory_history=record_history,
            _snapshot=snapshot,
            _dump_snapshot=dump,
        )


_CpuGenerator = torch.Generator


class _IsCpuGenerator(type(_CpuGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, thing: object) -> bool:
        return isinstance(thing, _CpuGenerator)


class Generator(_CpuGenerator, metaclass=_IsCpuGenerator):
    """A generator for any device, which is really a CPU generator."""

    def __new__(cls, device: object = "cpu") -> "Generator":
        return _CpuGenerator()  # type: ignore[return-value]


def _provide_generators(patches: Patches, devices: int) -> None:
    for owner in (cuda, cuda.random):
        patches.replace(
            owner,
            **dict.fromkeys(_SEEDING, nothing),
            get_rng_state=lambda device=None: torch.zeros(_RNG_STATE_BYTES, dtype=torch.uint8, device="cpu"),
            initial_seed=constant(0),
        )
    patches.set(cuda, "default_generators", (_CpuGenerator(),) * devices)
    patches.set(torch, "Generator", Generator, rebind=False)
