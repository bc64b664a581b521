"""The state of autograd that a trace has to set aside, and that a compiled call has to read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from gradgrad._torch.isolation import without_saved_tensor_hooks
from gradgrad._torch.names import private

AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")


@contextmanager
def _autocast_off() -> Iterator[None]:
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


# Each of these has a slower public form, or goes only when the feature that it serves does.
autocast_is_on = private("torch._C", "_is_any_autocast_enabled", lambda: any(autocast_state()))
without_autocast = private("torch._C", "_DisableAutocast", _autocast_off)
set_grad_enabled = private("torch._C", "_set_grad_enabled", torch.set_grad_enabled)
storage_id = private("torch._C", "_storage_address", lambda x: x.untyped_storage().data_ptr())
graph_is_kept = private("torch._C._autograd", "_get_current_graph_task_keep_graph", lambda: True)
scaled = private("torch", "_foreach_mul", lambda tensors, by: [x * by for x in tensors])
_is_legacy_batched = private("torch._C._functorch", "is_legacy_batchedtensor", lambda x: False)
_DeviceContext = private("torch.utils._device", "DeviceContext", ())
TensorGuards = private("torch._C._dynamo.guards", "TensorGuards", False)
is_view = Tensor._is_view


def version(tensor: Tensor) -> int:
    """A number that each in-place change raises. Tensors made in inference mode keep none."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def lean_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the Python layers that serve `torch.func` and `vjp` methods."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply


def versions(tensors: Sequence[Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [*map(version, tensors)]


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)


def signatures(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    """All of each tensor but its data. The last entry tells whether it is a bare leaf."""
    return [
        (
            *(type(x), x.dtype, x.device, x.requires_grad),
            *((x.shape, x.stride()) if x.layout is torch.strided and not x.is_nested else ()),
            x.is_leaf and not (x._backward_hooks or x.__dict__),
        )
        for x in tensors
    ]


def alike_test(tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """A test of whether others have the signatures of these bare leaves, and are all different."""
    expected, count = signatures(tensors), len(tensors)
    guards = None
    if TensorGuards and tensors and all(x.layout is torch.strided for x in tensors):
        guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def are_alike(others: Sequence[Tensor]) -> bool:
        if len(others) != count or len({*map(id, others)}) < count:
            return False
        if guards is None or not guards.check(*others):
            return signatures(others) == expected
        return not [x for x in others if not x.is_leaf or x._backward_hooks or x.__dict__]

    return are_alike


def is_batched(tensor: Tensor) -> bool:
    """Whether `tensor` is a wrapper of `torch.func`, or of `is_grads_batched=True`."""
    return _is_legacy_batched(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)


@contextmanager
def traceable() -> Iterator[None]:
    """Autograd on this thread, with no use of strides, and no cast kept from another call."""
    cached = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        with (
            without_saved_tensor_hooks(),
            torch.autograd._force_original_view_tracking(True),
            torch.autograd.set_multithreading_enabled(False),
            torch.autograd.set_detect_anomaly(False),
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def autocast_state() -> tuple[Any, ...]:
    return tuple(
        torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in AUTOCAST_DEVICES
    )


def default_device(mode: Any) -> torch.device | None:
    """The device that `mode` makes the default, if that is what it is for."""
    return mode.device if isinstance(mode, _DeviceContext) else None
