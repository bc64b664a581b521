import copy
import re

import torch
from torch import nn

import gradgrad as gg
from gradgrad._torch.pytree import tensors_in


def network(*middle, inputs=2, outputs=1, device="cpu"):
    layers = nn.Linear(inputs, 5), *(middle or [nn.Tanh()]), nn.Linear(5, outputs)
    return nn.Sequential(*layers).to(device, torch.float64)


def points(rows=6, columns=2, device="cpu"):
    return torch.randn(rows, columns, dtype=torch.float64, device=device)


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def penalty(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    return y.square().mean() + slope(y, x).square().mean()


def strictly(fn, **options):
    return gg.compile(fn, strict=True, **options)


def with_gradients(result, parameters):
    """The tensors of `result`, then the gradients of a weighted sum of them."""
    outputs = tensors_in(result)
    attached = [y for y in outputs if y.requires_grad]
    total = sum((index + 0.5) * y.sin().sum() for index, y in enumerate(attached))
    wanted = [p for p in parameters if p.requires_grad]
    gradients = torch.autograd.grad(total, wanted, allow_unused=True) if attached and wanted else ()
    return outputs, [y.requires_grad for y in outputs], gradients


def assert_as_eager(compiled, fn, *args, parameters=(), **kwargs):
    parameters = [*parameters, *tensors_in((args, kwargs))]
    got = with_gradients(compiled(*args, **kwargs), parameters)
    with gg.higher_order():
        expected = with_gradients(fn(*args, **kwargs), parameters)
    torch.testing.assert_close(got, expected)


def assert_same_effects(make, model, *args, calls=2):
    """Compiled and eager agree on results, and on what is left in `model` and in `args`."""
    outcomes = []
    for wrap in (strictly, gg.higher_order()):
        twin, given = copy.deepcopy((model, args))
        fn = wrap(make(twin))
        results = [with_gradients(fn(*given), list(twin.parameters())) for _ in range(calls)]
        outcomes.append((results, given, twin.state_dict()))
    torch.testing.assert_close(*outcomes)


def compiled_steps(report):
    return int(re.search(r"ran (\d+) of", report)[1])


def assert_trains_alike(loss, steps=4):
    """`loss(model, step)` in a block and in eager mode, from one seed. Gives what it explains."""
    outcomes, run = [], gg.compiling()
    for block in (run, gg.higher_order()):
        torch.manual_seed(0)
        model, values = network(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with block:
            for step in range(steps):
                optimizer.zero_grad()
                value = loss(model, step)
                value.backward()
                optimizer.step()
                values.append(value.item())
        outcomes.append((values, model.state_dict(), torch.rand(1)))
    torch.testing.assert_close(*outcomes, rtol=1e-9, atol=1e-11)
    return run.explain()
