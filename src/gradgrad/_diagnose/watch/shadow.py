"""float64 beneath an unchanged program.

Each storage of a narrower type has a float64 shadow of the same layout, and each kernel runs on
both. The program sees its own dtypes, so casts, custom Functions and TorchScript need no care.
"""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from gradgrad._diagnose.watch.memory import is_out_of_memory
from gradgrad._diagnose.watch.record import KernelRun
from gradgrad._torch.dispatch import has_memory, is_symbolic_zero
from gradgrad._torch.subclasses import plain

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
    wider: ClassVar[dict[torch.dtype, torch.dtype]] = _WIDER

    def __init__(self) -> None:
        self._of: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()

    def read(self, tensor: Tensor) -> Tensor:
        """`tensor` in full precision."""
        tensor, wider = plain(tensor), self.wider.get(tensor.dtype)
        if is_symbolic_zero(tensor):
            return torch.zeros(tensor.shape, dtype=wider or tensor.dtype, device=tensor.device)
        if wider is None:
            return tensor
        if not self.holds(tensor):
            return tensor.to(wider)
        shadow = self._of[tensor.untyped_storage()]
        wide = torch.empty(0, dtype=wider, device=tensor.device)
        wide.set_(shadow, tensor.storage_offset(), tensor.shape, tensor.stride())
        wide = wide.neg() if tensor.is_neg() else wide
        return wide.conj() if tensor.is_conj() else wide

    def is_shadowed(self, tensor: Tensor) -> bool:
        """Whether `tensor` is of a kind that can have a shadow."""
        return tensor.dtype in self.wider and has_memory(tensor)

    def holds(self, tensor: Tensor) -> bool:
        shadow = self._of.get(tensor.untyped_storage()) if self.is_shadowed(tensor) else None
        return shadow is not None and shadow.nbytes() == _shadow_size(tensor)

    def forget(self, tensor: Tensor) -> None:
        self._of.pop(tensor.untyped_storage(), None)

    def write(self, tensor: Tensor, wide: Tensor) -> None:
        """Set `tensor` and its shadow to `wide`."""
        if self.is_shadowed(tensor):
            self.writable(tensor).copy_(wide)
        tensor.copy_(wide)

    def run(
        self,
        kernel: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        inputs: list[Tensor],
        written: list[Tensor],
        statistics: list[Tensor],
        op: KernelRun,
    ) -> Any:
        """`kernel(*args, **kwargs)`, whose results have shadows."""
        if not any(x.dtype in _WIDER for x in inputs) and kwargs.get("dtype") not in _WIDER:
            return kernel(*args, **kwargs)
        copies = {id(x): self.read(x).clone() for x in (*written, *statistics)}
        wide_args, wide_kwargs = (widened(given, copies, self.read) for given in (args, kwargs))
        result = kernel(*args, **kwargs)
        try:
            wide = kernel(*wide_args, **wide_kwargs)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            # The kernel has no float64 form. Its rounding shows later, as noise.
            for tensor in filter(self.is_shadowed, written):
                self.forget(tensor)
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
        if not self.is_shadowed(result):
            return wide.to(result.dtype)
        if result.shape != wide.shape:
            result = wide.to(result.dtype)
        self.keep(result, wide)
        return result

    def keep(self, result: Tensor, wide: Tensor) -> None:
        """Make `wide`, which nothing else holds, the shadow of a kernel's new `result`."""
        layout = wide.stride(), wide.storage_offset(), wide.untyped_storage().nbytes()
        if layout == (result.stride(), result.storage_offset(), _shadow_size(result)):
            self._of[result.untyped_storage()] = wide.untyped_storage()
        else:
            self.writable(result).copy_(wide)

    def writable(self, tensor: Tensor) -> Tensor:
        """The shadow of `tensor`, which is made if there is none."""
        if not self.holds(tensor):
            storage = tensor.untyped_storage()
            whole = torch.empty(0, dtype=tensor.dtype.to_real(), device=tensor.device).set_(storage)
            self._of[storage] = whole.to(torch.float64, copy=True).untyped_storage()
        return self.read(tensor)


def widened(value: Any, copies: dict[int, Tensor], read: Callable[[Tensor], Tensor]) -> Any:
    """A kernel's arguments in float64. `copies` stand in for the tensors that it writes to."""
    if isinstance(value, Tensor):
        return copies[id(value)] if id(value) in copies else read(value)
    if isinstance(value, list | tuple):
        return [widened(item, copies, read) for item in value]
    if isinstance(value, dict):
        return {key: widened(item, copies, read) for key, item in value.items()}
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def directions(tensors: list[Tensor], seed: int) -> Iterator[Tensor]:
    """A random direction for each tensor, of the size of its entries."""
    generator = torch.Generator().manual_seed(seed)
    for x in tensors:
        dtype = torch.promote_types(x.dtype, torch.float64)
        noise = torch.randn(x.shape, generator=generator, dtype=dtype, device="cpu")
        yield noise.to(x.device) * typical_size(x)


def typical_size(x: Tensor) -> float:
    """A typical entry, with a floor for tensors that start at zero."""
    return max(float(x.detach().abs().double().square().mean().sqrt()), 1e-2) if x.numel() else 0.0


def _shadow_size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() * 8 // tensor.dtype.to_real().itemsize
