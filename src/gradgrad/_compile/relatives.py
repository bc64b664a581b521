"""Results of one program, where one was computed from another.

To autograd the results of a program are siblings, so a derivative of one by another would miss the
path between them. Each descendant therefore passes through a node with an edge to its ancestors.
That node does nothing unless someone looks at an ancestor's gradient.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.graph_errors import engine_lease
from gradgrad._compile.replays import pull_back_by_replay
from gradgrad._record.inputs import source_of
from gradgrad._record.recording import Recording, Slot, never, reach
from gradgrad._torch.engine import asked_edges
from gradgrad._torch.tracing import graph_is_kept, has_hooks, version
from gradgrad.errors import StaleGraphError


def ancestors_among(slots: Sequence[Slot]) -> dict[Slot, list[Slot]]:
    """For each of `slots`, the others that its gradient may reach."""
    bits = {slot: 1 << index for index, slot in enumerate(slots)}
    first = min(slot.serial for slot in slots)
    above: dict[Slot, int] = {}
    for slot in sorted(reach(slots, lambda s: s.serial < first, set()), key=lambda s: s.serial):
        above[slot] = 0
        if not _has_no_history(slot):
            for arg in slot.args:
                above[slot] |= above.get(arg, 0) | bits.get(arg, 0)
    return {slot: [s for s in slots if above.get(slot, 0) & bits[s]] for slot in slots}


def related(value: Tensor, slot: Slot, ancestors: dict[Slot, Tensor]) -> Tensor:
    """`value`, which is that of `slot`, with edges to the real tensors `ancestors`."""
    recording = Recording(reach([slot], never, set()), ancestors)
    sources = {
        index: source
        for index, source in enumerate(recording.inputs)
        if source.op is None and source.layout.requires_grad
    }
    history = _SharedHistory(recording, slot, ancestors, sources)
    # Autograd calls each node that an edge leads to, so a `detach` must cut the edge here too.
    reached = {arg for call in reach([slot], _has_no_history, set()) for arg in call.args}
    edges = [source_of(s) if s in reached else source_of(s).detach() for s in sources.values()]
    return _Related.apply(history, value, *edges, *ancestors.values())


def _has_no_history(slot: Slot) -> bool:
    return slot.layout is not None and not slot.layout.requires_grad


class _SharedHistory:
    def __init__(
        self,
        recording: Recording,
        slot: Slot,
        ancestors: dict[Slot, Tensor],
        sources: dict[int, Slot],
    ) -> None:
        self._structure, self._numbers = recording.structure, recording.numbers
        self._data: list[Any] = [each.data for each in recording.inputs]
        self._sources = {i: (source_of(each), each.version) for i, each in sources.items()}
        self._lease = engine_lease()  # Only the wrapped engine knows what a pass is asked for.
        self._output = recording.positions[slot]
        self._positions = [recording.positions[each] for each in ancestors]
        self._ancestors = [weakref.ref(tensor) for tensor in ancestors.values()]
        self._layouts = [each.layout for each in ancestors]

    def pull_back(self, seed: Tensor, edges: Sequence[Any]) -> list[Tensor | None] | None:
        """The gradients of the sources and ancestors, or `None` if no ancestor's is looked at."""
        asked, watched = asked_edges(), {}
        for index, (reference, edge) in enumerate(zip(self._ancestors, edges, strict=True)):
            tensor = reference()
            if edge in asked or (tensor is not None and (has_hooks(tensor) or tensor.retains_grad)):
                blank = self._layouts[index].blank().requires_grad_()
                watched[self._positions[index]] = index, blank if tensor is None else tensor
        if not watched:
            return None
        aliases: dict[int, Tensor] = {}
        more: list[Tensor] = []
        switch = [False]

        def graft(position: int, value: Any) -> Any:
            if position not in watched:
                return value
            index, tensor = watched[position]
            aliases[index] = tensor.view_as(tensor)
            more.append(aliases[index])
            return _Graft.apply(switch, value, aliases[index])

        def replay(inputs: list[Tensor]) -> list[Tensor]:
            outputs = self._structure.replay(inputs, self._numbers, [self._output], graft)
            switch[0] = True
            return outputs

        sources = {i: (x, version(x) != then) for i, (x, then) in self._sources.items()}
        found = pull_back_by_replay(replay, self._data, sources, [0], [seed], more)
        by_index = dict(zip(aliases, found[len(sources) :], strict=True))
        return [*found[: len(sources)], *map(by_index.get, range(len(edges)))]


class _Graft(torch.autograd.Function):
    """Derivatives inside the replay go on to the value that it computed, and later ones do not."""

    @staticmethod
    def forward(ctx: Any, switch: list[bool], computed: Tensor, real: Tensor) -> Tensor:
        ctx.switch = switch
        return computed.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return (None, None, gradient) if ctx.switch[0] else (None, gradient, None)


class _Related(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, history: _SharedHistory, value: Tensor, *others: Tensor) -> Tensor:
        ctx.history, ctx.count = history, len(history._ancestors)
        ctx.set_materialize_grads(False)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, seed: Tensor | None) -> Any:
        nothing = (None,) * (len(ctx.needs_input_grad) - 2)
        if seed is None:
            return None, None, *nothing
        if (history := ctx.history) is None:
            raise StaleGraphError(
                "Trying to backward through the graph a second time. Run the code again on every "
                "step, or give the first pass retain_graph=True."
            )
        gradients = history.pull_back(seed, ctx.next_functions[-ctx.count :])
        if not graph_is_kept():
            ctx.history = None
        return (None, seed, *nothing) if gradients is None else (None, None, *gradients)
