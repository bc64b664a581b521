"""A traced call as a module that makes only PyTorch's own calls, for `torch.export` to take."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from gradgrad._backend.replay import Replay
from gradgrad._export.sizes import evaluated
from gradgrad._export.tracing import TracedCall
from gradgrad._ir.graph import Node, Value
from gradgrad._torch.pytree import tree_unflatten

aten = torch.ops.aten

_SUMS = (aten.add.Tensor, aten.sub.Tensor)
_SQUEEZES = (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)


def free_sizes(call: TracedCall, leaves: Sequence[Any]) -> dict[sympy.Symbol, Any]:
    return {
        symbol: leaves[index] if axis is None else leaves[index].shape[axis]
        for symbol, (index, axis) in call.places.items()
    }


def portable(
    call: TracedCall, owner: Any, examples: Sequence[Any]
) -> tuple[nn.Module, Callable[[Sequence[Any]], Any]]:
    """A module with a copy of each weight, and a function of the arguments' leaves that reads it.

    The weights keep the names that they have in `owner`, if that is a module.
    """
    graph, holder = call.graph, nn.Module()
    graph = replace(
        graph,
        inputs=[*graph.inputs, *graph.constants],
        nodes=[new for node in graph.nodes for new in _portably(node)],
        constants={},
    )
    names = _hold(holder, [*call.weights, *call.graph.constants.values()], owner)
    replay, traced = Replay(graph), free_sizes(call, examples)

    def run(leaves: Sequence[Any]) -> Any:
        sizes = free_sizes(call, leaves)
        call.assumptions.require_guards(sizes)
        call.assumptions.refuse_small(sizes, traced)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        weights = [getattr(holder.get_submodule(path), name) for path, name in names]
        # The graph has lost its `no_grad` regions and custom backward passes, so a derivative of
        # it could be wrong. The results are therefore constants.
        inputs = [*(x.detach() for x in tensors), *weights]
        outputs = iter(replay(inputs, tuple(sizes[symbol] for symbol in graph.sizes)))
        results = [
            next(outputs) if isinstance(result, Value) else evaluated(result, sizes)
            for result in call.results
        ]
        # A result may be a view of the contents that a write replaces.
        if call.written:
            results = [y.clone() if isinstance(y, Tensor) else y for y in results]
        for index, contents in zip(call.written, [y.clone() for y in outputs], strict=True):
            inputs[index].copy_(contents)
        return tree_unflatten(results, call.spec)

    return holder, run


def _portably(node: Node) -> Iterator[Node]:
    """`node` in PyTorch's operators, with the traced meaning at any size and under AOTInductor."""
    if node.op is torch.ops.gradgrad.refuse_if.default:
        condition, _, message = node.args
        holds = Value((), torch.bool, condition.device)
        yield Node(aten.logical_not.default, (condition,), {}, (holds,))
        yield Node(aten._assert_async.msg, (holds, message), {}, ())
    elif node.op is aten.reshape.default or node.op in _SQUEEZES:
        yield Node(aten.reshape.default, (node.args[0], [*node.results[0].shape]), {}, node.results)  # type: ignore[union-attr]
    elif node.op in _SUMS and node.kwargs.get("alpha", 1) != 1 and _is_like_result(node, 1):
        # Inductor turns `add(a @ b, c, alpha=k)` into `addmm(c, a, b)`, and so loses the factor.
        first, second = node.args
        yield Node(aten.mul.Tensor, (second, node.kwargs["alpha"]), {}, (term := replace(second),))
        yield Node(node.op, (first, term), {}, node.results)
    else:
        yield node


def _is_like_result(node: Node, place: int) -> bool:
    return getattr(node.args[place], "dtype", None) is node.results[0].dtype  # type: ignore[union-attr]


def _hold(holder: nn.Module, tensors: Sequence[Tensor], owner: Any) -> list[tuple[str, str]]:
    """Register a frozen copy of each tensor. Gives the path and the name of each."""
    state = owner.state_dict(keep_vars=True) if isinstance(owner, nn.Module) else {}
    known = {id(tensor): name for name, tensor in reversed(state.items())}
    names = []
    for index, tensor in enumerate(tensors):
        path, _, name = known.get(id(tensor), f"_constant_{index}").rpartition(".")
        module = holder
        for part in filter(None, path.split(".")):
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        if isinstance(tensor, nn.Parameter):
            module.register_parameter(name, nn.Parameter(copy, requires_grad=False))
        else:
            module.register_buffer(name, copy)
        names.append((path, name))
    return names
