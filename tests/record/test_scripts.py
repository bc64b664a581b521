"""TorchScript as one noted call."""

import io

import pytest
import torch
from torch import Tensor, nn

import gradgrad as gg
from tests.compile.helpers import assert_trains_alike, points, slope

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def polynomial(x: Tensor, order: int, scale: float = 0.5, shift: Tensor | None = None):
    terms = [torch.ones_like(x)]
    for power in range(1, order):
        terms.append(terms[-1] * x / power)
    if shift is not None:
        terms[0] = terms[0] + shift
    return torch.stack(terms, dim=-1).sum(-1) * scale, x.size(0) // 2


class Folded(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(1, 4)

    def forward(self, x):
        y = self.inner(x).reshape(x.shape[0], 2, 2).tanh().sum(1)
        return y * 2 if self.training else y


def test_sizes_stay_free_through_functions_and_modules(built):
    function, module = torch.jit.script(polynomial), torch.jit.script(Folded().double())

    def loss(model, step):
        x = points(5 + step).requires_grad_()
        y, half = function(module(model(x)), 4, shift=x)
        return slope(y, x).square().sum() / half

    assert "7 of 8" in assert_trains_alike(loss, steps=8)
    assert len(built) == 1


def test_a_modules_attributes_are_read_on_each_call():
    module = torch.jit.script(Folded().double())

    def loss(model, step):
        return module.train(step % 2 == 0)(model(points())).square().mean()

    assert_trains_alike(loss, steps=6)


def talkative(x: Tensor):
    print("called")
    return x * 2


def test_a_script_with_an_effect_runs_as_it_is(capsys):
    script = torch.jit.script(talkative)
    report = assert_trains_alike(lambda model, step: script(model(points())).square().mean())
    assert "TorchScript code talkative" in report
    assert capsys.readouterr().out == "called\n" * 8


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_two_loaded_modules_of_one_name_keep_their_own_code():
    def loaded(function):
        torch.jit.save(torch.jit.trace(function, torch.ones(3)), file := io.BytesIO())
        return torch.jit.load(io.BytesIO(file.getvalue()))

    modules = loaded(lambda x: x.sin()), loaded(lambda x: x.cos())
    assert len({module._c._type().qualified_name() for module in modules}) == 1
    x = torch.randn(3, requires_grad=True)
    found = gg.compile(lambda x: [module(x) for module in modules])(x)
    torch.testing.assert_close(found, [x.sin(), x.cos()])
