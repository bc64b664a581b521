import pytest
import torch

from examples import dynamics, helium


def test_the_closed_form_is_that_of_the_morse_tetrahedron():
    corners = dynamics.nearest_sites(torch.full((3,), 8**-0.5), 4)
    squares = dynamics.frequencies(dynamics.morse, corners).square() / dynamics.STIFFNESS
    torch.testing.assert_close(squares, torch.tensor([1.0, 1, 2, 2, 2, 4]))


def test_the_local_energy_of_two_hydrogen_like_orbitals():
    x = torch.randn(9, 2, 3, dtype=torch.float64)
    energies = helium.local_energy(lambda x: -2 * x.norm(dim=2).sum(1), x)
    torch.testing.assert_close(energies, 1 / (x[:, 0] - x[:, 1]).norm(dim=1) - 4)


@pytest.mark.sweep
def test_dynamics_conserve_the_energy_and_vibrations_match(tmp_path):
    drift, error = dynamics.main(out=tmp_path)
    assert drift < 0.01 and error < 0.03
    assert (tmp_path / "dynamics.png").exists()


@pytest.mark.sweep
def test_helium_reaches_chemical_accuracy():
    energy, error = helium.main()
    assert error < 2e-4 and -3 * error < energy - helium.EXACT < 1.6e-3
