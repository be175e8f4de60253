"""Real trainers, unchanged and started by their own launchers. Their state must be what sharding implies."""

import json
import os
from pathlib import Path

import pytest

from labkit.cli import main

pytestmark = pytest.mark.slow

WIDTH, VOCABULARY, LAYERS, GPUS = 256, 512, 2, 4
LLAMA_PARAMETERS = 2 * VOCABULARY * WIDTH + LAYERS * (4 * WIDTH**2 + 3 * WIDTH * 512 + 2 * WIDTH) + WIDTH
LLAMA = """
import torch, transformers as hf
row = dict(input_ids=[1] * 64, attention_mask=[1] * 64, labels=[1] * 64)
settings = dict(per_device_train_batch_size=2, bf16=True, max_steps=6, save_steps=6, eval_steps=6,
    eval_strategy="steps", report_to="none", disable_tqdm=True)
"""
TRAINER = """
options = hf.TrainingArguments("out", **settings)
model = hf.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
hf.Trainer(model, options, train_dataset=[row] * 64, eval_dataset=[row] * 8).train()
"""
ACCELERATE = """
accelerator = __import__("accelerate").Accelerator()
model = hf.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
for _ in range(6):
    tokens = torch.ones(2, 64, dtype=torch.long, device=accelerator.device)
    accelerator.backward(model(tokens, labels=tokens).loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
accelerator.save_state("out")
"""


@pytest.fixture
def trace(tmp_path, monkeypatch, capfd):
    """Traces a command in a folder that has a small Llama's config, a tokenizer and the given files."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("model").mkdir()
    sizes = dict(vocab_size=VOCABULARY, hidden_size=WIDTH, intermediate_size=512, num_hidden_layers=LAYERS)
    config = dict(sizes, model_type="llama", num_attention_heads=4, architectures=["LlamaForCausalLM"])
    Path("model/config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "<s>": 1, "</s>": 2}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save("model/tokenizer.json")
    Path("model/tokenizer_config.json").write_text(json.dumps(dict(bos_token="<s>", eos_token="</s>")))

    def run(command, files):
        for name, content in files.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
        status = main(["trace", "--json", "--check", "--", *command.split()])
        out, err = capfd.readouterr()
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def other_trainers(monkeypatch):
    if not (folder := os.environ.get("LABKIT_TRAINERS")):
        pytest.skip("LABKIT_TRAINERS does not name a folder with DeepSpeed, torchtitan and TRL; see .ci/run")
    monkeypatch.syspath_prepend(folder)


def most(report, category):
    return report["categories"].get(category, {}).get("most", 0)


def accelerate_config(kind, **sections):
    machine = dict(compute_environment="LOCAL_MACHINE", num_machines=1, num_processes=GPUS)
    return dict(machine, distributed_type=kind, mixed_precision="bf16", **sections)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("script", [TRAINER, ACCELERATE], ids=["trainer", "accelerate"])
def test_fsdp_from_accelerates_config(trace, script, version):
    fsdp = dict(
        fsdp_version=version,
        fsdp_auto_wrap_policy="TRANSFORMER_BASED_WRAP",
        fsdp_reshard_after_forward="FULL_SHARD" if version == 1 else True,
        fsdp_state_dict_type="SHARDED_STATE_DICT",
        fsdp_cpu_ram_efficient_loading=True,
    )
    files = {"train.py": LLAMA + script, "fsdp.json": accelerate_config("FSDP", fsdp_config=fsdp)}
    report = trace("accelerate launch --config_file fsdp.json train.py", files)
    assert most(report, "optimizer_state") == pytest.approx(8 * LLAMA_PARAMETERS / GPUS, rel=0.01)
    assert report["parameters"] == LLAMA_PARAMETERS
    assert report["seen"]["ended"] and report["seen"]["steps"] == 6


ZERO = """
import argparse, deepspeed, torch
parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int, required=True)
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False) for _ in range(16)))
engine, *_ = deepspeed.initialize(parser.parse_args(), model, model_parameters=model.parameters())
for _ in range(6):
    engine.backward(engine(torch.randn(2048, 2048, device=engine.device, dtype=torch.bfloat16)).sum())
    engine.step()
engine.save_checkpoint("out")
"""


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed(trace, other_trainers, stage, offload):
    zero = dict(stage=stage, reduce_bucket_size=2**22, allgather_bucket_size=2**22)
    if offload:
        zero["offload_optimizer"] = dict(device="cpu", pin_memory=True)
    config = dict(
        train_micro_batch_size_per_gpu=2048,
        bf16=dict(enabled=True),
        optimizer=dict(type="AdamW", params=dict(lr=1e-4)),
        gradient_clipping=1.0,
        zero_optimization=zero,
    )
    files = {"train.py": ZERO, "zero.json": config}
    report = trace(f"deepspeed --num_gpus {GPUS} train.py --deepspeed_config zero.json", files)
    count = 16 * 2048**2
    shard = count / GPUS
    weights = 2 * (shard if stage == 3 else count)  # in bf16, beside a shard of their copy in fp32
    assert report["parameters"] == count
    assert {finding["kind"] for finding in report["findings"]} <= {"reserved_over_allocated", "activations"}
    at_peak = report["categories"]["parameters"]["at_peak"]
    assert at_peak == pytest.approx(weights + (0 if offload else 4 * shard), rel=0.01)
    assert most(report, "optimizer_state") == pytest.approx(0 if offload else 8 * shard, abs=4096)
    assert report["seen"]["ended"] and report["seen"]["steps"] == 6


def test_trainer_with_zero_3_from_accelerates_config(trace, other_trainers):
    zero = dict(zero_stage=3, zero3_init_flag=True, gradient_accumulation_steps=1)
    files = {"train.py": LLAMA + TRAINER, "zero.json": accelerate_config("DEEPSPEED", deepspeed_config=zero)}
    report = trace("accelerate launch --config_file zero.json train.py", files)
    assert (report["parameters"], report["seen"]["steps"]) == (LLAMA_PARAMETERS, 6)
    assert most(report, "gradients") == pytest.approx(2 * 5e8, rel=0.01)  # the default reduce_bucket_size
    assert most(report, "optimizer_state") == pytest.approx(8 * LLAMA_PARAMETERS / GPUS, rel=0.01)


def test_trl(trace, other_trainers):
    script = """
import datasets, trl
data = datasets.Dataset.from_list([dict(text="a " * 63)] * 64)
trl.SFTTrainer("model", trl.SFTConfig("out", **settings), train_dataset=data, eval_dataset=data).train()
"""
    report = trace("torchrun --nproc-per-node 2 train.py", {"train.py": LLAMA + script})
    assert most(report, "optimizer_state") == pytest.approx(8 * LLAMA_PARAMETERS, rel=0.01)


def test_liger_never_holds_all_the_logits(trace, other_trainers):
    script = """
row = {name: value * 32 for name, value in row.items()}
options = hf.TrainingArguments("out", use_liger_kernel=True, **settings | dict(eval_strategy="no"))
model = hf.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32, vocab_size=2**17)
hf.Trainer(model, options, train_dataset=[row] * 64).train()
"""
    report = trace("python train.py", {"train.py": LLAMA + script})
    parameters = LLAMA_PARAMETERS + 2 * (2**17 - VOCABULARY) * WIDTH
    logits = 2 * 2048 * 2**17 * 2  # in bf16
    assert most(report, "optimizer_state") == pytest.approx(8 * parameters, rel=0.01)
    assert max(most(report, kind) for kind in ("activations", "temporaries")) < logits / 2
    assert report["seen"]["ended"] and report["seen"]["steps"] == 6


TITAN = """
[model]
name = "llama3"
flavor = "debugmodel"
hf_assets_path = "model"
[training]
local_batch_size = 2
seq_len = 128
steps = 6
dataset = "c4_test"
dataset_path = "data"
"""


def test_torchtitan_with_expert_parallelism_sends_every_routed_token(trace, other_trainers):
    job = TITAN.replace("llama3", "deepseek_v3") + "[parallelism]\nexpert_parallel_degree = 4\n"
    files = {
        "job.toml": job + '[activation_checkpoint]\nmode = "full"',
        "data/train.json": [dict(text="a " * 500)] * 64,
    }
    report = trace(f"torchrun --nproc_per_node={GPUS} -m torchtitan.train --job.config_file job.toml", files)
    tokens, experts_per_token, width = 2 * 128, 3, 256
    rows = tokens * experts_per_token + 1  # it adds one for padding
    assert report["categories"]["all_to_all"]["largest"] == rows * width * 2


def test_torchtitan(trace, other_trainers):
    files = {"job.toml": TITAN, "data/train.json": [dict(text="a " * 500)] * 64}
    report = trace(f"torchrun --nproc_per_node={GPUS} -m torchtitan.train --job.config_file job.toml", files)
    parameters = 2 * 2048 * 256 + 6 * (4 * 256**2 + 3 * 256 * 768 + 2 * 256) + 256
    assert most(report, "optimizer_state") == pytest.approx(8 * parameters / GPUS, rel=0.01)
    assert report["seen"]["ended"] and report["seen"]["steps"] == 6
