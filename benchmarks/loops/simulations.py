"""Derivatives of a frozen potential, with no backward pass. The "parameters" are the positions."""

import math

import numpy as np
import torch
from torch import nn


class _Interactions(nn.Module):
    """Rounds of messages along edges, each filtered by a function of the edge's length."""

    def __init__(self, waves, width, rounds):
        super().__init__()
        self.filters, self.mixers = nn.ModuleList(), nn.ModuleList()
        for _ in range(rounds):
            layers = nn.Linear(waves, width), nn.SiLU(), nn.Linear(width, width)
            self.filters.append(nn.Sequential(*layers))
            self.mixers.append(nn.Sequential(nn.Linear(width, width), nn.SiLU()))

    def forward(self, features, senders, receivers, waves, envelope):
        for weigh, mix in zip(self.filters, self.mixers, strict=True):
            messages = features[senders] * weigh(waves) * envelope
            features = features + mix(torch.zeros_like(features).index_add(0, receivers, messages))
        return features


def _lattice(spacing, *counts):
    return spacing * torch.cartesian_prod(*(torch.arange(float(count)) for count in counts))


def dynamics():
    """64 atoms in a periodic box, moved in NumPy, with new neighbours at every step.

    As in a calculator for ASE, the stress comes from a strain that is a fresh leaf, and the volume
    passes through `torch.tensor`.
    """
    torch.manual_seed(0)
    side, reach, width = 8.0, 3.2, 32
    parts = nn.Embedding(2, width), _Interactions(12, width, 3), nn.Linear(width, 1)
    embed, interact, read_out = (part.requires_grad_(False) for part in parts)
    elements, box = torch.randint(2, (64,)), side * torch.eye(3)
    positions = _lattice(2.0, 4, 4, 4) + 0.1 * torch.randn(64, 3)
    where, speed = positions.double().numpy(), 0.5 * torch.randn(64, 3).double().numpy()

    def evaluate(fractions, senders, receivers, shifts):
        strain = box.new_zeros(3, 3, requires_grad=True)
        cell = box @ (torch.eye(3) + strain)
        volume = torch.tensor([torch.dot(cell[0], torch.linalg.cross(cell[1], cell[2]))])
        at = fractions @ cell
        lengths = (at[senders] - at[receivers] + shifts @ cell).norm(dim=1, keepdim=True)
        waves = torch.sin(torch.arange(1, 13) * math.pi * lengths / reach) / lengths
        envelope = (1 - (lengths / reach) ** 2) ** 2
        features = interact(embed(elements), senders, receivers, waves, envelope)
        energy = read_out(features).sum() + (envelope / lengths**6).sum()
        by_position, by_strain = torch.autograd.grad(energy, [at, strain])
        return energy, -by_position, by_strain / volume

    def forces():
        apart = where[:, None] - where
        shifts = -np.round(apart / side)
        is_edge = np.linalg.norm(apart + side * shifts, axis=-1) < reach
        np.fill_diagonal(is_edge, False)
        fractions, shifts = (torch.tensor(a).float() for a in (where / side, shifts[is_edge]))
        results = evaluate(fractions, *map(torch.tensor, is_edge.nonzero()), shifts)
        return [result.detach().numpy() for result in results][1]

    def train(n):
        for _ in range(n):
            where[:] += 0.01 * speed
            speed[:] += 0.02 * forces()
            where[:] += 0.01 * speed
        positions.copy_(torch.tensor(where))

    return train, [positions]


def phonons():
    """The Hessian of 32 atoms, by one `autograd.grad` for each of its 96 rows."""
    torch.manual_seed(0)
    interact, features = _Interactions(8, 16, 6), torch.randn(32, 16)
    positions, stiffness = _lattice(1.5, 4, 4, 2), []
    senders, receivers = ((torch.cdist(positions, positions) - 1.5).abs() < 0.7).nonzero().T

    def train(n):
        for _ in range(n):
            at = (positions + 0.02 * torch.randn_like(positions)).requires_grad_()
            lengths = (at[senders] - at[receivers]).norm(dim=1, keepdim=True)
            waves = torch.sin(torch.arange(1, 9) * lengths) / lengths
            energy = (
                interact(features, senders, receivers, waves, 1 + lengths.cos()).square().mean()
            )
            (gradient,) = torch.autograd.grad(energy, at, create_graph=True)
            rows = [torch.autograd.grad(g, at, retain_graph=True)[0] for g in gradient.flatten()]
            stiffness.append(torch.linalg.eigvalsh(torch.stack(rows).flatten(1))[-1].item())
            positions.sub_(0.01 * gradient.detach())

    return train, [positions]
