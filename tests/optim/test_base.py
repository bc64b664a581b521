"""What holds of every optimizer."""

import copy
import inspect
import io
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import gradgrad as gg
from tests.optim.cases import network, vector
from tests.optim.fits import OPTIMIZERS, loss_of, rosenbrock, scalar, solve, step

pytestmark = pytest.mark.parametrize("make", OPTIMIZERS)

HERE = r"(fits|test_base).py:\d+: "


def curve_fit(dtype=torch.float64):
    model, x = network(1, 6, 1).to(dtype), torch.linspace(-1, 1, 30, dtype=dtype)[:, None]
    return model, x, lambda: [model(x) - (3 * x).sin()]


@pytest.mark.parametrize("scale", [1, 1e-12, 1e12])
def test_finds_the_minimum_at_any_scale_of_loss(make, scale):
    parameters, residuals = rosenbrock()
    optimizer, factor = make(parameters), torch.tensor(scale, dtype=torch.float64)
    solve(optimizer, lambda: [factor * r for r in residuals()])
    assert vector(parameters).tolist() == pytest.approx([1, 1], abs=1e-10)
    assert optimizer.stall.kind in ("converged", "precision")
    assert make.__name__ in optimizer.stall.message


def test_a_step_is_bounded_and_returns_the_loss_where_it_ends(make):
    parameters, residuals = rosenbrock()
    optimizer, before = make(parameters, max_iter=2), loss_of(residuals).item()
    with torch.no_grad():
        loss = step(optimizer, residuals)
    assert loss.item() == pytest.approx(loss_of(residuals).item(), rel=1e-14)
    assert loss < before
    assert optimizer.state[parameters[0]]["n_iter"] == 2
    assert optimizer.stall is None


def test_a_stall_ends_when_the_problem_changes(make):
    x, target = scalar(0.0), torch.tensor([1.0, 3.0], dtype=torch.float64)
    optimizer = make([x])
    for mean in (2, 12):
        solve(optimizer, lambda: [x - target])
        assert x.item() == pytest.approx(mean, abs=1e-7)
        assert optimizer.stall.kind in ("converged", "precision")
        target.add_(10)


def test_backs_away_from_nan(make):
    """The tangent at the start meets zero at x = -65, where the logarithm is NaN."""
    x = scalar(9.0)
    solve(make([x]), lambda: [x.log() + 6])
    assert x.log().item() == pytest.approx(-6)


def test_a_wall_of_nan_is_named(make):
    x = scalar(1.0)
    optimizer = make([x])
    step(optimizer, lambda: [x + torch.where(x < 1, torch.nan, 0)])
    assert (optimizer.stall.kind, x.item()) == ("non-finite", 1)


def test_a_gradient_that_does_not_match_the_loss_is_named(make):
    x = scalar(1.0)
    optimizer = make([x])
    step(optimizer, lambda: [(x.detach() - 1).abs() + 1 + (x - x.detach())])
    assert (optimizer.stall.kind, x.item()) == ("no-descent", 1)


@pytest.mark.parametrize(
    ("residual", "message"),
    [
        (lambda x: x / 0, "the loss is inf"),
        (lambda x: (x - 1).sqrt() + 1, "is not finite"),
        (lambda x: x + torch.rand(3), "at the same weights"),
        (lambda x: nn.functional.dropout(x.expand(1000)), r"model.eval\(\)"),
    ],
)
def test_a_bad_start_is_refused_and_changes_nothing(make, residual, message):
    x = scalar(1.0)
    x.grad = torch.tensor(7.0, dtype=torch.float64)
    with pytest.raises(ValueError, match=f"{HERE}.*{message}"):
        step(make([x]), lambda: [residual(x)])
    assert (x.item(), x.grad.item()) == (1, 7)


def test_noise_that_starts_later_is_refused(make):
    parameters, residuals = rosenbrock()
    optimizer = make(parameters, max_iter=1)
    step(optimizer, residuals)
    with pytest.raises(ValueError, match="at the same weights"):
        step(optimizer, lambda: [r + torch.rand(()) for r in residuals()])


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_an_error_leaves_the_last_accepted_weights(make, error):
    parameters, residuals = rosenbrock()
    optimizer, path = make(parameters, max_iter=1), []
    for _ in range(8):
        step(optimizer, residuals)
        path.append(vector(parameters))

    parameters, residuals = rosenbrock()
    optimizer = make(parameters, max_iter=3)

    def failing():
        if optimizer.state[parameters[0]]["n_iter"] == 3:
            raise error
        return residuals()

    with pytest.raises(error):
        step(optimizer, failing)
    # GaussNewton makes all its iterations on a recording, and only then calls the function again.
    torch.testing.assert_close(vector(parameters), path[2 if make is gg.optim.GaussNewton else 1])
    solve(optimizer, residuals)
    assert vector(parameters).tolist() == pytest.approx([1, 1])


def test_frozen_unused_and_grouped_parameters(make):
    frozen, unused, first, second, late = (scalar(5.0) for _ in range(5))
    frozen.requires_grad_(False)
    optimizer = make([{"params": [frozen, first, unused]}, {"params": [second], "name": "physics"}])

    def residuals():
        return [frozen - 1, first - frozen, second - 2 * first, late - 3]

    solve(optimizer, residuals)
    assert [frozen.item(), unused.item(), late.item()] == [5, 5, 5]
    assert second.item() == pytest.approx(10)
    assert unused.grad is None
    frozen.requires_grad_()
    optimizer.add_param_group({"params": [late]})
    solve(optimizer, residuals)
    assert vector([frozen, unused, first, second, late]).tolist() == pytest.approx([1, 5, 1, 2, 3])


def test_float32_is_mentioned_once_and_float64_never(make):
    for dtype, expected in ((torch.float32, 1), (torch.float64, 0)):
        parameters, residuals = rosenbrock(dtype)
        optimizer = make(parameters)
        with warnings.catch_warnings(record=True, action="always") as caught:
            for _ in range(8):
                step(optimizer, lambda residuals=residuals: [*residuals(), torch.tensor(1e-5)])
        assert sum("model.double()" in str(warning.message) for warning in caught) == expected
        assert vector(parameters).tolist() == pytest.approx([1, 1], abs=1e-3)


def test_the_model_may_turn_float64_between_steps(make):
    model, x, _ = curve_fit(torch.float32)
    optimizer = make(model.parameters(), max_iter=3)
    first = step(optimizer, lambda: [model(x) - (3 * x).sin()])
    model.double()
    second = step(optimizer, lambda: [model(x.double()) - (3 * x.double()).sin()])
    assert second.dtype is torch.float64
    assert second < first


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_resumes_to_the_same_bits(make, dtype):
    model, _, residuals = curve_fit(dtype)
    optimizer, file = make(model.parameters(), max_iter=3), io.BytesIO()
    step(optimizer, residuals)
    snapshot = copy.deepcopy(model.state_dict()), optimizer.state_dict()
    step(optimizer, residuals)
    expected = vector(model.parameters())
    torch.save(snapshot, file)
    file.seek(0)
    weights, state = torch.load(file, weights_only=True)
    model, _, residuals = curve_fit(dtype)
    model.load_state_dict(weights)
    optimizer = make(model.parameters())
    optimizer.load_state_dict(state)
    step(optimizer, residuals)
    assert torch.equal(vector(model.parameters()), expected)


def test_clearing_the_state_starts_afresh(make):
    parameters, residuals = rosenbrock()
    optimizer = make(parameters, max_iter=2)
    step(optimizer, residuals)
    optimizer.state.clear()
    assert optimizer.state_dict() == make(parameters, max_iter=2).state_dict()


def test_survives_deepcopy(make):
    parameters, residuals = rosenbrock()
    optimizer = make(parameters, max_iter=2)
    step(optimizer, residuals)
    (x, y), twin = copy.deepcopy((parameters, optimizer))
    assert step(twin, lambda: [10 * (y - x * x), 1 - x]) == step(optimizer, residuals)


def test_format_1_still_loads(make):
    """The sample holds the state after three iterations on Rosenbrock's function."""
    sample = torch.load(Path(__file__).parent / "stored/format_1.pt", weights_only=True)
    start, state, _ = sample[make.__name__]
    parameters, residuals = rosenbrock()
    nn.utils.vector_to_parameters(start.clone(), parameters)
    optimizer = make(parameters)
    optimizer.load_state_dict(state)
    kept = optimizer.state_dict()["state"][0]["curvature"]
    torch.testing.assert_close(kept, state["state"][0]["curvature"], rtol=0, atol=0)
    before = loss_of(residuals).item()
    loss = step(optimizer, residuals)
    assert loss < before
    assert optimizer.state[parameters[0]]["n_iter"] == 6
    # The stored curvature was used: without it, the same step ends elsewhere.
    nn.utils.vector_to_parameters(start, parameters)
    assert step(make(parameters, max_iter=3), residuals) != loss


def test_format_1_loads_whole_and_gains_a_learning_rate(make):
    """The sample is of two groups after four iterations, as `bc6eac2` wrote it."""
    file = Path(__file__).parent / "stored/format_1_groups.pt"
    sample = torch.load(file, weights_only=True)[make.__name__]
    (model, _, residuals), stored = curve_fit(), sample["optimizer"]
    model.load_state_dict(sample["model"])
    optimizer = make([{"params": layer.parameters()} for layer in model[::2]])
    optimizer.load_state_dict(stored)
    loaded = optimizer.state_dict()
    assert loaded["param_groups"] == [group | {"lr": 1.0} for group in stored["param_groups"]]
    state, expected = dict(loaded["state"][0]), dict(stored["state"][0])
    torch.testing.assert_close(state.pop("curvature"), expected.pop("curvature"), rtol=0, atol=0)
    assert state == expected
    before = loss_of(residuals)
    assert step(optimizer, residuals) < before
    assert optimizer.state_dict()["state"][0]["n_iter"] == 8


def test_what_trainers_do_to_an_optimizer_changes_nothing(make):
    ends = []
    for options in ({}, {"lr": 1e-3}):
        parameters, residuals = rosenbrock()
        optimizer = make(parameters, max_iter=2, **options)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1) if options else None
        for _ in range(2):
            step(optimizer, residuals)
            if scheduler:
                scheduler.step()
        ends.append(vector(parameters))
    assert torch.equal(*ends)
    assert inspect.signature(make.step).parameters["closure"].default is inspect.Parameter.empty


def test_state_hooks_are_kept(make):
    parameters, residuals = rosenbrock()
    optimizer, seen = make(parameters, max_iter=2), []
    step(optimizer, residuals)
    state = optimizer.state_dict()
    optimizer.register_state_dict_post_hook(lambda _, stored: stored | {"state": {}})
    assert optimizer.state_dict()["state"] == {}
    optimizer = make(parameters)
    optimizer.register_load_state_dict_pre_hook(lambda _, given: given["inner"])
    optimizer.register_load_state_dict_post_hook(
        lambda loaded: seen.append(loaded.state[parameters[0]]["n_iter"])
    )
    optimizer.load_state_dict({"inner": state})
    assert seen == [2]


def test_complex_weights(make):
    x = torch.randn(12, 2, dtype=torch.complex128)
    model, truth = (nn.Linear(2, 1, dtype=torch.complex128) for _ in range(2))
    y, gain = truth(x).detach(), scalar(3.0)
    solve(make([*model.parameters(), gain]), lambda: [(model(x) - y).abs(), gain - 1])
    torch.testing.assert_close(model.state_dict(), truth.state_dict())
    assert gain.item() == pytest.approx(1)


def test_a_foreign_state_is_refused(make):
    parameters, residuals = rosenbrock()
    optimizer = make(parameters, max_iter=1)
    step(optimizer, residuals)
    state = optimizer.state_dict()
    with pytest.raises(ValueError, match="other sizes"):
        make(nn.Linear(3, 3).parameters()).load_state_dict(state)
    with pytest.raises(ValueError, match="not the state of"):
        optimizer.load_state_dict(torch.optim.Adam(parameters).state_dict())
    state["state"][0]["version"] += 1
    with pytest.raises(ValueError, match="Upgrade gradgrad"):
        optimizer.load_state_dict(state)


def test_bad_arguments(make):
    parameters, residuals = rosenbrock()
    with pytest.raises(ValueError, match="at least 1"):
        make(parameters, max_iter=0)
    with pytest.raises(ValueError, match="takes no 'weight_decay'"):
        make([{"params": parameters, "weight_decay": 0.1}])
    with pytest.raises(TypeError, match=r"model.double\(\)"):
        make([scalar(1.0, torch.float16)])
    with pytest.raises(TypeError, match=HERE):
        make(parameters).step(None)
    groups = [{"params": [p], "max_iter": n} for n, p in enumerate(parameters, 1)]
    with pytest.raises(ValueError, match="different values of max_iter"):
        step(make(groups), residuals)
    with pytest.raises(ValueError, match="every parameter is frozen"):
        step(make([scalar(1.0).requires_grad_(False)]), residuals)
    assert issubclass(make, torch.optim.Optimizer)
    assert make.__name__ in gg.optim.__all__
