"""Runs traced functions in NumPy, node by node, so that tracing is tested without a back end."""

import numpy as np

from refuse import ir
from refuse.dtypes import is_float
from refuse.frontends.numpy import trace
from refuse.graph import interpret
from tests.support.verify import verify


def evaluate(graph, arrays, scalars=()):
    """The values of the graph's outputs."""
    given = dict(zip((*graph.inputs, *graph.scalars), (*arrays, *scalars), strict=True))
    roots = [output.node for output in graph.outputs]
    verify(graph)
    values = [value.copy() for value in interpret.evaluate(roots, given)]
    assert [value.shape for value in values] == [root.shape for root in roots]
    return values


def _is_array(value):
    return isinstance(value, np.ndarray | np.generic)


class Interpreted:
    """`fn`, traced once on example arguments, and then callable on others like them."""

    def __init__(self, fn, *args):
        leaves = [self._input(x) if _is_array(x) else x for x in args]

        def flat(stand_ins):
            result = fn(*stand_ins)
            self.is_sequence = isinstance(result, tuple | list)
            return list(result) if self.is_sequence else [result]

        self.trace = trace(flat, leaves)
        self.nodes = ir.ancestors(output.node for output in self.trace.graph.outputs)

    @staticmethod
    def _input(array):
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return ir.Input(array.shape, array.dtype, strides)

    def __call__(self, *args):
        graph = self.trace.graph
        arrays = [x for x in args if _is_array(x)]
        floats = [x for x in args if not _is_array(x)]
        values = evaluate(graph, [*arrays, *self.trace.captured], self.trace.scalars(floats))
        for output, value in zip(graph.outputs, values, strict=True):
            if output.overwrites is not None:
                arrays[graph.inputs.index(output.overwrites)][...] = value

        results = tuple(result.find(values, arrays, floats) for result in self.trace.results)
        return results if self.is_sequence else results[0]


def run(fn, *args):
    return Interpreted(fn, *args)(*args)


def assert_same(got, want, note=""):
    """Equal shapes and dtypes, and values that are equal up to rounding."""
    if isinstance(want, tuple | list):
        assert len(got) == len(want), note
        for k, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, note=f"{note} result {k}")
        return
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), note
    if not is_float(want.dtype):
        np.testing.assert_array_equal(got, want, note)
        return
    rtol = {2: 2e-2, 4: 1e-5, 8: 1e-12}[want.itemsize]
    np.testing.assert_allclose(got.astype(float), want.astype(float), rtol, err_msg=note)


def _clone(value):
    """A copy with the same strides."""
    if not isinstance(value, np.ndarray) or not value.flags.writeable:
        return value
    if not isinstance(value.base, np.ndarray) or value.size == 0:
        return value.copy("K")
    offset = value.ctypes.data - value.base.ctypes.data
    memory = value.base.ravel("K").copy()
    return np.ndarray(value.shape, value.dtype, memory, offset, value.strides)


def check(fn, *args, note=""):
    """Traced, `fn` returns what it does in NumPy, and does the same to its arguments."""
    ours, numpys = list(map(_clone, args)), list(map(_clone, args))
    with np.errstate(all="ignore"):
        want = fn(*numpys)
        got = run(fn, *ours)
        assert_same(got, want, note)
        assert_same(ours, numpys, f"{note} arguments:")
    return got, want
