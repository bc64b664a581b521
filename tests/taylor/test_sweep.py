"""Every operator and layer that PyTorch lists, through `gg.taylor` and `gg.laplacian`."""

import pytest
import torch

import gradgrad as gg
from gradgrad._diagnose.differences import Curve
from gradgrad.errors import NotDifferentiableError
from tests.twins.opdb import LAYERS, OPERATORS, layer_cases, operator_cases

pytestmark = [pytest.mark.sweep, pytest.mark.filterwarnings("ignore")]

KNOWN_GAPS = {
    **dict.fromkeys(["sparse.sampled_addmm", "sparse.mm.reduce", "to_sparse"], "it raises"),
    **dict.fromkeys(["linalg.eig", "linalg.eigvals"], "complex eigenvectors have no fixed phase"),
    **dict.fromkeys(["normal", "normal.number_mean"], "a draw is a constant to PyTorch"),
    "as_strided.partial_views": "it reads outside the copy that it is given",
}


TIED = pytest.mark.xfail(raises=NotDifferentiableError, reason="a sample's singular values tie")
MARKS = {name: pytest.mark.xfail(reason=reason) for name, reason in KNOWN_GAPS.items()}
MARKS |= dict.fromkeys(["linalg.lstsq", "linalg.norm.subgradients_at_zero"], TIED)


def marked(names):
    return [pytest.param(name, marks=MARKS.get(name, ())) for name in names]


def derivatives(curve, at, order):
    point = curve.origin + at
    with torch.no_grad():
        return [float(d) for d in gg.taylor(curve, point, torch.ones_like(point), order)]


def agrees(a, b, below, tolerance):
    return abs(a - b) <= tolerance * max(abs(a), abs(b), abs(below), 1e-2)


def judged(case):
    """Assert orders 1 to 3. False if the case lies on a kink, or is not in float64."""
    with gg.higher_order():
        curve = Curve(case.f, case.inputs)
    if set(curve.dtypes) != {torch.float64}:
        return False
    found, sides = derivatives(curve, 0.0, 3), {}
    for k in range(3):
        for step in (1e-5, 1e-7, 1e-3):
            if step not in sides:
                sides[step] = [derivatives(curve, at, 2) for at in (-step, step)]
            left, right = sides[step]
            if agrees(found[k + 1], (right[k] - left[k]) / (2 * step), found[k], 1e-6):
                break
        else:
            left, right = sides[1e-5]
            slopes = (found[k] - left[k]) / 1e-5, (right[k] - found[k]) / 1e-5
            finer = (sides[1e-7][1][k] - sides[1e-7][0][k]) / 2e-7
            # At a kink the two sides disagree, and at a jump two lengths of step do.
            is_smooth = agrees(*slopes, 0, 1e-2) and agrees(slopes[0], finer, 0, 1e-2)
            assert not is_smooth, f"order {k + 1} of {case.description}"
            return False
    # The same through stacked directions: along (1, 2), the Laplacian is 5 times order 2.
    with torch.no_grad():
        laplacian = gg.laplacian(lambda x: curve(x[0, 0] + 2 * x[0, 1])[None])
        stacked = float(laplacian(curve.origin.expand(1, 2)))
    assert agrees(stacked, 5 * found[2], found[1], 1e-8), f"Laplacian of {case.description}"
    return True


@pytest.mark.parametrize("name", marked(OPERATORS))
def test_operator(name):
    if not any([judged(case) for case in operator_cases(name, 3)]):  # noqa: C419
        pytest.skip("finite differences cannot judge any of its samples")


@pytest.mark.parametrize("name", marked(LAYERS))
def test_layer(name):
    if not any([judged(case) for case in layer_cases(name, 1)]):  # noqa: C419
        pytest.skip("finite differences cannot judge any of its samples")
