"""Deciding how far into a script a trace goes, and saying what it saw."""

import dataclasses
import gc
import sys
import time
import traceback
from collections.abc import Callable
from types import FrameType

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from labkit import torch_internals as internals
from labkit.common.patching import Patches
from labkit.measure.callers import role
from labkit.tracing.device.mode import FakeDevice
from labkit.tracing.libraries import deepspeed
from labkit.tracing.notes import StopTrace
from labkit.tracing.patching import Function
from labkit.tracing.scripts.job import ScriptJob
from labkit.tracing.scripts.lookahead.counts import LoopCounts
from labkit.tracing.scripts.lookahead.early_stopping import EarlyStopping
from labkit.tracing.scripts.lookahead.skipping import FULL_STEPS, Skipper
from labkit.verdict import Conditions

# As shares of the time limit
STOP_EARLY_AT = 0.75
AFTER_RUNNING_OUT = 0.25  # the verdict is known by then, and only the true peak is still wanted

SECONDS_FOR_FIRST_STEPS = 300  # so that a script whose optimizer never steps still ends


class SeenEnough(StopTrace):
    """The trace ends here, though the script would go on."""


class LookAhead:
    """Follows a script's loop, and raises `SeenEnough` at the last step or when the time is up."""

    def __init__(self, device: FakeDevice, job: ScriptJob, report: Callable[[str], object]) -> None:
        self.counts = LoopCounts()
        self.skipper = Skipper(device, self._note_pass)
        self.early_stopping = EarlyStopping(lambda: self.counts.is_training)
        self._device = device
        self._job = job
        self._report = report
        self._skips = job.steps == "auto" and job.skips
        self._has_stopped = False
        # Readings of `_clock`
        self._first_pass: float | None = None
        self._warm: float | None = None  # when the first steps were done
        self._ran_out: float | None = None

    def install(self, patches: Patches) -> None:
        patches.enter_context(register_module_forward_pre_hook(self._before_module))
        internals.around_backward(patches, self._backward)
        patches.callback(sys.settrace, sys.gettrace())
        self._device.loop.on_step = self._note_step
        self._device.memory.on_replay = self._check_time
        self._device.notes.on_save = self.counts.note_save
        if self._job.steps == "auto":
            self.early_stopping.install(patches)
        if self._skips:
            self.skipper.install(patches)
            self._device.memory.on_allocation = self.skipper.note_allocation

    def conditions(self, conditions: Conditions, ended: bool) -> Conditions:
        """`conditions`, with what was and was not seen. `ended` says that the script came to its end."""
        whole = ended and not self.early_stopping.has_cut
        return dataclasses.replace(
            conditions,
            seen=self.counts.seen(whole),
            unseen="" if conditions.unknown_because or conditions.ran_out else self._unseen(),
            carried_bytes=self.skipper.carried_bytes,
            growth_bytes=0 if whole else self.counts.growth(),
        )

    def _unseen(self) -> str:
        if self._job.steps != "auto":
            return "It stopped there, and says nothing of what comes later: use --steps auto for that."
        how = "cut its training short" if self.early_stopping.has_cut else "stopped there"
        return (
            f"It {how} at the time limit, so it says nothing of later steps or of longer batches in them. "
            "To go further, raise --time-limit."
        )

    def _before_module(self, module: nn.Module, args: object) -> None:
        loop = self._device.loop
        if torch.compiler.is_compiling() or len(loop.modules) != 1 or loop.phase == "backward":
            return
        if next(module.parameters(), None) is not None:  # a loss or a transform is no model
            self._note_pass(module)
            if self._skips and not deepspeed.is_engine(module):
                self.skipper.adopt(module)

    def _note_pass(self, module: nn.Module) -> None:
        self._check_time()
        self.counts.note_pass(module)

    def _backward(self, run: Function, *args: object, **kwargs: object) -> object:
        if self._device.loop.phase != "backward":
            self._check_time()
            self.counts.note_backward()
        return run(*args, **kwargs)

    def _note_step(self, optimizer: Optimizer) -> None:
        self.counts.note_step(optimizer, self.skipper.level())
        if isinstance(self._job.steps, int) and self.counts.steps >= self._job.steps:
            self._stop()

    def _check_time(self) -> None:
        counts = self.counts
        limit = self._job.time_limit
        now = _clock()
        self._report(f"step {counts.steps + 1:,}, pass {counts.passes + 1:,}")
        if self._job.steps != "auto":
            return
        if self._first_pass is None:
            self._first_pass = now
        trains = counts.batches or self._device.idle_optimizers.first_line()
        if trains and counts.steps < FULL_STEPS:
            self._warm = None
            if now - self._first_pass > max(SECONDS_FOR_FIRST_STEPS, limit):
                self._stop()
            return
        if self._warm is None:
            self._warm = now
        if self._ran_out is None and self._device.memory.overran:
            self._ran_out = now
        if now - self._warm > limit or now - (self._ran_out or now) > AFTER_RUNNING_OUT * limit:
            self._stop()
        if now - self._warm > STOP_EARLY_AT * limit:
            self.early_stopping.begin()

    def _stop(self) -> None:
        if self._has_stopped:
            _raise_in_handlers()
        else:
            gc.collect()  # which shows what only reference cycles hold, while the script's names still stand
        self._has_stopped = True
        raise SeenEnough


def _raise_in_handlers() -> None:
    """A bare `except:` has swallowed the end of the trace, so raise it again from inside the handler."""

    def raise_again(frame: FrameType, event: str, argument: object) -> Function:
        if event == "line":
            raise SeenEnough  # upon which Python turns tracing off
        return raise_again

    for frame, _ in traceback.walk_stack(sys._getframe()):
        if role(frame.f_code.co_filename) == "user":
            frame.f_trace = raise_again
    sys.settrace(lambda *_: None)


def _clock() -> float:
    """Seconds, in which waiting counts for half, so that a busy machine sees nearly as much."""
    return time.process_time() / 2 + time.monotonic() / 2
