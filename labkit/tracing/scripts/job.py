"""What to trace, and what came of it. Neither needs torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from labkit.hardware import GPUS
from labkit.timeline import Timeline
from labkit.tracing.messages import Messages

Steps = int | Literal["auto", "all"]
Kind = Literal["file", "module", "executable"]  # the first two are Python
TIME_LIMIT = 20.0  # seconds of looking ahead, after the first steps


class Program(NamedTuple):
    script: str
    arguments: tuple[str, ...]
    kind: Kind


@dataclass(frozen=True)
class ScriptJob:
    """One run of a script on the fake GPU."""

    script: str  # a file, or the name of a module
    arguments: tuple[str, ...] = ()
    kind: Kind = "file"
    steps: Steps = "auto"
    gpu: str = "h100-80gb"
    gpus: int | None = None  # by default, as many as the script or its launcher starts
    rank: int = 0
    allocator: str = ""
    without: tuple[str, ...] = ()  # packages that the GPU's machine lacks
    time_limit: float = TIME_LIMIT
    skips: bool = True  # whether the look-ahead may skip the passes that repeat
    # The out-of-memory error, counting from 1, at which to go on as if the card were large enough. By
    # default it is the first that the script cannot catch.
    goes_on_at: int | None = None
    environment: Mapping[str, str] = field(default_factory=dict)  # variables to set
    is_launched: bool = False  # whether it gets torchrun's variables even on one GPU
    ranks_in_host: int | None = None  # if its launcher says
    received: Messages = field(default_factory=dict)

    @property
    def local_ranks(self) -> int:
        return self.ranks_in_host or min(self.gpus or 1, GPUS[self.gpu].node)

    def running(self, program: Program, environment: Mapping[str, str]) -> "ScriptJob":
        script, arguments, kind = program
        return replace(self, script=script, arguments=arguments, kind=kind, environment=environment)


class ScriptResult(NamedTuple):
    timeline: Timeline
    error: str  # why the script failed, if it did for any reason but memory
    has_skipped: bool = False  # whether any pass was skipped
    fatal_failure: int | None = None  # the out-of-memory error that it did not get over, if it was raised
    scratch_notes: tuple[str, ...] = ()  # the warning that says where its files went, if they were kept
    traceback: str = ""  # of the error
    stopped: str = ""  # why the trace could not go on, if it could not
    gpus: int = 1
    needs_gpus: int | None = None  # the ranks that it starts, if it has to be traced again with those
    needs_rank: int | None = None  # the sender of the objects that it stopped to wait for
    sent: Messages = {}

    def with_warnings(self, first: Iterable[str] = (), last: Iterable[str] = ()) -> "ScriptResult":
        """Add warnings before and after the timeline's own."""
        warnings = tuple(dict.fromkeys((*first, *self.timeline.warnings, *last)))
        return self._replace(timeline=replace(self.timeline, warnings=warnings))
