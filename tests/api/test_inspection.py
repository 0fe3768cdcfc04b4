"""Forcing choices, profiling kernels, and plugging in an emitter."""

from dataclasses import dataclass

import numpy as np
import pytest

import refuse
from refuse.kernel import Target
from refuse.simulator import Simulator
from tests.support import assert_same, check

X = np.random.default_rng(0).standard_normal((64, 256)).astype(np.float32)


def double(x):
    return x * 2


def two_kernels(x, scale):
    x *= scale
    return x.cumsum(0).sum(1)


def test_force_gives_a_new_function():
    free = refuse.jit(double, device="sim")
    forced = free.force(threads=64).force(lanes=2)
    assert free.plan(X).kernels[0].block != forced.plan(X).kernels[0].block == (64, 1, 1)
    assert_same(forced(X), double(X))


def test_underscores_stand_for_spaces():
    fused = refuse.jit(lambda x: x / x.sum(1, keepdims=True)).force(memory_space="shared")
    (step,) = fused.plan(refuse.Spec((4096, 4096), "float32"))._schedule.kernels
    assert ("memory space", "shared") in [decision[:2] for decision in step.decisions]


def test_a_profile_has_a_record_per_kernel_and_changes_nothing(device):
    fused, x = refuse.jit(two_kernels, device=device), X.copy()
    view = x[::-1, 1:]
    profile, plan = fused.profile(view, scale=3.0), fused.plan(view, scale=3.0)
    assert_same(x, X, rtol=0)
    assert [kernel.name for kernel in profile.kernels] == [kernel.name for kernel in plan.kernels]
    assert len(str(profile).splitlines()) == 2 + len(plan.kernels) > 3
    for kernel in profile.kernels:
        assert kernel.roofline_seconds > 0
        assert kernel.sectors > 0 if device == "sim" else 0 < kernel.seconds < 1


def test_the_simulator_counts_sectors():
    fused = refuse.jit(double, device="sim")
    (dense,), (stepped,) = fused.profile(X).kernels, fused.profile(X[:, ::8]).kernels
    assert (dense.sectors, dense.bank_conflicts, dense.seconds) == (2 * X.nbytes // 32, 0, None)
    assert stepped.sectors == (X.nbytes + X.nbytes // 8) // 32


def test_profiling_needs_data():
    with pytest.raises(ValueError, match="Spec holds no data"):
        refuse.jit(double).profile(refuse.Spec(4, "float32"))
    assert "no kernels" in str(refuse.jit(double).profile(X[:0]))


@dataclass
class Borrowing:
    """An emitter that lets the simulator do its work. As a dataclass, it has no hash."""

    version: str | None
    code: object = b"code"
    target: Target = Target()

    def translate(self, kernel):
        return self.code

    def load(self, kernel, code):
        assert code == self.code
        return lambda _, arguments, stream: Simulator().run(kernel, arguments)


def test_outside_emitters_run_and_share_no_code():
    for name in ("first", "second"):
        refuse.register_emitter(name, Borrowing("1.0", name.encode()))
        check(double, X, device=name)
    assert refuse.jit(double, device="first").profile(X).kernels[0].seconds > 0


def test_emitters_that_cannot_be_registered():
    emitter = Borrowing(None, "text")
    refuse.register_emitter("taken", emitter)
    refuse.register_emitter("taken", emitter)
    for name, why in (
        ("taken", "another emitter"),
        ("cpu", "refuse's own"),
        ("a:1", "cannot name"),
    ):
        with pytest.raises(ValueError, match=why):
            refuse.register_emitter(name, Borrowing(None))
    for other in (object(), Simulator, Borrowing(1)):
        with pytest.raises(TypeError, match="not an emitter"):
            refuse.register_emitter("free", other)
    with pytest.raises(TypeError, match="gave str, and not bytes"):
        check(double, X, device="taken")
    with pytest.raises(ValueError, match='(?s)unknown device.*"taken"'):
        refuse.jit(double, device="free")
