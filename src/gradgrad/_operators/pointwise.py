"""`taylor`, and the derivatives of a function at each point of a batch.

Cost is counted in passes through the model: Taylor mode takes one for each channel, and reverse
mode one for each output.
"""

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import cache
from itertools import combinations_with_replacement
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradgrad._operators.arguments import (
    complaint,
    require_callable,
    require_count,
    require_field,
    require_real,
)
from gradgrad._operators.evaluation import Evaluated, differentiate, zero_derivative
from gradgrad._taylor import (
    LAPLACIAN,
    MAX_ORDER,
    SLOPES,
    ChannelPlan,
    Jet,
    plan_channels,
    weighted_sum,
)
from gradgrad._torch.functorch import tracing
from gradgrad._torch.nodes import traced_size
from gradgrad._torch.pytree import split_tensors, tree_flatten, tree_unflatten

Result = TypeVar("Result")
Function = Callable[..., Tensor]
Dims = int | Iterable[int] | None

# Past this many coordinates, a tensor for each second derivative costs more calls than it saves.
_FEW_COORDINATES = 6
# Rows times directions in one eager pass. More would only push its tensors out of the cache.
_ROWS_AT_ONCE = 8192


def taylor(f: Callable[[Any], Any], x: Any, v: Any, order: int) -> tuple[Any, ...]:
    """The derivatives 0 to `order` of `f(x + s v)` in `s` at 0, not divided by factorials.

    `x` and `v` are tensors of one shape, or pytrees of such. `f` may mix rows and return a pytree.
    """
    require_callable("taylor", f)
    if (order := require_count("taylor", "order", order, 0)) > MAX_ORDER:
        raise ValueError(complaint("taylor", f"order {order} is past the limit of {MAX_ORDER}"))
    (xs, structure), (vs, v_structure) = tree_flatten(x), tree_flatten(v)
    if structure != v_structure:
        raise ValueError(complaint("taylor", "v must have the structure of x"))
    for point, direction in zip(xs, vs, strict=True):
        for what, value in (("x", point), ("v", direction)):
            require_field("taylor", what, value)
        if point.shape != direction.shape:
            problem = f"v has shape {tuple(direction.shape)}, but x has {tuple(point.shape)}"
            raise ValueError(complaint("taylor", problem))

    def derive(at: Evaluated) -> tuple[Any, ...]:
        ys, rebuild = split_tensors(at.output)
        if not ys:
            problem = f"f must return tensors, not {type(at.output).__name__}"
            raise TypeError(complaint("taylor", problem))
        seeds = [
            {0: b.to(a.dtype, copy=True)} if order else {} for a, b in zip(xs, vs, strict=True)
        ]
        jets = list(zip(at.forward(_along_a_line(order).channels, seeds, ys), ys, strict=True))
        return at.output, *(
            rebuild(jet[k].contiguous() if k in jet else zero_derivative(y) for jet, y in jets)
            for k in range(order)
        )

    return differentiate("taylor", lambda *leaves: f(tree_unflatten(leaves, structure)), xs, derive)


def jacobian(f: Function) -> Function:
    """A function from `x` of shape `(N, *in)` to each row's Jacobian, `(N, *out, *in)`."""
    return _at_each_point("jacobian", f, lambda at: _jacobian(at, at.output).contiguous())


def hessian(f: Function) -> Function:
    """A function from `x` of shape `(N, *in)` to each row's Hessian, `(N, *out, *in, *in)`."""

    def derive(at: Evaluated) -> Tensor:
        n, m = _width(at.inputs[0]), _width(at.output)
        if 0 < n <= _FEW_COORDINATES and (n + 1) * (n + 2) // 2 <= (1 + min(m, n)) * (1 + n):
            return _hessian_by_pairs(at)
        return _jacobian(at, _jacobian(at.intermediate(), at.output)).contiguous()

    return _at_each_point("hessian", f, derive)


def laplacian(
    f: Function,
    *,
    dims: Dims = None,
    samples: int | None = None,
    generator: torch.Generator | None = None,
    full: bool = False,
) -> Callable[..., Any]:
    """A function from `x` of shape `(N, *in)` to the Laplacian of each output, `(N, *out)`.

    The sum runs over the flattened coordinates `dims`. With `samples`, it is an unbiased estimate
    from that many random directions a row. `full` gives `(value, jacobian, laplacian)`, where the
    Jacobian is exact and covers every coordinate.
    """
    directions = _Directions("laplacian", dims, samples, generator)

    def derive(at: Evaluated) -> Any:
        (x,), y = at.inputs, at.output
        (jet,) = at.forward(LAPLACIAN, [directions.seed(x)], [y])
        result = directions.averaged(jet[1]).contiguous() if 1 in jet else zero_derivative(y)
        if not full:
            return result
        complete = dims is None and samples is None and 0 in jet
        return y, (_by_coordinate(jet[0], x) if complete else _jacobian(at, y)).contiguous(), result

    return _at_each_point("laplacian", f, derive)


def divergence(
    f: Function,
    *,
    dims: Dims = None,
    samples: int | None = None,
    generator: torch.Generator | None = None,
) -> Function:
    """A function from `x` of shape `(N, *in)` to the divergence of the field `f`, `(N,)`.

    `f` has a component for each coordinate, or one for each of the flattened coordinates `dims`.
    With `samples`, the result is an unbiased estimate from that many random directions a row.
    """
    directions = _Directions("divergence", dims, samples, generator)

    def derive(at: Evaluated) -> Tensor:
        (x,), y = at.inputs, _flat(at.output)
        n, m, chosen = _width(x), _width(y), directions.coordinates(x)
        if m not in (n, len(chosen)):
            problem = f"f has {m} components for {len(chosen)} coordinates"
            raise ValueError(
                complaint("divergence", f"{problem}; choose the coordinates with dims=")
            )
        if samples is None and m == len(chosen) and (_prefers_reverse(m, m) or at.changing_hook):
            matrix = _jacobian(at, y).flatten(2)
            return weighted_sum(
                [(1, matrix[:, i if m == n else k, i]) for k, i in enumerate(chosen)]
            )
        seed = directions.seed(x)
        if (slopes := _along(at, seed, y)) is None:
            return zero_derivative(y.sum(1))
        along = seed[0].reshape(*seed[0].shape[:2], n)
        along = along if m == n else torch.stack([along[..., i] for i in chosen], -1)
        return directions.averaged((slopes * along.to(y.dtype)).sum(2).sum(0))

    return _at_each_point("divergence", f, derive)


def curl(f: Function) -> Function:
    """A function from `x` to the curl of `f`: `(N, 3)` in three dimensions, `(N,)` in two."""

    def derive(at: Evaluated) -> Tensor:
        shapes = tuple(at.inputs[0].shape[1:]), tuple(at.output.shape[1:])
        if shapes not in (((2,), (2,)), ((3,), (3,))):
            problem = "f must map (N, 2) to (N, 2) or (N, 3) to (N, 3), but a row of shape "
            raise ValueError(complaint("curl", f"{problem}{shapes[0]} gives {shapes[1]}"))
        slopes = _jacobian(at, at.output)
        planes = [(1, 0)] if shapes[0] == (2,) else [(2, 1), (0, 2), (1, 0)]
        turns = [slopes[:, i, j] - slopes[:, j, i] for i, j in planes]
        return torch.stack(turns, 1) if turns[1:] else turns[0]

    return _at_each_point("curl", f, derive)


def _at_each_point(
    name: str, f: Function, derive: Callable[[Evaluated], Result]
) -> Callable[..., Result]:
    require_callable(name, f)

    def checked(at: Evaluated) -> Result:
        (x,), y = at.inputs, require_field(name, "the output of f", at.output)
        if y.dim() == 0 or traced_size(y.shape[0]) != traced_size(x.shape[0]):
            problem = (
                f"f must give a row for each row of x, but shape {tuple(x.shape)} gave "
                f"{tuple(y.shape)}. x is always a batch: for one point pass x[None], and for a "
                "function of one point pass torch.vmap(f)"
            )
            raise ValueError(complaint(name, problem))
        at.rows.refuse_mixing(y)
        return derive(at)

    def operator(x: Tensor, /, *args: Any, **kwargs: Any) -> Result:
        if require_real(name, "x", x).dim() == 0:
            raise ValueError(complaint(name, "x is always a batch; for one point pass x[None]"))
        return differentiate(name, lambda x: f(x, *args, **kwargs), [x], checked)

    operator.__name__ = operator.__qualname__ = name
    return operator


class _Directions:
    """The directions to differentiate along: the chosen axes, or random signs on them."""

    def __init__(self, name: str, dims: Dims, samples: int | None, generator: Any) -> None:
        self._name, self._generator = name, generator
        self._samples = None if samples is None else require_count(name, "samples", samples, 1)
        if generator is not None and not isinstance(generator, torch.Generator):
            raise TypeError(complaint(name, "generator must be a torch.Generator"))
        self._dims = None
        if dims is not None:
            listed = dims if isinstance(dims, Iterable) else [dims]
            self._dims = [require_count(name, "each of dims", d, -(2**63)) for d in listed]
            if not self._dims:
                raise ValueError(complaint(name, "dims is empty; leave it out for all coordinates"))

    def coordinates(self, x: Tensor) -> list[int]:
        n = _width(x)
        if self._dims is None:
            return list(range(n))
        if not all(-n <= d < n for d in self._dims):
            problem = f"dims={self._dims} is out of range for {n} coordinates"
            raise ValueError(complaint(self._name, problem))
        if len(set(chosen := [d % n for d in self._dims])) < len(chosen):
            raise ValueError(complaint(self._name, f"dims={self._dims} names a coordinate twice"))
        return chosen

    def seed(self, x: Tensor) -> dict[int, Tensor]:
        if self._samples is None:
            return _axes(x, None if self._dims is None else self.coordinates(x))
        device = x.device if self._generator is None else self._generator.device
        options = {} if self._generator is None else {"generator": self._generator}
        noise = torch.rand((self._samples, *x.shape), device=device, **options)
        signs = (noise < 0.5).to(x.device, x.dtype) * 2 - 1
        if self._dims is None:
            return {0: signs}
        chosen = set(self.coordinates(x))
        mask = _constant([float(i in chosen) for i in range(_width(x))], x)
        return {0: signs * mask.reshape(x.shape[1:])}

    def averaged(self, total: Tensor) -> Tensor:
        return total if self._samples is None else total / self._samples


def _constant(values: Any, like: Tensor) -> Tensor:
    return torch.tensor(values, dtype=like.dtype, device=like.device)


def _width(tensor: Tensor) -> int:
    return int(prod(tensor.shape[1:]))


def _flat(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.reshape(tensor.shape[0], _width(tensor))


def _axes(x: Tensor, chosen: Sequence[int] | None = None) -> dict[int, Tensor]:
    """A stacked seed with a unit direction for each coordinate, the same in every row."""
    if (n := _width(x)) == 0:
        return {}
    every = torch.arange(n, device=x.device)
    picked = every if chosen is None else torch.tensor(chosen, device=x.device)
    return {0: (picked[:, None] == every).to(x.dtype).reshape(-1, 1, *x.shape[1:])}


def _by_coordinate(slopes: Tensor, x: Tensor) -> Tensor:
    return slopes.movedim(0, -1).reshape((*slopes.shape[1:], *x.shape[1:]))


def _along(at: Evaluated, seed: Jet, y: Tensor) -> Tensor | None:
    """The slope of `y` along each of a stack of directions, or None if it is zero."""
    stacks = list(seed.values())
    if stacks and not tracing():  # A compiled step keeps to the cache by itself.
        if (at_once := _ROWS_AT_ONCE // max(y.shape[0], 1)) <= 1:
            # A stack of one would cost the backward pass a sum for each broadcast.
            line = _along_a_line(1).channels
            jets = [at.forward(line, [{0: direction}], [y])[0] for direction in stacks[0]]
            return torch.stack([jet[0] for jet in jets]) if jets[0] else None
        stacks = list(stacks[0].split(at_once))
    jets = [at.forward(SLOPES, [{0: stack}], [y])[0] for stack in stacks]
    if not jets or not jets[0]:
        return None
    return torch.cat([jet[0] for jet in jets]) if jets[1:] else jets[0][0]


def _prefers_reverse(outputs: int, coordinates: int) -> bool:
    # At equal cost, a few backward passes have less overhead than one stacked pass, and many more.
    return 0 < outputs < coordinates or 0 < outputs == coordinates <= 3


def _jacobian(at: Evaluated, y: Tensor) -> Tensor:
    (x,), m = at.inputs, _width(y)
    shape = (*y.shape, *x.shape[1:])
    if not (_prefers_reverse(m, _width(x)) or (m and at.changing_hook)):
        if (slopes := _along(at, _axes(x), y)) is not None:
            return _by_coordinate(slopes, x)
    else:
        rows = [at.reverse(y, unit.expand(y.shape))[0] for unit in _axes(y)[0].unbind()]
        if found := [row for row in rows if row is not None]:
            return (found[0] if m == 1 else torch.stack(found, 1)).reshape(shape).to(y.dtype)
    return zero_derivative(y).reshape((*y.shape, *(1,) * (x.dim() - 1))).expand(shape)


def _hessian_by_pairs(at: Evaluated) -> Tensor:
    (x,), y = at.inputs, at.output
    n = _width(x)
    plan, channel_of = _pairs(n)
    units = _axes(x)[0].unbind()
    seed = {c: units[v] for c, weights in enumerate(plan.seeds) for v in weights}
    (jet,) = at.forward(plan.channels, [seed], [y])
    channels = [channel_of[min(i, j), max(i, j)] for i in range(n) for j in range(n)]
    zero = None if all(c in jet for c in channels) else zero_derivative(y)
    entries = torch.stack([jet.get(c, zero) for c in channels], -1)  # type: ignore[misc]
    return entries.reshape((*y.shape, *x.shape[1:], *x.shape[1:]))


@cache
def _pairs(n: int) -> tuple[ChannelPlan, dict[tuple[int, ...], int]]:
    pairs = list(combinations_with_replacement(range(n), 2))
    plan = plan_channels([{tuple(map(pair.count, range(n))): Fraction(1)} for pair in pairs])
    return plan, {pair: c for pair, (c,) in zip(pairs, plan.recipes, strict=True)}


@cache
def _along_a_line(order: int) -> ChannelPlan:
    return plan_channels([{(order,): Fraction(1)}])
