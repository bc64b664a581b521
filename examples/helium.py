"""The ground state of helium by variational Monte Carlo, to within chemical accuracy.

The exact energy is -2.903724 hartree, and chemical accuracy is 0.0016. Walkers sample the square of
a neural wavefunction, and `gg.laplacian` gives the kinetic energy at each of them.
"""

import torch
from torch import nn
from tqdm import trange

import gradgrad as gg

EXACT, CHARGE = -2.903724, 2


def distances(x):
    """Of electrons at `x[walker, electron, axis]`: each from the nucleus, and from each other."""
    first, second = x.unbind(1)
    return first.norm(dim=1), second.norm(dim=1), (first - second).norm(dim=1)


class Wavefunction(nn.Module):
    """Gives log psi, which is the same for both orders of the electrons, as their spins differ.

    The first terms have the exact cusps. The network's inputs are flat there, and leave them be.
    """

    def __init__(self, width=24):
        super().__init__()
        layers = nn.Linear(3, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()
        self.correction = nn.Sequential(*layers, nn.Linear(width, 1, bias=False))
        nn.init.zeros_(self.correction[-1].weight)

    def forward(self, x):
        r1, r2, r12 = distances(x)
        a, b, c = (r * r / (1 + r) for r in (r1, r2, r12))
        correction = self.correction(torch.stack([a + b, (a - b) ** 2 / (1 + a + b), c], 1))
        return -CHARGE * (r1 + r2) + r12 / (2 + 0.6 * r12) + correction[:, 0]


def local_energy(log_psi, x):
    _, slope, laplacian = gg.laplacian(log_psi, full=True)(x)
    r1, r2, r12 = distances(x)
    return -(laplacian + slope.square().sum((1, 2))) / 2 - CHARGE / r1 - CHARGE / r2 + 1 / r12


def walk(log_psi, x, moves=6):
    """Metropolis moves, which keep the walkers distributed as the square of psi."""
    log = log_psi(x)
    for _ in range(moves):
        trial = x + 0.35 * torch.randn_like(x)
        trial_log = log_psi(trial)
        accepts = torch.rand_like(log).log() < 2 * (trial_log - log)
        x, log = torch.where(accepts[:, None, None], trial, x), torch.where(accepts, trial_log, log)
    return x


def main(steps=400, samples=200, walkers=2_048):
    torch.manual_seed(0)
    log_psi = Wavefunction()

    @torch.no_grad()
    @gg.compile
    def sample(x):
        x = walk(log_psi, x)
        return x, local_energy(log_psi, x)

    @gg.compile
    def surrogate(x, energies):
        """Its gradient is the energy's. A rare walker with a huge local energy is clipped."""
        excess = energies - energies.mean()
        bound = 8 * excess.abs().mean()
        excess = excess.clamp(-bound, bound)
        return 2 * ((excess - excess.mean()) * log_psi(x)).mean()

    x = 0.6 * torch.randn(walkers, 2, 3)
    optimizer = torch.optim.Adam(log_psi.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc="training"):
        x, energies = sample(x)
        optimizer.zero_grad()
        surrogate(x, energies).backward()
        optimizer.step()
        schedule.step()

    totals = torch.zeros(walkers, dtype=torch.float64)
    for _ in trange(samples, desc="measuring"):
        x, energies = sample(x)
        totals += energies
    # A walker's samples are correlated, but the walkers are independent of each other.
    energy, error = (totals / samples).mean().item(), (totals / samples).std().item() / walkers**0.5
    print(f"energy {energy:.5f} ± {error:.5f} hartree; the exact one is {EXACT}")
    return energy, error


if __name__ == "__main__":
    main()
