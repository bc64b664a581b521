import gc
import subprocess
import sys
import threading
import traceback
import weakref

import pytest
import torch
from torch import nn

import gradgrad as gg
from gradgrad._ir.location import is_user_file
from gradgrad.errors import DerivativeError, NotDifferentiableError, StaleGraphError
from tests.diagnose.cases import d, mlp, points


@gg.higher_order()
def by_autograd(model, x):
    return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]


@gg.higher_order()
def by_torch_func(model, x):
    return torch.vmap(torch.func.grad(lambda row: model(row).sum()))(x)


def by_grad(model, x):
    return gg.grad(model)(x)


def by_jvp(model, x):
    return gg.jvp(model, (x,), (torch.ones_like(x),))[1]


def by_laplacian(model, x):
    return gg.laplacian(model)(x)


def by_partials(model, x):
    return gg.partials(model, "x t -> u", "u_t, u_xx")(x)[1]


def by_penalty(model, x):
    return gg.losses.gradient_penalty(model, x)


def by_compile(model, x):
    return gg.compile(lambda x: d(model(x), x), strict=True)(x)


pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.script"
)  # PyTorch's forward mode uses it

BUILDERS = [by_autograd, by_torch_func, by_grad, by_jvp, by_laplacian, by_partials, by_penalty]


def only_line_of(build):
    *_, line = getattr(build, "__wrapped__", build).__code__.co_lines()
    return f"{__file__}:{line[2]}"


def assert_retold(caught, original):
    """PyTorch's error is chained, its words are kept, and the traceback ends near our own line."""
    error = caught.value
    assert type(error.__cause__) in (RuntimeError, NotImplementedError)
    assert original in str(error.__cause__)
    assert original in str(error)
    frames = traceback.extract_tb(error.__traceback__)
    last = max(i for i, frame in enumerate(frames) if is_user_file(frame.filename))
    assert len(frames) - last <= 6
    assert str(error).startswith(f"{frames[last].filename}:{frames[last].lineno}: ")


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("same_loss", [False, True])
def test_second_backward(build, same_loss, device):
    derivative = build(mlp().to(device), points().to(device))
    loss = derivative.square().mean()
    loss.backward()
    with pytest.raises(StaleGraphError, match="on every step") as caught:
        (loss if same_loss else derivative.square().mean()).backward()
    assert f"at {only_line_of(build)}." in str(caught.value)
    assert_retold(caught, "backward through the graph a second time")


@pytest.mark.parametrize("build", BUILDERS)
def test_parameter_changed_since(build, device):
    model = mlp().to(device)
    loss = build(model, points().to(device)).square().mean()
    loss.backward(retain_graph=True)
    torch.optim.SGD(model.parameters(), 0.1).step()
    with pytest.raises(StaleGraphError, match=r"optimizer\.step") as caught:
        torch.autograd.grad(loss, model[0].weight)
    assert f"at {only_line_of(build)}." in str(caught.value)
    assert_retold(caught, "modified by an inplace operation")


def test_parameter_changed_since_a_compiled_call():
    model = mlp()
    slope = by_compile(model, points())
    with torch.no_grad():
        model[0].weight += 1
    with pytest.raises(StaleGraphError, match="modified by an inplace operation"):
        slope.sum().backward()


def test_derivative_added_to_an_older_term():
    model, x = mlp(), points()
    loss = model(x).square().mean() + by_grad(model, x).square().mean()
    loss.backward()
    with pytest.raises(StaleGraphError, match=r"built by gg\.grad"):
        loss.backward()


def test_names_the_stale_derivative_among_fresh_ones():
    model, x = mlp(), points()
    stale = by_laplacian(model, x)
    stale.sum().backward()
    with pytest.raises(StaleGraphError, match=r"built by gg\.laplacian"):
        (by_grad(model, x).sum() + stale.exp().exp().sum()).backward()


def test_backward_on_another_thread():
    loss, caught = by_grad(mlp(), points()).square().mean(), []
    loss.backward()

    def again():
        with pytest.raises(StaleGraphError) as error:
            loss.backward()
        caught.append(error)

    thread = threading.Thread(target=again)
    thread.start()
    thread.join()
    assert caught


@pytest.mark.parametrize("part", [lambda x: x[:, 0], lambda x: x.split(1, 1)[1].reshape(-1)])
def test_slice_made_after_the_forward_pass(part):
    x = points()
    with pytest.raises(DerivativeError, match="slice the result") as caught, gg.higher_order():
        d(mlp()(x), part(x))
    assert_retold(caught, "appears to not have been used in the graph")


def test_tensor_that_was_never_used():
    with pytest.raises(DerivativeError, match="the very tensor"), gg.higher_order():
        d(mlp()(points()), points())


def test_points_that_do_not_require_grad():
    x = torch.ones(3, 2)
    with pytest.raises(DerivativeError, match=r"requires_grad_\(\)"), gg.higher_order():
        d(mlp()(x), x)


def test_derivative_without_a_graph():
    x = points()
    with pytest.raises(DerivativeError, match="create_graph=True") as caught, gg.higher_order():
        d(torch.autograd.grad(mlp()(x).sum(), x)[0], x)
    assert_retold(caught, "does not require grad")


def zeta(x):
    """PyTorch has a derivative only by its second argument."""
    return torch.special.zeta(x.exp() + 1, 2.0)


def test_operator_with_no_rule():
    with pytest.raises(NotDifferentiableError, match=r"`zeta`(?s:.*)gg\.register") as caught:
        gg.grad(lambda x: zeta(x).sum())(points())
    assert isinstance(caught.value, NotImplementedError)
    assert_retold(caught, "is not implemented")
    assert traceback.extract_tb(caught.value.__traceback__)[-1].filename != torch.autograd.__file__


def test_operator_with_no_rule_that_only_training_needs():
    scale = nn.Parameter(torch.ones(()))
    slope = gg.grad(lambda x: (zeta(scale) * x.square()).sum())(points())
    with pytest.raises(NotDifferentiableError, match=r"`zeta`(?s:.*)built by gg\.grad"):
        slope.sum().backward()


def test_operator_with_no_forward_rule():
    x = torch.ones(2)
    with pytest.raises(NotDifferentiableError, match=r"gg\.jvp") as caught, gg.higher_order():
        torch.func.jvp(lambda x: torch.igamma(torch.ones(2), x), (x,), (x,))
    assert_retold(caught, "forward AD with igamma")


def test_trip_through_numpy():
    with pytest.raises(NotDifferentiableError, match="torch operations") as caught:
        gg.grad(lambda x: torch.from_numpy(x.numpy()).sum())(points())
    assert_retold(caught, "Can't call numpy()")


def test_other_errors_stay_as_they_are():
    model, x = mlp(), points()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as caught:
        gg.grad(model)(points(columns=3))
    assert type(caught.value) is RuntimeError

    plain = d(model(x), x).square().mean()
    plain.backward()
    # A derivative of ours that is sound has nothing to do with it.
    for loss in (plain, plain + by_grad(model, x).sum()):
        with pytest.raises(RuntimeError, match="a second time") as caught:
            loss.backward(retain_graph=True)
        assert type(caught.value) is RuntimeError


@pytest.mark.parametrize("build", BUILDERS)
@pytest.mark.parametrize("fails", [False, True])
def test_nothing_waits_for_the_garbage_collector(build, fails):
    class Token:
        pass

    model, x = mlp(), points()
    build(model, x)
    gc.collect()
    gc.disable()
    try:
        derivative = build(model, x)
        token = derivative.grad_fn.metadata["token"] = Token()
        alive = weakref.ref(token)
        derivative.sum().backward()
        if fails:
            try:
                derivative.sum().backward()
            except StaleGraphError:
                fails = False
        del derivative, token
        assert not fails
        assert alive() is None
    finally:
        gc.enable()


ENGINE = """
import gc, torch
engine = torch.autograd.Variable._execution_engine
def is_pytorchs():
    return torch.autograd.Variable._execution_engine is engine

import gradgrad as gg
assert is_pytorchs()
with gg.higher_order():
    assert not is_pytorchs()
assert is_pytorchs()

w = torch.ones(3, requires_grad=True)
slope = gg.grad(lambda x: (w * x).sin().sum())
derivative = slope(torch.ones(3))
assert not is_pytorchs()
del derivative
assert is_pytorchs()

compiled = gg.compile(lambda x: slope(x).square().sum(), strict=True)
compiled(torch.ones(3)).backward()
gc.collect()
assert is_pytorchs()
"""


def test_the_engine_is_wrapped_only_while_a_block_is_open_or_a_derivative_is_alive():
    subprocess.run([sys.executable, "-c", ENGINE], check=True)


def test_a_graph_freed_inside_the_block_is_explained_after_it():
    x = torch.rand(3, requires_grad=True)
    with gg.higher_order():
        u = x.sin()
        loss = u.mean() + torch.autograd.grad(u.sum(), x)[0].square().mean()
    with pytest.raises(gg.errors.StaleGraphError, match=r"autograd at .*test_graph_errors.py"):
        loss.backward()
