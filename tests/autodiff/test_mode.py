"""`higher_order()` and `register`, around and inside PyTorch's own machinery."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import gradgrad as gg
from gradgrad._autodiff import registry
from gradgrad._autodiff.mode import is_active
from gradgrad._diagnose.derivatives import curve_through
from gradgrad._diagnose.differences import every_mix, judge


def test_blocks_nest_and_end_with_an_error():
    apply = vars(torch.autograd.Function)["apply"]
    with pytest.raises(ZeroDivisionError), gg.higher_order():
        with gg.higher_order():
            assert is_active()
        assert is_active()
        raise ZeroDivisionError
    assert not is_active()
    assert vars(torch.autograd.Function)["apply"] is apply


def test_a_decorated_function_may_call_itself():
    @gg.higher_order()
    def depths(n):
        return [is_active(), *depths(n - 1), is_active()] if n else []

    assert depths(2) == [True] * 4
    assert not is_active()


def test_a_block_holds_for_its_own_thread():
    with gg.higher_order(), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(is_active).result()


class Normalised(nn.Module):
    def forward(self, weight):
        return F.layer_norm(weight, weight.shape[1:])


LAYERS = {
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(4, 3)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 3)).eval(),
    "a norm of the weight": lambda: parametrize.register_parametrization(
        nn.Linear(4, 3), "weight", Normalised()
    ),
    "LayerNorm": lambda: nn.LayerNorm(4),
    "GRU": lambda: nn.GRU(4, 2),
    "Transformer": lambda: nn.TransformerEncoderLayer(4, 2, 4, 0.0, "gelu"),
}


@pytest.mark.parametrize("func", [False, True], ids=["autograd", "torch.func"])
@pytest.mark.parametrize("name", LAYERS)
def test_twins_hold_by_either_interface(name, func, device):
    layer, x = LAYERS[name]().to(device), torch.randn(2, 2, 4, device=device)
    mixes = [*every_mix(2), "RRR"]
    with gg.higher_order():
        verdicts = judge(curve_through(layer, (x,)), mixes, func=func)
        assert [verdict.error or verdict.status for verdict in verdicts] == ["right"] * len(mixes)


@pytest.fixture
def own_registry():
    tables = registry.TWINS, registry.ALWAYS, registry.FORWARD_ONLY, registry.BY_ATEN_NAME
    before = [table.copy() for table in tables]
    yield
    for table, contents in zip(tables, before, strict=True):
        table.clear()
        table.update(contents)


def test_a_twin_serves_every_spelling_and_may_call_the_original(own_registry):
    gg.register(torch.round, lambda x: x + (torch.round(x) - x).detach())
    x = torch.tensor(1.3, requires_grad=True)
    for rounded in (torch.round, torch.Tensor.round, torch.ops.aten.round.default):
        assert gg.value_and_grad(rounded)(x) == (1, 1)
        assert torch.autograd.grad(rounded(x), x) == (0,)


@pytest.mark.parametrize(
    ("op", "replacement", "match"),
    [(lambda x: x, torch.sin, "never sees its calls"), (torch.sin, 3, "must be callable")],
)
def test_what_cannot_be_registered(op, replacement, match):
    with pytest.raises(TypeError, match=match):
        gg.register(op, replacement)
