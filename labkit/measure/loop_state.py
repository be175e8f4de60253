"""Following a training loop through torch's hooks: its phase, its running module, and what it keeps."""

import math
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from types import CodeType
from typing import TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from labkit import torch_internals as internals
from labkit.common.patching import Patches
from labkit.errors import InputError
from labkit.measure.clues import Roots

# A tensor, its category, and the module that it belongs to.
Holding = tuple[Tensor, str, str]
_CONTAINERS = (list, tuple, dict)
_CACHE_NAME = re.compile(r"(?i)kv_?cache|(\b|_)(k|v|key|value)_cache|cache_[kv]\b")
_RECORDING = threading.RLock()  # torch's hooks and our patches belong to the whole process
_FEWEST_WEIGHTS = 3  # in a model. An optimised input, a linear probe or one frozen layer has fewer.
_BACKBONE_RATIO = 20  # a frozen model over this many times the size of the trained one is its backbone

T = TypeVar("T")


def tensors_in(value: object) -> Iterator[Tensor]:
    """The tensors in nested lists, tuples and dictionaries."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, Tensor):  # a shortcut, since this runs twice for every operation
                yield item
            elif isinstance(item, _CONTAINERS):
                yield from tensors_in(item)


def claim_process(patches: Patches) -> None:
    """Refuse to record while another thread does."""
    if not _RECORDING.acquire(blocking=False):
        raise InputError(
            "Another thread is already recording a profile or a trace, and torch's hooks are shared by the "
            "whole process. Record one after the other, or use separate processes."
        )
    patches.callback(_RECORDING.release)


class LoopState:
    """The current phase and module, and the models and optimizers seen so far, which it holds weakly."""

    def __init__(
        self,
        on_phase: Callable[[str | None], None],
        on_holdings: Callable[[Iterator[Holding]], None] = lambda holdings: None,
    ) -> None:
        self.phase: str | None = None
        self.modules: list[str] = []  # the forward calls in progress, outermost first
        self.step_failed = False  # whether the optimizer phase that is ending was cut short by an exception
        self.is_repeating = False  # whether a look-ahead is skipping steps, in which nothing new is held
        self.on_call: Callable[[], None] = lambda: None  # when an outermost module is called
        self.on_step: Callable[[Optimizer], None] = lambda optimizer: None  # when a step has ended
        self.on_backward: Callable[[Roots, bool], None] = lambda roots, retains: None  # just before each pass
        self.creates_graph = False  # whether the running backward pass has create_graph=True
        self.leaves: set[int] = set()  # the ids of the tensors whose `.grad` a backward pass has filled
        self.on_new_optimizer: Callable[[], object] = lambda: None
        self.on_pass: Callable[[], None] = lambda: None  # when a forward phase starts, or starts over
        # The ids of this pass's outermost modules, and whether a second call to each begins a new pass.
        self._called: dict[int, bool] = {}
        self._on_phase = on_phase
        self._on_holdings = on_holdings
        self._names = WeakIdKeyDictionary()  # of modules
        self._models = WeakIdKeyDictionary()  # with the prefixes of their modules' names
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        self._parameters = 0  # as last counted
        self._steps = 0  # optimizer steps in progress; one optimizer may call another
        self._step_code: CodeType | None = None  # of the function in which torch wraps every `step`

    def enter(self, phase: str | None) -> None:
        if phase != self.phase:
            self._on_phase(phase)
            self.phase = phase
            self._called.clear()

    # Models and optimizers

    def adopt(self, target: nn.Module | Optimizer) -> None:
        """Start to follow a model or an optimizer."""
        if isinstance(target, Optimizer):
            if target not in self._optimizers:
                self.on_new_optimizer()
            self._optimizers.add(target)
            self.parameters()
            self._on_holdings(self.holdings())
            return
        prefix = type(target).__name__ if self._models else ""
        self._models[target] = prefix
        for name, module in internals.named_modules(target, prefix):
            self._names.setdefault(module, name or type(module).__name__)
        self._on_holdings(_named_caches(target))
        self._on_holdings(_model_holdings(target, prefix))
        if not prefix:
            self.parameters()

    def holdings(self) -> Iterator[Holding]:
        """Every parameter, buffer, gradient and piece of optimizer state that exists now."""
        owners: dict[int, str] = {}
        for model, prefix in list(self._models.items()):
            for tensor, category, owner in _model_holdings(model, prefix):
                owners[id(tensor)] = owner
                yield tensor, category, owner
        for optimizer in list(self._optimizers):
            for parameter in parameters_of(optimizer):
                if id(parameter) not in owners:
                    yield from _parameter_holdings(parameter, "")
            for key, state in optimizer.state.items():
                for tensor in tensors_in(state):
                    yield tensor, "optimizer_state", owners.get(id(key), "")

    def parameters(self) -> int:
        """The number of parameters in all the models, counting a shared tensor once.

        A script's models are freed when it ends, and then the last count stands.
        """
        found = {id(tensor): tensor for tensor, _, _ in self.holdings() if isinstance(tensor, nn.Parameter)}
        units = map(internals.flat_parameter, list(self._names))
        found |= {id(flat): flat for flat in units if flat is not None}
        self._parameters = sum(map(_weight_count, found.values())) or self._parameters
        return self._parameters

    def checkpointing_clue(self) -> str:
        """A clue if some module has a flag such as `gradient_checkpointing` set, or else an empty string."""
        modes = {
            module.training
            for module in list(self._names)
            for name in filter(_is_checkpointing_flag, vars(module))
            if vars(module)[name] is True
        }
        if not modes:
            return ""
        return "checkpoint_set" if True in modes else "checkpoint_in_eval"

    def _trained(self) -> set[int]:
        """The ids of the parameters that the optimizers hold."""
        return {
            id(parameter) for optimizer in list(self._optimizers) for parameter in parameters_of(optimizer)
        }

    def stray_gradients(self) -> list[Tensor]:
        """The gradients of the models' parameters that no optimizer holds."""
        weights = {id(weight): weight for model in list(self._models) for weight in _weights_of(model)}
        trained = self._trained()
        if trained - weights.keys() - self.leaves:
            return []  # the optimizer may hold master copies, to which the gradients are handed on
        stray = [weight for key, weight in weights.items() if key not in trained and weight.is_leaf]
        return [weight.grad for weight in stray if weight.grad is not None]

    def frozen_gradients(self) -> list[Tensor]:
        """FSDP1's flat gradients that are mostly for frozen weights."""
        return list(tensors_in(list(map(internals.mostly_frozen_gradients, list(self._names)))))

    def second_models(self) -> list[list[Tensor]]:
        """The weights of each untrained model beside a trained one of similar size, such as a teacher."""
        if len(self._models) < 2:
            return []
        trained = self._trained()
        trained_weights: dict[int, Tensor] = {}
        untrained = []
        for weights in map(_weights_of, list(self._models)):
            if not trained.isdisjoint(map(id, weights)):
                trained_weights |= {id(weight): weight for weight in weights}
            elif len(weights) >= _FEWEST_WEIGHTS:
                untrained.append(weights)
        if len(trained_weights) < _FEWEST_WEIGHTS:
            return []
        most = _BACKBONE_RATIO * sum(weight.numel() for weight in trained_weights.values())
        return [weights for weights in untrained if sum(weight.numel() for weight in weights) <= most]

    # The hooks

    def watch(self, patches: Patches) -> None:
        """Install the hooks, until `patches` ends."""
        claim_process(patches)
        patches.enter_context(register_module_forward_pre_hook(self._before_module))
        patches.enter_context(register_module_forward_hook(self._after_module, always_call=True))
        patches.enter_context(register_optimizer_step_pre_hook(self._before_step))
        patches.enter_context(register_optimizer_step_post_hook(self._after_step))
        internals.around_backward(patches, self._backward)

    def _drop_failed_steps(self, starting: int = 0) -> None:
        """No hook runs after a step that raises an exception, so recount the steps on the call stack."""
        if self._steps:
            frames = traceback.walk_stack(sys._getframe())
            self._steps = sum(frame.f_code is self._step_code for frame, _ in frames) - starting
            if not self._steps and self.phase == "optimizer":
                self.step_failed = True
                self.enter(None)
                self.step_failed = False

    def _before_module(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling():
            return
        if not self.modules:
            self.on_call()
            if module not in self._names:
                self.adopt(module)
        if self.phase != "backward":
            self._drop_failed_steps()
            self.enter("forward")
            if not self.modules:
                self._note_call(module)
        self.modules.append(self._names.get(module) or type(module).__name__)

    def _note_call(self, module: nn.Module) -> None:
        if not self._called or self._called.get(id(module)):
            self._called = {id(module): True}
            self.on_pass()
        elif id(module) not in self._called:  # an activation function may be called many times in one pass
            self._called[id(module)] = len(list(islice(internals.named_modules(module), 2))) > 1

    def _after_module(self, module: nn.Module, args: object, output: object) -> None:
        if not torch.compiler.is_compiling() and self.modules:
            self.modules.pop()

    def _backward(self, run: Callable[..., T], *args: object, **kwargs: object) -> T:
        # A backward pass can be nested in another, in a module's forward, or in an optimizer's closure.
        if self.phase != "backward":
            self._drop_failed_steps()
        roots, retains, creates = internals.backward_request(args)
        self.on_backward(roots, retains and not creates)  # a later backward needs what create_graph retains
        outer_phase = self.phase
        outer_modules = self.modules
        outer_creates = self.creates_graph
        self.enter("backward")
        self.modules = []
        self.creates_graph = creates
        try:
            return run(*args, **kwargs)
        finally:
            self.modules = outer_modules
            self.creates_graph = outer_creates
            if outer_phase == "backward" or outer_modules:
                self.enter(outer_phase)
            else:
                self.enter("optimizer" if self._steps else None)

    def _before_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            return
        if self.phase != "backward":  # a step made from a gradient hook is part of backward
            self._step_code = sys._getframe(1).f_code
            self._drop_failed_steps(starting=1)
            if not self._steps and not (self.is_repeating and optimizer in self._optimizers):
                self.adopt(optimizer)
            self._steps += 1
            self.enter("optimizer")
        else:
            self._optimizers.add(optimizer)

    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if torch.compiler.is_compiling():
            return
        if self.phase != "backward" and self._steps:
            self._steps -= 1
            if not self._steps:
                if not self.is_repeating:
                    self._on_holdings(self.holdings())
                self.enter(None)
        if not self._steps:
            self.on_step(optimizer)


@cache
def _is_checkpointing_flag(attribute: str) -> bool:
    """Whether a module's attribute is named like `gradient_checkpointing` or `use_ckpt`."""
    return bool(re.search("checkpoint|ckpt|recompute|with_cp", attribute)) and "save" not in attribute


def _weight_count(parameter: Tensor) -> int:
    """One that bitsandbytes has packed, or ZeRO-3 or FSDP1 has sharded, counts as all that it stands for."""
    if (count := internals.flattened_count(parameter)) is not None:
        return count
    if hasattr(parameter, "ds_numel"):
        return parameter.ds_numel
    shape = getattr(getattr(parameter, "quant_state", None), "shape", None)
    return parameter.numel() if shape is None else math.prod(shape)


def _parameter_holdings(parameter: Tensor, owner: str) -> Iterator[Holding]:
    if not nn.parameter.is_lazy(parameter):
        yield parameter, "parameters", owner
        if (shard := getattr(parameter, "ds_tensor", None)) is not None:  # under ZeRO-3
            yield shard, "parameters", owner
        if parameter.is_leaf and parameter.grad is not None:
            yield parameter.grad, "gradients", owner


def _model_holdings(model: nn.Module, prefix: str) -> Iterator[Holding]:
    for name, module in internals.named_modules(model, prefix):
        for tensor in internals.own_tensors(module):
            yield from _parameter_holdings(tensor, name or type(module).__name__)


def _named_caches(model: nn.Module) -> Iterator[Holding]:
    """The buffers and attributes that a model sets aside under names such as `k_cache`."""
    for _, module in internals.named_modules(model):
        for name, value in (*vars(module).items(), *internals.own_buffers(module).items()):
            if isinstance(value, Tensor) and _CACHE_NAME.search(f"{type(module).__name__}.{name}"):
                yield value, "kv_cache", ""


def _weights_of(model: nn.Module) -> list[Tensor]:
    """A model's parameters and buffers."""
    return [tensor for tensor, category, _ in _model_holdings(model, "") if category == "parameters"]


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return tensors_in([group["params"] for group in optimizer.param_groups])
