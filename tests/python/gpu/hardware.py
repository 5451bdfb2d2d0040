"""What the software model cannot show. `make test-gpu` names this file."""

import pytest
import torch

import regard
import regard.flash_attn as flash
from helpers import ROOT, python


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def captured(function):
    """The graph, and the results that it writes."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        return graph, function()


def test_a_graph_replays_training_with_new_inputs():
    x, blocks = randn(3, 2, 4, 300, 64), regard.BlockMask.window(300, (100, 0))

    def train():
        own = x.detach().requires_grad_()
        out = regard.attention(*own, blocks=blocks)
        return out.detach(), torch.autograd.grad(out.sum(), own)[0]

    graph, results = captured(train)
    x.normal_()
    graph.replay()
    assert all(map(torch.equal, results, train()))


def test_each_replay_has_dropout_of_its_own():
    x = randn(1, 2, 64, 64)
    graph, out = captured(lambda: regard.attention(x, x, x, dropout=0.5))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)


def test_a_graph_replays_decoding_at_new_lengths():
    caches, q, new = randn(2, 3, 4096, 2, 128), randn(3, 1, 8, 128), randn(2, 3, 1, 2, 128)
    lengths = torch.tensor([5, 900, 4000], dtype=torch.int32, device="cuda")

    def step():
        return flash.flash_attn_with_kvcache(q, *caches, *new, cache_seqlens=lengths)

    graph, out = captured(step)
    lengths += 7
    graph.replay()
    assert torch.equal(out, step())


def test_a_call_follows_the_work_on_its_stream():
    x = randn(1, 2, 256, 64)
    expected = regard.attention(x, x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(10**8)
        late.copy_(x)
        assert torch.equal(regard.attention(late, late, late), expected)


@pytest.mark.parametrize("size", [64, 128, 256])
def test_long_sequences_agree_with_pytorch_and_repeat(size):
    x, d_out = randn(3, 1, 4, 8192, size).requires_grad_(), randn(1, 4, 8192, size)

    def train(attend, **options):
        out = attend(*x, **options)
        return out, torch.autograd.grad(out, x, d_out)[0]

    ours = train(regard.attention, causal=True)
    assert all(map(torch.equal, ours, train(regard.attention, causal=True)))
    theirs = train(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    torch.testing.assert_close(ours, theirs, atol=0.04, rtol=0.02)


def test_three_ranks_that_share_the_gpu_match_one_process():
    launcher = "-m torch.distributed.run --nproc-per-node=3 --rdzv-backend=c10d "
    launcher += "--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    result = python(
        *launcher.split(), ROOT / "tests/python/ring_ranks.py", "cuda", GLOO_SOCKET_IFNAME="lo"
    )
    assert (result.returncode, result.stdout) == (0, "done\n" * 3), result.stderr
