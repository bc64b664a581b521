"""What `torch.func` and dual numbers cannot take without gradgrad."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad

import gradgrad as gg
from gradgrad.errors import DerivativeError, NotDifferentiableError
from tests.oracles import input_gradient, slope

X, V = torch.tensor([[0.3, -0.5, 0.9], [1.0, 0.4, -0.7]], dtype=torch.float64)


def save_input(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])


@torch.library.custom_op("gradgrad_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


@torch.library.custom_op("gradgrad_tests::sine", mutates_args=())
def sine_in_numpy(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


def cube_backward(ctx, g):
    return 3 * ctx.saved_tensors[0] ** 2 * g


def sine_backward(ctx, g):
    return g * torch.from_numpy(np.cos(ctx.saved_tensors[0].detach().numpy()))


cube.register_autograd(cube_backward, setup_context=save_input)
sine_in_numpy.register_autograd(sine_backward, setup_context=save_input)
torch.library.define("gradgrad_tests::defined_cube", "(Tensor x) -> Tensor")
torch.library.impl("gradgrad_tests::defined_cube", "cpu", lambda x: x**3)
torch.library.register_autograd(
    "gradgrad_tests::defined_cube", cube_backward, setup_context=save_input
)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    backward = staticmethod(cube_backward)


class Magnitude(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.abs()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0].detach().sgn()


def dual(f, x, v):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, v))).tangent


CUBES = {
    "custom_op": cube,
    "torch.ops": torch.ops.gradgrad_tests.cube,
    "define": torch.ops.gradgrad_tests.defined_cube,
    "old-style Function": lambda x: Cube.apply(x),
    "sgn": lambda x: Magnitude.apply(x) ** 2 * x,
}


@pytest.mark.parametrize("name", CUBES)
@gg.higher_order()
def test_a_cube_in_every_mode(name):
    def f(x):
        return (CUBES[name](x) + x).sum()

    first, second = 3 * X**2 + 1, torch.diag(6 * X)
    torch.testing.assert_close(dual(f, X, V), first @ V)
    torch.testing.assert_close(func.jvp(f, (X,), (V,))[1], first @ V)
    torch.testing.assert_close(func.vmap(func.grad(f))(X), first)
    torch.testing.assert_close(gg.hvp(f, (X,), (V,))[0], second @ V)
    for outer in func.jacfwd, func.jacrev:
        for inner in func.jacfwd, func.jacrev:
            torch.testing.assert_close(outer(inner(f))(X), second)


def test_an_operator_whose_backward_leaves_the_graph():
    def f(x):
        return (sine_in_numpy(x) + x**2).sum()

    torch.testing.assert_close(gg.grad(f)(X), X.cos() + 2 * X)
    with pytest.raises(NotDifferentiableError, match=r"test_transforms.py:\d+"):
        gg.hvp(f, (X,), (V,))


def test_an_operator_that_draws_meets_the_same_draws_in_its_derivative():
    @torch.library.custom_op("gradgrad_tests::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x * torch.rand_like(x)

    noisy.register_autograd(
        lambda ctx, g: g * ctx.saved_tensors[1] / ctx.saved_tensors[0],
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output),
    )
    with gg.higher_order():
        y, tangent = func.jvp(noisy, (X,), (X,))
    torch.testing.assert_close(tangent, y)


def test_an_alias_of_an_old_style_apply_is_refused_with_its_cure():
    alias = Cube.apply
    with pytest.raises(DerivativeError, match=r"MyFunction.apply\(x\)"), gg.higher_order():
        func.grad(lambda x: alias(x).sum())(X)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_training_batch_norm_updates_its_buffers_once(momentum):
    layer, plain = (nn.BatchNorm1d(3, momentum=momentum).double() for _ in range(2))
    x, v = torch.randn(2, 5, 3).double()
    with gg.higher_order():
        product = func.jvp(func.grad(lambda x: layer(x).sin().sum()), (x,), (v,))[1]
    plain(x)
    torch.testing.assert_close(layer.state_dict(), plain.state_dict())
    want = slope(lambda s: input_gradient(lambda x: plain(x).sin(), x + s * v))
    torch.testing.assert_close(product, want, rtol=1e-6, atol=1e-6)


@pytest.mark.filterwarnings("ignore:Sparse CS")
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc])
@pytest.mark.parametrize("product", [lambda a, x: a @ x, torch.mm, torch.sparse.mm])
@gg.higher_order()
def test_a_compressed_matrix(layout, product):
    dense = torch.tensor([[2.0, 0, 0], [1, 3, 0], [0, 1, -1]]).double()
    matrix = dense.to_sparse(layout=layout)

    def f(x):
        return product(matrix, x[:, None]).square().sum()

    torch.testing.assert_close(func.grad(f)(X), 2 * dense.T @ dense @ X)
    torch.testing.assert_close(func.hessian(f)(X), 2 * dense.T @ dense)


LAYERS = {
    "silu": F.silu,
    "silu in place": lambda x: F.silu(x.clone(), inplace=True),
    "logit": lambda x: torch.logit(x.sigmoid() / 2, 1e-6),
    "group_norm": lambda x: F.group_norm(x, 2, x.new_full((4,), 1.5), x.new_ones(4)),
    **{
        name: getattr(F, name)
        for name in ["mish", "gelu", "elu", "celu", "selu", "softplus", "logsigmoid", "glu"]
    },
    **{name: getattr(F, name) for name in ["hardswish", "hardsigmoid", "softsign", "tanhshrink"]},
}


@pytest.mark.parametrize("name", LAYERS)
def test_dual_numbers_through_a_backward_pass_without_a_graph(name):
    def f(x):
        return LAYERS[name](x).sin().sum()

    x, v = torch.randn(2, 2, 4, 2).double()
    with gg.higher_order():
        product = dual(lambda x: torch.autograd.grad(f(x), x)[0], x.clone().requires_grad_(), v)
    want = slope(lambda s: input_gradient(f, x + s * v))
    torch.testing.assert_close(product, want, rtol=1e-6, atol=1e-6)
