"""A small writer of LLVM's text form, with operators on values and structured loops."""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

ELEMENTS = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.bool: "i1",
}
_SUFFIXES = {"float": "f32", "double": "f64", "ptr": "p0"}
_BYTES = {"float": 4, "double": 8, "i64": 8, "i32": 4, "i8": 1, "i1": 1, "ptr": 8}


class Type(NamedTuple):
    element: str
    lanes: int = 0  # 0: not a vector

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def itemsize(self) -> int:
        return _BYTES[self.element]

    @property
    def suffix(self) -> str:
        return (f"v{self.lanes}" if self.lanes else "") + _SUFFIXES.get(self.element, self.element)

    def of(self, element: str) -> "Type":
        return Type(element, self.lanes)


INT, POINTER, VOID = Type("i64"), Type("ptr"), Type("void")


def _operator(
    of_floats: str, of_integers: str, swapped: bool = False
) -> Callable[["Reg", Any], "Reg"]:
    def method(self: "Reg", other: Any) -> "Reg":
        left, right = (self.like(other), self) if swapped else (self, self.like(other))
        operation = of_floats if self.type.is_float else of_integers
        result = self.type.of("i1") if "cmp" in operation else self.type
        return self.code.value(result, f"{operation} {left}, {right.name}")

    return method


@dataclass(frozen=True, eq=False)
class Reg:
    code: "Emitter"
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Any) -> "Reg":
        return other if isinstance(other, Reg) else self.code.constant(other, self.type)

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", swapped=True)
    __floordiv__, __rfloordiv__ = _operator("", "udiv"), _operator("", "udiv", swapped=True)
    __mod__, __rmod__ = _operator("", "urem"), _operator("", "urem", swapped=True)
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr")
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lt__, __gt__ = _operator("fcmp olt", "icmp slt"), _operator("fcmp ogt", "icmp sgt")
    __le__, __ge__ = _operator("fcmp ole", "icmp sle"), _operator("fcmp oge", "icmp sge")
    eq, ne = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")

    def __neg__(self) -> "Reg":
        return self.code.value(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def convert(self, how: str, to: Type) -> "Reg":
        return self if to == self.type else self.code.value(to, f"{how} {self} to {to}")

    def intrinsic(self, name: str, *others: Any) -> "Reg":
        arguments = [self, *map(self.like, others)]
        return self.code.call(self.type, f"llvm.{name}.{self.type.suffix}", arguments)

    def fma(self, times: Any, plus: Any) -> "Reg":
        return self.intrinsic("fmuladd", times, plus)

    def select(self, chosen: Any, otherwise: Any) -> "Reg":
        model = chosen if isinstance(chosen, Reg) else otherwise
        return self.code.value(
            model.type, f"select {self}, {model.like(chosen)}, {model.like(otherwise)}"
        )

    def shuffle(self, lanes: Sequence[int], other: "Reg | None" = None) -> "Reg":
        """The given lanes of this vector followed by `other`."""
        if list(lanes) == list(range(self.type.lanes)):
            return self
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.code.value(
            Type(self.type.element, len(lanes)), f"shufflevector {self}, {other or self}, {mask}"
        )

    def lane(self, index: Any) -> "Reg":
        return self.code.value(
            Type(self.type.element), f"extractelement {self}, {self.code.integer(index)}"
        )

    def with_lane(self, index: Any, value: "Reg") -> "Reg":
        return self.code.value(
            self.type, f"insertelement {self}, {value}, {self.code.integer(index)}"
        )

    def splat(self, lanes: int) -> "Reg":
        one = self.code.constant(0, Type(self.type.element, 1)).with_lane(0, self)
        return one.shuffle([0] * lanes)

    def pieces(self, lanes: int) -> list["Reg"]:
        return [self.shuffle(range(i, i + lanes)) for i in range(0, self.type.lanes, lanes)]

    def at(self, offset: Any) -> "Reg":
        """This pointer, `offset` bytes on."""
        if isinstance(offset, int) and not offset:
            return self
        return self.code.value(self.type, f"getelementptr i8, {self}, {self.code.integer(offset)}")

    def load(self, kind: Type, mask: "Reg | None" = None) -> "Reg":
        if kind.element == "i1":  # a byte each in memory
            return self.load(kind.of("i8"), mask).ne(0)
        if mask is None:
            return self.code.value(kind, f"load {kind}, {self}, align {kind.itemsize}")
        arguments = [self, self.code.constant(1, Type("i32")), mask, self.code.constant(0, kind)]
        return self.code.call(kind, f"llvm.masked.load.{kind.suffix}.p0", arguments)

    def prefetch(self) -> None:
        """Start to bring the line at this pointer into the fastest cache. It cannot fault."""
        flags = [self.code.constant(flag, Type("i32")) for flag in (0, 3, 1)]  # read, keep, data
        self.code.call(VOID, "llvm.prefetch.p0", [self, *flags])

    def store(self, value: "Reg", mask: "Reg | None" = None) -> None:
        if value.type.element == "i1":
            value = value.convert("zext", value.type.of("i8"))
        if mask is None:
            self.code.line(f"store {value}, {self}, align {value.type.itemsize}")
        else:
            arguments = [value, self, self.code.constant(1, Type("i32")), mask]
            self.code.call(VOID, f"llvm.masked.store.{value.type.suffix}.p0", arguments)


Int = Reg | int


def joined(vectors: Sequence[Reg]) -> Reg:
    """Vectors of one type, end to end."""
    first, *rest = vectors
    for vector in rest:
        have, more = first.type.lanes, vector.type.lanes
        padded = vector.shuffle([min(lane, more - 1) for lane in range(have)])
        first = first.shuffle(range(have + more), padded)
    return first


class Emitter:
    """One module, written a function at a time."""

    def __init__(self) -> None:
        self._declared: dict[str, str] = {}
        self._lines: list[str] = []
        self._count = 0
        self._block = ""

    def __str__(self) -> str:
        return "\n".join([*self._declared.values(), *self._lines])

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def line(self, text: str) -> None:
        self._lines.append(text)

    def _start(self, block: str) -> None:
        self._block = block
        self.line(f"{block}:")

    def value(self, kind: Type, text: str) -> Reg:
        name = f"%{self._fresh()}"
        self.line(f"{name} = {text}")
        return Reg(self, kind, name)

    def constant(self, number: Any, kind: Type) -> Reg:
        if kind.element == "float":
            number = torch.tensor(number, dtype=torch.float32, device="cpu").item()
        text = f"0x{struct.pack('>d', number).hex()}" if kind.is_float else str(int(number))
        return Reg(self, kind, f"splat ({kind.element} {text})" if kind.lanes else text)

    def integer(self, number: Int) -> Reg:
        return number if isinstance(number, Reg) else self.constant(number, INT)

    def first_lanes(self, count: Int, lanes: int) -> Reg:
        """A mask of the lanes below `count`."""
        bounded = self.integer(count).intrinsic("smin", lanes).intrinsic("smax", 0)
        numbers = f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>"
        limit = bounded.convert("trunc", Type("i32")).splat(lanes)
        return Reg(self, limit.type, numbers) < limit

    def call(self, result: Type, function: str | Reg, arguments: Sequence[Reg]) -> Reg:
        if isinstance(function, str):
            kinds = ", ".join(str(argument.type) for argument in arguments)
            self._declared[function] = f"declare {result} @{function}({kinds}) nounwind"
        callee = f"@{function}" if isinstance(function, str) else function.name
        text = f"call {result} {callee}({', '.join(map(str, arguments))})"
        if result == VOID:
            self.line(text)
            return Reg(self, VOID, "")
        return self.value(result, text)

    @contextmanager
    def function(self, name: str, *kinds: Type) -> Iterator[list[Reg]]:
        parameters = [Reg(self, kind, f"%{self._fresh()}") for kind in kinds]
        self.line(f"define void @{name}({', '.join(map(str, parameters))}) nounwind {{")
        self._start(self._fresh())
        yield parameters
        self.line("ret void\n}")

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        inside, after = self._fresh(), self._fresh()
        self.line(f"br {condition}, label %{inside}, label %{after}")
        self._start(inside)
        yield
        self.line(f"br label %{after}")
        self._start(after)

    def loop(
        self,
        count: Int,
        body: Callable[..., Sequence[Reg] | None],
        carried: Sequence[Reg] = (),
        metadata: str = "",
    ) -> list[Reg]:
        """`carried = body(i, *carried)` for each `i` below `count`."""
        if isinstance(count, int) and count <= 1:
            return list(body(0, *carried) or ()) if count == 1 else list(carried)
        before, inside, after = self._block, self._fresh(), self._fresh()
        starts = [self.integer(0), *carried]
        self.line(f"br {self.integer(count) > 0}, label %{inside}, label %{after}")
        self._start(inside)
        now = [Reg(self, start.type, f"%{self._fresh()}") for start in starts]
        position = len(self._lines)
        results = body(*now) or ()
        ends = [now[0] + 1, *results]
        self.line(f"br {ends[0] < count}, label %{inside}, label %{after}{metadata}")
        merges = [
            f"phi {start.type} [{start.name}, %{before}], [{end.name}, %{self._block}]"
            for start, end in zip(starts, ends, strict=True)
        ]
        self._lines[position:position] = [
            f"{r.name} = {merge}" for r, merge in zip(now, merges, strict=True)
        ]
        self._start(after)
        return [
            self.value(end.type, merge) for end, merge in zip(ends[1:], merges[1:], strict=True)
        ]
