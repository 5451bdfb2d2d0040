import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.overrides import TorchFunctionMode

import regard
import regard.flash_attn as flash
import regard.torch
import regard.transformers
from helpers import assert_within_bound, normal, plain_attention
from regard import _core
from regard.distributed import ring_attention


@pytest.fixture
def make(device):
    return lambda *shape, seed=None: normal(*shape, dtype=torch.float16, seed=seed).to(device)


@pytest.fixture
def qkv(make):
    return [make(2, heads, 70, 16, seed=i).requires_grad_() for i, heads in enumerate((4, 2, 2))]


class _NoReading(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        reads = ("tolist", "item", "__bool__", "__int__", "__index__", "nonzero", "cpu", "numpy")
        assert function.__name__ not in reads
        return function(*args, **(kwargs or {}))


def on_host(value, dtype=None):
    if not isinstance(value, torch.Tensor):
        return value
    own = value.detach().cpu()
    return own.to(dtype).requires_grad_(value.requires_grad) if own.is_floating_point() else own


def assert_exact(out, inputs, options):
    """With the gradients of all that has one."""
    d_out = normal(*out.shape, dtype=out.dtype)

    def results(out, tensors):
        trained = [x for x in tensors if isinstance(x, torch.Tensor) and x.requires_grad]
        return [
            out,
            *(torch.autograd.grad(out, trained, d_out.to(out)) if out.requires_grad else ()),
        ]

    def plain(dtype):
        own = [on_host(x, dtype) for x in inputs]
        named = {name: on_host(x, dtype) for name, x in options.items()}
        return results(plain_attention(*own, **named)[0], [*own, *named.values()])

    ours = results(out, [*inputs, *options.values()])
    for actual, exact, rounded in zip(ours, plain(torch.float64), plain(out.dtype), strict=True):
        assert_within_bound(actual.detach().cpu(), exact.detach(), rounded.detach())


OPTIONS = {
    "plain": lambda make: {},
    "window": lambda make: {"causal": True, "window": (20, None), "softcap": 2.0},
    "mask": lambda make: {"mask": make(2, 1, 70, 70) > 0, "alibi_slopes": make(4).abs() / 8},
    "lengths": lambda make: {"key_lengths": (make(2) * 9).abs().long() + 30},
    "trained": lambda make: {
        "bias": make(4, 70, 70).requires_grad_(),
        "sinks": make(2, 4).requires_grad_(),
        "relative_bias": make(4, 9).requires_grad_(),
    },
}


@pytest.mark.parametrize("name", OPTIONS)
def test_attention_and_its_gradients_read_nothing_back(name, make, qkv, calls):
    options = OPTIONS[name](make)
    with _NoReading():
        out = regard.attention(*qkv, **options)
    assert_exact(out, qkv, options)
    assert calls() == {"regard": 1}


def test_a_block_mask_and_lists_go_to_the_device(qkv):
    blocks = regard.BlockMask.documents([0] * 30 + [1] * 40)
    out = regard.attention(*qkv, blocks=blocks, key_lengths=[70, 50])
    lengths, mask = torch.tensor([70, 50]), torch.from_numpy(blocks.to_dense())
    assert_exact(out, qkv, {"mask": mask, "key_lengths": lengths})


def test_the_gradient_of_a_sum_and_the_explicit_backward_pass(qkv):
    out, state = regard.attention(*qkv, return_state=True)
    (d_q,) = torch.autograd.grad(out.sum(), qkv[0])
    assert torch.equal(regard.attention_backward(*qkv, out, state, torch.ones_like(out)).q, d_q)


def test_dropout_follows_the_generator_and_backward_clears_the_same_weights(device):
    zeros = torch.zeros(1, 2, 64, 64, dtype=torch.float16, device=device)
    v = (zeros + torch.eye(64, device=device).half()).requires_grad_()

    def run(seed):
        torch.manual_seed(seed)
        return regard.attention(zeros, zeros, v, dropout=0.5)

    out = run(0)
    assert torch.equal(out, run(0))
    assert not torch.equal(out, run(1))
    assert torch.equal(torch.autograd.grad(out, v, v.detach())[0], out.mT)
    arrays = (x.detach().cpu().numpy() for x in (zeros, zeros, v))
    seeded = regard.attention(zeros, zeros, v, dropout=0.5, seed=7)
    assert (seeded.detach().cpu().numpy() == regard.attention(*arrays, dropout=0.5, seed=7)).all()


def test_a_compiled_call_is_the_eager_one(qkv):
    def attend(*inputs):
        return regard.torch.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)

    out = torch.compile(attend, backend="aot_eager", fullgraph=True)(*qkv)
    assert torch.equal(out, regard.attention(*qkv, causal=True))
    assert_exact(out, qkv, {"causal": True})


def test_what_is_not_covered_is_an_error(qkv, make, monkeypatch):
    q, k, v = (x.detach() for x in qkv)
    with pytest.raises(TypeError, match="expected bfloat16 or float16 on a GPU"):
        regard.attention(q.float(), k.float(), v.float())
    with pytest.raises(ValueError, match="tolerance was given, expected none on a GPU"):
        regard.attention(q, k, v, tolerance=0.1)
    with pytest.raises(ValueError, match="no additive scores on a GPU"):
        regard.additive_attention(q, k, v, make(16))
    with pytest.raises(ValueError, match="k is on the device meta"):
        regard.attention(q, k.to("meta"), v)
    with pytest.raises(NotImplementedError, match="a constant on a GPU"):
        regard.merge([qkv[0]], [q[..., 0].float()])
    monkeypatch.setattr(_core, "cuda_stream", None)
    with pytest.raises(ValueError, match="built without CUDA"):
        regard.attention(q, k, v)


def test_the_adapters_hand_on_what_is_not_covered_or_not_chosen(make, calls, monkeypatch):
    attend, x = regard.torch.scaled_dot_product_attention, make(1, 2, 9, 16)
    for unusual in (x.float(), x[None], x[..., ::2], make(1, 1, 3, 264)):
        attend(unusual, unusual, unusual)
        (reason,) = calls()
        assert reason.startswith("pytorch: ")
    monkeypatch.delenv("REGARD_CUDA")
    attend(x, x, x)
    assert calls() == {"pytorch: device cuda": 1}
    with pytest.raises(ValueError, match="REGARD_CUDA=1"):
        flash.flash_attn_func(x, x, x)


def test_a_patched_encoder_layer(make, device, calls):
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 32, batch_first=True).to(device).eval()
    x, padding = make(2, 20, 32), make(2, 20) > 1
    with torch.no_grad():
        expected = layer(x.float(), src_key_padding_mask=padding)
        with regard.torch.patch():
            out = layer.half()(x, src_key_padding_mask=padding)
    assert (out - expected)[~padding].abs().max() < 0.02
    assert calls() == {"regard": 1}


def test_a_transformers_model_with_padding_and_a_window(device, calls):
    torch.manual_seed(0)
    config = transformers.MistralConfig(
        vocab_size=50, hidden_size=32, intermediate_size=32, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, sliding_window=4, initializer_range=0.2,
    )  # fmt: skip
    stock = transformers.AutoModel.from_config(config, attn_implementation="eager").to(device)
    ours = copy.deepcopy(stock).half()
    ours.set_attn_implementation("regard")
    ids = torch.randint(50, (2, 12), device=device)
    kept = torch.arange(12, device=device) >= torch.tensor([[0], [3]], device=device)
    found, expected = (model(ids, kept).last_hidden_state[kept] for model in (ours, stock))
    assert (found - expected).abs().max() < 0.03
    assert calls() == {"regard": 2}


def test_packed_sequences(make, device):
    q, k, v = (make(50, 2, 16, seed=seed) for seed in range(3))
    offsets = torch.tensor([0, 20, 50], dtype=torch.int32, device=device)
    out = flash.flash_attn_varlen_func(q, k, v, offsets, offsets, 30, 30, causal=True)
    out, *inputs = (x[None, 20:].transpose(1, 2) for x in (out, q, k, v))
    assert_exact(out, inputs, {"causal": True})


def test_a_packed_batch_has_the_gradient_of_its_relative_bias(make, device):
    x, table = make(150, 2, 16), make(2, 9).requires_grad_()
    offsets = torch.tensor([0, 70, 70, 140], device=device)
    out = regard.attention_varlen(x, x, x, offsets, offsets, relative_bias=table)
    out, dense = (y[:140].view(2, 70, 2, 16).transpose(1, 2) for y in (out, x))
    assert_exact(out, [dense] * 3, {"relative_bias": table})


@pytest.mark.parametrize("layout", ["rows", "chosen", "padded", "both", "pages"])
def test_decoding_appends_and_reads_nothing_back(layout, make, device):
    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    caches, q, new = make(2, 3, 600, 2, 16), make(2, 1, 4, 16), make(2, 2, 1, 2, 16)
    lengths, rows = (590, 77), (2, 0) if layout in ("chosen", "both") else (0, 1)
    starts = (5, 9) if layout in ("padded", "both") else (0, 0)
    tables = {"cos": make(600, 4, seed=1), "sin": make(600, 4, seed=2)}
    given = {f"rotary_{name}": table for name, table in tables.items()}
    given |= {"cache_batch_idx": integers(*rows)} if rows[0] else {}
    given |= {"cache_leftpad": integers(*starts)} if starts[0] else {}
    given |= {"block_table": integers(*range(24)).view(2, 12)} if layout == "pages" else {}
    seen = caches.view(2, 36, 50, 2, 16) if layout == "pages" else caches
    where = integers(*lengths)
    with _NoReading():
        out = flash.flash_attn_with_kvcache(q, *seen, *new, cache_seqlens=where, **given)

    arrays = {name: table.cpu().numpy() for name, table in tables.items()}
    for at, (row, start, length) in enumerate(zip(rows, starts, lengths, strict=True)):
        query, key = (
            torch.from_numpy(
                regard.rope(x[at].cpu().numpy(), [[length]], interleaved=True, **arrays)
            )
            for x in (q, new[0])
        )
        assert torch.equal(caches[:, row, length].cpu(), torch.cat([key, new[1, at].cpu()]))
        inputs = [x[None].transpose(1, 2) for x in (query, *caches[:, row, start : length + 1])]
        assert_exact(out[at, None].transpose(1, 2), inputs, {})


@contextlib.contextmanager
def lone_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_ring_attention_merges_on_the_device(qkv, make, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = {"causal": True, "sinks": make(2, 4).requires_grad_()}
    options["relative_bias"] = make(4, 9).requires_grad_()
    with lone_rank():
        assert_exact(ring_attention(*qkv, **options), qkv, options)
