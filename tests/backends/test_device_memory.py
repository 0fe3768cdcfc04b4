"""Any emitter can own its memory. This one keeps it at addresses that the host cannot read."""

import numpy as np
import pytest

import refuse
from refuse.errors import BoundsError, DTypeError
from refuse.runtime.devices import PLUGGED_IN
from refuse.simulator import Simulator
from tests.support import assert_same

FAR = 1 << 60


class Memory:
    def __init__(self):
        self.blocks, self.submits = {}, 0

    def allocate(self, nbytes):
        block = np.empty(nbytes + 16, np.uint8)
        block = block[-block.ctypes.data % 16 :]
        self.blocks[FAR + block.ctypes.data] = block
        return FAR + block.ctypes.data

    def free(self, address):
        del self.blocks[address]

    def write(self, address, data):
        self.blocks[address][: len(data)] = data

    def read(self, address, nbytes):
        return self.blocks[address][:nbytes].copy()

    def submit(self):
        self.submits += 1

    def seconds(self, work, repeats):
        work(0)
        return 0.25 * repeats


class Remote:
    def __init__(self, memory):
        self.inner, self.device_memory = Simulator(), memory
        self.target, self.version, self.translate = self.inner.target, None, self.inner.translate

    def load(self, kernel, code):
        launch, count = self.inner.load(kernel, code), len(kernel.buffers)
        return lambda kernel, given, stream: launch(
            kernel, [*(address - FAR for address in given[:count]), *given[count:]], stream
        )


@pytest.fixture
def memory():
    refuse.register_emitter("remote", Remote(memory := Memory()))
    yield memory
    del PLUGGED_IN["remote"]


X = np.arange(70, dtype=np.float32).reshape(7, 10)


def test_arrays_stay_there_until_they_are_dropped(memory):
    x, fn = refuse.to_device(X, "remote"), refuse.jit(lambda x: x.cumsum(0).sum(1))
    before = memory.submits
    y = fn(x)
    assert (memory.submits - before, len(memory.blocks)) == (1, 2)
    assert_same(y.numpy(), X.cumsum(0).sum(1))
    assert [kernel.seconds for kernel in fn.profile(x).kernels] == [0.25, 0.25]
    del x, y
    assert not memory.blocks


def test_host_arrays_go_there_and_come_back(memory):
    def update(x, rows):
        x += X[0, :3]
        return x[rows]

    actual, expected, jitted = X.copy(), X.copy(), refuse.jit(update, device="remote")
    view, rows = np.s_[::-2, 1::3], np.array([2, 0])
    assert_same(jitted(actual[view], rows), update(expected[view], rows))
    assert_same(actual, expected)
    with pytest.raises(BoundsError):
        jitted(actual[view], rows + 9)


def test_memory_that_lacks_a_method_is_refused():
    with pytest.raises(DTypeError, match="it needs allocate, free, write, read, submit, seconds"):
        refuse.register_emitter("forgetful", Remote(object()))
