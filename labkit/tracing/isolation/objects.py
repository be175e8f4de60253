"""Putting back every tensor, module, optimizer and setting that existed before a trace in this process.

That includes gradients, hooks, schedulers, random states and the environment, however the block ends. A real
model can be moved, sharded or trained, and gets its weights back. Tensors made inside the block are left with
no data. A real tensor that the block changes in place, or reads with `.numpy()`, is copied first, which takes
RAM. If the block compiled anything, torch's compile cache is reset.
"""

import gc
import os
import random
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Generator, Tensor, UntypedStorage, nn
from torch.optim import Optimizer, lr_scheduler

from labkit import torch_internals as internals
from labkit.common.patching import Patches
from labkit.torch_internals import fake, state
from labkit.tracing.device.mode import FakeDevice
from labkit.tracing.kernels.operators import Call
from labkit.tracing.patching import Function

_KINDS = (Tensor, nn.Module, Optimizer, lr_scheduler.LRScheduler, torch.amp.GradScaler, Generator)


class Snapshot:
    """What those objects hold now. The bytes of a tensor are copied only when they are about to change."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._objects: list[tuple[object, type, dict[str, object]]] = []
        self._containers: list[tuple[object, dict | list]] = []
        self._tensors: list[state.TensorState] = []
        self._generators: dict[Generator, Tensor] = {}
        self._bytes: dict[UntypedStorage, UntypedStorage | None] = {}
        # The collector does not list generators, so they are found as variables, as attributes, or in use.
        everything = gc.get_objects()
        everything += vars(sys.modules["__main__"]).values()
        types = list(map(type, everything))
        kinds: tuple[type, ...] = _KINDS
        if configs := sys.modules.get("transformers.configuration_utils"):
            kinds += (configs.PreTrainedConfig,)
        self._kinds = {kind for kind in set(types) if issubclass(kind, kinds)}
        pending = [*compress(everything, map(self._kinds.__contains__, types)), *state.global_tables()]
        self._kinds |= {Tensor, Generator, state.PrintOptions}
        with internals.no_function_modes():
            while pending:
                thing = pending.pop()
                if id(thing) not in self._seen:
                    self._seen.add(id(thing))
                    pending += self._record(thing)

    def _record(self, thing: Any) -> list[object]:
        """Record one object, and return those that it holds."""
        kind = type(thing)
        if issubclass(kind, tuple):
            return list(thing)
        if issubclass(kind, dict | WeakKeyDictionary):
            if kind is dict and "__builtins__" in thing:  # the notebook's own variables
                return []
            self._containers.append((thing, dict(thing)))
            return list(thing.values())
        if issubclass(kind, list | set | deque):
            self._containers.append((thing, list(thing)))
            return list(thing)
        if kind not in self._kinds or fake.is_torchs_fake(kind):
            return []
        if issubclass(kind, Generator):
            self._generators[thing] = thing.get_state()
            return []
        self._objects.append((thing, kind, dict(vars(thing))))
        inside = list(vars(thing).values())
        if issubclass(kind, Tensor):
            with suppress(RuntimeError):  # what is left of a tensor from inside vmap or grad
                self._tensors.append(saved := state.TensorState(thing))
                inside += [saved.grad, *saved.hooks.values()]
                for storage in internals.storages(thing):
                    if storage.device.type != "meta":
                        self._bytes[storage] = None
        return inside

    def watch(self, patches: Patches, gpu: FakeDevice) -> None:
        """See every write to a real tensor before it happens."""

        def before_call(call: Call) -> None:
            if (generator := call.kwargs.get("generator")) and generator not in self._generators:
                self._generators[generator] = generator.get_state()
            # The schema of a batch norm does not say that it updates its statistics.
            for tensor in call.written + (call.inputs[1:] if "batch_norm" in call.name else []):
                self._back_up(internals.storages(tensor))

        def resize(original: Function, storage: UntypedStorage, size: int) -> object:
            self._back_up([storage])
            return original(storage, size)

        def as_array(original: Function, tensor: Tensor, **options: bool) -> object:
            self._back_up(internals.storages(tensor))  # since nothing sees a write to the array
            return original(tensor, **options)

        patches.set(gpu, "before_call", before_call)
        patches.wrap(UntypedStorage, "resize_", resize)
        patches.wrap(Tensor, "numpy", as_array)

    def _back_up(self, storages: list[UntypedStorage]) -> None:
        for storage in storages:
            if storage in self._bytes and self._bytes[storage] is None:
                with internals.no_dispatch_modes(), internals.no_function_modes():
                    self._bytes[storage] = storage.clone()

    def restore(self) -> None:
        for storage, backup in self._bytes.items():
            if backup is not None:
                if storage.nbytes() != backup.nbytes():
                    storage.resize_(backup.nbytes())
                if not torch.equal(_as_bytes(storage), _as_bytes(backup)):  # it may be a read-only mapping
                    storage.copy_(backup)
        for container, contents in self._containers:
            _refill(container, contents)
        for thing, kind, attributes in self._objects:
            if type(thing) is not kind:
                object.__setattr__(thing, "__class__", kind)
            _refill(vars(thing), attributes)
        for generator, generator_state in self._generators.items():
            generator.set_state(generator_state)
        with internals.no_function_modes():
            for saved in self._tensors:
                saved.restore()
            for saved in self._tensors:
                saved.restore_gradient()
        vars(self).clear()  # a reference cycle holds this, and must not hold the user's tensors


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _refill(container: Any, contents: dict | list) -> None:
    """Give a container its old contents, if it has others."""

    def identities(items: Any) -> list[int]:
        return list(map(id, [*items, *items.values()] if isinstance(contents, dict) else items))

    if identities(container) == identities(contents):
        return
    container.clear()
    if isinstance(contents, dict):
        for key, value in contents.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


@contextmanager
def restoring() -> Iterator[Snapshot]:
    """Undo what the `with` block does to torch's objects and settings, the environment and random states."""
    fake.import_before_patching()
    with ExitStack() as stack:
        snapshot = Snapshot()
        stack.callback(snapshot.restore)
        state.keep_settings(stack)
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(_restore_environment, dict(os.environ))
        yield snapshot


def _restore_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)
