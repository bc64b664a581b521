"""The watcher above autograd, which sees what the user asked for."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gradgrad._autodiff.registry import is_mended
from gradgrad._diagnose.watch.functions import Functions
from gradgrad._diagnose.watch.kernels import KernelWatcher
from gradgrad._diagnose.watch.places import Places, in_custom_forward
from gradgrad._diagnose.watch.record import (
    Broadcast,
    Export,
    InnerDerivative,
    KernelRun,
    UserCall,
    WatchedPass,
)
from gradgrad._diagnose.watch.taken import Derivatives, made_by_operator
from gradgrad._effects.calls import DIFFERENTIATES, READS_DATA, detached_by, is_users_call, name_of
from gradgrad._effects.undo import Undo
from gradgrad._ir.location import Location, running_frames
from gradgrad._torch.dispatch import has_memory, running_node
from gradgrad._torch.functorch import transforms_active, unwrapped
from gradgrad._torch.pytree import tensors_in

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

AroundPass = Callable[[WatchedPass, InnerDerivative], AbstractContextManager[Any]]


class CallWatcher(TorchFunctionMode):
    def __init__(self, kernels: KernelWatcher, places: Places, undo: Undo) -> None:
        super().__init__()
        self.perturbed: Location | None = None
        self.on_new_leaf: Callable[[Tensor], None] | None = None
        # Gives the block in which each backward pass is made.
        self.around_pass: AroundPass | None = None
        # Called before each call, with its tensors.
        self.on_call: Callable[[UserCall, list[Tensor]], None] | None = None

        self.derivatives = Derivatives(kernels, places)
        self.functions = Functions(kernels, places, self.derivatives)
        # The writers of what each `torch.tensor([a, b])` read, which no kernel shows.
        self.rewrapped: dict[UserCall, list[KernelRun]] = {}
        self.gradients_read = WeakIdKeyDictionary()
        # For each stack at which the user last read a `.grad` of None: the call and the tensor.
        self.missing_gradients: dict[Any, tuple[UserCall, Tensor]] = {}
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
        self._is_live = self._kernels.asleep = self.derivatives.lets_go = True

    def forget(self) -> None:
        self.derivatives.forget()
        for table in (self.rewrapped, self.missing_gradients, self.exports, self.broadcasts):
            table.clear()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, kernels = kwargs or {}, self._kernels
        if kernels.suspended:
            return func(*args, **kwargs)
        name = _name(func)
        inputs = tensors_in((args, kwargs))
        if kernels.asleep:
            with kernels.paused():
                is_idle = not any(x.requires_grad for x in inputs)
            if func not in DIFFERENTIATES and (is_idle or not torch.is_grad_enabled()):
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
            if (
                func in READS_DATA
                and func is not Tensor.data_ptr
                and has_memory(unwrapped(args[0]))
            ):
                kernels.show(args[0], call)
            if self.on_call:
                self.on_call(call, inputs)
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
        kernels, outputs = self._kernels, tensors_in(args[0])
        deposits = call.func is not torch.autograd.grad
        inputs = tensors_in(kwargs.get("inputs") if deposits else args[1:2])
        derivative = InnerDerivative(call, outputs, inputs, internal=made_by_operator())
        derivative.summands = [self._summands.get(y, y) for y in outputs]
        derivative.seeds = _seeds(kwargs, len(outputs))
        call.spelling = _functional_caller() or call.name
        with kernels.paused():
            backward = self._as_pass(derivative, kwargs)
            call.by, derivative.of, _ = self.derivatives.evaluation(inputs, outputs)
        around = self.around_pass
        with around(backward, derivative) if around and backward else nullcontext():
            kernels.call = call
            self.derivatives.taken.append(derivative)
            if not kwargs.get("create_graph"):
                is_wanted = torch.is_grad_enabled() and self._users_grad_mode
                meant = derivative.internal or not is_wanted
                kernels.stopping, kernels.dropping = meant, None if meant else call
            gradients = call.func(*args, **kwargs)
            results = list(gradients) if isinstance(gradients, tuple) else []
            with kernels.paused():
                self.derivatives.finish(derivative, results)
            if backward:
                backward.results = results
        return gradients

    def _as_pass(self, derivative: InnerDerivative, kwargs: dict[str, Any]) -> WatchedPass | None:
        """None for a part of a backward pass or of a transform, and for what PyTorch refuses."""
        call, roots, seeds = derivative.call, derivative.outputs, derivative.seeds
        if running_node() is not None or transforms_active() or not 0 < len(roots) == len(seeds):
            return None
        if not all(map(_fits, roots, seeds)):
            return None
        inputs, is_final = derivative.inputs, not kwargs.get("create_graph")
        deposits = is_final and call.func is not torch.autograd.grad
        by_weights = bool(inputs) and all(isinstance(x, torch.nn.Parameter) for x in inputs)
        trains = deposits or (is_final and by_weights)
        keeps_graph = kwargs.get("retain_graph") or not is_final
        return WatchedPass(
            call, roots, seeds, deposits, trains, inputs, bool(keeps_graph), derivative.internal
        )

    def _export(self, call: UserCall, x: Tensor) -> Tensor:
        """Note that `x` leaves PyTorch, and give what is to leave in its place."""
        kernels = self._kernels
        self.exports.append(Export(call, kernels.writer(x), is_number=call.func in _NUMBERS))
        with kernels.paused():
            is_moved = call.location == self.perturbed
            return x + _PERTURBATION * x.sin().abs().add(0.1) if is_moved else x

    def _evaluate(
        self, call: UserCall, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Tensor]
    ) -> Any:
        name, kernels = call.name, self._kernels
        if self.exports:
            call.reads_number = any(map(_is_number, (*args, *kwargs.values())))
        leaves = name in _EXPORTS or (call.func in _NUMBERS and inputs[0].requires_grad)
        if leaves and inputs[0].is_floating_point() and torch.is_grad_enabled():
            args = (self._export(call, inputs[0]), *args[1:])
        elif name == "grad" and inputs:
            self.gradients_read[inputs[0]] = None
        elif name in _REWRAPS and (data := args[-1:]) and isinstance(data[0], list | tuple):
            if tracked := [x for x in tensors_in(data) if x.requires_grad]:
                kernels.dropping, self.rewrapped[call] = call, list(map(kernels.writer, tracked))
        elif name in _ARITHMETIC or name.endswith("_loss"):
            self._note_broadcast(call, inputs, kwargs)
        elif name == "make_dual":
            self.derivatives.open_forward_pass(inputs[0])
        if self.functions.samples is not None and self._is_in_doubt(call, inputs):
            self.functions.sample(call, args, kwargs, has_twins=False)
        becomes_leaf = name == "requires_grad" and not inputs[0].requires_grad

        result = call.func(*args, **kwargs)

        if name == "set_grad_enabled" and not _functional_caller():
            self._users_grad_mode = torch.is_grad_enabled()
        if name == "unpack_dual":
            self.derivatives.close_forward_pass(*result)
        if name == "grad" and result is None and inputs and is_users_call([__package__]):
            self.missing_gradients[call.stack] = call, inputs[0]
        if becomes_leaf and inputs[0].requires_grad and self.on_new_leaf:
            self.on_new_leaf(inputs[0])
        if not isinstance(result, Tensor) or not inputs or any(result is x for x in inputs):
            return result
        if name != "grad":
            kernels.adopt(unwrapped(result))
        self._note_axes(call, kwargs, inputs[0], result)
        is_stop = _is_stop(name, args, kwargs, inputs[0], result)
        return self._stopped(call, result) if is_stop else result

    def _is_in_doubt(self, call: UserCall, inputs: list[Tensor]) -> bool:
        """Whether PyTorch is known to have faults in it that the weights' gradient may not show."""
        if not is_mended(call.func) or running_node() is not None:
            return False
        has_weight = any(self._kernels.writer(x).from_weights for x in inputs)
        return call.in_forward_mode or (not has_weight and any(x.requires_grad for x in inputs))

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

    def _note_broadcast(self, call: UserCall, inputs: list[Tensor], kwargs: dict[str, Any]) -> None:
        if len(inputs) < 2 or any(x.is_nested for x in inputs):
            return
        vector, column = sorted(inputs[:2], key=Tensor.dim)
        if vector.dim() == 1 and column.shape == (len(vector), 1) and len(vector) > 1:
            sources = self._kernels.writer(column), self._kernels.writer(vector)
            with self._kernels.paused():
                # `0 * logits` keeps a graph alive, and is a constant all the same.
                is_uniform = any(
                    is_one_value(x) and (not x.requires_grad or (op.name == "mul" and not x.any()))
                    for x, op in zip((column, vector), sources, strict=True)
                )
            added, reduction = self._axis_added.get(column), kwargs.get("reduction", "mean")
            self.broadcasts.append(
                Broadcast(call, len(vector), *sources, added, is_uniform, reduction)
            )


def is_one_value(tensor: Tensor) -> bool:
    """Whether all the entries of `tensor` are equal."""
    if unwrapped(tensor) is not tensor or not has_memory(tensor):
        return False
    return bool((tensor == tensor.flatten()[:1]).all())


def _name(func: Any) -> str:
    name = name_of(func)
    if name == "requires_grad=":
        return "requires_grad"
    return name if name == "detach_" else name.strip("_")


def _is_number(value: Any) -> bool:
    """Whether it is a float or an array, be it Python's or NumPy's."""
    return not isinstance(value, Tensor | Integral) and hasattr(type(value), "__float__")


def _seeds(kwargs: dict[str, Any], count: int) -> list[Tensor | None]:
    given = next((kwargs[key] for key in _SEEDS if kwargs.get(key) is not None), [None] * count)
    return [given] if isinstance(given, Tensor) else list(given)


def _fits(root: Tensor, seed: Any) -> bool:
    if not root.requires_grad or seed is None:
        return root.requires_grad and root.numel() == 1
    return isinstance(seed, Tensor) and (
        seed.shape == root.shape or root.numel() == seed.numel() == 1
    )


def _is_stop(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], x: Tensor, result: Tensor
) -> bool:
    """Whether the call asks for a constant that no kernel under `no_grad` has made."""
    plain = unwrapped(result)
    if not (result.is_floating_point() or result.is_complex()) or not has_memory(plain):
        return False
    if name == "detach" and not x.requires_grad and _functional_caller():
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


def _functional_caller() -> str:
    """The outermost function of `torch.autograd.functional` that is running, if any is."""
    file = torch.autograd.functional.__file__
    names = [f.f_code.co_name for f in running_frames() if f.f_code.co_filename == file]
    return names[-1] if names else ""
