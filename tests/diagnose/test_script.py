"""The check of a whole program, which runs once and is not edited."""

import copy
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._diagnose.script import check_script
from tests.diagnose.cases import (
    Apply,
    SineInNumpy,
    SineOnce,
    SineWithWrongSlope,
    curvature_loss,
    d,
    mlp,
    points,
    slope_loss,
)
from tests.diagnose.test_check_sound import sound_losses

ROOT = Path(__file__).parents[2]
RATE = nn.Parameter(torch.zeros(()))


def training(loss, *middle, steps=None, length=10_000):
    def program():
        net = mlp(*middle)
        optimizer = torch.optim.Adam(net.parameters())
        for step in range(length):
            optimizer.zero_grad()
            value = loss(net, points())
            value = value[0] if isinstance(value, tuple) else value
            value.backward()
            optimizer.step()
            if steps is not None:
                steps.append((step, math.sqrt(abs(value)), float(net[-1].bias)))

    return program


def outcome(program, capsys):
    status = check_script(program)
    return status, " ".join(capsys.readouterr().out.split())


QUICK_IDIOMS = ("operators", "fgsm", "straight_through", "data_attribute", "func_hessian")


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in QUICK_IDIOMS else pytest.mark.sweep) for n in sound_losses()],
)
def test_a_sound_program_runs_once_for_a_few_steps(name, capsys):
    steps = []
    status, printed = outcome(training(sound_losses()[name], steps=steps, length=12), capsys)
    assert status == 0 and "agrees with float64" in printed, printed
    assert "could not confirm" not in printed
    assert [step for step, *_ in steps] == list(range(len(steps)))
    # Only the wait for a derivative makes it go on.
    assert len(steps) == 12 if "no loss with a derivative" in printed else 0 < len(steps) < 10


def without_graph(f, x):
    (slope,) = torch.autograd.grad(f(x).sum(), x)
    return f(x).mean() + slope.square().mean()


def by_math(f, x):
    scale = math.exp(RATE)
    return (scale * f(x)).mean()


def by_numpy(f, x):
    u = f(x).detach().numpy()
    return (f(x) + torch.from_numpy(np.tanh(u))).square().mean()


def third_order(f, x):
    return curvature_loss(f)(x)


FAULTS = {
    "layer norm": ("wrong_derivative", "(LayerNorm)", third_order, nn.LayerNorm(6), nn.Tanh()),
    "Function": (
        "wrong_derivative",
        "WrongSlope",
        lambda f, x: f(x).sum(),
        Apply(SineWithWrongSlope),
    ),
    "last Function": (
        "wrong_derivative",
        "WrongSlope",
        lambda f, x: d(SineWithWrongSlope.apply(f(x)), x).sum(),
    ),
    "once": ("not_differentiable", "SineOnce", lambda f, x: slope_loss(f)(x), Apply(SineOnce)),
    "relu": (
        "vanishing_derivative",
        "piecewise",
        lambda f, x: (gg.laplacian(f)(x) - f(x)).sum(),
        nn.ReLU(),
    ),
    "batch norm": (
        "rows_coupled",
        "BatchNorm",
        lambda f, x: slope_loss(f)(x),
        nn.BatchNorm1d(6),
        nn.Tanh(),
    ),
    "no graph": ("inert_term", "> (slope,) =", without_graph),
    "math": ("not_differentiable", "> scale = math.exp", by_math),
    "numpy": ("not_differentiable", "> u = f(x)", by_numpy),
    "copy": ("inert_term", "deepcopy", lambda f, x: (f(x) + copy.deepcopy(f)(x)).square().mean()),
    "root": ("non_finite", "`sqrt`", lambda f, x: (f(x) * 0).sqrt().mean()),
    "column": ("broadcast", "(9, 9)", lambda f, x: (f(x) - x[:, 0]).square().mean()),
    "slice": ("vanishing_derivative", "slice", lambda f, x: d(f(x), x[:, 0]).sum()),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_printed_with_its_line(name, capsys):
    kind, detail, *program = FAULTS[name]
    status, printed = outcome(training(*program), capsys)
    assert status == 1 and printed.startswith(f"gg.check: 1 finding {kind} at {ROOT}/tests"), (
        printed
    )
    assert detail in printed


def test_a_function_that_computes_out_of_sight_is_not_blamed(capsys):
    assert outcome(training(lambda f, x: f(x).sum(), Apply(SineInNumpy), length=4), capsys)[0] == 0


def test_a_pass_that_comes_late_is_waited_for(capsys):
    def program():
        critic, generator = mlp(), mlp(Apply(SineWithWrongSlope), outputs=2)
        optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in (critic, generator)]
        while True:
            for _ in range(8):
                critic.zero_grad()
                critic(generator(points()).detach()).mean().backward()
                optimizers[0].step()
            generator.zero_grad()
            critic(generator(points())).mean().backward()
            optimizers[1].step()

    status, printed = outcome(program, capsys)
    assert status == 1 and "SineWithWrongSlope" in printed


def test_plain_tensors_stepped_by_hand(capsys):
    def program():
        w = torch.randn(2, 1, dtype=torch.float64, requires_grad=True)
        for _ in range(5):
            (torch.randn(5, 2).double() @ w).sin().sum().backward()
            w.data -= 0.1 * w.grad
            w.grad.zero_()

    status, printed = outcome(program, capsys)
    assert status == 0 and "2 weights in `w` agrees" in printed


def test_weights_that_share_one_flat_vector(capsys):
    def program():
        net = mlp()
        for _ in range(5):
            slope_loss(net)(points()).backward()
            flat = nn.utils.parameters_to_vector(net.parameters()).detach()
            nn.utils.vector_to_parameters(0.9 * flat, net.parameters())

    status, printed = outcome(program, capsys)
    assert status == 0 and "agrees" in printed, printed


def test_a_tensor_subclass_with_a_constructor(capsys):
    class Labelled(torch.Tensor):
        def __new__(cls, x):
            return super().__new__(cls, x)

    status, printed = outcome(training(lambda f, x: slope_loss(f)(Labelled(x))), capsys)
    assert status == 0 and "agrees" in printed, printed


def test_a_program_that_trains_nothing_or_fails_for_its_own_reasons(capsys):
    status, printed = outcome(lambda: mlp()(points()), capsys)
    assert status == 2 and "without a backward pass" in printed
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        check_script(lambda: mlp()(points().T))
    assert not torch.overrides.has_torch_function((torch.ones(1),))


# Each gets a process of its own, since some libraries change PyTorch's defaults.
RUNNER = """
import runpy, sys
from gradgrad._diagnose.script import check_script
sys.argv = sys.argv[1:]
def run():
    scope = runpy.run_path(sys.argv[0], run_name="__main__")
    if "make" in scope:
        scope["make"]()[0](50)
sys.exit(check_script(run))
"""
# The first starts processes of its own, and the second downloads a model.
NOT_IN_ONE_PROCESS = ("data_parallel", "adversarial_distilbert")
PROGRAMS = [
    path
    for folder in (ROOT / "examples", ROOT.parent / "shared" / "loops")
    for path in sorted(folder.glob("*.py"))
    if path.stem not in (*NOT_IN_ONE_PROCESS, "measure")
]


@pytest.mark.sweep
@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_real_programs_are_passed(path, tmp_path):
    command = [sys.executable, "-c", RUNNER, str(path)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    if "ModuleNotFoundError" in done.stderr and path.parent.name != "examples":
        pytest.skip(done.stderr.splitlines()[-1])
    assert done.returncode == 0 and "gg.check: no findings" in done.stdout, (
        done.stdout + done.stderr
    )
