"""Triton, which comes with torch on a GPU's machine. Where it is not installed, it gets a stand-in.

A Triton kernel only fills tensors that Python has allocated. So packages such as Liger run their own Python,
all their memory is counted, and only the launch is skipped.
"""

import ast
import inspect
import textwrap
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from types import FunctionType, ModuleType

import torch
from torch import Tensor

from labkit.common.patching import Patches
from labkit.torch_internals import compiler
from labkit.tracing.libraries.missing import package_of, stand_in_for
from labkit.tracing.notes import Notes
from labkit.tracing.patching import replace_on_import

VERSION = "3.6.0"  # that the stand-in claims to be
# These use Triton only for speed, or have a file of their own here. They outlive a notebook's trace.
_HIDDEN_FROM = ("torch", "transformers", "bitsandbytes", "deepspeed", "torchao")

# A launch is an operator, so that the compiler keeps what it reads, and its results' values are unknown.
torch.library.define("labkit::triton_kernel", "(Tensor(a!)[] written, Tensor[] read) -> ()")
torch.library.register_fake("labkit::triton_kernel", lambda written, read: None)


def adapt(patches: Patches, notes: Notes) -> None:
    stand_in_for(patches, ["triton"], lambda name: _module(patches, name), _HIDDEN_FROM)
    compiler.tell_written_arguments(patches, lambda real: _as_kernel(real).written)
    for launcher in ("jit:JITFunction", "autotuner:Autotuner", "autotuner:Heuristics"):
        replace_on_import(patches, f"triton.runtime.{launcher}", run=_run)


def _run(real: object, *args: object, **kwargs: object) -> None:
    _as_kernel(real).launch(*args, **kwargs)


def _as_kernel(real: object) -> "Kernel":
    """For a kernel of the real Triton, whose wrappers each keep the next as `fn`."""
    while not isinstance(real, FunctionType):
        real = vars(real)["fn"]
    return Kernel(real)


class Kernel:
    """What `triton.jit` returns."""

    def __init__(self, fn: FunctionType) -> None:
        self.fn = fn
        self.arg_names = list(inspect.signature(fn).parameters)
        self.written = _written_arguments(fn)

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self.launch

    def launch(self, *args: object, **kwargs: object) -> None:
        written: list[Tensor] = []
        read: list[Tensor] = []
        for name, value in [*zip(self.arg_names, args, strict=False), *kwargs.items()]:
            tensor = value if isinstance(value, Tensor) else getattr(value, "base", None)  # of a descriptor
            if isinstance(tensor, Tensor):
                (written if name in self.written else read).append(tensor.detach())
        if written or read:
            torch.ops.labkit.triton_kernel(written, read)


@cache
def _written_arguments(kernel: FunctionType) -> set[str]:
    """The names from which a kernel's source works out an address that it stores to."""
    origins: defaultdict[str, set[str]] = defaultdict(set)

    def names_in(node: ast.AST) -> set[str]:
        if isinstance(node, ast.Name):
            return {node.id} | origins[node.id]
        if isinstance(node, ast.Call) and "load" in ast.unparse(node.func):
            return set()  # a value, which is no address
        return set().union(*map(names_in, ast.iter_child_nodes(node)))

    written: set[str] = set()
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kernel))))
    for node in sorted(nodes, key=lambda node: getattr(node, "lineno", 0)):
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            origins[target.id] |= names_in(node.value)
        elif isinstance(node, ast.Call):
            callee = ast.unparse(node.func)
            if "store" in callee or "atomic" in callee:
                written = written.union(*map(names_in, [node.func, *node.args[:1]]))
            elif _stores(kernel.__globals__.get(callee)):
                written |= names_in(node)
    return written


def _stores(function: object) -> bool:
    """Whether this is another kernel, which stores."""
    return "fn" in getattr(function, "__dict__", ()) and bool(_as_kernel(function).written)


class constexpr:
    """A constant of a kernel, which Python code reads as `value`."""

    def __init__(self, value: object) -> None:
        self.value = value


class Config:
    def __init__(self, kwargs: dict[str, object], *args: object, **options: object) -> None:
        self.kwargs = kwargs
        vars(self).update(options)


class TensorDescriptor:
    def __init__(self, base: Tensor, *args: object, **kwargs: object) -> None:
        self.base = base

    @classmethod
    def from_tensor(cls, tensor: Tensor, *args: object, **kwargs: object) -> "TensorDescriptor":
        return cls(tensor)


def jit(fn: FunctionType | None = None, **options: object) -> object:
    return jit if fn is None else Kernel(fn)


def _unchanged(*args: object, **kwargs: object) -> Callable[[Kernel], Kernel]:
    return lambda kernel: kernel


_CONTENTS = {
    "__version__": VERSION,
    "jit": jit,
    "JITFunction": Kernel,
    "autotune": _unchanged,
    "heuristics": _unchanged,
    "set_allocator": _unchanged,
    "Config": Config,
    "constexpr": constexpr,
    "TensorDescriptor": TensorDescriptor,
    "cdiv": lambda a, b: (a + b - 1) // b,
    "next_power_of_2": lambda n: 1 << (n - 1).bit_length(),
}


class _Module(ModuleType):
    """Any other name, such as `tl.float32`, means something only inside a kernel, which never runs."""

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        value = type(name, (), {}) if name[0].isupper() else package_of(name, _CONTENTS, _Module)
        return vars(self).setdefault(name, value)


def _module(patches: Patches, name: str) -> ModuleType:
    if name == "triton":
        compiler.keep_triton_from_torch(patches)
    return package_of(name, _CONTENTS, _Module)
