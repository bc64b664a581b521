import pytest
import torch

from gradgrad._optim.sketch import Sketch
from tests.optim.cases import Setting, differences, linearised


def as_matrix(sketch, count):
    return torch.stack([sketch(unit) for unit in torch.eye(count, dtype=torch.float64)], 1)


@pytest.mark.parametrize("height", [3, 40])
@pytest.mark.parametrize("name", ["joined", "periodic", "reparametrised", "centred"])
def test_the_rows_are_the_sketch_of_the_jacobian_and_the_gradient_is_exact(name, height):
    setting = Setting()
    residuals = getattr(setting, name)
    linear, jacobian = (f(residuals, setting.parameters) for f in (linearised, differences))
    sketch = Sketch(linear.groups, height, 5, torch.Generator().manual_seed(0))
    rows, gradient = linear.sketched(sketch)
    expected = as_matrix(sketch, len(jacobian)) @ jacobian, linear.residual @ jacobian
    torch.testing.assert_close((rows, gradient), expected, rtol=1e-6, atol=1e-8)


def test_on_average_a_sketch_keeps_every_inner_product():
    groups, generator = torch.arange(12).split([9, 3]), torch.Generator().manual_seed(0)
    maps = torch.stack([as_matrix(Sketch(groups, 5, 0, generator), 12) for _ in range(150)])
    assert ((maps.mT @ maps).mean(0) - torch.eye(12)).abs().max() < 0.15
