"""A continuous normalizing flow in torchdiffeq, whose adaptive solver reads data at each step."""

import math

import torch
from torch import nn
from torchdiffeq import odeint

_UNITS, _BATCH = 64, 512


class _Dynamics(nn.Module):
    """Planar flows, whose weights a second network makes from the time."""

    def __init__(self):
        super().__init__()
        hidden = nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh()
        self.weights_at = nn.Sequential(*hidden, nn.Linear(32, 7 * _UNITS))

    def velocity(self, time, points):
        weights = self.weights_at(time.reshape(1, 1)).reshape(-1)
        into, out, gate, bias = (weights[i * _UNITS : (i + 2) * _UNITS] for i in (0, 2, 4, 6))
        out = out.reshape(_UNITS, 1, 2) * gate.reshape(_UNITS, 1, 2).sigmoid()
        copies = points.unsqueeze(0).repeat(_UNITS, 1, 1)
        units = torch.tanh(copies @ into.reshape(_UNITS, 2, 1) + bias.reshape(_UNITS, 1, 1))
        return (units @ out).mean(0)

    @torch.enable_grad()
    def forward(self, time, state):
        points = state[0].requires_grad_()
        velocity, divergence = self.velocity(time, points), 0.0
        for axis in range(points.shape[1]):
            (row,) = torch.autograd.grad(velocity[:, axis].sum(), points, create_graph=True)
            divergence += row.contiguous()[:, axis].contiguous()
        return velocity, -divergence.view(-1, 1)


def _rings():
    angles, radii = 2 * math.pi * torch.rand(_BATCH), (1 + torch.randint(2, (_BATCH, 1))) / 2
    return radii * torch.stack([angles.cos(), angles.sin()], 1) + 0.06 * torch.randn(_BATCH, 2)


def make():
    torch.manual_seed(0)
    dynamics, log = _Dynamics(), []
    optimizer = torch.optim.Adam(dynamics.parameters(), 1e-3)
    base = torch.distributions.MultivariateNormal(torch.zeros(2), 0.1 * torch.eye(2))

    def train(n):
        for _ in range(n):
            optimizer.zero_grad()
            state, span = (_rings(), torch.zeros(_BATCH, 1)), torch.tensor([10.0, 0.0])
            path, volume = odeint(dynamics, state, span, rtol=1e-5, atol=1e-5, method="dopri5")
            loss = (volume[-1].view(-1) - base.log_prob(path[-1])).mean()
            loss.backward()
            optimizer.step()
            log.append(loss.item())

    return train, [*dynamics.parameters()]
