"""Whether a Python value flows from one call to a later one, judged from the source code.

No mode sees what NumPy, SciPy or plain Python do with a value, and a script cannot be run again
with another one. But both calls have a stack. So this reads the functions on the two stacks, and
follows the value through their assignments, returns and arguments. Any other function is taken to
pass on what it is given.
"""

import ast
import linecache
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import Any

from gradgrad._diagnose.watch.record import CodeSite, Stack
from gradgrad._effects.calls import FORM_ONLY, STEPWISE

# Whether a value holds the one that is followed. A tuple, dict or record has an answer by field.
Taint = bool | dict[Any, Any]
# The same for each variable. An attribute is filed under its name after a dot, whoever owns it.
Variables = dict[str, Taint]

# The results of these do not move with their arguments, or say that a constant is meant.
_CONSTANT = frozenset(
    {
        *STEPWISE,
        *FORM_ONLY,
        *("shape", "size", "ndim", "dtype", "device", "len", "range", "int", "bool", "str"),
        *("argsort", "argmax", "argmin", "argpartition", "argwhere", "nonzero", "flatnonzero"),
        *("searchsorted", "digitize", "choice", "multinomial", "permutation", "rint", "long"),
        *("isnan", "isinf", "isfinite", "any", "all", "format", "detach", "stop_gradient"),
    }
)
_COLLECTING = ("append", "extend", "insert", "add", "update", "fill", "put", "appendleft")
_COMPREHENSIONS = ("<listcomp>", "<genexpr>", "<dictcomp>", "<setcomp>")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Module)


def flows(source: Stack, target: Stack) -> bool:
    """Whether the result of the call at `source` is among the operands of that at `target`."""
    if source == target:
        return True
    starts, ends = _nodes(source), _nodes(target)
    if not (starts and ends):  # Without source code, only one line is known to be one statement.
        return bool(source and target) and source[-1].location == target[-1].location
    shared = 0
    while shared < min(len(starts), len(ends)) - 1 and starts[shared][1] is ends[shared][1]:
        shared += 1

    # The value is returned from call to call, up to the function that both stacks have in common.
    value: Taint = True
    variables: Variables = {}
    is_common = starts[shared][0] is ends[shared][0]
    for scope, node in reversed(starts[shared + is_common :]):
        reader = _Reader(scope, variables, node, value)
        value, variables = reader.returned, reader.escaped()
    start = starts[shared][1] if is_common else None
    # From there it is handed down as an argument.
    given: dict[Any, Taint] = {}
    for scope, node in ends[shared:]:
        reader = _Reader(scope, variables | _bound(scope, given), start, value, node)
        given, variables, start = reader.operands, reader.at_target, None
    return _any(given)


@lru_cache(maxsize=4096)
def _node_at(code: CodeType, offset: int) -> tuple[ast.AST, ast.AST] | None:
    """The expression that an instruction evaluates, after the function that holds it."""
    line, end_line, column, end_column = next(islice(code.co_positions(), offset // 2, None))
    ending = _by_end(code.co_filename).get((end_line, end_column), [])
    exact = [pair for pair in ending if (pair[1].lineno, pair[1].col_offset) == (line, column)]
    # A method that is called on a later line than its object has the position of its name.
    return next(iter(exact[-1:] or [p for p in ending if type(p[1]) is ast.Call][-1:]), None)


@lru_cache(maxsize=64)
def _by_end(file: str) -> dict[tuple[Any, Any], list[tuple[ast.AST, Any]]]:
    """The nodes that end at each place in `file`, outermost first, each after its function."""
    found: dict[tuple[Any, Any], list[tuple[ast.AST, Any]]] = {}
    with suppress(SyntaxError):
        tree = ast.parse("".join(linecache.getlines(file)))
        waiting: list[tuple[ast.AST, ast.AST]] = [(tree, tree)]
        for scope, node in waiting:
            if isinstance(node, ast.expr | ast.AugAssign):
                found.setdefault((node.end_lineno, node.end_col_offset), []).append((scope, node))
            inner = node if isinstance(node, _SCOPES) else scope
            waiting += [(inner, child) for child in ast.iter_child_nodes(node)]
    return found


def _nodes(stack: Stack) -> list[tuple[ast.AST, ast.AST]]:
    sites: list[CodeSite] = []
    for site in stack:
        # A comprehension has a frame of its own, and is read as a part of its function.
        if site.code.co_name in _COMPREHENSIONS and sites:
            sites.pop()
        sites.append(site)
    nodes = [_node_at(site.code, site.offset) for site in sites]
    return [node for node in nodes if node] if nodes and nodes[-1] else []


def _any(taint: Taint) -> bool:
    return any(map(_any, taint.values())) if isinstance(taint, dict) else taint


def _union(a: Taint, b: Taint) -> Taint:
    if isinstance(a, dict) and isinstance(b, dict):
        return {key: _union(a.get(key, False), b.get(key, False)) for key in a | b}
    return True if a is True or b is True else a or b


def _field(taint: Taint, key: Any) -> Taint:
    return taint.get(key, False) if isinstance(taint, dict) else taint


def _parameters(scope: ast.AST) -> list[str]:
    arguments = getattr(scope, "args", None)
    return [p.arg for p in (*arguments.posonlyargs, *arguments.args)] if arguments else []


def _bound(scope: ast.AST, given: dict[Any, Taint]) -> Variables:
    """The parameters of a function that is called with these operands."""
    names = _parameters(scope)
    names = names[1:] if names[:1] in (["self"], ["cls"], ["ctx"]) else names
    by_keyword = {key: taint for key, taint in given.items() if isinstance(key, str)}
    return by_keyword | {name: given.get(i, given.get(name, False)) for i, name in enumerate(names)}


class _Reader:
    """Reads one function, in which the expression `source` has the taint `value`."""

    def __init__(
        self,
        scope: Any,
        variables: Variables,
        source: ast.AST | None,
        value: Taint,
        target: ast.AST | None = None,
    ) -> None:
        self.returned: Taint = False
        # The operands of `target`, by place or keyword, and the variables when it is evaluated.
        self.operands: dict[Any, Taint] = {}
        self.at_target: Variables = {}
        self._variables, self._locals = dict(variables), set(_parameters(scope))
        self._shared: set[str] = set()
        self._source, self._value, self._target = source, value, target
        if isinstance(scope, ast.Lambda):
            self.returned = self._taint(scope.body)
        else:
            self._block(scope.body)

    def escaped(self) -> Variables:
        """What the function leaves behind in attributes, and in variables that are not its own."""
        own = self._locals - self._shared
        return {name: taint for name, taint in self._variables.items() if name not in own}

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _branches(self, *blocks: list[ast.stmt]) -> None:
        before = self._variables
        after: Any = {}
        for block in blocks:
            self._variables = dict(before)
            self._block(block)
            after = _union(after, self._variables)
        self._variables = after

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign(targets=targets, value=value):
                taint = self._taint(value)
                for target in targets:
                    self._assign(target, taint)
            case ast.AnnAssign(target=target, value=ast.expr() as value):
                self._assign(target, self._taint(value))
            case ast.AugAssign(target=target, value=value):
                operands = {0: self._taint(target), 1: self._taint(value)}
                self._assign(target, self._result(node, operands, _any(operands)))
            case ast.Return(value=ast.expr() as value):
                self.returned = _union(self.returned, self._taint(value))
            case ast.If(test=test, body=body, orelse=orelse):
                self._taint(test)
                self._branches(body, orelse)
            case ast.For() | ast.While():
                # The second reading sees what the first carries round the loop.
                for _ in range(2):
                    if isinstance(node, ast.For):
                        self._assign(node.target, _any(self._taint(node.iter)))
                    self._branches(node.body, node.orelse)
            case ast.With(body=body):
                self._block(body)
            case ast.Try(body=body, handlers=handlers, orelse=orelse, finalbody=last):
                self._branches([*body, *orelse], *(handler.body for handler in handlers))
                self._block(last)
            case ast.Match(cases=cases):
                self._branches([], *(case.body for case in cases))
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                self._shared.update(names)
            case ast.Expr(value=value) | ast.Assert(test=value):
                self._taint(value)

    def _assign(self, target: ast.expr, taint: Taint) -> None:
        match target:
            case ast.Name(id=name):
                self._locals.add(name)
                self._variables[name] = taint
            case ast.Attribute(attr=name):
                self._variables[f".{name}"] = taint
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                for place, part in enumerate(parts):
                    self._assign(part, _field(taint, place))
            case ast.Starred(value=part):
                self._assign(part, _any(taint))
            case ast.Subscript(value=owner, slice=index):
                self._result(target, {0: taint}, taint)
                is_key = isinstance(index, ast.Constant) and isinstance(index.value, str)
                self._mix_into(owner, {ast.literal_eval(index): taint} if is_key else _any(taint))

    def _mix_into(self, owner: ast.expr, taint: Taint) -> None:
        """A part of `owner` is overwritten."""
        if isinstance(owner, ast.Subscript):
            self._mix_into(owner.value, _any(taint))
        elif isinstance(owner, ast.Name | ast.Attribute):
            key = owner.id if isinstance(owner, ast.Name) else f".{owner.attr}"
            self._variables[key] = _union(self._variables.get(key, False), taint)

    def _result(self, node: ast.AST, operands: dict[Any, Taint], taint: Taint) -> Taint:
        if node is self._target:
            merged: Any = _union(self.operands, operands), _union(self.at_target, self._variables)
            self.operands, self.at_target = merged
        return self._value if node is self._source else taint

    def _taint(self, node: ast.expr) -> Taint:
        match node:
            case ast.Name(id=name):
                return self._variables.get(name, False)
            case ast.Call():
                return self._call(node)
            case ast.Attribute(value=owner, attr=name):
                whole = self._taint(owner)
                taint = _union(_field(whole, name), self._variables.get(f".{name}", False))
                return self._result(node, {0: whole}, name not in _CONSTANT and taint)
            case ast.Subscript(value=owner, slice=index):
                whole = self._taint(owner)
                self._taint(index)
                is_plain = isinstance(index, ast.Constant)
                taint = _field(whole, ast.literal_eval(index)) if is_plain else _any(whole)
                return self._result(node, {0: whole}, taint)
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                return dict(enumerate(map(self._taint, parts)))
            case ast.Dict(keys=keys, values=values) if all(type(k) is ast.Constant for k in keys):
                names = [getattr(key, "value", None) for key in keys]
                return dict(zip(names, map(self._taint, values), strict=True))
            case ast.IfExp(test=test, body=body, orelse=orelse):
                self._taint(test)
                return _union(self._taint(body), self._taint(orelse))
            case ast.NamedExpr(target=target, value=value):
                self._assign(target, taint := self._taint(value))
                return taint
            case ast.ListComp() | ast.GeneratorExp() | ast.SetComp() | ast.DictComp():
                for loop in node.generators:
                    self._assign(loop.target, _any(self._taint(loop.iter)))
                return _any(self._taint(node.value if isinstance(node, ast.DictComp) else node.elt))
        children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        operands = dict(enumerate(map(self._taint, children)))
        is_constant = isinstance(node, ast.Compare | ast.JoinedStr)
        return self._result(node, operands, not is_constant and _any(operands))

    def _call(self, node: ast.Call) -> Taint:
        function = node.func
        name = getattr(function, "attr", None) or getattr(function, "id", "")
        owner = self._taint(function.value if isinstance(function, ast.Attribute) else function)
        if function is self._target:  # Looking up the method is what failed.
            self._result(function, {None: owner}, owner)
        operands: dict[Any, Taint] = dict(enumerate(map(self._taint, node.args)))
        operands |= {keyword.arg: self._taint(keyword.value) for keyword in node.keywords}
        if isinstance(function, ast.Attribute) and name in _COLLECTING:
            self._mix_into(function.value, _any(operands))
        for keyword in node.keywords:
            if keyword.arg == "out":
                self._mix_into(keyword.value, _any(operands))
        taint: Taint = name not in _CONSTANT and (_any(operands) or _any(owner))
        if not node.args and node.keywords and (name == "dict" or name[:1].isupper()):
            taint = operands  # A record keeps its fields apart.
        return self._result(node, operands | {None: owner}, taint)
