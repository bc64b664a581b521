"""Listings in the cache on disk, so that a later process need not schedule the same graph.

A listing is a plan without the addresses that belong to one process.
The key is a hash of the pickled graph, so nothing in a graph can be left out of it. A graph or a
listing that holds an object of any kind not named here is not kept.
"""

import hashlib
import io
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, TypeVar

import sympy
import torch
from torch import Tensor

from gradgrad._backend.codegen import cache as disk
from gradgrad._backend.source import Code, Source
from gradgrad._ir.dump import DUMPED
from gradgrad._ir.graph import Graph, Loop, Node, Value
from gradgrad._torch.interception import ATEN_TYPES

_FEWEST_NODES = 30  # A smaller graph is scheduled in about the time that it takes to look it up.
_PLAIN = (
    *(Graph, Loop, Node, Value, Source, Code, sympy.Basic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, complex),
    *(type, FunctionType, BuiltinFunctionType),  # These go by name, if they have one.
)

Made = TypeVar("Made")


def remembered(
    graph: Graph, circumstances: tuple[Any, ...], make: Callable[[], Made], kinds: tuple[type, ...]
) -> Made:
    """What `make` gives. It may depend on `graph`, and on `circumstances` as their `repr` shows.

    `kinds` are the classes of the back end's own that the result may hold.
    """
    key, constants = None, [*graph.constants.values()]
    if len(graph.nodes) >= _FEWEST_NODES and not DUMPED:
        with suppress(Exception):
            about = repr((circumstances, torch.get_default_dtype(), disk.versions())).encode()
            key = hashlib.sha256(about + _pickled(graph, ())).hexdigest()[:32]
            if (content := disk.read(key)) is not None:
                return _Unpickler(content, constants).load()
    listing = make()
    if key is not None:
        with suppress(Exception):
            disk.write(key, _pickled(listing, constants, kinds))
    return listing


def _pickled(thing: Any, constants: Sequence[Tensor], kinds: tuple[type, ...] = ()) -> bytes:
    _Pickler(file := io.BytesIO(), constants, kinds).dump(thing)
    return file.getvalue()


def _operator(name: str) -> Any:
    return attrgetter(name)(torch.ops)


def _tensor(
    data: bytes, dtype: torch.dtype, shape: Any, strides: Any, device: torch.device
) -> Tensor:
    values = torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(values)


class _Pickler(pickle.Pickler):
    """`constants` go by their places, since a caller tells by their memory if a result is one."""

    def __init__(
        self, file: io.BytesIO, constants: Sequence[Tensor], kinds: tuple[type, ...]
    ) -> None:
        super().__init__(file)
        self._kinds = _PLAIN + kinds
        self._places = {id(tensor): place for place, tensor in enumerate(constants)}

    def persistent_id(self, thing: Any) -> int | None:
        return self._places.get(id(thing))

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, self._kinds):
            return NotImplemented
        if isinstance(thing, ModuleType):
            return import_module, (thing.__name__,)
        if type(thing) in ATEN_TYPES and _operator(str(thing)) is thing:
            return _operator, (str(thing),)
        if type(thing) is Tensor:
            data = thing.cpu().numpy().tobytes()
            return _tensor, (data, thing.dtype, (*thing.shape,), thing.stride(), thing.device)
        raise pickle.PicklingError


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, constants: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(content))
        self._constants = constants

    def persistent_load(self, place: int) -> Tensor:
        return self._constants[place]
