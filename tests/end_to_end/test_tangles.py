"""Shifted reads, windows and overlapping writes give NumPy's results, at one size after another."""

import itertools
import math
import os
import random
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import Phase, given, settings, strategies as st

import refuse
from refuse import index as ix
from refuse.api import Jitted
from refuse.compile import schedule
from refuse.fusion.placement import Role
from refuse.kernel import TINY
from refuse.kernel.target import H100
from tests.support import ROOT, assert_same, check, examples
from tests.support.tangles import LARGE, SMALL, shapes, tangle, tangles

BACK_ENDS = [
    pytest.param("sim", None, SMALL, 25, id="sim"),
    pytest.param("sim", TINY, SMALL, 25, id="sim-tiny"),
    pytest.param("cpu", None, SMALL, 25, id="cpu"),
    pytest.param("cuda", None, SMALL, 25, id="cuda", marks=pytest.mark.gpu),
    pytest.param("cuda", None, LARGE[:3], 12, id="cuda-large", marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("device", "target", "lengths", "count"), BACK_ENDS)
def test_one_function_at_a_run_of_sizes(device, target, lengths, count):
    phases = [Phase.generate] if device == "cuda" else [Phase.generate, Phase.shrink]

    @settings(max_examples=examples(count), phases=phases)
    @given(tangles(), st.lists(shapes(lengths), min_size=1, max_size=4))
    def run(tangle, sizes):
        jitted = Jitted(tangle.function(), device, target)
        for shape in sizes:
            ours, theirs = tangle.arrays(shape), tangle.arrays(shape)
            assert_same([*jitted(*ours), *ours], [*tangle.reference()(*theirs), *theirs])

    run()


@settings(max_examples=examples(120))
@given(tangles(), shapes(SMALL[:6]))
def test_a_kernel_visits_every_point_of_its_stages_once(tangle, shape):
    call = refuse.jit(tangle.function())._dispatcher.invocation(tangle.specs(shape), {})
    graph = call.trace().graph
    segments = schedule(graph, H100).segmentation.segments
    for space in itertools.chain.from_iterable(each.spaces for each in segments):
        for member in space.members.values():
            reduces = member.stage.size > member.node.size
            loops = {Role.ROW: [space.row], Role.COLUMN: [space.col]}.get(member.role)
            loops = loops if loops and not reduces else [space.row, member.col]
            grid = dict(zip(loops, np.indices([var.extent for var in loops]), strict=True))
            wanted = np.ones([var.extent for var in loops], bool)
            for condition in member.mask:
                wanted &= condition.at(grid) >= 0
            visits = ix.flatten(member.index, member.stage.shape).at(grid)
            visits = np.broadcast_to(visits, wanted.shape)[wanted]
            assert sorted(visits) == list(range(math.prod(member.stage.shape)))


# Hidden state


def gathers_what_it_wrote(table, change, picks):
    table[-2::-3, ::2] -= change
    return table.reshape(-1)[picks]


def plans():
    """Ways to make some plans, among them one function under two vector widths."""
    specs = refuse.Spec((976, 288), "f2"), refuse.Spec((325, 144), "f2"), refuse.Spec(281088, "i8")
    jitted = refuse.jit(gathers_what_it_wrote)
    found = [(jitted, specs), *((jitted.force(lanes=n), specs) for n in (2, 1))]
    for seed in range(examples(20)):
        pick = random.Random(seed).choice
        each = tangle(pick)
        for lengths in (SMALL, LARGE):
            found.append((refuse.jit(each.function()), each.specs((pick(lengths), pick(lengths)))))
    return found


def print_plan(jitted, specs):
    kernels = jitted.plan(*specs, arch="sm_90a").kernels
    print(*(kernel.ir for kernel in kernels), sep="\n", flush=True)


def print_each_plan_in_a_process_of_its_own():
    for each in plans():
        if not os.fork():
            print_plan(*each)
            os._exit(0)
        os.wait()


def test_a_plan_is_that_of_a_fresh_process(capsys):
    for jitted, specs in plans():
        print_plan(jitted, specs)
    program = f"import {__name__} as t; t.print_each_plan_in_a_process_of_its_own()"
    fresh = subprocess.check_output(
        [sys.executable, "-c", program],
        cwd=ROOT,
        env={**os.environ, "PYTHONHASHSEED": "7"},
        text=True,
    )
    assert capsys.readouterr().out.splitlines() == fresh.splitlines()


def test_a_forced_plan_compiles_after_the_plain_one():
    for jitted, specs in plans()[:2]:
        assert all(kernel.ptx for kernel in jitted.plan(*specs, arch="sm_90a").kernels)


@pytest.mark.parametrize(("shape", "k"), [((37, 41), 2), ((20, 30), 3)])
def test_shifted_reads_in_one_part_of_a_launch(shape, k, device):
    """The other parts' threads are idle then, and their indices mean nothing."""

    def box_sums(x):
        table = np.pad(x.cumsum(0).cumsum(1), ((1, 0), (1, 0)))
        return table[k:, k:] - table[:-k, k:] - table[k:, :-k] + table[:-k, :-k], table

    check(box_sums, np.ones(shape, np.float32), device=device)
