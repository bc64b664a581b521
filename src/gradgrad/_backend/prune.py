"""Common subexpressions and dead code, on the traced graph."""

from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from gradgrad._ir.graph import Graph, Node, Value, is_random, map_values
from gradgrad._ir.liveness import needed


def prune(graph: Graph) -> Graph:
    return _without_dead_code(_without_repeats(graph))


def _key(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return tuple(map(_key, argument))
    # 1, 1.0 and True are equal to Python, as are 0.0 and -0.0.
    return repr(argument) if isinstance(argument, int | float | complex) else argument


def _without_repeats(graph: Graph) -> Graph:
    first: dict[Any, Node] = {}
    same: dict[Value, Value] = {}
    nodes = []

    def renamed(argument: Any) -> Any:
        return map_values(lambda value: same.get(value, value), argument)

    for node in graph.nodes:
        node = Node(node.op, renamed(node.args), renamed(node.kwargs), node.results, node.where)
        if getattr(node.op, "namespace", None) == "aten" and not is_random(node):
            present = [result and result.shape for result in node.results]
            key = _key((node.op, node.args, sorted(node.kwargs.items()), present))
            twin = first.setdefault(key, node)
            if twin is not node:
                pairs = zip(node.results, twin.results, strict=True)
                same.update((old, new) for old, new in pairs if old and new)
                continue
        nodes.append(node)
    return replace(graph, nodes=nodes, outputs=renamed(graph.outputs))


def _without_dead_code(graph: Graph) -> Graph:
    effects = [n for n in graph.nodes if not any(n.results) or _names_a_size(n, graph)]
    narrowed = partial(_pruned_loop, outer=graph)
    return replace(graph, nodes=needed(graph.nodes, graph.outputs, (), effects, narrowed))


def _names_a_size(node: Node, graph: Graph) -> bool:
    """Whether a result's length depends on data: later nodes may need that length alone."""
    return any(
        not isinstance(size, int) and not size.free_symbols <= graph.sizes.keys()
        for value in filter(None, node.results)
        for size in value.shape
    )


def _pruned_loop(node: Node, live: set[Value], outer: Graph) -> Node:
    """`node` without the carries, outputs and operands that nothing reads."""
    (carries, xs, invariants, length), whole = node.args, node.op.body
    kept = {i for i, value in enumerate(node.results) if value in live}
    while True:
        outputs = [whole.outputs[i] for i in sorted(kept)]
        body = prune(replace(whole, outputs=outputs, sizes=outer.sizes))
        read = {*body.outputs, *(value for inner in body.nodes for value in inner.reads())}
        used = {i for i, value in enumerate(body.inputs) if value in read}
        if not (feeding := used.intersection(range(len(carries))) - kept):
            break
        kept |= feeding
    used |= kept.intersection(range(len(carries)))
    positions = count()
    groups = [
        [value for value in group if next(positions) in used] for group in (carries, xs, invariants)
    ]
    body = replace(body, inputs=[body.inputs[i] for i in sorted(used)])
    results = tuple(node.results[i] for i in sorted(kept))
    return Node(replace(node.op, body=body), (*groups, length), {}, results, node.where)


def first_data_size(graph: Graph) -> Node | None:
    return next((node for node in graph.nodes if _names_a_size(node, graph)), None)
