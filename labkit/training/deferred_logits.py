"""Chunking the loss of a transformers class, whatever that class does between its head and its loss.

Classes scale, soft-cap, cast or trim their logits, and some add a router's loss. So the class's own forward
pass runs, but its head returns logits with no positions, which note each operation that is applied to them.
When they reach `cross_entropy`, the head and those operations run on one chunk of positions at a time.

Labels of -100 are kept too. A class that reads its logits in some other way, such as Bamba with a z-loss, is
refused when it runs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from labkit.errors import InputError
from labkit.training.layers import IGNORED_TARGET, chunk_losses

CANNOT_CHUNK = "This class's loss is more than a cross-entropy of each position's logits. Set loss_chunks=1."


class Operation(NamedTuple):
    """A call that takes the logits first."""

    function: Callable[..., Tensor | None]
    args: tuple[object, ...]
    kwargs: dict[str, object]


class DeferredLogits(Tensor):
    """Logits with no positions. `loss(operations, targets, **options)` gives their cross-entropy."""

    loss: Callable[..., Tensor]
    operations: tuple[Operation, ...]

    @classmethod
    def of(cls, empty: Tensor, loss: Callable[..., Tensor], operations: tuple[Operation, ...]) -> Tensor:
        logits = empty.as_subclass(cls)
        logits.loss = loss
        logits.operations = operations
        return logits

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Tensor],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        logits, *rest = args
        kwargs = kwargs or {}
        if not isinstance(logits, cls) or any(isinstance(other, cls) for other in rest):
            raise InputError(CANNOT_CHUNK)
        if function is F.cross_entropy:
            return logits.loss(logits.operations, *rest, **kwargs)
        empty = logits.as_subclass(Tensor)
        result = function(empty, *rest, **kwargs)
        operations = (*logits.operations, Operation(function, tuple(rest), kwargs))
        if result is empty or function is Tensor.__setitem__:  # it works in place
            logits.operations = operations
            return logits
        return cls.of(result, logits.loss, operations) if isinstance(result, Tensor) else result


def summed_loss(logits: Tensor, targets: Tensor, operations: tuple[Operation, ...], **options: Any) -> Tensor:
    scores = logits
    for function, args, kwargs in operations:
        result = function(scores, *args, **kwargs)
        scores = scores if result is None else result
    return F.cross_entropy(scores, targets.flatten(), reduction="sum", **options)


@contextmanager
def loss_in_chunks(
    model: nn.Module, chunks: int, criterion: Callable[..., Tensor] = summed_loss
) -> Iterator[None]:
    """In this block, `model(input_ids, labels=...)` gives its usual loss without making the whole logits."""
    head = model.get_output_embeddings()  # type: ignore[operator]
    head_class = type(head)

    class ChunkedHead(head_class):  # type: ignore[misc, valid-type]
        def __call__(self, x: Tensor) -> Tensor:
            """The real call is put off, so that FSDP's hooks surround the chunks."""
            empty = x.new_empty(len(x), 0, self.weight.size(0))
            return DeferredLogits.of(empty, partial(super().__call__, x), ())

        def forward(
            self,
            x: Tensor,
            operations: tuple[Operation, ...],
            targets: Tensor,
            reduction: str = "mean",
            ignore_index: int = IGNORED_TARGET,
            **options: object,
        ) -> Tensor:
            if targets.numel() != x.shape[:-1].numel():
                raise InputError(CANNOT_CHUNK)

            def chunk_loss(x: Tensor, targets: Tensor) -> Tensor:
                logits = head_class.forward(self, x)
                return criterion(logits, targets, operations, ignore_index=ignore_index, **options)

            first, *rest = chunk_losses(chunk_loss, x, targets.view(x.shape[:-1]), chunks, random=True)
            total = sum(rest, first)
            return total if reduction == "sum" else total / (targets != ignore_index).sum()

    head.__class__ = ChunkedHead
    try:
        yield
    finally:
        head.__class__ = head_class
