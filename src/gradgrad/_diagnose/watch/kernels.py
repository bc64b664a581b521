"""The watcher below autograd, which sees every kernel of every pass."""

import cmath
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import Node
from torch.utils.weak import WeakIdKeyDictionary

from gradgrad._diagnose.watch.places import Places, in_custom_forward
from gradgrad._diagnose.watch.record import KernelRun, UserCall
from gradgrad._diagnose.watch.shadow import Constants, Shadows
from gradgrad._effects.calls import FORM_ONLY, STEPWISE
from gradgrad._effects.undo import Undo
from gradgrad._effects.walk import Makers
from gradgrad._effects.writes import changed_by
from gradgrad._ir.location import is_user_file, running_frames
from gradgrad._torch import dispatch
from gradgrad._torch.dispatch_modes import PlainDispatchMode
from gradgrad._torch.engine import function_class
from gradgrad._torch.functorch import unwrapped
from gradgrad._torch.interception import without_function_modes
from gradgrad._torch.numbers import as_tensor
from gradgrad._torch.subclasses import for_constructor

# In a custom Function, these show that a value goes to or comes from code that is not watched.
_LEAVING = ("_local_scalar_dense", "empty", "empty_like", "new_empty", "empty_strided")


class KernelWatcher(PlainDispatchMode):
    """Records each kernel as a `KernelRun`. With `shadows`, runs it in float64 too."""

    def __init__(self, places: Places, undo: Undo) -> None:
        super().__init__()
        self.shadows: Shadows | None = None
        self.constants: Constants | None = None
        # Called with each tensor that requires grad, as a kernel reads it.
        self.on_read: Callable[[Tensor], None] | None = None
        # Called with an op's index, and a place in its `untracked` with the tensor there.
        self.on_untracked: Callable[[int, int, Tensor], None] | None = None
        # Called with each leaf that requires grad, before any kernel reads it.
        self.on_weight: Callable[[Tensor], None] | None = None
        # Called with an op and what it is about to read, and to write.
        self.on_operands: Callable[[KernelRun, list[Tensor], list[Tensor]], None] | None = None
        self.notes_non_finite = False

        self.ops: list[KernelRun] = []
        # Tensors from before the evaluation that require grad, each with the first call to read it.
        self.outside: dict[Tensor, UserCall] = {}
        # What came in from NumPy or from Python's numbers. A whole program would bring too much.
        self.imports: list[tuple[KernelRun, Tensor]] = []
        self.keeps_imports = True
        # The call and the order of a kernel that raised.
        self.unfinished: tuple[UserCall, int] | None = None

        # The watcher of calls keeps these up to date.
        self.call: UserCall | None = None
        self.dropping: UserCall | None = None
        self.stopping = False

        self._places, self._undo = places, undo
        self._paused = False
        # A whole program prepares unwatched, and is left alone while an optimizer updates.
        self.asleep = self.suspended = False
        self._writers: WeakKeyDictionary[UntypedStorage, KernelRun] = WeakKeyDictionary()
        self._older: WeakValueDictionary[int, UntypedStorage] = WeakValueDictionary()
        self._made = WeakIdKeyDictionary()
        # For a detached tensor: the writer of the memory that it shares, and the stop.
        self._stops = WeakIdKeyDictionary()
        # For each autograd node: its call, and the order of the kernels that made it.
        self.makers: Makers[tuple[UserCall, int]] = Makers()
        self._older_makers: list[Makers[tuple[UserCall, int]]] = []
        self._exposed: dict[UserCall, list[KernelRun]] = {}

    @contextmanager
    def paused(self, paused: bool = True) -> Iterator[None]:
        """For the watchers' own use of tensors, which `paused=False` has recorded all the same."""
        before, self._paused = self._paused, paused
        try:
            with without_function_modes(), torch.no_grad():
                yield
        finally:
            self._paused = before

    def forget_before(self, number: int) -> None:
        """Let go of the ops before `number`, so that a long program's notes do not grow."""
        count = bisect_left(self.ops, number, key=attrgetter("number"))
        for op in self.ops[:count]:
            if not op.tracked:
                op.parents, op.untracked = [], []
        del self.ops[:count]
        # The first holds any graph that was built before the loop.
        self._older_makers[1:] = self._older_makers[1:][-1:]
        self._older_makers.append(self.makers)
        self.makers = Makers()
        for table in (self.outside, self._exposed):
            table.clear()

    def forget_writer(self, tensor: Tensor) -> None:
        """`tensor` has been written to out of sight, and counts as an input again."""
        if dispatch.has_memory(tensor):
            self._writers.pop(tensor.untyped_storage(), None)

    def show(self, tensor: Tensor, call: UserCall) -> None:
        """Note that Python is given the values of `tensor`, which no kernel shows."""
        op = KernelRun("show", call, parents=[self.writer(tensor)], flat=True)
        self.ops.append(op)
        if self.on_operands:
            self.on_operands(op, [unwrapped(tensor)], [])

    def writer(self, tensor: Tensor) -> KernelRun:
        """The op that gave `tensor` its value."""
        tensor = unwrapped(tensor)
        if not dispatch.has_memory(tensor):
            return self._made.get(tensor) or KernelRun("input", self._places.start)
        storage = tensor.untyped_storage()
        if (op := self._writers.get(storage)) is None:
            self._older[id(storage)] = storage
            op = KernelRun("input", self._places.start, shape=tuple(tensor.shape))
            self._writers[storage] = op
            self._note_non_finite(op, [tensor])
        stop = self._stops.get(tensor)
        return stop[1] if stop is not None and stop[0] is op else op

    def is_stopped(self, tensor: Tensor) -> bool:
        """Whether `tensor` is a constant that shares its memory with a value that is none."""
        stop = self._stops.get(tensor)
        return stop is not None and stop[1] is self.writer(tensor)

    def meet(self, tensor: Tensor, call: UserCall) -> None:
        """Note `tensor` if it is older than this evaluation."""
        if tensor not in self._made:
            self._made[tensor] = None
            if not dispatch.has_memory(tensor) or self._is_older(tensor):
                self._undo.tensor(tensor)
                if tensor.requires_grad:
                    self.outside[tensor] = call

    def adopt(self, tensor: Tensor) -> None:
        """Note that this evaluation made `tensor`, though it may share older memory."""
        self._made.setdefault(tensor, None)

    def stop(self, tensor: Tensor, call: UserCall) -> None:
        """From here on, `tensor` and its views are constants, unlike others that share memory."""
        source = self.writer(tensor)
        op = KernelRun("detach", call, shape=source.shape, parents=[source], stopped=True)
        self.ops.append(op)
        op.nan, op.infinite = source.nan, source.infinite
        tensor = unwrapped(tensor)
        if dispatch.has_memory(tensor):
            self._stops[tensor] = self._writers[tensor.untyped_storage()], op

    def move(self, tensor: Tensor, change: Tensor) -> None:
        assert self.shadows is not None
        self._protect(tensor)
        self.shadows.write(tensor.data, self.shadows.read(tensor.data) + change)

    def maker(self, node: Node) -> tuple[UserCall, int] | None:
        """The call whose derivative `node` computes, and that derivative's order."""
        claims = (makers.of(node) for makers in (self.makers, *self._older_makers))
        if (maker := next(filter(None, claims), None)) is None:
            return None
        call, order = maker
        custom = function_class(node)
        if custom is not None and order == 0 and not call.is_custom:
            # Its forward ran no kernel, so the next call claimed it.
            call = self._places.renamed(call, custom)
        return call, order + 1

    def __torch_dispatch__(
        self,
        kernel: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self._paused or self.asleep or self.suspended or not hasattr(kernel, "is_view"):
            return (
                _viewed(kernel, args, kwargs)
                if getattr(kernel, "is_view", False)
                else kernel(*args, **kwargs)
            )
        with without_function_modes():
            name = dispatch.kernel_name(kernel)
            self.unfinished = self._site(name)
            result = self._watch(kernel, name, args, kwargs, *self.unfinished)
            self.unfinished = None
            return result

    def _watch(
        self,
        kernel: Any,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        call: UserCall,
        order: int,
    ) -> Any:
        self.makers.claim((call, order))
        inputs = dispatch.operands((*args, *kwargs.values()))
        if name == "lift_fresh":
            self._import(inputs[0], call, order)
        is_watched = torch.is_grad_enabled() or (in_custom_forward() and not self.stopping)
        for x in inputs:
            self.meet(x, call)
            if self.on_weight and is_watched and x.requires_grad and x.is_leaf:
                self.on_weight(x)
        # Asking a view for its node is safe only where autograd has just done so.
        if self.on_read and (in_custom_forward() or (torch.is_grad_enabled() and name != "detach")):
            for x in inputs:
                if x.requires_grad:
                    self.on_read(x)
        if dispatch.only_views(kernel):
            return self._view(_viewed(kernel, args, kwargs), name, call, inputs)

        written, statistics = changed_by(kernel, args, kwargs)
        for x in (*written, *statistics):
            self._protect(x)
        read = [] if name in FORM_ONLY else inputs
        op = self._op(name, call, order, read)
        if self.on_operands:
            self.on_operands(op, read, written)
        if self.shadows is None or not read:
            result = kernel(*args, **kwargs)
        else:
            result = self.shadows.run(kernel, args, kwargs, inputs, written, statistics, op)
        outputs = list(dict.fromkeys((*dispatch.operands([result]), *written)))
        self._note_outputs(op, outputs)
        if self.constants is None or not read:
            return result
        if isinstance(result, float):
            return result if call.is_custom or order else self.constants.hold(result)
        if op.stopped or op.dropped_by:
            self._hold(outputs)
        return result

    def _site(self, name: str) -> tuple[UserCall, int]:
        if (node := dispatch.running_node()) is not None:
            return self.maker(node) or (self._places.start, 1)
        return self.call or self._places.call(name), 0

    def _op(self, name: str, call: UserCall, order: int, read: list[Tensor]) -> KernelRun:
        op = KernelRun(
            name, call, order, dropped_by=self.dropping, flat=name.rstrip("_") in STEPWISE
        )
        enabled = torch.is_grad_enabled()
        for x in read:
            op.parents.append(self.writer(x))
            if not x.requires_grad:
                op.untracked.append(op.parents[-1])
        op.opaque = call.is_custom and (
            name in _LEAVING or any(p.opaque and p.call is call for p in op.parents)
        )
        op.tracked = enabled and len(op.untracked) < len(read)
        # PyTorch itself turns gradients off in a custom Function and in a backward pass without
        # `create_graph`. That must not count as the user's `no_grad`.
        unasked = call.is_custom or self.dropping is not None or in_custom_forward()
        op.stopped = self.stopping or not (enabled or unasked)
        if self.on_untracked and op.tracked:
            for position, x in enumerate(x for x in read if not x.requires_grad):
                self.on_untracked(len(self.ops), position, x)
        self.ops.append(op)
        return op

    def _note_outputs(self, op: KernelRun, outputs: list[Tensor]) -> None:
        inexact = [y for y in outputs if y.is_floating_point() or y.is_complex()]
        op.flat |= not inexact
        op.shape = tuple(outputs[0].shape) if outputs and not outputs[0].is_nested else ()
        for y in outputs:
            if dispatch.has_memory(y):
                self._writers[y.untyped_storage()] = op
                self.adopt(y)
            else:
                self._made[y] = op
        self._note_non_finite(op, inexact)

    def _note_non_finite(self, op: KernelRun, tensors: list[Tensor]) -> None:
        if self.notes_non_finite and "empty" not in op.name:
            with self.paused():
                for y in filter(dispatch.has_memory, tensors):
                    # A sum takes no memory, and nearly always settles it.
                    if y.dtype.itemsize > 1 and not cmath.isfinite(y.sum().item()):
                        op.nan |= bool(y.isnan().any())
                        op.infinite |= bool(y.isinf().any())

    def _view(self, result: Any, name: str, call: UserCall, inputs: list[Tensor]) -> Any:
        stop = self._stops.get(inputs[0]) if inputs else None
        for y in dispatch.operands([result]):
            self.adopt(y)
            if stop is not None:
                self._stops[y] = stop
        if name == "detach" and inputs[0].requires_grad and call.func is None:
            # `Variable(x)` shows only here.
            self.writer(inputs[0]).detached_by = call
        if name == "detach" and call.is_custom:
            # `.numpy()` shows here as a detach.
            self._exposed.setdefault(call, []).append(self.writer(inputs[0]))
        return result

    def _import(self, tensor: Tensor, call: UserCall, order: int) -> None:
        op = KernelRun("import", call, order, parents=list(self._exposed.get(call, ())))
        op.dropped_by, op.opaque = self.dropping, call.is_custom
        self.ops.append(op)
        self._note_outputs(op, [tensor])
        # `from_numpy` shares the array's memory, so a write to this tensor has to be undone.
        self._older[id(tensor.untyped_storage())] = tensor.untyped_storage()
        if self.keeps_imports and not op.flat and not call.is_custom:
            self.imports.append((op, tensor))
        if self.constants is not None and op.dropped_by:
            self._hold([tensor])

    def _hold(self, outputs: list[Tensor]) -> None:
        assert self.shadows is not None and self.constants is not None
        for y in outputs:
            # A weight that the loss clips in place has to keep the move that is being tried.
            inexact = y.is_floating_point() or y.is_complex()
            if inexact and dispatch.has_memory(y) and y not in self.outside:
                self.shadows.write(y, self.constants.hold(self.shadows.read(y)))

    def _is_older(self, tensor: Tensor) -> bool:
        storage = tensor.untyped_storage()
        return storage not in self._writers or id(storage) in self._older

    def _protect(self, tensor: Tensor) -> None:
        if dispatch.has_memory(tensor) and self._is_older(tensor):
            self._undo.memory(tensor.untyped_storage())


def _viewed(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a view, in the form that PyTorch expects back from a mode."""
    result = as_tensor(kernel(*args, **kwargs))
    if kernel is not torch.ops.aten.alias.default:
        return result
    callers = (f for f in running_frames() if is_user_file(f.f_code.co_filename))
    return for_constructor(result, next(callers, None))
