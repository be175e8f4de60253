"""Ordinary CUDA code on the fake GPU. Expected sizes come from arithmetic, or from real CPU tensors."""

import copy
import gc
import random
import sys
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.cuda import max_memory_allocated  # imported before any trace, as a notebook would
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import labkit
from labkit import InputError, fake_cuda, trace_step
from labkit.units import GiB, MiB

WEIGHTS = 6 * 256 * 256 * 4


def mlp(layers=6, width=256):
    return nn.Sequential(
        *[m for _ in range(layers) for m in (nn.Linear(width, width, bias=False), nn.Tanh())]
    )


def adam(model):
    return torch.optim.AdamW(model.parameters(), fused=True)


def step(model, optimizer, rows=16):
    optimizer.zero_grad()
    model(torch.randn(rows, 256, device="cuda")).sum().backward()
    optimizer.step()


def notes(timeline):
    return " ".join(timeline.warnings)


def line():
    return f"test_fake_cuda.py:{sys._getframe(1).f_lineno}"


def test_every_spelling_of_the_device():
    with fake_cuda():
        host, here = torch.ones(256), torch.zeros(256, device="cuda")
        made = [
            *(
                host.to(device)
                for device in ("cuda", "cuda:0", 0, torch.device("cuda"), torch.device(0), here)
            ),
            *(torch.ones(256, device=device) for device in ("cuda", 0, here.device)),
            *(host.cuda(), host.cuda(0), host.pin_memory().to(device="cuda", non_blocking=True)),
            *(torch.tensor([1.0] * 256, device="cuda"), torch.as_tensor(host, device="cuda")),
            *(here.new_zeros(256), here.new(256), here.new_tensor([1] * 256), host.type_as(here)),
            *(host.type("torch.cuda.FloatTensor"), copy.deepcopy(here)),
            torch.randn(256, device="cuda", generator=torch.Generator("cuda").manual_seed(0)),
        ]
        with torch.device("cuda"):
            made.append(torch.empty(256))
        assert {(t.device, t.is_cuda, t.is_cpu, t.is_meta, t.get_device()) for t in made} == {
            (torch.device("cuda", 0), True, False, False, 0)
        }
        assert torch.cuda.memory_allocated() == max_memory_allocated() == 1024 * (len(made) + 1)
        assert here.to("cuda") is here.cuda() is here and here.cpu().device == torch.device("cpu")
        assert torch.empty(2, device="meta").is_meta and here.to("meta").is_meta
        assert nn.Linear(2, 2).to(0).weight.is_cuda and "device='cuda:0'" in repr(here)


@pytest.mark.parametrize("width", [8, 512])
def test_moving_a_model_keeps_its_ties_and_its_optimizer(width):
    with fake_cuda() as run:
        model = nn.Sequential(nn.Embedding(128, width), nn.Linear(width, 128, bias=False))
        model[1].weight = model[0].weight
        optimizer = torch.optim.AdamW(model.parameters())
        model.cuda()
        model(torch.randint(128, (4,)).cuda()).sum().backward()
        optimizer.step()
    assert run.timeline.info["parameters"] == 128 * width
    assert run.timeline.categories["optimizer_state"].most == 2 * 4 * 128 * width


def test_tokens_and_masks_keep_their_real_values_and_nothing_is_said_about_them():
    data = TensorDataset(torch.arange(40).view(10, 4))
    with fake_cuda() as run:
        (batch,) = next(iter(DataLoader(data, batch_size=5, num_workers=2, pin_memory=True)))
        batch = batch.cuda()
        assert batch[batch % 2 == 0].shape == (10,) and (batch > 3).sum().item() == 16
        assert batch[1].tolist() == [4, 5, 6, 7] and batch.cpu().numpy().sum() == 190
    assert "made" not in notes(run.timeline)


def test_made_up_values_keep_a_loop_on_its_usual_path_and_are_named():
    with fake_cuda() as run:
        model = mlp().cuda()
        optimizer, scaler = adam(model), torch.amp.GradScaler()
        with torch.autocast("cuda"):
            out = model(torch.randn(64, 256).cuda())
        scaler.scale(loss := out.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        branch = (
            line() if torch.isfinite(loss) and torch.isfinite(out).all() and not out.isnan().any() else ""
        )
        read = f"{loss:.3f}" and line()
        shape = out[out > 0].numel() == out.numel() and line()
    assert out.dtype == torch.float16 and optimizer.state
    for words, place in (("branched", branch), ("read from", read), ("largest possible", shape)):
        assert place and any(words in note and place in note for note in run.timeline.warnings)


def test_a_router_is_given_even_choices():
    with fake_cuda() as run:
        picks = mlp(1).cuda()(torch.randn(64, 256).cuda())[:, :8].topk(2).indices
        assert picks.flatten().bincount().tolist() == [16] * 8 and len(torch.where(picks == 3)[0]) == 16
    assert "spread evenly" in notes(run.timeline)


def test_a_custom_operator_with_no_fake_version_is_named():
    @torch.library.custom_op("our_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() * 2)

    with (
        pytest.raises(InputError, match=r"test_fake_cuda.py:\d+.*our_tests.twice.*register_fake"),
        fake_cuda(),
    ):
        twice(torch.randn(4, device="cuda"))


def test_autocast_follows_cudas_lists_and_caches_weights():
    with fake_cuda(), torch.no_grad():
        model, x = mlp().cuda(), torch.randn(4, 256, device="cuda")
        model(x)
        before = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16):
            y = model(x)
            kinds = [
                t.dtype for t in (y, y.softmax(-1), F.layer_norm(y, (256,)), y.sum(), y.relu(), y.pow(2))
            ]
            assert torch.cuda.memory_allocated() == before + WEIGHTS // 2 + y.nbytes
        assert torch.cuda.memory_allocated() == before + y.nbytes
    assert kinds == [torch.bfloat16, *[torch.float32] * 3, torch.bfloat16, torch.float32]


def attention_peak(card, head=64, mask=False, dtype=torch.bfloat16):
    with fake_cuda(card) as run:
        q = torch.randn(1, 8, 4096, head, dtype=dtype, device="cuda", requires_grad=True)
        allowed = torch.ones(4096, dtype=torch.bool, device="cuda")[None] if mask else None
        scaled_dot_product_attention(q, q, q, allowed, dropout_p=0.1).sum().backward()
    return run.timeline.peak_bytes


@pytest.mark.slow
def test_attention_keeps_its_scores_only_where_cuda_would():
    scores = 8 * 4096 * 4096 * 4
    assert max(attention_peak("h100-80gb"), attention_peak("t4", dtype=torch.float16)) < scores / 4
    assert min(attention_peak("h100-80gb", head=100, mask=True), attention_peak("t4")) > 2 * scores
    with sdpa_kernel(SDPBackend.MATH):
        assert attention_peak("h100-80gb") > 2 * scores


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast_saves_memory(reentrant):
    def peak(recompute):
        with fake_cuda() as run:
            blocks, x = (
                [mlp(4).cuda() for _ in range(8)],
                torch.randn(65536, 256, device=0, requires_grad=True),
            )
            with torch.autocast("cuda"):
                for block in blocks:
                    x = checkpoint(block, x, use_reentrant=reentrant) if recompute else block(x)
            x.sum().backward()
        return run.timeline.peak_bytes

    assert peak(True) < 0.6 * peak(False)


@pytest.mark.slow
def test_inference_mode_counts_as_no_grad_does():
    def peak(mode):
        with fake_cuda() as run, mode():
            F.cross_entropy(
                nn.Linear(32, 4000).cuda()(torch.randn(512, 32).cuda()), torch.zeros(512).long().cuda()
            )
        return run.timeline.peak_bytes

    with torch.inference_mode():
        assert labkit.trace(labkit.Recipe("tiny", layers=1, seq=8)).categories["gradients"].most
    assert peak(torch.inference_mode) == peak(torch.no_grad) > 2 * 512 * 4000 * 4


def test_cublas_has_a_workspace_for_forward_and_one_for_backward():
    for card, size in (("h100-80gb", 32 * MiB), ("a100-80gb", 8_519_680)):
        with fake_cuda(card):
            x = torch.ones(16, 16, device="cuda", requires_grad=True)
            (x @ x).sum().backward()
            del x
            assert torch.cuda.memory_allocated() == 2 * size


@pytest.mark.parametrize(("remedy", "reserved"), [("record_stream", 8 * 64), ("wait", 64)])
def test_record_stream_piles_up_and_a_wait_does_not(remedy, reserved):
    with fake_cuda() as run:
        side = torch.cuda.Stream()
        for _ in range(8):
            with torch.cuda.stream(side):
                x = torch.empty(64 * MiB, dtype=torch.uint8, device="cuda")
            torch.cuda.current_stream().wait_stream(side)
            x.add_(1)
            x.record_stream(torch.cuda.current_stream()) if remedy == "record_stream" else side.wait_stream(
                side
            )
            del x
        assert (torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved()) == (64 * MiB, reserved * MiB)
        torch.cuda.synchronize()
        torch.empty(1, device="cuda")
        assert torch.cuda.memory_stats()["active_bytes.all.current"] == 0
    assert run.timeline.peak_bytes == reserved * MiB


def test_running_out_of_memory_is_torchs_error_and_the_report_explains_it():
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate 20.00 GiB.*capacity of 24.00 GiB"):  # noqa: SIM117
        with fake_cuda("24GiB") as run:
            kept = torch.empty(10 * GiB, dtype=torch.uint8, device="cuda")  # noqa: F841
            torch.empty(20 * GiB, dtype=torch.uint8, device="cuda")
    report = labkit.explain(run.timeline).to_dict()
    assert report["fits"] is False and report["findings"][0]["kind"] == "out_of_memory"


def test_what_forward_had_saved_when_it_ran_out_is_still_called_activations():
    with pytest.raises(torch.OutOfMemoryError), fake_cuda("1GiB") as run:
        mlp(32).cuda()(torch.randn(65536, 256, device="cuda"))
    assert run.timeline.categories["activations"].at_peak > 0.9 * run.timeline.peak_bytes


@pytest.mark.parametrize("conf", ["", "expandable_segments:True"])
def test_statistics_and_snapshots_agree_with_the_live_allocator(conf, tmp_path):
    draw, kept = random.Random(0), []
    with fake_cuda("2GiB", allocator=conf) as run:
        torch.cuda.memory._record_memory_history()
        for _ in range(300):
            if kept and draw.random() < 0.45:
                kept.pop(draw.randrange(len(kept)))
            elif draw.random() < 0.05:
                torch.cuda.empty_cache()
            else:
                try:
                    kept.append(torch.empty(int(2 ** draw.uniform(8, 30)), dtype=torch.uint8, device="cuda"))
                except torch.OutOfMemoryError:
                    torch.cuda.reset_peak_memory_stats()
        stats, reserved = torch.cuda.memory_stats(), torch.cuda.memory_reserved()
        assert stats["allocated_bytes.all.peak"] == torch.cuda.max_memory_allocated()
        assert stats["reserved_bytes.all.peak"] == torch.cuda.max_memory_reserved()
        assert (
            stats["reserved_bytes.small_pool.current"] + stats["reserved_bytes.large_pool.current"]
            == reserved
        )
        assert stats["allocation.all.current"] == len(kept) and stats["num_ooms"] > 0
        assert sum(segment["total_size"] for segment in torch.cuda.memory_snapshot()) == reserved
        assert "Non-releasable memory" in torch.cuda.memory_summary()
        torch.cuda.memory._dump_snapshot(tmp_path / "dump.pickle")
    loaded = labkit.load(tmp_path / "dump.pickle")
    assert (loaded.origin, loaded.peak_bytes) == ("traced", run.timeline.peak_bytes)
    assert loaded.peak_reserved_bytes == run.timeline.peak_reserved_bytes
    assert len(loaded.failures) == stats["num_ooms"]


@pytest.mark.parametrize("as_view", [False, True])
def test_ddp_keeps_buckets_beside_the_gradients(as_view):
    with fake_cuda(gpus=16, rank=11):
        dist.init_process_group("nccl")
        torch.cuda.set_device(local := dist.get_rank() % torch.cuda.device_count())
        model = nn.parallel.DistributedDataParallel(mlp().to(local), [local], gradient_as_bucket_view=as_view)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(3):
            step(model, optimizer)
        dist.barrier()
        assert next(model.parameters()).device == torch.device("cuda", 3)
        assert torch.cuda.memory_allocated() - 64 * MiB == (2 if as_view else 3) * WEIGHTS


@pytest.mark.parametrize("rank", [0, 3])
def test_fsdp_shards_a_model_that_was_built_on_the_host(rank):
    with fake_cuda(gpus=4, rank=rank) as run:
        model = mlp()
        for layer in (*model[::2], model):
            fully_shard(layer)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            step(model, optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor().item()
    assert run.timeline.categories["optimizer_state"].most == 2 * WEIGHTS // 4
    assert run.timeline.categories["all_gather"].largest == WEIGHTS // 6


def test_tensor_parallelism_under_fsdp_is_initialized_and_trained():
    with fake_cuda(gpus=4) as run:
        mesh = dist.init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
        with torch.device("meta"):
            model = mlp(2)
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"]).to_empty(device="cuda")
        nn.init.trunc_normal_(model[0].weight, std=0.02, a=-0.04, b=0.04)
        model[2].reset_parameters()
        step(model, adam(model))
    assert run.timeline.categories["parameters"].most == WEIGHTS // 3 // 4


def test_layers_that_need_special_care():
    with fake_cuda(gpus=2) as run:
        dist.init_process_group("nccl")
        x = torch.cuda.FloatTensor(2, 8, 256).normal_()
        packed = nn.utils.rnn.pack_padded_sequence(x, [8, 3], batch_first=True)
        assert nn.LSTM(256, 64).cuda()(packed)[0].data.shape == (11, 64)
        layers = (
            nn.SyncBatchNorm(8),
            nn.DataParallel(mlp(1)),
            torch.jit.script(mlp(1, 256)),
            nn.Conv1d(8, 8, 3),
        )
        nn.Sequential(*layers).cuda()(x).sum().backward()
    assert all(word in notes(run.timeline) for word in ("recurrent", "DataParallel", "convolutions"))


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_tensor_that_is_set_to_its_own_storage_keeps_its_size(device):
    with fake_cuda():
        layer = nn.Linear(256, 256, device=device)
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
        x = torch.randn(4, 256, device="cuda")
        assert layer.cuda()(x.set_(x)).shape == (4, 256) and x.set_(x[:2]).shape == (2, 256)


def test_a_view_has_an_address_inside_its_own_storage():
    with fake_cuda():
        first, second = (torch.empty(8, 8, device="cuda") for _ in range(2))
        assert first[1].data_ptr() == first.data_ptr() + 32 != second[1].data_ptr()


def test_work_in_another_thread_is_counted():
    with fake_cuda() as run:
        worker = threading.Thread(target=lambda: torch.ones(MiB, device="cuda"))
        worker.start()
        worker.join()
    assert run.timeline.peak_bytes == 4 * MiB


def process_state():
    with pytest.raises((AssertionError, RuntimeError)) as refusal:
        torch.empty(1, device="cuda:99")
    modules = (
        torch,
        torch.cuda,
        torch.Tensor,
        torch.nn.Module,
        dist,
        threading.Thread,
        sys.modules[__name__],
    )
    return (
        [
            {name: id(value) for name, value in vars(module).items() if callable(value)}
            for module in modules[1:]
        ],
        (torch.save, torch.Generator, sys.excepthook, list(sys.meta_path), gc.isenabled(), refusal.type),
        (
            torch.get_default_device(),
            torch.is_autocast_enabled("cuda"),
            torch.accelerator.current_accelerator(),
        ),
        (dist.is_initialized(), torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        torch._C._dispatch_dump("aten::dropout") + torch._C._dispatch_dump("aten::mm"),
    )


@pytest.mark.slow
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_later_cells_behave_as_before_and_real_weights_come_back(error):
    model = nn.Sequential(nn.Linear(256, 256), nn.BatchNorm1d(256))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(8, 256)
    model(x).square().sum().backward()
    optimizer.step()
    twin, twins_optimizer = copy.deepcopy((model, optimizer))
    with fake_cuda():
        pass
    before = process_state()
    with pytest.raises(error), fake_cuda(gpus=2):
        dist.init_process_group("nccl")
        step(model.cuda(), optimizer)
        torch.set_default_device("cuda")
        raise error
    assert process_state() == before
    for net, its_optimizer in ((model, optimizer), (twin, twins_optimizer)):
        its_optimizer.zero_grad()
        net(x).square().sum().backward()
        its_optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.slow
def test_a_second_recording_is_refused():
    errors = []

    def other():
        try:
            labkit.trace(labkit.Recipe("tiny", layers=1, seq=8))
        except InputError as error:
            errors.append(str(error))

    with labkit.profile():
        (worker := threading.Thread(target=other)).start()
        worker.join()
    assert "Another thread" in errors[0]
    for inner in (fake_cuda, labkit.profile):
        with fake_cuda(), pytest.raises(InputError, match="fake GPU"), inner():
            pass


# trace_step


@pytest.mark.slow
@pytest.mark.usefixtures("tensors_only")
def test_trace_step_takes_cudas_defaults():
    def peak(make_optimizer, train=step):
        return trace_step(mlp, make_optimizer, train, gpus=1).peak_bytes

    def mixed(model, optimizer):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            step(model, optimizer, 4096)

    assert peak(lambda m: torch.optim.AdamW(m.parameters())) == pytest.approx(5 * WEIGHTS, rel=0.01)
    assert peak(adam, mixed) < 0.75 * peak(adam, lambda m, o: step(m, o, 4096))


@pytest.mark.usefixtures("tensors_only")
def test_trace_step_leaves_out_what_is_on_the_host():
    def offloaded():
        return fully_shard(mlp(), offload_policy=CPUOffloadPolicy())

    def with_data(model, optimizer):
        data = torch.randn(10_000, 256, device="cpu")
        with torch.autograd.graph.save_on_cpu():
            loss = model(data[:4096].to("cuda")).sum()
        loss.backward()

    assert trace_step(offloaded, adam, step, gpus=2).categories["optimizer_state"].most == 0
    assert trace_step(mlp, adam, with_data).peak_bytes < 2 * WEIGHTS + 4 * 4096 * 256 * 4


@pytest.mark.usefixtures("tensors_only")
def test_trace_step_counts_everything_that_make_model_leaves():
    others = []

    def make():
        others.append(mlp().requires_grad_(False))
        model = nn.parallel.DistributedDataParallel(mlp())
        model.table = torch.ones(round(sum(rate.item() for rate in torch.linspace(0, 1, 3)) * 2), 1024)
        return model

    def distil(model, optimizer):
        others[0](torch.ones(1, 256))
        step(model, optimizer)

    timeline = trace_step(make, adam, distil, gpus=2)
    assert timeline.categories["parameters"].most == 2 * WEIGHTS
    assert timeline.total[-1] == pytest.approx(6 * WEIGHTS + 3 * 4096, abs=64)


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_a_recurrent_cell_trains_and_says_that_its_activations_are_a_guide(cell):
    with labkit.fake_cuda() as run:
        layer = cell(16, 32).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            layer(torch.randn(4, 16, device="cuda"))[0].sum().backward()
        assert layer.weight_hh.grad.shape == layer.weight_hh.shape
    assert any("recurrent layer" in warning for warning in run.timeline.warnings)
