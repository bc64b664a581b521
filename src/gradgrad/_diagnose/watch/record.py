"""What an evaluation did, and how values flowed through it. An *op* is one `KernelRun`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from gradgrad._ir.location import Location
from gradgrad._torch import interception


@dataclass(eq=False)
class UserCall:
    """A call of a torch function, or of a custom Function's `apply`."""

    name: str
    location: Location
    modules: tuple[nn.Module, ...] = ()
    func: Any = None
    in_forward_mode: bool = field(default_factory=interception.in_forward_mode)
    # For a call inside an installed package, the line of the user's own that led to it.
    entry: Location | None = None

    @property
    def is_custom(self) -> bool:
        return isinstance(self.func, type)


@dataclass(eq=False)
class KernelRun:
    """A kernel that ran, or a value that came from outside.

    At `order` 0 it computes the result of `call`, and at order k the k-th derivative of that.
    """

    name: str
    call: UserCall
    order: int = 0
    shape: tuple[int, ...] = ()
    parents: list["KernelRun"] = field(default_factory=list)
    # The parents whose values came through a tensor that does not require grad.
    untracked: list["KernelRun"] = field(default_factory=list)
    tracked: bool = False
    # The user asked for a constant: by `detach`, or under `no_grad`.
    stopped: bool = False
    # The result is piecewise constant, like a comparison.
    flat: bool = False
    # The call that lost this value's graph without being asked to.
    dropped_by: UserCall | None = None
    # It hides some of its work from finite differences: it draws, or computes outside PyTorch.
    opaque: bool = False
    nan: bool = False
    infinite: bool = False


@dataclass(eq=False)
class InnerDerivative:
    """A derivative taken inside the loss, by autograd or by the gradgrad operator `operator`."""

    call: UserCall
    outputs: list[Tensor]
    inputs: list[Tensor]
    results: list[Tensor | None] = field(default_factory=list)
    operator: str = ""
    # One of the passes that a gradgrad operator makes on its own account.
    internal: bool = False
    # The outputs before any `.sum()`.
    summands: list[Tensor] = field(default_factory=list)
    # How many ops had run when it ended.
    end: int = 0


@dataclass(eq=False)
class Export:
    """A tensor that left for NumPy, for a list or for a Python number."""

    call: UserCall
    source: KernelRun
    is_number: bool
    # In a run that cannot be repeated: its `likeness.images`, and the calls that were given one.
    images: Tensor | None = None
    readers: set[UserCall] = field(default_factory=set)


@dataclass(eq=False)
class BackwardPass:
    """A backward pass that the program is about to make."""

    call: UserCall
    roots: list[Tensor]
    seeds: list[Tensor | None]
    # Whether it is a plain `backward()`, as opposed to a derivative for further use.
    deposits: bool
    # Whether it is after the gradient of the weights.
    trains: bool


@dataclass(eq=False)
class Broadcast:
    """A call that met a column `(N, 1)` with a vector `(N,)`."""

    call: UserCall
    rows: int
    column: KernelRun
    vector: KernelRun
    # Where the column got its axis, if the user added it.
    axis_added: Location | None


def passes_change(op: KernelRun) -> bool:
    """Whether a small change in a parent of `op` is meant to show in its value."""
    return not (op.stopped or op.flat)


def upstream(
    ends: Iterable[KernelRun], through: Callable[[KernelRun], bool] | None = None
) -> set[KernelRun]:
    """`ends` and all that they were computed from, by way of ops that satisfy `through`."""
    found = set(ends)
    waiting = list(found)
    while waiting:
        op = waiting.pop()
        if through is None or through(op):
            fresh = [parent for parent in op.parents if parent not in found]
            found.update(fresh)
            waiting += fresh
    return found


def downstream(
    ops: Iterable[KernelRun],
    starts: Iterable[KernelRun],
    through: Callable[[KernelRun], bool] = passes_change,
) -> set[KernelRun]:
    """`starts` and all that was computed from them, by way of ops that satisfy `through`."""
    found = set(starts)
    for op in ops:
        if not found.isdisjoint(op.parents) and through(op):
            found.add(op)
    return found
