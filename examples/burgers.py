"""Burgers' equation, u_t + u u_x = 0.01/π u_xx, solved by a network that never sees the solution.

The problem, the network and the number of points are those of Raissi, Perdikaris and Karniadakis
(2019): u(x, 0) = -sin(πx) and u(±1, t) = 0, which steepens into a shock at x = 0.
"""

import argparse
import math
import time
from functools import partial
from itertools import islice, pairwise
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.linalg import solve_triangular
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from tqdm import tqdm

import gradgrad as gg

VISCOSITY = 0.01 / math.pi


def network():
    layers = []
    for fan_in, fan_out in pairwise([2, *[20] * 8, 1]):
        layers += [nn.Linear(fan_in, fan_out), nn.Tanh()]
        nn.init.xavier_normal_(layers[-2].weight)
        nn.init.zeros_(layers[-2].bias)
    return nn.Sequential(*layers[:-1])


def exact(xt):
    """The Cole-Hopf solution: the initial value, averaged with weights from the heat kernel."""
    x, t = xt.double().split(1, 1)
    z = torch.linspace(-12, 12, 241, dtype=torch.float64)
    origin = math.pi * (x - (4 * VISCOSITY * t).sqrt() * z)
    weights = torch.softmax(-z * z - origin.cos() / (2 * math.pi * VISCOSITY), 1)
    return -(weights * origin.sin()).sum(1, keepdim=True)


def uniform(count):
    return torch.rand(count, 2) * torch.tensor([2.0, 1.0]) - torch.tensor([1.0, 0.0])


def edge():
    """Points on the first time and on the two walls. At each, u is -sin(πx)."""
    start = torch.cartesian_prod(torch.linspace(-1, 1, 200), torch.zeros(1))
    walls = torch.cartesian_prod(torch.tensor([-1.0, 1.0]), torch.linspace(0, 1, 100))
    points = torch.cat([start, walls])
    return points, -torch.sin(math.pi * points[:, :1])


def choose_points(residual, count):
    """Half of the points lie evenly, and half where the equation is worst met."""
    candidates = uniform(5 * count)
    with torch.no_grad():
        worst = torch.multinomial(residual(candidates).abs().flatten(), count // 2)
    return torch.cat([uniform(count - count // 2), candidates[worst]])


class LBFGS:
    """L-BFGS with its two loops written as triangular solves.

    `torch.optim.LBFGS` works with a compiled loss too. But it loops over its history in Python,
    which would take longer than the loss at the length of history that this problem rewards.
    """

    def __init__(self, parameters, history=600):
        self.parameters = list(parameters)
        size = sum(p.numel() for p in self.parameters)
        self.moves, self.changes = torch.empty(2, history, size)  # of the weights, of the gradient
        self.products = torch.zeros(history, history)  # moves @ changes.T, upper triangle
        self.count, self.scale = 0, 0.01

    def minimise(self, loss):
        """Yields the loss after each step, while it falls. The history carries over."""

        def evaluate(weights):
            vector_to_parameters(weights, self.parameters)
            value = loss()
            return value.item(), parameters_to_vector(torch.autograd.grad(value, self.parameters))

        weights = parameters_to_vector(self.parameters).detach()
        value, gradient = evaluate(weights)
        while True:
            move = self.direction(gradient)
            for _ in range(8):
                new_value, new_gradient = evaluate(weights + move)
                if new_value <= value + 1e-4 * (gradient @ move):
                    break
                move = move / 3
            else:  # Rounding hides any further descent, or the history misleads.
                vector_to_parameters(weights, self.parameters)
                self.forget(self.count // 2)
                return
            self.remember(move, new_gradient - gradient)
            weights, value, gradient = weights + move, new_value, new_gradient
            yield value

    def direction(self, gradient):
        n = self.count
        moves, changes, products = self.moves[:n], self.changes[:n], self.products[:n, :n]
        first = solve_triangular(products, (moves @ gradient)[:, None], upper=True)[:, 0]
        guess = self.scale * (gradient - first @ changes)
        misfit = products.diagonal() * first - changes @ guess
        second = solve_triangular(products.T, misfit[:, None], upper=False)[:, 0]
        return -(guess + second @ moves)

    def remember(self, move, change):
        if not move @ change > 1e-6 * move.norm() * change.norm():
            return
        if self.count == len(self.moves):
            self.forget(self.count // 4)
        n = self.count = self.count + 1
        self.moves[n - 1], self.changes[n - 1] = move, change
        self.products[:n, n - 1] = self.moves[:n] @ change
        # The usual move·change / |change|² follows the stiffest direction, and crawls on the rest.
        self.scale = move.norm() / change.norm()

    def forget(self, oldest):
        self.moves, self.changes = self.moves.roll(-oldest, 0), self.changes.roll(-oldest, 0)
        self.products = self.products.roll((-oldest, -oldest), (0, 1))
        self.count -= oldest


def draw(grid, u, truth, path):
    figure = Figure(figsize=(13, 3.6), layout="constrained")
    solution, error, slices = figure.subplots(1, 3)
    for axes, values, colours, title in (
        (solution, u, "RdBu_r", "solution u(x, t)"),
        (error, (u - truth).abs(), "magma", "error against the exact solution"),
    ):
        figure.colorbar(axes.pcolormesh(grid[..., 1], grid[..., 0], values, cmap=colours))
        axes.set(title=title, xlabel="t", ylabel="x")
    for column in (25, 50, 99):
        x, t = grid[:, column].T
        slices.plot(x, u[:, column], linewidth=3, label=f"t = {t[0]:.2f}")
        slices.plot(x, truth[:, column], "k--", linewidth=1)
    slices.set(title="network (colour) and exact (dashed)", xlabel="x", ylabel="u")
    slices.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def main(seed=0, rounds=12, steps=400, points=10_000, out="out"):
    """Train on fresh points each round, and give the relative L2 error."""
    torch.manual_seed(seed)
    model, (edge_points, edge_values) = network(), edge()
    derivatives = gg.partials(model, "x t -> u", f"u, u_x, u_t - {VISCOSITY} u_xx")

    def residual(xt):
        u, u_x, linear = derivatives(xt)
        return linear + u * u_x

    @gg.compile
    def loss(xt):
        misfit = model(edge_points) - edge_values
        return residual(xt).square().mean() + 10 * misfit.square().mean()

    start = time.perf_counter()
    optimizer = LBFGS(model.parameters())
    with tqdm(total=rounds * steps, desc="L-BFGS", unit="step") as progress:
        for done in range(1, rounds + 1):
            xt = choose_points(residual, points)
            for value in islice(optimizer.minimise(partial(loss, xt)), steps):
                progress.set_postfix_str(f"loss {value:.1e}", refresh=False)
                progress.update()
            progress.update(done * steps - progress.n)
    seconds = time.perf_counter() - start

    # The grid of the published figure.
    xt = torch.cartesian_prod(torch.linspace(-1, 1, 256), torch.arange(100) / 100)
    with torch.no_grad():
        u, truth = model(xt).view(256, 100), exact(xt).view(256, 100)
    error = ((u - truth).norm() / truth.norm()).item()
    picture = Path(out) / "burgers.png"
    draw(xt.view(256, 100, 2), u, truth, picture)
    print(f"relative L2 error {error:.1e} (published: 6.7e-04) in {seconds:.0f} s; see {picture}")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(parser.parse_args().seed)
