"""Index expressions against brute force: every point of their variables is tried."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import given, settings, strategies as st

from refuse import index as ix, ir
from refuse.dtypes import I64
from refuse.index import Index, Var
from tests.support import examples

often = settings(max_examples=examples(300))

VARIABLES = (Var("i", 12), Var("j", 5), Var("k", 8))
GRID = dict(zip(VARIABLES, np.indices([var.extent for var in VARIABLES]), strict=True))


class Formula(NamedTuple):
    """An expression, and its values on `GRID` by plain integer arithmetic."""

    index: Index
    values: np.ndarray


@st.composite
def formulas(draw):
    made = [Formula(var.index, GRID[var]) for var in VARIABLES]
    for _ in range(draw(st.integers(1, 10))):
        a, b = made[-1], draw(st.sampled_from(made))
        n = draw(st.sampled_from([2, 3, 4, 5, 6, 8, 12, 24, 1]))
        k = draw(st.integers(-13, 13))
        operations = [
            lambda x, y, n=n: x * n + y,
            lambda x, y, n=n: x // n,
            lambda x, y, n=n: x % n,
            lambda x, y, k=k: x + y * k,
            lambda x, y, k=k: x + k,
            lambda x, y, k=k: k - x,
            lambda x, y: y - x,
        ]
        operation = draw(st.sampled_from(operations))
        made.append(Formula(operation(a.index, b.index), operation(a.values, b.values)))
    return made[-1]


@often
@given(formulas())
def test_simplifying_keeps_values(formula):
    assert np.all(formula.index.at(GRID) == formula.values)


@often
@given(formulas())
def test_bounds_hold(formula):
    low, high = formula.index.bounds
    assert low <= formula.values.min()
    assert formula.values.max() <= high


@often
@given(formulas(), st.sampled_from(VARIABLES), st.integers(2, 8))
def test_claims_about_steps_hold(formula, var, n):
    steps = np.diff(formula.values, axis=VARIABLES.index(var))
    stride = formula.index.stride(var)
    assert stride is None or np.all(steps == stride)
    assert formula.index.uses(var) or not steps.any()
    assert not formula.index.is_multiple_of(n) or np.all(formula.values % n == 0)


@often
@given(st.permutations([3, 4, 5, 8]), st.data())
def test_a_permutation_takes_every_value_once(extents, data):
    i, _, k = VARIABLES
    parts = {3: i.index // 4, 4: i.index % 4, 5: VARIABLES[1].index, 8: k.index}
    flips = data.draw(st.sets(st.sampled_from(extents)))
    index = ix.flatten([n - 1 - parts[n] if n in flips else parts[n] for n in extents], extents)
    assert ix.is_permutation(index, 480)
    assert sorted(index.at(GRID).ravel()) == list(range(480))
    shifted = index + data.draw(st.sampled_from([-40, -1, 1, 480]))
    assert not any(ix.is_permutation(x, 480) for x in (shifted, index * -1, index + k.index))


@often
@given(formulas(), st.lists(st.tuples(st.sampled_from([1, -1]), st.integers(-20, 20)), max_size=5))
def test_a_mask_keeps_its_meaning_with_a_condition_for_each_side(formula, sides):
    mask = ix.require((), *(formula.index * sign + shift for sign, shift in sides))
    holds = np.ones(formula.values.shape, bool)
    expected = holds.copy()
    for condition in mask:
        holds &= condition.at(GRID) >= 0
    for sign, shift in sides:
        expected &= formula.values * sign + shift >= 0
    assert len(mask) <= 2 and np.array_equal(holds, expected)


@often
@given(formulas(), formulas(), st.sampled_from(VARIABLES))
def test_substituting_composes(outer, inner, var):
    # The outer one was simplified for the variable's range, so the replacement stays within it.
    composed = outer.index.substitute({var: inner.index % var.extent})
    expected = outer.index.at({**GRID, var: inner.values % var.extent})
    assert np.all(composed.at(GRID) == expected)


@often
@given(formulas(), st.integers(-5, 40))
def test_masks_hold_where_their_conditions_do(formula, extent):
    holds = np.ones(formula.values.shape, bool)
    for condition in ix.within((), formula.index, extent):
        holds &= condition.at(GRID) >= 0
    assert np.array_equal(holds, (formula.values >= 0) & (formula.values < extent))


shapes = st.lists(st.integers(1, 6), min_size=1, max_size=4).map(tuple)


@given(shapes)
def test_flattening_undoes_unflattening(shape):
    position = Var("position", math.prod(shape)).index
    assert ix.flatten(ix.unflatten(position, shape), shape) == position


@given(shapes, st.data())
def test_digits_recover_a_layout(shape, data):
    strides = ix.dense_strides(shape, data.draw(st.permutations(range(len(shape)))))
    position = Var("position", math.prod(shape))
    address = ix.dot(ix.unflatten(position.index, shape), strides)
    assert_digits_add_up(address, position)


def test_a_diagonal_and_a_window_need_no_division():
    i, j = Var("i", 7).index, Var("j", 6).index
    assert ix.unflatten(i * 8, (7, 7)) == (i, i)
    assert (j * 13 + i) % 12 == j + i and (j * 13 + 6 - i) % 12 == j + 6 - i


def assert_digits_add_up(index, var):
    points = np.arange(var.extent)
    digits = ix.digits(index, var)
    assert math.prod(digit.extent for digit in digits) == var.extent
    steps = sum(points // digit.place % digit.extent * digit.stride for digit in digits)
    assert np.all(index.at({}) + steps == index.at({var: points}))


# Chains of views. Each step makes the same view of a node and of an array of addresses.

PADDING = -1


def reshape(draw, node, array):
    sizes, rest = [], node.size
    for _ in range(draw(st.integers(0, 3))):
        sizes.append(draw(st.sampled_from([n for n in range(1, 13) if rest % n == 0])))
        rest //= sizes[-1]
    shape = tuple(draw(st.permutations([*sizes, rest])))
    return ir.Reshape(node, shape), array.reshape(shape)


def permute(draw, node, array):
    axes = tuple(draw(st.permutations(range(node.ndim))))
    return ir.Permute(node, axes), array.transpose(axes)


def take_slice(draw, node, array):
    starts = tuple(draw(st.integers(0, n - 1)) for n in node.shape)
    steps = tuple(draw(st.sampled_from([1, -1, 2, -3])) for _ in node.shape)
    sliced = array[tuple(slice(a, None, k) for a, k in zip(starts, steps, strict=True))]
    return ir.Slice(node, starts, steps, sliced.shape), sliced


def expand(draw, node, array):
    shape = (draw(st.integers(1, 3)), *(2 if n == 1 else n for n in node.shape))
    return ir.Expand(node, shape), np.broadcast_to(array, shape)


def pad(draw, node, array):
    widths = [(draw(st.integers(0, 2)), draw(st.integers(0, 1))) for _ in node.shape]
    before, after = zip(*widths, strict=True)
    padded = ir.Pad(node, before, after, ir.Constant(PADDING, I64))
    return padded, np.pad(array, widths, constant_values=PADDING)


def repeat(draw, node, array):
    axis = draw(st.integers(0, node.ndim - 1))
    return ir.Concat((node, node), axis), np.concatenate([array, array], axis)


@st.composite
def view_chains(draw, steps):
    shape = draw(shapes)
    node = ir.Input(shape, I64, ix.dense_strides(shape))
    array = np.arange(node.size).reshape(shape)
    for step in draw(st.lists(st.sampled_from(steps), min_size=1, max_size=6)):
        if node.size <= 2000:
            node, array = step(draw, node, array)
    return node, array


def loads(node, position):
    """The address and mask of each load that element `position` of the node comes down to."""
    wanted = [ir.Element(node, ix.unflatten(position.index, node.shape))]
    while wanted:
        node, index, mask = wanted.pop()
        if isinstance(node, ir.Input):
            yield ix.dot(index, node.strides), mask
        wanted += node.needs(index, mask)


@often
@given(view_chains([reshape, reshape, permute, take_slice, expand, pad, repeat]))
def test_views_load_what_numpy_shows(chain):
    node, array = chain
    position = Var("position", node.size)
    points = {position: np.arange(node.size)}
    loaded = np.full(node.size, PADDING)
    for address, mask in loads(node, position):
        is_active = np.ones(node.size, bool)
        for condition in mask:
            is_active &= condition.at(points) >= 0
        assert np.all(loaded[is_active] == PADDING), "two loads claim one element"
        loaded = np.where(is_active, address.at(points), loaded)
    assert np.array_equal(loaded, array.ravel())


@often
@given(view_chains([reshape, permute, take_slice, expand]))
def test_digits_of_a_view_add_up_if_there_are_any(chain):
    node, _ = chain
    position = Var("position", node.size)
    [(address, _)] = loads(node, position)
    if ix.digits(address, position) is not None:
        assert_digits_add_up(address, position)
