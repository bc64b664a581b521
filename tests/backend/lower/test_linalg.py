"""Small matrices in native code. LAPACK is the oracle for values, closed forms for derivatives."""

import math

import pytest
import torch

import gradgrad as gg
from gradgrad._backend.program import BadIndex
from tests.backend.harness import Compiled

pytestmark = pytest.mark.usefixtures("on_each_target")

aten = torch.ops.aten


def matrices(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def assert_native(function, *args, **options):
    compiled = Compiled(function, *args, **options).check()
    assert set(compiled.left_to_pytorch) <= {aten._linalg_check_errors.default}
    return compiled


@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_the_factors_are_lapacks(size):
    assert_native(torch.linalg.lu_factor_ex, matrices(21, 2, size, size), dynamic=False)


def test_singular_matrices_and_ties():
    x = torch.tensor(
        [
            [[0.0, 1, 2], [0, 3, 4], [0, 5, 7]],
            [[1, 2, 4], [2, 4, 8], [1, 0, 1]],  # No order of elimination rounds here.
            [[-1, 2, 0], [1, 0, 0], [1, 1, 0]],
            [[0, 0, 1], [0, 1, 0], [1, 0, 0]],
            [[0, 0, 0], [0, 0, 0], [0, 0, 0]],
        ]
    )
    assert_native(torch.linalg.lu_factor_ex, x, dynamic=False)
    assert_native(torch.linalg.slogdet, x, dynamic=False)


def test_a_nan_spoils_only_its_own_matrix():
    x = matrices(9, 3, 3)
    x.flatten(1).diagonal()[:8] = math.nan
    (found,) = Compiled(lambda x: torch.linalg.slogdet(x)[1], x, dynamic=False)()
    assert found[:8].isnan().all()
    torch.testing.assert_close(found[8], x[8].det().abs().log())


@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize("adjoint", [True, False])
def test_solving_with_given_factors(left, adjoint):
    lu, pivots = torch.linalg.lu_factor(matrices(9, 1, 4, 4))
    b = matrices(2, 4, 3) if left else matrices(2, 3, 4)

    def solve(lu, pivots, b):
        return torch.linalg.lu_solve(lu, pivots, b, left=left, adjoint=adjoint)

    assert_native(solve, lu, pivots, b, dynamic=False)


SOLUTIONS = {
    "a vector each": lambda a, b: torch.linalg.solve(a, b[..., 0]),
    "one vector": lambda a, b: torch.linalg.solve(a, b[0, :, 0]),
    "one matrix": lambda a, b: torch.linalg.solve(a[0], b),
    "on the right": lambda a, b: torch.linalg.solve(a, b.mT, left=False),
    "inverse": lambda a, b: torch.linalg.inv(a) @ b,
}


@pytest.mark.parametrize("solution", SOLUTIONS.values(), ids=SOLUTIONS)
def test_solutions_and_their_gradients(solution):
    a, b = matrices(11, 3, 3).requires_grad_(), matrices(11, 3, 2).requires_grad_()
    assert_native(lambda a, b: solution(a, b).atan().sum(), a, b, dynamic=False)


@pytest.mark.parametrize("size", [3, 17])
@pytest.mark.parametrize("transposes", [False, True])
def test_the_gradient_of_slogdet_does_not_depend_on_how_a_back_end_lays_it_out(size, transposes):
    def loss(x):
        matrix = (2 * x).mT
        return torch.linalg.slogdet(matrix.contiguous() if transposes else matrix)[1].sum()

    x = matrices(9, size, size).requires_grad_()
    gg.compile(loss, strict=True)(x).backward()
    torch.testing.assert_close(x.grad, x.detach().inverse().mT)


def test_a_second_derivative_of_slogdet_is_one_region():
    def curvature(x, v):
        (slope,) = torch.autograd.grad(torch.linalg.slogdet(x)[1].sum(), x, create_graph=True)
        return torch.autograd.grad(slope, x, v)

    x, v = matrices(64, 4, 4).requires_grad_(), matrices(64, 4, 4)
    compiled, inverse = Compiled(curvature, x, v, dynamic=False), x.detach().inverse()
    torch.testing.assert_close(compiled()[0], -(inverse @ v @ inverse).mT)
    assert [region.rows for region in compiled.regions if region.rows != 1] == [64]


def test_bad_input_raises_pytorchs_error():
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        gg.compile(lambda a: torch.linalg.inv(a * 2).sum())(torch.ones(9, 2, 2, requires_grad=True))
    lu, pivots = torch.linalg.lu_factor(matrices(9, 2, 2))
    # A program on a GPU leaves it to its caller to find PyTorch's words.
    error, words = (
        (BadIndex, "bounds") if Compiled.device.type == "cuda" else (RuntimeError, "ivots")
    )
    with pytest.raises(error, match=words):
        Compiled(torch.linalg.lu_solve, lu, pivots + 2, lu, dynamic=False)()
