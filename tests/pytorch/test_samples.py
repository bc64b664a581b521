"""Layouts that are read off real kernels, against the real kernels at other sizes."""

import pytest
import sympy
import torch

from gradgrad._torch.samples import NoSample
from gradgrad._torch.standins import Shapes, TracedLayout
from gradgrad._torch.symbolic import expression

aten = torch.ops.aten

# `t(...)` is a tensor of that shape, and `n` and `m` are free sizes.
SAMPLED = [
    lambda t, n, m: (aten.view.default, t(n, 7, m * 4), [n * 7, m, -1]),
    lambda t, n, m: (aten._unsafe_view.default, t(n * m, 11), [n, m, 11]),
    lambda t, n, m: (aten.permute.default, t(n, 1, m), [2, 0, 1]),
    lambda t, n, m: (aten.expand.default, t(1, m), [n, n, m]),
    lambda t, n, m: (aten.squeeze.default, t(n, 1, m)),
    lambda t, n, m: (aten.mul.Tensor, t(n, 1, 3, flip=True), t(m, 1, dtype=torch.int64)),
    lambda t, n, m: (aten.div.Scalar, t(n, m, flip=True), n),
    lambda t, n, m: (aten.bmm.default, t(n, 77, m), t(n, m, 2, flip=True)),
    lambda t, n, m: (aten.sum.dim_IntList, t(n, m, 5), [1], True),
    lambda t, n, m: (aten.cat.default, [t(n, 3), t(n, 4)], 1),
    lambda t, n, m: (aten.cat.default, [t(n, 3), t(n, 3)]),
    lambda t, n, m: (aten.slice.Tensor, t(n, 9), 1, 1, 8),
    lambda t, n, m: (aten.select.int, t(n, 9, m), 1, -2),
    lambda t, n, m: (aten.unbind.int, t(n, 2), 1),
    lambda t, n, m: (aten.split.Tensor, t(n, 9), 7, 1),
    lambda t, n, m: (aten.slice_backward.default, t(n, 7), [n, 9], 1, 1, 8, 1),
    lambda t, n, m: (aten.index.Tensor, t(n, 3), [t(m, dtype=torch.int64)]),
    lambda t, n, m: (aten.tanh.default, t(30, 2, flip=True)),
]
# Each of these compares sizes, gives no product of them, or is right only at some sizes.
LEFT_TO_FAKES = [
    lambda t, n, m: (aten.slice.Tensor, t(n, 9), 0, 0, 5),
    lambda t, n, m: (aten.slice.Tensor, t(n, 9), 1, 0, m),
    lambda t, n, m: (aten.select.int, t(n, 9), 0, 4),
    lambda t, n, m: (aten.unbind.int, t(n, 2)),
    lambda t, n, m: (aten.split.Tensor, t(n, 2), 64),
    lambda t, n, m: (aten.split_with_sizes.default, t(n, 2), [n], 0),
    lambda t, n, m: (aten.cat.default, [t(n, 3), t(m, 3)]),
    lambda t, n, m: (aten.cat.default, [t(n, 3), t(1, 3)]),
    lambda t, n, m: (aten.add.Tensor, t(n), t(m)),
    lambda t, n, m: (aten.add.Tensor, t(n), t(7)),
    lambda t, n, m: (aten.view.default, t(n), [2, -1]),
    lambda t, n, m: (aten.tanh.default, t(n + 1)),
    lambda t, n, m: (aten.index.Tensor, t(n), [t(n, dtype=torch.bool)]),
    lambda t, n, m: (aten.mm.default, t(1 << 16, 1), t(1, 1 << 16)),
]


def inferred(case):
    shapes = Shapes()

    def layout(*sizes, dtype=torch.float32, flip=False):
        strides = shapes.layout(sizes[::-1], dtype, None).strides[::-1] if flip else None
        return shapes.layout(sizes, dtype, torch.device("cpu"), strides)

    op, *args = case(layout, shapes.sizes.new(6), shapes.sizes.new(10))
    return shapes.by_samples(op, args, {}), list(shapes.sizes.symbols)


def real(*sizes, dtype=torch.float32, flip=False):
    x = torch.zeros(sizes[::-1] if flip else sizes, dtype=dtype)
    return x.permute(*reversed(range(x.dim()))) if flip else x


@pytest.mark.parametrize("case", SAMPLED)
@pytest.mark.parametrize("sizes", [(2, 3), (14, 4), (5, 5)])
def test_the_answer_holds_at_other_sizes(case, sizes):
    layouts, symbols = inferred(case)
    op, *args = case(real, *sizes)
    values, results = dict(zip(symbols, sizes, strict=True)), op(*args)
    if type(layouts) is TracedLayout:
        layouts, results = [layouts], [results]
    for layout, y in zip(layouts, results, strict=True):
        numbers = [sympy.S(expression(n)).subs(values) for n in (*layout.sizes, *layout.strides)]
        assert (numbers, layout.dtype) == ([*y.shape, *y.stride()], y.dtype)


@pytest.mark.parametrize("case", LEFT_TO_FAKES)
def test_what_primes_cannot_tell_is_refused(case):
    with pytest.raises(NoSample):
        inferred(case)
