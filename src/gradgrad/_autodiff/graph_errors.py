"""PyTorch's graph errors, retold with the line that built the derivative and the cure.

A derivative built by gradgrad carries a note on its autograd node. Nothing reads the notes until a
backward pass fails, and a pass that has nothing to do with gradgrad fails just as it always did.
The engine is wrapped only inside a block, and for as long as a graph with a note is alive.
"""

import re
import threading
from collections.abc import Callable, Sequence
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor
from torch.autograd.graph import Node

from gradgrad._autodiff.examined import examiner
from gradgrad._autodiff.patches import Patches
from gradgrad._effects.walk import nodes_below
from gradgrad._ir.location import Location, current_line, is_user_file, user_location
from gradgrad._torch import engine
from gradgrad._torch.functorch import tracing, unwrapped
from gradgrad._torch.history import recorded_at
from gradgrad._torch.hooks import running_pass
from gradgrad._torch.pytree import tensors_in
from gradgrad.errors import DerivativeError, NotDifferentiableError, StaleGraphError

Result = TypeVar("Result")

_NOTE = "gradgrad"


class KnownError(NamedTuple):
    """One of PyTorch's errors. `{what}` stands for the operator that its message names."""

    pattern: str
    error: type[DerivativeError]
    cause: str
    cure: str


FREED = KnownError(
    r"backward through the graph a second time",
    StaleGraphError,
    "An earlier backward pass has freed this graph.",
    "Take the derivative again on every step, inside the loop:\n"
    "    for step in range(steps):\n"
    "        slope = gg.grad(model)(x)\n"
    "        loss(slope).backward()\n"
    "To use one graph for two losses, add them and call `backward()` once, or give the first "
    "pass `retain_graph=True` or `create_graph=True`.",
)
CHANGED = KnownError(
    r"modified by an inplace operation",
    StaleGraphError,
    "A tensor that this graph saved has since been changed in place: a parameter by "
    "`optimizer.step()`, or another tensor by an operator such as `+=`.",
    "Take the derivative again after each step, and call `backward()` before the next. "
    "`retain_graph=True` does not help. For other tensors, write `y = y + z` for `y += z`.",
)
UNUSED = KnownError(
    r"appears to not have been used in the graph",
    DerivativeError,
    "The output was not computed from the tensor that it is differentiated by.",
    "Differentiate by the very tensor that went into the model. Where the derivative is truly "
    "zero, `gg.grad(f)(x)` gives zeros.",
)
LATE_SLICE = UNUSED._replace(
    cause="The derivative is by a slice or a copy that was made apart from the forward pass, so "
    "the output does not depend on it.",
    cure="Differentiate by the whole input, and slice the result:\n"
    "    u_x = torch.autograd.grad(u.sum(), xt, create_graph=True)[0][:, :1]\n"
    'or name the columns: `gg.partials(model, "x t -> u", "u_x")(xt)`.',
)
NO_GRAPH = KnownError(
    r"element \d+ of tensors does not require grad",
    DerivativeError,
    "The tensor being differentiated has no graph. It is a derivative taken without "
    "`create_graph=True`, a constant, or the work of `no_grad` or `inference_mode`.",
    "Give the earlier derivative `create_graph=True`. Or use `gg.grad(f)(x)`, which works in "
    "every grad mode and gives zeros for a constant.",
)
NOT_TRACKED = KnownError(
    r"differentiated Tensor.* does not require grad",
    DerivativeError,
    "The tensor that the derivative is by does not require grad.",
    "Write `x = x.detach().requires_grad_()` before the forward pass, or use `gg.grad(f)(x)`.",
)
NO_RULE = KnownError(
    r"derivative for '?(?P<what>[\w:. ]+?)'? (?:with .*)?is not implemented",
    NotDifferentiableError,
    "PyTorch has no derivative for `{what}`.",
    "Write the operator in differentiable torch operations, and hand that to "
    "`gg.register(op, replacement)`.",
)
NO_FORWARD_RULE = NO_RULE._replace(
    pattern=r"forward AD with (?P<what>\S+) that does not support it",
    cause="PyTorch has no forward-mode derivative for `{what}`.",
    cure="Use `gg.jvp`, which needs only reverse mode. Or write the operator in other torch "
    "operations, and hand that to `gg.register(op, replacement)`.",
)
NO_THIRD_RULE = NO_RULE._replace(
    pattern=r"(?P<what>\w+) does not support 3rd\+ order derivatives",
    cause="PyTorch has no third derivative for `{what}`.",
    cure="Run the forward pass inside `gg.higher_order()`.",
)
NO_BATCHING_RULE = NO_RULE._replace(
    pattern=r"Batching rule not implemented for (?P<what>[\w:]+)",
    cause="PyTorch cannot run `{what}` under `vmap`.",
)
ONCE = NO_RULE._replace(
    pattern=r"differentiate twice a function that was marked with @once_differentiable",
    cause="A custom Function marked `once_differentiable` is differentiated twice.",
)
NUMPY = KnownError(
    r"Can't call numpy\(\) on Tensor that requires grad",
    NotDifferentiableError,
    "No derivative can follow a tensor into NumPy.",
    "Write the step in torch operations. Use `.detach().numpy()` only for values that the loss "
    "should treat as constants.",
)
OLD_STYLE = KnownError(
    r"autograd.Function with functorch transforms",
    DerivativeError,
    "Under `torch.func`, a custom Function without `setup_context` is called through an alias of "
    "its `apply`, where gradgrad cannot adapt it.",
    "Write `MyFunction.apply(x)` at the call, or `alias = lambda x: MyFunction.apply(x)`.",
)
SPARSE = KnownError(
    r"Sparse (?P<what>[CB]S[RC]) tensors do not have (strides|is_contiguous)",
    DerivativeError,
    "`torch.func` cannot take a {what} tensor here.",
    "Close over the matrix, keep it constant and multiply by `matrix @ x`. Or use `gg.grad` "
    "outside any transform.",
)
_FAULTS = (
    OLD_STYLE,
    SPARSE,
    FREED,
    CHANGED,
    UNUSED,
    NO_GRAPH,
    NOT_TRACKED,
    NO_RULE,
    NO_FORWARD_RULE,
    NO_THIRD_RULE,
    NO_BATCHING_RULE,
    ONCE,
    NUMPY,
)


class Origin(NamedTuple):
    """What built a derivative, and where."""

    builder: str
    location: Location
    lease: object  # On the engine's wrapper, which reads the note.


class Diagnosis(NamedTuple):
    fault: KnownError
    operator: str
    origin: Origin | None

    @property
    def cause(self) -> str:
        return self.fault.cause.format(what=self.operator)


def built(name: str, result: Result) -> Result:
    """Note on each tensor of `result` that `gg.<name>` built it, on the user's current line."""
    _note(f"gg.{name}", [result] if isinstance(result, Tensor) else tensors_in(result))
    if (examine := examiner.get()) is not None:
        examine(name, result)
    return result


def diagnose(
    error: BaseException, roots: Sequence[Any] = (), inputs: Sequence[Any] = ()
) -> Diagnosis | None:
    """Which graph error this is, if any. A failed backward pass gives its roots and inputs."""
    if not isinstance(error, RuntimeError) or isinstance(error, DerivativeError):
        return None
    for fault in _FAULTS:
        if match := re.search(fault.pattern, str(error)):
            nodes = list(nodes_below(map(engine.node_of, roots)))
            if fault is UNUSED and any(_is_late_slice(x, nodes) for x in inputs):
                fault = LATE_SLICE
            return Diagnosis(fault, match.groupdict().get("what", ""), _origin(fault, nodes))
    return None


class _Translating(threading.local):
    depth = 0


_thread = _Translating()


class ErrorTranslation:
    """Inside this block, graph errors are ours, and derivatives get their notes."""

    def __enter__(self) -> None:
        self._lease = _engine.lease()
        _thread.depth += 1

    def __exit__(
        self, kind: Any, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        __tracebackhide__ = True
        _thread.depth -= 1
        del self._lease
        if error is None or traceback is None:
            return
        if isinstance(error, DerivativeError):
            _last_user_entry(traceback).tb_next = None
        elif diagnosis := diagnose(error):
            frame = _last_user_entry(traceback)
            file = frame.tb_frame.f_code.co_filename
            here = Location(file, frame.tb_lineno) if is_user_file(file) else user_location()
            line = TracebackType(None, frame.tb_frame, frame.tb_lasti, frame.tb_lineno)
            raise _retold(error, diagnosis, here).with_traceback(line) from error


def engine_lease() -> object:
    """For a part of a graph that needs the engine wrapped when a backward pass reaches it."""
    # A program keeps its traced graph for good, and no pass of the user's goes through that.
    return None if tracing() else _engine.lease()


def _run_backward(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    roots, inputs = engine.run_arguments(args, kwargs)
    try:
        with running_pass(roots):
            gradients = run(*args, **kwargs)
    except RuntimeError as error:
        diagnosis = diagnose(error, roots, inputs)
        if diagnosis is None or not (_thread.depth or diagnosis.origin):
            raise
        raise _retold(error, diagnosis, user_location()) from error
    if gradients and _thread.depth:
        _note("autograd", gradients)
        if not kwargs.get("keep_graph", args[2] if args[2:] else True):
            _note_freed(roots)
    return gradients


_engine = Patches()
_engine.add(*engine.ENGINE, partial(engine.WrappedEngine, _run_backward))


def _note(builder: str, tensors: Sequence[Tensor | None]) -> None:
    origin = None
    for tensor in tensors:
        if tensor is not None and (node := unwrapped(tensor).grad_fn) is not None:
            origin = origin or Origin(
                builder, current_line.get() or user_location(), engine_lease()
            )
            engine.notes_of(node)[_NOTE] = origin


def _note_freed(roots: Sequence[Any]) -> None:
    """A derivative without a graph has no node for a note, so the graph that it freed gets one."""
    origin = Origin("autograd", user_location(), engine_lease())
    for node in nodes_below(map(engine.node_of, roots)):
        # The node of a leaf outlives this graph.
        if node.next_functions:
            engine.notes_of(node).setdefault(_NOTE, origin)


def _origin(fault: KnownError, nodes: list[Node]) -> Origin | None:
    """The derivative that the fault can best be traced to. `nodes` has the nearest first."""
    noted = [node for node in nodes if _NOTE in engine.notes_of(node)]
    if noted and fault.error is StaleGraphError:
        stale = {node for node in nodes if re.search(fault.pattern, engine.unpacking_error(node))}
        outermost, covered = [], set[Node]()
        for node in noted:
            if node not in covered:
                below = set(nodes_below([node]))
                covered |= below
                outermost += [node] if below & stale else []
        # The failed pass has itself freed any newer derivative that it got through.
        noted = sorted(outermost, key=recorded_at)
    return engine.notes_of(noted[0])[_NOTE] if noted else None


def _is_late_slice(x: Any, nodes: list[Node]) -> bool:
    """Whether `x` is outside the graph, though made straight from something inside it."""
    node, used = engine.node_of(x), set(nodes)
    if node in used:
        return False
    return any(parent in used for parent in list(nodes_below([node]))[:4])


def _retold(error: BaseException, diagnosis: Diagnosis, here: Location) -> DerivativeError:
    origin = diagnosis.origin
    lines = [f"{here}: {diagnosis.cause}"]
    if origin is not None and diagnosis.fault not in (UNUSED, LATE_SLICE):
        lines.append(
            f"The graph holds a derivative built by {origin.builder} at {origin.location}."
        )
    # Code and searches that look for PyTorch's own words still find them.
    said = re.split(r"\.\s|\n", str(error), maxsplit=1)[0]
    return diagnosis.fault.error("\n".join([*lines, diagnosis.fault.cure, f"PyTorch said: {said}"]))


def _last_user_entry(traceback: TracebackType) -> TracebackType:
    """The last entry on a line of the user's, or else the second, just inside the operator."""
    last = traceback.tb_next or traceback
    entry: TracebackType | None = traceback
    while entry is not None:
        if is_user_file(entry.tb_frame.f_code.co_filename):
            last = entry
        entry = entry.tb_next
    return last
