"""Fit a force field to the energies and forces of Lennard-Jones clusters of 4 to 13 atoms.

Forces are the gradient of the learnt energy. Batches differ in their numbers of clusters, atoms
and pairs, and one trace serves them all: with `max_traces=1` and `strict=True`, a second raises.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn
from tqdm import trange

import gradgrad as gg


def lennard_jones(distance):
    return 4 * (distance**-12 - distance**-6)


def distances(position, pairs):
    return (position[pairs[0]] - position[pairs[1]]).norm(dim=1, keepdim=True)


def random_batch():
    """Positions, ordered pairs of atoms, each atom's cluster, and the true energies and forces."""
    sizes = torch.randint(4, 14, (int(torch.randint(6, 12, ())),))
    cluster = torch.repeat_interleave(sizes)
    # Atoms sit near sites of a cubic grid, which keeps them out of one another's hard cores.
    sites = 1.2 * torch.cartesian_prod(*[torch.arange(3.0)] * 3)
    position = torch.cat([sites[torch.randperm(27)[:size]] for size in sizes])
    position += 0.2 * (torch.rand_like(position) - 0.5)
    pairs = (cluster[:, None] == cluster).fill_diagonal_(False).nonzero().T.contiguous()

    def energies(position):
        halves = lennard_jones(distances(position, pairs))[:, 0] / 2
        each = torch.zeros(len(sizes)).index_add(0, cluster[pairs[0]], halves)
        return each.sum(), each

    slope, energy = gg.grad(energies, has_aux=True)(position)
    return position, pairs, cluster, energy, -slope


class ForceField(nn.Module):
    """Each atom sums messages from its neighbours, and turns the sum into its share of energy."""

    def __init__(self, width=32):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.2, 1.05, 16))
        self.message = nn.Sequential(nn.Linear(16, width), nn.SiLU(), nn.Linear(width, width))
        self.energy = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))

    def forward(self, position, pairs):
        closeness = 1 / distances(position, pairs)
        messages = self.message(torch.exp(-100 * (closeness - self.centres).square()))
        sums = messages.new_zeros(position.shape[0], messages.shape[1])
        return self.energy(sums.index_add(0, pairs[0], messages * closeness**2))[:, 0]


def errors(model, position, pairs, cluster, energy, force):
    def total(position):
        shares = model(position, pairs)
        return shares.sum(), shares

    slope, shares = gg.grad(total, has_aux=True)(position)
    return torch.zeros_like(energy).index_add(0, cluster, shares) - energy, -slope - force


def train(batches, force_weight, steps):
    torch.manual_seed(1)
    model = ForceField()

    @gg.compile(max_traces=1, strict=True)
    def loss(*batch):
        energy_error, force_error = errors(model, *batch)
        return energy_error.square().mean() + force_weight * force_error.square().mean()

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in trange(steps, desc=f"force weight {force_weight}"):
        optimizer.zero_grad()
        loss(*batches[step % len(batches)]).backward()
        optimizer.step()
        schedule.step()
    return model


def main(steps=1_500, out="out"):
    torch.manual_seed(0)
    seen, unseen = [random_batch() for _ in range(12)], [random_batch() for _ in range(12)]
    forces, results = torch.cat([batch[-1] for batch in unseen]).flatten(), {}
    figure, panels = plt.subplots(1, 2, figsize=(9, 4.5), layout="constrained", sharey=True)
    methods = {"energies alone": 0.0, "energies and forces": 10.0}
    for panel, (name, force_weight) in zip(panels, methods.items(), strict=True):
        model = train(seen, force_weight, steps)
        with torch.no_grad():
            found = [errors(model, *batch) for batch in unseen]
        in_energy, in_force = (torch.cat(each).flatten() for each in zip(*found, strict=True))
        results[name] = [error.square().mean().sqrt().item() for error in (in_energy, in_force)]
        panel.scatter(forces.numpy(), (forces + in_force).numpy(), s=3, alpha=0.4)
        panel.axline((0, 0), slope=1, color="black", linewidth=0.5)
        panel.set(title=name, xlabel="true force", ylabel="predicted force")
    print(f"RMS errors on held-out clusters, whose forces have an RMS of {forces.std():.2f}:")
    for name, (in_energy, in_force) in results.items():
        print(f"{name:20} energy {in_energy:.3f}, force {in_force:.3f}")
    picture = Path(out) / "force_field.png"
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture)
    plt.close(figure)
    print(f"saved {picture}")
    return results


if __name__ == "__main__":
    main()
