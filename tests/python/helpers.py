import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
TINY = str(DATA / "trained-v1")


def python(*arguments, stdin=None, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        stdin=stdin,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )


def command(*arguments, **environment):
    """Runs `regard`, and returns what it printed."""
    result = python("-m", "regard", *arguments, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(*arguments, stdin=None):
    """Runs `regard`, and returns its one line of error."""
    result = python("-m", "regard", *arguments, stdin=stdin)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
    return result.stderr


def script(code, **environment):
    """Runs code in a new process, and returns what it printed."""
    result = python("-c", textwrap.dedent(code), **environment)
    assert result.returncode == 0, result.stderr
    assert "nanobind" not in result.stderr
    return result.stdout.strip()


def change(path, **settings):
    """Sets keys in a JSON file, which need not exist."""
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def normal(*shape, dtype=torch.float32, seed=None):
    generator = torch.Generator().manual_seed(sum(shape) if seed is None else seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype)


def plain_attention(
    q,
    k,
    v,
    *,
    scale=None,
    causal=False,
    window=(None, None),
    query_offset=None,
    key_lengths=None,
    mask=None,
    bias=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    relative_bias=None,
):
    """Matmul, softmax, matmul in the type of q, on (B, H, L, D). Returns (out, lse)."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.repeat_interleave(group, 1).to(q.dtype) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    offset = k.shape[2] - q.shape[2] if query_offset is None else query_offset
    key = torch.arange(k.shape[2])
    behind = torch.as_tensor(offset).reshape(-1, 1, 1, 1) + torch.arange(q.shape[2])[:, None] - key
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(q.dtype)[..., None, None] * behind.abs()
    if relative_bias is not None:
        radius = relative_bias.shape[-1] // 2
        entries = radius - behind[:, 0].clamp(-radius, radius)
        scores = scores + relative_bias.to(q.dtype)[:, entries].transpose(0, 1)
    visible = torch.ones(scores.shape, dtype=torch.bool)
    if bias is not None:
        scores = scores + bias.to(q.dtype)
        visible &= bias != -torch.inf
    if causal:
        visible &= behind >= 0
    if window[0] is not None:
        visible &= behind <= window[0]
    if window[1] is not None:
        visible &= -behind <= window[1]
    if key_lengths is not None:
        visible &= key < key_lengths.reshape(-1, 1, 1, 1)
    if mask is not None:
        visible = visible & mask
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat(
            [scores, sinks.to(q.dtype)[..., None, None].expand(*scores.shape[:3], 1)], -1
        )
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., : k.shape[2]]
    return weights @ v, scores.logsumexp(-1, keepdim=True).masked_fill(empty, -torch.inf)[..., 0]


def assert_within_bound(actual, exact, plain):
    """At most twice the error of the plain formula, plus 4 ulp of the largest result."""
    error = (actual.double() - exact).abs().max().item()
    if actual.dtype == torch.float64:
        assert error < 1e-12
        return
    ulp = 2 ** exact.abs().max().log2().floor().item() * torch.finfo(actual.dtype).eps
    assert error <= 2 * (plain.double() - exact).abs().max().item() + 4 * ulp
