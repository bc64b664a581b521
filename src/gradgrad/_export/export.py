"""`gg.export`: trace the function with its derivatives, and hand the graph to `torch.export`.

`torch.export` cannot follow `autograd.grad`, but the traced graph holds the backward pass as plain
operators. PyTorch also keeps the last word on what `dynamic_shapes` means: a first export, of a
function that does nothing, tells which sizes are free.
"""

import inspect
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.scope import eagerly
from gradgrad._effects.exclusive import exclusively
from gradgrad._effects.generators import seeded
from gradgrad._effects.undo import Undo
from gradgrad._export.portable import free_sizes, portable
from gradgrad._export.tracing import TracedCall, modules_kept, trace_call
from gradgrad._operators.arguments import complaint, describe, require_callable
from gradgrad._torch.placeholders import clean_slate
from gradgrad._torch.pytree import key_paths, map_tensors, tree_flatten, tree_leaves
from gradgrad._trace.refusal import Untraceable
from gradgrad.errors import DerivativeError


def export(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """A module or function whose body takes derivatives, as a program of PyTorch's operators.

    The program holds a copy of the weights, runs without gradgrad and under `no_grad`, and gives
    constants. It is compared once with `fn` under `higher_order()`, on the example.

    Args:
        fn: A module or a function. It may call `autograd.grad` and gradgrad's operators.
        args: Example positional arguments.
        kwargs: Example keyword arguments.
        dynamic_shapes: The sizes that may change, as `torch.export.export` takes them.
    """
    require_callable("gg.export", fn, "fn")
    if not isinstance(args, tuple):
        problem = f"`args` must be a tuple, such as `(x,)`, and is {describe(args)}"
        raise TypeError(complaint("export", problem))
    if not isinstance(kwargs, dict | None):
        raise TypeError(complaint("export", f"`kwargs` must be a dict, and is {describe(kwargs)}"))
    with eagerly(), clean_slate(), exclusively():
        example = _Example(fn, args, kwargs or {}, dynamic_shapes)
        declared = example.declared_sizes()
        try:
            call = trace_call(fn, example.leaves, example.spec, declared)
        except Untraceable as refusal:
            what = "gg.export: the function" + str(refusal).removeprefix("it")
            raise DerivativeError(what) from refusal.__cause__
        _refuse_fixed_sizes(example, call)
        owner = getattr(fn, "__self__", fn)
        program = example.exported(*portable(call, owner, example.leaves))
        _check(program, fn, example, call)
    return program


class _Example:
    """The example call. Any function of its leaves can be exported with the signature of `fn`."""

    def __init__(self, fn: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> None:
        self._given, self._dynamic_shapes = (args, kwargs), dynamic_shapes
        self.leaves, self.spec = tree_flatten(self._given)
        self._signature = None
        with suppress(TypeError, ValueError):
            self._signature = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn)
        try:
            names = self._signature.bind(*args, **kwargs).arguments if self._signature else args
        except TypeError as error:
            raise TypeError(
                complaint("export", f"the example does not fit `fn`: {error}")
            ) from None
        if isinstance(names, dict) and len(names) == len(args) + len(kwargs):
            by_name = {**dict(zip(names, args, strict=False)), **kwargs}
            self.names = [name + path for name, x in by_name.items() for path in key_paths(x)]
        else:
            self.names = [f"args{path}" for path in key_paths(args)]
            self.names += [f"kwargs{path}" for path in key_paths(kwargs)]

    def copied(self) -> Any:
        """Arguments that a call may write to. They share no memory with each other."""
        return map_tensors(
            lambda x: x.detach().clone(memory_format=torch.contiguous_format), self._given
        )

    def exported(self, module: nn.Module, run: Callable[[Sequence[Any]], Any]) -> ExportedProgram:
        def forward(*args: Any, **kwargs: Any) -> Any:
            return run(tree_leaves((args, {name: kwargs[name] for name in self._given[1]})))

        if self._signature:
            forward.__signature__ = self._signature  # type: ignore[attr-defined]
        module.forward = forward
        shapes = self._dynamic_shapes
        if hasattr(shapes, "dynamic_shapes"):  # A `ShapesCollection` knows tensors by identity.
            shapes = shapes.dynamic_shapes(module, *self._given)
        return torch.export.export(module, *self.copied(), dynamic_shapes=shapes, strict=False)

    def declared_sizes(self) -> list[Any]:
        """For each leaf, its shape or its value, with a symbol wherever that may change."""
        program = self.exported(nn.Module(), lambda leaves: ())
        found = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder"]
        return [x.shape if isinstance(x, Tensor) else x for x in found]


def _refuse_fixed_sizes(example: _Example, call: TracedCall) -> None:
    """Raise if the trace assumed more than `dynamic_shapes` allows, and name the first line."""
    guards = call.assumptions.guards

    def is_too_many(count: int) -> bool:
        def require(leaves: Sequence[Any]) -> tuple[()]:
            call.assumptions.require_guards(free_sizes(call, leaves), count)
            return ()

        try:
            example.exported(nn.Module(), require)
        except (RuntimeError, ValueError):
            return True
        return False

    if not guards or not is_too_many(len(guards)):
        return
    first = bisect_left(range(1, len(guards)), True, key=is_too_many)
    condition, where = list(guards.items())[first]
    spelled = {
        symbol: sympy.Symbol(example.names[index] + ("" if axis is None else f".shape[{axis}]"))
        for symbol, (index, axis) in call.places.items()
    }
    sides = [side.xreplace(spelled) for side in condition.args]
    relation = getattr(condition, "rel_op", None)
    text = f"{sides[0]} {relation} {sides[1]}" if relation else condition.xreplace(spelled)
    raise DerivativeError(
        f"gg.export: the function needs {text} at {where}, which `dynamic_shapes` does not "
        "promise. `len(x)`, `int(n)`, `range(n)` and a loop over a tensor each fix a size: write "
        "`x.shape[0]` and whole-tensor operations. Or declare the size as it is needed: fixed, "
        "within `Dim(name, min=, max=)`, or with one `Dim` for sizes that are equal."
    )


def _check(program: ExportedProgram, fn: Any, example: _Example, call: TracedCall) -> None:
    """Raise unless `program` gives what `fn` does. Both get the same draws and leave no trace."""
    args, kwargs = example.copied()
    for copied, leaf in zip(tree_leaves((args, kwargs)), example.leaves, strict=True):
        if isinstance(leaf, Tensor):
            copied.requires_grad_(leaf.requires_grad)
    first_weight = len(call.graph.inputs) - len(call.weights)
    with modules_kept(fn) as undo, seeded(0), higher_order():
        for index in call.written:
            if index >= first_weight:
                undo.values(call.weights[index - first_weight])
        expected = map_tensors(lambda y: y.detach().clone(), fn(*args, **kwargs))
    args, kwargs = example.copied()
    with Undo() as undo, seeded(0), torch.no_grad():
        for tensor in program.state_dict.values() if call.written else ():
            undo.values(tensor)
        found = program.module()(*args, **kwargs)
    (wanted, spec), (got, found_spec) = tree_flatten(expected), tree_flatten(found)
    pairs = zip(key_paths(expected), wanted, got, strict=False)
    wrong = "" if spec != found_spec else next((p for p, a, b in pairs if not _agree(a, b)), None)
    if wrong is not None:
        problem = (
            f"`result{wrong}` of the exported program differs from that of the function, on the "
            "example. A function must give the same on each call: pass counters, NumPy's random "
            "numbers and other Python state to it as tensors."
        )
        raise DerivativeError(complaint("export", problem))


def _agree(wanted: Any, got: Any) -> bool:
    if not isinstance(wanted, Tensor) or not isinstance(got, Tensor):
        return type(wanted) is type(got) and wanted == got
    if (wanted.shape, wanted.dtype) != (got.shape, got.dtype):
        return False
    if not (wanted.is_floating_point() or wanted.is_complex()) or not wanted.numel():
        return torch.equal(wanted, got)
    # The operators are the same, so only the order of a sum can differ. Where terms cancel, as the
    # forces in a perfect crystal do, the result is all rounding error.
    eps = torch.finfo(wanted.dtype).eps
    scale = wanted.abs().nan_to_num(0, 0, 0).max().item()
    return torch.allclose(got, wanted, rtol=0, atol=eps**0.5 * scale + 16 * eps, equal_nan=True)
