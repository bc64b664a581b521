"""What the user's code holds in place of a tensor whose work is waiting, and how it turns real.

A placeholder has no attribute of its own, since libraries copy a tensor's `__dict__`. Its handle
is found by `id`.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from sys import getrefcount
from typing import Any, Protocol

from torch import Tensor

from gradgrad._autodiff.roots import hand_over
from gradgrad._effects.calls import DESCRIBES, READS
from gradgrad._record.layouts import Layout
from gradgrad._record.ops import ViewCall
from gradgrad._record.recording import Slot
from gradgrad._record.templates import Parts
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.memory import is_held_in_cpp
from gradgrad._torch.placeholders import make_shell, shell_arguments, swap, without_subclasses
from gradgrad._torch.pytree import map_tensors
from gradgrad.errors import DerivativeError

# Shells that nothing holds any more, to be used again. Making one takes as long as a small call.
_spare: dict[Layout, list[tuple[Tensor, "Handle"]]] = {}
_KEPT_LAYOUTS = 256


class Owner(Protocol):
    placeholders: "Placeholders"

    def value(self, handle: "Handle") -> Tensor: ...

    def realise(self, handles: Sequence["Handle"]) -> None: ...


class Memory:
    """What a tensor and its views share. `root` is what all of it holds now."""

    # If a real tensor has the same memory: the slot whose snapshot tells when that changes.
    real: Slot | None = None
    source: Tensor | None = None  # That real tensor, if it came first.
    origin: Sequence[ViewCall] | None = None  # If `root` is a new leaf: the path from `source`.
    home: Tensor | None = None  # The real tensor that was written to, and waits for its contents.

    def __init__(self, root: Slot) -> None:
        self.root = root
        # A custom Function may write to its argument and return it, with another history.
        self.aliases: Sequence[Memory] = ()
        self.handles: dict[int, Handle] = {}

    def is_aliased(self) -> bool:
        return any(memory.handles for memory in self.aliases)


class Handle(weakref.ref[Tensor]):
    """`path` leads from the root of `memory` to the placeholder. One with no views has neither."""

    __slots__ = ("gradient_of", "key", "memory", "owner", "path", "slot")
    gradient_of: tuple[weakref.ref[Tensor], ...]  # The tensors whose `.grad` it was assigned to.
    key: int
    memory: Memory | None
    owner: Any
    path: tuple[ViewCall, ...]
    slot: Slot

    __hash__, __eq__ = object.__hash__, object.__eq__

    def join(self, memory: Memory | None, path: tuple[ViewCall, ...] = ()) -> None:
        if self.memory is not None:
            self.memory.handles.pop(self.key, None)
        self.memory, self.path = memory, path
        if memory is not None:
            memory.handles[self.key] = self

    def show(self, base: Tensor, slot: Slot, view: ViewCall) -> None:
        """Make this the `view` of `base`, whose contents are `slot`."""
        if (of := HANDLES.get(id(base))) is not None:
            self.join(of.shared(), (*of.path, view))
        else:
            self.join(memory := Memory(slot), (view,))
            memory.source, memory.real = base, slot

    def shared(self) -> Memory:
        if self.memory is None:
            self.join(Memory(self.slot))
        assert self.memory is not None
        return self.memory


HANDLES: dict[int, Handle] = {}


def _forget(handle: Handle) -> None:
    if HANDLES.get(handle.key) is handle:
        del HANDLES[handle.key]
    handle.owner = None
    if handle.memory is not None:
        handle.join(None)


class Placeholder(Tensor):
    """The recording mode sees a call first. These handlers serve where that mode is off."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in READS:
            return read(func, args, kwargs)
        if func not in DESCRIBES and make_real(Parts((args, kwargs)).tensors):
            return func(*args, **kwargs)
        with without_subclasses():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise DerivativeError(
            f"C++ code called {op} on a tensor that gradgrad has not computed yet. "
            "Call that code from the forward method of an autograd.Function."
        )

    def as_subclass(self, cls: type[Tensor]) -> Any:
        make_real([self])
        return Tensor.as_subclass(self, cls)


@cache
def placeholder_class(kind: type[Tensor]) -> type[Tensor]:
    namespace = {"__module__": kind.__module__, "__wrapped_class__": kind}
    return type(kind)(kind.__name__, (kind, Placeholder), namespace)  # type: ignore[misc]


def real_class(kind: type[Tensor]) -> type[Tensor]:
    return Tensor if kind is Placeholder else vars(kind).get("__wrapped_class__", kind)


def _caught(op: Any, args: Any, kwargs: Any) -> Any:
    """C++ code may go on using the old tensor of a placeholder that has turned real."""
    make_real(Parts((args, kwargs)).tensors)
    args, kwargs = map_tensors(lambda x: vars(x).get("_successor", x), (args, kwargs))
    with without_function_modes():
        return op(*args, **kwargs)


def _shell(layout: Layout, kind: type[Tensor]) -> Tensor:
    if layout.shell is None:
        form = layout.form
        described = layout.shape, layout.strides, form.dtype, form.device, form.requires_grad
        layout.shell = shell_arguments(_caught, *described)
    return make_shell(Placeholder if kind is Tensor else placeholder_class(kind), *layout.shell)


def _watch(tensor: Tensor, slot: Slot, owner: Owner) -> Handle:
    handle = Handle(tensor, _forget)
    handle.key, handle.slot, handle.owner = id(tensor), slot, owner
    handle.memory, handle.path, handle.gradient_of = None, (), ()
    HANDLES[handle.key] = handle
    return handle


class Placeholders:
    """Those of one owner. Each new one is held until `collect`, so that its shell can be reused."""

    def __init__(self, owner: Owner) -> None:
        self._owner, self._thread = weakref.ref(owner), threading.get_ident()
        self._new: list[tuple[Tensor, Handle]] = []
        self._held: dict[Handle, None] = {}  # By the user's code, when last collected.
        self._recent: dict[Handle, None] = {}

    def make(self, slot: Slot, kind: type[Tensor] = Tensor) -> tuple[Tensor, Handle]:
        try:
            made = _spare[slot.layout if kind is Tensor else None].pop()  # type: ignore[index]
            handle = made[1]
            handle.slot, handle.owner = slot, self._owner()
            HANDLES[handle.key] = handle
        except LookupError:
            tensor = _shell(slot.layout, kind)
            made = tensor, _watch(tensor, slot, self._owner())  # type: ignore[arg-type]
        self._new.append(made)
        return made

    def collect(self) -> None:
        """Let go of the new placeholders that the user's code has dropped."""
        if threading.get_ident() != self._thread:  # The owner's may be making one just now.
            for _, handle in self._new[:]:
                self.keep(handle)
            return
        new, self._new = self._new, []
        if len(_spare) > _KEPT_LAYOUTS:
            _spare.clear()
        with without_function_modes():
            for made in new:
                tensor, handle = made
                if handle.owner is None:
                    continue
                # `made`, `tensor` and the argument each count as one.
                if getrefcount(tensor) > 3 or not _is_as_new(tensor):
                    self._held[handle] = self._recent[handle] = None
                    continue
                _forget(handle)
                _spare.setdefault(handle.slot.layout, []).append(made)
                handle.slot, handle.gradient_of = None, ()  # type: ignore[assignment]

    def keep(self, handle: Handle) -> None:
        """`handle` has a new slot."""
        self._held[handle] = self._recent[handle] = None

    def live(self) -> list[Handle]:
        self.collect()
        owner = self._owner()
        for handle in [each for each in [*self._held] if each.owner is not owner]:
            self._held.pop(handle, None)
            self._recent.pop(handle, None)
        return [*self._held]

    def take_recent(self) -> list[Handle]:
        """The live ones that have got their slot since the last call of this."""
        self.collect()
        recent, self._recent = self._recent, {}
        return [handle for handle in recent if handle.owner is self._owner()]


def _is_as_new(tensor: Tensor) -> bool:
    """Whether the shell bears no trace of its use. Its handle is its one weak reference."""
    if type(tensor) is not Placeholder or tensor.__dict__:
        return False
    return weakref.getweakrefcount(tensor) == 1 and not is_held_in_cpp(tensor)


def adopt(tensor: Tensor, slot: Slot, owner: Owner) -> Handle:
    """Make a placeholder of the real `tensor`, whose contents are `slot`."""
    home = _shell(slot.layout, Tensor)
    swap(tensor, home)
    tensor.__class__, home.__class__ = Placeholder, Tensor
    handle, slot.snapshot.tensor = _watch(tensor, slot, owner), home
    handle.shared().home = home
    return handle


def note_gradient(holder: Tensor, gradient: Any) -> None:
    """The user's code is about to run `holder.grad = gradient`."""
    if (handle := HANDLES.get(id(gradient))) is not None:
        handle.gradient_of += (weakref.ref(holder),)


def _become(handle: Handle, tensor: Tensor, value: Tensor) -> None:
    swap(tensor, value)
    # `.grad` lies in C++, and would keep the tensor that this Python object has just left.
    for reference in handle.gradient_of:
        with without_function_modes():
            if (holder := reference()) is not None and holder.grad is value:
                holder.grad = tensor


def repoint(handle: Handle, slot: Slot) -> None:
    if slot.layout is not handle.slot.layout and (tensor := handle()) is not None:
        _become(handle, tensor, _shell(slot.layout, Tensor))
    handle.slot = slot
    handle.owner.placeholders.keep(handle)


def expose(handle: Handle, value: Tensor) -> None:
    """The placeholder becomes `value`, whose own Python object is used up."""
    if (tensor := handle()) is not None:
        _become(handle, tensor, value)
        tensor.__class__ = real_class(type(tensor))
        vars(value)["_successor"] = tensor
        hand_over(value, tensor)
    _forget(handle)


def make_real(tensors: Iterable[Any]) -> bool:
    """Turn the placeholders among `tensors` real, and tell whether there were any."""
    handles = [HANDLES[key] for key in map(id, tensors) if key in HANDLES]
    for owner in dict.fromkeys(handle.owner for handle in handles):
        owner.realise([handle for handle in handles if handle.owner is owner])
    return bool(handles)


def value_of(tensor: Tensor) -> Tensor:
    """The contents of `tensor`, which must not be changed or kept."""
    handle = HANDLES.get(id(tensor))
    return tensor if handle is None else handle.owner.value(handle)


def read(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*map_tensors(value_of, args), **(kwargs and map_tensors(value_of, kwargs)))
