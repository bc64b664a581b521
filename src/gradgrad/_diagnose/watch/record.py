"""What an evaluation did, and how values flowed through it. An *op* is one `KernelRun`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradgrad._ir.location import Location, is_own_file
from gradgrad._torch import interception

# Ops, and the events between them, are numbered in the order in which they happen.
now = count().__next__


class CodeSite(NamedTuple):
    """The instruction that a frame of the user's is running."""

    code: CodeType
    offset: int
    line: int

    @property
    def location(self) -> Location:
        return Location(self.code.co_filename, self.line)


# The outermost site comes first.
Stack = tuple[CodeSite, ...]


@dataclass(eq=False, slots=True)
class UserCall:
    """A call of a torch function, or of a custom Function's `apply`."""

    name: str
    location: Location
    modules: tuple[nn.Module, ...] = ()
    func: Any = None
    in_forward_mode: bool = field(default_factory=interception.in_forward_mode)
    stack: Stack = ()
    # Whether it was given a float or an array, which may have come from a tensor.
    reads_number: bool = False
    # For a derivative: the writers of what it is by, and the function that the user called for it.
    by: Sequence["KernelRun"] = ()
    spelling: str = ""

    @property
    def entry(self) -> Location | None:
        """For a call inside an installed package, the line of the user's own that led to it."""
        own = [site.location for site in self.stack if is_own_file(site.code.co_filename)]
        return own[-1] if own and not is_own_file(self.location.file) else None

    @property
    def is_custom(self) -> bool:
        return isinstance(self.func, type)


@dataclass(eq=False, slots=True)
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
    # If its result is that of a derivative inside the loss, the order of that derivative.
    derivative: int = 0
    # In a whole program: whether it changes with the weights, deliberate constants aside.
    from_weights: bool = False
    # The latest call to take its result without the graph.
    detached_by: UserCall | None = None
    number: int = field(default_factory=now)


class Evaluation(NamedTuple):
    """A function that the loss differentiates: the writers of its inputs and of its outputs."""

    by: list[KernelRun]
    of: list[KernelRun]
    # A run that cannot be repeated has no use for these, and lets go of them.
    outputs: list[Tensor]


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
    seeds: list[Tensor | None] = field(default_factory=list)
    # The writers of the outputs.
    of: list[KernelRun] = field(default_factory=list)
    order: int = 0
    is_done: bool = False


@dataclass(eq=False)
class Export:
    """A tensor that left for NumPy, for a list or for a Python number."""

    call: UserCall
    source: KernelRun
    is_number: bool
    number: int = field(default_factory=now)


@dataclass(eq=False)
class Sample:
    """The arguments of a call whose derivatives are in doubt, kept to try that call alone."""

    call: UserCall
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The writer of each of the tensors among the arguments.
    writers: list[KernelRun]
    # For each pass in forward mode that was open, the writers of its primals.
    primals: list[list[KernelRun]]
    has_twins: bool


@dataclass(eq=False)
class WatchedPass:
    """A backward pass that the program is about to make."""

    call: UserCall
    roots: list[Tensor]
    seeds: list[Tensor | None]
    # Whether it is a plain `backward()`, as opposed to a derivative for further use.
    deposits: bool = False
    # Whether it is after the gradient of the weights.
    trains: bool = False
    # What the gradient is by. Without these it is by every leaf.
    inputs: list[Tensor] = field(default_factory=list)
    keeps_graph: bool = False
    # Whether a gradgrad operator makes it on its own account.
    internal: bool = False
    # What `autograd.grad` gave, once the pass is over.
    results: list[Tensor | None] = field(default_factory=list)


@dataclass(eq=False)
class Broadcast:
    """A call that met a column `(N, 1)` with a vector `(N,)`."""

    call: UserCall
    rows: int
    column: KernelRun
    vector: KernelRun
    # Where the column got its axis, if the user added it.
    axis_added: Location | None
    # Whether one of the two is a constant that has one value in all its rows.
    is_uniform: bool
    # How a loss function such as `mse_loss` was told to reduce the table.
    reduction: str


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


def parted(stack: Stack, other: Stack) -> Stack:
    """`stack` up to the site at which it leaves the way to `other`."""
    pairs = enumerate(zip(stack, other, strict=False))
    return stack[: next((i + 1 for i, (mine, theirs) in pairs if mine != theirs), None)]
