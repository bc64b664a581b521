"""The optimizers' one way into the recorder."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradgrad._autodiff.scope import one_call
from gradgrad._compile.budget import Budget
from gradgrad._compile.eager import obstacle_to_recording
from gradgrad._compile.programs import BackendChoice
from gradgrad._compile.report import CompileReport
from gradgrad._compile.session import Session
from gradgrad._optim.calls import Losses, OneCall, called
from gradgrad._record import ops
from gradgrad._record.derivatives import BackwardPass
from gradgrad._record.mode import recording_mode
from gradgrad._record.outcomes import CannotWait
from gradgrad._record.placeholders import Handle
from gradgrad._record.recording import Slot, Structure, cut, never, reach
from gradgrad._record.templates import Parts
from gradgrad._torch.interception import without_function_modes, without_innermost_mode
from gradgrad._torch.pytree import tensors_in
from gradgrad._torch.tracing import version


class CallRecording(NamedTuple):
    """The calls that led to some results, as a pure function of `data` and `numbers`."""

    structure: Structure
    numbers: tuple[Any, ...]
    outputs: tuple[int, ...]  # The position of each result in the structure.
    data: list[Tensor]  # A copy of each input, as it was when it was read.
    sources: list[Tensor]  # The user's own tensor behind each input, with its history.


def backend_of_block() -> str:
    """The back end that the caller's `compiling()` block asks for."""
    mode: Any = recording_mode(even_resting=True)
    return "auto" if mode is None else mode.recorder.host.evaluator.target.backend


def outside_blocks() -> AbstractContextManager[Any]:
    """Leave the `compiling()` block that the caller is in, if it is in one."""
    return nullcontext() if recording_mode(even_resting=True) is None else without_innermost_mode()


def capture(function: Callable[[], Any]) -> tuple[OneCall, CallRecording | None]:
    """Call `function` once. Give what it did, and the recording of its results if there is one.

    The results are real, and have the autograd graph that eager mode would give them, so no
    program is built. The recording goes back through reads of values and backward passes. It
    starts later only where a call had to run at once, and then has a source with a history.
    """
    if obstacle_to_recording() is not None:
        return called(function), None
    session = _Keeper(
        BackendChoice("auto", False), CompileReport(), Budget(), capture.__code__, lambda *_: False
    )
    losses = Losses()
    with losses, one_call(), session.entered():
        returned = function()
        if not session.ends:
            session.end_on(tensors_in(returned))
    call = OneCall(returned, losses.found)
    if losses.are_seeded or len(session.ends) != len(call.results):
        return call, None
    recording = cut(session.joined())
    return call, CallRecording(
        recording.structure,
        recording.numbers,
        tuple(recording.positions[slot] for slot in session.ends),
        [slot.snapshot.contents() for slot in recording.inputs],
        [slot.snapshot.tensor for slot in recording.inputs],
    )


class _Keeper(Session):
    """Keeps the calls behind the results, even if a log makes their placeholders turn real."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.ends: list[Slot] = []
        self._origins: dict[int, tuple[Tensor, int, Slot]] = {}

    def end_on(self, results: Sequence[Tensor]) -> None:
        """A result may be real, or an input. A copy of it is always a call."""
        with suppress(CannotWait), outside_blocks(), torch.enable_grad():
            copies = [self.recorder.note(Tensor.clone, Parts((x, {}))) for x in results]
            self.ends += self.recorder.slots(copies)

    def backward(self, roots: Sequence[Tensor], request: BackwardPass) -> None:
        self.end_on(roots)
        super().backward(roots, request._replace(keeps=True))

    def tidy(self, live: list[Handle], is_due: Any) -> None:
        """One call ends soon enough, so nothing is computed early to free its inputs."""

    def realise(self, handles: Sequence[Handle], whole: bool = False) -> None:
        waiting = [(handle, handle(), handle.slot) for handle in self.recorder.placeholders.live()]
        super().realise(handles, whole)
        with without_function_modes():
            for handle, tensor, slot in waiting:
                if handle.owner is None and tensor is not None and slot.op is not None:
                    self._origins[id(tensor)] = tensor, version(tensor), slot

    def joined(self) -> set[Slot]:
        """The calls behind `ends`, where an input that was once a placeholder is that again."""
        while True:
            calls, count = reach(self.ends, never, set()), 0
            for slot in {arg for call in calls for arg in call.args if arg.op is None}:
                tensor, then, origin = self._origins.get(id(slot.snapshot.tensor), (None, -1, slot))
                if tensor is not None and then == slot.snapshot.version and slot.snapshot.node:
                    template, forms = tuple(Parts((tensor, {})).template), (origin.layout.form,)
                    slot.op = ops.function(Tensor.clone, ops.settings(), template, forms, None)
                    slot.args, count = [origin], count + 1
            if not count:
                return calls
