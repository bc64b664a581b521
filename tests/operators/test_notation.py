from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradgrad._operators.notation import Signature, parse_signature, parse_terms

SIGNATURE = parse_signature("x t -> u e psi2")


@pytest.mark.parametrize(
    ("text", "inputs", "outputs"),
    [
        ("x y t -> psi p", (("x", "y", "t"),), ("psi", "p")),
        (" x,t->u ", (("x",), ("t",)), ("u",)),
        ("r θ, t → u1, u2", (("r", "θ"), ("t",)), ("u1", "u2")),
    ],
)
def test_signatures(text, inputs, outputs):
    assert parse_signature(text) == Signature(inputs, outputs)


@pytest.mark.parametrize(
    "spellings",
    [
        ["2 u_xx", "2*u_xx", "2u_xx", "u_xx*2", "u_xx + u_xx", "+2. u_{xx}", "4/2 u_xx", "2 u_xx,"],
        ["1e-3 u_xx", "1E-3*u_xx", ".001u_xx", "u_xx/1000", "1e-3u_xx"],
        ["u_xt", "u_tx", "u_{t x}", "--u_xt", "(u_tx)"],
        ["u_t - u_xx", "u_t-u_xx", "u_t + -u_xx", "-u_xx+u_t", "u_t − u_xx", "-(u_xx - u_t)"],
        ["0.5 (u_x + 2 e)", "e + u_x/2", "0.5*u_x\n + 1e"],
        ["2e_x", "2 e_x", "2e0 e_x"],
    ],
)
def test_spellings_of_one_term(spellings):
    first, *others = (parse_terms(text, SIGNATURE) for text in spellings)
    assert all(other == first for other in others)


space = st.sampled_from(["", " ", "  ", "\n"])
summand = st.tuples(
    st.sampled_from("+-"),
    st.sampled_from(["", "2", "0.25", "1e-3", "3E2", "7."]),
    st.sampled_from(["", "*"]),
    st.integers(0, 2),
    st.text("xt", max_size=8),
    space,
)


@given(st.lists(st.lists(summand, min_size=1, max_size=5), min_size=1, max_size=4))
def test_what_is_written_is_what_is_read(terms):
    texts, expected = [], []
    for summands in terms:
        text, term = "", {}
        for sign, number, star, output, letters, gap in summands:
            name = SIGNATURE.outputs[output] + "_" * bool(letters) + letters
            # "2e" and "+2" would run together into a number.
            tail = " " if name == "e" else ""
            text += gap.join(["", sign, number, star if number else "", name + tail])
            operator = term.setdefault(output, {})
            key = letters.count("x"), letters.count("t")
            operator[key] = operator.get(key, 0) + Fraction(sign + (number or "1"))
        texts.append(text.lstrip().removeprefix("+"))
        expected.append(term)
    assert parse_terms(",".join(texts), SIGNATURE) == expected


@given(st.text("uext_{}()+-*/,.019 >²é", max_size=14) | st.text(max_size=8))
def test_any_text_is_read_or_pointed_at(text):
    for read in (parse_signature, lambda text: parse_terms(text, SIGNATURE)):
        try:
            assert read(text)
        except ValueError as error:
            assert str(error).endswith("^")


def pointed_at(error):
    *_, line, pointer = str(error.value).splitlines()
    return line.ljust(len(pointer))[pointer.index("^") : len(pointer)]


@pytest.mark.parametrize(
    ("text", "culprit", "message"),
    [
        ("xt -> u", "xt", "write 'x t'"),
        ("x x -> u", "x", "used twice"),
        ("x t -> x", "x", "used twice"),
        ("x t", " ", "expected '->'"),
        ("x t ->", " ", "name of an output"),
        ("-> u", "->", "a letter"),
        ("x,, t -> u", ",", "a letter"),
        ("x -> u_r", "u_r", "marks a derivative"),
        ("x -> u -> v", "->", "name of an output"),
    ],
)
def test_mistakes_in_a_signature(text, culprit, message):
    with pytest.raises(ValueError, match=message) as error:
        parse_signature(text)
    assert pointed_at(error) == culprit


@pytest.mark.parametrize(
    ("text", "culprit", "message"),
    [
        ("u, u_xy", "y", "not a coordinate"),
        ("u, v_x", "v", "not an output"),
        ("uxx", "uxx", "did you mean 'u_xx'"),
        ("psi_x", "psi", "did you mean 'psi2'"),
        ("u_t - nu u_xx", "nu", "not an output"),
        ("u_", "u_", "lacks the coordinates"),
        ("u_t + u * u_x", "*", "cannot multiply"),
        ("u_x u_t", "u_t", "comma"),
        ("1/u", "/", "divide"),
        ("u/0", "/", "zero"),
        ("u_xx - 1", "-", "plain number"),
        ("3", "3", "must name an output"),
        ("u,,u_x", ",", "expected a term"),
        ("", " ", "expected a term"),
        ("u_x +", " ", "expected a term"),
        ("u_x 2", "2", "expected '\\+'"),
        ("u_x^2", "^", "expected '\\+'"),
        ("(u_x", " ", "expected '\\)'"),
        ("1e999999999 u", "1e999999999", "out of range"),
        ("(" * 2000 + "u", "(", "too deeply"),
        ("u_" + "x" * 17, "u_" + "x" * 17, "limit of 16"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_in_a_term(text, culprit, message):
    with pytest.raises(ValueError, match=message) as error:
        parse_terms(text, SIGNATURE)
    assert pointed_at(error) == culprit
