"""The emitter in examples/, plugged in from outside the package."""

import numpy as np
import pytest

import refuse
from benchmarks.workloads import WORKLOADS
from examples.python_emitter import PythonEmitter
from refuse.nvfuser import DataType, FusionDefinition
from refuse.passes.chains import find
from tests.support import as_tuple, assert_same, check, widen
from tests.support.chains import CHAINS, Sizes

DEVICE = "example"
refuse.register_emitter(DEVICE, PythonEmitter())


@pytest.mark.parametrize("name", WORKLOADS)
def test_workloads_match_the_cpu(name):
    case = WORKLOADS[name].case("small")
    arrays = case.arrays()
    actual, expected = (refuse.jit(case.function, device)(*arrays) for device in (DEVICE, "cpu"))
    scale = max(np.abs(widen(np.asarray(x))).max() for x in as_tuple(expected))
    assert_same(actual, expected, atol=1e-5 * scale)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[::-1, ::-1].cumsum(1),
        lambda x: np.where(x > 0, -np.inf, x).view(np.int32) // 7,
        lambda x: x[x.argmax(0)[:3]],
        lambda x: (x > 2).any(0),
    ],
)
def test_scans_bits_gathers_and_bools(fn):
    x = np.random.default_rng(0).standard_normal((9, 37), np.float32)
    check(fn, x, device=DEVICE, atol=1e-5)


@pytest.mark.parametrize("name", ["causal", "lengths", "cross_entropy"])
def test_chains(name, monkeypatch):
    monkeypatch.setattr(find, "LIBRARY_BYTES", 0)
    case = CHAINS[name]
    args = case.arguments(Sizes(1, 5, 264, 4), np.dtype("float16"))
    case.check(refuse.jit(case.function, DEVICE).force(chain=True)(*args), args)


def test_it_is_never_asked_for_a_negative_power_of_an_integer():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], True, DataType.Int)
        fd.add_output(fd.ops.pow(x, x))
    (powers,) = fd.execute([np.array([-2, -1, 3])], device=DEVICE)
    assert powers.tolist() == [0, -1, 27]


def test_a_few_translations_serve_many_shapes_and_scalars():
    def tilt(x, by):
        return x[:, ::-1] * by

    rng, fused = np.random.default_rng(0), refuse.jit(tilt, DEVICE)
    before = refuse.cache_info().compiles
    for rows in range(17, 33):
        x = rng.standard_normal((rows, 16 * rows))
        assert_same(fused(x, rows / 7), tilt(x, rows / 7))
    assert refuse.cache_info().compiles - before <= 8
