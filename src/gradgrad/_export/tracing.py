"""One call of the user's function on stand-ins, as a graph and what it assumes about sizes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn

from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.patches import Patches
from gradgrad._autodiff.scope import one_call
from gradgrad._backend.prune import prune
from gradgrad._backend.replay import Replay
from gradgrad._effects.reachable import reachable
from gradgrad._effects.undo import Undo
from gradgrad._export.sizes import Assumptions
from gradgrad._ir.graph import Graph, Value, is_random
from gradgrad._ir.liveness import needed
from gradgrad._ir.location import user_location
from gradgrad._scan.loop import unrolled
from gradgrad._torch.pytree import TreeSpec, tree_flatten, tree_unflatten
from gradgrad._torch.schemas import schema
from gradgrad._torch.script_source import translated
from gradgrad._torch.scripts import SCRIPT_TYPES
from gradgrad._torch.standins import without_dispatch_modes
from gradgrad._torch.symbolic import SYMBOLIC, expression
from gradgrad._torch.tracing import traceable
from gradgrad._torch.watched_sizes import WatchedSizes
from gradgrad._trace.calls import CallMode
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.tracer import Tracer, current_tracer

aten = torch.ops.aten

_EXTREMES = {aten.max.default, aten.min.default}
_FILLS = {aten.zeros: 0, aten.zeros_like: 0, aten.ones: 1, aten.ones_like: 1}
_PLAIN_RESULTS = (type(None), bool, int, float, str)


class TracedCall(NamedTuple):
    """The graph takes the tensors among the arguments, and then `weights`.

    It gives the tensors among `results`, and then the new contents of the inputs `written`.
    """

    graph: Graph
    weights: list[Tensor]
    written: list[int]
    results: list[
        Any
    ]  # The leaves of the result. Each tensor is a `Value`, and each size is sympy.
    spec: TreeSpec
    places: dict[sympy.Symbol, tuple[int, int | None]]  # The argument and axis of each free size.
    assumptions: Assumptions


class _ExportTracer(Tracer):
    """Lets Python read data that no argument's data can change, such as a cutoff in a buffer."""

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if schema(op).reads_data and len(args) == 1 and not self.is_constant(args[0]):
            with without_dispatch_modes():
                if (known := self._known(self.read(args[0]).value)) is not None:
                    return op(known, **kwargs)
        if op.namespace not in ("aten", "prims", "gradgrad"):
            cure = "Give it a twin in plain torch operations with gg.register."
            self.refuse(Untraceable(f"calls {op}, which is not one of PyTorch's operators", cure))
        if kwargs.get("generator") is not None:
            cure = "Draw from the default generator, or pass the noise as an argument."
            self.refuse(Untraceable("draws from a generator of its own", cure))
        return super().run(op, args, kwargs)

    def _known(self, value: Value) -> Tensor | None:
        nodes = needed(self.tape.nodes, [value])
        # Graph libraries count the molecules of a batch as `int(batch.max()) + 1`, and stand a
        # tensor of zeros in for the `batch` of a single molecule.
        if len(nodes) > 1 and nodes[-1].op in _EXTREMES:
            maker = next((node for node in nodes if nodes[-1].args[0] in node.results), None)
            if maker is not None and (fill := _FILLS.get(maker.op.overloadpacket)) is not None:
                return torch.tensor(fill, dtype=value.dtype)
        graph = self.tape.graph(list(self.captured), [value])
        given = {*graph.inputs, *graph.constants, *(y for n in graph.nodes for y in n.results)}
        read = {*graph.outputs, *(x for node in graph.nodes for x in node.reads())}
        arguments = tree_flatten([(node.args, node.kwargs) for node in graph.nodes])[0]
        is_sized = any(isinstance(item, sympy.Basic) for item in arguments)
        if not read <= given or is_sized or self.written or any(map(is_random, graph.nodes)):
            return None
        graph.sizes = {}
        with torch.no_grad():
            return Replay(graph)(list(self.captured.values()), ())[0]


def _wrap_script(original: Any) -> Any:
    """TorchScript's own sizes are plain numbers, so a script is traced as Python."""

    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(current_tracer(), _ExportTracer) and (translation := translated(script)):
            return translation.function(translation.attributes(script), *args, **kwargs)
        return original.__get__(script)(*args, **kwargs)

    return call


_scripts = Patches()
for _kind in SCRIPT_TYPES:
    _scripts.add(_kind, "__call__", _wrap_script)


def modules_kept(fn: Callable[..., Any]) -> Undo:
    """Puts back what a call of `fn` stores in its modules, which in a trace would hold no data."""
    undo = Undo()
    for _, _, thing in reachable([("fn", fn)]):
        if isinstance(thing, nn.Module):
            undo.module(thing)
    return undo


def trace_call(
    fn: Callable[..., Any], leaves: Sequence[Any], spec: TreeSpec, declared: Sequence[Any]
) -> TracedCall:
    """`leaves` and `spec` are those of `(args, kwargs)`. `declared` has the sizes of each leaf."""
    tracer, assumptions = _ExportTracer(), Assumptions()
    sizes = WatchedSizes(tracer.shapes.sizes.env, assumptions.assume, assumptions.compare)
    tracer.shapes.sizes = sizes
    symbols: dict[Any, Any] = {}
    places: dict[sympy.Symbol, tuple[int, int | None]] = {}

    def size(wanted: Any, example: int, place: tuple[int, int | None]) -> Any:
        if not isinstance(wanted, torch.SymInt) or example < 2:
            return example
        if (key := expression(wanted)) not in symbols:
            symbols[key] = sizes.new(example)
            places[expression(symbols[key])] = place
        return symbols[key]

    def stand_in(index: int, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return size(declared[index], leaf, (index, None)) if type(leaf) is int else leaf
        shape = [size(n, leaf.shape[axis], (index, axis)) for axis, n in enumerate(declared[index])]
        return tracer.placeholder(shape, leaf.dtype, leaf.device).requires_grad_(leaf.requires_grad)

    given = [stand_in(index, leaf) for index, leaf in enumerate(leaves)]
    tensors = [x for x in given if isinstance(x, Tensor)]
    inputs = [*map(tracer.value_of, tensors)]
    args, kwargs = tree_unflatten(given, spec)
    with (
        modules_kept(fn),
        one_call(alone=True),
        unrolled(),
        traceable(),
        tracer,
        CallMode(tracer),
        higher_order(),
        _scripts.applied(),
    ):
        results, result_spec = tree_flatten(fn(*args, **kwargs))
    if tracer.refusals:
        raise tracer.refusals[0].copy()

    def described(result: Any) -> Any:
        if isinstance(result, SYMBOLIC):
            return sizes.resolved(expression(result))
        if not isinstance(result, (Tensor, *_PLAIN_RESULTS)):
            raise TypeError(
                f"{user_location()}: gg.export: the function returns a {type(result).__name__}. "
                "Return tensors, or tuples, lists and dicts of them."
            )
        return tracer.value_of(result) if isinstance(result, Tensor) else result

    results = [*map(described, results)]
    sources = [*tensors, *tracer.captured.values()]
    places_of = {id(x): index for index, x in enumerate(sources)}
    outputs = [result for result in results if isinstance(result, Value)]
    outputs += [memory.ref.value for memory in tracer.written]
    return TracedCall(
        prune(tracer.tape.graph([*inputs, *tracer.captured], outputs, tracer.effects)),
        [*tracer.captured.values()],
        [places_of[id(memory.source)] for memory in tracer.written],
        results,
        result_spec,
        places,
        assumptions,
    )
