"""The simulator catches planted faults in hand-built kernels, and counts known patterns right."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from refuse import index as ix
from refuse.dtypes import F16, F32, F64, I32, I64
from refuse.errors import SimulationError
from refuse.kernel import Buffer, statements as st
from refuse.kernel.builder import Builder
from refuse.kernel.target import H100
from refuse.simulator import Simulator

THREADS = 64


class Bench(Builder):
    """A kernel from `x`, which counts up, to `y`. Its accesses are taken as written."""

    def __init__(self, grid=1, block=THREADS, size=None, dtype=F32):
        super().__init__(H100, grid, block, set())
        self.x, self.y = (Buffer(name, dtype, range(size or grid * block)) for name in "xy")
        self.me = self.block * block + self.thread

    def load(self, buffer, at, lanes=1, mask=()):
        result = self.fresh(buffer.dtype, lanes)
        self.emit(st.Load(result, self.use(buffer), self.index(at), self.mask(mask)))
        return result

    def store(self, buffer, at, value, mask=(), peer=None):
        peer = None if peer is None else self.index(peer)
        self.emit(st.Store(self.use(buffer, True), self.index(at), value, self.mask(mask), peer))

    def barrier(self, scope):
        if scope:
            self.emit(st.Barrier(scope))

    def run(self):
        """Returns y, and leaves the `counts`."""
        arrays = {
            self.x: np.arange(len(self.x.span)).astype(self.x.dtype),
            self.y: np.zeros(len(self.y.span), self.y.dtype),
        }
        simulator = Simulator(counting=True)
        simulator.run(self.kernel, [arrays[buffer].ctypes.data for buffer in self.kernel.buffers])
        (self.counts,) = simulator.counts
        return arrays[self.y].tolist()


def below(index, limit):
    return ix.require((), limit - 1 - index)


def caught(problem):
    return pytest.raises(SimulationError, match=problem)


def test_a_sum_that_is_said_not_to_wrap():
    for first, wraps in (2**31 - THREADS, False), (2**31 - THREADS + 1, True):
        b = Bench()
        total = b.let("add", b.index(b.thread), b.const(first, I32), no_wrap=True)
        b.store(b.y, b.me, b.cast(total, F32))
        with caught("a sum wraps") if wraps else nullcontext():
            assert b.run() == [2.0**31] * THREADS


@pytest.mark.parametrize("dtype", [I32, I64])
def test_a_high_product_may_set_the_sign_bit(dtype):
    b = Bench()
    ones = b.let("bitwise_or", b.cast(b.index(b.thread), dtype), b.const(-1, dtype))
    b.store(b.y, b.me, b.cast(b.let("high_product", ones, ones), F32))
    assert b.run() == [-2.0] * THREADS


# Races


def reverse(group, barrier):
    """Reverses each group of threads' elements through shared memory."""
    b = Bench()
    board = b.shared("board", F32, THREADS)
    b.store(board, b.thread, b.load(b.x, b.me))
    b.barrier(barrier)
    b.store(b.y, b.me, b.load(board, b.thread // group * group + (group - 1) - b.thread % group))
    return b, board


@pytest.mark.parametrize(("group", "barrier"), [(1, None), (32, "warp"), (64, "block")])
def test_a_barrier_orders_its_scope(group, barrier):
    b, _ = reverse(group, barrier)
    assert b.run() == np.arange(THREADS).reshape(-1, group)[:, ::-1].ravel().tolist()


@pytest.mark.parametrize(("group", "barrier"), [(2, None), (64, None), (64, "warp")])
def test_reading_before_the_barrier(group, barrier):
    with caught("a race: a thread reads .* shared 'board'"):
        reverse(group, barrier)[0].run()


def test_overwriting_what_another_still_reads():
    def reuse(barrier):
        b, board = reverse(THREADS, "block")
        b.barrier(barrier)
        b.store(board, b.thread, b.const(0, F32))
        return b.run()

    assert reuse("block")[0] == THREADS - 1
    with caught("a race: a thread writes .* shared 'board'"):
        reuse(None)


@pytest.mark.parametrize("space", ["shared", "global"])
def test_two_threads_store_to_one_element(space):
    b = Bench()
    buffer = b.y if space == "global" else b.shared("y", F32, THREADS)
    b.store(buffer, b.thread // 2, b.load(b.x, b.me))
    with caught(f"a race: a thread writes .* {space} 'y'"):
        b.run()


@pytest.mark.parametrize("grid", [2, 2048])
def test_blocks_race_whatever_their_barriers(grid):
    b = Bench(grid)
    b.store(b.y, b.me, b.load(b.x, b.me))
    b.barrier("block")
    with b.when(ix.require((), b.block - (grid - 1))):
        b.load(b.y, b.thread)
    with caught("a race: a thread reads .* global 'y'"):
        b.run()


def test_a_barrier_orders_global_memory_within_a_block():
    b = Bench()
    b.store(b.y, b.me, b.load(b.x, b.me))
    b.barrier("block")
    mirrored = b.load(b.y, THREADS - 1 - b.thread)
    b.barrier("block")
    b.store(b.y, b.me, mirrored)
    assert b.run() == list(range(THREADS))[::-1]


def test_all_may_raise_a_flag():
    b = Bench(2)
    b.y = Buffer("flag", I32, range(1), flag=True)
    b.store(b.y, ix.ZERO, b.const(1, I32))
    assert b.run() == [1]


def swap_between_blocks(before, after):
    b = Bench(2)
    b.kernel.cluster = 2
    board = b.shared("board", F32, THREADS)
    b.barrier("started")
    b.barrier(before)
    b.store(board, b.thread, b.load(b.x, b.me), peer=1 - b.block)
    b.barrier(after)
    b.store(b.y, b.me, b.load(board, b.thread))
    return b.run()


def test_clusters():
    assert swap_between_blocks("peers", "cluster") == np.roll(np.arange(128), 64).tolist()
    with caught("a race"):
        swap_between_blocks("peers", "block")
    with caught("a block that is not known to run"):
        swap_between_blocks(None, "cluster")


# Addresses


@pytest.mark.parametrize(("offset", "culprit"), [(1, 64), (-1, -1)])
@pytest.mark.parametrize("access", ["load", "store", "shared"])
def test_out_of_bounds(access, offset, culprit):
    def attempt(masked):
        b = Bench()
        at = b.me + offset
        mask = ix.within((), at, THREADS) if masked else ()
        if access == "load":
            b.load(b.x, at, mask=mask)
        else:
            buffer = b.y if access == "store" else b.shared("board", F32, THREADS)
            b.store(buffer, at, b.const(1, F32), mask)
        b.run()

    attempt(masked=True)
    with caught(f"out of bounds, at {culprit} of"):
        attempt(masked=False)


def test_only_a_load_may_hang_over_the_end():
    b = Bench(size=4 * THREADS - 1)
    vector = b.load(b.x, b.me * 4, lanes=4)
    b.store(b.y, b.me, b.pick(vector, (3,)))
    *inside, beyond = b.run()[:THREADS]
    assert inside == list(range(3, 4 * THREADS - 1, 4)) and np.isnan(beyond)

    b = Bench(size=4 * THREADS - 1)
    b.store(b.y, b.me * 4, b.load(b.x, b.me * 4, lanes=4))
    with caught("out of bounds.* 'y'"):
        b.run()

    b = Bench(size=4 * THREADS - 4)
    b.load(b.x, b.me * 4, lanes=4)
    with caught("out of bounds.* 'x'"):
        b.run()


@pytest.mark.parametrize("misalignment", range(4))
@pytest.mark.parametrize("offset", range(4))
def test_a_vector_must_be_aligned(offset, misalignment):
    b = Bench(size=1024)
    b.x = replace(b.x, misalignment=misalignment)
    b.store(b.y, b.me * 4, b.load(b.x, b.me * 4 + offset, lanes=4))
    if (offset + misalignment) % 4:
        with caught("a misaligned vector access in global 'x'"):
            b.run()
    else:
        assert b.run()[:256] == list(range(offset, offset + 256))


def test_a_shared_vector_must_be_aligned():
    b = Bench(size=1024)
    b.shared("first", F32, 1)
    b.store(b.shared("second", F32, 256, alignment=4), b.me * 4, b.load(b.x, b.me * 4, lanes=4))
    with caught("a misaligned vector access in shared 'second'"):
        b.run()


# Control


@pytest.mark.parametrize(
    ("scope", "fine", "divergent"), [("warp", 32, 33), ("block", 64, 32), ("cluster", 128, 64)]
)
def test_divergent_barriers(scope, fine, divergent):
    def attempt(threads):
        b = Bench(4)
        b.kernel.cluster = 2
        with b.when(below(b.me, threads)):
            b.barrier(scope)
        b.run()

    attempt(fine)
    with caught(f"a {scope} barrier is reached by only some of its {fine} threads"):
        attempt(divergent)


def test_shuffles():
    b = Bench()
    b.store(b.y, b.me, b.shuffle(b.load(b.x, b.me), 4))
    assert b.run() == [k ^ 4 for k in range(THREADS)]
    with b.when(below(b.thread, 16)):
        b.shuffle(b.load(b.x, b.me), 4)
    with caught("a shuffle is reached by only some"):
        b.run()


def copy_in(*waits, mirrored=False):
    b = Bench()
    board = b.shared("board", F32, THREADS)
    b.emit(st.CopyAsync(board, b.index(b.thread), b.use(b.x), b.index(b.me), 1, None))
    for wait in waits:
        b.emit(wait)
    b.store(b.y, b.me, b.load(board, THREADS - 1 - b.thread if mirrored else b.thread))
    return b.run()


def test_a_copy_arrives_only_when_awaited():
    arrived, everyone = st.AwaitCopies(), st.Barrier("block")
    assert copy_in(arrived) == list(range(THREADS))
    assert copy_in(st.AwaitCopies(1), st.AwaitCopies(1)) == list(range(THREADS))
    assert copy_in(arrived, everyone, mirrored=True) == list(range(THREADS))[::-1]
    for waits in [(), (everyone,), (st.AwaitCopies(1),)]:
        with caught("a copy that was not awaited.* shared 'board'"):
            copy_in(*waits)
    with caught("a race"):
        copy_in(everyone, arrived, mirrored=True)


def test_an_unwritten_output():
    b = Bench(2)
    b.store(b.y, b.me, b.load(b.x, b.me), below(b.me, 125))
    b.promise(b.y, "all of it", 128)
    with caught("3 of 128 elements are left unwritten in global 'y'"):
        b.run()


def test_what_is_unspecified_is_nan():
    b = Bench()
    masked = b.load(b.x, b.me, mask=below(b.me, 1))
    unset = b.load(b.shared("board", F32, THREADS), b.thread)
    b.store(b.y, b.me, b.select(b.mask(below(b.me, 32)), masked, unset))
    assert np.isnan(b.run()).tolist() == [False] + [True] * (THREADS - 1)


# Counts, each for two warps


@pytest.mark.parametrize(
    ("dtype", "lanes", "stride", "offset", "sectors"),
    [
        (F32, 1, 1, 0, 4),
        (F32, 1, 1, 1, 5),
        (F32, 1, 0, 0, 1),
        (F32, 1, 2, 0, 8),
        (F32, 1, 8, 0, 32),
        (F32, 1, 9, 0, 32),
        (F32, 4, 4, 0, 16),
        (F32, 8, 8, 0, 64),  # two instructions, which each use half of every sector
        (F16, 1, 1, 0, 2),
        (F64, 1, 1, 0, 8),
    ],
)
def test_sectors(dtype, lanes, stride, offset, sectors):
    b = Bench(size=1024, dtype=dtype)
    b.load(b.x, b.me * stride + offset, lanes)
    b.run()
    assert b.counts.sectors == 2 * sectors
    assert b.counts.bytes == (THREADS if stride else 1) * lanes * dtype.itemsize


def test_bytes_count_once_and_masked_threads_not_at_all():
    b = Bench()
    for _ in range(2):
        b.store(b.y, b.me, b.load(b.x, b.me, mask=below(b.me, 8)), below(b.me, 8))
    b.run()
    assert (b.counts.bytes, b.counts.sectors) == (2 * 32, 4)


@pytest.mark.parametrize(
    ("dtype", "lanes", "stride", "extra_turns"),
    [
        (F32, 1, 1, 0),
        (F32, 1, 0, 0),  # one word goes to all at once
        (F32, 1, 2, 1),
        (F32, 1, 32, 31),
        (F32, 1, 33, 0),
        (F16, 1, 1, 0),  # two threads share a word
        (F16, 1, 64, 31),
        (F64, 1, 1, 0),  # served half a warp at a time
        (F64, 1, 2, 2),
        (F32, 4, 4, 0),  # and a quarter
        (F32, 4, 8, 4),
        (F32, 4, 32, 28),
        (F32, 8, 8, 8),
    ],
)
def test_bank_conflicts(dtype, lanes, stride, extra_turns):
    b = Bench()
    b.load(b.shared("board", dtype, 4096), b.thread * stride, lanes)
    b.run()
    assert b.counts.bank_conflicts == 2 * extra_turns
