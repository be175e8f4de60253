"""CUDA graphs on the fake GPU. The allocator's private pools are checked in tests/allocator."""

import pytest
import torch
from scripted import traced
from torch import nn

import labkit
from labkit import fake_cuda
from labkit.units import MiB


def megabytes(count):
    return torch.empty(count * MiB, dtype=torch.uint8, device="cuda")


def capture(count, pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        assert torch.cuda.is_current_stream_capturing()
        megabytes(count).add_(1)
    return graph


def test_a_graph_keeps_its_memory_from_other_tensors_and_from_empty_cache_until_it_is_gone(tmp_path):
    with fake_cuda() as run:
        graph = capture(100)
        graph.replay()
        assert torch.cuda.memory_allocated() == 0
        megabytes(100)
        assert torch.cuda.memory_reserved() == 200 * MiB
        torch.cuda.empty_cache()
        assert torch.cuda.memory_stats()["reserved_bytes.all.current"] == 100 * MiB
        assert [segment["segment_pool_id"] != (0, 0) for segment in torch.cuda.memory_snapshot()] == [True]
        del graph
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == torch.cuda.memory_stats()["reserved_bytes.all.current"] == 0
    run.timeline.save(tmp_path / "graph.timeline")
    assert labkit.replay(labkit.load(tmp_path / "graph.timeline")).peak_reserved_bytes == 200 * MiB


@pytest.mark.parametrize("shares, reserved", [(False, 300), (True, 100)])
def test_graphs_that_share_a_pool_reuse_it_and_the_report_advises_that(shares, reserved):
    with fake_cuda() as run:
        pool = torch.cuda.graph_pool_handle() if shares else None
        graphs = [capture(100, pool) for _ in range(3)]
        del graphs[0]
        assert torch.cuda.memory_reserved() == reserved * MiB
    assert ("Let graphs share a pool" in str(labkit.explain(run.timeline))) != shares


def test_a_mem_pool_is_private_too():
    with fake_cuda():
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            megabytes(40)
        megabytes(40)
        assert torch.cuda.memory_reserved() == 80 * MiB


def test_what_a_capture_refuses_on_a_gpu_is_refused():
    with fake_cuda():
        weight = nn.Parameter(torch.ones(8, device="cuda"))
        weight.grad = torch.ones_like(weight)
        with (
            pytest.raises(RuntimeError, match="stream is capturing"),
            torch.cuda.graph(torch.cuda.CUDAGraph()),
        ):
            weight.sum().item()
        with pytest.raises(RuntimeError, match="capturable"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            torch.optim.AdamW([weight]).step()
        with pytest.raises(RuntimeError, match="non-default stream"):
            torch.cuda.CUDAGraph().capture_begin()


WHOLE_STEP = """
optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
tokens = torch.randint(4096, (64, 64)).cuda()
def step():
    optimizer.zero_grad()
    F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
    optimizer.step()
with torch.cuda.stream(torch.cuda.Stream()):
    for _ in range(3):
        step()
if {captures}:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    step = graph.replay
for _ in range({steps}):
    step()
torch.cuda.empty_cache()
evaluate(96)
"""


@pytest.mark.slow
def test_an_evaluation_that_fits_beside_eager_steps_does_not_fit_beside_a_graphs_pool(tmp_path):
    options = dict(gpu="512MiB", time_limit=1)
    eager, graphed, endless = (
        traced(tmp_path, WHOLE_STEP.format(captures=captures, steps=steps), **options).timeline
        for captures, steps in [(False, 2), (True, 2), (True, 10**12)]
    )
    assert eager.info["fits"] is True and graphed.info["fits"] is False
    assert endless.info["fits"] and not endless.info["seen"]["ended"]


def test_graphed_callables_train():
    with fake_cuda():
        model = nn.Sequential(nn.Linear(1024, 4096), nn.ReLU(), nn.Linear(4096, 8)).cuda()
        x = torch.randn(4096, 1024, device="cuda")
        torch.cuda.make_graphed_callables(model, (x,))(x).sum().backward()
        assert model[0].weight.grad.shape == (4096, 1024)
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > 4096 * 4096 * 4


@pytest.mark.slow
def test_reduce_overhead_keeps_a_steps_memory_in_a_pool_that_stops_growing():
    def reserved(mode):
        with fake_cuda():
            model = nn.Sequential(nn.Linear(1024, 8192), nn.ReLU(), nn.Linear(8192, 4096)).cuda()
            compiled = torch.compile(model, mode=mode)
            history = []
            for _ in range(5):
                result = compiled(torch.randn(8192, 1024, device="cuda"))
                result.sum().backward()
                model.zero_grad()
                history.append(torch.cuda.memory_reserved())
            torch.cuda.empty_cache()
            return history, torch.cuda.memory_reserved()

    hidden = 8192 * 8192 * 4
    (_, kept_plain), (history, kept) = reserved("default"), reserved("reduce-overhead")
    assert history[2] == history[4]
    assert kept > kept_plain + hidden
