"""Decompositions at equal values: the right derivative, or an error that names the line."""

import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gradgrad as gg
from gradgrad.errors import NotDifferentiableError
from tests.oracles import eager_and_compiled, input_gradient, slope

pytestmark = pytest.mark.filterwarnings("error:gg.compile")


def weighted(matrix):
    return (matrix * torch.arange(matrix.numel()).view_as(matrix).cos()).sum()


def rotation(matrix):
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    return weighted(left @ right)


def old_rotation(matrix):
    left, _, right = matrix.svd()
    return weighted(left @ right.mT)


def stretch(matrix):
    left, values, right = torch.linalg.svd(matrix)
    return weighted(left * values.log() @ right)


def root(matrix):
    values, vectors = torch.linalg.eigh(matrix @ matrix.mT)
    return weighted(vectors * values.sqrt() @ vectors.mT)


def energy(matrix):
    return (torch.linalg.svdvals(matrix) - 0.5).pow(3).sum()


def nuclear(matrix):
    return torch.linalg.matrix_norm(matrix, "nuc") ** 2


def tied(gap=0.0, rows=3, columns=3):
    left, right = (torch.linalg.qr(torch.randn(n, 3).double())[0] for n in (rows, columns))
    return left * (1 + gap * torch.arange(3.0).double()) @ right.mT


@pytest.mark.parametrize("f", [rotation, old_rotation])
@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (3, 5)])
@pytest.mark.parametrize("gap", [0, 1e-13, 1e-8, 0.3])
def test_the_nearest_rotation_has_a_gradient_everywhere(f, shape, gap):
    for matrix in tied(gap, *shape), torch.eye(*shape).double():
        torch.testing.assert_close(gg.grad(f)(matrix), input_gradient(f, matrix))


def test_in_a_batch_under_transforms_and_in_a_checkpoint():
    batch = torch.stack([tied(), tied(0.3), torch.eye(3).double()])
    want = torch.stack([input_gradient(rotation, matrix) for matrix in batch])
    torch.testing.assert_close(torch.vmap(gg.grad(rotation))(batch), want)
    torch.testing.assert_close(gg.grad(lambda b: torch.vmap(rotation)(b).sum())(batch), want)
    saving = gg.grad(lambda m: checkpoint(rotation, m, use_reentrant=False))
    torch.testing.assert_close(saving(batch[0]), want[0])


@eager_and_compiled
def test_a_missing_term_is_refused_by_line(prepare):
    gradient = prepare(gg.grad(stretch, detach=True))
    torch.testing.assert_close(gradient(apart := tied(0.3)), input_gradient(stretch, apart))
    with pytest.raises(NotDifferentiableError, match=r"test_spectral.py:\d+: this matrix"):
        gradient(tied())


def func_jvp(f, x, v):
    with gg.higher_order():
        return torch.func.jvp(f, (x,), (v,))[1]


MODES = {
    "grad": (1, lambda f, x, v: (gg.grad(f)(x) * v).sum()),
    "jvp": (1, lambda f, x, v: gg.jvp(f, (x,), (v,))[1]),
    "func.jvp": (1, func_jvp),
    "hvp": (2, lambda f, x, v: (gg.hvp(f, (x,), (v,))[0] * v).sum()),
    "func.jvp twice": (2, lambda f, x, v: func_jvp(lambda x: func_jvp(f, x, v), x, v)),
    "taylor 2": (2, lambda f, x, v: gg.taylor(f, x, v, 2)[2]),
    "taylor 3": (3, lambda f, x, v: gg.taylor(f, x, v, 3)[3]),
}


def difference(f, order):
    return slope(lambda s: difference(lambda t: f(s + t), order - 1), 3e-3) if order else f(0.0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("f", [rotation, stretch, root, energy, nuclear])
def test_right_or_refused_at_every_gap(f, mode):
    (order, derivative), answered = MODES[mode], []
    for gap in 0, 1e-14, 1e-11, 1e-8, 1e-6, 1e-4, 1e-2, 0.3:
        x, v = tied(gap), torch.randn(3, 3).double() / 3
        try:
            got = derivative(f, x, v)
        except NotDifferentiableError:
            continue
        want = difference(lambda s, x=x, v=v: f(x + s * v), order)
        assert math.isclose(got, want, rel_tol=1e-5, abs_tol=1e-5), gap
        answered.append(gap)
    assert answered[-2:] == [1e-2, 0.3]


@pytest.mark.parametrize("f", [energy, nuclear])
def test_a_function_of_the_values_has_a_gradient_at_a_tie(f):
    torch.testing.assert_close(gg.grad(f)(x := tied()), input_gradient(f, x))


def test_ties_among_vectors_that_are_not_used():
    def leading(data):
        vector = torch.linalg.eigh(data.mT @ data)[1][:, -1]
        return weighted(vector.outer(vector))

    data = torch.randn(2, 6).double()
    torch.testing.assert_close(gg.grad(leading)(data), input_gradient(leading, data))


def test_whitening_a_wide_layer_in_float32():
    def whitened(data):
        values, vectors = torch.linalg.eigh(data.mT @ data / len(data))
        return weighted(vectors * values.rsqrt() @ vectors.mT)

    data, v = torch.randn(2, 512, 128)
    want = slope(lambda s: whitened(data.double() + s * v.double()))
    assert math.isclose((gg.grad(whitened)(data) * v).sum(), want, rel_tol=1e-3)
