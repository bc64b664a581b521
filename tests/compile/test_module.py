"""A compiled module acts as the original."""

import io
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.compile.helpers import assert_as_eager, points, slope, strictly
from tests.oracles import assert_gradient_is_slope


class Energy(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(2, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1))
        self.double()

    def score_matching(self, x):
        x = x.detach().requires_grad_()
        score = slope(self(x), x)
        return (slope(score[:, 0], x)[:, 0] + score[:, 0] ** 2 / 2).mean()


def test_it_has_the_class_and_the_protocols():
    compiled = strictly(model := Energy())
    assert isinstance(compiled, Energy)
    assert (len(compiled), compiled[1], list(compiled)) == (4, model[1], list(model))


def test_its_other_methods_are_compiled_and_right():
    compiled, x = strictly(Energy()), points()
    assert "ProgramNode" in compiled.score_matching(x).grad_fn.name()
    assert_gradient_is_slope(lambda: compiled.score_matching(x), compiled.parameters())


def test_a_clone_made_from_its_dict_uses_its_own_weights():
    compiled, x = strictly(nn.Linear(2, 1, bias=False).double()), points()
    compiled(x)
    clone = compiled.__new__(type(compiled))
    clone.__dict__ = {
        **vars(compiled),
        "_parameters": {"weight": 2 * compiled.weight, "bias": None},
    }
    assert_as_eager(clone, lambda x: 2 * compiled(x), x, parameters=compiled.parameters())


def test_a_lazy_module_stays_compiled():
    compiled = strictly(nn.LazyLinear(1, dtype=torch.float64))
    compiled(points())
    assert "ProgramNode" in compiled(points()).grad_fn.name()


@pytest.mark.parametrize("number", [1, 2])
def test_each_released_format_still_loads(number):
    path = Path(__file__).parent / "stored" / f"format_{number}.pt"
    stored = torch.load(path, weights_only=False)
    plain, x = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)), torch.randn(4, 2)
    plain.load_state_dict(stored["state"])
    torch.testing.assert_close(stored["module"].state_dict(), stored["state"])
    torch.testing.assert_close((stored["module"](x), stored["method"](x)), (plain(x),) * 2)
    torch.testing.assert_close(stored["function"](x), nn.functional.softplus(x))
    assert isinstance(stored["module"], nn.Sequential)
    assert "is compiled" in stored["module"].explain(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_takes_it_alone_and_as_a_child():
    def squashed(x):
        return torch.tanh(x)

    class Potential(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = strictly(nn.Sequential(nn.Linear(2, 3), nn.SiLU()).double())

        def forward(self, x):
            return squashed(self.layers(x)).sum()

        @torch.jit.export
        def doubled(self, x):
            return torch.mul(self.forward(x), 2)

    model, x, file = Potential(), points(), io.BytesIO()
    torch.jit.save(torch.jit.script(strictly(model)), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close((loaded(x), loaded.doubled(x)), (model(x), 2 * model(x)))
    assert "ProgramNode" in model.layers(x).grad_fn.name()
    torch.testing.assert_close(torch.jit.script(strictly(squashed))(x), x.tanh())
