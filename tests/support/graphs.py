"""Small graphs, and the steps of the pipeline one at a time."""

import dataclasses
import inspect
from collections.abc import Mapping

import numpy as np

from refuse import ir
from refuse.compile import optimize
from refuse.dtypes import F32, is_float
from refuse.frontends import as_input
from refuse.frontends.numpy import trace
from refuse.fusion.choose import choose_stages
from refuse.fusion.stages import make_stages
from refuse.graph.verify import verify
from refuse.index import dense_strides
from refuse.kernel.target import H100
from refuse.passes.precision import decide_precision
from tests.support import assert_same
from tests.support.interpreter import evaluate
from tests.support.printing import assert_text, graph_text


def array(name, *shape, dtype=F32, strides=None, misalignment=0):
    return ir.Input(shape, np.dtype(dtype), strides or dense_strides(shape), misalignment, name)


def graph_of(*outputs, tf32=False):
    """The graph of some nodes or `ir.Output`s, with the arguments that they need."""
    outputs = tuple(x if isinstance(x, ir.Output) else ir.Output(x) for x in outputs)
    nodes = ir.ancestors(filter(None, (x for o in outputs for x in (o.node, o.overwrites))))
    inputs = tuple(node for node in nodes if isinstance(node, ir.Input))
    scalars = tuple(node for node in nodes if isinstance(node, ir.Scalar))
    return ir.Graph(inputs, outputs, scalars, tf32)


def traced(fn, *args):
    """The graph of NumPy code. An argument is an array, a Spec, or the shape of an f32 array."""
    names = [*inspect.signature(fn).parameters, *[""] * len(args)]
    leaves = [
        array(name, *arg) if isinstance(arg, tuple) else as_input(arg, name)
        for name, arg in zip(names, args, strict=False)
    ]

    def flat(tracers):
        result = fn(*tracers)
        return list(result) if isinstance(result, tuple | list) else [result]

    return trace(flat, leaves).graph


def staged(graph, target=H100):
    graph = optimize(graph, target)
    return make_stages(graph, choose_stages(graph), decide_precision(graph))


def whole_numbers(shape, dtype=F32, seed=0):
    """So small that their sums and products are exact, in whatever order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def outcome(graph):
    """The results on some whole numbers, with each overwritten argument whole."""
    arrays = [whole_numbers(x.shape, x.dtype, seed) for seed, x in enumerate(graph.inputs)]
    results = evaluate(graph, arrays, [2] * len(graph.scalars))
    for k, output in enumerate(graph.outputs):
        if output.overwrites:
            whole = arrays[graph.inputs.index(output.overwrites)].copy()
            corner = output.corner or (0,) * whole.ndim
            sides = zip(corner, output.node.shape, strict=True)
            whole[tuple(slice(start, start + n) for start, n in sides)] = results[k]
            results[k] = whole
    return results


def state(*roots):
    """All that the roots hold, however deep. Two states are equal if nothing changed between."""
    seen, found, waiting = set(), [], list(roots)
    while waiting:
        value = waiting.pop()
        if dataclasses.is_dataclass(value):
            found.append(id(value))
            if id(value) not in seen:
                seen.add(id(value))
                waiting += [getattr(value, field.name) for field in dataclasses.fields(value)]
        elif isinstance(value, Mapping | list | tuple | set):
            found.append(len(value))
            waiting += value.items() if isinstance(value, Mapping) else value
        else:
            found.append(repr(value))
    return found


def purely(step, *args):
    """`step(*args)`, which must change none of them."""
    before = state(*args)
    result = step(*args)
    assert state(*args) == before
    return result


def check_pass(run, graph, before, after, values=True):
    """A pass turns one text into the other, and keeps the `values` to the bit. Gives its graph."""
    verify(graph)
    assert_text(graph_text(graph), before)
    result = purely(run, graph)
    verify(result)
    assert_text(graph_text(result), after)
    assert (result.inputs, result.scalars, result.tf32) == (graph.inputs, graph.scalars, graph.tf32)
    if values:
        for got, want in zip(outcome(result), outcome(graph), strict=True):
            assert_same(got, want, rtol=0)
            assert not is_float(want.dtype) or np.array_equal(np.signbit(got), np.signbit(want))
    return result


def check_left_alone(run, graph):
    text = graph_text(graph)
    check_pass(run, graph, text, text, values=False)
