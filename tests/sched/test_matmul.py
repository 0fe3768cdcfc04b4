"""Every main loop, over layouts, sizes, dtypes and epilogues. Whole numbers make results exact."""

import numpy as np
import pytest
from hypothesis import Phase, given, settings, strategies as st

import refuse
from refuse import Spec, nn
from refuse.api import Jitted
from refuse.dtypes import BF16, F16, F32, F64, I8, I32, U8
from refuse.kernel import TINY
from refuse.kernel.target import GPUS
from refuse.sched.matmul.choose import FMA_TILES, TEAM_TILES
from tests.support import assert_same, examples

GPU_LIKE = ["sim", pytest.param("cuda", marks=pytest.mark.gpu)]
TARGETS = {"hopper": GPUS["sm_90a"], "tiny": TINY, "ampere": GPUS["sm_80"]}


def matrix(rng, shape, dtype, layout="rows"):
    """Small whole numbers, stored by rows or by columns, or by rows off their alignment."""
    *batch, m, n = shape
    stored = {"columns": (n, m), "shifted": (m, n + 1)}.get(layout, (m, n))
    if layout == "padded":
        stored = (m, -(-n // 16) * 16)
    x = rng.integers(0 if dtype == U8 else -2, 3, (*batch, *stored)).astype(dtype)
    return (
        x.swapaxes(-1, -2)
        if layout == "columns"
        else x[..., 1:]
        if layout == "shifted"
        else x[..., :n]
    )


def exactly(fn, *args):
    """The results with nothing rounded on the way, in the dtypes that NumPy gives."""
    dtypes = [np.asarray(r).dtype for r in fn(*args)]
    wide = fn(*(x.astype(F64) if x.dtype in (F16, BF16, F32) else x for x in args))
    return tuple(r.astype(dtype) for r, dtype in zip(wide, dtypes, strict=True))


def decisions(plan, topic):
    return [d.value for k in plan.kernels for d in k.decisions if d.topic == topic]


EPILOGUES = {
    "plain": lambda y, row, col, full: (y,),
    "narrow": lambda y, row, col, full: (y.astype(row.dtype),),
    "bias": lambda y, row, col, full: (np.maximum(y + row, 0).astype(row.dtype),),
    "column": lambda y, row, col, full: ((y * col).astype(row.dtype),),
    "residual": lambda y, row, col, full: ((0.5 * y + 2 * row + full).astype(row.dtype),),
    "several": lambda y, row, col, full: (y.astype(row.dtype), (y - full).astype(row.dtype), y > 0),
    "transposed": lambda y, row, col, full: ((y + row).astype(row.dtype).swapaxes(-1, -2),),
    "halves": lambda y, row, col, full: (y[..., 1:].astype(row.dtype), y[..., :1] * 2),
}
TILES = ["128x256", "128x192", "128x128", "128x128 twice", "128x64", "64x256", "64x64"]
TILES += ["128x144", "128x256 paired", "64x128 paired", "128x160 paired"]
PAIRS = ["rows columns", "columns rows", "rows rows", "columns columns"]
SIDES = st.sampled_from([9, 16, 33, 64, 72, 128, 136, 200, 264, 520])
LAYOUTS = st.sampled_from(["rows", "rows", "columns", "columns", "padded", "shifted"])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("device", GPU_LIKE)
def test_products_match_numpy(device, target):
    @settings(max_examples=examples(30), phases=[Phase.generate])
    @given(
        m=SIDES,
        n=SIDES,
        k=st.sampled_from([8, 24, 64, 77, 128, 200, 1032]),
        batches=st.sampled_from([((), ()), ((), ()), ((2,), (2,)), ((2, 1), (3,)), ((), (2,))]),
        layouts=st.tuples(LAYOUTS, LAYOUTS),
        dtypes=st.sampled_from(
            [(F16, F16), (BF16, BF16), (BF16, BF16), (F32, F32), (F16, I8), (BF16, I8)]
        ),
        epilogue=st.sampled_from(list(EPILOGUES)),
        tf32=st.booleans(),
    )
    def run(m, n, k, batches, layouts, dtypes, epilogue, tf32):
        rng = np.random.default_rng(0)
        a = matrix(rng, (*batches[0], m, k), dtypes[0], layouts[0])
        b = matrix(rng, (*batches[1], k, n), dtypes[1], layouts[1])
        more = [matrix(rng, shape, dtypes[0]) for shape in ((1, n), (m, 1), (m, n))]

        def fn(a, b, *more):
            return EPILOGUES[epilogue](a @ b.astype(a.dtype), *more)

        jitted = Jitted(fn, device, TARGETS[target], tf32=tf32)
        assert_same(jitted(a, b, *more), exactly(fn, a, b, *more), rtol=0)

    run()


@pytest.mark.sanitize
@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize(
    ("device", "layouts"),
    [("sim", x) for x in PAIRS[:2]]
    + [pytest.param("cuda", x, marks=pytest.mark.gpu) for x in PAIRS],
)
def test_every_wgmma_tile(device, layouts, tile):
    rng = np.random.default_rng(1)
    a, b = (
        matrix(rng, s, BF16, x)
        for s, x in zip([(392, 328), (328, 536)], layouts.split(), strict=True)
    )
    bias = matrix(rng, (1, 536), BF16)

    def fn(a, b, bias):
        return ((a @ b + bias).astype(a.dtype),)

    jitted = Jitted(fn, device, TINY, {"tile": tile})
    plan = jitted.plan(a, b, bias)
    assert [k.scheduler for k in plan.kernels] == ["matmul (wgmma)"]
    assert decisions(plan, "tile") == [tile]
    assert_same(jitted(a, b, bias), exactly(fn, a, b, bias), rtol=0)


@pytest.mark.sanitize
@pytest.mark.parametrize("tile", ["128x256", "128x128 twice", "64x64", "128x80"])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("columns, stores", [(531, "0 of 1 by TMA"), (536, "1 of 1 by TMA")])
@pytest.mark.parametrize("device", GPU_LIKE)
def test_results_leave_through_shared_memory(device, tile, dtype, columns, stores):
    rng = np.random.default_rng(1)
    a, b = matrix(rng, (300, 72), BF16), matrix(rng, (72, columns), BF16, "columns")

    def fn(a, b):
        return ((a @ b).astype(dtype),)

    jitted = Jitted(fn, device, TINY, {"tile": tile})
    is_staged = dtype == BF16 or "twice" not in tile  # half an SM has no room for f32
    assert decisions(jitted.plan(a, b), "stores") == [stores if is_staged else "0 of 1 by TMA"]
    assert_same(jitted(a, b), exactly(fn, a, b), rtol=0)


@pytest.mark.sanitize
@pytest.mark.parametrize("tile", FMA_TILES + TEAM_TILES, ids=str)
@pytest.mark.parametrize("layouts", ["rows rows", "columns shifted", "shifted columns"])
@pytest.mark.parametrize("device", GPU_LIKE)
def test_every_fma_tile(device, layouts, tile):
    rng = np.random.default_rng(1)
    shapes = [(260, 70), (70, 264)]
    a, b = (matrix(rng, s, F32, x) for s, x in zip(shapes, layouts.split(), strict=True))
    forced = {"tile": tile[0], "tile columns": tile[1]}
    if layouts == "rows rows" and tile in FMA_TILES:
        forced["slices"] = "2 of depth 32"
    assert_same(Jitted(np.matmul, device, forced=forced)(a, b), a @ b, rtol=0)


@pytest.mark.parametrize("width", [12, 15, 30])
@pytest.mark.parametrize("dtype", [F32, F64, I32], ids=str)
@pytest.mark.parametrize("device", GPU_LIKE)
def test_teams_share_a_deep_product_with_few_results(device, dtype, width):
    x = matrix(np.random.default_rng(9), (2, 9001, width), dtype)

    def fn(x):
        return x.mT @ x + 1, (x[0] - 1).T @ x[1]

    jitted = refuse.jit(fn, device)
    assert set(decisions(jitted.plan(x), "tile columns")) == {16 if width < 17 else 32}
    assert_same(jitted(x), fn(x), rtol=0)


def scaled(q, scale):
    return (q.reshape(len(q), -1, 32).astype(scale.dtype) * scale[..., None]).reshape(q.shape)


def unpacked(q):
    low, high = q.view(U8) & 15, q.view(U8) >> 4
    return np.stack([low, high], -1).reshape(len(q), -1).astype(I8) - 8


WEIGHTS = {
    "bytes": scaled,
    "nibbles": lambda q, scale: scaled(unpacked(q[:, : q.shape[1] // 2]), scale),
    "centred": lambda q, scale: q.astype(scale.dtype) - scale[:, :1],
    "masked": lambda q, scale: np.triu(q.astype(scale.dtype) + scale[0, 0]),
}


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("rows", [1, 7, 32, 50])
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("device", GPU_LIKE)
def test_a_computed_operand_is_never_stored(device, dtype, rows, weights):
    rng = np.random.default_rng(7)
    x, scale = matrix(rng, (rows, 160), dtype), matrix(rng, (141, 5), dtype)
    q = rng.integers(-128, 128, (141, 160)).astype(I8) // (1 if weights == "nibbles" else 16)

    def fn(x, q, scale):
        return (x @ WEIGHTS[weights](q, scale).T,)

    jitted = refuse.jit(fn, device)
    assert len(jitted.plan(x, q, scale).kernels) == 1
    assert_same(jitted(x, q, scale), exactly(fn, x, q, scale), rtol=0)


@pytest.mark.parametrize("rows", [2, 8, 17, 40])
@pytest.mark.parametrize("device", GPU_LIKE)
def test_few_rows_are_fetched_in_short_boxes(device, rows):
    rng = np.random.default_rng(8)
    a, b = matrix(rng, (rows, 520), BF16), matrix(rng, (520, 264), BF16, "columns")
    jitted = refuse.jit(np.matmul, device)
    assert decisions(jitted.plan(a, b), "main loop") == ["wgmma"]
    assert_same(jitted(a, b), a.astype(F32) @ b.astype(F32), rtol=0)


def test_a_heavy_epilogue_gets_a_second_block_to_hide_behind():
    def tile(fn):
        plan = refuse.jit(fn).plan(Spec((8192, 512), F16), Spec((512, 4096), F16), arch="sm_90a")
        return decisions(plan, "tile")

    assert tile(lambda a, b: nn.gelu(a @ b)) == ["128x128 twice"]
    assert tile(lambda a, b: a @ b + 1) == ["128x256"]


@pytest.mark.parametrize("dtype", [I8, U8], ids=str)
@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("device", GPU_LIKE)
def test_bytes_accumulate_in_int32(device, target, layout, dtype):
    rng = np.random.default_rng(2)
    a, b = (rng.integers(0, 256, shape).astype(dtype) for shape in [(150, 400), (400, 176)])
    b = np.asfortranarray(b) if layout == "columns" else b

    def fn(a, b):
        return np.matmul(a, b, dtype=np.int32) + 1, a @ b

    jitted = Jitted(fn, device, TARGETS[target])
    assert "fma" not in decisions(jitted.plan(a, b), "main loop")
    assert_same(jitted(a, b), fn(a, b))
    assert jitted(a, b)[0].dtype == I32


@pytest.mark.sanitize
@pytest.mark.parametrize("loop", ["wgmma", "mma", "fma"])
@pytest.mark.parametrize("device", GPU_LIKE)
def test_two_products_meet_in_one_kernel(device, loop):
    rng = np.random.default_rng(3)
    x, w, v = (matrix(rng, shape, F16) / 4 for shape in [(136, 96), (200, 96), (200, 96)])

    def fn(x, w, v):
        return (nn.silu(x @ w.T) * (x @ v.T),)

    jitted = Jitted(fn, device, forced={"main loop": loop})
    assert [k.scheduler for k in jitted.plan(x, w, v).kernels] == [f"matmul ({loop})"]
    assert_same(jitted(x, w, v), exactly(fn, x, w, v), rtol=2e-3, atol=1e-6)


@pytest.mark.sanitize
@pytest.mark.parametrize("loop", ["wgmma", "mma", "fma"])
@pytest.mark.parametrize("device", GPU_LIKE)
def test_deep_products_are_split_and_sum_in_f32(device, loop):
    """Summed in f16, these would stall at 2048."""
    rng = np.random.default_rng(4)
    a, b = (rng.uniform(0.5, 1, shape).astype(F16) for shape in [(24, 16384), (16384, 40)])

    def fn(a, b):
        return (np.maximum(a @ b, 0),)

    jitted = Jitted(fn, device, forced={"main loop": loop})
    plan = jitted.plan(a, b)
    assert len(plan.kernels) == 2
    assert decisions(plan, "split k")[0] > 1
    assert_same(jitted(a, b), exactly(fn, a, b), rtol=1e-3)
    assert jitted(a, b)[0].tobytes() == jitted(a, b)[0].tobytes()


@pytest.mark.parametrize("device", GPU_LIKE)
def test_f32_keeps_its_precision_unless_asked(device):
    a = np.full((64, 32), 1 + 2.0**-15, F32)
    b = np.eye(32, 64, dtype=F32)
    assert refuse.jit(np.matmul, device)(a, b).max() == a[0, 0]
    assert refuse.jit(np.matmul, device, tf32=True)(a, b).max() == 1


@pytest.mark.parametrize("device", GPU_LIKE)
def test_heads_and_slices_are_stored_by_the_product(device):
    rng = np.random.default_rng(5)
    x, w, v = (matrix(rng, shape, F16) for shape in [(2, 48, 64), (64, 192), (64, 72)])

    def heads(x, w, v):
        return ((x @ w).reshape(2, 48, 3, 64).transpose(0, 2, 1, 3),)

    def joined(x, w, v):
        return (np.concatenate([x @ w + 1, x @ v - 1], axis=-1),)

    def updated(x, w, v):
        w[:, :72] += x[0].T @ x[1] @ v
        return (w * 1,)

    for fn, launches in [(heads, 1), (joined, 2)]:
        jitted = refuse.jit(fn, device)
        assert [k.scheduler for k in jitted.plan(x, w, v).kernels] == ["matmul (wgmma)"] * launches
        assert_same(jitted(x, w, v), fn(x, w, v), rtol=0)
    assert_same(refuse.jit(updated, device)(x, w.copy(), v), updated(x, w.copy(), v), rtol=0)


@pytest.mark.parametrize("device", GPU_LIKE)
def test_large_unaligned_operands_are_repacked(device):
    rng = np.random.default_rng(6)
    a, b = matrix(rng, (520, 1031), BF16), matrix(rng, (1031, 523), BF16)
    jitted = refuse.jit(np.matmul, device)
    assert "matmul (wgmma)" in [k.scheduler for k in jitted.plan(a, b).kernels]
    assert_same(jitted(a, b), a.astype(F32) @ b.astype(F32), rtol=0)


@pytest.mark.parametrize("bias", [(512,), (1, 512), (256, 1), (256, 512), ()])
def test_addmm_is_one_kernel(bias):
    def fn(c, a, b):
        return nn.addmm(c, a, b, beta=2.0, alpha=0.5)

    specs = [Spec(shape, "bfloat16") for shape in (bias, (256, 128), (128, 512))]
    assert len(refuse.jit(fn).plan(*specs, arch="sm_90a").kernels) == 1


def test_the_cut_before_a_norm_is_where_fewest_bytes_cross():
    def narrowing(x, w, b):
        return nn.softmax(nn.gelu(x @ w + b).astype(x.dtype), -1)

    def widening(x, w, b):
        return nn.softmax(nn.gelu((x @ w).astype(F32) + b), -1)

    for fn, dtype, in_product in [(narrowing, "bfloat16", True), (widening, "float16", False)]:
        specs = [Spec(shape, dtype) for shape in ((4096, 512), (512, 1024), (1024,))]
        plan = refuse.jit(fn).plan(*specs, arch="sm_90a")
        assert len(plan.kernels) == 2
        assert ("add" in plan.kernels[0].name) == in_product
        assert plan.bytes_moved - plan.min_bytes == 2 * 4096 * 1024 * 2
        assert "epilogue" in plan.explain()


def test_equal_products_share_a_compiled_kernel():
    from refuse.kernel.specialize import signature

    def fn(x, w, v):
        return np.maximum(np.maximum(x @ w, 0) @ v, 0)

    plan = refuse.jit(fn).plan(*[Spec((512, 512), "float16")] * 3, arch="sm_90a")
    first, second = (signature(k._scheduled.kernel) for k in plan.kernels)
    assert first == second


def test_mismatched_shapes_raise_as_numpy_does():
    with pytest.raises(ValueError, match="matmul") as raised:
        refuse.jit(np.matmul)(np.ones((3, 4)), np.ones((5, 6)))
    assert isinstance(raised.value, refuse.RefuseError)
