"""Tensors that hold no data, and the shapes that operators give when applied to them."""

import logging
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from gradgrad._torch.samples import NoSample, SampledLayout, can_be_sampled, monomial, sampled
from gradgrad._torch.symbolic import SYMBOLIC, Sizes, expression, traced_value
from gradgrad._torch.tracing import without_autocast
from gradgrad.errors import DerivativeError

without_dispatch_modes = torch._C._DisableTorchDispatch
_refuse_data_pointer = torch._C._set_throw_on_mutable_data_ptr

_LENIENT = {torch.Tag.pointwise, torch.Tag.nondeterministic_seeded}


class TracedLayout:
    """All that an operator's result can depend on, short of data. Equal layouts are one object."""

    __slots__ = ("device", "dtype", "fake", "order", "sample", "shape", "sizes", "strides")

    def __init__(
        self, sizes: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype, device: torch.device
    ) -> None:
        self.sizes, self.strides, self.dtype, self.device = sizes, strides, dtype, device
        self.shape = tuple(map(expression, sizes))
        self.order = _order(sizes, strides)
        self.fake: Tensor | None = None
        self.sample: SampledLayout | None = None


def _order(sizes: Sequence[Any], strides: Sequence[Any]) -> tuple[int, ...] | None:
    steps = [traced_value(stride) for stride in strides]
    free = [axis for axis, size in enumerate(sizes) if traced_value(size) > 1 and steps[axis]]
    ranked = iter(sorted(free, key=lambda axis: -steps[axis]))
    order = tuple(next(ranked) if axis in free else axis for axis in range(len(sizes)))
    return None if order == tuple(range(len(sizes))) else order


class StandIn(Tensor):
    """What the traced function gets in place of a tensor."""

    cell: Any
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, layout: TracedLayout) -> "StandIn":
        tensor = Tensor._make_wrapper_subclass(
            cls, layout.sizes, layout.strides, 0, dtype=layout.dtype, device=layout.device
        )
        # A C extension that asked for the data would otherwise get a null pointer.
        _refuse_data_pointer(tensor)
        return tensor

    def __init__(self, layout: TracedLayout) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a traced tensor of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise DerivativeError(
            "this tensor was made while a function was being traced, and holds no data. "
            "Return it from the function instead of storing it."
        )


def _check_dtypes(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Fake kernels take mixes of dtypes that real ones refuse. So try a real one, on zeros."""

    def zeros(layout: TracedLayout) -> Tensor:
        shape = [n if type(n) is int else min(traced_value(n), 2) for n in layout.sizes]
        return torch.zeros((), dtype=layout.dtype, device=layout.device).expand(shape)

    layouts = [item for item in tree_leaves((args, kwargs)) if isinstance(item, TracedLayout)]
    if len({layout.dtype for layout in layouts}) < 2 or any(
        t.device.type != "cpu" for t in layouts
    ):
        return
    with without_dispatch_modes():
        args, kwargs = tree_map_only(TracedLayout, zeros, (args, kwargs))
        args, kwargs = tree_map_only(
            torch.SymInt, lambda n: min(traced_value(n), 2), (args, kwargs)
        )
        try:
            op(*args, **kwargs)
        except (RuntimeError, IndexError, ValueError) as error:
            if re.search(r"dtype|scalar ?type|Input type", str(error)):
                raise


@contextmanager
def _unlogged() -> Iterator[None]:
    """A fake kernel logs a traceback as it raises. The real kernel's error is the one to show."""
    log, thread = logging.getLogger(FakeTensorMode.__module__), threading.get_ident()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        log.removeFilter(is_from_elsewhere)


def _has_a_mask_for_index(op: Any, args: Any) -> bool:
    is_indexing = op.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put)
    return is_indexing and any(x and x.dtype in (torch.bool, torch.uint8) for x in args[1])


class Shapes:
    """Works out the layouts of results, once for each operator and layouts of its arguments."""

    def __init__(self) -> None:
        self.sizes = Sizes()
        self.known: dict[Any, Any] = {}
        self._layouts: dict[Any, TracedLayout] = {}
        self._sampled: dict[tuple[SampledLayout, torch.device], TracedLayout] = {}

    @cached_property
    def _mode(self) -> FakeTensorMode:
        mode = FakeTensorMode(shape_env=self.sizes.env, allow_fallback_kernels=False)
        mode.cache_enabled = False
        return mode

    def layout(
        self,
        sizes: Sequence[Any],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[Any] | None = None,
    ) -> TracedLayout:
        sizes = [self.sizes.settled(size) for size in sizes]
        if strides is None:
            strides, step = [], 1
            for size in reversed(sizes):
                strides.insert(0, step)
                step = step * (max(size, 1) if type(size) is int else size)
        strides = [self.sizes.settled(stride) for stride in strides]
        key = *map(expression, sizes), *map(expression, strides), dtype, device
        if key not in self._layouts:
            self._layouts[key] = TracedLayout(sizes, strides, dtype, device)
        return self._layouts[key]

    def infer(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """`op(*args, **kwargs)`, with layouts in place of tensors in arguments and result."""
        if can_be_sampled(op):
            with suppress(NoSample):
                return self.by_samples(op, args, kwargs)
        return self.by_fakes(op, args, kwargs)

    def by_samples(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        devices = {kwargs["device"]} - {None} if "device" in kwargs else set()
        named = {name: self._as_sample(item, devices) for name, item in kwargs.items()}
        given = self._as_sample(args, devices)
        # A mask as an index gives a size that depends on data.
        if len(devices) != 1 or named.get("pin_memory") or _has_a_mask_for_index(op, args):
            raise NoSample
        if "device" in named:
            named["device"] = "cpu"
        with without_dispatch_modes(), without_autocast():
            return self._as_layout(sampled(op, given, named), *devices)

    def _as_sample(self, item: Any, devices: set[torch.device]) -> Any:
        kind = type(item)
        if kind is TracedLayout:
            devices.add(item.device)
            if item.sample is None:
                sizes, strides = (self._as_sample(x, devices) for x in (item.sizes, item.strides))
                item.sample = SampledLayout(tuple(sizes), tuple(strides), item.dtype)
            return item.sample
        if kind is list or kind is tuple:
            return kind([self._as_sample(part, devices) for part in item])
        if kind not in SYMBOLIC:
            return item
        if kind is not torch.SymInt:
            raise NoSample
        if (size := item.node.expr).is_Integer:
            return int(size)
        if not all(symbol in self.sizes.symbols for symbol in monomial(size).symbols):
            raise NoSample
        return monomial(size)

    def _as_layout(self, item: Any, device: torch.device) -> Any:
        if type(item) is not SampledLayout:
            return type(item)(self._as_layout(part, device) for part in item)
        if (key := (item, device)) not in self._sampled:
            sizes, strides = (
                [n if type(n) is int else self.sizes.product(*n) for n in numbers]
                for numbers in item[:2]
            )
            self._sampled[key] = self.layout(sizes, item.dtype, device, strides)
        return self._sampled[key]

    def by_fakes(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with _disable_current_modes(), enable_python_dispatcher(), self._mode, _unlogged():
            named = {name: self._faked(item) for name, item in kwargs.items()}
            layouts = self._described(op(*self._faked(args), **named))
        if op.namespace == "aten" and _LENIENT.isdisjoint(op.tags):
            _check_dtypes(op, args, kwargs)
        return layouts

    def _faked(self, item: Any) -> Any:
        if isinstance(item, TracedLayout):
            if item.fake is None:
                item.fake = torch.empty_strided(
                    item.sizes, item.strides, dtype=item.dtype, device=item.device
                )
            # Some operators note on a fake tensor what they found in it.
            item.fake.nonzero_memo = item.fake.unique_memo = None  # type: ignore[attr-defined]
            return item.fake
        return [self._faked(part) for part in item] if isinstance(item, list | tuple) else item

    def _described(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            if item.layout is not torch.strided:
                raise NotImplementedError("only dense tensors can be traced")
            return self.layout(item.shape, item.dtype, item.device, item.stride())
        return type(item)(map(self._described, item)) if type(item) in (list, tuple) else item
