"""Independent kernels in one launch."""

import numpy as np
import pytest

import refuse
from refuse import Spec
from tests.support import assert_same

SHAPES = [(3,), (700,), (40, 9), (5, 3000), (70000,), (300, 7)]


def arrays():
    return [np.random.default_rng(k).random(x, np.float32) for k, x in enumerate(SHAPES)]


def shared(function, device=None):
    return refuse.jit(function, device=device).force(shared_launches=True)


def unrelated(xs, scale):
    return (*(x.sum(-1) * scale for x in xs), *(np.exp(x) + scale for x in xs[::-1]))


def clipped(xs, scale):
    norm = np.sqrt(np.stack([(x * x).sum() for x in xs]).sum())
    for x in xs:
        x *= scale / norm
    return (norm, *xs)


def scattered(xs, scale):
    at = np.array([2, 0])
    for x in xs:
        before = x[at] * scale
        x[at[::-1]] = before
    return tuple(x.max() for x in xs)


@pytest.mark.sanitize
@pytest.mark.parametrize("function", [unrelated, clipped, scattered])
def test_sharing_changes_no_result(function, device):
    jitted = shared(function, device)
    assert_same(jitted(arrays(), 0.5), function(arrays(), 0.5))
    apart = jitted.force(shared_launches=False).plan(arrays(), 0.5)
    assert len(jitted.plan(arrays(), 0.5).kernels) < len(apart.kernels)


def test_only_a_long_plan_shares_unasked():
    def sums(xs):
        return [x.sum() for x in xs]

    plans = [refuse.jit(sums).plan([Spec(99, "float32")] * n, arch="sm_90a") for n in (3, 40)]
    assert [len(plan.kernels) for plan in plans] == [3, 2]
    assert "these 32 kernels need nothing of each other" in plans[1].explain()


def test_long_kernels_of_two_kinds_stay_apart():
    big = Spec((4096, 4096), "float32")
    plan = shared(lambda x, y, z: (x.sum(1), y + 1, z * 2)).plan(big, big, big, arch="sm_90a")
    assert [kernel.scheduler for kernel in plan.kernels] == ["row", "pointwise"]


def test_large_intermediates_are_not_made_before_their_turn():
    def function(xs):
        return [refuse.nn.softmax(np.cumsum(np.exp(x).copy() @ x, 0), 1).sum() for x in xs]

    def first_uses(jitted):
        plan = jitted.plan([Spec((2048, 2048), "float32")] * 3, arch="sm_90a")
        return [kernel.scheduler for kernel in plan.kernels if kernel.scheduler == "pointwise"]

    assert len(first_uses(shared(function))) >= 3


def test_only_true_or_false_can_be_forced():
    with pytest.raises(ValueError, match="cannot force shared launches to 2"):
        refuse.jit(np.sin).force(shared_launches=2).plan(Spec(9, "float32"))
