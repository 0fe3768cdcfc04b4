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
from refuse.fusion.buffers import bind_buffers
from refuse.fusion.choose import choose_stages
from refuse.fusion.stages import make_stages
from refuse.index import dense_strides
from refuse.kernel.target import H100
from refuse.passes.precision import decide_precision
from refuse.segment import segment
from tests.support import assert_same
from tests.support.interpreter import evaluate
from tests.support.printing import assert_text, graph_text
from tests.support.verify import verify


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


def staged(graph, target=H100, cut=None):
    graph = optimize(graph, target, cut)
    return make_stages(graph, choose_stages(graph, target), decide_precision(graph))


def segmented(staged, target=H100):
    return segment(staged, bind_buffers(staged), target, {})


def whole_numbers(shape, dtype, seed):
    """So small that their sums and products are exact, in whatever order. Floats include -0.0."""
    choices = np.array([-3, -2, -1, -0.0, 0, 1, 2, 3])
    choices = (choices if is_float(dtype) else choices.astype(int)).astype(dtype)
    return np.asarray(choices[np.random.default_rng(seed).integers(len(choices), size=shape)])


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


def check_pass(run, graph, golden, values=True):
    """`golden` is the graph, a line of `=>`, and what `run` makes of it with the same `values`."""
    result = _checked(run, graph)
    assert_text(f"{graph_text(graph)}\n=>\n{graph_text(result)}", golden)
    if values:
        for got, want in zip(outcome(result), outcome(graph), strict=True):
            assert_same(got, want, rtol=0)
            zeros = want == 0
            assert np.array_equal(np.signbit(got[zeros]), np.signbit(want[zeros]))


def check_left_alone(run, graph):
    assert_text(graph_text(_checked(run, graph)), graph_text(graph))


def _checked(run, graph):
    verify(graph)
    result = purely(run, graph)
    verify(result)
    assert (result.inputs, result.scalars, result.tf32) == (graph.inputs, graph.scalars, graph.tf32)
    return result
