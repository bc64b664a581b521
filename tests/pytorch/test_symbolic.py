import sympy
import torch

from gradgrad._torch.standins import Shapes
from gradgrad._torch.symbolic import Sizes, expression, traced_value

aten, CPU = torch.ops.aten, torch.device("cpu")


def test_a_decision_is_kept_as_a_condition_and_a_look_is_not():
    sizes = Sizes()
    n = sizes.new(10)
    assert traced_value(3 * n) == 30
    assert n >= 2
    assert sizes.conditions() == []
    assert n > 5
    assert not n > 20
    holds = sympy.And(*sizes.conditions())
    assert [k for k in range(2, 30) if holds.subs(expression(n), k)] == [*range(6, 21)]


def test_sizes_are_apart_until_they_are_compared():
    sizes = Sizes()
    n, m = sizes.new(7), sizes.new(7)
    difference = expression(n) - expression(m)
    assert sizes.resolved(difference) != 0
    assert n == m
    assert sizes.resolved(difference) == 0
    assert m == 7
    assert type(sizes.settled(n)) is int


def test_layouts_of_results_keep_symbols_and_strides():
    shapes = Shapes()
    n = shapes.sizes.new(9)
    x = shapes.layout([n, 3], torch.float32, CPU)
    assert shapes.layout([n, 3], torch.float32, CPU) is x
    turned = shapes.infer(aten.t.default, (x,), {})
    assert (x.order, turned.order) == (None, (1, 0))
    assert shapes.infer(aten.cat.default, ([x, x],), {}).shape == (2 * expression(n), 3)
    assert shapes.infer(aten.mm.default, (turned, x), {}).shape == (3, 3)
    assert shapes.sizes.conditions() == []


def test_equating_a_size_that_depends_on_data_is_noticed():
    shapes = Shapes()
    x = shapes.layout([5], torch.float32, CPU)
    first, second = (shapes.infer(aten.nonzero.default, (x,), {}) for _ in range(2))
    assert first.shape != second.shape
    assert not shapes.sizes.assumes_about_data()
    torch._check(first.sizes[0] == second.sizes[0])
    assert shapes.sizes.assumes_about_data()
