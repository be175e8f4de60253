"""torch.compile on the fake GPU, and under `profile`."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from recipe_grid import OPTIONS, covering_recipes
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch.utils.checkpoint import checkpoint

import labkit
from labkit import fake_cuda

pytestmark = pytest.mark.slow
ROWS, WIDTH = 2048, 64


@pytest.fixture
def real_inductor():
    """Without its search for vector instructions, which starts a Python for each kind and saves no memory."""
    if not shutil.which("g++"):
        pytest.skip("the real Inductor needs a C++ compiler")
    with config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False, "compile_threads": 1}):
        yield


def norm_and_gate(x, weight):
    wide = x.to(x.device, torch.float32)
    normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).type_as(x)
    return F.silu(normed @ weight) * torch.ones(WIDTH, dtype=x.dtype, device="cuda" if x.is_cuda else "cpu")


def saved_bytes(function, device):
    """What autograd is handed to keep, which needs nothing of labkit's."""
    x, weight = (
        torch.randn(rows, WIDTH, dtype=torch.bfloat16, device=device, requires_grad=True)
        for rows in (ROWS, WIDTH)
    )
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        function(x, weight)
    return sum(sizes)


@pytest.mark.usefixtures("real_inductor")
def test_the_fake_gpu_saves_what_the_real_inductor_saves_and_then_leaves_it_alone():
    compiled = torch.compile(norm_and_gate, fullgraph=True)
    with fake_cuda() as run:
        eager, traced = saved_bytes(norm_and_gate, "cuda"), saved_bytes(compiled, "cuda")
    assert traced == saved_bytes(compiled, "cpu") < eager
    assert any("Fusion is assumed" in note for note in run.timeline.warnings)


def test_a_compiled_loss_makes_no_fp32_copies_of_the_logits():
    def peak(wrap):
        with fake_cuda() as run:
            logits = torch.randn(4096, 32768, dtype=torch.bfloat16, device="cuda", requires_grad=True)
            wrap(lambda x, y: F.cross_entropy(x.float(), y))(
                logits, torch.zeros(4096).long().cuda()
            ).backward()
        return run.timeline.peak_bytes / logits.numel()

    assert peak(lambda f: f) == pytest.approx(14, rel=0.01) and peak(torch.compile) == pytest.approx(
        4, rel=0.01
    )


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_graph_breaks_changing_shapes_and_autocast(backend):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

        def forward(self, x):
            x = F.dropout(self.first(x).relu())
            print(x.sum().item())
            return self.second(x + torch.arange(64, device=x.device))

    def train(model, optimizer):
        for rows in (128, 256):
            with torch.autocast("cuda"):
                out = model(torch.randn(rows, 64))
            assert out.dtype == torch.float16
            out.sum().backward()
            optimizer.step()

    make = lambda: torch.compile(Model(), backend=backend)  # noqa: E731
    timeline = labkit.trace_step(make, lambda model: torch.optim.AdamW(model.parameters()), train)
    assert timeline.categories["optimizer_state"].most == 2 * 4 * 2 * 64 * 65


@pytest.mark.usefixtures("real_inductor")
@pytest.mark.parametrize("warmed", [True, False])
def test_profile_measures_compiled_code_and_leaves_it_compiled(warmed, monkeypatch):
    # On some CPUs, oneDNN's bf16 matmul takes an fp32 workspace, which a profile says that it cannot see.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)

    def profilers_peak(function):
        with torch.profiler.profile(profile_memory=True) as profiler:
            function(x, weight).sum().backward()
        events = sorted(
            (e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"),
            key=lambda e: e.start_ns(),
        )
        return int(torch.tensor([event.nbytes() for event in events]).cumsum(0).max())

    torch.compiler.reset()
    counters.clear()
    x = torch.randn(ROWS, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(WIDTH, WIDTH, dtype=torch.bfloat16)
    compiled = torch.compile(norm_and_gate)
    if warmed:
        compiled(x, weight).sum().backward()
    x.grad = None
    with labkit.profile() as run:
        compiled(x, weight).sum().backward()
    made = run.timeline.held(run.timeline.allocated > 0).max()
    x.grad = None
    assert made == pytest.approx(profilers_peak(compiled), rel=0.01)
    x.grad = None
    assert made < 0.6 * profilers_peak(norm_and_gate) and counters["stats"]["unique_graphs"] == 1


def test_compiled_experts_say_that_they_break_the_graph_and_print_no_advice(recwarn):
    timeline = labkit.trace(labkit.Recipe("tiny-moe", layers=2, seq=32, gpus=2, ep=2, compile="blocks"))
    assert any("breaks each block's graph" in note for note in timeline.warnings)
    assert not [str(each.message) for each in recwarn if each.category is UserWarning]


def attend(x, weight):
    heads = (x @ weight)[None, None]
    return F.dropout(F.scaled_dot_product_attention(heads, heads, heads), 0.1).tanh() @ weight


def test_checkpointed_code_with_random_kernels_compiles_and_its_holders_name_their_lines():
    with fake_cuda() as run:
        x = torch.randn(ROWS, WIDTH, dtype=torch.bfloat16, device="cuda")
        weight = x[:WIDTH].clone().requires_grad_()
        torch.compile(lambda: checkpoint(attend, x, weight, use_reentrant=False))().sum().backward()
        assert weight.grad.shape == weight.shape
    sources = {site.source for site in run.timeline.sites if "attention" in site.op}
    assert sources == {f"test_compile.py:{attend.__code__.co_firstlineno + 2} in attend"}


def test_a_card_with_no_bf16_leaves_bf16_code_uncompiled():
    with fake_cuda("t4") as run:
        x = torch.randn(WIDTH, WIDTH, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        assert torch.compile(norm_and_gate)(x, x).grad_fn.name() == "MulBackward0"
    assert any("uncompiled" in note for note in run.timeline.warnings)


def test_compiled_convolutions_keep_channels_last():
    with fake_cuda():
        layer = nn.Conv2d(4, 8, 3).cuda().to(memory_format=torch.channels_last)
        both = torch.compile(lambda x: (y := layer(x), y.flatten(1)))
        images, rows = both(torch.randn(2, 4, 6, 6, device="cuda"))
        rows.sum().backward()
        assert images.is_contiguous(memory_format=torch.channels_last)


COVERING = covering_recipes(seed=0)


def test_the_covering_recipes_have_every_value_of_every_field():
    for name, values in OPTIONS.items():
        assert set(values) <= {getattr(recipe, name) for recipe in COVERING}, name


@pytest.mark.parametrize("recipe", COVERING, ids=range(len(COVERING)))
def test_compiling_goes_with_every_other_field_and_leaves_the_state_as_it_is(recipe):
    traced, modelled = labkit.trace(recipe), labkit.estimate(recipe.replace(compile="none"))
    assert any("Fusion is assumed" in note for note in traced.warnings)
    for name in ("parameters", "optimizer_state"):
        assert traced.categories[name].most == modelled.categories[name].most, name


def test_questions_about_the_card_do_not_break_a_graph():
    def tuned(x):
        blocks = torch.cuda.get_device_properties("cuda").multi_processor_count
        if torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0):
            return x.repeat(blocks + torch.cuda.current_device())
        return x

    with fake_cuda("h100-80gb"):
        assert torch.compile(tuned, fullgraph=True)(torch.ones(1, device="cuda")).shape == (132,)


@pytest.mark.parametrize("rows", [1024, 2048], ids=["elided", "needed"])
def test_a_transposing_copy_takes_the_memory_that_it_does_in_inductor(rows, real_inductor, tensors_only):
    def transposed(x):
        copy = (x @ x).T.contiguous()
        return copy @ x[:, :8] if rows == 1024 else copy.view(rows, -1) @ x[:512, :8]

    def peak(recording, device):
        with recording as run:
            x = torch.ones(1024, 1024, device=device)
            torch.compile(transposed)(x)
        return run.timeline.peak_bytes

    torch.compile(transposed)(torch.ones(1024, 1024))
    assert peak(fake_cuda(), "cuda") == pytest.approx(peak(labkit.profile(), "cpu"), rel=0.02)
