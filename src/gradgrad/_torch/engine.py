"""The autograd engine: the one door that every backward pass goes through, and its nodes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable
from torch.autograd.graph import Node

from gradgrad._torch.isolation import unobserved
from gradgrad._torch.names import private

Around = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_RUN_ARGUMENTS = ("tensors", "grad_tensors", "keep_graph", "create_graph", "inputs")
# The inputs of each backward pass that is running. On a GPU, its nodes run on other threads.
_asked: dict[object, Any] = {}
_running_pass = private("torch._C", "_current_graph_task_id", lambda: 0)


# Each backward pass looks the engine up here.
ENGINE = Variable, "_execution_engine"


class WrappedEngine(private("torch._C", "_ImperativeEngine", object)):  # type: ignore[misc]
    """Has `engine` make each backward pass as `around(run, args, kwargs)`.

    PyTorch has no hook for a pass that fails, and a hook on a node sees only that node.
    """

    def __init__(self, around: Around, engine: Any) -> None:
        self._around, self._engine = around, engine
        self.queue_callback = engine.queue_callback
        self.is_checkpoint_valid = engine.is_checkpoint_valid

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        token = object()
        try:
            _asked[token] = run_arguments(args, kwargs)[1]
            return self._around(self._engine.run_backward, args, kwargs)
        finally:
            _asked.pop(token, None)


def run_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The roots and the inputs of a backward pass: tensors, or gradient edges."""
    given = dict(zip(_RUN_ARGUMENTS, args, strict=False)) | kwargs
    return given.get("tensors", ()), given.get("inputs", ())


def asked_edges() -> set[tuple[Node | None, int]]:
    """Where the backward passes that are running now have been asked for a gradient."""
    return {(node_of(x), x.output_nr) for inputs in [*_asked.values()] for x in inputs or ()}


def call_node(node: Any, *seeds: Tensor | None) -> tuple[Any, ...]:
    """What `node` sends along each of its edges, before the engine would sum over broadcast axes.

    Inside `autograd.grad`, as when a checkpoint recomputes, a node leaves out every gradient that
    the running pass has no use for. So there it is called from a pass of its own, which wants all.
    """
    found: list[Any] = []
    grad = torch.is_grad_enabled()

    def call() -> None:
        with torch.set_grad_enabled(grad):
            found.append(node(*seeds))

    if _running_pass() < 0:
        call()
    else:
        with unobserved(), torch.enable_grad():
            leaf = torch.zeros((), device="cpu", requires_grad=True)
            root, seed = _CallsBack.apply(leaf, call), leaf.detach()
        # `backward()` would take the innermost function mode off the stack.
        getattr(*ENGINE).run_backward(
            (root,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
    return found[0] if isinstance(found[0], tuple) else (found[0],)


class _CallsBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Callable[[], None]) -> Tensor:
        ctx.call = call
        return x.clone()

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[None, None]:
        ctx.call()
        return None, None


def saves_tensors(node: Node) -> bool:
    """Whether a second backward pass through `node` is sure to fail."""
    if function_class(node):
        return False
    saved = (getattr(node, name[4:]) for name in dir(node) if name.startswith("_raw_saved_"))
    return any(isinstance(value, Tensor) for value in saved)


def saves_its_result(result: Tensor) -> bool:
    """Whether the derivative of the operator that made `result` is computed from `result`."""
    if (node := result.grad_fn) is None:
        return False
    names = [name[4:] for name in dir(node) if name.startswith("_raw_saved_")]
    saved = node.saved_tensors if function_class(node) else [getattr(node, n) for n in names]  # type: ignore[attr-defined]
    return any(isinstance(value, Tensor) and value.grad_fn is node for value in saved)


def node_of(root: Any) -> Node | None:
    """The node of a tensor or a gradient edge."""
    return root.grad_fn if isinstance(root, Tensor) else root.node


def notes_of(node: Node) -> dict[str, Any]:
    """A dict that lives as long as `node`. PyTorch annotates it as a method."""
    return node.metadata  # type: ignore[return-value]


def unpacking_error(node: Node) -> str:
    """What PyTorch says when `node` reads the tensors that it saved. Empty if all is well."""
    names = [name[4:] for name in dir(node) if name.startswith("_raw_saved_")]
    for name in ["saved_tensors"] if function_class(node) else names:
        try:
            getattr(node, name, None)
        except RuntimeError as error:
            return str(error)
    return ""


def function_class(node: Node | None) -> type | None:
    """The custom Function that made `node`, if one did."""
    return getattr(node, "_forward_cls", None)
