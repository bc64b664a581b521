"""Exported force fields and residuals, run in a process that cannot import gradgrad."""

import subprocess
import sys

import pytest
import torch
from torch.export import Dim

import gradgrad as gg
from tests.oracles import input_gradient, slope, tanh_network

ATOMS, EDGES = Dim("atoms"), Dim("edges")
BOX = 9.0

DEPLOYED = """
import sys
sys.modules["gradgrad"] = None
import torch

folder, packaged = sys.argv[1], sys.argv[2] == "True"
program = torch.export.load(f"{folder}/program.pt2")
run = program.module()
if packaged:
    package = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}/aot.pt2")
    run = torch._inductor.aoti_load_package(package)
with torch.no_grad():
    torch.save([run(*args) for args in torch.load(f"{folder}/calls.pt")], f"{folder}/results.pt")
"""


def deployed(program, calls, folder, packaged):
    torch.export.save(program, folder / "program.pt2")
    torch.save(calls, folder / "calls.pt")
    subprocess.run([sys.executable, "-c", DEPLOYED, folder, str(packaged)], check=True)
    return torch.load(folder / "results.pt")


def cluster(count):
    """Kinds, positions, and the pairs within the cutoff."""
    positions = 4 * torch.rand(count, 3, dtype=torch.float64)
    near = (torch.cdist(positions, positions) < 3.5) & ~torch.eye(count, dtype=torch.bool)
    return torch.randint(2, (count,)), positions, near.nonzero().T.contiguous()


def assert_deploys(outputs, energy, folder, packaged):
    """`outputs` gives energy, forces and stress. Finite differences of `energy` are the oracle."""
    shapes = {0: ATOMS}, {0: ATOMS}, {1: EDGES}
    program = gg.export(outputs, cluster(5), dynamic_shapes=shapes)
    calls = [cluster(count) for count in (1, 3, 8)]
    results = deployed(program, calls, folder, packaged)
    for (kinds, x, pairs), (value, forces, stress) in zip(calls, results, strict=True):
        move, strain = torch.randn_like(x), torch.randn(3, 3, dtype=x.dtype)
        strain = strain + strain.T

        def rate(direction, kinds=kinds, x=x, pairs=pairs):
            return slope(lambda s: energy(kinds, x + s * direction, pairs).sum().detach(), 1e-4)

        torch.testing.assert_close(value, energy(kinds, x, pairs).detach())
        torch.testing.assert_close(-(forces * move).sum(), rate(move))
        torch.testing.assert_close((stress * strain).sum() * BOX**3, rate(x @ strain))
    assert results[-1][1].abs().max() > 1e-4


PACKAGED = pytest.param(True, marks=pytest.mark.sweep)


def test_a_sum_keeps_its_factor_where_inductor_cannot_drop_it():
    a, c = torch.randn(3, 3), torch.randn(3, 3)
    program = gg.export(lambda a, c: torch.add(a @ a, c, alpha=-2).sub(c, alpha=3), (a, c))
    assert not any("alpha" in node.kwargs for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(a, c), a @ a - 5 * c)


@pytest.mark.parametrize("packaged", [False, PACKAGED])
def test_a_residual(packaged, tmp_path):
    net = tanh_network(2, 8, 8, 1)

    def residual(xt):
        u, u_t, u_x, u_xx = gg.partials(net, "x t -> u", "u, u_t, u_x, u_xx")(xt)
        return u_t + u * u_x - 0.1 * u_xx

    program = gg.export(residual, (torch.rand(4, 2).double(),), dynamic_shapes=({0: Dim("n")},))
    xt, along_x = torch.rand(7, 2).double(), torch.tensor([1.0, 0.0]).double()
    u_x, u_t = input_gradient(net, xt).unbind(1)
    u_xx = slope(lambda s: input_gradient(net, xt + s * along_x)[:, 0])
    (found,) = deployed(program, [(xt,)], tmp_path, packaged)
    torch.testing.assert_close(found.flatten(), u_t + net(xt)[:, 0] * u_x - 0.1 * u_xx)


@pytest.mark.sweep
@pytest.mark.parametrize("packaged", [False, True])
def test_schnet(packaged, tmp_path):
    models, current = pytest.importorskip("torch_geometric.nn.models"), {}

    def graph(x, batch):
        first, second = current["pairs"]
        return current["pairs"], (x[first] - x[second]).norm(dim=-1)

    model = models.SchNet(8, 8, 2, 6, cutoff=3.5, interaction_graph=graph).double()

    def energy(kinds, x, pairs):
        current["pairs"] = pairs
        return model(kinds + 1, x)

    def outputs(kinds, x, pairs):
        strain = x.new_zeros(3, 3, requires_grad=True)
        value = energy(kinds, x.requires_grad_() + x @ strain, pairs)
        gradient, virial = torch.autograd.grad(value.sum(), [x, strain])
        return value, -gradient, virial / BOX**3

    assert_deploys(outputs, energy, tmp_path, packaged)


@pytest.mark.sweep
@pytest.mark.parametrize("packaged", [False, True])
def test_mace(packaged, tmp_path):
    modules = pytest.importorskip("mace.modules")
    irreps, blocks = pytest.importorskip("e3nn.o3").Irreps, modules.interaction_classes
    model = modules.ScaleShiftMACE(
        r_max=3.5,
        num_bessel=4,
        num_polynomial_cutoff=5,
        max_ell=1,
        correlation=2,
        interaction_cls_first=blocks["RealAgnosticInteractionBlock"],
        interaction_cls=blocks["RealAgnosticResidualInteractionBlock"],
        num_interactions=2,
        num_elements=2,
        atomic_numbers=[1, 8],
        hidden_irreps=irreps("4x0e + 4x1o"),
        MLP_irreps=irreps("4x0e"),
        gate=torch.nn.functional.silu,
        atomic_energies=torch.zeros(2).numpy(),
        avg_num_neighbors=4.0,
        atomic_inter_scale=1.0,
        atomic_inter_shift=0.0,
    ).double()

    def outputs(kinds, x, pairs):
        shifts = x.new_zeros(pairs.shape[1], 3)
        data = {
            "positions": x,
            "node_attrs": torch.eye(2, dtype=x.dtype)[kinds],
            "edge_index": pairs,
            "shifts": shifts,
            "unit_shifts": shifts,
            "cell": BOX * torch.eye(3, dtype=x.dtype),
            "batch": torch.zeros_like(kinds),
            "ptr": torch.arange(2) * x.shape[0],
        }
        result = model(data, compute_stress=True)
        return result["energy"], result["forces"], result["stress"][0]

    assert_deploys(
        outputs, lambda kinds, x, pairs: outputs(kinds, x.clone(), pairs)[0], tmp_path, packaged
    )
