"""The training loop of a program: its weights, its optimizers and their steps.

A *round* is a step of an optimizer, an evaluation of its closure, or an update made by hand.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from gradgrad._autodiff.patches import Patches
from gradgrad._diagnose.watch.births import Births
from gradgrad._diagnose.watch.gradients import Deposit, GradientFates, LeafHistory, Stepper, size_of
from gradgrad._diagnose.watch.kernels import KernelWatcher
from gradgrad._diagnose.watch.places import user_stack
from gradgrad._diagnose.watch.record import KernelRun, Stack, UserCall
from gradgrad._effects.watchers import Arguments
from gradgrad._ir.location import user_location
from gradgrad._torch.dispatch import has_memory, running_node
from gradgrad._torch.functorch import unwrapped

_CLEARING = frozenset({"grad=", "zero", "foreach_zero", "fill", "mul", "imul"})
_UNSCALING = "_amp_foreach_non_finite_check_and_unscale_"


class _OpenStep:
    """A step that an optimizer is taking."""

    def __init__(self, optimizer: Optimizer, stepper: Stepper) -> None:
        self.optimizer, self.stepper = optimizer, stepper
        self.weights = _weights_of(optimizer)
        self.sizes = list(map(size_of, self.weights))
        self.has_gradient = self.is_in_closure = False
        # These update the weights and do nothing else, so watching them would only take time.
        self.is_known = type(optimizer).__module__.startswith(("torch.optim.", "gradgrad."))
        self.evaluations = 0


class TrainingLoop:
    def __init__(self, kernels: KernelWatcher, births: Births) -> None:
        # Called before each step. It gives whether the step's closure is to be watched.
        self.on_step: Callable[[Optimizer, Any], bool] = lambda optimizer, closure: True
        self.on_round: Callable[[], None] = lambda: None
        # Called with each weight that may have been updated while nothing watched.
        self.on_update: Callable[[Tensor], None] = lambda weight: None

        self.fates = GradientFates()
        self.steppers: dict[tuple[Stack, int | None], Stepper] = {}
        self.weights: dict[LeafHistory, None] = {}
        self.rounds = 0
        # The backward passes that were made inside a closure, by their stacks.
        self.in_closure: set[Stack] = set()
        self._kernels, self._births = kernels, births
        self._stepper_of = WeakIdKeyDictionary()
        self._by_memory: WeakKeyDictionary[UntypedStorage, WeakIdKeyDictionary]
        self._by_memory = WeakKeyDictionary()
        self._step: _OpenStep | None = None
        self._depth = self._steps_by_hand = self._passes_before = 0
        self._has_parameters = self._is_updated_by_hand = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        _loops.append(self)
        try:
            with (
                _patches.applied(),
                register_optimizer_step_pre_hook(self._before_step),
                register_optimizer_step_post_hook(self._after_step),
            ):
                yield
        finally:
            _loops.remove(self)

    @property
    def steps(self) -> int:
        """Those of the busiest optimizer, so that two which take turns do not count double."""
        return max([self._steps_by_hand, *(stepper.steps for stepper in self.steppers.values())])

    def is_weight(self, leaf: Tensor) -> bool:
        history = self.fates.known(leaf)
        if isinstance(leaf, nn.Parameter) or (history is not None and history.holders):
            self._has_parameters = True
            return True
        # Beside a model's parameters, a plain tensor that requires grad may as well be data.
        return not (self._has_parameters or self.steppers or self._births.of)

    def hold(self, optimizer: Optimizer) -> Stepper:
        if optimizer not in self._stepper_of:
            made = _here(type(optimizer).__name__)
            key = made.stack, None if self._births.passes else len(self.steppers)
            self._stepper_of[optimizer] = self.steppers.setdefault(key, Stepper(made))
        stepper = self._stepper_of[optimizer]
        for weight in _weights_of(optimizer):
            if stepper not in (history := self.fates.history(weight)).holders:
                history.holders.append(stepper)
        return stepper

    def follow(self, leaf: Tensor) -> LeafHistory:
        """From now on, note the updates of `leaf`."""
        history = self.fates.history(leaf)
        history.birth, self.weights[history] = self._births.of.get(leaf), None
        if has_memory(leaf):
            self._by_memory.setdefault(leaf.untyped_storage(), WeakIdKeyDictionary())[leaf] = None
        return history

    def note_weight(self, weight: Tensor) -> None:
        """`weight` is read where autograd follows, so any update by hand is over."""
        self.follow(weight)
        if self._is_updated_by_hand and self._births.passes > self._passes_before:
            self._steps_by_hand += 1
            self._end_round()
        self._is_updated_by_hand = False

    @contextmanager
    def depositing(self, call: UserCall, leaves: list[Tensor]) -> Iterator[Deposit]:
        """Around a backward pass that adds to the `.grad` of `leaves`."""
        deposit = Deposit(call, self.rounds)
        if self._step is not None and self._step.is_in_closure:
            self.in_closure.add(call.stack)
        with self._kernels.paused():
            sizes = self.fates.before_pass(call, leaves)
        yield deposit
        with self._kernels.paused():
            self.fates.after_pass(deposit, leaves, sizes)

    def note_call(self, call: UserCall, tensors: list[Tensor]) -> None:
        if call.name in _CLEARING:
            for tensor in map(unwrapped, tensors if call.name == "foreach_zero" else tensors[:1]):
                if call.name == "grad=" or not tensor.requires_grad:
                    self.fates.note_clearing(tensor, call)
        elif call.name == "data=" and self.fates.known(tensors[0]):
            self._note_update(tensors[0])

    def note_operands(self, op: KernelRun, read: list[Tensor], written: list[Tensor]) -> None:
        is_updating = self._step is not None and not self._step.is_in_closure
        if not is_updating and running_node() is None:
            by_scaler = op.name == _UNSCALING
            for x in filter(has_memory, read):
                if by_scaler or not any(x is y for y in written):
                    self.fates.note_read(x, by_scaler=by_scaler)
                    for weight in self._by_memory.get(x.untyped_storage(), ()):
                        self.fates.history(weight).is_used_since_update = True
        for x in filter(has_memory, written):
            for weight in list(self._by_memory.get(x.untyped_storage(), ())):
                op.stopped = True  # An update, even if it is written by way of `.data`.
                self._note_update(weight)

    def _note_update(self, weight: Tensor) -> None:
        history = self.fates.history(weight)
        # An optimizer's weight that is moved by hand is being clipped, or perturbed for a while.
        if history.is_read and not history.holders:
            history.is_read, history.is_used_since_update = False, False
            history.updates += 1
            self.fates.apply([weight], self.rounds)
            self._is_updated_by_hand = True

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        if self._step is not None and self._step.is_known and self._step.optimizer is optimizer:
            self._abandon_step()  # The last one raised, and the program has gone on.
        # An optimizer that wraps another takes one step, not two.
        self._depth += 1
        if self._depth > 1:
            return None
        closure = next(filter(callable, (*args[1:], *kwargs.values())), None)
        with self._kernels.paused():
            self._step = step = _OpenStep(optimizer, self.hold(optimizer))
            step.stepper.last_step = _here("step")
            if closure is None:
                self._apply(step)
            else:
                # The closure may add to these gradients, so they are not spent yet.
                for weight in filter(self.fates.settle, step.weights):
                    for deposit in self.fates.history(weight).pending:
                        deposit.is_read = True
        watches_closure = self.on_step(optimizer, closure)
        self._kernels.suspended = step.is_known
        if closure is None or not watches_closure:
            return None

        def watched(*args: Any, **kwargs: Any) -> Any:
            return self.evaluate(partial(closure, *args, **kwargs))

        return (
            tuple(watched if x is closure else x for x in args),
            {key: watched if x is closure else x for key, x in kwargs.items()},
        )

    def evaluate(self, closure: Callable[[], Any]) -> Any:
        """Call the closure of the step that is being taken."""
        if (step := self._step) is None:  # It has raised, and the optimizer tries again.
            return closure()
        self._resume(step)
        if step.evaluations:
            step.stepper.rounds += 1
            self._end_round()
        step.evaluations += 1
        step.is_in_closure = True
        try:
            result = closure()
        except BaseException:
            self._abandon_step()
            raise
        step.is_in_closure = False
        with self._kernels.paused():
            self._apply(step)
        self._kernels.suspended = step.is_known
        return result

    def _resume(self, step: _OpenStep) -> None:
        if self._kernels.suspended:
            self._kernels.suspended = False
            with self._kernels.paused():
                for weight in step.weights:
                    self.on_update(weight)

    def _abandon_step(self) -> None:
        if self._step is not None:
            self._resume(self._step)
        self._step, self._depth = None, 0

    def _apply(self, step: _OpenStep) -> None:
        # A fused optimizer is called even after an overflow, and is told of it in this attribute.
        is_skipped = bool(getattr(step.optimizer, "found_inf", False))
        step.has_gradient |= self.fates.apply(step.weights, self.rounds, is_skipped=is_skipped)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth or (step := self._step) is None:
            return
        self._step, stepper = None, step.stepper
        self._resume(step)
        has_moved = False
        with self._kernels.paused():
            for weight, size in zip(step.weights, step.sizes, strict=True):
                history = self.fates.history(weight)
                if size_of(weight) != size:
                    has_moved, history.is_used_since_update = True, False
                    history.updates += 1
                if history.spent is not None:  # A step may work on the gradient in place.
                    history.spent = size_of(weight.grad) or None
            has_any = any(weight.grad is not None for weight in step.weights)
        # Some optimizers need no `.grad`, while weight decay moves a weight whose gradient is zero.
        stepper.empty_steps += not (step.has_gradient or (has_moved and not has_any))
        stepper.steps += 1
        stepper.rounds += 1
        self._end_round()

    def _end_round(self) -> None:
        # Optimizers that step one after the other share a round.
        if self._births.passes > self._passes_before or not self.fates.deposits:
            self._passes_before = self._births.passes
            self.rounds += 1
            self.on_round()


def _weights_of(optimizer: Optimizer) -> list[Tensor]:
    held = (weight for group in optimizer.param_groups for weight in group["params"])
    return [weight for weight in held if not nn.parameter.is_lazy(weight)]


def _here(name: str) -> UserCall:
    return UserCall(name, user_location(), stack=user_stack())


def _wrap_add_param_group(original: Any) -> Any:
    """PyTorch has a hook for an optimizer's steps, and none for its making."""

    def add_param_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
        original(optimizer, group)
        for loop in _loops:
            loop.hold(optimizer)

    return add_param_group


_loops: list[TrainingLoop] = []
_patches = Patches()
_patches.add(Optimizer, "add_param_group", _wrap_add_param_group)
