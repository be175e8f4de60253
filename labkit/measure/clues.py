"""Gathering clues: what a recording sees of its rows besides their sizes and lifetimes.

The rules in `labkit.analysis.findings` read them, and saved timelines keep them. The rows of each were:

    unused_graph: made for an autograd graph that no backward reached. Present, even if empty, whenever the
        recorder watched the run
    before_pass: the last made before a model was called for a new pass
    collected: freed by Python's garbage collector
    stepped: gradients that an optimizer had used, and still alive at the next forward
    never_stepped: gradients of weights that no optimizer held
    retained: made for a graph that a backward with `retain_graph=True` reached
    second_order: made by a backward with `create_graph=True`, which is not recomputation
    copied, loaded, unsharded, bucket: made by `deepcopy`, by `torch.load`, by gathering a DTensor, or for
        DDP's buckets
    unfused_flex: made inside an uncompiled `flex_attention`
    mostly_frozen: gradients of an FSDP1 flat parameter that is over half frozen weights
    extended: joined from the tensor that they replace, as in `x = torch.cat([x, more])`, and reached by no
        backward
    among_skipped: made while a look-ahead skipped passes, whose phases are not in the timeline
    in_pool_N, released_pool_N: made in private pool N, as by a CUDA graph; the last made before that pool
        was released
    in_state: held in an optimizer's `state`, or in a snapshot made by one of torch's own optimizers
    second_model: weights of a model that no optimizer trains, beside one that is trained
    checkpoint_set, checkpoint_in_eval: made by a forward in which a module's checkpointing switch was on,
        in train or in eval mode
"""

from collections.abc import Iterable

import torch
from torch.autograd.graph import GradientEdge

from labkit import torch_internals as internals
from labkit.timeline_builder import TimelineBuilder

Roots = Iterable[torch.Tensor | GradientEdge]  # where a backward pass starts


class Clues:
    """Keeps `builder.clues` up to date as the recorder reports graphs, joins, steps and collections."""

    def __init__(self, builder: TimelineBuilder) -> None:
        self._builder = builder
        self.rows = builder.clues
        # These two are present even if they are empty, to say that graphs and joins were watched.
        self._unused = self.rows["unused_graph"]
        self._extended = self.rows["extended"]
        self.stepped: list[int] = []  # gradients that an optimizer has just used
        self._graph_rows: dict[int, list[int]] = {}  # by autograd node, until a backward pass reaches it
        self._largest_pieces: dict[int, int] = {}  # of each joined row, the largest that went into it
        self._first_row_of_pass = 0
        self._collecting = False  # whether Python's garbage collector is running

    def revise(self, clue: str, rows: Iterable[int]) -> None:
        """Replace a clue's living rows. What was said of rows that have been freed stands."""
        self.rows[clue] = {row for row in self.rows[clue] if not self._builder.is_alive(row)}.union(rows)

    # Phases and passes

    def note_forward(self) -> None:
        if self.stepped:
            self.rows["stepped"].update(filter(self._builder.is_alive, self.stepped))
            self.stepped.clear()

    def note_pass(self) -> None:
        self._first_row_of_pass = len(self._builder.nbytes)
        if self._first_row_of_pass:
            self.rows["before_pass"].add(self._first_row_of_pass - 1)

    # Autograd's graph

    def note_graph(self, node_number: int, rows: list[int]) -> None:
        """An autograd node's forward made these rows."""
        self._graph_rows[node_number] = rows
        self._unused.update(rows)

    def note_backward(self, roots: Roots, retains: bool) -> None:
        """A backward pass begins, so the rows of every autograd node that it will reach are used."""
        with internals.no_function_modes():
            pending = [root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots]
        seen = set()
        while pending and self._graph_rows:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                rows = self._graph_rows.pop(internals.node_number(node), ())
                self._unused.difference_update(rows)
                self._extended.difference_update(rows)  # such as a decoder's outputs, within one step
                if retains:
                    self.rows["retained"].update(rows)
                pending += [following for following, _ in node.next_functions]

    # Tensors that a loop keeps extending

    def note_join(self, row: int, pieces: list[int], dimensions: int) -> None:
        """`pieces` were concatenated or copied into `row`. It extends one that was itself joined earlier."""
        builder = self._builder
        piece = max(pieces, key=builder.nbytes.__getitem__)
        if builder.nbytes[piece] >= builder.nbytes[row]:
            if piece == row or builder.site[row].op != "aten.cat":
                return  # a plain copy
        elif piece in self._largest_pieces:
            self._note_extension(row, piece, dimensions)
        self._largest_pieces.setdefault(row, piece)

    def _note_extension(self, row: int, piece: int, dimensions: int) -> None:
        """Inside a module, with no autograd, what is extended in each pass is a cache of keys and values."""
        builder = self._builder
        in_module = builder.site[row].module
        signs = builder.site[row] == builder.site[piece], piece < self._first_row_of_pass
        if not (all(signs) if in_module else any(signs)):
            return
        chain = (row, piece, self._largest_pieces[piece])
        if not in_module or dimensions < 3 or torch.is_grad_enabled():
            self._extended.update(chain)
            return
        for each in chain:
            if builder.category[each] in ("temporaries", "activations"):
                builder.category[each] = "kv_cache"

    # Reference cycles

    def note_collector(self, stage: str, details: object) -> None:
        """A callback for `gc.callbacks`."""
        self._collecting = stage == "start"

    def note_freed(self, row: int) -> None:
        if self._collecting:
            self.rows["collected"].add(row)
