"""One watched evaluation of a loss."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gradgrad._autodiff.examined import examiner
from gradgrad._diagnose.watch.calls import Calls
from gradgrad._diagnose.watch.places import Places
from gradgrad._diagnose.watch.record import Step, downstream, passes_change, upstream
from gradgrad._diagnose.watch.shadow import Constants, Shadows
from gradgrad._diagnose.watch.steps import Steps
from gradgrad._diagnose.watch.subject import Subject
from gradgrad._diagnose.watch.undo import Undo
from gradgrad._torch.engine import nodes_below
from gradgrad._torch.functorch import unwrapped
from gradgrad._torch.pytree import tensors_in


class Evaluation:
    """Use as `with Evaluation(subject) as run: run.forward()`. Leaving the block undoes it."""

    loss: Tensor
    # How many of the steps computed the loss. The rest computed its gradient.
    forward_steps: int

    def __init__(
        self, subject: Subject, *, wide: bool = False, constants: Constants | None = None
    ) -> None:
        self.subject = subject
        self._undo = Undo()
        self.places = Places(subject.location)
        self.kernels = Steps(self.places, self._undo)
        self.calls = Calls(self.kernels, self.places, self._undo)
        self.steps = self.kernels.steps
        self.shadows = Shadows()
        if wide:
            self.kernels.shadows, self.kernels.constants = self.shadows, constants
        self._exits = ExitStack()

    def __enter__(self) -> "Evaluation":
        with ExitStack() as stack:
            stack.callback(self._undo.run)
            for _, module in self.subject.modules:
                self._undo.module(module)
            for generator in self.subject.generators:
                self._undo.generator(generator)
            stack.enter_context(_plain_execution(wide=self.kernels.shadows is not None))
            self._exits = stack.pop_all()
        return self

    def __exit__(self, *_: Any) -> None:
        self._exits.close()

    def forward(self, inside: AbstractContextManager[Any] | None = None) -> None:
        token = examiner.set(self.calls.operator_returned)
        try:
            with self.places.following_modules(), self.kernels, self.calls, inside or nullcontext():
                output = self.subject.compute()
        finally:
            examiner.reset(token)
        self.loss, self.forward_steps = _loss_in(output), len(self.steps)
        self.kernels.meet(self.loss, self.places.start)

    def backward(self) -> dict[Tensor, Tensor]:
        """What `loss.backward()` would deposit. This frees nothing and deposits nothing."""
        if not self.leaves:
            return {}
        # Nothing in this pass is a constant to be held.
        self.kernels.constants, self.kernels.call = None, self.places.start
        with self.kernels:
            found = torch.autograd.grad(
                self.loss, self.leaves, retain_graph=True, allow_unused=True
            )
        return {x: g for x, g in zip(self.leaves, found, strict=True) if g is not None}

    @cached_property
    def leaves(self) -> list[Tensor]:
        """The leaves of the loss's graph."""
        nodes = nodes_below([self.loss.grad_fn])
        found = [node.variable for node in nodes if hasattr(node, "variable")]
        return [x for x in found or [self.loss] if x.requires_grad]

    @cached_property
    def weights(self) -> list[Tensor]:
        """The older leaves that the loss reads, but for the points that it differentiates by."""
        older = [x for x in self.kernels.outside if x.is_leaf]
        points = {unwrapped(x) for taken in self.calls.derivatives for x in taken.inputs}
        if any(isinstance(x, nn.Parameter) for x in older):
            points.update(tensors_in((self.subject.compute.args, self.subject.compute.keywords)))
        return [x for x in older if isinstance(x, nn.Parameter) or x not in points] or older

    @cached_property
    def weight_steps(self) -> set[Step]:
        # Beside a model's parameters, a plain tensor that requires grad may as well be data.
        parameters = [x for x in self.weights if isinstance(x, nn.Parameter)]
        return set(map(self.kernels.writer, parameters or self.weights))

    @cached_property
    def moving(self) -> set[Step]:
        """The steps whose values change with the weights, deliberate constants aside."""
        return downstream(self.steps, self.weight_steps)

    @cached_property
    def used(self) -> set[Step]:
        """The steps whose values the loss is meant to change with."""
        return upstream([self.kernels.writer(self.loss)], passes_change)

    def writers(self, tensors: list[Any]) -> list[Step]:
        return [self.kernels.writer(x) for x in tensors if x is not None]


@contextmanager
def _plain_execution(*, wide: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # Nodes are told apart by a counter that each thread keeps for itself.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # The loss runs several times, and would repeat each of its warnings.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # Optimised TorchScript changes from one run to the next, and hides its operators' nodes.
        stack.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if wide:
            # Its recurrent kernels have no float64 form.
            unchanged = dict.fromkeys(("deterministic", "allow_tf32", "fp32_precision"))
            stack.enter_context(torch.backends.mkldnn.flags(enabled=False, **unchanged))
        yield


def _loss_in(output: Any) -> Tensor:
    if isinstance(output, Mapping) and "loss" in output:
        output = output["loss"]
    tensors = tensors_in(output)
    numbers = [x for x in tensors if x.numel() == 1 and x.is_floating_point()]
    if not tensors:
        raise TypeError(
            f"check needs a function that returns the loss as a tensor, and got "
            f"{type(output).__name__}. Leave out `.item()` and `.backward()`."
        )
    if not numbers:
        raise ValueError(
            f"check needs a loss that is one real number, and got {tensors[0].dtype} of shape "
            f"{tuple(tensors[0].shape)}. Reduce it, as with `.mean()`."
        )
    return next((x for x in numbers if x.requires_grad), numbers[0])
