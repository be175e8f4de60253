"""Playing one training step on a modelled device: every stage forward and backward, then the optimizer."""

from collections.abc import Sequence
from functools import cache
from itertools import starmap

from labkit.hardware import GPUS
from labkit.recipe import DTYPE_BYTES, Recipe
from labkit.simulate.autograd import OUTPUT_GRADIENT, GradientReady, Hook, HostSync, Stretch
from labkit.simulate.ddp import Ddp
from labkit.simulate.device import ModelledDevice
from labkit.simulate.fsdp import Fsdp
from labkit.simulate.groups import Stage, hooked_modules, make_groups
from labkit.simulate.optimizer_sizes import Allocations, optimizer_sizes, total_bytes
from labkit.simulate.parameters import Parameter, Sizes
from labkit.simulate.templates import RecipeKey, Template, make_template
from labkit.simulate.weights import Weight, stage_weights

UNFUSED_PASSES = 3  # an optimizer whose every element-wise operation is a kernel has about this much traffic
NO_ROW = -1


class ModelledStep:
    """`blocks_per_group` gives the length of each FSDP group, in place of the recipe's `bucket`."""

    def __init__(self, recipe: Recipe, blocks_per_group: Sequence[int] = ()) -> None:
        self.recipe = recipe
        self.device = ModelledDevice(GPUS[recipe.gpu])
        self.stages = _make_stages(recipe, self.device)
        self.strategy = (
            Fsdp(recipe, self.device, make_groups(recipe, self.stages, blocks_per_group))
            if recipe.strategy == "fsdp"
            else Ddp(recipe, self.device)
        )
        parameters = dict.fromkeys([each for stage in self.stages for each in stage.parameters.values()])
        self._sizes = [parameter.sizes for parameter in parameters]
        trained = [sizes.for_optimizer for sizes in self._sizes if sizes.weight.trained]
        self._optimizer = optimizer_sizes(recipe, trained)
        self._state_bytes = total_bytes(self._optimizer.state)
        self._gradient_bytes = DTYPE_BYTES[recipe.master_dtype] * sum([weight.local for weight in trained])
        self._tied = self.stages[0].parameters["table"] if recipe.spec.tied else None
        self._tied_parts: list[int] = []  # the rows of its gradient so far
        self._sums_tied_in_place = False

    def trainable_parameters(self) -> int:
        return sum([sizes.trainable for sizes in self._sizes])

    def offloaded_bytes(self) -> int:
        """The shards of the parameters, their gradients and the optimizer's state, which offload moves."""
        return (
            sum(sum(sizes.stored_bytes) for sizes in self._sizes) + self._gradient_bytes + self._state_bytes
        )

    def run(self) -> ModelledDevice:
        device = self.device
        recipe = self.recipe
        if not recipe.offload:
            self._declare_state()
        if workspace := device.gpu.blas_workspace:  # one for the thread of forward, and one for backward's
            device.declare([device.kind(workspace, "temporaries", op="cuBLAS workspace")] * 2)
        for microbatch in range(recipe.microbatches):
            self.strategy.reducing = recipe.sync == "every" or microbatch == recipe.microbatches - 1
            self._backward(self._forward())
        device.enter("optimizer")
        device.begin("optimizer")
        if not recipe.offload:
            self._update()
        return device

    def _kinds(self, allocations: Allocations, category: str, op: str = "") -> list[int]:
        kind = cache(lambda name, nbytes: self.device.kind(nbytes, category, name, op))
        return list(starmap(kind, allocations))

    def _declare_state(self) -> None:
        """The shards, the model's buffers and the optimizer's state are there from the start."""
        device = self.device
        device.declare([kind for sizes in self._sizes for kind in sizes.stored])
        if outline := self.recipe.outline:
            for elements, width in filter(any, outline.buffers):
                nbytes = elements * (width or DTYPE_BYTES[self.recipe.stored_dtype])
                device.declare([device.kind(nbytes, "parameters")])
        device.declare(self._kinds(self._optimizer.state, "optimizer_state"))

    def _update(self) -> None:
        """A fused kernel reads the gradient, and reads and writes the weight and the state."""
        recipe = self.recipe
        traffic = 3 * self._gradient_bytes + 2 * self._state_bytes
        if recipe.optimizer_impl != "fused" and recipe.optimizer != "adamw-8bit":
            traffic *= UNFUSED_PASSES
        kinds = self._kinds(self._optimizer.temporaries, "temporaries", f"{recipe.optimizer_impl} update")
        self.device.spend(traffic)
        self.device.free_all(self.device.alloc_all(kinds))

    def _forward(self) -> list[list[int]]:
        """Return a table for each stage, which gives the device's event for each event of its template."""
        device = self.device
        embedding, *_, head = self.stages
        tables: list[list[int]] = []
        row = NO_ROW
        device.enter("forward")
        self.strategy.start_forward()
        for stage in self.stages:
            rows = device.declare(stage.kinds)
            # The second half is there so that table[~slot] is ~table[slot], which stands for a free.
            table = [row, NO_ROW, *rows, *range(-rows.stop, -rows.start), ~NO_ROW, ~row]
            device.begin(f"forward {stage.name}")
            if stage is head:
                self._play(embedding, embedding.template.before_head, tables[0])
            self._play(stage, stage.template.forward, table)
            row = table[stage.template.output]
            tables.append(table)
        if self.recipe.autocasts:
            for stage, table in zip(self.stages, tables, strict=True):
                self._play(stage, stage.template.after_autocast, table)
        return tables

    def _backward(self, tables: list[list[int]]) -> None:
        row = NO_ROW
        self.device.enter("backward")
        for stage in reversed(self.stages):
            table = tables.pop()
            table[OUTPUT_GRADIENT] = row
            table[~OUTPUT_GRADIENT] = ~row
            self.device.begin(f"backward {stage.name}")
            self._play(stage, stage.template.backward, table)
            row = table[stage.template.input_gradient]
        self.strategy.end_backward()

    def _play(self, stage: Stage, stretches: list[Stretch], table: list[int]) -> None:
        device = self.device
        for look_up, seconds, cue in stretches:
            device.events += look_up(table)
            device.now += seconds
            if isinstance(cue, GradientReady):
                parameter = stage.parameters[cue.weight]
                if parameter is self._tied:
                    self._tied_gradient(parameter, table[cue.slot], cue.is_view)
                else:
                    self.strategy.gradient(parameter, table[cue.slot])
            elif isinstance(cue, Hook):
                if group := stage.hooks.get(cue):
                    getattr(self.strategy, cue.name)(group)
            elif isinstance(cue, HostSync):
                device.host = device.now
            elif cue:
                device.send(cue, stage.name, device.now, blocking=True)

    def _tied_gradient(self, parameter: Parameter, row: int, is_view: bool) -> None:
        """The head's part waits for the embedding's, which is added to it in place if torch can do that."""
        device = self.device
        parts = self._tied_parts
        parts.append(row)
        if len(parts) == 1:
            self._sums_tied_in_place = not is_view and self.recipe.tp == 1
            return
        kind = device.rows[parts[0]]
        if self.recipe.tp > 1:  # the embedding's part is cut down to this rank's rows
            parts.append(device.alloc(kind))
        total = parts.pop(0) if self._sums_tied_in_place else device.alloc(kind)
        device.free_all(parts)
        parts.clear()
        self.strategy.gradient(parameter, total)


def _make_stages(recipe: Recipe, device: ModelledDevice) -> list[Stage]:
    """The embedding, each block and the head. Blocks that are alike share a template and their sizes."""
    key = RecipeKey.of(recipe)
    hooked = {"embedding": ("",), "head": ("", "root")}

    @cache
    def describe(
        role: str, weights: tuple[Weight, ...], masked: bool
    ) -> tuple[Template, list[int], list[Sizes]]:
        template = make_template(key, role, weights, hooked.get(role) or hooked_modules(recipe), masked)
        prefix = role if role in hooked else "blocks.*"
        kinds = []
        for slot in template.slots[OUTPUT_GRADIENT + 1 :]:
            module = "loss" if slot.module == "loss" else f"{prefix}.{slot.module}".rstrip(".")
            kinds.append(device.kind(slot.nbytes, slot.category, module, slot.op))
        return template, kinds, [Sizes(weight, prefix, recipe, device) for weight in weights]

    def stage(name: str, role: str, weights: tuple[Weight, ...], masked: bool) -> Stage:
        template, kinds, sizes = describe(role, weights, masked)
        return Stage(name, template, kinds, {each.weight.name: Parameter(each) for each in sizes}, {})

    embedding, *blocks, head = stage_weights(recipe)
    windows = recipe.outline.windows if recipe.outline else [0] * len(blocks)
    masked = [0 < window <= recipe.seq for window in windows]
    stages = [stage("embedding", "embedding", embedding, any(masked))]
    for index, weights in enumerate(blocks):
        role = "first" if recipe.lora and index == 0 else "block"
        stages.append(stage(f"blocks.{index}", role, weights, masked[index]))
    stages.append(stage("head", "head", head, False))
    if recipe.spec.tied:
        stages[-1].parameters["table"] = stages[0].parameters["table"]
    return stages
