"""Regard's effect on the process around it: imports, threads, memory and the environment."""

import importlib.resources
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import regard
from helpers import normal, python, script

PEAK_MEMORY = """
        def peak_megabytes():
            with open("/proc/self/status") as status:
                return int(status.read().split("VmHWM:")[1].split()[0]) / 1024
"""


def test_the_package_is_typed_and_imports_no_framework():
    assert importlib.resources.files("regard").joinpath("py.typed").is_file()
    code = """
        import sys, numpy, regard
        regard.attention(*numpy.ones((3, 4, 4)))
        print([name for name in ("torch", "transformers", "ml_dtypes") if name in sys.modules])
    """
    assert script(code) == "[]"


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["torch", "sklearn.cluster", "regard"])), ids="-".join
)
@pytest.mark.slow
def test_company_in_the_process(order):
    code = f"""
        import {", ".join(order)}
        x = torch.randn(4, 256, 64)
        for _ in range(2):
            sklearn.cluster.KMeans(2, n_init=1).fit(x[0].numpy())
            expected = torch.nn.functional.scaled_dot_product_attention(x, x, x)
            torch.testing.assert_close(regard.attention(x, x, x), expected)
            torch.testing.assert_close(regard.attention(*[x.numpy()] * 3), expected.numpy())
        print("done")
    """
    assert script(code) == "done"


def test_tensors_run_on_the_threads_of_torch_and_arrays_on_our_pool():
    code = """
        import os, torch, regard
        threads = lambda: len(os.listdir("/proc/self/task"))
        torch.set_num_threads(3)
        x = torch.ones(8, 512, 64).exp()
        before = threads()
        regard.attention(x, x, x)
        with_tensors = threads()
        regard.attention(*[x.numpy()] * 3)
        print(with_tensors - before, threads() - with_tensors)
    """
    assert script(code, REGARD_NUM_THREADS="5") == "0 4"


def test_the_same_bits_on_1_2_and_7_threads():
    q, k, v = normal(3, 2, 4, 300, 64)
    own, theirs = regard.cpu_info().threads, torch.get_num_threads()
    results = []
    for count in (1, 2, 7):
        regard.set_num_threads(count)
        torch.set_num_threads(count)
        results.append(regard.attention(q, k, v, causal=True).numpy().tobytes())
        results.append(regard.attention(q.numpy(), k.numpy(), v.numpy(), causal=True).tobytes())
    regard.set_num_threads(own)
    torch.set_num_threads(theirs)
    assert len(set(results)) == 1


def test_concurrent_callers():
    batches = [normal(4, 200 + index, 32) for index in range(4)]
    batches += [x.numpy() for x in batches]
    expected = [regard.attention(x, x, x) for x in batches] * 10
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: regard.attention(x, x, x), batches * 10))
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_a_forked_child_gets_a_pool_of_its_own():
    code = """
        import os, numpy, regard
        x = numpy.random.default_rng(0).random((4, 256, 64), "f")
        expected = regard.attention(x, x, x)
        if os.fork() == 0:
            same = (regard.attention(x, x, x) == expected).all()
            os._exit(len(os.listdir("/proc/self/task")) if same else 99)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert script(code, REGARD_NUM_THREADS="3") == "3"


@pytest.mark.slow
def test_a_data_loader_forks_workers_that_attend():
    code = """
        import torch, regard
        x = torch.randn(4, 300, 64)
        expected = regard.attention(x, x, x)
        regard.attention(*[x.numpy()] * 3)
        def both(_):
            return regard.attention(x, x, x), regard.attention(*[x.numpy()] * 3)
        loader = torch.utils.data.DataLoader(
            range(6), collate_fn=both, num_workers=2, multiprocessing_context="fork", timeout=60
        )
        print(sum(torch.equal(torch.as_tensor(out), expected) for pair in loader for out in pair))
    """
    assert script(code) == "12"


def test_131072_causal_tokens_need_under_32_megabytes():
    code = f"""
        import numpy, regard
        {PEAK_MEMORY}
        q = k = numpy.full((131072, 64), 0.0, "f")
        v = numpy.full((131072, 64), 1.0, "f")
        before = peak_megabytes()
        out = regard.attention(q, k, v, window=(4095, 0))
        print(peak_megabytes() - before - out.nbytes / 2**20, out.min(), out.max())
    """
    extra, least, most = map(float, script(code).split())
    assert extra < 32
    assert least == pytest.approx(1) == most


@pytest.mark.slow
def test_training_on_65536_causal_tokens_needs_under_64_megabytes():
    """In bfloat16, which needs the most: its sums for dK and dV are kept apart, in float32."""
    code = f"""
        import ml_dtypes, numpy, regard
        {PEAK_MEMORY}
        x = numpy.full((65536, 64), 1.0, ml_dtypes.bfloat16)
        options = {{"window": (4095, 0), "dropout": 0.1, "seed": 0}}
        before = peak_megabytes()
        out, state = regard.attention(x, x, x, return_state=True, **options)
        gradients = regard.attention_backward(x, x, x, out, state, x, **options)
        print(peak_megabytes() - before - 4 * x.nbytes / 2**20, gradients.v.astype("f").mean())
    """
    extra, mean = map(float, script(code).split())
    assert extra < 64
    assert mean == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("isa", regard.cpu_info().available)
def test_regard_isa_forces_a_path(isa):
    assert script("import regard; print(regard.cpu_info().isa)", REGARD_ISA=isa) == isa


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("REGARD_ISA", "avx2" if "neon" in regard.cpu_info().available else "neon"),
        ("REGARD_ISA", "fast"),
        ("REGARD_NUM_THREADS", "0"),
        ("REGARD_NUM_THREADS", "2 cores"),
    ],
)
def test_a_wrong_setting_is_an_error(variable, value):
    result = python(
        "-c", "import numpy, regard; regard.attention(*numpy.ones((3, 4, 4)))", **{variable: value}
    )
    assert result.returncode == 1
    assert f'ValueError: regard: {variable} is "{value}", expected' in result.stderr


def test_the_pool_follows_the_affinity_mask():
    code = """
        import os, regard
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        print(regard.cpu_info().threads)
    """
    assert script(code, REGARD_NUM_THREADS="") == "1"


def test_an_exported_program_loads_in_a_new_process(tmp_path):
    class Rotated(torch.nn.Module):
        def forward(self, x):
            return regard.attention(regard.rope(x, torch.arange(5)), x, x)

    x = torch.ones(1, 2, 5, 8)
    torch.export.save(torch.export.export(Rotated(), (x,)), tmp_path / "saved.pt2")
    code = f"""
        import torch, regard.torch
        program = torch.export.load("{tmp_path}/saved.pt2").module()
        print(program(torch.ones(1, 2, 5, 8)).mean().item())
    """
    assert float(script(code)) == pytest.approx(1)


@pytest.mark.parametrize(
    "call",
    [
        "regard.attention(x, x, x)",
        "regard.attention_backward(x, x, x, x, x[..., :2], x)",
        "regard.attention_backward(*[y] * 4, y[..., :2], y, key_lengths=[1, 2**19])",
        "regard.attention_stats(x, x)",
        "cache.attend([0], x[None])",
    ],
)
def test_ctrl_c_ends_a_call_of_many_minutes(call):
    code = f"""
        import os, signal, threading, numpy, regard
        signal.alarm(30)
        x = numpy.ones((1, 2**20, 32), "f")
        y = x.reshape(2, 1, -1, 32)
        cache = regard.KVCache(1, 1, 32)
        cache.append(cache.new_sequence(), x, x)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            {call}
        except KeyboardInterrupt:
            print(cache.length(0), cache.attend([0], x[None, :, :1]).mean())
    """
    assert script(code) == f"{2**20} 1.0"


def test_a_handler_of_the_program_s_own_runs_once_after_the_call():
    code = """
        import os, signal, threading, numpy, regard
        heard = []
        signal.signal(signal.SIGINT, lambda *_: heard.append(1))
        x = numpy.ones((1, 2**15, 64), "f")
        timer = threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT))
        timer.start()
        least = regard.attention(x, x, x).min()
        timer.join()
        print(least, heard)
    """
    assert script(code) == "1.0 [1]"


def test_a_child_forked_during_attend_can_append():
    code = """
        import os, signal, threading, time, numpy, regard
        x = numpy.ones((1, 2**19, 32), "f")
        cache = regard.KVCache(1, 1, 32)
        cache.append(cache.new_sequence(), x, x)
        threading.Thread(target=cache.attend, args=([0], x[None]), daemon=True).start()
        time.sleep(0.3)
        if os.fork() == 0:
            signal.alarm(30)
            cache.append(0, x[:, :7], x[:, :7])
            os._exit(cache.length(0) - 2**19)
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        os._exit(0)
    """
    assert script(code) == "7"
