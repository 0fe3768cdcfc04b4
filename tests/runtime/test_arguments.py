"""An argument is taken for what it is, and its stand-in answers as it would."""

import collections
import copy
import dataclasses
import enum
import numbers
import operator
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import refuse
from refuse.runtime import trees
from refuse.runtime.arguments import Arguments
from tests.support import assert_same, check

X = np.arange(4.0)


# Constants that are equal, and not the same


@dataclasses.dataclass(frozen=True)
class Settings:
    gain: object


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    gain: object


HOLDERS = {
    "dataclass": (Settings, lambda held: held.gain),
    "slots": (Slotted, lambda held: held.gain),
    "nested": (lambda x: Settings((1, Slotted(x))), lambda held: held.gain[1].gain),
    "frozenset": (lambda x: frozenset([x]), max),
    "key": (lambda x: {(x,): None}, lambda held: max(held)[0]),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_equal_settings_of_other_types(name):
    hold, take = HOLDERS[name]

    def amplify(x, settings):
        return x * take(settings), np.copysign(1, take(settings) * np.ones_like(x, float))

    fused, pixels = refuse.jit(amplify), np.uint8([200])
    for gain in (2, 2.0, np.float32(2), 1, True, 0.0, -0.0):
        assert_same(fused(pixels, hold(gain)), amplify(pixels, hold(gain)))
    traces = refuse.cache_info().traces
    fused(pixels, hold(2.0))
    assert refuse.cache_info().traces == traces


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: np.ndarray

    def scale(self, x):
        return x * self.weight


class Named:
    def __init__(self, name, *parts):
        self.name, self.parts, self.uses = name, parts, 0

    def __eq__(self, other):
        return self.name == other.name

    def __hash__(self):
        return hash(self.name)


def test_what_equality_leaves_out_is_not_in_the_key():
    assert_same(refuse.jit(lambda x, act: act(x))(X, Layer(X).scale), X * X)
    shared = Named("leaf")
    for _ in range(100):
        shared = Named("fork", shared, shared)
    fused, traces = refuse.jit(lambda x, named: x * len(named.name)), refuse.cache_info().traces
    for shared.uses in range(3):  # noqa: B020
        assert_same(fused(X, shared), X * 4)
    assert refuse.cache_info().traces == traces + 1


class Size(enum.IntEnum):
    DOUBLE = 2


class Rate(float):
    pass


@pytest.mark.parametrize("number", [Size.DOUBLE, Rate(0.1)], ids=repr)
def test_a_subclass_of_a_number_promotes_as_in_numpy(number):
    def fn(x, y):
        return x * number, y + number, np.where(x > 1, y, number), np.clip(x, number, None)

    check(fn, np.uint8([200, 1]), np.float32([1, 3]), device="cpu")


class Dotted(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(collections.OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


class Private(dict):
    w, rate = (property(operator.attrgetter(key)) for key in ("_w", "_rate"))

    def __init__(self, **items):
        for key, value in items.items():
            self[key] = value

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, f"_{key}", value)


class Immutable(dict):
    __setitem__ = update = None
    w, rate = (property(operator.itemgetter(key)) for key in ("w", "rate"))


@pytest.mark.parametrize("kind", [Dotted, Mirrored, Private, Immutable])
def test_a_dict_that_is_read_by_attribute(kind):
    fused = refuse.jit(lambda p: kind(w=p.w * p.rate))
    for w, rate in ((X, 2.0), (X + 1, 5.0)):
        result = fused(kind(w=w, rate=rate))
        assert type(result) is kind
        assert_same((result.w, result["w"]), (w * rate, w * rate))


def test_the_other_attributes_of_a_dict_are_state():
    options, fused = Mirrored(x=X), refuse.jit(lambda p: p["x"] * p.gain)
    options.gain = 2
    assert_same(fused(options), X * 2)
    options.gain = 3
    with pytest.warns(refuse.RefuseWarning, match="gain changed"):
        fused(options)


def test_a_counter_is_a_dict():
    assert refuse.jit(lambda c, x: x.sum() * c["n"])(collections.Counter(n=3), X) == 18
    assert refuse.jit(lambda x: collections.Counter(n=x.sum()))(X) == collections.Counter(n=6)


# Arrays that are not plain


class Modulo5(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *args, **options):
        return getattr(ufunc, method)(*map(np.asarray, args), **options) % 5


class OneBased(np.ndarray):
    def __getitem__(self, k):
        return super().__getitem__(k - 1)


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.tag = getattr(source, "tag", None)


@pytest.mark.parametrize(("kind", "own"), [(Modulo5, "__array_ufunc__"), (OneBased, "__getitem__")])
def test_a_subclass_with_its_own_arithmetic(kind, own):
    fused = refuse.jit(lambda a: a[1] + a)
    fused(X)
    with pytest.warns(refuse.RefuseWarning, match=f"a is a {kind.__name__}.*{own}"):
        fused(X.view(kind))


def test_a_subclass_of_tensors():
    torch = pytest.importorskip("torch")

    class Doubling(torch.Tensor):
        def __add__(self, other):
            return super().__add__(other) * 2

    fused = refuse.jit(lambda a: a + 1)
    fused(torch.nn.Parameter(torch.ones(2), requires_grad=False))
    with pytest.warns(refuse.RefuseWarning, match="__add__"):
        fused(torch.ones(2).as_subclass(Doubling))


def test_subclasses_that_compute_as_arrays_do(tmp_path):
    mapped = np.memmap(tmp_path / "x", X.dtype, "w+", shape=X.shape)
    mapped[:] = X
    for x in (mapped, X.view(Tagged)):
        assert_same(refuse.jit(lambda a: a + 1)(x), X + 1)


def test_the_other_byte_order():
    swapped, bits = X.astype(X.dtype.newbyteorder()), refuse.jit(lambda x: x.view(np.uint64))
    check(lambda x: x * 2 + swapped, swapped, device="cpu")
    bits(X)
    with pytest.warns(refuse.RefuseWarning, match="byte order"):
        bits(swapped)

    def fill(x):
        x.T.reshape(-1)[0] = 9

    with pytest.raises(ValueError, match="read-only"):
        refuse.jit(fill)(swapped.reshape(2, 2).T)


class Metres:
    """It wraps an array, and overrides NumPy's functions."""

    __array_function__ = lambda self, *call: "mine"  # noqa: E731

    def __init__(self, value):
        self.value = value

    def __array_ufunc__(self, ufunc, method, *args):
        return Metres(ufunc(*(getattr(x, "value", x) for x in args)))


class Reflecting:
    __array_ufunc__ = None

    def __rmul__(self, other):
        return other * 3

    __rpow__ = __rmul__


def test_types_that_override_numpy_get_their_turn():
    def fn(x, s):
        assert np.concatenate([x, Metres(x)]) == "mine"
        wrapped = x * Metres(2), Metres(2) * x, np.add(s, Metres(x))
        return *(each.value for each in wrapped), x * Reflecting(), x ** Reflecting()

    check(fn, X, 0.5, device="cpu")


def test_one_that_converts_to_an_array_is_taken_as_that():
    class Column(Metres):
        def __array__(self, dtype=None, copy=None):
            return self.value

    with pytest.warns(refuse.RefuseWarning, match="Column is computed with as a plain ndarray"):
        assert_same(refuse.jit(lambda x: x * Column(X))(X), X * X)


# Type checks

KINDS = (np.ndarray, np.generic, np.floating, np.float32, np.integer, float, int, numbers.Number)


@pytest.mark.parametrize("scalar", [0.5, np.float32(0.5)], ids=repr)
def test_a_type_check_takes_the_branch_that_numpy_takes(scalar):
    def kinds(x, s):
        values = x, x[1:] * 2, x.sum(), x.astype("f4").max(), x.argmax(), x[0, ...], s, s * 2
        return [(np.isscalar(v), *(isinstance(v, kind) for kind in KINDS)) for v in values]

    assert refuse.jit(kinds)(X, scalar) == kinds(X, scalar)


SIGNS, FLOATS = {np.ndarray: 1}, (float, np.float32)


def keeps_the_type(x, s):
    kind = type(x)
    return x if kind is np.ndarray else -x


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, s: x if type(x) is np.ndarray else -x,
        lambda x, s: x if type(s) is np.float64 else -x,
        lambda x, s: x if issubclass(type(x), np.ndarray) else -x,
        lambda x, s: x if type(s) in FLOATS else -x,
        lambda x, s: x * SIGNS.get(type(x), -1),
        keeps_the_type,
    ],
)
def test_a_check_of_the_exact_type_cannot_be_answered(fn):
    with pytest.warns(refuse.RefuseWarning, match=r"(?s)compares a type with .*isinstance"):
        refuse.jit(fn)(X, 0.5)


def test_other_uses_of_types_are_harmless():
    def fn(x, s, axis=0):
        if not isinstance(x, np.ndarray):
            raise TypeError(type(x))
        assert type(axis) is int
        assert x.dtype.type is not float
        return x.sum(axis) * s

    assert refuse.jit(fn)(X, 0.5) == 3


# Ordinary code

READ_ONLY_VIEWS = {
    "broadcast": lambda x: np.broadcast_to(x, (3, *x.shape)),
    "broadcast of an unknown layout": lambda x: np.broadcast_to(x.T + 1, (3, *x.shape)),
    "windows": lambda x: sliding_window_view(x.reshape(-1), 2),
    "diagonal": lambda x: np.diagonal(np.stack([x, x, x], 2)),
}


@pytest.mark.parametrize("name", READ_ONLY_VIEWS)
def test_the_copy_that_reshaping_a_view_makes_is_writable(name):
    def fn(x):
        view = READ_ONLY_VIEWS[name](x)
        y = view.reshape(-1)
        y[0] = 9
        return y, view + 0

    check(fn, X.reshape(2, 2), device="cpu")


def test_a_reshape_that_stays_a_view_is_not():
    def fill(x):
        np.broadcast_to(x, (3, 4)).reshape(3, 2, 2)[0] = 9

    def follow(x):
        y = x.reshape(2, 2).T + 1
        either = np.broadcast_to(y, (3, 2, 2)).reshape(3, 4)
        y += 1
        return either

    with pytest.raises(ValueError, match="read-only"):
        refuse.jit(fill)(X)
    with pytest.raises(refuse.RefuseError, match="may or may not share memory"):
        refuse.jit(follow)(X)


@pytest.mark.parametrize("dtype", [float, int, bool])
@pytest.mark.parametrize("key", [0, slice(None), [0, 1]], ids=repr)
def test_writing_into_a_plain_array_gets_our_error_and_its_way_out(dtype, key):
    def fill(x):
        out = np.zeros(2, dtype)
        out[key] = x.sum()
        return out

    with pytest.raises(refuse.RefuseError, match="like="):
        refuse.jit(fill)(X)


class Model:
    @refuse.jit
    def total(self, x):
        return x.sum()


def test_a_bound_method_pickles():
    for method in (Model().total, Model().total.force(lanes=2)):
        for twin in (pickle.loads(pickle.dumps(method)), copy.deepcopy(method)):
            assert twin(X) == 6
            assert twin.plan(X).explain() == method.plan(X).explain()


def test_code_from_the_command_line_has_its_lines():
    lines = "import refuse", "f = refuse.jit(lambda x: -x)", "x = refuse.Spec(9, 'f4')"
    program = "\n".join([*lines, "print(f.plan(x).explain())"])
    assert "<string>:2" in subprocess.check_output([sys.executable, "-c", program], text=True)


@pytest.mark.parametrize("kwargs", [{}, {"z": [np.ones(5), 6.0], "a": {2: np.ones(7), 1: 8.0}}])
def test_a_call_and_a_trace_take_the_leaves_in_one_order(kwargs):
    args = ({"b": np.ones(1), "a": (2.0, [np.ones(3)])}, None, [[], 4.0])
    given, leaves = Arguments(args, kwargs), trees.leaves((args, kwargs))
    assert list(map(len, given.arrays)) == [len(x) for x in leaves if type(x) is np.ndarray]
    assert given.floats == [x for x in leaves if type(x) is float]
