"""The Timeline: a table of allocations, which every source makes and everything else reads.

The clock counts events. Tick 0 is the state in which recording began, and tick t is the state just after
the t-th event. An allocation holds its bytes at tick t when `allocated <= t < reusable`. So memory that
existed before recording has `allocated == 0`, and memory that outlives it has `freed == ticks`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from labkit.common.files import PathLike
from labkit.errors import InputError, suggest
from labkit.units import format_bytes

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

ORIGINS = ("measured", "traced", "modelled")
PHASES = ("forward", "backward", "optimizer")
# In the order in which charts stack them, lowest first.
CATEGORIES = (
    "parameters",
    "optimizer_state",
    "unknown",
    "gradients",
    "unsharded_gradients",
    "gathered_parameters",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "kv_cache",
    "activations",
    "temporaries",
)


class Phase(NamedTuple):
    """The ticks from `start` up to but not including `stop` belong to one of PHASES."""

    name: str
    start: int
    stop: int


class Work(NamedTuple):
    """Something that ran on a lane (the CPU, a stream, the network), timed in seconds."""

    lane: str
    name: str
    start: float
    stop: float


class Failure(NamedTuple):
    """A request that ran out of memory. It never became an allocation."""

    tick: int
    nbytes: int
    stream: int = 0
    device_free: int | None = None
    source: str = ""


class Site(NamedTuple):
    """Where an allocation was made. An empty string means that it is not known."""

    module: str = ""
    op: str = ""
    source: str = ""


class Usage(NamedTuple):
    """One category's bytes: at the timeline's peak, at its own highest, and in its largest allocation."""

    at_peak: int
    most: int
    largest: int


class Seen(TypedDict):
    """How much of a script a trace got through."""

    steps: int
    evaluations: int
    saves: int
    batches: int
    ended: bool


class Info(TypedDict, total=False):
    """What a source knows about a run besides its allocations. It is a plain dict of JSON values.

    Each source writes only the keys that it knows. A loaded file or a user's code may have added others.
    """

    # What was run
    recipe: dict[str, Any]  # `Recipe.to_dict()`
    parameters: int  # in the whole model, before sharding
    trainable_parameters: int
    gpu: str  # the card's name
    allocator: str  # the settings, as in PYTORCH_ALLOC_CONF
    rank: int
    torch: str  # the version that measured or traced it
    steps: int  # the optimizer steps that a traced script made
    # How it went on that card, as `verdict.decide` writes it
    fits: bool | None  # None when the source cannot tell
    retries: int  # how often the allocator had to empty its cache to find room
    needed_bytes: int | None
    headroom_bytes: int | None
    usable_bytes: int  # the most that the allocator may reserve
    host_bytes: int
    seen: Seen
    largest: dict[str, int | None]  # from `labkit trace --largest`
    verdict: str  # all of that, in sentences
    # Modelled costs of one step
    step_seconds: float
    exposed_seconds: float  # the part of the step in which computation waits for communication
    collectives: int
    collective_bytes: int
    # From a CUDA memory snapshot
    device: int  # the index of the GPU that was read
    replayable: bool  # whether the history is complete enough to replay through the allocator's model
    pools_at_peak: dict[str, int]  # reserved bytes at their highest, divided as in `snapshot.pools.PARTS`
    pools_at_failure: dict[str, int]  # the same, at the last request that ran out of memory
    export: bool  # labkit wrote the snapshot, with `export_snapshot`


@dataclass(frozen=True, eq=False, repr=False)
class Timeline:
    """Memory over time on one device. In a notebook it shows itself as a chart."""

    origin: str
    ticks: int
    # The table, one row for each allocation, in the order in which they were made.
    nbytes: Ints
    allocated: Ints
    freed: Ints
    reusable: Ints  # later than `freed` exactly when another stream still held the block
    category: Ints  # index into CATEGORIES
    stream: Ints  # 0 is the compute stream
    site: Ints  # index into `sites`
    sites: Sequence[Site]

    label: str = ""  # what was run, for a chart's subtitle
    start: int = 0  # ticks before this one are warm-up: kept for replay, but left out of peaks and charts
    phases: Sequence[Phase] = ()
    work: Sequence[Work] = ()
    seconds: NDArray[np.float64] | None = None  # at each tick
    reserved: Ints | None = None  # at each tick
    flushes: Sequence[int] = ()  # ticks at which the allocator's cache was emptied
    failures: Sequence[Failure] = ()
    has_history: bool = True  # False when only the final state is known
    warnings: Sequence[str] = ()
    info: Info = field(default_factory=Info)
    clues: Mapping[str, Ints] = field(default_factory=dict)  # rows that findings use: see measure/clues.py

    def __len__(self) -> int:
        return len(self.nbytes)

    def held(self, rows: Ints | Mask | list[int] | slice = slice(None), *, until: str = "reusable") -> Ints:
        """Bytes that `rows` hold at each tick. `until="freed"` leaves out blocks that wait for a stream."""
        change = np.zeros(self.ticks + 1, dtype=np.int64)
        np.add.at(change, self.allocated[rows], self.nbytes[rows])
        np.subtract.at(change, getattr(self, until)[rows], self.nbytes[rows])
        return np.cumsum(change[:-1])

    def rows(self, category: str) -> Ints:
        """The rows of one category."""
        if category not in CATEGORIES:
            raise InputError(f"There is no category {category!r}. {suggest(category, CATEGORIES)}")
        return np.flatnonzero(self.category == CATEGORIES.index(category))

    def alive(self, tick: int) -> Ints:
        """The rows that hold memory at `tick`."""
        return np.flatnonzero((self.allocated <= tick) & (tick < self.reusable))

    def phase_at(self, tick: int) -> str | None:
        return next((phase.name for phase in self.phases if phase.start <= tick < phase.stop), None)

    @cached_property
    def total(self) -> Ints:
        """Bytes held at each tick."""
        return self.held()

    @cached_property
    def peak_tick(self) -> int:
        return self.start + int(np.argmax(self.total[self.start :]))

    @property
    def peak_bytes(self) -> int | None:
        """The most requested bytes held at once, counting blocks that are freed but not yet reusable."""
        return int(self.total[self.peak_tick]) if self.has_history else None

    @property
    def peak_reserved_bytes(self) -> int | None:
        """The most that the allocator held, warm-up included, since the card has to survive that too."""
        return int(self.reserved.max()) if self.has_history and self.reserved is not None else None

    @property
    def peak_phase(self) -> str | None:
        return self.phase_at(self.peak_tick) if self.has_history else None

    @cached_property
    def categories(self) -> dict[str, Usage]:
        """The usage of every category, in stacking order. Those that are absent have zeros."""
        usage = dict.fromkeys(CATEGORIES, Usage(0, 0, 0))
        for name in CATEGORIES:
            rows = self.rows(name)
            rows = rows[self.reusable[rows] > self.start]
            if len(rows):
                held = self.held(rows)
                most = held[self.start :].max()
                largest = self.nbytes[rows].max()
                usage[name] = Usage(int(held[self.peak_tick]), int(most), int(largest))
        return usage

    def save(self, path: PathLike) -> None:
        """Write the timeline in labkit's own format, which `labkit.load` reads."""
        from labkit.snapshot.store import save

        save(self, path)

    def export_snapshot(self, path: PathLike) -> None:
        """Write the timeline as a CUDA memory snapshot, for PyTorch's own viewer."""
        from labkit.snapshot.export import export

        export(self, path)

    def __repr__(self) -> str:
        if self.peak_bytes is None:
            return f"<Timeline, {self.origin}: no history, {format_bytes(self.total[-1])} held at the end>"
        phase = f" in {self.peak_phase}" if self.peak_phase else ""
        return f"<Timeline, {self.origin}: peak {format_bytes(self.peak_bytes)}{phase}>"

    def _repr_mimebundle_(self, **kwargs: object) -> object:
        try:
            from labkit.viz import show
        except ModuleNotFoundError:  # a cluster node without the labs' packages still gets the text
            return None
        return show(self)._repr_mimebundle_(**kwargs)
