"""The square of a root at its kink, against closed forms."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

import gradgrad as gg
from gradgrad._diagnose.differences import differentiate, every_mix

ZERO, ONE = torch.arange(2.0, dtype=torch.float64)
V = torch.tensor([1.0, 2.0], dtype=torch.float64)
A = torch.tensor([[2.0, 1.0], [0.5, 3.0]], dtype=torch.float64)
WIDE = torch.arange(30 * 20.0, dtype=torch.float64).view(30, 20) % 7

# Each is a vector whose first entry is `|s|`.
ROOTS = {
    "abs": lambda s: torch.stack([s, s + 1]).abs(),
    "built-in abs": lambda s: abs(s[None]),
    "complex abs": lambda s: torch.abs(s[None] * (0.6 + 0.8j)),
    "norm": lambda s: torch.stack([s * V / 5**0.5, s + V]).norm(dim=1),
    "vector_norm": lambda s: torch.linalg.vector_norm(s * V / 5**0.5, keepdim=True),
    "linalg.norm": lambda s: torch.linalg.norm(s * V[None] / 5**0.5, dim=1),
    "matrix_norm": lambda s: torch.linalg.matrix_norm(s * V[None, None] / 5**0.5),
    "dist": lambda s: torch.dist(s * V / 5**0.5, 0 * V)[None],
    "pairwise": lambda s: F.pairwise_distance(s * V[None] / 5**0.5, 0 * V, eps=0),
    "cdist": lambda s: torch.cdist(A + s * V / 5**0.5, A)[0],
    "wide cdist": lambda s: torch.cdist(WIDE + s / 20**0.5, WIDE)[0],
    "pdist": lambda s: F.pdist(torch.stack([s * V / 5**0.5, 0 * V])),
    "std": lambda s: (s * V[None] * 2**0.5).std(1),
    "std_mean": lambda s: torch.std_mean(s * V * 2, unbiased=False)[0][None],
}
# Each is the square of a root's first entry.
SQUARES = {
    "power": lambda r: (r**2)[0],
    "square": lambda r: torch.square(r)[0],
    "keyword": lambda r: torch.pow(r, exponent=2.0)[0],
    "product": lambda r: (r * r)[0],
    "factors": lambda r: (0.25 * r * (r * 4))[0],
    "scaled": lambda r: (-r / A).pow(2)[0, 0] * 4,
    "indexed": lambda r: r[0] * r[0],
    "viewed": lambda r: (r[:, None] * V).T.reshape(-1)[:1].pow(2).sum(),
    "in place": lambda r: (r * 1).div_(2).pow_(2)[0] * 4,
    "shifted": lambda r: ((r - 0) ** 2)[0],
    "dot": lambda r: r[:1] @ r[:1],
}


def curve(root, square):
    """`(exp(s) - 1) ** 2`, whose derivative of order k at 0 is `2 ** k - 2`."""
    return lambda s: square(root(s.expm1()))


def pushed(f):
    return lambda s: gg.jvp(f, (s,), (ONE,))[1]


def assert_right_in_each_mode(f, mixes):
    with gg.higher_order():
        found = {(modes, len(modes)): differentiate(f, modes)(ZERO) for modes in mixes}
        found["func", 2] = torch.func.grad(torch.func.grad(f))(ZERO)
        found["vmap", 2] = torch.vmap(torch.func.hessian(f))(ZERO[None])[0]
    found["jvp", 2] = pushed(pushed(f))(ZERO)
    found |= {("Taylor", k): y for k, y in enumerate(gg.taylor(f, ZERO, ONE, 4)) if k}
    expected = {way: pytest.approx(2 ** way[1] - 2) for way in found}
    assert {way: y.item() for way, y in found.items()} == expected


@pytest.mark.parametrize("root", ROOTS)
def test_each_root(root):
    assert_right_in_each_mode(curve(ROOTS[root], SQUARES["power"]), [*every_mix(2), "RRR", "RRRR"])


@pytest.mark.parametrize("root", ["abs", "norm"])
@pytest.mark.parametrize("square", SQUARES)
def test_each_way_to_square(root, square):
    assert_right_in_each_mode(curve(ROOTS[root], SQUARES[square]), ["RR", "FF"])


@pytest.mark.sweep
@pytest.mark.parametrize("root", ROOTS)
def test_every_mix_of_modes(root):
    assert_right_in_each_mode(curve(ROOTS[root], SQUARES["factors"]), every_mix(3))


@pytest.mark.parametrize(
    ("f", "order", "expected"),
    [
        (lambda s: (s * V).norm() ** 4, 4, 25 * 24),
        (lambda s: s.abs() * s.abs(), 2, 2),
        (lambda s: F.mse_loss((s * V).abs(), 0 * V), 2, 5),
        (lambda s: ((s * V).abs() - 0 * V).square().sum(), 2, 10),
        (lambda s: (s.abs() / (1 + s)) ** 2, 3, -12),
        (lambda s: s.abs(), 1, 0),
        (lambda s: s * s.abs(), 2, 0),
    ],
)
def test_other_spellings(f, order, expected):
    with gg.higher_order():
        assert differentiate(f, "R" * order)(ZERO).item() == pytest.approx(expected)


@pytest.mark.parametrize("root", ["norm", "dist", "cdist"])
@pytest.mark.parametrize(
    "f", [lambda r: r.cos(), lambda r: r**2 + r.cos(), lambda r: r.cos() * r**2]
)
def test_any_other_function_of_a_norm_has_no_made_up_curvature(root, f):
    with gg.higher_order():
        for modes in every_mix(2)[2:]:
            assert differentiate(lambda s: f(ROOTS[root](s))[0], modes)(ZERO).isnan()


def test_derivatives_by_the_root_itself_stay():
    x = torch.stack([0 * V, V]).requires_grad_()
    with gg.higher_order():
        r = x.norm(dim=1)
        (slope,) = torch.autograd.grad((3 * r).square().sum(), r, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), r)
    torch.testing.assert_close((slope, curvature), (18 * r, torch.full_like(r, 18)))


def laplacian_loss(root, w, x, interrupt=lambda r: None):
    """Of `|w x| ** 2`, whose Laplacian is `2 w ** 2`."""
    interrupt(r := root(w * x))
    u = r.pow(2).sum()
    for _ in range(2):
        (u,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    return u.sum()


BY_ROW = {
    "abs": torch.abs,
    "norm": lambda x: x.norm(dim=1),
    "std": lambda x: torch.cat([x, -x], 1).std(1, correction=0),
    "cdist": lambda x: torch.cdist(x, x.new_zeros(1, 1)),
}


@pytest.mark.parametrize("root", BY_ROW)
@pytest.mark.parametrize("way", ["compile", "block", "block that reads the root"])
def test_compiled(root, way):
    w, x = torch.tensor(3.0, requires_grad=True), torch.arange(-2.0, 3)[:, None].requires_grad_()
    loss = gg.compile(laplacian_loss, strict=True) if way == "compile" else laplacian_loss
    with torch.enable_grad() if way == "compile" else gg.compiling():
        for _ in range(4):
            w.grad = None
            value = loss(BY_ROW[root], w, x, *[repr] * way.endswith("root"))
            value.backward()
            assert (value.item(), w.grad.item()) == pytest.approx((90, 60))


def test_a_kept_loss_does_not_keep_its_data():
    w, losses, data = torch.zeros(3, requires_grad=True), [], []
    with gg.higher_order():
        for _ in range(10):
            losses.append((x := w * 2).norm() / 2)
            losses[-1].backward()
            data.append(weakref.ref(x))
        del x
        gc.collect()
        assert sum(ref() is not None for ref in data) <= 2
