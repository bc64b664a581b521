"""The results of a compiled function, where eager mode's gradient of one passes through another.

To autograd the outputs of a program are siblings, so a hook on one of them, or a derivative by it,
would miss the gradient that comes by way of the others. Each result therefore gets a node of its
own, with edges to its *ancestors*: the results that its history would lead to in eager mode.

While nobody looks at an ancestor's gradient, that node only hands its seed to the program. If
somebody does, it replays the recording eagerly, and stops the gradient at the ancestor.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradgrad._autodiff.graph_errors import ErrorTranslation, engine_lease
from gradgrad._autodiff.reverse import pull_back
from gradgrad._compile.freed import second_backward
from gradgrad._compile.programs import too_long, usage_of
from gradgrad._compile.replays import Input, catch_up, replayed_on_stand_ins
from gradgrad._compile.stages import CLOCKS
from gradgrad._effects.exclusive import exclusively
from gradgrad._effects.walk import leaves_below, nodes_below
from gradgrad._record.layouts import layout_of
from gradgrad._record.ops import Pick
from gradgrad._record.recording import Recording, Structure
from gradgrad._record.snapshots import Snapshot
from gradgrad._record.traces import Trace
from gradgrad._rewrite.rewriting import HEAVIEST
from gradgrad._torch.engine import asked_edges, saves_its_result
from gradgrad._torch.hooks import notice_hooks, prehooks_of
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.placeholders import clean_slate
from gradgrad._torch.tracing import graph_is_kept, has_hooks, lean_apply

_KEPT_FAMILIES = 16


class Family(NamedTuple):
    """How the values at `positions` of a structure stand to one another. Each is a *member*."""

    structure: Structure
    positions: tuple[int, ...]
    ancestors: list[list[int]]
    sources: list[list[int]]  # For each member, the inputs that its history leads to.
    reads_itself: list[bool]  # Whether its own derivative is computed from it, as a tanh's is.


def family_of(recording: Recording, positions: tuple[int, ...]) -> Family | None:
    """`None` if there is one value, which no later gradient can pass through a second time."""
    structure = recording.structure
    if len(positions) == 1:
        op, args = structure.calls[positions[0]]
        if not (structure.calls[args[0]][0] if type(op) is Pick else op).saves_result:
            return None
    families = usage_of(structure).families
    if positions not in families:
        if len(families) >= _KEPT_FAMILIES:
            families.clear()
        with CLOCKS.timing_a_build(), exclusively(), clean_slate():
            families[positions] = _traced(structure, recording.numbers, positions)
    return families[positions]


def _traced(structure: Structure, numbers: Sequence[Any], positions: tuple[int, ...]) -> Family:
    """The program's own trace will not do: it may have been rewritten to Taylor mode."""
    if structure.weight > HEAVIEST:
        raise too_long(structure)
    trace = Trace(structure, numbers, [None] * len(numbers))
    with trace.running():
        members = structure.replay(trace.inputs, trace.numbers, positions)
    with trace.tracer:
        reads_itself = [*map(saves_its_result, members)]
    ancestors = []
    for index, member in enumerate(members):
        edges = {edge for node in nodes_below([member.grad_fn]) for edge in node.next_functions}
        earlier = enumerate(members[:index])
        ancestors.append([i for i, y in earlier if y.grad_fn and (y.grad_fn, y.output_nr) in edges])
    sources = [sorted(each) for each in leaves_below(members, trace.inputs)]
    return Family(structure, positions, ancestors, sources, reads_itself)


class Relatives:
    """The members of `family` in one call. Add them in their order, with function modes off."""

    def __init__(self, family: Family, inputs: Sequence[Input], numbers: Sequence[Any]) -> None:
        self.family, self._inputs, self._numbers = family, inputs, numbers
        self._sources = {
            index: given.source()
            for index, given in enumerate(inputs)
            if isinstance(given, Snapshot) and given.layout.requires_grad
        }
        self._ancestors = {member for each in family.ancestors for member in each}
        # Only the wrapped engine knows what a backward pass is asked for.
        self._lease = engine_lease() if self._ancestors else None
        self._is_watched: dict[int, Callable[[], bool]] = {}
        self._snapshots: dict[int, Snapshot] = {}

    def add_result(self, member: int, value: Tensor, real: Mapping[int, Tensor]) -> Tensor:
        """`value`, with a node of its own. `real` has the tensors of the earlier members."""
        sources = [self._sources[index] for index in self.family.sources[member]]
        ancestors = [real[index] for index in self.family.ancestors[member]]
        # A saved tensor is the one way for a node to hold its own result. The hooks spare it the
        # test of its version, since it is saved for its history alone.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            result = _apply((self, member), value, *sources, *ancestors)
        noticed = result.grad_fn.hooks_noticed
        self._keep(member, result, lambda tensor: bool(noticed))
        return result

    def add_view(self, member: int, view: Tensor) -> None:
        """Once a view has been dropped, nothing can tell whether it was given a hook."""
        if member in self._ancestors:
            prehooks = prehooks_of(view.grad_fn)
            self._keep(member, view, lambda tensor: tensor is None or bool(prehooks))

    def _keep(self, member: int, tensor: Tensor, is_hooked: Callable[[Any], bool]) -> None:
        if member in self._ancestors or self.family.reads_itself[member]:
            self._snapshots[member] = Snapshot(alias := tensor.detach(), layout_of(alias), True)
        # The Python object may yet be swapped for a placeholder's, so it is found by `follow`.
        self._is_watched[member] = partial(is_hooked, None)
        self._hooked = is_hooked

    def follow(self, member: int, tensor: Tensor) -> None:
        """`tensor` is the Python object that the user's code has for the last member added."""
        if member in self._ancestors:
            reference, is_hooked = weakref.ref(tensor), self._hooked

            def is_watched() -> bool:
                y = reference()
                return is_hooked(y) or (y is not None and (y.retains_grad or has_hooks(y)))

            self._is_watched[member] = is_watched

    def pull_back(self, member: int, ctx: Any, seed: Tensor) -> Sequence[Tensor | None] | None:
        """The gradients of its sources and ancestors, or `None` if the program's will do."""
        family, again = self.family, torch.is_grad_enabled()
        ancestors, own = family.ancestors[member], [member] * family.reads_itself[member]
        if not (ancestors or own):
            return None
        asked, edges = asked_edges(), ctx.next_functions[len(ctx.next_functions) - len(ancestors) :]
        with without_function_modes():
            is_watched = any(self._is_watched[i]() for i in ancestors) or asked.intersection(edges)
            is_overwritten = any(self._snapshots[i].is_overwritten() for i in ancestors + own)
        if not (again or is_watched or is_overwritten):
            return None
        members = [*ancestors, member]
        positions = [family.positions[index] for index in members]
        sources = {index: self._sources[index] for index in family.sources[member]}

        def replay(inputs: list[Tensor]) -> list[Tensor]:
            values = family.structure.replay(
                inputs[: len(family.structure.forms)], self._numbers, positions
            )
            for index, value in zip(members, values, strict=True):
                if index in self._snapshots and not self._snapshots[index].is_stale():
                    catch_up(self._snapshots[index], value)
            return values

        values, inner = replayed_on_stand_ins(replay, self._inputs, sources)
        *stops, last = map(get_gradient_edge, values)
        if not again:
            return _Stopped(inner + stops, stops).pull_back(values[-1:], [seed])
        # A later gradient that reaches the replayed result belongs to the real one.
        outer = [*sources.values(), *ctx.saved_tensors]
        later = _Stopped([*inner, *stops, last], [*stops, last])
        return _Stopped(inner + stops, stops).bridged(values[-1:], [seed], later, outer)


class _Stopped(NamedTuple):
    """A replayed graph, whose gradients are taken at `edges`, and go no further than `stops`."""

    edges: list[Any]
    stops: list[Any]

    def pull_back(self, outputs: Sequence[Any], seeds: Sequence[Any]) -> list[Tensor | None]:
        with ExitStack() as stack, ErrorTranslation():
            for edge in self.stops:
                stack.enter_context(edge.node.register_prehook(partial(_without, edge.output_nr)))
            return pull_back(outputs, self.edges, seeds, attach=torch.is_grad_enabled())

    def bridged(
        self, outputs: Sequence[Any], seeds: Sequence[Any], later: "_Stopped", outer: list[Tensor]
    ) -> list[Tensor | None]:
        """`pull_back`, with results that lead to `outer`, the real tensors of `later.edges`."""
        given = [seed for seed in seeds if seed is not None]
        leaves = [None if seed is None else seed.detach().requires_grad_() for seed in seeds]
        gradients = self.pull_back(outputs, leaves)
        later = later._replace(edges=later.edges + [leaf for leaf in leaves if leaf is not None])
        attached = [g for g in gradients if g is not None and g.requires_grad]
        crossed = iter(_Bridge.apply(later, attached, *outer, *given) if attached else ())
        return [next(crossed) if g is not None and g.requires_grad else g for g in gradients]


def _without(place: int, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    return (*gradients[:place], None, *gradients[place + 1 :])


class _Bridge(torch.autograd.Function):
    """Tensors of a replayed graph, as functions of the real tensors that its edges stand for."""

    @staticmethod
    def forward(ctx: Any, graph: _Stopped, outputs: list[Tensor], *outer: Tensor) -> Any:
        ctx.graph, ctx.outputs, ctx.outer = graph, outputs, [*outer]
        ctx.set_materialize_grads(False)
        return tuple([y.detach().clone() for y in outputs])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            return None, None, *ctx.graph.bridged(ctx.outputs, seeds, ctx.graph, ctx.outer)
        return None, None, *ctx.graph.pull_back(ctx.outputs, seeds)


class ResultNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, place: tuple[Relatives, int], value: Tensor, *others: Tensor) -> Tensor:
        ctx.relatives, ctx.member = relatives, member = place
        ctx.hooks_noticed = []
        ctx.set_materialize_grads(False)
        result = value.detach()
        if (count := len(relatives.family.ancestors[member])) or relatives.family.reads_itself[
            member
        ]:
            ctx.save_for_backward(*others[len(others) - count :], result)
        return result

    @staticmethod
    def backward(ctx: Any, seed: Tensor | None) -> Any:
        nothing = (None,) * (len(ctx.needs_input_grad) - 2)
        if seed is None:
            return None, None, *nothing
        if ctx.relatives is None:
            raise second_backward()
        gradients = ctx.relatives.pull_back(ctx.member, ctx, seed)
        if not graph_is_kept():
            ctx.relatives = None
        return (None, seed, *nothing) if gradients is None else (None, None, *gradients)


notice_hooks(ResultNode)
_apply = lean_apply(ResultNode)
