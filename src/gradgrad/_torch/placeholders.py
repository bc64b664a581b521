"""Tensors with no data yet: making one, catching it in C++, and turning it into a real one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import _disable_current_modes

from gradgrad._torch.collector import without_collection
from gradgrad._torch.isolation import isolated
from gradgrad._torch.names import Private, private
from gradgrad._torch.tracing import is_batched, without_autocast

_C = Private("torch._C")
_autograd = Private("torch._C._autograd")

# No feature of PyTorch uses this key, and it comes before autograd. `__torch_dispatch__` comes
# after: by then autograd would have taken the placeholder for a leaf, and lost its history.
_KEY = "TESTING_ONLY_GenericWrapper"
_NEEDED = """DisableTorchFunctionSubclass _EnableTorchFunction _dispatch_get_all_op_names
_dispatch_library _is_fwd_grad_enabled _is_torch_function_mode_enabled _is_tracing DispatchKeySet
_parse_dispatch_key _pop_torch_function_stack _push_on_torch_function_stack _storage_Use_Count
_swap_tensor_impl _disabled_torch_function_impl TensorBase _is_torch_function_enabled"""
_libraries: list[Any] = []  # A library takes its kernels with it when it is freed.

without_subclasses = _C.DisableTorchFunctionSubclass
subclasses_are_on = _C._is_torch_function_enabled
DEFAULT_HANDLER = vars(Tensor)["__torch_function__"].__func__
NO_HANDLER = _C._disabled_torch_function_impl
PLAIN = frozenset({Tensor, torch.nn.Parameter})

_add_suffixes = private("torch._tensor_str", "_add_suffixes")
make_shell = Tensor._make_wrapper_subclass


def shell_arguments(
    catch: Callable[..., Any],
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    requires_grad: bool,
) -> tuple[Any, ...]:
    """`make_shell(cls, *arguments)` is a tensor with no data. Keywords would take longer.

    An ATen operator that is given such a tensor becomes `catch(op, args, kwargs)`.
    """
    described = tuple(shape), tuple(strides), None, None, dtype, torch.strided, device
    return *described, False, requires_grad, None, False, False, _keys(catch)


@cache
@without_collection()
def _keys(catch: Callable[..., Any]) -> Any:
    def kernel(name: str, /, *args: Any, **kwargs: Any) -> Any:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        return catch(getattr(getattr(torch.ops.aten, packet), overload or "default"), args, kwargs)

    key, others = _C._parse_dispatch_key(_KEY), torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY)
    aten = _C._dispatch_library("FRAGMENT", "aten", "")
    for name in _C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            aten.impl(name, key, partial(kernel, name), False)
    _libraries.extend((others, aten))
    return _C.DispatchKeySet(key)


def swap(a: Tensor, b: Tensor) -> None:
    """Each Python object becomes the other's tensor, and keeps its own class and attributes."""
    _C._swap_tensor_impl(a, b)


def with_suffix(shown: str, suffix: str) -> str:
    """The text of a tensor with one more remark, which goes where PyTorch would put it."""
    return _add_suffixes(shown[:-1], [suffix] * bool(suffix), len("tensor("), False)


def plain(tensor: Tensor) -> Tensor:
    """`tensor`, or an alias of it that has none of a subclass's methods."""
    if type(tensor) in PLAIN or has_own_dispatch(type(tensor)):
        return tensor
    with torch.enable_grad():
        return _C.TensorBase.as_subclass(tensor, Tensor)


def is_dense(tensor: Tensor) -> bool:
    """Whether `tensor` is an array in memory. One left over from `torch.func` is not."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    lazy = type(tensor) not in PLAIN and is_lazy(tensor)
    return not (tensor.is_meta or is_batched(tensor) or lazy)


def has_own_dispatch(kind: type[Tensor]) -> bool:
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__


def watcher() -> Callable[[], bool]:
    """A quick test of whether something other than autograd has to see each operator now."""
    modes, transforms = _C._len_torch_dispatch_stack, _C._are_functorch_transforms_active
    hooks, tracing = _autograd._top_saved_tensors_default_hooks, _C._is_tracing
    # Tangents are off in the `forward` of a custom Function, and in inference mode.
    inference, tangents = torch.is_inference_mode_enabled, _C._is_fwd_grad_enabled

    def is_watched() -> bool:
        return bool(
            modes()
            or transforms()
            or forward_ad._current_level >= 0
            or hooks(True)
            or tracing()
            or inference()
            or not tangents()
        )

    return is_watched


@contextmanager
def clean_slate() -> Iterator[None]:
    """Plain PyTorch with gradients on, whatever modes and transforms the caller is inside."""
    with ExitStack() as stack:
        while _C._len_torch_function_stack():
            stack.callback(_C._push_on_torch_function_stack, _C._pop_torch_function_stack())
        for context in (_C._EnableTorchFunction, _disable_current_modes, isolated):
            stack.enter_context(context())
        # Leaving inference mode also turns gradients on.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(without_autocast())
        yield


def pop_function_mode() -> Any:
    return _C._pop_torch_function_stack()


def push_function_mode(mode: Any) -> None:
    _C._push_on_torch_function_stack(mode)


def check_support() -> None:
    """Raise if this PyTorch lacks a name that placeholders stand on."""
    for name in _NEEDED.split():
        getattr(torch._C, name)
    getattr(torch._C._autograd, "_top_saved_tensors_default_hooks")  # noqa: B009
