"""The kinds of operator that the fake GPU treats differently, and one call of an operator."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from labkit import torch_internals as internals
from labkit.measure.recorder import op_name
from labkit.torch_internals import OpOverload, compiler, distributed, fake

# These are strings, since an Enum's members are slow to look up for every operation.
Kind = Literal[
    "higher order",  # takes functions as arguments
    "ignored",  # touches no memory
    "composite",  # is made of other operators
    "view",  # shares its input's storage
    "read",  # returns a tensor's value to Python
    "collective",  # is one of c10d's, which fill their first argument
    "wait",  # returns its argument once a collective is done
    "no result",  # only changes its arguments
    "kernel",  # is any other
]
_UNMARKED_VIEWS = {
    "_unsafe_view",
    "_reshape_alias",
    "unsafe_split",
    "unsafe_split_with_sizes",
    "lift_fresh",
    "set_",
}
# The namespaces of the operators whose memory is known: torch's, bitsandbytes' and ours.
_KNOWN = {
    "aten",
    "prims",
    "c10d",
    "_c10d_functional",
    "_c10d_functional_autograd",
    "_dtensor",
    "fsdp",
    "inductor",
    "inductor_prims",
    "bitsandbytes",
    "labkit",
}
_WAITS = {"_c10d_functional.wait_tensor", "_c10d_functional._wrap_tensor_autograd"}


class Operator:
    """The facts about an operator that every call needs, worked out once."""

    def __init__(self, op: OpOverload) -> None:
        self.op = op
        self.full_name = op_name(op)  # such as "aten.mm"
        self.name = self.full_name.rpartition(".")[2]  # such as "mm"
        self.written: dict[str, int] = {}  # the positions of the arguments that it changes, by name
        if isinstance(op, OpOverload):
            for position, argument in enumerate(fake.schema(op).arguments):
                if argument.is_write:
                    self.written[argument.name] = position
        self.kind = self._find_kind()
        self.is_custom = self.kind in ("kernel", "no result") and op.namespace not in _KNOWN
        # An optimizer's elementwise operators can run on DTensors' local shards.
        is_in_place_foreach = self.kind == "no result" and self.name.startswith(distributed.FOREACH_PREFIXES)
        self.runs_on_shards = is_in_place_foreach or self.name == "_foreach_sqrt"

    def _find_kind(self) -> Kind:
        op = self.op
        if isinstance(op, compiler.HigherOrderOperator):
            return "higher order"
        if not isinstance(op, OpOverload) or op.namespace in ("profiler", "prim"):
            return "ignored"
        if internals.is_composite(op) and self.name != "_fused_rms_norm":  # which CUDA has a kernel for
            return "composite"
        if op.is_view or self.name in _UNMARKED_VIEWS or torch.Tag.inplace_view in op.tags:
            return "view"
        if torch.Tag.data_dependent_output in op.tags:
            return "read"
        if op.namespace == "c10d":
            return "collective"
        if self.full_name in _WAITS:
            return "wait"
        has_result = fake.schema(op).returns or (op.namespace == "aten" and "out" in self.written)
        return "kernel" if has_result else "no result"


class Call:
    """One call of an operator that is not a view. `result` and `made` are filled in as it runs."""

    def __init__(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self.op = operator.op
        self.name = operator.name
        self.args = args
        self.kwargs = kwargs
        self.inputs = collect_tensors((*args, *kwargs.values()))
        self.result: object = None
        self.made: list[Tensor] = []  # the new tensors in the result
        self.written: list[Tensor] = []  # the arguments that it changes
        if operator.kind == "collective":
            self.written = collect_tensors(args[:1])
        elif operator.written:
            self.written = collect_tensors(
                args[position] if position < len(args) else kwargs.get(name)
                for name, position in operator.written.items()
            )


def collect_tensors(values: Iterable[object]) -> list[Tensor]:
    """The tensors among an operator's arguments. It is a quicker `tensors_in`."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and type(value[0]) is not int:
            found += collect_tensors(value)
    return found
