"""Running a training script, unchanged, on the fake GPU.

This alone protects no files: `process.trace_script` does.
"""

import dataclasses
import os
import runpy
import subprocess
import sys
from collections.abc import Callable
from importlib import import_module
from traceback import TracebackException
from typing import NamedTuple

import torch

import labkit
from labkit.common import fields
from labkit.common.patching import Patches
from labkit.errors import InputError
from labkit.measure.callers import failing_line
from labkit.timeline import Timeline
from labkit.torch_internals import fake
from labkit.tracing.cuda.distributed import torchrun_variables
from labkit.tracing.cuda.objects import NeedsRank, ObjectCollectives
from labkit.tracing.device import outcome
from labkit.tracing.device.mode import FakeDevice
from labkit.tracing.gpu import gpu_for_user_code
from labkit.tracing.notes import StopTrace
from labkit.tracing.patching import nothing
from labkit.tracing.scripts.catching import might_be_caught
from labkit.tracing.scripts.job import ScriptJob, ScriptResult
from labkit.tracing.scripts.launching.children import STARTUP, watch_children
from labkit.tracing.scripts.launching.commands import LAUNCHER_MODULES
from labkit.tracing.scripts.launching.following import follow, forget_user_modules
from labkit.tracing.scripts.launching.launch import Launch, NeedsGpus
from labkit.tracing.scripts.launching.launchers import stop_launchers
from labkit.tracing.scripts.lookahead.condensing import condense
from labkit.tracing.scripts.lookahead.control import LookAhead, SeenEnough
from labkit.verdict import decide

SHOWN_CHARACTERS = 400  # of an error's message
MOST_LAUNCHES = 8  # in a chain, as from a shell script to accelerate and on to the script that trains
_OUR_FRAMES = (os.path.join(os.path.dirname(labkit.__file__), ""), "<frozen runpy>", runpy.__file__)


class _Ending(NamedTuple):
    """How the script came to stop. With nothing set, the trace had seen enough."""

    finished: bool = False
    out_of_memory: bool = False
    error: str = ""
    traceback: str = ""
    unknown_because: str = ""
    stop: StopTrace | None = None


def run_script(job: ScriptJob, report: Callable[[str], object] = nothing) -> ScriptResult:
    """Run a program in this process, as far as the job asks. If it launches another, run that in its place.

    `report` is told how far it has got.
    """
    modules = set(sys.modules)
    remarks = []
    with Patches() as patches:
        for _ in range(MOST_LAUNCHES):
            result, launch = _run_program(job, report)
            if launch is None:
                break
            if launch.ranks and job.gpus not in (None, launch.ranks):
                remarks.append(f"--gpus {job.gpus} took the place of the launcher's {launch.ranks}.")
            if job.script not in LAUNCHER_MODULES:
                remarks.append(
                    f"{os.path.basename(job.script)} was followed to the first training that it starts. "
                    "What it would do after that was not traced."
                )
            forget_user_modules(kept=modules)
            job = follow(launch, job, patches)
        else:
            raise InputError(f"{job.script} keeps starting other programs, and none of them trains.")
    if not result.needs_gpus:
        fields.whole("rank", job.rank, 0, result.gpus - 1)
    return result.with_warnings(last=remarks)


def _run_program(job: ScriptJob, report: Callable[[str], object]) -> tuple[ScriptResult, Launch | None]:
    gpus = job.gpus or 1
    rank = job.rank if job.gpus else 0  # until the launcher has said how many there are
    with Patches() as process:
        _enter_program(job, process)
        with gpu_for_user_code(job.gpu, gpus, rank, job.allocator) as (device, gpu_patches):
            if job.is_launched:
                gpu_patches.environment(**torchrun_variables(gpus, rank, job.local_ranks))
            objects = ObjectCollectives(device.notes, job.received)
            objects.install(gpu_patches)
            stop_launchers(gpu_patches, job.gpus, rank)
            gpu_patches.rebind()
            with Patches() as patches:
                look = LookAhead(device, job, report)
                look.install(patches)
                device.memory.goes_on = lambda: _goes_on(job, device, look)
                device.notes.say("This ran your code on this machine. Only the GPU was fake.")
                ending = _execute(job, device, look)
            timeline = outcome.timeline_of_user_code(device, os.path.basename(job.script))
    result = _result(device, look, ending, condense(timeline, look.skipper.spans))
    # A program that has trained is not replaced by one that it starts afterwards, say to evaluate.
    launch = ending.stop if isinstance(ending.stop, Launch) and not look.counts.steps else None
    return result._replace(sent=objects.sent), launch


def _enter_program(job: ScriptJob, patches: Patches) -> None:
    """Give this process the variables, arguments and module path that the program would start with."""
    patches.environment(**job.environment)
    folder = os.path.dirname(os.path.realpath(job.script)) if job.kind == "file" else os.getcwd()
    added = job.environment.get("PYTHONPATH", "").split(os.pathsep)
    path = [os.path.abspath(each) for each in added if each not in ("", STARTUP)]
    patches.set(sys, "argv", [job.script, *job.arguments])
    patches.set(sys, "path", [folder, *path, *sys.path])
    for package in set(job.without) - sys.modules.keys():
        sys.modules[package] = None  # type: ignore[assignment]  # which makes an import fail
        patches.callback(sys.modules.pop, package, None)
    watch_children(patches)


def _goes_on(job: ScriptJob, device: FakeDevice, look: LookAhead) -> bool:
    """Whether to go on past a request that has just failed, so as to find what the script really needs."""
    if job.goes_on_at is None:
        goes_on = not might_be_caught(outermost=_execute.__code__)
    else:
        goes_on = len(device.memory.failures) >= job.goes_on_at
    if not goes_on:
        look.skipper.forget_peak()
    return goes_on


def _execute(job: ScriptJob, device: FakeDevice, look: LookAhead) -> _Ending:
    try:
        if job.kind == "executable":
            sys.exit(subprocess.call([job.script, *job.arguments]))
        elif job.kind == "file":
            runpy.run_path(job.script, run_name="__main__")
        elif job.script in LAUNCHER_MODULES:
            import_module(job.script).main()  # a copy that ran as `__main__` would have no patches
        else:
            runpy.run_module(job.script, run_name="__main__", alter_sys=True)
    except SeenEnough:
        return _Ending()
    except StopTrace as stop:
        device.notes.say(stop.warning)
        return _Ending(unknown_because="the trace stopped early", stop=stop)
    except torch.OutOfMemoryError as failure:
        device.notes.say(f"{failing_line(failure)} raised: {failure}")
        return _Ending(out_of_memory=bool(device.memory.failures), unknown_because="the script failed")
    except (Exception, SystemExit) as failure:
        if isinstance(failure, StopIteration) and look.early_stopping.has_cut:
            return _Ending()  # it did not expect its epoch to end so soon
        if not (isinstance(failure, SystemExit) and failure.code in (0, None)):
            error = _explain(failure, job)
            device.notes.say(error)
            return _Ending(
                error=error, traceback=_own_traceback(failure), unknown_because="the script failed"
            )
    return _Ending(finished=True)


def _result(device: FakeDevice, look: LookAhead, ending: _Ending, timeline: Timeline) -> ScriptResult:
    reason = ending.unknown_because or outcome.too_little_seen(device, timeline)
    conditions = outcome.conditions_of_trace(device, timeline, ending.out_of_memory, reason)
    timeline = dataclasses.replace(timeline, info={**timeline.info, "steps": look.counts.steps})
    fatal = None
    if conditions.stopped_there and (ending.out_of_memory or ending.error):
        fatal = len(timeline.failures)
    elif conditions.stopped_there and not look.counts.steps:
        fatal = 1  # it passed over every batch
    timeline = decide(timeline, look.conditions(conditions, ending.finished))
    return ScriptResult(
        timeline,
        ending.error,
        has_skipped=bool(look.skipper.spans),
        fatal_failure=fatal,
        traceback=ending.traceback,
        stopped=ending.stop.warning if ending.stop else "",
        gpus=device.gpus,
        needs_gpus=ending.stop.gpus if isinstance(ending.stop, NeedsGpus) else None,
        needs_rank=ending.stop.sender if isinstance(ending.stop, NeedsRank) else None,
    )


def _own_traceback(failure: BaseException) -> str:
    """What Python would print in a real run, which has none of our frames."""
    if isinstance(failure, SystemExit):
        return ""
    whole = TracebackException.from_exception(failure)
    part: TracebackException | None = whole
    while part is not None:
        part.stack[:] = [frame for frame in part.stack if not frame.filename.startswith(_OUR_FRAMES)]
        part = part.__cause__ or part.__context__
    return "".join(whole.format())


def _explain(failure: BaseException, job: ScriptJob) -> str:
    message = " ".join(str(failure).split())[:SHOWN_CHARACTERS]
    text = f"The script failed at {failing_line(failure)}, with {type(failure).__name__}: {message}"
    if job.gpus in (None, 1) and any(name in message for name in ("RANK", "WORLD_SIZE")):
        return f"{text}. It expects torchrun, so pass --gpus with the number of ranks."
    if str(fake.HOST) in message:
        return f"{text}. It seems to train on the CPU, where large weights are fake too. Use the GPU."
    if isinstance(failure, SystemExit) and (job.kind == "executable" or job.script in LAUNCHER_MODULES):
        return f"{job.script} exited with {message}, before any training began. Look at its output."
    if isinstance(failure, SystemExit):
        return f"The script exited with {message}, at {failing_line(failure)}. Its own arguments go after --."
    return text
