import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

import regard
from helpers import normal


def test_rope_is_that_of_llama():
    x = normal(2, 4, 9, 16)
    positions = torch.stack([torch.arange(9), torch.arange(9) + 20])
    embedding = LlamaRotaryEmbedding(LlamaConfig(hidden_size=64, num_attention_heads=4))
    expected, _ = apply_rotary_pos_emb(x, x, *embedding(x, positions))
    torch.testing.assert_close(regard.rope(x, positions[:, None]), expected)
    torch.testing.assert_close(regard.rope(x.numpy()[0], range(9)), expected[0].numpy())

    cos, sin = (table[0, :, :8] for table in embedding(x, torch.arange(29)[None]))
    torch.testing.assert_close(regard.rope(x, positions[:, None], cos=cos, sin=sin), expected)


def test_rope_of_one_interleaved_row():
    out = regard.rope(np.array([1.0, 2, 3, 4]), 1, interleaved=True)
    np.testing.assert_allclose(out, [-1.1426, 1.9221, 2.9599, 4.0298], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"interleaved": True, "dims": 4, "base": 50},
        {"cos": normal(5, 2), "sin": normal(5, 2, seed=1)},
    ],
)
def test_rope_has_first_and_second_derivatives(options):
    x = normal(2, 3, 6, dtype=torch.float64).requires_grad_()
    for check in (gradcheck, gradgradcheck):
        assert check(lambda x: regard.rope(x, [4, 0, 2], **options), x)


def test_tables_that_want_a_gradient_are_refused():
    with pytest.raises(NotImplementedError, match="cos requires a gradient"):
        regard.rope(normal(3, 4), [0, 1, 2], cos=normal(3, 2).requires_grad_(), sin=normal(3, 2))


def test_alibi_slopes():
    np.testing.assert_allclose(regard.alibi_slopes(12), 0.5 ** np.r_[1:9, 0.5:4], rtol=1e-7)
    with pytest.raises(ValueError, match="heads is -1, expected 0 to"):
        regard.alibi_slopes(-1)


def test_sinusoidal_of_an_odd_width():
    angles = np.arange(50)[:, None] / 10000 ** (np.arange(7) // 2 * 2 / 7)
    expected = np.where(np.arange(7) % 2, np.cos(angles), np.sin(angles))
    np.testing.assert_allclose(regard.sinusoidal(50, 7), expected, atol=1e-7)
