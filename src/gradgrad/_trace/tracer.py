"""The dispatch mode that writes down each operator, and turns writes into new values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from gradgrad._ir.graph import Node, Value
from gradgrad._torch.dispatch import is_symbolic_zero, operands
from gradgrad._torch.dispatch_modes import PlainDispatchMode
from gradgrad._torch.interception import dispatch_modes, without_function_modes
from gradgrad._torch.numbers import as_tensor
from gradgrad._torch.schemas import functional, is_composite, outs, schema
from gradgrad._torch.standins import Shapes, StandIn, TracedLayout, without_dispatch_modes
from gradgrad._torch.symbolic import SYMBOLIC
from gradgrad._trace.refusal import Untraceable, reading_data
from gradgrad._trace.rewrites import REWRITES
from gradgrad._trace.tape import Ref, Tape, new_ref
from gradgrad._trace.views import SAME, ViewOp, scattered, shown

aten = torch.ops.aten

# A constant of more elements than this is not worth holding while tracing.
_LARGEST_CONSTANT = 1 << 18


@dataclass(eq=False, slots=True)
class TracedMemory:
    """What a tensor and its views share. `ref` is what it holds now."""

    ref: Ref
    constant: bool = False  # It depends on no input, and its real tensors hold its data.
    source: Tensor | None = None  # The placeholder or captured tensor that it belongs to.


@dataclass(eq=False, slots=True)
class Cell:
    """A tensor, as a chain of views of a memory. `ref` is up to date while that holds `seen`."""

    tracer: "Tracer"
    memory: TracedMemory
    views: tuple[ViewOp, ...]
    ref: Ref
    seen: Ref


def current_tracer() -> "Tracer | None":
    return next((m for m in reversed(dispatch_modes()) if isinstance(m, Tracer)), None)


class Tracer(PlainDispatchMode):
    """While entered, operators compute nothing and are appended to `tape`.

    It may be entered many times. A tensor that it did not make is an input, listed in `captured`.
    One with a `parent` shares the parent's sizes, and hides its operators from it.
    """

    traces = True  # How the rooms beneath this one tell that a trace is running.

    def __init__(self, parent: "Tracer | None" = None) -> None:
        super().__init__()
        self.parent = parent
        self.shapes: Shapes = parent.shapes if parent else Shapes()
        self.tape = Tape(self.shapes)
        self.placeholders: list[Tensor] = []
        self.captured: dict[Value, Tensor] = {}
        self.written: dict[TracedMemory, None] = {}  # Of placeholders and captured tensors.
        self.effects: list[Node] = []  # Checks and random draws.
        self.refusals: list[Untraceable] = parent.refusals if parent else []
        self.remembered: dict[Any, Any] = {}  # What rewrites of operators keep for one another.
        self._cells: dict[int, tuple[Tensor, Cell]] = {}

    def placeholder(
        self,
        shape: Sequence[Any],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[Any] | None = None,
    ) -> Tensor:
        """A new input. Its shape may hold symbolic sizes."""
        with without_function_modes():
            tensor = self._tensor(new_ref(self.shapes.layout(shape, dtype, device, strides)))
        tensor.cell.memory.source = tensor
        self.placeholders.append(tensor)
        return tensor

    def with_history(self, placeholder: Any) -> Tensor:
        """A tensor that takes the place of `placeholder`, but is no leaf and can be written to."""
        with self, torch.enable_grad():
            tensor = _Renamed.apply(placeholder)
        tensor.cell = placeholder.cell
        tensor.cell.memory.source = tensor
        return tensor

    def value_of(self, tensor: Tensor) -> Value:
        """What `tensor` holds at this point of the tape."""
        with without_function_modes():
            return self.read(tensor).value

    def emit(self, op: Any, args: tuple[Any, ...], results: Sequence[Any]) -> list[Tensor]:
        """Append a node whose results, each given as `(shape, dtype, device)`, are known."""
        with without_function_modes():
            refs = [new_ref(self.shapes.layout(*result)) for result in results]
            self.tape.append(op, self.read(args), {}, [ref.value for ref in refs])
            return [self._tensor(ref) for ref in refs]

    def refuse(self, refusal: Untraceable) -> NoReturn:
        """Raise `refusal`, and keep it in case the traced function catches it."""
        self.refusals.append(refusal)
        raise refusal.copy()

    def is_constant(self, tensor: Tensor) -> bool:
        """Whether `tensor` is the same on every call, and really holds its data."""
        if type(tensor) is StandIn:
            return False
        if id(tensor) in self._cells and self._cells[id(tensor)][1].memory.constant:
            return True
        return self.parent is not None and self.parent.is_constant(tensor)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with without_function_modes():
            return self.run(op, args, kwargs or {})

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op in REWRITES and (result := REWRITES[op](self, *args, **kwargs)) is not NotImplemented:
            return result
        about = schema(op)
        if about.returned and about.returned[0] and isinstance(args[0], int | float | complex):
            # A view of a Python number, such as the conjugate of the `1j` that a product saved.
            with without_dispatch_modes():
                number = as_tensor(op(*args, **kwargs)).resolve_conj()
            return self.adopt(number)
        if torch.is_inference_mode_enabled() and is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op.namespace in ("c10d", "_c10d_functional"):
            self.refuse(Untraceable("talks to other processes", "Do that outside the function."))
        constant = not about.random and self._are_constant((*args, *kwargs.values()))
        if constant and (about.reads_data or about.shape_depends_on_data) and not about.written:
            with without_dispatch_modes():
                return self.adopt(op(*args, **kwargs))
        if about.reads_data:
            self.refuse(reading_data("with `if`, `.item()`, `float()` or the like"))
        if about.written:
            return self._write(op, args, kwargs, constant)
        result = self._apply(op, args, kwargs) if op not in SAME else self.read(args[0])
        real = None
        if constant and (about.returned[:1] != (None,) or _is_small(result)):
            with without_dispatch_modes():
                real = op(*args, **kwargs)
        if about.returned and about.returned[0]:
            view = ViewOp(op, self.read(tuple(args[1:])), kwargs)
            return self._views(self.cell(args[0]), view, result, real)
        return self.tensors(result, real)

    def _apply(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        named = {name: self.read(item) for name, item in kwargs.items()}
        refs = self.read(tuple(args))
        try:
            result = self.tape.apply(op, *refs, **named)
        except Exception as error:
            reason = str(error).partition("\n")[0]
            refusal = Untraceable(f"calls {op}, which cannot be traced here ({reason})")
            refusal.__cause__ = error
            self.refuse(refusal)
        if result is None or schema(op).random:
            self.effects.append(self.tape.nodes[-1])
        return result

    def _write(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], constant: bool) -> Any:
        about, pure, dropped = schema(op), functional(op), outs(op)
        if pure is None:
            self.refuse(Untraceable(f"calls {op}, which changes a tensor in an unknown way"))
        given = dict(zip(about.names, args, strict=False)) | kwargs
        if torch.Tag.inplace_view in op.tags:
            return self._change_view(op, pure, args, kwargs, constant)
        targets = [given[name] for name in about.written]
        self.check_writes(targets, list(given.values()))
        if op is aten.bernoulli_.float and not args[1:]:
            args = (*args, 0.5)  # The functional form has no default.
        result = self._apply(pure, args, {k: v for k, v in kwargs.items() if k not in dropped})
        results = list(result) if len(schema(pure).returned) > 1 else [result]
        for target, new in zip(targets, results[-len(targets) :], strict=True):
            pairs = zip(target, new, strict=True) if isinstance(target, list) else [(target, new)]
            for tensor, ref in pairs:
                self.write(tensor, ref, constant)
        if constant:
            with without_dispatch_modes():
                op(*args, **kwargs)
        returned = [
            given[name] if name else self.tensors(results[i])
            for i, name in enumerate(about.returned)
        ]
        return tuple(returned) if len(returned) > 1 else returned[0] if returned else None

    def check_writes(self, targets: list[Any], arguments: list[Any]) -> None:
        """Refuse a write that would tie the user's own tensor to the history of stand-ins."""
        if torch.is_grad_enabled() and any(t.requires_grad for t in operands(arguments)):
            for tensor in operands(targets):
                source = self.cell(tensor).memory.source
                if source is not None and (self.parent or type(source) is not StandIn):
                    self.refuse(
                        Untraceable(
                            "writes a value that requires grad into a tensor that outlives it",
                            "Detach the value, or write it under torch.no_grad().",
                        )
                    )

    def _change_view(
        self, op: Any, pure: Any, args: Sequence[Any], kwargs: dict[str, Any], constant: bool
    ) -> Tensor:
        tensor, cell = args[0], self.cell(args[0])
        resizes = schema(pure).returned == (None,)
        if resizes or cell.memory.source is tensor or not (constant or type(tensor) is StandIn):
            self.refuse(
                Untraceable(
                    f"changes the shape of a tensor in place, with {op.overloadpacket.__name__}",
                    "Use the form without an underscore.",
                )
            )
        cell.ref = self._apply(pure, args, kwargs)
        cell.views += (ViewOp(pure, tuple(args[1:]), kwargs),)
        with without_dispatch_modes():
            if constant:
                op(*args, **kwargs)
            else:
                tensor.data = StandIn(cell.ref.layout)
        return tensor

    def write(self, tensor: Tensor, new: Ref, constant: bool = False) -> None:
        """From here on `tensor` holds `new`, and so do the same places in its base and views."""
        cell, apply = self.cell(tensor), self.tape.apply
        memory, layout = cell.memory, cell.ref.layout
        if len(new.layout.sizes) != len(layout.sizes) or not all(
            a == b for a, b in zip(new.layout.sizes, layout.sizes, strict=True)
        ):
            self.refuse(Untraceable("writes a result into a tensor of another shape"))
        steps = zip(layout.sizes, layout.strides, strict=True)
        if any(type(step) is int and step == 0 and size != 1 for size, step in steps):
            self.refuse(Untraceable("writes into an expanded tensor, whose entries share memory"))
        if new.layout.dtype != layout.dtype:
            if not torch.can_cast(new.layout.dtype, layout.dtype):
                self.refuse(Untraceable("writes a result into a tensor of a narrower kind"))
            new = apply(aten._to_copy.default, new, dtype=layout.dtype)
        cell.ref = new = Ref(new.value, layout)
        bases = [memory.ref]
        for view in cell.views[:-1]:
            bases.append(shown(apply, bases[-1], view))
        for base, view in zip(reversed(bases), reversed(cell.views), strict=False):
            new = scattered(apply, base, view, new)
        cell.seen = memory.ref = Ref(new.value, memory.ref.layout)
        memory.constant = constant and memory.constant
        if memory.source is not None:
            self.written[memory] = None

    def read(self, item: Any) -> Any:
        """`item`, with a `Ref` for each tensor in it."""
        if isinstance(item, Tensor):
            cell = self.cell(item)
            if cell.seen is not cell.memory.ref:
                ref = cell.seen = cell.memory.ref
                for view in cell.views:
                    ref = shown(self.tape.apply, ref, view)
                cell.ref = Ref(ref.value, cell.ref.layout)
            return cell.ref
        kind = type(item)
        return kind(map(self.read, item)) if kind is list or kind is tuple else item

    def cell(self, tensor: Tensor) -> Cell:
        if type(tensor) is StandIn and tensor.cell.tracer is self:
            return tensor.cell
        if id(tensor) not in self._cells and is_symbolic_zero(tensor):
            zeros = self.tape.apply(
                aten.zeros.default, [*tensor.shape], dtype=tensor.dtype, device=tensor.device
            )
            self._cells[id(tensor)] = tensor, Cell(self, TracedMemory(zeros), (), zeros, zeros)
        if id(tensor) not in self._cells:
            ref = new_ref(self._layout_of(tensor))
            self.captured[ref.value] = tensor
            self._cells[id(tensor)] = (
                tensor,
                Cell(self, TracedMemory(ref, source=tensor), (), ref, ref),
            )
        return self._cells[id(tensor)][1]

    def _layout_of(self, tensor: Tensor) -> TracedLayout:
        if type(tensor) is StandIn and not self._descends_from(tensor.cell.tracer):
            self.refuse(Untraceable("keeps a tensor from a scan's step, or from another trace"))
        if type(tensor) is not StandIn and not is_ordinary(tensor):
            self.refuse(
                Untraceable(
                    f"uses a {type(tensor).__name__} that is not a plain dense tensor",
                    "Compile the part that works on plain tensors.",
                )
            )
        return self.shapes.layout(tensor.shape, tensor.dtype, tensor.device, tensor.stride())

    def _descends_from(self, other: "Tracer") -> bool:
        return other is self or (self.parent is not None and self.parent._descends_from(other))

    def adopt(self, result: Any) -> Any:
        """Make each real tensor in `result` a constant of the graph."""
        for tensor in operands([result]):
            ref = new_ref(self._layout_of(tensor))
            with without_dispatch_modes():
                self.tape.constants[ref.value] = tensor.detach().clone()
            self._tensor(ref, tensor)
        return result

    def _are_constant(self, items: Sequence[Any]) -> bool:
        for item in items:
            if isinstance(item, Tensor):
                # A constant that was expanded to a symbolic size has no data of its own.
                if not self.cell(item).memory.constant or type(item) is StandIn:
                    return False
            elif isinstance(item, SYMBOLIC) or (
                isinstance(item, list | tuple) and not self._are_constant(item)
            ):
                return False
        return True

    def tensors(self, result: Any, real: Any = None) -> Any:
        """`result`, with a new tensor for each `Ref` in it."""
        if type(result) is Ref:
            return self._tensor(result, real)
        if isinstance(result, list | tuple):
            return type(result)(map(self.tensors, result, real or [None] * len(result)))
        return result

    def _views(self, base: Cell, view: ViewOp, result: Any, real: Any) -> Any:
        if type(result) is Ref:
            return self._tensor(result, real, base.memory, (*base.views, view))
        return [
            self._views(base, view._replace(part=index), ref, real[index] if real else None)
            for index, ref in enumerate(result)
        ]

    def _tensor(
        self,
        ref: Ref,
        real: Any = None,
        memory: TracedMemory | None = None,
        views: tuple[ViewOp, ...] = (),
    ) -> Any:
        memory = memory or TracedMemory(ref, constant=real is not None)
        cell = Cell(self, memory, views, ref, memory.ref)
        if real is not None:
            self._cells[id(real)] = real, cell
            return real
        tensor = StandIn(ref.layout)
        tensor.cell = cell
        return tensor


class _Renamed(torch.autograd.Function):
    """Unlike `clone`, it keeps all strides."""

    @staticmethod
    def forward(ctx: Any, placeholder: Any) -> Tensor:
        return StandIn(placeholder.cell.ref.layout)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def is_ordinary(tensor: Tensor) -> bool:
    """Whether `tensor` is dense, and of no class that changes what operators do."""
    kind = type(tensor)
    plain = kind in (Tensor, nn.Parameter) or (
        kind.__torch_function__ is nn.Parameter.__torch_function__
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    )
    return (
        plain and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    )


def _is_small(result: Any) -> bool:
    if type(result) is not Ref:
        return not isinstance(result, list | tuple) or all(map(_is_small, result))
    return torch.Size(result.layout.sizes).numel() <= _LARGEST_CONSTANT
