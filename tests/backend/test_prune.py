import torch

import gradgrad as gg
from gradgrad._ir.graph import Loop
from tests.backend.harness import Compiled

aten = torch.ops.aten


def count(compiled, op):
    return sum(node.op is op for node in compiled.graph.nodes)


def test_repeats_merge_but_not_across_equal_looking_numbers():
    def fn(n):
        return n * 1, n * 1, n * 1.0, 1 / (n * 0.0), 1 / (n * -0.0)

    compiled = Compiled(fn, torch.arange(1, 5))
    assert count(compiled, aten.reciprocal.default) == 2
    first, second, third, *_ = compiled.graph.outputs
    assert first is second
    assert third.dtype == torch.float32
    compiled.check()


def test_random_draws_stay_apart_and_in_order():
    def fn(x):
        return torch.rand_like(x.exp().cumsum(0)), torch.rand_like(x), torch.rand_like(x)

    compiled = Compiled(fn, torch.zeros(50, 2))
    torch.manual_seed(3)
    drawn = compiled()
    torch.manual_seed(3)
    assert all(torch.equal(tensor, torch.rand(50, 2)) for tensor in drawn)


def test_a_loop_drops_the_carries_that_nothing_reads():
    def fn(xs):
        (a, _, _), _ = gg.scan(
            lambda c, x: ((c[0] + c[1], c[1] * x, c[2].exp()), x), tuple(xs[:3]), xs
        )
        return a

    compiled = Compiled(fn, torch.randn(6, 4), dynamic=False).check()
    (loop,) = (node for node in compiled.graph.nodes if isinstance(node.op, Loop))
    assert len(loop.results) == 2
