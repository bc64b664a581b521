"""The derivatives that a loss takes, each with what it is of, what it is by, and its order."""

from itertools import takewhile
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradgrad._autodiff.boundary import run_operator
from gradgrad._autodiff.examined import EVALUATED, EXPANDED
from gradgrad._diagnose.watch.kernels import KernelWatcher
from gradgrad._diagnose.watch.places import Places, in_custom_forward
from gradgrad._diagnose.watch.record import (
    Evaluation,
    InnerDerivative,
    KernelRun,
    passes_change,
    upstream,
)
from gradgrad._ir.location import is_user_file, running_frames
from gradgrad._torch.functorch import transform_depth, unwrapped
from gradgrad._torch.pytree import tensors_in

_NO_DERIVATIVES = ("compile", "scan")
# These return a loss that is built on a derivative, and not the derivative itself.
_LOSSES = ("adversarial", "gradient_penalty", "jacobian_penalty")
_SECOND_ORDER = ("hessian", "laplacian", "hvp")


class Derivatives:
    def __init__(self, kernels: KernelWatcher, places: Places) -> None:
        self.taken: list[InnerDerivative] = []
        self.evaluations: list[Evaluation] = []
        # The tensors that some derivative has been taken by.
        self.points = WeakIdKeyDictionary()
        # For each depth of transforms at which a forward-mode pass is open, its primals' writers.
        self.primals: dict[int, list[KernelRun]] = {}
        # A whole program may take any number of derivatives, and their graphs must not pile up.
        self.lets_go = False
        self._kernels, self._places = kernels, places
        # For each depth of gradgrad's operators: what the one that runs has evaluated and expanded.
        self._evaluated: dict[int, Evaluation] = {}
        self._expanded: dict[int, int] = {}

    def forget(self) -> None:
        self.taken.clear()
        self.evaluations.clear()

    def operator_returned(self, name: str, result: Any) -> None:
        depth = sum(frame.f_code is run_operator.__code__ for frame in running_frames())
        with self._kernels.paused():
            if name == EVALUATED:
                self._evaluated[depth] = self.evaluation(*map(tensors_in, result))
            elif name == EXPANDED:
                self._expanded[depth] = result
            elif name not in _NO_DERIVATIVES and not in_custom_forward():
                call = self._places.call(f"gg.{name}")
                call.by, of, _ = self._evaluated.pop(depth, ([], [], []))
                derivative = InnerDerivative(call, [], [], operator=name, of=of)
                order = self._expanded.pop(depth, 1 + (name in _SECOND_ORDER))
                self.finish(derivative, tensors_in(result), order)

    def evaluation(self, inputs: list[Tensor], outputs: list[Tensor]) -> Evaluation:
        """Note that `outputs` are to be differentiated by `inputs`."""
        by, of = ([self._kernels.writer(x) for x in tensors] for tensors in (inputs, outputs))
        found = Evaluation(by, of, [] if self.lets_go else outputs)
        if inputs:
            self.evaluations.append(found)
            self.points.update((unwrapped(x), None) for x in inputs)
        return found

    def open_forward_pass(self, primal: Tensor) -> None:
        self.primals.setdefault(transform_depth(), []).append(self._kernels.writer(primal))

    def close_forward_pass(self, primal: Tensor, tangent: Tensor | None) -> None:
        by = self.primals.pop(transform_depth(), [])
        if not made_by_operator():
            call = self._places.last
            call.by, of = by, [self._kernels.writer(primal)]
            self.finish(InnerDerivative(call, [primal], [], of=of), [tangent])

    def anticipated(self, derivative: InnerDerivative) -> InnerDerivative:
        """`derivative` with its order, which is known before it is taken."""
        derivative.order = 1 + _order_inside(derivative)
        return derivative

    def finish(self, derivative: InnerDerivative, results: list[Any], order: int = 1) -> None:
        derivative.results, derivative.is_done = results, True
        if results and not derivative.internal:
            derivative.order = order + _order_inside(derivative)
            writers = {self._kernels.writer(x) for x in results if x is not None}
            for op in writers.difference(derivative.of):
                op.derivative = derivative.order
        self.taken[:] = [
            other
            for other in self.taken
            if other is not derivative and not (self.lets_go and _replaces(derivative, other))
        ]
        if derivative.operator not in _LOSSES and (results or not self.lets_go):
            self.taken.append(derivative)


def made_by_operator() -> bool:
    """Whether the call being made is one that a gradgrad operator makes on its own account."""
    inner = takewhile(lambda frame: not is_user_file(frame.f_code.co_filename), running_frames())
    return any(frame.f_code is run_operator.__code__ for frame in inner)


def _order_inside(derivative: InnerDerivative) -> int:
    """The highest order among the derivatives between the inputs and the outputs of this one."""
    by = set(derivative.call.by)
    start = min((op.number for op in by), default=-1)

    def is_inside(op: KernelRun) -> bool:
        return op.number > start and op not in by and passes_change(op)

    return max(
        (op.derivative for op in filter(is_inside, upstream(derivative.of, is_inside))), default=0
    )


def _replaces(later: InnerDerivative, earlier: InnerDerivative) -> bool:
    """Whether the same lines have gone on to other points, as in a loop over batches."""
    return (
        later.call.stack == earlier.call.stack
        and later.internal == earlier.internal
        and list(later.call.by) != list(earlier.call.by)
    )
