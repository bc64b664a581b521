"""Optimizers inside a block, against PyTorch's own outside it."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._torch import optimizers


@pytest.fixture
def fused(monkeypatch):
    """The calls of the fused kernel."""
    calls = []

    def counting(kernel):
        return lambda *args, **kwargs: (calls.append(1), kernel(*args, **kwargs))

    monkeypatch.setattr(optimizers, "_KERNELS", [*map(counting, optimizers._KERNELS)])
    return calls


def weights(dtype=torch.float64):
    return [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in [(4, 4), (37,), ()]]


def outcome(block, make, change, dtype):
    """`change(optimizer, weights)` runs between new gradients and the fourth of six updates."""
    torch.manual_seed(0)
    ws, error = weights(dtype), None
    optimizer = make(ws)
    try:
        with block:
            for step in range(6):
                optimizer.zero_grad()
                for w in ws:
                    w.grad = torch.randn_like(w)
                if step == 3:
                    change(optimizer, ws)
                optimizer.step()
    except Exception as caught:
        error = f"{type(caught).__name__}: {caught}"
    return error, ws, [w.grad for w in ws], optimizer.state_dict()["state"]


def assert_as_pytorch(make=torch.optim.Adam, change=lambda *_: None, dtype=torch.float64):
    got, right = (outcome(block, make, change, dtype) for block in (gg.compiling(), nullcontext()))
    assert got[0] == right[0]
    tolerance = 50 * torch.finfo(dtype).eps
    torch.testing.assert_close(got[1:], right[1:], rtol=tolerance, atol=tolerance, equal_nan=True)


SERVED = [
    {},
    {"weight_decay": 0.3, "maximize": True},
    {"weight_decay": 0.3, "decoupled_weight_decay": True, "maximize": True},
    {"betas": (0.0, 0.9), "eps": 0, "foreach": False, "fused": False},
    {"betas": (0.3, 0.0), "eps": np.float64(0.1)},
]
LEFT_ALONE = [
    {"amsgrad": True},
    {"foreach": True},
    {"fused": True},
    {"capturable": True},
    {"lr": torch.tensor(0.1)},
    {"betas": (torch.tensor(0.5), torch.tensor(0.6))},
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("options", SERVED + LEFT_ALONE, ids=str)
def test_each_option_with_gradients_that_are_not_finite(options, dtype, fused):
    def spoil(_, ws):
        # The kernel takes a tensor's start in vectors, and its end one by one.
        odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 1e30])
        ws[1].grad[:5] = ws[1].grad[-5:] = odd

    assert_as_pytorch(lambda ws: torch.optim.Adam(ws, **{"lr": 0.1} | options), spoil, dtype)
    assert len(fused) == 6 * any(options is each for each in SERVED)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex128])
def test_other_dtypes_are_left_to_pytorch(dtype, fused):
    assert_as_pytorch(dtype=dtype)
    assert not fused


def sets(name, value):
    def change(optimizer, ws):
        optimizer.state[ws[0]][name] = value(optimizer.state, ws)

    return change


def transposed(x):
    x.data = x.data.T


CHANGES = {
    "wider moment": sets("exp_avg", lambda *_: torch.ones(4, 9).double()),
    "narrower moment": sets("exp_avg_sq", lambda *_: torch.ones(2, 2).double()),
    "moment of another shape": sets("exp_avg", lambda *_: torch.ones(16).double()),
    "moment of another dtype": sets("exp_avg", lambda *_: torch.ones(4, 4)),
    "sparse moment": sets("exp_avg", lambda _, ws: torch.ones_like(ws[0]).to_sparse()),
    "one tensor for both moments": sets("exp_avg", lambda state, ws: state[ws[0]]["exp_avg_sq"]),
    "shared counter": sets("step", lambda state, ws: state[ws[1]]["step"]),
    "integer counter": sets("step", lambda *_: torch.tensor(7)),
    "number for a counter": sets("step", lambda *_: 7),
    "negative counter": sets("step", lambda *_: torch.tensor(-1.0)),
    "counter reset": lambda optimizer, ws: optimizer.state[ws[0]]["step"].zero_(),
    "state cleared": lambda optimizer, ws: optimizer.state.clear(),
    "state loaded": lambda optimizer, _: optimizer.load_state_dict(
        copy.deepcopy(optimizer.state_dict())
    ),
    "weight transposed": lambda _, ws: transposed(ws[0]),
    "gradient transposed": lambda _, ws: transposed(ws[0].grad),
    "moment transposed": lambda optimizer, ws: transposed(optimizer.state[ws[0]]["exp_avg"]),
    "weight shortened": lambda _, ws: setattr(ws[1], "data", ws[1].data[:5]),
    "weight moved": lambda _, ws: setattr(ws[1], "data", ws[1].data + 1),
    "weight cast": lambda _, ws: setattr(ws[1], "data", ws[1].data.float()),
    "weights overlap": lambda _, ws: setattr(ws[0], "data", ws[1].data[3:19].view(4, 4)),
    "weight listed twice": lambda optimizer, ws: optimizer.param_groups[0]["params"].append(ws[0]),
    "gradient is the weight": lambda _, ws: setattr(ws[1], "grad", ws[1].data),
    "gradient expanded": lambda _, ws: setattr(ws[1], "grad", ws[2].grad.expand(37)),
    "gradient negated lazily": lambda _, ws: setattr(ws[1], "grad", ws[1].grad._neg_view()),
    "gradient missing": lambda _, ws: setattr(ws[1], "grad", None),
    "beta of one": lambda optimizer, _: optimizer.param_groups[0].update(betas=(1.0, 0.9)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_updates(change, fused):
    assert_as_pytorch(lambda ws: torch.optim.AdamW(ws, 0.1, weight_decay=0.5), CHANGES[change])
    assert len(fused) >= 3


def test_weights_that_are_parts_of_one_vector_are_fused(fused):
    def make(ws):
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(ws).detach(), ws)
        return torch.optim.Adam(ws)

    assert_as_pytorch(make)
    assert len(fused) == 6


def test_an_update_makes_an_older_graph_stale(fused):
    w = weights()[0]
    old, w.grad = w.square().sum(), torch.ones_like(w)
    with gg.compiling():
        torch.optim.Adam([w]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        old.backward()
    assert fused


class Halving(torch.optim.Adam):
    def step(self, closure=None):
        loss = super().step(closure)
        for w in self.param_groups[0]["params"]:
            w.data.mul_(0.5)
        return loss


@pytest.mark.filterwarnings("error:.*lr_scheduler")
@pytest.mark.parametrize("habit", ["closure", "hook", "scaler", "subclass"])
def test_the_habits_around_an_update(habit):
    def train(block):
        torch.manual_seed(0)
        ws, seen = weights(torch.float32), []
        optimizer = (Halving if habit == "subclass" else torch.optim.Adam)(ws, 0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        scaler = torch.amp.GradScaler("cpu", enabled=habit == "scaler")
        if habit == "hook":
            optimizer.register_step_pre_hook(lambda *_: seen.append(ws[1].data.mul_(0.9).clone()))
            optimizer.register_step_post_hook(lambda *_: seen.append(ws[1].sum().detach()))

        def closure():
            optimizer.zero_grad()
            loss = sum(w.sin().sum() for w in ws)
            scaler.scale(loss).backward()
            return loss

        with block:
            for step in range(6):
                if habit == "scaler":
                    closure()
                    ws[2].grad.mul_(torch.inf if step == 4 else 1)
                    scaler.step(optimizer)
                    scaler.update()
                else:
                    seen.append(optimizer.step(closure).item())
                scheduler.step()
        return ws, seen, scaler.get_scale()

    torch.testing.assert_close(train(gg.compiling()), train(nullcontext()), rtol=1e-5, atol=1e-5)


def test_a_profiler_sees_the_labels():
    optimizer = torch.optim.Adam(weights())
    with gg.compiling(), torch.profiler.profile() as profile:
        optimizer.step()
        optimizer.zero_grad()
    names = {event.name for event in profile.events()}
    assert {"Optimizer.step#Adam.step", "Optimizer.zero_grad#Adam.zero_grad"} <= names
