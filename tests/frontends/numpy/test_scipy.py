"""The ufuncs of scipy.special, compared with SciPy's."""

import functools

import mpmath
import numpy as np
import pytest

import refuse
from refuse.dtypes import F32, F64, SHORT_NAMES
from refuse.errors import UnsupportedError
from tests.frontends.numpy.test_ufuncs import edge_values
from tests.support import DEVICES
from tests.support.interpreter import Interpreted, assert_same, check, run

special = pytest.importorskip("scipy.special")

UNARY = ["entr", "erf", "erfc", "erfcinv", "erfinv", "exp10", "expit", "gammaln", "log_expit"]
UNARY += ["log_ndtr", "logit", "ndtr", "ndtri"]
BINARY = ["kl_div", "rel_entr", "xlog1py", "xlogy"]
EVERYWHERE = [*DEVICES, pytest.param("webgpu", marks=pytest.mark.webgpu)]
MOST_ULP = 8


def operands(name, dtype, count=40):
    """The whole domain, with more points in the tails and near the zeros."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    unit = rng.random(count)
    tiny, small = float(info.tiny) ** (0.7 * unit), float(info.eps) ** unit
    near = np.concatenate([1 - small, 1 + small])
    positive = np.concatenate([tiny, 1 / tiny, near, 2 * near, 3 * unit, 14 * unit])
    chance = np.concatenate([tiny, unit, 1 - small, near / 2])
    if name in BINARY:
        others = np.concatenate([rng.permutation(positive), positive * rng.uniform(0.3, 3)])
        x, y = np.tile(positive, 2), others
        return [x.astype(dtype), y.astype(dtype)]
    domains = {
        "entr": positive,
        "erfcinv": 2 * chance,
        "erfinv": np.concatenate([chance, -chance]),
        "gammaln": np.concatenate([positive, -2 * chance]),
        "logit": chance,
        "ndtri": chance,
    }
    return [domains.get(name, np.concatenate([tiny, 11 * unit, -11 * unit, -tiny])).astype(dtype)]


# Where SciPy's own float64 loses its digits.
BETTER = {
    "gammaln": lambda x: mpmath.loggamma(x).real if x > 0 or x % 1 else mpmath.inf,
    "kl_div": lambda x, y: x * mpmath.log(x / y) - x + y,
}


def exact(name, *args):
    args = [x.astype(F64) for x in args]
    if name not in BETTER:
        return getattr(special, name)(*args)
    with mpmath.workdps(60):
        return np.array([float(BETTER[name](*map(mpmath.mpf, x))) for x in zip(*args, strict=True)])


def worst_ulp(got, want):
    with np.errstate(all="ignore"):
        rounded = want.astype(got.dtype)
        ulp = np.maximum(np.spacing(np.abs(rounded)), 2.0**-120 if got.dtype == F32 else 0)
        return np.where(got == rounded, 0, np.abs(got - want) / ulp).max()


@functools.cache
def cases(dtype):
    given = {name: operands(name, dtype) for name in UNARY + BINARY}
    return given, {name: exact(name, *args) for name, args in given.items()}


def assert_accurate(dtype, device):
    given, wanted = cases(dtype)
    fn = refuse.jit(lambda given: {k: getattr(special, k)(*x) for k, x in given.items()}, device)
    for name, got in fn(given).items():
        assert got.dtype == dtype
        if dtype == F64 and name in ("erfc", "ndtr", "log_ndtr"):  # SciPy rounds x * x
            (x,) = given[name]
            assert (abs(got - wanted[name]) <= (8 + x * x) * np.spacing(abs(got))).all(), name
        else:
            assert worst_ulp(got, wanted[name]) <= MOST_ULP, name


@pytest.mark.parametrize("device", EVERYWHERE)
def test_accuracy_in_float32(device):
    assert_accurate(F32, device)


def test_accuracy_in_float64(device):
    assert_accurate(F64, device)


@pytest.mark.parametrize("name", UNARY + BINARY)
def test_dtypes_and_special_values(name):
    ufunc = getattr(special, name)
    for dtype in SHORT_NAMES:
        values = edge_values(dtype)
        if dtype == F64:  # at the ends of its range SciPy overflows, and we do not
            values = np.array([-np.inf, -3, -1, -0.5, -0.0, 0, 0.5, 1, 2, 40, np.inf, np.nan])
        elif dtype != F32:  # nor do we lose kl_div of two large neighbours
            values = values[~np.isfinite(values) | (abs(values.astype(F64)) < 10)]
        if ufunc.nin == 1:
            check(ufunc, values, note=str(dtype))
        else:
            check(lambda x: (ufunc(x[:, None], x), ufunc(x, 2.0), ufunc(0, x)), values, note=dtype)


def density(x):
    return np.exp(-x * x / 2) / np.sqrt(2 * np.pi)


# In the first operand, and then in the second.
SLOPES = {
    "entr": lambda x: [-np.log(x) - 1],
    "erfcinv": lambda q: [-np.sqrt(np.pi) / 2 * np.exp(special.erfcinv(q) ** 2)],
    "erfinv": lambda y: [np.sqrt(np.pi) / 2 * np.exp(special.erfinv(y) ** 2)],
    "expit": lambda x: [special.expit(x) * special.expit(-x)],
    "gammaln": lambda x: [np.where(x < 0, np.vectorize(digamma)(x), special.psi(x))],
    "kl_div": lambda x, y: [np.log(x) - np.log(y), 1 - x / y],
    "log_expit": lambda x: [special.expit(-x)],
    "log_ndtr": lambda x: [np.sqrt(2 / np.pi) / special.erfcx(-x / np.sqrt(2))],
    "logit": lambda p: [1 / p / (1 - p)],
    "ndtr": lambda x: [density(x)],
    "ndtri": lambda p: [1 / density(special.ndtri(p))],
    "rel_entr": lambda x, y: [np.log(x) - np.log(y) + 1, -x / y],
    "xlog1py": lambda x, y: [np.log1p(y), x / (1 + y)],
    "xlogy": lambda x, y: [np.log(y), x / y],
}
SEAMS = np.array([-1e4, -16, -10, -3.3, -1, -0.5, 0, 0.25, 0.3, 0.5, 1, 2, 3, 10, 1e4])


def digamma(x):
    """SciPy's loses its digits near the poles."""
    return float(mpmath.digamma(x)) if x < 0 and x % 1 else np.nan


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("name", SLOPES)
def test_gradient(name, dtype):
    ufunc = getattr(special, name)
    pairs = zip(operands(name, dtype), np.meshgrid(*[SEAMS] * ufunc.nin), strict=True)
    given = [np.append(x, seams).astype(dtype) for x, seams in pairs]
    with np.errstate(all="ignore"):
        got = run(refuse.grad(lambda *x: ufunc(*x).sum(), tuple(range(ufunc.nin))), *given)
        wanted = np.array(SLOPES[name](*(x.astype(F64) for x in given)))
        inside = np.isfinite([ufunc(*given), *wanted.astype(dtype)]).all(0)
    rtol = 2e-5 if dtype == F32 else 1e-11
    np.testing.assert_allclose(np.array(got)[:, inside], wanted[:, inside], rtol, rtol / 10)


def test_scipy_finds_its_ufuncs_in_the_namespace():
    x = np.array([0.25, 3], F32)
    assert_same(run(lambda x: x.__array_namespace__().special.ndtr(x), x), special.ndtr(x))


def test_the_options_of_a_ufunc():
    def fn(x, rate):
        special.expit(x, out=x, where=x > 1)
        return special.logit(x, dtype=F64), special.xlogy.outer(x, x), x * special.ndtr(rate)

    check(fn, np.array([0.25, 3], F32), 0.5)


def test_other_ufuncs_are_refused():
    with pytest.raises(UnsupportedError, match="the ufunc j0"):
        Interpreted(special.j0, np.ones(2))
