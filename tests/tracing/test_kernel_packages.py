"""Packages of GPU kernels, on a machine that cannot install them. Sizes are worked out from their source."""

import sys
from importlib.util import find_spec

import pytest
import torch
from scripted import traced
from torch import nn

import labkit
from labkit import fake_cuda
from labkit.units import MiB

BF16 = dict(dtype=torch.bfloat16, device="cuda")
without_triton = pytest.mark.skipif(bool(find_spec("triton")), reason="this tests the stand-in for Triton")

DOUBLING = """
try:
    import triton
    import triton.language as tl
    from triton.language.extra.libdevice import rsqrt

    @triton.autotune([triton.Config({"BLOCK": 64}, num_warps=4)], key=["n"])
    @triton.jit
    def kernel(source, result, n, BLOCK: tl.constexpr):
        places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        target = result + places
        tl.store(target, 2 * tl.load(source + places))

    def double(x):
        result = torch.empty_like(x)
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, result, x.numel())
        return result
except ImportError:
    def double(x):
        return torch.stack([x] * 8).sum(0) / 4
"""
HEAD = "import torch\n" + DOUBLING + 'x = torch.ones(2**22, device="cuda")\n'


@without_triton
@pytest.mark.parametrize("without, tensors", [((), 3), (("triton",), 11)])
def test_a_script_takes_its_triton_path_unless_the_machine_is_said_to_lack_it(tmp_path, without, tensors):
    result = traced(tmp_path, "double(x + 1)", head=HEAD, without=without)
    assert result.timeline.info["fits"] and result.timeline.peak_bytes == tensors * 16 * MiB
    assert "triton" not in sys.modules


@without_triton
@pytest.mark.slow
def test_a_triton_kernel_is_compiled_into_one_graph_which_keeps_what_it_reads(tmp_path):
    code = "assert kernel.written >= {'result'} and 'source' not in kernel.written\n"
    code += "torch.compile(lambda x: double(x + 1), fullgraph=True)(x)"
    result = traced(tmp_path, code, head=HEAD)
    assert not result.error and result.timeline.peak_bytes == 3 * 16 * MiB


FALLBACK = """
try:
    import xformers.ops
except ImportError:
    step({batch})
"""


@pytest.mark.parametrize("batch, fits", [(8, True), (512, False)])
def test_a_fallback_from_kernels_that_are_not_here_gets_no_verdict(tmp_path, batch, fits):
    info = traced(tmp_path, FALLBACK.format(batch=batch)).timeline.info
    assert (info["fits"], info["needed_bytes"], info["headroom_bytes"]) == (None, None, None)
    assert "asks for xformers" in info["verdict"] and "--without xformers" in info["verdict"]
    assert traced(tmp_path, FALLBACK.format(batch=batch), without=("xformers",)).timeline.info["fits"] is fits


@pytest.mark.parametrize("kv_heads", [16, 4])
@pytest.mark.parametrize("packed", [False, True])
def test_flash_attn_allocates_what_flash_api_cpp_does(packed, kv_heads):
    batch, length, heads, width = 2, 4096, 16, 128
    with fake_cuda():
        from flash_attn import flash_attn_func, flash_attn_varlen_func

        rows = (batch * length,) if packed else (batch, length)
        q, k, v = (
            torch.randn(*rows, n, width, **BF16, requires_grad=True) for n in (heads, kv_heads, kv_heads)
        )
        starts = torch.tensor([0, length, 2 * length], dtype=torch.int32, device="cuda")
        gradient = torch.ones_like(q)
        before = torch.cuda.memory_allocated()
        if packed:
            out = flash_attn_varlen_func(q, k, v, starts, starts, length, length, causal=True)
        else:
            out = flash_attn_func(q, k, v, 0.1, causal=True, window_size=(512, 0))
        kept = torch.cuda.memory_allocated() - before
        out.backward(gradient)
        backward = torch.cuda.max_memory_allocated() - before - kept
    row_sums = 4 * heads * (batch * length + (128 * batch if packed else 0))
    expanded = 2 * q.nbytes if kv_heads < heads else 0
    assert kept == pytest.approx(q.nbytes + 4 * heads * batch * length, abs=1024)
    assert backward == pytest.approx(q.nbytes + 2 * k.nbytes + row_sums * (1 + width) + expanded, abs=MiB)
    assert "flash_attn" not in sys.modules


@pytest.mark.parametrize(
    "gpu, dtype, words", [("t4", torch.float16, "Ampere"), ("a100-80gb", torch.float32, "fp16")]
)
def test_flash_attn_refuses_what_it_refuses_on_a_gpu(gpu, dtype, words):
    with fake_cuda(gpu), pytest.raises(RuntimeError, match=words):
        from flash_attn import flash_attn_qkvpacked_func

        flash_attn_qkvpacked_func(torch.ones(1, 8, 3, 2, 64, dtype=dtype, device="cuda"))


@pytest.mark.slow
def test_transformers_flash_attention_needs_no_mask_for_packed_or_padded_sequences():
    import transformers

    length = 8192
    sizes = dict(hidden_size=128, intermediate_size=128, num_attention_heads=2, num_hidden_layers=2)

    def largest(attention, kind=transformers.LlamaConfig, **inputs):
        config = kind(vocab_size=64, num_key_value_heads=2, use_cache=False, **sizes)
        with fake_cuda() as run:
            model = transformers.AutoModel.from_config(
                config, attn_implementation=attention, dtype=BF16["dtype"]
            )
            inputs = {name: value[None].cuda() for name, value in inputs.items()}
            model.cuda()(torch.ones(1, length, dtype=torch.long).cuda(), **inputs)[0].sum().backward()
        ops = {site.op for site in run.timeline.sites}
        assert ("aten._flash_attention_backward" in ops) == (attention != "sdpa")
        return run.timeline.nbytes.max()

    for inputs in (
        dict(position_ids=torch.arange(length) % 512),
        dict(attention_mask=torch.arange(length) < 5000),
    ):
        assert largest("flash_attention_2", **inputs) < length**2 <= largest("sdpa", **inputs)
    assert largest("flash_attention_2", transformers.Gemma2Config) < length**2  # which caps its scores


@torch.library.custom_op("kernel_packages::wasteful", mutates_args=())
def wasteful(x: torch.Tensor, reads_data: bool) -> torch.Tensor:
    if reads_data:
        x.numpy()
    return x.repeat(4).view(4, -1).sum(0)


wasteful.register_fake(lambda x, reads_data: torch.empty_like(x))


@pytest.mark.parametrize("reads_data, tensors", [(False, 6), (True, 2)])
def test_a_custom_operators_own_python_is_counted_or_else_its_line_is_named(reads_data, tensors):
    with fake_cuda() as run:
        wasteful(torch.ones(2**22, device="cuda"), reads_data)
    assert run.timeline.peak_bytes == tensors * 16 * MiB
    assert any("custom kernel was skipped" in note for note in run.timeline.warnings) == reads_data


@pytest.mark.slow
@pytest.mark.parametrize("name, bits", [("AdamW8bit", 8), ("AdamW4bit", 4), ("AdamWFp8", 8)])
def test_torchaos_optimizers_keep_the_state_that_they_make_from_real_tensors(name, bits):
    import torchao.optim

    def trained(device):
        model = nn.Linear(2048, 1024, bias=False, device=device)
        return model, getattr(torchao.optim, name)(model.parameters())

    model, optimizer = trained("cpu")
    states = [optimizer._new_buffer(model.weight, signed) for signed in (True, False)]
    real = sum(getattr(state, part).nbytes for state in states for part in state.__tensor_flatten__()[0])
    with fake_cuda() as run:
        model, optimizer = trained("cuda")
        for _ in range(2):
            model(torch.ones(8, 2048, device="cuda")).sum().backward()
            optimizer.step()
    assert real == pytest.approx(2 * model.weight.numel() * bits / 8, rel=0.07)
    assert run.timeline.categories["optimizer_state"].most == pytest.approx(real, abs=2048)


@pytest.mark.slow
@pytest.mark.parametrize("compiles", [False, True])
def test_torchaos_fp8_saves_for_backward_what_its_emulation_saves_on_real_tensors(compiles):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def saved(device):
        model = nn.Sequential(nn.Linear(256, 512), nn.Linear(512, 256)).to(device, torch.bfloat16)
        convert_to_float8_training(model, config=Float8LinearConfig(emulate=device == "cpu"))
        x = torch.ones(1024, 256, dtype=torch.bfloat16, device=device, requires_grad=True)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            out = (torch.compile(model, fullgraph=True) if compiles and device == "cuda" else model)(x)
        out.sum().backward()
        return sum(sizes)

    with fake_cuda() as run:
        fake = saved("cuda")
    assert "aten._scaled_mm" in {site.op for site in run.timeline.sites}
    assert 0 < fake <= saved("cpu") if compiles else fake == saved("cpu")
    assert labkit.explain(run.timeline).to_dict()["fits"]


@torch.library.custom_op("fsdp_extras::product", mutates_args=())
def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


product.register_fake(lambda x, weight: torch.empty_like(x))


def test_what_a_gpu_refuses_is_refused_inside_a_custom_operator_too():
    with fake_cuda(), pytest.raises(RuntimeError, match="same dtype"):
        product(torch.ones(8, 8, device="cuda"), torch.ones(8, 8, **BF16))
