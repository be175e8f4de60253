"""What a run on the fake GPU came to, in the terms that `verdict.decide` asks for."""

import dataclasses

import torch

from labkit.timeline import Info, Timeline
from labkit.tracing.device.mode import FakeDevice
from labkit.verdict import Conditions


def timeline_of(device: FakeDevice) -> Timeline:
    """All that has been recorded, with its warnings and with no verdict yet."""
    timeline = device.timeline_so_far()
    info: Info = {
        "allocator": device.memory.conf,
        "parameters": device.loop.parameters(),
        "torch": str(torch.__version__),
    }
    return dataclasses.replace(timeline, warnings=device.notes.warnings(), info=info)


def timeline_of_user_code(device: FakeDevice, name: str, raised: bool = False) -> Timeline:
    """`raised` says that an out-of-memory error reached the top of the traced code."""
    timeline = timeline_of(device)
    warnings = []
    if not len(timeline):
        warnings.append('Nothing was put on the GPU. Move the model there, with .cuda() or .to("cuda").')
    uncaught = 1 if raised or device.memory.overran else 0
    if len(timeline.failures) > uncaught:
        warnings.append("The code ran out of memory, and caught the error.")
    return dataclasses.replace(
        timeline,
        label=f"{name} on {device.gpus} x {device.card.name}"
        + (f", rank {device.rank}" if device.rank else ""),
        warnings=(*warnings, *timeline.warnings),
        info={**timeline.info, "rank": device.rank},
    )


def conditions_of_trace(
    device: FakeDevice, timeline: Timeline, raised: bool = False, unknown_because: str = ""
) -> Conditions:
    memory = device.memory
    since = None if raised or memory.overran else _recovered_at(device, timeline)
    ran_out = since is None
    return Conditions(
        device.card,
        device.gpus,
        allowance=device.card.capacity - memory.capacity,
        fraction=memory.fraction_of_card,
        retries=memory.allocator.retries - (0 if ran_out else memory.retries_at_failure),
        since=since or 0,
        host_bytes=memory.host.peak,
        host_bytes_at_peak=memory.peak_together - (timeline.peak_reserved_bytes or 0),
        ran_out=ran_out,
        stopped_there=ran_out and not memory.overran,
        unknown_because=unknown_because,
        missing_kernels=device.notes.missing_kernels,
    )


def too_little_seen(device: FakeDevice, timeline: Timeline, is_block: bool = False) -> str:
    """Why a user's code cannot be said to fit yet, or an empty string."""
    # A block may be there to try one update. In a script, updates alone are weights being loaded.
    if not (timeline.phases or device.has_computed or (is_block and device.has_updated)):
        return "the GPU did no work"
    if line := device.idle_optimizers.first_line():
        return f"the optimizer that is made at {line} has not stepped"
    return ""


def _recovered_at(device: FakeDevice, timeline: Timeline) -> int | None:
    """The tick from which the code worked again after its last failure: 0 if it had none, None if never."""
    if not timeline.failures:
        return 0
    later = [phase for phase in timeline.phases if phase.start > timeline.failures[-1].tick]
    trains = device.idle_optimizers.first_line() or any(phase.name == "backward" for phase in timeline.phases)
    if trains and not any(phase.name == "backward" for phase in later):
        return None
    return later[0].start if later else None
