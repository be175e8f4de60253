"""Giving each allocation in a history a category and a site. What has no evidence stays unknown.

The evidence is the stack that made a block, the stack that freed it, and how its life lies among the phases.
The rules run in order, and a later one overrules an earlier one.

A KV cache is known only if it is made in `cache_utils.py` or `kv_cache.py`. The recorder also knows a tensor
that a module extends in each pass, and buffers named like `k_cache`.
"""

from collections.abc import Mapping

import numpy as np

from labkit.snapshot.history import NO_EVENT, History
from labkit.snapshot.phases import BACKWARD, FORWARD, NONE, OPTIMIZER, annotated, find_phases
from labkit.snapshot.schema import Annotation
from labkit.snapshot.stacks import Stacks
from labkit.timeline import CATEGORIES, PHASES, Ints, Mask, Site

Known = Mapping[int, tuple[str, str]]  # the category and the module of blocks, by address

# What a block is if it outlives the phase that made it.
_SURVIVORS = {"forward": "activations", "backward": "gradients", "optimizer": "optimizer_state"}


class Attribution:
    """Its results are `phases`, and the Timeline's `category`, `site`, `sites` and `clues`."""

    def __init__(
        self, history: History, annotations: list[Annotation], times: Ints | None, compute: int
    ) -> None:
        self.history = history
        self.stacks = Stacks()
        self.phases, recorded = find_phases(history, self.stacks, annotations, times)
        self.earlier = history.made_by == NO_EVENT  # than the recording
        self.stack = np.zeros(len(history.nbytes), np.int64)  # that made each block
        self.stack[~self.earlier] = recorded
        # Earlier blocks that last to the end keep their stack, if recording was on when they were made.
        lasting = self.earlier & (history.reusable == history.ticks)
        addresses = history.address[lasting].tolist()
        self.stack[lasting] = self.stacks.number(history.final[address].frames for address in addresses)

        # Each tick's index in `phases`. NONE picks the extra entry at the end of `code`.
        span = np.full(history.ticks + 1, NONE)
        for index, phase in enumerate(self.phases):
            span[phase.start : phase.stop] = index
        self.code = np.array([PHASES.index(phase.name) for phase in self.phases] + [NONE])
        self.made_in = span[history.allocated]
        self.freed_in = span[history.freed]
        self.made_in_backward = self.code[self.made_in] == BACKWARD

        self.category = np.full(len(self.stack), CATEGORIES.index("unknown"))
        self._label_by_lifetime()
        self._label_by_role(compute)
        self._label_kv_cache()
        self._label_inputs()
        self._label_earlier_memory(annotated(annotations, times, history.ticks, "Optimizer.zero_grad#"))
        self._label_unsharded_gradients()
        self.site, self.sites = self._sites()
        self.clues = self._clues()

    def overrule(self, among: Mask, known: Known) -> None:
        """Give the blocks at these addresses the category, and any module, that the caller knows."""
        numbers = {site: number for number, site in enumerate(self.sites)}
        for row in np.flatnonzero(
            among & np.isin(self.history.address, np.fromiter(known, np.uint64))
        ).tolist():
            category, module = known[int(self.history.address[row])]
            self._label(row, category)
            site = self.sites[self.site[row]]
            self.site[row] = numbers.setdefault(site._replace(module=module or site.module), len(numbers))
        self.sites = list(numbers)

    def _label(self, rows: int | Ints | Mask, category: str) -> None:
        self.category[rows] = CATEGORIES.index(category)

    def _is(self, category: str) -> Mask:
        return self.category == CATEGORIES.index(category)

    def _made_with(self, clue: str) -> Mask:
        return self.stacks.having(clue)[self.stack]

    def _made_as(self, role: str | None) -> Mask:
        return self.stacks.with_role(role)[self.stack]

    def _freed_among(self, among: Mask) -> tuple[Ints, Ints]:
        """The rows whose free was recorded, and its stack. Reading stacks takes time, so ask for few."""
        rows = np.flatnonzero(among & (self.history.freed_by != NO_EVENT))
        return rows, self.stacks.number(self.history.frames(self.history.freed_by[rows]))

    def _label_by_lifetime(self) -> None:
        history = self.history
        for code, phase in enumerate(PHASES):
            made = self.code[self.made_in] == code
            proves_phase = np.array([stack.phase == phase for stack in self.stacks])
            self._label(made | (self.earlier & proves_phase[self.stack]), _SURVIVORS[phase])
            self._label(made & (self.freed_in == self.made_in), "temporaries")
        # Recomputation is a forward inside backward: what is left when it ends is what backward needs.
        again = self._made_with("recompute") & self._made_with("forward") & self.made_in_backward
        others = np.append(history.allocated[~again], history.ticks - 1)
        ends = others[np.searchsorted(others, history.allocated[again])]
        self._label(np.flatnonzero(again)[history.freed[again] > ends], "activations")

    def _label_by_role(self, compute: int) -> None:
        for role in {stack.role for stack in self.stacks if stack.role}:
            rows = self._made_as(role)
            if role == "gradients":  # one that is added to an existing .grad dies at once
                rows &= ~self._is("temporaries")
            self._label(rows, "unknown" if role == "workspace" else role)
        # FSDP makes the reduce-scatter's input on the compute stream, and its output on the collective's.
        self._label(self._is("reduce_scatter") & (self.history.stream != compute), "gradients")

    def _label_kv_cache(self) -> None:
        """What a cache's code makes, unless it is still there for a backward, as it is in training."""
        history = self.history
        starts = [phase.start for phase in self.phases if phase.name == "backward"] + [history.ticks]
        next_backward = np.take(starts, np.searchsorted(starts, history.allocated))
        cached = self._made_with("cached") & ~self.made_in_backward
        self._label(cached & (history.freed <= next_backward), "kv_cache")

    def _label_inputs(self) -> None:
        """Blocks that a line makes just before a forward, and that backward or the next forward frees."""
        forwards = [phase for phase in self.phases if phase.name == "forward"]
        rows = np.flatnonzero(self._is("unknown") & (self.made_in == NONE) & (self.stack > 0) & ~self.earlier)
        freed = self.history.freed[rows]
        # The extra entries are for blocks that no forward follows, or only one.
        starts = np.array([phase.start for phase in forwards] + [self.history.ticks])
        stops = np.array([phase.stop for phase in forwards] + [0, 0])
        fed = np.searchsorted(starts, self.history.allocated[rows])  # the forward that follows each block
        reaches = freed > starts[fed]
        used_up = (freed <= stops[fed + 1]) | (self.code[self.freed_in[rows]] == BACKWARD)
        lines = self.stack[rows[reaches & used_up]]
        self._label(rows[reaches & np.isin(self.stack[rows], lines)], "activations")

    def _label_earlier_memory(self, zeroing: Mask) -> None:
        """A block from before the recording can still be known by the way in which it is freed."""
        history = self.history
        stacks = self.stacks
        rows, freeing = self._freed_among(self.earlier)
        span = self.freed_in[rows]
        self._label(rows[stacks.having("saved")[freeing]], "activations")
        # The first backward of a recording that starts in forward can free nothing older but activations.
        if self.code[:2].tolist() == [FORWARD, BACKWARD]:
            self._label(rows[(span == 1) & stacks.with_role(None)[freeing]], "activations")
        # An optimizer that does not work in place swaps its state for new tensors of the same size.
        # If the recording starts inside its step, though, the block may as well be scratch.
        state = history.nbytes[self._is("optimizer_state") & ~self.earlier]
        replaced = (self.code[span] == OPTIMIZER) & np.isin(history.nbytes[rows], state)
        self._label(rows[replaced & (span > 0)], "optimizer_state")
        self._label(rows[stacks.with_role("gathered_parameters")[freeing]], "gathered_parameters")
        in_zero_grad = stacks.having("zero_grad")[freeing] | (zeroing[history.freed[rows]] & (freeing == 0))
        self._label(rows[in_zero_grad], "gradients")

    def _label_unsharded_gradients(self) -> None:
        """They are the blocks that FSDP frees once it has copied them into a reduce-scatter's input."""
        history = self.history
        stacks = self.stacks
        inputs = self._is("reduce_scatter")
        # Where FSDP reduces, .grad holds the outputs. Whatever else lasts is being kept by something unseen.
        reducing = np.isin(self.made_in, self.made_in[inputs]) & ~self.earlier
        self._label(reducing & self._is("gradients") & self._made_as(None), "unknown")
        copies = np.append(history.allocated[inputs], history.ticks)
        next_copy = copies[np.searchsorted(copies, history.allocated, side="right")]
        could_be = (self.made_in_backward | self.earlier) & (self._made_as(None) | self._made_as("gradients"))
        rows, freeing = self._freed_among(could_be & (next_copy < history.freed))
        lingering = stacks.having("reducing") & stacks.with_role(None)  # named by a local variable
        self._label(rows[(stacks.with_role("reduce_scatter") | lingering)[freeing]], "unsharded_gradients")

    def _clues(self) -> dict[str, Ints]:
        names = ("copied", "loaded", "unsharded", "bucket", "in_state", "unfused_flex")
        made = {clue: self._made_with(clue) for clue in names}
        made["in_state"] &= self._is("optimizer_state")
        made["bucket"] &= self._is("gradients")
        clues = {clue: np.flatnonzero(rows) for clue, rows in made.items()}
        # The garbage collector matters only for a block that outlived a whole step.
        starts = [phase.start for phase in self.phases]
        spans = np.searchsorted(starts, self.history.freed) - np.searchsorted(starts, self.history.allocated)
        rows, freeing = self._freed_among(spans > len(PHASES))
        clues["collected"] = rows[self.stacks.having("collected")[freeing]]
        return {clue: rows for clue, rows in clues.items() if len(rows)}

    def _sites(self) -> tuple[Ints, list[Site]]:
        """Autograd's thread has none of the user's frames, so it is charged to the line that called it."""
        first_rows = np.searchsorted(self.history.allocated, [phase.start for phase in self.phases])
        first_stacks = np.append(self.stack, 0)[first_rows]
        caller = np.where(self.made_in_backward, np.append(first_stacks, 0)[self.made_in], 0)
        count = len(self.stacks)
        pairs, pair_of_row = np.unique(self.stack * count + caller, return_inverse=True)
        sites: dict[Site, int] = {}
        numbers = []
        for pair in pairs.tolist():
            own = self.stacks[pair // count].site
            source = own.source or self.stacks[pair % count].site.source
            numbers.append(sites.setdefault(own._replace(source=source), len(sites)))
        return np.array(numbers, np.int64)[pair_of_row], list(sites)
