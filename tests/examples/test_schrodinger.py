import torch

from examples import schrodinger
from tests.oracles import slope


def test_the_packet_meets_its_equation():
    xt, (along_x, along_t) = schrodinger.points(*torch.rand(2, 30).double()), torch.eye(2).double()
    psi_t = slope(lambda s: schrodinger.exact(xt + s * along_t))
    psi_xx = slope(lambda s: slope(lambda r: schrodinger.exact(xt + (r + s) * along_x)))
    assert (1j * psi_t + psi_xx / 2).abs().max() < 1e-7


def test_training(tmp_path):
    assert schrodinger.main(rounds=4, count=300, out=tmp_path) < 0.1
    assert (tmp_path / "schrodinger.png").exists()
