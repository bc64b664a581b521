"""Complex fields of real points, against a plane wave's closed forms."""

import pytest
import torch

import gradgrad as gg

X = torch.tensor([[0.3, -0.5], [0.8, 0.1], [-0.2, 0.4]], dtype=torch.float64)
K = torch.tensor([2.0, -3.0], dtype=torch.float64)

SPELLINGS = {
    "exp": lambda phase: torch.exp(1j * phase),
    "complex": lambda phase: torch.complex(phase.cos(), phase.sin()),
    "sum": lambda phase: phase.cos() + 1j * phase.sin(),
    "polar": lambda phase: torch.polar(torch.ones_like(phase), phase),
    "conjugate": lambda phase: torch.exp(-1j * phase).conj(),
    "view": lambda phase: torch.view_as_complex(torch.stack([phase.cos(), phase.sin()], -1)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("outputs", [1, 4])
def test_a_plane_wave(spelling, outputs):
    def wave(x):
        return SPELLINGS[spelling](x @ K[:, None] + torch.arange(outputs))

    u = wave(X)
    torch.testing.assert_close(gg.jacobian(wave)(X), 1j * u[..., None] * K)
    torch.testing.assert_close(gg.hessian(wave)(X), -u[..., None, None] * K.outer(K))
    torch.testing.assert_close(gg.laplacian(wave)(X), -13 * u)
    for terms, factors in ("u_x, u_t", (2j, -3j)), ("u_t - u_xx, u_xxt", (4 - 3j, 12j)):
        got = gg.partials(wave, "x t -> u", terms)(X)
        torch.testing.assert_close(got, tuple(factor * u for factor in factors))


def test_a_vector_field():
    def field(x):
        return torch.exp(1j * x @ K[:, None].cdouble()).expand(-1, 2)

    torch.testing.assert_close(gg.divergence(field)(X), -1j * field(X)[:, 0])
    torch.testing.assert_close(gg.curl(field)(X), 5j * field(X)[:, 0])


def test_a_residual_trains():
    k = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    curvature = gg.laplacian(lambda x: torch.exp(1j * k * x[:, 0]))(X)
    torch.testing.assert_close(torch.autograd.grad(curvature.abs().mean(), k)[0], 2 * k)


def test_rows_that_mix_in_the_imaginary_part():
    with pytest.raises(gg.errors.RowsCoupledError):
        gg.jacobian(lambda x: x + 1j * x.mean(0))(X)
