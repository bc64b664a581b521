"""With the garbage collector off, a training loop holds on to no more as it goes."""

import gc
import mmap
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradgrad as gg
from examples import adversarial_embedding
from tests.oracles import eager_and_compiled

STATM = Path("/proc/self/statm")


def attack(model, x, at, **options):
    return sum(gg.losses.adversarial(lambda: F.softplus(model(x)).mean(), at, 0.1, **options))


LOSSES = {
    "gradient_penalty": lambda model, x: gg.losses.gradient_penalty(model, x, target=1.0),
    "jacobian_penalty": gg.losses.jacobian_penalty,
    "estimated": lambda model, x: gg.losses.jacobian_penalty(model, x, samples=1),
    "at an input": lambda model, x: attack(model, x, x, steps=2),
    "at a weight": lambda model, x: attack(model, x, model[0].weight, detach=False),
    "at a module": lambda model, x: attack(model, x, model[0]),
}

# The allocator's own drift is far below 1 MB. One small tensor kept a step would add 3 MB.
LENGTHS = pytest.mark.parametrize("steps", [40, pytest.param(10_000, marks=pytest.mark.sweep)])


def live_tensors():
    return sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())


def resident_bytes():
    return int(STATM.read_text().split()[1]) * mmap.PAGESIZE if STATM.exists() else None


def assert_flat(loss, make_arguments, model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def train(count):
        for _ in range(count):
            optimizer.zero_grad()
            loss(*make_arguments()).backward()
            optimizer.step()

    train(2)
    # Freezing hides what earlier tests have left, which makes counting quick.
    gc.freeze()
    gc.disable()
    try:
        train(steps // 10)
        tensors, memory = live_tensors(), resident_bytes()
        train(steps)
        assert live_tensors() == tensors
        if memory is not None:
            assert resident_bytes() - memory < 2**20
    finally:
        gc.enable()
        gc.unfreeze()


@LENGTHS
@eager_and_compiled
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss(name, prepare, steps):
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 2))
    loss = prepare(lambda x: LOSSES[name](model, x))
    assert_flat(loss, lambda: [torch.randn(16, 3)], model, steps)


@LENGTHS
@eager_and_compiled
def test_the_embedding_example(prepare, steps):
    model = adversarial_embedding.Classifier()
    loss = prepare(lambda *batch: sum(adversarial_embedding.clean_and_perturbed(model, *batch)))
    assert_flat(loss, lambda: adversarial_embedding.sentences(8), model, steps)


@pytest.mark.parametrize(
    "derivative",
    [
        lambda model, x: gg.grad(model)(x),
        lambda model, x: gg.grad(lambda: model(x).sum(), wrt=model)()["0.weight"],
        lambda model, x: gg.jvp(model, (x,), (x,))[1],
        lambda model, x: gg.vjp(model, x)[1](x[:, :1])[0],
        lambda model, x: gg.hvp(lambda x: model(x).sum(), (x,), (x,))[0],
        lambda model, x: torch.vmap(gg.grad(model))(x),
    ],
    ids=["grad", "wrt", "jvp", "vjp", "hvp", "vmap"],
)
def test_each_operator(derivative):
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    loss = lambda x: derivative(model, x).square().sum()  # noqa: E731
    assert_flat(loss, lambda: [torch.randn(16, 3)], model, steps=20)
