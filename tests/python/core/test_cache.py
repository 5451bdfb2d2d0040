import copy
import json
import signal
import subprocess
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch

import regard
from helpers import normal, script

STORED = ["float32", "bfloat16", "float16", "int8"]


def filled(*lengths, **options):
    """A cache of two layers, and for each length a sequence with its keys and values."""
    cache = regard.KVCache(layers=2, kv_heads=2, head_dim=32, value_dim=16, **options)
    sequences = []
    for length in lengths:
        k, v = normal(2, 2, length, 32), normal(2, 2, length, 16)
        sequence = cache.new_sequence()
        for layer in (0, 1):
            cache.append(sequence, k[layer], v[layer], layer=layer)
        sequences.append((sequence, k, v))
    return cache, sequences


@pytest.mark.parametrize("kind", [lambda x: x, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_sequences_of_different_lengths_get_the_bits_of_dense_calls(kind):
    cache, sequences = filled(700, 0, 65)
    q = kind(normal(3, 4, 2, 32))
    options = {"causal": True, "window": (600, 0), "softcap": 9.0, "sinks": [0.0, 1, 2, 3]}
    out, lse = cache.attend([s for s, _, _ in sequences], q, layer=1, return_lse=True, **options)
    assert type(out) is type(q)
    for index, (_, k, v) in enumerate(sequences):
        dense = regard.attention(q[index], kind(k[1]), kind(v[1]), return_lse=True, **options)
        assert np.array_equal(out[index], dense[0])
        assert np.array_equal(lse[index], dense[1])


def test_prefill_in_chunks_beside_decoding():
    cache, [(old, old_k, old_v)] = filled(90)
    q, k, v = normal(4, 200, 32), normal(2, 200, 32), normal(2, 200, 16)
    new, step = cache.new_sequence(), normal(1, 4, 32)
    outputs = []
    for chunk in torch.arange(200).split([70, 1, 129]):
        cache.append(new, k[:, chunk], v[:, chunk])
        packed = torch.cat([step, q[:, chunk].transpose(0, 1)])
        out = cache.attend([old, new], packed, q_offsets=[0, 1, len(packed)], causal=True)
        outputs.append(out[1:].transpose(0, 1))
        assert torch.equal(out[0], regard.attention(step.transpose(0, 1), old_k[0], old_v[0])[:, 0])
    torch.testing.assert_close(torch.cat(outputs, 1), regard.attention(q, k, v, causal=True))


@pytest.mark.parametrize(
    "dtype", ["bfloat16", torch.bfloat16, ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)], ids=str
)
def test_read_gives_what_was_stored(dtype):
    cache, [(sequence, k, v)] = filled(70, dtype=dtype)
    for stored, given in zip(cache.read(sequence, layer=1), (k[1], v[1]), strict=True):
        assert stored.dtype == ml_dtypes.bfloat16
        assert np.array_equal(stored.astype("float32"), given.bfloat16().float())
    assert (
        repr(cache) == "<KVCache of 2 layers × 2 heads × 32 in bfloat16: 1 sequences, 49,152 bytes>"
    )


def test_int8_is_close_on_keys_with_outlier_channels():
    q, k, v = normal(1, 8, 1, 128), normal(2, 2000, 128, seed=1), normal(2, 2000, 128, seed=2)
    k[..., [5, 69]] *= 30
    q[..., [5, 69]] /= 30
    cache = regard.KVCache(layers=1, kv_heads=2, head_dim=128, dtype="int8")
    sequence = cache.new_sequence()
    cache.append(sequence, k, v)
    exact = regard.attention(q, k[None], v[None])
    assert (cache.attend([sequence], q) - exact).norm() < 0.05 * exact.norm()
    assert cache.bytes_used == 2048 * 2 * (160 + 132)


def test_errors_name_their_cause_and_change_nothing():
    cache, [(sequence, k, v)] = filled(64, max_bytes=50_000)
    released = cache.new_sequence()
    cache.release(released)
    q = normal(1, 2, 1, 32)
    for call, error, message in [
        (lambda: cache.append(sequence, k[0], v[0]), regard.CacheFullError, "the cache is full"),
        (lambda: cache.append(released, k[0], v[0]), ValueError, "has been released"),
        (lambda: cache.append(sequence, k, v), ValueError, r"k has shape \(2, 2, 64, 32\)"),
        (lambda: cache.append(sequence, k[0].int(), v[0]), TypeError, "k has type int32"),
        (lambda: cache.append(sequence, k[0], v[0].numpy()), TypeError, "a torch tensor like k"),
        (lambda: cache.append("0", k[0], v[0]), TypeError, "sequence is of type str"),
        (lambda: cache.attend(sequence, q), TypeError, "expected a list of ids"),
        (lambda: cache.attend([sequence], q[0, 0, 0, 0]), ValueError, r"q has shape \(\)"),
        (lambda: cache.attend([sequence], q, mask=q > 0), TypeError, "mask"),
        (lambda: cache.attend([sequence], q.to("meta")), ValueError, "on the device meta"),
        (
            lambda: cache.attend([sequence], q.clone().requires_grad_()),
            NotImplementedError,
            "no_grad",
        ),
        (lambda: cache.length(sequence, layer=-1), ValueError, "layer is -1"),
        (lambda: copy.deepcopy(cache), TypeError, "use `save`"),
        (lambda: regard.KVCache(1, 1, 1, dtype="float64"), ValueError, "dtype is 'float64'"),
        (lambda: regard.KVCache(1, 1, 1, metadata={"n": 3}), TypeError, "expected a string"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (cache.length(sequence), cache.bytes_used, cache.sequences) == (64, 49_152, [sequence])


def test_autocast_and_dropout_follow_torch():
    cache, [(sequence, _, _)] = filled(64)
    q = normal(1, 2, 1, 32)
    with torch.autocast("cpu"):
        assert cache.attend([sequence], q).dtype == torch.bfloat16
    draws = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        draws.append(cache.attend([sequence], q, dropout=0.5))
    assert torch.equal(draws[0], draws[1])
    assert not torch.equal(draws[0], draws[2])


def test_threads_that_append_to_one_sequence_lose_no_token():
    cache = regard.KVCache(layers=1, kv_heads=1, head_dim=16, page_size=4)
    sequence = cache.new_sequence()

    def work(number):
        token = np.full((1, 1, 16), number, "float32")
        for _ in range(200):
            cache.append(sequence, token, token)
            assert 0 <= cache.attend([sequence], token[None]).min() <= 3.001
            k, v = cache.read(sequence)
            assert np.array_equal(k, v)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert np.bincount(cache.read(sequence)[0][0, :, 0].astype(int)).tolist() == [200] * 4


@pytest.mark.parametrize("dtype", STORED)
def test_another_process_gets_the_same_bits_from_the_file(tmp_path, dtype):
    cache, [(first, k, v)] = filled(1500, dtype=dtype, metadata={"prompt": 'a "ß"\n</script>'})
    second = cache.fork(first)
    for layer in (0, 1):
        cache.append(second, k[layer, :, :3], v[layer, :, :3], layer)
    path = tmp_path / "контекст.safetensors"
    cache.save(path)
    out = cache.attend([first, second], np.ones((2, 4, 1, 32), "float32"), layer=1)
    printed = script(
        f"""
        import json, numpy, regard
        cache = regard.KVCache.load({str(path)!r})
        out = cache.attend(cache.sequences, numpy.ones((2, 4, 1, 32), "float32"), layer=1)
        print(json.dumps([out.tobytes().hex(), cache.bytes_used, cache.metadata, cache.dtype]))
        """,
        REGARD_NUM_THREADS="3",
    )
    assert json.loads(printed) == [out.tobytes().hex(), cache.bytes_used, cache.metadata, dtype]


def test_other_libraries_read_the_file_and_agree_with_its_checksums(tmp_path):
    cache, [(_, k, _)] = filled(70)
    cache.save(tmp_path / "cache")
    tensors = safetensors.torch.load_file(tmp_path / "cache")
    assert torch.equal(tensors["keys"][0], k[:, :, :64])
    assert not tensors["keys"][1, :, :, 6:].any()
    with safetensors.safe_open(tmp_path / "cache", "pt") as file:
        stored = file.metadata()["crc32"].split()[1:]
    names = ["sequences", "lengths", "page_table", "keys", "values"]
    assert stored == [f"{zlib.crc32(tensors[name].numpy().tobytes()):08x}" for name in names]


def test_files_that_cannot_be_used_raise_pythons_own_errors(tmp_path):
    cache, _ = filled(1)
    with pytest.raises(FileNotFoundError, match="missing"):
        regard.KVCache.load(tmp_path / "missing")
    with pytest.raises(FileNotFoundError):
        cache.save(tmp_path / "missing" / "cache")
    with pytest.raises(IsADirectoryError):
        cache.save(tmp_path)
    model = tmp_path / "not UTF-8 \udcff"
    model.write_bytes(safetensors.torch.save({"weight": torch.ones(3)}))
    with pytest.raises(ValueError, match="a safetensors file, but not a Regard KV cache"):
        regard.KVCache.load(model)


def test_a_kill_during_save_leaves_a_whole_file(tmp_path):
    code = """
import numpy, regard, sys
cache = regard.KVCache(layers=1, kv_heads=8, head_dim=128)
tokens = numpy.ones((8, 2000, 128), "float32")
cache.append(cache.new_sequence(), tokens, tokens)
while True:
    cache.save(sys.argv[1])
    print(flush=True)
"""
    for delay in (0.002, 0.005, 0.011):
        with subprocess.Popen(
            [sys.executable, "-c", code, tmp_path / "cache"], stdout=subprocess.PIPE
        ) as process:
            process.stdout.readline()
            time.sleep(delay)
            process.kill()
        assert process.returncode == -signal.SIGKILL
        assert regard.KVCache.load(tmp_path / "cache").length(0) == 2000
