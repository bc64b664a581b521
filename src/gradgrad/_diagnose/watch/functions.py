"""The calls of custom Functions, which no mode sees, and samples of the calls that are in doubt."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from gradgrad._autodiff.mode import is_active
from gradgrad._autodiff.patches import Patches
from gradgrad._diagnose.watch.kernels import KernelWatcher
from gradgrad._diagnose.watch.places import Places, definition, in_custom_forward, user_stack
from gradgrad._diagnose.watch.record import Sample, UserCall
from gradgrad._diagnose.watch.taken import Derivatives
from gradgrad._torch.dispatch import has_memory, running_node
from gradgrad._torch.functorch import first_sample, outside_transforms, transforms_active, unwrapped
from gradgrad._torch.interception import in_forward_mode
from gradgrad._torch.pytree import map_tensors, tensors_in

# The spelling of a call that made a constant because none of its arguments required grad.
SEALED = "apply"


class Functions:
    def __init__(self, kernels: KernelWatcher, places: Places, derivatives: Derivatives) -> None:
        # One sample for each stack and function, if samples are wanted.
        self.samples: dict[Any, Sample] | None = None
        self._kernels, self._places, self._derivatives = kernels, places, derivatives

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _watcher.set(self)
        try:
            with _patches.applied():
                yield
        finally:
            _watcher.reset(token)

    def sample(
        self, call: UserCall, args: tuple[Any, ...], kwargs: dict[str, Any], has_twins: bool
    ) -> Sample | None:
        key = call.stack, call.func, call.modules
        if self.samples is None or key in self.samples:
            return None
        with self._kernels.paused(), outside_transforms():
            tensors = tensors_in((args, kwargs))
            if not all(has_memory(unwrapped(x)) for x in tensors):
                return None
            writers = list(map(self._kernels.writer, tensors))
            primals = [list(ops) for ops in self._derivatives.primals.values()]
            args, kwargs = map_tensors(_kept, (args, kwargs))
        self.samples[key] = Sample(call, call.func, args, kwargs, writers, primals, has_twins)
        return self.samples[key]

    def apply(self, run: Callable[..., Any], custom: Any, *args: Any, **kwargs: Any) -> Any:
        kernels = self._kernels
        self._places.note_function(custom)
        if kernels.suspended or in_custom_forward() or running_node() is not None:
            return run(*args, **kwargs)
        call = self._places.at(user_stack(), custom.__name__, custom)
        with kernels.paused():
            given = (*args, *kwargs.values())
            has_graph = any(isinstance(x, Tensor) and x.requires_grad for x in given)
        outer, start, sample = (kernels.stopping, kernels.dropping), len(kernels.ops), None
        # Inside `forward`, gradients are off whatever the user asked for.
        if not (torch.is_grad_enabled() or in_forward_mode()):
            kernels.stopping = True
        elif not (has_graph or in_forward_mode() or transforms_active()):
            call.spelling, kernels.dropping = SEALED, call
        elif is_the_users(custom):
            sample = self.sample(call, args, kwargs, is_active())
        try:
            return run(*args, **kwargs)
        finally:
            kernels.stopping, kernels.dropping = outer
            if sample is not None:
                sample.call = next(
                    (op.call for op in kernels.ops[start:] if op.call.is_custom), call
                )


def is_the_users(custom: type) -> bool:
    # Inside `higher_order()`, a node belongs to a subclass of the user's Function.
    return any(definition(vars(base).get("forward")) for base in custom.__mro__)


def _kept(tensor: Tensor) -> Tensor:
    # A Function may reach a weight by another way too, so a weight has to stay itself.
    return (
        tensor if isinstance(tensor, torch.nn.Parameter) else first_sample(tensor).detach().clone()
    )


def _wrap_apply(original: Any) -> Any:
    def apply(custom: Any, *args: Any, **kwargs: Any) -> Any:
        run, watcher = original.__get__(None, custom), _watcher.get()
        return (partial(watcher.apply, run, custom) if watcher else run)(*args, **kwargs)

    return classmethod(apply)


_watcher: ContextVar[Functions | None] = ContextVar("watcher of functions", default=None)
_patches = Patches()
_patches.add(Function, "apply", _wrap_apply)
