"""Sums of products: gathered into one op, and factored where two products share an operand."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from gradgrad._ir.primitives import AxisStep, Map, Op, Read, Reduce, users_of, whole

# Each addition copies the terms gathered so far, so a longer sum is gathered in pieces.
_MOST_TERMS = 128


def gather_sums(ops: Sequence[Op], exported: Collection[Op]) -> None:
    """Rewrite in place. Only terms that nothing else reads move, and only in sums of sums."""
    users = users_of(ops)
    totals: set[Op] = set()
    for op in ops:
        if not (isinstance(op, Map) and op.function == "add"):
            continue
        terms: list[Read] = []
        private: set[Op] = set()
        for read in op.reads:
            alone = len(users[read.base]) == 1 and read.base not in exported
            if alone and read.base in totals and read.is_permutation(op.shape):
                terms += [term.through(read) for term in read.base.reads]
            else:
                terms.append(read)
        for term in terms:
            alone = len(users[term.base]) == 1 and term.base not in exported
            if alone and isinstance(term.base, Reduce) and term.is_permutation(op.shape):
                private.add(term.base)
        if private or len(terms) > len(op.reads):
            op.reads = tuple(_factored(terms, private))
            if len(op.reads) < _MOST_TERMS:
                totals.add(op)


def _operands(term: Read) -> list[Read]:
    """The operands of a product, over the axes of the sum and then the product's summed axes."""
    product = term.base
    summed = map(AxisStep, range(len(product.shape), len(product.space)))
    access = term._replace(steps=(*term.steps, *summed))
    return [read.through(access) for read in product.reads]


def _factored(terms: list[Read], private: Collection[Op]) -> list[Read]:
    """`a @ w + b @ w` as `(a + b) @ w`."""
    kept: list[Read] = []
    readers: dict[Op, list[int]] = defaultdict(list)  # places in `kept`, by operand
    for term in terms:
        operands = term.base.needs() if term.base in private and len(term.base.reads) == 2 else []
        for i in sorted({i for operand in operands for i in readers[operand]}):
            if (merged := _merged(kept[i], term)) is not None:
                kept[i] = merged
                break
        else:
            for operand in operands:
                readers[operand].append(len(kept))
            kept.append(term)
    return kept


def _merged(first: Read, second: Read) -> Read | None:
    product = first.base
    if product.summed != second.base.summed:
        return None
    ours, theirs = _operands(first), _operands(second)
    shared = next((read for read in ours if read in theirs), None)
    if shared is None:
        return None
    ours.remove(shared)
    theirs.remove(shared)
    shape = tuple(product.shape[step.along or 0] for step in first.steps)
    space = shape + product.summed
    axes = [axis for axis in range(len(space)) if ours[0].moves(axis)]
    if axes != [axis for axis in range(len(space)) if theirs[0].moves(axis)]:
        return None
    axes.sort(key=lambda axis: ours[0].steps[axis].along or 0)  # as the terms lie in memory
    total = Map(
        shape=tuple(space[axis] for axis in axes),
        dtype=product.dtype,
        reads=(ours[0].over(axes), theirs[0].over(axes)),
        function="add",
        rank=second.base.rank,
    )
    # Reusing the first product keeps it known as private to this sum.
    summand = whole(total, [axes.index(a) if a in axes else None for a in range(len(space))])
    product.shape, product.reads, product.rank = shape, (summand, shared), total.rank
    return whole(product, range(len(shape)))
