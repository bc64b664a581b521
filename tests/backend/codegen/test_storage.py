from itertools import combinations

import sympy
from hypothesis import given
from hypothesis import strategies as st

from gradgrad._backend.codegen.storage import CACHE_LINE, Buffer, allocate, laid_out

ROWS = sympy.Symbol("rows", integer=True, positive=True)
LIVES = st.tuples(st.sampled_from([4, 64, 100, 12 * ROWS]), st.integers(0, 6), st.integers(0, 3))


@given(st.lists(LIVES, max_size=10), st.integers(1, 40))
def test_buffers_that_live_together_never_overlap(lives, rows):
    def number(size):
        return int(sympy.sympify(size).subs(ROWS, rows))

    buffers = [Buffer(size, first, first + length) for size, first, length in lives]
    end = number(allocate(buffers, CACHE_LINE))
    spans = {b: (number(b.offset), number(b.offset + b.size)) for b in buffers}
    for start, stop in spans.values():
        assert start % CACHE_LINE == 0
        assert CACHE_LINE <= start < stop <= end
    for a, b in combinations(buffers, 2):
        if a.first <= b.last and b.first <= a.last:
            assert spans[a][1] <= spans[b][0] or spans[b][1] <= spans[a][0]


def test_the_memory_that_was_freed_last_is_used_first():
    early, late, reusing = Buffer(256, 0, 1), Buffer(256, 0, 2), Buffer(256, 3, 4)
    allocate([early, late, reusing], 0)
    assert reusing.offset == late.offset != early.offset


def test_an_axis_that_is_not_stored_has_no_stride():
    assert laid_out((ROWS, 3, 5), (2, 1), 8) == (120, (0, 8, 24))
    assert laid_out((ROWS, 3), (1, 0), 4) == (12 * ROWS, (4, 4 * ROWS))
