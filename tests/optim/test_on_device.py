import pytest
import torch

import gradgrad as gg
from gradgrad._optim import systems
from tests.optim.cases import d, network
from tests.optim.fits import OPTIMIZERS, step


@pytest.mark.parametrize(
    ("make", "height"),
    [*((make, None) for make in OPTIMIZERS), *((gg.optim.GaussNewton, h) for h in (20, 30))],
)
def test_no_array_goes_to_the_host(make, height, cuda, monkeypatch):
    """The two heights of sketch are below and above the number of weights."""
    if height:
        monkeypatch.setattr(systems, "_height", lambda *_: height)
    model = network(1, 8, 1).to(cuda)
    points, fetched = torch.linspace(0, 1, 50, dtype=torch.float64, device=cuda)[:, None], []
    optimizer = make(model.parameters())

    def residuals():
        x = points.clone().requires_grad_()
        u = model(x)
        return d(u, x) - u, u[0] - 1

    def spied(name):
        def method(tensor, *args, **kwargs):
            result = original(tensor, *args, **kwargs)
            arrived = not getattr(result, "is_cuda", False)
            fetched.extend([name] * (tensor.is_cuda and arrived and tensor.numel() > 1))
            return result

        original = getattr(torch.Tensor, name)
        return method

    step(optimizer, residuals)
    for name in ("cpu", "to", "tolist", "numpy"):
        monkeypatch.setattr(torch.Tensor, name, spied(name))
    for _ in range(4):
        loss = step(optimizer, residuals)
    assert (fetched, loss.device) == ([], cuda)
    allowed = 1e-6 if make is gg.optim.GaussNewton else 1e-2
    assert (model(points) - points.exp()).abs().max() < allowed
