"""What a trace had to assume or leave out, kept with the lines that caused it."""

import os
from collections import Counter
from enum import Enum

from labkit.measure.callers import current_line
from labkit.tracing.patching import nothing

SHOWN_LINES = 4  # for each caveat
MAX_BRANCHES = 20_000  # on one line, with no module called in between


class Caveat(Enum):
    """The warnings that are followed by the lines that caused them, in the order of a report."""

    GUESSED_SHAPE = (
        "A result's size depends on values that a trace does not have, so the largest possible size "
        "was assumed"
    )
    ROUTED_SHAPE = "A result's size was worked out from made-up values, with top-k choices spread evenly"
    BRANCH = "The code branched on a made-up value, and a real run may go another way"
    READ = "Values read from the GPU are made up"
    CUSTOM_KERNEL = "A custom kernel was skipped, so any memory that it allocates for itself is left out"
    DEVICES = "The code uses several GPUs in one process, and all their memory is counted on one card"
    RECORD_STREAM = (
        "A block freed after record_stream is held until the CPU next waits for the GPU, or its "
        "launch queue fills. That is the worst case, and a CPU that runs less far ahead needs less"
    )
    CONVOLUTION = "cuDNN's workspaces for convolutions are left out, and they can add hundreds of MiB"
    RECURRENT = (
        "cuDNN's workspace for a recurrent layer is left out, and can be twice the layer's output. Its "
        "reserve space is the size that cuDNN had in 2017, and a lone cell is traced gate by gate"
    )
    SOLVER = "The workspaces of cuFFT and cuSOLVER are left out, and can be larger than the input"


class StopTrace(BaseException):
    """Ends the traced code early. It is a BaseException, so that `except Exception` does not catch it."""

    @classmethod
    def derive_from_exception(cls) -> None:
        """For a pool's worker, which hands an Exception to its parent, and leaves it waiting on any other."""
        cls.__bases__ = (Exception,)

    @property
    def warning(self) -> str:
        return f"The trace stopped early: {self}"


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=StopTrace.derive_from_exception)


class Notes:
    """Collects the warnings of a trace. Its dictionaries are ordered sets."""

    def __init__(self) -> None:
        self.branches: Counter[str] = Counter()
        self.on_save = nothing  # called when the code saves a checkpoint, or one file of it
        self.missing_kernels = ""  # sentences on those that the code asked for and could not have
        self._lines: dict[Caveat, dict[str, None]] = {caveat: {} for caveat in Caveat}
        self._sentences: dict[str, None] = {}

    def add(self, caveat: Caveat) -> None:
        """Note a caveat at the line that is running."""
        line = current_line()
        self._lines[caveat][line] = None
        if caveat is Caveat.BRANCH:
            self.branches[line] += 1
            if self.branches[line] > MAX_BRANCHES:
                raise StopTrace(
                    f"{line} keeps waiting for a value on the GPU to change, and made-up ones never do."
                )

    def once(self, caveat: Caveat) -> None:
        """Like `add`, but only the first line is kept, which saves walking the stack again."""
        if not self._lines[caveat]:
            self.add(caveat)

    def say(self, sentence: str) -> None:
        self._sentences[sentence] = None

    def warnings(self) -> list[str]:
        found = list(self._sentences)
        for caveat, lines in self._lines.items():
            if lines:
                more = f"; and {len(lines) - SHOWN_LINES} more" if len(lines) > SHOWN_LINES else ""
                found.append(f"{caveat.value}: {'; '.join(list(lines)[:SHOWN_LINES])}{more}.")
        return found
