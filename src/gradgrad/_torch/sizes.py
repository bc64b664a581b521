"""Python source for PyTorch's symbolic sizes."""

import math
from functools import lru_cache
from typing import Any

import sympy
from torch.utils._sympy.functions import FloorDiv, Min
from torch.utils._sympy.printers import PythonPrinter

SIZE_FUNCTIONS: dict[str, Any] = {"math": math}


@lru_cache(maxsize=4096)
def size_source(size: sympy.Basic) -> str:
    return f"({PythonPrinter().doprint(size)})"


def ceil_div(size: Any, divisor: int) -> Any:
    if isinstance(size, int):
        return -(-size // divisor)
    return FloorDiv(size + divisor - 1, divisor)


def at_most(size: Any, limit: int) -> Any:
    return min(size, limit) if isinstance(size, int) else Min(size, limit)
