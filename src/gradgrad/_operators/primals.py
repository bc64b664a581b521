"""Checking the arguments and outputs of a function that is about to be differentiated."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from gradgrad._autodiff.examined import evaluated
from gradgrad._autodiff.rerooting import RefuseRerooting
from gradgrad._autodiff.reverse import is_differentiable
from gradgrad._ir.location import user_location
from gradgrad._operators.arguments import describe
from gradgrad._torch.pytree import split_tensors, tree_flatten, tree_leaves


def split_primals(operator: str, tree: Any) -> tuple[list[Tensor], Callable[[Any], Any]]:
    """As `split_tensors`, for a pytree that is to be differentiated. `None` passes through."""
    for leaf in tree_leaves(tree):
        if leaf is None or (isinstance(leaf, Tensor) and is_differentiable(leaf)):
            continue
        if isinstance(leaf, nn.Module):
            cure = "For a module's parameters, write `gg.grad(f, wrt=module)`."
        elif isinstance(leaf, Tensor):
            cure = "Convert it with `.float()`; for tokens, differentiate by their embeddings."
        else:
            cure = (
                "Make it a tensor with `torch.tensor`, or leave it out of what is differentiated."
            )
        raise TypeError(
            f"{user_location()}: {operator} differentiates by floating-point tensors, and got "
            f"{describe(leaf)}. {cure}"
        )
    tensors, rebuild = split_tensors(tree)
    if not tensors:
        raise ValueError(f"{user_location()}: {operator} got no tensor to differentiate by.")
    return tensors, rebuild


def matching(operator: str, name: str, tree: Any, model_name: str, model: Any) -> list[Tensor]:
    """The tensors of `tree`, which must have the structure and the shapes of `model`."""
    (leaves, spec), (wanted, wanted_spec) = (
        tree_flatten(_keyed_as(tree, model)),
        tree_flatten(model),
    )
    if spec != wanted_spec:
        raise ValueError(
            f"{user_location()}: {operator} needs {name} with the same structure as {model_name}, "
            f"and got {_outline(tree)} for {_outline(model)}."
        )
    tensors = []
    for leaf, like in zip(leaves, wanted, strict=True):
        if not isinstance(like, Tensor):
            continue
        if not isinstance(leaf, Tensor) or (
            is_differentiable(like) and not is_differentiable(leaf)
        ):
            raise TypeError(
                f"{user_location()}: {operator} needs floating-point tensors as {name}, and got "
                f"{describe(leaf)}. For no change, pass `torch.zeros_like` of the value."
            )
        if leaf.shape != like.shape:
            raise ValueError(
                f"{user_location()}: {operator} needs {name} with the shapes of {model_name}, and "
                f"got {tuple(leaf.shape)} for {tuple(like.shape)}."
            )
        tensors.append(leaf)
    return tensors


def evaluate(
    operator: str, call: Callable[[], Any], roots: Sequence[Tensor], has_aux: bool
) -> tuple[Any, Any]:
    """`(output, aux)` from `call()`, the user's function of `roots`."""
    result = RefuseRerooting(roots).run(call)
    evaluated(
        roots, result[0] if has_aux and isinstance(result, tuple | list) and result else result
    )
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"{user_location()}: with `has_aux=True`, {operator} needs `f` to return "
            f"`(value, aux)`, and it returned {describe(result)}."
        )
    return result[0], result[1]


def _keyed_as(tree: Any, model: Any) -> Any:
    """`tree`, with its dicts in the order of `model`'s: PyTorch's pytrees go by position."""
    if isinstance(tree, dict) and isinstance(model, dict) and tree.keys() == model.keys():
        if type(tree) is type(model) and type(tree) is not dict:
            return tree
        return type(model)({key: _keyed_as(tree[key], model[key]) for key in model})
    if type(tree) in (tuple, list) and type(model) in (tuple, list) and len(tree) == len(model):
        return type(model)(map(_keyed_as, tree, model))
    return tree


def _outline(tree: Any) -> str:
    leaves, spec = tree_flatten(tree)
    return repr(spec.unflatten([...] * len(leaves))).replace("Ellipsis", "*")
