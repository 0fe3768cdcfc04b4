"""Every rule, against finite differences and against PyTorch, to the second order."""

import numpy as np
import pytest

import refuse
from refuse import ir, nn
from refuse.autodiff.derivatives import DERIVATIVES
from refuse.autodiff.rules import RULES
from refuse.ops import OPS, PREDICATES
from tests.support import assert_same
from tests.support.interpreter import Interpreted, run

torch = pytest.importorskip("torch")
F = torch.nn.functional

INDEX = np.array([2, 0, 2, -1])
UFUNCS = [op for op in DERIVATIVES if isinstance(getattr(np, op, None), np.ufunc)]
IN_TORCH = {"power": "pow", "rint": "round", "arctan2": "atan2"}


def written(x, key, value):
    x = x.clone() if isinstance(x, torch.Tensor) else x.copy()
    x[key] = value
    return x


def at(ufunc):
    def function(x, y):
        x = x.copy()
        ufunc.at(x, INDEX, y)
        return x

    return function


def reduced_at(how):
    return lambda x, y: x.scatter_reduce(0, torch.tensor(INDEX % 4)[:, None].expand(4, 5), y, how)


def of_ufunc(op):
    def ours(x, y):
        x, y = (x + 1 if op == "arccosh" else x), ((y * 4).astype(int) if op == "ldexp" else y)
        return getattr(np, op)(*(x, y)[: OPS[op].arity])

    def theirs(x, y):
        x = x + 1 if op == "arccosh" else x
        return getattr(torch, IN_TORCH.get(op, op))(*(x, y)[: OPS[op].arity])

    return ours, None if op in ("cbrt", "ldexp", "nextafter", "floor_divide") else theirs


def both(function):
    return function, function


# Each takes two matrices of 4 x 5 in (0.1, 0.9): in NumPy, and in PyTorch if that can say it.
CASES = {
    **{op: of_ufunc(op) for op in UFUNCS},
    "literal powers": both(lambda x, y: x**3 + x**-1.5 + 2**y + y**0),
    "where": (lambda x, y: np.where(x > y, x, y * y), lambda x, y: torch.where(x > y, x, y * y)),
    "rsqrt": (lambda x, y: nn.rsqrt(x), lambda x, y: x.rsqrt()),
    "erf": (lambda x, y: nn.erf(x), lambda x, y: x.erf()),
    "gelu": (lambda x, y: nn.gelu(x - y), lambda x, y: F.gelu(x - y)),
    "silu": (lambda x, y: nn.silu(x - y), lambda x, y: F.silu(x - y)),
    "broadcasts": both(lambda x, y: x[0] * y / y[:, :1] + x[1, 2] / x.sum()),
    "views": both(lambda x, y: x.T.reshape(2, 10)[:, 1::3] * y[1:, 2:].reshape(3, 3)[:2]),
    "slices in a row": both(lambda x, y: x[0] * x[1] + x[3] * x[1:3].sum(0) * y[:, 2:3]),
    "flips": (lambda x, y: x[::-1, ::-2], lambda x, y: x.flip(0, 1)[:, ::2]),
    "pad": (lambda x, y: np.pad(x, 1, constant_values=y[0, 0]) ** 2, None),
    "concatenate": (lambda x, y: np.hstack([x, y, x]), lambda x, y: torch.hstack([x, y, x])),
    "gather": both(lambda x, y: x[INDEX] * y[INDEX, INDEX[::-1].copy()][:, None]),
    "sum": both(lambda x, y: (x * y).sum(0) * x.mean()),
    "max": (lambda x, y: x.max(1) * y.min(), lambda x, y: x.amax(1) * y.amin()),
    "fmax.reduce": (lambda x, y: np.fmax.reduce(x * y), lambda x, y: (x * y).amax(0)),
    "prod": both(lambda x, y: x.prod(0) * y.prod()),
    "std": (lambda x, y: x.std(0, ddof=1), lambda x, y: x.std(0)),
    "hypot.reduce": (lambda x, y: np.hypot.reduce(x), lambda x, y: x.norm(dim=0)),
    "logaddexp.reduce": (lambda x, y: np.logaddexp.reduce(x), lambda x, y: x.logsumexp(0)),
    "logaddexp2.reduce": (lambda x, y: np.logaddexp2.reduce(x), None),
    "cumsum": both(lambda x, y: x.cumsum(1) * y),
    "cumprod": both(lambda x, y: x.cumprod(0)),
    "cummax": (lambda x, y: np.maximum.accumulate(x, 1), lambda x, y: x.cummax(1).values),
    "hypot.accumulate": (lambda x, y: np.hypot.accumulate(x), None),
    "logaddexp.accumulate": (
        lambda x, y: np.logaddexp.accumulate(x),
        lambda x, y: x.logcumsumexp(0),
    ),
    "logaddexp2.accumulate": (lambda x, y: np.logaddexp2.accumulate(x), None),
    "products": both(lambda x, y: (x @ y.T @ x)[None].mT @ y[:, 0]),
    "a shared matrix": both(
        lambda x, y: (x @ y.T[:, :3][None].reshape(3, 5, 1)).reshape(3, 1, 4) @ y
    ),
    "the best of a product": (lambda x, y: (x @ y.T).max(1), lambda x, y: (x @ y.T).amax(1)),
    "softmax": (lambda x, y: nn.softmax(x * 3, 0), lambda x, y: F.softmax(x * 3, 0)),
    "attention": (
        lambda x, y: nn.softmax(np.tile(x, (3, 1)) @ np.tile(y, (3, 1)).T) @ np.tile(x, (3, 1)),
        lambda x, y: F.softmax(x.tile(3, 1) @ y.tile(3, 1).T, -1) @ x.tile(3, 1),
    ),
    "a maximum that counts": (
        lambda x, y: (e := np.exp(x - x.max(1, keepdims=True))) / (e.sum(1, keepdims=True) + 1),
        lambda x, y: (e := (x - x.amax(1, True)).exp()) / (e.sum(1, True) + 1),
    ),
    "a sum across the maxima": (
        lambda x, y: (e := np.exp(x[:, :4] - x[:, :4].max(1, keepdims=True))) / e.sum(1),
        lambda x, y: (e := (x[:, :4] - x[:, :4].amax(1, True)).exp()) / e.sum(1),
    ),
    "layer_norm": (
        lambda x, y: nn.layer_norm(x, 5, y[0], y[1]),
        lambda x, y: F.layer_norm(x, [5], y[0], y[1]),
    ),
    "cross_entropy": (
        lambda x, y: nn.cross_entropy(x, INDEX % 5),
        lambda x, y: F.cross_entropy(x, torch.tensor(INDEX % 5)),
    ),
    "write to a slice": both(lambda x, y: written(x, np.s_[1:3, ::2], y[:2, :3] ** 2) * x),
    "write through a mask": both(lambda x, y: written(x, x > y, y[x > y] ** 2)),
    "assignment": (lambda x, y: written(x, (y[:, 0] * 0).astype(int) + INDEX, y) ** 2, None),
    "add.at": (at(np.add), reduced_at("sum")),
    "multiply.at": (at(np.multiply), reduced_at("prod")),
    "maximum.at": (at(np.maximum), reduced_at("amax")),
    **{f"{op}.at": (at(getattr(np, op)), None) for op in ("divide", "hypot", "logaddexp")},
}


def arguments(seed=0):
    return list(np.random.default_rng(seed).uniform(0.1, 0.9, (2, 4, 5)))


def scalar(function, library=np):
    return lambda x, y: library.sin(function(x, y) * 1.3).sum()


def along(gradient, ways):
    return lambda x, y: sum((g * way).sum() for g, way in zip(gradient(x, y), ways, strict=True))


def test_every_node_and_every_op_on_floats_has_a_rule():
    on_floats = {name for name, op in OPS.items() if "f" in op.kinds} - PREDICATES
    assert set(DERIVATIVES) == on_floats
    kinds = {x for x in vars(ir).values() if isinstance(x, type) and issubclass(x, ir.Node)}
    assert kinds - set(RULES) == {ir.Node, ir.View, ir.Input, ir.Scalar, ir.Constant, ir.Iota}


@pytest.mark.parametrize("name", CASES)
def test_two_derivatives_match_finite_differences(name):
    function, (x, y), (dx, dy) = scalar(CASES[name][0]), arguments(), arguments(1)
    for _ in range(2):
        values, function = (
            Interpreted(function, x, y),
            along(refuse.grad(function, (0, 1)), (dx, dy)),
        )
        ahead, behind = (values(x + step * dx, y + step * dy) for step in (1e-6, -1e-6))
        assert run(function, x, y) == pytest.approx((ahead - behind) / 2e-6, rel=1e-6, abs=1e-7)


def in_torch(function, *arrays):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    found = torch.autograd.grad(function(*tensors), tensors, materialize_grads=True)
    return [x.numpy() for x in found]


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][1]])
def test_it_matches_pytorch(name):
    ours, theirs = CASES[name]
    found = run(refuse.grad(scalar(ours), (0, 1)), *arguments())
    assert_same(found, in_torch(scalar(theirs, torch), *arguments()), rtol=1e-11, atol=1e-13)


EXTREME = np.array(
    [[-1e4, -200, -90, 0, 90, 200, 1e4], [3] * 7, [0] * 7, [0, 2, 0, 1, 2, 1, 2]], "f4"
)
EDGES = {
    "sigmoid": (nn.sigmoid, torch.sigmoid),
    "sigmoid by hand": (lambda x: 1 / (1 + np.exp(-x)), torch.sigmoid),
    "silu": (nn.silu, F.silu),
    "gelu": (lambda x: nn.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh")),
    "softplus": (lambda x: np.logaddexp(x, 0), F.softplus),
    "softmax": (lambda x: nn.softmax(x * 1e5), lambda x: F.softmax(x * 1e5, -1)),
    "log_softmax": (nn.log_softmax, lambda x: F.log_softmax(x, -1)),
    "masked": (
        lambda x: nn.softmax(np.where(np.tri(4, 7, dtype=bool), x, -np.inf)),
        lambda x: F.softmax(x.masked_fill(torch.ones(4, 7).tril() == 0, -np.inf), -1),
    ),
    "layer_norm": (lambda x: nn.layer_norm(x, 7), lambda x: F.layer_norm(x, [7])),
    "rms_norm": (lambda x: nn.rms_norm(x, 7, eps=1e-6), lambda x: F.rms_norm(x, [7], eps=1e-6)),
    "norm": (lambda x: np.linalg.norm(x, axis=1, keepdims=True), lambda x: x.norm(2, 1, True)),
    "ties": (lambda x: x.max(1, keepdims=True) + abs(x), lambda x: x.amax(1, True) + abs(x)),
    "prod": (lambda x: x[1:].prod(1, keepdims=True)[-1], lambda x: x[1:].prod(1, True)[-1]),
    "cumprod": both(lambda x: x[3].cumprod(0) + x[3, 3:4].cumprod(0) * (x[3] - 1).cumprod(0)),
}


@pytest.mark.parametrize("name", EDGES)
def test_it_is_as_stable_as_pytorchs_at_extremes_ties_and_zeros(name, device):
    (ours, theirs), weights = EDGES[name], np.arange(1, 8, dtype="f4")
    found = refuse.jit(refuse.grad(lambda x: (ours(x) * weights).sum()), device=device)(EXTREME)
    (exact,) = in_torch(lambda x: (theirs(x) * torch.tensor(weights)).sum(), EXTREME.astype("f8"))
    assert_same(found, exact.astype("f4"), rtol=1e-5, atol=1e-6 * np.abs(exact).max())
