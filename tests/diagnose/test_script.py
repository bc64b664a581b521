"""The check of a whole program, which runs once and is not edited."""

import copy
import math
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gradgrad as gg
from benchmarks.faults.__main__ import programs
from gradgrad._diagnose.script import check_script
from gradgrad._diagnose.watch.nearby import Nearby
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
from tests.diagnose.scripts import PRELUDE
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


def command(folder, source, *words):
    (folder / "train.py").write_text(source)
    line = [sys.executable, "-m", "gradgrad", "check", *words]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True, check=False)


def test_the_command(tmp_path):
    source = textwrap.dedent("""
        import sys
        assert "torch" not in sys.modules and sys.argv[1:] == ["--steps", "0"]
        import torch
        w = torch.nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([w], 0.1)
        sys.stdout = None
        while True:
            w.square().sum().backward()
            optimizer.step()
    """)
    done = command(tmp_path, source, "--steps", "6", "train.py", "--steps", "0")
    assert (done.returncode, done.stderr) == (1, "")
    assert "train.py:9" in done.stdout and done.stdout.count("stale_gradient at") == 1
    assert "and 6 steps" in done.stdout


ENDINGS = {
    "loss.backward()": (0, "gg.check: no findings"),
    "loss.backward(); raise SystemExit(7)": (7, "gg.check: no findings"),
    "loss.backward(); {}[0]": (1, "an error that is not about derivatives"),
    "assert (loss - 9).sqrt().isfinite()": (1, "non_finite at"),
    "loss.backward(); torch.empty(2**50)": (2, "memory ran out"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("ending", ENDINGS)
def test_exit_status_of_the_command(ending, tmp_path):
    source = f"{PRELUDE}loss = slope_loss(net)\n{ending}\n"
    done, (status, text) = command(tmp_path, source, "train.py"), ENDINGS[ending]
    assert done.returncode == status and text in done.stdout, done.stdout + done.stderr


def test_a_script_without_torch(tmp_path):
    done = command(tmp_path, "", "train.py")
    assert done.returncode == 2 and "nothing was examined" in done.stderr


@pytest.mark.parametrize("failing", ["_run_wide", "rates"])
def test_a_script_goes_on_when_the_float64_values_find_no_memory(failing, monkeypatch, capsys):
    monkeypatch.setattr(Nearby, failing, lambda *_: torch.empty(2**50))
    status, printed = outcome(training(third_order), capsys)
    assert status == 0 and printed.startswith("gg.check: memory ran out"), printed
    assert "was stopped after 4 backward passes" in printed


def test_no_operator_is_blamed_when_its_derivative_finds_no_memory(capsys):
    def loss(f, x):
        slope = d(f(x), x)
        slope.register_hook(lambda gradient: gradient.new_empty(2**50))
        return slope.square().mean()

    status, printed = outcome(training(loss), capsys)
    assert status == 2 and printed.startswith("gg.check: memory ran out"), printed


@pytest.mark.sweep
@pytest.mark.parametrize("name", programs())
def test_real_programs_are_passed(name):
    # Each gets a process of its own, since some libraries change PyTorch's defaults.
    line = [sys.executable, "-m", "benchmarks.faults", name, "--fault", "none", "--show"]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=False)
    if "ModuleNotFoundError" in done.stdout:
        pytest.skip("needs the `loops` extra")
    assert "Unchanged: 1 quiet." in done.stdout, done.stdout + done.stderr
