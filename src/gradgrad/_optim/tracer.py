"""Writes down how an ordinary evaluation depends on the weights.

The user's function runs once, on real tensors. Each operator that reads something which depends
on a weight is repeated on stand-ins, for the tracer. All else is data: points, draws, masks and
Python's numbers are taken as they were in this call, so there is no state to guard.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradgrad._effects.calls import READS_DATA
from gradgrad._effects.watchers import Watcher
from gradgrad._effects.writes import changed_by
from gradgrad._ir.graph import Graph, Value
from gradgrad._torch.dispatch import has_memory, only_views, operands
from gradgrad._torch.dispatch_modes import PlainDispatchMode
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.pytree import tensors_in
from gradgrad._torch.schemas import functional, schema
from gradgrad._torch.tracing import traceable
from gradgrad._trace.tracer import Tracer

aten = torch.ops.aten

# Their results are data: noise, or memory that is yet to be filled.
_DATA_LIKE = {aten.empty_like, aten.new_empty, aten.rand_like, aten.randn_like}
INDEXING = {
    *(aten.index, aten.index_put, aten.index_put_, aten.index_select, aten.index_add),
    *(aten.index_add_, aten.gather, aten.scatter_add, aten.scatter_add_),
}

_Place = tuple[Any, ...]  # Shape, strides, offset and dtype.


class _CannotFollow(Exception):
    pass


@dataclass
class _Storage:
    """Tensors are known by where they lie, as subclasses and `.data` make aliases unobserved."""

    varies: bool = False  # It holds something that depends on a weight or a seed.
    is_input: bool = False  # It is a weight's or a seed's own.
    stand_ins: dict[_Place, Tensor] = field(default_factory=dict)
    # How each view of constant data was made, in case something that varies is written to it.
    views: dict[_Place, tuple[Any, ...] | None] = field(default_factory=dict)


def _place(tensor: Tensor) -> _Place:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


class ResidualTracer(PlainDispatchMode):
    def __init__(self, parameters: Sequence[Tensor], parent: Tracer) -> None:
        super().__init__()
        # The parent lends its table of shapes, which saves working each out again.
        self._tracer = Tracer(parent)
        self._storages: WeakKeyDictionary[Any, _Storage] = WeakKeyDictionary()
        self._inputs: dict[Value, Tensor] = {}
        self.is_complete = True  # Each operator that ran has been traced.
        self.has_leaked = False  # Python has read a value that depends on the weights.
        for parameter in parameters:
            self.vary(parameter)

    def vary(self, tensor: Tensor) -> None:
        """Make `tensor` an input that programs read afresh on each call."""
        self._storages[tensor.untyped_storage()] = _Storage(varies=True, is_input=True)

    @contextmanager
    def following(self) -> Iterator[None]:
        with traceable(), self, Watcher(self._note_leak):
            yield

    def graph(
        self, seeds: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> tuple[Graph, list[Tensor]] | None:
        """The graph that gives `outputs`, and the tensors to run it on. The seeds come first."""

        def values(tensors: Sequence[Tensor]) -> list[Value]:
            return [self._tracer.value_of(self._stand_in(tensor)) for tensor in tensors]

        def cut() -> tuple[Graph, list[Tensor]]:
            results, first = values(outputs), values(seeds)
            inputs = list(dict.fromkeys([*first, *self._inputs]))
            graph = self._tracer.tape.graph(inputs, results)
            return graph, [self._inputs[value] for value in inputs]

        return self._attempt(cut)

    def varies(self, tensor: Tensor) -> bool:
        storage = self._storages.get(tensor.untyped_storage()) if has_memory(tensor) else None
        return storage is not None and storage.varies

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with without_function_modes():
            finish = self._attempt(self._before, op, args, kwargs)
            result = op(*args, **kwargs)
            if finish is not None:
                self._attempt(finish, result)
            return result

    def _note_leak(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if func in READS_DATA:
            with without_function_modes():
                self.has_leaked |= self.varies(args[0])

    def _attempt(self, action: Callable[..., Any], *args: Any) -> Any:
        """What cannot be traced must not disturb the evaluation, which serves by itself."""
        try:
            return action(*args) if self.is_complete else None
        except Exception:
            self.is_complete = False
            return None

    def _before(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[Any], None] | None:
        """Record `op`. Gives what is left to do once its real result is known."""
        about, written = schema(op), changed_by(op, args, kwargs)[0]
        if op.overloadpacket in _DATA_LIKE:
            return None
        if not any(map(self.varies, operands((*args, *kwargs.values())))):
            return self._before_constant(op, args, kwargs, written)
        if about.reads_data:
            self.has_leaked = True
            return None
        if about.random:
            raise _CannotFollow
        if torch.Tag.inplace_view in op.tags:
            op, written = functional(op), []
        for tensor in written:
            self._make_writable(tensor)
        if op.overloadpacket in INDEXING:
            args = (args[0], *map(self._fixed_indices, args[1:]))
        named = {name: self._stand_ins(item) for name, item in kwargs.items()}
        traced = self._tracer.run(op, self._stand_ins(args), named)

        def finish(result: Any) -> None:
            for real, stand_in in zip(tensors_in(result), tensors_in(traced), strict=True):
                if any(type(n) is not int for n in stand_in.shape) or real.shape != stand_in.shape:
                    raise _CannotFollow
                if has_memory(real):
                    storage = self._storage(real)
                    storage.varies = True
                    storage.stand_ins.setdefault(_place(real), stand_in)

        return finish

    def _before_constant(
        self, op: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]
    ) -> Callable[[Any], None] | None:
        for tensor in filter(has_memory, written):
            self._storage(tensor).stand_ins.clear()
        if not (only_views(op) and has_memory(args[0])) or written:
            return None
        views, base = self._storage(args[0]).views, _place(args[0])
        views.setdefault(base, None)

        def finish(result: Any) -> None:
            for part, view in enumerate(tensors_in(result)):
                views.setdefault(_place(view), (base, op, args[1:], kwargs, part))

        return finish

    def _storage(self, tensor: Tensor) -> _Storage:
        memory = tensor.untyped_storage()
        return self._storages.get(memory) or self._storages.setdefault(memory, _Storage())

    def _stand_ins(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return type(item)(map(self._stand_ins, item))
        return self._stand_in(item) if isinstance(item, Tensor) else item

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if not has_memory(tensor) or tensor.is_conj() or tensor.is_neg():
            raise _CannotFollow
        if self._tracer.is_constant(tensor):
            return tensor
        storage, place = self._storage(tensor), _place(tensor)
        if place not in storage.stand_ins:
            if storage.varies and not storage.is_input:
                storage.stand_ins[place] = self._view(storage, place)
            else:
                storage.stand_ins[place] = self._input(tensor, live=storage.is_input)
        return storage.stand_ins[place]

    def _input(self, tensor: Tensor, *, live: bool) -> Tensor:
        alias = tensor.detach().as_subclass(Tensor)
        # The function may go on to overwrite its data, even through NumPy.
        self._inputs[self._tracer.value_of(alias)] = alias if live else alias.clone()
        return alias

    def _view(self, storage: _Storage, place: _Place) -> Tensor:
        if place not in storage.stand_ins:
            if (recipe := storage.views.get(place)) is None:
                raise _CannotFollow
            base, op, args, kwargs, part = recipe
            made = self._tracer.run(op, (self._view(storage, base), *args), kwargs)
            storage.stand_ins[place] = tensors_in(made)[part]
        return storage.stand_ins[place]

    def _make_writable(self, tensor: Tensor) -> None:
        """Follow `out[:, 0] = u`, where `out` has so far been constant."""
        storage = self._storage(tensor)
        if storage.is_input:
            raise _CannotFollow
        if not storage.varies:
            storage.views.setdefault(_place(tensor), None)
            (place,) = (place for place, recipe in storage.views.items() if recipe is None)
            whole = self._input(tensor.as_strided(*place[:3]), live=False)
            storage.stand_ins = {place: self._tracer.run(aten.clone.default, (whole,), {})}
            storage.varies = True

    def _fixed_indices(self, item: Any) -> Any:
        """Indices decide which rows meet, so they join the graph. Masks become indices."""
        if isinstance(item, list | tuple):
            masks = (torch.bool, torch.uint8)
            spread = [
                index.nonzero().unbind(1)
                if isinstance(index, Tensor) and index.dtype in masks and not self.varies(index)
                else [index]
                for index in item
            ]
            return [self._fixed_indices(index) for group in spread for index in group]
        if isinstance(item, Tensor) and item.dtype is torch.int64 and not self.varies(item):
            return self._tracer.adopt(item.detach().clone())
        return item
