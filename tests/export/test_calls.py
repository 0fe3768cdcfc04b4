"""A loaded function takes and gives what the jitted one does, and says what else is wrong."""

import collections
import logging
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

import refuse
from refuse import Dim, RefuseError, Spec, nn
from refuse.dtypes import BF16, F32
from refuse.frontends.numpy import export
from refuse.jitting import variants
from refuse.runtime import trees
from tests.support import ROOT, assert_same

ROWS = Dim("rows", max=64)
TABLE = np.linspace(1, 2, 16, dtype=F32)
Stats = collections.namedtuple("Stats", "peak rows")


def step(x, layer, rate, *, mode="fast"):
    hidden = nn.softmax(x @ layer["w"] * TABLE)
    x[:, :4] -= rate / x.shape[0] * hidden[layer["order"], :4]
    stats = Stats(hidden.max(), x.shape[0])
    return {"stats": stats, "kept": [hidden.cumsum(1), np.sqrt(rate) + 1, x], (1, 2): mode}


SPECS = Spec((ROWS, 8), F32), {"w": Spec((8, 16), F32), "order": Spec(ROWS, "int64")}, 0.5


def arguments(rows=5):
    rng = np.random.default_rng(rows)
    x, w = rng.random((rows, 8), F32), rng.random((8, 16), F32)
    return x, {"w": w, "order": rng.permutation(rows)}, 0.25 * rows


def assert_as_step(results, args, rows):
    expected_args = arguments(rows)
    expected = step(*expected_args)
    assert list(results) == list(expected)
    for got, want in zip(trees.leaves(results), trees.leaves(expected), strict=True):
        assert type(got) is type(want)
        assert_same(got, want, atol=1e-6)
    assert_same(args[0], expected_args[0], atol=1e-6)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "step.refuse"
    refuse.jit(step).export(path, *SPECS, mode="fast", arch="cpu")
    return path


def test_nests_floats_writes_and_captured_arrays(path):
    loaded = refuse.load(path)
    for rows in (5, 1, 64, 5):
        args = arguments(rows)
        results = loaded(*args, mode="fast")
        assert_as_step(results, args, rows)
        assert results["kept"][2] is args[0] and results["stats"].rows == rows
    assert repr(loaded) == "<step(x, layer, rate, mode) for cpu, rows from 1 to 64>"


def test_keywords_may_come_in_any_order(path):
    loaded = pickle.loads(pickle.dumps(refuse.load(path)))
    for rows in (5, 5, 9):
        x, layer, rate = args = arguments(rows)
        results = loaded(mode="fast", rate=rate, layer=layer, x=x)
        assert_as_step(results, args, rows)


def test_results_are_of_the_arguments_library(exported):
    torch = pytest.importorskip("torch")
    scale = TABLE.astype(BF16)
    loaded = exported(lambda x: x * scale, Spec((ROWS, 16), BF16))
    for rows in (3, 4):
        result = loaded(torch.ones(rows, 16, dtype=torch.bfloat16))
        assert result.dtype == torch.bfloat16
        assert_same(result.float().numpy(), np.tile(scale.astype(F32), (rows, 1)))


def test_strides_may_be_dims(exported):
    pitch, half = Dim("pitch", max=100), Dim("half", max=20)
    loaded = exported(lambda x: x.sum(0), Spec((ROWS, 2 * half), F32, (pitch, 1)))
    whole = np.arange(630, dtype=F32).reshape(21, 30)
    for x in whole, whole[:5, 3:9], whole[::3, :2]:
        assert_same(loaded(x), x.sum(0))
    with pytest.raises(RefuseError, match=r"axis 1 of x has size 5, and it must be 2\*half"):
        loaded(whole[:, :5])


def test_a_method_takes_its_object_along(tmp_path):
    class Layer:
        def __init__(self):
            self.weight = TABLE

        @refuse.jit
        def forward(self, x):
            return x * self.weight

    Layer().forward.export(tmp_path / "f", np.ones(16, F32))
    assert_same(refuse.load(tmp_path / "f")(TABLE), TABLE * TABLE)


ELSEWHERE = """
import pickle, sys
import refuse

path, args = pickle.load(sys.stdin.buffer)
try:
    results = refuse.load(path)(*args, mode="fast")["kept"]
except refuse.RefuseError as error:
    results = str(error)
pickle.dump((results, set(sys.modules)), sys.stdout.buffer)
"""
COMPILER = "ir graph passes fusion segment sched compile jitting frontends emit_ptx api"


def run_elsewhere(path):
    sent = pickle.dumps((path, arguments()))
    answer = subprocess.check_output([sys.executable, "-c", ELSEWHERE], input=sent, cwd=ROOT)
    results, modules = pickle.loads(answer)
    assert not {f"refuse.{name}" for name in COMPILER.split()} & modules
    return results, modules


def test_a_file_runs_without_the_compiler(path):
    assert_same(run_elsewhere(path)[0], step(*arguments())["kept"], atol=1e-6)


@pytest.mark.parametrize("has_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_file_for_a_gpu_needs_no_llvm(has_gpu, tmp_path, monkeypatch):
    if not has_gpu:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    refuse.jit(step).export(tmp_path / "f", *arguments(), mode="fast", arch="sm_75")
    results, modules = run_elsewhere(tmp_path / "f")
    assert "llvmlite" not in modules
    if has_gpu:
        assert_same(results, step(*arguments())["kept"], atol=1e-6)
    else:
        assert "was exported for sm_75, and" in results and 'arch="cpu"' in results


# Mistakes at a call

X, LAYER, RATE = arguments()
WRONG_CALLS = {
    "x has rank 1, and must have rank 2, with shape (rows, 8)": (X[0], LAYER, RATE),
    "x has dtype float64, and must have float32": (X.astype(float), LAYER, RATE),
    "axis 0 of x has size 65, and rows must be from 1 to 64": arguments(65),
    "axis 0 of x has size 0, and rows must be from 1 to 64": arguments(0),
    "axis 1 of x has size 7, and must have 8": (X[:, :7].copy(), LAYER, RATE),
    "axis 0 of x has stride 1, and must have 8": (np.asfortranarray(X), LAYER, RATE),
    "layer['order'] has size 5, and must have 4: it is rows, and axis 0 of x": (X[:4], LAYER, RATE),
    "layer must be a dict with the keys ['w', 'order']": (X, {"w": LAYER["w"]}, RATE),
    "layer must have its keys in the order": (X, dict(reversed(LAYER.items())), RATE),
    "layer['w'] must be an array, and has type list": (X, LAYER | {"w": [1.0]}, RATE),
    "x must be an array, and has type set": ({1}, LAYER, RATE),
    "rate must be a float, and has type int": (X, LAYER, 1),
    "step takes (x, layer, rate, mode), and got (x, layer, mode)": (X, LAYER),
    "cannot write into x, which is read-only": (np.broadcast_to(X, X.shape), LAYER, RATE),
}


@pytest.mark.parametrize("message", WRONG_CALLS)
def test_a_wrong_argument_is_named(message, path):
    with pytest.raises(RefuseError) as caught:
        refuse.load(path)(*WRONG_CALLS[message], mode="fast")
    assert message in str(caught.value)


def test_a_nest_that_would_mean_something_else_is_refused(exported):
    def fn(pair, at, **more):
        return (pair.peak - pair.rows)[at] + np.stack(list(more.values()))

    pair, swapped = Stats(X, 2 * X), collections.namedtuple("Swapped", "rows peak")(X, 2 * X)
    loaded = exported(fn, pair, (0, 1), a=X, b=-X)
    assert_same(loaded(tuple(pair), a=X, at=(0, 1), b=-X), fn(pair, (0, 1), a=X, b=-X))
    with pytest.raises(RefuseError, match="pair must have the fields"):
        loaded(swapped, (0, 1), a=X, b=X)
    with pytest.raises(RefuseError, match="at must be a tuple of length 2"):
        loaded(pair, [0, 1], a=X, b=X)
    with pytest.raises(RefuseError, match="must come in that order"):
        loaded(pair, (0, 1), b=X, a=X)


def test_numpy_arrays_may_have_the_other_byte_order(exported):
    assert_same(exported(np.negative, Spec(ROWS, F32))(TABLE.astype(">f4")), -TABLE)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * (1 / (x.size % 4)),
        lambda x: x * (20 - x.size) ** 0.5,
        lambda x: x * (2 if x.size > 2.5 else 3) * (x.size != 5.5) * (x.size < math.inf),
        lambda x: x[x.size & 1 :] * (2 if x.size.__class__ is int else 3),
        lambda x: x + np.asarray(np.tile(TABLE, 4), like=x)[: x.size],
    ],
)
def test_arithmetic_on_a_size_holds_over_its_range(fn, exported):
    loaded = exported(fn, Spec(ROWS, F32))
    for n in (1, 2, 3, 5, 6, 15):
        assert_same(loaded(TABLE[:n]), fn(TABLE[:n]))


def test_arithmetic_on_a_size_fails_only_where_it_would(exported):
    with pytest.raises(ZeroDivisionError):
        exported(lambda x: x * (1 / (x.size % 4)), Spec(ROWS, F32))(TABLE)


def test_a_constant_cannot_change(path):
    with pytest.raises(RefuseError, match="mode must be 'fast', as it was when step was exported"):
        refuse.load(path)(*arguments(), mode="slow")


def test_a_float_whose_value_was_read_cannot_change(exported):
    with pytest.warns(refuse.RefuseWarning, match="reads the value of p, so the file takes only 2"):
        loaded = exported(lambda x, p: x**p, Spec(ROWS, F32), 2.0)
    assert_same(loaded(TABLE, 2.0), TABLE**2)
    with pytest.raises(RefuseError, match="p must be 2.0"):
        loaded(TABLE, 3.0)


def even_sum(x, y):
    if x.shape[0] % 2:
        raise ValueError(f"{x.shape} is odd")
    return x + y


def test_sizes_at_which_the_function_fails(exported):
    with pytest.warns(refuse.RefuseWarning, match="even_sum fails wherever rows % 2 != 0"):
        loaded = exported(even_sum, Spec(ROWS, F32), Spec(Dim("other", max=64), F32))
    assert_same(loaded(TABLE, TABLE), 2 * TABLE)
    assert_same(loaded(TABLE, TABLE[:1]), TABLE + 1)
    sizes = r"rows = 16 \(axis 0 of x\) and other = 3 \(axis 0 of y\)"
    with pytest.raises(ValueError, match=f"{sizes}: operands could not be broadcast.*calls.py:"):
        loaded(TABLE, TABLE[:3])
    with pytest.raises(RefuseError, match=r"rows = 3 .*ValueError: \(rows,\) is odd"):
        loaded(TABLE[:3], TABLE[:3])


def test_a_device_that_cannot_run_the_file(path, tmp_path, cu):
    with pytest.raises(RefuseError, match="exported for cpu, and cannot run on cuda:0"):
        refuse.load(path, device="cuda")
    refuse.jit(abs).export(tmp_path / "f", Spec(ROWS, F32), arch="sm_90a")
    for device in ("cpu", "sim"):
        with pytest.raises(RefuseError, match=f"exported for sm_90a, and cannot run on {device}"):
            refuse.load(tmp_path / "f", device)
    with pytest.raises(RefuseError, match="exported for sm_90a, and the .* is sm_80"):
        refuse.load(tmp_path / "f")(refuse.to_device(TABLE, "cuda:1"))


def test_arrays_on_a_gpu_must_be_aligned_as_planned(exported, cu):
    class Shifted:
        whole = refuse.to_device(TABLE)
        interface = whole.__cuda_array_interface__
        __cuda_array_interface__ = interface | {
            "shape": (8,),
            "data": (interface["data"][0] + 4, 0),
        }

    loaded = exported(lambda x: -x, Spec(ROWS, F32), arch="sm_80")
    assert_same(loaded(TABLE[1:]), -TABLE[1:])  # which is copied there anyway
    assert_same(loaded(Shifted.whole).numpy(), -TABLE)
    with pytest.raises(RefuseError, match="x starts 4 B past a multiple of 16"):
        loaded(Shifted())


# Refusals at export


def swallowing(x):
    try:
        return x * len(x)
    except Exception:
        return x


NEED_THE_NUMBER = [
    lambda x: x / len(x),
    lambda x: x * np.arange(x.shape[0]),
    lambda x: x * math.sqrt(x.shape[0]),
    lambda x: x * round(x.shape[0] / 3),
    lambda x: x + np.ones(x.shape),
    lambda x: x * (2 if x.shape[0] in {4, 8} else 3),
    lambda x: x * (2 if type(x.shape[0]) is int else 3),
    lambda x: x * (2 if np.issubdtype(type(x.size), np.integer) else 3),
    lambda x: (x, f"{x.shape[0]} rows"),
    lambda x: sum(row for row in x),
    lambda x: x * 2 if x.shape[0] < 50 else x * len(x),
    swallowing,
]


@pytest.mark.parametrize("fn", NEED_THE_NUMBER)
def test_code_that_needs_the_number_is_refused_at_its_line(fn, tmp_path):
    with pytest.raises(RefuseError, match="needs the number rows|a size that varies") as caught:
        refuse.jit(fn).export(tmp_path / "f", Spec(ROWS, F32), arch="cpu")
    line = fn.__code__.co_firstlineno + (2 if fn is swallowing else 0)
    assert (caught.value.where.file, caught.value.where.line) == (__file__, line)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (np.add, [Spec(ROWS, F32), Spec(Dim("rows", max=9), F32)], "two Dims are called rows"),
        (abs, [Spec(ROWS * Dim("n", max=9), F32)], "appears only in products"),
        (lambda x, f: f(x), [TABLE, abs], "f is a builtin_function_or_method, which a file"),
        (lambda x: (x, {1}), [TABLE], "a result is a set"),
        (lambda x: x.reshape(3, 3, 9), [Spec((ROWS, 2), F32)], "cannot reshape"),
    ],
)
def test_what_cannot_be_exported(fn, args, message, exported):
    with pytest.raises(RefuseError, match=message):
        exported(fn, *args)


def test_too_many_variants_are_refused_before_anything_compiles(exported, monkeypatch):
    monkeypatch.setattr(variants, "MAX_VARIANTS", 8)
    before = refuse.cache_info()
    with pytest.raises(RefuseError, match="(?s)more than 8 variants: n is from 1 to.*lower a max"):
        exported(nn.softmax, Spec(Dim("n", max=10**6), F32), arch="sm_90a")
    assert refuse.cache_info().compiles == before.compiles
    assert refuse.cache_info().traces < before.traces + 8


def test_a_loop_over_a_size_is_refused(exported):
    def count(x):
        k = 0
        while k < x.shape[0]:
            k += 1
        return x * k

    with pytest.raises(RefuseError, match="more than 512 variants"):
        exported(count, Spec(Dim("n", max=10**6), F32))


def test_a_long_export_shows_its_progress(exported, monkeypatch, caplog):
    monkeypatch.setattr(export, "QUIET_SECONDS", -1)
    with caplog.at_level(logging.WARNING, "refuse"):
        exported(np.negative, Spec(ROWS, F32))
    assert "exporting negative, planned 1 variants" in caplog.text
    assert "compiled 0 of 1 variants" in caplog.text
