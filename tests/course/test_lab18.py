"""What lab 18 claims, the mistakes that its checkers name, and the script that it writes."""

import ast
import itertools
import linecache
import re
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import labkit
from labkit import exercises
from labkit.course.editions import edition
from labkit.course.labs import labs, tasks
from labkit.measure import ranks

pytestmark = pytest.mark.slow
(LAB,) = labs("18").values()
SOLUTIONS = {task.name: task.answer for task in tasks(LAB)}
PROSE = "\n".join("".join(cell["source"]) for cell in LAB["cells"])
needs_torchrun = pytest.mark.skipif(sys.platform == "win32", reason="the lab sends Windows to WSL")
_cell_numbers = itertools.count()


def run_cell(source, names):
    """Run a cell's imports and definitions. Its text is kept where a kernel keeps it."""
    file = f"lab18-cell-{next(_cell_numbers)}"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    tree = ast.parse(source)
    kinds = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
    tree.body = [node for node in tree.body if isinstance(node, kinds)]
    exec(compile(tree, file, "exec"), names)


def notebook(check, solutions="filled"):
    names = {"__name__": "__main__", "TINY": check.materials["pretrained"]()}
    for cell in edition(LAB, solutions)["cells"]:
        if cell["cell_type"] == "code":
            run_cell("".join(cell["source"]), names)
    return names


@pytest.fixture(scope="module")
def check():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        yield exercises.load("18")


@pytest.fixture(scope="module")
def project(check, tmp_path_factory):
    return check.materials["Project"](notebook(check)["main"], tmp_path_factory.mktemp("lab") / "my_run")


def losses(output):
    return [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)", output, re.M)]


# The script


@needs_torchrun
def test_under_torchrun_two_ranks_and_then_three_print_the_losses_of_one_process(check, project, capsys):
    notebook(check)["one_process"](6)
    wanted = losses(capsys.readouterr().out)
    for command in re.findall(r'project.run\("(torchrun .*)"\)', PROSE):
        project.run(command)
    output = capsys.readouterr().out
    assert output.count("[exit code 0]") == 2 and "3 cpu ranks, starting after step 3" in output, output
    assert losses(output) == pytest.approx(wanted, abs=2e-4)

    exported = transformers.AutoModelForCausalLM.from_pretrained(project.folder / "checkpoints" / "final")
    assert exported.config.architectures == ["Qwen3ForCausalLM"]
    assert exported.lm_head.weight is exported.model.embed_tokens.weight
    batches = [notebook(check)["make_batch"](10**9 + number, 1) for number in range(5)]
    joined = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    validation = float(re.findall(r"validation loss (\S+)", output)[-1])
    assert exported(**joined).loss.item() == pytest.approx(validation, abs=2e-4)


SMALL = dict(vocab_size=101, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
GATED = dict(intermediate_size=48, num_key_value_heads=1, head_dim=16)
OTHERS = {
    "gpt2": dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0),
    "gemma3_text": dict(GATED, layer_types=["sliding_attention", "full_attention"], sliding_window=8),
    "mixtral": dict(GATED, num_local_experts=4),
    "gpt_neox": dict(intermediate_size=48),
}


def test_the_solutions_assume_nothing_about_the_architecture(check, tmp_path, capsys):
    """A save that was cut short lies beside the last whole one, and must be passed over."""
    names = notebook(check)
    wanted = []
    for kind, options in OTHERS.items():
        config = transformers.AutoConfig.for_model(kind, **SMALL, **options)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / kind)
        names["TINY"] = tmp_path / kind
        names["one_process"](4)
        wanted.append(losses(capsys.readouterr().out))
        (tmp_path / kind / "out" / "step-00000003").mkdir(parents=True)
    train = names["train"]
    settings = names["argparse"].Namespace(batch=6, seq=32, every=100, lr=1e-3, recompute=True)
    kinds = list(OTHERS)

    def train_each(steps):
        settings.steps = steps
        for kind in kinds:
            settings.model = tmp_path / kind
            settings.out = tmp_path / kind / "out"
            train(settings, init_device_mesh("cpu", (dist.get_world_size(),)))

    labkit.run_ranks(train_each, 2, args=[2])
    labkit.run_ranks(train_each, 3, args=[4])
    first, second = torch.tensor(losses(capsys.readouterr().out)).view(2, len(OTHERS), 2)
    torch.testing.assert_close(torch.cat([first, second], 1), torch.tensor(wanted), atol=2e-4, rtol=0)


def test_the_script_takes_along_what_an_answer_needs_and_nothing_of_labkit(check):
    names = notebook(check)
    names["KEY"] = "app"
    run_cell(
        "import math as m\n"
        "from torch.distributed.checkpoint.stateful import Stateful\n"
        "class State(Stateful):\n    def state_dict(self):\n        return {KEY: m.pi}\n"
        "def save(model, optimizer, step, folder):\n    return State().state_dict()\n",
        names,
    )
    script = check.materials["assemble"](names["main"])
    assert "labkit" not in script and "load_whole" not in script and "@torch.no_grad()" in script
    written = {"__name__": "train"}
    exec(script, written)
    assert written["save"](None, None, 0, "") == {"app": pytest.approx(3.14159)}


def test_no_script_is_written_from_blanks_or_from_the_notebooks_objects(check, tmp_path):
    with pytest.raises(labkit.InputError, match="load_sharded, resume, train_step, evaluate, save"):
        check.materials["Project"](notebook(check, "none")["main"], tmp_path / "run")
    names = notebook(check) | {"original": torch.nn.Linear(1, 1)}
    run_cell("def main():\n    return original", names)
    with pytest.raises(labkit.InputError, match="needs original"):
        check.materials["Project"](names["main"], tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_a_learners_work_is_never_overwritten(check, tmp_path):
    def write():
        return check.materials["Project"](notebook(check)["main"], tmp_path / "run").folder

    assert write() == write() == tmp_path / "run"
    (tmp_path / "run" / "train.py").write_text("# edited")
    (tmp_path / "run_2").write_text("a file")
    assert write() == tmp_path / "run_3"
    assert (tmp_path / "run" / "train.py").read_text() == "# edited"


@pytest.mark.parametrize(("option", "verdict", "code"), [("", 0, 1), ("--recompute", 1, 0)])
def test_the_full_size_traces_say_what_the_lab_quotes(project, capsys, option, verdict, code):
    (job,) = re.findall(r'job = "(.*)"', PROSE)
    (command,) = re.findall(r'project.run\(f"(labkit .*)"\)', PROSE)
    project.run(command.format(job=f"{job} {option}"))
    report = " ".join(capsys.readouterr().out.split())
    assert re.findall(r"```text\n(.*)\n```", PROSE)[verdict] in report
    assert "3 steps, 1 evaluation and 1 save" in report and f"[exit code {code}]" in report
    assert option or re.search(r"activations [\d.]+ GiB 75%", report)
    assert not (project.folder / "big").exists()


# The checkers. The support file lists more answers, which the lab's own kernel tries.

LOCAL_CLIP = "torch.nn.utils.clip_grads_with_norm_(model.parameters(), max_norm, torch.nn.utils.get_total_norm([p.grad.to_local() for p in model.parameters()]))"  # noqa: E501
GATHER = "get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))"
MISTAKES = [
    ("load", " if first else None", "", "rank 1 held"),
    ("load", ", dtype=torch.float32", "", "Small updates need fp32"),
    ("step", "torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)", LOCAL_CLIP, "its own shards"),
    ("step", "optimizer.zero_grad()", "pass", "still there"),
    ("step", "dist.all_reduce(total)", "pass", "rank 0 returned"),
    ("evaluation", "@torch.no_grad()", "", "saved its activations"),
    ("checkpoint", "get_state_dict(model, optimizer)\n    dcp", f"{GATHER}\n    dcp", "a rank held"),
]


@pytest.mark.parametrize(("name", "right", "wrong", "words"), MISTAKES, ids=[row[3] for row in MISTAKES])
def test_a_solution_with_one_mistake_is_told_of_that_one(check, name, right, wrong, words):
    assert right in SOLUTIONS[name]
    names = notebook(check)
    run_cell(SOLUTIONS[name].replace(right, wrong), names)
    (task,) = (task for task in tasks(LAB) if task.name == name)
    verdict = eval(task.call, names | {"check": check})
    assert verdict.status == "wrong" and words in verdict.message, verdict


def test_the_figures_draw_the_learners_own_runs(layout_problems):
    check = exercises.load("18")
    names = notebook(check)
    assert check("load", names["load_sharded"]) and check("checkpoint", names["save"], names["resume"])
    loading = check.materials["draw_loading"](names["load_whole"])
    assert [("within" in scene.caption) for scene in loading.scenes()] == [False, True]
    resuming = check.materials["draw_resuming"](None, None)
    assert "are those of one process" in resuming.opening.caption
    for figure in (check.materials["draw_stages"](), loading, resuming):
        assert not layout_problems(figure)


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.device_count() > 0, reason="ranks import their own")
def test_ranks_start_with_the_callers_model_imported_once_a_call_uses_its_package(check, monkeypatch):
    def imported():
        return any(name.endswith("modeling_qwen3") for name in sys.modules)

    check.materials["pretrained"]()
    monkeypatch.setattr(ranks, "_launchers", {})
    try:
        assert labkit.run_ranks(imported) == [False, False]
        assert labkit.run_ranks(lambda package: imported(), args=[transformers]) == [True, True]
    finally:
        ranks._launcher().close()


# Claims


def test_a_tied_weight_cannot_be_in_two_groups_and_the_root_stays_gathered_after_evaluation():
    def work():
        def tied():
            model = torch.nn.Sequential(torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8, bias=False))
            model[1].weight = model[0].weight
            return model

        together = fully_shard(tied())
        with torch.no_grad():
            together(torch.arange(2))
        apart = tied()
        with pytest.raises(ValueError, match="shared with a parameter"):
            for module in [*apart, apart]:
                fully_shard(module)
            apart(torch.arange(2))
        return type(together[0].weight)

    assert labkit.run_ranks(work) == [torch.nn.Parameter] * 2


def test_autograd_does_not_notice_that_an_all_reduce_overwrote_what_it_saved():
    def work():
        weight = torch.ones(1, requires_grad=True)
        count = torch.tensor(3)
        loss = weight * count
        dist.all_reduce(count)
        loss.backward()
        return weight.grad.item()

    assert labkit.run_ranks(work) == [6, 6]


def test_the_lone_gather_fails_by_waiting(check):
    with pytest.raises((RuntimeError, TimeoutError), match="full_tensor"):
        labkit.run_ranks(notebook(check)["only_rank_0_gathers"], timeout=10)


def test_nccls_default_timeout_is_ten_minutes():
    source = linecache.getlines(dist.distributed_c10d.__file__)
    assert "Default value is 10 minutes for NCCL" in "".join(source)
    assert dist.constants.default_pg_nccl_timeout in (None, timedelta(minutes=10))


def test_a_rank_that_gets_its_weights_from_rank_0_can_be_traced(project, capsys):
    (job,) = re.findall(r'job = "(.*)"', PROSE)
    (command,) = re.findall(r'project.run\(f"(labkit .*)"\)', PROSE)
    ours, theirs = command.format(job=f"{job} --recompute").split(" -- ")
    project.run(f"{ours} --rank 1 -- {theirs}")
    report = " ".join(capsys.readouterr().out.split())
    assert "It fits" in report and "[exit code 0]" in report, report
