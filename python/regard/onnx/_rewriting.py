"""Puts Regard's operators in the place of a model's attention."""

from collections.abc import Callable
from typing import Any

from onnx import helper

from regard.onnx._fused import replace_multi_head, replace_projecting, replace_standard
from regard.onnx._graph import (
    DOMAIN,
    MICROSOFT,
    Graph,
    Node,
    NoMatchError,
    inner_nodes,
    kind,
    names_read,
)
from regard.onnx._plain import replace_plain


def _not_covered(_graph: Graph, node: Node, _threads: int) -> Node:
    raise NoMatchError(f"Regard does not replace {node.op_type}")


_REPLACEMENTS: dict[tuple[str, str], Callable[[Graph, Node, int], Node]] = {
    ("", "Softmax"): replace_plain,
    ("", "Attention"): replace_standard,
    (MICROSOFT, "Attention"): replace_projecting,
    (MICROSOFT, "MultiHeadAttention"): replace_multi_head,
    (MICROSOFT, "GroupQueryAttention"): _not_covered,
    (MICROSOFT, "QAttention"): _not_covered,
}


def _name(node: Node) -> str:
    return str(node.name or next(iter(node.output), node.op_type))


def _keep_live(graph: Any, nodes: list[Node]) -> None:
    """Makes the graph those of `nodes` that its outputs need."""
    producers = {name: at for at, node in enumerate(nodes) for name in node.output}
    waiting = [output.name for output in graph.output]
    needed: set[str] = set()
    while waiting:
        if (name := waiting.pop()) not in needed:
            needed.add(name)
            waiting += names_read(nodes[producers[name]]) if name in producers else ()
    kept = [nodes[at] for at in sorted({producers[name] for name in needed if name in producers})]
    count = len(graph.node)
    graph.node.extend(kept)
    del graph.node[:count]
    needed.update(each.name for each in graph.input)
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name not in needed:
            del graph.initializer[at]


def rewrite(model: Any, threads: int) -> tuple[list[str], dict[str, str]]:
    """Returns the nodes that were replaced, and the reason for each that was not."""
    graph = Graph(model)
    replaced: list[str] = []
    left_alone = {
        _name(node): "it is in a subgraph or a function"
        for nodes in (*map(inner_nodes, model.graph.node), *(each.node for each in model.functions))
        for node in nodes
        if kind(node) in _REPLACEMENTS
    }
    instead: dict[str, list[Node]] = {}
    for node in model.graph.node:
        if replace := _REPLACEMENTS.get(kind(node)):
            graph.added = []
            try:
                output = replace(graph, node, threads).output[0]
            except NoMatchError as reason:
                left_alone[_name(node)] = str(reason)
            else:
                replaced.append(_name(node))
                instead[output] = graph.added
    if not replaced:
        return replaced, left_alone
    _keep_live(
        model.graph,
        [
            each
            for node in model.graph.node
            for each in instead.get(next(iter(node.output), ""), [node])
        ],
    )
    model.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    # The runtime cannot infer these shapes, and its fusions of later nodes need them.
    described = {each.name for each in (*model.graph.value_info, *model.graph.output)}
    for output in instead.keys() & graph.types.keys() - described:
        model.graph.value_info.append(helper.make_value_info(output, graph.types[output]))
    return replaced, left_alone
