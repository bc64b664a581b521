"""The ways to give a tensor another class. No mode sees them."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from gradgrad._record.mode import recording_mode
from gradgrad._record.outcomes import CannotWait
from gradgrad._record.placeholders import HANDLES, Placeholder, make_real, real_class
from gradgrad._record.recorder import Recorder
from gradgrad._record.repeats import learn, note_again
from gradgrad._record.templates import Parts
from gradgrad._torch.interception import without_innermost_mode
from gradgrad._torch.placeholders import has_own_dispatch, is_dense, without_subclasses

_as_subclass = Tensor.as_subclass


@lru_cache(256)
def _aliasing(kind: type[Tensor]) -> Any:
    """One for each class, since the short way takes the class of a result from earlier calls."""

    def _alias(x: Tensor) -> Tensor:
        return torch.ops.aten.alias.default(x)

    return _alias


def _noted_alias(x: Any, kind: type[Tensor]) -> Tensor | None:
    mode = recording_mode()
    if mode is not None and isinstance(x, Tensor) and not has_own_dispatch(kind):
        with without_innermost_mode(), without_subclasses():
            # An alias of the points, made at once, would put history between them and the loss.
            if id(x) in HANDLES or (x.requires_grad and torch.is_grad_enabled() and is_dense(x)):
                with suppress(CannotWait):
                    return _noted(mode.recorder, x, kind)
    if id(x) in HANDLES:
        make_real([x])
    return None


def _noted(recorder: Recorder, x: Tensor, kind: type[Tensor]) -> Tensor:
    func = _aliasing(kind)
    if (alias := note_again(recorder, func, (x,), None)) is None:
        alias = recorder.note(func, Parts((x, {})), kind)
        learn(recorder, func, (x,), {}, False)
    return alias


def as_subclass(x: Tensor, cls: type[Tensor]) -> Any:
    alias = _noted_alias(x, kind := real_class(cls))
    return _as_subclass(x, kind) if alias is None else alias


Placeholder.as_subclass = as_subclass  # type: ignore[method-assign, assignment]


def wrap_constructor(original: Any) -> Any:
    def construct(cls: type[Tensor], *args: Any, **kwargs: Any) -> Any:
        kind = real_class(cls)
        alias = _noted_alias(args[0], kind) if len(args) == 1 and not kwargs else None
        return original(kind, *args, **kwargs) if alias is None else alias

    return staticmethod(construct)


def needing_real_tensors(original: Any) -> Any:
    def construct(*args: Any, **kwargs: Any) -> Any:
        make_real((*args, *kwargs.values()))
        return original.__func__(*args, **kwargs)

    return staticmethod(construct)
