"""`labkit trace -- COMMAND`: launchers are followed to the script, and start no real training."""

import json
import os
import sys
import textwrap
from contextlib import nullcontext
from pathlib import Path

import pytest
from scripted import in_this_process

from labkit import InputError
from labkit.cli import main
from labkit.tracing.scripts.launching.commands import read_command

TRAIN = """
import os, sys, torch
import torch.distributed as dist
def train(width=256):
    model = torch.nn.Linear(width, width, bias=False).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    model(torch.randn(8, width, device="cuda")).sum().backward()
    optimizer.step()
"""
SHOW = "train()\nprint('SAW', sys.argv[1:], *map(os.getenv, ['RANK', 'WORLD_SIZE', 'LOCAL_RANK', 'NOTE']))"


@pytest.fixture
def trace(tmp_path, monkeypatch, capfd):
    """Runs the command in this process, on a train.py with the given ending."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("labkit.cli.trace.trace_script", in_this_process)

    def run(command, code=SHOW):
        Path("train.py").write_text(TRAIN + textwrap.dedent(code))
        status = main(["trace", "--json", *command.split()])
        out, run.err = capfd.readouterr()
        return status, json.loads(out or "{}")

    return run


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The module torch.distributed.launch")
@pytest.mark.parametrize(
    ("command", "saw"),
    [
        ("-- NOTE=a python3 -u -W ignore train.py -m 1", "['-m', '1'] None None None a"),
        ("-- torchrun --standalone train.py", "[] 0 1 0 None"),
        ("--rank 6 -- torchrun --nnodes 2 --nproc-per-node 4 -m train --lr 1", "['--lr', '1'] 6 8 2 None"),
        ("--gpus 4 -- torchrun --nproc-per-node gpu train.py", "[] 0 4 0 None"),
        ("--rank 1 -m torch.distributed.launch -- --nproc-per-node 2 train.py", "['--local-rank=1'] 1 2 1"),
        ("-- accelerate launch --num_processes 4 train.py", "[] 0 4 0 None"),
        ("-m accelerate.commands.launch -- --num_processes 1 train.py", "[] None None None None"),
    ],
)
def test_a_script_gets_what_its_launcher_would_give_it(trace, command, saw):
    status, report = trace(command)
    assert (status, report.get("parameters")) == (0, 256**2), trace.err
    assert f"SAW {saw}" in trace.err


@pytest.mark.slow
def test_a_shell_script_is_followed_with_its_variables(trace):
    launcher = f"{sys.executable} -m torch.distributed.run"
    Path("run.sh").write_text(
        f'NOTE=$({sys.executable} -c "print(3)") {launcher} --nproc-per-node $N train.py "$@"'
    )
    assert trace("-- N=2 bash run.sh --lr 1")[0] == 0, trace.err
    assert "SAW ['--lr', '1'] 0 2 0 3" in trace.err


@pytest.mark.slow
@pytest.mark.parametrize("start", ["subprocess.run(words, env={})", "os.execv(words[0], words)"])
def test_a_script_that_starts_the_training_is_followed(trace, start):
    Path("start.py").write_text(f"import os, subprocess, sys\nwords = [sys.executable, 'train.py']\n{start}")
    report = trace("start.py")[1]
    assert report.get("parameters") == 256**2, trace.err
    assert any("start.py was followed" in warning for warning in report["warnings"])


@pytest.mark.slow
def test_a_worker_of_multiprocessing_does_not_train(trace):
    code = """
    def work():
        torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        open("trained", "w")
    if __name__ == "__main__":
        worker = torch.multiprocessing.get_context("spawn").Process(target=work)
        worker.start()
        worker.join()
    """
    assert trace(os.path.abspath("train.py"), code)[0] == 2
    assert "torch.multiprocessing.spawn" in trace.err
    assert not Path("trained").exists()


@pytest.mark.slow
def test_spawn_says_how_many_ranks_there_are(trace):
    code = """
    def work(rank, ranks):
        dist.init_process_group("nccl", rank=rank, world_size=ranks)
        train(64 * dist.get_world_size() + rank)
    torch.multiprocessing.spawn(work, (2,), nprocs=2, join=False).join()
    """
    assert trace("train.py --rank worst", code)[1]["parameters"] == 129**2


@pytest.mark.slow
def test_objects_come_from_a_trace_of_their_sender(trace):
    code = """
    dist.init_process_group("nccl")
    rank = dist.get_rank()
    first, second, third = [{"width": 10} if rank == 0 else None], [None], [None]
    dist.broadcast_object_list(first)
    dist.scatter_object_list(second, [first[0]["width"] * n for n in (1, 2, 3)] if rank == 2 else None, src=2)
    if rank == 0:
        dist.send_object_list([second[0] + 1], dst=1)
    if rank == 1:
        dist.recv_object_list(third, src=0)
    train(second[0] + (third[0] or 0))
    """
    assert trace("train.py --gpus 3 --rank 1", code)[1].get("parameters") == (20 + 11) ** 2, trace.err


def test_a_launcher_that_refuses_its_options_is_named(trace):
    assert trace("-- torchrun --nproc-per-node")[0] == 2
    assert "torch.distributed.run exited with 2" in trace.err


def test_a_script_that_never_uses_the_gpu_is_an_error(trace):
    assert trace("train.py", "") == (2, {}) and "Nothing was put on the GPU" in trace.err


def test_the_default_tensor_type_can_be_cudas(trace):
    code = """
    torch.set_default_tensor_type(torch.cuda.HalfTensor)
    made = torch.zeros(4)
    torch.set_default_tensor_type("torch.FloatTensor")
    assert (made.is_cuda, made.dtype, torch.zeros(4).is_cpu) == (True, torch.float16, True)
    card = torch.cuda.get_device_properties(0)
    assert (card.shared_memory_per_block_optin, card.max_threads_per_multi_processor) == (232448, 2048)
    """
    assert trace("train.py", code)[0] == 0, trace.err


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("", "Name a script"),
        ("srun python train.py", "srun"),
        ("python -c pass", "file"),
        ("nothing", "no command"),
    ],
)
def test_a_command_that_cannot_be_followed_is_refused(command, words):
    with pytest.raises(InputError, match=words):
        read_command(command.split(), {})


@pytest.mark.parametrize(
    ("line", "hides"),
    [
        ("python -I train.py", True),
        ("python3 -uE -m train", True),
        ("PYTHONPATH=. python train.py", True),
        ("export PYTHONPATH=$(pwd)\npython train.py", True),
        ("env -i python train.py", True),
        ('export PYTHONPATH="$(dirname "$0"):${PYTHONPATH}"\npython -u train.py -S', False),
        ("python -I -c 'print(1)'  # PYTHONPATH=.", False),
    ],
)
def test_a_shell_script_that_would_hide_its_python_is_refused(tmp_path, line, hides):
    (tmp_path / "run.sh").write_text(line)
    with pytest.raises(InputError, match="would hide a Python") if hides else nullcontext():
        assert read_command(["bash", str(tmp_path / "run.sh")], os.environ)[0].kind == "executable"


@pytest.mark.parametrize(
    "start",
    ["subprocess.run([sys.executable, '-I', 'other.py'])", "os.system(f'{sys.executable} -E other.py')"],
)
def test_a_child_that_would_not_be_watched_is_not_started(trace, start):
    Path("other.py").write_text("open('started', 'w')")
    assert trace("train.py", f"import subprocess\n{start}")[0] == 2
    assert "would hide a Python" in trace.err and not Path("started").exists()


@pytest.mark.slow
def test_a_script_that_replaces_the_path_is_still_followed(trace):
    start = "import os, sys\nos.environ['PYTHONPATH'] = '.'\nos.system(f'{sys.executable} train.py')"
    Path("start.py").write_text(start)
    assert trace("start.py")[1].get("parameters") == 256**2, trace.err
