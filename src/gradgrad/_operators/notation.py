"""The notation of `partials`: a signature such as `x t -> u`, and terms such as `u_t - 2 u_xx`."""

import math
import re
from difflib import get_close_matches
from fractions import Fraction
from typing import NamedTuple, NoReturn

from gradgrad._operators.arguments import complaint
from gradgrad._taylor import MAX_ORDER, Polynomial

# A term gives the operator that acts on each output, by the output's position.
Term = dict[int, Polynomial]

_TOKEN = re.compile(
    r"(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<name>[^\W\d_][^\W_]*(?:_\{[^{},]*\}|_\w*)?)"
    r"|(?P<sign>->|→|\S)"
)
_SPELLINGS = {"−": "-", "·": "*", "×": "*", "→": "->"}
_MAX_DEPTH = 50


class Signature(NamedTuple):
    inputs: tuple[tuple[str, ...], ...]  # the letters of each input tensor
    outputs: tuple[str, ...]

    @property
    def letters(self) -> list[str]:
        return [letter for letters in self.inputs for letter in letters]


class _Token(NamedTuple):
    kind: str  # "number", "name", "end", or the sign itself
    text: str
    start: int


class _Tokens:
    def __init__(self, text: str, what: str) -> None:
        self._text, self._what = text, what
        tokens = []
        for match in _TOKEN.finditer(text):
            kind, word = match.lastgroup or "", match.group()
            kind = _SPELLINGS.get(word, word) if kind == "sign" else kind
            tokens.append(_Token(kind, word, match.start()))
        self._rest = [_Token("end", "", len(text.rstrip())), *reversed(tokens)]

    @property
    def next(self) -> _Token:
        return self._rest[-1]

    def take(self, *kinds: str) -> _Token | None:
        return self._rest.pop() if self.next.kind in kinds else None

    def fail(self, token: _Token, problem: str) -> NoReturn:
        shown = re.sub(r"\s", " ", self._text)
        pointer = " " * token.start + "^" * max(len(token.text), 1)
        message = f"in the {self._what}, {problem}\n    {shown}\n    {pointer}"
        raise ValueError(complaint("partials", message))

    def expected(self, wanted: str) -> NoReturn:
        found = repr(self.next.text) if self.next.text else "the end"
        self.fail(self.next, f"expected {wanted}, but found {found}")


def parse_signature(text: str) -> Signature:
    reader = _Tokens(text, "signature")
    seen: set[str] = set()

    def names(wanted: str, *, single: bool) -> tuple[str, ...]:
        found = []
        while token := reader.take("name"):
            name = token.text
            if single and len(name) > 1:
                hint = f"; for several, write {' '.join(name)!r}" if name.isalpha() else ""
                reader.fail(
                    token, f"{name!r} is not a single letter, as a coordinate must be{hint}"
                )
            if "_" in name:
                reader.fail(token, f"the name {name!r} holds '_', which marks a derivative")
            if name in seen:
                reader.fail(token, f"{name!r} is used twice")
            seen.add(name)
            found.append(name)
        return tuple(found) or reader.expected(wanted)

    inputs = [names("a letter for a coordinate, as in 'x t -> u'", single=True)]
    while reader.take(","):
        inputs.append(names("a letter for a coordinate", single=True))
    if not reader.take("->"):
        reader.expected("'->' and the outputs, as in 'x t -> u'")
    outputs = names("the name of an output", single=False)
    while reader.take(","):
        outputs += names("the name of an output", single=False)
    if not reader.take("end"):
        reader.expected("the name of an output")
    return Signature(tuple(inputs), outputs)


def parse_terms(text: str, signature: Signature) -> list[Term]:
    return _TermReader(text, signature).terms()


# While it is being read, an expression is a number or a sum of derivatives.
_Sum = dict[tuple[int, tuple[int, ...]], Fraction]


class _TermReader(_Tokens):
    def __init__(self, text: str, signature: Signature) -> None:
        super().__init__(text, "terms")
        self._outputs, self._letters = signature.outputs, signature.letters

    def terms(self) -> list[Term]:
        terms = [self._term()]
        while self.take(",") and self.next.kind != "end":
            terms.append(self._term())
        if not self.take("end"):
            self.expected("'+', '-' or ','")
        return terms

    def _term(self) -> Term:
        first = self.next
        value = self._sum(0)
        if isinstance(value, Fraction):
            self.fail(first, f"a term must name an output, such as {self._outputs[0]!r}")
        term: Term = {}
        for (output, monomial), weight in value.items():
            if weight and not 1e-150 < abs(weight) < 1e150:
                self.fail(first, "a coefficient of this term is out of range")
            term.setdefault(output, {})[monomial] = weight
        return term

    def _sum(self, depth: int) -> Fraction | _Sum:
        total = self._product(depth)
        while self.next.kind in ("+", "-"):
            sign = self.next
            value = self._product(depth)
            if isinstance(total, Fraction) and isinstance(value, Fraction):
                total += value
            elif isinstance(total, dict) and isinstance(value, dict):
                total |= {key: total.get(key, 0) + weight for key, weight in value.items()}
            else:
                self.fail(sign, "a plain number cannot be added; add it to the result")
        return total

    def _product(self, depth: int) -> Fraction | _Sum:
        value = self._factor(depth)
        while self.next.kind in ("*", "/", "name", "("):
            token = self.next
            self.take("*", "/")
            other = self._factor(depth)
            if isinstance(other, dict) and (token.kind == "/" or isinstance(value, dict)):
                problem = "a term is a weighted sum of derivatives, and cannot multiply or divide "
                self.fail(token, f"{problem}by one; ask for each, with a comma between them")
            if isinstance(other, dict):
                value, other = other, value
            assert isinstance(other, Fraction)
            if token.kind == "/" and other == 0:
                self.fail(token, "this divides by zero")
            value = _scaled(value, 1 / other if token.kind == "/" else other)
        return value

    def _factor(self, depth: int) -> Fraction | _Sum:
        sign = Fraction(1)
        while token := self.take("+", "-"):
            sign *= -1 if token.kind == "-" else 1
        if token := self.take("number"):
            number = float(token.text)
            if math.isinf(number):
                self.fail(token, f"the number {token.text} is out of range")
            return sign * Fraction(repr(number))
        if token := self.take("name"):
            return {self._derivative(token): sign}
        if not (token := self.take("(")):
            self.expected(f"a term such as '{self._outputs[0]}_{self._letters[0]}'")
        if depth == _MAX_DEPTH:
            self.fail(token, "brackets are nested too deeply")
        value = self._sum(depth + 1)
        if not self.take(")"):
            self.expected("')'")
        return _scaled(value, sign)

    def _derivative(self, token: _Token) -> tuple[int, tuple[int, ...]]:
        name, mark, suffix = token.text.partition("_")
        if name not in self._outputs:
            problem = f"{name!r} is not an output (they are {', '.join(self._outputs)})"
            self.fail(token._replace(text=name), f"{problem}; {self._advice(name)}")
        offset, counts = token.start + len(name) + 1, [0] * len(self._letters)
        for place, letter in enumerate(suffix, offset):
            if letter in self._letters:
                counts[self._letters.index(letter)] += 1
            elif letter not in "{}" and not letter.isspace():
                problem = f"{letter!r} is not a coordinate (they are {', '.join(self._letters)})"
                self.fail(_Token("name", letter, place), problem)
        if mark and not any(counts):
            self.fail(token, f"{token.text!r} lacks the coordinates to differentiate by")
        if sum(counts) > MAX_ORDER:
            self.fail(token, f"order {sum(counts)} is past the limit of {MAX_ORDER}")
        return self._outputs.index(name), tuple(counts)

    def _advice(self, name: str) -> str:
        for output in self._outputs:
            rest = name.removeprefix(output)
            if rest != name and all(letter in self._letters for letter in rest):
                return f"did you mean '{output}_{rest}'?"
        if close := get_close_matches(name, self._outputs, 1):
            return f"did you mean {close[0]!r}?"
        return "write a constant as a number, or multiply the result by it"


def _scaled(value: Fraction | _Sum, factor: Fraction) -> Fraction | _Sum:
    if isinstance(value, Fraction):
        return value * factor
    return {key: weight * factor for key, weight in value.items()}
