"""A recording as text, under the lines of the user's code that made its calls."""

import inspect
from collections.abc import Sequence
from textwrap import indent
from typing import Any

from gradgrad._ir.printer import Names, Statement, arguments_text, listing, type_text
from gradgrad._record.nested import Body
from gradgrad._record.ops import Function, NotedOp, Pick
from gradgrad._record.recording import Structure
from gradgrad._record.templates import filled


class _Name(str):
    """Shown without quotes."""

    __repr__ = str.__str__


def recording_text(
    structure: Structure, numbers: Sequence[Any], outputs: Sequence[int], prefix: str = "t"
) -> str:
    names, rest = Names(prefix), iter(numbers)
    statements: list[Statement] = []
    for index, form in enumerate(structure.forms):
        kind = type_text(form.dtype, [next(rest) for _ in form.axes])
        text = f"input {names[-1 - index]}: {kind}{', requires grad' * form.requires_grad}"
        statements.append((text, None))
    for index, (op, args) in enumerate(structure.calls):
        tensors, own = [_Name(names[arg]) for arg in args], [next(rest) for _ in op.scalars]
        text = f"{names[index]} = {_call(op, tensors, own, f'{names[index]}.')}"
        statements.append((text, structure.lines[index] if structure.lines else None))
    return f"{listing(statements)}\nreturn {', '.join(names[place] for place in outputs)}"


def _call(op: NotedOp, tensors: Sequence[str], numbers: Sequence[Any], prefix: str) -> str:
    if isinstance(op, Pick):
        return f"{tensors[0]}[{op.index}]"
    if not isinstance(op, Function):
        return f"{op.name}({arguments_text([*tensors, *numbers], {}, repr)})"
    *args, kwargs = filled(op.template, tensors, numbers)
    if len(args) < 4 or not isinstance(args[1], Body):
        given = {key: item for key, item in kwargs.items() if not _is_default(op.func, key, item)}
        return f"{op.name}({arguments_text(args, given, _atom)})"
    apply, body, free, inner, *operands = args
    text = recording_text(body.structure, inner, body.outputs, prefix)
    call = f"{_atom(apply)}({arguments_text(operands, {'closure': free}, _atom)})"
    return f"{call}:\n{indent(text, '    ')}"


def _atom(item: Any) -> str:
    return getattr(item, "__name__", "").lstrip("_") or repr(item)


def _is_default(func: Any, name: str, value: Any) -> bool:
    """PyTorch's Python functions hand every option on, whether the user gave it or not."""
    parameter = inspect.signature(func).parameters.get(name) if inspect.isfunction(func) else None
    return value is None or (parameter is not None and parameter.default is value)
