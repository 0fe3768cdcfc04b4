"""Sizes compute as integers do, and every point of a range reaches a leaf that suits it."""

import itertools
import operator

import pytest
from hypothesis import given, settings, strategies as st

from refuse import Dim, RefuseError, sizes as sz
from refuse.index import Var
from refuse.sizes.algebra import multiplier
from refuse.sizes.bounds import Impossible
from refuse.sizes.region import Region, within_region
from refuse.sizes.tree import Tree
from tests.support import examples

DIMS = Dim("m", min=0, max=13), Dim("n", max=24, multiple_of=2), Dim("k", max=5)
POINTS = list(itertools.product(range(14), range(2, 25, 2), range(1, 6)))
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min]
COMPARISONS = [operator.eq, operator.lt, operator.ge, operator.ne]

leaves = st.one_of(st.sampled_from("mnk"), st.sampled_from("mnk"), st.integers(-3, 9))
expressions = st.recursive(
    leaves, lambda x: st.tuples(st.sampled_from(ARITHMETIC), x, x), max_leaves=5
)
questions = st.lists(st.tuples(st.sampled_from(COMPARISONS), expressions, expressions), max_size=3)


def evaluate(expression, dims):
    if isinstance(expression, tuple):
        function, a, b = expression
        return function(evaluate(a, dims), evaluate(b, dims))
    return dims["mnk".index(expression)] if isinstance(expression, str) else expression


def answers(program, dims):
    try:
        return [evaluate(each, dims) for each in program]
    except ZeroDivisionError:
        return None


def tree_of(program):
    """Each leaf has the program's answers, as Refs, and their bounds."""
    tree, waiting = Tree(len(DIMS)), [[]]
    while waiting:
        assumed = waiting.pop()
        try:
            region, found = within_region(DIMS, assumed, None, lambda x: answers(program, x.sizes))
        except Impossible:
            continue
        for k, guard in list(enumerate(region.guards))[len(assumed) :]:
            waiting.append([*region.guards[:k], guard._replace(outcome=not guard.outcome)])
        if not isinstance(found, Impossible):
            assert not isinstance(found, Exception), found

            def leaf(writer, found=found):
                return found and [(writer.ref(x), sz.least(x), sz.most(x)) for x in found]

            tree.graft(region.guards, leaf)
    return tree


@settings(max_examples=examples(60))
@given(st.lists(expressions, min_size=1, max_size=2), questions, expressions)
def test_every_point_gets_the_answers_of_integers(first, asked, last):
    program = [*first, *asked, last]
    tree = tree_of(program)
    for point in POINTS:
        values, expected = list(point), answers(program, point)
        found = tree.find(values).variant
        assert (found is None) == (expected is None), point
        for (number, least, most), wanted in zip(found or (), expected or (), strict=True):
            assert least <= wanted <= most, point
            assert (values[number.slot] if hasattr(number, "slot") else number) == wanted, point


@pytest.fixture
def region():
    dims = Dim("m", max=1000), Dim("n", max=1000), Dim("w", max=4096, multiple_of=8)
    region = Region(dims, [], None)
    yield region
    assert not region.guards


def test_equal_sizes_look_equal(region):
    m, n, w = region.sizes
    assert sz.same((m + 1) * n - n, n * m)
    assert sz.same(m * n * 6 // (2 * n), 3 * m)
    assert sz.same(m // 4 // 8, m // 32)
    assert sz.same(-(-m // 4), (m + 3) // 4)
    assert sz.same(m * w // 4 * 4, m * w)
    assert sz.same((m * n - 1) // n, m - 1)
    assert not sz.same(m // 4 * 4, m)
    assert f"{3 * m - w // 8 + m // n}" == "(8*(m // n) - w + 24*m)/8"


def test_bounds_decide_without_guards(region):
    m, n, w = region.sizes
    assert (m - 1) * (n - 1) >= 0 and m * n >= n and w >= 8 and w % 4 == 0
    assert 0 <= m % n < n and -(-m // 8) * 8 * n < (m + 8) * n
    assert 2 * m != 2 * n + 1


def test_an_index_is_split_and_joined_without_guards(region):
    m, n, w = region.sizes
    flat, lane = Var("flat", m * w).index, Var("lane", 4).index
    assert flat // w * w + flat % w == flat
    assert sz.same((flat // w).bounds, (0, m - 1))
    assert not ((Var("vector", n).index * 4 + lane) // w).uses(Var("lane", 4))


def test_an_equality_starts_again_with_the_symbol_replaced():
    def work(region):
        m, n, _ = region.sizes
        return (m, n, m // 4 * 4) if n == 2 * m and m % 4 == 0 else None

    region, (m, n, whole) = within_region(DIMS, [], [4, 8, 1], work)
    assert sz.same((n, whole), (2 * m, m))
    assert list(map(str, region.guards)) == ["n == 2*m", "m % 4 == 0"]


@pytest.mark.parametrize("bits", [32, 64])
def test_a_multiplier_divides_exactly(bits):
    top = 2 ** (bits - 1) - 1
    for divisor in (1, 2, 3, 7, 768, 1 << 20, top // 2 + 2, top):
        for x in (0, 1, divisor - 1, divisor, top // divisor * divisor - 1, top):
            high = 2 * x * (multiplier(divisor, bits) % 2**bits) >> bits
            assert high >> (divisor - 1).bit_length() == x // divisor


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("", {"max": 4}, "printable name"),
        ("n", {"max": 4.5}, "must be integers"),
        ("n", {"max": 4, "min": 5}, "no such size"),
        ("n", {"max": 7, "multiple_of": 8}, "no such size"),
        ("n", {"max": 4, "min": -1}, "range within"),
        ("n", {"max": 2**60}, "range within"),
    ],
)
def test_a_dim_that_makes_no_sense_is_refused(name, options, message):
    with pytest.raises(RefuseError, match=message):
        Dim(name, **options)
