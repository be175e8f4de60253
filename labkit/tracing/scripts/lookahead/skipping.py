"""Skipping the passes that repeat: those whose inputs are no larger than in a pass that has run.

The script's own loop runs on, so it still loads its data, counts, evaluates and saves. Only the call of an
outermost module, its backward, the clipping and the optimizer's update are answered from memory. What the
script allocates around them is counted as ever.
"""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from labkit import torch_internals as internals
from labkit.common.patching import Patches
from labkit.torch_internals import lookahead
from labkit.tracing.device.mode import FakeDevice
from labkit.tracing.patching import Function
from labkit.tracing.scripts.lookahead.calls import (
    Example,
    History,
    Inputs,
    ModuleCalls,
    read_inputs,
    read_output,
)
from labkit.tracing.scripts.lookahead.stubs import StubGradients, stub_result

FULL_STEPS = 3  # of each optimizer, before any is skipped
EXAMPLES = 3  # of each kind of call
# A pass is run again if what has piled up around it would raise the peak by more than this share. The share
# doubles each time, so that a leak costs few passes, but never exceeds half of the card's headroom.
SLACK = 0.001
LEAST_LEAK = 1e-6  # of the card. A module that keeps more than this in each call is never skipped.


class Skipper:
    """Decides for each pass whether it must run, and accounts for those that do not."""

    def __init__(self, device: FakeDevice, on_skip: Callable[[nn.Module], None]) -> None:
        self.spans: list[list[int]] = []  # the first and last ticks of each stretch of skipped passes
        self._device = device
        self._allocator = device.memory.allocator
        self._on_skip = on_skip
        self._models = WeakIdKeyDictionary()
        self._gradients = StubGradients(device)
        self._full_steps = WeakIdKeyDictionary()  # by optimizer
        self._in_span = False
        self._step_is_full = True  # once a pass of a step has run, the rest of the step must
        self._backward_was_skipped = False  # the latest one
        self._has_created_graph = False  # whether a backward with create_graph=True has run in full
        self._is_mid_step = False  # between a backward and the optimizer's step
        self._open: list[Example] = []  # those of this step, whose peaks may still rise
        self._slack = SLACK
        # In requested bytes
        self._peak = 0
        self._projected_peak = 0  # had every pass run
        self._recent_peak = 0  # the most since the last call that ran began
        self._skipped_activations = 0  # what the skipped passes would be holding for their backward
        self._whole_gradients = 0  # what a microbatch leaves under FSDP's no_sync
        self._missing_gradients = 0  # those, while a microbatch runs after some that were skipped
        self._backward_row = 0  # the first of the latest backward
        self._hidden_groups: dict[int, list[dict]] = {}
        self._norm: Tensor | None = None  # a stub for what clipping returns

    def install(self, patches: Patches) -> None:
        patches.enter_context(register_optimizer_step_pre_hook(self._before_step))
        patches.enter_context(register_optimizer_step_post_hook(self._after_step))
        patches.wrap(nn.utils, "clip_grad_norm_", self._clip)
        for owner in (Optimizer, nn.Module):
            patches.wrap(owner, "zero_grad", self._zero_grad)
        internals.around_backward(patches, self._backward)
        patches.callback(self._release)

    def adopt(self, module: nn.Module) -> None:
        """Handle this module's calls, from the next one on."""
        if module not in self._models:
            model = self._models[module] = ModuleCalls(module)
            model.compiled_call = lookahead.divert_calls(module, partial(self._call, weakref.ref(module)))

    def _release(self) -> None:
        self._end_span()
        for module, model in self._models.items():
            lookahead.divert_calls(module, model.compiled_call)

    # Memory

    @property
    def carried_bytes(self) -> int:
        """What the skipped passes would have added to the peak."""
        return max(0, self._projected_peak - self._peak)

    def level(self) -> int:
        """The bytes that would be requested now, had every pass run."""
        gradients = self._missing_gradients
        if self._in_span:
            gradients = self._gradients.attached_bytes()
            if self._is_mid_step and self._backward_was_skipped:
                gradients = max(gradients, self._whole_gradients)
        return self._allocator.requested + self._skipped_activations + gradients

    def note_allocation(self, nbytes: int) -> None:
        requested = self._allocator.requested
        self._recent_peak = max(self._recent_peak, requested)
        self._peak = max(self._peak, requested)
        if self._missing_gradients and self._device.loop.phase == "backward":
            made = self._device.builder.category[self._backward_row :]
            if "unsharded_gradients" in made:  # this backward has begun to make them itself
                self._missing_gradients = 0
        if nbytes > SLACK * self._peak:
            self._projected_peak = max(self._projected_peak, self.level())

    def forget_peak(self) -> None:
        """An attempt that ran out of memory is no measure of what will follow."""
        self._peak = self._projected_peak = 0
        self._step_is_full = True

    def _allowed_rise(self) -> int:
        memory = self._device.memory
        slack = self._slack * self._peak
        if not memory.overran:
            slack = min(slack, (memory.capacity * memory.share - self._allocator.reserved) / 2)
        return int(max(slack, SLACK * self._peak))

    def _leaks(self, history: History) -> bool:
        """Whether the module or its hooks keep memory from call to call, which a skipped call would not."""
        builder = self._device.builder
        least = LEAST_LEAK * self._device.card.capacity
        finished = history.examples[:-1]  # the latest call's tensors are still in use
        if self._is_training(history):
            finished = [example for example in finished if example.step < self._steps_in_full() - 1]
        if not finished:
            return True
        example = finished[-1]
        if history.keeps_memory is None:
            alive = [row for rows in example.rows for row in rows if builder.is_alive(row)]
            left = sum(builder.nbytes[row] - example.results.get(row, 0) for row in alive)
            history.keeps_memory = left > least
        if history.keeps_memory or len(history.skipped) < 2:
            return history.keeps_memory

        def kept(results: dict[int, int]) -> int:
            return sum(nbytes for row, nbytes in results.items() if builder.is_alive(row))

        # If real results are kept and stubs are not, then it is not the loop that keeps them.
        history.keeps_memory = kept(example.results) > least >= kept(history.skipped[0])
        if history.keeps_memory:
            history.is_regular = False
        return history.keeps_memory

    def _steps_in_full(self) -> int:
        return max(self._full_steps.values(), default=0)

    def _results(self, result: object) -> dict[int, int]:
        with internals.no_function_modes():
            tensors = [leaf for leaf in lookahead.flatten(result)[0] if isinstance(leaf, Tensor)]
            return {row: tensor.nbytes for tensor in tensors for row in self._device.rows_of(tensor)}

    # Calls

    def _call(self, reference: weakref.ref[nn.Module], *args: object, **kwargs: object) -> object:
        module = reference()
        assert module is not None  # it is being called
        loop = self._device.loop
        model = self._models[module]
        run = partial(model.compiled_call or lookahead.undiverted(module), *args, **kwargs)
        if loop.modules or loop.phase == "backward":
            return run()
        with internals.no_function_modes():
            inputs = read_inputs((args, kwargs))
            history = model.histories[model.state(), inputs.kind] if inputs else History()
        model.takes_objects |= inputs is None
        example = self._repeated(model, history, inputs) if inputs else None
        if inputs and example and (sizes := history.result_sizes(inputs)) is not None:
            self._on_skip(module)
            result = self._skip(model, example, inputs, sizes)
            history.skipped.append(self._results(result))
            return result
        model.refresh(module)
        return self._run(run, history, inputs)

    def _repeated(self, model: ModuleCalls, history: History, inputs: Inputs) -> Example | None:
        """The example that answers for this call, if it need not run."""
        if len(history.examples) < EXAMPLES or not history.is_regular:
            return None
        if self._device.memory.has_private_pools:  # stubs would take memory outside them
            return None
        if self._is_training(history) and (self._step_is_full or not self._gradients):
            return None
        if not torch.is_grad_enabled() and model.takes_objects and history.examples[-1].output.had_cache:
            return None  # the next call may be given that cache
        if self._leaks(history) or not (covering := history.covering(inputs)):
            return None
        example = min(covering, key=lambda each: each.peak - each.before)
        peak = self.level() + example.peak - example.before
        if peak > self._peak + self._allowed_rise():
            self._slack *= 2
            return None
        self._projected_peak = max(self._projected_peak, peak)
        return example

    def _is_training(self, history: History) -> bool:
        """Whether a backward has followed such calls. Evaluation can have gradients enabled too."""
        return torch.is_grad_enabled() and any(len(example.rows) > 1 for example in history.examples[-2:])

    def _skip(self, model: ModuleCalls, example: Example, inputs: Inputs, sizes: tuple[int, ...]) -> object:
        loop = self._device.loop
        if not self._in_span:
            self.spans.append([self._device.builder.tick + 1, -1])
            self._in_span = loop.is_repeating = True
        loop.enter("forward")
        kept = example.kept if torch.is_grad_enabled() else 0
        self._skipped_activations += kept

        def on_backward() -> None:
            if loop.creates_graph and not self._has_created_graph:
                raise RuntimeError("a skipped pass has no graph to differentiate twice")
            release()
            self._backward_was_skipped = True
            self._gradients.attach(model.parameters())

        # The graph holds `on_backward`, so this also happens if the graph is dropped without a backward.
        release = weakref.finalize(on_backward, self._release_activations, kept)
        return stub_result(self._device, example.output, sizes, inputs.tensors, on_backward)

    def _release_activations(self, nbytes: int) -> None:
        self._skipped_activations -= nbytes

    def _run(self, run: Callable[[], object], history: History, inputs: Inputs | None) -> object:
        if self._in_span:
            level = self.level()
            self._end_span()
            self._gradients.give_memory()
            self._missing_gradients = max(0, level - self.level())
        self._note_peaks()
        self._step_is_full = True
        builder = self._device.builder
        first_row = len(builder.nbytes)
        self._recent_peak = self._allocator.requested
        before = self.level()
        result = run()
        with internals.no_function_modes():
            output = read_output(result)
        if inputs is None or output is None:
            history.is_regular = False
            return result
        results = self._results(result)
        kept = max(0, self.level() - before - sum(results.values()))
        peak = self._recent_peak + self.level() - self._allocator.requested
        example = Example(
            inputs.sizes, inputs.measures, output, results, self._steps_in_full(), before, kept, peak
        )
        example.rows.append(range(first_row, len(builder.nbytes)))
        history.add(example)
        if torch.is_grad_enabled():
            self._open.append(example)
        return result

    def _note_peaks(self) -> None:
        for example in self._open:
            example.peak = max(example.peak, self._recent_peak)

    def _end_span(self) -> None:
        if self._in_span:
            self.spans[-1][1] = self._device.builder.tick
            self._in_span = self._device.loop.is_repeating = False

    # Backward, clipping and the optimizer

    def _backward(self, run: Function, *args: object, **kwargs: object) -> object:
        rows = self._device.builder.nbytes
        first_row = self._backward_row = len(rows)
        self._backward_was_skipped = False
        try:
            return run(*args, **kwargs)
        finally:
            self._is_mid_step = True
            self._missing_gradients = 0
            if not self._in_span:
                _, _, creates_graph = internals.backward_request(args)
                self._has_created_graph |= creates_graph
                whole = self._device.memory.bytes_in("unsharded_gradients")
                self._whole_gradients = max(self._whole_gradients, whole)
            for example in self._open:
                if len(example.rows) == 1:
                    example.rows.append(range(first_row, len(rows)))

    def _zero_grad(self, zero_grad: Function, *args: object, **kwargs: object) -> None:
        """Reading each `.grad` through the fake GPU's function mode would take a third of a skipped step."""
        with internals.no_function_modes() if self._in_span else nullcontext():
            zero_grad(*args, **kwargs)

    def _clip(self, clip: Callable[..., Tensor], *args: object, **kwargs: object) -> Tensor:
        if self._step_is_skipped() and self._norm is not None:
            return self._norm.clone()
        norm = clip(*args, **kwargs)
        with self._device.in_registers():
            self._norm = norm.detach().clone()
        return norm

    def _step_is_skipped(self) -> bool:
        return self._in_span and self._backward_was_skipped

    def _before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        """Lightning's forward and backward are in the step's closure, so decide only once that has run."""
        if torch.compiler.is_compiling() or self._device.loop.phase == "backward":
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._before_update(optimizer)
            return None

        def then_decide() -> object:
            self._show_parameters(optimizer)
            loss = closure()
            self._before_update(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], then_decide, *args[2:]), kwargs
        return args, kwargs | {"closure": then_decide}

    def _before_update(self, optimizer: Optimizer) -> None:
        """To skip an update, hide the optimizer's parameters from it."""
        if self._step_is_skipped() and self._full_steps.get(optimizer, 0) >= FULL_STEPS:
            self._hidden_groups[id(optimizer)] = optimizer.param_groups
            optimizer.param_groups = [group | {"params": []} for group in optimizer.param_groups]
            return
        self._end_span()
        self._gradients.give_memory()
        self._full_steps[optimizer] = self._full_steps.get(optimizer, 0) + 1
        if self._full_steps[optimizer] >= FULL_STEPS:
            self._gradients.prepare(p for group in optimizer.param_groups for p in group["params"])

    def _show_parameters(self, optimizer: Optimizer) -> None:
        if (groups := self._hidden_groups.pop(id(optimizer), None)) is not None:
            optimizer.param_groups = groups

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling() or self._device.loop.phase == "backward":
            return
        self._show_parameters(optimizer)
        self._note_peaks()
        self._open.clear()
        self._step_is_full = self._is_mid_step = False
