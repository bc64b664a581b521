"""Force fields, trained on energies and forces. Each batch has other numbers of atoms and edges."""

from types import SimpleNamespace

import numpy as np
import torch

_ELEMENTS = [1, 6, 7, 8]
_CUTOFF = 4.0


def _cluster():
    """8 to 24 atoms near the sites of a lattice, under a Morse potential."""
    sites, size = (
        1.6 * torch.cartesian_prod(*[torch.arange(3.0)] * 3),
        int(torch.randint(8, 25, ())),
    )
    at = sites[torch.randperm(len(sites))[:size]] + 0.15 * torch.randn(size, 3)
    edges = (torch.cdist(at, at) < _CUTOFF).fill_diagonal_(False).nonzero().T.contiguous()

    def potential(at):
        lengths = (at[edges[0]] - at[edges[1]]).norm(dim=1)
        return 0.05 * ((1 - torch.exp(1.6 - lengths)).square() - 1).sum()

    slope, energy = torch.func.grad_and_value(potential)(at)
    kinds = torch.randint(len(_ELEMENTS), (size,))
    return SimpleNamespace(kinds=kinds, at=at, edges=edges, energy=energy[None], forces=-slope)


def _batches(clusters, size):
    generator = torch.Generator().manual_seed(1)
    while True:
        chosen = [
            clusters[i] for i in torch.randperm(len(clusters), generator=generator)[:size].tolist()
        ]
        sizes = torch.tensor([len(each.at) for each in chosen])
        starts = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
        fields = "kinds", "at", "energy", "forces"
        yield SimpleNamespace(
            **{name: torch.cat([getattr(each, name) for each in chosen]) for name in fields},
            edges=torch.cat([c.edges + start for c, start in zip(chosen, starts, strict=False)], 1),
            owners=torch.repeat_interleave(sizes),
            starts=starts,
        )


def _trainer(model, predict, batches):
    parameters, log = [p for p in model.parameters() if p.requires_grad], []
    optimizer = torch.optim.Adam(parameters, 1e-3)

    def train(n):
        for _, batch in zip(range(n), batches, strict=False):
            energy, forces = predict(batch)
            loss = (energy - batch.energy).square().mean()
            loss = loss + 10 * (forces - batch.forces).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log.append(loss.item())

    return train, parameters


def schnet():
    """PyTorch Geometric's, with three interactions of 64 features, on batches of 16."""
    from torch_geometric.nn.models import SchNet

    torch.manual_seed(0)
    batches = _batches([_cluster() for _ in range(128)], 16)
    model, elements = SchNet(64, 64, 3, num_gaussians=25, cutoff=_CUTOFF), torch.tensor(_ELEMENTS)

    def predict(batch):
        # The loader knows the edges, so the model needs no C extension to find them.
        def graph(at, owners):
            return batch.edges, (at[batch.edges[0]] - at[batch.edges[1]]).norm(dim=-1)

        vars(model)["interaction_graph"] = graph
        at = batch.at.requires_grad_()
        energy = model(elements[batch.kinds], at, batch.owners).squeeze(-1)
        return energy, -torch.autograd.grad(energy.sum(), at, create_graph=True)[0]

    return _trainer(model, predict, batches)


def mace():
    """MACE as it ships, with tensor products in TorchScript, on batches of 5."""
    # Importing MACE first lets this release of e3nn load its constants.
    from mace.modules import ScaleShiftMACE, interaction_classes  # noqa: I001
    from e3nn.o3 import Irreps

    torch.manual_seed(0)
    batches = _batches([_cluster() for _ in range(128)], 5)
    model = ScaleShiftMACE(
        atomic_numbers=_ELEMENTS,
        num_elements=len(_ELEMENTS),
        atomic_energies=np.zeros(len(_ELEMENTS)),
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
        r_max=_CUTOFF,
        avg_num_neighbors=14.0,
        num_bessel=8,
        num_polynomial_cutoff=5,
        num_interactions=2,
        interaction_cls_first=interaction_classes["RealAgnosticInteractionBlock"],
        interaction_cls=interaction_classes["RealAgnosticResidualInteractionBlock"],
        max_ell=2,
        correlation=3,
        hidden_irreps=Irreps("32x0e + 32x1o"),
        MLP_irreps=Irreps("16x0e"),
        gate=torch.nn.functional.silu,
    )

    def predict(batch):
        graph = {
            "node_attrs": torch.eye(len(_ELEMENTS))[batch.kinds],
            "positions": batch.at,
            "edge_index": batch.edges,
            "batch": batch.owners,
            "ptr": batch.starts,
            "cell": torch.zeros(3 * len(batch.energy), 3),
            **{name: torch.zeros(batch.edges.shape[1], 3) for name in ("shifts", "unit_shifts")},
        }
        found = model(graph, training=True)
        return found["energy"], found["forces"]

    return _trainer(model, predict, batches)
