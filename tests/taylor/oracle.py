"""Each order is held against finite differences of the order below, down to the plain function."""

import torch

import gradgrad as gg
from tests.oracles import slope

STEP = 1e-4


def assert_near(got, expected, tolerance=1e-6):
    assert got.shape == expected.shape
    scale = float(expected.detach().abs().max()) if expected.numel() else 0.0
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance * scale)


def by_differences(f, x):
    """The derivative of each row of `f(x)` by that row of `x`, along new last axes."""
    units = torch.eye(x[0].numel(), dtype=x.dtype, device=x.device).view(-1, *x.shape[1:])
    with torch.no_grad():
        slopes = torch.stack([slope(lambda s, e=e: f(x + s * e), STEP) for e in units], -1)
    return slopes.unflatten(-1, x.shape[1:]) if x.dim() > 1 else slopes[..., 0]


def assert_taylor_is_right(f, x, v, order):
    got = gg.taylor(f, x, v, order)
    with torch.no_grad():
        assert_near(got[0], f(x), 1e-12)
        below = slope(lambda s: torch.stack(gg.taylor(f, x + s * v, v, order - 1)), STEP)
    for k in range(order):
        assert_near(got[k + 1], below[k])
    return got
