"""Moves out of each loop the work that its carries do not wait for.

On an accelerator a step costs its launches, so one product over all of time beats one at each step.
Products of the inputs go before the loop. Those that only feed a `y`, or a running sum such as a
weight's gradient, go after it. Elementwise work stays, since it fuses with its neighbours for free.
"""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from gradgrad._backend.prune import first_data_size, prune
from gradgrad._backend.replay import Replay
from gradgrad._ir.graph import Graph, Loop, Node, Value, is_random, map_values

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.mv.default)
_SUMS = (aten.sum.default, aten.sum.dim_IntList)
# Each only reorders the elements of its first argument, so it commutes with a sum over time.
_REORDERINGS = (
    *(aten.t.default, aten.transpose.int, aten.permute.default, aten.reshape.default),
    *(aten.view.default, aten.unsqueeze.default, aten.squeeze.dim),
)
_BATCHABLE = {
    *(*_PRODUCTS, *_SUMS, *_REORDERINGS),
    *(aten.cat.default, aten.split.Tensor, aten.slice.Tensor, aten.select.int),
    *(aten.expand.default, aten._to_copy.default),
}


class EveryStep:
    """An operator: `graph` at all times at once. Its first `timed` inputs have a time axis."""

    def __init__(self, graph: Graph, timed: int) -> None:
        nodes = [replace(n, op=_joined) if n.op is aten.cat.default else n for n in graph.nodes]
        self.graph, self._replay = graph, Replay(replace(graph, nodes=nodes))
        self._axes = (0,) * timed + (None,) * (len(graph.inputs) - timed)

    def __call__(self, inputs: Sequence[Tensor], sizes: tuple[int, ...]) -> Sequence[Tensor]:
        return torch.vmap(lambda *step: self._replay(step, sizes), self._axes)(*inputs)


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`cat`, whose own rule for `vmap` would tie the compiled code to one length and batch size."""
    rank = max(part.dim() for part in parts)
    parts = [part for part in parts if part.dim() == rank]  # `cat` skips an empty vector.
    later_axes, start, padded = [0, 0] * (rank - 1 - dim % rank), 0, []
    length = sum(part.shape[dim] for part in parts)
    for part in parts:
        stop = start + part.shape[dim]
        padded.append(aten.constant_pad_nd.default(part, [*later_axes, start, length - stop]))
        start = stop
    return reduce(torch.add, padded)


def summed_products(a: Tensor, b: Tensor) -> Tensor:
    """An operator: the sum of `a[t] @ b[t]`, as one product."""
    return a.transpose(0, 1).flatten(1) @ b.flatten(0, 1)


def hoist(graph: Graph) -> Graph:
    nodes, constants = [], dict(graph.constants)
    for node in graph.nodes:
        is_loop = isinstance(node.op, Loop) and not node.op.recompute
        if is_loop and not first_data_size(replace(node.op.body, sizes=graph.sizes)):
            nodes += _Hoisting(node, graph).nodes
            constants |= node.op.body.constants
        else:
            nodes.append(node)
    return prune(replace(graph, nodes=nodes, constants=constants))


def _results(nodes: Iterable[Node]) -> list[Value]:
    return [value for node in nodes for value in node.results if value]


def _is_view(node: Node) -> bool:
    return getattr(node.op, "is_view", False)


def _is_batchable(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.op, "tags", ())
    return _is_pure(node) and (is_pointwise or node.op in _BATCHABLE)


def _adds_alike(node: Node) -> bool:
    """Whether `node` is a plain sum of two tensors, with no broadcast and no cast."""
    if node.op is not aten.add.Tensor or node.kwargs or len(node.reads()) != 2:
        return False
    return len({(value.shape, value.dtype) for value in (*node.reads(), *_results([node]))}) == 1


def _is_pure(node: Node) -> bool:
    is_custom = getattr(node.op, "namespace", "aten") != "aten"
    return any(node.results) and not (is_custom or is_random(node) or isinstance(node.op, Loop))


class _Hoisting:
    """`nodes` give the results of the node `loop`. Pruning drops those that turn out unused."""

    def __init__(self, loop: Node, outer: Graph) -> None:
        self.nodes: list[Node] = []
        carries, xs, invariants, self._length = loop.args
        body, count = loop.op.body, len(carries)
        self._body, self._sizes = body, outer.sizes
        self._makers = {value: node for node in body.nodes for value in _results([node])}
        self._uses = Counter([*body.outputs, *(v for node in body.nodes for v in node.reads())])
        # For values of the body, the outer value that holds them: once, or stacked over time.
        self._fixed = dict(zip(body.inputs[count + len(xs) :], invariants, strict=True))
        self._fixed |= {value: value for value in body.constants}
        self._stacked = dict(zip(body.inputs[count:], xs, strict=False))
        self._before()

        sums = {i: terms for i in range(count) if (terms := self._terms(i))}
        kept = [i for i in range(count) if i not in sums]
        operands = [v for terms in sums.values() for term in terms for v in self._operands(term)]
        ys = body.outputs[count:]
        stay = [node for node in body.nodes if not _is_batchable(node)]
        roots = [body.outputs[i] for i in kept] + [v for node in stay for v in node.reads()]
        inside = {*stay, *self._needed(roots, self._fixed.keys() | self._stacked.keys())}
        known = {*self._fixed, *self._stacked, *_results(n for n in inside if not _is_view(n))}
        # What has no product beyond the carries is cheapest where it is, and smallest to stack.
        late = [y for y in ys if any(n.op in _PRODUCTS for n in self._needed([y], known))]
        after = self._costly_part([*operands, *late], known)
        wanted = [*ys, *operands, *(value for node in after for value in node.reads())]
        elsewhere = {*self._fixed, *self._stacked, *_results(after)}
        emitted = [value for value in dict.fromkeys(wanted) if value not in elsewhere]

        self._loop(loop, kept, stay, emitted)
        self._every_step([v for v in dict.fromkeys([*ys, *operands]) if v not in self._stacked])
        for y, result in zip(ys, loop.results[count:], strict=True):
            self.nodes.append(Node(aten.alias.default, (self._stacked[y],), {}, (result,)))
        for i, terms in sums.items():
            total = carries[i]
            for term in terms:
                total = self._add(aten.add.Tensor, (total, self._summed(term)), term)
            self.nodes.append(Node(aten.alias.default, (total,), {}, (loop.results[i],)))

    def _add(self, op: object, args: tuple[object, ...], like: Value) -> Value:
        self.nodes.append(Node(op, args, {}, (made := replace(like, order=None),)))
        return made

    def _over_time(self, value: Value) -> Value:
        return Value((self._length, *value.shape), value.dtype, value.device)

    def _needed(self, wanted: Iterable[Value], known: Container[Value]) -> list[Node]:
        """The nodes of the body that give `wanted` from `known`, in order."""
        live, found = {value for value in wanted if value not in known}, []
        for node in reversed(self._body.nodes):
            if live.intersection(node.results):
                live.update(value for value in node.reads() if value not in known)
                found.append(node)
        return found[::-1]

    def _before(self) -> None:
        """Computes what is the same at each step, and the products that need only `xs`."""
        same, early, products = dict(self._fixed), {*self._fixed, *self._stacked}, []
        for node in self._body.nodes:
            reads = node.reads()
            if _is_pure(node) and all(value in same for value in reads):
                same |= {value: replace(value) for value in _results([node])}
                fields = (node.args, node.kwargs, node.results)
                self.nodes.append(Node(node.op, *map_values(same.__getitem__, fields)))
                early.update(_results([node]))
                # Views and fills cost the body nothing, and would cost memory outside it.
                if reads and not _is_view(node):
                    self._fixed |= {value: same[value] for value in _results([node])}
            elif _is_batchable(node) and early.issuperset(reads):
                early.update(_results([node]))
                products += _results([node]) * (node.op in _PRODUCTS)
        self._every_step(products)

    def _costly_part(self, wanted: list[Value], known: set[Value]) -> list[Node]:
        """The nodes for `wanted` that run after the loop. Elementwise work on carries does not."""
        nodes = [node for node in self._needed(wanted, known) if _is_batchable(node)]
        # A sum moves only if its operand is stacked anyway: it is usually much the larger.
        shared = {self._base(value) for value in wanted}
        part, follows = [], set[Value]()
        for node in nodes:
            is_shared = node.op in _SUMS and self._base(node.args[0]) in shared
            if node.op in _PRODUCTS or is_shared or follows.intersection(node.reads()):
                follows.update(_results([node]))
                part.append(node)
        read = {*wanted, *(value for node in part for value in node.reads())}
        for node in reversed(nodes):
            if node.op in _REORDERINGS and read.intersection(node.results):
                read.update(node.reads())
                part.append(node)
        return part

    def _base(self, value: Value) -> Value:
        node = self._makers.get(value)
        return self._base(node.args[0]) if node and node.op in _REORDERINGS else value

    def _every_step(self, wanted: list[Value]) -> None:
        if not wanted:
            return
        nodes = self._needed(wanted, self._fixed.keys() | self._stacked.keys())
        read = dict.fromkeys([*wanted, *(value for node in nodes for value in node.reads())])
        timed, fixed = ([v for v in read if v in table] for table in (self._stacked, self._fixed))
        # `vmap` needs some input with a time axis, even where nothing changes with time.
        tick = Value((), torch.bool, wanted[0].device)
        clock = self._over_time(tick)
        options = {"dtype": tick.dtype, "device": tick.device}
        self.nodes.append(Node(aten.zeros.default, ([self._length],), options, (clock,)))
        step = EveryStep(Graph([tick, *timed, *fixed], nodes, wanted, self._sizes), 1 + len(timed))
        given = [clock, *(self._stacked[v] for v in timed), *(self._fixed[v] for v in fixed)]
        results = tuple(map(self._over_time, wanted))
        self.nodes.append(Node(step, (given, tuple(self._sizes)), {}, results))
        self._stacked |= zip(wanted, results, strict=True)

    def _loop(self, loop: Node, kept: list[int], stay: list[Node], emitted: list[Value]) -> None:
        body, fixed, stacked = self._body, dict(self._fixed), dict(self._stacked)
        outputs = [*(body.outputs[i] for i in kept), *emitted]
        roots = [*outputs, *(value for node in stay for value in node.reads())]
        inside = {*stay, *self._needed(roots, fixed.keys() | stacked.keys())}
        inputs = [*(body.inputs[i] for i in kept), *stacked, *fixed]
        lean = Graph(inputs, [node for node in body.nodes if node in inside], outputs, self._sizes)
        self._stacked |= {value: self._over_time(value) for value in emitted}
        carries = [loop.args[0][i] for i in kept]
        args = carries, [*stacked.values()], [*fixed.values()], self._length
        results = (*(loop.results[i] for i in kept), *(self._stacked[v] for v in emitted))
        if results or not all(any(node.results) for node in stay):
            self.nodes.append(Node(replace(loop.op, body=lean), args, {}, results))

    def _terms(self, index: int) -> list[Value]:
        """What is added to a carry at each step, if the body has no other use for that carry."""
        carry, terms, waiting = self._body.inputs[index], [], [self._body.outputs[index]]
        for value in waiting:
            node = self._makers.get(value)
            if node and _adds_alike(node) and self._uses[value] == 1:
                waiting += node.reads()
            else:
                terms.append(value)
        others = [term for term in terms if term is not carry]
        is_alone = self._uses[carry] == 1 and len(others) == len(terms) - 1
        is_real = carry.dtype.is_floating_point
        return others if is_alone and is_real and all(map(self._operands, others)) else []

    def _operands(self, term: Value) -> list[Value]:
        """What to stack in order to sum `term` over time. Empty if that would take much memory."""
        node = self._makers.get(term)
        if node is None:
            return []
        if node.op in _REORDERINGS:
            return self._operands(node.args[0])
        if node.op is aten.mm.default:
            return node.reads()
        if _adds_alike(node):
            first, second = map(self._operands, node.args)
            return first + second if first and second else []
        return [term] if node.op in _SUMS else []

    def _summed(self, term: Value) -> Value:
        node = self._makers[term]
        if node.op in _REORDERINGS:
            return self._add(node.op, (self._summed(node.args[0]), *node.args[1:]), term)
        if _adds_alike(node):
            return self._add(node.op, tuple(map(self._summed, node.args)), term)
        stacked = tuple(self._stacked[value] for value in self._operands(term))
        if node.op is aten.mm.default:
            return self._add(summed_products, stacked, term)
        return self._add(aten.sum.dim_IntList, (*stacked, [0]), term)
