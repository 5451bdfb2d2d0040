"""The Python functions: that every option arrives, and that arrays pass as they are."""

import re
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import regard
from helpers import assert_within_bound, normal, plain_attention

TYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]

OPTIONS = {
    "none": {},
    "scale": {"scale": -0.4},
    "causal": {"causal": True},
    "window": {"window": (20, 3)},
    "open window": {"window": (None, 7)},
    "query_offset": {"causal": True, "query_offset": -2},
    "query_offsets": {"causal": True, "query_offset": torch.tensor([0, 11])},
    "key_lengths": {"key_lengths": torch.tensor([0, 70], dtype=torch.int32)},
    "mask": {"mask": normal(2, 1, 50, 90) > 0},
    "bias": {"bias": normal(4, 50, 90)},
    "softcap": {"softcap": 1.5},
    "alibi_slopes": {"alibi_slopes": torch.tensor([0.5, 0.25, 0.125, 0.0])},
    "sinks": {"sinks": normal(4)},
}


def inputs(dtype=torch.float32):
    return (
        normal(2, 4, 50, 24, dtype=dtype),
        normal(2, 2, 90, 24, dtype=dtype),
        normal(2, 2, 90, 17, dtype=dtype),
    )


def to_numpy(value):
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16:
        return value.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return value.numpy()


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_on_tensors_and_arrays(name, dtype):
    q, k, v = inputs(dtype)
    options = OPTIONS[name]
    out, lse = regard.attention(q, k, v, return_lse=True, **options)
    exact, exact_lse = plain_attention(q.double(), k, v, **options)
    assert out.dtype == dtype
    assert_within_bound(out, exact, plain_attention(q, k, v, **options)[0])
    torch.testing.assert_close(
        lse, exact_lse.to(torch.float64 if dtype == torch.float64 else torch.float32)
    )

    array = regard.attention(
        *map(to_numpy, (q, k, v)), **{key: to_numpy(x) for key, x in options.items()}
    )
    assert array.dtype == to_numpy(out).dtype
    assert array.tobytes() == to_numpy(out).tobytes()


@pytest.mark.parametrize(("key_len", "head_dim"), [(200_000, 16), (300, 1024), (4096, 128)])
@pytest.mark.parametrize("spread", [0.0, 1.0, 6.0])
@pytest.mark.parametrize("mean", [0.0, 10.0])
def test_long_sums_stay_within_the_bound(key_len, head_dim, spread, mean):
    q = normal(1, 1, 40, head_dim) * spread
    k, v = normal(1, 1, key_len, head_dim), normal(1, 1, key_len, head_dim, seed=1) + mean
    exact = plain_attention(q.double(), k, v)[0]
    assert_within_bound(regard.attention(q, k, v), exact, plain_attention(q, k, v)[0])


def test_rounding_does_not_build_up_over_a_very_long_row():
    q, k, v = np.zeros((8, 4), "f"), np.zeros((200_000, 4), "f"), np.full((200_000, 4), 1 / 3, "f")
    assert np.abs(regard.attention(q, k, v) - v[0]).max() < 40 * np.spacing(v[0, 0])


def test_sixteen_bit_keys_under_float32_queries():
    q, k, v = inputs()
    k, v = k.bfloat16(), v.bfloat16()
    assert torch.equal(regard.attention(q, k, v), regard.attention(q, k.float(), v.float()))


def unaligned(array):
    shifted = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


def in_a_packed_record(array):
    records = np.empty(array.shape, [("tag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "every other": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "reversed": lambda x: x[::-1, ::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1, ::-1],
    "transposed": np.asfortranarray,
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "unaligned": unaligned,
    "big-endian": lambda x: x.astype(">f4"),
    "packed record": in_a_packed_record,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_bits_of_a_contiguous_copy(layout):
    arrays = [x.numpy() for x in inputs()]
    np.testing.assert_array_equal(
        regard.attention(*map(LAYOUTS[layout], arrays)), regard.attention(*arrays)
    )


def test_a_lazily_negated_tensor():
    q, k, v = inputs()
    negated = torch.complex(q, -q).conj().imag
    assert negated.is_neg()
    assert torch.equal(regard.attention(negated, k, v), regard.attention(q, k, v))


def test_strided_inputs_and_a_broadcast_mask_are_not_copied():
    x = normal(8, 512, 2, 32).numpy().swapaxes(1, 2)
    mask = np.broadcast_to(np.tri(512, dtype=bool)[..., None].transpose(2, 0, 1), (8, 1, 512, 512))
    tracemalloc.start()
    out = regard.attention(x, x, x, mask=mask)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert out.nbytes <= peak < out.nbytes + 100_000
    np.testing.assert_array_equal(out, regard.attention(x, x, x, causal=True))


def test_options_may_be_lists_or_of_the_other_kind():
    q, k, v = inputs()
    mask = np.broadcast_to(np.arange(90) % 3 > 0, (50, 90))
    expected = regard.attention(
        q, k, v, key_lengths=torch.tensor([5, 9]), sinks=torch.ones(4), mask=torch.tensor(mask)
    )
    assert torch.equal(
        regard.attention(q, k, v, key_lengths=[5, 9], sinks=[1.0] * 4, mask=mask), expected
    )
    out = regard.attention(
        q.numpy(), k.numpy(), v.numpy(), key_lengths=(5, 9), sinks=torch.ones(4), mask=mask
    )
    np.testing.assert_array_equal(out, expected)


def test_empty_inputs():
    q, k, v = inputs()
    out, lse = regard.attention(q, k[:, :, :0], v[:, :, :0], return_lse=True)
    assert torch.equal(out, torch.zeros(2, 4, 50, 17))
    assert torch.equal(lse, torch.full((2, 4, 50), -torch.inf))
    assert regard.attention(q[:, :, :0], k, v).shape == (2, 4, 0, 17)
    assert regard.attention(q[:0], k[:0], v[:0]).shape == (0, 4, 50, 17)


def test_packed_sequences():
    q, k, v = (x[0].transpose(0, 1) for x in inputs())
    out, lse = regard.attention_varlen(
        q, k, v, [0, 20, 20, 45], [0, 30, 40, 90], causal=True, return_lse=True
    )
    last = [x.transpose(0, 1) for x in (q[20:45], k[40:], v[40:])]
    expected, expected_lse = regard.attention(*last, causal=True, return_lse=True)
    assert torch.equal(out[20:45], expected.transpose(0, 1))
    assert torch.equal(lse[20:45], expected_lse.T)
    assert not out[45:].any()


@pytest.mark.parametrize("kind", [to_numpy, torch.clone])
@pytest.mark.parametrize("result", ["return_lse", "return_state"])
def test_merge(kind, result):
    q, k, v = map(kind, inputs())
    parts = [
        regard.attention(q, k[:, :, keys], v[:, :, keys], **{result: True})
        for keys in (slice(33), slice(33, None))
    ]
    merged = regard.merge(*zip(*parts, strict=True))
    torch.testing.assert_close(merged, regard.attention(q, k, v, **{result: True}))


X = np.zeros((2, 1, 3, 4), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"q": [[1.0]]}, TypeError, "q is of type list, expected a NumPy array or a torch tensor"),
        ({"k": torch.zeros(3, 4)}, TypeError, "k is of type Tensor, expected a NumPy array like q"),
        ({"v": None}, TypeError, "v is None, expected a NumPy array like q"),
        ({"q": X.astype(np.int32)}, TypeError, "q has type int32, expected float32, bfloat16"),
        ({"q": X.astype(complex)}, TypeError, "q has type complex128, expected"),
        ({"q": np.ma.array(X)}, TypeError, "q is of type MaskedArray, expected a plain array"),
        ({"q": X.reshape((1,) * 5 + X.shape)}, ValueError, "q has 9 axes, expected at most 8"),
        ({"k": X[..., :2]}, ValueError, "k has head size 2, expected 4 like q"),
        (
            {"q": np.broadcast_to(X[0, 0, 0], (2**40, 4))},
            ValueError,
            "the length of q is 1099511627776",
        ),
        ({"scale": "1"}, TypeError, "scale is of type str, expected a number"),
        ({"causal": 1}, TypeError, "causal is of type int, expected True or False"),
        ({"window": 5}, TypeError, "window is of type int, expected a pair (left, right)"),
        ({"window": (1.5, 0)}, TypeError, "the left side of window is of type float"),
        ({"query_offset": 2**70}, ValueError, "query_offset is 1180591620717411303424, expected"),
        (
            {"query_offset": 1.0},
            TypeError,
            "query_offset has type float64, expected int32 or int64",
        ),
        ({"key_lengths": [[1], 2]}, ValueError, "key_lengths cannot be read as an array"),
        ({"key_lengths": [1, 4]}, ValueError, "key_lengths[1] is 4, expected 0 to 3"),
        ({"mask": np.ones(3, int)}, TypeError, "mask has type int64, expected bool"),
    ],
)
def test_errors_name_the_argument(arguments, error, message):
    with pytest.raises(error, match=re.escape(f"attention: {message}")):
        regard.attention(**{"q": X, "k": X, "v": X} | arguments)


def test_errors_of_the_other_functions():
    with pytest.raises(TypeError, match="mask"):
        regard.attention_varlen(X[0], X[0], X[0], [0, 1], [0, 1], mask=True)
    with pytest.raises(TypeError, match="attention_varlen: k_offsets is None, expected an array"):
        regard.attention_varlen(X[0], X[0], X[0], [0, 1], None)
    with pytest.raises(ValueError, match="merge: outputs has 0 parts"):
        regard.merge([], [])
    with pytest.raises(ValueError, match="merge: lses has 1 parts, expected 2"):
        regard.merge([X, X], [X[..., 0]])
    with pytest.raises(ValueError, match="q is on the device meta, expected the CPU"):
        regard.attention(*torch.zeros(3, 4, 4, device="meta"))


@pytest.mark.parametrize("bytes_left", [0, 4 * 2 * 64 * 8 - 1])
@pytest.mark.parametrize("kind", [torch.Tensor.detach, torch.nn.Parameter])
def test_a_view_of_a_resized_storage_is_refused(bytes_left, kind):
    whole = torch.ones(2, 1, 64, 8)
    view = kind(whole[1:])
    whole.untyped_storage().resize_(bytes_left)
    x = torch.ones(1, 1, 64, 8)
    for call in (regard.attention, regard.torch.scaled_dot_product_attention):
        with pytest.raises(ValueError, match="k reaches past its storage"):
            call(x, view, x)
