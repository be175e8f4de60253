"""The GPUs that a recipe can name."""

import dataclasses
from dataclasses import dataclass

from labkit.common import fields
from labkit.common.files import shipped_table
from labkit.errors import InputError
from labkit.units import SIZE, GiB, KiB, MiB, parse_bytes

# Room left outside PyTorch's allocator. These are allowances, not measurements: they decide `fits`, and are
# in no peak.
CONTEXT_BYTES = 640 * MiB
NCCL_BYTES = 1 * GiB  # its kernels, and the buffers of its other algorithms
# Each communicator has buffers of its own (NVIDIA/nccl#864), for each peer that it is connected to. On an
# H100 a connection has up to 32 channels, each with buffers of 10 MiB and 2 MiB (NVIDIA/nccl#1685).
# PCIe cards use fewer channels.
CONNECTION_BYTES = 32 * 12 * MiB
FULL_SIZE_CARD = 16 * GiB  # a smaller card has fewer channels and multiprocessors, and gets its share
SMALLEST_CARD_MIB = 32


@dataclass(frozen=True)
class Gpu:
    """data/gpus.toml says what each figure is, and where it comes from."""

    name: str
    source: str
    memory_mib: int
    tflops: float
    fp32_tflops: float
    memory_gbs: float
    node: int
    link_gbs: float
    network_gbs: float
    host_gbs: float
    capability: tuple[int, int]
    multiprocessors: int
    caveat: str = ""  # for every report on this card
    has_rates: bool = True  # a card that is given only by its size has no step time
    shares_memory: bool = False  # with the CPU, so that tensors on the host take room from the GPU
    attention_tflops: float | None = None
    all_reduce_gbs: float | None = None
    link_domain: int | None = None
    l2_mib: int | None = None
    amd_architecture: str = ""

    @property
    def linked(self) -> int:
        """How many GPUs the fast link joins."""
        return self.link_domain or self.node

    @property
    def capacity(self) -> int:
        return self.memory_mib * MiB

    @property
    def blas_workspace(self) -> int:
        """What cuBLAS takes from the allocator for each thread and stream, as torch sets it by default."""
        if self.amd_architecture:
            return 128 * MiB
        return 32 * MiB if self.capability[0] in (9, 10, 12) else 8 * MiB + 128 * KiB

    def allowance(self, connections: int) -> int:
        """The bytes that the CUDA context and so many connections of NCCL take. One GPU has none."""
        if not connections:
            return min(CONTEXT_BYTES, self.capacity // 32)  # a tiny card gets its share
        nbytes = CONTEXT_BYTES + NCCL_BYTES + connections * CONNECTION_BYTES
        return nbytes * min(self.capacity, FULL_SIZE_CARD) // FULL_SIZE_CARD

    def connections(self, ranks: int, all_to_all: bool = False) -> int:
        """Those of one communicator. A ring has one, and an all-to-all has one for each peer on the host."""
        if ranks == 1:
            return 0
        return max(1, min(ranks, self.node) - 1) if all_to_all else 1

    @property
    def usable(self) -> int:
        """The bytes that PyTorch's allocator can count on, in a run with one process group."""
        return self.capacity - self.allowance(1)


class _Cards(dict[str, Gpu]):
    def __missing__(self, name: str) -> Gpu:
        """A card of some size, such as "48GiB", with the kernels of an A100."""
        if (nbytes := parse_bytes(name)) is None:
            raise KeyError(name)
        return dataclasses.replace(
            self["a100-80gb"], name=name, source="", memory_mib=nbytes // MiB, has_rates=False
        )


GPUS = _Cards(
    (name, Gpu(name, **figures | {"capability": tuple(figures["capability"])}))
    for name, figures in shipped_table("gpus.toml").items()
)


def read_gpu(name: str, value: object) -> str:
    """A card's name, or a size, in its usual spelling."""
    if isinstance(value, str) and (size := SIZE.fullmatch(value.strip())):
        number = f"{float(size[1]):f}".rstrip("0").rstrip(".")
        spelling = f"{number}{size[2].upper()}{size[3].lower()}B"
        if GPUS[spelling].memory_mib < SMALLEST_CARD_MIB:
            raise fields.refuse(
                name, spelling, f"is too small to hold anything. Give at least {SMALLEST_CARD_MIB}MiB."
            )
        return spelling
    try:
        return fields.choice(name, value, list(GPUS))
    except InputError as error:
        raise InputError(f"{error} Or give a size, such as 48GiB.") from None
