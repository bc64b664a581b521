"""Programs whose steps are small, irregular or long, where a compiler has little to win."""

import math

import torch
from torch import nn

from benchmarks.losses.workloads import d


def _tanh_layers(inputs, width, outputs):
    hidden = nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def _trainer(parameters, loss_at, rate=1e-3):
    """Adam on `loss_at(iteration)`."""
    optimizer, done = torch.optim.Adam(parameters, rate), 0

    def train(n):
        nonlocal done
        for _ in range(n):
            loss = loss_at(done)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            done += 1

    return train, parameters


def slope():
    """A network whose slope equals its value, at 64 fresh points. Nearly all of it is overhead."""
    torch.manual_seed(0)
    network = _tanh_layers(2, 16, 1)

    def loss(_):
        points = torch.rand(64, 2).requires_grad_()
        value = network(points)
        return (d(value, points)[:, :1] - value).square().mean() + (value.mean() - 1).square()

    return _trainer([*network.parameters()], loss)


def tangent_kernel():
    """The wave equation, with terms balanced by the trace of the neural tangent kernel.

    That is renewed every 100 iterations, by a burst of 200 backward passes, one for each point.
    """
    torch.manual_seed(0)
    network, balance = _tanh_layers(2, 32, 1), 1.0
    interior = torch.rand(2500, 2, requires_grad=True)
    initial = torch.cat([torch.rand(100, 1), torch.zeros(100, 1)], 1)

    def kernel_trace(points):
        values, total = network(points), 0.0
        for index in range(len(values)):
            network.zero_grad()
            values[index].backward(retain_graph=True)
            gradient = torch.cat([p.grad.flatten() for p in network.parameters()])
            total += gradient.square().sum().item()
        return total

    def loss(iteration):
        nonlocal balance
        if iteration % 100 == 0:
            balance = kernel_trace(interior[:100].detach()) / kernel_trace(initial)
        first = d(network(interior), interior)
        u_xx, u_tt = (d(first[:, axis], interior)[:, axis] for axis in (0, 1))
        error = network(initial)[:, 0] - torch.sin(math.pi * initial[:, 0])
        return (u_tt - 4 * u_xx).square().mean() + balance * error.square().mean()

    return _trainer([*network.parameters()], loss)


def deeponet():
    """An operator network for advection, with one `autograd.grad` for each function of a batch.

    Batches have 32 functions. Every eighth iteration also tests on 100.
    """
    torch.manual_seed(0)
    branch, trunk = _tanh_layers(50, 128, 128), _tanh_layers(2, 128, 128)
    grid = torch.rand(300, 2)

    def error(size):
        sensors, points = torch.randn(size, 50), grid.clone().requires_grad_()
        solutions, errors = branch(sensors) @ trunk(points).tanh().T, []
        for solution, given in zip(solutions, sensors, strict=True):
            seed = torch.ones_like(solution)
            (slopes,) = torch.autograd.grad(solution, points, seed, create_graph=True)
            transport = slopes[50:].sum(1).square().mean()
            errors.append(transport + (solution[:50] - given).square().mean())
        return torch.stack(errors).mean()

    def loss(iteration):
        if iteration % 8 == 0:
            error(100).item()
        return error(32)

    return _trainer([*branch.parameters(), *trunk.parameters()], loss, 5e-4)


def spring():
    """A spring's stiffness and damping, fitted through an adaptive solver at 300 times.

    Its thousands of operators each take one or two numbers.
    """
    from torchdiffeq import odeint

    unknowns = torch.tensor([2.0, 0.1], dtype=torch.float64, requires_grad=True)
    clock = torch.linspace(0, 3, 300, dtype=torch.float64)
    observed = (-0.2 * clock).exp() * (2 * clock).cos()

    def motion(_, state):
        return torch.stack([state[1], -unknowns[0] * state[0] - unknowns[1] * state[1]])

    def loss(_):
        states = odeint(motion, clock.new_tensor([1.0, 0.0]), clock, rtol=1e-6, atol=1e-8)
        return (states[:, 0] - observed).square().mean()

    return _trainer([unknowns], loss, 0.05)
