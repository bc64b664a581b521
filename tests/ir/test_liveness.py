import torch

from gradgrad._ir.graph import Node, Value
from gradgrad._ir.liveness import needed
from tests.graphs import whole_graph

aten = torch.ops.aten


def test_outputs_and_effects_need_their_ancestors_back_to_what_is_given():
    x, a, b, c = (Value((), torch.float32, torch.device("cpu")) for _ in range(4))
    nodes = [Node(aten.sin.default, (u,), {}, (v,)) for u, v in ((x, a), (a, b), (x, c))]
    assert needed(nodes, [b]) == nodes[:2]
    assert needed(nodes, [b], given=[a]) == nodes[1:2]
    assert needed(nodes, [], effects=nodes[2:]) == nodes[2:]


def test_a_node_is_needed_for_the_size_that_it_defines():
    graph, _, _ = whole_graph(lambda x: torch.ones(x.nonzero().shape[0]), torch.rand(4))
    assert [node.op for node in graph.nodes] == [aten.nonzero.default, aten.ones.default]
