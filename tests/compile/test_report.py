import copy
import re
import time

import pytest
import torch

import gradgrad as gg
from gradgrad._record import recorder
from tests.compile.helpers import network, penalty, points, slope


def test_it_says_what_compiling_cost_and_bought(built):
    model = network()
    with gg.compiling() as run:
        for _ in range(5):
            penalty(model, points()).backward()
    figure = r"[\d.]+ m?s"
    bought = f"Compiling took {figure}. A step takes {figure}, from about {figure}, so that is"
    assert re.search(f"{bought} (repaid after [\\d,]+ steps|never repaid)", run.explain())


def test_a_simulation_counts_its_evaluations(built):
    model, x = network().requires_grad_(False), points().numpy()
    with gg.compiling() as run:
        for _ in range(6):
            energy = model(at := torch.tensor(x, requires_grad=True)).sin().square().sum()
            x -= 0.1 * torch.autograd.grad(energy, at)[0].numpy()
            assert energy.detach().numpy() > 0
    assert run.explain().startswith("gradgrad ran 4 of 6 evaluations compiled (67%).")


def test_no_sweep_cuts_an_evaluation_of_a_long_simulation(built, monkeypatch):
    monkeypatch.setattr(recorder, "_CALLS_BETWEEN_SWEEPS", 50)
    model, x = network().requires_grad_(False), points()
    with gg.compiling():
        for _ in range(150):
            energy = model(at := x.clone().requires_grad_()).sin().square().sum()
            step = 0.01 * torch.autograd.grad(energy, at)[0].tanh().tanh().sin()
            x = x - torch.from_numpy(step.numpy())
            del energy, step
    assert len(built) == 1


def test_the_costliest_obstacle_comes_first_and_its_consequences_are_left_out():
    model = network()
    with gg.compiling() as run:
        for step in range(4):
            y = model(x := points().requires_grad_())
            if step:
                y.retain_grad()
            else:
                y.grad_fn.name()
                time.sleep(0.5)
            slope(y.sin(), x).sum().backward()
    first, second = (line for line in run.explain().splitlines() if line.startswith("- "))
    assert "once, it reads .grad_fn" in first and "3 times, it watches" in second


def test_setting_a_model_up_is_no_obstacle():
    with gg.compiling() as run:
        model = copy.deepcopy(network())
        model[0].weight = torch.nn.Parameter(torch.nn.init.orthogonal_(model[0].weight * 2))
        for _ in range(4):
            penalty(model, points()).backward()
    assert "obstacle" not in run.explain()


@pytest.mark.parametrize("sound_steps", [0, 3], ids=["replayed", "compiled"])
def test_a_stale_derivative_is_named_by_its_own_line(sound_steps, built):
    model, x = network(), points().requires_grad_()
    with gg.compiling(), pytest.raises(gg.errors.StaleGraphError) as caught:
        for step in range(sound_steps + 1):
            (rate,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            if step == sound_steps:
                torch.nn.init.ones_(model[0].weight)
            rate.sum().backward()
    assert f"built by autograd at {__file__}:{caught.tb.tb_lineno - 3}" in str(caught.value)
