"""Values, gradients and structures, through the real back end."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import gradgrad as gg
from benchmarks.losses.workloads import WORKLOADS
from tests.compile.helpers import assert_as_eager, network, penalty, points, slope, strictly
from tests.oracles import assert_gradient_is_slope

Pair = namedtuple("Pair", "first second")


@dataclass
class Batch:
    x: torch.Tensor
    weight: float = 2.0


def test_a_penalty_has_its_closed_form(device):
    k = torch.tensor(1.5, device=device, requires_grad=True)

    @gg.compile(strict=True)
    def loss(x):
        x = x.detach().requires_grad_()
        y = k * x**2
        return y + slope(y, x) ** 2

    value = loss(torch.tensor(2.0, device=device))
    value.backward()
    assert (value.item(), k.grad.item()) == (42, 52)


def test_the_gradient_is_the_slope_of_the_value(device):
    model, x = network(nn.LayerNorm(5), nn.Tanh(), device=device), points(device=device)
    loss = strictly(lambda: penalty(model, x))
    assert_gradient_is_slope(loss, model.parameters())


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("lyapunov", "maml") else pytest.mark.sweep)
        for name in WORKLOADS
    ],
)
def test_workloads_compile(name):
    model, loss, args = WORKLOADS[name]()
    found = []
    for fn in (strictly(loss), gg.higher_order()(loss)):
        value = fn(*args)
        gradients = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
        found.append(torch.cat([value.view(1), *(g.flatten() for g in gradients)]))
    assert (found[0] - found[1]).norm() < 1e-3 * found[1].norm()


class TestStructures:
    def test_arguments_and_results_are_pytrees(self):
        model = network()

        def fn(pair, batch, *rest, scale=1.0, table):
            y = model(pair.first + pair.second[0]) * scale + batch.weight * batch.x.sum()
            logged = OrderedDict(mean=y.mean().detach(), name=table["name"], nothing=None)
            return Pair(y, [logged, (rest[0] * table["x"]).sum()])

        compiled = strictly(fn, max_traces=1)
        for rows in (6, 9):
            args = Pair(points(rows), [points(rows)]), Batch(points()), points().requires_grad_()
            kwargs = {"scale": 3.0, "table": {"x": points(), "name": "a", "unread": rows}}
            assert_as_eager(compiled, fn, *args, parameters=model.parameters(), **kwargs)
        result = compiled(*args, **kwargs)
        assert type(result) is Pair
        assert [*result.second[0].items()][1:] == [("name", "a"), ("nothing", None)]

    def test_a_dataclass_is_returned_anew(self):
        compiled = strictly(lambda x: Batch(x * 2, 3.0))
        first, second = compiled(torch.ones(2)), compiled(torch.zeros(2))
        assert (first.x.tolist(), second.x.tolist(), second.weight) == ([2, 2], [0, 0], 3.0)

    def test_sizes_can_be_returned(self):
        compiled = strictly(lambda x: (x.shape, x.shape[0] * 2, x.sum()))
        for rows in (3, 4):
            assert compiled(points(rows))[:2] == ((rows, 2), 2 * rows)

    def test_results_share_memory_only_where_they_are_one_tensor(self):
        def fn(x):
            y = x + 1
            return x, y, y, x + 1, x.clone(), torch.ones(3)

        x, compiled = points(), strictly(fn)
        same, y, again, equal, copy, ones = compiled(x)
        assert same is x
        assert y is again
        before = x.clone()
        for result in (equal, copy, ones):
            result.zero_()
        torch.testing.assert_close((x, y, compiled(x)[-1]), (before, before + 1, torch.ones(3)))

    def test_equal_gradients_do_not_share_memory(self):
        a, b, x = points().requires_grad_(), points().requires_grad_(), points()
        before = x.clone()
        loss = strictly(lambda x: ((a + b) * x).sum())
        loss(x).backward()
        loss(x).backward()
        torch.testing.assert_close((a.grad, b.grad, x), (2 * before, 2 * before, before))

    def test_a_broadcast_result_can_be_written_to(self):
        y = strictly(lambda x: torch.empty(3, 2).copy_(x))(torch.ones(2))
        y[0] = 5
        assert y.sum() == 14

    def test_it_keeps_the_name_and_the_signature(self):
        import inspect

        compiled = gg.compile(penalty)
        assert (compiled.__name__, compiled.__wrapped__) == ("penalty", penalty)
        assert inspect.signature(compiled) == inspect.signature(penalty)


class TestRows:
    def test_a_new_number_of_rows_needs_no_new_trace(self):
        model = network()

        def fn(inside, edge):
            return penalty(model, inside) + model(edge).sum() / edge.shape[0]

        compiled = strictly(fn, max_traces=1)
        for inside, edge in ((6, 6), (7, 3), (2, 100), (1, 5), (8, 8)):
            assert_as_eager(
                compiled, fn, points(inside), points(edge), parameters=model.parameters()
            )

    def test_any_axis_may_be_rows(self):
        def fn(x, edges):
            return (x[edges[0]] - x[edges[1]]).square().sum(1)

        compiled = strictly(fn, max_traces=1)
        for atoms, edges in ((5, 7), (9, 4), (4, 30)):
            assert_as_eager(
                compiled, fn, points(atoms).requires_grad_(), torch.randint(4, (2, edges))
            )

    def test_a_short_axis_becomes_free_once_it_has_changed(self):
        compiled = strictly(lambda x: x.sum(1), max_traces=2)
        for columns in (2, 3, 4, 2, 9):
            assert compiled(torch.ones(5, columns)).tolist() == [columns] * 5

    @pytest.mark.parametrize(
        "fn",
        [
            lambda x: x.sum() / len(x),
            lambda x: x.sum() * (2 if x.shape[0] > 4 else 3),
            lambda x: x[:5].sum(0) + x[5:].sum(0) + x[-3:].sum(0),
            lambda x: sum(row.prod() for row in x),
            lambda x: x.sum() * x.shape[0] ** 0.5 + x.numel() // 3,
            lambda x: x.squeeze().sum(-1),
            lambda x: [part.sum() for part in x.chunk(3)],
        ],
    )
    def test_reading_the_number_is_never_stale(self, fn):
        compiled = strictly(fn)
        for rows in (6, 3, 1, 8, 4, 6):
            assert_as_eager(compiled, fn, points(rows).requires_grad_())

    def test_no_rows(self):
        model = network()
        compiled = strictly(model)
        assert [compiled(points(rows)).shape for rows in (3, 0)] == [(3, 1), (0, 1)]

    def test_rows_that_must_agree_are_checked(self):
        compiled = gg.compile(lambda a, b: (a * b).sum())
        compiled(points(4), points(4))
        with pytest.raises(RuntimeError, match="must match the size"):
            compiled(points(4), points(5))

    def test_strided_arguments(self):
        def fn(x):
            return x.reshape(-1).cumsum(0)

        compiled = strictly(fn, max_traces=1)
        for x in (points(), points(2, 6).T, points(12)[::2], points(1).expand(6, 2)):
            assert_as_eager(compiled, fn, x)

    def test_lengths_that_depend_on_data(self):
        model = network()

        def fn(x, target):
            inside = x[:, 0] > 0
            return penalty(model, x[inside]) + (model(x[inside]) - target[inside]).square().sum()

        compiled = strictly(fn, max_traces=1)
        for rows in (9, 20):
            assert_as_eager(
                compiled, fn, points(rows), points(rows, 1), parameters=model.parameters()
            )

    def test_a_result_whose_length_depends_on_data(self):
        def fn(x):
            return x[x > 0] ** 2

        compiled = strictly(fn, max_traces=1)
        for x in (points(9), points(4), -points().abs()):
            assert_as_eager(compiled, fn, x.requires_grad_())


class TestOptions:
    @pytest.mark.parametrize(
        ("options", "error"),
        [
            ({"backend": "gpu"}, ValueError),
            ({"max_traces": 0}, ValueError),
            ({"max_traces": 1.5}, TypeError),
        ],
    )
    def test_bad_options(self, options, error):
        with pytest.raises(error, match=next(iter(options))):
            gg.compile(**options)

    def test_what_cannot_be_called(self):
        with pytest.raises(TypeError, match="function or a module"):
            gg.compile("native")

    def test_the_eager_back_end_only_runs_the_function(self, built):
        seen = []
        compiled = strictly(lambda x: seen.append(x.item()), backend="eager")
        compiled(torch.ones(()))
        assert (seen, built) == ([1], [])
        assert "eager" in compiled.explain(torch.ones(()))

    def test_explain_changes_nothing(self):
        model = network(nn.BatchNorm1d(5))
        text = strictly(lambda x: penalty(model, x)).explain(points())
        assert "in one pass" in text
        assert model[1].num_batches_tracked == 0

    def test_explain_says_why_the_python_runs(self):
        text = gg.compile(lambda x: x * getattr(x, "gain", 2)).explain(torch.ones(1))
        assert "runs on each call, since it can reach `getattr`" in text
