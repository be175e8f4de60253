"""What operators raise, return and allocate on the fake GPU, against real CPU tensors or CUDA's source."""

import json
import subprocess
import sys
from itertools import accumulate

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from paths import ROOT
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import labkit
from labkit import fake_cuda


@pytest.fixture(autouse=True)
def unprotected(monkeypatch):
    monkeypatch.setattr(
        "labkit.tracing.gpu.protect", lambda *_: None
    )  # guarding files takes most of the time


def labels(x, *shape):
    return torch.ones(shape, dtype=torch.long, device=x.device)


def attend(q, k, mask=None):
    return F.scaled_dot_product_attention(q[None, None], k[None, None], k[None, None], mask)


def assign(x, index, value):
    x[index] = value


def under_autocast(x):
    with torch.autocast("cuda"):
        return F.layer_norm(x @ x.half(), (128,), x[0])


REFUSED = [
    ("same device", lambda x: x + torch.randn(128)),
    ("same device", lambda x: nn.Linear(128, 128)(x)),  # whose weight is too large to be real
    ("same device", lambda x: nn.Linear(128, 2).cuda()(x.cpu())),
    ("same device", lambda x: F.cross_entropy(x, torch.zeros(128).long())),
    ("same device", lambda x: F.embedding(torch.arange(4), x)),
    ("same device", lambda x: torch.cat([x, x.cpu()])),
    ("same device", lambda x: torch.zeros(()).add_(x.sum())),
    ("same device", lambda x: assign(x, labels(x, 1), torch.ones(1, 128))),
    ("same device", lambda x: x.index_copy(0, torch.arange(128), x)),
    ("same device", lambda x: attend(x, x, torch.ones(128, 128).bool())),
    ("indices should be", lambda x: torch.ones(4)[labels(x, 2)]),
    ("to numpy", np.asarray),
    ("same dtype", lambda x: x @ x.half()),
    ("same dtype", lambda x: F.linear(x, x, x[0].double())),
    ("same dtype", lambda x: F.conv1d(x[None], x[:, :, None].half())),
    ("same dtype", lambda x: F.layer_norm(x.bfloat16(), (128,), x[0])),
    ("same dtype", lambda x: assign(x, labels(x, 1), x[:1].half())),
    ("same dtype", lambda x: attend(x, x.half())),
    ("attn_mask dtype", lambda x: attend(x, x, x.long())),
    ("int64", lambda x: F.cross_entropy(x, labels(x, 128).int())),
    ("not implemented", lambda x: x.long() @ x.long()),
    ("boolean masks", lambda x: x.masked_scatter(labels(x, 128).byte(), x)),
    ("same dtype", lambda x: nn.GRU(128, 4).cuda()(x, x[:1, :4].half())),
    ("training mode", lambda x: nn.GRU(128, 4).cuda().eval()(x)[0].sum().backward()),
    ("Index 128 .* size 128", lambda x: F.embedding(128 * labels(x, 2), x)),
    ("Index -1", lambda x: F.embedding_bag(-labels(x, 2, 2), x)),
    ("Index 64", lambda x: F.cross_entropy(x[:, :64], 64 * labels(x, 128))),
    ("Index -100", lambda x: F.cross_entropy(x[None], -100 * labels(x, 1, 128), ignore_index=0)),
    ("Index -1", lambda x: x.gather(1, -labels(x, 2, 2))),
    ("Index 4", lambda x: x[:4].index_select(0, 4 * labels(x, 2))),
    ("Index 4", lambda x: x[:, :4].scatter_add(-1, 4 * labels(x, 2, 2), x)),
    ("Index -129", lambda x: x[:, -129 * labels(x, 2)]),
    ("Index 2", lambda x: assign(x.view(64, 128, 2), (labels(x, 64, 128) > 0, 2 * labels(x, 1)), 0)),
    ("probabilit", lambda x: torch.zeros(4, device="cuda").multinomial(1)),
]
ALLOWED = [
    lambda x: x * torch.tensor(2.0),
    lambda x: torch.where(x > 0, x, torch.tensor(0.0)),
    lambda x: x[torch.arange(4), [0, 1, 2, 3]],
    lambda x: assign(x, torch.arange(128) > 3, 1),
    lambda x: assign(x, slice(2), torch.ones(2, 128)),
    lambda x: assign(torch.ones(4), 0, x.sum()),
    lambda x: torch.ones(4)[labels(x)],
    lambda x: torch.ones(128, 128).copy_(x),
    lambda x: torch._foreach_norm([x, torch.ones(4)]),
    lambda x: x + x.half(),
    lambda x: F.batch_norm(x.half(), None, None, x[0], training=True),
    lambda x: x.long().cpu() @ x.long().cpu(),
    lambda x: x.numpy(force=True),
    under_autocast,
    lambda x: x[-128 * labels(x, 2), 127 * labels(x, 2)],
    lambda x: F.cross_entropy(x, -100 * labels(x, 128)),
    lambda x: F.embedding(x.long() * 1000, x),  # made-up values prove nothing
    lambda x: F.embedding(torch.empty(2**14, dtype=torch.long, device="cuda"), x),
    lambda x: torch.linalg.lstsq(x[:, :64], x, driver="gels"),
]


def test_what_a_gpu_refuses_is_refused_and_no_more():
    with fake_cuda():
        x = torch.randn(128, 128, device="cuda")
        for words, line in REFUSED:
            with pytest.raises((RuntimeError, TypeError), match=words):
                line(x)
        for line in ALLOWED:
            line(x)


@pytest.mark.parametrize(
    ("card", "has_flash", "has_fp8"), [("t4", 0, 0), ("a100-80gb", 1, 0), ("rtx-4090", 1, 1)]
)
def test_a_card_has_only_the_kernels_of_its_generation(card, has_flash, has_fp8):
    def runs(function, *args, **kwargs):
        try:
            function(*args, **kwargs)
        except RuntimeError:
            return False
        return True

    with fake_cuda(card), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        x = torch.randn(64, 64, device="cuda", dtype=torch.bfloat16)
        narrow = x.to(torch.float8_e4m3fn)
        one = torch.ones((), device="cuda")
        assert runs(torch.mm, x, x)  # bf16 is emulated
        assert runs(attend, x, x) == has_flash
        assert runs(torch.ops.aten._scaled_dot_product_flash_attention, *[x[None, None]] * 3) == has_flash
        assert runs(torch._scaled_mm, narrow, narrow.T, one, one, out_dtype=x.dtype) == has_fp8


def real_peak(work):
    x = torch.rand(256, 2048, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as run:
        work(x)
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def traced_peak(work, shape=(256, 2048)):
    with fake_cuda() as run:
        x = torch.rand(shape, device="cuda", requires_grad=True)
        work(x)
    return run.timeline.peak_bytes - x.nbytes


def profiled_peak(work):
    x = torch.rand(256, 2048, requires_grad=True)
    with labkit.profile() as run:
        work(x)
    return run.timeline.peak_bytes - x.nbytes


def held_in_backward(loss, x):
    """Put the peak in backward."""
    held = [x.neg() for _ in range(4)]
    loss.backward()
    return held


class SumsInBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.neg())
    backward = staticmethod(lambda _, grad: grad + grad.sin())


SEEN_BY_A_PROFILE = dict(
    gather=lambda x: x.gather(1, labels(x, 4, 1)).sum().backward(),
    topk=lambda x: x.topk(2).values.sum().backward(),
    min=lambda x: x.min(1).values.sum().backward(),
    index=lambda x: x[labels(x, 1)].sum().backward(),
    index_select=lambda x: x.index_select(0, labels(x, 1)).sum().backward(),
    take=lambda x: x.take(labels(x, 4)).sum().backward(),
    trace=lambda x: x.trace().backward(),
    logsumexp=lambda x: x.logsumexp(-1),
    logsumexp_backward=lambda x: x.logsumexp(-1).sum().backward(),
    binary_cross_entropy=lambda x: F.binary_cross_entropy_with_logits(x, x.detach()),
    soft_margin=lambda x: F.soft_margin_loss(x, x.detach()).backward(),
    dist=lambda x: torch.dist(x, x),
    isinf=lambda x: x.isinf(),
)
SAME_AS_THE_CPU = dict(
    mask_sum=lambda x: (x > 0).sum(),
    mask_cumsum=lambda x: (x > 0).cumsum(-1),
    wide_sum=lambda x: x.sum(dtype=torch.float64),
    mse=lambda x: F.mse_loss(x, x),
    smooth_l1=lambda x: F.smooth_l1_loss(x, x),
    huber=lambda x: F.huber_loss(x, x),
    probabilities=lambda x: F.binary_cross_entropy(x, x.detach()),
    roll=lambda x: x.roll((1, 1), (0, 1)),
    multinomial=lambda x: x.multinomial(1),
    safe_softmax=lambda x: torch._safe_softmax(x, -1),
    kept_losses=lambda x: [F.mse_loss(x, x), F.smooth_l1_loss(x, x), F.binary_cross_entropy(x, x.detach())],
    prod_backward=lambda x: (x + 1).prod().backward(),
    cumprod_backward=lambda x: (x + 1).cumprod(1).sum().backward(),
    logits_backward=lambda x: held_in_backward(F.binary_cross_entropy_with_logits(x, x.detach()), x),
    mish_backward=lambda x: F.mish(x).sum().backward(),
    summed_gradients=lambda x: (x[:, :9].sum() + x[:, 9:].sum()).backward(),
    shared_gradient=lambda x: ((x.exp() + (x + x.sin())) * 2).sum().backward(),
    sum_in_python=lambda x: (SumsInBackward.apply(x) * 2).sum().backward(),
    masked=lambda x: x[labels(x, 256, 2048).bool()],
    assigned=lambda x: assign(x.detach(), labels(x, 256, 2048).bool(), x.detach().flatten().neg()),
    allclose=lambda x: torch.allclose(x, x),
    count_nonzero=lambda x: x.count_nonzero(0),
)


@pytest.mark.parametrize("name", SEEN_BY_A_PROFILE | SAME_AS_THE_CPU)
def test_a_peak_is_what_torchs_profiler_measures_on_the_cpu(name):
    work = (SEEN_BY_A_PROFILE | SAME_AS_THE_CPU)[name]
    real = pytest.approx(real_peak(work), rel=0.02)
    assert traced_peak(work) == real
    assert name in SAME_AS_THE_CPU or profiled_peak(work) == real


@pytest.mark.usefixtures("tensors_only")
def test_a_bias_that_is_not_fused_is_added_in_place():
    def work(x):
        rows = x.detach().view(4, 1024, 128).transpose(0, 1)
        return F.linear(rows, x.detach()[:, :128].contiguous(), x.detach()[0, :256])

    assert traced_peak(work) == pytest.approx(real_peak(work), rel=0.02)


def test_a_masked_scatter_takes_a_running_count_of_its_mask():
    def work(x):
        return x.masked_scatter(x[:, :1] > 0, x)

    assert traced_peak(work) / (256 * 2048) == pytest.approx(4 + 8 + 1, rel=0.001)


def test_an_eager_cond_keeps_only_its_operands_for_backward():
    with fake_cuda() as run:
        x = torch.rand(128, 128, device="cuda", requires_grad=True)
        y = torch.cond(x.sum() > 0, lambda x: x.sin().cos(), torch.cos, (x,))
        assert torch.cuda.memory_allocated() == pytest.approx(2 * x.nbytes, abs=1024)
        y.sum().backward()
        assert x.grad.is_cuda
    assert any("branched on a made-up value" in line for line in run.timeline.warnings)


@pytest.mark.slow
def test_a_compiled_cond_runs_its_branch():
    def model(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    with fake_cuda():
        x = torch.rand(128, 128, device="cuda", requires_grad=True)
        torch.compile(model, fullgraph=True)(x).sum().backward()
        assert x.grad.is_cuda


def test_a_gradient_that_is_scattered_in_place_has_the_same_values_and_derivative():
    def gradients():
        x = torch.arange(12.0).view(3, 4).requires_grad_()
        picked = x.gather(1, labels(x, 3, 2)).square().sum() + x[labels(x, 2)].square().sum()
        (first,) = torch.autograd.grad(picked, x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)

    with labkit.profile():
        recorded = gradients()
    torch.testing.assert_close(recorded, gradients())


@pytest.mark.parametrize(
    ("shape", "work", "bytes_an_element"),
    [
        ((256, 4096), lambda x: x.sort(), 12),  # the values and indices, sorted in place
        ((256, 8192), lambda x: x.argsort(), 12 + 8 + 12),
        ((8, 8192), lambda x: x.sort(), 12 + 16 + 4 + 12),
        ((4, 2**20), lambda x: x.sort(), 12 + (8 + 12) / 4),
        ((8192, 256), lambda x: x.sort(dim=0, stable=True), 12 + 4 + 12 + 8 + 12),
        ((256, 16384), lambda x: x.topk(8192), (12 + 12 + 8 + 12) / 2),
        ((256, 8192), lambda x: x.median(), 12 + 8 + 12),
    ],
)
def test_sorting_takes_the_buffers_in_cudas_source(shape, work, bytes_an_element):
    assert traced_peak(work, shape) / np.prod(shape) == pytest.approx(bytes_an_element, rel=0.001)


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d])
def test_a_convolution_is_channels_last_if_its_input_or_its_weight_is(layer):
    dims, last = (3, torch.channels_last_3d) if layer is nn.Conv3d else (2, torch.channels_last)
    first = torch.contiguous_format
    with fake_cuda():
        for weight, images in ((last, last), (last, first), (first, last), (first, first)):
            x = torch.randn(2, 4, *[6] * dims, device="cuda").to(memory_format=images)
            output = layer(4, 8, 3).cuda().to(memory_format=weight)(x)
            assert output.is_contiguous(memory_format=last) == (last in (weight, images))


def ctc(x, lengths):
    return F.ctc_loss(x.log_softmax(2), labels(x, 8, 5), lengths([12] * 8), lengths([3] * 8))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ctc(x, list),
        lambda x: ctc(x, torch.tensor),
        lambda x: F.multi_margin_loss(x[0], labels(x, 8)),
        lambda x: F.multilabel_margin_loss(x[0], labels(x, 8, 6)),
        lambda x: F.fractional_max_pool3d(x[None], 2, output_size=3),
        lambda x: torch.geqrf(x.detach())[0] * x,
        lambda x: torch.distributions.Dirichlet(x, validate_args=False).rsample(),
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255),
    ],
)
def test_operators_with_no_meta_kernel_have_the_cpus_shapes(function):
    def shapes(device):
        x = torch.rand(12, 8, 6, device=device, requires_grad=True)
        result = function(x)
        result.sum().backward()
        return result.shape, result.stride(), x.grad.shape

    real = shapes("cpu")
    with fake_cuda():
        assert shapes("cuda") == real


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layers_weights_are_copied_into_one_buffer(kind):
    layer = kind(128, 128, 2, bidirectional=True)
    nbytes = sum(weight.nbytes for weight in layer.parameters())
    with fake_cuda() as run:
        layer.cuda()
        assert (torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()) == pytest.approx(
            (2 * nbytes, nbytes), rel=0.02
        )
        assert len({weight.untyped_storage() for weight in layer.parameters()}) == 1
        layer(torch.randn(2, 1, 128, device="cuda"))[0].sum().backward()
    assert run.timeline.categories["parameters"].at_peak == nbytes


@pytest.mark.parametrize(
    ("layer", "shape", "reserve"),
    [
        # SeanNaren/deepspeech.pytorch#172 logs the input, and its model has 800 units each way.
        (lambda: nn.GRU(672, 800, bidirectional=True, bias=False), (326, 64, 672), 801_177_600),
        # pytorch/pytorch#2895. The count of parameters gives the layers, and one size gives the 25,000 steps.
        (lambda: nn.LSTM(123, 320, 4), (1000, 25, 123), 736_000_000),
        (lambda: nn.GRU(123, 320, 4), (1000, 25, 123), 864_000_000),
    ],
)
def test_a_recurrent_layer_keeps_the_reserve_space_that_cudnn_reported(layer, shape, reserve):
    with fake_cuda() as run:
        layer().cuda()(torch.randn(shape, device="cuda"))
    assert run.timeline.nbytes.max() == reserve
    assert any("workspace for a recurrent layer is left out" in line for line in run.timeline.warnings)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True, proj_size=4),
        lambda: nn.GRU(6, 8, 2, dropout=0.5, bias=False),
        lambda: nn.RNN(6, 8, nonlinearity="relu"),
    ],
)
def test_a_recurrent_layer_has_the_cpus_shapes(layer, is_packed):
    def shapes(device):
        model = layer().to(device)
        x = torch.randn(5, 5, 6, device=device, requires_grad=True)
        output, state = model(nn.utils.rnn.pack_padded_sequence(x, [5, 4, 2, 2, 1]) if is_packed else x)
        results = [output.data if is_packed else output, *(state if isinstance(state, tuple) else [state])]
        results[1].sum().backward()
        return [tensor.shape for tensor in (*results, x.grad, *(each.grad for each in model.parameters()))]

    real = shapes("cpu")
    with fake_cuda():
        assert shapes("cuda") == real


def test_under_autocast_a_recurrent_layer_runs_in_fp16_on_a_copy_of_its_weights():
    with fake_cuda():
        layer = nn.LSTM(512, 512).cuda()
        weights = torch.cuda.memory_allocated()
        with torch.autocast("cuda", torch.bfloat16):
            output = layer(torch.randn(1, 1, 512, device="cuda"))[0]
        assert output.dtype is torch.float16
        assert torch.cuda.memory_allocated() == pytest.approx(1.5 * weights, rel=0.01)
        output.sum().backward()
        assert layer.weight_hh_l0.grad.dtype is torch.float32


@pytest.mark.parametrize(("card", "mib"), [("a100-80gb", 8.125), ("h100-80gb", 32), ("mi300x", 128 + 76)])
def test_a_matmul_with_a_bias_takes_the_workspaces_of_its_cards_libraries(card, mib):
    with fake_cuda(card) as run:
        x = torch.ones(1, 1, device="cuda")
        torch.addmm(x[0], x, x)
    assert run.timeline.peak_bytes == pytest.approx(mib * 2**20, abs=64)


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        ("t4", (1024, 64, 64, 4, 32)),
        ("a100-80gb", (2048, 164, 163, 40, 32)),
        ("l4", (1536, 100, 99, 48, 32)),
        ("h200", (2048, 228, 227, 60, 32)),
        ("dgx-spark", (1536, 100, 99, 24, 32)),
        ("mi300x", (2048, 64, 64, 4, 64)),
    ],
)
def test_a_cards_properties_are_those_of_its_chip(card, expected):
    with fake_cuda(card):
        chip = torch.cuda.get_device_properties(0)
    assert expected == (
        chip.max_threads_per_multi_processor,
        chip.shared_memory_per_multiprocessor / 2**10,
        chip.shared_memory_per_block_optin / 2**10,
        chip.L2_cache_size / 2**20,
        chip.warp_size,
    )
    assert chip.gcnArchName.startswith("gfx942") == (card == "mi300x")


def test_a_process_group_starts_without_the_store_that_windows_lacks(monkeypatch):
    monkeypatch.delattr(dist, "HashStore", raising=False)
    with fake_cuda(gpus=2):
        dist.init_process_group("nccl")
        assert dist.get_world_size() == 2


def test_indices_from_a_peer_are_not_taken_to_be_out_of_range():
    with fake_cuda(gpus=2):
        dist.init_process_group("nccl")
        wanted = torch.arange(8, device="cuda")
        received = torch.empty_like(wanted)
        dist.all_to_all_single(received, wanted)
        assert F.embedding(received, torch.ones(4, 2, device="cuda")).shape == (8, 2)


@pytest.mark.slow
def test_a_sample_of_torchs_operators_differs_from_the_cpu_only_as_listed():
    command = [sys.executable, ROOT / "tests" / "helpers" / "operator_oracle.py", "40"]
    results = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert len(results) == 40 and all(result["samples"] for result in results.values())
    assert not {name: result["unlisted"] for name, result in results.items() if result["unlisted"]}


def test_a_block_that_updates_a_tensor_has_a_verdict_and_one_that_only_moves_a_model_has_none():
    with fake_cuda() as updated:
        torch.empty(4, device="cuda").copy_(torch.ones(4))
    with fake_cuda() as moved:
        nn.Linear(4, 4).cuda()
    assert (updated.timeline.info["fits"], moved.timeline.info["fits"]) == (True, None)
