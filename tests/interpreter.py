"""Evaluates a graph node by node in NumPy, so that front ends are tested without a back end."""

import math

import numpy as np

from refuse import ir
from refuse.dtypes import SHORT_NAMES, is_float, limits, widened
from refuse.frontends.numpy import Fixed, FromArgument, FromHost, FromOutput, trace
from refuse.ops import DISCONTINUOUS, OPS

FOLDS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
NO_UFUNC = {
    "where": np.where,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erfc": np.vectorize(math.erfc, otypes=[float]),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def evaluate(graph, arrays, scalars=()):
    """The values of the graph's outputs. Every node is rounded to its dtype."""
    values = dict(zip(graph.inputs, arrays, strict=True))
    values |= dict(zip(graph.scalars, scalars, strict=True))
    with np.errstate(all="ignore"):
        for node in ir.ancestors(output.node for output in graph.outputs):
            assert node.dtype in SHORT_NAMES, node
            given = isinstance(node, ir.Input | ir.Scalar)
            value = values[node] if given else _compute(node, [values[x] for x in node.operands])
            values[node] = np.asarray(value).astype(node.dtype)
            assert values[node].shape == node.shape, node
    return [values[output.node] for output in graph.outputs]


def _wide(array):
    return array.astype(widened(array.dtype))


def _compute(node, args):
    match node:
        case ir.Constant():
            return np.array(node.value, node.dtype)
        case ir.Iota():
            return np.arange(node.length)
        case ir.Pointwise():
            return _pointwise(node, args)
        case ir.Expand():
            return np.broadcast_to(args[0], node.shape)
        case ir.Reshape() | ir.Copy():
            return args[0].reshape(node.shape)
        case ir.Permute():
            return args[0].transpose(node.axes)
        case ir.Slice():
            axes = zip(node.starts, node.steps, node.shape, strict=True)
            return args[0][np.ix_(*(start + step * np.arange(n) for start, step, n in axes))]
        case ir.Pad():
            result = np.full(node.shape, args[1])
            inside = zip(node.before, node.source.shape, strict=True)
            result[tuple(slice(start, start + n) for start, n in inside)] = args[0]
            return result
        case ir.Concat():
            return np.concatenate(args, node.axis)
        case ir.Gather():
            assert all(index.dtype.kind in "iu" for index in args[1:])
            return args[0][tuple(args[1:])]
        case ir.Reduce():
            return _reduce(node, _wide(args[0]))
        case ir.Scan():
            return FOLDS[node.op].accumulate(_wide(args[0]), node.axis)
        case ir.Matmul():
            assert node.dtype != bool
            return _wide(args[0]) @ _wide(args[1])
    raise NotImplementedError(node)


def _pointwise(node, args):
    typed = {"where": args[1:], "ldexp": args[:1]}.get(node.op, args)
    (dtype,) = {arg.dtype for arg in typed}
    kind = "f" if is_float(dtype) else "b" if dtype.kind == "b" else "i"
    assert kind in OPS[node.op].kinds, (node.op, dtype)
    if node.op in ("cast", "demote"):
        return args[0]
    if node.op == "bitcast":
        return args[0].view(node.dtype)
    assert node.dtype in (dtype, bool), (node.op, dtype)
    function = NO_UFUNC.get(node.op) or getattr(np, node.op)
    return function(*(args if node.op in DISCONTINUOUS else map(_wide, args)))


def _reduce(node, source):
    if node.op.startswith("arg"):
        last = np.moveaxis(source, node.axes, range(-len(node.axes), 0))
        return getattr(np, node.op)(last.reshape(node.size, node.length), 1).reshape(node.shape)
    assert node.op in ("max", "min") or node.dtype != bool
    lowest, highest = limits(source.dtype)
    initial = {"sum": 0, "prod": 1, "max": lowest, "min": highest}[node.op]
    return FOLDS[node.op].reduce(source, node.axes, source.dtype, keepdims=True, initial=initial)


def _is_array(value):
    return isinstance(value, np.ndarray | np.generic)


class Interpreted:
    """`fn`, traced once on example arguments, and then callable on others like them."""

    def __init__(self, fn, *args):
        leaves = [self._input(x) if _is_array(x) else x for x in args]
        scalars = [leaf for leaf, x in zip(leaves, args, strict=True) if isinstance(x, np.generic)]

        def flat(stand_ins):
            result = fn(*stand_ins)
            self.is_sequence = isinstance(result, tuple | list)
            return list(result) if self.is_sequence else [result]

        self.trace = trace(flat, leaves, immutable=scalars)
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

        def resolve(result):
            match result:
                case FromOutput(index):
                    return values[index]
                case FromArgument(index):
                    return arrays[index]
                case FromHost(function):
                    return function(floats)
                case Fixed(value):
                    return value

        results = tuple(map(resolve, self.trace.results))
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
