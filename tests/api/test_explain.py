"""`explain()`, the printed kernel IR, and the addresses behind the pictures."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import given, reject, settings

import refuse
from benchmarks.workloads import WORKLOADS
from refuse import Spec
from refuse.api import Jitted
from refuse.errors import UnsupportedError
from refuse.explain import graph, threads, words
from refuse.kernel import TINY
from refuse.simulator.addresses import requests
from tests.support import examples
from tests.support.programs import THEMES, programs, quietly


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def classifier(x, w):
    scores = x @ w
    return softmax(scores)


def layers(x, weights):
    for w in weights:
        x = classifier(x, w)
    return x


def f16(*shape):
    return Spec(shape, "float16")


def unwrapped(plan):
    return " ".join(plan.explain().split())


def test_a_small_function_fits_a_screen_and_hides_no_decision():
    plan = refuse.jit(softmax).plan(f16(4096, 1024))
    lines, text, (kernel,) = plan.explain().splitlines(), unwrapped(plan), plan.kernels
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100
    assert "1 kernel moves 16.8 MB, which is the minimum. The roofline is 5.59 µs." in text
    first = softmax.__code__.co_firstlineno
    assert f"test_explain.py:{first + 1} weights = np.exp(x - x.max(-1, keepdims=True))" in text
    assert f"{kernel.grid[0]:,} blocks of {kernel.block[0]} threads" in text
    for decision in kernel.decisions:
        assert decision.topic in text
        assert words.shortened(decision.reason) in text


def test_a_cut_names_its_value_and_its_reason():
    plan = refuse.jit(classifier).plan(f16(4096, 512), f16(512, 1024))
    text, (cut, *_) = unwrapped(plan), plan._schedule.segmentation.cuts
    line = classifier.__code__.co_firstlineno + 1
    assert f"(the matmul at test_explain.py:{line}, f16[4096,1024]) goes from kernel 1" in text
    assert words.shortened(cut.reason) in text
    assert "wgmma, not mma" in text
    assert plan.bytes_moved - plan.min_bytes == 2 * 4096 * 1024 * 2


def test_each_shape_in_a_shared_launch_has_its_own_decisions():
    plan = refuse.jit(lambda x, y, z: (x + y, x + z)).plan(f16(999), f16(7, 1), f16(9, 1))
    first, second = plan.explain().split("For its work of another shape:")
    assert first.count("    lanes") == second.count("    lanes") == 1


def test_partial_sums_are_a_cut_too():
    text = unwrapped(refuse.jit(np.sum).plan(Spec(2**28, "float32")))
    assert re.search(r"Cut: partials \(.*\) goes from kernel 1 to kernel 2", text)


def test_a_large_plan_opens_with_a_summary_and_folds_its_repeats():
    plan = refuse.jit(layers).plan(f16(4096, 512), [f16(512, 512)] * 20)
    opening, summary, *_ = plan.explain().split("\n\n")
    assert "40 kernels move" in opening
    assert [row.split()[-2] for row in summary.splitlines()] == ["runs", "20", "20"]
    assert plan.explain().count("scheduler launches") == 2
    assert plan.explain().count("Cut:") == 39


def test_the_roofline_knows_which_multipliers_run():
    def seconds(dtype):
        operand = Spec((8192, 8192), dtype)
        return refuse.jit(np.matmul).plan(operand, operand)._report.seconds

    assert seconds("float16") == pytest.approx(2 * 8192**3 / 7e14)
    assert seconds("float32") > 10 * seconds("float16")


def test_a_profile_has_the_roofline_of_the_report():
    fused, x = refuse.jit(np.matmul, "sim"), np.ones((128, 128), np.float32)
    profiled = sum(kernel.roofline_seconds for kernel in fused.profile(x, x).kernels)
    assert profiled == fused.plan(x, x)._report.seconds


@pytest.mark.parametrize("arch", ["cpu", "sm_75", "sm_90a"])
@pytest.mark.parametrize(
    ("fn", "shape"),
    [(softmax, (0, 4)), (np.sum, (0, 4)), (np.exp, ()), (lambda x: x @ x, (70, 70)), (id, ())],
)
def test_odd_plans_are_reported(fn, shape, arch):
    plan = refuse.jit(fn).plan(f16(*shape), arch=arch)
    assert plan.explain().count("\nKernel ") == len(plan.kernels)
    assert plan.to_html().count("<section") == len(plan.kernels)


def test_a_terminal_obeys_nothing_in_a_name():
    def first(arrays):
        return next(iter(arrays.values())) + 1

    first.__name__ = "a\x1b[2J\nb"
    plan = refuse.jit(first).plan({"\x1b[31m": f16(8)})
    assert plan.explain().startswith("a\\x1b[2J\\nb on")
    assert "\x1b" not in plan.explain() + plan.kernels[0].ir


def test_quantities():
    assert [words.amount(n) for n in (0, 999, 999_600, 1_234_567)] == [
        *("0 B", "999 B", "1 MB", "1.23 MB")
    ]
    assert words.duration(5.5924e-6) == "5.59 µs"
    assert words.shortened("1,048,576 B, not 4,096 B") == "1.05 MB, not 4,096 B"
    assert [*map(words.number, (262144.0, 1 / 3, -np.inf))] == ["262144", "0.3333", "-inf"]
    assert words.listed("abcdefgh") == "a, b, c, d, e and 3 more"


def check_report(plan):
    """Everything but the listings, which take LLVM's time."""
    report = plan._report
    assert plan.explain().count("\nKernel ") == len(plan.kernels)
    assert all(kernel.ir.startswith(f"# {kernel.grid[0]:,} block") for kernel in plan.kernels)
    if plan.kernels:
        assert graph.draw(report).count('class="box"') == len(plan.kernels)
    for launch in report.launches:
        assert launch.nodes
        assert all("<rect" in picture.svg for picture in threads.pictures(launch))


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_workload_is_reported_and_drawn(name):
    case = WORKLOADS[name].case("other")
    plan = refuse.jit(case.function).plan(*(operand.spec() for operand in case.operands))
    check_report(plan)
    assert threads.pictures(plan._report.launches[0])


@pytest.mark.parametrize("theme", THEMES)
def test_random_programs_are_reported_and_drawn(theme):
    @settings(max_examples=examples(8))
    @given(programs(theme))
    def run(program):
        fn, args = program.load()
        try:
            with quietly():
                plan = Jitted(fn, "sim", TINY).plan(*args)
        except UnsupportedError:
            reject()
        check_report(plan)

    run()


def shuffled(x, y):
    return (x.reshape(8, 8, 4, 4).transpose(1, 3, 0, 2)[::-1].reshape(-1) - y) * (y - 2)


def test_printed_ir_means_what_python_takes_it_to_mean():
    x, y = np.random.default_rng(0).integers(-99, 99, (2, 1024), np.int32)
    (kernel,) = refuse.jit(shuffled).force(lanes=1).plan(x, y, arch="sm_90a").kernels
    arrays, names = {"x": x, "y": y, "out0": np.zeros_like(x)}, {"unrolled": range}
    exec(f"from __future__ import annotations\n{kernel.ir}", names)
    for block, thread in itertools.product(range(kernel.grid[0]), range(kernel.block[0])):
        names.update(block=block.__index__, thread=thread.__index__)
        names[kernel.name](**arrays)
    assert " - " in kernel.ir
    np.testing.assert_array_equal(arrays["out0"], shuffled(x, y))


@pytest.mark.parametrize("fn", [softmax, np.transpose, lambda x: x[:, 1:] + 1, lambda x: x.sum(1)])
def test_the_addresses_of_all_blocks_cover_the_result_once(fn):
    (step,) = refuse.jit(fn).plan(Spec((70, 132), "float32"))._schedule.kernels
    (result,) = step.kernel.written
    elements = [
        start + lane
        for block in range(step.kernel.grid)
        for request in requests(step.kernel, block, 100).get(result, ())
        for start in request.starts.tolist()
        for lane in range(request.width)
    ]
    assert sorted(elements) == list(result.span)


def test_a_picture_shows_the_sectors_that_a_stride_wastes():
    plan = refuse.jit(lambda x: x[:, ::8] + 1).force(lanes=1).plan(Spec((4096, 8192), "float32"))
    captions = {x.title: x.caption for x in threads.pictures(plan._report.launches[0])}
    assert "32 sectors of 32 B, and uses 12%" in captions["How block 0 reads x"]
    assert "4 sectors of 32 B, and uses 100%" in captions["How block 0 writes out0"]
