"""Schedulers ask a target what it can do, and never go by its name."""

from dataclasses import fields, replace

import numpy as np
import pytest

from refuse import nn
from refuse.api import Jitted
from refuse.kernel import TINY, statements as st, tensor
from refuse.kernel.target import Capabilities, Target, host
from tests.support import assert_same

X = np.random.default_rng(0).standard_normal((48, 520)).astype(np.float32)
HALVES = (X[:, :512] / 8).astype(np.float16)

PROGRAMS = [
    (lambda x: np.exp(x.T) + 1, X),
    (nn.softmax, X),
    (lambda x: x.sum(0), X),
    (lambda x: x.var(), X),
    (lambda x: x.cumsum(1), X),
    (lambda x: x @ x.T, HALVES),
]
PLAINEST = replace(TINY, arch="unheard_of", max_cluster=1)
FLAGS = [field.name for field in fields(Capabilities) if getattr(TINY.has, field.name) is True]
TARGETS = {
    "the plainest": PLAINEST,
    "without shuffles": replace(PLAINEST, warp=1, capabilities=Capabilities()),
    **{x: replace(TINY, capabilities=replace(TINY.has, **{x: False})) for x in FLAGS},
}


def statements(target):
    plans = (Jitted(fn, "sim", target).plan(x)._schedule for fn, x in PROGRAMS)
    return {type(x) for plan in plans for k in plan.kernels for x in st.walk(k.kernel.body)}


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_that_lacks_something_still_gets_the_result(name):
    for fn, x in PROGRAMS:
        expected = np.asarray(fn(x.astype(np.float64))).astype(x.dtype)
        assert_same(np.asarray(Jitted(fn, "sim", TARGETS[name])(x)), expected, atol=1e-4)


def test_kernels_use_only_what_the_target_has():
    special = {st.Shuffle, st.CopyAsync, tensor.Wgmma}
    assert special <= statements(TINY)
    assert (special | {tensor.Mma}) & statements(PLAINEST) == {st.Shuffle}
    assert not special & statements(TARGETS["without shuffles"])
    assert tensor.Mma in statements(TARGETS["wgmma"])


def test_capabilities_that_are_left_out_follow_from_the_warp_and_the_arch():
    assert Target(arch="c", warp=1).has == host(1).has and not Target(warp=1).is_gpu
    assert (Target(arch="sm_103").capability, Target(arch="sm_100a").capability) == (103, 100)
    assert Target(arch="sm_100a").has.mma and not Target(arch="sm_100a").has.wgmma


def test_a_name_changes_no_kernel():
    renamed = replace(TINY, arch="unheard_of", capabilities=TINY.has)
    for fn, x in PROGRAMS:
        # Not dynamic, or a plan would show a kernel that another test compiled for many sizes.
        first, second = (Jitted(fn, "sim", t, dynamic=False).plan(x) for t in (TINY, renamed))
        assert [k.ir for k in first.kernels] == [k.ir for k in second.kernels]
