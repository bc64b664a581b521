"""A record of the torch calls made by one method of a custom Function, and what it shows.

PyTorch differentiates a Function's `backward` as it finds it. Whatever that reads or computes
outside the graph counts as a constant, and a term is dropped. The record shows where that happens.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradgrad._effects.calls import FORM_ONLY, STEPWISE, detached_by, name_of, values_read
from gradgrad._effects.writes import is_in_place
from gradgrad._torch.functions import base_of
from gradgrad._torch.functorch import live_layers, transforms_active
from gradgrad._torch.interception import function_modes, in_forward_mode
from gradgrad._torch.pytree import map_tensors, tensors_in

_ESCAPES = {
    *("numpy", "item", "tolist", "data_ptr", "untyped_storage", "requires_grad_"),
    *("__array__", "__float__", "__complex__", "__dlpack__", "__cuda_array_interface__"),
}
# Their results have a derivative of zero, so nothing is lost by cutting their arguments.
_FLAT = STEPWISE | FORM_ONLY
# Running these again would draw other numbers, or update their statistics twice.
_UNREPEATABLE = {
    *("normal", "poisson", "rrelu", "gumbel_softmax", "batch_norm", "instance_norm", "apply"),
    *("gru", "lstm", "rnn_tanh", "rnn_relu", "multi_head_attention_forward"),
    *("scaled_dot_product_attention", "fractional_max_pool2d", "fractional_max_pool3d"),
}


class TapeEntry(NamedTuple):
    name: str
    func: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    reads: list[Tensor]
    results: list[Tensor]
    written: list[Tensor]
    recorded: bool
    """Whether autograd followed the step, if it had to."""

    @property
    def detached(self) -> Tensor | None:
        return detached_by(self.name, *self.arguments)

    @property
    def is_flat(self) -> bool:
        # The sign of a complex number turns with it.
        return self.name in _FLAT and not (self.name == "sgn" and self.reads[0].is_complex())


def _inexact(tree: Any) -> list[Tensor]:
    return [t for t in tensors_in(tree) if t.is_floating_point() or t.is_complex()]


def varying(tree: Any) -> list[Tensor]:
    """The tensors in `tree` that a derivative may be taken by."""
    everything = in_forward_mode() or transforms_active()
    return [t for t in _inexact(tree) if everything or t.requires_grad]


def _tracked(tensors: Iterable[Tensor]) -> bool:
    return any(layer.requires_grad for tensor in tensors for layer in live_layers(tensor))


class MethodTape(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[TapeEntry] = []
        self.paused = False

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        # `detach_` erases the history that it cuts off, so the tape gets a copy which has it.
        erases = name_of(func) == "detach_" and _tracked(args)
        noted = (args[0].clone(),) if erases else args
        # A `backward` that is never differentiated may call `numpy` on what requires grad.
        result = func(*((args[0].detach(), *args[1:]) if func is Tensor.numpy else args), **kwargs)
        if not self.paused:
            self.add(func, noted, kwargs, result)
        return result

    def add(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = name_of(func).replace("=", "_")
        in_place = is_in_place(name)
        written = tensors_in(args[:1] if in_place or kwargs.get("inplace") else kwargs.get("out"))
        results = _inexact((result, written))
        if results or written or name in _ESCAPES:
            reads = _inexact((args, kwargs))
            recorded = not _tracked(reads) or (torch.is_grad_enabled() and _tracked(results))
            self.steps.append(
                TapeEntry(name, func, (args, kwargs), reads, results, written, recorded)
            )


def as_one_step(
    run: Callable[[], Any], func: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
) -> Any:
    """`run()`, which stands for `func(*args, **kwargs)` and answers for its own derivative."""
    tapes = [mode for mode in function_modes() if isinstance(mode, MethodTape) and not mode.paused]
    for tape in tapes:
        tape.paused = True
    try:
        result = run()
        for tape in tapes:
            tape.add(func, args, kwargs or {}, result)
        return result
    finally:
        for tape in tapes:
            tape.paused = False


class _Marks:
    """A set of tensors, by identity, in which a write to a view marks all that share its memory."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._tensors = {id(t) for t in tensors}
        self._memory: set[int] = set()

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors or self.overwritten(tensor)

    def overwritten(self, tensor: Tensor) -> bool:
        return bool(self._memory) and id(base_of(tensor)) in self._memory

    def among(self, tensors: Iterable[Tensor]) -> bool:
        return any(t in self for t in tensors)

    def add(self, step: TapeEntry, aliases: dict[int, Tensor]) -> None:
        self._tensors.update(map(id, step.results))
        for tensor in map(base_of, step.written):
            self._memory.update((id(tensor), id(aliases.get(id(tensor), tensor))))


def _aliases(steps: Sequence[TapeEntry]) -> dict[int, Tensor]:
    """The memory behind each detached tensor, which is no view of it to autograd."""
    detaches = [step for step in steps if step.name in ("detach", "data") and step.results]
    return {id(step.results[0]): base_of(step.reads[0]) for step in detaches}


def _blanks(steps: Sequence[TapeEntry]) -> set[int]:
    """The tensors made empty that no torch call fills. Something unseen did."""
    filled = {id(base_of(t)) for step in steps for t in step.written}
    return {id(t) for step in steps if "empty" in step.name for t in step.results} - filled


def cut_off(
    tape: MethodTape, given: Sequence[Tensor], flowing: Any, results: Any
) -> list[list[Tensor]]:
    """For each of the `results` of a `backward` or a `jvp`, what it depends on outside the graph.

    `given` is all that the method was handed, and `flowing` the cotangents or tangents in that.
    """
    aliases, blanks = _aliases(tape.steps), _blanks(tape.steps)
    seen, flows = _Marks(given), _Marks(tensors_in(flowing))
    lost, foreign = _Marks(), _Marks()
    cuts: list[Tensor] = []
    escaped = False
    for step in tape.steps:
        leaves = step.detached is not None or step.name in _ESCAPES or not step.recorded
        cut = varying(step.reads) if leaves and not step.is_flat else []
        cuts += cut
        escaped |= step.name in _ESCAPES and bool(cut or lost.among(step.reads))
        if any(id(t) in blanks for t in step.results):
            cuts += varying(given)
            lost.add(step, aliases)
        elif not step.is_flat:
            if cut or escaped or lost.among(step.reads):
                lost.add(step, aliases)
            if flows.among(step.reads):
                flows.add(step, aliases)
            if any(t in foreign or t not in seen for t in step.reads):
                foreign.add(step, aliases)
        seen.add(step, aliases)

    def missing(result: Any) -> list[Tensor]:
        if not _inexact(result):
            return []
        # A tensor from nowhere is a constant, or the work of NumPy or an extension. But a result
        # is linear in what flows in, so a constant cannot make one without that.
        if (result not in seen or result in foreign) and result not in flows:
            return cuts if result.requires_grad else [*cuts, *varying(given)]
        return cuts if result in lost else []

    return [missing(result) for result in results]


class LostError(Exception):
    """A tensor depends on the inputs of a `forward` in a way that cannot be replayed."""


class Recomputation:
    """The tensors of a `forward`, computed again with their graph.

    `inputs` pairs each tensor that `forward` saw with the one to use in its place, or with None if
    there is none.
    """

    def __init__(self, tape: MethodTape, inputs: Sequence[tuple[Tensor, Tensor | None]]) -> None:
        self._steps = tape.steps
        self._live = {id(seen): live for seen, live in inputs if live is not None}
        self._made_by: dict[int, int] = {}
        self._last_write: dict[int, int] = {}
        self._blanks = _blanks(tape.steps)
        self._known = _Marks(seen for seen, _ in inputs)
        self._varies = _Marks(seen for seen, live in inputs if live is None or varying(live))
        self.escaped = False
        """Whether a varying value left PyTorch, so that any Python object may depend on it."""
        aliases = _aliases(tape.steps)
        for index, step in enumerate(tape.steps):
            varies = any(map(self.varies, step.reads))
            self.escaped |= varies and step.name in _ESCAPES
            if (varies or self.escaped) and not step.is_flat:
                self._varies.add(step, aliases)
                if not self.escaped and not step.written:
                    for result in step.results:
                        self._made_by.setdefault(id(result), index)
            self._known.add(step, aliases)
            self._last_write.update({id(base_of(t)): index for t in step.written})

    def varies(self, tensor: Tensor) -> bool:
        if not _inexact(tensor):
            return False
        return tensor in self._varies or id(tensor) in self._blanks or tensor not in self._known

    def live(self, tensor: Tensor, read_at: int | None = None) -> Tensor:
        """`tensor` with its graph, as it is now or as it was when step `read_at` read it."""
        if self._varies.overwritten(tensor):
            raise LostError
        if id(tensor) in self._live:
            return self._live[id(tensor)]
        if not self.varies(tensor):
            if read_at is not None and self._last_write.get(id(base_of(tensor)), -1) > read_at:
                raise LostError
            return tensor
        index = self._made_by.get(id(tensor))
        if index is None or index == read_at:
            raise LostError
        step = self._steps[index]
        if step.name in _UNREPEATABLE or "dropout" in step.name:
            raise LostError
        args, kwargs = map_tensors(lambda t: self.live(t, index), step.arguments)
        detached = detached_by(step.name, args, kwargs)
        again = _inexact(step.func(*args, **kwargs) if detached is None else detached.clone())
        read = values_read(step.name, args, kwargs)
        if torch.is_grad_enabled() and _tracked(read) and not _tracked(again):
            raise LostError  # The call cuts the graph in some other way.
        for old, new in zip(step.results, again, strict=False):
            self._live.setdefault(id(old), new.to(old.device, old.dtype))
        return self._live[id(tensor)]
