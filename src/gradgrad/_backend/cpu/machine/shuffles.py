"""Work across the lanes of several vectors.

A shuffle within each 16 bytes of a vector is one quick instruction, and so is one of whole such
blocks. Any other may take several. So each job here is done first within blocks, then among them.
"""

from collections.abc import Sequence

from gradgrad._backend.codegen.code import Reg, joined

_BLOCK_BYTES = 16


def transposed(vectors: Sequence[Reg]) -> list[Reg]:
    """As many vectors as lanes."""
    lanes, block = len(vectors), _BLOCK_BYTES // vectors[0].type.itemsize
    groups = [_turned(vectors[i : i + block], 1) for i in range(0, lanes, block)]
    columns = [_turned(column, block) for column in zip(*groups, strict=True)]
    return [vector for row in zip(*columns, strict=True) for vector in row]


def _turned(vectors: Sequence[Reg], unit: int) -> Sequence[Reg]:
    """Each square of pieces of `unit` lanes transposed, by rounds of perfect shuffles."""
    lanes, half = vectors[0].type.lanes, len(vectors) // 2
    low = [
        side + piece + lane
        for start in range(0, lanes, len(vectors) * unit)
        for piece in range(start, start + half * unit, unit)
        for side in (0, lanes)
        for lane in range(unit)
    ]
    orders = low, [lane + half * unit for lane in low]
    for _ in range(half.bit_length()):
        vectors = [vectors[i].shuffle(o, vectors[i + half]) for i in range(half) for o in orders]
    return vectors


def lane_sums(vectors: Sequence[Reg]) -> Reg:
    """A vector of the sum of each one's lanes."""
    lanes, block = vectors[0].type.lanes, _BLOCK_BYTES // vectors[0].type.itemsize
    return joined(_folded(_folded(vectors, 1, block), block, lanes)).shuffle(range(len(vectors)))


def _folded(vectors: Sequence[Reg], unit: int, span: int) -> Sequence[Reg]:
    """The pieces of `unit` lanes in each `span` added up. Each round halves the vectors."""
    lanes = vectors[0].type.lanes
    evens = [
        side + piece + lane
        for start in range(0, lanes, span)
        for side in (0, lanes)
        for piece in range(start, start + span, 2 * unit)
        for lane in range(unit)
    ]
    odds = [lane + unit for lane in evens]
    for _ in range((span // unit).bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs]
    return vectors
