"""How much work some traced operators are. The counts may hold sizes that are still free."""

from collections.abc import Iterable

from gradgrad._effects.calls import name_of
from gradgrad._ir.graph import Loop, Node, Size
from gradgrad._ir.sizes import product

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


def counts(nodes: Iterable[Node]) -> tuple[Size, Size, Size]:
    """The operators, the bytes that they write and their floating-point operations."""
    operators: Size = 0
    written: Size = 0
    flops: Size = 0
    for node in nodes:
        if isinstance(node.op, Loop):
            each = [node.args[3] * count for count in counts(node.op.body.nodes)]
            operators, written, flops = operators + each[0], written + each[1], flops + each[2]
            continue
        operators += 1
        results = [value for value in node.results if value is not None]
        if not getattr(node.op, "is_view", False):
            written += sum(product(value.shape) * value.dtype.itemsize for value in results)
        name, read = name_of(getattr(node.op, "overloadpacket", node.op)), node.reads()
        if name in _PRODUCTS:
            flops += 2 * product(results[0].shape) * read[-2].shape[-1]
        elif name == "convolution":
            flops += 2 * product(results[0].shape) * product(read[1].shape[1:])
        elif name == "convolution_backward":
            flops += 2 * len(results) * product(read[0].shape) * product(read[2].shape[1:])
    return operators, written, flops
