"""The watcher above autograd, which sees what the user asked for."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gradgrad._autodiff.boundary import run_operator
from gradgrad._autodiff.examined import EVALUATED, EXPANDED
from gradgrad._diagnose.watch import likeness
from gradgrad._diagnose.watch.kernels import KernelWatcher
from gradgrad._diagnose.watch.places import Places, in_custom_forward
from gradgrad._diagnose.watch.record import (
    BackwardPass,
    Broadcast,
    Export,
    InnerDerivative,
    KernelRun,
    UserCall,
)
from gradgrad._effects.calls import DIFFERENTIATES, detached_by, name_of
from gradgrad._effects.undo import Undo
from gradgrad._ir.location import Location, is_user_file, running_frames
from gradgrad._torch.dispatch import has_memory, running_node
from gradgrad._torch.functorch import transforms_active, unwrapped
from gradgrad._torch.pytree import tensors_in

_NO_DERIVATIVES = ("compile", "scan", "adversarial", "gradient_penalty", "jacobian_penalty")
_EXPORTS = frozenset({"numpy", "array", "tolist"})
# `math.exp(x)` calls the first. Unlike `.item()`, these do not say that a constant is meant.
_NUMBERS = frozenset({Tensor.__float__, Tensor.__complex__})
_REWRAPS = frozenset({"tensor", "as_tensor", "new_tensor"})
_SEEDS = ("gradient", "grad_tensors", "grad_outputs")
_ARITHMETIC = frozenset(
    {"add", "sub", "rsub", "subtract", "mul", "multiply", "div", "truediv", "rdiv", "dist"}
)
# The relative change to an export that shows whether anything comes back from it.
_PERTURBATION = 1e-4
_MARK = 2.0**-30


class CallWatcher(TorchFunctionMode):
    def __init__(self, kernels: KernelWatcher, places: Places, undo: Undo) -> None:
        super().__init__()
        self.perturbed: Location | None = None
        self.on_new_leaf: Callable[[Tensor], None] | None = None
        self.on_pass: Callable[[BackwardPass], None] | None = None

        # For each function that the loss differentiates: its inputs' writers, and its outputs.
        self.functions: list[tuple[list[KernelRun], list[Tensor]]] = []
        # The writers of what each `torch.tensor([a, b])` read, which no kernel shows.
        self.rewrapped: dict[UserCall, list[KernelRun]] = {}
        self.gradients_read = WeakIdKeyDictionary()
        self.derivatives: list[InnerDerivative] = []
        self.exports: list[Export] = []
        self.broadcasts: list[Broadcast] = []

        self._kernels, self._places, self._undo = kernels, places, undo
        # `torch.autograd.functional` turns gradients on for itself, whatever the user asked for.
        self._users_grad_mode = True
        self._summands = WeakIdKeyDictionary()
        self._axis_added = WeakIdKeyDictionary()
        self._is_live = False

    def sleep(self) -> None:
        """For a whole program: let it prepare unwatched, until it begins to build a graph."""
        self._is_live = self._kernels.asleep = True
        self._kernels.on_import = self._note_likeness

    def forget(self) -> None:
        for table in (self.functions, self.derivatives, self.exports, self.broadcasts):
            table.clear()
        self._kernels.imports.clear()

    def operator_returned(self, name: str, result: Any) -> None:
        if name == EVALUATED:
            with self._kernels.paused():
                self._note_function(*map(tensors_in, result))
        elif name not in (EXPANDED, *_NO_DERIVATIVES) and not in_custom_forward():
            last = self.derivatives[-1] if self.derivatives else None
            outputs = last.outputs if last is not None and last.internal else []
            call = self._places.call(f"gg.{name}")
            self._finish(InnerDerivative(call, outputs, [], operator=name), tensors_in(result))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, kernels = kwargs or {}, self._kernels
        name = _name(func)
        inputs = tensors_in((args, kwargs))
        if kernels.asleep:
            with kernels.paused():
                is_idle = not any(x.requires_grad for x in inputs)
            if is_idle or not torch.is_grad_enabled():
                return func(*args, **kwargs)
            kernels.asleep = False
        call = self._places.call(name, func)
        with kernels.paused():
            for x in inputs:
                if torch.nn.parameter.is_lazy(x):
                    if self._is_live:
                        continue
                    raise ValueError("check met a lazy module. Call the model once, then check it.")
                kernels.meet(unwrapped(x), call)
            if kwargs.get("generator") is not None:
                self._undo.generator(kwargs["generator"])
        outer = kernels.call, kernels.dropping, kernels.stopping
        kernels.call = call
        try:
            if in_custom_forward():
                return func(*args, **kwargs)
            if func in DIFFERENTIATES:
                return self._differentiate(call, args, kwargs)
            return self._evaluate(call, args, kwargs, inputs)
        finally:
            kernels.makers.claim((call, 0))
            kernels.call, kernels.dropping, kernels.stopping = outer

    def _differentiate(self, call: UserCall, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outputs, internal = tensors_in(args[0]), _made_by_operator()
        deposits = call.func is not torch.autograd.grad
        inputs = tensors_in(kwargs.get("inputs") if deposits else args[1:2])
        if self.on_pass and outputs and not self._is_nested():
            self._report_pass(call, outputs, inputs, kwargs)
        with self._kernels.paused():
            self._note_function(inputs, outputs)
        derivative = InnerDerivative(call, outputs, inputs, internal=internal)
        derivative.summands = [self._summands.get(y, y) for y in outputs]
        self.derivatives.append(derivative)
        if not kwargs.get("create_graph"):
            meant = internal or not (torch.is_grad_enabled() and self._users_grad_mode)
            self._kernels.stopping, self._kernels.dropping = meant, None if meant else call
        gradients = call.func(*args, **kwargs)
        self.derivatives[:] = [other for other in self.derivatives if other is not derivative]
        self._finish(derivative, list(gradients) if isinstance(gradients, tuple) else [])
        return gradients

    def _is_nested(self) -> bool:
        """Whether this call is part of a backward pass or of a transform."""
        return running_node() is not None or transforms_active()

    def _report_pass(
        self, call: UserCall, roots: list[Tensor], inputs: list[Tensor], kwargs: dict[str, Any]
    ) -> None:
        assert self.on_pass is not None
        given = next((kwargs[key] for key in _SEEDS if kwargs.get(key) is not None), None)
        seeds: list[Any] = (
            [None] * len(roots)
            if given is None
            else [given]
            if isinstance(given, Tensor)
            else list(given)
        )
        is_final = not kwargs.get("create_graph")
        deposits = is_final and call.func is not torch.autograd.grad
        with self._kernels.paused():
            # What PyTorch would refuse is left for it to refuse.
            fits = len(seeds) == len(roots) and all(
                y.requires_grad
                and (
                    y.numel() == 1
                    if seed is None
                    else seed.shape == y.shape or y.numel() == seed.numel() == 1
                )
                for y, seed in zip(roots, seeds, strict=False)
            )
        if fits:
            by_weights = bool(inputs) and all(isinstance(x, torch.nn.Parameter) for x in inputs)
            self.on_pass(
                BackwardPass(call, roots, seeds, deposits, deposits or (is_final and by_weights))
            )
            self._kernels.call = call

    def _note_function(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if inputs:
            self.functions.append((list(map(self._kernels.writer, inputs)), outputs))

    def _export(self, call: UserCall, x: Tensor) -> Tensor:
        """Note that `x` leaves PyTorch, and give what is to leave in its place."""
        export = Export(call, self._kernels.writer(x), is_number=call.func in _NUMBERS)
        self.exports.append(export)
        with self._kernels.paused():
            if self._is_live and has_memory(unwrapped(x)):
                if self._kernels.on_weight and x.requires_grad and x.is_leaf:
                    # A weight that is only exported is read by no kernel, and would go unnoticed.
                    self._kernels.on_weight(x)
                if export.is_number:
                    # Far below rounding in float32, and enough to tell it from a round number.
                    x = x.double() * (1 + _MARK) + _MARK
                export.images = likeness.images(x)
            return (
                x + _PERTURBATION * x.sin().abs().add(0.1) if call.location == self.perturbed else x
            )

    def _note_likeness(self, value: Any, call: UserCall) -> None:
        with self._kernels.paused():
            for export in self.exports:
                if export.images is not None and likeness.is_among(value, export.images):
                    export.readers.add(call)

    def _finish(self, derivative: InnerDerivative, results: list[Any]) -> None:
        derivative.results, derivative.end = results, len(self._kernels.ops)
        self.derivatives.append(derivative)

    def _evaluate(
        self, call: UserCall, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Tensor]
    ) -> Any:
        name, kernels = call.name, self._kernels
        if self._is_live and self.exports:
            for number in filter(lambda value: isinstance(value, float), (*args, *kwargs.values())):
                self._note_likeness(number, call)
        leaves = name in _EXPORTS or (call.func in _NUMBERS and inputs[0].requires_grad)
        if leaves and inputs[0].is_floating_point() and torch.is_grad_enabled():
            args = (self._export(call, inputs[0]), *args[1:])
        elif name == "grad" and inputs:
            self.gradients_read[inputs[0]] = None
        elif name in _REWRAPS and (data := args[-1:]) and isinstance(data[0], list | tuple):
            if tracked := [x for x in tensors_in(data) if x.requires_grad]:
                kernels.dropping, self.rewrapped[call] = call, list(map(kernels.writer, tracked))
        elif name in _ARITHMETIC or name.endswith("_loss"):
            self._note_broadcast(call, inputs)
        becomes_leaf = name == "requires_grad" and not inputs[0].requires_grad

        result = call.func(*args, **kwargs)

        if name == "set_grad_enabled" and not _in_functional():
            self._users_grad_mode = torch.is_grad_enabled()
        if name == "unpack_dual" and not _made_by_operator():
            self._finish(InnerDerivative(call, [result[0]], []), [result[1]])
        if becomes_leaf and inputs[0].requires_grad and self.on_new_leaf:
            self.on_new_leaf(inputs[0])
        if not isinstance(result, Tensor) or not inputs or any(result is x for x in inputs):
            return result
        if name != "grad":
            kernels.adopt(unwrapped(result))
        self._note_axes(call, kwargs, inputs[0], result)
        is_stop = _is_stop(name, args, kwargs, inputs[0], result)
        return self._stopped(call, result) if is_stop else result

    def _stopped(self, call: UserCall, result: Tensor) -> Tensor:
        kernels = self._kernels
        if kernels.constants is None:
            kernels.stop(result, call)
            return result
        # A constant needs memory of its own, since the tensor that it came from goes on moving.
        kernels.stopping = True
        with torch.no_grad():
            constant = result.clone()
        return (
            constant.requires_grad_()
            if call.name in _REWRAPS and result.requires_grad
            else constant
        )

    def _note_axes(self, call: UserCall, kwargs: dict[str, Any], x: Tensor, result: Tensor) -> None:
        if result.is_nested:
            return
        if call.name == "sum" and result.dim() == 0:
            self._summands[result] = x
        if result.shape[1:] == (1,):
            if x.dim() == 1 or kwargs.get("keepdim") or call.name in ("view", "reshape"):
                self._axis_added[result] = call.location
            elif x.shape == result.shape and x in self._axis_added and call.name != "linear":
                self._axis_added[result] = self._axis_added[x]

    def _note_broadcast(self, call: UserCall, inputs: list[Tensor]) -> None:
        if len(inputs) < 2 or any(x.is_nested for x in inputs):
            return
        vector, column = sorted(inputs[:2], key=Tensor.dim)
        if vector.dim() == 1 and column.shape == (len(vector), 1) and len(vector) > 1:
            sources = self._kernels.writer(column), self._kernels.writer(vector)
            added = self._axis_added.get(column)
            self.broadcasts.append(Broadcast(call, len(vector), *sources, added))


def _name(func: Any) -> str:
    name = name_of(func)
    if name.endswith("="):
        return "requires_grad" if name == "requires_grad=" else "set"
    return name if name == "detach_" else name.strip("_")


def _is_stop(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], x: Tensor, result: Tensor
) -> bool:
    """Whether the call asks for a constant that no kernel under `no_grad` has made."""
    plain = unwrapped(result)
    if not (result.is_floating_point() or result.is_complex()) or not has_memory(plain):
        return False
    if name == "detach" and not x.requires_grad and _in_functional():
        # `torch.autograd.functional` detaches its own results, which is not the user's doing.
        return False
    if detached_by(name, args, kwargs) is not None:
        return True
    return (
        not torch.is_grad_enabled()
        and name != "grad"
        and x.requires_grad
        and has_memory(unwrapped(x))
        and plain.untyped_storage() is unwrapped(x).untyped_storage()
    )


def _in_functional() -> bool:
    file = torch.autograd.functional.__file__
    return any(frame.f_code.co_filename == file for frame in running_frames())


def _made_by_operator() -> bool:
    frames = running_frames()
    inner = takewhile(lambda frame: not is_user_file(frame.f_code.co_filename), frames)
    return any(frame.f_code is run_operator.__code__ for frame in inner)
