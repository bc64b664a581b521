"""The refusal of a function that mixes the rows of its batch.

Shapes alone clear ordinary models. A graph that they do not clear gets two backward passes, each
from half of the rows: if either sends a gradient to the other half, rows are mixed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.refusal import refuse_if
from gradgrad._autodiff.reverse import pull_back
from gradgrad._effects.replayed import Replayed
from gradgrad._effects.walk import Makers
from gradgrad._effects.watchers import Watcher
from gradgrad._ir.location import Location, running_frames, user_location
from gradgrad._operators.row_layout import Doubt, RowLayout, follow_rows
from gradgrad._torch.functorch import tracing, unwrapped
from gradgrad._torch.nodes import results_of, traced_size
from gradgrad._torch.pytree import tensors_in
from gradgrad.errors import RowsCoupledError

ADVICE = (
    "Put batch norm in eval mode or use a norm over features; if a statistic of the batch is meant "
    "as a constant, pass it through gg.stop_gradient"
)


class RowCheck:
    """One evaluation of `f(*xs)`, whose outputs can then be checked. Each of `xs` requires grad."""

    def __init__(self, f: Callable[..., Any], xs: Sequence[Tensor], advice: str = ADVICE) -> None:
        self._f, self._xs, self._advice = f, xs, advice
        self.roots = [get_gradient_edge(x) for x in xs]
        self._output: Any = None
        # Eager mode finds the line that mixes rows by evaluating again, if it has to. A trace
        # learns of the mixing only when it gets data, so it notes every node's line now.
        self._origins = _Origins() if tracing() else None

    def evaluate(self) -> Any:
        if self._origins is None:
            self._output = self._f(*self._xs)
        else:
            with self._origins.watching():
                self._output = self._f(*self._xs)
        return self._output

    def refuse_mixing(
        self, y: Tensor, *, index: int | None = None, axis: int = 0, anywhere: bool = False
    ) -> bool:
        """Raise unless each row of `y` depends only on the same row, along `axis`, of the inputs.

        `index` picks one input. With `anywhere`, the rows may lie along any axis of `y`, and the
        result says whether they lie along `axis`.
        """
        in_place = True
        for root in self.roots if index is None else [self.roots[index]]:
            layout, doubts = _survey(y, root, axis)
            if layout is None or (not doubts and layout == RowLayout(axis)):
                continue
            in_place = False
            if not doubts and anywhere:
                continue
            mixed = _mixes(y, root, axis, range(y.dim()) if anywhere else [0])
            if self._origins is not None:
                message = self._message(self._origins.describe(_culprit(doubts)))
                refuse_if(mixed, RowsCoupledError, message)
            elif mixed:
                raise RowsCoupledError(self._message(self._find(y, self.roots.index(root), axis)))
        return in_place

    def _find(self, y: Tensor, index: int, axis: int) -> str:
        """Evaluate again, this time noting where each node is made."""
        place = next((i for i, t in enumerate(tensors_in(self._output)) if t is y), 0)
        origins = _Origins()
        with higher_order(), torch.enable_grad(), origins.watching():
            xs = [x.clone() for x in self._xs]
            root = get_gradient_edge(xs[index])
            again = tensors_in(Replayed(self._f, evaluated=True)(*xs))[place]
        return origins.describe(_culprit(_survey(again, root, axis)[1]))

    def _message(self, culprit: str) -> str:
        return (
            f"{culprit} mixes the rows of the batch, so the derivative at one point depends on the "
            f"other points. {self._advice[0].upper()}{self._advice[1:].rstrip('.')}."
        )


def mixing_nodes(y: Tensor, x: Tensor, axis: int = 0, along: int = 0) -> list[Node]:
    """The nodes by which a row of `y` may come to depend on other rows of `x`, likeliest first.

    The rows lie on `axis` of `x`, and `along` that axis of `y`. If they do not mix, there are none.
    """
    root = get_gradient_edge(x)
    layout, doubts = _survey(y, root, axis)
    if layout is None or (not doubts and layout == RowLayout(along)):
        return []
    if not _mixes(y, root, axis, [along]):
        return []
    nodes = [doubt.node for doubt in sorted(doubts, key=lambda doubt: not doubt.known)]
    return nodes or [get_gradient_edge(y).node]


def _survey(y: Tensor, root: GradientEdge, axis: int) -> tuple[RowLayout | None, list[Doubt]]:
    rows = results_of(root.node)[root.output_nr].shape[axis]
    if y.grad_fn is None or (isinstance(rows, int) and rows < 2):
        return None, []
    return follow_rows(root, axis, GradientEdge(y.grad_fn, y.output_nr))


def _culprit(doubts: list[Doubt]) -> Node | None:
    return next((doubt.node for doubt in doubts if doubt.known), doubts[0].node if doubts else None)


def _mixes(y: Tensor, root: GradientEdge, axis: int, candidates: Sequence[int]) -> Tensor:
    """Whether the rows are mixed, whichever of the candidate axes of `y` is taken to hold them."""
    rows = results_of(root.node)[root.output_nr].shape[axis]
    number = torch.arange(rows, device=y.device)
    # An irregular split, which no stride or pairing respects. Row 0 is apart from the next few.
    side = number * number % 8191 * 2729 % 8191 % 2 == 0
    # Equal weights would cancel in an output that sums to one.
    weights = (torch.arange(y.numel(), device=y.device) % 7 + 1).reshape(y.shape).to(y.dtype)
    if y.is_complex():  # A real seed would miss the imaginary part.
        weights = weights * (1 + 0.7j)

    def leaks(half: Tensor, along: int) -> Tensor:
        seed = weights * half.reshape(-1, *(1,) * (y.dim() - along - 1))
        (gradient,) = pull_back([y], [root], [seed], attach=False)
        if gradient is None:
            return torch.zeros((), dtype=torch.bool, device=y.device)
        # A row without a seed may still hold NaN: zero times an infinite slope.
        reached = (gradient != 0) & gradient.isfinite()
        return unwrapped(reached.movedim(axis, -1) & ~half).any()

    mixed = torch.ones((), dtype=torch.bool, device=y.device)
    for along in candidates:
        if along < y.dim() and traced_size(y.shape[along]) == traced_size(rows):
            mixed = mixed & (leaks(side, along) | leaks(~side, along))
    return unwrapped(mixed)


class _Origins:
    """Notes the line and the layer in which each node is made."""

    def __init__(self) -> None:
        self._places: Makers[tuple[Location, list[nn.Module]]] = Makers()

    def watching(self) -> Watcher:
        return Watcher(after=lambda *_: self._places.claim((user_location(), _running_modules())))

    def describe(self, node: Node | None) -> str:
        if node is None:
            return f"{user_location()}: the function"
        line, modules = self._places.of(node) or (user_location(), [])
        operator = node.name().rpartition("::")[2].partition("Backward")[0]
        if not modules:
            return f"{line}: the operator {operator}"
        layer = modules[0]
        names = (n for outer in modules[:0:-1] for n, m in outer.named_modules() if m is layer)
        name = next(names, None)
        kind = type(layer).__name__
        if "BatchNorm" in kind:
            state = "in training mode" if layer.training else "without running statistics"
            return f"{line}: batch norm {state} ({f'layer {name!r}, ' if name else ''}{kind})"
        return f"{line}: the operator {operator} in {f'layer {name!r} ({kind})' if name else kind}"


def _running_modules() -> list[nn.Module]:
    """The modules whose `forward` is running, innermost first."""
    modules = []
    for frame in running_frames():
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            owner = frame.f_locals.get(frame.f_code.co_varnames[0])
            modules += [owner] if isinstance(owner, nn.Module) else []
    return modules
