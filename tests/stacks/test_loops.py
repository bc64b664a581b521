"""Other people's training loops, against the same training in plain PyTorch."""

import copy
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import gradgrad as gg
from tests.stacks.ranks import network, plain_laplacian

FORMS = {
    "higher_order": lambda: gg.higher_order()(plain_laplacian),
    "operator": lambda: lambda model, x: gg.laplacian(model)(x).square().mean(),
    "compiled": lambda: gg.compile(plain_laplacian, strict=True),
    "compiled_operator": lambda: gg.compile(FORMS["operator"](), strict=True),
}


@pytest.fixture(params=FORMS)
def loss(request):
    return FORMS[request.param]()


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=1e-6, atol=1e-8)


def test_lbfgs_closures(loss, device):
    model, x = network().to(device, torch.float64), torch.randn(20, 2).to(device, torch.float64)
    plain = copy.deepcopy(model)

    def minimise(model, loss):
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            value = loss(model, x)
            value.backward()
            return value

        return [optimizer.step(closure).item() for _ in range(2)]

    before, after = minimise(model, loss)
    assert after < before / 2
    assert [before, after] == pytest.approx(minimise(plain, plain_laplacian))
    assert_same_weights(model, plain)


@pytest.mark.parametrize("all_losses_first", [False, True])
def test_gradients_accumulate_over_uneven_parts(loss, all_losses_first, device):
    model, x = network().to(device, torch.float64), torch.randn(20, 2).to(device, torch.float64)
    weights = [layer.weight for layer in model[::2]]
    right = torch.autograd.grad(plain_laplacian(model, x), weights)
    values = (loss(model, part) * len(part) / len(x) for part in x.split([9, 9, 2]))
    for value in list(values) if all_losses_first else values:
        value.backward()
    torch.testing.assert_close([weight.grad for weight in weights], right)


@pytest.mark.filterwarnings("ignore:::lightning", "error:gg.compile")
def test_lightning_trains_and_validates(loss, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network().double()

        def training_step(self, x):
            self.log("train", value := loss(self.model, x))
            return value

        def validation_step(self, x):
            assert torch.is_inference_mode_enabled() or not torch.is_grad_enabled()
            self.log("valid", validation(self.model, x), batch_size=len(x))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    # A bare `higher_order()` leaves grad mode alone, so it cannot differentiate in validation.
    bare = getattr(loss, "__wrapped__", None) is plain_laplacian and not hasattr(loss, "explain")
    validation = FORMS["operator"]() if bare else loss
    task, x = Task(), torch.randn(16, 2, dtype=torch.float64)
    plain = copy.deepcopy(task.model)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        default_root_dir=tmp_path,
        **quiet,
    )
    trainer.fit(task, DataLoader(x, 4), DataLoader(x, 6))
    (metrics,) = trainer.validate(task, DataLoader(x, 6), verbose=False)

    optimizer = torch.optim.SGD(plain.parameters(), 0.5)
    for part in x.split(8) * 2:
        optimizer.zero_grad()
        plain_laplacian(plain, part).backward()
        optimizer.step()
    assert_same_weights(task.model, plain)
    assert metrics["valid"] == pytest.approx(plain_laplacian(plain, x).item(), rel=1e-5)


def deepxde_outcomes():
    """Runs in a process of its own: importing DeepXDE changes PyTorch's defaults."""
    import deepxde as dde
    import numpy as np

    dde.config.set_default_float("float64")

    def problem(activation):
        dde.config.set_random_seed(0)
        interval = dde.geometry.Interval(1, 2)  # At 0, a layer norm without biases is singular.
        walls = dde.icbc.DirichletBC(interval, lambda x: 0, lambda x, on_boundary: on_boundary)

        def pde(x, y):
            return dde.grad.hessian(y, x) + np.pi**2 * torch.sin(np.pi * x)

        data = dde.data.PDE(interval, pde, walls, num_domain=16, num_boundary=2)
        model = dde.Model(data, dde.nn.FNN([1, 8, 8, 1], activation, "Glorot normal"))
        model.compile("sgd", lr=1e-3, verbose=0)
        return model

    def weights(model):
        return nn.utils.parameters_to_vector(model.net.parameters()).detach()

    def train(model, iterations):
        model.train(iterations=iterations, verbose=0)
        return weights(model)

    plain = train(problem("tanh"), 10)
    with gg.higher_order():
        same = train(problem("tanh"), 10)

    # With a layer norm, PyTorch's own third derivatives are wrong. A step of SGD shows the slope.
    def normed(x):
        return nn.functional.layer_norm(x, x.shape[-1:]).tanh()

    model, probe = problem(normed), problem(normed)
    start = weights(model)
    direction = torch.randn_like(start)
    with gg.higher_order():
        slope = (start - train(model, 1)) @ direction / 1e-3

    def loss_at(offset):
        nn.utils.vector_to_parameters(start + offset * direction, probe.net.parameters())
        inputs, targets, _ = probe.data.train_next_batch()
        return probe.outputs_losses_train(inputs, targets, None)[1].sum().item()

    difference = (loss_at(1e-7) - loss_at(-1e-7)) / 2e-7
    return {"plain": plain.tolist(), "same": same.tolist(), "slopes": [slope.item(), difference]}


@pytest.mark.skipif(not find_spec("deepxde"), reason="needs DeepXDE")
def test_an_unchanged_deepxde_problem():
    script = f"import json, {__name__} as t; print(json.dumps(t.deepxde_outcomes()))"
    printed = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"DDE_BACKEND": "pytorch"},
    )
    outcomes = json.loads(printed.splitlines()[-1])
    assert outcomes["same"] == pytest.approx(outcomes["plain"])
    slope, difference = outcomes["slopes"]
    assert slope == pytest.approx(difference, rel=1e-5)
