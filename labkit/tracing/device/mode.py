"""The fake GPU's dispatch mode, through which every operation goes.

Host tensors are real, so tokenizers and data loaders work. Tensors on the GPU have shapes and no data.
Two kinds of host tensor are fake too, and live on `fake.HOST`: a model's weights before they move to the
GPU, and floats that are copied back from it.
"""

import re
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from labkit import torch_internals as internals
from labkit.hardware import Gpu
from labkit.measure.callers import current_line
from labkit.torch_internals import compiler, distributed, fake
from labkit.torch_internals.fake import GPU, GPU_INDEX, HOST, HOST_INDEX
from labkit.tracing.device.allocating import AllocatingRecorder
from labkit.tracing.device.host import is_too_large_for_host
from labkit.tracing.kernels import checks, shapes, values
from labkit.tracing.kernels.operators import Call, Operator, collect_tensors
from labkit.tracing.kernels.scratch import KEYWORDS, SCRATCH
from labkit.tracing.notes import Caveat, StopTrace
from labkit.tracing.patching import nothing

T = TypeVar("T")
_ONLY_MOVES = re.compile(r"copy|clone|_like$|^new_")  # the operators that compute nothing


class FakeDevice(AllocatingRecorder):
    """Decides where each result lives and what shape it has, without running the kernel."""

    is_fake_gpu = True  # for `profile`, which cannot import this class

    def __init__(self, card: Gpu, conf: str, gpus: int, rank: int) -> None:
        super().__init__(card, conf, gpus)
        self.rank = rank
        self.index = 0  # of the current device, as the code sees it
        self.is_branching = False  # whether `bool(tensor)` is running
        self.has_computed = False  # whether a kernel has done more than fill or copy a tensor
        self.has_updated = False  # whether one has changed a tensor in place from another, as `copy_` does
        self.thread_contexts: list[Callable[[], AbstractContextManager]] = [fake.dispatching_like_cuda]
        self.before_call = nothing  # which is given each Call
        self.loop.on_call = self._on_module_call
        self._operators: dict[int, Operator] = {}
        self._makers: dict[Hashable, shapes.Maker] = {}

    def thread_state(self) -> ExitStack:
        stack = ExitStack()
        for context in (super().thread_state, *self.thread_contexts):
            stack.enter_context(context())
        return stack

    @property
    def is_tracing_this_thread(self) -> bool:
        return threading.get_ident() in self._threads

    def _on_module_call(self) -> None:
        self.notes.branches.clear()

    # Devices

    def visible_device(self, device: torch.device) -> torch.device:
        """The device that the traced code should see."""
        if device.index == GPU_INDEX:
            return torch.device("cuda", self.index)
        return values.CPU if device.index == HOST_INDEX else device

    def actual_device(self, device: T) -> T | torch.device:
        """The device that C++ should see. A bare number is a CUDA device too."""
        if isinstance(device, int) and not isinstance(device, bool):
            self.check_index(device)
        elif isinstance(device, str | torch.device) and str(device).startswith("cuda"):
            self.check_index(torch.device(device).index)
        else:
            return device
        return GPU

    def check_index(self, index: int | None) -> None:
        """Raise CUDA's error for a GPU that does not exist, and warn of the use of a second one."""
        if index is None or index == self.index:
            return
        if index >= (count := torch.cuda.device_count()):
            raise RuntimeError(f"CUDA error: invalid device ordinal {index}. There are {count}; see --gpus.")
        self.notes.once(Caveat.DEVICES)

    def note_read(self, tensors: list[Tensor], value: T) -> T:
        """The code has read `value` from `tensors`. If it is made up, warn with the line."""
        if any(tensor.untyped_storage().device == GPU for tensor in tensors):
            self.memory.synchronize()
        if not all(map(values.is_known, tensors)):
            self.notes.add(Caveat.BRANCH if isinstance(value, bool) or self.is_branching else Caveat.READ)
        return value

    # Operations

    def __torch_dispatch__(self, op: Any, types: Iterable[type], args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (operator := self._operators.get(id(op))) is None:
            operator = self._operators[id(op)] = Operator(op)
        kind = operator.kind
        if subclasses := types and list(filter(fake.has_own_dispatch, types)):
            if operator.runs_on_shards and not self._paused and (shards := distributed.local_shards(args)):
                result = self.__torch_dispatch__(op, (), shards, kwargs)
                return result and distributed.sharded_like(args[0], result)
            if not all(map(fake.is_torchs_fake, subclasses)):
                return NotImplemented  # we are called again for the operations on a subclass's inner tensors
        with internals.no_function_modes():
            if subclasses or self._paused or kind == "ignored":
                return op(*args, **kwargs)
            if kind == "higher order":
                try:
                    return compiler.run_higher_order(self, op, args, kwargs)
                except (AssertionError, KeyError):  # it refuses to run under a dispatch mode
                    message = f"{current_line()} calls {op.name()}, which a trace cannot follow."
                    raise StopTrace(message) from None
            if kind == "composite":  # below autograd, as inside DTensor, these arrive whole
                return internals.run_in_parts(self, op, args, kwargs)
            if operator.is_custom:
                return self._run_custom(Call(operator, args, kwargs))
            with self._lock:
                if kind == "view":
                    return self._run_view(operator, args, kwargs)
                if self.loop.phase == "backward" and (in_place := self._in_place_form(op, args)) is not None:
                    return self.__torch_dispatch__(in_place, (), args, kwargs).detach()
                return self._run(Call(operator, args, kwargs))

    def _run_custom(self, call: Call) -> object:
        """A custom operator's fake version hides its temporaries, so run its own Python, if that can run."""
        if any(fake.device_of(tensor) == GPU for tensor in call.inputs):
            if kernel := compiler.python_kernel(call.op):
                try:
                    with self:
                        return kernel(*call.args, **call.kwargs)
                except Exception as error:  # perhaps only because it needs data, as compiled code does
                    if checks.is_a_gpus_error(error):
                        raise
            self.notes.add(Caveat.CUSTOM_KERNEL)
        with self._lock:
            return self._run(call)

    def _run_view(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, object]) -> object:
        """Run a view operation with its meta kernel, which keeps the storage's device."""
        if self.loop.phase is None:
            self.note_inputs([])
        resizes = operator.written and args[0].layout is torch.strided
        if resizes and operator.name == "set_" and len(args) > 1:
            _move_to_device_of(args[0], args[1])
        result = operator.op(*args, **kwargs)
        # A view matters if its backward will allocate, or if it is the detached tensor that becomes `.grad`.
        if resizes or self.loop.phase == "forward" or operator.name == "detach":
            changed = self._resized([result]) if resizes else []
            self.note_result(operator.full_name, args, kwargs, result, changed)
        return result

    def _run(self, call: Call) -> object:
        """Run any operation but a view, on the host if it involves nothing fake."""
        self.before_call(call)
        kind = call.operator.kind
        if call.kwargs.get("pin_memory"):
            call.kwargs["pin_memory"] = False
        try:
            storages = [tensor.untyped_storage() for tensor in call.inputs]
        except (NotImplementedError, RuntimeError):
            return _run_sparse(call)
        followed = self._followed  # which is quicker to ask than a storage
        indices = {GPU_INDEX if id(storage) in followed else storage.device.index for storage in storages}
        target = self._target(call, storages, indices)
        if target is None:
            result = call.op(*call.args, **call.kwargs)
            dense = [each for each in collect_tensors([result]) if each.layout is torch.strided]
            self.memory.host.note(storages + [tensor.untyped_storage() for tensor in dense])
            return result

        if GPU_INDEX in indices and len(indices) > 1:
            checks.check_devices(call, self.index)
        if target is GPU and "c10d" in call.operator.full_name:
            self._add_communicator(call)
        self.note_inputs(storages if GPU_INDEX in indices else [])
        if kind == "read":
            return self.note_read(call.inputs, values.evaluate(call))
        if kind == "wait":
            return call.args[0]
        self._note_launch()
        if self.loop.phase == "backward" and self._accumulates(call):
            return call.args[0].detach()

        if kind == "collective":
            call.result = shapes.collective_result(call)
            values.exchange(call)
        else:
            if kind != "no result":
                call.result = self._maker(call, target is GPU)(call, HOST if target is values.CPU else target)
            if target is GPU:
                checks.check_indices(call)
            if target is values.CPU and len(call.made) == 1:  # a copy from the GPU, of real data
                return values.on_host(call.inputs[0]).to(call.made[0].dtype, copy=True)
            if not values.propagate(call) and any(map(values.is_real, call.written)):
                self.notes.add(Caveat.READ)
        if GPU_INDEX in indices and (target is not GPU or any(map(values.is_real, call.written))):
            is_non_blocking = call.kwargs.get("non_blocking") or call.args[-1] is True
            if not is_non_blocking:
                self.memory.synchronize()
        if target is GPU and indices != {GPU_INDEX}:
            self.memory.host.note(storages)
        self._record(call, target is GPU)
        return call.result

    def _record(self, call: Call, on_gpu: bool) -> None:
        """Count the memory that a call's results and its kernel take."""
        changed = [tensor.untyped_storage() for tensor in call.made]
        if not on_gpu:
            self.memory.host.note(changed)
            changed = []
        if changed and not self.has_computed:
            self.has_computed = bool(call.inputs) and not _ONLY_MOVES.search(call.name)
        if on_gpu and call.written and len(call.inputs) > 1:
            self.has_updated = True
        if call.written and call.kwargs:  # an `out=` argument may have grown
            changed += self._resized(call.written)
        name = call.operator.full_name
        self.note_result(name, call.args, call.kwargs, call.result, changed)
        if on_gpu and not self._is_fusing and name in SCRATCH:
            options = {key: call.kwargs[key] for key in KEYWORDS if key in call.kwargs}
            self._use_scratch(name, SCRATCH[name](*call.args, **options))

    def _target(self, call: Call, storages: list[UntypedStorage], indices: set[int]) -> torch.device | None:
        """Where the results go: GPU, HOST or CPU. It is None if the operation should really run."""
        if not storages and fake.tracing_shapes():
            return None
        if (device := call.kwargs.get("device")) is None:
            if GPU_INDEX in indices:
                return GPU
            return HOST if HOST_INDEX in indices else None
        if self.actual_device(device) == GPU:
            return GPU
        if device == HOST:
            return HOST
        if device.type != "cpu":
            return None
        if not any(storage.device.type == "meta" for storage in storages):
            return HOST if not storages and is_too_large_for_host(call) else None
        # The call copies a fake tensor to the host.
        if type(internals.running_node()).__name__ == "ToCopyBackward0":
            return values.CPU  # the gradient of a real tensor has to be real
        source = call.args[0]
        if (call.kwargs.get("dtype") or source.dtype).is_floating_point:
            return HOST
        if call.name == "_to_copy" and values.is_known(source):
            return values.CPU
        return HOST if GPU_INDEX in indices else None

    def _maker(self, call: Call, on_gpu: bool) -> shapes.Maker:
        """What makes the call's result. It is cached by the call's signature, unless values decide it."""
        default_dtype = None if call.inputs else torch.get_default_dtype()
        key = (call.operator, on_gpu, default_dtype, shapes.signature((*call.args, *call.kwargs.items())))
        if (make := self._makers.get(key)) is None:
            if on_gpu:
                checks.check_kernel(call, self.card)
            try:
                make = self._makers[key] = shapes.run_meta_kernel(call)
            except (NotImplementedError, RuntimeError) as error:
                make = self._maker_from_values(call, error)
        return make

    def _maker_from_values(self, call: Call, error: Exception) -> shapes.Maker:
        """The meta kernel has failed. If that is because the result's size depends on values, find some."""
        if call.name == "_pack_padded_sequence":  # its lengths and batch sizes stay on the host
            padded, lengths = call.args[:2]
            sizes = (lengths > torch.arange(int(lengths.max()))[:, None]).sum(1)
            packed = torch.empty(int(sizes.sum()), *padded.shape[2:], dtype=padded.dtype, device="meta")
            return lambda *args: (shapes.maker(packed, {})(*args), sizes)
        message = str(error)  # torch raises RuntimeError for all of these causes
        shapes_mismatch = "size" in message and "match" in message
        if shapes_mismatch or torch.Tag.dynamic_output_shape not in call.op.tags:
            if isinstance(error, NotImplementedError) or "fake impl" in message or "get_ctx" in message:
                advice = ", or give it one with torch.library.register_fake"
                raise StopTrace(
                    f"{current_line()} calls {call.operator.full_name}, which has no fake version that says "
                    f"what it returns. Trace without it{'' if call.op.namespace == 'aten' else advice}."
                ) from None
            raise error
        deciding = call.inputs[1:] if call.name in ("index", "masked_select") else call.inputs
        uncertainty = max(map(values.uncertainty_of, deciding))
        if uncertainty != values.EXACT:
            self.notes.add(Caveat.ROUTED_SHAPE if uncertainty == values.ROUTED else Caveat.GUESSED_SHAPE)
        self.memory.synchronize()
        return shapes.maker(values.sized_by_values(call), {})


def is_tracing() -> bool:
    """Whether this thread is running on a fake GPU."""
    return any(isinstance(mode, FakeDevice) for mode in internals.dispatch_modes())


def _move_to_device_of(tensor: Tensor, source: Tensor | UntypedStorage) -> None:
    """`set_` requires both to be on the same device."""
    device = (source.untyped_storage() if isinstance(source, Tensor) else source).device
    old = tensor.untyped_storage().device
    if device.index in fake.INDICES and old.type == "meta" and old != device:
        fake.data_descriptor.__set__(tensor, fake.new_tensor((0,), (1,), tensor.dtype, 0, device))


def _run_sparse(call: Call) -> object:
    if any(map(internals.is_fake, call.inputs)):
        raise StopTrace(
            f"{current_line()} uses a sparse or nested tensor on the GPU, which a trace cannot follow."
        )
    return call.op(*call.args, **call.kwargs)
