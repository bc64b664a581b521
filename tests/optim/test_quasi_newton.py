"""The closure of the quasi-Newton methods."""

from contextlib import nullcontext

import pytest
import torch

import gradgrad as gg
from tests.optim.cases import d, network
from tests.optim.fits import loss_of, rosenbrock, scalar, step

METHODS = gg.optim.LBFGS, gg.optim.Broyden
each_method = pytest.mark.parametrize("make", METHODS)
BLOCKS = {"eager": nullcontext, "compiling": lambda: gg.compiling()}


def equation(model, x):
    """u' = u with u(0) = 1."""
    x = x.clone().requires_grad_()
    u = model(x)
    return (d(u, x) - u).square().mean() + (model(0 * x[:1]) - 1).square().mean()


def points():
    return torch.linspace(0, 1, 32, dtype=torch.float64)[:, None]


def error(model):
    return (model(points()) - points().exp()).abs().max().item()


@each_method
@pytest.mark.parametrize("how", ["compile", *BLOCKS])
def test_a_script_that_logs_and_forgets_zero_grad(make, how):
    model, x, log = network(1, 8, 1), points(), []
    optimizer = make(model.parameters())
    loss_at = (gg.compile if how == "compile" else lambda f: f)(lambda x: equation(model, x))

    def closure():
        loss = loss_at(x)
        log.append(loss.item())
        loss.backward()
        return loss

    with BLOCKS.get(how, nullcontext)():
        for _ in range(8):
            last = optimizer.step(closure)
    assert error(model) < 1e-3
    assert last.item() in log


@each_method
def test_leaves_the_gradient_of_the_accepted_point(make):
    (x, y), residuals = rosenbrock()
    step(make([x, y], max_iter=3), residuals)
    assert y.grad.item() == pytest.approx(200 * (y - x * x).item())


@each_method
def test_a_loss_may_be_negative(make):
    x = scalar(2.0)

    def closure():
        loss = x.cos() - 5
        loss.backward()
        return loss.item()

    assert make([x]).step(closure).item() == pytest.approx(-6)


@each_method
def test_a_closure_that_omits_a_part_is_refused(make):
    parameters, residuals = rosenbrock()
    with pytest.raises(ValueError, match=r"Call loss.backward\(\)"):
        make(parameters).step(lambda: loss_of(residuals))
    with pytest.raises(TypeError, match="returned None"):
        make(parameters).step(lambda: loss_of(residuals).backward())
    assert [p.grad for p in parameters] == [None, None]


@pytest.mark.sweep
@each_method
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.filterwarnings("ignore")
def test_lightning_trains_and_resumes(make, block, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Solver(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.model = network(1, 8, 1)

        def training_step(self, x):
            loss = equation(self.model, x)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return make(self.parameters())

    def fit(epochs, resumed=None):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, enable_model_summary=False, **quiet
        )
        solver = Solver()
        with BLOCKS[block]():
            trainer.fit(solver, torch.utils.data.DataLoader(points(), 32), ckpt_path=resumed)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return trainer.optimizers[0].state_dict()["state"][0]["n_iter"], solver.model

    fit(4)
    iterations, model = fit(8, tmp_path / "4.ckpt")
    assert iterations == 160
    assert error(model) < 1e-3
