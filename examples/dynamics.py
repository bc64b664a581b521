"""Train a potential on Morse clusters, run molecular dynamics with it, and find its vibrations.

The forces are the exact gradient of the learnt energy, so the dynamics conserve it. Four atoms of
unit mass at the corners of a tetrahedron, with bonds of stiffness k, vibrate at the square roots of
k, k, 2k, 2k, 2k and 4k.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn
from tqdm import trange

import gradgrad as gg

CUTOFF, STEEPNESS = 2.2, 4.0
STIFFNESS = 2 * STEEPNESS**2  # Of a bond at its resting length, which is 1.

_GRID = torch.cartesian_prod(*[torch.arange(-3.0, 4)] * 3)
SITES = _GRID[_GRID.sum(1) % 2 == 0] / 2**0.5  # A face-centred cubic lattice.


def nearest_sites(centre, count):
    return SITES[(SITES - centre).norm(dim=1).argsort()[:count]]


def neighbours(position):
    return (torch.cdist(position, position) < CUTOFF).fill_diagonal_(False).nonzero().T.contiguous()


def lengths(position, pairs):
    return (position[pairs[0]] - position[pairs[1]]).norm(dim=1, keepdim=True)


def morse(position, pairs):
    return ((1 - torch.exp(STEEPNESS * (1 - lengths(position, pairs)))).square() - 1).sum() / 2


def random_batch(clusters=12):
    """The positions, pairs and true forces of some shaken clusters, which lie far apart."""
    parts = [nearest_sites(torch.rand(3), int(torch.randint(3, 14, ()))) for _ in range(clusters)]
    position = torch.cat([part + 10 * i for i, part in enumerate(parts)])
    position += 0.045 * torch.randn_like(position)
    pairs = neighbours(position)
    return position, pairs, -gg.grad(morse)(position, pairs)


class Potential(nn.Module):
    """Messages fade to zero at the cutoff, so the energy is smooth as neighbours come and go."""

    def __init__(self, width=32):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.5, CUTOFF, 16))
        self.message = nn.Sequential(nn.Linear(16, width), nn.SiLU(), nn.Linear(width, width))
        self.pairwise = nn.Linear(width, 1)
        self.embedded = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))

    def forward(self, position, pairs):
        r = lengths(position, pairs)
        fade = (1 - (r / CUTOFF) ** 4).square() / r**4
        messages = fade * self.message(torch.exp(-10 * (r - self.centres).square()))
        sums = messages.new_zeros(position.shape[0], messages.shape[1])
        sums = sums.index_add(0, pairs[0], messages)
        return (self.pairwise(sums) + 0.1 * self.embedded(sums / 8)).sum()


def train(model, steps):
    batches = [random_batch() for _ in range(40)]
    loss = gg.compile(lambda x, pairs, force: (gg.grad(model)(x, pairs) + force).square().mean())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in trange(steps, desc="training"):
        optimizer.zero_grad()
        loss(*batches[step % len(batches)]).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def simulate(model, steps, interval=0.01):
    """Velocity Verlet on 19 atoms. Gives the potential and the kinetic energy at each step."""
    evaluate = gg.compile(gg.value_and_grad(model))
    position = nearest_sites(torch.zeros(3), 19)
    velocity, history = 0.5 * torch.randn_like(position), []
    _, slope = evaluate(position, neighbours(position))
    for _ in trange(steps, desc="dynamics"):
        velocity = velocity - interval / 2 * slope
        position = position + interval * velocity
        energy, slope = evaluate(position, neighbours(position))
        velocity = velocity - interval / 2 * slope
        history.append([energy.item(), velocity.square().sum().item() / 2])
    return torch.tensor(history).T


def frequencies(model, position):
    """From the Hessian, a row at a time. The compiler turns the loop into one batch."""

    @gg.compile
    def hessian(position, pairs):
        position = position.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(position, pairs), position, create_graph=True)
        rows = [torch.autograd.grad(s, position, retain_graph=True)[0] for s in slope.flatten()]
        return torch.stack(rows).flatten(1)

    # The first six modes move or turn the whole cluster.
    return torch.linalg.eigvalsh(hessian(position, neighbours(position)))[6:].sqrt()


def main(training_steps=1_500, dynamics_steps=500, out="out"):
    torch.manual_seed(0)
    model = Potential()
    train(model, training_steps)
    model.requires_grad_(False)
    potential, kinetic = simulate(model, dynamics_steps)
    drift = ((potential + kinetic).std() / kinetic.std()).item()
    print(f"The total energy varies {drift:.2%} as much as the kinetic energy.")
    found = frequencies(model, nearest_sites(torch.full((3,), 8**-0.5), 4))
    exact = (STIFFNESS * torch.tensor([1.0, 1, 2, 2, 2, 4])).sqrt()
    for name, values in (("learnt", found), ("exact", exact)):
        print(f"{name:6} frequencies:", *(f"{value:6.3f}" for value in values))

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    energies = {"potential": potential, "kinetic": kinetic, "total": potential + kinetic}
    for name, energy in energies.items():
        left.plot((energy - energy[0]).numpy(), label=name)
    left.set(xlabel="step", ylabel="change in energy")
    right.plot(exact.numpy(), "_", markersize=25, label="closed form")
    right.plot(found.numpy(), "o", label="learnt")
    right.set(xlabel="mode of the tetrahedron", ylabel="angular frequency")
    for panel in (left, right):
        panel.legend()
    picture = Path(out) / "dynamics.png"
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture)
    plt.close(figure)
    print(f"saved {picture}")
    return drift, (found / exact - 1).abs().max().item()


if __name__ == "__main__":
    main()
