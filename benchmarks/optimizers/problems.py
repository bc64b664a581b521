"""Five equations with exact solutions, in float64 and with nested `autograd.grad`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.losses.workloads import d, mlp
from examples.burgers import VISCOSITY, exact


class Problem(NamedTuple):
    model: nn.Module
    residuals: Callable[[], list[torch.Tensor]]
    error: Callable[[], float]

    def loss(self):
        return sum(r.square().mean() for r in self.residuals())


def network(*widths):
    model = mlp(*widths).double()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.detach().zero_()
    return model


def unit_cube(count, dims):
    return torch.rand(count, dims, dtype=torch.float64)


def relative_error(field, points, truth):
    @torch.no_grad()
    def error():
        return ((field(points) - truth).norm() / truth.norm()).item()

    return error


def poisson(model, solution, wavenumber, interior, boundary):
    """Δu = -k² u* in the unit cube, with u = u* on its faces."""
    dims = model[0].in_features
    inner, outer, probes = (unit_cube(n, dims) for n in (interior, boundary, 10_000))
    side = unit_cube(boundary, 1).round()
    outer.scatter_(1, torch.randint(dims, (boundary, 1)), side)

    def residuals():
        x = inner.detach().requires_grad_()
        laplacian = laplacian_from(d(model(x), x), x)
        return [laplacian + wavenumber**2 * solution(inner), model(outer)[:, 0] - solution(outer)]

    return Problem(model, residuals, relative_error(model, probes, solution(probes)[:, None]))


def poisson2():
    model = network(2, 20, 20, 1)
    return poisson(model, lambda x: torch.sin(math.pi * x).prod(1), 2**0.5 * math.pi, 900, 120)


def poisson5():
    model = network(5, 64, 1)
    return poisson(model, lambda x: torch.cos(math.pi * x).sum(1), math.pi, 3_000, 500)


def burgers():
    """The field meets its initial and boundary values whatever the weights."""
    model, points = network(2, 20, 20, 20, 1), unit_cube(4_000, 2)
    points[:, 0] = 2 * points[:, 0] - 1
    points[: len(points) // 3, 0] *= 0.05  # near the shock

    def field(xt):
        x, t = xt.unbind(1)
        return t * (1 - x * x) * model(xt)[:, 0] - torch.sin(math.pi * x)

    def residuals():
        xt = points.detach().requires_grad_()
        u = field(xt)
        u_x, u_t = d(u, xt).unbind(1)
        return [u_t + u * u_x - VISCOSITY * d(u_x, xt)[:, 0]]

    x, t = torch.linspace(-1, 1, 256).double(), torch.arange(100).double() / 100
    grid = torch.cartesian_prod(x, t)
    return Problem(model, residuals, relative_error(field, grid, exact(grid)[:, 0]))


def laplacian_from(gradient, x):
    return sum(d(gradient[:, axis], x)[:, axis] for axis in range(x.shape[1]))


def helmholtz(width=64):
    """Δu + u = f on [-1, 1]², for a wave with 1 by 4 periods. The field is zero on the walls."""
    model = network(2, width, width, width, 1)
    points, probes = (2 * unit_cube(n, 2) - 1 for n in (6_000, 10_000))

    def wave(x):
        return torch.sin(math.pi * x[:, 0]) * torch.sin(4 * math.pi * x[:, 1])

    def field(x):
        return (1 - x * x).prod(1) * model(x)[:, 0]

    def residuals():
        x = points.detach().requires_grad_()
        u = field(x)
        return [laplacian_from(d(u, x), x) + u + (17 * math.pi**2 - 1) * wave(points)]

    return Problem(model, residuals, relative_error(field, probes, wave(probes)))


def kovasznay(reynolds=40):
    """Steady flow behind a grid, on [-0.5, 1] × [-0.5, 1.5]. The error is that of the velocity."""
    model = network(2, 32, 32, 32, 3)
    inner, outer, probes = (unit_cube(n, 2) for n in (1_500, 400, 10_000))
    side = unit_cube(len(outer), 1).round()
    outer.scatter_(1, torch.randint(2, (len(outer), 1)), side)
    inner, outer, probes = (torch.tensor([1.5, 2]) * x - 0.5 for x in (inner, outer, probes))
    rate = reynolds / 2 - math.hypot(reynolds / 2, 2 * math.pi)

    def flow(x):
        wake, phase = torch.exp(rate * x[:, :1]), 2 * math.pi * x[:, 1:]
        across = rate / (2 * math.pi) * wake * phase.sin()
        return torch.cat([1 - wake * phase.cos(), across, (1 - wake * wake) / 2], 1)

    def residuals():
        x = inner.detach().requires_grad_()
        u, v, p = model(x).unbind(1)
        slopes, p_slope = [d(u, x), d(v, x)], d(p, x)
        momentum = [
            u * s[:, 0] + v * s[:, 1] + p_slope[:, axis] - laplacian_from(s, x) / reynolds
            for axis, s in enumerate(slopes)
        ]
        return [*momentum, slopes[0][:, 0] + slopes[1][:, 1], model(outer) - flow(outer)]

    error = relative_error(lambda x: model(x)[:, :2], probes, flow(probes)[:, :2])
    return Problem(model, residuals, error)


PROBLEMS = {each.__name__: each for each in (poisson2, poisson5, burgers, kovasznay, helmholtz)}
