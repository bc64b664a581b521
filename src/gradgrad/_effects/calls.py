"""Who made a torch call, and what it does to the derivatives that pass through it.

A table of names serves each spelling of an operator alike: function, method and kernel.
"""

from collections.abc import Collection, Sequence
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from gradgrad._ir.location import is_user_file, running_frames
from gradgrad._torch.dispatch import operands

Operand = TypeVar("Operand")


def spellings(names: str) -> list[Any]:
    """Each function and method of PyTorch's that goes by one of these names."""
    owners = (torch, Tensor, F)
    return [getattr(owner, n) for n in names.split() for owner in owners if hasattr(owner, n)]


BACKWARD = frozenset({Tensor.backward, torch.autograd.backward})
DIFFERENTIATES = BACKWARD | {torch.autograd.grad}

_ATTRIBUTES = """shape dtype device ndim layout requires_grad itemsize nbytes names is_cpu is_cuda
is_meta is_mps is_xpu is_xla is_sparse is_sparse_csr is_nested is_quantized is_mkldnn"""
_METHODS = """dim ndimension size numel nelement element_size get_device is_floating_point
is_complex is_signed is_contiguous is_same_size is_inference has_names result_type __len__"""
# These read neither a tensor's data nor its history.
DESCRIBES = frozenset(
    [getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split() if hasattr(Tensor, name)]
    + [*spellings(_METHODS), Tensor.__hash__]
)
_READERS = """item tolist equal allclose is_nonzero nonzero argwhere unique bincount __bool__
__int__ __index__ __float__ __complex__"""
# These need only values, and give nothing that has a history or shares memory.
READS = frozenset(spellings(_READERS))
# No gradient passes through these, though a result may have a history.
SAMPLERS = frozenset(spellings("normal bernoulli multinomial poisson"))

# These hand a tensor's data to Python, and no dispatch mode sees them. Each has words for an error.
READS_DATA = {
    Tensor.tolist: ".tolist()",
    Tensor.numpy: ".numpy()",
    Tensor.__array__: "as a NumPy array",
    Tensor.__repr__: "to show it",
    Tensor.__format__: "to show it",
    Tensor.__reduce_ex__: "to save it",
    Tensor.__deepcopy__: "to copy it",
    Tensor.__dlpack__: "to share it",
    Tensor.data_ptr: ".data_ptr()",
}

# Piecewise constant, so their derivative is zero wherever it exists.
STEPWISE = frozenset(
    {"sign", "sgn", "floor", "ceil", "round", "trunc", "fix", "heaviside", "bernoulli"}
)
# Their results take a shape, a dtype or a device from a tensor, and none of its values.
FORM_ONLY = frozenset(
    {f"{fill}_like" for fill in ("zeros", "ones", "full", "empty", "rand", "randn", "randint")}
    | {f"new_{fill}" for fill in ("zeros", "ones", "full", "empty", "empty_strided")}
)
# These give a tensor's values without its history. Each has that argument's place and keyword.
_DETACHES = {
    "detach": (0, "input"),
    "detach_": (0, "input"),
    "data": (0, "self"),
    "tensor": (0, "data"),
    "new_tensor": (1, "data"),
}
_RELAYS = frozenset({"__torch_function__", "handle_torch_function"})


def name_of(func: Any) -> str:
    """The name as the user types it. An assignment to `x.grad` is called `grad=`."""
    name = getattr(func, "__name__", type(func).__name__)
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "") + "=" * (name == "__set__")
    return name


def is_users_call(through: Collection[str] = ()) -> bool:
    """Whether the user wrote the call that a mode is handling, and not PyTorch or gradgrad.

    Ask from the mode's handler, or from code that it calls in the packages `through`.
    """
    for frame in islice(running_frames(), 1, None):
        if (
            frame.f_code.co_name not in _RELAYS
            and frame.f_globals.get("__package__") not in through
        ):
            return is_user_file(frame.f_code.co_filename)
    return False


def detached_by(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that this call detaches, if it detaches one."""
    if name not in _DETACHES:
        return None
    place, keyword = _DETACHES[name]
    source = args[place] if place < len(args) else kwargs.get(keyword)
    return source if isinstance(source, Tensor) else None


def values_among(name: str, given: Sequence[Operand]) -> Sequence[Operand]:
    """Of a call's tensors, those whose values, and not only whose form, go into its result."""
    if name in FORM_ONLY:
        return []
    if name in ("new", "new_tensor"):
        return given[1:]
    return given[:1] if name == "to" or name.endswith("_as") else given


def values_read(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Tensor]:
    return values_among(name, operands((*args, *kwargs.values())))
