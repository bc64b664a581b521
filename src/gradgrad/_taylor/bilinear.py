"""Products, convolutions, and the quotients and solves that undo them."""

from typing import Any

import torch
from torch import Tensor

from gradgrad._taylor.jets import Jet, Product, add
from gradgrad._taylor.step import JetNode, rule
from gradgrad._torch.functorch import tracing
from gradgrad._torch.nodes import traced_size


def _leibniz(step: JetNode, a: Jet, b: Jet, names: tuple[str, str], op: Product) -> Jet:
    """Autograd keeps a factor only if the other needs a gradient, which is when it is read here."""
    a_value = getattr(step.saved, names[0]) if b else None
    b_value = getattr(step.saved, names[1]) if a else None
    return step.algebra.multiply(a, b, a_value, b_value, op)


@rule("Mul")
def _product(step: JetNode) -> Jet:
    a, edges = step.broadcast(0), step.edges
    if edges[0] == edges[1]:
        return step.algebra.multiply(a, a, value := step.saved.self, value)
    return _leibniz(step, a, step.broadcast(1), ("self", "other"), torch.mul)


@rule("Mul:1")
def _scaled(step: JetNode) -> Jet:
    return {c: t * step.saved.other for c, t in step.broadcast().items()}


@rule("Div:1")
def _divided_by_number(step: JetNode) -> Jet:
    return {c: t / step.saved.other for c, t in step.broadcast().items()}


@rule("Div")
def _quotient(step: JetNode) -> Jet:
    top, bottom, divisor = step.broadcast(0), step.broadcast(1), step.saved.other
    if not bottom:
        return {c: t / divisor for c, t in top.items()}
    quotient = step.saved.self / divisor
    return step.algebra.divide(top, bottom, quotient, torch.mul, lambda t: t / divisor)


def _matrices(step: JetNode, first: int, names: tuple[str, str]) -> Any:
    a, b = step.inputs[first], step.inputs[first + 1]
    a_value = getattr(step.saved, names[0]) if b else None
    b_value = getattr(step.saved, names[1]) if a else None
    for value in (a_value, b_value):
        if value is not None and value.layout is not torch.strided:
            return NotImplemented
    depth = a_value.shape[-1] if b_value is None else b_value.shape[-2]  # type: ignore[union-attr]
    a, b = _contractible(a, -1, depth), _contractible(b, -2, depth)
    return step.algebra.multiply(a, b, a_value, b_value, _matmul)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    # `matmul` folds the same way, but in PyTorch 2.11 that ties a trace to the number of rows.
    if a.dim() > 2 and b.dim() == 2 and tracing():
        return (a.flatten(0, -2) @ b).view(*a.shape[:-1], b.shape[1])
    return a @ b


def _contractible(jet: Jet, axis: int, length: int) -> Jet:
    """The contracted axis is the only one that a product cannot broadcast."""
    for c, t in jet.items():
        if traced_size(t.shape[axis]) == 1:
            jet = jet | {c: t.expand(*t.shape[:axis], length, *t.shape[axis:][1:])}
    return jet


def _affine(step: JetNode, product: Any) -> Any:
    alpha = step.saved.alpha
    if product is NotImplemented or (alpha == 1 and not step.inputs[0]):
        return product
    return add((step.saved.beta, step.broadcast(0)), (alpha, product))


@rule("Mm Bmm")
def _mm(step: JetNode) -> Any:
    return _matrices(step, 0, ("self", "mat2"))


@rule("Addmm")
def _addmm(step: JetNode) -> Any:
    return _affine(step, _matrices(step, 1, ("mat1", "mat2")))


@rule("Baddbmm")
def _baddbmm(step: JetNode) -> Any:
    return _affine(step, _matrices(step, 1, ("batch1", "batch2")))


def _matrix_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector.unsqueeze(-1)).squeeze(-1)


@rule("Mv")
def _mv(step: JetNode) -> Any:
    if step.inputs[1] and step.saved.self.layout != torch.strided:
        return NotImplemented
    return _leibniz(step, step.full(0), step.full(1), ("self", "vec"), _matrix_vector)


@rule("Dot")
def _dot(step: JetNode) -> Jet:
    return _leibniz(step, step.full(0), step.full(1), ("self", "tensor"), torch.linalg.vecdot)


@rule("Convolution")
def _convolution(step: JetNode) -> Jet:
    saved, rank = step.saved, len(step.shape)
    names = "stride", "padding", "dilation", "transposed", "output_padding", "groups"
    options = [getattr(saved, name) for name in names]

    def convolve(x: Tensor, weight: Tensor) -> Tensor:
        if weight.dim() > rank:
            xs = x.unbind() if x.dim() > rank else [x] * len(weight)
            return torch.stack(list(map(convolve, xs, weight.unbind())))
        if x.dim() > rank:
            return convolve(x.flatten(0, 1), weight).unflatten(0, x.shape[:2])
        return torch.convolution(x, weight, None, *options)

    product = _leibniz(step, step.full(0), step.full(1), ("input", "weight"), convolve)
    pixels = (1,) * (rank - 2)
    bias = {c: t.reshape(*step.lead(c, t), 1, -1, *pixels) for c, t in step.inputs[2].items()}
    return add((1, product), (1, bias))


@rule("LinalgSolveEx")
def _solve(step: JetNode) -> Any:
    saved = step.saved
    matrix, x = saved.A, saved.result
    if not saved.left or x.dim() < matrix.dim() - 1:
        return NotImplemented
    vectors = x.dim() == matrix.dim() - 1
    right = step.algebra.expanded(step.broadcast(1), step.shape)
    if vectors:
        x, right = x.unsqueeze(-1), {c: t.unsqueeze(-1) for c, t in right.items()}
    elif x.dim() > matrix.dim():
        return NotImplemented
    inverse = torch.linalg.inv_ex(matrix).inverse
    jet = step.algebra.divide(right, step.full(0), x, torch.matmul, lambda t: inverse @ t)
    return {c: t.squeeze(-1) for c, t in jet.items()} if vectors else jet


@rule("LinalgInvEx")
def _inverse(step: JetNode) -> Jet:
    inverse = step.saved.inverse
    return step.algebra.divide({}, step.full(), inverse, torch.matmul, lambda t: inverse @ t)


@rule("LinalgSlogdet")
def _log_determinant(step: JetNode) -> list[Jet]:
    # d log|A| = trace(inverse(A) dA)
    with torch.enable_grad():
        slope = torch.linalg.inv_ex(step.saved.A).inverse.mT
    slope_jet = step.follow_lower(slope)
    jet = step.algebra.chain(step.full(), slope, slope_jet)
    return [{}, {c: t.sum((-2, -1)) for c, t in jet.items()}]
