"""One call of the user's function, as programs that give its residuals at any weights."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.registry import registry_version
from gradgrad._autodiff.reverse import pull_back
from gradgrad._effects.walk import leaves_below
from gradgrad._optim.capture import CallRecording
from gradgrad._optim.linearisation import Linearisation, RowByRow, Rows, flat
from gradgrad._optim.programs import Backward, Form, Part, Programs, programs_for
from gradgrad._optim.shares import Shares
from gradgrad._optim.sketch import Deal, Sketch
from gradgrad._optim.weights import Weights
from gradgrad._torch.interception import without_function_modes


class _SharedRows:
    """The rows of a residual whose entries do not mix: one backward pass serves a whole group."""

    is_slow = False

    def __init__(
        self, shares: Shares, factors: Part, inputs: list[Tensor], weights: Weights
    ) -> None:
        self._shares, self._factors, self._inputs = shares, factors, inputs
        self._ends, self.groups = [0, *accumulate(weights.sizes)], shares.groups

    def add(
        self, matrix: Tensor, deals: Sequence[Sequence[Deal]], seeds: Tensor | None
    ) -> Tensor | None:
        shares, ends = self._shares, self._ends
        gradient = matrix.new_zeros(1, ends[-1])
        for group, mask in enumerate(shares.masks):
            found = self._factors([*self._inputs, mask.to(self._factors.graph.inputs[-1].dtype)])
            factors = dict(zip(shares.factors, found, strict=True))
            own = None if seeds is None else seeds[self.groups[group]]
            for first, index, block in shares.rows(group, factors, deals[group], own):
                rows = gradient if first is None else matrix[first : first + len(block)]
                rows[:, ends[index] : ends[index + 1]].add_(block)
        return gradient[0]


class Compiled:
    def __init__(
        self, programs: Programs, data: list[Tensor], places: Sequence[int | None], weights: Weights
    ) -> None:
        self._programs, self._data, self._places, self._weights = programs, data, places, weights

    def _inputs(self, point: Tensor) -> list[Tensor]:
        inputs = list(self._data)
        for place, piece in zip(self._places, self._weights.split(point), strict=True):
            if place is not None:
                inputs[place] = piece
        return inputs

    def residual(self, point: Tensor) -> Tensor:
        return flat(self._programs.forward(self._inputs(point)), self._weights)

    def linearised(self, point: Tensor) -> Linearisation:
        inputs = self._inputs(point)
        values = self._programs.forward(inputs)
        pairs = zip(self._programs.backwards, values, strict=True)
        parts = [self._rows(back, value, inputs) if back else None for back, value in pairs]
        return Linearisation(values, parts, self._weights)

    def _rows(self, backward: Backward, value: Tensor, inputs: list[Tensor]) -> Rows:
        def pull(seed: Tensor) -> Tensor:
            gradients = backward.whole([*inputs, seed.view(value.shape)])
            return self._weights.joined(backward.spread(gradients))

        shares = backward.shares([*inputs, value])
        return _SharedRows(*shares, inputs, self._weights) if shares else RowByRow(value, pull)


def compiled_from(
    captured: CallRecording,
    form: Form,
    residuals: Sequence[Tensor],
    weights: Weights,
    *,
    backend: str | None,
) -> Compiled | None:
    """Programs that give the real `residuals`. `None` if the recording cannot stand for them."""
    with without_function_modes():
        parameters, sources = weights.parameters, captured.sources
        found = [[i for i, x in enumerate(sources) if x is p] for p in parameters]
        results = [x for x in sources if x.grad_fn is not None]
        if any(each[1:] for each in found) or any(leaves_below(results, parameters)):
            return None
    places = tuple(each[0] if each else None for each in found)
    programs = programs_for(*captured[:3], places, form, backend, twins=registry_version())
    if programs is None:
        return None
    compiled = Compiled(programs, captured.data, places, weights)
    if programs.is_right is None and flat(residuals, weights).isfinite().all():
        try:
            programs.is_right = _agrees(compiled, residuals, weights)
        except RuntimeError:  # `vmap` has no rule for an operator that follows the sums over rows.
            programs.is_right = False
    return compiled if programs.is_right else None


def _agrees(compiled: Compiled, residuals: Sequence[Tensor], weights: Weights) -> bool:
    """Whether the programs give autograd's values, and its gradient of a random sum of them."""
    point, real = weights.read(), flat(residuals, weights)
    linear = compiled.linearised(point)
    if linear.residual.shape != real.shape:
        return False
    sketch = Sketch(linear.groups, 1, generator=torch.Generator().manual_seed(0))
    row = linear.sketched(sketch)[0][0]
    pieces = sketch.transposed(real.new_ones(1), len(real)).split([r.numel() for r in residuals])
    seeds = [x.view(r.shape).to(r.device, r.dtype) for x, r in zip(pieces, residuals, strict=True)]
    with higher_order():
        expected = weights.joined(pull_back(residuals, weights.parameters, seeds, attach=False))
    tolerance = max(weights.epsilon, *(torch.finfo(r.dtype).eps for r in residuals)) ** 0.5
    # Near a solution, residuals are small differences of terms of about this size.
    terms = expected.norm().nan_to_num(0, 0) * point.abs().max()
    if not (linear.residual - real).norm() <= tolerance * (real.norm() + terms):
        return False
    if not expected.isfinite().all():
        return not row.isfinite().all()
    return bool((row - expected).norm() <= tolerance * expected.norm())
