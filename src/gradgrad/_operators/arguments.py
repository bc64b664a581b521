"""Checks of the arguments of every public operator and loss."""

from typing import Any

from torch import Tensor

from gradgrad._ir.location import user_location


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        return f"a tensor of {dtype} with shape {tuple(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a value of type {type(value).__name__}"


def complaint(name: str, problem: str) -> str:
    return f"{user_location()}: gg.{name}: {problem}"


def require_callable(operator: str, f: object, name: str = "f") -> None:
    if not callable(f):
        raise TypeError(
            f"{user_location()}: {operator} takes a function as `{name}`, and got {describe(f)}. "
            "Pass the function that computes the value, not the value."
        )


def require_field(name: str, what: str, value: Any) -> Tensor:
    """`value`, which holds real or complex numbers."""
    is_complex = isinstance(value, Tensor) and value.is_complex()
    return value if is_complex else require_real(name, what, value)


def require_real(name: str, what: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(complaint(name, f"{what} must be a tensor, not {type(value).__name__}"))
    if not value.is_floating_point():
        problem = f"{what} must hold real floating-point numbers, not {value.dtype}"
        raise TypeError(complaint(name, problem))
    return value


def require_count(name: str, what: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(complaint(name, f"{what} must be an integer, not {type(value).__name__}"))
    if (count := value.__index__()) < least:
        raise ValueError(complaint(name, f"{what} must be at least {least}, not {count}"))
    return count
