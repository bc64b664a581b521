"""The functions that are not simply probed and noted.

A rule takes the session, the function and its arguments. It may return `NotImplemented` to have
the call noted as usual, or raise `CannotWait`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradgrad._effects.calls import BACKWARD, is_users_call
from gradgrad._record import derivatives
from gradgrad._record.callers import only_tests_for_none
from gradgrad._record.placeholders import (
    HANDLES,
    READS,
    Memory,
    read,
    repoint,
    value_of,
)
from gradgrad._record.session import CannotWait, Session
from gradgrad._record.templates import Constant, Parts
from gradgrad._torch.placeholders import without_subclasses
from gradgrad._trace.refusal import Untraceable

Rule = Callable[[Session, Any, Any, dict[str, Any]], Any]

RULES: dict[Any, Rule] = {
    torch.autograd.grad: derivatives.grad,
    **dict.fromkeys(BACKWARD, derivatives.backward),
    **dict.fromkeys(READS, lambda session, func, args, kwargs: read(func, args, kwargs)),
}


def spellings(names: str) -> list[Any]:
    owners = (torch, Tensor, F)
    return [getattr(owner, n) for n in names.split() for owner in owners if hasattr(owner, n)]


def _rule(*funcs: Any) -> Callable[[Rule], Rule]:
    def declare(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(funcs, rule))
        return rule

    return declare


def _attribute(name: str) -> Any:
    return getattr(Tensor, name).__get__


def _noted(session: Session, func: Any, *args: Any, **kwargs: Any) -> Any:
    return session.note(func, Parts((*args, kwargs)))


@_rule(Tensor.__format__)
def _format(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args[0].dim():
        raise CannotWait(Untraceable("prints a tensor with its history", "Detach it first."))
    return read(func, args, kwargs)


@_rule(*map(_attribute, ("is_leaf", "grad", "retains_grad", "grad_fn")))
def _history(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, handle = func.__self__.__name__, HANDLES.get(id(args[0]))
    if handle is not None:
        session.note_history_asked()
        attached = handle.slot.layout.requires_grad
        is_leaf = not attached or getattr(handle.slot.op, "func", None) is leaf
        if name == "is_leaf":
            return is_leaf
        if name == "grad_fn" and only_tests_for_none(name):
            return None if is_leaf else True
        if attached and name != "retains_grad":
            raise CannotWait(Untraceable(f"reads .{name} of a result"))
    session.real_calls += 1
    with without_subclasses():
        return func(*args)


@_rule(*spellings("empty_like new_empty new_tensor new rand_like randn_like randint_like"))
def _needs_only_a_layout(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handle = HANDLES.get(id(args[0])) if args else None
    if handle is None or len(Parts((args, kwargs)).tensors) > 1:
        raise CannotWait(Untraceable("makes a tensor from another"))
    blank = handle.slot.layout.blank()
    return session.draw_for_user(lambda: func(blank, *args[1:], **kwargs))


@_rule(*spellings("zeros_like ones_like full_like new_zeros new_ones new_full"))
def _filled(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("requires_grad"):
        return _needs_only_a_layout(session, func, args, kwargs)
    return NotImplemented


@_rule(F.dropout)
def _dropout(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The mask is an input, so a rate that changes needs no new program."""
    (x,), options = args, {**kwargs, "inplace": False}
    if not options["training"] or not 0 < options["p"] < 1:
        return NotImplemented
    layout = session.slots([x])[0].layout
    (mask,) = session.draw(lambda: [func(layout.blank().fill_(1), **options)])
    return _noted(session, Tensor.mul_ if kwargs["inplace"] else Tensor.mul, x, mask)


@_rule(*spellings("pow pow_ __pow__ __ipow__"))
def _power(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """With a tensor for a whole exponent, higher derivatives at zero would be NaN."""
    if len(args) == 2 and type(args[1]) in (int, float) and args[1] % 1 == 0:
        return _noted(session, func, args[0], Constant(args[1]), **kwargs)
    return NotImplemented


def leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


@_rule(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _set_requires_grad(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x, wanted = args[0], next(iter((*args[1:], *kwargs.values())), True)
    result = x if func is Tensor.requires_grad_ else None
    session.note_history_asked()
    with without_subclasses():
        if wanted is True and x.requires_grad:
            return result
    session.slots([x])
    if session.nestings and wanted is True and is_users_call(["gradgrad._record"]):
        for nesting in session.nestings:
            nesting.leaves.add(x)
    handle = HANDLES.get(id(x))
    source = handle.memory.source if handle and handle.memory else None
    # The leaf can stay inside the program, where nothing needs its gradient, if it is soon dropped.
    if handle is None or wanted is not True or (source is None and not session.nestings):
        raise CannotWait(Untraceable("makes a leaf of a result"))
    slot = HANDLES[id(new := _noted(session, leaf, x))].slot
    memory = Memory(slot)
    if handle.memory is not None and source is not None:
        memory.origin = source, handle.path, handle.memory.root
        session.leaves.append(handle)
    del new
    repoint(handle, slot)
    handle.join(memory)
    return result


@_rule(*spellings("squeeze_ unsqueeze_ t_ transpose_"))
def _reshape_in_place(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handle = HANDLES.get(id(args[0]))
    if handle is None or (
        handle.memory and (handle.memory.origin or handle.memory.home is not None)
    ):
        raise CannotWait(Untraceable("changes the shape of a tensor in place"))
    view = _noted(session, getattr(Tensor, func.__name__[:-1]), *args, **kwargs)
    new = HANDLES[id(view)]
    repoint(handle, new.slot)
    handle.join(new.memory, new.path)
    return args[0]


def _positions(index: Any) -> list[Any]:
    """A mask as the positions that it picks, so that the result's shape is known."""
    if isinstance(index, list) and len(index) > 8 and all(type(n) is int for n in index):
        return [torch.tensor(index)]
    if type(index).__name__ == "ndarray" and index.dtype.kind in "ib" and index.ndim:
        index = torch.as_tensor(index.copy())
    if isinstance(index, Tensor):
        with without_subclasses():
            if index.dtype is torch.bool and index.dim():
                return list(value_of(index).nonzero(as_tuple=True))
            if not index.dim() and index.dtype in (torch.int32, torch.int64):
                return [int(value_of(index))]
    return [index]


def _masks_fit(x: Tensor, items: tuple[Any, ...]) -> bool:
    """If not, PyTorch's own error is wanted. Masks after an ellipsis are not worth the count."""
    shape = list(x.shape)
    for place, item in enumerate(items):
        if str(getattr(item, "dtype", "")).endswith("bool"):
            if ... in [i for i in items[:place] if not hasattr(i, "dtype")]:
                shape = shape[len(shape) - len(item.shape) :] if item is items[-1] else []
            if shape[: len(item.shape)] != list(item.shape):
                return False
            shape = shape[len(item.shape) :]
        elif item is not None and item is not ...:
            shape = shape[1:]
    return True


@_rule(Tensor.__getitem__, Tensor.__setitem__)
def _index(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x, index, *new = args
    items = index if type(index) is tuple else (index,)
    if all(type(item) in (int, slice) or item is None or item is ... for item in items):
        return NotImplemented
    with without_subclasses():
        fills = new and not getattr(new[0], "ndim", 0) and isinstance(index, Tensor)
        if fills and index.dtype is torch.bool:
            return NotImplemented
        if not _masks_fit(x, items):
            raise CannotWait(Untraceable("indexes with a mask of another shape"))
    positions = [position for item in items for position in _positions(item)]
    if len(positions) == len(items) and all(a is b for a, b in zip(items, positions, strict=True)):
        return NotImplemented
    session.real_calls += 1
    return _noted(session, func, x, tuple(positions), *new)


@_rule(*spellings("masked_select"))
def _masked_select(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) != 2 or kwargs or args[0].shape != args[1].shape or not args[0].dim():
        return NotImplemented
    return _index(session, Tensor.__getitem__, args, {})


@_rule(*spellings("repeat_interleave"))
def _repeat_interleave(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    repeats = kwargs.get("repeats", args[1] if args[1:] else None)
    if not isinstance(repeats, Tensor) or repeats.numel() < 2 or kwargs.get("output_size"):
        return NotImplemented
    session.real_calls += 1
    return _noted(session, func, *args, **{**kwargs, "output_size": int(value_of(repeats).sum())})


@_rule(*spellings("as_strided as_strided_ as_strided_scatter"))
def _strided(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handle = HANDLES.get(id(args[0]))
    if handle is None or handle.path:
        raise CannotWait(Untraceable("calls as_strided on a view or an input", "Clone it first."))
    return NotImplemented


def _needs_the_real_tensor(what: str, cure: str = "") -> Rule:
    def rule(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise CannotWait(Untraceable(what, cure))

    return rule


_HOOKS = "register_hook retain_grad register_post_accumulate_grad_hook"
_MEMORY = """numpy __array__ __dlpack__ data_ptr untyped_storage storage stride storage_offset
share_memory_ __reduce_ex__ __deepcopy__ __repr__ detach_ set_ record_stream apply_"""
_rule(*spellings(_HOOKS))(_needs_the_real_tensor("watches the gradient of a result"))
_rule(*spellings(_MEMORY))(_needs_the_real_tensor("needs a result's own memory or history"))


@_rule(_attribute("data"), Tensor.detach, torch.detach)
def _detach(session: Session, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x = args[0] if args else kwargs["input"]
    if id(x) in HANDLES or ((session.notes_all or session.nestings) and func is not _DATA):
        return NotImplemented
    raise CannotWait(Untraceable("detaches a real tensor"))


_DATA = _attribute("data")

# Given a placeholder, these decide by the kinds, layouts and numbers of the arguments alone. One
# that reads a mask or an index counts a real call.
BY_SIGNATURE = frozenset({_filled, _power, _index, _detach})
