"""Attention that is spelled out: MatMul, a scale, masks, Softmax and MatMul."""

import math
from dataclasses import dataclass, field

from onnx import TensorProto

from regard.onnx._graph import DOMAIN, Graph, Node, NoMatchError, attributes, is_op

_MOST_AXES = 7
_MOST_STEPS = 8  # Between the first MatMul and the Softmax.


@dataclass
class _Scores:
    product: Node
    scale: float = 1.0
    steps: list[tuple[Node, int]] = field(default_factory=list)
    """Each Add or Where, and which of its inputs the scores are."""


def _changes_nothing(node: Node) -> bool:
    return is_op(node, "Identity") or (
        is_op(node, "Cast") and attributes(node)["to"] == TensorProto.FLOAT
    )


def _scaled(graph: Graph, node: Node) -> tuple[str, float] | None:
    """What a node multiplies by a constant, and by how much."""
    for side in (1, 0) if is_op(node, "Mul") else (1,) if is_op(node, "Div") else ():
        if (factor := graph.scalar(node.input[side])) and 1e-9 < abs(factor) < 1e9:
            return node.input[1 - side], factor if is_op(node, "Mul") else 1 / factor
    return None


def _scores(graph: Graph, name: str, steps: int = _MOST_STEPS) -> _Scores | None:
    node = graph.producer(name)
    if node is None or len(graph.readers(name)) > 1 or steps < 0:
        return None
    if is_op(node, "MatMul"):
        return _Scores(node)
    if _changes_nothing(node):
        return _scores(graph, node.input[0], steps - 1)
    if scaled := _scaled(graph, node):
        found = _scores(graph, scaled[0], steps - 1)
        return (
            None
            if found is None or found.steps
            else _Scores(found.product, found.scale * scaled[1])
        )
    sides = [0, 1] if is_op(node, "Add") else []
    # A finite filling cannot be told as a bias, which would let a NaN behind it through.
    if is_op(node, "Where") and graph.opset >= 9:
        sides = [side for side in (1, 2) if graph.scalar(node.input[3 - side]) == -math.inf]
    for side in sides:
        if found := _scores(graph, node.input[side], steps - 1):
            found.steps.append((node, side))
            return found
    return None


def _bias(graph: Graph, scores: _Scores) -> tuple[str, int]:
    """The steps, taken from 0 in place of the scores, and the rank of that."""
    bias, rank = "", 0
    for node, side in scores.steps:
        others = [name for at, name in enumerate(node.input) if at != side]
        rank = max(rank, *map(graph.rank, others))
        inputs = [*others[:side], bias or 0.0, *others[side:]]
        bias = others[0] if is_op(node, "Add") and not bias else graph.add(node.op_type, *inputs)
    return bias, rank


def _second_product(graph: Graph, weights: str) -> Node:
    readers = graph.readers(weights)
    if len(readers) == 1 and _changes_nothing(readers[0]):
        return _second_product(graph, readers[0].output[0])
    if len(readers) == 2 and is_op(readers[0], "IsNaN") and is_op(readers[1], "Where"):
        test, choice = readers
        # It gives 0 to a row that sees no key, as Regard does.
        if graph.readers(test.output[0]) == [choice] and graph.scalar(choice.input[1]) == 0:
            return _second_product(graph, choice.output[0])
    product: Node = readers[0] if len(readers) == 1 else None
    if not is_op(product, "MatMul") or product.input[0] != weights:
        raise NoMatchError("its weights do not go to one MatMul alone")
    return product


def _source(graph: Graph, name: str) -> tuple[str, list[int], float]:
    """A tensor, the order of its axes and a factor that together make `name`."""
    order, factor = list(range(graph.rank(name))), 1.0
    for _ in range(_MOST_STEPS):
        node = graph.producer(name)
        if is_op(node, "Transpose") and "perm" in attributes(node):
            name, order = node.input[0], [attributes(node)["perm"][axis] for axis in order]
        elif (scaled := _scaled(graph, node)) and 1e-9 < abs(factor * scaled[1]) < 1e9:
            name, factor = scaled[0], factor * scaled[1]
        else:
            break
    return name, order, factor


def replace_plain(graph: Graph, softmax: Node, threads: int) -> Node:
    """Adds Regard's node, and returns the one whose output it gives."""
    scores = _scores(graph, softmax.input[0])
    if scores is None:
        raise NoMatchError("its input is not a MatMul that is only scaled and masked")
    last = _second_product(graph, softmax.output[0])
    queries, keys = scores.product.input
    values = last.input[1]
    for name, axis in ((queries, -1), (keys, -2), (values, -1)):
        graph.require_float32(name)
        graph.require_head_size(name, axis)
    (q, q_perm, q_factor), (k, k_perm, k_factor) = _source(graph, queries), _source(graph, keys)
    v, v_perm, v_factor = _source(graph, values)
    if v_factor != 1:
        v, v_perm = values, sorted(v_perm)
    bias, bias_rank = _bias(graph, scores)
    score_rank = max(len(q_perm), len(k_perm), bias_rank)
    rank = max(score_rank, len(v_perm))
    if min(map(len, (q_perm, k_perm, v_perm))) < 2 or rank > _MOST_AXES:
        raise NoMatchError(f"its operands do not have 2 to {_MOST_AXES} axes")
    if attributes(softmax).get("axis", -1 if graph.opset >= 13 else 1) not in (-1, score_rank - 1):
        raise NoMatchError("it is not over the last axis")
    scale = scores.scale * q_factor * k_factor
    if not abs(math.log10(abs(scale))) < 30:
        raise NoMatchError("its scale is out of range")

    out_perm = list(range(rank))
    readers = graph.readers(last.output[0])
    if len(readers) == 1 and is_op(readers[0], "Transpose") and "perm" in attributes(readers[0]):
        last, out_perm = readers[0], attributes(readers[0])["perm"]
    graph.add(
        "MatMulAttention",
        q,
        k,
        v,
        bias,
        output=last.output[0],
        domain=DOMAIN,
        scale=scale,
        threads=threads,
        q_perm=q_perm,
        k_perm=k_perm,
        v_perm=v_perm,
        out_perm=out_perm,
    )
    return last
