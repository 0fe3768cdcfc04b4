"""Shaders, `refuse.js` and the example page in Chromium, which refuses what `wgpu` lets pass."""

import runpy
import zipfile

import numpy as np
import pytest

import refuse
from benchmarks.workloads import WORKLOADS
from refuse import Dim, Spec, nn
from refuse.api import Jitted
from refuse.dtypes import F32, F64, I32, I64
from refuse.emit_wgsl import WEBGPU
from tests.support import ROOT, assert_same, maths_cases
from tests.support.browser import find_chromium, open_browser
from tests.support.schedule_cases import CASES
from tests.support.webgpu import skip_or_fail
from tests.webgpu.errors import FUNCTIONS, as_function, operands, ulp_errors
from tests.webgpu.test_ops import EXACT, MAX_ULP
from tests.webgpu.test_programs import SMALL, in_f32

X = np.random.default_rng(0).standard_normal((9, 37), F32)

# The complaints about each shader, on a device that has only the default limits
COMPILE = """async (shaders) => {
  const device = await (await navigator.gpu.requestAdapter()).requestDevice(), complaints = [];
  for (const code of shaders) {
    const module = device.createShaderModule({ code });
    complaints.push(...(await module.getCompilationInfo()).messages.map((x) => x.message));
  }
  return complaints;
}"""


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        skip_or_fail("needs chromium on PATH")
    pytest.importorskip("playwright")
    with open_browser() as opened:
        yield opened


def shaders(fn, *args, target=WEBGPU):
    return [kernel.wgsl for kernel in Jitted(fn, "sim", target).plan(*args).kernels]


def test_chromium_complains_of_what_it_should(browser):
    (sound,) = shaders(nn.softmax, X)
    unsound = sound.replace("workgroupBarrier();", "if thread < 32u { workgroupBarrier(); }")
    assert "uniform control flow" in str(browser.page.evaluate(COMPILE, [unsound]))


def test_chromium_takes_the_shaders_of_every_workload_schedule_and_op(browser):
    sample = []
    for case in (workload.case("other") for workload in WORKLOADS.values()):
        sample += shaders(case.function, *case.specs())
    for case in CASES.values():
        arguments = map(in_f32, case.arguments())
        sample += shaders(case.fn, *arguments, target=SMALL if case.target else WEBGPU)
    for op, dtype in EXACT:
        specs = [Spec((5,), x) for x in maths_cases.operand_dtypes(op, dtype)]
        sample += shaders(as_function(op), *specs)
    for source in maths_cases.DTYPES:
        dtypes = [F32] if source == F64 else [x for x in maths_cases.DTYPES if x != F64]
        sample += shaders(lambda x, to: [x.astype(each) for each in to], Spec((5,), source), dtypes)
    assert len(sample) > 300
    assert browser.page.evaluate(COMPILE, sample) == []


def test_literals_that_a_browser_would_refuse_are_hidden(browser):
    def fn(x, n):
        huge, zero = np.full(3, 3e38, F32, like=x), np.zeros(3, I32, like=n)
        floats = huge * 10, huge / 0, x * np.inf, np.maximum(x, np.nan), x + np.finfo(F32).max
        return *floats, n // zero, n % 0, n << 40, zero - 2**30 - 2**30 - 1, n * -(2**31)

    args = X[0, :3].copy(), np.array([1, -2, 3], I32)
    with np.errstate(all="ignore"):
        assert_same(browser.run(fn, *args), fn(*args), rtol=0)


@pytest.mark.parametrize("op", FUNCTIONS)
def test_a_function_is_accurate(browser, op):
    arrays = operands(op, F32, 300)
    errors = ulp_errors(op, arrays, browser.run(as_function(op), *arrays))
    assert errors.max() <= MAX_ULP.get(op, maths_cases.MAX_ULP)


def test_nan_and_infinities_pass_through_reductions(browser):
    def fn(x):
        return x.max(1), x.argmin(1), nn.softmax(x), x.var(1), x - x, x != x

    x = X.copy()
    x[1, -1], x[2, 0], x[3, 2], x[4] = np.nan, np.inf, -np.inf, -np.inf
    with np.errstate(all="ignore"):
        assert_same(browser.run(fn, x), fn(x))


def test_one_file_serves_every_size(browser):
    def fn(x, rate):
        rows, width = x.shape
        turned = np.pad(x, ((0, 0), (1, 0))).reshape(width + 1, rows) / np.sqrt(rows)
        return turned, nn.softmax(x * (1 - rate**2)), (x > rate).sum(), rows + 0.5

    file = browser.export(fn, Spec((Dim("rows", max=300), Dim("width", max=200)), F32), 0.1)
    rng = np.random.default_rng(0)
    for shape in [(1, 1), (300, 1), (1, 200), (7, 33), (128, 64), (300, 200)]:
        x = rng.standard_normal(shape, F32)
        assert_same(browser.call(file, x, 0.3), fn(x, 0.3))


def test_nests_constants_halves_and_updates(browser):
    def fn(state, batch, scale, axis):
        state += 1
        rows = batch["x"][batch["rows"]]
        return {"product": rows @ X.T, "rest": [rows.sum(axis), batch["half"] * scale]}

    batch = {"x": X, "rows": np.array([8, -1, 2], I64), "half": X[0, :5].astype(np.float16)}
    state = np.arange(3, dtype=np.int8)
    file = browser.export(fn, state, batch, 1.0, 1)
    result, expected = browser.call(file, state, batch, 0.1, 1), fn(state.copy(), batch, 0.1, 1)
    assert_same(result["product"], expected["product"], atol=1e-5)
    assert_same(result["rest"][0], expected["rest"][0], atol=1e-5)
    assert_same(result["rest"][1], expected["rest"][1], rtol=0)
    assert state.tolist() == [1, 2, 3]

    for message, args in {
        "out of bounds": (state, batch | {"rows": batch["rows"] + 1}, 0.1, 1),
        "axis must be 1": (state, batch, 0.1, 0),
        "scale must be a number": (state, batch, "1", 1),
        "must be a Int8Array": (X[0, :3].copy(), batch, 0.1, 1),
        r"has shape \[2\], and must have \[3\]": (state[:2], batch, 0.1, 1),
        "batch.x must be a DeviceArray": (state, {}, 0.1, 1),
    }.items():
        with pytest.raises(Exception, match=message):
            browser.call(file, *args)


def test_calls_take_their_data_at_once_and_keep_their_order(browser):
    def step(total, x):
        total += x
        return total * 2

    file = browser.export(step, Spec((2,), F32), Spec((2,), F32))
    program = """async (file) => {
      const fn = await (await import("./refuse.js")).load(await (await fetch(file)).blob());
      const x = { data: new Float32Array(2), shape: [2] }, total = fn.toDevice(x);
      const calls = [1, 2, 3].map((k) => (x.data.fill(k), fn(total, x)));
      const firsts = calls.map(async (call) => (await (await call).read())[0]);
      const refused = [x, total].map((both) => fn(both, both).catch((error) => error.message));
      return Promise.all([...firsts, ...refused]);
    }"""
    refusal = "refuse: total and x overlap, and the function writes into one"
    assert browser.page.evaluate(program, file) == [2, 6, 12, refusal, refusal]


def test_arithmetic_on_floats_is_pythons(browser):
    def fn(x, t):
        return x, t // 2, t % -2, np.rint(t), np.deg2rad(t), 1.0 ** (t * np.inf), np.arctan2(t, 2)

    file = browser.export(fn, X, 1.0)
    for t in (2.5, -3.5, 0.3):
        assert browser.call(file, X, t)[1:] == pytest.approx(fn(X, t)[1:], rel=1e-15)


def test_a_file_that_cannot_run_is_refused(browser):
    spec, folder = Spec((Dim("rows", max=8), 37), F32), browser.folder
    file = browser.export(np.exp, spec)
    whole, kernel = (folder / file).read_bytes(), zipfile.ZipFile(folder / file).infolist()[1]
    flipped = bytearray(whole)
    flipped[kernel.header_offset + 90] ^= 1
    (folder / "short").write_bytes(whole[:-9])
    (folder / "flipped").write_bytes(flipped)
    refuse.jit(np.exp).export(folder / "ptx", spec, arch="sm_80")
    for name, message in {
        file: "rows is 9, and must be from 1 to 8",
        "short": "truncated",
        "flipped": "damaged",
        "ptx": 'export it with arch="webgpu"',
        "absent": "cannot fetch .*absent: 404",
    }.items():
        with pytest.raises(Exception, match=message):
            browser.call(name, X)


def test_the_example_page_checks_each_size_that_it_is_given(browser):
    runpy.run_path(str(ROOT / "examples/browser/build.py"))["build"](browser.folder / "example")
    page, complaints = browser.page.context.browser.new_page(), []
    for event in ("console", "pageerror"):
        page.on(event, lambda thing: complaints.append(str(thing)))
    page.goto(f"{browser.url}/example/")
    for sizes in [(2, 32, 32), (1, 1, 1), (3, 37, 5), (1, 128, 40)]:
        for label, n in zip(("Images", "Height", "Width"), sizes, strict=True):
            page.get_by_label(label).fill(str(n))
        page.wait_for_selector("dl[aria-busy=false]")
        assert page.inner_text("#shape").startswith("{} × 64 × {} × {},".format(*sizes))
        assert page.inner_text("#check").startswith("All three results match")
        assert "ms a call" in page.inner_text("#time")
    assert complaints == []
