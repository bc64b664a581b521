"""Putting a session to work: its mode, and the wrappers around what no mode sees."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction
from torch.autograd.profiler import record_function

from gradgrad._autodiff.mode import higher_order_as
from gradgrad._autodiff.patches import Patches, patched
from gradgrad._autodiff.scope import eagerly, one_block
from gradgrad._record import functions, operators, optimizers, scripts, subclasses
from gradgrad._record.mode import RecordingMode, recording_mode
from gradgrad._record.session import Session
from gradgrad._torch import functions as machinery
from gradgrad._torch import transforms
from gradgrad._torch.nodes import CheckpointHooks
from gradgrad._torch.optimizers import ADAM
from gradgrad._torch.parallel import shard_hooks
from gradgrad._torch.scripts import SCRIPT_TYPES

_always, _for_subclasses, _for_optimizers = Patches(), Patches(), Patches()


def _wrap_checkpoint(original: Any) -> Any:
    """A noted call saves nothing, so a checkpoint has nothing to drop or to compute again."""

    def enter_or_exit(hooks: Any, *error: Any) -> Any:
        if not error:
            hooks.is_recorded = recording_mode() is not None
        return None if getattr(hooks, "is_recorded", False) else original(hooks, *error)

    return enter_or_exit


def _wrap_sharding(original: Any) -> Any:
    """`fully_shard` moves parameters about by ways that no mode sees."""

    def method(*args: Any, **kwargs: Any) -> Any:
        if (mode := recording_mode()) is not None:
            mode.session.real_calls += 1
            mode.session.inputs.may_change()
        with eagerly():
            return original(*args, **kwargs)

    return method


@cache
def _patch_sharding(owner: type, name: str) -> None:
    _always.add(owner, name, _wrap_sharding)


def _add_sharding() -> None:
    for hook in shard_hooks():
        _patch_sharding(*hook)


def _catch_up() -> None:
    """A script may import `fully_shard` inside the block. Its class of tensors gives that away."""
    _add_sharding()
    # Patches that are new stay in place until the outermost block ends.
    with one_block(), patched(), _always.applied():
        pass


_always.add(Function, "apply", functions.wrap_apply)
if machinery.APPLY_IS_PYTHON:
    _always.add(machinery.FunctionBase, "apply", functions.wrap_apply)
else:
    _always.add(BackwardCFunction, "__init__", functions.wrap_context_constructor)
for _kind in SCRIPT_TYPES:
    _always.add(_kind, "__call__", scripts.wrap_call)
for _name, _place in transforms.PLACES.items():
    _always.add(*_place, getattr(operators, f"wrap_{_name}"))
_always.add(CheckpointHooks, "__enter__", _wrap_checkpoint)
_always.add(CheckpointHooks, "__exit__", _wrap_checkpoint)
_always.add(nn.Parameter, "__new__", subclasses.needing_real_tensors)

_for_subclasses.add(Tensor, "__new__", subclasses.wrap_constructor)
_for_subclasses.add(Tensor, "_make_subclass", subclasses.needing_real_tensors)
_for_subclasses.add(Tensor, "as_subclass", lambda original: subclasses.as_subclass)

_for_optimizers.add(record_function, "__enter__", optimizers.wrap_label_enter)
_for_optimizers.add(record_function, "__exit__", optimizers.wrap_label_exit)
_for_optimizers.add(torch.optim.Optimizer, "zero_grad", optimizers.wrap_zero_grad)
_for_optimizers.add(nn.Module, "zero_grad", optimizers.wrap_zero_grad)
_for_optimizers.add(ADAM, "adam", optimizers.wrap_adam)


@contextmanager
def recording(session: Session, *, brief: bool) -> Iterator[None]:
    """With `brief`, the block is one call, and is spared what only a training loop needs.

    A change to `Tensor` makes Python forget all that it has learnt about the class.
    """
    _add_sharding()
    foreign = (kind.__module__.partition(".")[0] for kind in Tensor.__subclasses__())
    subclassed = not brief or not {"torch", "gradgrad"}.issuperset(foreign)
    with (
        higher_order_as(RecordingMode(session, _catch_up), _always.applied()),
        _for_subclasses.applied() if subclassed else nullcontext(),
        nullcontext() if brief else _for_optimizers.applied(),
        nullcontext() if brief else optimizers.steps_unwatched(),
    ):
        yield
