"""Putting the fake GPU together, and `labkit.fake_cuda`, which runs ordinary CUDA code on it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from labkit.allocator import parse_conf
from labkit.common import fields
from labkit.common.patching import Patches
from labkit.errors import InputError
from labkit.hardware import GPUS, Gpu, read_gpu
from labkit.measure.callers import failing_line
from labkit.measure.profile import RunHandle
from labkit.recipe import MAX_GPUS
from labkit.torch_internals import devices, fake
from labkit.tracing.cuda.api import provide_cuda
from labkit.tracing.cuda.arguments import DeviceArguments
from labkit.tracing.cuda.autocast import provide_autocast
from labkit.tracing.cuda.compiling import provide_compiler
from labkit.tracing.cuda.distributed import run_as_one_rank
from labkit.tracing.cuda.graphs import provide_graphs
from labkit.tracing.cuda.kernel_choice import choose_kernels
from labkit.tracing.cuda.moving import Moves
from labkit.tracing.cuda.streams import provide_streams
from labkit.tracing.cuda.tensors import patch_tensors
from labkit.tracing.device import outcome
from labkit.tracing.device.mode import FakeDevice, is_tracing
from labkit.tracing.isolation.in_process import protect
from labkit.tracing.isolation.objects import restoring
from labkit.tracing.libraries import (
    accelerate,
    bitsandbytes,
    checkpoints,
    deepspeed,
    flash_attn,
    huggingface_hub,
    missing,
    pytorch,
    safetensors,
    trackers,
    transformers,
    triton,
)
from labkit.tracing.notes import StopTrace
from labkit.verdict import decide

_LIBRARIES = (pytorch, bitsandbytes, accelerate)
_LIBRARIES_OF_USER_CODE = (
    trackers,
    checkpoints,
    safetensors,
    huggingface_hub,
    transformers,
    deepspeed,
    triton,
    flash_attn,
    missing,
)


@contextmanager
def fake_gpu(card: Gpu, conf: str, gpus: int, rank: int) -> Iterator[tuple[FakeDevice, Patches]]:
    """Set up the fake GPU for any kind of trace. All patches are undone when the block ends."""
    if is_tracing():
        raise InputError("This code is already running on the fake GPU, and traces cannot be nested.")
    fake.import_before_patching()
    gpu = FakeDevice(card, conf, gpus, rank)
    gpus_in_host = min(gpus, card.node)
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), gpu.recording() as patches:
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        fake.inference_as_no_grad(patches)
        patches.enter_context(torch.enable_grad())
        patches.enter_context(fake.dispatching_like_cuda())
        devices.keep_default_device(patches)
        devices.translate_devices(patches, gpu)
        provide_cuda(patches, gpu, gpus_in_host)
        provide_streams(patches, gpu)
        run_as_one_rank(patches, gpu, gpus_in_host)
        patch_tensors(patches, gpu)
        Moves().install(patches)
        choose_kernels(patches, gpu)
        provide_autocast(patches)
        provide_compiler(patches, gpu, provide_graphs(patches, gpu))
        for library in _LIBRARIES:
            library.adapt(patches, gpu.notes)
        yield gpu, patches


def prepare_for_user_code(patches: Patches, gpu: FakeDevice, default_to_gpu: bool = False) -> None:
    """Add the patches that only users' code needs. The caller adds its own, and then calls `rebind`."""
    for library in _LIBRARIES_OF_USER_CODE:
        library.adapt(patches, gpu.notes)
    deepspeed.follow_engine(patches, gpu)
    DeviceArguments(gpu, default_to_gpu).install(patches)


@contextmanager
def gpu_for_user_code(gpu: str, gpus: int, rank: int, allocator: str) -> Iterator[tuple[FakeDevice, Patches]]:
    """The fake GPU of a script or a notebook, which can run out of memory."""
    card = GPUS[read_gpu("gpu", gpu)]
    gpus = fields.whole("gpus", gpus, 1, MAX_GPUS)
    rank = fields.whole("rank", rank, 0, gpus - 1)
    parse_conf(allocator)
    with fake_gpu(card, allocator, gpus, rank) as (device, patches):
        device.memory.reads_environment = not allocator
        prepare_for_user_code(patches, device)
        device.idle_optimizers.watch(patches)
        yield device, patches


@contextmanager
def _reporting_to(run: RunHandle, device: FakeDevice) -> Iterator[None]:
    """Give `run` the timeline and its verdict, however the block ends."""
    raised = False
    reason = "the code did not get to its end"
    try:
        yield
        reason = ""
    except StopTrace as stop:
        device.notes.say(stop.warning)
        raise
    except torch.OutOfMemoryError as error:
        device.notes.say(f"{failing_line(error)} raised: {error} The run needs more than is shown.")
        raised = bool(device.memory.failures)
        raise
    finally:
        timeline = outcome.timeline_of_user_code(device, "your code", raised)
        reason = reason or outcome.too_little_seen(device, timeline, is_block=True)
        run.finish(decide(timeline, outcome.conditions_of_trace(device, timeline, raised, reason)))


@contextmanager
def fake_cuda(
    gpu: str = "h100-80gb", gpus: int = 1, rank: int = 0, allocator: str = ""
) -> Iterator[RunHandle]:
    """Run the CUDA code in the `with` block on a fake GPU, as one rank of `gpus`.

    Tensors on the GPU have shapes and no data, so any size runs. `torch.cuda` answers as that card would,
    and raises `torch.OutOfMemoryError` past its capacity. The code itself really runs: it is not sandboxed.

    A card with no bf16 runs it, as torch does by emulation, but has no fused attention for it.
    `nn.TransformerEncoderLayer` never takes its fused path, and `inference_mode` runs as `no_grad`.
    """
    run = RunHandle()
    try:
        with restoring() as snapshot, gpu_for_user_code(gpu, gpus, rank, allocator) as (device, patches):
            patches.enter_context(_reporting_to(run, device))
            protect(patches, device, snapshot)
            yield run
    except StopTrace as stop:
        raise InputError(
            f"The trace stopped: {stop} `run.timeline` has what was traced until then."
        ) from None
