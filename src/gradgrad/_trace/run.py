"""One run of a function on stand-ins, watched, and with all that it did to Python undone."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gradgrad._autodiff.mode import higher_order
from gradgrad._autodiff.scope import one_call
from gradgrad._torch.internals import MODULE_CACHE, is_reparametrization
from gradgrad._torch.standins import StandIn
from gradgrad._torch.tracing import announced, recordable
from gradgrad._trace import places
from gradgrad._trace.arguments import stand_in
from gradgrad._trace.calls import CallMode
from gradgrad._trace.draws import reseeding
from gradgrad._trace.recorder import Recorder, is_ordinary
from gradgrad._trace.refusal import Untraceable
from gradgrad._trace.state import CONTAINERS, MAPPINGS, Read
from gradgrad._trace.structures import replaced
from gradgrad._trace.watcher import Watcher


class Run:
    """`arguments` is `(args, kwargs)`. Those of its parts whose `id` is in `kept` stay as they are.

    `shapes` has, by position, the shape that each tensor among the arguments had before.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Any,
        *,
        dynamic: bool,
        kept: Collection[int] = (),
        shapes: Mapping[int, Sequence[int]] | None = None,
        read_in_backward: Sequence[Tensor] = (),
    ) -> None:
        self.fn, self.recorder = fn, Recorder()
        self.calls = CallMode(self.recorder)
        self.watcher = Watcher(fn, self.recorder)
        self.state = self.watcher.state
        self.originals: list[Tensor] = []  # Of the recorder's first placeholders.
        self.changes: list[Read] = []
        self.finished = False
        self.inputs: list[Tensor] = []
        self.wrappers: list[Any] = []  # Each `DistributedDataParallel` that the function calls.
        self._tensors: list[Tensor] = []

        def stand_for(tensor: Tensor) -> Tensor:
            if id(tensor) in kept or isinstance(tensor, nn.Parameter) or not is_ordinary(tensor):
                self._tensors.append(tensor)
                return tensor
            before = (shapes or {}).get(len(self.originals), ())
            self.originals.append(tensor)
            self._tensors.append(stand_in(self.recorder, tensor, dynamic=dynamic, before=before))
            return self._tensors[-1]

        self._done: dict[int, Any] = {}
        self.arguments = replaced(stand_for, arguments, self._done, kept)
        self.placeholders = self.recorder.placeholders[:]
        self.values = [self.recorder.value_of(tensor) for tensor in self.placeholders]
        self._note_arguments()
        for tensor in read_in_backward:
            self.recorder.cell(tensor)

    def _note_arguments(self) -> None:
        """Find a way to each tensor among the arguments. The rest is noted if it is read."""
        state, (args, kwargs) = self.state, self.arguments
        code = getattr(getattr(self.fn, "__func__", self.fn), "__code__", None)
        names = code.co_varnames[hasattr(self.fn, "__self__") : code.co_argcount] if code else ()
        state.meet(self.arguments, "", argument=True)
        state.read(self.arguments, places.INDEX, 0, "args")
        state.read(self.arguments, places.INDEX, 1, "")
        for index, name in enumerate(names[: len(args)]):
            state.read(args, places.INDEX, index, name)
        for part in (*state.entries(args), *state.entries(kwargs)):
            self._find_tensors(part, set())
        if code not in state.functions:
            self.watcher.release(self.arguments)

    def _find_tensors(self, thing: Any, visited: set[int]) -> None:
        if id(thing) in visited or isinstance(thing, Tensor) or not self._holds_tensor(thing):
            return
        visited.add(id(thing))
        state = self.state
        if isinstance(thing, PackedSequence) and type(thing.batch_sizes) is StandIn:
            # Recurrent layers read this number, so it is guarded, and the stand-in can give it.
            real = self.originals[[*map(id, self.placeholders)].index(id(thing.batch_sizes))]
            thing.batch_sizes.sequences = int(real[0])  # type: ignore[attr-defined]
        if isinstance(thing, MAPPINGS):
            parts = [state.item(thing, k) for k, v in thing.items() if self._holds_tensor(v)]
        elif isinstance(thing, CONTAINERS):
            parts = state.entries(thing)
        else:
            names = [n for n in dir(thing) if self._holds_tensor(_stored(thing, n))]
            parts = [state.attribute(thing, name) for name in names]
        for part in parts:
            self._find_tensors(part, visited)

    def _holds_tensor(self, thing: Any) -> bool:
        found: list[Tensor] = []
        replaced(lambda tensor: found.append(tensor) or tensor, thing, {})  # type: ignore[func-returns-value]
        return bool(found)

    def __call__(self) -> Any:
        args, kwargs = self.arguments
        with one_call(traced=True) as call:
            self.wrappers = call.wrappers
            with recordable(), announced(), self.recorder, self.calls, higher_order(), self.watcher:
                result = self.fn(*args, **kwargs)
        if self.recorder.rewinds.has_wound_back():
            self.recorder.refuse(reseeding())
        if self.refusals():
            raise self.refusals()[0]
        self.finished = True
        return result

    def refusals(self) -> list[Untraceable]:
        return [*self.recorder.refusals, *self.state.refusals]

    @contextmanager
    def undone_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.changes = [c for c in self.state.changes() if MODULE_CACHE not in c.label]
            self.state.undo()
            self.recorder.rewinds.restore()
            for tensor, required in self.calls.flags.values():
                if type(tensor) is not StandIn and tensor.is_leaf:
                    tensor.requires_grad_(required)

    def read_in_backward(self) -> list[Tensor]:
        """The tensors that a backward pass has read, though they are not among `inputs`."""
        captured = list(self.recorder.captured.values())
        return captured[len(self.inputs) - len(self.placeholders) :] if self.inputs else []

    def refreshed(self) -> list[Read]:
        """Where a hook such as that of `weight_norm` has stored the weight that it computed."""
        used = set(map(id, self.recorder.captured.values()))
        return [
            change
            for change in self.state.changes()
            if is_reparametrization(change.where.file) and change.place is places.ITEM
            if type(change.now()) is StandIn and id(change.value) not in used
        ]

    def also_closed_over(self) -> set[int]:
        """The `id` of each argument that was replaced, though the function also finds it itself."""
        found = {*self.state.known, *map(id, self.recorder.captured.values())}
        return {key for key, (old, new) in self._done.items() if new is not old and key in found}


def _stored(thing: Any, name: str) -> Any:
    """An attribute that is data, not code."""
    slot = type(places.INHERITED.read(type(thing), name)).__name__ == "member_descriptor"
    if slot or name in getattr(thing, "__dict__", ()):
        return places.ATTRIBUTE.read(thing, name)
    return None
