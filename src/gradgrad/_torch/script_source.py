"""A TorchScript graph, written out as Python. TorchScript's own sizes are always plain numbers."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch

# The operators on numbers, lists and sizes.
_ARITHMETIC = "add sub mul neg eq ne lt le gt ge floordiv pow"
_PYTHON: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"aten::{name}": getattr(math, name) for name in ("sqrt", "exp", "log", "floor", "ceil")},
    **{f"aten::__{name}__": getattr(operator, f"{name}_") for name in ("is", "not", "and", "or")},
    "aten::__isnot__": operator.is_not,
    "aten::__getitem__": operator.getitem,
    "aten::__contains__": operator.contains,
    "aten::__range_length": lambda *bounds: len(range(*bounds)),
    "aten::__derive_index": lambda index, start, step: start + index * step,
    "aten::div": operator.truediv,
    "aten::remainder": operator.mod,
    "aten::list": list,
    "aten::len": len,
    "aten::Int": torch.sym_int,
    "aten::Float": torch.sym_float,
    "aten::Bool": bool,
    "aten::slice": lambda items, start, end, step: items[start:end:step],
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::_set_item": lambda items, index, item: operator.setitem(items, index, item) or items,
    "aten::format": lambda text, *parts: text,
    "prim::min": min,
    "prim::max": max,
    "prim::TupleIndex": operator.getitem,
    "prim::TupleConstruct": lambda *items: items,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::unchecked_cast": lambda item: item,
    "prim::Uninitialized": lambda: None,
}
_OF_A_TENSOR: dict[str, Callable[..., Any]] = {
    "aten::size": lambda x, *axis: x.shape[axis[0]] if axis else list(x.shape),
    "aten::dim": lambda x: x.dim(),
    "aten::numel": lambda x: x.numel(),
    "aten::len": lambda x: x.shape[0],
    "prim::dtype": lambda x: x.dtype,
    "prim::device": lambda x: x.device,
}


class _Untranslatable(Exception):
    pass


class Translation(NamedTuple):
    """`function(attributes(script), *args, **kwargs)` does what `script(*args, **kwargs)` does."""

    function: Callable[..., Any]
    paths: tuple[tuple[str, ...], ...]

    def attributes(self, script: Any) -> list[Any]:
        return [reduce(lambda m, name: m.getattr(name), path, script.owner) for path in self.paths]


def translated(script: Any) -> Translation | None:
    """`None` if the script holds anything that is not in the tables above."""
    try:
        return _PythonWriter(script).translation()
    except _Untranslatable:
        return None


def _fail(*message: Any) -> None:
    raise RuntimeError(str(message[0]))


class _PythonWriter:
    def __init__(self, script: Any) -> None:
        self._script, self._graph = script, script.inlined_graph
        self._lines: list[str] = []
        self._globals: dict[str, Any] = {}
        self._modules: dict[str, tuple[str, ...]] = {}
        self._paths: list[tuple[str, ...]] = []

    def translation(self) -> Translation:
        inputs, arguments = list(self._graph.inputs()), self._script.schema.arguments
        if hasattr(self._script, "owner"):
            self._modules[_name(inputs[0])], inputs, arguments = (), inputs[1:], arguments[1:]
        parameters = [
            a.name + (f"={self._constant(a.default_value)}" if a.has_default_value() else "")
            for a in arguments
        ]
        self._assign(1, inputs, [argument.name for argument in arguments])
        self._block(self._graph, 1)
        self._lines.append(f"    return {_names(self._graph.outputs())[0]}")
        source = "\n".join([f"def run(_attributes, {', '.join(parameters)}):", *self._lines])
        exec(compile(source, "<frozen gradgrad>", "exec"), self._globals)
        return Translation(self._globals["run"], tuple(self._paths))

    def _constant(self, value: Any) -> str:
        name = f"_g{len(self._globals)}"
        self._globals[name] = value
        return name

    def _line(self, depth: int, line: str) -> None:
        self._lines.append("    " * depth + line)

    def _assign(self, depth: int, targets: Any, values: list[str]) -> None:
        self._line(depth, f"[{', '.join(_names(targets))}] = [{', '.join(values)}]")

    def _block(self, block: Any, depth: int) -> None:
        for node in block.nodes():
            kind, given, results = node.kind(), _names(node.inputs()), list(node.outputs())
            if kind == "prim::If":
                for head, branch in zip((f"if {given[0]}:", "else:"), node.blocks(), strict=True):
                    self._line(depth, head)
                    self._block(branch, depth + 1)
                    self._assign(depth + 1, results, _names(branch.outputs()))
            elif kind == "prim::Loop":
                (body,) = node.blocks()
                (index, *carried), going = body.inputs(), f"_going{depth}"
                self._assign(depth, carried, given[2:])
                self._line(depth, f"{going} = {given[1]}")
                self._line(depth, f"for {_name(index)} in range({given[0]}):")
                self._line(depth + 1, f"if not {going}: break")
                self._block(body, depth + 1)
                self._line(depth + 1, f"{going} = {_names(body.outputs())[0]}")
                self._assign(depth + 1, carried, _names(body.outputs())[1:])
                self._assign(depth, results, _names(carried))
            elif kind == "prim::GetAttr" and given[0] in self._modules:
                path = (*self._modules[given[0]], node.s("name"))
                if results[0].type().kind() == "ClassType":
                    self._modules[_name(results[0])] = path
                else:
                    self._assign(depth, results, [f"_attributes[{len(self._paths)}]"])
                    self._paths.append(path)
            elif kind in ("prim::TupleUnpack", "prim::ListUnpack"):
                self._assign(depth, results, [f"*{given[0]}"])
            elif not self._modules.keys().isdisjoint(given):
                raise _Untranslatable
            elif not results:
                self._line(depth, self._value(node, given))
            else:
                self._assign(depth, results, ["*" * (len(results) > 1) + self._value(node, given)])

    def _value(self, node: Any, given: list[str]) -> str:
        kind = node.kind()
        if kind == "prim::Constant":
            value = node.output().toIValue()
            if isinstance(value, torch.Tensor):
                raise _Untranslatable
            return f"[*{self._constant(value)}]" if type(value) is list else self._constant(value)
        if kind == "prim::RaiseException":
            return f"{self._constant(_fail)}({', '.join(given)})"
        if kind == "prim::TupleConstruct" and "NamedTuple" in str(node.output().type()):
            raise _Untranslatable
        types = [value.type().kind() for value in node.inputs()]
        if types[:1] == ["TensorType"] and kind in _OF_A_TENSOR:
            return f"{self._constant(_OF_A_TENSOR[kind])}({', '.join(given)})"
        on_tensors = (
            kind.startswith("aten::") and "TensorType" in types[: 1 + (kind[6:] in _ARITHMETIC)]
        )
        if kind in _PYTHON and (not on_tensors or kind in ("aten::__is__", "aten::__isnot__")):
            return f"{self._constant(_PYTHON[kind])}({', '.join(given)})"
        if not kind.startswith("aten::") or "Tensor" not in node.schema().rpartition("->")[2]:
            raise _Untranslatable
        schema = torch._C.parse_schema(node.schema())
        op = getattr(getattr(torch.ops.aten, kind[6:]), schema.overload_name or "default")
        pairs = zip(schema.arguments, given, strict=False)
        spelled = [f"{a.name}={name}" if a.kwarg_only else name for a, name in pairs]
        return f"{self._constant(op)}({', '.join(spelled)})"


def _name(value: Any) -> str:
    return f"_v{value.unique()}"


def _names(values: Any) -> list[str]:
    return [_name(value) for value in values]
