"""Putting a recorder to work: its mode, and the wrappers around what no mode sees."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.function import BackwardCFunction
from torch.autograd.profiler import record_function

from gradgrad._autodiff.mode import higher_order_as
from gradgrad._autodiff.patches import Patches, patched
from gradgrad._autodiff.scope import eagerly, one_block
from gradgrad._effects import signals
from gradgrad._record import (
    checkpoints,
    functions,
    methods,
    observers,
    operators,
    optimizers,
    scripts,
    subclasses,
    unwatched,
)
from gradgrad._record.mode import RecordingMode, recording_mode
from gradgrad._record.recorder import Recorder
from gradgrad._torch import functions as machinery
from gradgrad._torch import transforms
from gradgrad._torch.hooks import MODULE_HOOK_SETUP, ModuleHooks
from gradgrad._torch.nodes import CheckpointHooks
from gradgrad._torch.observers import ANOMALY_SWITCH, STARTS, dynamo_switches
from gradgrad._torch.optimizers import ADAM, CLIPPING, FETCH
from gradgrad._torch.parallel import shard_hooks
from gradgrad._torch.scripts import SCRIPT_TYPES

_always, _for_subclasses, _for_loops = Patches(), Patches(), Patches()


def _wrap_module_hooks(original: Any) -> Any:
    """A module sets up its backward hooks only on the tensors that require grad."""

    def set_up(*args: Any) -> Any:
        if (mode := recording_mode()) is not None:
            mode.recorder.note_history_asked()
        return original(*args)

    return set_up


def _wrap_sharding(original: Any) -> Any:
    """`fully_shard` moves parameters about by ways that no mode sees."""

    def method(*args: Any, **kwargs: Any) -> Any:
        if (mode := recording_mode()) is not None:
            mode.recorder.let_through()
        with eagerly():
            return original(*args, **kwargs)

    return method


@cache
def _patch_once(owner: Any, name: str, wrap: Any) -> None:
    _always.add(owner, name, wrap)


def _patch_what_is_imported() -> None:
    for hook in shard_hooks():
        _patch_once(*hook, _wrap_sharding)
    for switch in dynamo_switches():
        _patch_once(*switch, observers.wrap_dynamo_switch)


def _catch_up() -> None:
    """A script may import `fully_shard` or Dynamo inside the block."""
    _patch_what_is_imported()
    # Patches that are new stay in place until the outermost block ends.
    with one_block(), patched(), _always.applied():
        pass


def _wrap_compile(original: Any) -> Any:
    @wraps(original)
    def compile(*args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        _catch_up()
        return compiled

    return compile


_always.add(Function, "apply", functions.wrap_apply)
if machinery.APPLY_IS_PYTHON:
    _always.add(machinery.FunctionBase, "apply", functions.wrap_apply)
else:
    _always.add(BackwardCFunction, "__init__", functions.wrap_context_constructor)
for _kind in SCRIPT_TYPES:
    _always.add(_kind, "__call__", scripts.wrap_call)
for _name, _place in transforms.PLACES.items():
    _always.add(*_place, getattr(operators, f"wrap_{_name}"))
_always.add(CheckpointHooks, "__enter__", checkpoints.wrap_enter)
_always.add(CheckpointHooks, "__exit__", checkpoints.wrap_exit)
_always.add(*ANOMALY_SWITCH, observers.wrap_anomaly_switch)
_always.add(torch, "compile", _wrap_compile)
for _start in STARTS:
    _always.add(*_start, observers.wrap_start)
_always.add(ModuleHooks, MODULE_HOOK_SETUP, _wrap_module_hooks)
_always.add(nn.Parameter, "__new__", subclasses.needing_real_tensors)

_for_subclasses.add(Tensor, "__new__", subclasses.wrap_constructor)
_for_subclasses.add(Tensor, "_make_subclass", subclasses.needing_real_tensors)
_for_subclasses.add(Tensor, "as_subclass", lambda original: subclasses.as_subclass)

_for_loops.add(record_function, "__enter__", optimizers.wrap_label_enter)
_for_loops.add(record_function, "__exit__", optimizers.wrap_label_exit)
_for_loops.add(torch.optim.Optimizer, "zero_grad", unwatched.wrap_zero_grad)
_for_loops.add(nn.Module, "zero_grad", unwatched.wrap_zero_grad)
for _place in CLIPPING:
    _for_loops.add(*_place, unwatched.wrap_clipping)
_for_loops.add(*FETCH, unwatched.wrap_fetch)
_for_loops.add(ADAM, "adam", optimizers.wrap_adam)
_for_loops.add(threading.Thread, "start", observers.wrap_thread_start)
_for_loops.add(signals.SIGNALS, "signal", signals.wrap_signal)
_for_loops.add(signals.SIGNALS, "getsignal", signals.wrap_getsignal)


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """The block around one call of a function is spared the patches that only a loop needs.

    That includes those on `Tensor`, each of which makes Python forget what it knows of the class.
    """
    _patch_what_is_imported()
    methods.install()
    is_one_call = recorder.caller is not None
    foreign = (kind.__module__.partition(".")[0] for kind in Tensor.__subclasses__())
    subclassed = not is_one_call or not {"torch", "gradgrad"}.issuperset(foreign)
    with (
        higher_order_as(RecordingMode(recorder, _catch_up), _always.applied()),
        _for_subclasses.applied() if subclassed else nullcontext(),
        nullcontext() if is_one_call else _for_loops.applied(),
        nullcontext() if is_one_call else optimizers.steps_unwatched(),
    ):
        yield
