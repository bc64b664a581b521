"""One watched evaluation of a loss."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradgrad._autodiff.examined import examiner
from gradgrad._diagnose.watch.births import Births
from gradgrad._diagnose.watch.calls import CallWatcher
from gradgrad._diagnose.watch.kernels import KernelWatcher
from gradgrad._diagnose.watch.places import Places
from gradgrad._diagnose.watch.record import (
    KernelRun,
    WatchedPass,
    downstream,
    passes_change,
    upstream,
)
from gradgrad._diagnose.watch.shadow import Constants, Diverged, Shadows
from gradgrad._diagnose.watch.subject import Subject
from gradgrad._effects.generators import default_generators, python_generators
from gradgrad._effects.undo import Undo
from gradgrad._effects.walk import nodes_below
from gradgrad._effects.walk import upstream as graph_above
from gradgrad._torch.functorch import unwrapped
from gradgrad._torch.pytree import tensors_in


class _Reached(BaseException):
    """Ends a closure at the backward pass whose loss is under examination."""


class WatchedRun:
    """Use as `with WatchedRun(subject) as run: run.forward()`. Leaving the block undoes it."""

    loss: Tensor
    # How many of the ops computed the loss. The rest computed its gradient.
    forward_ops: int
    can_repeat = True

    def __init__(
        self,
        subject: Subject,
        *,
        wide: bool = False,
        constants: Constants | None = None,
        undo: Undo | None = None,
    ) -> None:
        self.subject = subject
        self._undo = undo or Undo([*default_generators(), *python_generators()])
        self.places = Places(subject.location)
        self.kernels = KernelWatcher(self.places, self._undo)
        self.calls = CallWatcher(self.kernels, self.places, self._undo)
        self.ops = self.kernels.ops
        self.shadows = Shadows()
        if wide:
            self.kernels.shadows, self.kernels.constants = self.shadows, constants
        self._exits = ExitStack()
        # The backward passes that the function made.
        self.passes: list[WatchedPass] = []
        self.calls.around_pass = self._before_pass
        self.derivatives, self.births = self.calls.derivatives, Births()

    def __enter__(self) -> "WatchedRun":
        with ExitStack() as stack:
            stack.enter_context(self._undo)
            for _, module in self.subject.modules:
                self._undo.module(module)
            for generator in self.subject.generators:
                self._undo.generator(generator)
            stack.enter_context(register_optimizer_step_pre_hook(self._undo.optimizer))
            stack.enter_context(_plain_execution(wide=self.kernels.shadows is not None))
            self._exits = stack.pop_all()
        return self

    def __exit__(self, *_: Any) -> None:
        self._exits.close()

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = examiner.set(self.derivatives.operator_returned)
        try:
            with (
                self.births.watching(),
                self.calls.functions.watching(),
                self.places.following_modules(),
                self.kernels,
                self.calls,
            ):
                yield
        finally:
            examiner.reset(token)

    def forward(self, inside: AbstractContextManager[Any] | None = None) -> None:
        """Sets `loss`, but for a closure of which the subject names no backward pass."""
        with self.watching(), inside or nullcontext():
            try:
                output = self.subject.compute()
            except _Reached:
                output = loss_of(self.passes[-1])
            else:
                if self.subject.ends_at is not None:
                    raise Diverged
        own = [backward for backward in self.passes if backward.deposits]
        if self.subject.ends_at is None and own and _is_spent(output, own):
            return
        self.loss, self.forward_ops = loss_in(output), len(self.ops)
        self.kernels.meet(self.loss, self.places.start)

    def _before_pass(self, backward: WatchedPass, _: object) -> AbstractContextManager[None]:
        self.passes.append(backward)
        if len(self.passes) - 1 == self.subject.ends_at:
            raise _Reached
        return nullcontext()

    def backward(self, *, to_every_leaf: bool = False) -> dict[Tensor, Tensor]:
        """What `loss.backward()` would deposit. This frees nothing and deposits nothing.

        An operator's own leaves cease to require grad. `to_every_leaf` sends them theirs too.
        """
        if not self.leaves:
            return {}
        nodes = nodes_below([self.loss.grad_fn] if to_every_leaf else [])
        retired = [n for n in nodes if hasattr(n, "variable") and not n.variable.requires_grad]
        inputs: list[Any] = [*self.leaves, *(GradientEdge(node, 0) for node in retired)]
        # Nothing in this pass is a constant to be held.
        self.kernels.constants, self.kernels.call = None, self.places.start
        with self._watching_gradient(), torch.autograd.set_detect_anomaly(False):
            found = torch.autograd.grad(self.loss, inputs, retain_graph=True, allow_unused=True)
        return {x: g for x, g in zip(self.leaves, found, strict=False) if g is not None}

    def _watching_gradient(self) -> AbstractContextManager[Any]:
        return self.kernels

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
        points = {unwrapped(x) for taken in self.derivatives.taken for x in taken.inputs}
        if any(isinstance(x, nn.Parameter) for x in older):
            points.update(tensors_in((self.subject.compute.args, self.subject.compute.keywords)))
        return [x for x in older if isinstance(x, nn.Parameter) or x not in points] or older

    @cached_property
    def weight_ops(self) -> set[KernelRun]:
        # Beside a model's parameters, a plain tensor that requires grad may as well be data.
        parameters = [x for x in self.weights if isinstance(x, nn.Parameter)]
        return set(map(self.kernels.writer, parameters or self.weights))

    @property
    def own_weight_ops(self) -> set[KernelRun]:
        """Those of the weights that this loss is there to train."""
        return self.weight_ops

    @cached_property
    def moving(self) -> set[KernelRun]:
        """The ops whose values change with the weights, deliberate constants aside."""
        return downstream(self.ops, self.weight_ops)

    @cached_property
    def used(self) -> set[KernelRun]:
        """The ops whose values the loss is meant to change with."""
        return upstream([self.kernels.writer(self.loss)], passes_change)

    def differentiated(self, sources: set[KernelRun]) -> set[KernelRun]:
        """The ops behind each output that the loss differentiates by one of `sources`."""
        found = self.derivatives.evaluations
        ends = [op for by, of, _ in found if not sources.isdisjoint(by) for op in of]
        return upstream(ends, passes_change)

    def writers(self, tensors: list[Any]) -> list[KernelRun]:
        return [self.kernels.writer(x) for x in tensors if x is not None]


@contextmanager
def _plain_execution(*, wide: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # `check` names the source of a NaN itself, and has to get to the end of the loss for that.
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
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


def loss_of(backward: WatchedPass) -> Tensor:
    """The number whose gradient a backward pass takes."""
    pairs = zip(backward.roots, backward.seeds, strict=True)
    with torch.enable_grad():
        terms = [y if seed is None else (y * seed.detach().conj()).real.sum() for y, seed in pairs]
        return sum(terms[1:], terms[0])


def _is_spent(output: Any, passes: list[WatchedPass]) -> bool:
    """Whether the function's own backward passes have left no loss in `output` to differentiate."""
    nodes = [y.grad_fn for y in tensors_in(output) if y.grad_fn is not None and y.numel() == 1]
    roots = {y.grad_fn for backward in passes for y in backward.roots if y.grad_fn is not None}
    # The function may return its loss unscaled, or the sum of losses that each had a pass.
    if not nodes or nodes[0] in set(nodes_below(roots)):
        return True
    beyond = [parent for _, edges in graph_above(nodes[:1], roots) for parent, _ in edges]
    return not any(hasattr(parent, "variable") for parent in beyond)


def loss_in(output: Any) -> Tensor:
    if isinstance(output, Mapping) and "loss" in output:
        output = output["loss"]
    tensors = tensors_in(output)
    numbers = [x for x in tensors if x.numel() == 1 and x.is_floating_point()]
    if not tensors:
        raise TypeError(
            f"check needs a function that returns the loss as a tensor, and got "
            f"{type(output).__name__}. Leave out `.item()`."
        )
    if not numbers:
        raise ValueError(
            f"check needs a loss that is one real number, and got {tensors[0].dtype} of shape "
            f"{tuple(tensors[0].shape)}. Reduce it, as with `.mean()`."
        )
    return next((x for x in numbers if x.requires_grad), numbers[0])
