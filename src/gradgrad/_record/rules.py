"""The functions that are not simply probed and noted.

A rule takes the recorder, the function and its arguments. It may return `NotImplemented` to have
the call noted as usual, or raise `CannotWait`.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gradgrad._effects.calls import BACKWARD, READS, is_users_call, spellings
from gradgrad._record import derivatives
from gradgrad._record.callers import only_tests_for_none
from gradgrad._record.layouts import Axis
from gradgrad._record.ops import Function
from gradgrad._record.outcomes import CannotWait, NeedsValues
from gradgrad._record.placeholders import HANDLES, Memory, Placeholder, read, repoint
from gradgrad._record.recorder import Recorder
from gradgrad._record.templates import Constant, Parts
from gradgrad._torch.interception import function_mode_count
from gradgrad._torch.placeholders import with_suffix, without_subclasses
from gradgrad._trace.refusal import Untraceable

Rule = Callable[[Recorder, Any, Any, dict[str, Any]], Any]

RULES: dict[Any, Rule] = {
    torch.autograd.grad: derivatives.grad,
    **dict.fromkeys(BACKWARD, derivatives.backward),
    **dict.fromkeys(READS, lambda recorder, func, args, kwargs: read(func, args, kwargs)),
}


def _rule(*funcs: Any) -> Callable[[Rule], Rule]:
    def declare(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(funcs, rule))
        return rule

    return declare


def _attribute(name: str) -> Any:
    return getattr(Tensor, name).__get__


def _noted(recorder: Recorder, func: Any, *args: Any, **kwargs: Any) -> Any:
    return recorder.note(func, Parts((*args, kwargs)))


@_rule(Tensor.__format__)
def _format(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args[0].dim() and args[1:] == ("",):
        return _show(recorder, Tensor.__repr__, args[:1], {})
    return read(func, args, kwargs)


@_rule(*map(_attribute, ("is_leaf", "grad", "retains_grad", "grad_fn")))
def _history(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name, handle = func.__self__.__name__, HANDLES.get(id(args[0]))
    if handle is not None:
        recorder.note_history_asked()
        attached = handle.slot.layout.requires_grad
        is_leaf = not attached or getattr(handle.slot.op, "func", None) is leaf
        if name == "is_leaf":
            return is_leaf
        if name == "grad_fn" and only_tests_for_none(name):
            return None if is_leaf else True
        if attached and name != "retains_grad":
            raise CannotWait(Untraceable(f"reads .{name} of a result"))
    recorder.escapes += 1
    with without_subclasses():
        return func(*args)


@_rule(*spellings("empty_like new_empty new_tensor new rand_like randn_like randint_like"))
def _needs_only_a_layout(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handle = HANDLES.get(id(args[0])) if args else None
    if len(Parts((args, kwargs)).tensors) > 1 or not args:
        raise CannotWait(Untraceable("makes a tensor from another"))
    if handle is None:
        return recorder.draw_for_user(lambda: func(*args, **kwargs))
    blank = handle.slot.layout.blank()
    return recorder.draw_for_user(lambda: func(blank, *args[1:], **kwargs))


@_rule(*spellings("zeros_like ones_like full_like new_zeros new_ones new_full"))
def _filled(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("requires_grad"):
        return _needs_only_a_layout(recorder, func, args, kwargs)
    return NotImplemented


@_rule(F.dropout)
def _dropout(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The mask is an input, so a rate that changes needs no new program."""
    (x,), options = args, {**kwargs, "inplace": False}
    if not options["training"] or not 0 < options["p"] < 1:
        return NotImplemented
    layout = recorder.slots([x])[0].layout
    (mask,) = recorder.draw(lambda: [func(layout.blank().fill_(1), **options)])
    return _noted(recorder, Tensor.mul_ if kwargs["inplace"] else Tensor.mul, x, mask)


@_rule(*spellings("pow pow_ __pow__ __ipow__"))
def _power(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """With a tensor for a whole exponent, higher derivatives at zero would be NaN."""
    if len(args) == 2 and type(args[1]) in (int, float) and args[1] % 1 == 0:
        return _noted(recorder, func, args[0], Constant(args[1]), **kwargs)
    return NotImplemented


def leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_()


@_rule(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _set_requires_grad(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x, wanted = args[0], next(iter((*args[1:], *kwargs.values())), True)
    result = x if func is Tensor.requires_grad_ else None
    recorder.note_history_asked()
    with without_subclasses():
        if wanted is x.requires_grad:
            return result
    recorder.slots([x])
    if recorder.nestings and wanted is True and is_users_call(["gradgrad._record"]):
        for nesting in recorder.nestings:
            nesting.leaves.add(x)
    handle = HANDLES.get(id(x))
    old = handle.memory if handle else None
    source = old.source if old and old.origin is None else None
    # The leaf can stay inside the program, where nothing needs its gradient, if it is soon dropped.
    if handle is None or wanted is not True or (source is None and not recorder.nestings):
        raise CannotWait(Untraceable("makes a leaf of a result"))
    slot = HANDLES[id(new := _noted(recorder, leaf, x))].slot
    memory = Memory(slot)
    if old is not None and source is not None:
        memory.source, memory.origin, memory.real = source, handle.path, old.root
        recorder.leaves.append((handle, memory))
    del new
    repoint(handle, slot)
    handle.join(memory)
    return result


@_rule(*spellings("squeeze_ unsqueeze_ t_ transpose_"))
def _reshape_in_place(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handle = HANDLES.get(id(args[0]))
    memory = handle and handle.memory
    if handle is None or (memory and (memory.origin is not None or memory.home is not None)):
        raise CannotWait(Untraceable("changes the shape of a tensor in place"))
    view = _noted(recorder, getattr(Tensor, func.__name__[:-1]), *args, **kwargs)
    new = HANDLES[id(view)]
    repoint(handle, new.slot)
    handle.join(new.memory, new.path)
    return args[0]


def _positions(recorder: Recorder, index: Any) -> list[Any]:
    """A mask as the positions that it picks, so that the result's shape is known."""
    if isinstance(index, list) and len(index) > 8 and all(type(n) is int for n in index):
        return [torch.tensor(index)]
    if type(index).__name__ == "ndarray" and index.dtype.kind in "ib" and index.ndim:
        index = torch.as_tensor(index.copy())
    if isinstance(index, Tensor):
        with without_subclasses():
            if index.dtype is torch.bool and index.dim():
                return list(recorder.contents(index).nonzero(as_tuple=True))
            if not index.dim() and index.dtype in (torch.int32, torch.int64):
                return [int(recorder.contents(index))]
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
def _index(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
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
    positions = [position for item in items for position in _positions(recorder, item)]
    if len(positions) == len(items) and all(a is b for a, b in zip(items, positions, strict=True)):
        return NotImplemented
    recorder.escapes += 1
    return _noted(recorder, func, x, tuple(positions), *new)


@_rule(*spellings("masked_select"))
def _masked_select(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) != 2 or kwargs or args[1].dtype is not torch.bool:
        return NotImplemented
    x, mask = args
    pairs = zip(reversed(mask.shape), reversed(x.shape), strict=False)
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return NotImplemented
    if (shape := torch.broadcast_shapes(x.shape, mask.shape, (1,))) != x.shape:
        x = _noted(recorder, Tensor.expand, x, shape)
    # Along the axes that the mask lacks, each slice is picked from alike.
    mask = recorder.contents(mask).expand(x.shape[-max(mask.dim(), 1) :])
    picked = _noted(recorder, Tensor.__getitem__, x, (..., *mask.nonzero(as_tuple=True)))
    return _noted(recorder, Tensor.flatten, picked)


@_rule(*spellings("repeat_interleave"))
def _repeat_interleave(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    repeats = kwargs.get("repeats", args[1] if args[1:] else None)
    if not isinstance(repeats, Tensor) or repeats.numel() < 2 or kwargs.get("output_size"):
        return NotImplemented
    size = int(recorder.contents(repeats).sum())
    return _noted(recorder, func, *args, **{**kwargs, "output_size": size})


@_rule(torch.tensor, torch.as_tensor)
def _from_numbers(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """PyTorch reads each tensor in a list as a number, so the result has no history."""
    if not args or type(args[0]) not in (list, tuple):
        return NotImplemented
    items, options = args[0], {name: x for name, x in kwargs.items() if x is not None}
    are_alike = all(id(x) in HANDLES and x.dtype is items[0].dtype and not x.dim() for x in items)
    # The result is made on the CPU, unless another mode sets a default device.
    is_on_cpu = are_alike and items[0].is_cpu and not function_mode_count()
    if not is_on_cpu or args[1:] or not options.keys() <= {"dtype", "device"}:
        raise NeedsValues
    return _noted(recorder, _numbers_in, items, **options)


def _numbers_in(items: list[Tensor], **options: Any) -> Tensor:
    return torch.stack(items).detach().to(**options)


@_rule(Tensor.stride)
def _stride(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A layout does not keep the width of a gap, so a slice has to be real to answer."""
    handle = HANDLES.get(id(args[0]))
    if handle is None or Axis.SPACED in handle.slot.layout.form.axes:
        raise CannotWait(Untraceable("asks a slice for its strides"))
    with without_subclasses():
        return func(*args, **kwargs)


@_rule(Tensor.__repr__)
def _show(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A printed loss has only to be read, since the probe has seen the name of its node."""
    handle = HANDLES.get(id(args[0]))
    op = handle and type(args[0]) is Placeholder and handle.slot.op
    if not handle or not op or (handle.slot.layout.requires_grad and not _is_named(op)):
        raise CannotWait(Untraceable("prints a tensor with its history", "Detach it first."))
    suffix = f"grad_fn=<{op.node_name}>" if handle.slot.layout.requires_grad else ""
    return with_suffix(func(recorder.value(handle), **kwargs), suffix)


def _is_named(op: Any) -> bool:
    return type(op) is Function and op.node_name.rstrip("0123456789").endswith("Backward")


@_rule(*spellings("as_strided as_strided_ as_strided_scatter"))
def _strided(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handle = HANDLES.get(id(args[0]))
    if handle is None or handle.path:
        raise CannotWait(Untraceable("calls as_strided on a view or an input", "Clone it first."))
    return NotImplemented


def _needs_the_real_tensor(what: str, cure: str = "") -> Rule:
    def rule(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise CannotWait(Untraceable(what, cure))

    return rule


_HOOKS = "register_hook retain_grad register_post_accumulate_grad_hook"
_MEMORY = """numpy __array__ __dlpack__ data_ptr untyped_storage storage storage_offset
share_memory_ __reduce_ex__ __deepcopy__ detach_ set_ record_stream apply_"""
_rule(*spellings(_HOOKS))(_needs_the_real_tensor("watches the gradient of a result"))
_rule(*spellings(_MEMORY))(_needs_the_real_tensor("needs a result's own memory or history"))


@_rule(_attribute("data"), Tensor.detach, torch.detach)
def _detach(recorder: Recorder, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x = args[0] if args else kwargs["input"]
    if id(x) in HANDLES or ((recorder.notes_all or recorder.nestings) and func is not _DATA):
        return NotImplemented
    raise CannotWait(Untraceable("detaches a real tensor"))


_DATA = _attribute("data")

# Given a placeholder, these decide by the kinds, layouts and numbers of the arguments alone. One
# that reads a mask or an index counts that as an escape.
BY_SIGNATURE = frozenset({_filled, _power, _index, _detach})
