"""A program for each reason why two stages do not share a kernel, and some that just do."""

import ast
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import refuse
from refuse import Spec
from refuse.compile import schedule
from refuse.fusion.placement import Refusal
from refuse.kernel.target import H100, Target, host
from tests.support.graphs import traced
from tests.support.printing import assert_text, outline_text

pytestmark = pytest.mark.usefixtures("short_loops")

ROWS, SQUARE = (4, 8), (16, 16)
COLUMNS = Spec(ROWS, "float32", (1, 4))


@dataclass
class Case:
    reason: str
    fn: Callable
    args: list
    golden: str  # with `...` for the reason
    target: Target = H100
    cut: str | None = None
    recomputes: bool = False

    def plan(self):
        with pytest.MonkeyPatch.context() as patch:
            if not self.recomputes:  # as for a deep product, which tiny arrays cannot show
                patch.setattr("refuse.passes.chains.recompute.DEEPEST_PRODUCT", 0)
            return schedule(traced(self.fn, *self.args), self.target, {"cut": self.cut})


def outline(plan):
    return outline_text(plan.staged, plan.segmentation)


def centred(x, axis=1):
    return x - x.sum(axis, keepdims=True)


def writes_wider_rows(x, y):
    y *= x.sum(1, keepdims=True)


def weighted_columns(x):
    return (x * x.sum(1, keepdims=True)).sum(0)


def repeated(step, times):
    return lambda x: reduce(lambda y, _: step(y), range(times), x)


def chained_maxima(times):
    return lambda x: repeated(lambda y: (x - y).max(1, keepdims=True), times)(1)


def total_and_a_late_use(x):
    totals = x.sum(1)
    return totals + totals.cumsum()[::-1].max()


def scaled_concatenation(x):
    sums = x.sum(1, keepdims=True)
    return np.concatenate([sums + k for k in range(5)], 1) * sums


def scaled_scan(x, angles):
    scales = np.sin(angles)
    return scales, np.cumsum(x * scales[:, None], 1)


def later_rows(x):
    part = x.cumsum(1)[1:]
    return (costly := np.sin(part)), costly + part


def folded_three_times(x, w, a, b, c):
    frame = np.exp(x @ w)
    return (frame @ a) * (frame @ b) + frame @ c


def total(*arrays):
    return reduce(np.add, arrays)


REFUSALS = {
    # The order of kernels, and their size
    "a kernel between": Case(
        "another kernel has to run between the two",
        total_and_a_late_use,
        [ROWS],
        """
        segment 0: sum
        segment 1: cumsum
        segment 2: max, out0
        cut cumsum -> max: it does not run along the kernel's rows of 4
        cut sum -> cumsum: its loop is not the kernel's 4 rows of 8
        cut sum -> out0: ...
        """,
    ),
    "a sibling that would have to wait": Case(
        "another kernel has to run between the two",
        lambda x, y: (x.sum(1), x * y.cumsum()[0]),
        [ROWS, (5,)],
        """
        segment 0: sum, out0
        segment 1: cumsum
        segment 2: out1
        cut cumsum -> out1: no order of its [4, 8] elements lines up with the kernel's loops
        """,
    ),
    "an unfinished concatenation": Case(
        "a concatenation is complete only when all its parts are stored",
        scaled_concatenation,
        [ROWS],
        """
        segment 0: sum, concat_part0, concat_part1, concat_part2, concat_part3, concat_part4
        segment 1: out0
        cut concat -> out0: it is stored part by part
        cut sum -> out0: ...
        """,
    ),
    "too many ops": Case(
        "1026 ops on 3 arrays would take too long to compile",
        repeated(np.negative, 1026),
        [(8,)],
        """
        segment 0: negative
        segment 1: negative2
        cut negative -> negative2: ...
        """,
    ),
    "too many arrays": Case(
        "283 ops on 289 arrays would take too long to compile",
        total,
        [(8,)] * 283,
        """
        segment 0: add, add2, add3, add4, add5
        segment 1: out0
        cut add5 -> out0: ...
        """,
    ),
    "the device's limits": Case(
        "a larger kernel would pass the limits of sm_90a",
        lambda x, y, z: (x * y).sum(1, keepdims=True) * z,
        [ROWS] * 3,
        """
        segment 0: sum
        segment 1: out0
        cut sum -> out0: ...
        """,
        target=replace(H100, parameter_bytes=24),  # three pointers
    ),
    "a forced cut": Case(
        "the program asks for a kernel boundary here",
        lambda x: np.exp(x) + 1,
        [ROWS],
        """
        segment 0: copy
        segment 1: out0
        cut copy -> out0: ...
        """,
        cut="exp",
    ),
    # Kinds of loop
    "a scan and a product": Case(
        "a matmul and a scan spread their threads in different ways",
        lambda x, w: (x @ w).cumsum(1),
        [SQUARE] * 2,
        """
        segment 0: matmul
        segment 1: cumsum
        cut matmul -> cumsum: ...
        """,
    ),
    "scans in two directions": Case(
        "it does not run along the kernel's rows of 8",
        lambda x: x.cumsum(1).cumsum(0),
        [ROWS],
        """
        segment 0: cumsum
        segment 1: cumsum2
        cut cumsum -> cumsum2: ...
        """,
    ),
    "a scan and column sums": Case(
        "a scan shares a kernel only with work on its own rows",
        lambda x: centred(x).cumsum(1).sum(0),
        [ROWS],
        """
        segment 0: sum, cumsum
        segment 1: sum2, out0
        cut cumsum -> sum2: ...
        """,
    ),
    "scans of few long rows": Case(
        "a scan's rows of 4,097 are better split between blocks",
        lambda x: x.cumsum(1).cumsum(1),
        [(4, 4097)],
        """
        segment 0: cumsum
        segment 1: cumsum2
        cut cumsum -> cumsum2: ...
        """,
    ),
    "too many passes": Case(
        "each of 9 reductions in a row would redo the work before it",
        chained_maxima(9),
        [ROWS],
        """
        segment 0: max, max2, max3, max4, max5, max6, max7, max8
        segment 1: max9
        cut max8 -> max9: ...
        """,
    ),
    # Products
    "an epilogue on the CPU": Case(
        "on the CPU, NumPy's BLAS computes the product",
        lambda x, w: x @ w + 1,
        [SQUARE] * 2,
        """
        segment 0: matmul
        segment 1: add
        cut matmul -> add: ...
        """,
        target=host(4),
    ),
    "a computed operand": Case(
        "a matmul reads its operands from memory",
        lambda x, w: (x + 1) @ w,
        [(513, 513)] * 2,
        """
        segment 0: add
        segment 1: matmul
        cut add -> matmul: ...
        """,
    ),
    "a wide product of a product": Case(
        "a product needs whole rows of its operand, not one tile",
        lambda x, v, w: x @ v @ w,
        [SQUARE, SQUARE, (16, 257)],
        """
        segment 0: matmul
        segment 1: matmul2
        cut matmul -> matmul2: ...
        """,
    ),
    "no operand in common": Case(
        "only two products that share an operand, and meet, share a tile",
        lambda x, y, v, w: x @ v + y @ w,
        [SQUARE] * 4,
        """
        segment 0: matmul
        segment 1: matmul2, add
        cut matmul -> add: ...
        """,
    ),
    "three products": Case(
        "only two products that share an operand, and meet, share a tile",
        lambda x, u, v, w: (x @ u) * (x @ v) + x @ w,
        [SQUARE] * 4,
        """
        segment 0: matmul
        segment 1: matmul2, matmul3, add
        cut matmul -> add: ...
        """,
    ),
    "right operands of two types": Case(
        "only two products that share an operand, and meet, share a tile",
        lambda x, v, w: (x @ v) * (x @ w),
        [SQUARE, SQUARE, Spec(SQUARE, "float16")],
        """
        segment 0: matmul
        segment 1: matmul2, multiply
        cut matmul -> multiply: ...
        """,
    ),
    "products that never meet": Case(
        "only two products that share an operand, and meet, share a tile",
        lambda x, v, w: (x @ v, x @ w),
        [SQUARE] * 3,
        """
        segment 0: matmul
        segment 1: matmul2
        """,
    ),
    "a transposed product": Case(
        "the products have different tiles",
        lambda x, v, w: (x @ v) * (x @ w).T,
        [SQUARE] * 3,
        """
        segment 0: matmul
        segment 1: matmul2, multiply
        cut matmul -> multiply: ...
        """,
    ),
    # Chains
    "all of a narrow product": Case(
        "a product joins only the reductions of its own whole rows,"
        " and products that fold those into 256 results or fewer",
        lambda x, w: (x @ w).sum(),
        [SQUARE] * 2,
        """
        segment 0: matmul
        segment 1: sum, out0
        cut matmul -> sum: ...
        """,
    ),
    "three folds": Case(
        "at most 2 products make a tile, and as many fold it",
        folded_three_times,
        [SQUARE] * 5,
        """
        segment 0: matmul, exp, matmul2, matmul3
        segment 1: matmul4, add
        cut exp -> matmul4: ...
        cut matmul2 -> add: ...
        cut matmul3 -> add: ...
        """,
    ),
    "no profit": Case(
        "a chain should take 1,681 µs, and separate kernels 443 µs, moving 134,217,728 B more",
        lambda x, w: centred(x @ w),
        [Spec((8192, 4096), "float16"), Spec((4096, 4096), "float16")],
        """
        segment 0: matmul
        segment 1: sum, out0
        cut matmul -> out0: ...
        cut matmul -> sum: ...
        """,
    ),
    "a product too deep for a tile": Case(
        "cpu has no room for a chain's rows of 10,000",
        lambda x, w: (x @ w).max(1),
        [(2048, 10000), (10000, 2048)],
        """
        segment 0: matmul
        segment 1: max, out0
        cut matmul -> max: ...
        """,
        target=host(4),
    ),
    "a fold of the rows": Case(
        "it does not sum along the kernel's rows of 16",
        lambda x, w, v: centred(x @ w).T @ v,
        [SQUARE] * 3,
        """
        segment 0: matmul, sum, subtract
        segment 1: matmul2
        cut subtract -> matmul2: ...
        """,
    ),
    "every other column": Case(
        "the kernel's rows of 8 are not along a side of the product",
        lambda x, w: (x @ w).reshape(16, 8, 2).max(1),
        [SQUARE] * 2,
        """
        segment 0: matmul
        segment 1: max, out0
        cut matmul -> max: ...
        """,
    ),
    "rows and columns of a product": Case(
        "a product shares a kernel with reductions in one direction only",
        lambda x, w: weighted_columns(x @ w),
        [SQUARE] * 2,
        """
        segment 0: matmul, sum
        segment 1: sum2, out0
        cut matmul -> sum2: ...
        cut sum -> sum2: ...
        """,
    ),
    "a product that is made again": Case(
        "the matrix is made again for another kernel, so that it is not stored",
        lambda x, w: weighted_columns(x @ w),
        [SQUARE] * 2,
        """
        segment 0: matmul, sum
        segment 1: matmul2, multiply, sum2, out0
        cut sum -> multiply: ...
        """,
        recomputes=True,
    ),
    "a scatter": Case(
        "a scatter's threads learn from its indices which elements they have",
        lambda x: np.bincount(x.astype(int), x, 5) * 2,
        [(8,)],
        """
        segment 0: copy
        segment 1: scatter_add
        segment 2: out0
        cut copy -> scatter_add: ...
        cut scatter_add -> out0: ...
        """,
    ),
    "other rows beside a product's": Case(
        "beside the rows that it reduces, a chain has rows of one other width",
        lambda x, w, y: (x @ w).sum(1, keepdims=True) * y,
        [SQUARE, SQUARE, (16, 20)],
        """
        segment 0: matmul, sum
        segment 1: out0
        cut sum -> out0: ...
        """,
    ),
    # Elements
    "a gather": Case(
        "no order of its [3] elements lines up with the kernel's loops",
        lambda x, picks: x.sum(1)[picks],
        [ROWS, Spec(3, "int32")],
        """
        segment 0: sum
        segment 1: out0
        cut sum -> out0: ...
        """,
    ),
    "another row's result": Case(
        "a thread that makes element [row] would need [col]",
        lambda x: x - x.sum(1),
        [(8, 8)],
        """
        segment 0: sum
        segment 1: out0
        cut sum -> out0: ...
        """,
    ),
    "a value that is made under a mask": Case(
        "only some of the kernel's threads make it",
        later_rows,
        [ROWS],
        """
        segment 0: cumsum, sin
        segment 1: out1
        cut cumsum -> out1: ...
        cut sin -> out1: ...
        """,
    ),
    "twenty axes": Case(
        "its index would be too intricate",
        lambda x: x.cumsum(0) + 1,
        [(2,) * 20],
        """
        segment 0: cumsum
        segment 1: out0
        cut cumsum -> out0: ...
        """,
    ),
    "two halves of an array": Case(
        "they read no element in common",
        lambda x: (x[:2].sum(1), x[2:].max(1)),
        [ROWS],
        """
        segment 0: sum, out0
        segment 1: max, out1
        """,
    ),
    "a value per row of a scan": Case(
        "it has other elements than the kernel makes",
        scaled_scan,
        [ROWS, (4,)],
        """
        segment 0: sin
        segment 1: cumsum
        cut sin -> cumsum: ...
        """,
    ),
    # Rows and columns of reductions
    "a sum of sums": Case(
        "its loop is not the kernel's 4 rows of 8",
        lambda x: x.sum(1).sum(),
        [ROWS],
        """
        segment 0: sum
        segment 1: sum2, out0
        cut sum -> sum2: ...
        """,
    ),
    "much wider rows": Case(
        "its rows of 4,097 are too wide beside rows of 8",
        lambda x, y: x.sum(1, keepdims=True) * y,
        [ROWS, (4, 4097)],
        """
        segment 0: sum
        segment 1: out0
        cut sum -> out0: ...
        """,
    ),
    "a reduction of everything": Case(
        "it reduces neither the kernel's rows nor its columns",
        lambda x: centred(x).max(),
        [ROWS],
        """
        segment 0: sum
        segment 1: max, out0
        cut sum -> max: ...
        """,
    ),
    "a reduction of pairs of rows": Case(
        "it reduces only part of the kernel's rows or columns",
        lambda x: centred(x).reshape(2, 16).max(1),
        [ROWS],
        """
        segment 0: sum
        segment 1: max, out0
        cut sum -> max: ...
        """,
    ),
    "an element that needs its column's sum": Case(
        "a column's result is complete only when every block has finished",
        lambda x: x - weighted_columns(x),
        [ROWS],
        """
        segment 0: sum, sum2
        segment 1: out0
        cut sum2 -> out0: ...
        """,
    ),
    "a row's sum that needs the columns' sums": Case(
        "a column's result is complete only when every block has finished",
        lambda x: (x * x.sum(0)).sum(1),
        [ROWS],
        """
        segment 0: sum
        segment 1: sum2, out0
        cut sum -> sum2: ...
        """,
    ),
    "work per column that needs no sum": Case(
        "a column's result is complete only when every block has finished",
        lambda x, w: ((x * w).sum(1), w * 2),
        [ROWS, (8,)],
        """
        segment 0: sum, out0
        segment 1: out1
        """,
    ),
    "two reductions across memory": Case(
        "neither reduction runs along memory",
        lambda x, y: (y * x.sum(0)).sum(1),
        [ROWS, COLUMNS],
        """
        segment 0: sum
        segment 1: sum2, out0
        cut sum -> sum2: ...
        """,
    ),
    "two reductions along memory": Case(
        "both reductions run along memory, so one would read across it",
        lambda x, y: (y * x.sum(1, keepdims=True)).sum(0),
        [ROWS, COLUMNS],
        """
        segment 0: sum
        segment 1: sum2, out0
        cut sum -> sum2: ...
        """,
    ),
    "an argument with columns of its own": Case(
        "in rows of another width, it could not be stored over its argument",
        writes_wider_rows,
        [ROWS, (4, 20)],
        """
        segment 0: sum
        segment 1: out0
        cut sum -> out0: ...
        """,
    ),
    "a large outer norm": Case(
        "blocks share these columns, and a last pass would load short vectors",
        lambda x: centred(x, 0),
        [(40000, 64)],
        """
        segment 0: sum
        segment 1: out0
        cut sum -> out0: ...
        """,
    ),
    "strips that share sectors": Case(
        "strips of rows of 1,000 B would be stored in parts of sectors",
        lambda x: centred(x, 0),
        [(20000, 250)],
        """
        segment 0: sum
        segment 1: out0
        cut sum -> out0: ...
        """,
    ),
    "a long row of several operands": Case(
        "a last pass would read 12,000,000 B again, and a kernel 4,000,008 B",
        lambda x, y, z: (total := x + y + z, centred(total, 0)),
        [(1_000_000,)] * 3,
        """
        segment 0: add, sum
        segment 1: out1
        cut add -> out1: ...
        cut sum -> out1: ...
        """,
    ),
    "too many columns": Case(
        "131,074 running column sums exceed the 131,072 that fit",
        weighted_columns,
        [(4, 65537)],
        """
        segment 0: sum
        segment 1: sum2, out0
        cut sum -> sum2: ...
        """,
    ),
}


@pytest.fixture
def raised(monkeypatch):
    """Each Refusal so far, as its reason and the file and line that made it."""
    found = []

    def note(self, reason):
        caller = inspect.currentframe().f_back
        found.append((reason, (Path(caller.f_code.co_filename), caller.f_lineno)))

    monkeypatch.setattr(Refusal, "__init__", note)
    return found


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_gives_its_reason_and_parts_the_stages(name, raised):
    case = REFUSALS[name]
    assert_text(outline(case.plan()), case.golden.replace("...", case.reason))
    assert case.reason in dict(raised)


def test_every_refusal_in_the_source_has_a_case(raised):
    written = set()
    for path in Path(refuse.__file__).parent.rglob("*.py"):
        if "Refusal(" in (source := path.read_text()):
            calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
            written |= {(path, x.lineno) for x in calls if ast.unparse(x.func).endswith("Refusal")}
    reached = set()
    for case in REFUSALS.values():
        raised.clear()
        case.plan()
        reached |= {place for reason, place in raised if reason == case.reason}
    assert written == reached


NEAR_MISSES = {
    "just enough ops": (repeated(np.negative, 1023), (8,)),
    "just enough arrays": (total, *[(8,)] * 250),
    "just enough stages": (lambda x: [x * k for k in range(64)], (8,)),
    "just enough passes": (chained_maxima(8), ROWS),
    "many reductions in one pass": (lambda x: [(x * k).max(1) for k in range(9)], ROWS),
    "an epilogue on a GPU": (lambda x, w: x @ w + 1, SQUARE, SQUARE),
    "a viewed operand": (lambda x, w: x.T @ w, SQUARE, SQUARE),
    "two products that meet": (lambda x, v, w: (x @ v) * (x @ w), SQUARE, SQUARE, SQUARE),
    "two left operands": (lambda x, y, w: x @ w + y @ w, SQUARE, SQUARE, SQUARE),
    "the rows of a product": (lambda x, w: (x @ w).sum(1), SQUARE, SQUARE),
    "a narrow product of a product": (lambda x, v, w: x @ v @ w, SQUARE, SQUARE, (16, 256)),
    "scans and reductions of one row": (lambda x: centred(x.cumsum(1).cumsum(1)), (4, 4096)),
    "scans of many long rows": (lambda x: x.cumsum(1).max(1), (528, 10000)),
    "an operand that few tiles need": (lambda x, w: (x + 1) @ w, SQUARE, (16, 512)),
    "a row's own result": (centred, (8, 8)),
    "rows in another order": (lambda x: (x.sum(1), x[::-1].max(1)), ROWS),
    "twelve axes": (lambda x: x.cumsum(0) + 1, (2,) * 12),
    "rows that are still short": (lambda x, y: x.sum(1, keepdims=True) * y, ROWS, (4, 4096)),
    "rows four times as wide": (lambda x, y: x.sum(1, keepdims=True) * y, (4, 2000), (4, 8000)),
    "work on the columns' sums alone": (lambda x: weighted_columns(x) * 2, ROWS),
    "one reduction along memory": (lambda x, y: (y * x.sum(0)).sum(1), COLUMNS, COLUMNS),
    "just enough columns": (weighted_columns, (4, 65536)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_shares_one_loop_nest(name):
    (only,) = schedule(traced(*NEAR_MISSES[name]), H100).segmentation.segments
    assert len(only.spaces) == 1


def test_a_kernel_takes_no_more_than_64_stages(raised):
    plan = schedule(traced(lambda x: [x * k for k in range(65)], (8,)), H100)
    assert [len(each.stages) for each in plan.segmentation.segments] == [64, 1]
    assert "195 ops on 66 arrays would take too long to compile" in dict(raised)


# Writes into arguments


def reverses(x):
    x[...] = x[::-1]


def shifts(x):
    x[1:] = x[:-1] + 1


def writes_row_sums(x, y):
    shifted = x + y[:, None]
    y[...] = shifted.sum(1)


def writes_a_slice_of_a_scan(x, y):
    y[...] = x.cumsum(1)[1:]


def is_read_by_its_own_product(x, w):
    x[...] = x @ w


def is_read_by_column_sums(x):
    columns = weighted_columns(x)
    x[...] = centred(x)
    return columns


def is_read_by_a_later_kernel(x):
    old = x.copy()
    x[...] = x.cumsum(1)
    return (old * x).sum(0)


WRITE_BACKS = {
    "another element is read": (
        (reverses, (8,)),
        """
        segment 0: out0
        segment 1: out0_back
        cut out0 -> out0_back: ...
        """,
    ),
    "a neighbour is read": (
        (shifts, (8,)),
        """
        segment 0: out0
        segment 1: out0_back
        cut out0 -> out0_back: ...
        """,
    ),
    "all the threads of its row read it": (
        (writes_row_sums, ROWS, (4,)),
        """
        segment 0: sum, out0
        segment 1: out0_back
        cut out0 -> out0_back: ...
        """,
    ),
    "it is made under a mask": (
        (writes_a_slice_of_a_scan, ROWS, (3, 8)),
        """
        segment 0: cumsum, out0
        segment 1: out0_back
        cut out0 -> out0_back: ...
        """,
    ),
    "its own product reads it": (
        (is_read_by_its_own_product, SQUARE, SQUARE),
        """
        segment 0: matmul, out0
        segment 1: out0_back
        cut out0 -> out0_back: ...
        """,
    ),
    "column sums read it": (
        (is_read_by_column_sums, ROWS),
        """
        segment 0: sum, sum2, out0, out1
        segment 1: out1_back
        cut out1 -> out1_back: ...
        """,
    ),
    "a later kernel reads it": (
        (is_read_by_a_later_kernel, ROWS),
        """
        segment 0: cumsum, out1
        segment 1: sum, out0
        segment 2: out1_back
        cut cumsum -> sum: it does not run along the kernel's rows of 4
        cut out1 -> out1_back: ...
        """,
    ),
}


@pytest.mark.parametrize("name", WRITE_BACKS)
def test_a_write_that_could_be_seen_too_early_is_copied_last(name):
    program, golden = WRITE_BACKS[name]
    reason = "the argument it overwrites is still being read"
    assert_text(outline(schedule(traced(*program), H100)), golden.replace("...", reason))


def test_a_running_statistic_is_written_in_place():
    def fn(x, running):
        running[...] = 0.9 * running + x.sum(1)

    assert_text(outline(schedule(traced(fn, ROWS, (4,)), H100)), "segment 0: sum, out0")


def test_a_write_goes_in_place_after_the_last_read():
    def fn(x):
        sums = x.cumsum(0)
        x[...] = centred(x)
        return sums

    golden = """
        segment 0: cumsum
        segment 1: sum, out1
    """
    assert_text(outline(schedule(traced(fn, ROWS), H100)), golden)


# Kernels of different shapes in one launch


def repeats_and_writes(x, y):
    twice = x.repeat(2)
    x += 1
    return twice


LAUNCHES = {
    "one array": (lambda x, y: (x.repeat(2), x + 1), "segment 0: out0 | out1"),
    "two arrays": (lambda x, y: (x.repeat(2), y + 1), "segment 0: out0\nsegment 1: out1"),
    "a loop": (lambda x, y: (x[:3] * 2, x[3:].cumsum()), "segment 0: out0\nsegment 1: cumsum"),
    "a write": (repeats_and_writes, "segment 0: out0\nsegment 1: out1"),
    "a later producer": (
        lambda x, y: (x.repeat(2), x * y.cumsum(1)[0, 0]),
        """
        segment 0: out0
        segment 1: cumsum
        segment 2: out1
        cut cumsum -> out1: no order of its [8] elements lines up with the kernel's loops
        """,
    ),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_only_independent_pointwise_kernels_that_share_an_array_share_a_launch(name):
    fn, golden = LAUNCHES[name]
    assert_text(outline(schedule(traced(fn, (8,), ROWS), H100)), golden)


def test_a_small_common_operand_is_worth_a_launch_and_no_loop_nest():
    graph = traced(lambda x, y, bias: (x + bias, y + bias), (64, 8), (64, 8), (8,))
    assert_text(outline(schedule(graph, H100)), "segment 0: out0 | out1")


def test_a_launch_takes_no_more_than_32_spaces():
    plan = schedule(traced(lambda x: [x[:n] * 2 for n in range(1, 34)], (40,)), H100)
    assert [len(each.spaces) for each in plan.segmentation.segments] == [32, 1]
