"""Reverse mode that works wherever it is called, and forward mode built from it.

Outside `torch.func` this is plain autograd, which knows old-style Functions, checkpointing and
batch norm. Inside a transform autograd cannot be called, and `torch.func.vjp` takes over.
"""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.autograd.graph import Node, get_gradient_edge

from gradgrad._effects.walk import leaf_of, nodes_below
from gradgrad._torch.functorch import layers, transforms_active
from gradgrad._torch.pytree import map_tensors, split_tensors

_pushing = ContextVar("pushing", default=False)
is_pushing_forward = _pushing.get


class Pullback:
    """One evaluation of `f(*primals) -> (output, aux)`, whose derivative can be pulled often.

    `output` and `aux` are pytrees, and `outputs` lists the tensors of `output`. Each tensor that
    leaves this class is attached to what it depends on that requires grad, and to nothing if
    gradients were off at the evaluation. `f` gets copies of the primals.
    """

    def __init__(self, f: Callable[..., tuple[Any, Any]], primals: Sequence[Tensor]) -> None:
        self._attached = torch.is_grad_enabled()
        self._primals = primals
        self._transformed = transforms_active()
        evaluate = self._by_transform if self._transformed else self._by_autograd
        self.outputs, rebuild, self.aux = evaluate(f)
        self.output = rebuild(self.outputs)

    def __call__(
        self, cotangents: Sequence[Tensor | None], *, detach: bool = False
    ) -> list[Tensor]:
        """A gradient for each primal. `cotangents` has an entry for each of `outputs`."""
        wanted = self._attached or any(v is not None and tracked(v) for v in cotangents)
        attach = wanted and torch.is_grad_enabled() and not detach
        if self._transformed:
            seeds = [
                torch.zeros_like(output) if cotangent is None else cotangent
                for output, cotangent in zip(self.outputs, cotangents, strict=True)
                if is_differentiable(output)
            ]
            with torch.set_grad_enabled(attach):
                gradients = list(self._pull(seeds))
        else:
            found = pull_back(self._recorded, self._roots, cotangents, attach=attach)
            gradients = settled(zeros_for_none(found, self._primals), attach=attach)
        return [gradient.detach() for gradient in gradients] if detach else gradients

    def _by_autograd(self, f: Callable[..., Any]) -> tuple[list[Tensor], Callable[..., Any], Any]:
        sources = [x if x.requires_grad and self._attached else _leaf(x) for x in self._primals]
        try:
            with torch.enable_grad():
                # A copy may be written to, and is distinct from the same tensor closed over by f.
                copies = [source.clone() for source in sources]
                self._roots = [get_gradient_edge(copy) for copy in copies]
                output, aux = f(*copies)
        finally:
            # From here on, a backward pass deposits nothing in the leaves made here.
            for source, primal in zip(sources, self._primals, strict=True):
                if source is not primal:
                    source.requires_grad_(False)
        self._recorded, rebuild = split_tensors(output)
        outputs, aux = settled((self._recorded, aux), attach=self._attached)
        return outputs, rebuild, aux

    def _by_transform(self, f: Callable[..., Any]) -> tuple[list[Tensor], Callable[..., Any], Any]:
        rebuilders: list[Callable[..., Any]] = []

        def flat(*primals: Tensor) -> tuple[list[Tensor], tuple[list[Tensor], list[Tensor]]]:
            output, aux = f(*[primal.clone() for primal in primals])
            outputs, rebuild_output = split_tensors(output)
            extras, rebuild_aux = split_tensors(aux)
            rebuilders.extend((rebuild_output, rebuild_aux))
            # `torch.func.vjp` refuses an empty list of outputs.
            moving = [y for y in outputs if is_differentiable(y)] or [torch.zeros(())]
            return moving, (outputs, extras)

        # A function mode sees these reads of the primals, and would not see the transform's own.
        primals = [x.clone() if x.is_inference() else x.view_as(x) for x in self._primals]
        _, pull, tensors = torch.func.vjp(flat, *primals, has_aux=True)  # type: ignore[misc]
        self._pull = lambda seeds: pull(seeds or [torch.zeros(())])
        outputs, extras = tensors if self._attached else settled(tensors, attach=False)
        return outputs, rebuilders[0], rebuilders[1](extras)


def pushforward(
    f: Callable[..., tuple[Any, Any]],
    primals: Sequence[Tensor],
    tangents: Sequence[Tensor],
    *,
    detach: bool = False,
) -> tuple[Any, Any, Any]:
    """`(output, its tangent, aux)`, for `f(*primals) -> (output, aux)`.

    A pullback is linear in its cotangent, so the pullback of a pullback is forward mode. PyTorch's
    own forward mode is silently wrong when nested, and lacks many operators.
    """
    attached = torch.is_grad_enabled()
    with torch.enable_grad():
        # Under `no_grad`, the primals' history is of no interest.
        pushing = _pushing.set(True)
        try:
            reverse = Pullback(f, primals if attached else settled(list(primals), attach=False))
        finally:
            _pushing.reset(pushing)
        moving = [y for y in reverse.outputs if is_differentiable(y)]

        def pull(*cotangents: Tensor) -> tuple[list[Tensor], None]:
            rest = iter(cotangents)
            return reverse(
                [next(rest) if is_differentiable(y) else None for y in reverse.outputs]
            ), None

        forward = Pullback(pull, [torch.zeros_like(y) for y in moving]) if moving else None
    pushed = iter(forward(tangents, detach=detach) if forward else ())
    outputs, rebuild = split_tensors(reverse.output)
    tangent = rebuild(
        next(pushed) if is_differentiable(y) else torch.zeros_like(y) for y in outputs
    )
    result = reverse.output, tangent, reverse.aux
    return result if attached else settled(result, attach=False)


def pull_back(
    outputs: Sequence[Tensor],
    inputs: Sequence[Any],
    cotangents: Sequence[Tensor | None],
    *,
    attach: bool,
) -> list[Tensor | None]:
    """`autograd.grad`, giving `None` for each input that no output reaches. It frees nothing."""
    pairs = zip(outputs, cotangents, strict=True)
    live = [(y, seed) for y, seed in pairs if seed is not None and y.requires_grad]
    if not live or not inputs:
        return [None] * len(inputs)
    ys, seeds = zip(*live, strict=True)
    found = torch.autograd.grad(
        ys, inputs, seeds, retain_graph=True, create_graph=attach, allow_unused=True
    )
    return list(found)


def zeros_for_none(gradients: Iterable[Tensor | None], primals: Iterable[Tensor]) -> list[Tensor]:
    pairs = zip(gradients, primals, strict=True)
    return [torch.zeros_like(x) if gradient is None else gradient for gradient, x in pairs]


def is_differentiable(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def tracked(tensor: Tensor) -> bool:
    """Whether autograd, or any transform that is running, follows `tensor`."""
    return any(layer.requires_grad for layer in layers(tensor))


def settled(tree: Any, *, attach: bool) -> Any:
    """`tree`, with each tensor detached unless it depends on a leaf that still requires grad."""
    if attach and transforms_active():
        return tree
    dead: set[Node] = set()

    def settle(tensor: Tensor) -> Tensor:
        if not tensor.requires_grad or (attach and _reaches_live_leaf(tensor.grad_fn, dead)):
            return tensor
        # Detaching would also drop a tangent of `torch.autograd.forward_ad`.
        return tensor.detach() if unpack_dual(tensor).tangent is None else tensor

    return map_tensors(settle, tree)


def _reaches_live_leaf(start: Node | None, dead: set[Node]) -> bool:
    if start is None:
        return True
    seen = []
    for node in nodes_below([start], lambda parent, _: parent not in dead):
        if not node.next_functions and ((leaf := leaf_of(node)) is None or leaf.requires_grad):
            return True
        seen.append(node)
    dead.update(seen)
    return False


def _leaf(x: Tensor) -> Tensor:
    if not x.is_inference() and unpack_dual(x).tangent is None:
        return x.detach().requires_grad_()
    with torch.no_grad():
        return x.clone().requires_grad_()
