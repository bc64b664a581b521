"""Emits the instructions that go point by point: elementwise work, reductions and scatters."""

from collections.abc import Sequence
from contextlib import nullcontext

from gradgrad._backend.codegen.code import ELEMENTS, Int, Reg, Type
from gradgrad._backend.codegen.maths import FUNCTIONS, NEUTRAL, cast, evaluate
from gradgrad._backend.gpu.instructions import (
    THREADS,
    WARP,
    Access,
    AddByIndex,
    Local,
    Sweep,
    Uncovered,
    Written,
)
from gradgrad._backend.gpu.machine.code import INDEX, Element, TilePosition
from gradgrad._backend.gpu.machine.maths import function_table
from gradgrad._ir.sizes import canonical, product
from gradgrad._torch.sizes import ceil_div


def emit_sweep(tile: TilePosition, sweep: Sweep) -> None:
    code, kept = tile.code, sweep.extents[: sweep.kept]
    if sweep.kept < len(sweep.extents):
        _emit_reductions(tile, sweep)
        return

    def point(number: Reg) -> None:
        _at_point(tile, sweep, code.digits(number, kept))

    tile.each(product(kept), point)


def _at_point(tile: TilePosition, sweep: Sweep, indices: Sequence[Int]) -> list[Reg]:
    """Compute the terms, and store the plain outputs. Gives the value for each reduced one."""
    code, row = tile.code, indices[sweep.row]
    element, functions = Element(tile, sweep.extents, indices, row), function_table()
    if unknown := {term[0] for term in sweep.terms} - {*functions, "input", "number", "cast"}:
        raise Uncovered(f"it has the function {min(unknown)}")

    def load(i: int, kind: Type) -> Reg:
        if sweep.lookup is None:
            return element.load(sweep.inputs[i])
        entry = tile.checked_entry(element.load(sweep.inputs[1]), sweep.lookup, tile.is_used(row))
        return (
            element.address(sweep.inputs[0]).at(entry * code.size(sweep.lookup.stride)).load(kind)
        )

    values, reduced = evaluate(code, sweep.terms, 0, load, functions), []
    for output in sweep.outputs:
        value = values[output.term]
        if output.combine in ("store", "clear"):
            _write(tile, element, output, row, value)
        elif output.combine == "rows" and not tile.is_always_full:
            reduced.append(tile.is_used(row).select(value, 0))
        else:
            reduced.append(value)
    return reduced


def _write(tile: TilePosition, element: Element, output: Written, row: Int, value: Reg) -> None:
    address, kind = element.address(output.access), Type(ELEMENTS[output.access.dtype])
    guard = None
    if output.combine == "clear":
        guard = tile.is_used(row) ^ 1
    elif output.access.is_by_row and not tile.is_always_full:
        guard = tile.is_used(row)
    with nullcontext() if guard is None else tile.code.when(guard):
        value = value if value.type == kind else cast(value, kind)
        address.store(address.load(kind) + value if output.combine == "rows" else value)


def _emit_reductions(tile: TilePosition, sweep: Sweep) -> None:
    """Each of `lanes` threads reduces every `lanes`-th value, and then they combine their parts.

    The threads of one result are `spacing` apart. All threads of a warp stay together, since they
    exchange registers; those that have no result just reduce nothing.
    """
    code, lanes, spacing = tile.code, sweep.lanes, sweep.spacing
    kept, reduced = sweep.extents[: sweep.kept], sweep.extents[sweep.kept :]
    outputs = [output for output in sweep.outputs if output.combine != "store"]
    names = ["add" if output.combine == "rows" else output.combine for output in outputs]
    if unknown := {*names} - {*NEUTRAL}:
        raise Uncovered(f"it has the reduction {min(unknown)}")
    together = THREADS if sweep.exchanges else WARP
    count = ceil_div(ceil_div(product(kept), spacing) * spacing * lanes, together) * together

    def combined(totals: Sequence[Reg], values: Sequence[Reg]) -> list[Reg]:
        return [FUNCTIONS[f](a, b) for f, a, b in zip(names, totals, values, strict=True)]

    def result(number: Reg) -> None:
        lane = number // spacing % lanes
        position = number // (spacing * lanes) * spacing + number % spacing
        exists = position < code.count(product(kept))
        indices = code.digits(position, kept)

        def step(turn: Int, *totals: Reg) -> list[Reg]:
            inner = code.digits(lane + turn * lanes, reduced)
            return combined(totals, _at_point(tile, sweep, [*indices, *inner]))

        kinds = [Type(ELEMENTS[sweep.terms[output.term][1]]) for output in outputs]
        starts = [code.constant(NEUTRAL[f], kind) for f, kind in zip(names, kinds, strict=True)]
        values = code.count(product(reduced))
        if isinstance(values, int) and values <= lanes:
            totals = code.either(exists & (lane < values), lambda: step(0, *starts), starts)
        else:
            # Unrolling a short body lets several of its loads be in flight at once.
            loop = code.loop if len(sweep.terms) <= 4 else code.rolled_loop
            totals = loop(exists.select((values - lane + (lanes - 1)) // lanes, 0), step, starts)
        distance = spacing
        while distance < min(spacing * lanes, WARP):
            totals = combined(totals, [code.from_lane(total, distance) for total in totals])
            distance *= 2
        slots = [_slot(tile, sweep, *pair) for pair in zip(sweep.exchanges, outputs, strict=False)]
        if slots:
            for slot, total in zip(slots, totals, strict=True):
                slot.store(total)
            code.barrier()
        with code.when(exists & lane.eq(0)):
            for apart in range(WARP, spacing * lanes, WARP):
                others = zip(slots, kinds, strict=True)
                totals = combined(totals, [s.at(apart * k.itemsize).load(k) for s, k in others])
            full = [*indices, *[0] * len(reduced)]
            element = Element(tile, sweep.extents, full, full[sweep.row])
            for output, total in zip(outputs, totals, strict=True):
                _write(tile, element, output, full[sweep.row], total)
        if slots and count != THREADS:
            code.barrier()  # The next turn writes the same slots.

    tile.each(canonical(count), result, from_thread_zero=bool(sweep.exchanges))


def _slot(tile: TilePosition, sweep: Sweep, exchange: Local, output: Written) -> Reg:
    dtype = sweep.terms[output.term][1]
    access = Access(exchange, dtype, 0, (dtype.itemsize,))
    return Element(tile, [THREADS], [tile.code.thread()]).address(access)


def emit_add_by_index(tile: TilePosition, scatter: AddByIndex) -> None:
    code, extents = tile.code, scatter.extents
    kept, summed = extents[: scatter.kept], extents[scatter.kept : -1]

    def column(number: Reg) -> None:
        owner, *indices = code.digits(number, [scatter.owners, *kept])

        def add(inner: Sequence[Int], row: Int) -> None:
            element = Element(tile, extents, [*indices, *inner, row], row)
            index = element.load(scatter.index)
            entry = tile.checked_entry(index, scatter.lookup, tile.is_used(row))
            with code.when((entry & (scatter.owners - 1)).convert("trunc", INDEX).eq(owner)):
                value = element.load(scatter.values)
                total = element.address(scatter.table).at(entry * code.size(scatter.lookup.stride))
                total.store(total.load(value.type) + value)

        def all_rows(point: Int) -> None:
            inner = code.digits(point, summed)
            code.rolled_loop(tile.rows, lambda row: add(inner, row))

        code.rolled_loop(code.count(product(summed)), all_rows)

    tile.each(product([scatter.owners, *kept]), column)
