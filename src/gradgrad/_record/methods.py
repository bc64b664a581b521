"""Methods of the placeholder's own class, which spare the commonest calls their way to the mode.

PyTorch takes longer to hand a call to a function mode than the recorder takes to note it. Each of
these gives what the mode would give, and where it is not sure of that it calls `Tensor`'s own.
"""

from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from gradgrad._effects.calls import BACKWARD
from gradgrad._effects.watchers import Watcher
from gradgrad._ir.location import is_user_file
from gradgrad._record import derivatives
from gradgrad._record.layouts import Layout
from gradgrad._record.mode import RecordingMode, recording_mode
from gradgrad._record.placeholders import HANDLES, Placeholder
from gradgrad._record.repeats import PATTERNS, note_again
from gradgrad._torch.interception import innermost_function_mode
from gradgrad._torch.placeholders import clean_slate, pop_function_mode, push_function_mode

_ARITHMETIC = "add radd sub rsub mul rmul truediv rtruediv matmul pow"
_METHODS = """__neg__ __getitem__ sum mean square pow sqrt exp log sin cos tanh sigmoid abs norm
view reshape flatten squeeze unsqueeze expand transpose permute t add sub mul div matmul detach
to float clone contiguous repeat expand_as view_as unbind chunk relu clamp masked_fill index_add
__lt__ __le__ __gt__ __ge__"""
_ATTRIBUTES: dict[str, Callable[[Layout], Any]] = {
    "shape": attrgetter("shape"),
    "dtype": attrgetter("form.dtype"),
    "device": attrgetter("form.device"),
    "is_cuda": lambda layout: layout.form.device.type == "cuda",
    "ndim": lambda layout: len(layout.shape),
}
_QUERIES: dict[str, Callable[[Layout], Any]] = {
    "size": attrgetter("shape"),
    "numel": attrgetter("numel"),
    "dim": _ATTRIBUTES["ndim"],
    "is_floating_point": attrgetter("form.dtype.is_floating_point"),
    "is_complex": attrgetter("form.dtype.is_complex"),
}


def _noting(name: str, func: Any) -> Callable[..., Any]:
    """`func` is what a mode is given for this method, with the same arguments."""
    own = getattr(Tensor, name)

    def method(*args: Any, **kwargs: Any) -> Any:
        mode = innermost_function_mode()
        if type(mode) is RecordingMode and func in PATTERNS and getattr(Tensor, name) is own:
            result = note_again(mode.recorder, func, args, kwargs)
            if result is not None:
                return result
        return getattr(Tensor, name)(*args, **kwargs)

    return method


def _backward(x: Tensor, *args: Any, **kwargs: Any) -> None:
    mode, own = recording_mode(), Tensor.backward
    if args or kwargs or mode is None or type(x) is not Placeholder or own not in BACKWARD:
        return own(x, *args, **kwargs)
    try:
        pop_function_mode()
        return derivatives.backward(mode.recorder, own, (x,), {})
    finally:
        push_function_mode(mode)


def _describing(name: str, read: Callable[[Layout], Any], is_method: bool) -> Any:
    own = getattr(Tensor, name) if is_method else getattr(Tensor, name).__get__

    def describe(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or (handle := HANDLES.get(id(x))) is None:
            return own(x, *args, **kwargs)
        return read(handle.slot.layout)

    return describe if is_method else property(describe)


def _as_a_mode_sees(name: str) -> Any:
    """The function that a mode is given for an operator, if its arguments keep their order."""
    code = getattr(getattr(Tensor, name), "__code__", None)
    if code is not None and is_user_file(code.co_filename):
        return None  # Another library has patched it.
    seen: list[Any] = []
    with clean_slate():
        x, y = torch.ones(1, device="cpu"), torch.ones(1, device="cpu")
        args = (x,) if name == "__neg__" else (x, y)
        with Watcher(lambda func, given, _: seen.append((func, [*map(id, given)]))):
            getattr(x, name)(*args[1:])
    return seen[0][0] if seen[0][1] == [*map(id, args)] else None


@cache
def install() -> None:
    for name in (*(f"__{each}__" for each in _ARITHMETIC.split()), *_METHODS.split()):
        is_operator = name.startswith("__") and name != "__getitem__"
        if (func := _as_a_mode_sees(name) if is_operator else getattr(Tensor, name)) is not None:
            setattr(Placeholder, name, _noting(name, func))
    Placeholder.backward = _backward  # type: ignore[method-assign, assignment]
    for table in (_ATTRIBUTES, _QUERIES):
        for name, read in table.items():
            setattr(Placeholder, name, _describing(name, read, table is _QUERIES))
