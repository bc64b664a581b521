"""Python loops of `autograd.grad` calls: rolled up where that is right, and right in any case.

PyTorch's own reverse mode in float64 is the oracle, and a closed form where there is one.
"""

import pytest
import torch

import gradgrad as gg
from gradgrad._ir.graph import Loop
from gradgrad._scan import mapping
from tests.oracles import tanh_network


def grad(y, x, seed=None, attach=False, **options):
    return torch.autograd.grad(y, x, seed, retain_graph=True, create_graph=attach, **options)[0]


def forces(net, x):
    """Of a potential in which all rows meet, through a gather and a scatter."""
    first = torch.arange(x.shape[0])
    gaps = x[first] - x[first.roll(1)]
    energy = torch.zeros_like(x).index_add(0, first // 2, net(gaps)[:, :2]).sin().sum()
    return grad(energy, x, None, True)


def by_iteration(net, x):
    return torch.stack([grad(f, x) for f in forces(net, x).flatten()])


def by_two_indices(net, x):
    f, hessian = forces(net, x), x.new_zeros(len(x), 2, *x.shape)
    for atom in range(len(x)):
        for axis in range(2):
            hessian[atom, axis] = grad(f[atom, axis], x)
    return hessian


def by_nested_iteration(net, x):
    return torch.cat([grad(f, x) for row in forces(net, x) for f in row], -1)


def by_real_seeds(net, x):
    f = forces(net, x).view(-1)
    return torch.stack([grad(-1 * f, x, seed).flatten() for seed in torch.eye(len(f)).to(x)], 1)


def some_rows_backwards(net, x):
    f, hessian = forces(net, x).flatten(), x.new_ones(x.numel(), x.numel())
    for i in (-1, 4, 0, 2, 3):
        hessian[:, i] = grad(f[i], x).flatten()
    return hessian


def a_diagonal_summed_in_place(net, x):
    f, trace = forces(net, x), x.new_zeros(2)
    for i in range(len(x)):
        trace += grad(f[i : i + 1].sum(), x)[i]
    return trace


def a_trained_hessian(net, x):
    f = forces(net, x).flatten()
    return sum(grad(f[i], x, attach=True).flatten()[i] ** 2 for i in range(len(f)))


def an_unused_target(net, x):
    f, weights = forces(net, x).flatten(), [net[-1].bias, net[0].bias, x]
    spare = x.new_zeros(3).requires_grad_()
    rows = [
        torch.autograd.grad(y, [spare, *weights], retain_graph=True, allow_unused=True) for y in f
    ]
    assert rows[0][0] is None
    return torch.stack([row[2] for row in rows]), torch.stack([row[3] for row in rows[1:]])


def an_operator_network(net, x):
    terms = []
    for u in net(x).T:
        slope = grad(u, x, torch.ones_like(u), True)
        terms.append(slope[1:].sum(1).square().mean() + (u[:2] - 1).square().mean())
    return torch.stack(terms).mean()


def a_cone_that_reads_the_target(net, x):
    u = net(x)
    return torch.stack([grad((u[:, k] * x[:, 0]).sum(), x, None, True) for k in range(6)])


def a_detached_factor(net, x):
    u = net(x)
    return torch.stack([grad((u[:, k] * u[:, k].detach()).sum(), x, None, True) for k in range(6)])


def rows_that_mix(net, x):
    u = net(x - x.mean(0))
    return torch.stack([grad(u[:, k].sum(), x, None, True) for k in range(6)])


def a_second_order_operator_network(net, x):
    terms = []
    for u in net(x).T:
        slope = grad(u.sum(), x, None, True)
        terms.append(grad(slope[:, 0].sum(), x, None, True)[:, 0] * u - slope[:, 1])
    return torch.stack(terms)


def a_power_iteration(net, x):
    f, v = forces(net, x), torch.ones_like(x)
    for _ in range(5):
        v = grad(f, x, v).tanh()
    return v


def second_order_where_rows_mix(net, x):
    u = net(x - x.mean(0))
    return torch.stack([grad(grad(u[:, k].sum(), x, None, True)[0, 0], x) for k in range(6)])


def by_each_lane(net, x):
    columns = list(net(x).T)
    total = sum(grad(u.sum(), x, None, True)[:, 0] * u for u in columns).sum()
    return grad(total, columns[2])


def lanes_of_other_lengths(net, x):
    u = net(x)
    return torch.stack([grad(u[: k + 2, k].square().sum(), x) for k in range(4)])


WAYS = {
    by_iteration: "one loop",
    by_two_indices: "one loop",
    by_nested_iteration: "one loop",
    by_real_seeds: "one loop",
    some_rows_backwards: "one loop",
    a_diagonal_summed_in_place: "one loop",
    a_trained_hessian: "one batch",
    an_unused_target: "one loop",
    an_operator_network: "2 passes in forward mode",
    a_cone_that_reads_the_target: "2 passes in forward mode",
    a_detached_factor: "2 passes in forward mode",
    rows_that_mix: "one batch",
    a_second_order_operator_network: None,
    a_power_iteration: None,
    second_order_where_rows_mix: None,
    by_each_lane: None,
    lanes_of_other_lengths: None,
}


def values_and_gradients(program, net, x):
    values = program(net, x)
    values = values if isinstance(values, tuple) else (values,)
    if not values[0].requires_grad:
        return values
    return values, torch.autograd.grad(
        values[0].sin().sum(), [x, *net.parameters()], allow_unused=True
    )


@pytest.mark.parametrize("program", WAYS, ids=lambda program: program.__name__)
def test_a_loop_gives_what_eager_mode_does(program):
    net, x = tanh_network(2, 8, 8, 6), torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    compiled = gg.compile(program, strict=True)
    torch.testing.assert_close(
        values_and_gradients(compiled, net, x), values_and_gradients(program, net, x)
    )
    if way := WAYS[program]:
        assert f"differ only in their seed run as {way}" in compiled.explain(net, x)


def hessian_of_cubes(x):
    slope = grad((x.sum() * x).pow(3).sum() / 3, x, None, True)
    return torch.stack([grad(entry, x) for entry in slope])


def closed_form(x):
    total, cubes = x.sum(), x.pow(3).sum()
    squares = x.square()[:, None] + x.square()
    return 2 * total * cubes + 3 * total**2 * squares + torch.diag(2 * total**3 * x)


def test_the_graph_does_not_grow_with_the_loop(built):
    for count in (6, 300):
        x = torch.rand(count, dtype=torch.float64, requires_grad=True)
        torch.testing.assert_close(gg.compile(hessian_of_cubes, strict=True)(x), closed_form(x))
    assert len(built[0].nodes) == len(built[-1].nodes)


@pytest.mark.parametrize("elements", [100, 1000])
def test_a_large_loop_holds_only_some_lanes_at_a_time(elements, built, monkeypatch):
    monkeypatch.setattr(mapping, "_LARGEST_BATCH", elements)
    x = torch.rand(9 + elements // 500, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(gg.compile(hessian_of_cubes, strict=True)(x), closed_form(x))
    (loop,) = (node.op for node in built[0].nodes if isinstance(node.op, Loop))
    assert loop.recompute
    assert any(isinstance(node.op, Loop) for node in loop.body.nodes) == (elements == 1000)


def test_a_custom_backward_pass_sees_each_seed_alone():
    class Clipped(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, seed):
            return seed / seed.abs().max()

    def jacobian(x):
        y = Clipped.apply(x).square().cumsum(0)
        return torch.stack([grad(entry, x) for entry in y])

    x = torch.arange(1.0, 6.0, requires_grad=True)
    expected = (x / x[:, None]).tril()
    torch.testing.assert_close(gg.compile(jacobian, strict=True)(x), expected)


def test_forward_mode_gives_zeros_to_the_weights_that_reverse_mode_does():
    def slopes(net, x):
        return torch.stack([grad(u.sum(), x, None, True) for u in net(x).T])

    net, x = tanh_network(2, 8, 8, 6), torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    net[1] = net[3] = torch.nn.ReLU()
    compiled, expected = gg.compile(slopes, strict=True), values_and_gradients(slopes, net, x)
    assert not expected[1][2].any() and expected[1][-1] is None
    torch.testing.assert_close(values_and_gradients(compiled, net, x), expected)
    assert "in forward mode" in compiled.explain(net, x)


def test_rows_may_change_in_number():
    net, compiled = tanh_network(2, 8, 6), gg.compile(an_operator_network, strict=True)
    for rows in (5, 6, 9):
        x = torch.randn(rows, 2, dtype=torch.float64, requires_grad=True)
        expected = values_and_gradients(an_operator_network, net, x)
        torch.testing.assert_close(values_and_gradients(compiled, net, x), expected)


def test_a_chunked_vmap_is_traced_once(built):
    def hessian(x):
        slope = grad((x.sum() * x).pow(3).sum() / 3, x, None, True)
        seeds = torch.eye(len(x), dtype=x.dtype)
        return torch.vmap(lambda seed: grad(slope, x, seed), chunk_size=2)(seeds)

    for count in (9, 21):
        x = torch.rand(count, dtype=torch.float64, requires_grad=True)
        torch.testing.assert_close(gg.compile(hessian, strict=True)(x), closed_form(x))
    assert len(built[0].nodes) == len(built[-1].nodes)
