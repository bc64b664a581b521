"""Physics-informed networks in plain PyTorch, as research scripts have them."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import nn

_CLOSURES = 24


def identification():
    """Burgers' two coefficients from data. An iteration is 24 calls of the L-BFGS closure.

    That is about one step, until the search stalls and its steps make only a call or two.
    The points have a history from before training, and the closure logs and calls `backward()`.
    """
    np.random.seed(0)
    torch.manual_seed(0)
    samples = np.random.rand(2000, 2) * [2, 1] - [1, 0]
    angle, fade = np.pi * samples[:, :1], np.exp(-0.1 * np.pi**2 * samples[:, 1:])
    measured = torch.tensor(0.2 * np.pi * fade * np.sin(angle) / (1.2 + fade * np.cos(angle)))
    measured = measured.float()
    x, t = (torch.tensor(samples[:, [axis]], requires_grad=True).float() for axis in (0, 1))
    linears = [nn.Linear(*sizes) for sizes in pairwise([2, *[20] * 8, 1])]
    network = nn.Sequential(*[layer for linear in linears for layer in (linear, nn.Tanh())][:-1])
    advection, log_diffusion = (nn.Parameter(torch.tensor([start])) for start in (0.0, -6.0))
    parameters, log = [*network.parameters(), advection, log_diffusion], []
    never_stop = {"tolerance_grad": 0, "tolerance_change": 0}
    optimizer = torch.optim.LBFGS(
        parameters, history_size=50, line_search_fn="strong_wolfe", **never_stop
    )

    def by(variable, y):
        return torch.autograd.grad(y, variable, torch.ones_like(y), create_graph=True)[0]

    def closure():
        data = torch.mean((measured - network(torch.cat([x, t], 1))) ** 2)
        u = network(torch.cat([x, t], 1))
        u_x = by(x, u)
        equation = by(t, u) + advection * u * u_x - log_diffusion.exp() * by(x, u_x)
        physics = torch.mean(equation**2)
        total = data + physics
        log.append((data.item(), physics.item()))
        optimizer.zero_grad()
        total.backward()
        return total

    def train(n):
        start = len(log)
        while len(log) - start < _CLOSURES * (n - 0.5):
            optimizer.step(closure)
        return (len(log) - start) / _CLOSURES

    return train, parameters


class _Dense(nn.Module):
    """A layer whose weights are a scale times a direction."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.gain = nn.Parameter(torch.exp(1 + 0.1 * torch.randn(outputs)))
        weights = nn.init.xavier_normal_(torch.empty(inputs, outputs))
        self.unit = nn.Parameter(weights / self.gain.detach())
        self.offset = nn.Parameter(torch.zeros(outputs))

    def forward(self, h):
        return h @ (self.gain * self.unit) + self.offset


class _PirateNet(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.register_buffer("frequencies", 2 * torch.randn(3, width // 2))
        self.gates = nn.ModuleList(_Dense(width, width) for _ in range(2))
        self.head = _Dense(width, 1)
        self.layers = nn.ModuleList(_Dense(width, width) for _ in range(3 * depth))
        self.shares = nn.Parameter(torch.zeros(depth))

    def forward(self, t, x):
        periodic = torch.cat([t, (math.pi * x).cos(), (math.pi * x).sin()], 1)
        angles = periodic @ self.frequencies
        h = torch.cat([angles.cos(), angles.sin()], 1)
        on, off = (gate(h).tanh() for gate in self.gates)
        for block, share in enumerate(self.shares):
            z = self.layers[3 * block](h).tanh()
            for index in (1, 2):
                z = self.layers[3 * block + index](z * on + (1 - z) * off).tanh()
            h = share * z + (1 - share) * h
        return self.head(h)


def allen_cahn():
    """The PirateNet recipe: causal weights in time, and loss weights from gradient norms.

    Those are Python floats, renewed every ten steps. There is clipping, and a schedule.
    """
    torch.manual_seed(0)
    network = _PirateNet(64, 2)
    parameters = [*network.parameters()]
    optimizer = torch.optim.Adam(parameters, 1e-3)
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9 ** (1 / 2000))
    line, before = torch.linspace(-1, 1, 256).unsqueeze(1), torch.ones(16, 16).tril(-1)
    balance, log = [1.0, 1.0], []

    def by(variable, y):
        return torch.autograd.grad(y.sum(), variable, create_graph=True)[0]

    def losses():
        t = torch.rand(1024, 1).sort(0).values.requires_grad_()
        x = (2 * torch.rand(1024, 1) - 1).requires_grad_()
        u = network(t, x)
        equation = by(t, u) - 1e-4 * by(x, by(x, u)) + 5 * u**3 - 5 * u
        in_time = equation.reshape(16, -1).square().mean(1)
        trust = torch.exp(-before @ in_time).detach()
        at_zero = network(torch.zeros_like(line), line) - line**2 * torch.cos(math.pi * line)
        return at_zero.square().mean(), (trust * in_time).mean()

    def steepness(term):
        gradients = torch.autograd.grad(term, parameters, retain_graph=True)
        return torch.cat([gradient.flatten() for gradient in gradients]).norm().item()

    def train(n):
        for _ in range(n):
            terms = losses()
            if len(log) % 10 == 0:
                norms = [steepness(term) for term in terms]
                for index, norm in enumerate(norms):
                    balance[index] += 0.1 * (sum(norms) / norm - balance[index])
            total = sum(weight * term for weight, term in zip(balance, terms, strict=True))
            optimizer.zero_grad()
            total.backward()
            nn.utils.clip_grad_norm_(parameters, 10.0)
            optimizer.step()
            decay.step()
            log.append(total.item())

    return train, parameters
