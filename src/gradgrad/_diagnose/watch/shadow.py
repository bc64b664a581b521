"""float64 beneath an unchanged program.

Each storage of a narrower type has a float64 shadow of the same layout, and each kernel runs on
both. The program sees its own dtypes, so casts, custom Functions and TorchScript need no care.
"""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from gradgrad._torch.dispatch import has_memory, is_symbolic_zero

_WIDER = dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64) | {
    torch.complex64: torch.complex128
}


class Diverged(Exception):
    """An evaluation took another path than the first one did."""


class Constants:
    """The values that the loss treats as constants: noted once, then put back in each evaluation.

    Finite differences of that function are what autograd is meant to give.
    """

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._unread: Iterator[Any] | None = None

    def rewind(self) -> None:
        self._unread = iter(self._values)

    def hold(self, value: Any) -> Any:
        if self._unread is None:
            self._values.append(value.clone() if isinstance(value, Tensor) else value)
            return value
        held = next(self._unread, None)
        if held is None or getattr(held, "shape", None) != getattr(value, "shape", None):
            raise Diverged
        return held


class Shadows:
    def __init__(self) -> None:
        self._of: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()

    def read(self, tensor: Tensor) -> Tensor:
        """`tensor` in full precision."""
        wider = _WIDER.get(tensor.dtype)
        if is_symbolic_zero(tensor):
            return torch.zeros(tensor.shape, dtype=wider or tensor.dtype, device=tensor.device)
        if wider is None:
            return tensor
        shadow = self._of.get(tensor.untyped_storage()) if has_memory(tensor) else None
        if shadow is None or shadow.nbytes() != _shadow_size(tensor):
            return tensor.to(wider)
        wide = torch.empty(0, dtype=wider, device=tensor.device)
        wide.set_(shadow, tensor.storage_offset(), tensor.shape, tensor.stride())
        wide = wide.neg() if tensor.is_neg() else wide
        return wide.conj() if tensor.is_conj() else wide

    def write(self, tensor: Tensor, wide: Tensor) -> None:
        """Set `tensor` and its shadow to `wide`."""
        if _is_shadowed(tensor):
            self._writable(tensor).copy_(wide)
        tensor.copy_(wide)

    def run(
        self,
        kernel: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        written: list[Tensor],
        statistics: list[Tensor],
    ) -> Any:
        """`kernel(*args, **kwargs)`, whose results have shadows."""
        if not any(x.dtype in _WIDER for x in inputs) and kwargs.get("dtype") not in _WIDER:
            return kernel(*args, **kwargs)
        copies = {id(x): self.read(x).clone() for x in (*written, *statistics)}

        def widen(value: Any) -> Any:
            if isinstance(value, Tensor):
                return copies[id(value)] if id(value) in copies else self.read(value)
            if isinstance(value, list | tuple):
                return [widen(item) for item in value]
            return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value

        wide_args, wide_kwargs = widen(args), {key: widen(value) for key, value in kwargs.items()}
        result = kernel(*args, **kwargs)
        try:
            wide = kernel(*wide_args, **wide_kwargs)
        except RuntimeError:
            # The kernel has no float64 form. Its rounding shows later, as noise.
            for tensor in filter(_is_shadowed, written):
                self._of.pop(tensor.untyped_storage(), None)
            return result
        for tensor in written:
            self.write(tensor, copies[id(tensor)])
        return self._paired(result, wide, written)

    def _paired(self, result: Any, wide: Any, written: list[Tensor]) -> Any:
        if isinstance(result, list | tuple):
            pairs = zip(result, wide, strict=True)
            return type(result)([self._paired(one, other, written) for one, other in pairs])
        if not isinstance(result, Tensor) or not isinstance(wide, Tensor):
            return wide
        if any(result is tensor for tensor in written):
            return result
        # Decisions, such as masks and indices, are those of the wide values.
        if not _is_shadowed(result):
            return wide.to(result.dtype)
        if result.shape != wide.shape:
            result = wide.to(result.dtype)
        layout = wide.stride(), wide.storage_offset(), wide.untyped_storage().nbytes()
        if layout == (result.stride(), result.storage_offset(), _shadow_size(result)):
            self._of[result.untyped_storage()] = wide.untyped_storage()
        else:
            self._writable(result).copy_(wide)
        return result

    def _writable(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage not in self._of or self._of[storage].nbytes() != _shadow_size(tensor):
            whole = torch.empty(0, dtype=tensor.dtype.to_real(), device=tensor.device).set_(storage)
            self._of[storage] = whole.double().untyped_storage()
        return self.read(tensor)


def _is_shadowed(tensor: Tensor) -> bool:
    return tensor.dtype in _WIDER and has_memory(tensor)


def _shadow_size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() * 8 // tensor.dtype.to_real().itemsize
