"""The programs that test the other back ends: random ones, faults, workloads and schedules."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, note, reject, settings

import refuse
from benchmarks.workloads import WORKLOADS
from refuse.api import Jitted
from refuse.dtypes import F32, F64
from refuse.emit_wgsl import WEBGPU
from refuse.errors import DTypeError, UnsupportedError
from refuse.kernel import TINY
from tests.end_to_end import test_workloads
from tests.end_to_end.test_random_graphs import assert_within
from tests.end_to_end.test_regressions import CASES as FAULTS, subnormals_are_not_flushed
from tests.sched.test_schedules import outcome
from tests.support import assert_same, examples, widen
from tests.support.programs import THEMES, programs, quietly
from tests.support.schedule_cases import CASES
from tests.support.webgpu import is_about_float64, within_defaults
from tests.webgpu.errors import is_subnormal

# On this one, small arrays take the paths that are meant for huge ones.
SMALL = replace(
    TINY,
    **{
        name: getattr(WEBGPU, name) for name in ("arch", "max_block", "max_cluster", "capabilities")
    },
    spare_shared_bytes=WEBGPU.shared_bytes - TINY.shared_bytes,
    max_buffers=6,
)
DEVICES = ["sim", pytest.param("webgpu", marks=pytest.mark.webgpu)]


@pytest.mark.parametrize("theme", THEMES)
@pytest.mark.parametrize("target", [WEBGPU, SMALL], ids=["default", "small"])
@pytest.mark.parametrize("device", DEVICES)
def test_random_program_matches_numpy(device, target, theme):
    """The simulator runs the same plans, and also looks for races and missing barriers."""

    @settings(max_examples=examples(5))
    @given(programs(theme, float64=False))
    def run(program):
        note(program.source)
        fn, args = program.load()
        with quietly():
            try:
                results = Jitted(fn, device, target)(*args)
            except UnsupportedError:
                if not program.mutates:
                    raise
                reject()
            except DTypeError as error:  # an int32 is compared with an f32 in float64, for one
                assert is_about_float64(error) and "int" in error.hint
                reject()
            assert_within("result", results, program.results)
            arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
            assert_within("array argument", arrays, program.arguments_after)

    run()


PROMISED = [case for case in FAULTS if case is not subnormals_are_not_flushed]


def in_f32(x):
    if not (isinstance(x, np.ndarray) and x.dtype == F64):
        return x
    single = x.astype(F32)
    single[is_subnormal(single)] = 0
    return single


@pytest.mark.webgpu
@pytest.mark.parametrize("make_case", PROMISED, ids=lambda make_case: make_case.__name__)
def test_fault_is_absent(make_case):
    """A call that needs float64 is refused, and then tried with f32 arrays."""
    with np.errstate(all="ignore"):
        fn, calls, *own_reference = make_case()
        reference, jitted = own_reference[0] if own_reference else fn, within_defaults(fn)
        checked = []
        for call in calls:
            for args in (call, list(map(in_f32, call))):
                original = copy.deepcopy(args)
                try:
                    checked.append((args, original, jitted(*args)))
                    break
                except DTypeError as error:
                    assert is_about_float64(error) and error.where
        if not checked:
            pytest.skip("it is about float64")
        for args, original, result in checked:
            assert_same(args, original, rtol=0)
            assert_same(result, reference(*args))


@pytest.mark.webgpu
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_matches_numpy(name):
    test_workloads.test_workload_matches_numpy(name, "webgpu")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_schedule_gives_numpys_result(name, device):
    case = CASES[name]
    arguments = list(map(in_f32, case.arguments()))
    precise = outcome(case.fn, [widen(x.copy()) for x in arguments])
    results = outcome(Jitted(case.fn, device, SMALL if case.target else WEBGPU), arguments)
    for result, values in zip(results, precise, strict=True):
        rtol = 2e-2 if result.dtype.itemsize == 2 else 1e-4
        atol = rtol * np.abs(values).mean()
        assert_same(result, np.asarray(values).astype(result.dtype), rtol, atol)


@pytest.mark.webgpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "uint32", "int64"])
@pytest.mark.parametrize("tile", [64, 128])
def test_products_fit_in_the_least_shared_memory(dtype, tile):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(0, 3, shape).astype(dtype) for shape in [(130, 37), (37, 70), (37, 70)])
    if tile == 64:
        fn = within_defaults(lambda a, b, c: np.maximum(a @ b, a @ c))
        assert_same(fn(a, b, c), np.maximum(a @ b, a @ c), rtol=0)
    elif dtype != "int64":
        assert_same(within_defaults(np.matmul).force(tile=tile)(a, b), a @ b, rtol=0)


@pytest.mark.webgpu
def test_one_function_at_many_sizes():
    def fn(x, w):
        return refuse.nn.softmax(x.T[::-1] * w, 0), (x > 0).sum(0), x.reshape(-1)[1::3].cumsum()

    jitted, rng = refuse.jit(fn, device="webgpu"), np.random.default_rng(0)
    for rows, width in [(3, 5), (4, 9), (7, 11), (33, 130), (35, 131), (2, 1), (3, 5)]:
        x, w = rng.standard_normal((rows, width), F32), rng.standard_normal(rows, F32)
        assert_same(jitted(x, w), fn(x, w), atol=1e-4)
