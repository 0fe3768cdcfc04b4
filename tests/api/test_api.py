"""Calling jitted functions: arguments, results, floats, nesting and methods."""

import copy
import gc
import math
import pickle
import weakref
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest

import refuse
from refuse.dtypes import BF16, F32
from tests.support import assert_same, check

X = np.random.default_rng(0).standard_normal((8, 24)).astype(F32)
Pair = namedtuple("Pair", "first second")


def work_of(action):
    """How many traces and compiles it takes."""
    before = refuse.cache_info()
    action()
    after = refuse.cache_info()
    return after.traces - before.traces, after.compiles - before.compiles


# Arguments and results


def test_nests_go_in_and_come_out(device):
    def fn(pair, *, more):
        return {"sum": pair.first + more["y"][0], "rest": [Pair(pair.second * 2, None), "text"]}

    got = refuse.jit(fn, device=device)(Pair(X, X[0]), more={"y": [X]})
    assert list(got) == ["sum", "rest"] and got["rest"][1] == "text"
    assert type(got["rest"][0]) is Pair and got["rest"][0].second is None
    assert_same((got["sum"], got["rest"][0].first), (X + X, X[0] * 2))


def test_equal_constants_of_different_types_get_their_own_plans():
    fused, flags = refuse.jit(lambda x, n: x + n, device="sim"), X > 0
    for n in (1, True, np.int8(1), 1.0, np.float32(1), np.float64(1), BF16.type(1)):
        assert_same(fused(flags, n), flags + n)


def test_keywords_may_have_any_name_and_order():
    fused = refuse.jit(lambda **named: named["self"] - named["other"], device="sim")
    assert_same((fused(self=X, other=2 * X), fused(other=X, self=2 * X)), (-X, X))


def test_an_array_of_the_other_byte_order_can_be_planned_for():
    swapped = np.ones(3, np.dtype("f4").newbyteorder())
    assert refuse.jit(np.exp).plan(swapped).bytes_moved == 24


def test_an_error_holds_its_whole_text_in_its_args():
    with pytest.raises(refuse.RefuseError) as caught:
        refuse.jit(lambda x: x.reshape(7) @ x)(X[0, :7, None].T)
    assert caught.value.args == (str(caught.value),)
    assert "test_api.py" in str(caught.value) and "hint:" in str(caught.value)


def test_each_layout_gets_its_own_plan(device):
    fused, square = refuse.jit(lambda x: x + x, device=device), X[:, :8]
    for x in (square.copy(), square.copy().T, square, X[:, 1:9], square.view(np.int32)):
        assert_same(fused(x), x + x)


@pytest.mark.parametrize("dtype", [F32, BF16, np.int64], ids=str)
def test_fields_of_packed_records_are_copied_and_never_written(dtype):
    records = np.zeros(8, [("tag", "u1"), ("value", dtype)])
    records["value"] = np.arange(8)
    for field in (records["value"], records["value"][1:], records["value"][3:4]):
        check(lambda x: x + x, field, device="cpu")
    with pytest.raises(ValueError, match="read-only"):
        refuse.jit(lambda x: np.add(x, x, out=x))(records["value"])


def test_overlap_is_checked_at_every_call():
    def add_into(a, b, c):
        a += b + c

    fused, x = refuse.jit(add_into, device="sim"), np.arange(32, dtype=F32)
    fused(x[:8], x[8:16], x[12:20])
    assert_same(x[:8], 3 * np.arange(8, dtype=F32) + 20)
    before = x.copy()
    for starts in ((4, 0, 16), (4, 16, 8), (0, 16, 0)):
        with pytest.raises(ValueError, match="overlap in memory"):
            fused(*(x[k : k + 8] for k in starts))
    assert_same(x, before, rtol=0)


def test_bad_arguments():
    fused, loop = refuse.jit(lambda x, *rest: x + 1), []
    loop.append(loop)
    for args, error, why in (
        ((X, {1}), TypeError, "must be hashable"),
        ((X, loop), ValueError, "contains itself"),
        ((X.astype(complex),), TypeError, "complex128"),
        ((np.array(["text"]),), TypeError, "<U4"),
        ((np.ma.masked_less(X, 0),), TypeError, "MaskedArray"),
        ((refuse.Spec(3, F32),), ValueError, "holds no data"),
    ):
        with pytest.raises(error, match=why) as caught:
            fused(*args)
        assert isinstance(caught.value, refuse.RefuseError)
    assert_same(fused(X), X + 1)


# Floats


@pytest.mark.parametrize("kind", [float, np.float16, np.float32, np.float64])
def test_a_changing_float_neither_traces_nor_compiles(device, kind):
    def step(w, g, options):
        return w - options["rate"] / (1 - options["decay"] ** 2) * g, options["rate"] * 2

    def attempt(rate):
        options = {"rate": kind(rate), "decay": rate / 4}
        assert_same(fused(X, X[0], options), step(X, X[0], options), atol=1e-6)

    fused = refuse.jit(step, device=device)
    attempt(0.1)
    assert work_of(lambda: [attempt(rate) for rate in (0.05, 0.0, -1e-3, math.nan)]) == (0, 0)


def test_a_float_that_is_read_is_keyed_by_its_bits():
    def fn(x, read, passed):
        return x * math.copysign(1, read) + passed

    def attempt(*floats):
        assert_same(fused(X, *floats), fn(X, *floats))

    fused = refuse.jit(fn, device="sim")
    assert work_of(lambda: [attempt(read, 1.0) for read in (0.0, -0.0, math.nan)]) == (3, 0)
    assert work_of(lambda: [attempt(read, 2.0) for read in (0.0, -0.0, math.nan)]) == (0, 0)


# Nesting, methods and pickles


@refuse.jit
def centre(x, scale=1.0):
    """Subtract each row's mean."""
    return (x - x.mean(-1, keepdims=True)) * scale


def test_nested_functions_fuse(device):
    outer = refuse.jit(lambda x, s: centre(x * x, s) + centre(X), device=device)
    plain = centre.__wrapped__
    assert_same(outer(X, 3.0), plain(X * X, 3.0) + plain(X), atol=1e-5)
    assert len(outer.plan(X, 3.0).kernels) == 1
    assert_same(refuse.jit(centre, device=device)(X), plain(X), atol=1e-6)


def test_a_traced_value_cannot_be_kept_for_later():
    kept = []
    with pytest.warns(refuse.RefuseWarning, match="changes kept"):
        refuse.jit(lambda x, s: kept.extend([x, s]), device="sim")(X, 2.0)
    for args in ((kept[0],), (X, kept[1])):
        with pytest.raises(refuse.RefuseError, match="outside the jitted call"):
            centre(*args)


class Layer:
    def __init__(self, weight):
        self.weight = weight

    @refuse.jit(device="sim")
    def __call__(self, x):
        return self.shifted(x) * self.weight

    @refuse.jit(device="sim")
    def shifted(self, x):
        return x + 1

    @classmethod
    @refuse.jit(device="sim")
    def named(cls, x):
        return x * len(cls.__name__)

    @staticmethod
    @refuse.jit(device="sim")
    def alone(x):
        return -x


@dataclass
class Unhashable(Layer):
    weight: np.ndarray


@pytest.mark.parametrize("kind", [Layer, Unhashable])
def test_each_object_has_its_own_plans_which_go_with_it(kind):
    first, second = kind(X[0]), kind(X[1])
    assert_same((first(X), second(X)), ((X + 1) * X[0], (X + 1) * X[1]))
    assert work_of(lambda pair=(first, second): [each(X) for each in pair]) == (0, 0)
    assert len(first.__call__.plan(X).kernels) == len(first.shifted.profile(X).kernels) == 1
    assert_same(first.shifted.force(threads=64)(X), X + 1)
    assert_same((first.named(X), kind.alone(X)), (X * len(kind.__name__), -X))
    alive = weakref.ref(first)
    del first, second
    gc.collect()
    assert alive() is None and not Layer.__call__._by_object


def test_an_object_that_is_a_value_is_an_ordinary_argument():
    class Affine(Pair):
        @refuse.jit(device="sim")
        def apply(self, x):
            return x * self.first + self.second

    assert_same(Affine(X[0], 1.0).apply(X), X * X[0] + 1, atol=1e-6)
    assert work_of(lambda: assert_same(Affine(X[1], 0.0).apply(X), X * X[1])) == (0, 0)


def test_it_passes_for_the_function_and_can_be_pickled():
    assert (centre.__name__, centre.__doc__) == ("centre", "Subtract each row's mean.")
    assert pickle.loads(pickle.dumps(centre)) is centre
    fused = refuse.jit(np.negative, device="sim")
    fused(X)
    for twin in (pickle.loads(pickle.dumps(fused)), copy.deepcopy(fused)):
        assert_same(twin(X), -X)
