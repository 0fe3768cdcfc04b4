"""Each path through the schedulers is taken when it should be, and gives NumPy's result."""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

import refuse
from refuse.api import Jitted
from refuse.compile import assemble
from refuse.dtypes import is_half
from refuse.jitting.kernels import emit_all
from refuse.kernel.target import H100
from refuse.runtime import call
from refuse.simulator import Simulator
from tests.support import as_tuple, assert_same, widen
from tests.support.schedule_cases import CASES, TRANSPOSES

NAMES = [
    pytest.param(name, marks=pytest.mark.sanitize) if case.sample else name
    for name, case in CASES.items()
]


def plan_of(case):
    return Jitted(case.fn, "sim", case.target).plan(*case.arguments())


def outcome(fn, arguments):
    """The results, or else the arguments that were written into."""
    results = fn(*arguments)
    return tuple(arguments) if results is None else as_tuple(results)


@pytest.mark.parametrize("name", CASES)
def test_the_path_is_taken(name):
    case = CASES[name]
    kernels = plan_of(case).kernels
    assert len(kernels) == case.kernels
    is_reduction = case.scheduler == "reduction"
    first = next(kernel for kernel in kernels if is_reduction or kernel.scheduler == case.scheduler)
    decisions = {decision.topic: decision for decision in first.decisions[::-1]}
    for topic, wanted in case.decisions.items():
        _, value, reason, _ = decisions[topic]
        assert wanted in f"{value} {reason}" if isinstance(wanted, str) else value == wanted


@pytest.mark.parametrize("name", NAMES)
def test_the_result_is_numpys(name, device):
    case = CASES[name]
    jitted = Jitted(case.fn, device, None if device == "cpu" else case.target)
    actual, again = outcome(jitted, case.arguments()), outcome(jitted, case.arguments())
    precise = outcome(case.fn, [widen(x) for x in case.arguments()])
    dtypes = [np.asarray(x).dtype for x in outcome(case.fn, case.arguments())]
    for got, want, dtype in zip(actual, precise, dtypes, strict=True):
        scale = float(np.abs(want).max()) * (4e-3 if is_half(dtype) else 2e-6)
        assert_same(got, np.asarray(want).astype(dtype), atol=scale)
    assert [x.tobytes() for x in actual] == [x.tobytes() for x in again]


def simulated(case):
    """The plan, and what the simulator counts in each of its launches."""
    plan, arguments = plan_of(case), case.arguments()
    simulator = Simulator(case.target or H100, counting=True)
    executable = assemble(plan._schedule, partial(emit_all, simulator, True))
    with patch("refuse.runtime.program.loader", return_value=simulator.load):
        launches = call.Call(executable, "sim", arguments)
    launches.run(arguments, [x.ctypes.data for x in arguments], ())
    return plan, simulator.counts


@pytest.mark.parametrize("name", CASES)
def test_bytes_moved_is_what_the_simulator_counts(name):
    """The simulator counts an element once per launch; a row that is reloaded counts again."""
    case = CASES[name]
    plan, counts = simulated(case)
    counted = sum(count.bytes for count in counts)
    spaces = {d.value for d in plan.kernels[0].decisions if d.topic == "memory space"}
    if spaces == {"global"} and plan.kernels[0].scheduler == "norm" and len(counts) == 1:
        counted += case.arguments()[0].nbytes
    assert plan.bytes_moved == pytest.approx(counted, rel=0.02)
    assert plan.bytes_moved >= plan.min_bytes


@pytest.mark.parametrize("name", TRANSPOSES)
def test_transposes_have_no_bank_conflicts(name):
    _, (counts,) = simulated(CASES[name])
    assert counts.bank_conflicts == 0


@pytest.mark.parametrize("wide", ["f2", "f4", "f8"])
@pytest.mark.parametrize("narrow", ["?", "f2"])
def test_a_tile_for_arrays_of_two_widths(wide, narrow, device):
    """The wider array chooses the tile, and may then find no room in shared memory."""

    def fn(x, y):
        return (y <= x.reshape(4, *y.shape[1:])).astype(narrow), x.T

    rng = np.random.default_rng(0)
    x, y = (rng.integers(0, 4, s).astype(wide) for s in ((4, 3, 4, 132), (1, 3, 4, 4, 33)))
    assert_same(refuse.jit(fn, device=device)(x, y), fn(x, y))


@pytest.mark.parametrize("shape", [(300, 131), (129, 1000), (3, 150, 130)])
def test_a_cpu_reduces_columns_row_by_row(shape):
    def fn(x, scale):
        x = x.reshape(-1, x.shape[-1])
        return x * 2, np.abs(x).mean(0) * scale, x.argmax(0), x.min(0)

    x = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)
    x[..., 5], x[-2, ..., 7] = -np.inf, np.nan
    jitted, scale = refuse.jit(fn, device="cpu"), np.arange(1, shape[-1] + 1, dtype=np.float32)
    assert "by rows" in [d.value for d in jitted.plan(x, scale).kernels[0].decisions]
    assert_same(jitted(x, scale), fn(x, scale))


def test_an_index_is_64_bits_only_where_it_must_be():
    def kernel(length):
        plan = refuse.jit(np.negative).plan(refuse.Spec(length, "int8"), arch="sm_90a")
        return plan.kernels[0]._scheduled.kernel

    def widest(kernel):
        return max(s.result.dtype.itemsize for s in kernel.body if hasattr(s, "result"))

    assert (widest(kernel(2**30)), widest(kernel(2**32))) == (4, 8)


@pytest.mark.gpu
def test_arrays_past_two_to_the_31():
    torch = pytest.importorskip("torch")
    x = torch.randint(-100, 100, (2**15 + 3, 2**16 + 8), dtype=torch.int8, device="cuda")
    x[-1, -5] = 120
    assert torch.equal(refuse.jit(np.negative)(x), -x)
    assert torch.equal(refuse.jit(lambda x: x.T + 1)(x), x.T + 1)
    assert refuse.jit(np.argmax)(x).item() == x.numel() - 5
    assert torch.equal(refuse.jit(lambda x: x.max(0))(x), x.amax(0))
    assert torch.equal(refuse.jit(lambda x: x - x.min(1, keepdims=True))(x), x - x.amin(1, True))
    running = refuse.jit(lambda x: x.cumsum(dtype=np.int8))(x)
    assert torch.equal(running[1:] - running[:-1], x.flatten()[1:])
