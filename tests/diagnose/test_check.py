"""`check` as a guest: what it takes, what it leaves alone, and how its report reads."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradgrad as gg
from tests.diagnose.cases import assert_sound, curvature_loss, d, mlp, points, slope_loss


class Restless(nn.Module):
    """Changes its state in each way that a module can."""

    def __init__(self):
        super().__init__()
        self.net = mlp(nn.BatchNorm1d(6), nn.LayerNorm(6), nn.Dropout(0.2), nn.Tanh())
        self.register_buffer("average", torch.zeros(()))
        self.register_buffer("latest", torch.zeros(()))
        self.calls, self.history = 0, []

    def forward(self, x):
        with torch.no_grad():
            self.net[0].weight.clamp_(-0.5, 0.5)
        self.net[0].bias.data = self.net[0].bias.data * 0.5
        u = self.net(x + random.random() + np.random.rand())
        self.average.lerp_(u.detach().mean(), 0.1)
        self.latest = u.detach().mean()
        self.calls += 1
        self.history.append(u)
        return u


def state_of(model, x):
    tensors = [x, *model.parameters(), *model.buffers()]
    return {
        "values": [t.detach().clone() for t in tensors],
        "gradients": [None if t.grad is None else t.grad.clone() for t in tensors],
        "identities": [(id(t), t.data_ptr(), t._version, t.requires_grad) for t in tensors],
        "attributes": [model.calls, len(model.history), model.training],
        "torch": torch.get_rng_state(),
        "python": random.getstate()[1],
        "numpy": np.random.get_state()[1:3],
        "modes": [torch.is_grad_enabled(), torch.backends.mkldnn.enabled],
    }


@pytest.mark.parametrize("raises", [False, True])
def test_leaves_everything_as_it_was(raises, device):
    model, x = Restless().to(device), torch.randn(9, 2, device=device)
    model.net[0].weight.grad = torch.ones_like(model.net[0].weight)

    def loss(x):
        model.zero_grad(set_to_none=False)
        x.mul_(2).requires_grad_()
        model(x).sum().backward()
        value = d(d(model(x), x).square(), x).square().mean()
        model.eval()
        if raises:
            raise KeyError("mine")
        return value

    before = state_of(model, x)
    if raises:
        with pytest.raises(KeyError, match="mine"):
            gg.check(loss, x)
    else:
        kinds = {finding.kind for finding in gg.check(loss, x).findings}
        assert (
            "not_differentiable" if torch.__version__ >= "2.14" else "wrong_derivative"
        ) in kinds
    torch.testing.assert_close(state_of(model, x), before, rtol=0, atol=0)


def test_in_a_block_it_leaves_what_was_waiting_as_it_was():
    w = nn.Parameter(torch.ones(3))
    with gg.compiling():
        w.grad = torch.ones_like(w)
        assert gg.check(lambda: w.square().sum().backward()).ok
    assert w.grad.tolist() == [1, 1, 1]


def test_a_graph_from_before_still_gives_its_gradients():
    model, x = mlp(nn.LayerNorm(6), nn.Tanh()), points()
    twin = copy.deepcopy(model)
    pending = slope_loss(model)(x)
    gg.check(curvature_loss(model), x)
    pending.backward()
    slope_loss(twin)(x).backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)


def test_a_model_called_with_other_weights_keeps_its_own():
    model = mlp()
    own = list(model.parameters())
    others = {name: torch.randn_like(w, requires_grad=True) for name, w in model.named_parameters()}
    assert_sound(
        gg.check(slope_loss(lambda x: torch.func.functional_call(model, others, x)), points())
    )
    assert list(map(id, model.parameters())) == list(map(id, own))


def test_report_holds_no_tensor():
    model = mlp(nn.LayerNorm(6), nn.Tanh())
    report = gg.check(curvature_loss(model), points())
    weight = weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert weight() is None
    assert not report.ok


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_grad_mode_of_the_caller_is_of_no_account(mode):
    model, x = mlp(), points()
    with mode():
        report = gg.check(slope_loss(model), x)
    assert_sound(report)


@pytest.mark.parametrize(
    "wrap",
    [lambda v: (v, v.detach()), lambda v: {"error": 2 * v.detach(), "loss": v}, lambda v: v[None]],
)
def test_finds_the_loss_among_other_outputs(wrap):
    loss = slope_loss(mlp())
    assert_sound(gg.check(lambda fn, x: wrap(fn(x)), fn=loss, x=points()))


def test_module_as_the_loss():
    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleDict({"body": mlp(nn.LayerNorm(6), nn.Tanh())})

        def forward(self, x):
            return curvature_loss(self.parts["body"])(x)

    (finding,) = gg.check(Loss(), points()).findings
    assert finding.where.endswith(", in Loss.parts.body.1 (LayerNorm)")


def test_bad_input():
    model, x = mlp(), points()
    with pytest.raises(TypeError, match=r"not `gg.check\(loss\(x\)\)`"):
        gg.check(model(x).sum())
    with pytest.raises(TypeError, match="got float"):
        gg.check(lambda: model(x).sum().item())
    with pytest.raises(ValueError, match=r"shape \(9, 1\)"):
        gg.check(model, x)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        gg.check(lambda: model(x.T).sum())
    lazy = nn.LazyLinear(1)
    with pytest.raises(ValueError, match="Call the model once"):
        gg.check(lambda: lazy(x).sum())
    assert lazy(x).shape == (9, 1)


def test_says_what_it_could_not_compare():
    model = mlp()
    report = gg.check(lambda x: checkpoint(model, x, use_reentrant=True).sum(), points())
    assert report.ok
    assert "use_reentrant=False" in str(report)


def test_report_in_a_terminal_and_in_a_notebook():
    model = mlp()

    def loss(x, y):
        return (d(model(x), x)[:, :1] - y).square().mean() * (len(x) < 10)

    report = gg.check(loss, points(), torch.randn(9))
    assert not report
    assert str(report) == repr(report)
    headline, _, place, source, *rest = str(report).splitlines()
    assert headline == "gg.check: 1 finding"
    assert place == f"broadcast at {__file__}:{loss.__code__.co_firstlineno + 1}"
    assert source.startswith("  > return (d(model(x), x)")
    assert "      column.squeeze(1) - vector" in rest
    assert max(map(len, rest)) <= 88
    assert "len(x) &lt; 10" in report._repr_html_()
