"""`DistributedDataParallel`, for losses that do not reach every parameter.

The wrapper averages gradients once it has heard of each parameter. A derivative does not depend
on the last bias, so the wrapper would wait for ever, and each rank would keep its own gradients.
Here the backward pass ends by visiting the parameters that it missed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gradgrad._autodiff.scope import eagerly, scope
from gradgrad._ir.location import user_location
from gradgrad._torch import parallel
from gradgrad._torch.isolation import unobserved
from gradgrad._torch.pytree import map_tensors
from gradgrad.errors import DerivativeError


class _Link(torch.autograd.Function):
    """A number that seems to depend on each of `parameters`."""

    @staticmethod
    def forward(ctx: Any, give_zeros: bool, *parameters: Tensor) -> Tensor:
        ctx.give_zeros, ctx.parameters = give_zeros, parameters
        return torch.zeros(())

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> Any:
        return None, *(torch.zeros_like(p) if ctx.give_zeros else None for p in ctx.parameters)


class _Reduction:
    """The next backward pass that puts a gradient in any of a wrapper's parameters."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = ref(wrapper)
        self._parameters = parallel.reduced_parameters(wrapper)
        self._missed = set(range(len(self._parameters)))
        # `backward(inputs=[])` is an error, so there is this input even if no parameter is missed.
        self._spare = torch.zeros((), requires_grad=True)
        # A static graph would never again average a parameter that once had no gradient.
        self.link = _Link.apply(wrapper.static_graph, self._spare, *self._parameters)
        self._hooks = [
            get_gradient_edge(parameter).node.register_prehook(partial(self._reached, index))
            for index, parameter in enumerate(self._parameters)
        ]

    def _reached(self, index: int, gradients: Any) -> None:
        if len(self._missed) == len(self._parameters):
            wrapper = self._wrapper()
            if wrapper is not None and wrapper.find_unused_parameters and not wrapper.static_graph:
                # Each `forward` of the wrapper marks the parameters that its output does not reach
                # as unused, and then a gradient for one of them is an error. `link` reaches them
                # all, so this clears the marks.
                parallel.expect_gradients(wrapper, self.link)
            parallel.after_backward(self._finish)
        self._missed.discard(index)

    def _finish(self) -> None:
        if self._hooks:
            self.cancel()
            with unobserved():
                missed = [self._parameters[index] for index in self._missed]
                self.link.backward(inputs=[self._spare, *missed])

    def cancel(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


_reductions: WeakKeyDictionary[Any, _Reduction] = WeakKeyDictionary()


def _expect_backward(wrapper: Any) -> _Reduction:
    if earlier := _reductions.get(wrapper):
        earlier.cancel()
    _reductions[wrapper] = _Reduction(wrapper)
    return _reductions[wrapper]


def prepare_call(wrapper: Any) -> None:
    """Do what the wrapper does around a call of its module, which is about to be made."""
    call = scope.call
    if call is not None:
        if any(wrapper is met for met in call.wrappers):
            return
        call.wrappers.append(wrapper)
    trains = torch.is_grad_enabled() if call is None else call.trains
    syncs = trains and wrapper.require_backward_grad_sync
    if trains and not syncs and parallel.is_learning_static_graph(wrapper):
        raise DerivativeError(
            f"{user_location()}: with static_graph=True, DistributedDataParallel cannot start "
            "under no_sync(). Take the first step outside it, or leave static_graph off."
        )
    with unobserved(), torch.set_grad_enabled(trains):
        if syncs:
            reduction = _expect_backward(wrapper)
            reduction.link = parallel.pass_through(wrapper, reduction.link)
        else:
            parallel.pass_through(wrapper, torch.zeros(()))


def join_running_wrapper() -> None:
    """A wrapped module that takes derivatives in its own `forward` misses parameters too."""
    wrapper = parallel.running_wrapper()
    if wrapper is None:
        return
    trains = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
    # A static graph finds its own unused parameters, as it sees the output of the whole loss.
    if trains and not wrapper.static_graph:
        with unobserved():
            _expect_backward(wrapper)


def wrap_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    def forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not scope.blocks:
            return original(wrapper, *args, **kwargs)
        if not parallel.can_be_split(wrapper):
            return _whole_forward(original, wrapper, args, kwargs)
        prepare_call(wrapper)
        if wrapper.device_ids:
            device = torch.device(wrapper.device_type, wrapper.device_ids[0])
            args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
        return wrapper.module(*args, **kwargs)

    return forward


def _whole_forward(original: Callable[..., Any], wrapper: Any, args: Any, kwargs: Any) -> Any:
    """The wrapper's own `forward`, at each evaluation. It cannot be compiled."""
    if wrapper.static_graph:
        raise DerivativeError(
            f"{user_location()}: this DistributedDataParallel would take an inner derivative for "
            "the backward pass of its static graph. Leave static_graph off."
        )
    with eagerly():
        output = original(wrapper, *args, **kwargs)
    if torch.is_grad_enabled() and wrapper.require_backward_grad_sync:
        with unobserved():
            _expect_backward(wrapper)
    return output
