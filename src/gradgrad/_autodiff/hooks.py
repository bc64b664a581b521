"""Backward hooks, made to be right in every mode or to say that they cannot be.

A hook that changes a gradient defines a first derivative, as in a deep equilibrium model. Only a
backward pass calls it, so a mode that makes none has to ask whether it matters. And its result can
be differentiated only if the graph shows all that it depends on.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gradgrad._autodiff.graph_errors import engine_lease
from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.refusal import refusing
from gradgrad._autodiff.tape import MethodTape, TapeEntry, cut_off, varying
from gradgrad._ir.location import Location, user_location
from gradgrad._torch.hooks import roots_of_running_pass
from gradgrad._torch.interception import in_forward_mode
from gradgrad._torch.pytree import map_tensors, tensors_in
from gradgrad._torch.tracing import version
from gradgrad.errors import NotDifferentiableError

_COPIES = frozenset({"clone", "contiguous"})
_CURE = (
    "A first derivative in reverse mode counts the hook: `gg.grad(f, detach=True)`, `gg.vjp` or "
    "`gg.jacobian`. For any other, take the hook out of the function: run an equilibrium solver "
    "with its graph, and scale a gradient by `c * z + (1 - c) * gg.stop_gradient(z)`."
)

_registered: ContextVar[tuple[list["GuardedHook"], ...]] = ContextVar("hooks", default=())


@contextmanager
def hooks_registered() -> Iterator[list["GuardedHook"]]:
    """A list that gets each hook that is registered inside the block."""
    found: list[GuardedHook] = []
    token = _registered.set((*_registered.get(), found))
    try:
        yield found
    finally:
        _registered.reset(token)


def needs_a_guard(hook: Any) -> bool:
    """The hooks of gradgrad and of the distributed wrappers only keep books."""
    while isinstance(hook, partial):
        hook = hook.func
    home = getattr(hook, "__module__", None) or ""
    return not home.startswith(("gradgrad.", "torch.distributed.", "torch.nn.parallel."))


class GuardedHook:
    """A hook of a tensor or of a node. Its first argument is what it may replace."""

    def __init__(self, hook: Callable[..., Any]) -> None:
        self.location: Location = user_location()
        # Whether it has been seen to change a gradient, in a pass that was watched.
        self.changes = False
        self.is_probed = False
        # Called after each run.
        self.afterwards: Callable[[], Any] | None = None
        self._hook = hook
        self._lease = engine_lease()  # Only the wrapped engine knows the roots of a pass.
        for found in _registered.get():
            found.append(self)

    def __call__(self, *gradients: Any) -> Any:
        try:
            if self.is_probed or torch.is_grad_enabled() or in_forward_mode():
                return self._watched(gradients)
            return self._hook(*gradients)
        finally:
            if self.afterwards is not None:
                self.afterwards()

    def refusal(self, mode: str) -> NotDifferentiableError:
        return NotDifferentiableError(
            f"{self.location}: the backward hook that is registered here changes the gradient, and "
            f"{mode} calls no hook. {_CURE}"
        )

    def _watched(self, gradients: tuple[Any, ...]) -> Any:
        incoming = tensors_in(gradients)
        versions = list(map(version, incoming))
        with higher_order(), MethodTape() as tape:
            output = self._hook(*gradients)
        result = gradients[0] if output is None else output
        copies = {id(s.results[0]): s.reads[0] for s in tape.steps if _is_copy(s)}
        returned = [copies.get(id(g), g) for g in tensors_in(result)]
        # A module's hook hands back either what its node took or what that gave.
        is_same = any(_are(returned, tensors_in(given)) for given in gradients)
        written = any(step.written for step in tape.steps if _are(step.written, returned))
        if is_same and not written and versions == list(map(version, incoming)):
            return output
        self.changes = True
        if _stays_in_graph(tape, incoming, tensors_in(result)):
            return output
        # The hook may have read anything that the outputs of the pass were computed from.
        sources = varying([incoming, roots_of_running_pass()])
        return map_tensors(lambda g: refusing(g.detach(), sources, self._explain), result)

    def _explain(self) -> str:
        return (
            f"{self.location}: the backward hook that is registered here computes the gradient "
            "from values whose graph is incomplete, so that gradient cannot be differentiated "
            f"again. {_CURE}"
        )


def _is_copy(step: TapeEntry) -> bool:
    return step.name in _COPIES and bool(step.results and step.reads)


def _are(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    return list(map(id, these)) == list(map(id, those))


def _stays_in_graph(tape: MethodTape, incoming: list[Tensor], results: list[Tensor]) -> bool:
    """Whether `results` come from the gradients, from numbers and from weights alone.

    Any other tensor may be a solver's state, which moves with the input and has no graph to say so.
    """
    known = set(map(id, incoming))
    for step in tape.steps:
        if step.name in ("grad", "backward") or not step.reads:
            return False
        if not all(id(x) in known or _is_weight(x) for x in step.reads):
            return False
        known.update(map(id, step.results))
    cuts = cut_off(tape, incoming, incoming, results)
    return known.issuperset(map(id, results)) and not any(cuts)


def _is_weight(x: Tensor) -> bool:
    return isinstance(x, nn.Parameter) or (x.requires_grad and x.is_leaf and x.dim() == 0)


def first_that_changes(
    hooks: Sequence[GuardedHook], backward: Callable[[], Any]
) -> GuardedHook | None:
    """The first of `hooks` to change a gradient during `backward()`."""
    try:
        for hook in hooks:
            hook.is_probed, hook.changes = True, False
        backward()
    finally:
        for hook in hooks:
            hook.is_probed = False
    return next((hook for hook in hooks if hook.changes), None)
