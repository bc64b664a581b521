"""Inputs at which PyTorch alone is wrong, raises or gives NaN, each with its right value."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradgrad as gg
from gradgrad._diagnose.differences import differentiate, every_mix

V = torch.tensor([[1.0, 2.0], [3.0, 5.0]], dtype=torch.float64)
A = torch.tensor([[2.0, 1.0], [0.5, 3.0]], dtype=torch.float64)
STEP = A.inverse() @ V


def eye(size):
    return torch.eye(size, dtype=torch.float64)


def masked_row(s):
    return torch.stack([torch.stack([s, 0 * s]), s + torch.full((2,), -math.inf)])


# The function, the point, and the derivatives there from the first on.
CLOSED_FORMS = {
    "slogdet": (
        lambda s: (A + s * V).slogdet()[1],
        0.0,
        [STEP.trace(), -(STEP @ STEP).trace()],
    ),
    "det near the identity": (lambda s: (eye(2) + s * V).det(), 0.0, [6, 36 - (V @ V).trace(), 0]),
    "large det near the identity": (lambda s: ((1 + s) * eye(5)).det(), 0.0, [5, 20, 60]),
    "det at zero": (lambda s: (s * eye(4)).det() + (s * eye(3)).det(), 0.0, [0, 0, 6]),
    "powers at zero": (lambda s: (s ** torch.arange(4.0)).sum(), 0.0, [1, 2, 6]),
    "float powers": (lambda s: s.float_power(torch.arange(4.0)).sum(), 0.0, [1, 2, 6]),
    "powers in place": (lambda s: s.repeat(4).pow_(torch.arange(4.0)).sum(), 0.0, [1, 2, 6]),
    "sinc at zero": (torch.sinc, 0.0, [0, -(math.pi**2) / 3, 0]),
    "sinc near zero": (torch.sinc, 1e-9, [0, -(math.pi**2) / 3, 0]),
    "sinc in place": (lambda s: s.clone().sinc_(), 0.0, [0, -(math.pi**2) / 3]),
    "i1 at zero": (torch.special.i1, 0.0, [1 / 2, 0, 3 / 8]),
    "cumprod through zero": (lambda s: s.repeat(3).cumprod_(0).sum(), 0.0, [1, 2, 6]),
    "vander": (lambda s: torch.linalg.vander(s[None], N=4).sum(), 0.0, [1, 2, 6]),
    "logaddexp at a tie": (lambda s: torch.logaddexp(s, 0 * s), 0.0, [1 / 2, 1 / 4, 0]),
    "unused softmax row": (lambda s: masked_row(s).softmax(1)[0, 0], 0.0, [1 / 2**2, 0, -1 / 8]),
    "unused logsumexp row": (lambda s: masked_row(s).logsumexp(1)[0], 0.0, [1 / 2, 1 / 4, 0]),
    "unused log_softmax row": (lambda s: masked_row(s).log_softmax(1)[0, 1], 0.0, [-1 / 2, -1 / 4]),
    "own distances": (lambda s: torch.cdist(s * V, s * V).square().sum(), 1.0, [52, 52, 0]),
}


@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_every_mix_gives_the_closed_form(name):
    f, at, expected = CLOSED_FORMS[name]
    for modes in every_mix(len(expected)):
        with gg.higher_order():
            found = differentiate(f, modes)(torch.tensor(at, dtype=torch.float64))
        assert found.item() == pytest.approx(float(expected[len(modes) - 1]), abs=1e-7), modes


def test_the_gradient_of_a_singular_determinant_is_its_cofactors():
    matrix = torch.tensor([[1.0, 2.0], [2.0, 4.0]])
    torch.testing.assert_close(gg.grad(torch.det)(matrix), torch.tensor([[4.0, -2.0], [-2.0, 1.0]]))


@pytest.mark.parametrize(("size", "rank"), [(4, 3), (6, 3), (7, 1), (5, 0)])
def test_a_determinant_is_right_at_any_rank(size, rank, device):
    left, right = torch.randn(2, size, rank, dtype=torch.float64, device=device)
    gg.check_derivatives(torch.det, left @ right.T)


def test_a_determinant_keeps_its_accuracy_when_rows_differ_in_scale():
    diagonal = torch.tensor([1.0, 1e-4, 1e-4, 1e-4, 1e3])
    value, gradient = gg.value_and_grad(lambda d: d.diag().det())(diagonal)
    torch.testing.assert_close(gradient, value / diagonal, rtol=1e-4, atol=0)
    assert value.item() == pytest.approx(1e-9, rel=1e-5)


TAILS = {
    "logaddexp": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "logaddexp2": lambda x: torch.logaddexp2(x, torch.zeros_like(x)),
    "logcumsumexp": lambda x: torch.stack([torch.zeros_like(x), x]).logcumsumexp(0)[1],
    "mish": F.mish,
    "mish in place": lambda x: F.mish(x.clone(), inplace=True),
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("name", TAILS)
def test_float32_tails_are_straight_lines(name, device):
    x = torch.tensor([-1e4, -100, -40, 40, 100, 1e4], device=device, requires_grad=True)
    with gg.higher_order():
        y = TAILS[name](x)
        for expected in (x.relu(), (x > 0).float(), 0 * x, 0 * x, 0 * x):
            torch.testing.assert_close(y, expected)
            (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)


def test_logaddexp_keeps_small_sums_and_infinities():
    a = torch.tensor([-30.0, -math.inf, math.inf, math.nan, math.inf], requires_grad=True)
    b = torch.tensor([0.0, -math.inf, math.inf, math.inf, 1.0])
    with gg.higher_order():
        found = torch.logaddexp(a, b)
    torch.testing.assert_close(found, torch.logaddexp(a, b), rtol=1e-6, atol=0, equal_nan=True)


def test_a_masked_row_keeps_its_value():
    x = masked_row(torch.tensor(0.0, requires_grad=True))
    with gg.higher_order():
        assert x.softmax(1)[1].isnan().all()
        assert x.logsumexp(1)[1] == -math.inf


INDICES = torch.tensor([[1, 2, 1], [0, 3, 3]])
BY_DIFFERENCES = {
    "sparse embedding": (lambda w: F.embedding(INDICES, w, sparse=True), [(4, 3)]),
    "sparse bags": (lambda w: F.embedding_bag(INDICES, w, sparse=True), [(4, 3)]),
    "sparse gather": (lambda w: w.gather(0, INDICES, sparse_grad=True), [(4, 3)]),
    "bags by their largest": (lambda w: F.embedding_bag(INDICES, w, mode="max"), [(4, 3)]),
    "many wide points": (torch.cdist, [(26, 17), (3, 17)]),
    "ctc on joined labels": (
        lambda x: F.ctc_loss(x.log_softmax(2), torch.tensor([1, 1, 2, 3, 2]), [6, 4], [3, 2]),
        [(6, 2, 4)],
    ),
    "ctc with an impossible sequence": (
        lambda x: F.ctc_loss(x, INDICES.clamp(min=1), [3, 2], [2, 3], zero_infinity=True),
        [(3, 2, 4)],
    ),
    "affine grid": (lambda t: F.affine_grid(t, (2, 1, 3, 2), align_corners=False), [(2, 2, 3)]),
    "overlapping unpooling": (
        lambda x: F.max_unpool1d(*F.max_pool1d(x, 3, 1, return_indices=True), 3, 1),
        [(1, 2, 6)],
    ),
    "squared error from a constant": (lambda x: F.mse_loss(x, A), [(2, 2)]),
    "an exported norm": (lambda x: torch.ops.aten.layer_norm.default(x, [4]), [(3, 4)]),
    "vmapped norm": (torch.vmap(lambda x: F.layer_norm(x, (4,))), [(2, 3, 4)]),
    "vmapped solve": (torch.vmap(torch.linalg.solve), [(2, 3, 3), (2, 3)]),
    "vmapped distances": (torch.vmap(lambda x: torch.cdist(x, x)), [(2, 3, 2)]),
    "vmapped powers": (torch.vmap(lambda x: x ** torch.arange(3.0)), [(2, 3)]),
}


@pytest.mark.parametrize("name", BY_DIFFERENCES)
def test_every_mix_agrees_with_differences(name):
    f, shapes = BY_DIFFERENCES[name]
    gg.check_derivatives(f, [torch.randn(shape) for shape in shapes])


def test_embeddings_keep_their_padding_and_their_sparse_gradients():
    for layer in (nn.Embedding, nn.EmbeddingBag):
        table = layer(4, 3, padding_idx=1, sparse=True)
        (expected,) = torch.autograd.grad(table(INDICES).square().sum(), table.weight)
        with gg.higher_order():
            table(INDICES).square().sum().backward()
        assert table.weight.grad.is_sparse
        torch.testing.assert_close(table.weight.grad.to_dense(), expected.to_dense())


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_running_statistics_follow_pytorchs(norm, device):
    ours, theirs = (norm(3, momentum=0.3, track_running_stats=True).to(device) for _ in range(2))
    x = torch.randn(4, 3, 5, device=device, requires_grad=True)
    with gg.higher_order():
        frozen = ours.eval()(x)
        ours.train()(x)
    theirs(x)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    frozen.sum().backward()  # The update does not count as a change to what this graph saved.


@pytest.mark.xfail(reason="PyTorch refuses two zeros in one product, and there is no twin")
def test_a_scattered_product_of_two_zeros():
    index = torch.zeros(3, dtype=torch.long)
    gg.check_derivatives(
        lambda x: x.new_ones(1).scatter_reduce(0, index, x, "prod"), torch.tensor([0.0, 0.0, 2.0])
    )
