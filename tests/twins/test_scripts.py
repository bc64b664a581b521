import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._diagnose.differences import Curve, judge
from gradgrad.errors import DerivativeError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

FREEZERS = {
    "script": lambda model, x: torch.jit.script(model),
    "trace": lambda model, x: torch.jit.trace(model, x, check_trace=False),
}


def frozen(how, layer):
    x = torch.randn(5, 2, dtype=torch.float64, requires_grad=True)
    model = nn.Sequential(nn.Linear(2, 4), layer, nn.Tanh()).double().train(layer.training)
    return model, FREEZERS[how](model, x), x


@pytest.mark.parametrize("how", FREEZERS)
@pytest.mark.parametrize("layer", [nn.LayerNorm(4), nn.BatchNorm1d(4)], ids=["layer", "batch"])
def test_a_script_that_hides_a_faulty_operator_is_refused_past_the_first_order(how, layer):
    model, script, x = frozen(how, layer)
    with gg.higher_order():
        torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (script, model)))
        with pytest.raises(DerivativeError, match=r"scripts.py.*TorchScript code Sequential.*norm"):
            torch.autograd.grad(script(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("how", FREEZERS)
@pytest.mark.parametrize("layer", [nn.SiLU(), nn.BatchNorm1d(4).eval()], ids=["silu", "eval"])
def test_other_scripts_are_right(how, layer):
    _, script, x = frozen(how, layer)
    with gg.higher_order():
        verdicts = judge(Curve(lambda x: [script(x)], [x]), ["R", "RR", "RRR"])
        assert [verdict.status for verdict in verdicts] == ["right"] * 3
