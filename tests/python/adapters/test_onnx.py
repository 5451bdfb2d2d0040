"""Each graph is run by the runtime alone, and with Regard's operators."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import regard.onnx

LOWEST = np.finfo(np.float32).min
MICROSOFT = "com.microsoft"
B, H, L, S, D = 2, 4, 5, 70, 8
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def node(op, inputs, outputs="y", **attributes):
    names = ["" if name == "-" else name for name in inputs.split()]
    return helper.make_node(op, names, outputs.split(), name=outputs, **attributes)


def model_of(nodes, inputs, constants=None, opset=23, outputs="y", symbolic=True):
    def described(name, array):
        shape = [f"n{size}" if symbolic and size > 1 else size for size in array.shape]
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), shape
        )

    first = helper.np_dtype_to_tensor_dtype(next(iter(inputs.values())).dtype)
    graph = helper.make_graph(
        nodes,
        "test",
        [described(*each) for each in inputs.items()],
        [helper.make_tensor_value_info(name, first, None) for name in outputs.split()],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def compared(nodes, inputs, *arguments, atol=1e-5, **keywords):
    model = model_of(nodes, inputs, *arguments, **keywords).SerializeToString()
    session = regard.onnx.session(model)
    expected = onnxruntime.InferenceSession(model).run(None, inputs)
    for ours, theirs in zip(session.run(None, inputs), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=atol, rtol=0, strict=True)
    return session


def replaced(*arguments, **keywords):
    session = compared(*arguments, **keywords)
    assert (len(session.replaced), session.left_alone) == (1, {})


def reason(*arguments, **keywords):
    session = compared(*arguments, **keywords)
    assert session.replaced == []
    (why,) = session.left_alone.values()
    return why


def plain(*between, axis=-1):
    """`between` leads from s to t."""
    first = [node("MatMul", "q k", "s" if between else "t")]
    return [*first, *between, node("Softmax", "t", "p", axis=axis), node("MatMul", "p v")]


def operands(*batch):
    return {"q": normal(*batch, L, D), "k": normal(*batch, D, S), "v": normal(*batch, S, 3)}


@settings(max_examples=60)
@given(st.data())
def test_the_plain_pattern_broadcasts_and_transposes_as_its_nodes_do(data):
    def broadcast(*inner):
        own = [data.draw(st.sampled_from([1, size])) for size in (2, 3)]
        return [*own[data.draw(st.integers(0, 2)) :], *inner]

    shapes = {
        "q": broadcast(data.draw(st.sampled_from([1, L])), D),
        "k": broadcast(D, S),
        "v": broadcast(S, 3),
    }
    inputs, nodes = {}, []
    for name, shape in shapes.items():
        order = data.draw(st.permutations(range(len(shape))))
        inputs[f"{name}0"] = normal(*shape).transpose(np.argsort(order)).copy()
        nodes.append(node("Transpose", f"{name}0", name, perm=order))
    inputs["bias"] = normal(
        *data.draw(st.sampled_from([broadcast(L, S), broadcast(1, S), [S], []]))
    )
    nodes += plain(
        node("Div", "s c", "r"), node("Add", data.draw(st.sampled_from(["r bias", "bias r"])), "t")
    )
    order = data.draw(st.permutations(range(max(x.ndim for x in inputs.values()))))
    replaced(
        [*nodes, node("Transpose", "y", "z", perm=order)], inputs, {"c": np.float32(3)}, outputs="z"
    )


def test_the_plain_pattern_takes_scaled_operands_several_masks_and_a_guard_against_nan():
    keep = RANDOM.random((L, S)) < 0.5
    keep[0] = False
    padding = np.where(RANDOM.random((B, 1, 1, S)) < 0.3, LOWEST, 0).astype(np.float32)
    inputs = operands(B, H) | {"keep": keep, "padding": padding}
    nodes = [
        node("Mul", "c q", "cq"),
        node("MatMul", "cq k", "s"),
        node("Where", "keep s fill", "r"),
        node("Add", "r padding", "t"),
        node("Softmax", "t", "p"),
        node("IsNaN", "p", "empty"),
        node("Where", "empty zero p", "w"),
        node("Cast", "w", "f", to=1),
        node("MatMul", "f v"),
    ]
    replaced(
        nodes, inputs, {"c": np.float32([-0.4]), "fill": np.float32(-np.inf), "zero": np.float32(0)}
    )


def test_what_only_resembles_the_plain_pattern_is_left_alone():
    inputs = operands(B)
    assert "last axis" in reason(plain(axis=1), inputs)
    assert "one MatMul alone" in reason(plain(), inputs, outputs="y p")
    assert "only scaled and masked" in reason(plain(), inputs, outputs="y t")
    assert "only scaled and masked" in reason(plain(node("Tanh", "s", "t")), inputs)
    scaled_late = plain(node("Add", "s c", "r"), node("Mul", "r c", "t"))
    assert "only scaled and masked" in reason(scaled_late, inputs, {"c": np.float32(2)})
    finite_mask = {"keep": RANDOM.random(S) < 0.5, "c": LOWEST}
    assert "only scaled and masked" in reason(
        plain(node("Where", "keep s c", "t")), inputs, finite_mask
    )
    assert "float32" in reason(plain(), {name: x.astype(np.float64) for name, x in inputs.items()})
    assert "axes" in reason(plain(), inputs | {"v": normal(S)})
    wide = {"q": normal(1, 5000) / 70, "k": normal(5000, S), "v": normal(S, 3)}
    assert "head size" in reason(plain(), wide, symbolic=False)


def test_a_branch_keeps_what_it_reads_and_its_own_attention():
    def branch(*nodes):
        return helper.make_graph(nodes, "branch", [], [helper.make_tensor_value_info("z", 1, None)])

    choice = node(
        "If",
        "flag",
        "out",
        then_branch=branch(node("Softmax", "k", "z")),
        else_branch=branch(node("Neg", "k", "z")),
    )
    inputs = operands(B) | {"flag": np.array(True)}
    inputs["k0"] = inputs.pop("k").swapaxes(1, 2).copy()
    nodes = [node("Transpose", "k0", "k", perm=[0, 2, 1]), *plain(), choice]
    session = compared(nodes, inputs, outputs="y out")
    assert (session.replaced, session.left_alone) == (
        ["p"],
        {"z": "it is in a subgraph or a function"},
    )


def masks(opset):
    keep = RANDOM.random((H, L, S)) < 0.5
    keep[:, 1] = False
    yield from (
        keep,
        *(np.where(keep, normal(B, 1, L, S), np.float32(x)) for x in (LOWEST, -np.inf)),
    )
    if opset >= 25:
        yield from (keep[..., :9].copy(), normal(1, 1))


@pytest.mark.parametrize("opset", [23, 24, 25])
@pytest.mark.parametrize("options", [{}, {"is_causal": 1}, {"scale": 0.7, "softcap": 2.0}])
def test_the_standard_operator_is_replaced(opset, options):
    apart = {"q": normal(B, H, L, D), "k": normal(B, 2, S, D), "v": normal(B, 2, S, 3)}
    joined = {name: x.swapaxes(1, 2).reshape(B, x.shape[2], -1) for name, x in apart.items()}
    replaced(
        [node("Attention", "q k v", q_num_heads=H, kv_num_heads=2, **options)], joined, opset=opset
    )
    for mask in masks(opset):
        replaced([node("Attention", "q k v m", **options)], apart | {"m": mask}, opset=opset)


def test_the_standard_operator_is_left_alone_with_a_past_a_window_or_more_outputs():
    inputs = dict.fromkeys("qkv", normal(B, H, L, D))
    assert "past keys" in reason([node("Attention", "q k v - k v", "y a b")], inputs)
    assert "left_window_size" in reason(
        [node("Attention", "q k v", left_window_size=1)], inputs, opset=25
    )
    assert "used too" in reason([node("Attention", "q k v", "y a b")], inputs, outputs="y a")


PADDINGS = [
    np.int32([S, 9]),
    np.int32([S, 30, 4, 0]),
    np.int32([20, 30, 0, S, 2 * S, 0, S, 2 * S]),
    RANDOM.integers(-1, 3, (B, S), np.int32),
    np.int32(RANDOM.random((B, S, S)) < 0.5) | np.eye(S, dtype=np.int32),
]


@pytest.mark.parametrize(
    "options", [{}, {"unidirectional": 1, "scale": 0.1, "mask_filter_value": -2.0}]
)
def test_the_runtimes_own_operators_are_replaced(options):
    options = {"domain": MICROSOFT, "num_heads": H, **options}
    constants = {"w": normal(16, 76) / 4, "b": normal(76)}
    x, bias = normal(B, S, 16), normal(1, H, S, S)
    projected = {"q": normal(B, S, 32), "k": normal(B, S, 32), "v": normal(B, S, 12)}
    for mask in PADDINGS:
        fused = node("Attention", "x w b m - bias", qkv_hidden_sizes=[32, 32, 12], **options)
        replaced([fused], {"x": x, "m": mask, "bias": bias}, constants)
        if len(mask) != 2 * B:
            fused = node("MultiHeadAttention", "q k v b m", **options)
            replaced([fused], projected | {"m": mask}, {"b": constants["b"]}, symbolic=False)


def test_a_mask_of_one_column_is_none_and_the_lowest_filter_is_not_causal():
    options = {"domain": MICROSOFT, "num_heads": H, "mask_filter_value": float(LOWEST)}
    inputs, constants = {"x": normal(B, S, 16)}, {"w": normal(16, 48) / 4, "b": normal(48)}
    replaced(
        [node("Attention", "x w b m", **options)], inputs | {"m": np.int32([[0], [0]])}, constants
    )
    causal = node("Attention", "x w b m", unidirectional=1, **options)
    assert "lowest float" in reason([causal], inputs | {"m": PADDINGS[1]}, constants)


def test_multi_head_attention_takes_a_source_by_heads_unless_it_is_causal():
    inputs = {"q": normal(B, L, H * D), "k": normal(B, H, S, D), "v": normal(B, H, S, D)}
    options = {"domain": MICROSOFT, "num_heads": H}
    replaced([node("MultiHeadAttention", "q k v", **options)], inputs)
    assert "causal" in reason(
        [node("MultiHeadAttention", "q k v", unidirectional=1, **options)], inputs
    )


def test_wrong_shapes_and_files_are_errors(tmp_path):
    inputs = operands(B)
    session = regard.onnx.session(model_of(plain(), inputs).SerializeToString())
    with pytest.raises(Exception, match="v has length 3, expected 70 like k"):
        session.run(None, inputs | {"v": normal(B, 3, 3)})
    (tmp_path / "text.onnx").write_text("no model")
    with pytest.raises(ValueError, match="not an ONNX model"):
        regard.onnx.session(tmp_path / "text.onnx")
    with pytest.raises(FileNotFoundError):
        regard.onnx.session(tmp_path / "missing.onnx")


def test_each_model_gets_the_weights_beside_it_from_the_same_options(tmp_path):
    options, inputs = onnxruntime.SessionOptions(), {"q": normal(B, L, D)}
    for name, axis in (("linked", -1), ("plain", -1), ("untouched", 1)):
        folder = tmp_path / name
        folder.mkdir()
        model = model_of(plain(axis=axis), inputs, {"k": normal(B, D, S), "v": normal(B, S, 3)})
        onnx.save(
            model,
            folder / "model.onnx",
            save_as_external_data=True,
            location="weights",
            size_threshold=0,
        )
        for number, file in enumerate(list(folder.iterdir()) * (name == "linked")):
            (tmp_path / "blobs").mkdir(exist_ok=True)
            file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
        session = regard.onnx.session(folder / "model.onnx", options)
        assert len(session.replaced) == (axis == -1)
        expected = onnxruntime.InferenceSession(folder / "model.onnx").run(None, inputs)[0]
        np.testing.assert_allclose(session.run(None, inputs)[0], expected, atol=1e-4)


def test_it_runs_on_the_sessions_threads_for_many_callers():
    inputs = {"q": normal(4, 200, 16), "k": normal(4, 16, 300), "v": normal(4, 300, 16)}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 5
    session = regard.onnx.session(model_of(plain(), inputs).SerializeToString(), options)
    threads = set(os.listdir("/proc/self/task"))  # noqa: PTH208
    expected = session.run(None, inputs)[0]
    assert set(os.listdir("/proc/self/task")) <= threads  # noqa: PTH208
    np.testing.assert_array_equal(
        expected, regard.attention(inputs["q"], inputs["k"].mT, inputs["v"], scale=1.0)
    )
    with ThreadPoolExecutor(8) as callers:
        for out in callers.map(lambda _: session.run(None, inputs)[0], range(64)):
            np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    "fusion",
    [
        None,
        pytest.param("Attention", marks=pytest.mark.slow),
        pytest.param("MultiHeadAttention", marks=pytest.mark.slow),
    ],
)
def test_minilm_gives_the_same_vectors_on_our_kernel(fusion, tmp_path):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    if fusion:
        from onnxruntime.transformers import fusion_options, optimizer

        wanted = fusion_options.FusionOptions("bert")
        wanted.use_multi_head_attention = fusion == "MultiHeadAttention"
        fused = optimizer.optimize_model(path, "bert", 12, 384, wanted, opt_level=0)
        assert fused.get_fused_operator_statistics()[fusion] == 6
        fused.save_model_to_file(path := str(tmp_path / "fused.onnx"))
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    ours, theirs = regard.onnx.session(path, options), onnxruntime.InferenceSession(path)
    assert (len(ours.replaced), ours.left_alone) == (6, {})
    for lengths in ([1], [200, 17, 64]):
        mask = np.int64(np.arange(max(lengths)) < np.array(lengths)[:, None])
        ids = RANDOM.integers(1000, 9000, mask.shape)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        np.testing.assert_allclose(
            ours.run(None, inputs)[0], theirs.run(None, inputs)[0], atol=1e-5
        )
    events = json.loads((tmp_path / ours.end_profiling()).read_text())
    ran = [each["args"].get("op_name") for each in events if each["name"].endswith("kernel_time")]
    assert ran.count("Attention" if fusion else "MatMulAttention") == 12
    assert not {"Softmax", "MultiHeadAttention"} & set(ran)
