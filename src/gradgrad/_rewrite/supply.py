"""The tensors of derivatives, from the channels of Taylor passes.

A pass carries only the sums that are used, so a column on its own may be wrong: of a Laplacian's
terms, one holds the whole and the rest are zero. Every sum that is used comes out right, and so
does each gradient of it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradgrad._rewrite.fields import Edge, Unproved, rows_of, shape_of
from gradgrad._rewrite.forms import LinearForm
from gradgrad._rewrite.gradients import Gradients
from gradgrad._rewrite.passes import TaylorPass, operators_of
from gradgrad._taylor import Jet, Propagation, weighted_sum


class FromChannels:
    def __init__(self, passes: Sequence[TaylorPass]) -> None:
        shared = [(each, Propagation(each.plan.channels)) for each in passes]
        self._passes = {field: pair for pair in shared for field in pair[0].paths}
        self._jets: dict[int, Jet] = {}

    def __call__(self, gradients: Gradients, columns: Sequence[LinearForm], x: Tensor) -> Tensor:
        rows = x.shape[: max(x.dim() - 1, 1)]
        # It requires grad so that a tensor of zeros alone still has a node to cut at.
        zero = x.new_zeros(rows, requires_grad=torch.is_grad_enabled())
        tensors = []
        for form in columns:
            terms = []
            for column, operator in operators_of(form.terms.items()).items():
                jet, own = self._jet(gradients, column.field, x), self._passes[column.field][0]
                for channel, weight in own.plan.recipe(own.polynomial(operator)).items():
                    if channel not in jet:
                        raise Unproved  # Reverse mode would give the weights zeros, and not None.
                    terms.append((weight, jet[channel][..., column.column]))
            tensors.append(weighted_sum(terms) if terms else zero)
        return torch.stack(tensors, -1) if x.dim() > 1 else tensors[0].clone()

    def _jet(self, gradients: Gradients, field: int, like: Tensor) -> Jet:
        """Each channel has the rows of `like`, and one axis of columns."""
        if field not in self._jets:
            (own, propagation), node = self._passes[field], gradients.fields[field]
            for target, path in own.paths[field].items():
                edge = gradients.ancestry.along(node, path)
                propagation.seed(GradientEdge(*edge), _seed(own, target, edge, like))
            with torch.enable_grad():
                rows = like.shape[: max(like.dim() - 1, 1)]
                jet = propagation.jet(GradientEdge(node, 0))
                self._jets[field] = {c: t.reshape(*rows, -1) for c, t in jet.items()}
        return self._jets[field]


def _seed(own: TaylorPass, target: int, edge: Edge, like: Tensor) -> Jet:
    shape, rows, seed = shape_of(edge), rows_of(edge), {}
    for channel, weights in enumerate(own.plan.seeds):
        along = {own.coordinates[variable]: weight for variable, weight in weights.items()}
        columns = range(shape[-1] if shape[rows:] else 1)
        if any(direction := [along.get((target, column), 0.0) for column in columns]):
            tensor = torch.tensor(direction, dtype=like.dtype, device=like.device)
            seed[channel] = tensor.reshape((1,) * rows + shape[rows:])
    return seed
