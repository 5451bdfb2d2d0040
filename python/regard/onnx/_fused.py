"""The operators that are attention as a whole: ONNX's `Attention`, and the runtime's own two."""

import itertools
import math
from typing import Any

import numpy as np
from onnx import TensorProto

from regard.onnx._graph import DOMAIN, MICROSOFT, Graph, Node, NoMatchError, attributes, is_op

_NORMS = ("EmbedLayerNormalization", "SkipLayerNormalization")
_LOWEST = float(np.finfo(np.float32).min)


def _inputs(graph: Graph, node: Node, count: int, allowed: tuple[int, ...]) -> list[str]:
    """The first `count`, with "" for those left out."""
    if any(name and at not in allowed for at, name in enumerate(node.input)):
        raise NoMatchError("it has a cache of past keys")
    if any(graph.readers(name) for name in node.output[1:] if name):
        raise NoMatchError("its keys, values or scores are used too")
    graph.require_float32(node.input[0])
    return [*node.input, *[""] * count][:count]


def _settings(node: Node, honoured: dict[str, Any], unchanged: dict[str, Any]) -> dict[str, Any]:
    """Both give defaults, and the attributes in `unchanged` must keep theirs."""
    given = attributes(node)
    for name, value in given.items():
        if name not in honoured and unchanged.get(name) != value:
            raise NoMatchError(f"it sets {name}")
    return honoured | given


def _attend(graph: Graph, node: Node, inputs: list[str], **settings: Any) -> Node:
    for name, heads in zip(inputs, ("heads", "kv_heads", "kv_heads"), strict=False):
        graph.require_head_size(
            name, heads=settings[heads] if len(graph.shape(name) or []) == 3 else 1
        )
    graph.add(
        "Attention",
        *inputs,
        output=node.output[0],
        domain=DOMAIN,
        **{"softcap": 0.0, "pads_mask": 0, **settings},
    )
    return node


def replace_standard(graph: Graph, node: Node, threads: int) -> Node:
    q, k, v, mask = _inputs(graph, node, 4, (0, 1, 2, 3))
    graph.require_float32(v)
    given = _settings(
        node,
        {
            "q_num_heads": 0,
            "kv_num_heads": 0,
            "is_causal": 0,
            "scale": 0.0,
            "softcap": 0.0,
            "qk_matmul_output_mode": 0,
        },
        {"softmax_precision": TensorProto.FLOAT, "left_window_size": -1, "right_window_size": -1},
    )
    if graph.opset > 26:
        raise NoMatchError(f"its opset, {graph.opset}, is newer than Regard knows")
    if given["softcap"] < 0 or attributes(node).get("scale", 1) <= 0:
        raise NoMatchError("its scale or its softcap is not positive")
    is_boolean = graph.element_type(mask) == TensorProto.BOOL
    if mask and not is_boolean and graph.element_type(mask) != TensorProto.FLOAT:
        raise NoMatchError("its mask is not known to be bool or float32")
    # Before opset 25, the runtime treats the lowest float as hiding a key.
    if mask and not is_boolean and graph.opset < 25:
        mask = graph.add("Where", graph.add("Equal", mask, _LOWEST), -math.inf, mask)
    return _attend(
        graph,
        node,
        [q, k, v, *(["", mask] if is_boolean else [mask])],
        heads=given["q_num_heads"],
        kv_heads=given["kv_num_heads"],
        causal=given["is_causal"],
        scale=given["scale"],
        softcap=given["softcap"],
        pads_mask=1,
        threads=threads,
    )


def _cut(graph: Graph, name: str, sizes: list[int]) -> list[str]:
    """Along the last axis. The runtime does that once for a constant."""
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [graph.add("Slice", name, [begin], [end], [-1]) for begin, end in ends]


def _between_ends(graph: Graph, mask: str, keys: str) -> str:
    """(B, Lk), from each sequence's end, which a mask of twice B follows with each one's start."""
    shape = graph.add("Shape", keys)
    batch = graph.add("Slice", shape, [0], [1])
    twice = graph.add("Add", batch, batch)
    ends = graph.add("Cast", mask, to=TensorProto.INT64)
    has_starts = graph.add("Equal", graph.add("Shape", ends), twice)
    starts = graph.add("Slice", graph.add("Concat", ends, ends, axis=0), batch, twice)
    start, end = (
        graph.add("Reshape", each, [-1, 1])
        for each in (
            graph.add("Where", has_starts, starts, [0]),
            graph.add("Slice", ends, [0], batch),
        )
    )
    key = graph.add("Range", 0, graph.add("Gather", shape, -2), 1)
    return graph.add(
        "And", graph.add("Less", key, end), graph.add("Not", graph.add("Less", key, start))
    )


def _padding(graph: Graph, mask: str, keys: str, filter_value: float) -> str:
    """The runtime's own operators hide nothing, but add `filter_value`."""
    counts_tokens = is_op(graph.producer(mask), "EmbedLayerNormalization", domain=MICROSOFT)
    rank = 1 if counts_tokens else graph.rank(mask)
    if rank > 3:
        raise NoMatchError("its mask has four axes")
    kept = (
        _between_ends(graph, mask, keys)
        if rank == 1
        else graph.add("Greater", graph.add("Cast", mask, to=TensorProto.INT64), 0)
    )
    if rank == 2:  # One of a single column stands for no mask.
        kept = graph.add(
            "Or", kept, graph.add("Equal", graph.add("Gather", graph.add("Shape", mask), 1), 1)
        )
    bias = graph.add("Where", kept, 0.0, filter_value)
    if rank < 3:
        return graph.add("Reshape", bias, [0, 1, 1, -1])
    return graph.add("Transpose", graph.add("Reshape", bias, [0, 0, 1, -1]), perm=[0, 2, 1, 3])


_CONTRIBUTED = {"num_heads": 0, "unidirectional": 0, "scale": 0.0, "mask_filter_value": -10000.0}


def _attend_contributed(
    graph: Graph,
    node: Node,
    given: dict[str, Any],
    operands: list[str],
    mask: str,
    bias: str,
    threads: int,
) -> Node:
    if graph.opset < 11:
        raise NoMatchError("its opset is older than 11")
    # The runtime's causal mask is the lowest float too, so padding would see later keys.
    if mask and given["unidirectional"] and given["mask_filter_value"] <= _LOWEST:
        raise NoMatchError("it is causal, and its mask_filter_value is the lowest float")
    terms = [_padding(graph, mask, operands[1], given["mask_filter_value"])] if mask else []
    return _attend(
        graph,
        node,
        [*operands, graph.total([*terms, bias] if bias else terms)],
        heads=given["num_heads"],
        kv_heads=given["num_heads"],
        causal=given["unidirectional"],
        scale=given["scale"],
        threads=threads,
    )


def replace_projecting(graph: Graph, node: Node, threads: int) -> Node:
    """com.microsoft.Attention, which projects its input to queries, keys and values."""
    x, weights, biases, mask, _, bias = _inputs(graph, node, 6, (0, 1, 2, 3, 5))
    given = _settings(
        node,
        _CONTRIBUTED | {"qkv_hidden_sizes": []},
        {"do_rotary": 0, "past_present_share_buffer": 0},
    )
    columns = (graph.shape(weights) or [None])[-1]
    if not isinstance(columns, int) or not biases:
        raise NoMatchError("its weights have no known shape, or no bias")
    sizes = given["qkv_hidden_sizes"] or [columns // 3] * 3
    operands = [
        graph.add("Add", graph.add("MatMul", x, own_weights), own_bias)
        for own_weights, own_bias in zip(
            _cut(graph, weights, sizes), _cut(graph, biases, sizes), strict=True
        )
    ]
    return _attend_contributed(graph, node, given, operands, mask, bias, threads)


def _width(graph: Graph, name: str) -> int:
    """Of an input that is (B, L, width). No shape is inferred past the runtime's own norms."""
    shape, product = graph.shape(name), graph.producer(name)
    if (
        shape is None
        and is_op(product, "MatMul")
        and is_op(graph.producer(product.input[0]), *_NORMS, domain=MICROSOFT)
    ):
        shape = [None, *(graph.shape(product.input[1]) or [])]
    if shape is None or len(shape) != 3 or not isinstance(shape[2], int):
        raise NoMatchError("it has a bias, and its inputs' widths are not known")
    return shape[2]


def replace_multi_head(graph: Graph, node: Node, threads: int) -> Node:
    *operands, biases, mask, bias = _inputs(graph, node, 6, (0, 1, 2, 3, 4, 5))
    given = _settings(node, _CONTRIBUTED, {})
    if not all(operands):
        raise NoMatchError("its queries, keys and values are packed together")
    shapes = [graph.shape(name) or [None, None] for name in operands]
    # With other lengths, the runtime's mask is not causal.
    if given["unidirectional"] and (shapes[0][-2] is None or shapes[0][-2] != shapes[1][-2]):
        raise NoMatchError("it is causal, and its queries and keys are not known to be as many")
    if biases:
        sizes = [_width(graph, name) for name in operands]
        operands = [
            graph.add("Add", *each)
            for each in zip(operands, _cut(graph, biases, sizes), strict=True)
        ]
    return _attend_contributed(graph, node, given, operands, mask, bias, threads)
