"""`--steps auto` against `--steps all`, which runs every pass."""

import random

import numpy as np
import pytest
from scripted import report, traced

from labkit.timeline_builder import TimelineBuilder
from labkit.tracing.scripts.lookahead.condensing import condense

FSDP = """
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
dist.init_process_group("nccl")
for module in (model[1], model[3], model):
    fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
optimizer = torch.optim.AdamW(model.parameters())
"""
# Each has its highest peak well after the first steps.
PROGRAMS = {
    "evaluation": "for i in range(1, 31):\n step()\n if i % 15 == 0: evaluate(64, passes=9)",
    "evaluation before zero_grad": """
        for i in range(1, 21):
            optimizer.zero_grad(); loss_of(8).backward(); optimizer.step()
            if i == 15: evaluate(64)""",
    "long batch": "for i in range(40): step(8, 300 if i == 31 else random.randrange(20, 64))",
    "wide and then long": "for i in range(30): step(*{12: (32, 20), 25: (8, 200)}.get(i, (8, 20 + i % 5)))",
    "long microbatch": """
        for i in range(60):
            loss_of(8, 300 if i == 46 else 64).backward()
            if i % 4 == 3:
                nn.utils.clip_grad_norm_(model.parameters(), 1).item()
                optimizer.step(); model.zero_grad()""",
    "long microbatch under no_sync": FSDP
    + """
for i in range(40):
    model.set_requires_gradient_sync(i % 4 == 3)
    loss_of(8, 300 if i == 30 else 64).backward()
    if i % 4 == 3:
        nn.utils.clip_grad_norm_(model.parameters(), 1); optimizer.step(); optimizer.zero_grad()""",
    "ddp": """
        torch.distributed.init_process_group("nccl")
        model = nn.parallel.DistributedDataParallel(model)
        for i in range(20): step(40 if i == 15 else 8)""",
    "average made late": """
        import copy
        for i in range(30):
            step()
            if i == 20: average = copy.deepcopy(model)""",
    "unfreezing": """
        model[3].requires_grad_(False)
        for i in range(30):
            step()
            if i == 20: model[3].requires_grad_(True)""",
    "a setting of the model changes": """
        class Repeat(nn.Module):
            def forward(self, x): return x.repeat(self.times, 1, 1)
        model.insert(1, Repeat())
        for i in range(20):
            model[1].times = 1 if i < 15 else 4
            model(torch.randint(4096, (8, 64)).cuda()).sum().backward(); optimizer.step()""",
    "second optimizer starts late": """
        critic = nn.Linear(2048, 2048).cuda()
        second = torch.optim.Adam(critic.parameters())
        for i in range(30):
            step()
            if i > 20:
                critic(torch.ones(4, 2048).cuda()).sum().backward(); second.step(); second.zero_grad()""",
    "decoder gets longer": """
        decoder = nn.Linear(4096, 4096, bias=False).cuda().requires_grad_(False)
        for i in range(20):
            memory = model(torch.randint(4096, (8, 256)).cuda()).mean((0, 1))
            decoder(torch.ones(3000 if i == 15 else 8, 4096).cuda() + memory).sum().backward()
            optimizer.step(); optimizer.zero_grad()""",
    "leak in the loop": """
        kept = []
        for i in range(40):
            logits = model(torch.randint(4096, (2, 16)).cuda())
            logits.sum().backward(); kept.append(logits.detach()); optimizer.step(); optimizer.zero_grad()""",
    "leak in a hook": """
        kept = []
        model[1].register_forward_hook(lambda module, args, output: kept.append(output.detach()))
        for i in range(30): step()""",
    "leak in a hook on the result": """
        kept = []
        model.register_forward_hook(lambda module, args, output: kept.append(output.detach()))
        for i in range(200): step(1, 8)""",
    "leak of gradients": """
        kept = []
        for i in range(12):
            loss_of(8).backward(); kept.append(model[1].weight.grad); kept.append(model[3].weight.grad)
            optimizer.step(); optimizer.zero_grad()""",
    "leak in backward": """
        kept = []
        model[3].weight.register_hook(lambda gradient: kept.append(gradient.clone()))
        for i in range(12): step()""",
    "evaluation keeps its graphs": """
        for i in range(8): step()
        model.eval()
        total = sum(loss_of(2) for _ in range(30))""",
    "evaluation joins its logits": """
        for i in range(8): step()
        with torch.no_grad():
            logits = torch.cat([model(torch.randint(4096, (2, 9 + i % 3)).cuda())[0] for i in range(300)])""",
    "large tensor outside the model": """
        for i in range(20):
            loss = model(torch.randint(4096, (8, 64)).cuda()).mul_(2).sum()
            if i == 15: torch.empty(2**25, device="cuda")
            loss.backward(); optimizer.step(); optimizer.zero_grad()""",
    "closure and scaler": """
        scaler = torch.amp.GradScaler()
        for i in range(10):
            scaler.scale(loss_of(8)).backward(); scaler.step(optimizer); scaler.update()
            assert all(p.grad is not None for p in model.parameters())
            optimizer.zero_grad()
        def closure():
            optimizer.zero_grad()
            loss_of(40 if i == 15 else 8).backward()
        for i in range(20): optimizer.step(closure)""",
}


def both(folder, code, **options):
    options |= dict(gpu="2GiB", gpus=4 if "init_process_group" in code else 1)
    quick = traced(folder, code, time_limit=10**4, **options)
    whole = traced(folder, code, steps="all", **options)
    assert not quick.error and not whole.error
    assert quick.timeline.info["seen"] == whole.timeline.info["seen"]
    assert quick.timeline.info["needed_bytes"] == pytest.approx(whole.timeline.info["needed_bytes"], rel=0.01)
    return quick, whole


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_skipping_finds_the_peak_that_running_every_pass_does(tmp_path, name):
    quick, whole = both(tmp_path, PROGRAMS[name])
    assert quick.has_skipped or name.startswith("leak")
    updates = [phase for phase in whole.timeline.phases if phase.name == "optimizer"]
    assert quick.timeline.info["needed_bytes"] > 1.05 * whole.timeline.total[: updates[2].stop].max()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_so_it_does_for_random_loops(tmp_path, seed):
    rng = random.Random(seed)
    code = f"""
    kept = []
    for i in range(1, 61):
        if {rng.random() < 0.5} and i % {(every := rng.randint(1, 3))} == 1: optimizer.zero_grad()
        loss = loss_of(random.randint(1, 8), int(random.lognormvariate(3.5, {rng.uniform(0, 0.8)})) + 1)
        loss.backward()
        kept.append(torch.empty({rng.choice([1, 10**3, 10**5])}, device="cuda"))
        if i % {every} == 0:
            optimizer.step()
            if i % {rng.randint(7, 20)} == 0: evaluate(random.randint(1, 40), passes=6)
            optimizer.zero_grad()
    """
    assert both(tmp_path, code)[0].has_skipped


@pytest.mark.slow
def test_the_report_counts_what_it_saw_and_shows_only_whole_steps(tmp_path):
    code = "for i in range(1, 401):\n step()\n if i % 200 == 0: evaluate(64, passes=20)"
    timeline = traced(tmp_path, code, gpu="2GiB", time_limit=10**4).timeline
    assert timeline.info["seen"] == dict(steps=400, evaluations=2, saves=0, batches=400, ended=True)
    assert "whole script: 400 steps, 2 evaluations and no save" in timeline.info["verdict"]
    assert sum(phase.name == "backward" for phase in timeline.phases) < 10


def test_a_teacher_is_no_evaluation(tmp_path):
    code = """
    teacher = nn.Linear(8, 8).cuda().eval()
    for i in range(12):
        with torch.no_grad(): teacher(torch.ones(8).cuda())
        step()
    """
    assert report(tmp_path, code)["seen"]["evaluations"] == 0


def test_a_script_that_never_ends_gets_a_verdict_on_what_was_seen(tmp_path):
    found = report(tmp_path, "while True: step()", time_limit=0)
    assert found["fits"] is True and found["seen"]["ended"] is False
    assert "no evaluation and no save" in found["verdict"] and "--time-limit" in found["verdict"]


def test_a_bare_except_does_not_keep_the_trace_from_ending(tmp_path):
    code = "while True:\n try:\n  step()\n except:\n  continue"
    assert report(tmp_path, code, time_limit=0)["fits"] is True


@pytest.mark.slow
def test_growth_is_carried_to_the_step_at_which_it_runs_out(tmp_path):
    code = "kept = []\nwhile True:\n step()\n kept.append(torch.empty(2**20, device='cuda'))"
    early = report(tmp_path, code, steps=12, allocator="expandable_segments:True", gpu="512MiB")
    last = int(early["verdict"].partition("by step ")[2].partition(",")[0])
    assert early["fits"] is None and "grows by 4.00 MiB a step" in early["verdict"]
    around = [
        report(tmp_path, code, steps=steps, allocator="expandable_segments:True", gpu="512MiB")["fits"]
        for steps in (last - 20, last + 2)
    ]
    assert around == [None, False]


def test_a_script_that_needs_what_a_skipped_pass_leaves_is_run_in_full(tmp_path):
    code = """
    features = []
    model[0].register_forward_hook(lambda module, args, output: features.append(output))
    for i in range(12):
        (loss_of(8) + features.pop().sum()).backward(); optimizer.step(); optimizer.zero_grad()
    """
    found = report(tmp_path, code)
    assert found["fits"] is True and found["seen"]["steps"] == 12 and "all were run" in found["warnings"][0]


@pytest.mark.slow
def test_so_is_one_that_now_and_then_differentiates_twice(tmp_path):
    code = """
    for i in range(12):
        x = torch.randn(512, 64).cuda().requires_grad_()
        y = model[3](model[1](x)).square().sum()
        if i == 10: y = y + torch.autograd.grad(y, x, create_graph=True)[0].square().sum()
        y.backward(); optimizer.step(); optimizer.zero_grad()
    """
    assert "all were run" in both(tmp_path, code)[0].timeline.warnings[0]


def test_a_real_error_late_in_the_loop_is_reported(tmp_path):
    result = traced(tmp_path, "for i in range(20): step()\nprint(undefined)")
    assert "NameError" in result.error and result.timeline.info["fits"] is None


@pytest.fixture
def nearly_out_of_time(monkeypatch):
    """The time is nearly up as soon as the first steps are done."""
    monkeypatch.setattr("labkit.tracing.scripts.lookahead.control.STOP_EARLY_AT", 0)


def test_a_long_epoch_is_ended_so_as_to_reach_the_evaluation(tmp_path, nearly_out_of_time):
    code = "for _ in torch.utils.data.DataLoader(range(10**9)): step()\nevaluate(200)"
    found = report(tmp_path, code, time_limit=10**4)
    assert found["fits"] is False and (found["seen"]["evaluations"], found["seen"]["ended"]) == (1, False)


@pytest.mark.slow
def test_trainer_is_asked_to_evaluate_and_save(tmp_path, nearly_out_of_time, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    code = """
    import transformers as t
    sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=2, num_hidden_layers=1)
    rows = [dict(input_ids=[7] * 64, labels=[7] * 64)] * 64
    settings = t.TrainingArguments(
        "out", max_steps=10**6, eval_strategy="steps", eval_steps=10**5, save_steps=10**5,
        per_device_train_batch_size=1, per_device_eval_batch_size=64, disable_tqdm=True,
    )
    model = t.LlamaForCausalLM(t.LlamaConfig(**sizes))
    t.Trainer(model, settings, train_dataset=rows, eval_dataset=rows).train()
    """
    found = report(tmp_path, code, head="", gpu="512MiB", time_limit=10**4)
    assert found["fits"] is False and (found["seen"]["evaluations"], found["seen"]["saves"]) == (1, 1)


@pytest.mark.slow
def test_trainers_steps_and_evaluation_passes_are_skipped(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.chdir(tmp_path)
    code = """
    import transformers as t
    sizes = dict(hidden_size=64, intermediate_size=64, num_attention_heads=2, num_hidden_layers=1)
    rows = [dict(input_ids=[7] * 64, labels=[7] * 64)] * 24
    settings = t.TrainingArguments(
        "out", num_train_epochs=1, eval_strategy="epoch", gradient_accumulation_steps=2, bf16=True,
        per_device_train_batch_size=1, per_device_eval_batch_size=2, disable_tqdm=True,
    )
    model = t.LlamaForCausalLM(t.LlamaConfig(**sizes))
    t.Trainer(model, settings, train_dataset=rows, eval_dataset=rows, compute_metrics=lambda _: {}).train()
    """
    quick, whole = both(tmp_path, code, head="")
    assert len(quick.timeline) < len(whole.timeline) / 2


def test_condensing_keeps_the_peak_and_what_lasts():
    for seed in range(50):
        rng, builder, alive = random.Random(seed), TimelineBuilder(), []
        for _ in range(200):
            if alive and rng.random() < 0.48:
                builder.free(alive.pop(rng.randrange(len(alive))))
            else:
                alive.append(builder.alloc(rng.randint(1, 1000), "temporaries"))
        whole = builder.timeline("traced", reserved=np.arange(201))
        short = condense(whole, [[20, 90], [120, 190]])
        assert (short.peak_bytes, short.peak_reserved_bytes) == (whole.peak_bytes, whole.peak_reserved_bytes)
        assert short.total[-1] == whole.total[-1] and short.ticks == len(short.reserved) < whole.ticks


def test_an_optimizer_whose_step_takes_other_arguments_than_a_closure(tmp_path):
    code = """
    class Mine(torch.optim.SGD):
        def step(self, scale):
            assert scale == 2
            super().step()
    optimizer = Mine(model.parameters())
    for _ in range(8):
        loss_of(8).backward()
        optimizer.step(2)
    """
    result = traced(tmp_path, code)
    assert not result.error and result.timeline.info["seen"]["steps"] == 8
