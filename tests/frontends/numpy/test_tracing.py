"""Mutation, float arguments, captured arrays, and what cannot be traced."""

import math

import numpy as np
import pytest

from refuse import ir
from refuse.dtypes import F16, F32
from refuse.errors import RefuseError, UnsupportedError
from tests.support.interpreter import Interpreted, assert_same, check, run


def function(body):
    """A function of a (4, 6) `x` and 4 indices `i`, which returns the variable `y`."""
    scope = {"np": np}
    exec(f"def fn(x, i):\n    y = x; {body}; return y", scope)
    return scope["fn"]


def arguments():
    return np.random.default_rng(0).random((4, 6), F32), np.array([2, -1, 0, 2])


MUTATIONS = [
    "x += 1",
    "y = x + 1; x *= 2",
    "y = x[1:, ::2]; x -= 1",
    "y = x.T[::-1]; y[1] = 7; y *= 2",
    "x[1:] += x[:-1]",
    "x[:, :3] = 1; x[:, 3:] = x[:, :3] + 1",
    "x[[0, 1]] = x[[1, 0]]",
    "x[0], x[1] = x[1], x[0]",
    "x[0] = np.ones((1, 1, 6)); x[1, 2] = 2.5; x[2] = range(6); i[0] = 2.7",
    "y = x.reshape(-1); y[3::5] = 0",
    "y = x.T.reshape(-1); y[3::5] = 0",
    "y = x[:, ::2].reshape(-1); y += 1",
    "y = x[:, ::2].ravel(); y += 1",
    "y = x[:, :4].reshape(4, 2, 2); y += 1",
    "y = x.flatten(); y += 1",
    "y = x.copy() * 2; z = y.reshape(2, 12); z[0] = 0",
    "y = (x.T * 2).reshape(-1); y += 1",
    "y = x.copy(); y += 1",
    "y = x.conj(); y += 1",
    "y = np.tile(x, 1); y += 1",
    "y = np.einsum('ij->ji', x); x += 1",
    "y = x.astype(x.dtype); y += 1",
    "y = x.astype(x.dtype, copy=False); y += 1",
    "y = np.asarray(x, like=x); y += 1",
    "y = np.ascontiguousarray(x, like=x); y += 1",
    "y = np.broadcast_to(x[0], (2, 6)); x += 1",
    "y = x.diagonal(); x += 1",
    "y = x.view('i4'); y &= 0x7FFF0000",
    "a, y = np.split(x, 2); a += y",
    "y = x.sum(); z = y; z += 1",
    "y = x[0, 0]; x += 1; y += 5",
    "y = x[0, 0, ...]; y += 1",
    "y = np.where(x[0, 0] > 0, 1.0, 2.0); z = y; z += 1",
    "y = x[i]; y += 1",
    "y = x[i[1]]; y += 1",
    "x[:, i[0]] *= 2; x[i[1], i[0]] = 9",
    "x[x > 0.5] = 0",
    "x[x[:, 0] > 0.3] = x[0] * 2",
    "x[1:, x[0] > 0.3] = x[1:, :1]",
    "x[np.arange(4), i] -= 1",
    "x[i[:1]] = 3",
    "x[np.eye(4, 6, dtype=bool)] = i",
    "y = np.add(x, 1, out=x, where=x > 0.5)",
    "y = np.zeros_like(x, 'f2'); np.multiply(x[0], 2, out=y)",
    "y = np.modf(x * 9, out=(x, None))",
    "y = np.sum(x[1:], 0, None, x[0])",
    "np.clip(x, 0.2, 0.7, out=x); np.cumsum(x, 1, out=x)",
    "np.add.reduce(x, 1, out=x[:, 0])",
    "x @= x.T @ x; x **= 2",
    "x.fill(3); np.copyto(i, 1, where=i > 0)",
    "x[0, 0] = np.nan; np.nan_to_num(x, copy=False)",
]


@pytest.mark.parametrize("body", MUTATIONS)
def test_mutation_is_numpys(body):
    x, i = arguments()
    check(function(body), x, i)
    check(function(body), np.asfortranarray(x), i)
    check(function(body), np.tile(x, 2)[::-1, :6], i)


def test_random_views_and_writes_match_numpy_or_raise():
    steps = [
        lambda a: a.T,
        lambda a: a[::-1],
        lambda a: a[..., ::2],
        lambda a: a[None],
        lambda a: a.reshape(-1),
        lambda a: a.reshape(2, -1) if a.size % 2 == 0 else a,
        lambda a: a.ravel(),
        lambda a: a + 1,
        lambda a: a.copy(),
        lambda a: a.astype(a.dtype),
        lambda a: np.stack([a, a], 1),
        lambda a: np.roll(a, 1, 0),
        lambda a: np.broadcast_to(a, (2, *a.shape)).astype(a.dtype),
        lambda a: a[[0, 0]],
        lambda a: a.cumsum(0),
        lambda a: a.__iadd__(1),
        lambda a: a.__imul__(2),
    ]
    rng = np.random.default_rng(2)
    refused = 0
    for _ in range(400):
        program = [(rng.integers(len(steps)), -min(k + 1, rng.integers(1, 3))) for k in range(7)]

        def fn(x, program=program):
            arrays = [x]
            for step, operand in program:
                arrays.append(steps[step](arrays[operand]))
            return arrays

        try:
            check(fn, arguments()[0], note=str(program))
        except UnsupportedError:
            refused += 1
    assert refused < 30


REFUSED = [
    ("np.sort(x)", "numpy.sort"),
    ("x.sort()", "ndarray.sort"),
    ("np.linalg.inv(x)", "numpy.linalg.inv"),
    ("np.negative.at(x, i)", "negative.at"),
    ("np.subtract.reduce(x)", "subtract.reduce"),
    ("np.clip(x, 0, 1, casting='unsafe')", "casting"),
    ("np.pad(x, 1, 'median')", "median"),
    ("np.asarray(x)", "plain NumPy array"),
    ("np.ones(4)[i]", "like=x"),
    ("bool(x[0, 0])", "np.where"),
    ("float(x[0, 0])", "Python number"),
    ("x[x > 0][0]", "mask"),
    ("np.where(x)", "one argument"),
    ("x[: i[0]] = 0", "length depends"),
    ("x * 1j", "complex"),
    ("y = np.zeros((4, 6)); y += x", "like="),
    ("y = x.T + 1; z = y.reshape(-1); z += 1", "share memory"),
]


@pytest.mark.parametrize(("body", "words"), REFUSED)
def test_unsupported_calls_are_named(body, words):
    with pytest.raises(UnsupportedError, match=words) as caught:
        Interpreted(function(body), *arguments())
    assert "hint:" in str(caught.value)


@pytest.mark.parametrize("name", ["flat", "flags", "strides"])
def test_unsupported_attributes_are_named(name):
    def fn(x):
        assert not hasattr(x, name)
        return getattr(x, name)

    with pytest.raises(UnsupportedError, match=f"ndarray.{name}"):
        run(fn, np.ones(3))


def test_python_rounds_a_scalar_to_some_digits():
    x = np.array([1.234, 2.5])
    check(lambda x: round(x.sum(), 1), x)
    for fn in (lambda x: round(x.sum()), lambda x: round(x, 1)):
        with pytest.raises(RefuseError):
            run(fn, x)


def test_a_power_of_floats_that_turns_complex_is_an_error():
    traced = Interpreted(lambda x, scale: x * scale**0.5, np.ones(3), 4.0)
    with pytest.raises(UnsupportedError, match="complex"):
        traced(np.ones(3), -4.0)


def test_an_error_points_at_the_users_line():
    def fn(x):
        return np.median(x)

    with pytest.raises(UnsupportedError) as caught:
        run(fn, np.ones(3))
    assert f"{__file__}:{fn.__code__.co_firstlineno + 1}" in str(caught.value)


@pytest.mark.parametrize("body", ["np.broadcast_to(x, (2, 4, 6))[0] = 1", "x.sum()[...] = 1"])
def test_what_numpy_cannot_write_to(body):
    with pytest.raises(RefuseError):
        Interpreted(function(body), *arguments())


def test_an_argument_that_overlaps_itself_is_read_only():
    x, i = arguments()
    with pytest.raises(ValueError, match="overlap"):
        Interpreted(function("x += 1"), np.broadcast_to(x[0], x.shape), i)


def test_kinds_of_result():
    def fn(x, y):
        y += x
        return y, x, None, np.float32(2)

    traced = Interpreted(fn, np.ones(3), np.ones(3)).trace
    assert traced.results == (("argument", 1), ("output", 0), ("fixed", None), ("output", 1))
    assert traced.graph.outputs[2].overwrites is traced.graph.inputs[1]


def test_a_leaked_value_is_an_error():
    leaked = []
    run(lambda x, s: leaked.extend([x, s]), np.ones(3), 1.0)
    for value in leaked:
        with pytest.raises(UnsupportedError, match="outside the jitted call"):
            value + 1
        with pytest.raises(UnsupportedError, match="outside the jitted call"):
            run(lambda x, value=value: x * value, np.ones(3))


# Float arguments


@pytest.mark.parametrize("dtype", [F16, F32, np.int8])
def test_float_arguments_change_without_a_new_trace(dtype):
    table = np.array([1, 5, 2], F32)

    def fn(x, a, b):
        return (
            x * (1 - a**3) / b,
            x * np.sqrt(a),
            x + np.float32(2) * a,
            x > a,
            table * a,
            np.where(x > 1, x, -b),
            np.clip(x, a, np.clip(b, 0, 3)),
            np.full_like(x, b),
            np.pad(x, 1, constant_values=a),
            2**a + b,
        )

    x = np.array([1, 2, 3], dtype)
    traced = Interpreted(fn, x, 0.5, 2.0)
    assert traced.trace.specialized == frozenset()
    assert_same(traced(x, 1.25, 7.5), fn(x, 1.25, 7.5))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, a, b: x * a * math.sqrt(b),
        lambda x, a, b: (x * a) ** (b + 1),
        lambda x, a, b: x * a if b > 0 else x,
        lambda x, a, b: x[: int(b)] * a,
        lambda x, a, b: x * a * np.float32(b),
        lambda x, a, b: x * a + np.where([True, False, True], np.ones(3, F32), b),
        lambda x, a, b: x * a + np.linspace(0, b, 3),
    ],
)
def test_specializing_on_a_float_is_recorded(fn):
    args = (np.ones(3, F32), 0.5, 2.0)
    assert Interpreted(fn, *args).trace.specialized == {1}
    check(fn, *args)


def test_long_chains_need_no_recursion():
    def fn(x, s):
        for _ in range(1500):
            s = s * 0.999 + 0.001
            x = (x + 1)[::-1]
        return x * s

    check(fn, np.ones(3), 0.5)


# Captured arrays


def test_arrays_with_a_formula_are_not_stored():
    def fn(x):
        rows = np.broadcast_to(np.arange(9, -3, -3, dtype=np.int8)[:, None], (4, 6))
        return x + np.ones((4, 6)) + np.arange(6) + rows + np.array(2.0), np.full(2, np.nan)

    assert Interpreted(fn, arguments()[0]).trace.captured == ()
    check(fn, arguments()[0])


def test_captured_arrays_are_frozen_compact_and_stored_once():
    table = np.array([0.0, -0.0, 0.0, 0.0, 0.0, 0.0], F32)
    x = arguments()[0]
    traced = Interpreted(lambda x: x / table + x / np.broadcast_to(table, (4, 6))[0], x)
    (stored,) = traced.trace.captured
    assert stored.ctypes.data % 16 == 0 and not stored.flags.writeable
    assert not np.shares_memory(stored, table)
    wide = Interpreted(lambda x: x + np.broadcast_to(table, (4, 6)), x)
    assert wide.trace.captured[0].size == 6
    assert isinstance(wide.trace.graph.inputs[1], ir.Input)


def test_a_captured_array_may_change_between_uses():
    def fn(x):
        table = np.array([3.0, 1.0, 2.0])
        before = x + table
        table[0] = 9
        return before, x + table

    check(fn, np.ones(3))
