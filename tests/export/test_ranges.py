"""One file serves whole ranges of sizes. Without a GPU, its PTX runs through the fake driver."""

import json
import zipfile
from functools import partial

import numpy as np
import pytest

import refuse
from examples import transformer_block
from refuse import Dim, Spec, nn
from refuse.compile import schedule
from refuse.dtypes import F16, F32
from refuse.frontends import geometry_of
from refuse.jitting.variants import all_variants
from refuse.kernel.target import H100
from refuse.sizes.template import Template
from refuse.sizes.tree import Tree
from tests.support import as_tuple, assert_same, widen

B, S, H, W = Dim("B", max=64), Dim("S", max=4096), Dim("H", max=256), Dim("W", max=256)
M, N, K = Dim("M", max=65536), *(Dim(name, max=8192, multiple_of=8) for name in "NK")
EVEN, WIDTH = Dim("n", max=65536, multiple_of=2), Dim("width", max=100_000)
ODD_K = Dim("K", max=1024)
WIDTHS = [(n,) for n in (1, 2, 33, 1000, 4097, 65_537, 100_000)]


def linear(x, w, bias):
    return np.maximum(x @ w + bias, 0)


def masked(x):
    rows, columns = (np.arange(n, like=x) for n in x.shape)
    return np.where(rows[:, None] >= columns, x, 0)


def causal(q, k, v):
    i, j = (np.arange(x.shape[1], like=q) for x in (q, k))
    s = np.where(j <= i[:, None], q @ k.mT / 8, q.dtype.type(-np.inf))
    return nn.softmax(s) @ v


# A function, its dtype, its arguments' shapes, some values of their Dims, and its most kernels.
CASES = {
    "layer norm": (
        lambda x, w, b: nn.layer_norm(x, 768, w, b),
        (F16, (B, S, 768), (768,), (768,)),
        [(1, 1), (3, 5), (1, 70), (64, 17)],
        6,
    ),
    "product": (linear, (F16, (M, 1024), (1024, 256), (256,)), [(1,), (2,), (100,), (300,)], 5),
    "any product": (
        linear,
        (F16, (M, K), (K, N), (N,)),
        [(1, 8, 8), (3, 8, 16), (40, 8192, 72), (130, 264, 136), (300, 24, 1032)],
        57,
    ),
    "odd product": (
        linear,
        (F16, (S, ODD_K), (ODD_K, W), (W,)),
        [(1, 1, 1), (3, 7, 5), (130, 263, 33), (200, 64, 129), (4001, 1001, 255)],
        80,
    ),
    "reshape": (
        lambda x, w: x.reshape(x.shape[0] // 2, -1) @ w,
        (F16, (EVEN, 64), (128, 256)),
        [(2,), (6,), (400,)],
        5,
    ),
    "group norm": (
        lambda x, w, b: nn.group_norm(x, 8, w, b, return_stats=True),
        (F16, (B, 32, H, W), (32,), (32,)),
        [(1, 1, 1), (2, 3, 5), (9, 1, 64), (1, 65, 70)],
        81,
    ),
    "softmax": (nn.softmax, (F32, (8, WIDTH)), WIDTHS, 31),
    "mean": (lambda x: x.mean(-1), (F32, (8, WIDTH)), WIDTHS, 28),
    "concatenation": (
        lambda cache, new: np.concatenate([cache, new], 2),
        (F16, (2, 4, Dim("L", min=0, max=8192), 64), (2, 4, 1, 64)),
        [(0,), (1,), (2,), (77,)],
        3,
    ),
    "division": (lambda x: x / x.shape[1], (F32, (S, WIDTH)), [(1, 1), (3, 7), (50, 300)], 6),
    "attention": (causal, (F16, *[(4, S, 64)] * 3), [(1,), (9,), (70,), (300,), (1100,)], 60),
    "mask": (masked, (F32, (H, W)), [(1, 1), (5, 3), (64, 64), (256, 255)], 6),
}
QUICK = ["layer norm", "product", "reshape", "concatenation", "division", "mask"]


def kernels_in(path):
    return json.loads(zipfile.ZipFile(path).read("manifest.json"))["kernels"]


def check_case(name, arch, exported):
    fn, (dtype, *shapes), points, _ = CASES[name]
    loaded = exported(fn, *(Spec(shape, dtype) for shape in shapes), arch=arch)
    dims = list(dict.fromkeys(n for shape in shapes for n in shape if isinstance(n, Dim)))
    rng = np.random.default_rng(0)
    for point in points:
        values = dict(zip(dims, point, strict=True))
        sizes = [[values.get(n, n) for n in each] for each in shapes]
        args = [rng.standard_normal(shape, F32).astype(dtype) for shape in sizes]
        for got, want in zip(as_tuple(loaded(*args)), as_tuple(fn(*map(widen, args))), strict=True):
            scale = max(1, np.abs(want).max()) * (1e-3 if dtype == F16 else 1e-7)
            assert_same(got, want.astype(dtype), atol=scale)


@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(name, exported):
    check_case(name, "cpu", exported)


@pytest.mark.parametrize("name", QUICK)
def test_through_the_fake_driver(name, exported, cu, tmp_path):
    check_case(name, "sm_90a", exported)
    assert len(kernels_in(tmp_path / "f.refuse")) <= CASES[name][-1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_on_a_gpu(name, exported, tmp_path):
    check_case(name, refuse.jit(abs, "cuda").plan(np.ones(1))._schedule.target.arch, exported)
    assert len(kernels_in(tmp_path / "f.refuse")) <= CASES[name][-1]


def test_split_k_has_a_workspace_for_any_size(exported, cu):
    m, k = Dim("m", min=2, max=100), Dim("k", min=4096, max=8192, multiple_of=8)
    loaded = exported(np.matmul, Spec((m, k), F16), Spec((k, 72), F16), arch="sm_90a")
    rng = np.random.default_rng(0)
    for rows, depth in (2, 4096), (77, 5000):
        a, b = rng.random((rows, depth)).astype(F16), rng.random((depth, 72)).astype(F16)
        assert_same(loaded(a, b), (widen(a) @ widen(b)).astype(F16))
    assert [launch.name.startswith("finish") for launch in cu.launches] == [False, True] * 2


def test_a_norm_keeps_on_chip_a_row_that_a_cluster_can_hold():
    plan = refuse.jit(nn.softmax).plan(Spec((S, Dim("w", max=400_000)), F16), arch="sm_90a")
    assert plan.bytes_moved == plan.min_bytes


@pytest.mark.parametrize("arch", ["cpu", pytest.param("sm_80", marks=pytest.mark.gpu)])
def test_a_transformer_block_takes_any_sequence(arch, exported):
    rng = np.random.default_rng(0)
    weights, block = transformer_block.random_weights(rng, 96), transformer_block.block
    loaded = exported(block, Spec((Dim("tokens", max=200), 96), F32), weights, arch=arch)
    for tokens in (1, 2, 37, 128, 200):
        x = rng.standard_normal((tokens, 96), F32)
        assert_same(loaded(x, weights), block(x, weights), atol=1e-4)


def test_a_kernel_is_loaded_when_it_is_first_needed(exported, cu):
    loaded = exported(np.sum, Spec(Dim("n", max=500), F32), arch="sm_80")
    modules = [len(cu.all("module"))]
    for n in (5, 6, 400):
        assert loaded(np.ones(n, F32)) == n
        modules.append(len(cu.all("module")))
    assert modules == [0, 1, 1, 2]


def test_a_plan_shows_the_variant_of_the_largest_sizes():
    plan = refuse.jit(nn.softmax).plan(Spec((S, 1024), F32), arch="sm_90a")
    text = " ".join(plan.explain().split())
    assert "The figures are for S = 4,096, and any other size is fixed." in text
    assert "The same plan serves wherever S >= 1024" in text
    assert plan.bytes_moved == plan.min_bytes == 2 * 4096 * 1024 * 4
    assert type(plan.kernels[0].grid[0]) is int and ".param" in plan.kernels[0].ptx
    assert "S &gt;= 1024" in plan.to_html()


@pytest.mark.parametrize("name", ["any product", "softmax"])
def test_every_size_has_one_variant(name):
    fn, (dtype, *shapes), _, _ = CASES[name]
    call = refuse.jit(fn)._dispatcher.invocation(tuple(Spec(shape, dtype) for shape in shapes), {})
    template = Template.of(*geometry_of(call.inputs)[1:])
    found = all_variants(
        template, lambda *args: (call.trace(*args).graph, None), partial(schedule, target=H100)
    )
    tree, rng = Tree(len(template.dims)), np.random.default_rng(0)
    for region, (variant, _), _ in found:
        tree.graft(region.guards, lambda writer, variant=variant: variant)
    for _ in range(3000):
        steps = [(dim.multiple_of, dim.max // dim.multiple_of) for dim in template.dims]
        assert tree.find([step * round(most ** rng.random()) for step, most in steps])
