"""The checkers, the predictions and the figures of lab 17. Reading on gives the answers away."""

import inspect
import itertools
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import labkit
from labkit.exercises import Wrong, exercise, prediction, require
from labkit.units import MiB
from labkit.viz import COLORS, predict
from labkit.viz.figures.player import Control, Figure, Panel, Scene
from labkit.viz.figures.shapes import ACCENT, GREY, INK, PAPER, RED, area, box, dot, line, text

RANKS = 4
BLOCKS = 8
ROWS = 128  # of the batch, on each rank

# The model and the helpers, as the lab's cells define them


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(256, 512, bias=False)
        self.down = nn.Linear(512, 256, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def make_model():
    return nn.Sequential(*(Block() for _ in range(8)))


def adamw(parameters):
    return torch.optim.AdamW(parameters, fused=True)


def my_rows(weight):
    return weight.data.chunk(dist.get_world_size())[dist.get_rank()]


def add_hooks(block, before_forward, after_forward, before_backward):
    def entering(block, inputs):
        before_forward(block)

    def leaving(block, inputs, output):
        def gradient_arrives(gradient):
            before_backward(block)

        after_forward(block)
        output.register_hook(gradient_arrives)

    block.register_forward_pre_hook(entering)
    block.register_forward_hook(leaving)


# The solutions, whose runs are the figures' targets


def one_process(model):
    return adamw(model.parameters())


def data_parallel(model):
    def average(weight):
        dist.all_reduce(weight.grad)
        weight.grad /= dist.get_world_size()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(average)
    return adamw(model.parameters())


def sharded_optimizer(model):
    def before_step(*_):
        for weight in model.parameters():
            weight.shard.grad = torch.empty_like(weight.shard)
            dist.reduce_scatter_single(weight.shard.grad, weight.grad)
            weight.shard.grad /= dist.get_world_size()
            weight.grad = None

    def after_step(*_):
        for weight in model.parameters():
            dist.all_gather_single(weight.data, weight.shard.data)

    for weight in model.parameters():
        weight.shard = nn.Parameter(my_rows(weight))
    optimizer = adamw([weight.shard for weight in model.parameters()])
    optimizer.register_step_pre_hook(before_step)
    optimizer.register_step_post_hook(after_step)
    return optimizer


def fsdp(model):
    def gather(block):
        for weight in block.parameters():
            weight.untyped_storage().resize_(weight.nbytes)
            dist.all_gather_single(weight.data, weight.shard.data)

    def free(block):
        for weight in block.parameters():
            weight.untyped_storage().resize_(0)

    def reduce(weight):
        weight.untyped_storage().resize_(0)  # backward has finished with it
        weight.shard.grad = torch.empty_like(weight.shard)
        dist.reduce_scatter_single(weight.shard.grad, weight.grad)
        weight.shard.grad /= dist.get_world_size()
        weight.grad = None

    for weight in model.parameters():
        weight.shard = nn.Parameter(my_rows(weight).clone())
        weight.register_post_accumulate_grad_hook(reduce)
    for block in model:
        add_hooks(block, before_forward=gather, after_forward=free, before_backward=gather)
        free(block)
    return adamw([weight.shard for weight in model.parameters()])


def prefetching_fsdp(model):
    blocks = list(model)
    arriving = {}  # the handles of each block whose gather has started

    def start(index):
        if 0 <= index < len(blocks) and index not in arriving:
            arriving[index] = []
            for weight in blocks[index].parameters():
                weight.untyped_storage().resize_(weight.nbytes)
                handle = dist.all_gather_single(weight.data, weight.shard.data, async_op=True)
                arriving[index].append(handle)

    def gather(block, direction):
        index = blocks.index(block)
        start(index)  # only the first block of each pass still needs this
        for handle in arriving.pop(index):
            handle.wait()
        start(index + direction)

    def free(block):
        for weight in block.parameters():
            weight.untyped_storage().resize_(0)

    def reduce(weight):
        weight.untyped_storage().resize_(0)
        weight.shard.grad = torch.empty_like(weight.shard)
        dist.reduce_scatter_single(weight.shard.grad, weight.grad)
        weight.shard.grad /= dist.get_world_size()
        weight.grad = None

    for weight in model.parameters():
        weight.shard = nn.Parameter(my_rows(weight).clone())
        weight.register_post_accumulate_grad_hook(reduce)
    for block in model:
        add_hooks(block, lambda block: gather(block, +1), free, lambda block: gather(block, -1))
        free(block)
    return adamw([weight.shard for weight in model.parameters()])


class Stage(NamedTuple):
    label: str
    solution: object
    budget: float  # MiB
    idea: str


STAGES = {
    "alone": Stage("One process", one_process, 0, "One process holds everything, and runs the whole batch."),
    "ddp": Stage("1. DDP", data_parallel, 34, "Each rank runs a quarter of the batch."),
    "zero1": Stage(
        "2. Sharded optimizer", sharded_optimizer, 25, "Each rank updates a quarter of each weight."
    ),
    "zero3": Stage("3. FSDP", fsdp, 12, "A block's weights and gradients are whole only while it runs."),
    "prefetch": Stage("4. Prefetch", prefetching_fsdp, 12.5, "The next block arrives while this one runs."),
}

# Watching a step

# What a rank's memory is divided into, lowest first. The keys are labkit's categories, for their colours.
PARTS = {
    "parameters": "parameters",
    "optimizer_state": "optimizer state",
    "gradients": "gradients",
    "unsharded_gradients": "unsharded gradients",
    "gathered_parameters": "gathered weights",
    "all_gather": "all-gather buffers",
    "reduce_scatter": "reduce-scatter buffers",
    "activations": "activations and temporaries",
}
COLLECTIVES = {"allreduce": "all-reduce", "reduce_scatter": "reduce-scatter", "allgather": "all-gather"}
_READS_NO_DATA = ("detach", "empty_like", "zeros_like", "new_empty", "new_zeros")


class Moment(NamedTuple):
    """What a rank held just after one operation."""

    phase: str
    block: int | None  # the last to have multiplied matrices in this phase
    event: str  # "matmul", "update", "start" or "wait" (of a collective), or ""
    held: Counter  # bytes by (part, block)

    @property
    def total(self):
        return sum(self.held.values())

    def part(self, name):
        return sum(nbytes for (part, _), nbytes in self.held.items() if part == name)


@dataclass
class Transfer:
    """One collective. `start` and `stop` are the indices of the moments of its call and of its wait."""

    kind: str
    phase: str
    nbytes: int  # of the whole tensor
    start: int
    stop: int = -1
    overlaps: bool = False  # whether a matmul ran in between


@dataclass
class Run:
    """The second training step of one rank, and the first thing that was wrong in any of its steps."""

    moments: list = field(default_factory=list)
    transfers: list = field(default_factory=list)
    mistake: str = ""

    @property
    def peak(self):
        return max(self.moments, key=lambda moment: moment.total)

    @property
    def sent(self):
        """The bytes that a rank sends if the ranks form a ring, as NCCL's usually do."""
        whole = sum(each.nbytes * (2 if each.kind == "all-reduce" else 1) for each in self.transfers)
        return whole * (RANKS - 1) / RANKS

    def exposed_gathers(self, phase):
        gathers = [each for each in self.transfers if each.kind == "all-gather" and each.phase == phase]
        return sum(each.nbytes for each in gathers if not each.overlaps)


def _local(tensor):
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _tensors(things):
    return [thing for thing in tree_leaves(things) if type(thing) in (torch.Tensor, nn.Parameter)]


class Watcher(TorchDispatchMode):
    """Counts storages as lab 01's Counter does, and follows each collective from its call to its wait.

    It also stops an operation that would crash the process or race with a collective, and says why.
    """

    def __init__(self, model):
        super().__init__()
        self.layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
        self.optimizer = None
        self.numbers = weakref.WeakKeyDictionary()  # of the storages that are alive
        self.parts = []  # the (part, block) of each storage, by its number
        self.pending = {}  # by handle: a transfer that nobody has waited for, its outputs and its arguments
        self.real_wait = dist.Work.wait
        self.recording = False
        self.samples = []
        self.transfers = []
        self.enter("set-up")

    def enter(self, phase):
        self.phase = phase
        self.block = None
        self.matmuls = 0

    @contextmanager
    def watching(self):
        def wait(handle, *args, **kwargs):
            return self._wait(handle, *args, **kwargs)

        with mock.patch.object(dist.Work, "wait", wait), self:
            yield

    def step(self, model, x):
        """Train for one step, and return the loss."""
        self.transfers = []
        self.enter("forward")
        loss = model(x).square().mean()
        self.enter("backward")
        loss.backward()
        self.enter("the optimizer step")
        self.optimizer.step()
        self.optimizer.zero_grad()
        for transfer, _, _ in self.pending.values():
            raise Wrong(f"Nothing waited for the {transfer.kind} that was started in {transfer.phase}.")
        return loss.item()

    def moments(self):
        """The recorded step. A storage counts throughout as what it finally turned out to be."""
        moments = []
        for phase, block, event, sizes in self.samples:
            held = Counter()
            for number, nbytes in sizes:
                held[self.parts[number]] += nbytes
            moments.append(Moment(phase, block, event, held))
        return moments

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it turns into operations on the shards, which come back here
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        inputs = _tensors((args, kwargs))
        if name not in _READS_NO_DATA:
            self._guard(inputs, op.is_view)
        for tensor in inputs:
            self._number(tensor)
        for word, kind in COLLECTIVES.items():
            if op.namespace == "c10d" and word in name:
                return self._communicate(kind, op, args, kwargs)
        result = op(*args, **kwargs)
        for tensor in _tensors(result):
            self._number(tensor)
        if name == "mm":
            self._note_matmul()
        if not op.is_view:
            self._sample({"mm": "matmul", "_fused_adamw_": "update"}.get(name, ""))
        return result

    def _guard(self, tensors, only_views):
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if tensor.numel() and not storage.nbytes():
                raise Wrong(self._why_empty(storage))
            for transfer, outputs, _ in () if only_views else self.pending.values():
                require(
                    all(output.untyped_storage() is not storage for output in outputs),
                    f"In {self.phase}, the {transfer.kind}'s output is used before its handle's wait(). "
                    "The data may not have arrived.",
                )

    def _why_empty(self, storage):
        if any(_local(shard).untyped_storage() is storage for shard in self.shards()):
            return "A shard has lost its data. It shares its storage with a weight, and was freed with it."
        return (
            f"In {self.phase}, an operation uses a weight whose storage has been freed. The storage needs "
            "its size back before a gather can fill it, and a block needs its weights in both passes."
        )

    def _communicate(self, kind, op, args, kwargs):
        """Run a collective at once, on copies, so that gloo's threads cannot decide when memory is freed."""
        require(
            not any(output.requires_grad and torch.is_grad_enabled() for output in _tensors(args[0])),
            f"The {kind} writes into a tensor that autograd tracks, which autograd forbids. Use its .data.",
        )
        copies = tree_map_only(torch.Tensor, torch.clone, args)
        result = op(*copies, **kwargs)
        handle = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        self.real_wait(handle)
        outputs = _tensors(args[0])
        for output, copy in zip(outputs, _tensors(copies[0]), strict=True):
            output.copy_(copy)
        whole = _tensors(args[1]) if kind == "reduce-scatter" else outputs
        for number in map(self._number, whole):
            if self.parts[number] == ("activations", None):
                self.parts[number] = ("all_gather" if kind == "all-gather" else "reduce_scatter", None)
        transfer = Transfer(kind, self.phase, sum(tensor.nbytes for tensor in whole), len(self.samples))
        self.transfers.append(transfer)
        self.pending[handle] = transfer, outputs, args
        self._sample("start")
        return result

    def _wait(self, handle, *args, **kwargs):
        if handle not in self.pending:
            return self.real_wait(handle, *args, **kwargs)
        self.pending[handle][0].stop = len(self.samples)
        self._sample("wait")
        del self.pending[handle]
        return True

    def _note_matmul(self):
        """A block multiplies twice in forward and four times in backward."""
        if self.phase == "forward":
            self.block = min(self.matmuls // 2, BLOCKS - 1)
        elif self.phase == "backward":
            self.block = max(BLOCKS - 1 - self.matmuls // 4, 0)
        self.matmuls += 1
        for transfer, _, _ in self.pending.values():
            transfer.overlaps = True

    def _number(self, tensor):
        storage = _local(tensor).untyped_storage()
        if storage not in self.numbers:
            self.numbers[storage] = len(self.parts)
            self.parts.append(("activations", None))
        return self.numbers[storage]

    def shards(self):
        groups = self.optimizer.param_groups if self.optimizer else ()
        return [shard for group in groups for shard in group["params"]]

    def _sample(self, event):
        if not self.recording:
            return
        if event or self.phase == "backward":
            self._label_storages()
        sizes = [(number, storage.nbytes()) for storage, number in self.numbers.items()]
        self.samples.append((self.phase, self.block, event, sizes))

    def _label_storages(self):
        def label(tensor, part, index):
            if tensor is not None:
                self.parts[self._number(tensor)] = (part, index // 2)

        for index, layer in enumerate(self.layers):
            label(layer.weight, "gathered_parameters", index)
            label(layer.weight.grad, "unsharded_gradients", index)
        for index, shard in enumerate(self.shards()):
            label(shard, "parameters", index)
            label(shard.grad, "gradients", index)
            for tensor in self.optimizer.state.get(shard, {}).values():
                label(tensor, "optimizer_state", index)


# Comparing with one process


class Reference(NamedTuple):
    """Three steps of plain PyTorch on the whole batch."""

    losses: list  # of each step, for each rank's rows
    averages: list  # AdamW's running average of each gradient, after each of the first two steps
    weights: list  # after the last step


def _model_and_batch():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make_model(), torch.randn(RANKS * ROWS, 256)


@cache
def reference():
    model, x = _model_and_batch()
    optimizer = one_process(model)
    losses = []
    averages = []
    for _ in range(3):
        each = model(x).square().view(RANKS, -1).mean(1)
        each.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(each.tolist())
        averages.append([optimizer.state[weight]["exp_avg"].clone() for weight in model.parameters()])
    return Reference(losses, averages[:2], [weight.detach() for weight in model.parameters()])


def _side_by_side(found, wanted):
    """This rank's tensors as one vector, and the same rows of one process's."""
    found = [_local(tensor).detach().flatten() for tensor in found]
    layout = (
        "Give the optimizer one tensor for each weight, in the model's order: all of it, or my_rows of it."
    )
    require(len(found) == len(wanted), layout)
    rows = []
    for mine, whole in zip(found, wanted, strict=True):
        require(whole.numel() in (len(mine), RANKS * len(mine)), layout)
        rows.append((whole if whole.numel() == len(mine) else my_rows(whole)).flatten())
    return torch.cat(found), torch.cat(rows)


def _close(found, wanted, tolerance=1e-3):
    return bool((found - wanted).norm() <= tolerance * wanted.norm())


def _compare_step(step, loss, watcher, wanted):
    """AdamW's running average shows which gradients it was really given, however they got there."""
    states = [watcher.optimizer.state.get(shard) for shard in watcher.shards()]
    require(all(states), "The optimizer skipped a tensor, whose .grad was None when it stepped.")
    require(watcher.transfers, "No collective ran, so each rank learns only from its own rows of the batch.")
    same_loss = abs(loss / wanted.losses[step][dist.get_rank()] - 1) < 1e-4
    found, right = _side_by_side([state["exp_avg"] for state in states], wanted.averages[step])
    if step == 0:
        require(same_loss, "The first forward gave the wrong loss, so a block ran with the wrong weights.")
        require(not _close(found, right * RANKS), "The gradients are the sum over the ranks, not the mean.")
        require(not _close(found, right / RANKS), "The gradients were divided by the ranks once too often.")
        require(
            _close(found, right),
            f"The optimizer's gradients are {(found - right).norm() / right.norm():.0%} away from one "
            "process's. Each rank needs the mean over all the ranks, for the rows that it updates.",
        )
    else:
        require(
            same_loss,
            "The first step's gradients are right, but the second forward ran with the wrong weights. "
            "Does every updated shard reach every rank, in its place?",
        )
        require(
            _close(found, right),
            "The first step is right, but the second step's gradients are not. Backward adds to .grad, and "
            "optimizer.zero_grad() clears only the tensors that the optimizer holds.",
        )


def _compare_weights(shards, wanted):
    require(
        _close(*_side_by_side(shards, wanted.weights), tolerance=1e-4),
        "The gradients are right, but after three steps the weights differ from one process's.",
    )


def _mistake_of(function, *args):
    try:
        function(*args)
    except Wrong as mistake:
        return str(mistake)
    return ""


def _train(set_up, wanted=None):
    """Two watched steps on this rank, and a third left alone. With no `wanted`, there are no ranks."""
    model, x = _model_and_batch()
    if wanted:
        x = my_rows(x).clone()
    watcher = Watcher(model)
    mistakes = []
    try:
        with watcher.watching():
            watcher.optimizer = set_up(model)
        require(isinstance(watcher.optimizer, torch.optim.AdamW), "Return the optimizer that adamw made.")
        for step in range(2):
            watcher.recording = step == 1  # by which time AdamW has its state
            with watcher.watching():
                loss = watcher.step(model, x)
            if wanted:
                mistakes.append(_mistake_of(_compare_step, step, loss, watcher, wanted))
    except Wrong as mistake:
        return Run(mistake=next(filter(None, mistakes), str(mistake)))
    run = Run(watcher.moments(), watcher.transfers)
    if wanted:
        model(x).square().mean().backward()
        watcher.optimizer.step()
        mistakes.append(_mistake_of(_compare_weights, watcher.shards(), wanted))
        run.mistake = next(filter(None, mistakes), "")
    return run


def measure(*set_ups):
    """Train with each function on real ranks. Of each, return a rank that went wrong, or else the fullest."""

    def on_rank(wanted):
        return [_train(set_up, wanted) for set_up in set_ups]

    by_rank = labkit.run_ranks(on_rank, RANKS, args=(reference(),), timeout=30 * len(set_ups))
    return [
        max(runs, key=lambda run: (bool(run.mistake), run.peak.total if run.moments else 0))
        for runs in zip(*by_rank, strict=True)
    ]


@cache
def targets():
    _, *stages = STAGES.values()
    runs = [_train(one_process), *measure(*(stage.solution for stage in stages))]
    assert not any(run.mistake for run in runs), [run.mistake for run in runs]
    return dict(zip(STAGES, runs, strict=True))


# The checkers

attempts = {}  # the reader's last run of each exercise that got through a step


def _mib(nbytes):
    return f"{nbytes / MiB:.1f} MiB"


def _when(moment):
    return moment.phase if moment.block is None else f"{moment.phase} of block {moment.block}"


def _largest_parts(moment):
    sizes = sorted(((moment.part(part), name) for part, name in PARTS.items()), reverse=True)
    return ", ".join(f"{name} {nbytes / MiB:.1f}" for nbytes, name in sizes if nbytes >= 0.05 * MiB)


def _check(name, set_up):
    """Run the reader's function, and require one process's results within the stage's budget."""
    attempts.pop(name, None)
    (run,) = measure(set_up)
    if run.moments:
        attempts[name] = run
    require(not run.mistake, run.mistake)
    budget = STAGES[name].budget
    if run.peak.total > budget * MiB:
        advice = [words for words, applies in _excesses(name, run.peak) if applies]
        raise Wrong(
            f"The gradients and the weights are right, but the peak is {_mib(run.peak.total)} and the budget "
            f"is {budget}. It is in {_when(run.peak)}, with these MiB: {_largest_parts(run.peak)}. "
            + " ".join(advice)
        )
    return run


def _excesses(name, peak):
    shards_weights = name in ("zero3", "prefetch")
    whole_weights = peak.part("parameters") + peak.part("gathered_parameters")
    return [
        ("AdamW has state for whole weights.", name != "ddp" and peak.part("optimizer_state") > 8 * MiB),
        ("Whole gradients are piling up.", shards_weights and peak.part("unsharded_gradients") > 2 * MiB),
        ("Too many blocks have whole weights at once.", shards_weights and whole_weights > 4.1 * MiB),
    ]


def _passed(run, remark):
    return f"Four ranks match one process, with a peak of {_mib(run.peak.total)} on each. {remark}"


def _changed(function, *replacements):
    """The source of a solution, with some of its text replaced: old, new, old, new and so on."""
    source = inspect.getsource(function)
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in source, old
        source = source.replace(old, new)
    return source


_DIVIDE = "weight.grad /= dist.get_world_size()"
_GATHER = "dist.all_gather_single(weight.data, weight.shard.data)"


@exercise(
    wrong={
        _changed(data_parallel, _DIVIDE, "pass"): "the sum",
        _changed(data_parallel, "dist.all_reduce(weight.grad)", "pass"): "No collective ran",
        _changed(data_parallel, _DIVIDE, "weight.kept = weight.grad.div_(4).clone()"): "the budget is 34",
    },
    right=[_changed(data_parallel, "(weight.grad)", "(weight.grad, dist.ReduceOp.AVG)", _DIVIDE, "")],
)
def ddp(set_up):
    return _passed(_check("ddp", set_up), "That is data parallelism.")


@exercise(
    wrong={
        _changed(sharded_optimizer, "weight.grad = None", "pass"): "zero_grad() clears only",
        _changed(sharded_optimizer, _GATHER, "pass"): "every updated shard",
        _changed(data_parallel, "data_parallel", "sharded_optimizer"): "state for whole weights",
    },
)
def zero1(set_up):
    run = _check("zero1", set_up)
    if run.sent > targets()["ddp"].sent:
        return _passed(run, "It sends more than DDP does, though. A rank needs only its rows of the mean.")
    return _passed(run, "It sends no more than DDP does.")


@exercise(
    wrong={
        _changed(fsdp, ".clone()", ""): "A shard has lost its data",
        _changed(fsdp, "before_backward=gather", "before_backward=id"): "In backward, an operation uses",
        _changed(fsdp, "weight.untyped_storage().resize_(0)  #", "#"): "Too many blocks",
    },
)
def zero3(set_up):
    return _passed(_check("zero3", set_up), "You have written FSDP.")


@exercise(
    wrong={
        _changed(prefetching_fsdp, "handle.wait()", "pass"): "before its handle's wait()",
        _changed(prefetching_fsdp, "gather(block, -1)", "gather(block, -8)"): "In backward, 8 MiB",
        _changed(
            prefetching_fsdp,
            "start(index + direction)",
            "start(index + direction), start(index + 2 * direction)",
        ): "Too many blocks",
    },
)
def prefetch(set_up):
    run = _check("prefetch", set_up)
    for phase in ("forward", "backward"):
        exposed = run.exposed_gathers(phase)
        require(
            exposed <= MiB,
            f"The results are right, and within the budget. In {phase}, {exposed / MiB:g} MiB of weights are "
            "gathered with no matmul between the call and the wait. Only one block's may be.",
        )
    return _passed(run, "In each pass, all but one block travel while another computes.")


# The predictions


@prediction
def forgotten_division():
    def distance(scale):
        model, x = _model_and_batch()
        before = nn.utils.parameters_to_vector(model.parameters()).detach()
        (scale * model(x[:ROWS]).square().mean()).backward()
        adamw(model.parameters()).step()
        return (nn.utils.parameters_to_vector(model.parameters()).detach() - before).norm().item()

    ratio = distance(RANKS) / distance(1)
    choices = {"Half as far": 0.5, "Just as far": 1, "Twice as far": 2, "Four times as far": 4}
    return predict.pick(
        "Suppose that four ranks add up their gradients and forget to take the mean. "
        "Compared with a correct step, how far does AdamW move the weights?",
        list(choices),
        answer=min(choices, key=lambda choice: abs(choices[choice] - ratio)),
        origin="measured",
        why=f"The ratio is {ratio:.2f}. AdamW divides each gradient by its own running size, so a constant "
        "factor cancels, and the loss curve will not show you this bug. Gradient clipping and SGD would feel "
        "it. That is why the checks here compare the gradients as well as the weights.",
    )


@prediction
def dropped_weights():
    model, x = _model_and_batch()
    storages = weakref.WeakSet(weight.untyped_storage() for weight in model.parameters())
    loss = model(x[:ROWS]).square().mean()
    for weight in model.parameters():
        weight.data = torch.empty(0)
    kept = sum(storage.nbytes() for storage in storages) / MiB
    del loss
    assert not storages
    choices = {"All of it": 0, "About half of it": 4, "Almost none of it": 8}
    return predict.pick(
        "Forward has just finished. You run `weight.data = torch.empty(0)` on all 8 MiB of weights. "
        "How much of that memory is freed?",
        list(choices),
        answer=min(choices, key=lambda choice: abs(choices[choice] - kept)),
        origin="measured",
        why=f"{kept:g} MiB stay. Each `Linear` saved a transposed view of its weight for backward, and a "
        "view keeps the storage alive. Only the very first weight goes, because the batch needs no gradient.",
        covers=2,
    )


# The figures

WIDTH = 880
LEFT = 150  # room for the names of rows
SPAN = WIDTH - LEFT - 6
LEGEND_ROW = 16
LANE = 20
THIN_LANE = 15
GRID_HEIGHT = 20 + 3 * (LANE + 3)
CURVE_TOP = GRID_HEIGHT + 34
CURVE_BOTTOM = CURVE_TOP + 170
LEGEND_TOP = CURVE_BOTTOM + 78
GRID_ROWS = {  # the parts in each row, and the MiB that fill one of its cells
    ("weights",): (("parameters", "gathered_parameters"), 1.25),
    ("gradients", "grads"): (("gradients", "unsharded_gradients"), 1.25),
    ("optimizer state", "state"): (("optimizer_state",), 2),
}
SHORT_NAMES = {
    "optimizer_state": "state",
    "unsharded_gradients": "whole grads",
    "gathered_parameters": "gathered",
    "all_gather": "all-gather",
    "reduce_scatter": "reduce-sc.",
    "activations": "activations",
}
TRANSFER_COLORS = {
    "all-gather": COLORS["all_gather"],
    "reduce-scatter": COLORS["reduce_scatter"],
    "all-reduce": COLORS["gradients"],
}


def _legend(moments, top):
    """The parts that any of the moments has, in three columns."""
    present = [part for part in PARTS if any(moment.part(part) for moment in moments)]
    shapes = []
    for index, part in enumerate(present):
        row, column = divmod(index, 3)
        x = 16 + column * WIDTH / 3
        y = top + row * LEGEND_ROW
        names = [PARTS[part], SHORT_NAMES.get(part, PARTS[part])]
        shapes.append(dot(f"swatch {part}", x, y, 5, fill=COLORS[part]))
        shapes.append(text(f"legend {part}", x + 22, y, names, room=WIDTH / 3 - 40, size=11))
    return shapes


def _row_name(names, y):
    return text(f"row {names[0]}", 0, y, names, room=LEFT - 4, size=11)


def _grid(moment):
    """What each block holds at one moment."""
    pitch = SPAN / BLOCKS
    shapes = [_row_name(["MiB held now", "MiB"], 8)]
    for block in range(BLOCKS):
        middle = LEFT + pitch * (block + 0.5)
        names = [f"block {block}", str(block)]
        shapes.append(text(f"block {block}", middle, 8, names, room=pitch, anchor="middle", size=11))
    for row, (names, (parts, full)) in enumerate(GRID_ROWS.items()):
        y = 20 + row * (LANE + 3)
        shapes.append(_row_name(names, y + LANE / 2))
        for block in range(BLOCKS):
            sizes = {part: moment.held[part, block] / MiB for part in parts}
            total = sum(sizes.values())
            left = x = LEFT + pitch * block + 3
            for part, size in sizes.items():
                width = (pitch - 6) * size / max(full, total)
                if size:
                    shapes.append(
                        box(f"{part} {block}", x, y, width, LANE, fill=COLORS[part], tint=0.35, round=0)
                    )
                x += width
            label = f"{round(total, 2):g}" if total else ""
            key = f"cell {names[0]} {block}"
            shapes.append(
                box(key, left, y, pitch - 6, LANE, label, stroke=GREY, round=0, size=11, data=total)
            )
    if moment.block is not None:
        frame = (LEFT + pitch * moment.block, 0, pitch, GRID_HEIGHT)
        shapes.append(box("running", *frame, stroke=ACCENT, weight=2))
    return shapes


def _columns(run):
    """The edges of each moment's column. A matmul takes one unit, and so does a wait that nothing hid."""
    exposed = {transfer.stop for transfer in run.transfers if not transfer.overlaps}
    widths = [
        1 if index in exposed else {"matmul": 1, "update": 4}.get(moment.event, 0.08)
        for index, moment in enumerate(run.moments)
    ]
    return [0, *itertools.accumulate(widths)]


def _curve(run, xs, y_of):
    shapes = []
    below = [0] * len(run.moments)
    for part in PARTS:
        above = [base + moment.part(part) for base, moment in zip(below, run.moments, strict=True)]
        if above != below:
            outline = _steps(xs, above, y_of) + _steps(xs, below, y_of)[::-1]
            shapes.append(area(f"band {part}", outline, fill=COLORS[part], tip=PARTS[part]))
        below = above
    return shapes


def _steps(xs, heights, y_of):
    points = []
    for height, indices in itertools.groupby(range(len(heights)), key=heights.__getitem__):
        indices = list(indices)
        points += [(xs[indices[0]], y_of(height)), (xs[indices[-1] + 1], y_of(height))]
    return points


def _lanes(run, xs, top):
    """What the rank computes, with its waits in red, over each collective from its call to its wait."""
    look = {"stroke": PAPER, "weight": 0.5, "round": 0}
    shapes = [_row_name(["computes, or waits (red)", "computes"], top + THIN_LANE / 2)]
    for index, moment in enumerate(run.moments):
        if moment.event in ("matmul", "update"):
            tip = "AdamW's update" if moment.event == "update" else f"A matmul in {_when(moment)}"
            width = xs[index + 1] - xs[index]
            shapes.append(box(f"work {index}", xs[index], top, width, THIN_LANE, fill=GREY, tip=tip, **look))
    lanes = {}
    for kind, count in Counter(transfer.kind for transfer in run.transfers).items():
        lanes[kind] = top + (len(lanes) + 1) * (THIN_LANE + 2)
        names = [f"{count} × {kind}", kind.split("-")[1]]
        shapes.append(_row_name(names, lanes[kind] + THIN_LANE / 2))
    for index, transfer in enumerate(run.transfers):
        left = xs[transfer.start if transfer.overlaps else transfer.stop]
        size = (xs[transfer.stop + 1] - left, THIN_LANE)
        tip = f"{transfer.kind} of {transfer.nbytes / MiB:g} MiB"
        fill = TRANSFER_COLORS[transfer.kind]
        shapes.append(box(f"transfer {index}", left, lanes[transfer.kind], *size, fill=fill, tip=tip, **look))
        if not transfer.overlaps:
            shapes.append(
                box(f"wait {index}", left, top, *size, fill=RED, tip=f"Waits for the {tip}", **look)
            )
    return shapes


def _phases(run, xs, top):
    look = {"fill": GREY, "tint": 0.2, "stroke": PAPER, "size": 11}
    shapes = []
    for phase, indices in itertools.groupby(range(len(run.moments)), lambda index: run.moments[index].phase):
        indices = list(indices)
        left = xs[indices[0]]
        names = ["optimizer", "opt."] if phase == "the optimizer step" else [phase]
        shapes.append(box(f"phase {phase}", left, top, xs[indices[-1] + 1] - left, 16, names, **look))
    return shapes


def _scale(highest, budget, before, y_of):
    """The axis, with a rule for the budget and one for the peak of the previous stage."""
    shapes = []
    for mib in range(0, int(highest / MiB) + 1, 10 if highest > 20 * MiB else 5):
        names = [f"{mib} MiB", str(mib)]
        place = (LEFT - 8, y_of(mib * MiB) - 3)
        shapes.append(text(f"tick {mib}", *place, names, room=LEFT - 10, anchor="end", size=11))
    for name, nbytes, x, anchor in [
        ("budget", budget, WIDTH - 8, "end"),
        ("before", before, LEFT + 6, "start"),
    ]:
        y = y_of(nbytes)
        label = f"{name}: {round(nbytes / MiB, 1):g}"
        shapes.append(line(f"rule {name}", [(LEFT, y), (LEFT + SPAN, y)], stroke=GREY, dash="5 4"))
        shapes.append(text(f"name {name}", x, y - 8, label, anchor=anchor, size=11, halo=True))
    return shapes


def _story(run, units, highest, budget, before):
    """A scene for the fullest moment of each block's forward and backward, and of the optimizer step."""
    xs = [LEFT + SPAN * edge / units for edge in _columns(run)]

    def y_of(nbytes):
        return CURVE_BOTTOM - (CURVE_BOTTOM - CURVE_TOP) * nbytes / highest

    fixed = [
        *_phases(run, xs, GRID_HEIGHT + 6),
        *_curve(run, xs, y_of),
        *_scale(highest, budget, before, y_of),
        *_lanes(run, xs, CURVE_BOTTOM + 8),
        *_legend(run.moments, LEGEND_TOP),
    ]
    peak = run.peak
    spans = {}
    for index, moment in enumerate(run.moments):
        if moment.block is not None or moment.phase == "the optimizer step" or moment is peak:
            spans.setdefault(_when(moment), []).append(index)
    scenes = []
    for when, indices in spans.items():
        index = max(indices, key=lambda index: run.moments[index].total)
        moment = run.moments[index]
        x = (xs[index] + xs[index + 1]) / 2
        cursor = [
            line("cursor", [(x, y_of(moment.total)), (x, CURVE_BOTTOM + 8 + THIN_LANE)], stroke=INK),
            dot("now", x, y_of(moment.total), 4, data=moment.total),
        ]
        verb = "peaks at" if moment is peak else "holds up to"
        caption = f"In {when}, a rank {verb} {_mib(moment.total)}: {_largest_parts(moment)}."
        scenes.append(
            Scene(caption, {"run": [*_grid(moment), *fixed, *cursor]}, when, opening=moment is peak)
        )
    return scenes


def draw_run(name):
    """The reader's last checked run of an exercise beside its target, or the target alone."""
    stage = STAGES[name]
    before = list(STAGES)[list(STAGES).index(name) - 1]
    runs = {"your run": attempts[name]} if name in attempts else {}
    runs["the target"] = targets()[name]
    rules = (stage.budget * MiB, targets()[before].peak.total)
    units = max(_columns(run)[-1] for run in runs.values())
    highest = 1.08 * max(*rules, *(run.peak.total for run in runs.values()))
    stories = {label: _story(run, units, highest, *rules) for label, run in runs.items()}
    first, run = next(iter(runs.items()))
    title = f"{stage.label}: {first} peaks at {_mib(run.peak.total)}"
    if run.mistake:
        title += ", but does not match one process"
    subtitle = "One step on one of 4 CPU ranks. Columns are operations in order, not time"
    controls = {"show": Control(list(runs))} if len(runs) > 1 else {}
    return Figure(
        title,
        "measured",
        [Panel("run", WIDTH, LEGEND_TOP + 2.5 * LEGEND_ROW)],
        lambda show=first: stories[show],
        controls,
        subtitle,
    )


def _bars(title, rows, opening):
    """A stacked bar for the peak of each (label, run, sentence), and a scene that dwells on each."""
    pitch = 44
    highest = max(run.peak.total for _, run, _ in rows)
    legend = _legend([run.peak for _, run, _ in rows], pitch * len(rows) + 14)

    def bar(index, label, run, opacity):
        y = pitch * index
        heading = f"{label}: {_mib(run.peak.total)}"
        shapes = [text(f"name {index}", 4, y + 9, heading, bold=True, opacity=opacity, data=run.peak.total)]
        x = 4
        for part, name in PARTS.items():
            if nbytes := run.peak.part(part):
                width = (WIDTH - 8) * nbytes / highest
                look = {"fill": COLORS[part], "round": 0, "size": 11, "opacity": opacity}
                tip = f"{name}: {_mib(nbytes)}"
                shapes.append(
                    box(f"bar {index} {part}", x, y + 18, width, LANE, f"{nbytes / MiB:.1f}", tip=tip, **look)
                )
                x += width
        return shapes

    def panel(chosen):
        shapes = list(legend)
        for index, (label, run, _) in enumerate(rows):
            shapes += bar(index, label, run, 1 if chosen in (None, index) else 0.35)
        return {"bars": shapes}

    scenes = [Scene(opening, panel(None), opening=True)]
    for index, (_, run, sentence) in enumerate(rows):
        caption = f"{sentence} The peak is in {_when(run.peak)}. A step has {len(run.transfers)} collectives."
        scenes.append(Scene(caption, panel(index)))
    subtitle = (
        "What one rank holds at its peak, in MiB. The model has 8 MiB of weights, and 4 CPU ranks train it"
    )
    return Figure(
        title,
        "measured",
        [Panel("bars", WIDTH, pitch * len(rows) + 8 + 3 * LEGEND_ROW)],
        lambda: scenes,
        {},
        subtitle,
    )


def draw_targets():
    runs = targets()
    rows = [(stage.label, runs[name], stage.idea) for name, stage in STAGES.items()]
    highest, lowest = (_mib(runs[name].peak.total) for name in ("alone", "zero3"))
    title = f"Your code will take the peak from {highest} to {lowest}"
    caption = "All five train on the same batch, and end with the same weights. You write the last four."
    return _bars(title, rows, caption)


def draw_beside(set_up):
    """The reader's runs, or the targets of those that are not right yet, beside a run of `set_up`."""
    (real,) = measure(set_up)
    if real.mistake:
        raise labkit.InputError(real.mistake)
    rows = []
    for name, stage in list(STAGES.items())[1:]:
        own = name in attempts and not attempts[name].mistake
        run = attempts[name] if own else targets()[name]
        rows.append((f"{stage.label} ({'yours' if own else 'target'})", run, stage.idea))
    last = rows[-1][1]
    rows.append(("fully_shard", real, "PyTorch's FSDP2 ends with the same weights."))
    title = (
        f"fully_shard peaks at {_mib(real.peak.total)}, and prefetching by hand at {_mib(last.peak.total)}"
    )
    caption = (
        f"In a step, fully_shard calls {len(real.transfers)} collectives and sends {_mib(real.sent)} from "
        f"each rank. The version by hand calls {len(last.transfers)} and sends {_mib(last.sent)}."
    )
    return _bars(title, rows, caption)
