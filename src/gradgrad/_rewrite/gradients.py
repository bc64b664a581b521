"""`autograd.grad`, with the way from each field to the targets taken by a formula.

Autograd still takes the way back to the fields, so whatever lies there keeps its meaning. The
gradient is then the sum of each field's cotangent times its derivative. That derivative is cut
at in turn: its own derivatives are higher ones of the same field.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.overrides import TorchFunctionMode

from gradgrad._effects.walk import upstream
from gradgrad._effects.watchers import DispatchWatcher
from gradgrad._rewrite.columns import Follower
from gradgrad._rewrite.fields import Ancestry, Edge, Unproved, rows_of, shape_of
from gradgrad._rewrite.forms import ZERO, Derivative, LinearForm
from gradgrad._torch.functorch import transforms_active
from gradgrad._torch.interception import in_forward_mode, without_function_modes
from gradgrad._torch.nodes import kind_of
from gradgrad._torch.pytree import tensors_in
from gradgrad._torch.tracing import autocast_is_on
from gradgrad._trace.tracer import Tracer, current_tracer

_MOST_COLUMNS = 1 << 16  # Of all derivatives together.

# The tensor that has these columns and is like a target, with a node of its own.
Supply = Callable[["Gradients", Sequence[LinearForm], Tensor], Tensor]


class Pull(NamedTuple):
    """What one call would send back through the body of a field, in reverse mode."""

    call: int
    field: int
    order: int
    cotangent: Any  # Equal for calls that would share their work.


class Gradients(TorchFunctionMode):
    """Serves the calls of one trace, but for those whose numbers are in `spared`.

    It gives up once the trace has more than `longest` operators.
    """

    def __init__(
        self, tracer: Tracer, supply: Supply, spared: Collection[int], longest: float
    ) -> None:
        super().__init__()
        self._longest = longest
        self.tracer, self.ancestry, self.follower = tracer, Ancestry(), Follower(tracer.tape)
        self.fields: list[Node] = []
        self.targets: list[Edge] = []  # Of every call.
        self.pairs: set[tuple[int, int]] = set()  # Each field, and what it is differentiated by.
        self.pulls: list[Pull] = []
        self._supply, self._spared, self._calls, self._made = supply, spared, 0, 0
        self._columns: dict[Node, list[LinearForm]] = {}  # Of each cut.
        self._rows: dict[Node, int] = {}  # How many of its axes hold rows.
        self._blocked: Collection[Node] = ()
        self._hooks, self._is_watching = ExitStack(), True
        self.serving = False

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._hooks, DispatchWatcher(self._watch), self:
            yield

    def _watch(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Sees what the tape does not: where gradients stop, and what may be differentiated by."""
        if not self._is_watching:
            return
        with without_function_modes():
            stops = op is torch.ops.aten.detach.default or not torch.is_grad_enabled()
            for x in tensors_in((args, kwargs)):
                if x.requires_grad and stops:
                    self.follower.expose(self.tracer.value_of(x))
                if x.requires_grad and not self.serving:
                    self.follower.vary(self.tracer.value_of(x))

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        try:
            self._is_watching = False
            yield
        finally:
            self._is_watching = True

    def finish(self, outputs: Sequence[Tensor]) -> None:
        for y in outputs:
            self.follower.expose(self.tracer.value_of(y))
        _require_builtin([y.grad_fn for y in outputs], ())

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.register_hook:
            raise Unproved
        if func is not torch.autograd.grad or current_tracer() is not self.tracer:
            return func(*args, **(kwargs or {}))
        if len(self.tracer.tape.nodes) > self._longest:
            raise Unproved
        self._calls += 1
        try:
            self.serving = True
            return self._grad(*args, **kwargs)
        finally:
            self.serving = False

    def _grad(self, outputs: Any, inputs: Any, **options: Any) -> tuple[Tensor | None, ...]:
        ends, targets = [*map(_edge, outputs)], [*map(_edge, inputs)]
        _require_builtin([node for node, _ in ends], self.ancestry.derived)
        self.targets += [target for target in dict.fromkeys(targets) if target not in self.targets]
        for seed in tensors_in(options["grad_outputs"]):
            if seed.requires_grad:
                self.follower.vary(self.tracer.value_of(seed))
        is_usual = all(isinstance(x, Tensor) for x in inputs) and not options["is_grads_batched"]
        is_usual &= not (autocast_is_on() or transforms_active() or in_forward_mode())
        cuts = self.ancestry.cuts(ends, targets) if is_usual else []
        # Reverse mode gives None for a higher derivative that it finds to be zero.
        may_omit = options["allow_unused"] and not options["materialize_grads"] and inputs[1:]
        is_nested = any(node in self.ancestry.derived for node in cuts)
        fit = cuts and all(self._fits(cut, target) for cut in cuts for target in targets)
        if self._calls in self._spared or not fit or (may_omit and is_nested):
            # A survey's derivatives lead nowhere, and the call has been seen to succeed.
            if self._supply is blank and is_usual and not options["allow_unused"]:
                options |= {"allow_unused": True, "materialize_grads": True}
            return torch.autograd.grad(outputs, inputs, **options)
        for node in cuts:
            if node not in self._columns:
                self._add_field(node, next(t for t in targets if self.ancestry.depends(node, t)))
        wanted = [*inputs, *(GradientEdge(node, 0) for node in cuts)]
        options |= {"allow_unused": True, "materialize_grads": False}
        try:
            self._blocked = cuts
            found = torch.autograd.grad(outputs, wanted, **options)
        finally:
            self._blocked = ()
        pulled = {
            node: g for node, g in zip(cuts, found[len(inputs) :], strict=True) if g is not None
        }
        with torch.set_grad_enabled(options["create_graph"]):
            gradients = [self._gradient(x, pulled, g) for x, g in zip(inputs, found, strict=False)]
        if any(g is None for g in gradients) and not may_omit:
            raise Unproved
        return tuple(gradients)

    def _fits(self, cut: Node, target: Edge) -> bool:
        """Whether a cut that an earlier call made also serves for `target`."""
        ancestry = self.ancestry
        if cut not in self._rows or not ancestry.depends(cut, target):
            return True
        fields = [node for node in ancestry.derived.get(cut, ()) if ancestry.depends(node, target)]
        bodies = (ancestry.body(field, target) for field in fields)
        return self._rows[cut] == rows_of(target) and all(bodies)

    def _add_field(self, node: Node, target: Edge) -> None:
        count = prod(shape_of((node, 0))[rows_of(target) :])
        columns = [Derivative(len(self.fields), column, (), True) for column in range(count)]
        self.fields.append(node)
        self._add_cut(
            node, [LinearForm({each: Fraction(1)}, Fraction(0)) for each in columns], target
        )

    def _add_cut(self, node: Node, columns: list[LinearForm], target: Edge) -> None:
        self._columns[node], self._rows[node] = columns, rows_of(target)
        self._hooks.callback(node.register_prehook(partial(self._on_the_way, node)).remove)

    def _on_the_way(self, node: Node, cotangents: Any) -> Any:
        if node in self.ancestry.derived and not self.serving:
            raise Unproved  # TorchScript, say, differentiates by something unknown.
        return (None,) if node in self._blocked else None

    def _gradient(self, x: Tensor, pulled: dict[Node, Tensor], direct: Tensor | None) -> Any:
        """`direct`, plus what the cuts pass on to `x` from their cotangents."""
        target, parts, steady = _edge(x), [] if direct is None else [direct], ZERO
        rows = rows_of(target)
        for node, cotangent in pulled.items():
            if not self.ancestry.depends(node, target):
                continue
            weights = self.follower.constants(self.tracer.value_of(cotangent), rows)
            self._note(node, weights)
            for index, (weight, form) in enumerate(zip(weights, self._columns[node], strict=True)):
                if weight.constant is None:
                    column = cotangent.reshape(*x.shape[:rows], -1)[..., index]
                    slopes = self._derivative(form, x)
                    parts.append(slopes * (column.unsqueeze(-1) if x.dim() > 1 else column))
                elif weight.constant:
                    steady = _plus(steady, weight * form)
        if steady.terms:
            parts.append(self._derivative(steady, x))
        return reduce(torch.add, parts) if parts else None

    def _note(self, cut: Node, weights: Sequence[LinearForm]) -> None:
        constants = tuple(weight.constant for weight in weights)
        cotangent = self._calls if None in constants else (id(cut), constants)
        orders = {(d.field, len(d.by) + 1) for form in self._columns[cut] for d in form.terms}
        self.pulls += [Pull(self._calls, field, order, cotangent) for field, order in orders]

    def _derivative(self, form: LinearForm, x: Tensor) -> Tensor:
        target, attached = _edge(x), torch.is_grad_enabled()
        by, rows = self.targets.index(target), rows_of(target)
        terms = {
            d: w
            for d, w in form.terms.items()
            if self.ancestry.depends(self.fields[d.field], target)
        }
        fields = sorted({d.field for d in terms})
        self.pairs.update((field, by) for field in fields)
        columns = [
            LinearForm({d.again((by, column), attached): w for d, w in terms.items()}, Fraction(0))
            for column in range(prod(x.shape[rows:]))
        ]
        self._made += len(columns)
        if self._made > _MOST_COLUMNS:
            raise Unproved
        with self._unwatched():
            result = self._supply(self, columns, x)
        self.follower.declare(self.tracer.value_of(result), columns, rows)
        if attached:
            assert result.grad_fn is not None
            self.ancestry.derived[result.grad_fn] = [self.fields[field] for field in fields]
            self._add_cut(result.grad_fn, columns, target)
        return result


def blank(gradients: Gradients, columns: Sequence[LinearForm], x: Tensor) -> Tensor:
    """The supply of a survey, which asks only how the derivatives are used."""
    return torch.zeros_like(x, memory_format=torch.contiguous_format, requires_grad=True).clone()


def _plus(a: LinearForm, b: LinearForm) -> LinearForm:
    """The sum of two sums of derivatives. No tensor holds either, so terms may cancel."""
    terms = a.terms | {d: a.terms.get(d, 0) + weight for d, weight in b.terms.items()}
    return LinearForm({d: weight for d, weight in terms.items() if weight}, Fraction(0))


def _edge(x: Tensor | GradientEdge) -> Edge:
    edge = get_gradient_edge(x) if isinstance(x, Tensor) else x
    return edge.node, edge.output_nr


def _require_builtin(roots: Sequence[Any], known: Collection[Node]) -> None:
    """A custom backward pass may read any tensor that it saved, and need not be linear."""
    nodes = [node for node, _ in upstream(filter(None, roots), known)]
    if not all(map(kind_of, nodes)):
        raise Unproved
