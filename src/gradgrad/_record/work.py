"""What a call costs in eager mode, and how much a program saves, counted from its operators.

A run has to repeat to the bit, so these counts decide what is compiled, and no clock. They are in
microseconds of a nominal processor, and only need to be right to within a factor of two or so.
"""

from typing import NamedTuple

_OPERATOR = 5.0  # Python, dispatch and autograd, for each operator.
BYTES_PER_MICROSECOND = 4e3
_FLOPS_PER_MICROSECOND = 8e4
# A program saves an operator's overhead and about half of the passes over memory. Products it
# hardly speeds up.
_SAVED_OF_MEMORY, _SAVED_OF_PRODUCTS = 0.5, 0.1
_PROBE, _PROBED_OPERATOR = 3000.0, 300.0


class Work(NamedTuple):
    eager: float
    saved: float


NO_WORK = Work(0.0, 0.0)


class _Probing:
    """The nominal time that this process has spent on probes."""

    total = 0.0

    def count(self, operators: int) -> None:
        self.total += _PROBE + operators * _PROBED_OPERATOR


PROBED = _Probing()


def work(operators: int, written: int, flops: int) -> Work:
    overhead = operators * _OPERATOR
    memory, products = written / BYTES_PER_MICROSECOND, flops / _FLOPS_PER_MICROSECOND
    saved = overhead + _SAVED_OF_MEMORY * memory + _SAVED_OF_PRODUCTS * products
    return Work(overhead + memory + products, saved)
