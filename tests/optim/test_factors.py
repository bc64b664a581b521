import pytest
import torch

from gradgrad._optim.factors import Normal


@pytest.mark.parametrize("shape", [(500, 300), (300, 500), (9, 5), (5, 9)])
@pytest.mark.parametrize("damping", [1e-6, 1e-17, 1e-22])
def test_solves_far_below_the_rounding_of_the_normal_matrix(shape, damping):
    """The oracle is the singular value decomposition that the matrix is built from."""
    size = min(shape)
    left, right = (torch.linalg.qr(torch.randn(n, size, dtype=torch.float64)).Q for n in shape)
    values = torch.logspace(0, -13, size, dtype=torch.float64)
    matrix = (left * values) @ right.T
    factor = Normal(matrix, torch.Generator().manual_seed(0)).factor(damping)
    move = torch.randn(shape[1], dtype=torch.float64)
    target = matrix @ move
    expected = right @ (values**2 / (values**2 + damping) * (move @ right))

    def assert_close(found):
        """In the damped problem's norm: to 1% of the damping's term, or 1e-7 of the target."""
        error = found - expected
        misfit = (matrix @ error).square().sum() + damping * error.square().sum()
        assert misfit < 1e-4 * damping * move.square().sum() + 1e-14 * target.square().sum()

    assert_close(factor.fit(target))
    assert_close(factor.refit(move, 0 * target))
    # A gradient is rounded in every direction, so near a solution it has to be small.
    residual = left @ (damping**0.5 * torch.randn(size, dtype=torch.float64))
    expected, target = right @ (values / (values**2 + damping) * (residual @ left)), residual
    assert_close(factor.solve(residual @ matrix))
    rank = (values**2 / (values**2 + damping)).sum().item()
    assert factor.rank() == pytest.approx(rank, rel=0.1, abs=1.5)
