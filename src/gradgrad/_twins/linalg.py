"""Linear algebra whose reverse rule is wrong."""

from typing import Any

import torch
from torch import Tensor

from gradgrad._autodiff.registry import twin_of
from gradgrad._twins.precision import undifferentiated

# Determinants up to this size are written out.
_SMALL = 3


@twin_of(torch.linalg.det, torch.det, Tensor.det)
def det(input: Any = None, *, A: Any = None) -> Any:
    """PyTorch's rule inverts the matrix, or else differentiates its singular vectors.

    Neither works near a singular matrix, though the determinant is a polynomial. So rotate the
    smallest singular values into a corner, invert only the rest, and write the corner out.
    """
    matrix = A if input is None else input
    size = matrix.shape[-1] if matrix.dim() > 1 and matrix.shape[-1] == matrix.shape[-2] else 0
    if (
        size == 0
        or matrix.element_size() < 4
        or not (matrix.is_floating_point() or matrix.is_complex())
    ):
        return NotImplemented
    if size <= _SMALL:
        return _written_out(matrix)
    with torch.autocast(matrix.device.type, enabled=False):
        value, again = undifferentiated(torch.linalg.det, matrix), _by_rotation(matrix)
    # Elimination gives the more accurate value where rows differ much in scale.
    return (value + (again - again.detach())).where(value.isfinite() & again.isfinite(), again)


def _written_out(matrix: Tensor) -> Tensor:
    def expand(rows: list[tuple[Tensor, ...]]) -> Tensor:
        if len(rows) == 1:
            return rows[0][0].clone()
        terms = [
            entry * expand([row[:i] + row[i + 1 :] for row in rows[1:]])
            for i, entry in enumerate(rows[0])
        ]
        return sum(terms[2::2], terms[0]) - sum(terms[3::2], terms[1])

    return expand([row.unbind(-1) for row in matrix.unbind(-2)])


def _by_rotation(matrix: Tensor) -> Tensor:
    left, values, right = torch.linalg.svd(matrix.detach().nan_to_num(0, 0, 0))
    rotated = left.mH @ matrix @ right.mH
    rest = matrix.shape[-1] - _SMALL
    # Past a nullity of `_SMALL`, lift the exact zeros by less than rounding would.
    largest = values[..., :1].masked_fill(values[..., :1] == 0, 1)
    lift = torch.finfo(values.dtype).eps * largest * (values[..., :rest] == 0)
    block = rotated[..., :rest, :rest] + lift.diag_embed()
    solved = torch.linalg.solve_ex(block, rotated[..., :rest, rest:])[0]
    corner = rotated[..., rest:, rest:] - rotated[..., rest:, :rest] @ solved
    sign, logarithm = torch.linalg.slogdet(block)
    turn = torch.linalg.slogdet(left @ right)[0]
    return turn * sign * logarithm.exp() * _written_out(corner)


@twin_of(torch.linalg.lstsq)
def lstsq(input: Tensor, b: Tensor, rcond: float | None = None, *, driver: Any = None) -> Any:
    """It returns its singular values as constants."""
    if driver not in ("gelsd", "gelss"):
        return NotImplemented
    found = torch.linalg.lstsq(input, b, rcond, driver=driver)
    values = torch.linalg.svdvals(input).expand(found.singular_values.shape)
    return type(found)((*found[:3], values))
