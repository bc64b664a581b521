"""Evaluating a function as if tensors that it closes over were others."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from gradgrad._effects.walk import leaf_of, nodes_below
from gradgrad._ir.location import user_location
from gradgrad._torch.functorch import batched_as, inside_custom_function, layers, transforms_active
from gradgrad._torch.history import clock, current_checkpoint, recorded_at
from gradgrad._torch.pytree import tensors_in
from gradgrad.errors import DerivativeError

_OWN_STATE = frozenset({Tensor.grad.__get__, Tensor.grad.__set__, Tensor.__hash__})  # type: ignore[union-attr]


class Substitution(TorchFunctionMode):
    """Inside this block, each operator that is given one of `originals` gets its stand-in instead.

    `refusal` words the error for a read that cannot be redirected, given where that read is.
    """

    def __init__(
        self,
        originals: Sequence[Tensor],
        stand_ins: Sequence[Tensor],
        refusal: Callable[[str], str],
    ) -> None:
        super().__init__()
        self.was_read = False
        self._originals, self._refusal = originals, refusal
        self._stand_ins = {id(x): y for x, y in zip(originals, stand_ins, strict=True)}
        self._started = clock()
        self._surroundings = Surroundings()
        self._hits = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _OWN_STATE:
            return func(*args, **kwargs)
        hits = self._hits
        args, kwargs = self._replace(args), {k: self._replace(v) for k, v in kwargs.items()}
        result = func(*args, **kwargs)
        if self._hits > hits and tensors_in(result):
            self.was_read = True
            if place := self._surroundings.hidden_place():
                raise DerivativeError(self._refusal(f"in {place}, at {user_location()}"))
        return result

    def _replace(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replace, value))
        if id(value) in self._stand_ins:
            self._hits += 1
            return self._stand_ins[id(value)]
        if not isinstance(value, Tensor) or not transforms_active():
            return value
        # A transform wraps its arguments where no mode can see it.
        inner = layers(value)[1:]
        if not any(id(x) in self._stand_ins for x in inner):
            return value
        rebatched = batched_as(value, self._replace(inner[0]))
        if rebatched is None:
            raise DerivativeError(self._refusal("as an argument of a `torch.func` transform"))
        return rebatched

    def refuse_missed_reads(self, output: Tensor, *, history: bool) -> None:
        """Raises if `output` reaches an original other than through its stand-in.

        Custom Functions and TorchScript take their arguments where no mode can see them. With
        `history`, a path through a tensor that was computed before the block counts too.
        """
        originals = [x for original in self._originals for x in layers(original)]
        leaves = {id(x) for x in originals if x.grad_fn is None}
        edges = {(x.grad_fn, x.output_nr) for x in originals if x.grad_fn is not None}
        ends = {y.grad_fn for stand_in in self._stand_ins.values() for y in layers(stand_in)}

        def is_earlier(node: Node) -> bool:
            # Each thread counts its own nodes, and a device's thread may be ahead of this one.
            return not self._started <= recorded_at(node) < clock()

        def is_searched(node: Node | None, _: int = 0) -> bool:
            return node is not None and node not in ends and (history or not is_earlier(node))

        roots = filter(is_searched, (y.grad_fn for y in layers(output)))
        for node in nodes_below(roots, is_searched):
            if any(edge in edges or id(leaf_of(edge[0])) in leaves for edge in node.next_functions):
                now = "in a custom Function or TorchScript"
                place = "before the call" if is_earlier(node) else now
                raise DerivativeError(self._refusal(f"{place} ({node.name()})"))


class Surroundings:
    """Tells whether code has since entered a region whose derivative ignores what we do in it."""

    def __init__(self) -> None:
        self._in_function, self._checkpoint = inside_custom_function(), current_checkpoint()

    def hidden_place(self) -> str | None:
        if inside_custom_function() and not self._in_function:
            return "a custom Function"
        if current_checkpoint() is not self._checkpoint:
            return "a checkpointed block"
        return None


@contextmanager
def requiring_grad(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Has autograd follow each of `tensors` for the length of the block, wherever it can."""
    frozen = [] if transforms_active() else [x for x in tensors if not x.requires_grad]
    frozen = [x for x in frozen if not x.is_inference()]
    try:
        for x in frozen:
            x.requires_grad_(True)
        yield
    finally:
        for x in frozen:
            x.requires_grad_(False)
