import torch

from gradgrad._effects.walk import Makers, leaf_of, leaves_below, nodes_below, upstream


def diamond():
    x = torch.ones(2, requires_grad=True)
    top = x.exp()
    left = top.sin()
    return x, top, left, left.cos() * top


def test_each_node_comes_once_and_nearest_first():
    x, top, left, y = diamond()
    *inner, last = nodes_below([y.grad_fn, None, y.grad_fn])
    assert [node.name()[:3] for node in inner] == ["Mul", "Cos", "Exp", "Sin"]
    assert leaf_of(last) is x
    assert [*nodes_below([left.grad_fn], lambda node, _: node is not top.grad_fn)] == [left.grad_fn]


def test_upstream_is_in_running_order_and_stops_at_what_is_known():
    _, top, _, y = diamond()
    assert [n.name()[:3] for n, _ in upstream([y.grad_fn], ())] == ["Exp", "Sin", "Cos", "Mul"]
    assert [n.name()[:3] for n, _ in upstream([y.grad_fn], {top.grad_fn})] == ["Sin", "Cos", "Mul"]


def test_a_graph_may_be_deeper_than_pythons_stack():
    y = torch.ones((), requires_grad=True)
    for _ in range(3000):
        y = -y
    assert len(upstream([y.grad_fn], ())) == len([*nodes_below([y.grad_fn])]) - 1 == 3000


def test_the_leaves_of_each_output():
    a, b = (torch.ones(2, requires_grad=True) for _ in range(2))
    assert leaves_below([a * b, a.detach() * b, a, a.detach()], [a, b]) == [{0, 1}, {1}, {0}, set()]


def test_only_claimed_nodes_have_a_maker():
    earlier, makers = torch.ones(2, requires_grad=True).exp(), Makers()
    first = earlier.sin()
    makers.claim("first")
    makers.claim("idle")
    second = first.sin()
    makers.claim("second")
    found = [makers.of(y.grad_fn) for y in (earlier, first, second, second.sin())]
    assert found == [None, "first", "second", None]
