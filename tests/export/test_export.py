"""`gg.export` gives the right derivatives at other sizes, and says where it cannot."""

import inspect
import itertools

import pytest
import torch
from torch import nn
from torch.export import Dim, ShapesCollection

import gradgrad as gg
from tests.oracles import input_gradient, tanh_network

ROWS = ({0: Dim("rows")},)


def points(count, width=2):
    return torch.randn(count, width, dtype=torch.float64)


def slope_of(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def line_of(function, offset):
    return f"test_export.py:{inspect.getsourcelines(function)[1] + offset}"


class Slope(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = tanh_network(2, 8, 1)
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, x, *, shift=0.0):
        x.requires_grad_()
        self.last = self.net(x + shift).squeeze()
        return {"slope": self.scale.item() * slope_of(self.last, x), "rows": x.shape[0]}


def test_a_module_runs_at_any_size_and_keeps_its_names():
    model, example = Slope(), points(5)
    shapes = {"x": {0: Dim("rows")}, "shift": None}
    program = gg.export(model, (example,), {"shift": 0.5}, dynamic_shapes=shapes)
    assert not hasattr(model, "last") and not example.requires_grad
    assert {"net.0.weight", "net.2.weight"} <= set(program.state_dict)
    for count in (1, 2, 9):
        x = points(count)
        result = program.module()(x.requires_grad_(), shift=0.5)
        torch.testing.assert_close(result["slope"], 2 * input_gradient(model.net, x + 0.5))
        assert result["rows"] == count and not result["slope"].requires_grad
    assert program.module()(points(0), shift=0.5)["slope"].shape == (0, 2)


def test_later_training_leaves_the_program_as_it_was():
    model, x = Slope(), points(3)
    program = gg.export(model, (x,)).module()
    before = program(x)["slope"]
    with torch.no_grad():
        model.net[0].weight.zero_()
    assert torch.equal(program(x)["slope"], before)


def test_operators_and_twins_become_plain_operators():
    def field(x):
        return torch.cdist(x, x.new_zeros(1, 3))[:, 0] ** 3

    def residual(x):
        return gg.laplacian(field)(x), gg.grad(lambda x: x.sin().sum(1))(x)

    shapes = ShapesCollection()
    shapes[example := points(4, 3)] = {0: Dim.DYNAMIC}
    with torch.no_grad(), gg.compiling():
        program = gg.export(residual, (example,), dynamic_shapes=shapes)
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {getattr(call, "namespace", "aten") for call in calls} == {"aten"}
    x = points(7, 3)
    torch.testing.assert_close(program.module()(x), (12 * x.norm(dim=1), x.cos()))


def test_a_test_of_the_data_stays_in_the_program():
    def slope(x, mixing):
        return gg.jacobian(lambda x: x + mixing * x.mean(0))(x)

    program = gg.export(slope, (points(4), torch.tensor(0.0))).module()
    assert torch.equal(program(points(4), torch.tensor(0.0)), torch.eye(2).expand(4, 2, 2))
    with pytest.raises(RuntimeError, match="mixes the rows"):
        program(points(4), torch.tensor(1.0))


def test_a_neighbour_list_may_be_made_inside():
    def forces(x):
        gaps = (x.requires_grad_()[:, None] - x).square().sum(-1)
        first, second = (gaps < 2).triu(1).nonzero().unbind(1)
        return slope_of((x[first] - x[second]).square(), x)

    program = gg.export(forces, (points(6),), dynamic_shapes=ROWS).module()
    x = points(11)
    near = torch.cdist(x, x).square() < 2
    torch.testing.assert_close(program(x), 2 * ((x[:, None] - x) * near[..., None]).sum(1))


def test_writes_and_draws_are_kept():
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            x.mul_(2)
            return self.calls * 1, x + torch.rand_like(x)

    model, x = Noisy(), torch.ones(3)
    program = gg.export(model, (x,)).module()
    assert model.calls == 0 and x[0] == 1
    (first, a), (second, b) = program(x), program(x)
    assert (first, second, x[0]) == (1, 2, 4) and not torch.equal(a - 2, b - 4)


def reads_data(x):
    y = x * 2
    return y if y.sum() > 0 else -y


def fixes_by_len(x):
    y = x * 2
    return y.view(len(y), -1)


def branches_on_size(x):
    y = x * 2
    return y if y.shape[0] < 10 else -y


@pytest.mark.parametrize(
    "function, words",
    [
        (reads_data, "reads the data"),
        (fixes_by_len, r"x.shape\[0\] == 5"),
        (branches_on_size, r"x.shape\[0\] < 10"),
    ],
)
def test_errors_name_the_line(function, words):
    with pytest.raises(gg.errors.DerivativeError, match=f"{words}.*{line_of(function, 2)}"):
        gg.export(function, (points(5),), dynamic_shapes=ROWS)


@pytest.mark.parametrize("rows", [Dim("rows", max=9), Dim.AUTO])
def test_a_branch_that_the_sizes_allow_is_tested_at_each_call(rows):
    program = gg.export(branches_on_size, (points(5),), dynamic_shapes=({0: rows},)).module()
    assert program(torch.ones(9, 2).double()).sum() == 36
    with pytest.raises((AssertionError, RuntimeError)):
        program(points(10))


def test_a_branch_for_one_row_is_not_passed_over_in_silence():
    def special(x):
        return x if x.shape[0] == 1 else -x

    program = gg.export(special, (points(5),), dynamic_shapes=ROWS).module()
    assert program(torch.ones(2, 2).double()).sum() == -4
    with pytest.raises(RuntimeError, match=line_of(special, 1)):
        program(points(1))


def test_a_function_with_python_state_fails_the_check():
    counter = itertools.count(1)
    with pytest.raises(gg.errors.DerivativeError, match="differs from that of the function"):
        gg.export(lambda x: x * next(counter), (points(3),))


def test_bad_arguments():
    with pytest.raises(TypeError, match="must be a tuple"):
        gg.export(torch.sin, points(3))
    with pytest.raises(TypeError, match="does not fit"):
        gg.export(reads_data, (points(3), 1))
    with pytest.raises(TypeError, match="returns a object"):
        gg.export(lambda x: object(), (points(3),))
