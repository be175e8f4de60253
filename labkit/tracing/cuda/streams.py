"""CUDA's streams and events. Only the current stream, and what the CPU has waited for, affect memory."""

from contextlib import AbstractContextManager, nullcontext
from typing import Self

import torch

from labkit.common.patching import Patches
from labkit.tracing.device.mode import FakeDevice
from labkit.tracing.notes import Caveat
from labkit.tracing.patching import constant, nothing


class _Waitable:
    def synchronize(self) -> None: ...

    def query(self) -> bool:
        """Code that polls has waited by the time that it goes on."""
        self.synchronize()
        return True


def provide_streams(patches: Patches, gpu: FakeDevice) -> None:
    memory = gpu.memory

    class Event(_Waitable):
        launches = 0
        __init__ = wait = nothing

        def record(self, stream: object = None) -> None:
            self.launches = memory.launches

        def synchronize(self) -> None:
            memory.synchronize(self.launches)

        def elapsed_time(self, end: object) -> float:
            gpu.notes.add(Caveat.READ)
            return 1.0

    class Stream(_Waitable):
        # Waits between streams order the GPU's work, and change nothing that the allocator can see.
        wait_event = wait_stream = nothing

        def __init__(self, device: object = None, priority: int = 0, **kwargs: object) -> None:
            self.stream_id = self.cuda_stream = len(streams)
            self.device = torch.device("cuda", gpu.index)
            self.device_index = gpu.index
            self.priority = priority
            self._outer: list[int] = []
            streams.append(self)

        def is_capturing(self) -> bool:
            return memory.allocator.is_capturing

        def record_event(self, event: Event | None = None) -> Event:
            event = event or Event()
            event.record(self)
            return event

        def synchronize(self) -> None:
            memory.synchronize()

        def __enter__(self) -> Self:
            self._outer.append(memory.stream)
            set_stream(self)
            return self

        def __exit__(self, *error: object) -> None:
            memory.stream = self._outer.pop()

    streams: list[Stream] = []

    def set_stream(stream: Stream) -> None:
        memory.stream = stream.stream_id

    def using(stream: Stream | None) -> AbstractContextManager:
        return stream or nullcontext()

    patches.set(torch.cuda, "Stream", Stream)
    patches.set(torch.cuda, "Event", Event)
    patches.replace(torch.cuda, stream=using, default_stream=constant(Stream()))
    patches.replace(
        torch.cuda.StreamContext,
        __init__=lambda context, stream: setattr(context, "inner", using(stream)),
        __enter__=lambda context: context.inner.__enter__(),
        __exit__=lambda context, *error: context.inner.__exit__(*error),
    )
    for owner in (torch.cuda, torch.accelerator):
        patches.replace(
            owner,
            current_stream=lambda device=None: streams[memory.stream],
            set_stream=set_stream,
            synchronize=lambda device=None: memory.synchronize(),
        )
