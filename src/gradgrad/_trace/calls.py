"""The function mode that sees what never reaches the dispatcher: data access and autograd calls."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradgrad._torch.pytree import tree_leaves
from gradgrad._torch.standins import StandIn, without_dispatch_modes
from gradgrad._torch.tracing import has_hooks
from gradgrad._trace.recorder import Recorder, current_recorder
from gradgrad._trace.refusal import Untraceable, reading_data

_READ_DATA = {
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
_OUTSIDE = "Do that outside the function, which should return the loss."
_REFUSED = {
    Tensor.backward: "calls backward()",
    torch.autograd.backward: "calls backward()",
    Tensor.retain_grad: "calls retain_grad()",
    Tensor.grad.__get__: "reads .grad",  # type: ignore[union-attr]
    Tensor.grad.__set__: "sets .grad",  # type: ignore[union-attr]
    Tensor.data.__set__: "assigns to .data",  # type: ignore[attr-defined]
    Tensor.register_post_accumulate_grad_hook: "registers a hook",
}
_SET_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]


def history(tensors: Iterable[Tensor]) -> Iterator[Any]:
    """Each autograd node that comes before the nodes that made `tensors`."""
    pending, seen = [t.grad_fn for t in tensors if t.grad_fn is not None], set()
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in seen:
                seen.add(node)
                pending.append(node)
                yield node


def entangled(targets: list[Tensor], tensors: Iterable[Tensor]) -> bool:
    """Whether a derivative by `targets` would meet a hook, or history that `tensors` came with."""
    if any(map(has_hooks, targets)):
        return True
    nodes = {t.grad_fn for t in targets if t.grad_fn is not None}
    leaves = set(map(id, targets))
    return any(
        node in nodes or id(getattr(node, "variable", None)) in leaves for node in history(tensors)
    )


def entanglement() -> Untraceable:
    return Untraceable(
        "differentiates by a tensor that has hooks, or through history made before the call",
        "Compute inside the function all that depends on that tensor.",
    )


class CallMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self.targets: dict[int, Tensor] = {}  # What the function differentiates by.
        self.flags: dict[int, tuple[Tensor, bool]] = {}  # `requires_grad`, before it was set.
        self.hooked = self.differentiated = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs, recorder = kwargs or {}, self._recorder
        if func in _READ_DATA:
            if not (current_recorder() or recorder).is_constant(args[0]):
                recorder.refuse(reading_data(_READ_DATA[func]))
            with without_dispatch_modes():
                return func(*args, **kwargs)
        if func in _REFUSED:
            recorder.refuse(Untraceable(_REFUSED[func], _OUTSIDE))
        self.hooked |= func is Tensor.register_hook
        self.differentiated |= func is torch.autograd.grad
        if current_recorder() is not recorder:  # The step of a scan has a recorder of its own.
            return func(*args, **kwargs)
        if func is torch.autograd.grad:
            self._differentiating(args[0], args[1])
        elif func is Tensor.register_hook:
            if recorder.cell(args[0]).memory.source is args[0]:
                recorder.refuse(Untraceable("registers a hook on a tensor from outside", _OUTSIDE))
        elif func in _SET_REQUIRES_GRAD and self._is_input(args[0]):
            self.flags.setdefault(id(args[0]), (args[0], args[0].requires_grad))
        return func(*args, **kwargs)

    def _is_input(self, tensor: Tensor) -> bool:
        if type(tensor) is StandIn:
            return tensor.cell.memory.source is tensor
        if not self._recorder.is_foreign(tensor):
            return False
        return self._recorder.cell(tensor).memory.source is tensor

    def _differentiating(self, outputs: Any, inputs: Any) -> None:
        recorder = self._recorder
        for output in tree_leaves(outputs):
            if isinstance(output, Tensor):
                self._is_input(output)
        known = [*recorder.placeholders, *recorder.captured.values()]
        for target in inputs.values() if isinstance(inputs, dict) else inputs:
            if not isinstance(target, Tensor):
                made = (t for t in known if t.grad_fn is target.node)
                target = next(made, getattr(target.node, "variable", None))
            if target is not None and self._is_input(target):
                self.targets[id(target)] = target
        if self.targets and entangled(list(self.targets.values()), recorder.captured.values()):
            recorder.refuse(entanglement())
