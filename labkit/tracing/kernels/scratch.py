"""The memory that CUDA's kernels allocate internally and never return, with sizes from torch's source."""

import math
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from labkit.allocator.settings import round_up
from labkit.hardware import Gpu
from labkit.tracing.kernels import sorting
from labkit.tracing.kernels.results import convolution_layout
from labkit.tracing.kernels.sorting import INDEX
from labkit.tracing.kernels.values import selected
from labkit.tracing.notes import Caveat
from labkit.units import KiB, MiB

FP32 = 4  # bytes
_HIPBLASLT_WORKSPACE = 76 * MiB  # NVIDIA's cuBLASLt shares cuBLAS's: see CublasHandlePool.cpp
_GEMV_ROWS = 4  # up to which bitsandbytes multiplies by a 4-bit weight directly
# FlashAttention pads the queries and the head's width to multiples of these.
_FLASH_ROWS = 128
_FLASH_WIDTH = 32
# Beyond so many tokens, an embedding's backward sorts them, and first sums them in runs of this length.
_UNSORTED_TOKENS = 3072
_RUN_LENGTH = 10


class Scratch(NamedTuple):
    temporaries: Sequence[int] = ()  # freed when the kernel returns
    workspaces: Sequence[str] = ()  # kept until the process ends
    caveat: Caveat | None = None  # if some of the kernel's memory is left out


class Workspaces:
    """cuBLAS takes a workspace from the allocator for each thread and stream. Backward has its own thread."""

    def __init__(self, card: Gpu) -> None:
        chunks = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
        configured = sum(int(size) * KiB * int(count) for size, count in chunks)
        self._sizes = {"cuBLAS": configured if chunks else card.blas_workspace}
        self._sizes["hipBLASLt"] = _HIPBLASLT_WORKSPACE if card.amd_architecture else 0
        self._taken: set[tuple[str, bool, int]] = set()

    def first_use(self, libraries: Sequence[str], backward: bool, stream: int) -> list[tuple[str, int]]:
        """The names and sizes of the workspaces that have not been allocated yet."""
        new = []
        for library in libraries:
            key = (library, backward, stream)
            if key not in self._taken and self._sizes[library]:
                self._taken.add(key)
                new.append((f"{library} workspace", self._sizes[library]))
        return new


def _copies(*tensors: Tensor) -> list[int]:
    """The sizes of the copies that `.contiguous()` would make."""
    return [tensor.nbytes for tensor in tensors if not tensor.is_contiguous()]


def _suits_blas(matrix: Tensor) -> bool:
    """cuBLAS takes a matrix whose rows or columns are dense, and needs a copy of any other."""
    rows, columns = matrix.shape[-2:]
    down, across = matrix.stride()[-2:]
    return (across == 1 and down >= columns) or (down == 1 and across >= rows) or matrix.is_contiguous()


def _matmul(left: Tensor, right: Tensor, *_: object) -> Scratch:
    return Scratch([matrix.nbytes for matrix in (left, right) if not _suits_blas(matrix)], ["cuBLAS"])


def _matmul_with_bias(bias: Tensor, *args: Tensor) -> Scratch:
    return Scratch(_matmul(*args).temporaries, ["cuBLAS", "hipBLASLt"] if bias.ndim == 1 else ["cuBLAS"])


def _four_bit_matmul(x: Tensor, packed: Tensor, shape: list[int], *_: object) -> Scratch:
    """For all but a few rows, bitsandbytes unpacks the whole weight and calls cuBLAS."""
    outputs, inputs = shape
    if x.numel() <= _GEMV_ROWS * inputs:
        return Scratch()
    return Scratch([outputs * inputs * x.itemsize], ["cuBLAS"])


def _flash_backward(grad: Tensor, q: Tensor, k: Tensor, *_: object) -> Scratch:
    """It sums the queries' gradient in fp32, and gives each query head its own key and value gradients."""
    batch, heads, length, width = q.shape
    row_sums = FP32 * batch * heads * round_up(length, _FLASH_ROWS)
    sizes = [*_copies(grad.transpose(1, 2)), row_sums, row_sums * round_up(width, _FLASH_WIDTH)]
    if heads != k.size(1):
        expanded = k.nbytes * heads // k.size(1)
        sizes += expanded, expanded
    return Scratch(sizes)


def _flash_attn_backward(grad: Tensor, q: Tensor, k: Tensor, *rest: Tensor) -> Scratch:
    """The same in flash-attn's layout. Packed sequences are each given 128 more rows (flash_api.cpp)."""
    if q.ndim == 4:
        return _flash_backward(*(tensor.transpose(1, 2) for tensor in (grad, q, k)))
    tokens, heads, width = q.shape
    sequences = rest[3].numel() - 1  # from `cum_seq_q`
    row_sums = FP32 * heads * (tokens + _FLASH_ROWS * sequences)
    expanded = 0 if heads == k.size(1) else k.nbytes * heads // k.size(1)
    return Scratch([*_copies(grad), row_sums, row_sums * round_up(width, _FLASH_WIDTH), expanded, expanded])


def _fused_attention_backward(grad: Tensor, q: Tensor, *_: object) -> Scratch:
    """The other fused kernels keep the same fp32 sums in their workspaces, in blocks of their own sizes."""
    return Scratch([FP32 * q.numel() // q.size(-1), FP32 * q.numel()])


def _embedding_backward(grad: Tensor, indices: Tensor, vocabulary: int, *_: object) -> Scratch:
    tokens = indices.numel()
    runs = tokens // _RUN_LENGTH + min(tokens, vocabulary) if tokens > _UNSORTED_TOKENS else 0
    return Scratch([*_copies(grad), FP32 * runs * grad.size(-1)])


def _contiguous_inputs(count: int) -> Callable[..., Scratch]:
    """For a kernel that needs so many of its first arguments to be contiguous."""
    return lambda *args: Scratch(_copies(*args[:count]))


def _temporaries(sizes: Callable[..., list[int]]) -> Callable[..., Scratch]:
    return lambda *args, **options: Scratch(sizes(*args, **options))


def _convolution(*tensors: Tensor) -> Scratch:
    """cuDNN takes its tensors in one layout, which the last two decide: the input and the weight."""
    layout = convolution_layout(*tensors[-2:])
    copies = [tensor.nbytes for tensor in tensors if not tensor.is_contiguous(memory_format=layout)]
    return Scratch(copies, caveat=Caveat.CONVOLUTION)


def _scan(x: Tensor, *_: object, dtype: torch.dtype | None = None) -> Scratch:
    """It first casts its whole input to the result's dtype, which for integers and masks is int64."""
    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    return Scratch([] if dtype is x.dtype else [x.numel() * dtype.itemsize])


def _reduction(x: Tensor, *_: object, dtype: torch.dtype | None = None) -> Scratch:
    """So does a reduction, except from half precision to fp32: see ReduceOpsUtils.h."""
    is_widened = x.dtype in (torch.float16, torch.bfloat16) and dtype is torch.float32
    return Scratch() if is_widened else _scan(x, dtype=dtype)


def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Scratch:
    """It divides by noise and takes the largest, or else searches running sums (MultinomialKernel.cu)."""
    if count == 1 or not replacement:
        return Scratch([weights.nbytes, *sorting.topk(weights, count)])
    return Scratch([weights.numel() * max(FP32, weights.itemsize)] * 2)


def _elementwise_loss(x: Tensor, target: Tensor, reduction: int = 1, *_: object) -> Scratch:
    """It makes a tensor of every element's loss before it reduces them (Loss.cpp)."""
    nbytes = torch.broadcast_shapes(x.shape, target.shape).numel() * torch.result_type(x, target).itemsize
    return Scratch([nbytes] if reduction else [])


def _positions(x: Tensor, indices: list[Tensor | None]) -> list[int]:
    """Indexing turns each mask into the positions of its true elements (IndexingUtils.h)."""
    masks = [index for index in indices if index is not None and index.dtype is torch.bool]
    return [INDEX * mask.ndim * selected(mask) for mask in masks]


def _index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, *args: bool) -> Scratch:
    """One value for a mask is a `masked_fill_` (TensorAdvancedIndexingUtils.h)."""
    positions = _positions(x, indices) if values.numel() > 1 else []
    return Scratch([*positions, *sorting.index_put(x, indices, values, *args)])


def _masked_scatter(x: Tensor, mask: Tensor, *_: object) -> Scratch:
    """IndexKernel.cpp takes a running count of the whole mask."""
    _, mask = torch.broadcast_tensors(x, mask)
    return Scratch([INDEX * mask.numel(), *_copies(mask)])


def _recurrent_backward(x: Tensor, *args: Tensor) -> Scratch:
    output, grad = args[5:7]
    return Scratch([*_copies(x), *([output.nbytes] if grad is None else _copies(grad))])


# Each function takes its operator's positional arguments, and any of these keywords.
KEYWORDS = ("dim", "dtype")
SCRATCH: dict[str, Callable[..., Scratch]] = {
    "aten.mm": _matmul,
    "aten.bmm": _matmul,
    "aten.addmm": _matmul_with_bias,
    "aten.baddbmm": _matmul_with_bias,
    "bitsandbytes.gemm_4bit": _four_bit_matmul,
    "aten._scaled_dot_product_flash_attention_backward": _flash_backward,
    "aten._flash_attention_backward": _flash_attn_backward,
    "aten._scaled_mm": lambda *_: Scratch(workspaces=["cuBLAS", "hipBLASLt"]),
    "aten._scaled_dot_product_efficient_attention_backward": _fused_attention_backward,
    "aten._scaled_dot_product_cudnn_attention_backward": _fused_attention_backward,
    "aten.embedding_dense_backward": _embedding_backward,
    "aten.native_layer_norm": _contiguous_inputs(1),
    "aten.native_layer_norm_backward": _contiguous_inputs(2),
    "aten._softmax": _contiguous_inputs(1),
    "aten._log_softmax": _contiguous_inputs(1),
    "aten._log_softmax_backward_data": _contiguous_inputs(2),
    "aten._softmax_backward_data": lambda grad, output, *_: Scratch([output.nbytes]),
    "aten._safe_softmax": lambda x, *_: Scratch([x.numel()]),  # a mask of the scores that are -inf
    "aten.convolution": lambda *args: _convolution(*args[:2]),
    "aten.convolution_backward": lambda *args: _convolution(*args[:3]),
    "aten.sort": _temporaries(sorting.sort),
    "aten.topk": _temporaries(sorting.topk),
    "aten.median": _temporaries(sorting.median),
    "aten.nanmedian": _temporaries(sorting.median),
    "aten.kthvalue": _contiguous_inputs(1),
    "aten._unique2": _temporaries(sorting.unique),
    "aten.index": _temporaries(_positions),
    "aten.index_put": _index_put,
    "aten.index_put_": _index_put,
    "aten._index_put_impl_": _index_put,
    "aten.masked_select": lambda x, mask: Scratch(_positions(x, [torch.broadcast_tensors(x, mask)[1]])),
    "aten.masked_scatter": _masked_scatter,
    "aten.masked_scatter_": _masked_scatter,
    "aten.masked_scatter_backward": lambda grad, _, shape: Scratch([INDEX * grad.ndim * math.prod(shape)]),
    "aten.count_nonzero": lambda x, *_: Scratch([x.numel(), INDEX * x.numel()]),  # it sums `x != 0`
    "aten._ctc_loss_backward": lambda *args: Scratch([args[6].nbytes]),  # LossCTC.cu's `log_beta`
    "aten._cudnn_rnn": _contiguous_inputs(1),
    "aten._cudnn_rnn_backward": _recurrent_backward,
    "aten.multinomial": _multinomial,
    "aten.sum": _reduction,
    "aten.nansum": _reduction,
    "aten.mean": _reduction,
    "aten.prod": _reduction,
    "aten.cumsum": _scan,
    "aten.cumprod": _scan,
    "aten.mse_loss": _elementwise_loss,
    "aten.smooth_l1_loss": _elementwise_loss,
    "aten.huber_loss": _elementwise_loss,
    "aten.roll": lambda x, shifts, *_: Scratch([x.nbytes] * (len(shifts) - 1)),  # a dimension at a time
}
# These work in a copy of their first argument (BatchLinearAlgebra.cpp and SpectralOps.cpp).
for name in ("_fft_c2r", "_linalg_svd", "linalg_eig", "linalg_inv_ex", "linalg_lstsq", "linalg_lu"):
    SCRATCH[f"aten.{name}"] = lambda x, *_: Scratch([x.nbytes], caveat=Caveat.SOLVER)
for name in ("_fft_r2c", "_fft_c2c", "_linalg_eigh", "_linalg_solve_ex", "linalg_cholesky_ex", "linalg_qr"):
    SCRATCH[f"aten.{name}"] = lambda *_: Scratch(caveat=Caveat.SOLVER)
