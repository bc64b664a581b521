"""The square of `abs`, `norm`, `std` or a distance, at the kink where that root is zero.

The square is smooth, but the chain rule cannot tell: the root's slope at its kink counts as zero,
so the square loses its curvature. The mode therefore follows each root through views and factors.
When one is squared, it adds a term that is zero everywhere, and that has the missing derivatives at
the kink. The graph through the root stays, so derivatives by the root itself are as they were.

A norm's own curvature at its kink is NaN, which keeps other smooth functions of it from being wrong
in silence. That NaN is switched off while squares are the only use of the norm.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradgrad._autodiff.reverse import tracked
from gradgrad._effects.calls import DIFFERENTIATES, FORM_ONLY, name_of
from gradgrad._torch.dispatch import operands
from gradgrad._torch.engine import notes_of
from gradgrad._torch.functorch import layers, transforms_active
from gradgrad._torch.interception import carries_tangents, in_dispatch_mode, without_function_modes
from gradgrad._torch.nodes import edit_saved_result, past_views
from gradgrad._torch.tracing import version, versions

Call = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
Lazy = Callable[[], Tensor]

SQUARES: dict[Any, Callable[..., Lazy | None]] = {}
"""For each root, a function of its arguments. That gives None, or a way to compute its square."""

AT_A_KINK: dict[Any, Callable[..., Tensor | None]] = {}
"""Other ways to compute some roots, for when they may be zero. None keeps PyTorch's."""

_NOTE, _ADDED = "gradgrad uses", "gradgrad added"
# A root is forgotten after this many passes that free a graph, so that it keeps no data alive.
_LIFE = 3
_SEQUENCES = (list, tuple)


class Uses:
    """What has become of one root. The backward passes through its kink read this."""

    is_squared = has_others = False

    @property
    def is_flat(self) -> bool:
        """Whether all derivatives of the root count as zero at its kink."""
        return self.is_squared and not self.has_others


@dataclass(slots=True)
class _Root:
    """A tensor that is `factor()` times a root."""

    key: tuple[Any, ...]  # Two tensors of one key hold the same entries of the same root.
    uses: Uses
    nodes: list[Node]  # Of the root, one for each level of `torch.func`.
    kink: Lazy  # Where the root is zero.
    square: Lazy  # Zeros, with the derivatives of the root's square at its kink.
    factor: Lazy | None
    reads: list[tuple[Tensor, int]]  # What those need, with its versions.
    version: int = 0
    age: int = 0
    owner: Any = None  # A weak reference, which removes the entry along with its tensor.


class _Following(threading.local):
    making: Uses | None = None
    is_busy = False  # Blocks may put several modes on the stack, and only the first follows a call.

    def __init__(self) -> None:
        self.roots: dict[int, _Root] = {}


thread = _Following()


def uses_of_running_root() -> Uses:
    """For a twin that builds a kink."""
    return thread.making or Uses()


def is_flat(node: Node) -> bool:
    """Whether `node` is a norm that has only been squared."""
    uses = notes_of(node).get(_NOTE)
    return uses is not None and uses.is_flat


def is_added_term(node: Node) -> bool:
    """Whether `node` makes a term that was added to a square. Its value and slope are zero."""
    return _ADDED in notes_of(node)


def hand_over(old: Tensor, new: Tensor) -> None:
    """For a Python object that has taken over the tensor of another."""
    if (root := thread.roots.pop(id(old), None)) is not None:
        _keep(new, root)


@contextmanager
def with_its_own_roots() -> Iterator[None]:
    """For a trace. A program keeps its stand-ins, and each root that is alive slows every call."""
    outer = thread.roots
    try:
        thread.roots = {}
        yield
    finally:
        thread.roots = outer


def age_roots() -> None:
    for key, root in [*thread.roots.items()]:
        root.age += 1
        if root.age >= _LIFE:
            thread.roots.pop(key, None)


def may_meet_a_root(func: Any, args: tuple[Any, ...], kwargs: Any) -> bool:
    """A quick test for while some root is alive. Most calls have nothing to do with it."""
    roots = thread.roots
    for x in args:
        if id(x) in roots or isinstance(x, _SEQUENCES):
            return True
    return bool(kwargs) or func in DIFFERENTIATES


def follow(call: Call, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`call(func, args, kwargs)`, for a `func` that is a root, or while any root is alive."""
    if thread.is_busy:
        return call(func, args, kwargs)
    if func in DIFFERENTIATES:
        if not (kwargs.get("create_graph") or kwargs.get("retain_graph")):
            age_roots()
        return call(func, args, kwargs)
    given = [x for x in operands((*args, *kwargs.values())) if id(x) in thread.roots]
    if given and torch.is_grad_enabled() | carries_tangents():
        name = name_of(func).partition(".")[0].strip("_")
        plain = name.removeprefix("i") if name in _IN_PLACE else name
        if (rule := _RULES.get(plain)) is not None and kwargs.get("out") is None:
            in_place = plain != name or name_of(func).partition(".")[0] == f"{name}_"
            with _busy():
                result = rule(_CallOnRoot(call, func, args, kwargs, plain, in_place))
            if result is not NotImplemented:
                return result
    roots = [thread.roots[id(x)] for x in given]
    result = (
        _make(call, func, args, kwargs)
        if func in SQUARES and kwargs.get("out") is None
        else call(func, args, kwargs)
    )
    if roots and _passes_derivatives(func, result):
        for root in roots:
            root.uses.has_others = True
    return result


@contextmanager
def _busy(making: Uses | None = None) -> Iterator[None]:
    try:
        thread.is_busy, thread.making = True, making
        yield
    finally:
        thread.is_busy, thread.making = False, None


def _passes_derivatives(func: Any, result: Any) -> bool:
    name = name_of(func)
    if name == "__setitem__":
        return True
    with without_function_modes():
        return name not in FORM_ONLY and any(map(_varies, operands((result,))))


def _varies(x: Tensor) -> bool:
    return x.is_floating_point() and (tracked(x) or carries_tangents())


def _make(call: Call, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    uses = Uses()
    with _busy(uses):
        result = call(func, args, kwargs)
    root = result[0] if type(result) is tuple else result
    with without_function_modes():
        if not (isinstance(root, Tensor) and root.layout is torch.strided and _varies(root)):
            return result
        has_data = type(root) is Tensor and not (in_dispatch_mode() or transforms_active())
        if root.is_nested or (has_data and root.is_cpu and not _has_a_zero(root.detach())):
            return result
        if (square := SQUARES[func](*args, **kwargs)) is None:
            return result
        nodes = [past_views(x.grad_fn) for x in layers(root) if x.grad_fn is not None]
    with _busy():
        if func in AT_A_KINK and (other := AT_A_KINK[func](*args, **kwargs)) is not None:
            result = root = other
        kink = root == 0
    dtype, tensors = root.dtype, operands((*args, *kwargs.values()))

    def change() -> Tensor:
        exact = square()
        return (exact - exact.detach()).where(kink, 0).to(dtype)

    key = (SQUARES[func], _key((args, kwargs)), *versions(tensors))
    _keep(root, _Root(key, uses, nodes, lambda: kink, change, None, _read(tensors)))
    return result


def _has_a_zero(x: Tensor) -> bool:
    # Under `is_grads_batched`, a tensor has no truth value.
    try:
        return not x.all()
    except RuntimeError:
        return True


def _key(value: Any) -> Any:
    """Whatever has a key also reads its tensors, which keeps their ids from being used again."""
    if isinstance(value, dict):
        return _key([*value.items()])
    if isinstance(value, tuple | list):
        return tuple(map(_key, value))
    if isinstance(value, slice):
        return "slice", _key((value.start, value.stop, value.step))
    return value if isinstance(value, int | float | str | None) else ("id", id(value))


def _read(tensors: list[Tensor]) -> list[tuple[Tensor, int]]:
    return [(x, version(x)) for x in tensors]


def _keep(tensor: Tensor, root: _Root) -> None:
    roots, key = thread.roots, id(tensor)
    root.version, root.owner = version(tensor), weakref.ref(tensor, lambda _: roots.pop(key, None))
    roots[key] = root


def _root_of(x: Any) -> _Root | None:
    root = thread.roots.get(id(x))
    if root is None or root.version != version(x) or any(version(y) != v for y, v in root.reads):
        return None
    return root


@dataclass(slots=True)
class _CallOnRoot:
    """A call that is given a root."""

    call: Call
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    name: str
    in_place: bool

    def operands(self) -> tuple[Any, Any]:
        keywords = (self.kwargs.get(name) for name in ("input", "other", "exponent", "target"))
        first, second, *_ = *self.args, *(x for x in keywords if x is not None), None, None
        return first, second

    def made(self) -> Any:
        return self.call(self.func, self.args, self.kwargs)

    def squared(self, roots: list[_Root], missing: Tensor) -> Tensor:
        """Make the call, and add the derivatives that it misses."""
        for root in roots:
            if not root.uses.is_squared:
                root.uses.is_squared = True
                for node in root.nodes:
                    notes_of(node)[_NOTE] = root.uses
                    edit_saved_result(node, partial(_off_the_kink, root.uses))
        if carries_tangents():
            self._without_tangents_at(roots[0].kink())
        result = self.made()
        missing = missing.to(result.dtype)
        if missing.grad_fn is not None:
            notes_of(missing.grad_fn)[_ADDED] = True
        if not self.in_place:
            return result + missing
        del thread.roots[id(result)]
        return result.add_(missing)

    def _without_tangents_at(self, kink: Tensor) -> None:
        """Forward mode computed its NaN along with the root, before the square was known."""

        def cleared(x: Any) -> Any:
            return x.detach().where(kink, x) if id(x) in thread.roots else x

        first = self.args[:1]
        self.args = tuple(map(cleared, self.args))
        self.kwargs = {name: cleared(x) for name, x in self.kwargs.items()}
        if self.in_place:
            self.args = first[0].copy_(self.args[0]), *self.args[1:]


def _off_the_kink(uses: Uses, norm: Tensor) -> Tensor:
    """Each derivative of PyTorch's own norm is divided by the norm that its node has saved."""
    return norm.masked_fill(norm == 0, torch.inf) if uses.is_flat else norm


def _squares(root: _Root) -> Tensor:
    if root.factor is None:
        return root.square()
    factor = root.factor()
    return (root.square() * factor * factor).where(root.kink(), 0)


def _power(use: _CallOnRoot) -> Any:
    base, exponent = use.operands()
    exponent = 2 if use.name == "square" else exponent
    is_even = type(exponent) in (int, float) and exponent > 0 and exponent % 2 == 0
    if not is_even or (root := _root_of(base)) is None:
        return NotImplemented
    return use.squared([root], _squares(root) ** (int(exponent) // 2))


def _product(use: _CallOnRoot) -> Any:
    a, b = use.operands()
    first, second = _root_of(a), _root_of(b)
    if first is None or second is None:
        return NotImplemented if use.name in _SUMS else _scale(use)
    if first.key != second.key or (use.name in _SUMS and not a.dim() == b.dim() == 1):
        return NotImplemented
    missing = first.square()
    for factor in filter(None, (first.factor, second.factor)):
        missing = (missing * factor()).where(first.kink(), 0)
    return use.squared([first, second], missing.sum() if use.name in _SUMS else missing)


def _squared_error(use: _CallOnRoot) -> Any:
    a, b = use.operands()
    root, target = (_root_of(a), b) if id(b) not in thread.roots else (_root_of(b), a)
    reduction = use.kwargs.get("reduction", "mean")
    others = (value for name, value in use.kwargs.items() if name != "reduction")
    if root is None or use.args[2:] or any(value is not None for value in others):
        return NotImplemented
    missing = _squares(root := _where_zero(root, target))
    return use.squared([root], missing if reduction == "none" else getattr(missing, reduction)())


def _scale(use: _CallOnRoot) -> Any:
    x, other = use.operands()
    if use.name in ("mul", "multiply", "rmul") and id(x) not in thread.roots and not use.in_place:
        x, other = other, x
    root = _root_of(x)
    if root is None or id(other) in thread.roots or use.kwargs.get("rounding_mode"):
        return NotImplemented
    if not isinstance(other, int | float | Tensor | None) or id(result := use.made()) == id(other):
        return NotImplemented
    kink, dtype, apply = root.kink, result.dtype, _SCALES[use.name]
    before = root.factor or (lambda: torch.ones_like(kink(), dtype=dtype))
    if result.is_floating_point():
        reads = [*root.reads, *_read(operands((other,)))]
        _keep(result, replace(root, factor=lambda: apply(before(), other), reads=reads))
    else:
        root.uses.has_others = True
    return result


def _shift(use: _CallOnRoot) -> Any:
    """A root plus something is still a root wherever that something is zero."""
    a, b = use.operands()
    x, other = (a, b) if id(a) in thread.roots else (b, a)
    root, is_zero = _root_of(x), type(other) in (int, float) and other == 0
    if root is None or "alpha" in use.kwargs or id(other) in thread.roots:
        return NotImplemented
    if not is_zero and (use.in_place or not isinstance(other, Tensor) or other.is_complex()):
        return NotImplemented
    result, key = use.made(), (*root.key, use.name, x is a, _key(other))
    _keep(result, replace(root if is_zero else _where_zero(root, other), key=key))
    return result


def _where_zero(root: _Root, other: Tensor) -> _Root:
    """Where `other` is not zero, a square of `root + other` has a true kink."""
    root.uses.has_others = True
    return replace(
        root,
        kink=lambda: root.kink() & (other == 0),
        square=lambda: root.square().where(other == 0, 0),
        reads=[*root.reads, *_read([other])],
    )


def _view(use: _CallOnRoot) -> Any:
    """A call that picks or rearranges entries does the same to each part of the root."""
    x, *rest = use.args or (None,)
    root, tensors = _root_of(x), operands((*rest, *use.kwargs.values()))
    if root is None or use.in_place or any(id(y) in thread.roots for y in tensors):
        return NotImplemented
    if (result := use.made()) is x:
        return result
    shape, dtype, func, kwargs = x.shape, x.dtype, use.func, use.kwargs

    def moved(part: Lazy) -> Lazy:
        return lambda: func(part().expand(shape).contiguous(), *rest, **kwargs)

    if not result.is_floating_point() or (result.dtype != dtype and use.name == "view"):
        root.uses.has_others = True
        return result
    kink = moved(lambda: root.kink().to(dtype))
    parts = lambda: kink() != 0, moved(root.square), root.factor and moved(root.factor)
    key = (*root.key, func, tuple(shape), _key((rest, kwargs)))
    _keep(result, _Root(key, root.uses, root.nodes, *parts, [*root.reads, *_read(tensors)]))
    return result


_SCALES: dict[str, Callable[[Tensor, Any], Tensor]] = {
    **dict.fromkeys(("mul", "multiply", "rmul"), torch.mul),
    **dict.fromkeys(("div", "divide", "true_divide", "truediv"), torch.div),
    **dict.fromkeys(("neg", "negative"), lambda x, _: -x),
}
_IN_PLACE = ("ipow", "imul", "itruediv", "idiv", "iadd", "isub")
_SUMS = ("dot", "inner", "matmul", "mse_loss")
_VIEWS = """getitem view reshape flatten unflatten squeeze unsqueeze expand broadcast_to repeat
t T mT transpose permute movedim select narrow diagonal flip roll gather index_select masked_select
contiguous to float double type_as"""
_RULES: dict[str, Callable[[_CallOnRoot], Any]] = {
    **dict.fromkeys(_SCALES, _scale),
    **dict.fromkeys(("mul", "multiply", "rmul", "dot", "inner", "matmul"), _product),
    **dict.fromkeys(("pow", "float_power", "square"), _power),
    **dict.fromkeys(("add", "radd", "sub", "rsub", "subtract"), _shift),
    **dict.fromkeys(_VIEWS.split(), _view),
    "mse_loss": _squared_error,
}
