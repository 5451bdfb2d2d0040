"""ONNX Runtime and OpenVINO. Each operator gets its inputs in its own layout, before the timing."""

import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regard._bench.openvino import import_openvino
from regard._bench.workloads import Workload


def _refuse_unless_plain(work: Workload, q: Tensor) -> None:
    if work.backward or work.additive_weights is not None or q.dtype != torch.float32:
        raise NotImplementedError("it is timed only in float32, forward, with product scores")


def _dense_mask(work: Workload) -> Any:
    return work.dense_mask() if work.needs_dense_mask else None


def _tokens_first(x: Tensor) -> Any:
    return x.transpose(1, 2).flatten(2).contiguous().numpy()


def _session(
    operator: str, domain: str, inputs: list[Any], outputs: int, **attributes: Any
) -> Callable[[], Any]:
    """One node. An input of None is left out. Further outputs are written to inputs 3 and 4."""
    import onnxruntime
    from onnx import helper

    feeds = {f"in{at}": x for at, x in enumerate(inputs) if x is not None}
    names = [f"out{at}" for at in range(outputs)]
    given = [f"in{at}" if x is not None else "" for at, x in enumerate(inputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, given, names, domain=domain, **attributes)],
        operator,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_tensor_value_info(name, 1, None) for name in names],
    )
    versions = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Only between calls.
    model = helper.make_model(graph, opset_imports=versions, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    if outputs == 1:
        return lambda: session.run(None, feeds)[0]
    binding = session.io_binding()
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    out = np.empty_like(inputs[0])
    for name, value in zip(
        names,
        [onnxruntime.OrtValue.ortvalue_from_numpy(out), values["in3"], values["in4"]],
        strict=True,
    ):
        binding.bind_ortvalue_output(name, value)

    def call() -> Any:
        session.run_with_iobinding(binding)
        return out

    return call


def _onnx_operators(work: Workload, q: Tensor, k: Tensor, v: Tensor) -> list[Callable[[], Any]]:
    mask = _dense_mask(work)
    causal = int(work.causal and mask is None)
    calls = [
        _session("Attention", "", [q.numpy(), k.numpy(), v.numpy(), mask], 1, is_causal=causal)
    ]
    group = work.heads // work.kv_heads
    if mask is None and not causal and (group == 1 or not work.memory_bound):
        repeated = [x.repeat_interleave(group, 1).numpy() for x in (k, v)]
        calls.append(
            _session(
                "MultiHeadAttention",
                "com.microsoft",
                [_tokens_first(q), *repeated],
                1,
                num_heads=work.heads,
            )
        )
    if (work.causal or work.query_len == 1) and not work.padded and work.query_len <= work.key_len:
        inputs = [
            _tokens_first(q),
            *(_tokens_first(x[:, :, -work.query_len :]) for x in (k, v)),
            *(x.numpy().copy() for x in (k, v)),
            np.full(work.batch, work.key_len - 1, np.int32),
            np.array([work.key_len], np.int32),
        ]
        heads = {"num_heads": work.heads, "kv_num_heads": work.kv_heads}
        calls.append(
            _session(
                "GroupQueryAttention",
                "com.microsoft",
                inputs,
                3,
                local_window_size=work.window or -1,
                **heads,
            )
        )
    return calls


def onnxruntime(work: Workload, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Any]:
    """The fastest of Attention, MultiHeadAttention and GroupQueryAttention that takes it."""
    _refuse_unless_plain(work, q)
    calls = _onnx_operators(work, q, k, v)
    fastest = min(calls, key=lambda call: min(timeit.repeat(call, number=1, repeat=3)))

    def call() -> Any:
        out = fastest()
        return out if out.ndim == 4 else out.reshape(*out.shape[:2], work.heads, -1).swapaxes(1, 2)

    return call


def openvino(work: Workload, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Any]:
    _refuse_unless_plain(work, q)
    openvino = import_openvino()
    opset13 = openvino.opset13
    mask = _dense_mask(work)
    group = work.heads // work.kv_heads
    if mask is None and not work.causal:  # The operator has no grouped heads, but this is the same.
        q = q.reshape(work.batch, work.kv_heads, group * work.query_len, -1)
    else:
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    arrays = [q.numpy(), k.numpy(), v.numpy()]
    if mask is not None:
        arrays.append(np.where(mask, np.float32(0), np.finfo(np.float32).min))
    inputs = [opset13.parameter(x.shape, np.float32) for x in arrays]
    node = opset13.scaled_dot_product_attention(*inputs, causal=work.causal and mask is None)
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,
    }
    compiled = openvino.Core().compile_model(openvino.Model([node], inputs), "CPU", settings)
    request = compiled.create_infer_request()
    shape = work.batch, work.heads, work.query_len, -1
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0].reshape(shape)
