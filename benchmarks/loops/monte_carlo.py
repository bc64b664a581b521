"""Variational Monte Carlo for lithium hydride, with a small wavefunction in the manner of FermiNet.

An iteration makes five Metropolis moves of 128 walkers. The kinetic energy then takes one
`autograd.grad` for each of the 12 coordinates, and is a constant of the loss.
"""

import torch
from torch import nn

_BOND, _EACH_SPIN, _ELECTRONS, _WALKERS, _DETERMINANTS = 3.015, 2, 4, 128, 2
_NUCLEI = torch.tensor([[0.0, 0.0, 0.0], [0.0, 0.0, _BOND]])
_CHARGES = torch.tensor([3.0, 1.0])
_PAIRS = torch.ones(_ELECTRONS, _ELECTRONS).triu(1).bool()


def _separations(walkers):
    """From each nucleus and from each other electron: the vector, and then its length."""
    electrons, own = walkers.view(-1, _ELECTRONS, 3), torch.eye(_ELECTRONS)
    to_nuclei = electrons[:, :, None] - _NUCLEI
    to_others = electrons[:, :, None] - electrons[:, None]
    between = (to_others + own[..., None]).norm(dim=-1) * (1 - own)
    return to_nuclei, to_nuclei.norm(dim=-1), to_others, between


class _LogAmplitude(nn.Module):
    def __init__(self, width=32, pair_width=8):
        super().__init__()
        orbitals = _DETERMINANTS * _EACH_SPIN
        self.first = nn.Linear(3 * 8 + 2 * 4, width)
        self.second = nn.Linear(3 * width + 2 * pair_width, width)
        self.for_pairs = nn.Linear(4, pair_width)
        self.for_spins = nn.ModuleList(nn.Linear(width, orbitals) for _ in range(2))
        self.exponents = nn.Parameter(torch.ones(len(_NUCLEI), orbitals))
        self.cusp = nn.Parameter(torch.ones(()))

    @staticmethod
    def _with_means(singles, pairs):
        by_spin = [part.mean(1, keepdim=True) for part in singles.split(_EACH_SPIN, 1)]
        partners = [part.mean(2) for part in pairs.split(_EACH_SPIN, 2)]
        return torch.cat([singles, *(mean.expand_as(singles) for mean in by_spin), *partners], -1)

    def forward(self, walkers):
        to_nuclei, radii, to_others, between = _separations(walkers)
        singles = torch.cat([to_nuclei, radii[..., None]], -1).flatten(2)
        pairs = torch.cat([to_others, between[..., None]], -1)
        singles = self.first(self._with_means(singles, pairs)).tanh()
        singles = self.second(self._with_means(singles, self.for_pairs(pairs).tanh())).tanh()
        envelopes = torch.exp(-radii[..., None] * self.exponents.abs()).sum(2)
        spins = singles.split(_EACH_SPIN, 1), envelopes.split(_EACH_SPIN, 1)
        signs, logs = 1, 0
        for layer, features, envelope in zip(self.for_spins, *spins, strict=True):
            orbitals = (layer(features) * envelope).view(len(walkers), _EACH_SPIN, -1, _EACH_SPIN)
            sign, log = torch.linalg.slogdet(orbitals.transpose(1, 2))
            signs, logs = signs * sign, logs + log
        largest = logs.amax(1, keepdim=True).detach()
        total = (signs * (logs - largest).exp()).sum(1).abs().log() + largest[:, 0]
        return total - (0.5 * self.cusp**2 / (self.cusp + between[:, _PAIRS])).sum(1)


def _local_energy(log_amplitude, walkers):
    _, radii, _, between = _separations(walkers)
    potential = (1 / between[:, _PAIRS]).sum(1) - (_CHARGES / radii).sum((1, 2)) + 3 / _BOND
    at = walkers.detach().requires_grad_()
    (drift,) = torch.autograd.grad(log_amplitude(at).sum(), at, create_graph=True)
    laplacian = sum(
        torch.autograd.grad(drift[:, i].sum(), at, retain_graph=True)[0][:, i]
        for i in range(at.shape[1])
    )
    return potential - 0.5 * (laplacian + drift.square().sum(1)).detach()


@torch.no_grad()
def _moved(log_amplitude, walkers):
    logs = log_amplitude(walkers)
    for _ in range(5):
        proposed = walkers + 0.2 * torch.randn_like(walkers)
        proposed_logs = log_amplitude(proposed)
        is_taken = torch.rand(_WALKERS).log() < 2 * (proposed_logs - logs)
        walkers = proposed.where(is_taken[:, None], walkers)
        logs = proposed_logs.where(is_taken, logs)
    return walkers


def make():
    torch.manual_seed(0)
    log_amplitude, log = _LogAmplitude(), []
    optimizer = torch.optim.Adam(log_amplitude.parameters(), 1e-3)
    walkers = (_NUCLEI[[0, 1, 0, 0]] + torch.randn(_WALKERS, _ELECTRONS, 3)).flatten(1)

    def train(n):
        nonlocal walkers
        for _ in range(n):
            walkers = _moved(log_amplitude, walkers)
            energies = _local_energy(log_amplitude, walkers)
            centre = energies.median()
            margin = 5 * (energies - centre).abs().mean()
            clipped = energies.clamp(centre - margin, centre + margin)
            loss = 2 * ((clipped - clipped.mean()) * log_amplitude(walkers)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log.append(energies.mean().item())

    return train, [*log_amplitude.parameters()]
