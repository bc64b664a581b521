"""Graphs and primitives as text, under the lines of the user's code that they come from."""

import linecache
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from textwrap import indent
from typing import Any

import torch

from gradgrad._ir.graph import Graph, Loop, Node, Size, Value
from gradgrad._ir.location import Location
from gradgrad._ir.primitives import Call, Gather, Given, Join, Number, Op, Read, Reduce

Statement = tuple[str, Location | None]

# Autograd passes these to many operators, and they change no value.
_UNSAID = ("layout", "memory_format", "pin_memory")


def listing(statements: Iterable[Statement]) -> str:
    """The statements, with the user's line as a comment wherever it changes."""
    lines, last = [], None
    for text, where in statements:
        if where is not None and where != last:
            source = linecache.getline(where.file, where.line).strip()
            lines.append(f"# {Path(where.file).name}:{where.line}  {source}".rstrip())
            last = where
        lines.append(text)
    return "\n".join(lines)


def type_text(dtype: torch.dtype, shape: Sequence[Size]) -> str:
    name = str(dtype).removeprefix("torch.")
    for long, short in (("float", "f"), ("complex", "c"), ("int", "i")):
        name = name.replace(long, short)
    return f"{name}[{', '.join(map(str, shape))}]"


def arguments_text(args: Iterable[Any], kwargs: dict[str, Any], atom: Callable[[Any], str]) -> str:
    """`atom` spells whatever is no list or tuple."""

    def text(item: Any) -> str:
        if type(item) in (list, tuple, torch.Size):
            return f"[{', '.join(map(text, item))}]"
        return atom(item)

    return ", ".join([*map(text, args), *(f"{key}={text(item)}" for key, item in kwargs.items())])


class Names(dict[Any, str]):
    """Numbers each thing when it is first looked up."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._numbers = prefix, count()

    def __missing__(self, thing: Any) -> str:
        name = self[thing] = f"{self._prefix}{next(self._numbers)}"
        return name


def operator_text(op: Any) -> str:
    if isinstance(op, Loop):
        return f"loop{'.reverse' * op.reverse}{'.recompute' * op.recompute}"
    return getattr(op, "__name__", type(op).__name__).removesuffix(".default")


def graph_text(graph: Graph, names: Names | None = None) -> str:
    names = Names("v") if names is None else names

    def declared(value: Value | None) -> str:
        return f"{names[value]}: {type_text(value.dtype, value.shape)}" if value else "_"

    def atom(item: Any) -> str:
        return names[item] if isinstance(item, Value) else str(item)

    def statement(node: Node) -> Statement:
        given = {
            k: item for k, item in node.kwargs.items() if item is not None and k not in _UNSAID
        }
        text = f"{operator_text(node.op)}({arguments_text(node.args, given, atom)})"
        if node.results:
            text = f"{', '.join(map(declared, node.results))} = {text}"
        if isinstance(node.op, Loop):
            text += f":\n{indent(graph_text(node.op.body, names), '    ')}"
        return text, node.where

    head = [f"size {symbol}, now {size}" for symbol, size in graph.sizes.items()]
    head += [f"input {declared(value)}" for value in graph.inputs]
    head += [f"constant {declared(value)}" for value in graph.constants]
    body = [listing(map(statement, graph.nodes))] if graph.nodes else []
    return "\n".join([*head, *body, f"return {', '.join(map(atom, graph.outputs))}"])


def primitive_names(ops: Iterable[Op]) -> Names:
    """The same for each stage that is given the same `ops`. A number stands for itself."""
    names = Names("p")
    for op in ops:
        names[op] = f"{op.value:g}" if isinstance(op, Number) else names[op]
    return names


def _index(axis: int) -> str:
    return "ijklmn"[axis] if axis < 6 else f"i{axis}"


def _times(size: Size, index: str) -> str:
    if isinstance(size, int):
        return index if size == 1 else f"{size}*{index}"
    return f"({size})*{index}"


def _element(read: Read, names: Names) -> str:
    """Such as `p3[i, 2*j + 1]`."""
    places = []
    for axis, start in enumerate(read.starts):
        steps = enumerate(read.steps)
        terms = [_times(by, _index(index)) for index, (along, by) in steps if along == axis]
        places.append(" + ".join([*terms, str(start)] if start != 0 or not terms else terms))
    return f"{names[read.base]}[{', '.join(places)}]" if places else names[read.base]


def _definition(op: Op, names: Names) -> str:
    if isinstance(op, Given):
        return f"result {op.call.results.index(op)} of {names[op.call]}" if op.call else "input"
    operands = [_element(read, names) for read in op.reads]
    first = len(op.space) - len(op.summed)
    over = ", ".join(f"{_index(first + i)} < {extent}" for i, extent in enumerate(op.summed))
    over = over and f" for {over}"
    if isinstance(op, Reduce):
        name = "sum" if op.function == "add" else op.function
        return f"{name}({' * '.join(operands)}{over})"
    if isinstance(op, Join):
        operands.append(f"axis={op.axis}")
    if isinstance(op, Gather):
        operands.append(f"entries={op.entries}")
    name = getattr(op, "function", type(op).__name__.lower())
    return f"{name}({', '.join(operands)}{over})"


def primitives_text(ops: Sequence[Op], outputs: Sequence[Op]) -> str:
    """`i`, `j`, ... run over the axes of each result, and then over those that it sums."""
    names = primitive_names(ops)

    def statements() -> Iterator[Statement]:
        for op in ops:
            if isinstance(op, Call):
                operands = ", ".join(names[view.base] for view in op.operands.values())
                yield f"{names[op]} = PyTorch's {operator_text(op.node.op)}({operands})", op.where
            elif not isinstance(op, Number):
                declared = f"{names[op]}: {type_text(op.dtype, op.shape)}"
                yield f"{declared} = {_definition(op, names)}", op.where

    return f"{listing(statements())}\nreturn {', '.join(names[op] for op in outputs)}"
